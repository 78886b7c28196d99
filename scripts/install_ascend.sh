#!/usr/bin/env bash
# Installs torch_npu, MindSpeed and this package into the active Python, at the versions that MindSpeed-RL pins.
set -euo pipefail

TORCH=2.7.1
TORCH_NPU=2.7.1.post2 # for CANN 8.5.0; plain 2.7.1 is for CANN 8.3
MEGATRON_CORE=0.12.1
MINDSPEED_COMMIT=ac9f0e74061f968fdb285aa6a0df68a980fb0412 # on the branch 2.3.0_core_r0.12.1

usage() {
  cat <<USAGE
Usage: install_ascend.sh [--dry-run] [--source-folder DIR] [--repository URL]

Installs torch $TORCH, torch_npu $TORCH_NPU, megatron-core $MEGATRON_CORE, MindSpeed and mindspeed-reward.
Install Ascend's driver and CANN 8.5.0 first, and on x86 torch's CPU build.
Where MindSpeed-RL or verl already runs, use scripts/install_beside.py instead.

  --source-folder DIR    where MindSpeed is cloned; it is used from there (\$HOME/MindSpeed)
  --repository URL       MindSpeed's repository, or your mirror of it
  --dry-run              print what would be done, and do nothing
USAGE
}

refuse() {
  echo "Error: $1" >&2
  exit 2
}

run() {
  printf '+'
  printf ' %q' "$@"
  printf '\n'
  $dry_run || "$@"
}

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
dry_run=false source_folder=$HOME/MindSpeed repository=https://gitcode.com/Ascend/MindSpeed.git
while (($#)); do
  case $1 in
    -h | --help) usage && exit 0 ;;
    --dry-run) dry_run=true && shift && continue ;;
    --source-folder) source_folder=${2:-} ;;
    --repository) repository=${2:-} ;;
    *) refuse "unknown option $1. See --help." ;;
  esac
  [[ -n ${2:-} ]] || refuse "$1 needs a value."
  shift 2
done

cann=${CANN_SET_ENV:-/usr/local/Ascend/cann/set_env.sh}
if [[ ! -f $cann ]] && ! $dry_run; then
  refuse "$cann is missing, and without CANN torch_npu breaks every import of torch. Install CANN, or name its set_env.sh in CANN_SET_ENV."
fi
set +eu # CANN's script reads unset variables
run source "$cann"
set -eu

if [[ $(uname -m) == x86_64 ]] && ! $dry_run && ! python3 -m pip show torch 2>/dev/null | grep -x "Version: $TORCH+cpu"; then
  refuse "on x86, torch_npu needs torch $TORCH+cpu, which PyPI lacks. Install it from PyTorch's CPU wheels first."
fi
pins=("torch==$TORCH" "torch-npu==$TORCH_NPU")
run python3 -m pip install "${pins[@]}"

[[ -d $source_folder/.git ]] || run git clone -- "$repository" "$source_folder"
run git -C "$source_folder" checkout "$MINDSPEED_COMMIT"
# MindSpeed compiles operators from its sources.
run python3 -m pip install "${pins[@]}" --editable "$source_folder"
# Its dependencies are for training, and one of them would bring a CUDA build of torch.
run python3 -m pip install --no-deps "${pins[@]}" "megatron-core==$MEGATRON_CORE"
run python3 "$checkout/scripts/install_beside.py" dock serve

run env CUDA_DEVICE_MAX_CONNECTIONS=1 python3 -m mindspeed_reward doctor --device npu
