"""A conversation as text for a judge. Only its real turns, calls and results stand between tags."""

import json
from collections.abc import Callable, Sequence
from html import escape as escape_attribute
from itertools import takewhile
from typing import Any

from mindspeed_reward.images import Image
from mindspeed_reward.messages import Message, calls_of, text_with_thinking
from mindspeed_reward.rows.media import with_images
from mindspeed_reward.rows.plain_json import json_safe
from mindspeed_reward.sample import Sample

# Ours, and those under which chat templates show a tool's result.
TAGS = ("turn", "tools", "tool_call", "tool_response", "tool_result")

Escape = Callable[[str], str]


def split_turns(samples: Sequence[Sample], images: Sequence[Image]) -> tuple[list[Message], list[list[Message]]]:
    """The turns of the prompt that all the samples share, and the rest of each. An image becomes its number."""
    numbers = {image.digest: number for number, image in enumerate(images, 1)}
    conversations = []
    for sample in samples:
        messages = with_images(sample.messages, (numbers[image.digest] for image in sample.images))
        # The results of the last calls belong to the response. What the user said next does not.
        results = len(list(takewhile(lambda message: message["role"] == "tool", sample.after or ())))
        conversations.append(messages[: len(sample.prompt_messages) + len(sample.response_messages) + results])
    # Episodes of one task part ways before their last user turns.
    first, shared = conversations[0], min(len(sample.prompt_messages) for sample in samples)
    for other in conversations[1:]:
        shared = next((place for place in range(shared) if other[place] != first[place]), shared)
    return first[:shared], [conversation[shared:] for conversation in conversations]


def show_prompt(turns: Sequence[Message], tools: Any, escape: Escape) -> str:
    if tools or any(turn["role"] not in ("system", "user") for turn in turns):
        listed = [f"<tools>\n{escape(as_text(tools))}\n</tools>"] if tools else []
        return "\n".join([*listed, *_tagged(turns, escape)])
    # No policy wrote any of this.
    if len(turns) == 1:
        return _body(turns[0], escape)
    return "\n\n".join(f"{turn['role']}: {_body(turn, escape)}" for turn in turns)


def show_response(turns: Sequence[Message], escape: Escape) -> str:
    is_one_answer = len(turns) == 1 and turns[0]["role"] == "assistant"
    return _body(turns[0], escape) if is_one_answer else "\n".join(_tagged(turns, escape))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(json_safe(value), ensure_ascii=False)


def _tagged(turns: Sequence[Message], escape: Escape) -> list[str]:
    shown, called = [], {}
    for turn in turns:
        called.update({call.id: call.name for call in calls_of(turn) if isinstance(call.id, str)})
        labels = {"role": turn["role"], "name": turn.get("name") or called.get(str(turn.get("tool_call_id")))}
        # A result is named after its call, and the policy chose that name.
        attributes = "".join(f' {key}="{escape(_one_line(label))}"' for key, label in labels.items() if label)
        shown.append(f"<turn{attributes}>\n{_body(turn, escape)}\n</turn>")
    return shown


def _one_line(label: object) -> str:
    return escape_attribute(" ".join(str(label).split()))


def _body(turn: Message, escape: Escape) -> str:
    content = turn["content"]
    if isinstance(content, list):
        content = "".join(part["text"] if "text" in part else f"[image {part['image']}]" for part in content)
    calls = (f"<tool_call>{escape(f'{call.name}({call.arguments_text})')}</tool_call>" for call in calls_of(turn))
    return "\n".join(filter(None, (escape(text_with_thinking({**turn, "content": content})), *calls)))
