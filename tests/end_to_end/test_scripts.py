"""The launch scripts. `ray` and the job are stand-ins that only take notes, so no node is ever started."""

import os
import resource
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from mindspeed_reward.pipeline.config import load_config

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs" / "cluster"
STAND_INS = {
    "ray": """
case $1 in
  start) echo "$*" >>"$NOTES/ray"; echo $$ >"$NOTES/node"; exec sleep 60 ;;
  health-check) [[ -e $NOTES/node || -e $NOTES/head ]] && [[ ! -e $NOTES/head-gone ]] ;;
  *) echo "$*" >>"$NOTES/ray" ;;
esac""",
    "mindspeed-reward": 'printf "%s\\n" "$@" "$(cat)" "${RAY_ADDRESS:-private}"; exit 3',
    "python3": f'PYTHONPATH=$NOTES/library exec {shlex.quote(sys.executable)} -S "$@"',
}


@pytest.fixture
def launch(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / "bin").mkdir(exist_ok=True)
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "ray.py").write_text(
        "init = dict\nnodes = lambda: [{'Alive': True}] * 2 + [{'Alive': False}]"
    )
    (tmp_path / "set_env.sh").write_text('export FROM_CANN="yes$UNSET_VARIABLE"')
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}", "NOTES": str(tmp_path), "HOME": str(tmp_path)}
    environment["CANN_SET_ENV"] = str(tmp_path / "set_env.sh")

    def start(script, *arguments, background=False, **variables):
        command = [ROOT / "scripts" / script, *arguments]
        options = {"cwd": tmp_path, "env": environment | variables, "text": True}
        if background:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
        return subprocess.run(command, input="rows", capture_output=True, timeout=50, **options)

    return start


def noted(path):
    deadline = time.monotonic() + 30
    while not (path.exists() and path.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return path.read_text().strip()


def test_scripts_are_clean_under_shellcheck():
    shellcheck = shutil.which("shellcheck", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    result = subprocess.run([shellcheck, *(ROOT / "scripts").glob("*.sh")], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_every_config_loads_and_fills_its_nodes(path):
    (scorer,) = load_config(path).scorers.values()
    assert scorer.parallel.world_size == {"one_node_8b": 8, "two_nodes_70b": 16, "worker": 1}[path.stem]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["launch_8b.sh"], f"+ mindspeed-reward serve -c {shlex.quote(str(CONFIGS / 'one_node_8b.yaml'))}"),
        (["launch_70b.sh"], "+ ray start --block --head --node-ip-address=HEAD_ADDRESS"),
        (["launch_70b.sh", "--node-rank=1", "--head", "n0", "--device", "cuda"], "--address=n0:6379 --num-gpus=8"),
        (["launch_8b.sh", "--interface", "eth1", "train", "touch", "ran"], "HCCL_SOCKET_IFNAME=eth1"),
        (["install_ascend.sh"], "--no-deps torch==2.7.1 torch-npu==2.7.1.post2 megatron-core==0.12.1"),
    ],
)
def test_a_dry_run_prints_and_does_nothing(launch, tmp_path, arguments, expected):
    before = sorted(tmp_path.rglob("*"))
    result = launch(arguments[0], "--dry-run", *arguments[1:])
    assert result.returncode == 0 and expected in result.stdout, result.stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_one_node_scores_with_no_ray_node_and_passes_on_input_and_status(launch, tmp_path):
    (tmp_path / "my rewards.yaml").touch()
    result = launch("launch_8b.sh", "-c", "my rewards.yaml", "score", "-", "-o", "a b;$(c).jsonl")
    config = str(tmp_path / "my rewards.yaml")
    assert result.stdout.splitlines() == ["score", "-c", config, "-", "-o", "a b;$(c).jsonl", "rows", "private"]
    assert result.returncode == 3 and not (tmp_path / "ray").exists()


def test_the_head_trains_in_canns_environment_and_then_ends_its_own_node(launch, tmp_path):
    names = ["FROM_CANN", "CUDA_DEVICE_MAX_CONNECTIONS", "RAY_ADDRESS", "MINDSPEED_REWARD_CONFIG"]
    result = launch("launch_70b.sh", "--head", "n0", "train", "printenv", *names)
    assert result.stdout.splitlines() == ["yes", "1", "n0:6379", str(CONFIGS / "worker.yaml")], result.stderr
    (started,) = noted(tmp_path / "ray").splitlines()
    assert "--head" in started and '--resources={"NPU": 8}' in started
    assert result.returncode == 0 and not psutil.pid_exists(int(noted(tmp_path / "node")))


def test_a_signal_ends_the_job_and_the_node(launch, tmp_path):
    process = launch("launch_8b.sh", "train", "bash", "-c", "echo $$ >job; exec sleep 60", background=True)
    children = [int(noted(tmp_path / name)) for name in ("job", "node")]
    process.terminate()
    assert process.wait(30) == 143 and not any(map(psutil.pid_exists, children))


def test_another_node_joins_and_leaves_with_the_head(launch, tmp_path):
    (tmp_path / "head").touch()
    process = launch("launch_70b.sh", "--head", "n0", "--node-rank", "1", "train", "touch", "ran", background=True)
    node = int(noted(tmp_path / "node"))
    (tmp_path / "head-gone").touch()
    assert process.wait(30) == 0 and not psutil.pid_exists(node) and not (tmp_path / "ran").exists()
    assert "--address=n0:6379" in noted(tmp_path / "ray")


