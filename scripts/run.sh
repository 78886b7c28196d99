#!/usr/bin/env bash
# Sets up .venv if need be, then runs mindspeed-reward with these arguments.
set -euo pipefail
root=$(dirname "${BASH_SOURCE[0]}")/..

"$root/scripts/setup.sh" all </dev/null
exec "$root/.venv/bin/mindspeed-reward" "$@"
