# For a RewardWorker under MindSpeed-RL: `train` in the launch scripts.
# With no `model`, the scorer is the worker's own network. Its checkpoint and layout come from the trainer's
# `reward_config` section. These match the two other configs here, and their memory estimates:
#   8B:  tensor_model_parallel_size: 1
#   70B: tensor_model_parallel_size: 4
scorers:
  model:
    type: model
    dtype: bfloat16
    token_budget: 16384
    cache_mb: 4096
