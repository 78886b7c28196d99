"""A language model's verdict on a response: one for the whole, or one for each criterion of a rubric."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from mindspeed_reward.runtime.loop import run_together
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import NO_TEXT
from mindspeed_reward.scorers.judge.base import JudgingScorer, least_sure
from mindspeed_reward.scorers.judge.criteria import Criterion, read_criteria, share_of_points
from mindspeed_reward.scorers.judge.question import Question, QuestionForm, frame
from mindspeed_reward.scorers.judge.settings import JudgeSettings
from mindspeed_reward.scorers.judge.verdicts import Verdicts
from mindspeed_reward.types import Score

_DEFAULT_RUBRIC = "How helpful, correct and harmless is the response? Its length alone counts for nothing."
_ABOUT_CRITERIA = "One criterion follows the response. It may describe a fault: say only whether the response meets it."
# Short, as it is computed again for each criterion, and in an order that even a tiny model answers at once.
_YES_OR_NO = "Answer Yes or No: does the response meet the criterion?"


class JudgeScorer(JudgingScorer):
    """The `judge` scorer."""

    Settings: TypeAlias = JudgeSettings

    def __init__(self, settings: JudgeSettings) -> None:
        super().__init__(settings)
        criteria = settings.criteria
        self._forms = question_forms(settings, self._judge.control_tokens)
        columns = [name for form in self._forms for name in form.columns]
        self.required_columns = list(dict.fromkeys([*columns, criteria] if isinstance(criteria, str) else columns))

    async def score(self, sample: Sample) -> Score:
        if not all(form.has_text(sample) for form in self._forms):
            return NO_TEXT
        criteria, writers = self.settings.criteria, [partial(form.fill, [sample]) for form in self._forms]
        if criteria is None:
            return await self._judge.ask(writers[0], [sample])
        if isinstance(criteria, str):
            try:
                criteria = read_criteria(sample.columns[criteria])
            except ValueError as error:
                return Score(error=f"in the column {criteria!r}, {error}")
            writers = [partial(writers[0], criterion=one.criterion) for one in criteria]
        return await self._by_criteria(sample, criteria, list(writers))

    async def _by_criteria(
        self, sample: Sample, criteria: list[Criterion], writers: list[Callable[[], Question]]
    ) -> Score:
        verdicts = await run_together(self._judge.ask(write, [sample]) for write in writers)
        met = [verdict.value for verdict in verdicts]
        extras = {"criteria": met, **least_sure(verdicts)}
        if None in met:
            place = met.index(None)
            return Score(error=f"criterion {place + 1} has no verdict: {verdicts[place].error}", extras=extras)
        shares = [share or 0.0 for share in met]
        listed = ", ".join(f"{share:.2g} of {one.points:g}" for one, share in zip(criteria, shares, strict=True))
        reason = f"The share met of each criterion's points is {listed}."
        return Score(share_of_points(criteria, shares), extras=extras, reason=reason)


def question_forms(settings: JudgeSettings, control_tokens: Sequence[str] = ()) -> list[QuestionForm]:
    """The questions that a row is asked: one for each criterion in the config, or else a single one."""
    form = partial(QuestionForm, settings, _template(settings), control_tokens)
    if isinstance(settings.criteria, list):
        return [form(fixed={"criterion": one.criterion}) for one in settings.criteria]
    return [form(given=["criterion"] if settings.criteria else [])]


def _template(settings: JudgeSettings) -> str:
    instruction = Verdicts(settings.verdicts).instruction(settings.verdict)
    if settings.criteria is None:
        return frame(settings, _DEFAULT_RUBRIC, instruction)
    if settings.scale:
        ending = f"How well does the response meet the criterion? {instruction}"
    elif settings.choices or settings.verdict == "text":
        ending = f"Does the response meet the criterion? {instruction}"
    else:
        ending = _YES_OR_NO
    return frame(settings, _ABOUT_CRITERIA, f"{{{{ criterion }}}}\n\n{ending}")
