"""Rows and samples from an input in any format, which is recognised by its content."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.content import describe
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.rows.inputs import Location, opened
from mindspeed_reward.rows.json_rows import json_rows
from mindspeed_reward.rows.parquet_rows import parquet_rows
from mindspeed_reward.rows.source import FORMATS, Source
from mindspeed_reward.rows.table_rows import Header, find_header, table_rows
from mindspeed_reward.rows.text import open_text
from mindspeed_reward.sample import Sample

_SNIFFED_CHARACTERS = 2**20
_JSON_START = re.compile(r"[\s\ufeff]*((//|#|```)[^\r\n]*[\r\n]\s*){0,100}(\{\s*[\"'}]|\[\s*[\[{\]]|\Z)")
_JSON_NAME = re.compile(r"\.(nd)?jsonl?(\.\w+)?$", re.IGNORECASE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd (`zstd -dc FILE` can pipe it into `-`)",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"ARROW1": "an Arrow file",
    b"\x1f\x8b": "compressed twice",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
}


class Row(NamedTuple):
    fields: dict[str, Any]
    # The file and the line, for messages.
    place: str
    source: Source


def read_samples(location: Location, columns: Mapping[str, str] | None = None) -> Iterator[list[Sample]]:
    """One list for each row."""
    for position, row in enumerate(read_rows(location, columns)):
        yield samples_from_row(row.fields, position, columns, row.place, row.source.folder)


def read_rows(location: Location, columns: Mapping[str, str] | None = None) -> Iterator[Row]:
    """`columns` only helps to find a table's header. To read a pipe twice, pass open Inputs."""
    with opened(location) as inputs:
        for source in inputs.sources:
            for fields, place in _rows(source, columns or {}):
                if not isinstance(fields, dict):
                    given = describe(fields)
                    raise InputError(f"{place}: a row must be an object with named fields, but this is {given}.")
                yield Row(fields, place, source)


def _rows(source: Source, columns: Mapping[str, str]) -> Iterator[tuple[Any, str]]:
    with source.open() as stream:
        magic = stream.read(32)
    if magic.startswith(b"PAR1"):
        with source.open_for_seeking() as file:
            yield from parquet_rows(file, source.name)
        return
    for mark, description in _OTHER_FORMATS.items():
        if magic.startswith(mark):
            raise InputError(f"{source.name} is {description}. Give the rows as {FORMATS}.")
    with open_text(source) as text:
        start = text.read(_SNIFFED_CHARACTERS)
    header = _table_header(start, source.name, columns)
    with open_text(source) as text:
        yield from table_rows(text, header) if header else json_rows(text)


def _table_header(start: str, name: str, columns: Mapping[str, str]) -> Header | None:
    """None for JSON. Where the content does not settle it, the name decides which reader explains what is wrong."""
    if _JSON_START.match(start):
        return None
    header = find_header(start, columns)
    if header and header.parts == 2:
        return header
    if _JSON_NAME.search(name):
        return None
    if header is None and not start.lstrip("\ufeff \t\r\n").startswith(("[", "{")):
        raise InputError(
            f"{name}, line 1: this is neither JSON nor a table with a header such as `prompt,response`. "
            f"Give the rows as {FORMATS}."
        )
    return header
