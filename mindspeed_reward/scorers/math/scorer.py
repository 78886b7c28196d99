"""1 for a response whose final answer equals the gold one, else 0."""

from collections.abc import Awaitable, Mapping
from functools import partial
from typing import ClassVar, Literal, TypeAlias

from pydantic import Field

from mindspeed_reward.messages import text_of
from mindspeed_reward.runtime.pool import Stopped, open_pool
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column
from mindspeed_reward.scorers.math.answers import Answer
from mindspeed_reward.scorers.math.checking import WRONG, Verdict, judge, load_checker
from mindspeed_reward.scorers.math.equivalence import Comparison
from mindspeed_reward.scorers.math.gold import gold_answers
from mindspeed_reward.scorers.stalls import Stalls
from mindspeed_reward.types import Score

_SHOWN_CHARACTERS = 200


class MathSettings(Scorer.Settings):
    free_keys: ClassVar[frozenset[str]] = Scorer.Settings.free_keys | {"run_in"}

    type: str = "math"
    # The column with the gold answer: a number, LaTeX, or a list of right answers.
    answer: str = "answer"
    require_box: bool = False
    timeout: float = Field(default=5, gt=0)
    memory_mb: int = Field(default=1024, ge=64)
    run_in: Literal["processes", "ray"] = "processes"
    # Processes on a machine; None is one a core, up to 16.
    workers: int | None = Field(default=None, ge=1)


class MathScorer(Scorer):
    Settings: TypeAlias = MathSettings
    applies_timeout = True

    def __init__(self, settings: MathSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.answer,)
        # A second attempt tells an answer that crashes the checker from a process that something else killed.
        self._pool = open_pool(
            "The math scorer", load_checker, settings.workers, settings.memory_mb, attempts=2, run_in=settings.run_in
        )
        self._stalls = Stalls("math")

    def score(self, sample: Sample) -> Score | Awaitable[Score]:
        text = sample.last_turn
        if text is None:
            return NO_TEXT
        try:
            golds = gold_answers(sample.columns.get(self.settings.answer))
        except ValueError as error:
            return bad_column(self.settings.answer, error)
        answer, verdict = judge(text, golds, self.settings.require_box, partial(_question, sample))
        return self._score(answer, verdict, {}) if isinstance(verdict, Verdict) else self._compare(answer, verdict)

    def take_counts(self) -> Mapping[str, float]:
        return self._stalls.take()

    def close(self) -> None:
        self._pool.close()

    async def _compare(self, answer: Answer | None, comparison: Comparison) -> Score:
        verdict = await self._pool.run(comparison, self.settings.timeout)
        if isinstance(verdict, Stopped):
            return self._score(answer, WRONG, self._stalls.note(verdict))
        return self._score(answer, verdict, self._stalls.note(verdict, verdict.out_of_memory))

    def _score(self, answer: Answer | None, verdict: Verdict, extras: dict[str, str]) -> Score:
        if verdict.error is not None:
            return bad_column(self.settings.answer, verdict.error)
        if answer is None:
            return Score(0.0, extras={"outcome": "no_answer"})
        return Score(float(verdict.right), extras={"answer": answer.text[-_SHOWN_CHARACTERS:], **extras})


def _question(sample: Sample) -> str:
    asked = [text_of(message) for message in sample.prompt_messages if message.get("role") == "user"]
    return asked[-1][-LONGEST_ANSWER:] if asked else ""
