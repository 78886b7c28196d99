"""Answers that are spelled and not calculated. To a parser, `seat` and `east` are the same product."""

import re
import unicodedata

from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE, DENIES_LAST, NOT
from mindspeed_reward.scorers.math.answers import Answer

_STYLING = re.compile(r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it|sf)|mbox|displaystyle)\b|\\[()\[\]]|[{}$*`\"“”]")
_SPACE = re.compile(r"\\[,;: ]|~|\\q?quad")
_LETTER = re.compile(r"\(([A-Z])\)(?:[ .:].*)?|([A-Z])(?:[).]|[).:] .*)?|\(([a-e])\)")
_WORDS = re.compile(r"[^\W\d_]+(?:(?:[ '’]|(?<=\w\w)-(?=\w\w)|(?<=\w\w), )[^\W\d_]+){0,7}")
_LETTER_LIST = re.compile(r"\(?[A-Z](?: ?(?:,|->|→|\\to|\\rightarrow) ?[A-Z])+\)?")
_LABEL = re.compile(
    r"\A(?:\\(?:text[a-z]{0,2}|math[a-z]{2})\{ ?\(?[A-E][).:] ?\}|\([A-E]\)|[A-E][).:](?= ))(?:\\?[ ,;]|~)*(?=[-\d$\\])"
)
_SHORT_ANSWERS = ("no", "on", "up")
_NOT_WORDS = re.compile(r"\b(?:pi|inf|infinity|oo|sqrt|sin|cos|tan|log|ln)\b|[πα-ω]", re.IGNORECASE)
_SYNONYMS = {"是": "yes", "否": "no"}


def unstyled(text: str) -> str:
    return " ".join(_STYLING.sub("", unicodedata.normalize("NFKC", _SPACE.sub(" ", text))).split()).rstrip(".。!")


def as_letter(text: str) -> str | None:
    """The letter of a gold answer such as `B`, `\\text{(B)}` or `(B) 12`."""
    match = _LETTER.fullmatch(unstyled(text))
    return next(group for group in match.groups() if group).upper() if match else None


def without_label(text: str) -> str:
    """The 12 of `(D) 12`."""
    return _LABEL.sub("", text)


def as_words(text: str) -> str | None:
    """A gold answer that is words, or letters in an order, in the form in which it is compared."""
    plain = unstyled(text)
    if _LETTER_LIST.fullmatch(plain):
        letters = re.findall("[A-Z]", plain)
        # In alphabetical order and with commas, they may be a set.
        return None if letters == sorted(letters) and "," in plain else "".join(letters).lower()
    if not _WORDS.fullmatch(plain) or _NOT_WORDS.search(plain) or re.search("[²³¹⁰-₉]", text):
        return None
    if plain.isascii() and "\\text" not in text and _is_product(plain):
        return None
    return _key(plain) if len(plain) > 1 or not plain.isascii() else None


def says(answer: Answer, words: str) -> bool:
    plain = unstyled(answer.text)
    if _key(plain) == words:
        return True
    if ALTERNATIVE.search(plain):
        return False
    # "Yes, because 3 > 2" and "So it points east" stand by one end of their sentence.
    opening, *rest = re.split(r"[,.;:(] ?| (?=because|since|as )", plain, maxsplit=1)
    if _key(opening) == words and rest and rest[0].count(" ") >= 1 and not DENIES_LAST.match(rest[0]):
        return not re.match(r"(?:and )?\w+(?:,|\Z)", rest[0])
    ending = re.split(r"\b(?:is|are|be|was)\b:?|[是为选:]", plain)
    bold = re.findall(r"\*\*([^*]+)(?:\*\*|\Z)", answer.text)
    if len(bold) == 1 and _key(bold[0]) == words and not re.search(f"(?i){NOT}", plain):
        return True
    return answer.source != "box" and len(ending) > 1 and _key(ending[-1]) == words and not ending[-2].endswith("不")


def _is_product(plain: str) -> bool:
    """`ab`, `mgh`, `m g h` and `nRT` are products. `AB`, `cab` and `Evelyn` are not."""
    if plain.isupper() or plain.lower() in _SHORT_ANSWERS:
        return False
    if " " in plain:
        return all(len(part) == 1 for part in plain.split())
    return len(plain) < 3 or not re.search("[aeiou]", plain.lower()) or (len(plain) < 5 and not plain[1:].islower())


def _key(plain: str) -> str:
    key = re.sub(
        r"\\(?:to|rightarrow)|->|(?<=\b[A-Z]),? and (?=[A-Z]\b)|[\s、,()→'’-]", "", re.sub(r"\A\s*[Tt]he ", "", plain)
    ).casefold()
    return _SYNONYMS.get(key, key)
