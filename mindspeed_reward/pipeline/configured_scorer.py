"""One scorer under the keys that every scorer takes: what it is shown, and what becomes of its answer."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from mindspeed_reward.errors import InputError
from mindspeed_reward.messages import THINK_OPEN
from mindspeed_reward.pipeline.calling import ScorerCalls
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.formulas import FormulaError, formula
from mindspeed_reward.pipeline.groups import GATED_OUT, INPUT_FAILED, PAST_FAILURE_RATE, has_failed
from mindspeed_reward.pipeline.tally import ScorerTally
from mindspeed_reward.pipeline.thinking import without_thinking
from mindspeed_reward.pipeline.turns import reduce_turns
from mindspeed_reward.rows.columns import MISSING, Columns, find_column
from mindspeed_reward.rows.plain_json import json_safe
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.types import Reward, Score, as_arrays

logger = logging.getLogger(__name__)

# How the reason starts where a scorer did not run.
_GATE_CLOSED = "Its gate is closed:"

FAILURE_WINDOW = 1000
FAILURE_WINDOW_MINIMUM = 100

# A caller's last change to what one scorer sees.
Adapt = Callable[[Sample], Sample]


def is_gate_closed(reward: Reward, scorer: str) -> bool:
    """Whether `only_if` kept this row from the scorer. A reward that was read back from a file does not say."""
    return reward.reasons.get(scorer, "").startswith(_GATE_CLOSED)


class ConfiguredScorer:
    """An open scorer with its gate, its `clip`, its `on_error` and its counts."""

    def __init__(self, config: PipelineConfig, name: str, scorer: Scorer, adapt: Adapt | None, continuing: bool):
        self.name = name
        self.settings = config.scorers[name]
        self.scorer = scorer
        self.calls = ScorerCalls(name, scorer, self.settings)
        self.tally = ScorerTally(name)
        # The scorers whose scores this one waits for.
        self.inputs = config.gate_inputs(name)
        self._gate = None if self.settings.only_if is None else formula(self.settings.only_if)
        self._gated_out_score = config.gated_out_score(name)
        self._adapt = adapt
        self._had_first_row = continuing
        self._recent: deque[bool] = deque()
        self._recent_failures = 0
        self._warned_of_stand_in = False

    @property
    def is_gated(self) -> bool:
        return self._gate is not None

    def passes_gate(self, reward: Reward) -> bool:
        """Whether to score a row whose inputs have finished. If not, this scorer's part of it is written."""
        if failed := next((name for name in self.inputs if has_failed(reward, name)), None):
            reward.errors[self.name] = f"{INPUT_FAILED}: {failed!r}"
            return False
        if self._gate is None:
            return True
        inputs = {name: reward.scores[name] for name in self._gate.names}
        try:
            if self._gate.evaluate(inputs):
                return True
        except FormulaError as error:
            self.write_score(Score(error=f"`only_if`: {error}"), reward)
            return False
        given = ", ".join(f"{name} = {'null' if score is None else f'{score:g}'}" for name, score in inputs.items())
        reward.reasons[self.name] = f"{_GATE_CLOSED} `{self.settings.only_if}` is false, with {given}."
        if self._gated_out_score == "worst":
            reward.extras[self.name] = {GATED_OUT: True}
        else:
            reward.scores[self.name] = self._gated_out_score
        return False

    def views(self, sample: Sample) -> list[Sample] | Score:
        """What the scorer is shown of a row: one sample, or with `per_turn` one for each turn. A Score is a failure."""
        found = self._with_columns(sample)
        if isinstance(found, Score):
            return found
        views = []
        for view in found.after_each_turn() if self.settings.per_turn else [found]:
            if self.settings.template_opens_think:
                view = replace(view, opening=THINK_OPEN)
            if self.settings.strip_think:
                if (stripped := without_thinking(view)) is None:
                    return Score(error="`strip_think` needs the response as text")
                view = stripped
            views.append(self._adapt(view) if self._adapt else view)
        return views

    def _with_columns(self, sample: Sample) -> Sample | Score:
        """The sample with the scorer's columns under their exact names. A first row that lacks one is refused."""
        for column in self.scorer.required_columns:
            if isinstance(sample.columns, dict) and dict.__contains__(sample.columns, column):
                continue
            value = find_column(sample, column)
            if value is not MISSING:
                sample = replace(sample, columns=Columns({**sample.columns, column: value}))
            elif self._had_first_row:
                return Score(error=f"the row has no column {column!r}")
            else:
                raise InputError(
                    f"scorer {self.name!r} needs the column {column!r}, and row {sample.id!r} has none (its other "
                    f"columns: {', '.join(map(str, sample.columns)) or 'none'}). Name the right column in the "
                    "scorer's settings, or limit the scorer with `when`."
                )
        self._had_first_row = True
        return sample

    def write_turn_scores(self, scores: Sequence[Score], sample: Sample, reward: Reward) -> None:
        """As `write_score`, for the scores after each of an episode's turns."""
        scores = [score if score.value is None else replace(score, value=self._clip(score.value)) for score in scores]
        score = reduce_turns(scores, self.settings.reduce_turns)
        if score.error is None:
            reward.turns[self.name] = [turn.value for turn in scores]
            if sample.rollout and len(ends := sample.rollout.ends_of_turns()) == len(scores):
                reward.turn_ends = ends
        self.write_score(score, reward)

    def write_score(self, score: Score, reward: Reward) -> None:
        """Write this scorer's part of a row. The score's value is finite."""
        if score.extras:
            reward.extras[self.name] = json_safe(score.extras)
        if score.reason is not None:
            reward.reasons[self.name] = score.reason
        if score.tokens is not None and score.error is None:
            reward.tokens[self.name] = as_arrays(score.tokens)
        if score.error is not None:
            self._write_failure(str(score.error), reward)
        elif score.value is not None:
            value = self._clip(score.value)
            reward.scores[self.name] = value
            self.tally.add_score(value)
            if self.settings.max_failure_rate is not None:
                self._count_in_window(False)

    def _clip(self, value: float) -> float:
        bounds = self.settings.clip
        return value if bounds is None else min(max(value, bounds[0]), bounds[1])

    def _write_failure(self, error: str, reward: Reward) -> None:
        self.tally.add_failure()
        reward.errors[self.name] = error
        stand_in = self.settings.on_error
        limit = self.settings.max_failure_rate
        if stand_in == "fail":
            return
        if limit is not None:
            self._count_in_window(True)
            failures = self._recent_failures
            rows = len(self._recent)
            if rows >= FAILURE_WINDOW_MINIMUM and failures / rows > limit:
                reward.errors[self.name] = f"{PAST_FAILURE_RATE} ({failures} of the last {rows} rows failed): {error}"
                return
        if stand_in != "group_mean":
            reward.scores[self.name] = stand_in
        if not self._warned_of_stand_in:
            self._warned_of_stand_in = True
            message = "scorer %r failed on row %r (%r). `on_error: %s` stands in for this and later failures"
            logger.warning(message, self.name, reward.id, error, stand_in)

    def _count_in_window(self, failed: bool) -> None:
        self._recent.append(failed)
        self._recent_failures += failed
        if len(self._recent) > FAILURE_WINDOW:
            self._recent_failures -= self._recent.popleft()
