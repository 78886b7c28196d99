"""1 for a response whose final answer equals the gold one, else 0."""

import re
from collections.abc import Awaitable, Mapping
from typing import ClassVar, Literal, TypeAlias

from pydantic import Field

from mindspeed_reward.runtime.pool import Stopped, open_pool
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.finding import Answer, find_answer
from mindspeed_reward.scorers.answers.gold import is_laid_out, is_stored_list
from mindspeed_reward.scorers.answers.hedges import NOT
from mindspeed_reward.scorers.answers.letters import find_pick
from mindspeed_reward.scorers.answers.questions import question_of
from mindspeed_reward.scorers.answers.verdicts import Verdict, as_score, cut_off, no_answer, score_pick, shown
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column
from mindspeed_reward.scorers.math.arithmetic import Arithmetic, NeedsProcessError
from mindspeed_reward.scorers.math.checking import Comparison, describe, load_checker
from mindspeed_reward.scorers.math.gold import Gold, gold_texts, read_gold, unreadable
from mindspeed_reward.scorers.math.reading import IN_NUMBERS, IN_WORDS, has_mathematics, is_formula
from mindspeed_reward.scorers.math.values import Quantity, Sequence, Set, Text
from mindspeed_reward.scorers.stalls import Stalls
from mindspeed_reward.types import Score

# A reply that says no more than "Done." is at most this long.
_LONGEST_SIGN_OFF = 80
_DECLINES = re.compile(rf"{NOT}|\b(?:no|sorry|unable|unsure|give up)\b|不|无法", re.IGNORECASE)


class MathSettings(Scorer.Settings):
    free_keys: ClassVar[frozenset[str]] = Scorer.Settings.free_keys | {"run_in"}

    type: str = "math"
    # The column with the gold answer: a number, LaTeX, or a list of right answers.
    answer: str = "answer"
    # Whether only a `\boxed{}` counts as an answer.
    require_box: bool = False
    # The seconds of CPU time that one comparison may take. An answer that needs more scores 0.
    timeout: float = Field(default=5, gt=0)
    # The memory that one comparison may take. An answer that needs more scores 0.
    memory_mb: int = Field(default=1024, ge=64)
    # Where comparisons run that may take long: in processes on this machine, or on every node of a Ray cluster.
    run_in: Literal["processes", "ray"] = "processes"
    # Processes on a machine; None is one a core, up to 16.
    workers: int | None = Field(default=None, ge=1)


class MathScorer(Scorer):
    """Reads the gold and the final answer as typed values, and compares them."""

    Settings: TypeAlias = MathSettings
    applies_timeout = True

    def __init__(self, settings: MathSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.answer,)
        # A second attempt tells an answer that crashes the checker from a process that something else killed.
        self._pool = open_pool(
            "The math scorer", load_checker, settings.workers, settings.memory_mb, attempts=2, run_in=settings.run_in
        )
        self._stalls = Stalls()

    def score(self, sample: Sample) -> Score | Awaitable[Score]:
        final = sample.final_answer
        if final is None:
            return NO_TEXT
        question = question_of(sample)
        column = sample.columns.get(self.settings.answer)
        try:
            texts = gold_texts(column, question)
        except ValueError as error:
            return bad_column(self.settings.answer, error)
        golds = [read_gold(text) for text in texts]
        if final.cut_off:
            return self._unless_unreadable(cut_off(_described(golds)), golds)
        if letters := [gold.letter for gold in golds if gold.letter]:
            pick = find_pick(final.text, require_box=self.settings.require_box)
            if pick.letters and not is_formula(pick.answer, question):
                return score_pick(pick, letters)
        answer = self._find(sample, final.text, golds)
        if not answer.texts:
            return self._unless_unreadable(no_answer(_described(golds)), golds)
        if is_stored_list(column) and is_stored_list(answer.texts[0]):  # The list may itself be the answer.
            texts = [*texts, str(column)]
        comparison = Comparison(answer, texts, question)
        try:
            verdict = comparison.verdict(Arithmetic())
        except NeedsProcessError:
            return self._compare_in_process(comparison, golds)
        return self._unless_unreadable(_scored(verdict, answer), golds)

    def take_counts(self) -> Mapping[str, float]:
        return self._stalls.take()

    def close(self) -> None:
        self._pool.close()

    def _find(self, sample: Sample, reply: str, golds: list[Gold]) -> Answer:
        in_words = all(isinstance(gold.values[0], Text) for gold in golds)
        expected = IN_WORDS if in_words else IN_NUMBERS
        if not isinstance(golds[0].values[0], Quantity):
            has_parts = isinstance(golds[0].values[0], Set | Sequence)
            expected = expected._replace(has_parts=has_parts, has_lines=is_laid_out(golds[0].text))
        answer = find_answer(reply, expected, self.settings.require_box)
        # A reply that only signs off stands by the box that its finished thinking ends with.
        is_short = answer.source == "text" and 0 < len(reply) <= _LONGEST_SIGN_OFF
        if is_short and not (in_words or has_mathematics(reply) or _DECLINES.search(reply)):
            thought = find_answer(sample.last_turn or "", expected)
            return thought if thought.source == "box" else answer
        return answer

    async def _compare_in_process(self, comparison: Comparison, golds: list[Gold]) -> Score:
        result = await self._pool.run(comparison, self.settings.timeout)
        stall = self._stalls.note(result, out_of_memory=result is None)
        if result is None or isinstance(result, Stopped):
            given = f"`{shown(', '.join(comparison.answer.texts))}`, which could not be worked out within the limits"
            result = Verdict(0.0, stall["outcome"], _described(golds), given)
        return self._unless_unreadable(_scored(result, comparison.answer, **stall), golds)

    def _unless_unreadable(self, score: Score, golds: list[Gold]) -> Score:
        """Against a gold that cannot be read, a 0 would not be the policy's doing."""
        broken = [gold.text for gold in golds if gold.is_unreadable]
        return bad_column(self.settings.answer, unreadable(broken[0])) if broken and not score.value else score


def _scored(verdict: Verdict, answer: Answer, **extras: str) -> Score:
    return as_score(verdict, answer, answer=shown(", ".join(answer.texts).removesuffix(".")), **extras)


def _described(golds: list[Gold]) -> str:
    return " or ".join(describe(gold.values[0], gold.text) for gold in golds[:3])
