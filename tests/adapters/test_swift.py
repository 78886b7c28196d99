"""ms-swift's masks, which it does not pass, and its skipped rows."""

from contextlib import closing
from itertools import chain
from types import SimpleNamespace

import pytest

from mindspeed_reward.errors import InputError, RowError
from tests.adapters.senders import swift_module
from tests.chat_templates import ids_of, policy_tokenizer


def opened(folder, family="qwen3", **args):
    policy_tokenizer(family).save_pretrained(folder / "policy")
    with swift_module() as swift:
        return swift.MindSpeedReward(SimpleNamespace(model_dir=str(folder / "policy"), **args))


def one_turn(*stretches, family="qwen3", opening=""):
    """The reward function's arguments, and the turn's mask. Every second stretch is a scheduler's."""
    ids = [ids_of(policy_tokenizer(family), stretch) for stretch in stretches]
    chat = [{"role": "user", "content": "6 x 7?"}, {"role": "assistant", "content": opening + "".join(stretches)}]
    columns = {"completions": [chat[-1]["content"]], "messages": [chat], "solution": ["42"]}
    columns |= {"response_token_ids": [[list(chain(*ids))]], "rollout_infos": [{"num_turns": 2} if ids[1:] else {}]}
    return columns, [1 - place % 2 for place, stretch in enumerate(ids) for _ in stretch]


def test_a_result_inside_a_turn_is_not_the_policys_whatever_the_caller_is_named(configure, tmp_path):
    configure(scorers={"right": {"type": "math"}, "brief": {"type": "length", "target": 100, "unit": "characters"}})
    reward = opened(tmp_path)

    def renamed(*stretches):
        columns, mask = one_turn(*stretches)
        batch = [SimpleNamespace(response_loss_mask=[mask], response_token_ids=columns["response_token_ids"][0])]
        return reward(**columns)[len(batch) - 1]

    with closing(reward._connection):
        assert renamed("Ask.", " Answer: 42", "Hmm.") == pytest.approx(len("Ask.\nHmm.") / 100)
        assert renamed("Ask.", " Answer: 41", "42") == pytest.approx(1 + len("Ask.\n42") / 100)
        columns, mask = one_turn("Ask.", " Answer: 42", "Hmm.")
        assert reward(**columns, response_loss_mask=[[mask]]) == [pytest.approx(len("Ask.\nHmm.") / 100)]
        with pytest.raises(InputError, match="does not show its scheduler's `response_loss_mask`"):
            reward(**columns)


@pytest.mark.parametrize(("opening", "right"), [("<think>\n", 0), ("<think>\n\n</think>\n\n", 1), ("", 1)])
def test_thinking_is_open_where_ms_swifts_own_template_opened_it(configure, tmp_path, opening, right):
    configure(scorers={"right": {"type": "math"}})
    reward = opened(tmp_path, "qwen3_5")
    with closing(reward._connection):
        assert reward(**one_turn("So \\boxed{42}", family="qwen3_5", opening=opening)[0]) == [right]


def test_a_skipped_row_is_none_only_beside_another_reward_function(configure, tmp_path):
    """ms-swift sums None as 0."""
    columns = one_turn("skip")[0]
    beside_another, alone = (opened(tmp_path, reward_funcs=names) for names in (["ours", "format"], ["ours"]))
    configure(on_skip=-1)
    with_a_number = opened(tmp_path, reward_funcs=["ours"])
    assert (beside_another(**columns), with_a_number(**columns)) == ([None], [-1])
    with pytest.raises(RowError, match="on_skip"):
        alone(**columns)
    for reward in (beside_another, alone, with_a_number):
        reward._connection.close()
