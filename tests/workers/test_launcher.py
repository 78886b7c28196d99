"""The launcher, over a small imitation of MindSpeed-RL that has its shape and its faults, and none of its code."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
from typer.testing import CliRunner

from mindspeed_reward import TransferDock
from mindspeed_reward.cli import app
from mindspeed_reward.workers.launcher import failures
from tests.workers.trainer import expected_scores, rollouts

DOCKS = "td, mm_td, sampling_transfer_dock, mm_sampling_transfer_dock"
FILES = {
    "mindspeed_rl/workers/rule_reward.py": f"""
class RuleReward:
    def initialize(self, megatron_config, rl_config, tokenizer, trust_remote_code, dp_rank): ...
    def init_transfer_dock(self, {DOCKS}): ...
    def compute_rm_score(self): ...
""",
    "mindspeed_rl/workers/reward_worker.py": f"""
class RewardWorkerBase:
    def initialize(self): ...
    def init_transfer_dock(self, {DOCKS}): ...
    def compute_rm_score(self): ...
RewardWorker = RewardWorkerBase
""",
    "mindspeed_rl/trainer/utils/transfer_dock.py": """
class GRPOTransferDock:
    def get_experience(self, consumer, experience_columns, experience_count, more, indexes, get_n_samples): ...
    def put_experience(self, data_dict, indexes): ...
    def all_consumed(self, consumer): ...
    def update_metrics(self, key, value, cumulate): ...
""",
    "mindspeed_rl/workers/scheduler/launcher.py": """
class RayActorGroup:
    def __init__(self, worker, generate_config=None, profiler_config=None, msprobe_config=None):
        self.given = [generate_config, profiler_config, msprobe_config]
    def compute_log_prob(self): ...
    def wait_all_ref_objs_run_over(self): ...

def construct_colocate_placement_groups(rl_config):
    return "reserved"
""",
    "cli/train_ppo.py": """
import json, sys
from pathlib import Path
from types import SimpleNamespace
import ray
from mindspeed_rl.workers.reward_worker import RewardWorker
from mindspeed_rl.workers.rule_reward import RuleReward
from mindspeed_rl.workers.scheduler.launcher import RayActorGroup, construct_colocate_placement_groups

def parse_training_config(settings):
    usual = dict(use_integrated_worker=True, rule_reward=True, reward_resource=None, filter_groups_enable=False)
    rl = SimpleNamespace(n_samples_per_prompt=4, reward_dispatch_size=4, **usual | settings["rl"])
    return dict(rl_config=rl, generate_config="g", profiler_config={"integrated": "p"}, msprobe_config="m")

@ray.remote
def train(settings):
    from tests.tiny_models import tiny_tokenizer
    from tests.workers import trainer

    rl, dock = parse_training_config(settings)["rl_config"], ray.get_actor("dock")
    megatron = trainer.megatron_config(load=settings["load"])
    if rl.reward_resource:
        assert RewardWorker.__ray_actor_class__.__name__ == "RewardWorker"
        functions = dict.fromkeys(["model_provider", "initialize_func", "get_megatron_module"], print)
        worker = RewardWorker.options(num_cpus=0).remote(megatron, rl, None, global_batch_size=16, **functions)
        assert callable(worker.initialize) and not hasattr(worker, "wait_all_ref_objs_run_over")
        worker.initialize.remote()
    else:
        worker = RuleReward.options(num_cpus=0).remote()
        worker.initialize.remote(megatron, rl, tiny_tokenizer(), dp_rank=0)
    worker.init_transfer_dock.remote(dock)
    trainer.put(dock, trainer.rollouts(1))
    worker.compute_rm_score.remote()
    batch, _ = ray.get(dock.get_experience.remote("trainer", ["rm_scores"], 16, indexes=list(range(16))))
    scores = batch["rm_scores"][:, 0].tolist()
    found = [scores, RayActorGroup(worker=None).given, construct_colocate_placement_groups(rl)]
    Path(settings["result"]).write_text(json.dumps(found))

def main():
    assert sys.argv[1] == "-c"
    ray.get(train.remote(json.loads(sys.argv[2])))

if __name__ == "__main__":
    main()
