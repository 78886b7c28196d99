#!/usr/bin/env bash
# A 70B reward model on two nodes of 8 devices. It takes launch.sh's options and jobs. On each node:
#   scripts/launch_70b.sh --head ADDRESS_OF_NODE_0 --node-rank N serve
set -euo pipefail
scripts=$(dirname "${BASH_SOURCE[0]}")

echo "Estimated memory of a 70B model in bfloat16 at tp 4: 39 GiB on each device." >&2
exec "$scripts/launch.sh" --nodes 2 --job-config "$scripts/../configs/cluster/two_nodes_70b.yaml" "$@"
