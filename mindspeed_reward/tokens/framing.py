"""Where the policy's turns end, and what tools and users said between them."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mindspeed_reward.messages import Message
from mindspeed_reward.tokens.markers import MARKER, any_of, first_marker, last_marker, loosely


class Frame(NamedTuple):
    """What a template writes around the messages of one role, from the end of one assistant turn to the next."""

    role: str
    # The token on which the policy stops before such a message.
    stop: str
    opener: str
    # Up to and with the header of the assistant's next turn, where the template writes one.
    closer: str
    # Between two such messages.
    separator: str = ""
    # Whether the content is written as a JSON string.
    is_quoted: bool = False


class Exchange(NamedTuple):
    """One of the policy's turns with its stop token, and all that follows before its next."""

    own: str
    others: str


class Framing:
    """Cuts the text of an episode into turns.

    `header` begins an assistant's turn. With `has_channels`, it also stands between the parts of one turn, as
    gpt-oss writes its thinking and its answer. `specials` are the control tokens, which no tool or user has said.
    """

    def __init__(
        self,
        header: str,
        frames: Iterable[Frame],
        end_tokens: Iterable[str] = (),
        specials: Iterable[str] = (),
        has_channels: bool = False,
    ) -> None:
        self.header = header
        # A tool's comes first, as some templates write it as a user's turn with more around it.
        self.frames = sorted(frames, key=lambda frame: frame.role != "tool")
        self._users = [frame for frame in self.frames if frame.role == "user"]
        self.end_tokens = {*end_tokens, *(frame.stop for frame in self.frames)}
        self._has_channels = has_channels
        self._specials = re.compile(any_of(specials))
        self._header = re.compile(loosely(header) or "(?!)")
        self._stop = re.compile(any_of(self.end_tokens))
        # GLM stops on `<|user|>`, which is also all that opens the user's turn.
        self._opening_stops = {frame.stop for frame in self.frames if not MARKER.match(frame.opener.lstrip())}
        starts = any_of(
            frame.stop if frame.stop in self._opening_stops else first_marker(frame.opener) for frame in self.frames
        )
        self._start = re.compile(rf"\s*(?:{starts})")
        headless = [last_marker(frame.closer) for frame in self.frames if header not in frame.closer]
        self._resume = re.compile(rf"{self._header.pattern}|(?P<headless>{any_of(headless)})(?!{self._start.pattern})")
        self._openers = re.compile("|".join(f"({_opener(frame)})" for frame in self.frames) or "(?!)")
        self._closers = {frame: _closer(frame, header) for frame in self.frames}

    def exchanges(self, text: str, cue: str = "") -> Iterator[Exchange]:
        """For text that begins in a turn of the policy's. `cue` is what the prompt had after its last header."""
        start = 0
        for stop in self._stop.finditer(text):
            if stop.start() >= start and self._ends_turn(text, stop):
                end = self.end_of_others(text, stop.end(), cue)
                yield Exchange(text[start : stop.end()], text[stop.end() : end])
                start = end
        if start < len(text) or not text:
            yield Exchange(text[start:], "")

    def end_of_others(self, text: str, start: int, cue: str = "") -> int:
        """Where the policy goes on, in text that tools or users write from `start`."""
        resume = self._resume.search(text, start)
        if resume is None:
            return len(text)
        rest = text[resume.end() : resume.end() + len(cue)]
        return resume.end() + (len(rest) if cue.startswith(rest) and not resume["headless"] else 0)

    def split_cue(self, others: str) -> tuple[str, str]:
        """The messages' text, and what the template wrote for the policy after it."""
        *_, resume = None, *self._resume.finditer(others)
        if resume is None:
            return others, ""
        return others[: resume.end() if resume["headless"] else resume.start()], others[resume.end() :]

    def without_header(self, own: str) -> str:
        """Some trainers' masks give the header to the policy."""
        header = self._header.match(own.lstrip())
        return own.lstrip()[header.end() :] if header else own

    def messages(self, others: str, own: str = "") -> list[Message]:
        """The messages in the text that follows the turn `own`. What stands in no known frame is a tool's."""
        stop = next((token for token in self.end_tokens if own.endswith(token)), "")
        text = stop + others
        openers = list(self._openers.finditer(text))
        ends = [*(opener.start() for opener in openers), len(text)]
        messages = []
        if unframed := self._specials.sub("", text[len(stop) : ends[0]]):
            messages += [Message(role="tool", content=unframed)] * bool(unframed.strip())
        for opener, end in zip(openers, ends[1:], strict=True):
            frame = self.frames[(opener.lastindex or 1) - 1]
            content = self._closers[frame].sub("", text[opener.end() : end], count=1)
            if others.strip():
                messages.append(Message(role=frame.role, content=_unquoted(content) if frame.is_quoted else content))
        return messages

    def first_user_turn(self, prompt: str) -> re.Match[str] | None:
        """What opens the first user's turn in a prompt."""
        openers = [frame.opener if MARKER.search(frame.opener) else frame.stop + frame.opener for frame in self._users]
        return re.search(loosely(openers[0]), prompt) if openers else None

    def first_messages(self, text: str) -> list[Message]:
        """The messages in text that begins with a user's words, and ends before the assistant's first header."""
        if not self._users:
            return [Message(role="user", content=text.rstrip())]
        return self.messages(self._users[0].opener + text, self._users[0].stop)

    def _ends_turn(self, text: str, stop: re.Match[str]) -> bool:
        following = text[stop.end() : stop.end() + len(self.header) + 2]
        if not following or (self._has_channels and self.header.startswith(following[: len(self.header)])):
            return False
        if stop[0] in self._opening_stops:
            return not self._stop.match(following)
        is_last = following.isspace() and stop.end() + len(following) == len(text)
        return is_last or self._start.match(text, stop.end()) is not None


def _opener(frame: Frame) -> str:
    stop = re.escape(frame.stop)
    first = f"(?:{stop})?{loosely(frame.opener)}" if MARKER.search(frame.opener) else stop + loosely(frame.opener)
    return f"{loosely(frame.separator)}|{first}" if MARKER.search(frame.separator) else first


def _closer(frame: Frame, header: str) -> re.Pattern[str]:
    """The closer without the header, or as much of it as ends a text: the next opener may have taken the rest."""
    closer = frame.closer.removesuffix(header)
    ends = {len(closer), *(marker.end() for marker in MARKER.finditer(closer))}
    forms = [loosely(closer[:end]) for end in sorted(ends, reverse=True)]
    return re.compile(rf"(?:{'|'.join(forms)})\s{{0,2}}\Z" if closer.strip() else rf"{loosely(closer)}\Z")


def _unquoted(content: str) -> str:
    if content.startswith('"'):
        with suppress(ValueError):
            return json.loads(content)
    return content
