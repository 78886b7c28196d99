"""Telling a turn's thinking from its answer, in text. Every search here takes linear time."""

import re
from collections.abc import Iterator
from typing import NamedTuple

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

# What opens and what closes the thinking of the families that we know. A policy's own are learnt from its template.
THINKING_MARKERS = (
    (THINK_OPEN, THINK_CLOSE),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<start_working_out>", "<end_working_out>"),
)

_OTHER_OPENERS = tuple(opener for opener, _ in THINKING_MARKERS[1:])
_TAG = re.compile(r"</?think>")
_FENCE_LINE = re.compile(r"(?:^[ \t]*|(?<=think>))```+([^`\n]*)$", re.MULTILINE)
_QUOTES = ("'", '"', "`")


class Thought(NamedTuple):
    """Where a block of thinking stands in a text, with its tags."""

    start: int
    end: int
    is_closed: bool


def with_think_tags(text: str) -> str:
    """A text that begins with another family's thinking, with `<think>` tags in the place of that family's markers."""
    start = text.lstrip()
    if not start.startswith(_OTHER_OPENERS):
        return text
    opener, closer = next(pair for pair in THINKING_MARKERS if start.startswith(pair[0]))
    thought, closed, answer = start.removeprefix(opener).partition(closer)
    # To that family, our own closing tag is just text.
    thought = thought.replace(THINK_CLOSE, "</ think>")
    return f"{THINK_OPEN}\n{thought}\n{THINK_CLOSE}\n{answer}" if closed else f"{THINK_OPEN}\n{thought}"


def find_thoughts(text: str, starts_thinking: bool | None = None) -> list[Thought]:
    """The blocks of thinking in a turn. A tag in quotes or in a block of code is text, and so is a spare `</think>`.

    `starts_thinking` says whether the turn begins inside a block that its prompt opened. With None, it does if its
    first tag is a closing one.
    """
    thoughts: list[Thought] = []
    start = 0 if starts_thinking else None
    for tag, is_in_code in _tags(text):
        if tag[0] == THINK_OPEN:
            if start is None and not is_in_code:
                start = tag.start()
        elif start is not None:
            # Thinking may leave a block of code open, which then seems to run on into the answer's.
            if not is_in_code or _is_alone_on_its_line(text, tag):
                thoughts.append(Thought(start, tag.end(), True))
                start = None
        elif starts_thinking is None and not thoughts and not is_in_code:
            thoughts.append(Thought(0, tag.end(), True))
    if start is not None:
        thoughts.append(Thought(start, len(text), False))
    return thoughts


def without_thoughts(text: str, starts_thinking: bool | None = None) -> str:
    """All of a turn that stands outside its thinking."""
    pieces, position = [], 0
    for thought in find_thoughts(text, starts_thinking):
        pieces.append(text[position : thought.start])
        position = thought.end
    return "".join([*pieces, text[position:]])


def _tags(text: str) -> Iterator[tuple[re.Match[str], bool]]:
    """Each tag that is not in quotes, and whether it stands in a block of code."""
    if "think>" not in text:
        return
    blocks = _code_blocks(text)
    block = next(blocks, None)
    for tag in _TAG.finditer(text):
        while block and block.stop <= tag.start():
            block = next(blocks, None)
        before, after = text[max(0, tag.start() - 1) : tag.start()], text[tag.end() : tag.end() + 1]
        if before != after or before not in _QUOTES or text.startswith("```", tag.end()):
            yield tag, block is not None and tag.start() in block


def _code_blocks(text: str) -> Iterator[range]:
    """Markdown's fenced blocks. One that is never closed, or that another interrupts, does not count."""
    start = None
    for fence in _FENCE_LINE.finditer(text):
        if start is None or fence[1].strip() or text.endswith("think>", 0, fence.start()):
            start = fence.end()
        else:
            yield range(start, fence.start())
            start = None


def _is_alone_on_its_line(text: str, tag: re.Match[str]) -> bool:
    return text.endswith("\n", 0, tag.start()) and text.startswith("\n", tag.end())
