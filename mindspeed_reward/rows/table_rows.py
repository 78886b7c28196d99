"""Rows from CSV and TSV: finding the header and the separator, then reading one record at a time."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.cells import ANSWER_COLUMNS, Cell
from mindspeed_reward.rows.columns import CONTENT_NAMES, CONVERSATION_NAMES, PROMPT_NAMES, RESPONSE_NAMES, fold_name
from mindspeed_reward.rows.limits import MAX_ROW_CHARACTERS, ROW_TOO_LARGE
from mindspeed_reward.rows.source import NOT_JOINED
from mindspeed_reward.rows.text import DecodedText

_SEPARATORS = ",\t;|"
_MAX_LINES_ABOVE_HEADER = 100
_MAX_HEADER_CHARACTERS = 100_000
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:[. \xa0]\d{3})+),\d+(?:[eE][-+]?\d+)?(?: ?[%€])?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Header:
    names: list[str]
    line: int
    separator: str
    # Whether a space follows each separator, as in `prompt, response`.
    padded: bool
    # "\r\n" or "\r" where every line break, those inside cells too, was converted to it.
    converted_line_end: str | None
    # How many of a row's parts (prompt and response) its names give.
    parts: int
    # The places of the columns that hold them.
    content_places: list[int]
    # Our name for each column.
    meanings: list[str]


def find_header(start: str, columns: Mapping[str, str]) -> Header | None:
    """The first line of `start` that names a prompt and a response, or else the likeliest one."""
    ours = {fold_name(theirs): fold_name(name) for name, theirs in columns.items()}
    ends = set(re.findall(r"\r\n|\r|\n", start.rstrip("\r")))
    converted = ends.pop() if len(ends) == 1 and "\n" not in ends else None
    best, best_rank = None, (0, 1)
    for number, match in zip(range(1, _MAX_LINES_ABOVE_HEADER + 2), _LINE.finditer(start), strict=False):
        line = match.group()[:_MAX_HEADER_CHARACTERS].lstrip("\ufeff").replace("\0", "")
        for separator in _SEPARATORS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            meanings = [ours.get(name.lower(), name.lower()) for name in names]
            parts = _parts_named(set(meanings))
            rank = (parts, min(sum(map(bool, names)), 2))
            if rank > best_rank:
                padded = 0 < line.count(separator) == line.count(separator + " ")
                places = [place for place, name in enumerate(meanings) if name in CONTENT_NAMES]
                best = Header(names, number, separator, padded, converted, parts, places, meanings)
                best_rank = rank
        if best_rank == (2, 2):
            break
    return best


def _parts_named(names: set[str]) -> int:
    if not names.isdisjoint(CONVERSATION_NAMES[:2]) or {"chosen", "rejected"} <= names:
        return 2
    has_prompt = not names.isdisjoint((*PROMPT_NAMES, *CONVERSATION_NAMES))
    return has_prompt + (not names.isdisjoint(RESPONSE_NAMES))


def table_rows(text: DecodedText, header: Header) -> Iterator[tuple[dict[str, Cell], str]]:
    """Each row with its place. Blank rows, repeats of the header and columns with no name are left out."""
    names = header.names
    repeated = next((name for place, name in enumerate(names) if name and name in names[:place]), None)
    if repeated:
        raise InputError(f"{text.name}, line {header.line}: two columns are named {repeated!r}. Rename or remove one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _Lines(text)
    for _ in range(header.line):
        next(lines)
    for cells, line in _records(lines, header):
        place = f"{text.name}, line {line}"
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{place}: the row has {len(cells)} cells, but the header on line {header.line} has {len(names)}. "
                f"Put double quotes around a cell that holds {header.separator!r}."
            )
        if all(cell.strip('\ufeff" ') == name for cell, name in zip(cells, names, strict=False)):
            continue
        if {cell.strip('\ufeff" ') for cell in cells} >= set(names):
            raise InputError(f"{place}: another table begins here, with its columns in another order. {NOT_JOINED}")
        if header.parts == 2 and len(cells) >= len(names) and not any(cells[at] for at in header.content_places):
            # A spreadsheet's row of totals or of units.
            text.source.warn_once(f"{place} has neither a prompt nor a response, and is left out.")
            continue
        if header.converted_line_end:
            cells = [cell.replace(header.converted_line_end, "\n") for cell in cells]
        if header.separator == ";":
            cells = [_with_decimal_point(*pair, place) for pair in zip(cells, header.meanings, strict=False)]
        yield {name: Cell(cell) for name, cell in zip(names, cells, strict=False) if name}, place


def _with_decimal_point(cell: str, name: str, place: str) -> str:
    """Spreadsheets put `;` between cells where they write two and a half as `2,5`."""
    number = cell.strip()
    if name in CONTENT_NAMES or name in ("id", "group") or not _DECIMAL_COMMA.fullmatch(number):
        return cell
    decimal = re.sub(r"(?<=\d)[. \xa0](?=\d)", "", number).replace(",", ".")
    if not _THOUSANDS.fullmatch(number):
        return decimal
    # No spreadsheet ends a fraction with 0 unasked.
    if name in ANSWER_COLUMNS and not number.endswith("0"):
        raise InputError(
            f"{place}: in a table with `;` between its cells, the {name} {number} may have a decimal comma or a "
            f"thousands separator. Write it as {decimal} or as {number.replace(',', '')}."
        )
    return cell


def _records(lines: "_Lines", header: Header) -> Iterator[tuple[list[str], int]]:
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    while True:
        line = lines.start_record()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Many tools write TSV with no quoting at all, so a cell may simply begin with a quotation mark.
            cells = lines.keep_first_only().rstrip("\r\n").split(header.separator)
            if header.separator != "\t" or len(cells) != len(header.names):
                raise InputError(
                    f"{lines.name}, line {line}: a quoted cell is not closed properly ({error}). "
                    'Inside a quoted cell, write " as "".'
                ) from None
        if "".join(cells).strip() not in ("", "\x1a", "```"):
            lines.characters = 0
            yield cells, line


class _Lines:
    """The lines for a csv reader. It remembers those of the current record, so that they can be read again."""

    def __init__(self, text: DecodedText) -> None:
        self.name = text.name
        self.characters = 0
        self._text = text
        self._first_line = 1
        self._record: list[str] = []
        self._returned: deque[str] = deque()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else self._text.readline(MAX_ROW_CHARACTERS + 1)
        if not line:
            raise StopIteration
        # A short line counts for the memory that it takes, which also bounds a run of blank lines.
        self.characters += max(len(line), 32)
        if self.characters > MAX_ROW_CHARACTERS:
            raise InputError(f"{self.name}, line {self._first_line}: {ROW_TOO_LARGE} A quote may be left open.")
        self._record.append(line)
        return line

    def start_record(self) -> int:
        self._first_line += len(self._record)
        self._record = []
        return self._first_line

    def keep_first_only(self) -> str:
        self._returned.extendleft(reversed(self._record[1:]))
        del self._record[1:]
        return self._record[0]
