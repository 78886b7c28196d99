"""Working with the fixed text that a chat template writes around a message, such as `<|im_start|>user`."""

import re
from collections.abc import Collection, Iterable

# How templates spell a control token.
MARKER = re.compile(r"<[^<>\s=]{1,60}>|\[/?[A-Z][A-Z_]{1,40}\]|◁/?\w{1,40}▷")
# What a probe holds wherever a real conversation has a tool's name or a call's id.
NAME, OTHER_NAME, CALL_ID, OTHER_CALL_ID = "zqfirst", "zqsecond", "zqcallone", "zqcalltwo"

_ATOM = re.compile(rf"{MARKER.pattern}|.", re.DOTALL)
_VARIABLE = re.compile(rf"({NAME}|{OTHER_NAME}|{CALL_ID}|{OTHER_CALL_ID}|\s+|\d+)")
_LONGEST_TOKEN = 80
_ANY_NAME = r"[\w.:/-]{0,200}"


def common_start(*texts: str) -> str:
    """The longest start that the texts share, without cutting a marker in two."""
    shared = []
    for atoms in zip(*map(_ATOM.findall, texts), strict=False):
        if len(set(atoms)) > 1:
            break
        shared.append(atoms[0])
    return "".join(shared)


def first_marker(text: str) -> str:
    return next(iter(MARKER.findall(text)), "")


def last_marker(text: str) -> str:
    return next(reversed(MARKER.findall(text)), "")


def between(text: str, before: str, after: str | None = None) -> str | None:
    """What stands after the first `before`, up to the next `after` or the end. None if either is missing."""
    _, found, rest = text.partition(before)
    if not found or after is None:
        return rest if found else None
    inside, found, _ = rest.partition(after)
    return inside if found else None


def loosely(text: str) -> str:
    """A regular expression for a template's text, with any name, id or number in the place of a probe's.

    Policies and trainers add or drop a line break here and there, so inner white space is free. At either end, only
    the template's own is taken, as any more belongs to the neighbouring message.
    """
    pieces = [piece for piece in _VARIABLE.split(text) if piece]
    patterns = []
    for place, piece in enumerate(pieces):
        if piece.isspace():
            is_at_edge = place in (0, len(pieces) - 1)
            patterns.append("".join(f"{re.escape(space)}?" for space in piece) if is_at_edge else r"\s*")
        elif piece.isdigit():
            patterns.append(r"\d+")
        else:
            patterns.append(_ANY_NAME if _VARIABLE.fullmatch(piece) else re.escape(piece))
    return "".join(patterns)


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for any of these texts, the longest first. Without any, it matches nothing."""
    return "|".join(map(re.escape, sorted(set(filter(None, texts)), key=len, reverse=True))) or "(?!)"


def without_last(text: str, tokens: Collection[str]) -> str:
    """A text without the run of these tokens that ends it, and any space between and after them."""
    end = len(text)
    while True:
        window = text[max(0, end - _LONGEST_TOKEN) : end]
        stripped = window.rstrip()
        token = next((token for token in tokens if token and stripped.endswith(token)), None)
        if token is None:
            return text[:end]
        end -= len(window) - len(stripped) + len(token)
