"""slime's evaluation under --group-rm, and the masks that it uses for other things than tools."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from mindspeed_reward.adapters import slime
from mindspeed_reward.errors import ConfigError, InputError
from tests.adapters.senders import Case, said, slime_sample
from tests.chat_templates import policy_tokenizer


@pytest.fixture
def args(tmp_path):
    policy_tokenizer("qwen3").save_pretrained(tmp_path / "policy")
    return SimpleNamespace(hf_checkpoint=str(tmp_path / "policy"), reward_key=None, eval_reward_key=None)


def sample(text, **changes):
    return slime_sample(Case("qwen3", [said(text)]), **changes)


@pytest.mark.parametrize("key", [None, "score"])
def test_a_job_with_group_rm_evaluates_in_whole_groups(config, no_ray, args, monkeypatch, key):
    def generate_rollout(args, rollout_id, data_source, evaluation):
        """As slime's: it asks for one reward at a time, and its samples name no group."""
        assert evaluation and not args.group_rm
        samples = [sample(text, index=index, group_index=None) for index, text in enumerate(["x", "xxx"])]
        for each in samples:
            each.reward = asyncio.run(slime.reward(args, each))
        samples.append(sample("scored by the data set's own function", reward={key: 7} if key else 7))
        rewards = [each.reward[key] if key else each.reward for each in samples]
        return SimpleNamespace(data={"sums": {"rewards": rewards, "samples": samples}})

    monkeypatch.setitem(sys.modules, "slime.rollout.sglang_rollout", SimpleNamespace(generate_rollout=generate_rollout))
    vars(args).update(group_rm=True, reward_key=key, eval_interval=5)
    assert slime.evaluate(args, 0, None, evaluation=True).data["sums"]["rewards"] == [0.25, 0.75, 7]
    assert args.group_rm and not hasattr(args, "rows_to_evaluate")

    args.eval_function_path = "slime.rollout.sglang_rollout.generate_rollout"
    with pytest.raises(ConfigError, match=r"--eval-function-path mindspeed_reward\.adapters\.slime\.evaluate"):
        asyncio.run(slime.reward(args, [sample("x")]))


def test_tokens_that_slime_masks_as_old_or_unwanted_are_still_the_policys(configure, args):
    configure(scorers={"brief": {"type": "length", "target": 100, "unit": "characters"}})
    assert asyncio.run(slime.reward(args, sample("abcde", loss_mask=[0] * 6))) == pytest.approx(0.05)
    vars(args).update(partial_rollout=True, mask_offpolicy_in_partial_rollout=True)
    resumed = sample("abcde", loss_mask=[0, 0, 0, 1, 1, 1])
    assert asyncio.run(slime.reward(args, resumed)) == pytest.approx(0.05)
    args.custom_generate_function_path = "my.agent"
    with pytest.raises(InputError, match="overwritten the mask"):
        asyncio.run(slime.reward(args, resumed))
