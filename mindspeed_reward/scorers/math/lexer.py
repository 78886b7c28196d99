"""Splits LaTeX or plain text into tokens. Only typesetting is left out: spacing, fonts and delimiters."""

import re
import unicodedata
from typing import Literal, NamedTuple

from mindspeed_reward.scorers.math.literals import LITERAL, NUMBER, plain_digits
from mindspeed_reward.scorers.math.units import CHINESE_WORD, is_unit_name
from mindspeed_reward.tokens.words import HAN

# "letters" may be a product of variables, and a "word" is not. A "literal" is a date, a time or a numeral in a base.
Kind = Literal["number", "literal", "letters", "word", "sign"]


class Token(NamedTuple):
    kind: Kind
    text: str
    # Whether space stands before it.
    spaced: bool = False
    # Whether it stands between `$` signs or the like.
    in_math: bool = False


_FUNCTIONS_TEXT = "sin cos tan cot sec csc sinh cosh tanh coth arcsin arccos arctan arccot ln lg log exp abs max min"
FUNCTIONS = frozenset(_FUNCTIONS_TEXT.split())
GREEK = {unicodedata.name(letter).split()[-1].lower(): letter for letter in "αβγδεζηθικλμνξρστυφχψω"} | {"lambda": "λ"}
_SPELLINGS = {
    "*": r"\cdot \times \ast × · ⋅ ∗ ∙",
    "/": r"\div ÷ ⁄ ∕",
    "-": "− –",
    "≤": r"\le \leq \leqslant \leqq <= ⩽ ≦",
    "≥": r"\ge \geq \geqslant \geqq >= ⩾ ≧",
    "≠": r"\ne \neq !=",
    "<": r"\lt",
    ">": r"\gt",
    "≈": r"\approx \simeq",
    "±": r"\pm +/-",
    "∓": r"\mp",
    "∈": r"\in",
    "∪": r"\cup \bigcup",
    "∩": r"\cap",
    "∖": r"\setminus \backslash",
    "∅": r"\emptyset \varnothing",
    "∞": r"\infty infinity Infinity inf oo",
    "π": r"\pi pi",
    "√": r"\sqrt sqrt",
    "°": r"\degree \textdegree",
    "%": r"\%",
    "|": r"\mid \vert \lvert \rvert",
    "…": r"\ldots \dots \cdots ...",
    "→": r"\to \rightarrow ->",
    "∠": r"\angle",
    "△": r"\triangle",
    "⌊": r"\lfloor",
    "⌋": r"\rfloor",
    "⌈": r"\lceil",
    "⌉": r"\rceil",
    "⟨": r"\langle",
    "⟩": r"\rangle",
    "'": r"\prime ′ ’ ‘",
    '"': "“ ”",
    ",": "、",
    ".": "。",
    ":": r"\colon ∶",
    "\n": r"\\ \newline",
    r"\{": r"\lbrace",
    r"\}": r"\rbrace",
    r"\frac": r"\dfrac \tfrac \cfrac \nicefrac",
    r"\binom": r"\dbinom \tbinom",
    r"\overline": r"\bar",
    r"\vec": r"\overrightarrow",
}
_SIGNS = {spelling: sign for sign, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_SIGNS |= {name: "\\" + name for name in FUNCTIONS - {"sec", "min", "max"}}
_LETTERS = {f"\\{name}": letter for name, letter in GREEK.items()}
_LETTERS |= {f"\\var{name}": letter for name, letter in GREEK.items()}
_LETTERS |= {f"\\{name.title()}": letter.upper() for name, letter in GREEK.items()} | {r"\hbar": "ħ", r"\ell": "l"}
_CONNECTIVES = {r"\lor": "or", r"\vee": "or", r"\land": "and", r"\wedge": "and"}
_CONNECTIVES |= dict.fromkeys([r"\Rightarrow", r"\implies", r"\therefore", "⇒", "∴"], "so")

_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿ]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
# Each rewrites one notation as another with the same meaning.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>\n]{1,100}>>", ""),  # GSM8K's notes for a calculator.
        (r"(?<=\d)(?:, ?\\[!,] ?|\{, \}|\{,\} )(?=\d{3}(?!\d))", "{,}"),  # `32,\! 349`
        (r"(?<![\d.])(\d{1,3})\.(\d{3})(?=\{,\}\d)", r"\1\2"),  # `1.234{,}5`
        (r"\\text\{([-/:])\}", r"\1"),
        (r"\(\$\)", r"(\\$)"),
        (r"\\(?:(?:text)?color|hspace)\{[^{}]*\}|\\(?:[Ll]arge|[Hh]uge|small|textstyle)\b", " "),
        (r"\{([^{}]{1,80})\\over\b([^{}]{1,80})\}", r"\\frac{\1}{\2}"),
        (r"\A([^{}=]{1,80})\\over\b([^{}=]{1,80})\Z", r"\\frac{\1}{\2}"),
        (r"\{([^{}]{1,80})\\choose\b([^{}]{1,80})\}", r"\\binom{\1}{\2}"),
        (r"(?<=_\{)\\text\{(\d+)\}", r"\1"),
        (r"(?i:all real numbers)|全体实数", "ℝ"),
        (r"```\w*\n|\\(?:left|right)\.|\\(?:left|right|[Bb]igg?[lr]?|displaystyle|rm|bf)(?![A-Za-z])|\\!|`", ""),
        (r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|&(?= ?=)", " "),
        (r"\^ ?(?:\{ ?\\circ ?\}|\\circ|(?<=\d\^)o\b)", "°"),
        (r"\^\{((?: ?\\prime){1,4}) ?\}|\^(\\prime)", r"\1\2 "),
        (r"\\mathbb ?(?:\{R\}|R)", "ℝ"),
        (r"\\operatorname ?\{(\w+)\}", r"\\\1 "),
        (r"(?<=\d)\^?\{?(?:\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?|(?:st|nd|rd|th)\b\}?)", ""),
        (r"(?<=[\w)])(?<![A-Za-z]{3})(?:\*\*(?=[\w(]|-\d)| \*\* )", "^"),
        (r"\*\*+", " "),
        (r"(?<=\d) ?x ?(?=10\^)|(?<=\d) x (?=\d)", "*"),
        (r"(?<=\d) plus (?=\d)", " + "),
        (r"(?<=\d) times (?=\d)", " * "),
        (r"(?<=\d) divided by (?=\d)", " / "),
        (r"\b(?:[Nn]egative|[Mm]inus) (?=\d)|负(?=\d)", "-"),
        (r"百分之(\d+(?:\.\d+)?)", r"\1%"),
        (r"(?<!\d)(\d+)分之(\d+)", r"\2/\1"),
        (r"(?<=\d)\\,(?=\d{3}(?!\d))", "{,}"),
        (r"\\mu ?(\\(?:text|mathrm) ?\{) ?|\\mu\\,(\\(?:text|mathrm)\{)", r"\1\2μ"),
        (r"\\(?:text|mathrm)\{( ?[kMm])\} ?\\Omega", r"\\text{\1Ω}"),
        (r"(?<=[{ ])([kMm])\\Omega", r"\1Ω"),
        (r"\\mu (?=[A-Za-z]\})", "μ"),
        (r"(?<=\d)(?:\\[, ]| )*\\text\{ ?([AaPp]\.?[Mm]\.?)\}", r" \1"),
        ("∛", r"\\sqrt[3]"),
    ]
]
_TOKEN = re.compile(
    r"(?P<space>[^\S\n]+|\\[,;: ]|~|\\q?quad|\ufe0f)"
    r"|(?P<font>\\(?:text(?:bf|it|rm|sf|tt|normal)?|mbox|mathrm"
    r"|(?P<bold>math(?:bf|it|sf)|boldsymbol|boxed|underline)) ?\{)"
    r"|(?P<delimiter>\$\$?|\\[()\[\]])"
    rf"|(?P<literal>{LITERAL})|(?P<number>{NUMBER})"
    rf"|(?P<word>{CHINESE_WORD}|或者|[{HAN}])"
    rf"|(?P<letters>[^\W\d_π{HAN}ℝ]+(?:['’](?:t|s|ll|re|ve)\b)?)"
    r"|(?P<sign>\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|\\.|[<>!]=|->|\+/-|\.\.\.|.)",
    re.DOTALL,
)
_OPERATORS = frozenset("+-*/^_=<>≤≥")
_SHORT_WORDS_TEXT = "a A I am an as at be by do go he if in is it me my no of on or so to up us we"
_SHORT_WORDS = frozenset(_SHORT_WORDS_TEXT.split())
_ALPHABET = "abcdefgh"


