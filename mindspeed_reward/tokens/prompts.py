"""The messages and tools behind a prompt that a chat template has written."""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from mindspeed_reward.messages import Message, text_of
from mindspeed_reward.tokens.markers import MARKER, loosely
from mindspeed_reward.tokens.probes import QUESTION, SYSTEM, THINKING_SWITCHES, Prober, says
from mindspeed_reward.tokens.syntax import Syntax

Tools = list[dict[str, Any]]

_TOOL_SCHEMA = re.compile(r'\{\s*"(?:type":\s*"function"|name":\s*"[^"\n]{1,200}",\s*"(?:description|parameters)")')


class Prompt(NamedTuple):
    messages: list[Message]
    tools: Tools | None
    # Whether it holds control tokens that stand for something other than text, such as an image.
    has_media: bool = False


class PromptReader:
    """Reads prompts as marked text. A group's rollouts have one prompt, so recent ones are remembered."""

    def __init__(self, syntax: Syntax, prober: Prober) -> None:
        self._syntax = syntax
        self._prober = prober
        self._heads = lru_cache(maxsize=64)(self._find_heads)
        self.read = lru_cache(maxsize=256)(self._read)

    def prompt_of(self, conversation: str) -> str:
        """All before the assistant's first turn after the user's last. Nothing, if this is not a whole conversation."""
        framing = self._syntax.framing
        first = framing.first_user_turn(conversation)
        has_head = any(head.match(conversation) for head in self._heads("null"))
        if not has_head and (first is None or not MARKER.match(conversation)):
            return ""
        end = position = framing.end_of_others(conversation, first.end() if first else 0)
        for own, others in framing.exchanges(conversation[end:]):
            position += len(own) + len(others)
            if position < len(conversation) and any(turn["role"] == "user" for turn in framing.messages(others, own)):
                end = position
        return conversation[:end] if end < len(conversation) else ""

    def _read(self, text: str, given_tools: str) -> Prompt | None:
        """`given_tools` are the row's own, as JSON. None where the policy's template did not write the text."""
        framing = self._syntax.framing
        if not framing.header.strip() or framing.header not in text:
            return None
        tools = json.loads(given_tools) or tools_in(text)
        for shown in (tools, None) if tools else (None,):
            for head in self._heads(json.dumps(shown)):
                start = head.match(text)
                system = start[1] if start and head.groups else None
                if start and (system is None or self._syntax.plain(system) == self._syntax.restore(system)):
                    return self._with_turns(system, text[start.end() :], shown)
        return self._with_unknown_head(text, tools)

    def _with_unknown_head(self, text: str, tools: Tools | None) -> Prompt | None:
        """Some templates have their own notation for tools. All before the user's turn is then the system's."""
        start = self._syntax.framing.first_user_turn(text)
        if start is None:
            return None
        head = self._syntax.plain(text[: start.start()], "\n").strip().removeprefix("system\n").strip()
        return self._with_turns(head or None, text[start.end() :], None if head else tools)

    def _with_turns(self, system: str | None, text: str, tools: Tools | None) -> Prompt:
        """`text` begins with the words of the first user turn."""
        syntax, framing = self._syntax, self._syntax.framing
        cue = syntax.cue(text)
        text = text.removesuffix(cue)
        end = framing.end_of_others(text, 0)
        first = framing.split_cue(text[:end])[0]
        messages = [] if system is None else [Message(role="system", content=syntax.plain(system))]
        messages += framing.first_messages(first)
        has_media = any(syntax.plain(text_of(turn)) != syntax.restore(text_of(turn)) for turn in messages)
        messages = [Message(role=turn["role"], content=syntax.plain(text_of(turn))) for turn in messages]
        if text[end:].strip():
            messages += syntax.messages(framing.exchanges(text[end:]), tools=tools)
        for turn in messages:
            if turn["role"] == "user" and cue:
                turn["content"] = text_of(turn).removesuffix(self._added_without_thinking)
        return Prompt(messages, tools, has_media)

    @cached_property
    def _added_without_thinking(self) -> str:
        """What the template adds to each user turn when thinking is off, as GLM's adds `/nothink`."""
        with_thinking, without = (self._prober.after_question([], **switch) for switch in THINKING_SWITCHES[1:])
        return without.removesuffix(with_thinking)

    def _find_heads(self, tools: str) -> list[re.Pattern[str]]:
        """What the template writes before the first user's words, in each mode. A group is the system message."""
        patterns = []
        # Without a system message first, so that the template's default one is not taken for the prompt's own.
        for turns in ([says("user", QUESTION)], [says("system", SYSTEM), says("user", QUESTION)]):
            for switch in THINKING_SWITCHES:
                text = self._prober.render(turns, ask=True, tools=json.loads(tools), **switch)
                before, found, _ = text.partition(QUESTION)
                pieces = before.split(SYSTEM)
                # Gemma joins a system message to the user's, with nothing that tells them apart.
                if found and len(pieces) == len(turns) and (len(pieces) == 1 or pieces[1].strip()):
                    patterns.append(self._any_bos() + "(.*?)".join(map(_with_any_date, self._without_bos(pieces))))
        return [re.compile(pattern, re.DOTALL) for pattern in dict.fromkeys(patterns)]

    def _any_bos(self) -> str:
        """Trainers strip the template's BOS, or add their own to it."""
        return f"(?:{re.escape(self._prober.bos)}){{0,2}}"

    def _without_bos(self, pieces: list[str]) -> list[str]:
        return [pieces[0].removeprefix(self._prober.bos), *pieces[1:]]


def _with_any_date(text: str) -> str:
    """Some templates write today's date, which may have changed since the rollout."""
    return re.sub(r"Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec", lambda _: r"\w{3}", loosely(text))


def tools_in(prompt_text: str) -> Tools | None:
    """The JSON schemas that a template wrote into a prompt."""
    tools, decoder, end = [], json.JSONDecoder(), 0
    for match in _TOOL_SCHEMA.finditer(prompt_text):
        with suppress(ValueError, RecursionError):
            if match.start() >= end:
                tool, end = decoder.raw_decode(prompt_text, match.start())
                tools.append(tool if "type" in tool else {"type": "function", "function": tool})
    return tools or None
