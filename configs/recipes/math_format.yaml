# The right answer, in <think> and <answer> tags.
#   mindspeed-reward score configs/recipes/math_format.jsonl -c configs/recipes/math_format.yaml
scorers:
  correct: {type: math, answer: answer, strip_think: true}
  layout: {type: format, style: think_answer, weight: 0.2}
