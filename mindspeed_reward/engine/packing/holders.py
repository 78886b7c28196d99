"""Guesses which replica's cache holds a prefix. A wrong guess costs only time."""

from collections import OrderedDict
from zlib import crc32

import numpy as np

from mindspeed_reward.tokens.ids import Tokens

_SHORTEST = 16
_MOST_REMEMBERED = 2**16


def prefix_checksums(tokens: Tokens) -> list[int]:
    """Checksums of ever longer prefixes, each half as long again as the one before."""
    checksums = []
    checksum = start = 0
    end = _SHORTEST
    while end <= len(tokens):
        checksum = crc32(np.asarray(tokens[start:end], np.int32).tobytes(), checksum)
        checksums.append(checksum)
        start = end
        end += end // 2
    return checksums


class PrefixHolders:
    """Remembers which replica was last given each prefix, by the prefix's checksum."""

    def __init__(self) -> None:
        self._last_given: OrderedDict[int, int] = OrderedDict()

    def note(self, checksums: list[int], replica: int) -> None:
        for checksum in checksums:
            self._last_given[checksum] = replica
            self._last_given.move_to_end(checksum)
        while len(self._last_given) > _MOST_REMEMBERED:
            self._last_given.popitem(last=False)

    def find(self, checksums: list[int]) -> int | None:
        """The replica that was last given the longest of these prefixes."""
        for checksum in reversed(checksums):
            if checksum in self._last_given:
                return self._last_given[checksum]
        return None
