"""RuleReward as MindSpeed-RL's integrated mode starts it: once on each of two nodes."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import ray

from mindspeed_reward import RuleReward, Scorer
from mindspeed_reward.errors import ConfigError, RowError
from tests.tiny_models import CHAT_TEMPLATE, EOS, chat_tokens, reference_scores, tiny_tokenizer
from tests.workers.trainer import GROUPS, ROWS, call, column, errors_of, megatron_config, metrics, put, rl_config, start

# Another template than the reward model's.
POLICY = tiny_tokenizer(chat_template=CHAT_TEMPLATE.replace("<turn>", "<turn>from "))
RESPONSES = ["<think>a</think><answer>42</answer>", "42", "7", "no idea"]
PROMPTS = [f"What is {group} + {42 - group}?" for group in range(GROUPS)]


def ids(text):
    return POLICY.encode(text, add_special_tokens=False)


def asked(prompt):
    return POLICY.apply_chat_template([{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True)


ROLLOUTS = [(ids(asked(prompt)), [*ids(response), EOS]) for prompt in PROMPTS for response in RESPONSES]
LABELS = [ids("42")] * ROWS


class Heavy(Scorer):
    """Stands where a second model would. It notes its life, and how many rows the dock has when it goes to sleep."""

    loads_slowly = True

    class Settings(Scorer.Settings):
        notes: str

    def __init__(self, settings):
        super().__init__(settings)
        self._note("load")

    def score(self, sample):
        return None if sample.response_text == "7" else float(sample.response_text == sample.columns["answer"])

    def wake(self):
        self._note("wake")

    def sleep(self):
        self._note("sleep")

    def _note(self, event):
        with open(self.settings.notes, "a") as notes:
            print(event, file=notes)


class NotingDock:
    """Notes each put beside the scorer's events."""

    def __init__(self, dock, notes):
        self._dock, self._notes = dock, notes
        self.get_experience, self.all_consumed = dock.get_experience, dock.all_consumed
        self.update_metrics, self.put_experience = dock.update_metrics, SimpleNamespace(remote=self._put)

    def _put(self, **rows):
        with open(self._notes, "a") as notes:
            print("put", file=notes)
        return self._dock.put_experience.remote(**rows)


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    return tmp_path_factory.mktemp("pipeline") / "rewards.yaml"


@pytest.fixture(scope="module")
def actors(cluster, config_file):
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    environment = {"env_vars": {"MINDSPEED_REWARD_CONFIG": str(config_file), "PYTHONPATH": search_path}}
    rules = [RuleReward.options(resources={f"node{node}": 1}, runtime_env=environment).remote() for node in (0, 1)]
    yield rules
    for actor in rules:
        ray.kill(actor)


@pytest.fixture
def rules(actors, config_file, dock):
    def initialize(config, stage="ray_grpo", sampling=None, prompts=GROUPS, **rl):
        config_file.write_text(json.dumps(config))
        megatron = megatron_config(dataset_additional_keys=["labels"], stage=stage, tokenizer_name_or_path="/absent")
        megatron.global_batch_size = prompts
        rl = rl_config(**{"verifier_function": ["pipeline"], "verifier_weight": [1.0], **rl})
        for rank, actor in enumerate(actors):
            actor.initialize.remote(megatron, rl, SimpleNamespace(tokenizer=POLICY), dp_rank=rank)
        start(actors, "init_transfer_dock", dock, None, sampling)
        return actors

    return initialize


