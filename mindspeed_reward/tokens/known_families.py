"""Raw text that comes with no tokenizer, in the markers of the families that we know.

A policy's own template needs none of this. Set `policy` for a family that is not here.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from mindspeed_reward.messages import Content, Message, RawTurn
from mindspeed_reward.sample import Sample
from mindspeed_reward.thinking import THINKING_MARKERS
from mindspeed_reward.tokens.call_syntax import CallSyntax, learn_calls
from mindspeed_reward.tokens.framing import Frame, Framing
from mindspeed_reward.tokens.markers import CALL_ID, NAME, OTHER_CALL_ID, OTHER_NAME, any_of, without_last
from mindspeed_reward.tokens.syntax import Syntax
from mindspeed_reward.tokens.turn_syntax import ChannelSyntax, TurnSyntax

_THINK_TAGS, *_OTHER_PAIRS = THINKING_MARKERS
# gpt-oss is read as channels.
OTHER_THINKING = tuple((opener.strip(), closer) for opener, closer in _OTHER_PAIRS if "<|message|>" not in opener)
_THINKING = (_THINK_TAGS, *OTHER_THINKING)
# What is left of gpt-oss's channels in text that was decoded without its control tokens.
_BARE_CHANNELS = re.compile(r"\Aanalysis(?=\S)(.*?)assistantfinal", re.DOTALL)
# What begins a user's turn, unless it holds a tool's result, or else an assistant's.
_HEADER = re.compile(
    r"""(?P<user>
        (?: <\|im_start\|>user | <\|start_header_id\|>user | <start_of_turn>user | <\|turn>user | \[INST\] | <｜User｜>
          | <\|user\|> | <\|start\|>user | <\|im_user\|> ) (?!\s?<tool_res)
    )
    | <\|im_start\|>assistant(?:\n|<\|im_sep\|>) | <\|start_header_id\|>assistant<\|end_header_id\|>\n\n
    | <start_of_turn>model\n | <\|turn>model\n | \[/INST\][ ]? | <｜Assistant｜> | <\|assistant\|>\n?
    | <\|start\|>assistant | <\|im_assistant\|>assistant<\|im_middle\|>
    """,
    re.VERBOSE,
)
_END_TOKENS = ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<turn|>", "</s>", "<｜end▁of▁sentence｜>", "<|user|>"]
_END_TOKENS += ["<|return|>", "<|end|>", "<|endoftext|>", "<eos>"]


def with_known_markers_read(sample: Sample) -> Sample:
    """The sample with its raw text read into turns, if that text has a known family's markers."""
    if sample.opening is not None or (sample.rollout is not None and sample.rollout.vocabulary is not None):
        return sample
    if not sample.prompt and isinstance(sample.response, str) and sample.response == sample.templated:
        sample = _cut_in_two(sample, sample.response)
    prompt = sample.prompt if isinstance(sample.prompt, str) else ""
    response = sample.response
    if isinstance(response, str) and (bare := _BARE_CHANNELS.match(response)):
        turn = Message(role="assistant", content=response[bare.end() :], reasoning_content=bare[1])
        return replace(sample, response=[turn])
    texts = [response] if isinstance(response, str) else [turn["content"] for turn in response or () if _is_raw(turn)]
    # A prompt counts only for the thinking that it may have opened.
    ending = prompt[-80:].rstrip()
    text = "\0".join([*map(str, texts), *(opener for opener, _ in OTHER_THINKING if ending.endswith(opener))])
    # Most rows have no marker, and a plain search shows that much faster than the expressions do.
    if not any(hint in text for hint in _HINTS):
        return sample
    for sign, family in _FAMILIES.items():
        if re.search(sign, text):
            cue = family().cue(prompt) or (sample.opening_of(0) if isinstance(response, str) else "")
            return read_raw_text(sample, family(), cue)
    return sample


def read_raw_text(sample: Sample, syntax: Syntax, cue: str, mark: Callable[[str], str] = str) -> Sample:
    """Reads a response that is text, or those of its turns that no parser has read. Without markers, it stays."""
    response: Content
    opening = ""
    if isinstance(sample.response, str):
        exchanges = list(syntax.framing.exchanges(mark(sample.response), cue))
        response, opening = syntax.response(exchanges, cue, sample.tools)
    else:
        response = [read for turn in sample.response or () for read in _read_turn(turn, syntax, mark, sample.tools)]
    if sample.response is None or (response == sample.response and not opening and not isinstance(response, RawTurn)):
        return sample
    return replace(sample, response=response, opening=opening)


