"""A bounded cache of each token's log-probability and top K, by prefix, so that a scored prefix costs nothing again.

It lives on the host. Every rank of a replica gets every result, so each keeps its own and they agree without talking.
"""

import numpy as np

from mindspeed_reward.engine.packing.prefix_cache import PrefixCache, Slots
from mindspeed_reward.engine.readings import LogProbsReading

_MOST_TOKENS = 2**20
# Every entry has room for the largest top K so far, so one larger request would leave room for very few.
_LARGEST_TOP_K = 128
_DIRECTORY_BYTES = 20  # for a token: its id, its slot, and its place in the list of free slots
_UNKNOWN = -1


class ResultCache:
    """A token's entry holds what was predicted in its place, which depends only on the tokens up to it."""

    def __init__(self, size_in_bytes: int) -> None:
        self._size_in_bytes = size_in_bytes
        self.clear()

    def clear(self) -> None:
        self._directory = PrefixCache(0)
        self._entries = np.empty(0, _entry_type(0))
        self._top_k = _UNKNOWN

    def recall(self, reading: LogProbsReading) -> None:
        """Fill the rows that are known."""
        read = reading.read
        slots = self._directory.find(reading.tokens)[read.start :]
        rows = np.flatnonzero(self._answers(slots, reading))
        if len(rows):
            entries = self._entries[slots[rows]]
            reading.array["logprobs"][rows] = entries["logprobs"]
            for name in ("top_ids", "top_logprobs"):
                reading.array[name][rows] = entries[name][:, : read.top_k]
            reading.is_filled[rows] = True

    def keep(self, reading: LogProbsReading) -> None:
        """Store a finished reading. The prefixes that were used least recently make room."""
        read = reading.read
        if not reading.token_rows or read.top_k > _LARGEST_TOP_K:
            return
        if read.top_k > self._top_k:
            self._start_again(read.top_k)
        self._directory.start_micro_batch()
        _, new_slots = self._directory.store(reading.tokens)
        self._entries["top_k"][new_slots] = _UNKNOWN
        slots = self._directory.find(reading.tokens)[read.start :]
        rows = np.flatnonzero(~self._answers(slots, reading))
        slots = slots[rows]
        self._entries["temperature"][slots] = read.temperature
        self._entries["top_k"][slots] = read.top_k
        self._entries["logprobs"][slots] = reading.array["logprobs"][rows]
        for name in ("top_ids", "top_logprobs"):
            self._entries[name][slots, : read.top_k] = reading.array[name][rows]

    def _answers(self, slots: Slots, reading: LogProbsReading) -> np.ndarray:
        """Which of these entries hold all that the reading wants."""
        has_top = self._entries["top_k"][slots] >= reading.read.top_k
        return has_top & (self._entries["temperature"][slots] == np.float32(reading.read.temperature))

    def _start_again(self, top_k: int) -> None:
        entry_type = _entry_type(top_k)
        capacity = min(self._size_in_bytes // (entry_type.itemsize + _DIRECTORY_BYTES), _MOST_TOKENS)
        self._directory = PrefixCache(capacity)
        self._entries = np.zeros(capacity, entry_type)
        self._top_k = top_k


def _entry_type(top_k: int) -> np.dtype[np.void]:
    return np.dtype(
        [
            ("temperature", np.float32),
            ("top_k", np.int32),
            ("logprobs", np.float32),
            ("top_ids", np.int32, (top_k,)),
            ("top_logprobs", np.float32, (top_k,)),
        ]
    )
