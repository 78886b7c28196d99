"""How both workers read a dock's rows: turns, masks, columns, and why the policy stopped."""

from types import SimpleNamespace

import pytest

from mindspeed_reward import Scorer
from mindspeed_reward.errors import ConfigError, RowError
from tests.chat_templates import play, policy_tokenizer
from tests.episodes import assistant, calling, result, user
from tests.tiny_models import reference_scores, tiny_tokenizer
from tests.workers.in_process import WORKERS, LocalDock, cells_of, dock_rewards, opened

POLICY = policy_tokenizer("qwen3")
PROMPT = [{"role": "system", "content": "You are careful."}, user("What is 6 x 7?")]
LOOKS_UP = [calling("multiply", terms=[6, 7]), result("\\boxed{42}")]
MATH = {"scorers": {"right": {"type": "math", "answer": "labels"}}}
both_workers = pytest.mark.parametrize("worker", WORKERS)


def rollout(*turns):
    return play("qwen3", PROMPT, list(turns))[:3]


def as_mindspeed_rl_joins_them(played):
    """Its tool's turn follows the policy's end token with no newline."""
    prompt, ids, mask = played
    ends = [at for at in range(1, len(mask)) if mask[at - 1] and not mask[at]]
    kept = [at for at in range(len(ids)) if at not in ends]
    return prompt, [ids[at] for at in kept], [mask[at] for at in kept]


class Seeing(Scorer):
    """Keeps what it is shown."""

    samples = ()

    def score(self, sample):
        Seeing.samples = (*Seeing.samples, sample)
        return 0.0


def seen(worker, rollouts, tokenizer=POLICY, **options):
    Seeing.samples = ()
    dock_rewards(worker, {"scorers": {"seeing": {"type": f"{__name__}:Seeing"}}}, tokenizer, rollouts, **options)
    return sorted(Seeing.samples, key=lambda sample: sample.id)


@both_workers
def test_a_box_that_a_tool_printed_pays_nothing(worker):
    episodes = [rollout(*LOOKS_UP, assistant("I give up.")), rollout(*LOOKS_UP, assistant("It is \\boxed{42}."))]
    # The third ends on the tool's turn, as one does that runs out of room there.
    episodes += [rollout(*LOOKS_UP), *map(as_mindspeed_rl_joins_them, episodes)]
    assert dock_rewards(worker, MATH, POLICY, episodes, {"labels": ["42"] * 5}) == [0, 1, 0, 0, 1]


@both_workers
@pytest.mark.parametrize("promise", ["multi_turn_enable", "dataset_additional_keys", None])
def test_length_counts_the_tokens_that_the_mask_gives_the_policy(worker, promise):
    prompt, ids, mask = rollout(*LOOKS_UP, assistant("No."))
    dock = LocalDock(cells_of([(prompt, ids, mask)], tool_call_num=[[1]]))
    config = {"scorers": {"short": {"type": "length", "unit": "tokens", "max_length": 1000, "buffer": 1000}}}
    keys, rl = ["response_mask"] * (promise == "dataset_additional_keys"), {promise: True} if promise else {}
    if promise:  # a transfer queue does not list its columns
        del dock.get_experience_status
    with opened(worker, config, POLICY, 1, keys, rl=rl) as made:
        made.init_transfer_dock(dock)
        made.compute_rm_score()
    assert sum(mask) < len(ids)
    assert dock.rewards() == pytest.approx([-sum(mask) / 1000])


@both_workers
def test_a_mask_column_that_is_never_filled_is_not_waited_for(worker):
    rows = [rollout(assistant("\\boxed{42}"))[:2]]
    assert dock_rewards(worker, MATH, POLICY, rows, {"labels": ["42"]}, more_columns=["response_mask"]) == [1]


@both_workers
def test_a_mask_of_another_length_fails_its_row(worker):
    prompt, ids, mask = rollout(assistant("\\boxed{42}"))
    with pytest.raises(RowError, match=r"Row 0 .*response_mask"):
        dock_rewards(worker, MATH, POLICY, [(prompt, ids, mask[:-1])], {"labels": ["42"]})


@both_workers
def test_scorers_get_messages_and_not_the_templates_words(worker):
    [sample] = seen(worker, [rollout(*LOOKS_UP, assistant("It is 42."))])
    assert sample.prompt == PROMPT
    assert [turn["role"] for turn in sample.response] == ["assistant", "tool", "assistant"]
    assert [(call.name, call.arguments) for call in sample.tool_calls] == [("multiply", {"terms": [6, 7]})]


def test_named_verifiers_keep_their_flat_text():
    """MindSpeed-RL's look at the last 100 characters, whoever wrote them."""
    episode = rollout(*LOOKS_UP, assistant("So."))
    rl = {"verifier_function": ["retool_reward"]}
    assert dock_rewards("RuleReward", None, POLICY, [episode], {"labels": ["42"]}, rl=rl) == [1]


