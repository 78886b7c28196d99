"""What the pipeline asks of a scorer."""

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
        return ()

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
