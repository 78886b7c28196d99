"""verl's managers, ours and its own."""

import asyncio
import sys
from types import ModuleType

import pytest

from mindspeed_reward.adapters import connecting, verl
from mindspeed_reward.adapters.verl_job import VerlJob, overlong_penalty
from mindspeed_reward.errors import ConfigError, InputError, RowError
from mindspeed_reward.pipeline.record import read_record
from tests.adapters.senders import PROMPT, Case, VerlsOwnManager, case_of, said, verl_row
from tests.chat_templates import policy_tokenizer


def verls(**trainer):
    return {"actor_rollout_ref": {"rollout": {"n": 2, "val_kwargs": {"n": 1}}}, "trainer": trainer}


def test_verls_rows_meet_their_group_and_a_bad_one_fails_it_at_once(config, no_ray):
    job = VerlJob(verls(), policy_tokenizer("qwen3"))

    async def score(*rows):
        return await asyncio.gather(*(job.score(*row) for row in rows), return_exceptions=True)

    rows = [
        verl_row(Case("qwen3", [said(answer)]), uid=uid, global_steps=7)
        for uid, answer in zip("abab", ["x", "y", "xxx", "y"], strict=True)
    ]
    assert [(info["score"], info["acc"]) for info in asyncio.run(score(*rows))] == [
        (n, n) for n in (0.25, 0.5, 0.75, 0.5)
    ]
    assert {(row.trainer_step, row.evaluating) for row in read_record(config.parent / "record")} == {(7, False)}

    miscounted = verl_row(Case("qwen3", [said("x")]), uid="c", __num_turns__=4)
    good, bad = asyncio.run(score(verl_row(Case("qwen3", [said("x")]), uid="c"), miscounted))
    assert isinstance(good, RowError) and isinstance(bad, InputError)


def test_groups_are_refused_where_their_size_is_not_known(config):
    with pytest.raises(ConfigError, match="does not say when it validates"):
        VerlJob(verls(use_v1=False, test_freq=5))
    with pytest.raises(ConfigError, match="one at a time"):
        connecting.connection_for()


def test_dapos_overlong_penalty():
    buffer = {"enable": True, "len": 20, "penalty_factor": 2}
    verl = {"reward": {"reward_kwargs": {"overlong_buffer_cfg": buffer, "max_resp_len": 100}}}
    assert [overlong_penalty(verl, length) for length in (10, 80, 85, 100)] == [0, 0, -0.5, -2]
    assert overlong_penalty({}, 100) is None


def plain_score(family, story, **extra_info):
    """verl runs the plain function on a thread, from which the row's tokens cannot be reached."""
    case = case_of(family, story)
    manager = VerlsOwnManager(case, verl.compute_score)
    return asyncio.run(manager.run_single(case, raw_prompt=PROMPT, **extra_info))["score"]


def test_the_plain_function_scores_only_text_that_has_lost_nothing(configure):
    configure(scorers={"right": {"type": "math"}})
    # The template opens the thinking, so nothing in the cut-off text says that it is a thought.
    assert [plain_score("qwen3_5", story, num_turns=2) for story in ("cut off", "wrong", "right")] == [0, 0, 1]
    assert plain_score("qwen3", "gives up after a tool", num_turns=4) == 0
    for family in ("gpt_oss", "gemma4", "mistral"):
        with pytest.raises(InputError, match=r"deleted the tokens that mark.*acompute_score"):
            plain_score(family, "wrong", num_turns=2)
    with pytest.raises(InputError, match=r"no count of turns.*acompute_score"):
        plain_score("qwen3", "right")


def test_a_manager_that_cannot_be_reached_needs_the_configs_policy(configure, monkeypatch, tmp_path):
    """As verl's `remote` manager, which calls the function in another process."""
    monkeypatch.setitem(sys.modules, "verl", ModuleType("verl"))
    configure(scorers={"right": {"type": "math"}})
    given = ("sums", case_of("qwen3_5", "cut off").bare_text, "42", {"num_turns": 2, "question": "6 x 7?"})
    with pytest.raises(InputError, match="Set `policy`"):
        verl.compute_score(*given)
    connecting._connections.popitem()[1].close()
    policy_tokenizer("qwen3_5").save_pretrained(tmp_path / "policy")
    configure(scorers={"right": {"type": "math"}}, policy="policy")
    assert verl.compute_score(*given)["score"] == 0


def test_text_of_several_turns_is_read_only_where_the_count_of_turns_agrees(configure):
    configure(scorers={"acc": {"type": "length", "target": 10, "unit": "characters", "weight": 2}})
    text = "ab\nuser\n<tool_response>\nlong result\n</tool_response>\nassistant\ncd"
    answer = verl.compute_score("sums", text, "2", {"num_turns": 4})
    assert (answer["score"], answer["acc"]) == (1, 0.5)
    assert verl.compute_score("sums", text, "2", {"num_turns": 2})["score"] == 0  # the policy wrote all of it
    llamas = "abipython\n\nresultassistant\n\ncd"
    unread = [(text, {}), (text, {"num_turns": 6}), ("ab\nipython\nresult", {"num_turns": 4})]
    for solution, extra_info in (*unread, (llamas, {"num_turns": 4}), (llamas, {})):
        with pytest.raises(InputError, match="PromptRewardManager"):
            verl.compute_score("sums", solution, "2", extra_info)