def _cut_in_two(sample: Sample, conversation: str) -> Sample:
    """The prompt of a whole conversation ends with the assistant's first header after the user's last turn."""
    end, is_asked = 0, False
    for header in _HEADER.finditer(conversation):
        if header["user"]:
            is_asked = True
        elif is_asked and header.end() < len(conversation):
            end, is_asked = header.end(), False
    if not end:
        return sample
    return replace(sample, prompt=conversation[:end], response=without_last(conversation[end:], _END_TOKENS))


def _read_turn(turn: Message, syntax: Syntax, mark: Callable[[str], str], tools: Any) -> list[Message]:
    if not _is_raw(turn):
        return [turn]
    first, *rest = syntax.messages(syntax.framing.exchanges(mark(str(turn["content"]))), tools=tools)
    return [{**turn, **first}, *rest]


def _is_raw(turn: Message) -> bool:
    is_parsed = turn.get("reasoning_content") or turn.get("tool_calls") or turn.get("has_broken_call")
    return turn["role"] == "assistant" and isinstance(turn["content"], str) and not is_parsed


def _calls(
    call: str, around: str = "{}", joiner: str = "", spell: Callable[[Any], str] = json.dumps
) -> CallSyntax | None:
    """`call` has NAME and ARGUMENTS in the places of a call's parts."""

    def write(*arguments: Mapping[str, Any]) -> str:
        named = zip((NAME, OTHER_NAME), arguments, strict=False)
        return around.format(joiner.join(call.replace("NAME", n).replace("ARGUMENTS", spell(own)) for n, own in named))

    return learn_calls(write)


@cache
def _gpt_oss() -> Syntax:
    header, ends = "<|start|>assistant", frozenset({"<|end|>", "<|return|>", "<|call|>"})
    tool = f"<|start|>{NAME} to=assistant<|channel|>{NAME}<|message|>"
    frames = [
        Frame("user", "<|end|>", "<|start|>user<|message|>", f"<|end|>{header}"),
        Frame("tool", "<|call|>", tool, f"<|end|>{header}", is_quoted=True),
    ]
    thinking = (("<|channel|>analysis<|message|>", "<|end|>"),)
    answer = "<|channel|>final<|message|>"
    turns = ChannelSyntax(thinking, before_answer=answer, header=header, address="to=functions.", ends=ends)
    return Syntax(Framing(header, frames, ends, has_channels=True), turns)


@cache
def _gemma() -> Syntax:
    def spell(arguments: Mapping[str, Any]) -> str:
        values = (f'<|"|>{value}<|"|>' if isinstance(value, str) else value for value in arguments.values())
        return "{" + ",".join(f"{key}:{value}" for key, value in zip(arguments, values, strict=True)) + "}"

    header = "<|turn>model\n"
    frames = [
        Frame("user", "<turn|>", "\n<|turn>user\n", f"<turn|>\n{header}"),
        Frame("tool", "<|tool_response>", f'response:{NAME}{{value:<|"|>', '<|"|>}<tool_response|>'),
    ]
    calls = _calls("<|tool_call>call:NAMEARGUMENTS<tool_call|>", spell=spell)
    return Syntax(Framing(header, frames, ["<eos>"]), TurnSyntax(_THINKING, calls))


@cache
def _mistral() -> Syntax:
    frames = [Frame("user", "</s>", "[INST]", "[/INST]"), Frame("tool", "</s>", "[TOOL_RESULTS]", "[/TOOL_RESULTS]")]
    return Syntax(Framing("[/INST]", frames), TurnSyntax(_THINKING, _calls("[TOOL_CALLS]NAME[ARGS]ARGUMENTS")))


