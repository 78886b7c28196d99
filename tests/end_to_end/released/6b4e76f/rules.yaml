scorers:
  correct: {type: math, answer: gold, weight: 2, when: {subject: [math]}}
  layout: {type: format, style: think, weight: 0.2}
  opened: {type: format, pattern: "^<think>.+</think>", template_opens_think: true, weight: 0.1}
  short: {type: length, max_length: 12, buffer: 8, strip_think: true}
  tokens: {type: length, target: 30, tokenizer: fitted}
  repeats: {type: repetition, n: 2, clip: [-0.5, 0]}
  latin: {type: language_ratio, script: latin, empty: null}
  brief: {type: python, function: "mine.py:brevity", run_in: threads}
  covered: {type: python, function: "mine.py:brevity", run_in: caller, on_error: group_mean, max_failure_rate: 0.9}
columns: {prompt: task}
on_skip: 0
max_pending: 100
