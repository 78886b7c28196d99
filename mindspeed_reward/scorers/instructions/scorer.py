"""Whether a response follows the instructions that its row lists, as IFEval writes them."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import cache, partial
from typing import Any, Literal, TypeAlias, get_type_hints

from pydantic import BaseModel, ValidationError, create_model

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.conclusion import conclusion
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column, structured
from mindspeed_reward.scorers.instructions.kinds import KINDS
from mindspeed_reward.scorers.instructions.language import known_languages
from mindspeed_reward.types import Score

_IDS, _ARGUMENTS = "instruction_id_list", "kwargs"


class InstructionsSettings(Scorer.Settings):
    type: str = "instructions"
    credit: Literal["all", "share"] = "all"
    # IFEval's loose mode: a response may also pass without its first line, its last line or its asterisks.
    loose: bool = False


class InstructionsScorer(Scorer):
    Settings: TypeAlias = InstructionsSettings
    is_check = True
    required_columns = (_IDS, _ARGUMENTS)

    def __init__(self, settings: InstructionsSettings) -> None:
        super().__init__(settings)
        known_languages()  # Loads the model, or says how to install it.

    def score(self, sample: Sample) -> Score:
        turn = sample.last_turn
        if turn is None:
            return NO_TEXT
        try:
            kinds = _read_kinds(structured(sample.columns.get(_IDS)))
        except ValueError as error:
            return bad_column(_IDS, error)
        try:
            checks = _with_arguments(kinds, structured(sample.columns.get(_ARGUMENTS)))
        except ValueError as error:
            return bad_column(_ARGUMENTS, error)
        text = conclusion(turn) or ""
        # Saying nothing follows no instruction, though it has no commas.
        versions = [version for version in (_loosened(text) if self.settings.loose else [text]) if version]
        followed = [any(map(check, versions)) for check in checks]
        value = sum(followed) / len(followed) if self.settings.credit == "share" else float(all(followed))
        return Score(value, extras={"followed": followed})


def _read_kinds(ids: Any) -> list[str]:
    if not isinstance(ids, list) or not ids or not all(isinstance(kind, str) for kind in ids):
        raise ValueError("must hold a list of instruction ids. Leave rows that have none out with `when`")
    kinds = [kind.removeprefix("en:") for kind in ids]  # As M-IFEval writes them.
    for kind in kinds:
        if kind not in KINDS:
            nearest = get_close_matches(kind[:100], KINDS, n=1, cutoff=0)[0]
            raise ValueError(f"has the unknown instruction {kind[:100]!r}; the nearest known one is {nearest!r}")
    return kinds


def _with_arguments(kinds: list[str], column: Any) -> list[Callable[[str], bool]]:
    if not isinstance(column, list) or len(column) != len(kinds):
        raise ValueError(f"must hold a list with the arguments of each of the {len(kinds)} instructions")
    checks: list[Callable[[str], bool]] = []
    for kind, given in zip(kinds, column, strict=True):
        given = structured(given) or {}
        if not isinstance(given, dict):
            raise ValueError(f"must hold an object for {kind}, not a {type(given).__name__}")
        try:
            arguments = _arguments_of(kind).model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(f"has no usable {problem['loc'][0]!r} for {kind}: {problem['msg']}") from None
        checks.append(partial(KINDS[kind], **dict(arguments)))
    return checks


@cache
def _arguments_of(kind: str) -> type[BaseModel]:
    """Other keys are ignored, as Parquet gives every instruction the keys of all."""
    hints = get_type_hints(KINDS[kind], include_extras=True)
    fields: dict[str, Any] = {name: (hint, ...) for name, hint in hints.items() if name not in ("text", "return")}
    return create_model("Arguments", **fields)


def _loosened(text: str) -> list[str]:
    lines = text.split("\n")
    cuts = ["\n".join(kept).strip() for kept in (lines, lines[1:], lines[:-1], lines[1:-1])]
    return cuts + [cut.replace("*", "").strip() for cut in cuts]
