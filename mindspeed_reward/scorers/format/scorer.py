"""1 for a response that is laid out as asked, else 0."""

import re
from collections.abc import Awaitable
from functools import partial
from typing import Literal, TypeAlias

from pydantic import Field, field_validator, model_validator

from mindspeed_reward.runtime.pool import ProcessPool, Stopped
from mindspeed_reward.runtime.threads import default_workers
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.format import rules
from mindspeed_reward.types import Score

_STYLES = {"think_answer": rules.think_answer_fault, "think": rules.think_fault, "boxed": rules.boxed_fault}
_MOST_WORKERS = 4
_MEMORY_MB = 1024


class FormatSettings(Scorer.Settings):
    type: str = "format"
    # Thinking and then an `<answer>` block, thinking and then any text, or a final answer with a `\boxed{}`.
    style: Literal["think_answer", "think", "boxed"] = "think_answer"
    # A regular expression to search for, in place of `style`.
    pattern: str | None = None
    # The seconds allowed for one search for `pattern`.
    timeout: float = Field(default=2, gt=0)

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _one_rule(self) -> "FormatSettings":
        if self.pattern is not None and self.style != "think_answer":
            raise ValueError("give either `style` or `pattern`; for both, use two scorers")
        return self


class FormatScorer(Scorer):
    """The `format` scorer."""

    Settings: TypeAlias = FormatSettings
    shapes_only = True
    reads_every_turn = False
    applies_timeout = True

    def __init__(self, settings: FormatSettings) -> None:
        super().__init__(settings)
        self._pool = None
        if settings.pattern is not None:
            setup = partial(rules.load_pattern, settings.pattern)
            self._pool = ProcessPool("The format scorer", setup, min(default_workers(), _MOST_WORKERS), _MEMORY_MB, 2)

    def score(self, sample: Sample) -> Score | Awaitable[Score]:
        if sample.response is None:
            return NO_TEXT
        if self._pool:
            return self._search(self._pool, rules.spellings(sample))
        fault = _STYLES[self.settings.style](sample)
        return Score(float(fault is None), reason=fault or f"The response has the layout `{self.settings.style}`.")

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    async def _search(self, pool: ProcessPool, texts: list[str]) -> Score:
        found = await pool.run(texts, self.settings.timeout)
        if isinstance(found, Stopped):
            advice = "Simplify it: nested repeats such as (a+)+ are the usual cause"
            return Score(error=f"the pattern {found.reason}. {advice}")
        return Score(float(found), reason=f"The pattern is {'' if found else 'not '}found in the response.")
