"""The layouts that a response can be held to. Each takes linear time, where the usual regular expression does not."""

import re
from collections.abc import Callable
from functools import partial

from mindspeed_reward.scorers.answers.boxes import last_boxes
from mindspeed_reward.scorers.answers.conclusion import conclusion

TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def is_think_then_answer(text: str) -> bool:
    text = text.strip()
    if any(text.count(tag) != 1 for tag in TAGS) or not (text.startswith("<think>") and text.endswith("</answer>")):
        return False
    return text.partition("</think>")[2].lstrip().startswith("<answer>")


def is_think_then_text(text: str) -> bool:
    text = text.strip()
    once = text.count("<think>") == text.count("</think>") == 1
    return once and text.startswith("<think>") and not text.endswith("</think>")


def has_box(text: str) -> bool:
    boxes = last_boxes(text)
    return conclusion(text) is not None and boxes is not None and bool(boxes.contents)


def load_pattern(pattern: str) -> Callable[[str], bool]:
    """For a pool's process, as a user's expression can backtrack for ever."""
    return partial(_found, re.compile(pattern, re.DOTALL))


def _found(pattern: re.Pattern[str], text: str) -> bool:
    return pattern.search(text) is not None
