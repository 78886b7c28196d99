"""The value of a call's argument, as templates write it: in JSON, as Python prints it, or in a mix of the two."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[^\s,:()\[\]{}]+")
_BARE_KEY = re.compile(r"[^,:{}]{1,200}(?=:)")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
# Some templates escape nothing, so a quote closes a string only where a value can end.
_STRINGS = {
    quote: re.compile(rf"{quote}(?:[^\\{quote}]|\\.|{quote}(?!\s{{0,8}}(?:[,:)\]}}]|\Z)))*{quote}", re.DOTALL)
    for quote in "'\""
}


def read_literal(text: str, start: int, quote: str = '"', has_escapes: bool = True) -> tuple[Any, int]:
    """The value at `start`, and where it ends. `quote` may be a token, as Gemma 4's is. Raises ValueError."""
    if not has_escapes and quote in _STRINGS and (string := _STRINGS[quote].match(text, start)):
        return string[0][1:-1], string.end()
    try:
        return _value(text, start, quote)
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None


def typed(text: str) -> Any:
    """The value that a text spells as a whole, or else the text."""
    with suppress(ValueError):
        value, end = read_literal(text, 0)
        if not text[end:].strip():
            return value
    return str(text)


def _value(text: str, start: int, quote: str) -> tuple[Any, int]:
    start = _after_space(text, start)
    first = text[start : start + 1]
    if len(quote) > 1 and text.startswith(quote, start):
        end = text.index(quote, start + len(quote))
        return text[start + len(quote) : end], end + len(quote)
    if first in _STRINGS and (string := _STRINGS[first].match(text, start)):
        return _unescaped(string[0]), string.end()
    if first in ("[", "(", "{"):
        return _collection(text, start, quote)
    word = _WORD.match(text, start)
    if word and word[0] in _CONSTANTS:
        return _CONSTANTS[word[0]], word.end()
    if word and _NUMBER.fullmatch(word[0]):
        return json.loads(word[0]), word.end()
    raise ValueError("no value")


def _collection(text: str, start: int, quote: str) -> tuple[Any, int]:
    closer = {"[": "]", "(": ")", "{": "}"}[text[start]]
    keys, values = [], []
    position = _after_space(text, start + 1)
    while not text.startswith(closer, position):
        if closer == "}":
            key, position = _key(text, position, quote)
            keys.append(key)
        value, position = _value(text, position, quote)
        values.append(value)
        position = _after_space(text, position)
        if text.startswith(",", position):
            position = _after_space(text, position + 1)
        elif not text.startswith(closer, position):
            raise ValueError("no comma")
    return dict(zip(keys, values, strict=True)) if closer == "}" else values, position + 1


def _key(text: str, start: int, quote: str) -> tuple[str, int]:
    if text.startswith((quote, *_STRINGS), start):
        key, end = _value(text, start, quote)
    elif bare := _BARE_KEY.match(text, start):
        key, end = bare[0].strip(), bare.end()
    else:
        raise ValueError("no key")
    return key, text.index(":", end, _after_space(text, end) + 1) + 1


def _unescaped(string: str) -> str:
    with suppress(ValueError):
        return json.loads(string)
    with suppress(ValueError, SyntaxError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a backslash that escapes nothing
        if isinstance(value := ast.literal_eval(string), str):
            return value
    return string[1:-1]


def _after_space(text: str, start: int) -> int:
    return space.end() if (space := _SPACE.match(text, start)) else start
