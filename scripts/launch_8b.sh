#!/usr/bin/env bash
# An 8B reward model on one node of 8 devices. It takes launch.sh's options and jobs:
#   scripts/launch_8b.sh score rollouts.jsonl -o rewards.jsonl
set -euo pipefail
scripts=$(dirname "${BASH_SOURCE[0]}")

echo "Estimated memory of an 8B model in bfloat16 at tp 1: 21 GiB on each device." >&2
exec "$scripts/launch.sh" --job-config "$scripts/../configs/cluster/one_node_8b.yaml" "$@"
