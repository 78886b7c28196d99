"""Reads tokens, whole, as a typed value. If any token is left over, the value is text."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import accumulate
from typing import Any

from mindspeed_reward.scorers.math.formulas import UnreadableError, parse_formula
from mindspeed_reward.scorers.math.lexer import Token, spelling
from mindspeed_reward.scorers.math.literals import read_literal
from mindspeed_reward.scorers.math.quantities import read_quantity
from mindspeed_reward.scorers.math.units import changes_value
from mindspeed_reward.scorers.math.values import (
    INFINITY,
    MINUS_INFINITY,
    Intervals,
    Node,
    Quantity,
    Relation,
    Sequence,
    Set,
    Text,
    Value,
)

RELATION_SIGNS = frozenset("=≈<>≤≥≠∈")
OR_WORDS, AND_WORDS = frozenset(["or", "或", "或者"]), frozenset(["and", "且", "和", "与"])
_OPENINGS = frozenset(["(", "[", "{", r"\{", "⟨"])
_CLOSINGS = frozenset([")", "]", "}", r"\}", "⟩"])
_MATRICES = frozenset(f"\\begin{{{name}}}" for name in ("matrix", "pmatrix", "bmatrix", "array"))
_ALL_REALS = Sequence((Quantity(MINUS_INFINITY), Quantity(INFINITY)), "()")
_NAMED_SETS: dict[str, Value] = {"∅": Set((), "braces"), "ℝ": _ALL_REALS}
# What was asked for, in a notation that we do not work out: `P(A|B)`, `\gcd(a, b)` or a limit.
_OPERATOR_NAME = re.compile(r"\\(?:lim|det|gcd|lcm|deg|dim|max|min).*|\\?[A-Za-z]+[(\[][^()]*[)\]]")
_SYNONYMS = {"是": "yes", "否": "no", "YES": "yes", "NO": "no", "TRUE": "true", "FALSE": "false"}
_DEEPEST = 8
# Each level of brackets is split again, so a longer answer is compared as text.
_MOST_TOKENS = 3000


def read_value(tokens: list[Token]) -> Value:
    tokens = trimmed(tokens)
    if len(tokens) <= _MOST_TOKENS and not _is_spelled(tokens):
        with suppress(UnreadableError):
            return _value(tokens, 0)
    return as_text(tokens)


def trimmed(tokens: list[Token]) -> list[Token]:
    """Without the full stop, the line breaks and the quotes that stand around an answer."""
    start, end = 0, len(tokens)
    while start < end and tokens[start].text == "\n":
        start += 1
    while start < end and tokens[end - 1].text in (".", "\n"):
        end -= 1
    inner = tokens[start + 1 : end - 1]
    if inner and tokens[start].text == tokens[end - 1].text == '"' and '"' not in spelling(inner):
        return trimmed(inner)
    return tokens[start:end]


def as_text(tokens: list[Token]) -> Text:
    texts = list(spelling(trimmed(tokens)))
    if _is_letter_list(texts):
        return Text(("".join(filter(str.isupper, texts)),))
    product = None
    if 0 < sum(map(len, texts)) <= 4 and all(token.kind == "letters" or token.text == "abc" for token in tokens):
        product = parse_formula(tokens)
    # `x^{2}` is `x^2`.
    needless = {
        index + side
        for index, text in enumerate(texts[:-2])
        if texts[index : index + 3 : 2] == ["{", "}"]
        for side in (0, 2)
    }
    texts = ["'" if text == '"' else text for index, text in enumerate(texts) if index not in needless]
    if len(texts) > 1 and texts[0] in ("The", "the"):
        texts = texts[1:]
    # A word may have a capital because it comes first.
    words = {token.text for token in tokens if token.kind == "word"}
    if texts and texts[0].istitle() and len(texts[0]) > 1 and texts[0] in words:
        texts[0] = texts[0].lower()
    return Text(tuple(_SYNONYMS.get(text, text) for text in texts) if len(texts) == 1 else tuple(texts), product)


def _is_letter_list(texts: list[str]) -> bool:
    """`C, A, B`, `C → A → B` and `C A B` all spell `CAB`."""
    return len(texts) > 1 and bool(re.fullmatch(r"[A-Z](?: (?:(?:,|→|and|, and) )?[A-Z])+", " ".join(texts)))


def _is_spelled(tokens: list[Token]) -> bool:
    """Whether bare letters are a name or an order, as `AB`, `cab` and `C, A, B` are. `ab`, `mgh` and `nRT` are not."""
    if not tokens or tokens[0].kind != "letters":
        return False
    texts = [token.text for token in tokens]
    if _is_letter_list(texts):  # In alphabetical order and with commas, they are a set.
        return "," not in texts or texts[::2] != sorted(texts[::2])
    if len(tokens) > 1:
        return all(token.kind == "letters" for token in tokens) and "".join(texts).isascii()
    return len(texts[0]) > 1 and (texts[0].isupper() or bool(re.fullmatch("[a-e]{3,}|[A-Z][a-z]", texts[0])))


def split(tokens: list[Token], separators: Collection[str]) -> tuple[list[list[Token]], list[str]]:
    """The parts between separators that stand outside all brackets, and those separators."""
    parts: list[list[Token]] = [[]]
    found = []
    depth = 0
    for token in tokens:
        text = token.text
        if depth == 0 and text in separators:
            parts.append([])
            found.append(text)
        else:
            depth += (text in _OPENINGS or text.startswith(r"\begin")) - (text in _CLOSINGS or text.startswith(r"\end"))
            parts[-1].append(token)
    return parts, found


def _value(tokens: list[Token], depth: int) -> Value:
    """Splits at the loosest separator that there is, and reads each part."""
    if not tokens or depth > _DEEPEST:
        raise UnreadableError
    if len(tokens) == 1:
        return _single(tokens[0])
    texts = {token.text for token in tokens}
    for separators, read in _LEVELS:
        if not texts.isdisjoint(separators):
            parts, found = split(tokens, separators)
            if found:
                return read(parts, found, depth + 1)
    if _is_bracketed(tokens) and (value := _bracketed(tokens[0].text, tokens[1:-1], tokens[-1].text, depth + 1)):
        return value
    if matrix := _scaled_matrix(tokens, depth + 1):
        return matrix
    if texts & {"±", "∓"}:
        return Set(tuple(_value(_with_signs(tokens, signs), depth + 1) for signs in ("+-", "-+")), "or")
    return _row(tokens) or read_quantity(tokens)


def _single(token: Token) -> Value:
    if token.kind == "literal":
        if value := read_literal(token.text):
            return value
        raise UnreadableError
    return _NAMED_SETS.get(token.text) or read_quantity([token])


def _values(parts: list[list[Token]], depth: int) -> tuple[Value, ...]:
    return tuple(_value(part, depth) for part in parts)


def _lines(parts: list[list[Token]], _: list[str], depth: int) -> Value:
    parts = [part[:-1] if part[-1].text == "," else part for part in parts if part]
    if any(part[:1] and part[0].text == "=" for part in parts[1:]):  # One calculation, over several lines.
        return _value([token for part in parts for token in part], depth)
    items = _values(parts, depth)
    return items[0] if len(items) == 1 else Sequence(items)


def _listed(parts: list[list[Token]], found: list[str], depth: int) -> Value:
    if not parts[0] or not parts[-1]:
        raise UnreadableError
    # The `k \in \mathbb{Z}` after a general solution only says what k is.
    parts = [part for part in parts if part and not re.fullmatch(r"[kn]∈(?:\\mathbb)?\{?Z\}?", "".join(spelling(part)))]
    items: list[Value] = []
    for part in parts:
        value = _value(part, depth)
        items += value.items if isinstance(value, Set) and value.joined_by != "braces" else [value]
    if len(items) == 1:
        return items[0]
    return Set(tuple(items), "or" if OR_WORDS & set(found) else "and" if AND_WORDS & set(found) else ",")


def _alternatives(parts: list[list[Token]], found: list[str], depth: int) -> Value:
    parts = [part[:-1] if part and part[-1].text == "," else part for part in parts]
    return _listed(parts, found, depth)


def _relation(parts: list[list[Token]], signs: list[str], depth: int) -> Value:
    if not parts[0] and parts[1] and signs[0] in "=≈":  # `\approx 5`
        return _value(parts[1], depth) if len(parts) == 2 else _relation(parts[1:], signs[1:], depth)
    try:
        first = _value(parts[0], depth)
    except UnreadableError:
        is_name = all(token.kind in ("word", "letters") or token.text in "()_{}'" for token in parts[0])
        is_name |= _OPERATOR_NAME.fullmatch("".join(spelling(parts[0]))) is not None
        if not (parts[0] and is_name and signs[0] in "=≈") or any(changes_value(token.text) for token in parts[0]):
            raise
        first = as_text(parts[0])
    rest = _values(parts[1:], depth)
    if isinstance(rest[-1], Set) and rest[-1].joined_by == "or":  # `x = \pm 2`
        return Set(tuple(Relation((first, *rest[:-1], item), tuple(signs)) for item in rest[-1].items), "or")
    return Relation((first, *rest), tuple(signs))


def _intervals(parts: list[list[Token]], signs: list[str], depth: int) -> Value:
    if len(set(signs)) > 1:
        raise UnreadableError
    return Intervals(signs[0], _values(parts, depth))


def _ratio(parts: list[list[Token]], _: list[str], depth: int) -> Value:
    return Sequence(tuple(read_quantity(part) for part in parts), ":")


_LEVELS: list[tuple[frozenset[str], Any]] = [
    (frozenset("\n"), _lines),
    (frozenset(";"), _lines),
    (OR_WORDS, _alternatives),
    (AND_WORDS | {","}, _listed),
    (RELATION_SIGNS, _relation),
    (frozenset("∪∩∖"), _intervals),
    (frozenset(":"), _ratio),
]


def _is_bracketed(tokens: list[Token]) -> bool:
    """Whether the first token opens a bracket that the last one closes."""
    first, last = tokens[0].text, tokens[-1].text
    if not ((first in _OPENINGS and last in _CLOSINGS) or (first.startswith(r"\begin") and last.startswith(r"\end"))):
        return False
    return not split(tokens[1:-1], _CLOSINGS)[1]


def _bracketed(opening: str, inner: list[Token], closing: str, depth: int) -> Value | None:
    """None where the brackets only group a formula."""
    if opening == r"\begin{cases}":
        return Set(_values([row for row in split(inner, "\n")[0] if row], depth), ",")
    if opening in _MATRICES:
        inner = inner[spelling(inner).index("}") + 1 :] if "array" in opening and "}" in spelling(inner) else inner
        rows = [Sequence(_values(split(row, "&")[0], depth)) for row in split(inner, "\n")[0] if row]
        return Sequence(tuple(rows), "matrix")
    if opening.startswith(r"\begin"):
        raise UnreadableError
    if opening == "[":  # A list of lists may have a row a line.
        depths = accumulate(token.text.startswith(r"\begin") - token.text.startswith(r"\end") for token in inner)
        inner = [token for token, in_matrix in zip(inner, depths, strict=True) if in_matrix or token.text != "\n"]
    is_set = opening in ("{", r"\{") and closing == opening.replace("{", "}")
    parts, bars = split(inner, ("|", ":"))
    if is_set and bars and re.fullmatch("[a-z](?:∈[ℝR])?", "".join(spelling(parts[0]))):  # `\{x | x > 1\}`
        return _value(inner[len(parts[0]) + 1 :], depth)
    parts, commas = split(inner, (",", ";"))
    if is_set and (commas or opening == r"\{"):
        value = _listed(parts, [], depth) if inner else Set((), ",")
        return Set(value.items if isinstance(value, Set) and value.joined_by != "braces" else (value,), "braces")
    if commas:
        return Sequence(_values(list(map(_unquoted, parts)), depth), opening + closing)
    is_pair = opening + closing in ("()", "[]", "{}")
    return _value(inner, depth) if is_pair else None


def _unquoted(item: list[Token]) -> list[Token]:
    """The 2.5 of `['2.5', '3']`. Quoted letters stay text."""
    is_quoted = len(item) > 2 and item[0].text == item[-1].text and item[0].text in ("'", '"')
    return item[1:-1] if is_quoted and all(token.kind in ("number", "sign") for token in item) else item


def _scaled_matrix(tokens: list[Token], depth: int) -> Sequence | None:
    """A matrix with a factor before it."""
    start = next((index for index, token in enumerate(tokens) if token.text in _MATRICES), 0)
    start -= start > 0 and tokens[start - 1].text in ("(", "[")
    if not start:
        return None
    factor, matrix = parse_formula(tokens[:start]), _value(tokens[start:], depth)
    if factor.operation == "sum" or not isinstance(matrix, Sequence) or matrix.marks != "matrix":
        raise UnreadableError
    return _scaled(matrix, factor)


def _scaled(rows: Sequence, factor: Node) -> Sequence:
    items: list[Value] = []
    for item in rows.items:
        if isinstance(item, Sequence):
            items.append(_scaled(item, factor))
        elif isinstance(item, Quantity):
            items.append(Quantity(Node("product", (factor, item.product or item.formula))))
        else:
            raise UnreadableError
    return Sequence(tuple(items), rows.marks)


def _with_signs(tokens: list[Token], signs: str) -> list[Token]:
    if sum(token.text in "±∓" for token in tokens) > 1 and "∓" not in spelling(tokens):
        raise UnreadableError
    return [token._replace(text=signs["±∓".index(token.text)]) if token.text in "±∓" else token for token in tokens]


def _row(tokens: list[Token]) -> Sequence | None:
    """Numbers with only spaces between them, as in a row of a grid."""
    cells: list[list[Token]] = []
    for token in tokens:
        if token.spaced or not cells:
            cells.append([])
        cells[-1].append(token)
    is_numbers = all(cell[-1].kind == "number" and spelling(cell[:-1]) in ((), ("-",)) for cell in cells)
    return Sequence(tuple(map(read_quantity, cells))) if is_numbers and len(cells) > 1 else None
