#!/usr/bin/env bash
# Two training steps' rewards through a transfer dock, on this machine's CPU. See --help for the options.
# Runs in .venv, which is set up if it is missing, unless $DEMO_PYTHON names an interpreter that has the package.
set -euo pipefail
root=$(dirname "${BASH_SOURCE[0]}")/..

python=${DEMO_PYTHON:-$root/.venv/bin/python}
if [ -z "${DEMO_PYTHON:-}" ] && [ ! -x "$python" ]; then
  "$root/scripts/setup.sh" all </dev/null
fi
exec "$python" "$root/examples/dock_demo.py" "$@"
