#!/usr/bin/env bash
# Runs verl's trainer on Ascend NPUs, with its rewards from a config of ours.
set -euo pipefail

usage() {
  cat <<'USAGE'
Usage: launch_verl.sh -c CONFIG [OPTIONS] -- [VERL'S OVERRIDES...]

Starts Ray on each node, and runs verl.trainer.main_ppo on node 0 with our reward manager.
The options are those of launch.sh, such as --nodes, --node-rank, --head and --dry-run. See launch.sh --help.
USAGE
}

refuse() {
  echo "Error: $1" >&2
  exit 2
}

config=${MINDSPEED_REWARD_CONFIG:-} options=()
while (($#)); do
  case $1 in
    -h | --help) usage && exit 0 ;;
    --) shift && break ;;
    --config=*) config=${1#*=} ;;
    -c | --config) config=${2:-} && { (($# < 2)) || shift; } ;;
    [!-]*=*) refuse "put -- before verl's overrides, such as $1." ;;
    *) options+=("$1") ;;
  esac
  shift
done
[[ -n $config ]] || refuse "name the reward config with -c. See --help."
[[ -f $config ]] || refuse "there is no config file $config."
config=$(realpath -- "$config")

# launch.sh would turn expandable segments on, and vLLM cannot put a model to sleep with them.
export PYTORCH_NPU_ALLOC_CONF=${PYTORCH_NPU_ALLOC_CONF:-expandable_segments:False}
# The path goes in an override too, as the workers of a cluster that is already running lack this shell's variables.
exec "$(dirname "${BASH_SOURCE[0]}")/launch.sh" --device npu -c "$config" ${options[@]+"${options[@]}"} train \
  python3 -m verl.trainer.main_ppo \
  reward.custom_reward_function.path=pkg://mindspeed_reward.adapters.verl \
  "+reward.custom_reward_function.reward_kwargs.config='${config//\'/\\\'}'" \
  reward.reward_manager.source=importlib \
  reward.reward_manager.name=PromptRewardManager \
  reward.reward_manager.module.path=pkg://mindspeed_reward.adapters.verl_manager \
  "$@"
