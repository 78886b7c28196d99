"""Reading a row's instructions from its columns."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, get_type_hints

from pydantic import BaseModel, ValidationError, create_model

from mindspeed_reward.messages import text_of
from mindspeed_reward.rows.cells import parse_collection
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.columns import plain_data
from mindspeed_reward.scorers.instructions.kinds import KINDS

_IDS = "instruction_id_list"
_ARGUMENTS = "kwargs"
# open-instruct keeps both in the first of these. verl's and OpenRLHF's rows carry that value in the others.
_COMBINED = ("ground_truth", "answer", "label")


@dataclass(frozen=True)
class Instruction:
    """One of a row's instructions, with its arguments checked."""

    kind: str
    check: Callable[..., bool]
    arguments: dict[str, Any]

    def is_followed_by(self, text: str) -> bool:
        return self.check(text, **self.arguments)

    def __str__(self) -> str:
        shown = ", ".join(f"{name}={value!r:.60}" for name, value in self.arguments.items() if name != "prompt")
        return f"{self.kind} ({shown})" if shown else self.kind


def read_instructions(sample: Sample) -> list[Instruction]:
    """Raises ValueError, which names the column, for a row that is not understood."""
    ids, arguments = (_decoded(sample.columns.get(column)) for column in (_IDS, _ARGUMENTS))
    ids_column, arguments_column = _IDS, _ARGUMENTS
    if ids is None:
        ids_column, combined = _combined_column(sample)
        ids, arguments, arguments_column = combined["instruction_id"], combined.get("kwargs"), ids_column
    if not isinstance(ids, list) or not ids or not all(isinstance(kind, str) for kind in ids):
        raise ValueError(
            f"the column {ids_column!r} must hold a list of instruction ids. Leave rows that have none out with `when`"
        )
    if not isinstance(arguments, list) or len(arguments) != len(ids):
        raise ValueError(
            f"the column {arguments_column!r} must list the arguments of each of the {len(ids)} instructions"
        )
    kinds = [_known_kind(kind, ids_column) for kind in ids]
    prompt = "\n".join(map(text_of, sample.prompt_messages))
    return [_instruction(kind, given, prompt, arguments_column) for kind, given in zip(kinds, arguments, strict=True)]


def _decoded(value: Any) -> Any:
    """Lists and objects may be stored as JSON, or as Python prints them."""
    parsed = parse_collection(value) if isinstance(value, str) else None
    return plain_data(value) if parsed is None else parsed


def _combined_column(sample: Sample) -> tuple[str, dict[str, Any]]:
    for column in _COMBINED:
        value = _decoded(sample.columns.get(column))
        while isinstance(value, list) and len(value) == 1:
            value = _decoded(value[0])
        if isinstance(value, dict) and "instruction_id" in value:
            return column, value
    raise ValueError(
        f"the row has no instructions. It needs the columns {_IDS!r} and {_ARGUMENTS!r}, or open-instruct's "
        f"'ground_truth'. Leave rows that have none out with `when`"
    )


def _known_kind(written: str, column: str) -> str:
    kind = written.removeprefix("en:")  # as M-IFEval writes it
    if kind not in KINDS:
        (nearest,) = get_close_matches(kind[:100], KINDS, n=1, cutoff=0)
        raise ValueError(
            f"the column {column!r} has the unknown instruction {kind[:100]!r}; the nearest known one is {nearest!r}"
        )
    return kind


def _instruction(kind: str, given: Any, prompt: str, column: str) -> Instruction:
    given = _decoded(given) or {}
    if not isinstance(given, dict):
        raise ValueError(f"the column {column!r} must hold an object for {kind}, not a {type(given).__name__}")
    try:
        arguments = _arguments_of(kind).model_validate({**given, "prompt": prompt})
    except ValidationError as error:
        problem = error.errors()[0]
        name = problem["loc"][0]
        raise ValueError(f"the column {column!r} has no usable {name!r} for {kind}: {problem['msg']}") from None
    return Instruction(kind, KINDS[kind], dict(arguments))


@cache
def _arguments_of(kind: str) -> type[BaseModel]:
    """Other keys are ignored, as Parquet gives every instruction the keys of all."""
    hints = get_type_hints(KINDS[kind], include_extras=True)
    fields: dict[str, Any] = {name: (hint, ...) for name, hint in hints.items() if name not in ("text", "return")}
    return create_model("Arguments", **fields)
