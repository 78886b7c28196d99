"""`strip_think`: hiding a response's reasoning from a scorer."""

from dataclasses import replace

from mindspeed_reward.types import Message, Sample

OPEN, CLOSE = "<think>", "</think>"


def without_thinking(sample: Sample) -> Sample | None:
    """The sample with only what follows the last `</think>`, or None where it has no response text to cut."""
    if sample.response is None:
        return None
    opened = isinstance(sample.prompt, str) and sample.prompt.rstrip().endswith(OPEN)
    templated = sample.templated
    response: str | list[Message]
    if isinstance(sample.response, str):
        response = _answer(sample.response, opened)
        if templated is not None and sample.response:
            before, found, after = templated.rpartition(sample.response)
            if not found:
                return None
            templated = before + response + after
    else:
        response, templated = [_strip_turn(message) for message in sample.response], None
    if response == sample.response:
        return sample
    # The tokens still hold the reasoning, and a model would prefer them to the text.
    return replace(sample, response=response, templated=templated, prompt_ids=None, response_ids=None)


def _answer(text: str, opened: bool = False) -> str:
    _, closed, answer = text.rpartition(CLOSE)
    # Reasoning that was cut off has no answer yet.
    return "" if not closed and (opened or text.lstrip().startswith(OPEN)) else answer


def _strip_turn(message: Message) -> Message:
    if message.get("role") != "assistant":
        return message
    stripped = {key: value for key, value in message.items() if key not in ("reasoning_content", "reasoning")}
    if isinstance(stripped.get("content"), str):
        stripped["content"] = _answer(stripped["content"])
    return stripped
