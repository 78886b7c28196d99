"""Texts too long to tokenize at once: a tokenizer takes some hundred bytes of memory for each character."""

from collections.abc import Iterable, Iterator
from typing import Any

MAX_CHARACTERS_AT_ONCE = 2**20

_PIECE_CHARACTERS = 2**16
# A cut between two pieces changes their count by a few tokens at most.
_TOKENS_OF_DOUBT = 16


def count_tokens(tokenizer: Any, text: str) -> int:
    """Exact up to the limit above, and past it within a few tokens for each piece."""
    if len(text) <= MAX_CHARACTERS_AT_ONCE:
        return _count(tokenizer, text)
    starts = range(0, len(text), _PIECE_CHARACTERS)
    return sum(_count(tokenizer, text[start : start + _PIECE_CHARACTERS]) for start in starts)


def start_of_ending(tokenizer: Any, text: str, tokens: int) -> int:
    """Where an ending of a long text begins that surely has more than this many tokens; 0 if there is none."""
    if len(text) <= MAX_CHARACTERS_AT_ONCE:
        return 0
    found = 0
    for end in range(len(text), _PIECE_CHARACTERS, -_PIECE_CHARACTERS):
        found += _count(tokenizer, text[end - _PIECE_CHARACTERS : end]) - _TOKENS_OF_DOUBT
        if found > tokens:
            return end - _PIECE_CHARACTERS
    return 0


def in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > 2 * MAX_CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    if batch:
        yield batch


def _count(tokenizer: Any, text: str) -> int:
    return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))
