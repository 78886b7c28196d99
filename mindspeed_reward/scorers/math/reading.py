"""From an answer's text to its value."""

import re

from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER
from mindspeed_reward.scorers.answers.finding import Answer, Expected, Source
from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE
from mindspeed_reward.scorers.math.lexer import Token, spelling, tokenize
from mindspeed_reward.scorers.math.literals import read_number
from mindspeed_reward.scorers.math.parsing import as_text, read_value, trimmed
from mindspeed_reward.scorers.math.sentences import value_in_sentence, words_in_sentence
from mindspeed_reward.scorers.math.values import Node, Quantity, Sequence, Set, Text, Value, number

_PLAIN_NUMBER = re.compile(r"(-?)(\d{1,30}(?:\.\d{1,30})?)\.?", re.ASCII)
_MATHEMATICS = re.compile(r"[\d$π∞½⅓⅔¼¾]|\\[(\[A-Za-z]|\bpi\b|\b[a-z] ?[<>=≤≥]")
_OPENS_WITH_VALUE = re.compile(r"(?:[-−+(\[√$]|\\[(\[]|\s)*(?:[\dπ]|\\(?!approx|text)[a-z$]|pi\b|sqrt|[a-z] ?[-=+^<>])")
# "The answer is 2 digits long" is about the answer.
_DESCRIBES = re.compile(r"[\d.]+%? (?:digits long|(?:times )?\w+ than|times (?:the|as)|of the (?:last|first))\b")
_LABEL = re.compile(r"\( ([A-J]) \)(?: [.:])?|([A-J]) [).:]")
_INTRODUCTION = re.compile(
    r"(?:(?:[Tt]he )?(?:[Ff]inal )?(?:[Aa]nswer|result|[Ss]olution) (?:is :|is|:)|about|approximately) "
)
# `4,5` may be 4.5. `4,500` and `(4,5)` are not.
_DECIMAL_COMMA = re.compile(r"(?<![\d,.(\[{])(0(?=,\d)|\d+(?=,(?:\d\d?|\d{4,})(?!\d))),(?=\d+(?![\d,)\]}]|\.\d))")
_LAST_REMARK = re.compile(r"\d [a-z]{2,}( \([^()]*\)\.?)\Z")
_QUANTIFIER = re.compile(r"(?:, )?(?:for all|\\forall) (?:real )?[a-z](?: ∈ ℝ)?\Z")
_UNSOLVED = re.compile(r"(?:\d ?[a-z]|[a-z] ?[-+*/^])[^=\n]{0,80}=")
_CALCULATION = re.compile(r"[\d)] ?(?:[-+*/×÷]|\\times|\\cdot) ?[\d(][^=\n]{0,80}=")
_REMARK = re.compile(r"[\d.,]+ \([^()]*\)\.?")
_LONGEST_SENTENCE = 2000


def has_mathematics(text: str) -> bool:
    return _MATHEMATICS.search(text) is not None or not isinstance(read_value(tokenize(text)), Text)


def _states_value(text: str) -> bool:
    return bool(_MATHEMATICS.search(text)) or (text.count(" ") <= 3 and not text.endswith(":"))


def _replaces_box(text: str) -> bool:
    return bool(_OPENS_WITH_VALUE.match(text)) and not _DESCRIBES.match(text)


IN_NUMBERS = Expected(_states_value, _replaces_box)
IN_WORDS = IN_NUMBERS._replace(is_answer=bool)


def readings(text: str, source: Source, in_words: bool = False) -> list[Value]:
    """The ways to read an answer, the likeliest first. There is always one.

    It is read whole. Only outside a box may it also be a sentence that gives a value, or with `in_words` a word.
    """
    if not in_words and (plain := _PLAIN_NUMBER.fullmatch(text)):
        formula = number(read_number(plain[2]))
        return [Quantity(Node("negative", (formula,)) if plain[1] else formula, spelling=(plain[1] + plain[2],))]
    if len(text) > _LONGEST_SENTENCE and source == "text" and not in_words and re.search("[a-z]{3} ", text):
        text = text[-_LONGEST_SENTENCE:].partition(" ")[2]
    if len(text) > LONGEST_ANSWER:
        return [Text((" ".join(text.split()),))]
    values = _readings(text, source, in_words)
    if "," in text and len(_DECIMAL_COMMA.findall(text)) == 1:
        values += _readings(_DECIMAL_COMMA.sub(r"\1.", text), source, in_words)
    return values