""",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "job" / name).write_text(text)
    return tmp_path / "job"


@pytest.fixture
def launch(folder, tmp_path, monkeypatch):
    def run(*options, script="cli/train_ppo.py", load=None, **rl):
        settings = json.dumps({"rl": rl, "load": load, "result": str(tmp_path / "result.json")})
        return CliRunner().invoke(
            app, ["launch", *options, str(folder / script), "-c", settings], catch_exceptions=False
        )

    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    with mock.patch.dict(os.environ):
        yield run
    for name in [name for name in sys.modules if name.partition(".")[0] == "mindspeed_rl"]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def named_dock(cluster):
    return TransferDock.options(name="dock").remote(4, 4)


@pytest.fixture
def empty_dock(named_dock, folder):
    ray.get(named_dock.clear.remote())
    (folder / "tests").symlink_to(Path(__file__).parents[1])  # which Ray's workers find only as the job's folder


def test_the_config_takes_the_place_of_their_verifiers(launch, empty_dock, tmp_path):
    config = {"scorers": {"short": {"type": "length", "unit": "tokens", "max_length": 30, "buffer": 30}}}
    (tmp_path / "rewards.yaml").write_text(json.dumps(config))
    result = launch("-c", str(tmp_path / "rewards.yaml"), verifier_function=["base_acc"], verifier_weight=[1.0])
    assert result.exit_code == 0, result.output
    scores, given, reserved = json.loads((tmp_path / "result.json").read_text())
    np.testing.assert_allclose(scores, [-len(response) / 30 for _, response in rollouts(1)], atol=1e-6)
    assert (given, reserved) == ([None] * 3, "reserved")


@pytest.mark.full
def test_reward_worker_runs_our_network_and_their_branch_gets_what_it_lacks(launch, empty_dock, model, tmp_path):
    result = launch(load=str(model), use_integrated_worker=False, rule_reward=False, reward_resource={"num_npus": 1})
    assert result.exit_code == 0, result.output
    scores, given, reserved = json.loads((tmp_path / "result.json").read_text())
    np.testing.assert_allclose(scores, expected_scores(model, rollouts(1)), atol=1e-4)
    assert (given, reserved) == (["g", "p", "m"], None)


@pytest.mark.full
def test_an_error_that_their_trainer_never_awaits_ends_the_job(launch, empty_dock, monkeypatch):
    monkeypatch.setattr(failures, "_SECONDS_TO_FINISH", 0)
    result = launch(verifier_function=["base_ac"], verifier_weight=[1.0])
    assert result.exit_code == 1 and "RuleReward.initialize failed" in result.output and "'base_acc'?" in result.output


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("mindspeed_rl/workers/rule_reward.py", ", trust_remote_code, dp_rank", "", "RuleReward.initialize takes (meg"),
        ("mindspeed_rl/workers/rule_reward.py", "compute_rm_score", "score", "has a method score, which ours lacks"),
        ("mindspeed_rl/trainer/utils/transfer_dock.py", "data_dict", "rows", "put_experience takes (rows, indexes)"),
        ("mindspeed_rl/workers/scheduler/launcher.py", "RayActorGroup", "Group", "has no RayActorGroup.__init__"),
        ("cli/train_ppo.py", "import RuleReward", "import Other", "train_ppo.py has no RuleReward"),
        ("cli/train_ppo.py", "def main", "df main", "is not valid Python"),
    ],
)
def test_a_version_that_we_do_not_know_is_refused_before_it_is_imported(launch, folder, file, old, new, message):
    (folder / file).write_text(FILES[file].replace(old, new))
    result = launch()
    assert result.exit_code == 2 and message in " ".join(result.output.split()) and "mindspeed_rl" not in sys.modules


def test_a_wrong_path_or_config_is_refused_at_once(launch, folder, tmp_path):
    assert "There is no script" in launch(script="cli/train_grpo.py").output
    assert "not in the cli folder" in launch(script="mindspeed_rl/workers/rule_reward.py").output
    (tmp_path / "rewards.yaml").write_text("scorers: {a: {type: mth}}")
    result = launch("-c", str(tmp_path / "rewards.yaml"))
    assert result.exit_code == 2 and "unknown type 'mth'" in result.output
