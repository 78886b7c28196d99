"""slime's reward function, `reward`, and `evaluate`, an evaluation function for jobs that run with `--group-rm`."""

import copy
import json
import math
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any

from mindspeed_reward.adapters.callers import callers_variable
from mindspeed_reward.adapters.connecting import connection_for
from mindspeed_reward.adapters.trainers_policy import TrainersPolicy
from mindspeed_reward.adapters.translation import label_columns, own_mask, sample_for
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.runtime.threads import result_of
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import submitted
from mindspeed_reward.tokens.loading import load_tokenizer
from mindspeed_reward.types import Reward

_SLIMES_OWN_ROLLOUT = "slime.rollout.sglang_rollout.generate_rollout"
_EVALUATE = "--eval-function-path mindspeed_reward.adapters.slime.evaluate"
_FINISH_REASONS = {"completed": "stop", "truncated": "length"}


async def reward(args: Any, samples: Any, **_: Any) -> Any:
    """Score one sample or a list, with the config that MINDSPEED_REWARD_CONFIG names."""
    is_list = isinstance(samples, list)
    rows = samples if is_list else [samples]
    if hasattr(args, "rows_to_evaluate"):
        args.rows_to_evaluate.extend(rows)
        answers = [_with_keys(args, math.nan) for _ in rows]
    else:
        is_group = is_list and bool(getattr(args, "group_rm", False))
        if is_group and getattr(args, "eval_interval", None) and args.eval_function_path == _SLIMES_OWN_ROLLOUT:
            raise ConfigError(f"slime's own evaluation stops the job under --group-rm. Add {_EVALUATE}.")
        callers = (callers_variable(name, "evaluation") for name in ("generate_and_rm", "generate_and_rm_group"))
        evaluating = next((said for said in callers if said is not None), None)
        answers = _answers(args, await submitted(lambda: _submit(args, rows, is_group, evaluating)))
    return answers if is_list else answers[0]


def evaluate(args: Any, rollout_id: int, data_source: Any, evaluation: bool = True) -> Any:
    """Run slime's own evaluation, which refuses `--group-rm`, and then score each data set in whole groups."""
    from slime.rollout.sglang_rollout import generate_rollout

    args = copy.copy(args)
    args.group_rm = False
    args.rows_to_evaluate = []
    output = generate_rollout(args, rollout_id, data_source, evaluation=evaluation)
    # A data set may have a reward function of its own.
    ours = set(map(id, args.rows_to_evaluate))
    key = getattr(args, "eval_reward_key", None) or getattr(args, "reward_key", None)
    for results in output.data.values():
        rows = [row for row in results["samples"] if id(row) in ours]
        for row, answer in zip(rows, _answers(args, result_of(_submit(args, rows, True, True))), strict=True):
            row.reward = answer
        results["rewards"] = [row.reward[key] if key else row.reward for row in results["samples"]]
    return output


def _submit(args: Any, rows: Sequence[Any], whole_groups: bool, evaluating: bool | None) -> Future[list[Reward]]:
    no_groups = None if whole_groups else f"slime gives whole groups only with --group-rm and {_EVALUATE}."
    known = {"group_is_whole": whole_groups, "evaluating": evaluating}
    connection = connection_for(no_groups=no_groups)
    return connection.submit([_sample(args, row, at, connection.config.columns, known) for at, row in enumerate(rows)])


def _answers(args: Any, rewards: Sequence[Reward]) -> list[Any]:
    on_skip = connection_for(no_groups=None).config.on_skip
    return [_with_keys(args, require_number(result, on_skip)) for result in rewards]


def _with_keys(args: Any, number: float) -> Any:
    keys = [key for name in ("reward_key", "eval_reward_key") if (key := getattr(args, name, None))]
    return dict.fromkeys(keys, number) if keys else number


def _sample(args: Any, row: Any, position: int, renames: Any, known: dict[str, Any]) -> Sample:
    policy = _policy(args.hf_checkpoint, json.dumps(getattr(args, "apply_chat_template_kwargs", None)))
    fields = {**(row.metadata or {}), **label_columns(row.label), "id": row.index, "group": row.group_index}
    if images := (row.multimodal_inputs or {}).get("images"):
        fields["images"] = images
    if row.tokens:
        split = len(row.tokens) - row.response_length
        rollout = Rollout(row.tokens[:split], row.tokens[split:], _mask(args, row))
    else:  # a generate function of the user's may keep only the text
        rollout = Rollout(policy.encode(policy.prompt_text(row.prompt)), policy.encode(row.response))
    messages = None if isinstance(row.prompt, str) else row.prompt
    reason = _FINISH_REASONS.get(getattr(getattr(row, "status", None), "value", ""))
    return policy.read(sample_for(messages, rollout, fields, position, renames, finish_reason=reason, **known))


def _mask(args: Any, row: Any) -> Sequence[int] | None:
    """The policy's tokens. slime can also mask those that the policy wrote in an earlier step."""
    masks_old_tokens = getattr(args, "partial_rollout", False) and getattr(
        args, "mask_offpolicy_in_partial_rollout", False
    )
    if not (masks_old_tokens and row.loss_mask and row.loss_mask[0] == 0):
        return own_mask(row.loss_mask)
    if getattr(row, "generate_function_path", None) or getattr(args, "custom_generate_function_path", None):
        raise InputError(
            f"sample {row.index}: --mask-offpolicy-in-partial-rollout has overwritten the mask of your generate "
            "function, so a tool's words cannot be told from the policy's. Leave that flag out."
        )
    return None


@cache
def _policy(checkpoint: str, options: str) -> TrainersPolicy:
    # With its own code, as slime has already loaded it in this process.
    return TrainersPolicy(load_tokenizer(checkpoint, trust_remote_code=True), json.loads(options))
