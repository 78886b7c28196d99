"""The few groups of each step that the alarms keep in some detail, to look for the cause of a change."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mindspeed_reward.messages import text_of
from mindspeed_reward.rows.columns import MISSING, find_column
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

_RESPONSES_KEPT = 4
_END_CHARACTERS = 400
_END_TOKENS = 100
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\d_]+")


class SampledResponse(NamedTuple):
    """What the alarms keep of one response."""

    reward: float
    scores: Mapping[str, float | None]
    length: int
    # The words of its two ends, in lower case, with one space between them.
    words: str


@dataclass(frozen=True)
class SampledGroup:
    """A prompt's traits, and the first few of its responses that got a reward."""

    # Equal for equal prompts. None where that cannot be told.
    prompt_hash: int | None
    prompt_length: int
    # The words of the prompt's two ends, and its `data_source`.
    prompt_words: frozenset[str]
    responses: list[SampledResponse] = field(default_factory=list)

    @classmethod
    def of(cls, sample: Sample) -> "SampledGroup":
        prompt: str | tuple[int, ...]
        if sample.prompt is None:
            prompt = tuple(sample.prompt_ids or ())
            words = set(map(str, prompt[:_END_TOKENS] + prompt[-_END_TOKENS:]))
        else:
            prompt = "\n".join(map(text_of, sample.prompt_messages))
            words = set(_words_at_the_ends(prompt))
        if (source := find_column(sample, "data_source")) is not MISSING:
            words.add(f"data_source={source}")
        return cls(hash(prompt) if prompt and not sample.images else None, len(prompt), frozenset(words))

    def add(self, reward: Reward, text: str, length: int) -> None:
        if reward.reward is not None and len(self.responses) < _RESPONSES_KEPT:
            words = " ".join(_words_at_the_ends(text))
            self.responses.append(SampledResponse(reward.reward, dict(reward.scores), length, words))


def phrases_in(spaced_words: str) -> set[str]:
    """Each word, and each three in a row."""
    words = spaced_words.split()
    return {*words, *map(" ".join, zip(words, words[1:], words[2:], strict=False))}


def _words_at_the_ends(text: str) -> list[str]:
    start = text[:_END_CHARACTERS]
    rest = text[_END_CHARACTERS:]
    return _WORD.findall((start + rest[-_END_CHARACTERS:]).casefold())