def tokenize(text: str) -> list[Token]:
    tokens: list[Token] = []
    # For each open brace: whether it sets text, or None if it is part of the formula.
    braces: list[bool | None] = []
    spaced = in_math = False
    text = _standard(text)
    for match in _TOKEN.finditer(text):
        kind, piece = match.lastgroup, match[0]
        if kind == "space":
            spaced = True
        elif kind == "font":
            braces.append(not match["bold"])
        elif piece == "}" and braces and braces.pop() is not None:
            continue
        elif kind == "delimiter" and not (piece == "$" and not in_math and _is_currency(text, match.end())):
            in_math = not in_math if piece[0] == "$" else piece in (r"\(", r"\[")
        else:
            if piece == "{":
                braces.append(None)
            token = _token(str(kind), piece, any(braces))
            tokens.append(Token(token.kind, token.text, spaced, in_math))
            spaced = False
    tokens = _split_pairs(tokens) if "," in text and ", " not in text else tokens
    return [_classified(tokens, index) if token.kind == "letters" else token for index, token in enumerate(tokens)]


def _standard(text: str) -> str:
    if "\\\\" in text and "\\" not in text.replace("\\\\", "") and re.search(r"\\[a-z{]{2}", text):
        text = text.replace("\\\\", "\\")  # It was escaped once too often.
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(lambda raised: f"^{{{raised[0]}}}", text)
        text = _SUBSCRIPTS.sub(lambda lowered: f"_{{{lowered[0]}}}", text)
        text = _VULGAR_FRACTION.sub(_as_fraction, text).replace("ℝ", r"\mathbb{R}").replace("º", "°")
        text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _as_fraction(vulgar: re.Match[str]) -> str:
    return r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", vulgar[0]).split("⁄"))