def test_a_running_cluster_is_joined_as_it_is(launch, tmp_path):
    result = launch("launch_70b.sh", "serve", RAY_ADDRESS="theirs:1")
    assert result.stdout.splitlines()[-1] == "theirs:1" and not (tmp_path / "ray").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--head", "n0", "--nodes", "3", "--wait", "1", "serve"], 1, "only 2 of 3 nodes joined"),
        (["--head", "n0", "--node-rank", "1", "--wait", "1", "serve"], 1, "no Ray head answered at n0:6379"),
        (["serve"], 2, "2 nodes need --head"),
        (["--head", "n0", "--node-rank", "2", "serve"], 2, "--node-rank must be from 0 to 1"),
        (["--nodes", "two", "serve"], 2, "--nodes must be a positive whole number"),
        (["--head", "n0", "-c", "absent.yaml", "serve"], 2, "there is no config file absent.yaml"),
        (["--head", "n0", "train"], 2, "train needs its arguments"),
        (["--head", "n0"], 2, "say what to run"),
        (["--head"], 2, "--head needs a value"),
        (["--dryrun"], 2, "unknown option --dryrun"),
    ],
)
def test_a_launch_that_cannot_work_says_why(launch, arguments, status, message):
    result = launch("launch_70b.sh", *arguments)
    assert (result.returncode, result.stdout) == (status, "") and message in result.stderr


def test_torch_npu_is_not_installed_without_cann(launch, tmp_path):
    result = launch("install_ascend.sh", CANN_SET_ENV=str(tmp_path / "absent.sh"))
    assert (result.returncode, result.stdout) == (2, "") and "Install CANN" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "declared"),
    [
        ([], {}, '{"NPU": 16}'),
        ([], {"ASCEND_RT_VISIBLE_DEVICES": "4,5,6"}, '{"NPU": 3}'),
        (["--devices", "2"], {}, '{"NPU": 2}'),
        (["--device", "cuda"], {"CUDA_VISIBLE_DEVICES": "0"}, "--num-gpus=1"),
    ],
)
def test_a_nodes_devices_are_counted(launch, tmp_path, arguments, variables, declared):
    (tmp_path / "library" / "acl.py").write_text("class rt:\n    get_device_count = lambda: (16, 0)")
    assert launch("launch.sh", *arguments, "train", "true", **variables).returncode == 0
    assert declared in noted(tmp_path / "ray")


def test_mindspeed_rls_script_runs_under_the_launcher_with_what_its_guides_ask_for(launch, tmp_path):
    folder = tmp_path / "their job"
    for name in ("cli", "mindspeed_rl"):
        (folder / name).mkdir(parents=True)
    (folder / "cli" / "train_ppo.py").touch()
    (tmp_path / "rewards.yaml").touch()
    (tmp_path / "nnal.sh").write_text("export FROM_NNAL=$FROM_CANN")
    facts = '"$PWD" "$PYTHONPATH" "$FROM_NNAL" "$HCCL_HOST_SOCKET_PORT_RANGE" "$HCCL_NPU_SOCKET_PORT_RANGE"'
    ray = tmp_path / "bin" / "ray"
    ray.write_text(ray.read_text().replace("start)", f"start) printf '%s\\n' {facts} $(ulimit -n) >$NOTES/facts;"))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        arguments = "-c", "rewards.yaml", "train", "their job/cli/train_ppo.py", "--config-name", "mine"
        result = launch(
            "launch.sh", *arguments, NNAL_SET_ENV=str(tmp_path / "nnal.sh"), HCCL_NPU_SOCKET_PORT_RANGE="7-9"
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    command = [
        "launch",
        "-c",
        str(tmp_path / "rewards.yaml"),
        str(folder / "cli/train_ppo.py"),
        "--config-name",
        "mine",
    ]
    assert result.stdout.splitlines()[:6] == command, result.stderr
    *environment, open_files = noted(tmp_path / "facts").splitlines()
    assert environment == [str(folder), str(folder), "yes", "60000-60050", "7-9"]
    assert int(open_files) >= min(32768, hard)


def test_verl_runs_with_our_manager_and_the_users_overrides_last(launch, tmp_path):
    (config := tmp_path / "my rewards.yaml").touch()
    result = launch("launch_verl.sh", "-c", config.name, "--devices", "4", "--dry-run", "--", "trainer.nnodes=1")
    command = shlex.split(result.stdout.splitlines()[-1])
    assert command[1:4] == ["python3", "-m", "verl.trainer.main_ppo"] and command[-1] == "trainer.nnodes=1"
    assert f"+reward.custom_reward_function.reward_kwargs.config='{config}'" in command
    assert "expandable_segments:False" in result.stdout and '--resources={"NPU": 4}' in shlex.split(result.stdout)
    for arguments, message in [([], "name the reward config"), (["-c", config.name, "a=1"], "put -- before")]:
        result = launch("launch_verl.sh", *arguments)
        assert result.returncode == 2 and message in result.stderr