def _readings(text: str, source: Source, in_words: bool) -> list[Value]:
    tokens = _without_opening(tokenize(text))
    if "all" in text:
        tokens = _without_quantifier(tokens)
    if source == "box" and not in_words:
        tokens = _as_equation(tokens)
    is_exclamation = source not in ("box", "tag") and len(tokens) == 2 and text.endswith("!")
    value = read_value(tokens[:-1] if is_exclamation else tokens)
    # In a sentence, brackets after a space hold a remark: "36 (6 x 6)".
    has_remark = source == "statement" and _REMARK.fullmatch(text)
    if isinstance(value, Sequence | Set) and _is_working(text, source):
        return [value, value.items[-1]]
    if not isinstance(value, Text) and not has_remark:
        return [as_text(tokens), value] if in_words else [value, *_other_readings(text, tokens)]
    if in_words:
        last_line = text.strip().rpartition("\n")[2][-_LONGEST_SENTENCE:]
        return [value, *words_in_sentence(last_line, tokenize(last_line))]
    if source == "box":
        return [value]
    if source == "text" or ("\n" in text.strip() and len(text) > 200):
        paragraphs = text[-_LONGEST_SENTENCE:].split("\n\n")
        last = next((paragraph for paragraph in reversed(paragraphs) if _MATHEMATICS.search(paragraph)), "")
        if (remark := _LAST_REMARK.search(last[-100:])) and not ALTERNATIVE.search(remark[1]):
            last = last.removesuffix(remark[1])
        stated = value_in_sentence(tokens if last == text else tokenize(last), is_marked=False)
    else:
        stated = value_in_sentence(tokens, is_marked=True)
    return [stated, value] if stated else [value]


def _is_working(text: str, source: Source) -> bool:
    """Whether the parts are steps that lead to the last. `x = 4, x = 9` is two guesses."""
    steps = re.fullmatch(r"(.*)[\n;,](.*)", text.strip(), re.DOTALL)
    if not steps or ALTERNATIVE.search(text):
        return False
    earlier, last = steps.groups()
    if source == "text":
        return bool(_CALCULATION.search(earlier) or _UNSOLVED.search(earlier)) or earlier.endswith("\n")
    return bool(_CALCULATION.search(earlier) and _CALCULATION.search(last))


def option_label(text: str) -> str | None:
    """The letter of `B`, `\\text{(B)}` or `(B) 12`."""
    written = " ".join(spelling(trimmed(tokenize(text[:100]))))
    if re.fullmatch(r"[A-J]|\( [A-Ja-e] \)", written):
        return written.strip("( )").upper()
    label = _LABEL.match(written)
    return label[1] or label[2] if label and not written[label.end() :].startswith(_CONTINUES) else None


def is_formula(answer: Answer, question: str) -> bool:
    """Whether an answer that opens with a letter picks no option: `C - 1`, or `c` where the question lists none."""
    text = answer.texts[0]
    if len(answer.texts) > 1 or len(text) > 100 or option_label(text):
        return False
    value = read_value(tokenize(text))
    if not isinstance(value, Quantity):
        return False
    return len(value.spelling) > 1 or (value.spelling[0].islower() and not re.search(r"\b[Bb][).:]", question))


_CONTINUES = tuple(f" {sign}" for sign in ("*", "/", "^", "=", "+", ",", *"ABCDEFGHIJ"))


def _without_opening(tokens: list[Token]) -> list[Token]:
    """Without the label of `(D) 12`, or the words of "The answer is 12"."""
    written = " ".join(spelling(tokens[:8])) + " "
    opening = _INTRODUCTION.match(written) or _LABEL.match(written)
    if not opening or written[opening.end() :].startswith(_CONTINUES):
        return tokens
    rest = tokens[len(opening[0].split()) :]
    is_ratio = opening[0].endswith(":") and opening.re is _LABEL and rest[:1] and not rest[0].spaced
    return rest if trimmed(rest) and not is_ratio else tokens


def _without_quantifier(tokens: list[Token]) -> list[Token]:
    """`f(x) = x` says no more with "for all x" after it."""
    whole = trimmed(tokens)
    quantifier = _QUANTIFIER.search(" ".join(spelling(whole[-8:])))
    return whole[: -len(quantifier[0].split())] if quantifier and "=" in spelling(whole) else tokens


def _as_equation(tokens: list[Token]) -> list[Token]:
    """Reads "The area is 12" as "area = 12"."""
    length = next((index for index, token in enumerate(tokens) if token.kind != "word"), 0)
    if length < 3 or tokens[0].text not in ("The", "the") or tokens[length - 1].text != "is":
        return tokens
    return [*tokens[: length - 1], Token("sign", "="), *tokens[length:]]


def _other_readings(text: str, tokens: list[Token]) -> list[Value]:
    """Notations that people use in two ways."""
    if re.fullmatch(r"\d{1,3}(?:,[1-9]\d\d)+", text):  # `30,150` may be two numbers.
        return [read_value(tokenize(text.replace(",", ", ")))]
    if re.fullmatch(r"[1-9]e[-+][1-9]", text):  # `2e-1` may be twice Euler's number, less one.
        return [read_value(tokenize(text.replace("e", "e ")))]
    if any(token.text == r"\log" for token in tokens) and "_" not in text:  # With no base, it may be 10 or e.
        return [read_value([token._replace(text=r"\ln") if token.text == r"\log" else token for token in tokens])]
    letters = "".join(token.text for token in tokens if token.kind == "letters")
    if spelling(trimmed(tokens)[-2:]) == ("+", "c") and set(letters[:-1]) in ({"x"}, {"x", "e"}):
        return [read_value([*trimmed(tokens)[:-1], Token("letters", "C")])]  # A constant of integration.
    return []