def _is_currency(text: str, end: int) -> bool:
    """Whether the `$` before `end` is a price's. One that opens a formula has a partner that no digit follows."""
    closing = text.find("$", end)
    return text[end : end + 1].isdigit() and (closing < 0 or text[closing + 1 : closing + 2].isdigit())


def _token(kind: str, text: str, is_set_as_text: bool) -> Token:
    if kind == "literal":
        return Token("literal", text)
    if kind == "number":
        return Token("number", text)
    if text in _SIGNS:
        return Token("sign", _SIGNS[text])
    if text in _LETTERS:
        return Token("letters", _LETTERS[text])
    if text in _CONNECTIVES or kind == "word":
        return Token("word", _CONNECTIVES.get(text, text))
    if kind != "letters":
        return Token("sign", "$" if text == r"\$" else text)
    is_word = is_set_as_text and (len(text) > 1 or is_unit_name(text))
    return Token("word" if is_word else "letters", text)


def _split_pairs(tokens: list[Token]) -> list[Token]:
    """In brackets, `1,200` is two numbers."""
    split: list[Token] = []
    depth = 0
    for token in tokens:
        depth += (token.text in ("(", "[", r"\{")) - (token.text in (")", "]", r"\}"))
        is_pair = token.kind == "number" and "," in token.text and not re.search(r",0|\{", token.text)
        if is_pair and depth > 0 and split[-1].text != "$":
            parts = re.split("(,)", token.text)
            split += [token._replace(kind="sign" if part == "," else "number", text=part) for part in parts]
        else:
            split.append(token)
    return split


def _classified(tokens: list[Token], index: int) -> Token:
    """Tells a word from a product of variables, by its spelling and its neighbours."""
    token = tokens[index]
    text = token.text
    nothing = Token("sign", "", True)
    previous = tokens[index - 1] if index else nothing
    following, third = [*tokens[index + 1 : index + 3], nothing, nothing][:2]
    is_attached = not token.spaced and (previous.kind == "number" or previous.text in ("{", "}", ")", "π"))
    is_attached |= following.text in ("^", "_")
    if len(text) == 1:
        is_word = text in _SHORT_WORDS and following.spaced and previous.text not in _OPERATORS and not token.in_math
        is_word &= following.kind == "number" or (len(following.text) > 2 and following.text.isalpha())
        is_word &= following.text != "and"
    elif text.lower() in _SHORT_WORDS and not text.isupper():
        is_operand = following.text in _OPERATORS and (third.spaced or not following.spaced)
        is_word = not (is_attached or is_operand or previous.text in _OPERATORS - {"-", "/"})
    elif len(text) > 4 or "'" in text:
        is_word = True
    else:
        is_spoken = len(text) > 2 and re.search("[aeiou]|.y$|[^\x00-\x7fα-ω]", text.lower()) and text[1:].islower()
        is_word = bool(is_spoken) and text not in (_ALPHABET[: len(text)], "xy", "axy", "bxy")
        is_word &= not is_attached or is_unit_name(text)
    return token._replace(kind="word") if is_word else token


def spelling(tokens: list[Token]) -> tuple[str, ...]:
    """The tokens' texts, for comparing them as text."""
    return tuple(plain_digits(token.text) if token.kind == "number" else token.text for token in tokens)
