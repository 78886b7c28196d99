"""Ending a rollout's last turn as a reward model's chat template would.

A head is trained at one token, such as the line break after `<|im_end|>`. A policy stops before that, or is cut off.
"""

import json
import os
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from mindspeed_reward.messages import THINK_OPEN, Message

TurnEnd = Literal["template", "end_token", "as_given"]
# Messages, and whether to add the generation prompt.
Render = Callable[[list[Message], bool], str]

MARK = "\ue000content\ue000"
# For text that comes with no tokenizer to ask.
CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|</s>|<eos>|<end_of_turn>|<turn\|>|\[/INST\]")
_QUESTION: Message = {"role": "user", "content": MARK}


class ForeignTemplateError(Exception):
    """The text is under a chat template, and it is not this model's."""


def trained_turn_end(folder: Path | None) -> TurnEnd:
    """OpenRLHF strips the template's last line break before it trains a head, and leaves these keys in the config."""
    if folder is None or not (folder / "config.json").is_file():
        return "template"
    keys = json.loads((folder / "config.json").read_bytes())
    return "end_token" if "value_head_prefix" in keys or "normalize_reward" in keys else "template"


class TurnMarks:
    """What a chat template writes around an assistant's turn, found by rendering one."""

    def __init__(self, tokenizer: Any, render: Render) -> None:
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.special_ids = {number for number, token in added.items() if token.special}
        names = sorted((str(added[number]) for number in self.special_ids), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        asked = render([_QUESTION], True).rpartition(MARK)[2]
        _, between, self.closing = ["", "", "", *_answered(render, MARK).split(MARK)][-3:]
        # From the end of the question to the answer, less any thinking tag and any part of a tag.
        shared = os.path.commonprefix([asked, between])  # noqa: RUF071 (text, not paths)
        self.header = re.sub(r"<[^>]*\Z", "", shared.partition(THINK_OPEN)[0])
        # What follows the header when the policy is asked, and when its answer is written out.
        self.cue, self.lead = asked[len(self.header) :], between[len(self.header) :]


def _answered(render: Render, content: str) -> str:
    return render([_QUESTION, {"role": "assistant", "content": content}], False)


class TurnEnds:
    def __init__(self, tokenizer: Any, render: Render, end: TurnEnd) -> None:
        self._tokenizer, self._render, self._end = tokenizer, render, end

    @cached_property
    def _marks(self) -> TurnMarks:
        return TurnMarks(self._tokenizer, self._render)

    def as_trained(self, text: str) -> str:
        """For a conversation that the template has just written."""
        return text.rstrip("\n") if self._end == "end_token" else text

    def finish_text(self, text: str) -> str:
        """For text that may end anywhere: only a turn that has its end token is completed."""
        if self._end == "as_given":
            return text
        closing = self._marks.closing
        if (token := self._marks.special.search(closing)) and text.endswith(token[0]) and not text.endswith(closing):
            text += closing[token.end() :]
        return self.as_trained(text)

    def finish_rollout(self, text: str, prompt: str) -> str | None:
        """For a prompt and all that the policy wrote after it. None if the prompt is under no template."""
        marks = self._marks
        if self._end == "as_given" or not marks.header.strip():
            return text
        if marks.header in text:
            before, _, answer = text.rpartition(marks.header)
            answer = self._without_end(answer)
            if not marks.special.search(answer):
                answer = answer.removeprefix(marks.cue or (marks.lead if marks.lead.isspace() else ""))
                # The template may trim the answer, or put an empty thought before it.
                written = _answered(self._render, answer).partition(MARK)[2]
                return self.as_trained(before + written)
        elif not (own := marks.special.findall(marks.header)) or not all(token in text for token in own):
            if self._end == "end_token":  # OpenRLHF also trains heads on formats of the user's own
                return text
            if CONTROL_TOKEN.search(prompt):
                raise ForeignTemplateError(
                    "this rollout is under another chat template than the model's. Use a model with the policy's "
                    "template, or set `turn_end: as_given` to score the text as it is"
                )
            return None
        return self.as_trained(self._without_end(text) + marks.closing)

    def _without_end(self, text: str) -> str:
        if (closing := self._marks.closing).strip() and text.endswith(closing):
            return text.removesuffix(closing)
        tokens = list(self._marks.special.finditer(text, max(0, len(text) - 200)))
        return text[: tokens[-1].start()] if tokens and not text[tokens[-1].end() :].strip() else text
