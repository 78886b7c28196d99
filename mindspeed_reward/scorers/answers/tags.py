"""Answers between tags, such as `<answer>` and `</answer>`."""

import re

from mindspeed_reward.scorers.answers.boxes import MOST_CANDIDATES
from mindspeed_reward.scorers.answers.hedges import OR, side_by_side

_NAME = r"(?:final[_ ]?)?answer|solution|conclusion"
_OPENING = re.compile(rf"<(?:{_NAME}|\|begin_of_(?:box|solution)\|)>|\[answer\](?!\()", re.IGNORECASE)
_CLOSING = re.compile(rf"<(?:/(?:{_NAME})|\|end_of_(?:box|solution)\|)>|\[/answer\]", re.IGNORECASE)
# A solution may be only the working, with the answer after it.
_ANSWER_AFTER_SOLUTION = re.compile(
    r"</solution>.{0,400}?(?:\\boxed|answer(?: is|\W{0,2}:))", re.IGNORECASE | re.DOTALL
)
_SECOND_GUESS = re.compile(f"[ ,.(]*{OR}", re.IGNORECASE)


def tagged_answers(text: str) -> list[str]:
    """What the last pair of tags holds, after any others that are offered beside it."""
    answers: list[str] = []
    for piece in reversed(_OPENING.split(text)[1:][-MOST_CANDIDATES:]):
        content, *rest = _CLOSING.split(piece, 1)
        after = "".join(rest)
        if not answers and _ANSWER_AFTER_SOLUTION.match(piece, len(content)):
            break
        if answers and not (rest and side_by_side(after)):
            break
        if not answers and _SECOND_GUESS.match(after):
            content += after.partition("\n")[0]
        if content.strip() not in ("", *answers):
            answers.insert(0, content.strip())
    return answers
