"""`strip_think`: hiding a response's reasoning from a scorer."""

from dataclasses import replace
from typing import cast

from mindspeed_reward.messages import REASONING_KEYS, THINK_CLOSE, THINK_OPEN, Content, Message, text_of
from mindspeed_reward.sample import Sample


def without_thinking(sample: Sample) -> Sample | None:
    """The sample with only what follows the last `</think>` of each turn, or None where it has no text to cut."""
    if sample.response is None:
        return None
    by_prompt = isinstance(sample.prompt, str) and sample.prompt.rstrip().endswith(THINK_OPEN)
    templated = sample.templated
    response: Content
    if isinstance(sample.response, str):
        response = _answer(sample.response, bool(sample.opening) or by_prompt)
        if templated is not None and sample.response:
            before, found, after = templated.rpartition(sample.response)
            if not found:
                return None
            templated = before + response + after
    else:
        templated = None
        response = [
            _strip_turn(message, bool(sample.opening) or (by_prompt and place == 0))
            for place, message in enumerate(sample.response)
        ]
    if response == sample.response:
        return replace(sample, opening="")
    # The tokens still hold the reasoning, and a model would prefer them to the text.
    sample = replace(sample, prompt_ids=None, response_ids=None, policy_tokens=None)
    return replace(sample, response=response, opening="", templated=templated)


def _answer(text: str, opened: bool) -> str:
    _, closed, answer = text.rpartition(THINK_CLOSE)
    # Reasoning that was cut off has no answer yet.
    return "" if not closed and (opened or text.lstrip().startswith(THINK_OPEN)) else answer


def _strip_turn(message: Message, opened: bool) -> Message:
    if message.get("role") != "assistant":
        return message
    stripped = cast(Message, {key: value for key, value in message.items() if key not in REASONING_KEYS})
    # A parser that took out the thinking or the calls has seen the thinking end.
    is_parsed = bool(message.get("tool_calls")) or "reasoning_content" in message
    text = text_of(message)
    answer = _answer(text, opened and not is_parsed)
    content = message.get("content")
    if answer != text and isinstance(content, list):
        stripped["content"] = [*(part for part in content if part["type"] != "text"), {"type": "text", "text": answer}]
    elif answer != text:
        stripped["content"] = answer
    return stripped
