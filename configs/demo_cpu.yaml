# The reward of scripts/demo_cpu.sh. A `model` scorer with no `model:` is the RewardWorker's own network.
scorers:
  helpful: {type: model, weight: 0.1}
  correct: {type: math, answer: labels, workers: 1}
  boxed: {type: format, style: boxed, weight: 0.2}
