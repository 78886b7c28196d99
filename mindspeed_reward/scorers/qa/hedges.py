"""Whether a longer answer that mentions an alias stands by it. `f1` and `contains` pay only one that does."""

import re

from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE, DENIES_LAST, DENIES_NEXT, DOUBT, OR
from mindspeed_reward.scorers.qa.words import CLOSED_ANSWERS, position, words_of

# It takes three letters before the full stop, so that "St. Louis" stays whole.
SENTENCE_BREAK = re.compile(r"(?<=[a-z\d]{3}[.!?]) (?=[A-Z])")
_ENGLISH = "i it its he she they we is was are were be in on at to as that this so well think after all either but"
_FUNCTION_WORDS = frozenset(_ENGLISH.split())
_LIST_SEPARATOR = re.compile(r"[;/|\n、，]|,(?!\d{3})|\band\b|\b(?:one|any) of\b|\b\d{1,2}[.)] ")
_OPENS_GUESS = re.compile(f"\\A{OR}|{DOUBT}", re.IGNORECASE)
_ADDS_GUESS = re.compile(f"{OR}|[,.;，] *(?:but )?(?:it )?{DOUBT}", re.IGNORECASE)


def hedges(answer: str, words: list[str], alias: str, known: set[str]) -> bool:
    """Whether the answer denies the alias, or offers it as one of several. `known` has the words of every alias."""
    wanted = words_of(alias)
    if _denies(words, wanted) or _is_list(answer, words, wanted, known):
        return True
    return not ALTERNATIVE.search(alias) and _offers_others(answer, known)


def _denies(words: list[str], wanted: list[str]) -> bool:
    start = position(words, wanted)
    if start is None:
        return False
    before = " ".join(words[max(0, start - 6) : start])
    before = re.sub(r"\b(is|was|does|do|did)nt\b", r"\1 not", before)
    after = " ".join(words[start + len(wanted) :][:6])
    says_both = wanted in CLOSED_ANSWERS and {"yes", "true"} & set(words) and {"no", "false"} & set(words)
    return bool(DENIES_NEXT.search(before) or DENIES_LAST.match(after) or says_both)


def _offers_others(answer: str, known: set[str]) -> bool:
    """A hedge is "Paris or Lyon". "Probably Paris" and "NYC, or New York City" are one answer."""
    sentences = SENTENCE_BREAK.split(answer)
    relevant = " ".join(one for one in sentences if known & set(words_of(one)) or _OPENS_GUESS.search(one))
    if len(ALTERNATIVE.findall(relevant)) < 2 and not _ADDS_GUESS.search(relevant):
        return False
    guesses = [set(words_of(piece)) - _FUNCTION_WORDS for piece in ALTERNATIVE.split(relevant)]
    return any(guess and not guess & known for guess in guesses)


def _is_list(answer: str, words: list[str], wanted: list[str], known: set[str]) -> bool:
    """A list has bare names, where a sentence has clauses. "Paris, France" is too short to tell."""
    others = [word for word in words if word not in known]
    if all(map(str.isdigit, words)) and len(others) >= 2:
        return True
    if answer.isascii() and len(others) >= 4 and all(word[0].isupper() for word in answer.split()):
        return True
    items = [item for item in map(words_of, _LIST_SEPARATOR.split(answer)) if 0 < len(item) <= len(wanted) + 2]
    strangers = [item for item in items if not (known | _FUNCTION_WORDS) & set(item)]
    return len(strangers) > 2 or (len(strangers) == 2 and len(items) > 2)