def _deepseek(call: str) -> Syntax:
    header, stop = "<｜Assistant｜>", "<｜end▁of▁sentence｜>"
    begin, end = "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"
    frames = [Frame("user", stop, "<｜User｜>", header), Frame("tool", stop, begin, end)]
    frames.insert(0, Frame("tool", stop, f"<｜tool▁outputs▁begin｜>{begin}", f"{end}<｜tool▁outputs▁end｜>"))
    calls = _calls(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>", "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>")
    specials = frozenset({end, "<｜tool▁outputs▁end｜>"})
    return Syntax(Framing(header, frames, specials=specials), TurnSyntax(_THINKING, calls), specials)


@cache
def _deepseek_v3() -> Syntax:
    return _deepseek("function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```")


@cache
def _deepseek_v3_1() -> Syntax:
    return _deepseek("NAME<｜tool▁sep｜>ARGUMENTS")


@cache
def _kimi() -> Syntax:
    header = "<|im_assistant|>assistant<|im_middle|>"
    frames = [
        Frame("user", "<|im_end|>", "<|im_user|>user<|im_middle|>", f"<|im_end|>{header}"),
        Frame("tool", "<|im_end|>", f"<|im_system|>{NAME}<|im_middle|>## Return of {NAME}\n", f"<|im_end|>{header}"),
    ]

    def write(*arguments: Mapping[str, Any]) -> str:
        ids = zip((CALL_ID, OTHER_CALL_ID), map(json.dumps, arguments), strict=False)
        calls = (f"<|tool_call_begin|>{id}<|tool_call_argument_begin|>{own}<|tool_call_end|>" for id, own in ids)
        return f"<|tool_calls_section_begin|>{''.join(calls)}<|tool_calls_section_end|>"

    return Syntax(Framing(header, frames), TurnSyntax(_THINKING, learn_calls(write)))


@cache
def _glm() -> Syntax:
    """Its calls stay in the text, where the `tool_calls` scorer reads them."""
    result = "\n</tool_response>\n<tool_response>\n"
    frames = [
        Frame("user", "<|user|>", "\n", "<|assistant|>"),
        Frame("tool", "<|observation|>", "\n<tool_response>\n", "\n</tool_response><|assistant|>", result),
    ]
    return Syntax(Framing("<|assistant|>", frames, ["<|endoftext|>"]), TurnSyntax(_THINKING))


@cache
def _chatml() -> Syntax:
    """Its calls stay in the text, where the `tool_calls` scorer reads them."""
    header, stop = "<|im_start|>assistant\n", "<|im_end|>"
    result = "\n</tool_response>\n<tool_response>\n"
    frames = [
        Frame("tool", stop, "\n<|im_start|>user\n<tool_response>\n", f"\n</tool_response>{stop}\n{header}", result),
        Frame("tool", stop, "\n<|im_start|>tool\n", f"{stop}\n{header}"),
        Frame("user", stop, "\n<|im_start|>user\n", f"{stop}\n{header}"),
    ]
    return Syntax(Framing(header, frames, ["<|endoftext|>"]), TurnSyntax(_THINKING))


@cache
def _llama() -> Syntax:
    header, stop = "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"
    frames = [
        Frame(role, stop, f"<|start_header_id|>{name}<|end_header_id|>\n\n", stop + header, is_quoted=role == "tool")
        for role, name in (("tool", "ipython"), ("user", "user"))
    ]
    return Syntax(Framing(header, frames, ["<|eom_id|>"]), TurnSyntax(_THINKING))


@cache
def _only_thinking() -> Syntax:
    return Syntax(Framing("", [], ["<seed:eos>"]), TurnSyntax(_THINKING))


# What shows each family in a text. The first that matches is taken.
_FAMILIES: dict[str, Callable[[], Syntax]] = {
    r"<\|channel\|>\w[^<]{0,200}<\|(?:message|constrain)\|>": _gpt_oss,
    r"<\|channel>thought|<\|tool_call>call:|<\|turn>user": _gemma,
    r"(?:\A|\0)\s*\[THINK\]|\[/THINK\]|\[TOOL_CALLS\][\w.-]{1,200}\[ARGS\]|</s>\[(?:TOOL_RESULTS|INST)\]": _mistral,
    "function<｜tool▁sep｜>": _deepseek_v3,
    "<｜(?:tool▁calls▁begin|tool▁output▁begin|User)｜>": _deepseek_v3_1,
    r"<\|(?:tool_calls_section_begin|im_middle)\|>": _kimi,
    r"<\|observation\|>|<\|user\|>[^<]{0,100000}<\|assistant\|>": _glm,
    r"<\|im_start\|>(?:user|tool)\n": _chatml,
    r"<\|start_header_id\|>(?:ipython|user)": _llama,
    rf"(?:\A|\0)\s*(?:{any_of(opener for opener, _ in OTHER_THINKING)})": _only_thinking,
    any_of(closer for _, closer in OTHER_THINKING): _only_thinking,
}
# Each of those signs holds one of these.
_HINTS = ("<|", "|>", "｜", "THINK]", "[TOOL_", "</s>[", "seed:think>", "think▷", "_working_out>")
