# The response's Python against each row's tests: assertions, or inputs and outputs.
#   mindspeed-reward score configs/recipes/code.jsonl -c configs/recipes/code.yaml
scorers:
  passes: {type: code, tests: tests, timeout: 5, strip_think: true}
