"""A run's working data, in SQLite, so that memory does not grow with the file.

A response's `position` is its place in the output. The `results` table may be a file that `--resume` reads. The
other tables are temporary: SQLite unlinks their file as it opens it, so not even SIGKILL leaves it behind.
"""

import json
import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from mindspeed_reward.pipeline.groups import awaits_group
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

RESULTS_TABLE = "CREATE TABLE results (position INTEGER PRIMARY KEY, failed INTEGER NOT NULL, reward TEXT NOT NULL)"
_TEMPORARY_TABLES = """
    CREATE TEMP TABLE members (position INTEGER PRIMARY KEY, group_key TEXT);
    CREATE TEMP TABLE groups (group_key TEXT PRIMARY KEY, first INTEGER, last INTEGER, size INTEGER) WITHOUT ROWID;
    CREATE TEMP TABLE by_group (position INTEGER, first INTEGER);
    CREATE TEMP TABLE samples (position INTEGER PRIMARY KEY, sample BLOB);
    CREATE TEMP TABLE finished (position INTEGER, reward TEXT);
"""
_encode = json.JSONEncoder(default=str, separators=(",", ":")).encode


def temporary_database() -> sqlite3.Connection:
    database = sqlite3.connect("")
    database.execute(RESULTS_TABLE)
    return database


class Spool:
    """The tables of one run: its responses' groups, their samples and their results."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._has_samples = False
        database.execute("PRAGMA temp_store = FILE")
        database.executescript(_TEMPORARY_TABLES)

    def _value(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]

    def add_members(self, group_keys: Iterable[str]) -> None:
        """Take every response's group, in input order. `by_group` then lists the groups as they first appear."""
        self._database.executemany("INSERT INTO members VALUES (?, ?)", enumerate(group_keys))
        self._database.executescript("""
            INSERT INTO groups SELECT group_key, min(position), max(position), count(*) FROM members GROUP BY group_key;
            INSERT INTO by_group SELECT position, first FROM members CROSS JOIN groups USING (group_key)
                ORDER BY first, position;
        """)

    def count_responses(self) -> int:
        return self._value("SELECT count(*) FROM members")

    def count_groups(self) -> int:
        return self._value("SELECT count(*) FROM groups")

    def count_results(self) -> int:
        return self._value("SELECT count(*) FROM results")

    def largest_group(self) -> tuple[int, int]:
        """Its size, and the position of its first response."""
        size, first = self._database.execute("SELECT max(size), first FROM groups").fetchone()
        return size or 0, first or 0

    def has_scattered_groups(self) -> bool:
        return bool(self._value("SELECT EXISTS (SELECT 1 FROM groups WHERE last - first >= size)"))

    def keep_samples(self, samples: Iterable[Sample]) -> None:
        """Copy the input, once, so that it can be read by group. Only this process can reach the pickles."""
        if not self._has_samples:
            self._database.executemany("INSERT INTO samples VALUES (?, ?)", enumerate(map(pickle.dumps, samples)))
            self._database.commit()
            self._has_samples = True

    def samples_by_group(self) -> Iterator[tuple[int, Sample]]:
        query = "SELECT position, sample FROM by_group CROSS JOIN samples USING (position) ORDER BY by_group.rowid"
        return ((position, pickle.loads(sample)) for position, sample in self._database.execute(query))

    def has_result(self, position: int) -> bool:
        return self._database.execute("SELECT 1 FROM results WHERE position = ?", (position,)).fetchone() is not None

    def save_results(self, results: Iterable[tuple[int, Reward]]) -> None:
        """They are on disk when this returns."""
        rows = (
            (position, reward.status == "failed" and not awaits_group(reward), _encode(reward.to_dict()))
            for position, reward in results
        )
        self._database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", rows)
        self._database.commit()

    def forget_failures(self) -> None:
        self._database.execute("DELETE FROM results WHERE failed")
        self._database.commit()

    def forget_unfinished_groups(self) -> None:
        self._database.execute("""
            DELETE FROM results WHERE position IN (SELECT position FROM by_group WHERE first IN (
                SELECT first FROM by_group WHERE position NOT IN (SELECT position FROM results)))
        """)
        self._database.commit()

    def finish(self, finish_group: Callable[[Sequence[Reward]], list[Reward]]) -> None:
        """Pass each group's results through `finish_group`. `finished` then has the order of `by_group`."""
        query = """SELECT group_key, position, reward FROM by_group CROSS JOIN results USING (position)
                   CROSS JOIN members USING (position) ORDER BY by_group.rowid"""

        def finished_rows() -> Iterator[tuple[int, str]]:
            for group_key, members in groupby(self._database.execute(query), itemgetter(0)):
                positions, rewards = zip(*((position, _reward(text)) for _, position, text in members), strict=True)
                for position, reward in zip(positions, finish_group(rewards), strict=True):
                    reward.group_key = group_key  # which earlier versions did not save
                    yield position, _encode(reward.to_dict())

        self._database.executemany("INSERT INTO finished VALUES (?, ?)", finished_rows())
        self._database.commit()

    def rewards(self) -> Iterator[Reward]:
        """The finished rewards, in input order."""
        return (_reward(text) for (text,) in self._database.execute("SELECT reward FROM finished ORDER BY position"))

    def groups(self) -> Iterator[list[tuple[Sample, Reward]]]:
        """After `keep_samples` and `finish`."""
        query = "SELECT sample, reward FROM finished CROSS JOIN samples USING (position) ORDER BY finished.rowid"
        pairs = ((pickle.loads(sample), _reward(text)) for sample, text in self._database.execute(query))
        return (list(members) for _, members in groupby(pairs, lambda pair: pair[0].group_key))


def _reward(text: str) -> Reward:
    return Reward(**json.loads(text))
