"""ms-swift's rows as samples. It gives the conversation, and the tokens of each of the policy's turns apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from mindspeed_reward.adapters.callers import callers_value
from mindspeed_reward.adapters.trainers_policy import TrainersPolicy
from mindspeed_reward.adapters.translation import own_mask, sample_for
from mindspeed_reward.errors import InputError
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.rows.rollouts import finish_reason
from mindspeed_reward.sample import Sample
from mindspeed_reward.thinking import THINKING_MARKERS

# One for each of a row's sampled turns, or none.
Masks = Sequence[Sequence[int]]

_LONGEST_OPENING = 64  # characters


def loss_masks(rows: Sequence[Mapping[str, Any]], *, has_scheduler: bool) -> list[Masks]:
    """Each row's masks. A scheduler may put a tool's result inside a turn, and newer versions do not pass its mask."""
    if not rows or "response_loss_mask" in rows[0]:
        return [row["response_loss_mask"] or () for row in rows]
    ids = [row.get("response_token_ids") for row in rows]

    def are_these_rows(value: Any) -> bool:
        is_list = isinstance(value, list) and len(value) == len(rows)
        return is_list and hasattr(value[0], "response_loss_mask") and [own.response_token_ids for own in value] == ids

    if (samples := callers_value(are_these_rows)) is not None:
        return [sample.response_loss_mask or () for sample in samples]
    if any(ids) and (has_scheduler or any(row.get("rollout_infos") for row in rows)):
        raise InputError(
            "This version of ms-swift does not show its scheduler's `response_loss_mask`, so a tool's words cannot be "
            "told from the policy's. Use a version of ms-swift that docs/trainers/README.md lists."
        )
    return [()] * len(rows)


def sample_from_chat(
    policy: TrainersPolicy | None,
    chat: Sequence[Mapping[str, Any]],
    row: Mapping[str, Any],
    masks: Masks,
    position: int,
    renames: Mapping[str, str],
    **known: Any,
) -> Sample:
    fields = dict(row)
    if "solution" in row:  # ms-swift's name for the gold answer
        fields.setdefault("answer", row["solution"])
    if row.get("prompt_id"):  # in a rollout of several turns, the messages before the last differ
        fields.setdefault("group", row["prompt_id"])
    known["finish_reason"] = finish_reason(row.get("finish_reason"))
    sampled = row.get("response_token_ids") or []
    if sampled and isinstance(sampled[0], int):
        sampled = [sampled]
    chat = [{key: value for key, value in turn.items() if value is not None} for turn in chat]
    start = _first_policy_turn(chat, len(sampled))
    prompt = [_as_text(policy, turn, position) for turn in chat[:start]]
    if policy is None:
        if any(0 in mask for mask in masks):
            raise InputError(f"row {position} has masked tokens, and ms-swift named no model to decode them.")
        turns = [_as_text(None, turn, position) for turn in chat[start:]]
        return sample_for(prompt, turns, fields, position, renames, **known)

    prompt_text = policy.prompt_text(prompt, _listed_tools(row), **(row.get("chat_template_kwargs") or {}))
    own = [turn for turn in chat[start:] if _is_raw(turn)]
    if len(sampled) != len(own):
        sampled, masks = [None] * len(own), ()
    masks = masks or [()] * len(own)
    rollouts = [_rollout(policy, prompt_text, *parts) for parts in zip(own, sampled, masks, strict=True)]
    if len(chat) - start == len(rollouts) == 1:
        return policy.read(sample_for(prompt, rollouts[0], fields, position, renames, **known))
    written = iter(policy.turns(rollouts))
    turns = [read for turn in chat[start:] for read in (next(written) if _is_raw(turn) else [turn])]
    count = sum(rollout.policy_tokens for rollout in rollouts)
    return sample_for(prompt, turns, fields, position, renames, policy_tokens=count, **known)


def _rollout(
    policy: TrainersPolicy, prompt: str, turn: Mapping[str, Any], ids: Sequence[int] | None, mask: Sequence[int]
) -> Rollout:
    """One of the policy's turns. Its content is text, or token ids, alone or beside their mask."""
    content = turn["content"]
    if not isinstance(content, str):
        mask = mask or (content.get("loss_scale") if isinstance(content, Mapping) else None) or ()
        return Rollout(policy.encode(prompt), ids or _token_ids(content), own_mask(mask))
    # ms-swift has templates of its own, and puts before the text whatever thinking they opened or closed.
    opening = _opening(content, policy.text(ids)) if ids else ""
    return Rollout(policy.encode(_without_opening(prompt) + opening), ids or policy.encode(content), own_mask(mask))


def _opening(content: str, sampled: str) -> str:
    """What stands in a turn's text before the sampled tokens, which also hold its end token."""
    if not content.lstrip().startswith(tuple(start for start, _ in THINKING_MARKERS)):
        return ""
    starts = (start for start in range(_LONGEST_OPENING) if sampled.startswith(content[start : start + 16]))
    return content[: next(starts, 0)]


def _without_opening(prompt: str) -> str:
    """A prompt without the block of thinking that its template opened at the end, or opened and closed."""
    for start, end in THINKING_MARKERS:
        before, found, after = prompt.rpartition(start)
        if found and after.strip() in ("", end.strip()):
            return before
    return prompt


def _first_policy_turn(turns: Sequence[Mapping[str, Any]], sampled_turns: int) -> int:
    """The turns that were sampled are the last ones. Without their number, they follow the user's last turn."""
    answers = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]
    if 0 < sampled_turns <= len(answers):
        return answers[-sampled_turns]
    asked = max((place for place, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
    return next(place for place in answers if place > asked)


def _is_raw(turn: Mapping[str, Any]) -> bool:
    """Whether this is a turn of the policy's, as it wrote it."""
    return turn["role"] == "assistant" and not turn.get("tool_calls")


def _token_ids(content: Any) -> Any:
    ids = content.get("token_ids") if isinstance(content, Mapping) else content
    return ids if isinstance(ids, list) and all(type(token) is int for token in ids) else None


def _as_text(policy: TrainersPolicy | None, turn: Mapping[str, Any], position: int) -> Mapping[str, Any]:
    if (ids := _token_ids(turn.get("content"))) is None:
        return turn
    if policy is None:
        raise InputError(f"row {position} has a turn as token ids, and ms-swift named no model to decode it.")
    return {**turn, "content": policy.tokenizer.decode(ids, skip_special_tokens=True)}


def _listed_tools(row: Mapping[str, Any]) -> list[Any] | None:
    """The row's tools, as the schemas that a chat template takes."""
    return sample_for("", "", {"tools": row.get("tools")}, 0, {}).tools
