"""Reads a number or a formula together with its unit."""

import re
from contextlib import suppress
from fractions import Fraction

from mindspeed_reward.scorers.math.formulas import UnreadableError, parse_formula
from mindspeed_reward.scorers.math.lexer import Token, spelling
from mindspeed_reward.scorers.math.literals import read_number
from mindspeed_reward.scorers.math.units import (
    CURRENCY_SIGNS,
    MULTIPLIERS,
    NO_UNIT,
    SMALL_NUMBERS,
    is_common_symbol,
    read_unit,
)
from mindspeed_reward.scorers.math.values import Node, Quantity, number

_POWER = re.compile(r"\^(?:\{(-?\d)\}|(-?\d))")
_LONGEST_UNIT = 100  # tokens. Each possible start is tried, so a longer one would take quadratic time.
_JOINS = frozenset("/*-.()'")
_CHINESE_DIGITS = "零一二三四五六七八九"
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_NUMBER_WORDS = {word: value for words in (SMALL_NUMBERS, _CHINESE_DIGITS) for value, word in enumerate(words)}
_NUMBER_WORDS |= {word: 10 * tens for tens, word in enumerate(_TENS, 2)} | {"两": 2}


def read_quantity(tokens: list[Token]) -> Quantity:
    """Raises UnreadableError unless every token belongs to the formula or to its unit."""
    currency = [token.text for token in tokens[:2] if token.text in CURRENCY_SIGNS]
    if currency:
        tokens = [token for token in tokens[:2] if token.text not in currency] + tokens[2:]
    tokens = _with_digits(tokens)
    tokens = _with_worded_brackets(tokens)
    start = unit_start(tokens)
    body, suffix = tokens[:start], tokens[start:]
    found = read_unit([*currency, *unit_words(suffix)]) if suffix or currency else (NO_UNIT, 1)
    if found is None:
        raise UnreadableError
    unit, multiplier = found
    formula = parse_formula(body)
    if multiplier > 1:
        return Quantity(Node("product", (formula, number(multiplier))), unit, (*spelling(body), "*", str(multiplier)))
    product = None
    needs_unit = False
    if suffix and suffix[0].kind == "letters" and not currency and suffix[0].text != "Ω":
        is_letter = len(suffix) == 1 and len(suffix[0].text) == 1
        if len(suffix[0].text) == 1 or not suffix[0].spaced:
            with suppress(UnreadableError):
                product = parse_formula(tokens)
        is_after_formula = body[-1].kind != "number" and "^" not in spelling(body)
        needs_unit = (is_letter and (is_after_formula or not suffix[0].spaced)) or spelling(suffix) == ("mg",)
        needs_unit |= spelling(suffix[:2])[1:] == ("^",) and len(suffix[0].text) == 1 and not suffix[0].spaced
        needs_unit &= product is not None
    return Quantity(formula, unit, spelling(body), product, needs_unit)


def _with_worded_brackets(tokens: list[Token]) -> list[Token]:
    """In "426 (white t-shirts)", all the letters in the brackets are words."""
    start = next((index for index, token in enumerate(tokens) if token.text == "("), 0)
    inner = tokens[start + 1 : -1]
    has_word = any(token.kind == "word" or (token.kind == "letters" and len(token.text) > 3) for token in inner)
    if not (start and tokens[-1].text == ")" and has_word):
        return tokens
    words = [token._replace(kind="word") if token.kind == "letters" else token for token in inner]
    return [*tokens[: start + 1], *words, tokens[-1]]


