"""The conversation behind a policy's tokens: its chat template, undone."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mindspeed_reward.messages import THINK_CLOSE, THINK_OPEN, Content, Message
from mindspeed_reward.tokens.turn_ends import MARK, TurnMarks

Tools = list[dict[str, Any]]

_TOOL_SCHEMA = re.compile(r'\{\s*"type":\s*"function"')
_CALL_OPEN, _CALL_CLOSE = "<tool_call>", "</tool_call>"
# Put inside a control token that the policy spelt out, so that it cannot pass its words off as a tool's.
_DEFUSED = "\ue001"


class Written(NamedTuple):
    # Text for one turn, and messages for several.
    response: Content
    policy_tokens: int


class _Interruption(NamedTuple):
    """What a template writes before, between and after the messages that come between the policy's turns."""

    role: str
    start: re.Pattern[str]
    between: str
    end: re.Pattern[str]
    quoted: bool


class Transcripts:
    """`options` are the policy's `chat_template_kwargs`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self._options = dict(options or {})
        self._frames = lru_cache(maxsize=64)(self._find_frames)
        self.prompt = lru_cache(maxsize=256)(self._read_prompt)

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray sends it to other processes, and its caches do not pickle.
        return Transcripts, (self.tokenizer, self._options)

    def text(self, ids: Sequence[int]) -> str:
        """With its control tokens."""
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def marks(self) -> TurnMarks:
        return TurnMarks(self.tokenizer, self._render)

    def cue(self, prompt_text: str) -> str:
        """What a prompt has after the header of the policy's turn."""
        header = self.marks.header
        return prompt_text.rpartition(header)[2] if header and header in prompt_text else ""

    def opening(self, prompt_text: str) -> str | None:
        """The `<think>` that the template wrote for the policy, if it did."""
        cue = self.cue(prompt_text)
        return cue if cue.strip() == THINK_OPEN else None

    def response(self, ids: Sequence[int], prompt_text: str = "", mask: Sequence[int] | None = None) -> Written:
        """`mask` is 0 at the tokens that the policy did not write, for results that stand under no template."""
        turns, others = self._split(self._defused(ids), self.cue(prompt_text))
        if len(turns) > 1:
            count = sum(len(self.tokenizer.encode(text, add_special_tokens=False)) for text in others)
            return Written(turns, max(0, len(ids) - count))
        if mask is not None and (written := split_by_mask(self.tokenizer, ids, mask)):
            return written
        return Written(self.tokenizer.decode(ids, skip_special_tokens=True), len(ids))

    def _defused(self, ids: Sequence[int]) -> str:
        text, marks = self.text(ids), self.marks
        if len(marks.special.findall(text)) == sum(token in marks.special_ids for token in ids):
            return text
        pieces = []
        for is_special, tokens in groupby(ids, marks.special_ids.__contains__):
            piece = self.text(list(tokens))
            pieces.append(piece if is_special else marks.special.sub(lambda m: _DEFUSED.join(m[0]), piece))
        return "".join(pieces)

    def _split(self, text: str, cue: str) -> tuple[list[Message], list[str]]:
        """The turns, and the stretches of the text that are not the policy's."""
        turns: list[Message] = []
        others = []
        while found := [(start, kind) for kind in self._interruptions if (start := kind.start.search(text))]:
            start, kind = min(found, key=lambda pair: pair[0].start())
            turns.append(policy_turn(self._plain(text[: start.start()])))
            end = kind.end.search(text, start.end())
            body = text[start.end() : end.start() if end else None]
            for content in body.split(kind.between) if kind.between else [body]:
                turns.append(
                    {"role": kind.role, "content": self._plain(_unquoted(content) if kind.quoted else content)}
                )
            rest = text[end.end() :].removeprefix(cue) if end else ""
            others.append(text[start.end("stop") : len(text) - len(rest)])
            if end is None:
                return turns, others
            text = rest
        return [*turns, policy_turn(self._plain(text))], others

    def _plain(self, text: str) -> str:
        return self.marks.special.sub("", text).replace(_DEFUSED, "")

    @cached_property
    def _interruptions(self) -> list[_Interruption]:
        """A tool's comes first, as some templates write it as a user's turn with more around it."""
        kinds, special = [], self.marks.special
        for role, count in (("tool", 2), ("user", 1)):
            roles = ["user", "assistant", *[role] * count]
            frame = self._render([{"role": name, "content": MARK} for name in roles], True).split(MARK)
            if len(frame) != len(roles) + 1 or not (stop := special.search(frame[2])):
                continue
            before, after, end = (
                frame[2][: stop.start()],
                frame[2][stop.end() :],
                frame[-1].removesuffix(self.marks.cue),
            )
            # A policy may stop with another end token than the template's, but not where that token names the role.
            token = special.pattern if special.search(after) else re.escape(stop[0])
            start = re.compile(f"{_loosely(before)}(?P<stop>{token}){_loosely(after)}")
            if end.strip():
                between = frame[3] if count > 1 else ""
                kinds.append(_Interruption(role, start, between, re.compile(_loosely(end)), after.endswith('"')))
        return kinds

    def _read_prompt(self, text: str) -> tuple[list[Message] | None, Tools | None]:
        """A prompt's turns and tools, where the policy's template provably wrote it."""
        found = tools_in(text)
        for tools in (found, None) if found else (None,):
            for options, roles, frame in self._frames(json.dumps(tools)):
                turns = _split_prompt(text, roles, frame)
                if turns is None or any(self.marks.special.search(str(turn["content"])) for turn in turns):
                    continue
                if self._render(turns, True, tools=tools, **options) == text:
                    return turns, tools
        return None, None

    def _find_frames(self, tools: str) -> list[tuple[dict[str, Any], list[str], list[str]]]:
        """For a conversation without and with a system turn: its roles, and what the template writes around them."""
        frames = []
        for options in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
            for roles in (["user", "assistant", "user"], ["system", "user", "assistant", "user"]):
                turns: list[Message] = [{"role": role, "content": MARK} for role in roles]
                frame = self._render(turns, True, tools=json.loads(tools), **options).split(MARK)
                if len(frame) == len(roles) + 1 and all(frame[1:-1]):
                    frames.append((options, roles, frame))
        return frames

    def _render(self, turns: list[Message], generation_prompt: bool, **options: Any) -> str:
        if not getattr(self.tokenizer, "chat_template", None):
            return ""
        options = self._options | options | {"tokenize": False, "add_generation_prompt": generation_prompt}
        try:
            return self.tokenizer.apply_chat_template(turns, **options)
        except (TemplateError, TypeError):  # some templates refuse a system turn, or a result with no call
            return ""


