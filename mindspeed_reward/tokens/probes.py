"""Small conversations of known words. How a chat template writes them shows its markers."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mindspeed_reward.tokens.controls import ControlTokens
from mindspeed_reward.tokens.markers import CALL_ID, NAME, OTHER_CALL_ID, OTHER_NAME, between

SYSTEM, QUESTION, THOUGHT, ANSWER, FOLLOW_UP = "zqsystem", "zqquestion", "zqthought", "zqanswer", "zqfollowup"
RESULT, OTHER_RESULT = "zqresult", "zqotherresult"
KEY, OTHER_KEY, VALUE, OTHER_VALUE = "zqkeya", "zqkeyb", "zqvaluea", "zqvalueb"
# The variables by which templates switch thinking on and off. A trainer may have set one without telling us.
THINKING_SWITCHES: tuple[dict[str, bool], ...] = (
    {},
    {"enable_thinking": True, "thinking": True},
    {"enable_thinking": False, "thinking": False},
)

Turn = dict[str, Any]


def says(role: str, content: Any) -> Turn:
    return {"role": role, "content": content}


def with_thought(turn: Turn, thought: str = THOUGHT) -> Turn:
    """Templates disagree on the key."""
    return turn | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)


def results(*contents: str) -> list[Turn]:
    """The results of the calls that `Prober.calling` makes."""
    callers = zip(contents, (NAME, OTHER_NAME), (CALL_ID, OTHER_CALL_ID), strict=False)
    return [says("tool", content) | {"name": name, "tool_call_id": number} for content, name, number in callers]


class Prober:
    """Renders conversations under one template, in whichever form of message that template takes."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._options = dict(options)
        self.bos = controls.mark(str(getattr(tokenizer, "bos_token", None) or ""))
        # Why the template last refused a conversation.
        self.refusal = ""
        self._needs_parts = False
        self._needs_parts = QUESTION not in self.render([says("user", QUESTION)], ask=True)

    def render(self, turns: Sequence[Turn], ask: bool = False, **options: Any) -> str:
        """Nothing, where the template refuses the conversation. `ask` adds the generation prompt."""
        if not getattr(self._tokenizer, "chat_template", None):
            return ""
        if self._needs_parts:
            turns = list(map(_with_parts, turns))
        options = self._options | options | {"tokenize": False, "add_generation_prompt": ask}
        try:
            return self._controls.mark(self._tokenizer.apply_chat_template(list(turns), **options))
        except Exception as error:  # templates raise whatever they like
            self.refusal = str(error)
            return ""

    def after_question(self, turns: Sequence[Turn], ask: bool = False, **options: Any) -> str:
        """What the template writes after the words of a first user turn, which these turns follow."""
        return between(self.render([says("user", QUESTION), *turns], ask, **options), QUESTION) or ""

    @property
    def writes_calls(self) -> bool:
        return self._call_form is not None

    def calling(self, *arguments: Mapping[str, Any]) -> Turn:
        """An assistant's turn with one or two calls."""
        return _calling(arguments, *(self._call_form or (False, "")))

    @cached_property
    def _call_form(self) -> tuple[bool, str | None] | None:
        """Whether the template wants arguments as JSON text, and what it wants for no content."""
        for content in ("", None):
            for as_text in (False, True):
                written = self.after_question([_calling([{KEY: VALUE}], as_text, content)])
                if VALUE in written and repr({KEY: VALUE}) not in written:
                    return as_text, content
        return None


def _with_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return turn if isinstance(content, list) else turn | {"content": [{"type": "text", "text": content or ""}]}


def _calling(arguments: Sequence[Mapping[str, Any]], as_text: bool, content: str | None) -> Turn:
    calls = [
        {"type": "function", "id": number, "function": {"name": name, "arguments": json.dumps(own) if as_text else own}}
        for own, name, number in zip(arguments, (NAME, OTHER_NAME), (CALL_ID, OTHER_CALL_ID), strict=False)
    ]
    return says("assistant", content) | {"tool_calls": calls}