def unit_start(tokens: list[Token]) -> int:
    """Where the unit begins: the longest ending that has only words, symbols of units and their powers."""
    for start in range(max(1, len(tokens) - _LONGEST_UNIT), len(tokens)):
        token = tokens[start]
        opens_bracket = token.text == "(" and tokens[-1].text == ")" and start + 2 < len(tokens)
        first = tokens[start + 1] if opens_bracket else token
        if first.kind != "word" and not is_common_symbol(first.text):
            continue
        # Bare letters are a unit only after a number: the `h` of `\pi r^2 h` is a variable.
        if first.kind == "letters" and any(earlier.kind == "letters" for earlier in tokens[:start]):
            continue
        if first.text in "°%" and any(earlier.text[1:] in ("sin", "cos", "tan", "cot") for earlier in tokens[:start]):
            continue
        if tokens[start - 1].text not in "+-*/^_({" and unit_length(tokens[start:]) == len(tokens) - start:
            return start
    return len(tokens)


def unit_length(tokens: list[Token]) -> int:
    """How many of the first tokens may be part of a unit."""
    index = length = depth = 0
    while index < len(tokens):
        token = tokens[index]
        if index and (power := _power_length(tokens, index)):
            index += power
        elif token.kind == "word" or is_common_symbol(token.text) or _is_label(tokens, index):
            index += 1
        elif token.text in _JOINS and (token.text != ")" or depth):
            depth += (token.text == "(") - (token.text == ")")
            index += 1
            if token.text != ")":
                continue
        else:
            break
        length = length if depth else index
    return length


def unit_words(tokens: list[Token]) -> list[str]:
    """The tokens' texts, with each power as one word."""
    words, index = [], 0
    while index < len(tokens):
        power = _power_length(tokens, index)
        words.append("".join(token.text for token in tokens[index : index + (power or 1)] if token.text not in "{}"))
        index += power or 1
    return words[1:-1] if words[:1] == ["("] and words[-1] == ")" else words


def _power_length(tokens: list[Token], index: int) -> int:
    if tokens[index].text != "^":
        return 0
    texts = [token.text for token in tokens[index : index + 5]]
    return next((size for size in range(2, 6) if _POWER.fullmatch("".join(texts[:size]))), 0)


def _is_label(tokens: list[Token], index: int) -> bool:
    """Letters after another unit or word, as in `°C`, `mol N` and `tall TVs`."""
    token, previous = tokens[index], tokens[index - 1]
    is_name = token.text[0].isupper() or len(token.text) > 1 or token.text == "a"
    return bool(index) and token.kind == "letters" and is_name and (previous.kind == "word" or previous.text == "°")


def _with_digits(tokens: list[Token]) -> list[Token]:
    """Writes "twenty-one", "十八" and "3万5千" as one number."""
    if not any(token.kind == "word" for token in tokens[:2]):
        return tokens
    total: Fraction | int = 0
    section: Fraction | int = 0
    digit, used, scale = None, 0, 0
    for index, token in enumerate(tokens):
        word = token.text.lower()
        value = _NUMBER_WORDS.get(word, read_number(word) if token.kind == "number" else None)
        is_ones = token.kind == "word" and digit in range(20, 100, 10) and value in range(1, 10)
        if value is not None and (not digit or is_ones):
            # After "3万", a bare 5 is five thousand.
            is_short = scale > 10 and index == used and digit is None and not tokens[index - 1].text.isascii()
            is_short &= "".join(later.text for later in tokens[index + 1 : index + 2]) not in MULTIPLIERS
            digit = (digit or 0) + value * (scale // 10 if is_short and value < 10 else 1)
        elif word in MULTIPLIERS and (index or word == "十"):
            scale = MULTIPLIERS[word]
            if scale < 1000 or word == "千":
                section += (1 if digit is None else digit) * scale
            elif section or digit:
                total, section = total + (section + (digit or 0)) * scale, 0
            else:
                total *= scale
            digit = None
        elif word == "-" and digit in range(20, 100, 10):
            continue
        else:
            break
        used = index + 1
    result = total + section + (digit or 0)
    if not used or result != int(result) or (used == 1 and tokens[0].kind == "number"):
        return tokens
    return [Token("number", str(int(result))), *tokens[used:]]
