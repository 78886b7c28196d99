"""Reading `\\boxed{}`, in linear time."""

import re
from typing import NamedTuple

from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE, side_by_side

# No real answer is longer.
LONGEST_ANSWER = 10_000
MOST_CANDIDATES = 16

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s{0,8}")
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"(?![A-Za-z]{3})[^\s$]{1,100}")


class Boxes(NamedTuple):
    # Empty if the last box never closes. Half an answer is none: `\boxed{5` may have been going to be 52.
    contents: list[str]
    start: int
    end: int
    # Whether a word such as "or" stands between them.
    has_alternatives: bool = False


def last_boxes(text: str, has_parts: bool = False) -> Boxes | None:
    """The last box, with any that are offered beside it: `\\boxed{1} or \\boxed{2}` is not the answer 2.

    Where the answer `has_parts`, the boxes of one sentence belong together.
    """
    contents: list[str] = []
    start = last_end = 0
    has_alternatives = False
    for box in reversed(list(_BOX.finditer(text))[-MOST_CANDIDATES:]):
        content, end = _content(text, box.end())
        if contents and not (content and end <= start and side_by_side(text[end:start], has_parts)):
            break
        if content is None:
            return Boxes([], box.start(), len(text))
        if content:  # An empty box echoes the prompt's instruction.
            has_alternatives |= bool(contents and ALTERNATIVE.search(text, end, start))
            start, last_end = box.start(), last_end or end
            if content not in contents:
                contents.insert(0, content)
    return Boxes(contents, start, last_end, has_alternatives) if contents else None


def closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for brace in _BRACES.finditer(text, opening, opening + LONGEST_ANSWER):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _content(text: str, start: int) -> tuple[str | None, int]:
    """What a box holds, or None if it never closes, and where it ends."""
    if not text.startswith("{", start):
        word = _UNBRACED.match(text, start)
        return (word[0].rstrip("."), word.end()) if word else ("", start)
    end = closing_brace(text, start)
    return (None, start) if end is None else (text[start + 1 : end].strip(), end + 1)
