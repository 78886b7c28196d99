"""`eval --against`: the rows whose reward a change of config moves, and the groups whose order it changes."""

import heapq
import json
import math
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

from mindspeed_reward.types import Reward

_MOST_EXAMPLES = 20


def compare(old: Iterable[Reward], new: Iterable[Reward], tolerance: float) -> dict[str, Any]:
    """Both list the same responses in the same order. The groups are the new config's."""
    changed_rows = 0
    largest: list[tuple[float, int, dict[str, Any]]] = []
    with closing(sqlite3.connect("")) as database:  # which spills to disk, as a group's rows can stand anywhere
        database.execute("CREATE TABLE rewards (group_key TEXT, label TEXT, before REAL, after REAL)")
        for position, (before, after) in enumerate(zip(old, new, strict=True)):
            if before.reward is not None and after.reward is not None:
                row = (after.group_key, json.dumps([after.id, after.group]), before.reward, after.reward)
                database.execute("INSERT INTO rewards VALUES (?, ?, ?, ?)", row)
                size = abs(after.reward - before.reward)
            else:
                size = 0.0 if before.status == after.status else math.inf
            if size > tolerance:
                changed_rows += 1
                heapq.heappush(largest, (size, -position, _changed_row(before, after, tolerance)))
                if len(largest) > _MOST_EXAMPLES:
                    heapq.heappop(largest)
        changed_groups, reordered = _reordered_groups(database, tolerance)
    examples = [example for _, _, example in sorted(largest, reverse=True)]
    return {"rows": changed_rows, "groups": changed_groups, "largest": examples, "reordered": reordered}


def _changed_row(before: Reward, after: Reward, tolerance: float) -> dict[str, Any]:
    def differs(name: str) -> bool:
        first = before.scores.get(name)
        second = after.scores.get(name)
        return first is not second if first is None or second is None else abs(first - second) > tolerance

    return {
        "id": after.id,
        "index": after.index,
        "before": {"status": before.status, "reward": before.reward, "scores": before.scores},
        "after": {"status": after.status, "reward": after.reward, "scores": after.scores},
        "scorers": list(filter(differs, before.scores | after.scores)),
    }


def _reordered_groups(database: sqlite3.Connection, tolerance: float) -> tuple[int, list[dict[str, Any]]]:
    """How many there are, and the first few."""
    query = """SELECT group_key, label, before, after, min(rowid) OVER (PARTITION BY group_key) AS first
               FROM rewards ORDER BY first, rowid"""
    count = 0
    examples: list[dict[str, Any]] = []
    for group_key, members in groupby(database.execute(query), itemgetter(0)):
        _, labels, before, after, _ = zip(*members, strict=True)
        if _ranks(before, tolerance) == _ranks(after, tolerance):
            continue
        count += 1
        if len(examples) < _MOST_EXAMPLES:
            first_id, group = json.loads(labels[0])
            rewards = {"before": list(before), "after": list(after)}
            examples.append({"id": first_id, "group": group, "group_key": group_key, **rewards})
    return count, examples


def _ranks(values: Sequence[float], tolerance: float) -> list[int]:
    """Each value's rank from the lowest up. Equal values share one, so a tie that is made or broken is a change."""
    ranks = [0] * len(values)
    for lower, higher in pairwise(sorted(range(len(values)), key=values.__getitem__)):
        ranks[higher] = ranks[lower] + (values[higher] - values[lower] > tolerance)
    return ranks