@both_workers
def test_finish_reason_follows_the_last_token_and_the_trainers_limits(worker):
    prompt, ids, _ = rollout(assistant("123456789"))
    rows = [(prompt, ids), (prompt, ids[:-1]), (prompt, ids[:4])]

    def reasons(**options):
        return [sample.columns["finish_reason"] for sample in seen(worker, rows, **options)]

    assert reasons() == ["stop", "length", "length"]
    # The third stopped on a token that is also the pad token, which MindSpeed-RL drops.
    assert reasons(generate=SimpleNamespace(sampling_config={"max_tokens": 9})) == ["stop", "length", "stop"]
    by_context = SimpleNamespace(sampling_config={"max_tokens": 99}, max_model_len=len(prompt) + 9)
    assert reasons(generate=by_context) == ["stop", "length", "stop"]


@pytest.mark.parametrize(
    "categories", [["0", "1", "0", "12"], [[0], [1], [0], [2]], ["0", "math", " 0", "1"]], ids=["text", "ids", "names"]
)
def test_categories_share_the_rows_out_though_the_preprocessor_tokenizes_them(categories):
    rows, columns = [rollout(assistant("\\boxed{42}"))] * 4, {"labels": ["42"] * 4, "categories": categories}
    rl = {"rule_reward": True, "reward_resource": {"num_npus": 1}, "verifier_function": ["acc"]}
    assert dock_rewards("RewardWorkerBase", MATH, POLICY, rows, columns, rl=rl) == [1, None, 1, None]
    assert dock_rewards("RuleReward", None, POLICY, rows, columns, rl=rl) == [None, 1, None, 1]


def test_with_no_reward_worker_the_rule_worker_never_leaves_a_row():
    rows, columns = [rollout(assistant("\\boxed{42}"))] * 2, {"labels": ["42"] * 2, "categories": ["0", "1"]}
    right = MATH["scorers"]["right"]
    config = {"scorers": {f"c{n}": right | {"when": {"categories": n}, "weight": n + 2} for n in (0, 1)}}
    assert dock_rewards("RuleReward", config, POLICY, rows, columns, rl={"reward_resource": None}) == [2, 3]
    with pytest.raises(RowError, match="for a reward model, and the job has none"):
        rl = {"reward_resource": None, "verifier_function": ["acc"]}
        dock_rewards("RuleReward", None, POLICY, rows, columns, rl=rl)


@both_workers
def test_a_row_that_only_a_shaping_scorer_saw_is_no_silent_zero(worker):
    scorers = {"right": MATH["scorers"]["right"] | {"when": {"source": "math"}}, "fresh": {"type": "repetition"}}
    rows, columns = [rollout(assistant("\\boxed{42}"))] * 2, {"labels": ["42"] * 2, "source": ["math", "code"]}
    with pytest.raises(RowError, match="row 1"):
        dock_rewards(worker, {"scorers": scorers}, POLICY, rows, columns)
    assert dock_rewards(worker, {"scorers": scorers, "on_skip": -3}, POLICY, rows, columns)[1] == -3
    with pytest.raises(ConfigError, match=r"no column 'source'.*dataset_additional_keys"):
        dock_rewards(worker, {"scorers": scorers}, POLICY, rows, {"labels": columns["labels"]})


@both_workers
def test_the_jobs_overlong_penalty_applies_in_either_worker(worker):
    rl = {"overlong_buffer_enable": True, "overlong_buffer": 4, "rollout_max_tokens": 14}
    rows = [rollout(assistant("\\boxed{42}" + "." * dots)) for dots in (0, 2)]  # 11 and 13 tokens
    assert dock_rewards(worker, MATH, POLICY, rows, {"labels": ["42"] * 2}, rl=rl) == [0.75, 0.25]


def test_a_model_that_sleeps_is_refused_where_generation_is_not_awaited(model):
    config = {"scorers": {"m": {"type": "model", "model": str(model)}}, "sleep_between_steps": True}
    with pytest.raises(ConfigError, match="blocking: true"):
        dock_rewards("RuleReward", config, POLICY, [rollout(assistant("Hi"))], rl={"blocking": False})


def test_a_model_with_no_tokenizer_is_not_assumed_to_share_the_policys(model, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(model / name)
    rows, scorer = [([5, 6], [7, 8])], {"type": "model", "model": str(tmp_path)}
    with pytest.raises(ConfigError, match="retokenize: never"):
        dock_rewards("RuleReward", {"scorers": {"m": scorer}}, tiny_tokenizer(), rows)
    found = dock_rewards("RuleReward", {"scorers": {"m": scorer | {"retokenize": "never"}}}, tiny_tokenizer(), rows)
    assert found == pytest.approx(reference_scores(model, [[5, 6, 7, 8]])[:, 0], abs=1e-4)
