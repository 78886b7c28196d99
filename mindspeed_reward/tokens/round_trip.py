"""The proof that we have learnt a policy's markers: what its template writes is read back as it was."""

from collections.abc import Iterator
from typing import Any

from mindspeed_reward.messages import Message, Untyped, calls_of, text_of
from mindspeed_reward.tokens.literals import typed
from mindspeed_reward.tokens.markers import MARKER, NAME, common_start
from mindspeed_reward.tokens.probes import THINKING_SWITCHES, Prober, Turn, results, says, with_thought
from mindspeed_reward.tokens.syntax import Syntax

_THOUGHT, _SAID, _HEARD, _LAST = "Is it 3?\nNo.", "It may be 4.", "Try 41 + 1.", "So it is 42."
_ARGUMENTS = {"city": "Oslo, Norway", "days": 3, "note": "a < b & c\nd"}


def round_trip_failure(syntax: Syntax, prober: Prober) -> str | None:
    """Why the template's text cannot be read, as the end of a sentence. None if it can."""
    asked = prober.after_question([], ask=True)
    if not prober.render([says("user", _HEARD)], ask=True):
        return f"it refuses a conversation of one user turn ({prober.refusal or 'it writes nothing'})"
    cue = syntax.cue(asked)
    answered = prober.after_question([says("assistant", _SAID)])
    known = answered + "".join(opener + closer for opener, closer in syntax.turns.thinking) + "<think></think>"
    if unknown := [marker for marker in MARKER.findall(cue) if marker not in known and _SAID in answered]:
        return f"it begins the policy's turn with {syntax.restore(unknown[0])}, and does not show what ends that"
    for subject, turns in _episodes(prober):
        for switch in THINKING_SWITCHES[: 2 if "thinking" in turns[0] else 1]:
            text = prober.after_question(turns, **switch)
            if not _shows(text, turns):
                continue
            start = common_start(text, asked.removesuffix(cue))
            if _SAID in start or not _is_same(
                syntax.messages(syntax.framing.exchanges(text[len(start) :])), turns, text
            ):
                return f"{subject} cannot be read back from the text that it writes, {syntax.restore(text)!r}"
    return None


def _episodes(prober: Prober) -> Iterator[tuple[str, list[Turn]]]:
    last = says("assistant", _LAST)
    yield "an answer", [last]
    yield "a turn's thinking", [with_thought(last, _THOUGHT)]
    # Without a token that ends a turn, only a mask can show where a tool or a user spoke.
    if MARKER.search(prober.after_question([last, says("user", _HEARD)]).partition(_LAST)[2]):
        yield "a user's turn", [says("assistant", _SAID), says("user", _HEARD), last]
        caller = prober.calling(_ARGUMENTS) if prober.writes_calls else says("assistant", _SAID)
        yield "a tool's call or result", [caller, *results(_HEARD), last]


def _shows(text: str, turns: list[Turn]) -> bool:
    """Whether the template can express the episode at all."""
    return all((turn["content"] or "") in text and turn.get("thinking", "") in text for turn in turns)


def _is_same(read: list[Message], turns: list[Turn], text: str) -> bool:
    # Some templates end every conversation by asking for another turn.
    read = [turn for turn in read if turn != {"role": "assistant", "content": ""}]
    if len(read) != len(turns):
        return False
    for found, turn in zip(read, turns, strict=True):
        thought = _THOUGHT if _THOUGHT in text else ""
        calls = [(NAME, _ARGUMENTS)] if "tool_calls" in turn else []
        # A template may write a tool's result just as it writes a user's turn.
        is_same_speaker = (found["role"] == "assistant") == (turn["role"] == "assistant")
        if not is_same_speaker or text_of(found).strip() != (turn["content"] or ""):
            return False
        if found.get("reasoning_content", "").strip() != thought or _typed_calls(found) != calls:
            return False
    return True


def _typed_calls(turn: Message) -> list[tuple[str, dict[str, Any]]]:
    return [
        (
            call.name,
            {key: typed(value) if isinstance(value, Untyped) else value for key, value in call.arguments.items()},
        )
        for call in calls_of(turn)
    ]
