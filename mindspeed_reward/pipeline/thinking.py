"""`strip_think`: hiding a response's reasoning from a scorer."""

from dataclasses import replace
from itertools import count
from typing import cast

from mindspeed_reward.messages import REASONING_KEYS, Content, Message, RawTurn, text_of
from mindspeed_reward.sample import Sample
from mindspeed_reward.thinking import without_thoughts


def without_thinking(sample: Sample) -> Sample | None:
    """The sample with only what each turn has outside its thinking, or None where it has no text to cut."""
    if sample.response is None:
        return None
    templated = sample.templated
    response: Content
    if isinstance(sample.response, str):
        response = _strip_text(sample)
        if templated is not None and sample.response:
            before, found, after = templated.rpartition(sample.response)
            if not found:
                return None
            templated = before + response + after
    else:
        templated = None
        numbers = count()
        response = [
            _strip_turn(message, sample.starts_thinking(next(numbers))) if message["role"] == "assistant" else message
            for message in sample.response
        ]
    if response == sample.response:
        return replace(sample, opening="")
    # The tokens still hold the reasoning, and a model would prefer them to the text.
    sample = replace(sample, prompt_ids=None, response_ids=None, policy_tokens=None)
    return replace(sample, response=response, opening="", templated=templated)


def _strip_text(sample: Sample) -> str:
    text = sample.response
    assert isinstance(text, str)
    if not isinstance(text, RawTurn):
        return without_thoughts(text, sample.starts_thinking(0))
    stripped = without_thoughts(text, True if sample.opening else None)
    return RawTurn.of(stripped, _strip_turn(text.message, sample.starts_thinking(0)))


def _strip_turn(message: Message, starts_thinking: bool | None) -> Message:
    stripped = cast(Message, {key: value for key, value in message.items() if key not in REASONING_KEYS})
    text = text_of(message)
    answer = without_thoughts(text, starts_thinking)
    content = message.get("content")
    if answer != text and isinstance(content, list):
        stripped["content"] = [*(part for part in content if part["type"] != "text"), {"type": "text", "text": answer}]
    elif answer != text:
        stripped["content"] = answer
    return stripped
