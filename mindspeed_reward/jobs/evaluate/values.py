"""Every value on disk, for the figures that need them all in order: AUC and histograms."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mindspeed_reward.errors import RewardError
from mindspeed_reward.jobs.evaluate.statistics import TiedResponses


class ValueTable:
    """A temporary table of each series' values and their labels."""

    def __init__(self) -> None:
        # With no name, SQLite spills past its small cache into a file that it has already unlinked.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE scored (series INTEGER, value REAL, correct INTEGER)")

    def add(self, rows: Iterable[tuple[int, float, bool | None]]) -> None:
        with _disk_errors():
            self._database.executemany("INSERT INTO scored VALUES (?, ?, ?)", rows)

    def levels(self, series: int) -> Iterator[TiedResponses]:
        query = """SELECT sum(correct), sum(1 - correct) FROM scored WHERE series = ? AND correct IS NOT NULL
                   GROUP BY value ORDER BY value DESC"""
        with _disk_errors():
            yield from map(TiedResponses._make, self._database.execute(query, (series,)))

    def histogram(self, series: int, low: float, width: float, bins: int) -> dict[bool | None, list[int]]:
        """Counts by bin, for the correct, the wrong and the unlabelled responses that there are."""
        query = """SELECT correct, min(CAST(value / ?1 - ?2 / ?1 AS INTEGER), ?3) AS bin, count(*) FROM scored
                   WHERE series = ?4 GROUP BY correct, bin"""
        counts: dict[bool | None, list[int]] = {}
        with _disk_errors():
            for correct, index, count in self._database.execute(query, (width, low, bins - 1, series)):
                counts.setdefault(None if correct is None else bool(correct), [0] * bins)[index] = count
        return counts

    def close(self) -> None:
        self._database.close()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise RewardError(f"Cannot keep the scores in a temporary file: {error}. Free space, or set TMPDIR.") from error
