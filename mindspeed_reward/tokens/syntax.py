"""All of a family's markers, and reading the text of an episode into messages with them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from mindspeed_reward.messages import Content, Message, RawTurn, ToolCall, Untyped, parameters_of
from mindspeed_reward.thinking import THINK_CLOSE, THINK_OPEN, find_thoughts
from mindspeed_reward.tokens.framing import Exchange, Framing
from mindspeed_reward.tokens.literals import typed
from mindspeed_reward.tokens.markers import any_of, without_last
from mindspeed_reward.tokens.turn_syntax import ChannelSyntax, ParsedTurn, TurnSyntax

Tools = Sequence[Mapping[str, Any]] | None

_LONGEST_CUE = 80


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
        opener = self.opener_in(prompt[-_LONGEST_CUE:])
        return opener if opener.strip() in self._openers else ""

    def opener_in(self, cue: str) -> str:
        """The end of a cue from the marker on that opens the policy's thinking. Nothing, if it opens none."""
        for opener, closer in (*self.turns.thinking, (THINK_OPEN, THINK_CLOSE)):
            if opener in cue and closer not in cue.rpartition(opener)[2]:
                return cue[cue.rindex(opener) :]
        return ""

    def has_prefill(self, cue: str) -> bool:
        """Whether a cue holds words of the policy's turn, and not only the template's markers."""
        for opener, closer in self.turns.thinking:
            cue = cue.replace(opener, "").replace(closer, "")
        return bool(cue.replace(THINK_OPEN + THINK_CLOSE, "").strip())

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
        message, text = messages[0], without_last(exchanges[0].own, self._endings)
        opening = "" if text.lstrip().startswith(THINK_OPEN) else self.opener_in(cue)
        has_own_markers = any(opener in opening + text for opener in self._openers - {THINK_OPEN})
        if has_own_markers or isinstance(self.turns, ChannelSyntax) or self._specials.search(text):
            is_only_text = message.keys() == {"role", "content"}
            return (cast(str, message["content"]) if is_only_text else messages), ""
        if message == {"role": "assistant", "content": opening + self.restore(text)}:
            return self.restore(text), opening
        return RawTurn.of(self.restore(text), message), opening

    def plain(self, text: str, in_their_place: str = "") -> str:
        """Marked text without its control tokens."""
        return self.restore(self._specials.sub(in_their_place, text))

    @cached_property
    def _openers(self) -> frozenset[str]:
        return frozenset({THINK_OPEN, *(opener for opener, _ in self.turns.thinking)})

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

    def _turn_text(self, own: str, cue: str) -> str:
        """A turn without its header and its stop token, and with the opener that its prompt wrote for it."""
        text = without_last(self.framing.without_header(own), self._endings)
        if isinstance(self.turns, ChannelSyntax):
            return cue + text
        return text if text.lstrip().startswith(tuple(self._openers)) else self.opener_in(cue) + text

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
