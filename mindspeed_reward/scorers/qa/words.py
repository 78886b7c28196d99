"""A short answer as words. As in SQuAD, case, articles and punctuation are left out. Signs with a meaning stay."""

import re
import unicodedata
from collections import Counter

from mindspeed_reward.tokens.words import split_words

_ARTICLES = ("a", "an", "the")
_DASHES = re.compile("[-\u2010-\u2015\u2212]+")
_SUPERSCRIPTS = re.compile(r"(?<=\d)[⁰¹²³⁴-⁹⁻]+")
_MARKDOWN = re.compile(r"\A> |(?<![\w*])\*([^*]{1,200})\*(?!\w)")
_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)")
# Between two numbers, space around a sign means nothing: "1939 - 1945".
_SPACED_SIGN = re.compile(r"(?<=\d) ?([-/*]) ?(?=\d)")
_NUMBER_LIST = re.compile(r"(?<=\d)[,;|](?=[-\d])|(?<=\d)\] ?,? ?\[")
_OPERATOR = re.compile(r"([<>=^]|(?<![a-z+])\+|\+(?=[\w(]))")
# SQuAD drops these too, which makes -5 equal 5, 3/4 equal 34, and C# equal C++.
_MEANINGFUL = re.compile(
    r"((?<![\w-])(?:\.(?=\d)|-(?=[$€£]?\d|[a-z]\b))"  # .5, -5 and -x
    r"|(?<=\b[a-z])(?:/(?=[a-z]\b)|!)"  # a/b and n!
    r"|(?<=\d)[-./:*'](?=\d)"  # 3.5, 3/4, 4:30 and 3-1
    r"|(?<=[a-z])#|#(?=[a-z]\b)"  # C#
    r"|(?:(?<=\b[a-z])|(?<=\b[a-z]{2}))-(?![\w-]| \w)"  # The grade A-
    r"|(?<=\b[a-z])\*(?!\*)"  # A*
    r"|[+<>=^])"
)
_UNIT_SIGN = re.compile(r"\$(?= ?\d[^$]*\Z)|[%‰]")
# As in HotpotQA, these earn no partial credit. Otherwise "yes no" would always earn two thirds.
CLOSED_ANSWERS = (["yes"], ["no"], ["true"], ["false"])


def words_of(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", _SUPERSCRIPTS.sub(r"^\g<0>", text)).lower()
    marked = _DASHES.sub("-", _MARKDOWN.sub(r"\1", text)).replace(" (a)", "")
    marked = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), marked)
    marked = _NUMBER_LIST.sub(" ", _SPACED_SIGN.sub(r"\1", marked))
    pieces = _MEANINGFUL.split(_OPERATOR.sub(r" \1 ", marked))
    pieces[::2] = ["".join(filter(_is_kept, piece)) for piece in pieces[::2]]
    words = split_words("".join(pieces))
    # An alias such as "*" must not become nothing, which an empty response would equal.
    return [word for index, word in enumerate(words) if not _is_article(words, index)] or text.split()


def units_agree(first: str, second: str) -> bool:
    """Either text may leave out its `$` or `%`, but "$5" is not "5%"."""
    signs = [set(_UNIT_SIGN.findall(text)) for text in (first, second)]
    return signs[0] <= signs[1] or signs[1] <= signs[0]


def f1(words: list[str], alias: list[str]) -> float:
    if alias in CLOSED_ANSWERS:
        return 0.0
    shared = (Counter(words) & Counter(alias)).total()
    return 2 * shared / (len(words) + len(alias))


def position(words: list[str], alias: list[str]) -> int | None:
    """Where the alias's words first stand in a row."""
    return next((start for start in range(len(words)) if words[start : start + len(alias)] == alias), None)


def _is_kept(character: str) -> bool:
    return character not in "$`|~" and not unicodedata.category(character).startswith("P")


def _is_article(words: list[str], index: int) -> bool:
    """The last word is none, as in "vitamin A". Nor is an "a" among other single letters."""
    if words[index] not in _ARTICLES or index + 1 == len(words):
        return False
    return words[index] != "a" or len(words[index + 1]) > 1 or words[index + 1].isdigit()
