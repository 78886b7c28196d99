# A 70B reward model on two nodes of 8 devices, as four copies that each span 4: scripts/launch_70b.sh.
# Estimated memory on each device: 39 GiB (32 of weights, 4 of cache, 3 of activations).
# For more nodes, add 2 to dp for each.
scorers:
  model:
    type: model
    # Every node reads the model at the same path: use shared storage, for a folder or for HF_HOME.
    model: allenai/Llama-3.1-70B-Instruct-RM-RB2
    dtype: bfloat16
    parallel: {tp: 4, dp: 4}
    token_budget: 16384
    cache_mb: 4096
