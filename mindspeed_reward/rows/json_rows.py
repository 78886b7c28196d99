"""Rows from JSON Lines, a JSON array or indented objects, one at a time however large the file is."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.columns import CONTENT_NAMES, fold_name
from mindspeed_reward.rows.limits import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    NESTED_TOO_DEEPLY,
    ROW_TOO_LARGE,
    nested_too_deeply,
)
from mindspeed_reward.rows.text import DecodedText, count_lines

_CHUNK_CHARACTERS = 2**18
# Between rows: white space, commas, the byte-order marks of joined files, and DOS's end-of-file mark.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
# Also between rows: a comment, or the Markdown fence around pasted rows.
_REMARK = re.compile(r"(?://|#|```)[^\r\n]*")
# A value that the buffer cuts short fails within this many characters of the cut, unless the cut is in a string.
_LONGEST_TOKEN = 16
_ENVELOPE_KEYS = ("rows", "data")


def json_rows(text: DecodedText) -> Iterator[tuple[Any, str]]:
    """Each row with its place."""
    scanner = _Scanner(text)
    array_line, items = None, 0
    while character := scanner.next_character():
        if character == "[" and array_line is None:
            array_line, items = scanner.line, 0
            scanner.skip_character()
        elif character == "]" and array_line is not None:
            array_line = None
            scanner.skip_character()
        elif array_line is not None:
            items += 1
            place = f"{text.name}, line {scanner.line}, item {items}"
            yield scanner.value(place), place
        else:
            place = f"{text.name}, line {scanner.line}"
            value = scanner.value(place)
            rows = _enveloped_rows(value)
            if rows is None:
                yield value, place
            else:
                yield from ((row, f"{place}, item {number}") for number, row in enumerate(rows, 1))
    if array_line is not None:
        raise InputError(
            f"{text.name}, line {scanner.line}: the array that opens on line {array_line} is never closed. "
            "The file may have been cut short."
        )


def _enveloped_rows(value: Any) -> list[Any] | None:
    """The rows of `{"rows": [...]}`, or of `{"columns": [...], "data": [[...]]}` as pandas and W&B write tables."""
    if not isinstance(value, dict) or not any(isinstance(value.get(key), list) for key in _ENVELOPE_KEYS):
        return None
    if any(fold_name(key) in CONTENT_NAMES for key in value):
        return None
    rows = next(value[key] for key in _ENVELOPE_KEYS if isinstance(value.get(key), list))
    names = value.get("columns")
    if isinstance(names, list) and all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    return rows if rows and all(isinstance(row, dict) for row in rows) else None


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                raise InputError(f"the key {key[:40]!r} appears twice, with different values. Remove one.")
    return fields


class _Scanner:
    def __init__(self, text: DecodedText) -> None:
        self.line = 1
        self._text = text
        self._decode = json.JSONDecoder(object_pairs_hook=_object_without_conflicts).raw_decode
        self._buffer = ""
        self._start = 0

    def next_character(self) -> str:
        """Move to what follows the gap, and return its first character; "" at the end."""
        skipped = 0
        while True:
            end = _GAP.match(self._buffer, self._start).end()  # type: ignore[union-attr]
            skipped += end - self._start
            self._advance(end)
            remark = _REMARK.match(self._buffer, end)
            known_to = remark.end() if remark else end + len("``")
            if skipped + known_to - end > MAX_ROW_CHARACTERS:
                raise InputError(f"{self._text.name}, line {self.line}: {ROW_TOO_LARGE} It holds no data.")
            if known_to >= len(self._buffer) and self._read_more():
                continue
            if not remark:
                return self._buffer[end : end + 1]
            skipped += known_to - end
            self._advance(known_to)

    def skip_character(self) -> None:
        self._start += 1

    def value(self, place: str) -> Any:
        while True:
            try:
                value, end = self._decode(self._buffer, self._start)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - _LONGEST_TOKEN
                if cut_short and len(self._buffer) - self._start > MAX_ROW_CHARACTERS:
                    raise InputError(f"{place}: {ROW_TOO_LARGE}") from None
                if cut_short and self._read_more():
                    continue
                raise InputError(f"{place}: {self._explain(error)}") from None
            except RecursionError:
                raise InputError(f"{place}: {NESTED_TOO_DEEPLY}") from None
            except (InputError, ValueError) as error:
                raise InputError(f"{place}: {error}") from None
            if end - self._start > MAX_ROW_CHARACTERS:
                raise InputError(f"{place}: {ROW_TOO_LARGE}")
            brackets = self._buffer.count("[", self._start, end) + self._buffer.count("{", self._start, end)
            if brackets > MAX_NESTING and isinstance(value, (dict, list)) and nested_too_deeply(value):
                raise InputError(f"{place}: {NESTED_TOO_DEEPLY}")
            self._advance(end)
            return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        before = self._buffer[self._start : error.pos]
        if error.msg.startswith("Unterminated") or error.pos >= len(self._buffer):
            return "the file ends in the middle of this row. It may have been cut short: complete or remove the row."
        if self._buffer[error.pos] in "\r\n":
            return "the line ends in the middle of a string. Complete or remove the row; write a line break as \\n."
        lines = count_lines(before)
        where = f" on line {self.line + lines}" if lines else ""
        near = before[-20:] + self._buffer[error.pos : error.pos + 20]
        cause = error.msg.removesuffix(" at")
        return f"this is not valid JSON ({cause}{where}, near {near!r}). Correct or remove the row."

    def _advance(self, end: int) -> None:
        self.line += count_lines(self._buffer, self._start, end)
        self._start = end

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parsing of a long row linear.
        held = len(self._buffer) - self._start
        more = self._text.read(max(_CHUNK_CHARACTERS, min(held, MAX_ROW_CHARACTERS + 1 - held)))
        if more:
            self._buffer, self._start = self._buffer[self._start :] + more, 0
        return bool(more)
