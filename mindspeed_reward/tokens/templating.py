"""A conversation as a model's chat template writes it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from mindspeed_reward.messages import Message, calls_of, has_media, shown, text_of

logger = logging.getLogger(__name__)


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        self._tokenizer, self._variables = tokenizer, dict(variables or {})
        self._unchecked = {"tools", "tool_calls"}
        for name in self._variables:
            if name not in str(getattr(tokenizer, "chat_template", None) or ""):
                logger.warning("chat_template_kwargs has `%s`, which the model's chat template does not read.", name)

    def render(self, turns: Sequence[Message], tools: Any = None, generation_prompt: bool = False) -> str:
        """A call's arguments are given as an object, as transformers asks, or as JSON where a template needs text."""
        has_calls = any(turn.get("tool_calls") for turn in turns)
        self._warn_of_blindness({"tools": tools, "tool_calls": has_calls})
        options = self._variables | {"tools": tools, "tokenize": False, "add_generation_prompt": generation_prompt}
        try:
            return self._tokenizer.apply_chat_template([_for_template(turn, False) for turn in turns], **options)
        except TypeError:
            if not has_calls:
                raise
            return self._tokenizer.apply_chat_template([_for_template(turn, True) for turn in turns], **options)

    def _warn_of_blindness(self, used: dict[str, Any]) -> None:
        for name in [name for name in self._unchecked if used[name]]:
            self._unchecked.remove(name)
            if name not in str(self._tokenizer.chat_template):
                logger.warning("The model's chat template has no place for `%s`, so the model does not see them.", name)


def _for_template(turn: Message, arguments_as_text: bool) -> dict[str, Any]:
    # Templates print a null as Python would, and some take an empty list of calls for a call.
    plain: dict[str, Any] = {**turn, "content": _content(turn)}
    if given := plain.pop("tool_calls", None):
        plain["tool_calls"] = [
            {"type": "function", **{key: value for key, value in original.items() if key not in ("name", "arguments")}}
            | {
                "function": {
                    "name": call.name,
                    "arguments": call.arguments_text if arguments_as_text else call.arguments,
                }
            }
            for original, call in zip(given, calls_of(turn), strict=True)
        ]
    return plain


def _content(turn: Message) -> Any:
    """Parts only where there are media: a text template would print the list."""
    return turn["content"] if has_media(turn) else text_of(turn)


def transcript(turns: Sequence[Message]) -> str:
    """For a model with no template."""
    if len(turns) == 1:
        return shown(turns[0])
    return "\n\n".join(f"{turn['role'].capitalize()}: {shown(turn)}" for turn in turns)
