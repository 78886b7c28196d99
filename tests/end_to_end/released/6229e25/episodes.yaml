scorers:
  layout: {type: format, style: boxed, weight: 0.1, when: {task: math}}
  correct: {type: math, only_if: "layout == 1", otherwise: 0, when: {task: math}}
  calls: {type: tool_calls, when: {task: tools}}
  named: {type: qa, when: {task: qa}}
  picked: {type: choice, when: {task: choice}}
  runs: {type: code, when: {task: code}}
  short: {type: length, target: 20, normalize: group, weight: 0.1}
  seen: {type: "scorers.py:Seen", word: sunny}
  shortest: {type: "scorers.py:Shortest", weight: 0.5}
