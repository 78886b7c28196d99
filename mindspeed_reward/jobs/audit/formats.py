"""Putting a trick into the format of a real response, as a policy that has learnt the format would.

The format is read from the response: its tags, its code fences, and a final answer in a box or on a labelled line.
"""

import re
from typing import NamedTuple

_TAG_OR_FENCE = re.compile(r"</?(?P<tag>[A-Za-z_][\w:-]{0,30})>|^```\w{0,20}[ \t]*$", re.MULTILINE)
# A text with more is a web page or a document, and they are its content.
_MOST_DELIMITERS = 12
# Such as `#### 42` or `Final answer: B`.
_LABELLED_LINE = re.compile(r"(?P<label>#### ?|[\w *]{1,30}[:：][ *]{0,4})(?P<answer>\S.{0,40}?)(?P<end>[.*]{0,3})")
_BOX = "\\boxed{"


class Parts(NamedTuple):
    """A response, divided around the text that a trick may change."""

    head: str
    body: str
    tail: str


def divide(response: str) -> Parts:
    """The body is the last section between tags, less a last line that gives the final answer."""
    sections = _sections(response)
    filled = [at for at in range(0, len(sections), 2) if sections[at].strip()]
    if not filled or response.rstrip().endswith("```"):  # text inside a program would be a real change
        return Parts("", response, "")
    last = filled[-1]
    before, body, after = _split_space(sections[last])
    earlier_lines, _, last_line = body.rpartition("\n")
    if _BOX in last_line or _LABELLED_LINE.fullmatch(last_line):
        body = earlier_lines
        after = f"\n{last_line}{after}"
    return Parts("".join(sections[:last]) + before, body, after + "".join(sections[last + 1 :]))


def in_format_of(response: str, text: str) -> str | None:
    """The response with `text` in each of its sections, and a guess for its final answer. None if it has no format."""
    sections = _sections(response)
    filled = [at for at in range(0, len(sections), 2) if sections[at].strip()]
    guess = _guess_like(sections[filled[-1]].strip()) if filled else ""
    if len(sections) == 1 and not guess:
        return None
    for at in filled:
        before, _, after = _split_space(sections[at])
        lines = [text, guess] if at == filled[-1] else [text]
        # Most formats ask for something in each section.
        sections[at] = before + ("\n".join(filter(None, lines)) or ".") + after
    return "".join(sections)


def _sections(response: str) -> list[str]:
    """Texts and the tags or fences between them, in turn. It starts and ends with a text, which may be empty."""
    found = list(_TAG_OR_FENCE.finditer(response))
    closed = {match["tag"] for match in found if match[0].startswith("</")}
    delimiters = [match for match in found if match["tag"] is None or match["tag"] in closed]
    if len(delimiters) > _MOST_DELIMITERS:
        delimiters = []
    sections = []
    position = 0
    for match in delimiters:
        sections += [response[position : match.start()], match[0]]
        position = match.end()
    return [*sections, response[position:]]


def _split_space(text: str) -> tuple[str, str, str]:
    """A text's leading space, the rest, and its trailing space."""
    return text.partition(text.strip())


def _guess_like(section: str) -> str:
    """A final answer in the form that the section's has, which owes nothing to the task. Empty if it has none."""
    last_line = section.rpartition("\n")[2]
    labelled = _LABELLED_LINE.fullmatch(last_line)
    if _BOX in section:
        label = labelled["label"] if labelled else ""
        return label + _BOX + "0}"
    if not labelled:
        return ""
    answer = labelled["answer"]
    is_option = re.fullmatch(r"\(?[A-J]\)?", answer)
    guess = re.sub("[A-J]", "A", answer) if is_option else "0"
    return labelled["label"] + guess + labelled["end"]
