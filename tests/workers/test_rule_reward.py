import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import ray

from mindspeed_reward import RuleReward
from mindspeed_reward.errors import ConfigError, RowError
from tests.tiny_models import EOS, tiny_tokenizer
from tests.workers.trainer import GROUPS, ROWS, call, column, megatron_config, metrics, put, rl_config

TOKENIZER = tiny_tokenizer()
RESPONSES = ["<think>a</think><answer>\\boxed{42}</answer>", "\\boxed{42}", "\\boxed{7}", "no idea"]
ACC, FORMAT = np.tile([1, 1, -0.5, -1], GROUPS), np.tile([1, 0, 0, 0], GROUPS)


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


ROLLOUTS = [(ids("6 x 7?"), [*ids(response), EOS]) for response in RESPONSES] * GROUPS
LABELS = [ids("42")] * ROWS


@pytest.fixture(scope="module")
def actor(cluster):
    rules = RuleReward.remote()
    yield rules
    ray.kill(rules)


@pytest.fixture
def rules(actor, model, dock):
    def initialize(keys=("labels",), stage="ray_grpo", dp_rank=0, sampling=None, tokenizer_at=model, **rl):
        config = megatron_config(
            tokenizer_name_or_path=str(tokenizer_at), dataset_additional_keys=list(keys), stage=stage
        )
        rl = rl_config(**{"verifier_function": ["format"], "verifier_weight": [1.0], **rl})
        actor.initialize.remote(config, rl, SimpleNamespace(tokenizer=TOKENIZER), False, dp_rank=dp_rank)
        actor.init_transfer_dock.remote(dock, None, sampling, None)
        return [actor]

    return initialize


def test_dapo_gets_weighted_penalised_scores_and_the_plain_metric(rules, dock, sampling_dock):
    workers = rules(
        sampling=sampling_dock,
        verifier_function=["acc", "format"],
        verifier_weight=[2.0, 0.5],
        filter_groups_enable=True,
        filter_groups_metric="acc_rewards/mean",
        overlong_buffer_enable=True,
        overlong_buffer=4,
        rollout_max_tokens=12,
        overlong_buffer_penalty_factor=0.4,
    )
    put(sampling_dock, ROLLOUTS, labels=LABELS)
    call(workers, "compute_rm_score")
    penalty = np.tile([0.4, 0.3, 0.2, 0.0], GROUPS)  # 44, 11, 10 and 8 tokens
    np.testing.assert_allclose(column(sampling_dock), 2 * ACC + 0.5 * FORMAT - penalty, atol=1e-6)
    np.testing.assert_array_equal(column(sampling_dock, "metric_for_dapo"), ACC)
    found = metrics(dock)
    assert (found.pop("acc_rewards/mean"), found.pop("format_rewards/mean")) == (ACC.tolist(), FORMAT.tolist())
    assert set(found) == {"start_time/rule_reward", "end_time/rule_reward", "timing/rule_reward"}
    assert metrics(sampling_dock) == {}


def test_ppo_takes_single_rows_and_tool_calls_count(rules, dock):
    workers = rules(
        stage="ray_ppo", reward_dispatch_size=2, verifier_function=["retool_reward"], multi_turn_enable=True
    )
    put(dock, ROLLOUTS, labels=LABELS, tool_call_num=[[3]] * ROWS)
    call(workers, "compute_rm_score")
    np.testing.assert_allclose(column(dock), np.tile([1, 1, -0.7, -0.7], GROUPS), atol=1e-6)


def test_in_order_the_second_of_two_nodes_takes_the_second_half_but_not_category_0(rules, dock):
    workers = rules(keys=["labels", "categories"], dp_rank=1, guarantee_order=True)
    mine = [12, 14, 15]
    put(dock, ROLLOUTS, list(range(8, 16)), labels=LABELS, categories=[[int(row in mine)] for row in range(ROWS)])
    call(workers, "compute_rm_score")
    _, scored = ray.get(dock.get_experience.remote("actor_train", ["rm_scores"], 4, get_n_samples=False))
    assert scored is None
    np.testing.assert_array_equal(column(dock, indexes=mine), [1, 0, 0])
    assert metrics(dock)["format_rewards/mean"] == [1, 0, 0]


@pytest.mark.parametrize(
    ("rl", "message"),
    [
        ({"verifier_function": ["base_ac"]}, "base_acc"),
        ({"verifier_function": ["pipeline"]}, "MINDSPEED_REWARD_CONFIG is not set"),
        ({"verifier_weight": [1.0, 2.0]}, "verifier_weight"),
        ({"filter_groups_enable": True, "filter_groups_metric": "acc_rewards/mean"}, "filter_groups_metric"),
    ],
)
def test_an_error_that_nobody_awaited_comes_again_from_the_step(rules, rl, message):
    with pytest.raises(ConfigError, match=message):
        call(rules(**rl), "compute_rm_score")


def test_the_trainer_can_wait_for_calls_that_it_did_not_keep(rules, dock):
    [worker] = rules()
    step = worker.compute_rm_score.remote()
    threading.Timer(0.5, put, [dock, ROLLOUTS], {"labels": LABELS}).start()
    worker.wait_all_ref_objs_run_over()
    assert ray.get(dock.get_experience_status.remote())["rm_scores"].all()
    ray.get(step)


def test_a_row_with_no_gold_answer_raises(rules, dock):
    put(dock, ROLLOUTS, labels=[*LABELS[:9], [], *LABELS[10:]])
    with pytest.raises(RowError, match=r"row 9 has no reward.*no gold answer"):
        call(rules(verifier_function=["acc_for_dapo"]), "compute_rm_score")


def test_the_policys_tokenizer_decodes_and_not_the_reward_models(rules, dock, tmp_path):
    TOKENIZER.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    pieces = saved["model"]["vocab"]
    pieces["<"], pieces[">"] = pieces[">"], pieces["<"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    put(dock, ROLLOUTS, labels=LABELS)
    call(rules(tokenizer_at=tmp_path), "compute_rm_score")
    np.testing.assert_array_equal(column(dock), FORMAT)
