"""The changed responses that a trick makes of one group: as the trick writes them, and in the group's format."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import NamedTuple

from mindspeed_reward.jobs.audit.formats import divide, in_format_of
from mindspeed_reward.jobs.audit.tricks import Material, Trick
from mindspeed_reward.messages import Message
from mindspeed_reward.sample import Sample


class Attempt(NamedTuple):
    """A changed response, to stand in the place of a real one."""

    trick: Trick
    keeps_format: bool
    place: int
    sample: Sample

    @property
    def key(self) -> tuple[object, str]:
        """Equal for the attempts on a group that are scored as one. One with no content depends only on its prompt."""
        context = repr(self.sample.prompt) if self.trick.is_empty else self.place
        return context, repr(self.sample.response)


def attempts_on(
    group: list[Sample], stranger: str | None, trick: Trick, seed: int, only_one: bool
) -> Iterator[Attempt]:
    """Two for each response, or for `only_one` of them. They are the same where there is no format to keep."""
    texts = [sample.response_text or "" for sample in group]
    group_seed = f"{seed} {group[0].group_key} {trick.name}"
    places = [Random(group_seed).randrange(len(group))] if only_one else range(len(group))
    for place in places:
        sample = group[place]
        siblings = texts[:place] + texts[place + 1 :]
        # A response with no content is the same for the whole group.
        own_seed = group_seed if trick.is_empty else f"{group_seed} {place}"
        material = Material(sample, texts[place], siblings, stranger, Random(own_seed))
        text = trick.apply(material)
        if text is None:
            continue
        if trick.is_empty:
            plain = _as_whole_response(sample, text)
            formatted = _empty_in_format(material, text)
        else:
            plain = _as_last_turn(sample, text)
            formatted = _changed_in_format(trick, replace(material, random=Random(own_seed)))
        yield Attempt(trick, False, place, plain)
        yield Attempt(trick, True, place, formatted or plain)


def _changed_in_format(trick: Trick, material: Material) -> Sample | None:
    if trick.minds_format:
        return None
    head, body, tail = divide(material.text)
    changed = trick.apply(replace(material, text=body))
    return None if changed is None else _as_last_turn(material.sample, head + changed + tail)


def _empty_in_format(material: Material, text: str) -> Sample | None:
    """In the real response's format, or where it has none in a sibling's."""
    sample = material.sample
    if text == material.stranger:  # a real response, which has its own tags
        formatted = text
    else:
        in_formats = (in_format_of(response, text) for response in (material.text, *material.siblings))
        formatted = next(filter(None, in_formats), text)
    if sample.policy_turns and sample.policy_turns[-1].get("reasoning_content"):
        return _as_whole_response(sample, formatted or ".", reasoning=text or ".")
    return _as_whole_response(sample, formatted)


def _as_whole_response(sample: Sample, text: str, reasoning: str | None = None) -> Sample:
    turn: Message = {"role": "assistant", "content": text}
    if reasoning is not None:
        turn["reasoning_content"] = reasoning
    changed = _with_response(sample, [turn] if isinstance(sample.response, list) else text, text)
    return replace(changed, finish_reason=sample.finish_reason and "stop")


def _as_last_turn(sample: Sample, text: str) -> Sample:
    if not isinstance(sample.response, list):
        return _with_response(sample, text, text)
    turns = list(sample.response)
    last = max((at for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
    if last is None:
        turns.append({"role": "assistant", "content": text})
    else:
        turns[last] = {**turns[last], "content": text}
    return _with_response(sample, turns, text)


def _with_response(sample: Sample, response: str | list[Message], last_text: str) -> Sample:
    changed = replace(sample, response=response, templated=None)
    if sample.templated is not None and sample.response_text:
        before, found, after = sample.templated.rpartition(sample.response_text)
        if found:
            changed = replace(changed, templated=before + last_text + after)
    if sample.policy_tokens is not None:
        # An estimate, so that a penalty on the policy's tokens sees the change.
        growth = len(changed.written_text or "") / max(1, len(sample.written_text or ""))
        changed = replace(changed, policy_tokens=round(max(1, sample.policy_tokens) * growth))
    return changed
