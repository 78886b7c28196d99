"""The class that every scorer extends, ours and yours."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.settings import ScorerSettings
from mindspeed_reward.types import Score

if TYPE_CHECKING:
    from mindspeed_reward.tokens.policy import Policy

Unit = Literal["row", "batch", "group"]


class Scorer:
    """Turns samples into scores. Write one of `score`, `score_group` and `score_batch`, plain or async.

        class Polite(Scorer):
            class Settings(Scorer.Settings):
                word: str = "please"

            def score(self, sample: Sample) -> float:
                return float(self.settings.word in sample.response_text)

    A score is a number, a Score, or None for "does not apply". A plain method may also return an awaitable of its
    result. Plain methods run one call at a time on a thread of the scorer's own, and async ones side by side on the
    pipeline's event loop. An exception fails the rows of that call. A RewardError means that the scorer itself is
    broken, and reaches the caller. The pipeline applies the keys that all scorers take.
    """

    Settings: TypeAlias = ScorerSettings

    # What a scorer tells the pipeline about itself. Most need none of these.

    # Columns that the pipeline makes sure of: each sample has them in `columns`, under exactly these names.
    required_columns: Sequence[str] = ()
    # To run after the other scorers, and find their scores in `sample.scores`.
    reads_scores = False
    # To have plain methods run in the thread that called the pipeline.
    runs_in_caller = False
    # For a scorer with a queue of its own, as only it knows when a row's work starts.
    applies_timeout = False

    # It tells right from wrong, so the alarms watch it. A scorer that gives only 0 and 1 need not say so.
    is_check = False
    # It only adjusts a reward, as a length penalty does. A row that `when` keeps from every other scorer is skipped.
    shapes_only = False
    # False where 0 is not a bad score, as for a reward model. With `only_if`, it needs `clip` or `otherwise: worst`.
    has_natural_zero = True
    # It is there for its `Score.tokens`, so it counts as scoring a row even with a weight of 0.
    is_teacher = False
    # Whether its score depends on which of the earlier turns the policy wrote. None means that it does, unless it is
    # a check. Without `policy_turns` in the config, rows that leave this in doubt are then refused.
    reads_every_turn: bool | None = None
    # An adapter that has no prompt to give refuses the config.
    needs_prompt = False
    # It is faster when a prompt's responses arrive together.
    shares_prompts = False
    # It is opened last, so that a mistake in another scorer does not wait for it.
    loads_slowly = False
    # `serve` warns before it lets a network reach it.
    runs_responses = False
    # It would take a policy's token ids for its own, so a dock gives it text where they may differ.
    reads_token_ids = False
    # Copies of a model that work side by side. `score` keeps that many times more rows in flight.
    replicas = 1

    def __init__(self, settings: Any) -> None:
        """Load what is needed here: the scorer is ready when this returns."""
        self.settings = settings

    @classmethod
    def unit(cls, settings: Any) -> Unit:
        """Which of the three methods is called."""
        if cls.score_group is not Scorer.score_group:
            return "group"
        return "row" if cls.score_batch is Scorer.score_batch else "batch"

    def score(self, sample: Sample) -> Any:
        """The score of one sample."""
        raise NotImplementedError

    def score_group(self, samples: list[Sample]) -> Any:
        """A score for each sample of one whole group, less those that `when` or `only_if` leave out."""
        raise NotImplementedError

    def score_batch(self, samples: list[Sample]) -> Any:
        """A score for each of the samples that were given together. No group is split that the caller had whole."""
        raise NotImplementedError

    def take_counts(self) -> Mapping[str, float]:
        """What this scorer has counted since the last call, for `metrics()`. Any thread may call it."""
        return {}

    def check_policy(self, policy: "Policy") -> None:
        """Called at the start if the config has `policy`. Raise ConfigError if this scorer cannot read its tokens."""

    def weights_digest(self) -> str | None:
        """A digest of the weights that this scorer loaded, for the record and `/health`. None if it has none."""
        return None

    def sleep(self) -> None:
        """Give back the accelerator's memory. Any thread may call it."""

    def wake(self) -> None:
        """Undo `sleep`."""

    def close(self) -> Any:
        """End every thread and process; plain or async. The pipeline has cancelled the calls in progress."""


NO_TEXT = Score(error="the row has only tokens, and this scorer reads text; give it a `response`")
