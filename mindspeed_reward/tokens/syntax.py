"""All of a family's markers, and reading the text of an episode into messages with them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from mindspeed_reward.messages import Content, Message, RawTurn, ToolCall, Untyped
from mindspeed_reward.thinking import THINK_OPEN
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
        for own, others in exchanges:
            messages.append(self._message(self.turns.parse(self._turn_text(own, cue)), tools))
            others, cue = self.framing.split_cue(others)
            messages += self.heard(others, own)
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
        types = _argument_types(call.name, tools)
        arguments = {key: _as_type(self._restored(value), types.get(key)) for key, value in call.arguments.items()}
        return {"type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _restored(self, value: Any) -> Any:
        if isinstance(value, str):
            return type(value)(self.restore(value))
        if isinstance(value, dict):
            return {self.restore(key): self._restored(item) for key, item in value.items()}
        return list(map(self._restored, value)) if isinstance(value, list) else value


def _argument_types(name: str, tools: Tools) -> dict[str, Any]:
    """The JSON Schema type of each of a tool's parameters."""
    for tool in tools or ():
        try:
            function = tool.get("function", tool)
            if function["name"] == name:
                return {key: schema.get("type") for key, schema in function["parameters"]["properties"].items()}
        except (AttributeError, KeyError, TypeError):  # a schema of another shape says nothing of types
            continue
    return {}


def _as_type(value: Any, kind: Any) -> Any:
    if not isinstance(value, Untyped) or not isinstance(kind, str):
        return value
    return str(value) if kind in ("string", "str") else typed(value)
