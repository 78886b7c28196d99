"""Text that a policy wrote and a chat template leaves out, as Qwen3's and R1's do before the last `</think>`."""

import re
from collections.abc import Iterator, Sequence

from mindspeed_reward.messages import THINK_CLOSE, THINK_OPEN, Message, text_of

_THINK_TAG = re.compile(f"{THINK_OPEN}|{THINK_CLOSE}")
# Each piece costs a search. What lies past so many tags, up to the last, counts as one piece.
_MOST_PIECES = 64


def count_dropped(rendered: str, prompt: Sequence[Message], response: Sequence[Message]) -> int:
    """How many characters of the response's text and reasoning are not in the rendered conversation."""
    start = 0
    for turn in prompt:  # so that a copy in the prompt does not stand in for the response's own
        if (found := rendered.find(text := text_of(turn).strip(), start)) >= 0:
            start = found + len(text)
    dropped, end = 0, len(rendered)
    # From the end, since templates keep the last of what they split.
    for turn in reversed(response):
        is_policy = turn.get("role") == "assistant"
        for text in (text_of(turn), turn.get("reasoning_content") or ""):
            for piece in _pieces_from_end(text.strip(), rendered[start:end]):
                if (found := rendered.rfind(piece, start, end)) >= 0:
                    end = found
                elif is_policy:
                    dropped += len(piece)
    return dropped


def _pieces_from_end(text: str, rendered: str) -> Iterator[str]:
    if text in rendered:
        yield text
        return
    before, _, answer = text.rpartition(THINK_CLOSE)
    for part in (answer, before):
        yield from filter(None, map(str.strip, reversed(_THINK_TAG.split(part, _MOST_PIECES))))
