"""The table of the kinds of instruction, and the types of their arguments.

A kind is a function that says whether `text` follows it. Its other parameters come from the row's `kwargs`, and their
annotations say what those must hold. A kind that names `prompt` gets the prompt's text. A row's words are looked for
as text, and never as a regular expression.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, StringConstraints

from mindspeed_reward.scorers.instructions.language import known_languages

KINDS: dict[str, Callable[..., bool]] = {}
_Check = TypeVar("_Check", bound=Callable[..., bool])


def kind(*ids: str) -> Callable[[_Check], _Check]:
    """Enter a function in the table under these ids."""

    def enter(check: _Check) -> _Check:
        KINDS.update(dict.fromkeys(ids, check))
        return check

    return enter


def _known_language(code: str) -> str:
    language = code.lower().partition("-")[0]
    if language not in known_languages():
        raise ValueError(f"{code!r} is not the ISO 639-1 code of a language that can be recognised")
    return language


def _only_item(value: Any) -> Any:
    """open-instruct stores some single words in a list."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


Relation = Literal["less than", "at least"]
Count = NonNegativeInt
Percentage = Annotated[float, Field(ge=0, le=100)]
Phrase = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_only_item)]
Phrases = Annotated[list[Phrase], Field(min_length=1)]
Character = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1)]
Language = Annotated[str, AfterValidator(_known_language)]


def holds(count: int, relation: Relation, limit: int) -> bool:
    return count < limit if relation == "less than" else count >= limit
