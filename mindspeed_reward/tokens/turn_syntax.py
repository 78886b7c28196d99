"""What one of a policy's turns holds: its thinking, its text and its tool calls."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from mindspeed_reward.messages import ToolCall
from mindspeed_reward.rows.strict_json import load_json
from mindspeed_reward.thinking import THINK_CLOSE, THINK_OPEN, find_thoughts
from mindspeed_reward.tokens.call_syntax import CallSyntax, Found
from mindspeed_reward.tokens.markers import MARKER, any_of, loosely, without_last

# The most characters that stand between a channel's header and its text.
_LONGEST_LABEL = 400


class ParsedTurn(NamedTuple):
    reasoning: str
    # Thinking that is not the turn's first part stays here, in `<think>` tags.
    content: str
    calls: list[ToolCall]
    has_broken_call: bool = False


@dataclass(frozen=True)
class TurnSyntax:
    """A turn that is one text, in which markers set off the thinking and the calls. Most families write these."""

    # Each pair opens and closes the thinking.
    thinking: tuple[tuple[str, str], ...] = ()
    calls: CallSyntax | None = None
    # What the template writes before an answer, and between the answer and the stop token.
    before_answer: str = ""
    after_answer: str = ""

    def parse(self, text: str) -> ParsedTurn:
        """`text` follows the turn's header, and has no stop token."""
        reasoning, rest = self._split_thinking(text.removesuffix(self.after_answer))
        for opener, closer in self.thinking:
            # Where we do not know the family, a lone opener may be a mere mention.
            if opener != THINK_OPEN and (closer in rest or len(self.thinking) == 1):
                rest = rest.replace(opener, THINK_OPEN).replace(closer, THINK_CLOSE)
        if self.before_answer.strip():
            rest = rest.replace(self.before_answer.strip(), "", 1)
        else:
            rest = rest.removeprefix(self.before_answer)
        return self._with_calls(reasoning, rest)

    def _split_thinking(self, text: str) -> tuple[str, str]:
        start = text.lstrip()
        for opener, closer in self.thinking:
            if start.startswith(closer):  # the template has switched the thinking off
                return "", start.removeprefix(closer).lstrip("\n")
            if not start.startswith(opener):
                continue
            if opener == THINK_OPEN:  # these tags are often plain text, which a program may quote
                first = next(iter(find_thoughts(start)), None)
                end = first.end - len(closer) if first and first.is_closed else len(start)
            else:
                end = start.index(closer, len(opener)) if closer in start[len(opener) :] else len(start)
            return start[len(opener) : end].strip("\n"), start[end + len(closer) :].lstrip("\n")
        return "", text

    def _with_calls(self, reasoning: str, text: str) -> ParsedTurn:
        if self.calls is None:
            return ParsedTurn(reasoning, text, [])
        # A call that the policy only thought of is no call.
        thoughts = find_thoughts(text, False if reasoning else None)
        start = thoughts[-1].end if thoughts else 0
        found = self.calls.find(text[start:])
        return ParsedTurn(reasoning, text[:start] + found.text, found.calls, found.has_broken_call)


@dataclass(frozen=True)
class ChannelSyntax(TurnSyntax):
    """A turn of several parts, each with the header and a label that says what it is, as gpt-oss writes them.

    The first of `thinking` has the label of a thought, and `before_answer` is that of an answer.
    """

    header: str = ""
    # The label of a call, with a probe's name.
    call_label: str = ""
    # What precedes the tool's name in that label, where the call's own text does not name the tool.
    address: str = ""
    # The tokens that end a part.
    ends: frozenset[str] = field(default_factory=frozenset)

    def parse(self, text: str) -> ParsedTurn:
        reasoning: list[str] = []
        content: list[str] = []
        calls: list[ToolCall] = []
        has_broken_call = False
        for part in self._parts(text):
            label, body = self._split_label(without_last(part, self.ends))
            found = self._calls_in(label, body)
            calls += found.calls
            has_broken_call |= found.has_broken_call
            if not self._thought_label.match(label):
                content += [found.text] if found.text else []
            elif content:
                content.append(THINK_OPEN + _without_our_tags(body) + THINK_CLOSE)
            else:
                reasoning.append(body)
        return ParsedTurn("\n\n".join(reasoning), "\n\n".join(content), calls, has_broken_call)

    @cached_property
    def _thought_label(self) -> re.Pattern[str]:
        return re.compile(r"\s*" + loosely(self.thinking[0][0].strip()))

    @cached_property
    def _label_end(self) -> re.Pattern[str]:
        labels = (self.thinking[0][0], self.before_answer, self.call_label)
        return re.compile(any_of(markers[-1] for label in labels if (markers := MARKER.findall(label))))

    @cached_property
    def _addressee(self) -> re.Pattern[str]:
        # gpt-oss leaves out `functions.` for its built-in tools, and may put the address after the channel.
        key, equals, namespace = self.address.rpartition("=")
        return re.compile(rf"{re.escape(key + equals)}(?:{re.escape(namespace)}|(?P<built_in>))(?P<name>[\w.-]+)")

    def _split_label(self, part: str) -> tuple[str, str]:
        if end := self._label_end.search(part, 0, _LONGEST_LABEL):
            return part[: end.end()], part[end.end() :]
        labels = (self.thinking[0][0], self.before_answer, self.call_label)
        is_cut_off_label = any(_begins_alike(part, label) for label in labels)
        return (part, "") if is_cut_off_label else ("", part)

    def _parts(self, text: str) -> list[str]:
        # A policy sometimes leaves out the header between its thinking and its answer.
        closer = self.thinking[0][1]
        text = text.replace(closer + self.before_answer, closer + self.header + self.before_answer)
        return self._without_cut_off_header(text).split(self.header)

    def _without_cut_off_header(self, text: str) -> str:
        for length in range(len(self.header) - 1, 0, -1):
            if text.endswith(self.header[:length]) and MARKER.match(self.header[:length]):
                return text[:-length]
        return text

    def _calls_in(self, label: str, body: str) -> Found:
        if self.address and (addressee := self._addressee.search(label)):
            return _addressed_call(addressee, label, body)
        is_call = re.fullmatch(loosely(self.call_label), label) and not self._thought_label.match(label)
        return self.calls.find(body) if self.calls and is_call else Found(body, [])


def _addressed_call(addressee: re.Match[str], label: str, body: str) -> Found:
    try:
        arguments = load_json(body)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict) and addressee["built_in"] is not None:  # such as a program for `python`
        arguments = {"input": body}
    if isinstance(arguments, dict):
        return Found("", [ToolCall(addressee["name"], arguments)])
    return Found(label + body, [], has_broken_call=True)


def _begins_alike(part: str, label: str) -> bool:
    start = MARKER.match(label) or re.match(r"\s*\w+=", label)
    return label.startswith(part) or (start is not None and part.startswith(start[0]) and len(part) < _LONGEST_LABEL)


def _without_our_tags(thought: str) -> str:
    return thought.replace(THINK_CLOSE, "</ think>")
