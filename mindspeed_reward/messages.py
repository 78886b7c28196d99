"""Chat messages in OpenAI's format, and what can be read from one."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict

from mindspeed_reward.thinking import THINK_CLOSE, THINK_OPEN

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# What a trainer leaves in a text when it decodes without skipping special tokens.
SPECIAL_TOKEN = re.compile(r"<[|｜](?!end_of_box)[\w▁]{1,30}[|｜]>|</s>|<(?:eos|pad|end_of_turn|turn\||seed:eos)>")
_LAST_TOKEN = re.compile(rf"(?:{SPECIAL_TOKEN.pattern})\s{{0,8}}\Z")
_LONGEST_TOKEN = 42

Part = dict[str, Any]


class Message(TypedDict, total=False):
    """Always has `role` and `content`. Keys that we do not know are kept, as a chat template may read them."""

    role: str
    # A list only where the message holds an image or other media.
    content: str | list[Part]
    reasoning_content: str
    tool_calls: list[dict[str, Any]]
    tool_call_id: str
    name: str
    # The policy began a call that cannot be read. Its text is in `content`.
    has_broken_call: bool


class RawTurn(str):
    """A turn's text as the policy wrote it, which also carries the message that was parsed from it."""

    message: Message

    @classmethod
    def of(cls, text: str, message: Message) -> "RawTurn":
        turn = cls(text)
        turn.message = message
        return turn


class Untyped(str):
    """A call's argument from XML, which does not show whether `5` is a number or text."""


Content = str | list[Message]


@dataclass(frozen=True)
class ToolCall:
    name: str
    # A dict, whether the row had an object or JSON text. Anything else that the policy wrote stays as it is.
    arguments: Any
    id: str | None = None

    @property
    def arguments_text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(self.arguments, ensure_ascii=False, default=str)


def as_turns(content: Content | None, role: str) -> list[Message]:
    if isinstance(content, RawTurn):
        return [content.message]
    return [{"role": role, "content": content}] if isinstance(content, str) else list(content or [])


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if isinstance(part.get("text"), str))


def has_media(message: Message) -> bool:
    return isinstance(content := message.get("content"), list) and any("text" not in part for part in content)


def text_with_thinking(message: Message) -> str:
    """A turn as the policy wrote it, before a trainer's or a server's parser took the thinking out."""
    text, reasoning = text_of(message), message.get("reasoning_content")
    if not reasoning:
        return text
    if not text.strip() and not message.get("tool_calls"):  # it was cut off while thinking
        return "\n".join((THINK_OPEN, reasoning.lstrip("\n")))
    # Parsers drop the line breaks around the tags. These are the ones that Qwen's and DeepSeek's models write.
    return "\n".join((THINK_OPEN, reasoning.strip("\n"), THINK_CLOSE, "", text.lstrip("\n")))


def without_end_tokens(text: str) -> str:
    """A turn's text without surrounding space, or the end and padding tokens that follow it."""
    text = text.strip()
    if not text.endswith(">"):
        return text
    end = len(text)
    while token := _LAST_TOKEN.search(text, max(0, end - _LONGEST_TOKEN), end):
        end = token.start()
    return text[:end].rstrip()


def calls_of(message: Message) -> list[ToolCall]:
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function") or call
        calls.append(ToolCall(function.get("name") or "", _read_arguments(function.get("arguments")), call.get("id")))
    return calls


def parameters_of(name: str, tools: Sequence[Mapping[str, Any]] | None) -> Mapping[str, Any]:
    """The JSON schema of a tool's arguments. It is empty where the tools do not say."""
    for tool in tools or ():
        function = tool.get("function") or tool
        if isinstance(function, Mapping) and function.get("name") == name:
            parameters = function.get("parameters") or function.get("input_schema")
            return parameters if isinstance(parameters, Mapping) else {}
    return {}


def _read_arguments(arguments: Any) -> Any:
    if arguments is None or arguments == "":
        return {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(arguments), dict):
                return parsed
    return arguments


def shown(message: Message) -> str:
    """All of a turn as plain text, for a reader that has no chat template."""
    return "\n".join(filter(None, (text_with_thinking(message), *shown_calls(message))))


def shown_calls(message: Message) -> list[str]:
    return [f"Tool call: {call.name}({call.arguments_text})" for call in calls_of(message)]
