"""A conversation as a model's chat template writes it."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from mindspeed_reward.errors import InputError
from mindspeed_reward.messages import Message, calls_of, has_media, shown, shown_calls, text_of
from mindspeed_reward.thinking import THINK_CLOSE, THINKING_MARKERS, find_thoughts
from mindspeed_reward.tokens.dropped_text import count_dropped
from mindspeed_reward.tokens.markers import any_of

logger = logging.getLogger(__name__)

_THINKING_MARKER = re.compile(any_of(marker.strip() for pair in THINKING_MARKERS for marker in pair))


class Rendered(NamedTuple):
    text: str
    # How many characters of the response's thinking the template left out.
    unseen: int


class ChatTemplate:
    """A reward model's or a teacher's template. `variables` are its `chat_template_kwargs`."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._variables = dict(variables or {})
        for name in self._variables:
            if name not in str(getattr(tokenizer, "chat_template", None) or ""):
                logger.warning("chat_template_kwargs has `%s`, which the model's chat template does not read.", name)

    def render(self, turns: Sequence[Message], tools: Any = None, generation_prompt: bool = False) -> str:
        """A call's arguments are given as an object, as transformers asks, or as JSON where a template needs text."""
        options = self._variables | {"tools": tools, "tokenize": False, "add_generation_prompt": generation_prompt}
        try:
            return self._tokenizer.apply_chat_template([_for_template(turn, False) for turn in turns], **options)
        except TypeError:
            if not any(turn.get("tool_calls") for turn in turns):
                raise
            return self._tokenizer.apply_chat_template([_for_template(turn, True) for turn in turns], **options)

    def render_whole(self, prompt: Sequence[Message], response: Sequence[Message], tools: Any = None) -> Rendered:
        """The conversation with all that the policy wrote outside its thinking. Raises InputError if it cannot be.

        Where the template would drop some of that, the response is put in a plainer form, step by step, until it stays.
        """
        if rendered := self._if_whole(prompt, response, tools):
            return rendered
        for make_plainer in _PLAINER_FORMS:
            response = list(map(make_plainer, response))
            with suppress(Exception):  # a template may refuse this form, such as a result with no call before it
                if rendered := self._if_whole(prompt, response, tools):
                    return rendered
        raise InputError("the model's chat template drops part of this response, so the model would not see all of it")

    def _if_whole(self, prompt: Sequence[Message], response: Sequence[Message], tools: Any) -> Rendered | None:
        text = self.render([*prompt, *response], tools)
        unseen = count_dropped(text, prompt, response)
        if unseen:
            # Some templates change line breaks, which hides nothing.
            dense = [_with_text(turn, _dense(text_of(turn))) for turn in prompt]
            if count_dropped(_dense(text), dense, list(map(_outside_thinking, response))):
                return None
        return Rendered(text, unseen) if self._writes_calls(prompt, response, tools) else None

    def _writes_calls(self, prompt: Sequence[Message], response: Sequence[Message], tools: Any) -> bool:
        """Templates escape arguments in many ways, so each call is given a mark as its argument, to be looked for."""
        marks: list[str] = []

        def marked(call: dict[str, Any]) -> dict[str, Any]:
            marks.append(f"zqcall{len(marks)}zq")
            return call | {"function": {"name": call.get("function", call)["name"], "arguments": {"zq": marks[-1]}}}

        turns = [turn | {"tool_calls": list(map(marked, turn.get("tool_calls") or ()))} for turn in response]
        if not marks:
            return True
        return set(marks) <= set(re.findall(r"zqcall\d+zq", self.render([*prompt, *cast(Any, turns)], tools)))


def _dense(text: str) -> str:
    return "".join(text.split())


def _outside_thinking(turn: Message) -> Message:
    """A turn's text with a tag in the place of each thought, and without white space."""
    text, pieces, position = text_of(turn), [], 0
    for thought in find_thoughts(text, False if turn.get("reasoning_content") else None):
        pieces.append(text[position : thought.start])
        position = thought.end
    return Message(role=turn["role"], content=_dense(THINK_CLOSE.join([*pieces, text[position:]])))


def _with_text(turn: Message, text: str) -> Message:
    media = [part for part in turn["content"] if "text" not in part] if has_media(turn) else []
    return turn | {"content": [*cast(Any, media), {"type": "text", "text": text}] if media else text}


def _with_markers_broken(turn: Message) -> Message:
    """After the turn's first thought, each marker of thinking gets a space in it, so that no template acts on it."""
    if turn["role"] != "assistant":
        return turn
    text = text_of(turn)
    first = None if turn.get("reasoning_content") else next(iter(find_thoughts(text)), None)
    start = first.end if first and not text[: first.start].strip() else 0
    rest = _THINKING_MARKER.sub(lambda marker: f"{marker[0][0]} {marker[0][1:]}", text[start:])
    return _with_text(turn, text[:start] + rest)


def _with_calls_as_text(turn: Message) -> Message:
    if not turn.get("tool_calls"):
        return turn
    written = _with_text(turn, "\n".join(filter(None, (text_of(turn), *shown_calls(turn)))))
    del written["tool_calls"]
    return _with_markers_broken(written)


def _with_results_as_users(turn: Message) -> Message:
    return _with_text(turn, f"Tool result: {text_of(turn)}") | {"role": "user"} if turn["role"] == "tool" else turn


_PLAINER_FORMS: tuple[Callable[[Message], Message], ...] = (
    _with_markers_broken,
    _with_calls_as_text,
    _with_results_as_users,
)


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