def test_two_nodes_share_one_sleeping_model_under_dapo(rules, model, dock, sampling_dock, tmp_path):
    notes = tmp_path / "notes"
    scorers = {
        "helpful": {"type": "model", "model": str(model), "device": "cpu", "weight": 0.5},
        "right": {"type": f"{__name__}:Heavy", "notes": str(notes)},
    }
    workers = rules(
        {"scorers": scorers, "columns": {"answer": "labels"}, "sleep_between_steps": True},
        sampling=NotingDock(sampling_dock, notes),
        guarantee_order=True,
        verifier_function=["pipeline", "format", "right"],
        verifier_weight=[2.0, 0.25, 0.0],
        filter_groups_enable=True,
        filter_groups_metric="right_rewards/mean",
    )
    helpful = reference_scores(model, [chat_tokens(model, p, r) for p in PROMPTS for r in RESPONSES])[:, 0]
    right, laid_out = np.tile([0, 1, 0, 0], GROUPS), np.tile([1, 0, 0, 0], GROUPS)
    whole = 0.5 * helpful + right
    for _ in range(2):
        ray.get([each.clear.remote() for each in (dock, sampling_dock)])
        put(sampling_dock, ROLLOUTS, labels=LABELS)
        call(workers, "compute_rm_score")
        np.testing.assert_allclose(column(sampling_dock), 2 * whole + 0.25 * laid_out, atol=1e-4)
        expected = np.where(np.tile([0, 0, 1, 0], GROUPS), whole, right)
        np.testing.assert_allclose(column(sampling_dock, "metric_for_dapo"), expected, atol=1e-4)
        found = metrics(dock)
        np.testing.assert_allclose(sorted(found["helpful_rewards/mean"]), sorted(helpful), atol=1e-4)
        assert (len(found["pipeline_rewards/mean"]), len(found["right_rewards/mean"])) == (ROWS, ROWS - GROUPS)
        events = notes.read_text().split()
        # The trainer goes on at the last put, and by then the memory is its own.
        assert events[-1] == "put" and [event for event in events if event != "put"][-1] == "sleep"
    assert events.count("load") == 1 and events.count("wake") >= 2


def test_rules_alone_get_whole_groups_under_ppo_in_order(rules, dock):
    config = {
        "scorers": {"short": {"type": "length", "unit": "tokens", "max_length": 40, "buffer": 40, "normalize": "group"}}
    }
    with pytest.raises(ConfigError, match="PPO's dock hands out none"):
        call(rules(config, "ray_ppo"), "compute_rm_score")
    put(dock, ROLLOUTS, labels=LABELS)
    call(rules(config, "ray_ppo", guarantee_order=True), "compute_rm_score")
    scores = -np.array([len(response) + 1 for response in RESPONSES]) / 40
    np.testing.assert_allclose(column(dock), np.tile((scores - scores.mean()) / scores.std(ddof=1), GROUPS), atol=1e-4)


@pytest.mark.parametrize(
    ("scorers", "rl", "message"),
    [
        ({"helpful": {"type": "model"}}, {}, "'helpful' needs `model`"),
        (
            {"format": {"type": "repetition"}},
            {"verifier_function": ["pipeline", "format"], "verifier_weight": [1, 1]},
            "'format' in verifier_function is a scorer of the reward config",
        ),
    ],
)
def test_a_config_that_cannot_work_is_refused_on_every_node(rules, scorers, rl, message):
    errors = errors_of(start(rules({"scorers": scorers}, **rl), "compute_rm_score"))
    assert all(isinstance(error, ConfigError) and message in str(error) for error in errors)


def test_a_row_that_no_scorer_applies_to_raises(rules, dock):
    put(dock, ROLLOUTS, labels=LABELS)
    workers = rules({"scorers": {"a": {"type": "repetition", "when": {"labels": "7"}}}}, guarantee_order=True)
    errors = errors_of(start(workers, "compute_rm_score"))
    assert all(isinstance(error, RowError) and "no scorer applies to row" in str(error) for error in errors)


def test_a_share_that_cuts_a_group_raises(rules, dock):
    config = {"scorers": {"a": {"type": "repetition", "normalize": "group"}}}
    put(dock, ROLLOUTS, labels=LABELS)
    workers = rules(config, prompts=3, guarantee_order=True)  # six rows each, in groups of four
    assert all("only a part of each group" in str(error) for error in errors_of(start(workers, "compute_rm_score")))
