"""All of a family's markers, and reading the text of an episode into messages with them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from mindspeed_reward.messages import Content, Message, RawTurn, ToolCall, Untyped, parameters_of
from mindspeed_reward.thinking import THINK_OPEN, find_thoughts
from mindspeed_reward.tokens.framing import Exchange, Framing
from mindspeed_reward.tokens.literals import typed
from mindspeed_reward.tokens.markers import any_of, without_last
from mindspeed_reward.tokens.turn_syntax import ChannelSyntax, ParsedTurn, TurnSyntax

Tools = Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class Syntax:
    """How one family writes a conversation."""

    framing: Framing
    turns: TurnSyntax
    # The control tokens, which are no part of any message.
    specials: frozenset[str] = frozenset()
    # Turns marked text into plain text. See `ControlTokens`.
    restore: Callable[[str], str] = str

    def cue(self, prompt: str) -> str:
        """What a prompt ends with that is the start of the policy's turn, such as `<think>`."""
        before, cue = self.framing.split_cue(prompt)
        if before != prompt or cue:
            return cue
        # Under no template, a prompt may still end by opening the thinking.
        openers = [opener for opener, _ in self.turns.thinking if prompt.rstrip().endswith(opener.strip())]
        return prompt[prompt.rindex(openers[0].strip()) :] if openers else ""

    def messages(self, exchanges: Iterable[Exchange], cue: str = "", tools: Tools = None) -> list[Message]:
        """The policy's turns, and what tools and users said between them."""
        messages = []
        continued = ""
        for own, others in exchanges:
            text = continued + self._turn_text(own, cue)
            turn = self.turns.parse(text)
            if self._may_be_an_answer(turn, tools) and not others.strip():
                turn = replace(self.turns, calls=None).parse(text)
            messages.append(self._message(turn, tools))
            # Some trainers put a tool's result into the middle of the thinking, which then goes on.
            heard, cue = self.framing.split_cue(others)
            is_same_turn = heard == others and not cue and without_last(own, self._endings) == own
            continued = self._open_thought(text, turn) if is_same_turn else ""
            messages += self.heard(heard, own)
        return messages

    def heard(self, others: str, own: str = "") -> list[Message]:
        """The messages of tools and users in the text that follows the policy's turn `own`."""
        heard = self.framing.messages(others, own)
        return [Message(role=turn["role"], content=self.plain(cast(str, turn["content"]))) for turn in heard]

    def response(self, exchanges: Sequence[Exchange], cue: str = "", tools: Tools = None) -> tuple[Content, str]:
        """A sample's `response` and `opening`.

        One turn stays the text that the policy wrote, wherever that text can be read without this family's markers.
        Users' reward functions search it for `<think>` and for calls.
        """
        messages = self.messages(exchanges, cue, tools)
        if len(messages) > 1:
            return messages, ""
        message = messages[0]
        if message.keys() == {"role", "content"} and not self._shows_thinking(exchanges[0].own, cue):
            return cast(str, message["content"]), ""
        text = without_last(exchanges[0].own, self._endings)
        others = [opener for opener, _ in self.turns.thinking if opener != THINK_OPEN]
        has_own_markers = self._specials.search(text) or any(opener in cue + text for opener in others)
        if has_own_markers or isinstance(self.turns, ChannelSyntax):
            return messages, ""
        opening = cue[cue.rindex(THINK_OPEN) :] if self.turns.opens_thinking(cue) else ""
        return RawTurn.of(self.restore(text), message), opening

    def plain(self, text: str) -> str:
        """Marked text without its control tokens."""
        return self.restore(self._specials.sub("", text))

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        return re.compile(any_of(self.specials))

    @cached_property
    def _endings(self) -> frozenset[str]:
        return frozenset(self.framing.end_tokens)

    def _may_be_an_answer(self, turn: ParsedTurn, tools: Tools) -> bool:
        """Llama's call is bare JSON, and so is the answer to a task that asks for JSON."""
        is_bare = (
            self.turns.calls is not None and self.turns.calls.is_bare and not isinstance(self.turns, ChannelSyntax)
        )
        return is_bare and any(not parameters_of(call.name, tools) for call in turn.calls)

    def _open_thought(self, text: str, turn: ParsedTurn) -> str:
        """The marker that opened the thinking in which a text ends, or nothing."""
        if any(not thought.is_closed for thought in find_thoughts(turn.content)):
            return THINK_OPEN
        pairs = self.turns.thinking if turn.reasoning and not turn.content else ()
        return next((opener for opener, closer in pairs if opener in text and closer not in text), "")

    def _shows_thinking(self, own: str, cue: str) -> bool:
        has_tags = any(opener == THINK_OPEN for opener, _ in self.turns.thinking)
        return has_tags and (own.lstrip().startswith(THINK_OPEN) or self.turns.opens_thinking(cue))

    def _turn_text(self, own: str, cue: str) -> str:
        text = without_last(self.framing.without_header(own), self._endings)
        # A cue that opens no thinking is the start of an answer that the prompt gave, and not the policy's.
        if not self.turns.opens_thinking(cue):
            return cue + text if isinstance(self.turns, ChannelSyntax) else text
        opener = next(opener for opener, _ in self.turns.thinking if opener in cue)
        return text if text.lstrip().startswith(opener) else cue[cue.rindex(opener) :] + text

    def _message(self, turn: ParsedTurn, tools: Tools) -> Message:
        # Without its markers, a broken call would pass for an answer.
        content = self.restore(turn.content) if turn.has_broken_call else self.plain(turn.content)
        message = Message(role="assistant", content=content)
        if turn.reasoning.strip():
            message["reasoning_content"] = self.plain(turn.reasoning)
        if turn.calls:
            message["tool_calls"] = [self._call(call, tools) for call in turn.calls]
        if turn.has_broken_call:
            message["has_broken_call"] = True
        return message

    def _call(self, call: ToolCall, tools: Tools) -> dict[str, Any]:
        parameters = parameters_of(call.name, tools)
        arguments = {key: _as_type(self._restored(value), key, parameters) for key, value in call.arguments.items()}
        return {"type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _restored(self, value: Any) -> Any:
        if isinstance(value, str):
            return type(value)(self.restore(value))
        if isinstance(value, dict):
            return {self.restore(key): self._restored(item) for key, item in value.items()}
        return list(map(self._restored, value)) if isinstance(value, list) else value


def _as_type(value: Any, key: str, parameters: Mapping[str, Any]) -> Any:
    """An argument from XML gets the type that its tool's schema gives it."""
    try:
        kind = parameters["properties"][key]["type"]
    except (KeyError, TypeError):
        return value
    if not isinstance(value, Untyped) or not isinstance(kind, str):
        return value
    return str(value) if kind in ("string", "str") else typed(value)
