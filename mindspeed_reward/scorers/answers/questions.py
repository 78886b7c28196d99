"""What a question says about the form of its answer."""

import re

from mindspeed_reward.messages import text_of
from mindspeed_reward.sample import Sample

_LONGEST_QUESTION = 4000
_ORDER = re.compile(
    r"(?<!any )\border(?! to\b| of (?:the )?(?:group|magnitude))(?:ed|ing)?\b(?! pair| triple)|\bsort|\bsequence\b"
    r"|\b(?:respectively|ascending|descending|permutation|arrange|rank)\b|_{3}[^_]+_{3}|依次|分别|顺序|排序|从[小大]到",
    re.IGNORECASE | re.DOTALL,
)
_ALL = re.compile(r"\b(?:all|roots|solutions|zeros|values|solve|eigenvalues|any order)\b|所有", re.IGNORECASE)
_LIST = re.compile(r"\b(?:as an? (?:\w+ )?(?:list|array)|(?:json|python) (?:list|array)|list of strings)\b", re.I)


def question_of(sample: Sample) -> str:
    asked = [text_of(message) for message in sample.prompt_messages if message.get("role") == "user"]
    return asked[-1][-_LONGEST_QUESTION:] if asked else ""


def asks_for_order(question: str) -> bool:
    return _ORDER.search(question) is not None


def asks_for_all(question: str) -> bool:
    return _ALL.search(question) is not None


def asks_for_list(question: str) -> bool:
    """Whether a gold such as `["a", "b"]` is the answer itself, and no list of right answers."""
    return _LIST.search(question) is not None
