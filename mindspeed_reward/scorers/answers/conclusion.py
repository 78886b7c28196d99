"""The part of a turn that its writer stands by. Every search here takes linear time."""

import re

from mindspeed_reward.scorers.answers.hedges import OR, side_by_side

# What a trainer leaves in when it decodes without skipping special tokens.
SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]{1,30}[|｜]>|</s>|<(?:eos|pad|end_of_turn|turn\|)>")
_LAST_TOKEN = re.compile(rf"(?:{SPECIAL_TOKEN.pattern})\s{{0,8}}\Z")
_LONGEST_TOKEN = 42


def conclusion(turn: str) -> str | None:
    """What follows the reasoning, without the tokens that end a turn. None if the reasoning was cut off."""
    text = turn.rpartition("</think>")[2]
    return None if "<think>" in text else without_end_tokens(text)


def without_end_tokens(text: str) -> str:
    text = text.strip()
    if not text.endswith(">"):
        return text
    end = len(text)
    while token := _LAST_TOKEN.search(text, max(0, end - _LONGEST_TOKEN), end):
        end = token.start()
    return text[:end].rstrip()


def tagged_answers(text: str) -> list[str]:
    """What the last `<answer>` holds, after any others that are offered beside it."""
    answers: list[str] = []
    for piece in reversed(text.rsplit("<answer>", 16)[1:]):
        content, _, between = piece.partition("</answer>")
        if answers and not side_by_side(between):
            break
        if not answers and re.match(f"[ ,.(]*{OR}", between, re.IGNORECASE):
            content += between.partition("\n")[0]  # A second guess, just outside the tags.
        if content.strip() not in answers:
            answers.insert(0, content.strip())
    return [answer for answer in answers if answer]
