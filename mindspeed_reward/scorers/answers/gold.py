"""Gold answers that a file or a data set has wrapped: a list stored as text, or an answer in tags."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER, last_boxes
from mindspeed_reward.scorers.answers.tags import tagged_answers

_STARTS_LIST = re.compile(r"""\s*\[\s*["']""")


def is_stored_list(gold: Any) -> bool:
    """Whether it is text such as `["a", "b"]`. Without the quotes, it would be an interval."""
    return isinstance(gold, str) and _STARTS_LIST.match(gold) is not None


def stored_list(text: str) -> list[Any] | None:
    """The list that a text holds, as JSON or as pandas writes it to a CSV file. None if it holds none."""
    text = text.strip()
    if not (text.startswith("[") and text.endswith("]")) or len(text) > 50 * LONGEST_ANSWER:
        return None
    # LaTeX's `\frac` and `\times` would be read as escapes, and NumPy puts no commas between its items.
    escaped = re.sub(r"""\\(["'\\]|u[0-9a-fA-F]{4})?""", lambda escape: escape[0] if escape[1] else r"\\", text)
    for parse, source in ((json.loads, escaped), (ast.literal_eval, re.sub(r"""(?<=["'])\s+(?=["'])""", ",", escaped))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(items := parse(source), list):
                return items
    return None


def unwrapped(gold: str) -> str:
    """The 6 of `<answer> 6 </answer>` or `\\boxed{6}`."""
    if "<" in gold and len(tagged := tagged_answers(gold)) == 1:
        gold = tagged[0]
    if "\\" in gold and (boxes := last_boxes(gold)) and len(boxes.contents) == 1:
        gold = boxes.contents[0]
    return gold.strip()


def is_laid_out(gold: str) -> bool:
    """Whether its line breaks mean something, as in a grid. In LaTeX they do not."""
    return "\n" in gold and "\\" not in gold
