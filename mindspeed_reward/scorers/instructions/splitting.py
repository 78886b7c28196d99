"""Splitting a text into words, sentences and parts. Every search here takes linear time."""

import re

_SENTENCE_END = re.compile(r"(?<![\w.])([\w.]{0,30}?)([.?!]{1,10})[\"'”’)\]*]{0,5}(?=\s+(\S))|[。！？](?=\s*\w)")
_TITLES = frozenset(["mr", "mrs", "ms", "dr", "prof", "st", "jr", "sr", "vs", "mt", "gen", "sen", "rep"])
_ABBREVIATIONS = frozenset(["etc", "inc", "ltd", "co", "corp", "jan", "feb", "aug", "sept", "oct", "nov", "dec", "ft"])
_FIRST_TO_LAST_LETTER = re.compile(r"[^\W_](?:\S*[^\W_])?")


def words_of(text: str) -> list[str]:
    """What stands between spaces, in lower case and without the punctuation around it. "Don't" is one word."""
    return _FIRST_TO_LAST_LETTER.findall(text.lower())


def count_words(text: str) -> int:
    """A text's length in words, as all three data sets measure it. "Don't" and "well-known" count twice."""
    return len(re.findall(r"\w+", text))


def has_word(text: str, word: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) is not None


def occurrences(text: str, phrase: str) -> int:
    """How often the phrase stands in the text, in any case and inside longer words too."""
    return text.lower().count(phrase.lower())


def same_text(first: str, second: str) -> bool:
    return first.strip().lower() == second.strip().lower()


def lines_of(text: str) -> list[str]:
    """The lines that are not blank."""
    return [line for line in text.split("\n") if line.strip()]


def parts_between(text: str, divider: str) -> list[str] | None:
    """The parts that a divider separates. None if two dividers have nothing between them."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else None


def sentences_of(text: str) -> list[str]:
    """A text has at least one sentence. Only punctuation ends one, so a line break does not."""
    ends = [end.end() for end in _SENTENCE_END.finditer(text) if _ends_sentence(end)]
    return [text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def _ends_sentence(end: re.Match[str]) -> bool:
    word, mark, following = end.groups()
    if mark is None or not mark.endswith("."):
        return True
    if len(mark) > 1 or word.lower() in _TITLES or (len(word) == 1 and word.isalpha() and word != "I"):
        return False
    if word.isdigit():
        return not following.islower()
    is_short_form = word.lower() in _ABBREVIATIONS or re.fullmatch(r"(?:[A-Za-z]\.)+[A-Za-z]", word)
    return not is_short_form or (following.isupper() and word.islower() and word not in ("e.g", "i.e"))
