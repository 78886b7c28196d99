#!/usr/bin/env bash
# Runs the engine's and the workers' tests on the library versions of each Ascend stack. It needs no NPU.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

usage() {
  cat <<'USAGE'
Usage: test_stacks.sh [--stack mindspeed-rl|verl] [--folder DIR] [--build-only] [-- PYTEST ARGUMENTS]

Builds an environment for each stack, unless it is up to date, and runs tests/engine and tests/workers in it.
Python and torch's CPU build come from conda-forge, through micromamba, mamba or conda. The rest comes from pip.
The tests bring their own stand-in for torch_npu.

  --stack NAME    only this stack
  --folder DIR    where the environments are kept (.venv/stacks)
  --build-only    run no tests
USAGE
}

refuse() {
  echo "Error: $1" >&2
  exit 2
}

# Sets the versions that a stack's own installation guide gives.
choose() {
  case $1 in
    mindspeed-rl)
      python=3.10 torch=2.7.1 megatron=0.12.1
      pins=("transformers==4.57.*" "ray==2.54.*" "numpy<2" "tensordict==0.8.*" "pyarrow<25")
      ;;
    verl)
      python=3.12 torch=2.10.0 megatron='0.16.*'
      pins=("transformers==5.10.*" "ray" "numpy<2" "tensordict==0.10.*" "pyarrow<25")
      ;;
    *) refuse "there is no stack named $1. See --help." ;;
  esac
}

build() {
  local prefix=$1 wanted conda
  wanted="$python $torch $megatron ${pins[*]} $(cksum <pyproject.toml)"
  [[ $(cat "$prefix/built" 2>/dev/null) != "$wanted" ]] || return 0
  if [[ ! -x $prefix/bin/python ]]; then
    conda=$(type -P micromamba mamba conda | head -n 1 || true)
    [[ -n $conda ]] || refuse "this needs micromamba, mamba or conda on the PATH."
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
      "python=$python" "pytorch=$torch=cpu*" "torchvision=*=cpu*" "numpy<2" pip
  fi
  local install=("$prefix/bin/python" -m pip install --quiet --no-compile)
  "${install[@]}" "torch==$torch" "${pins[@]}" accelerate einops hypothesis peft pytest pytest-timeout
  # Megatron's dependencies are for training on CUDA. The tests only read TRL's chat templates.
  "${install[@]}" --no-deps "megatron-core==$megatron" "trl<1.22"
  "$prefix/bin/python" scripts/install_beside.py dock images parquet serve
  echo "$wanted" >"$prefix/built"
}

stacks=(mindspeed-rl verl) folder=.venv/stacks build_only=false
while (($#)); do
  case $1 in
    -h | --help) usage && exit 0 ;;
    --) shift && break ;;
    --build-only) build_only=true && shift && continue ;;
    --stack) stacks=("${2:-}") ;;
    --folder) folder=${2:-} ;;
    *) refuse "unknown option $1. See --help." ;;
  esac
  [[ -n ${2:-} ]] || refuse "$1 needs a value."
  shift 2
done
(($#)) || set -- tests/engine tests/workers

failed=()
for stack in "${stacks[@]}"; do
  choose "$stack"
  prefix=$(mkdir -p "$folder" && cd "$folder" && pwd)/$stack
  build "$prefix"
  echo "$stack: Python $python, $("$prefix/bin/python" -m pip list --format freeze 2>/dev/null |
    grep -iE '^(torch|megatron.core|transformers|ray|numpy)==' | paste -sd ' ')"
  # The checkout comes before the installed copy, in Ray's workers too.
  $build_only || PATH=$prefix/bin:$PATH PYTHONPATH=$PWD "$prefix/bin/python" -m pytest "$@" || failed+=("$stack")
done
if ((${#failed[@]})); then
  echo "Tests failed on: ${failed[*]}" >&2
  exit 1
fi
