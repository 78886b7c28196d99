"""What the instructions need to know of language: which one a text is in, and English syllables and verbs."""

from functools import cache
from typing import Any

from mindspeed_reward.errors import import_extra

_ENOUGH_CHARACTERS = 10_000
# Penn Treebank's tags for "the", "your" and "us". A noun that stands before one is a command, as in "Picture this".
_OBJECT_TAGS = ("DT", "PRP$", "PRP")


@cache
def _library(name: str) -> Any:
    return import_extra(name, "instructions", "The instructions scorer")


def load_libraries() -> None:
    """Raises an error that says how to install any that is missing."""
    for name in ("py3langid.langid", "syllapy", "textblob.en"):
        _library(name)


def known_languages() -> list[str]:
    return [language for language, _ in _library("py3langid.langid").rank("a")]


def is_written_in(text: str, language: str) -> bool:
    # The model has seen few texts in capitals. Digits alone are in no language.
    text = text[:_ENOUGH_CHARACTERS].lower().encode(errors="ignore").decode()
    return any(map(str.isalpha, text)) and _library("py3langid.langid").classify(text)[0] == language


def count_syllables(word: str) -> int:
    return _library("syllapy").count(word)


def starts_with_verb(words: list[str]) -> bool:
    opening = " ".join(word[:100] for word in words[:2]).lower()
    first, second, *_ = *(tag for _, tag in _library("textblob.en").tag(opening, tokenize=False)), "", ""
    return first.startswith("VB") or (first == "NN" and second in _OBJECT_TAGS)
