"""Picks each group's best response, or its best and its worst, and writes them as TRL's trainers read them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mindspeed_reward.errors import InputError
from mindspeed_reward.messages import Content, Message, calls_of
from mindspeed_reward.pipeline.groups import advantages
from mindspeed_reward.rows.groups import group_key
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

Keep = Literal["best", "pairs"]


class Candidate(NamedTuple):
    """A response that has a reward."""

    sample: Sample
    reward: float


@dataclass(frozen=True)
class RowForm:
    """The form of every output row. TRL tells text from messages by a data set's first row, so all must agree."""

    has_messages: bool
    has_tools: bool

    @classmethod
    def for_samples(cls, samples: Iterable[Sample]) -> "RowForm":
        """Refuses a sample that cannot become training data."""
        has_messages = has_tools = False
        for sample in samples:
            if sample.prompt is None or sample.response is None:
                raise InputError(f"row {sample.id!r} has only tokens. Set `policy` in the config to read them as text.")
            if sample.images or sample.context_error:
                cause = sample.context_error or "it has images, and `select` writes only text"
                raise InputError(f"row {sample.id!r} cannot become training data: {cause}.")
            has_tools |= bool(sample.tools)
            has_messages |= has_tools or isinstance(sample.prompt, list) or isinstance(sample.response, list)
        return cls(has_messages, has_tools)

    def row(self, **responses: Sample) -> dict[str, Any]:
        """The samples share a prompt. Each one's response goes under its keyword."""
        first = next(iter(responses.values()))
        row: dict[str, Any] = {"prompt": _for_templates(first.prompt_messages) if self.has_messages else first.prompt}
        row |= {name: self._response(sample) for name, sample in responses.items()}
        if self.has_tools:
            row["tools"] = json.dumps(first.tools or [])  # as text, or Arrow would merge different tools' schemas
        return row

    def _response(self, sample: Sample) -> Content | None:
        if isinstance(sample.response, list):
            return _for_templates(sample.response)
        # A chat template shows the `<think>` that it opened only while the model is generating.
        text = (sample.opening or "") + (sample.response or "")
        return [{"role": "assistant", "content": text}] if self.has_messages else sample.response


def _for_templates(messages: Sequence[Message]) -> list[Message]:
    """Chat templates take a call's arguments as an object, where a server gives JSON text."""
    return [
        {**message, "tool_calls": _calls(message)} if message.get("tool_calls") else message for message in messages
    ]


def _calls(message: Message) -> list[dict[str, Any]]:
    calls = []
    for call in calls_of(message):
        identifier = {} if call.id is None else {"id": call.id}
        calls.append({**identifier, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
    return calls


@dataclass
class Selection:
    """The rules of one `select`, and its counts."""

    keep: Keep
    form: RowForm
    min_reward: float | None = None
    min_margin: float | None = None
    groups: int = 0
    written: int = 0
    failed_responses: int = 0
    # How many groups gave no row, by cause.
    left_out: Counter[str] = field(default_factory=Counter)

    def rows(self, groups: Iterable[Sequence[tuple[Sample, Reward]]]) -> Iterator[dict[str, Any]]:
        for group in groups:
            self.groups += 1
            self.failed_responses += sum(reward.status == "failed" for _, reward in group)
            picked = self._pick([Candidate(sample, own.reward) for sample, own in group if own.reward is not None])
            if isinstance(picked, str):
                self.left_out[picked] += 1
            else:
                self.written += 1
                yield picked

    def _pick(self, candidates: list[Candidate]) -> dict[str, Any] | str:
        """The group's row, or why it has none. Of equal rewards, the first is taken."""
        if not candidates:
            return "no response has a reward"
        if candidates[0].sample.evaluating:
            return "it is of an evaluation"
        finished = [candidate for candidate in candidates if not _is_cut_off(candidate.sample)]
        if not finished:
            return "every response was cut off"
        best = max(finished, key=_reward)
        if self.min_reward is not None and best.reward < self.min_reward:
            return "the best reward is under --min-reward"
        worst = min(_rivals(best, candidates), key=_reward, default=best)
        if self.keep == "pairs" and not advantages([best.reward, worst.reward])[0] > 0:
            return "no other response to its prompt has a lower reward"
        if self.min_margin is not None and best.reward - worst.reward < self.min_margin - 1e-9:
            return "the margin is under --min-margin"
        if self.keep == "best":
            return self.form.row(completion=best.sample)
        return self.form.row(chosen=best.sample, rejected=worst.sample)


def _rivals(best: Candidate, candidates: list[Candidate]) -> Iterator[Candidate]:
    """The other responses to the same prompt. The rows of a named group need not share one."""
    prompt = group_key(prompt=best.sample.prompt)
    for candidate in candidates:
        sample = candidate.sample
        is_same_task = sample.tools == best.sample.tools and group_key(prompt=sample.prompt) == prompt
        if is_same_task and sample.response_messages != best.sample.response_messages:
            yield candidate


def _reward(candidate: Candidate) -> float:
    return candidate.reward


def _is_cut_off(sample: Sample) -> bool:
    """A trainer would end such a response with the end token, and so teach a model to stop there."""
    answer = sample.final_answer
    return sample.finish_reason == "length" or (answer is not None and answer.cut_off)