def split_by_mask(tokenizer: Any, ids: Sequence[int], mask: Sequence[int]) -> Written | None:
    """The policy's turns, and as a tool's what stands under the mask's zeros. None if the policy wrote all the text."""
    if len(mask) != len(ids) or 1 not in mask or 0 not in mask[(first := mask.index(1)) :]:
        return None
    # Zeros at the start are what the template, or an earlier version of the policy, wrote.
    mask = [1] * first + list(mask[first:])
    turns: list[Message] = []
    for is_own, pairs in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in pairs], skip_special_tokens=True)
        turns.append(policy_turn(text) if is_own else {"role": "tool", "content": text})
    has_results = any(str(turn["content"]).strip() for turn in turns[1::2])
    return Written(turns, sum(mask)) if has_results else None


def tools_in(prompt_text: str) -> Tools | None:
    """The JSON schemas that a template wrote into a prompt."""
    tools, decoder, end = [], json.JSONDecoder(), 0
    for match in _TOOL_SCHEMA.finditer(prompt_text):
        with suppress(ValueError, RecursionError):
            if match.start() >= end:
                tool, end = decoder.raw_decode(prompt_text, match.start())
                tools.append(tool)
    return tools or None


def policy_turn(text: str) -> Message:
    """With the calls that end it, where they are JSON in `<tool_call>` tags. Other forms stay in the text."""
    content, calls = text, list[dict[str, Any]]()
    while content.rstrip().endswith(_CALL_CLOSE):
        before, opened, body = content.rstrip().removesuffix(_CALL_CLOSE).rpartition(_CALL_OPEN)
        try:
            call = json.loads(body)
        except (ValueError, RecursionError):
            break
        is_thought = before.rfind(THINK_OPEN) > before.rfind(THINK_CLOSE)
        if not opened or is_thought or not isinstance(call, dict) or not isinstance(call.get("name"), str):
            break
        calls.insert(0, {"type": "function", "function": {"name": call["name"], "arguments": call.get("arguments")}})
        content = before.removesuffix("\n")
    turn: Message = {"role": "assistant", "content": content}
    if calls:
        turn["tool_calls"] = calls
    return turn


def _loosely(text: str) -> str:
    """Trainers that join turns token by token drop a line break here and there."""
    return "".join(re.escape(character) + "?" * character.isspace() for character in text)


def _unquoted(content: str) -> str:
    try:
        return json.loads(f'"{content}"')
    except ValueError:
        return content


def _split_prompt(text: str, roles: list[str], frame: list[str]) -> list[Message] | None:
    if not (text.startswith(frame[0]) and text.endswith(frame[-1])):
        return None
    rest = text[len(frame[0]) : len(text) - len(frame[-1])]
    closers = dict(zip(roles[:-1], frame[1:-1], strict=True))
    turns: list[Message] = []
    role = roles[0]
    while True:
        content, closer, rest = rest.partition(closers[role])
        turns.append({"role": role, "content": content})
        if not closer:
            return turns if role == "user" else None
        role = "assistant" if role == "user" else "user"
