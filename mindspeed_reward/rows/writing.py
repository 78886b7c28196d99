"""Output rows as JSON Lines, JSON, CSV, TSV or Parquet. A file appears whole or not at all."""

import csv
import gzip
import io
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from mindspeed_reward.errors import RefusedError, import_extra
from mindspeed_reward.rows.drafts import whole_file
from mindspeed_reward.types import Reward

# Starts a new pass over the rewards.
Rewards = Callable[[], Iterable[Reward]]

_UNWRITTEN_SUFFIXES = (".xlsx", ".xls", ".arrow", ".feather", ".pkl", ".zip", ".zst", ".bz2", ".xz", ".html")
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_ARRAY_FIELDS = ("tokens", "turns", "turn_ends")
_PARQUET_BATCH_ROWS = 10_000
# One row's top log-probabilities can take megabytes.
_PARQUET_BATCH_ROWS_WITH_TOKENS = 16
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def check_output(path: Path) -> None:
    """Refuse now what `write_rewards` could not do at the end."""
    if path.is_dir():
        raise RefusedError(f"the output {path} is a folder. Name a file, such as {path / 'rewards.jsonl'}.")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise RefusedError(f"the output's folder {folder} does not exist. Create it, or choose another -o.")
    if not os.access(folder, os.W_OK | os.X_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise RefusedError(f"there is no permission to write {path}. Choose another -o.")
    if _suffix(path) in _UNWRITTEN_SUFFIXES:
        raise RefusedError(f"{_suffix(path)} cannot be written. End -o in .jsonl, .json, .csv, .tsv or .parquet.")
    if _suffix(path) == ".parquet":
        import_extra("pyarrow.parquet", "parquet", "Writing Parquet")


def write_rewards(path: Path, rewards: Rewards, scorers: Sequence[str]) -> None:
    """In the format that the suffix names, gzipped if it ends in .gz. The caller is this path's only writer."""
    suffix = _suffix(path)
    with whole_file(path) as file:
        zipped = path.suffix.lower() == ".gz"
        # No name and no time in the header, so that equal rewards give equal bytes.
        with cast(IO[bytes], gzip.GzipFile("", "wb", 6, file, mtime=0)) if zipped else nullcontext(file) as stream:
            if suffix == ".parquet":
                _write_parquet(stream, rewards, scorers)
            elif suffix in (".csv", ".tsv"):
                _write_table(stream, rewards, scorers, "," if suffix == ".csv" else "\t")
            elif suffix == ".json":
                _write_json_array(stream, rewards())
            else:
                write_json_lines(stream, rewards())


def write_json_lines(stream: IO[bytes], rewards: Iterable[Reward]) -> None:
    for reward in rewards:
        stream.write(_encoded(_json_row(reward)) + b"\n")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate comes out as its JSON escape


def _json_row(reward: Reward) -> str:
    line = _to_json(reward.to_dict())
    if not line.isascii():
        # Python's splitlines, among others, ends a line at these.
        line = line.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")
    return line


def _write_json_array(stream: IO[bytes], rewards: Iterable[Reward]) -> None:
    stream.write(b"[")
    for position, reward in enumerate(rewards):
        stream.write((b",\n" if position else b"\n") + _encoded(_json_row(reward)))
    stream.write(b"\n]\n")


def _array_columns(rewards: Iterable[Reward]) -> list[str]:
    """Those of `tokens`, `turns` and `turn_ends` that some row has."""
    found = {name for reward in rewards for name in _ARRAY_FIELDS if getattr(reward, name)}
    return [name for name in _ARRAY_FIELDS if name in found]


def _column_names(scorers: Sequence[str]) -> list[str]:
    scores = (f"scores.{name}" for name in scorers)
    return ["id", "index", "group", "status", "reward", "advantage", *scores, "errors", "extras", "group_key"]


def _flat_row(reward: Reward, scorers: Sequence[str], array_columns: Sequence[str]) -> list[Any]:
    row = reward.to_dict() if array_columns else {}
    return [
        *(reward.id, reward.index, reward.group, reward.status, reward.reward, reward.advantage),
        *(reward.scores.get(name) for name in scorers),
        *(_to_json(reward.errors), _to_json(reward.extras), reward.group_key),
        *(row.get(name) for name in array_columns),
    ]


def _as_text(value: Any) -> str | None:
    return value if value is None else _encoded(value if isinstance(value, str) else _to_json(value)).decode()


def _write_table(stream: IO[bytes], rewards: Rewards, scorers: Sequence[str], separator: str) -> None:
    array_columns = _array_columns(rewards())
    rows = (_flat_row(reward, scorers, array_columns) for reward in rewards())
    line = io.StringIO()
    # All text is quoted: a spreadsheet that splits at semicolons must not find a formula inside a cell.
    writer = csv.writer(line, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in chain([_column_names(scorers) + array_columns], rows):
        writer.writerow(map(_spreadsheet_cell, row))
        stream.write(line.getvalue().encode())
        line.seek(0)
        line.truncate()


def _spreadsheet_cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    text = (_as_text(value) or "").replace("\0", "\\0")
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text


def _write_parquet(stream: IO[bytes], rewards: Rewards, scorers: Sequence[str]) -> None:
    arrow = import_extra("pyarrow", "parquet", "Writing Parquet")
    parquet = import_extra("pyarrow.parquet", "parquet", "Writing Parquet")
    text, whole, real = arrow.string(), arrow.int64(), arrow.float64()
    id_type, group_type = (
        whole if all(_fits_int64(getattr(reward, name)) for reward in rewards()) else text for name in ("id", "group")
    )
    types = [id_type, whole, group_type, text, real, real, *[real] * len(scorers), text, text, text]
    array_types = _array_types(arrow, rewards())
    types += array_types.values()
    schema = arrow.schema(zip([*_column_names(scorers), *array_types], types, strict=True))
    rows = (_flat_row(reward, scorers, list(array_types)) for reward in rewards())
    batch_rows = _PARQUET_BATCH_ROWS_WITH_TOKENS if "tokens" in array_types else _PARQUET_BATCH_ROWS
    with parquet.ParquetWriter(stream, schema) as writer:
        while batch := list(islice(rows, batch_rows)):
            columns = [
                arrow.array(list(map(_as_text, values)) if kind == text else values, kind)
                for values, kind in zip(zip(*batch, strict=True), types, strict=True)
            ]
            writer.write_table(arrow.Table.from_arrays(columns, schema=schema))


def _array_types(arrow: Any, rewards: Iterable[Reward]) -> dict[str, Any]:
    """Arrow's types for those of `tokens`, `turns` and `turn_ends` that some row has, nested as in JSON."""
    tokens: dict[str, dict[str, Any]] = {}
    turns: dict[str, Any] = {}
    types = {}
    has_turn_ends = False
    for reward in rewards:
        for name, arrays in reward.tokens.items():
            for key, array in arrays.items():
                kind = arrow.from_numpy_dtype(array.dtype)
                for _ in range(array.ndim):
                    kind = arrow.list_(kind)
                if array.size or key not in tokens.get(name, ()):  # an empty array has lost its second dimension
                    tokens.setdefault(name, {})[key] = kind
        turns |= dict.fromkeys(reward.turns, arrow.list_(arrow.float64()))
        has_turn_ends |= bool(reward.turn_ends)
    if tokens:
        types["tokens"] = arrow.struct({name: arrow.struct(kinds) for name, kinds in tokens.items()})
    if turns:
        types["turns"] = arrow.struct(turns)
    if has_turn_ends:
        types["turn_ends"] = arrow.list_(arrow.int64())
    return types


def _fits_int64(value: Any) -> bool:
    return value is None or (type(value) is int and -(2**63) <= value < 2**63)
