"""What the pipeline asks of a scorer."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from mindspeed_reward.types import Sample, Score


class Scorer(ABC):
    """Ready once constructed. Any thread may call it.

    The pipeline applies `when`, `strip_think`, `clip`, `weight` and `on_error`. A scorer applies its own `timeout`,
    as only it knows when a row's work starts.
    """

    @property
    def required_columns(self) -> Sequence[str]:
        """Columns that the pipeline makes sure of: a sample that reaches `submit` has each under exactly this name."""
        return ()

    @property
    def runs_in_caller(self) -> bool:
        """Whether `submit` does the work itself. The pipeline starts the other scorers first."""
        return False

    @abstractmethod
    def submit(self, samples: Sequence[Sample]) -> list[Future[Score]]:
        """Start scoring, and return at once with one future a sample.

        A bad row gives a Score with an error. A future raises only when the scorer itself is broken.
        """

    def take_counts(self) -> Mapping[str, float]:
        """What this scorer has counted since the last call, such as `tokens_given` and `tokens_computed`."""
        return {}

    def sleep(self) -> None:  # noqa: B027
        """Give back the accelerator's memory."""

    def wake(self) -> None:  # noqa: B027
        """Undo `sleep`."""

    def close(self) -> None:  # noqa: B027
        """End every thread and process. Futures still open raise."""


class TextScorer(Scorer):
    """Measures a response in the calling thread, as that takes less time than handing it over would."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout

    @property
    def runs_in_caller(self) -> bool:
        return True

    @abstractmethod
    def measure(self, sample: Sample) -> Score: ...

    def score(self, sample: Sample) -> Score:
        started = time.monotonic()
        score = self.measure(sample)
        if self._timeout is not None and time.monotonic() - started > self._timeout:
            return Score(error=f"timed out after {self._timeout:g} s")
        return score

    def submit(self, samples: Sequence[Sample]) -> list[Future[Score]]:
        futures: list[Future[Score]] = [Future() for _ in samples]
        for future, sample in zip(futures, samples, strict=True):
            future.set_result(self.score(sample))
        return futures


NO_TEXT = Score(error="the row has only tokens, and this scorer reads text; give it a `response`")
