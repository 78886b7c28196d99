"""Learning a policy's markers from how its chat template writes conversations of known words."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mindspeed_reward.thinking import THINKING_MARKERS
from mindspeed_reward.tokens.call_syntax import learn_calls
from mindspeed_reward.tokens.controls import ControlTokens
from mindspeed_reward.tokens.framing import Frame, Framing
from mindspeed_reward.tokens.known_families import OTHER_THINKING
from mindspeed_reward.tokens.markers import (
    MARKER,
    NAME,
    OTHER_NAME,
    between,
    common_start,
    first_marker,
    last_marker,
    without_last,
)
from mindspeed_reward.tokens.probes import (
    ANSWER,
    FOLLOW_UP,
    KEY,
    OTHER_RESULT,
    RESULT,
    THINKING_SWITCHES,
    THOUGHT,
    VALUE,
    Prober,
    results,
    says,
    with_thought,
)
from mindspeed_reward.tokens.syntax import Syntax
from mindspeed_reward.tokens.turn_syntax import ChannelSyntax, TurnSyntax

Pair = tuple[str, str]

_ANSWER = says("assistant", ANSWER)
_ANSWER_IN_PARTS = says("assistant", [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}])
_ARGUMENTS = {KEY: VALUE}
_XML_TAG = re.compile(r"<[\w:]+>")
_ABOUT_THINKING = re.compile(r"think|thought|reason", re.IGNORECASE)


class Learner:
    """Each step renders a conversation, and takes what stands between its words."""

    def __init__(self, tokenizer: Any, prober: Prober, controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._prober = prober
        self._controls = controls
        self._asked = prober.after_question([], ask=True)
        self._answered = prober.after_question([_ANSWER])
        self._followed = prober.after_question([_ANSWER, says("user", FOLLOW_UP)], ask=True)
        # From the question's last word to the end of the assistant's header.
        self._lead = self._common_lead()
        self._header = self._lead[len(self._end_of_question()) :]
        names = (getattr(tokenizer, name, None) for name in ("eos_token", "pad_token"))
        self._end_tokens = {controls.mark(name) for name in names if isinstance(name, str)}

    def syntax(self) -> Syntax:
        written = self._written_thought()
        has_channels = bool(self._header.strip()) and self._header in (between(written, THOUGHT, ANSWER) or "")
        own = [pair] if (pair := self._thinking_in(written)) else list(self._thinking_named_elsewhere())
        # With no markers of its own, a model may be prompted to use another family's. Every reader knows `<think>`.
        thinking = tuple(dict.fromkeys(own)) or OTHER_THINKING
        self._cut_header_at([marker for pair in (*thinking, THINKING_MARKERS[0]) for marker in pair])
        user, after_answer = self._user_frame()
        tool = self._tool_frame()
        # Where nothing tells a result from a user's turn, the policy saw a user's turn.
        if user and tool and (user.opener, user.closer) == (tool.opener, tool.closer):
            tool = tool._replace(role="user") if tool.stop != user.stop else None
        frames = [frame for frame in (user, tool) if frame]
        framing = Framing(self._header, frames, self._end_tokens, self._controls.specials, has_channels)
        self._end_tokens = framing.end_tokens
        before_answer = self._answered.partition(ANSWER)[0][len(self._lead) :]
        if has_channels:
            turns: TurnSyntax = self._channels(thinking, before_answer)
        else:
            turns = self._plain_turns(TurnSyntax(thinking, after_answer=after_answer), before_answer)
        return Syntax(framing, turns, self._controls.specials, self._controls.restore)

    def _common_lead(self) -> str:
        leads = [
            self._asked,
            *(text.partition(ANSWER)[0] for text in (self._answered, self._followed) if ANSWER in text),
        ]
        switched = (self._prober.after_question([], ask=True, **switch) for switch in THINKING_SWITCHES)
        # A switch may also change the user's turn, as GLM's `/nothink` does.
        leads += [text for text in switched if text[:1] == self._asked[:1]]
        return common_start(*leads)

    def _end_of_question(self) -> str:
        end = common_start(self._prober.after_question([]), self._lead)
        if self._lead[len(end) :].strip():
            return end
        # The template always asks, or the question's end is all the header that there is, as Mistral's `[/INST]`.
        markers = list(MARKER.finditer(self._lead))
        return self._lead[: markers[0].end()] if len(markers) > 1 else self._lead[: -len(self._lead.lstrip()) or None]

    def _cut_header_at(self, markers: list[str]) -> None:
        """A template that always opens the thinking seems to have that marker in its header."""
        starts = [self._header.index(marker) for marker in markers if marker in self._header[1:]]
        if starts:
            self._lead = self._lead[: len(self._lead) - len(self._header) + min(starts)]
            self._header = self._header[: min(starts)]

    def _written_thought(self) -> str:
        """A turn with thinking. Some templates keep it only when switched on, or only before a call."""
        for turn in (with_thought(_ANSWER), _ANSWER_IN_PARTS, with_thought(self._prober.calling(_ARGUMENTS))):
            for switch in THINKING_SWITCHES:
                text = self._prober.after_question([turn], **switch)
                if THOUGHT in text and f"'{THOUGHT}'" not in text:  # a template may just print the list of parts
                    return text
        return ""

    def _thinking_in(self, written: str) -> Pair | None:
        before, found, after = written.partition(THOUGHT)
        if not found:
            return None
        opener = before.rpartition(self._header)[2].strip() if self._header in before else ""
        opener = opener or before[before.rfind(last_marker(before)) :].strip()
        after = after.partition(ANSWER)[0].strip()
        closer = first_marker(after) if MARKER.match(after) else after
        return (opener, closer) if opener and closer else None

    def _thinking_named_elsewhere(self) -> Iterator[Pair]:
        """For a template that never writes thinking. The response template, prompt or vocabulary may show it."""
        fields = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})
        for name in filter(_ABOUT_THINKING.search, fields):
            opener, closer = fields[name].get("open"), fields[name].get("close")
            if isinstance(opener, str) and isinstance(closer, str):
                yield self._controls.mark(opener.strip()), self._controls.mark(closer.strip())
        asked = "".join(self._prober.after_question([], ask=True, **switch) for switch in THINKING_SWITCHES)
        yield from (pair for pair in OTHER_THINKING if pair[0] in asked or pair[1] in self._controls.added)
        prompted = {marker for marker in MARKER.findall(asked) if marker not in self._answered}
        added = {self._controls.restore(token): token for token in self._controls.added}
        for opener in sorted(prompted | self._controls.added):
            spelt = self._controls.restore(opener)
            if opener in prompted or _ABOUT_THINKING.search(spelt):
                closers = [added[closer] for closer in _closers_of(spelt) if closer in added]
                if opener in prompted and _XML_TAG.fullmatch(opener):
                    closers.append(f"</{opener[1:]}")
                yield from ((opener, closer) for closer in closers[:1])

    def _user_frame(self) -> tuple[Frame | None, str]:
        """Also gives what the template writes between an answer and its stop token."""
        ending = (between(self._answered, ANSWER) or "").removesuffix(self._header)
        gap = between(self._followed, ANSWER, FOLLOW_UP) or ""
        stop = last_marker(common_start(ending, gap)) or first_marker(gap) or first_marker(ending)
        if not stop:
            return None, ""
        after_answer, _, opener = gap.partition(stop)
        self._end_tokens |= {stop, *MARKER.findall(ending)}
        if stop not in gap:
            return None, ""
        return self._frame("user", stop, opener, between(self._followed, FOLLOW_UP) or ""), after_answer

    def _tool_frame(self) -> Frame | None:
        prober = self._prober
        last_word = VALUE if prober.writes_calls else ANSWER
        one = prober.calling(_ARGUMENTS) if prober.writes_calls else _ANSWER
        two = prober.calling(_ARGUMENTS, _ARGUMENTS) if prober.writes_calls else _ANSWER
        text = prober.after_question([one, *results(RESULT)], ask=True)
        twice = prober.after_question([two, *results(RESULT, OTHER_RESULT)], ask=True)
        gap = between(text, last_word, RESULT) or ""
        # The policy stops on an end token, or else on the first marker that does not stand between two calls.
        of_calls = between(twice, VALUE, OTHER_NAME) if twice.count(VALUE) > 1 else ""
        markers = MARKER.findall(gap)
        stops = [marker for marker in markers if marker in self._end_tokens][-1:]
        stops += [marker for marker in markers if marker not in (of_calls or "")]
        if not stops:
            return None
        closer = between(text, RESULT) or ""
        frame = self._frame("tool", stops[0], gap.partition(stops[0])[2], closer)
        if self._header not in closer:
            closer = common_start(closer, between(prober.after_question([one, *results(RESULT)]), RESULT) or closer)
            frame = frame._replace(closer=closer)
        separator = between(twice, RESULT, OTHER_RESULT) or ""
        if frame.opener.endswith('"') and frame.closer.startswith('"'):
            opener, closer = frame.opener[:-1], frame.closer[1:]
            return frame._replace(opener=opener, closer=closer, separator=separator.strip('"'), is_quoted=True)
        return frame._replace(separator=separator)

    def _frame(self, role: str, stop: str, opener: str, following: str) -> Frame:
        closer, header, _ = following.rpartition(self._header) if self._header else ("", "", "")
        return Frame(role, stop, opener, closer + header if header else following)

    def _written_calls(self, *arguments: Mapping[str, Any]) -> str:
        text = self._prober.after_question([self._prober.calling(*arguments)])
        return without_last(text[len(common_start(text, self._lead)) :].removesuffix(self._header), self._end_tokens)

    def _plain_turns(self, turns: TurnSyntax, before_answer: str) -> TurnSyntax:
        # An empty thought before an answer is not a part of what introduces the answer.
        for _, closer in (*turns.thinking, THINKING_MARKERS[0]):
            if closer in before_answer:
                before_answer = before_answer.rpartition(closer)[2]
        turns = replace(turns, before_answer=before_answer)
        if not self._prober.writes_calls:
            return turns
        return replace(turns, calls=learn_calls(lambda *own: turns.parse(self._written_calls(*own)).content))

    def _channels(self, thinking: tuple[Pair, ...], before_answer: str) -> ChannelSyntax:
        ends = frozenset({thinking[0][1], *self._end_tokens})
        turns = ChannelSyntax(thinking[:1], before_answer=before_answer, header=self._header, ends=ends)
        if not self._prober.writes_calls:
            return turns

        def first_call(*arguments: Mapping[str, Any]) -> str:
            parts = self._written_calls(*arguments).split(self._header)
            return without_last(next((part for part in parts if NAME in part), ""), ends)

        written = first_call(_ARGUMENTS)
        label_end = last_marker(before_answer) if last_marker(before_answer) in written else first_marker(written)
        label, _, body = written.partition(label_end)
        turns = replace(turns, call_label=label + label_end)
        if NAME not in body:
            return replace(turns, address=label.partition(NAME)[0].strip())
        return replace(turns, calls=learn_calls(lambda *own: first_call(*own).partition(label_end)[2]))


def _closers_of(opener: str) -> list[str]:
    """The usual spellings of the token that closes this one."""
    closers = [opener[:cut] + "/" + opener[cut:] for cut in (1, 2)]
    for start, end in (("start", "end"), ("begin", "end"), ("START", "END"), ("BEGIN", "END")):
        closers += [opener.replace(start, end)] * (start in opener)
    return closers
