#!/usr/bin/env bash
# Installs this checkout into .venv, with the extras named in $1 (default: all). Does nothing if that is up to date.
# A torch that $PYTHON (default: python3) already has is kept. Otherwise 2.13.0 comes from $TORCH_INDEX_URL or PyPI.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

extras=${1:-all}
python=${PYTHON:-python3}
stamp=.venv/installed-${extras}
cmp -s pyproject.toml "$stamp" && exit 0

has_torch() { "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; }
site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
  echo "mindspeed-reward needs Python 3.10 or later. Set PYTHON to one." >&2
  exit 2
fi
echo "Setting up .venv; the first time takes a few minutes." >&2
[ -x .venv/bin/pip ] || "$python" -m venv .venv

if ! has_torch .venv/bin/python; then
  if has_torch "$python"; then
    # Borrowed, not changed. --system-site-packages would miss a torch in another virtual environment.
    "$python" -c 'import importlib.util, pathlib
print(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])' >"$(site_packages .venv/bin/python)/borrowed-torch.pth"
  else
    .venv/bin/pip install --quiet torch==2.13.0 ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} >&2
  fi
fi

# Pinned to what is there, so that no dependency replaces it.
torch_version=$(.venv/bin/python -c 'import importlib.metadata; print(importlib.metadata.version("torch"))')
.venv/bin/pip install --quiet --editable ".[${extras}]" "torch==${torch_version}" >&2
cp pyproject.toml "$stamp"
