"""A guess at which replica's cache holds a prefix. A wrong one costs only time."""

from collections import OrderedDict
from zlib import crc32

import numpy as np

from mindspeed_reward.tokens.ids import Tokens

_SHORTEST = 16
_MOST_REMEMBERED = 2**16


def marks_of(tokens: Tokens) -> list[int]:
    """Checksums of ever longer prefixes, each half as long again as the one before."""
    marks, mark, start, end = [], 0, 0, _SHORTEST
    while end <= len(tokens):
        mark = crc32(np.asarray(tokens[start:end], np.int32).tobytes(), mark)
        marks.append(mark)
        start, end = end, end + end // 2
    return marks


class Holders:
    def __init__(self) -> None:
        self._last_given: OrderedDict[int, int] = OrderedDict()

    def note(self, marks: list[int], replica: int) -> None:
        for mark in marks:
            self._last_given[mark] = replica
            self._last_given.move_to_end(mark)
        while len(self._last_given) > _MOST_REMEMBERED:
            self._last_given.popitem(last=False)

    def find(self, marks: list[int]) -> int | None:
        """The replica that was last given the longest of these prefixes."""
        return next((self._last_given[mark] for mark in reversed(marks) if mark in self._last_given), None)
