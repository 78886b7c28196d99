# An 8B reward model on one node of 8 devices, with a whole copy on each: scripts/launch_8b.sh.
# Estimated memory on each device: 21 GiB (14 of weights, 4 of cache, 3 of activations).
scorers:
  model:
    type: model
    model: Skywork/Skywork-Reward-V2-Qwen3-8B
    dtype: bfloat16
    parallel: {dp: 8}
    token_budget: 16384
    cache_mb: 4096
