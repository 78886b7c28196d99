"""The tiny tokenizer under real chat templates, which come with TRL, and rollouts as seven families write them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken

from tests.tiny_models import tiny_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"


@cache
def tokenizer_for(family):
    template = (FOLDER / f"{family}.jinja").read_text()
    tokenizer = tiny_tokenizer(chat_template=template)
    controls = re.findall(r"<[|｜][\w▁]+[|｜]>|<(?:start|end)_of_turn>|\[/?INST\]", template)
    tokenizer.add_tokens(sorted(set(controls)), special_tokens=True)
    if "<|im_end|>" in controls:
        tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def rendered(tokenizer, messages, ask=False, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask, **options)


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@dataclass(frozen=True)
class Family:
    """How a family's models write, spelt out by hand from their model cards, so that no parser of ours is involved."""

    template: str
    # The end token comes first.
    special: str
    # Single tokens that the real tokenizer does not mark as special.
    added: str
    # A turn's parts. `thought` is a pair: what opens it, and what closes it.
    thought: tuple[str, str]
    call: Callable[[str, dict], str]
    stop: str
    # What a trainer puts between two of the policy's turns.
    results: Callable[[list[dict]], str]
    user: str
    content: str = "{}"
    calls: str = "{}"
    between_calls: str = ""
    before_calls: str = ""
    stop_for_result: str | None = None
    # Whether the template opens the thinking for the policy.
    opens_thinking: bool = False
    options: dict = field(default_factory=dict)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _untyped(value):
    return value if isinstance(value, str) else _json(value)


def _gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _each(form, results):
    return "".join(form.format(name=result.get("name", "tool"), text=result["content"]) for result in results)


def _qwen_results(results):
    body = _each("\n<tool_response>\n{text}\n</tool_response>", results)
    return f"\n<|im_start|>user{body}<|im_end|>\n<|im_start|>assistant\n"


_QWEN3 = Family(
    template="qwen3",
    special="<|im_end|> <|im_start|> <|endoftext|> <|vision_start|> <|image_pad|> <|vision_end|>",
    added="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    thought=("<think>\n", "\n</think>\n\n"),
    call=lambda name, arguments: f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>",
    between_calls="\n",
    before_calls="\n",
    stop="<|im_end|>",
    results=_qwen_results,
    user="\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
)
FAMILIES = {
    "qwen3": _QWEN3,
    "qwen3_5": replace(
        _QWEN3,
        template="qwen3_5_think",
        call=lambda name, arguments: (
            f"<tool_call>\n<function={name}>\n"
            + "".join(f"<parameter={key}>\n{_untyped(value)}\n</parameter>\n" for key, value in arguments.items())
            + "</function>\n</tool_call>"
        ),
        before_calls="\n\n",
        opens_thinking=True,
    ),
    "glm": Family(
        template="glm4moe",
        special="<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        added="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <arg_key> </arg_key> "
        "<arg_value> </arg_value>",
        thought=("\n<think>", "</think>"),
        content="\n{}",
        call=lambda name, arguments: (
            f"\n<tool_call>{name}\n"
            + "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{_untyped(v)}</arg_value>\n" for k, v in arguments.items())
            + "</tool_call>"
        ),
        stop="<|user|>",
        stop_for_result="<|observation|>",
        results=lambda results: _each("\n<tool_response>\n{text}\n</tool_response>", results) + "<|assistant|>",
        user="\n{}<|assistant|>",
    ),
    "gpt_oss": Family(
        template="gptoss",
        special="<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
        added="",
        thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        content="<|channel|>final<|message|>{}",
        # As the model writes a call. Its template puts the name before the channel.
        call=lambda name, arguments: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_json(arguments)}"
        ),
        between_calls="<|call|><|start|>assistant",
        before_calls="<|end|><|start|>assistant",
        stop="<|return|>",
        stop_for_result="<|call|>",
        results=lambda results: (
            _each("<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>{text}<|end|>", results)
            + "<|start|>assistant"
        ),
        user="<|start|>user<|message|>{}<|end|><|start|>assistant",
    ),
    "gemma4": Family(
        template="gemma4_v5",
        special='<turn|> <|turn> <|channel> <channel|> <|think|> <|"|> <|tool> <tool|> <|tool_call> <tool_call|> '
        "<|tool_response> <tool_response|>",
        added="",
        thought=("<|channel>thought\n", "\n<channel|>"),
        call=lambda name, arguments: f"<|tool_call>call:{name}{_gemma_value(arguments)}<tool_call|>",
        stop="<turn|>",
        stop_for_result="<|tool_response>",
        results=lambda results: _each(
            '<|tool_response>response:{name}{{value:<|"|>{text}<|"|>}}<tool_response|>', results
        ).removeprefix("<|tool_response>"),
        user="\n<|turn>user\n{}<turn|>\n<|turn>model\n",
    ),
    "mistral": Family(
        template="mistral_medium_3_5",
        special="</s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [THINK] "
        "[/THINK] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
        added="",
        thought=("[THINK]", "[/THINK]"),
        call=lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{_json(arguments)}",
        stop="</s>",
        results=lambda results: _each("[TOOL_RESULTS]{text}[/TOOL_RESULTS]", results),
        user="[INST]{}[/INST]",
    ),
    "deepseek": Family(
        template="deepseekv3_v5",
        special="<｜end▁of▁sentence｜>",
        added="<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁sep｜> "
        "<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁output▁begin｜> <｜tool▁output▁end｜>",
        thought=("<think>", "</think>"),
        call=lambda name, arguments: f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{_json(arguments)}<｜tool▁call▁end｜>",
        calls="<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>",
        stop="<｜end▁of▁sentence｜>",
        results=lambda results: _each("<｜tool▁output▁begin｜>{text}<｜tool▁output▁end｜>", results),
        user="<｜User｜>{}<｜Assistant｜>",
        options={"thinking": True},
        opens_thinking=True,
    ),
}


@cache
def policy_tokenizer(name):
    """One of FAMILIES' tokenizers, one token a byte. Its ids fit the tiny models' vocabulary."""
    family = FAMILIES[name]
    tokenizer = tiny_tokenizer(chat_template=(FOLDER / f"{family.template}.jinja").read_text())
    tokenizer.add_tokens(family.special.split(), special_tokens=True)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in family.added.split()])
    tokenizer.eos_token = family.special.split()[0]
    return tokenizer


class Played(NamedTuple):
    prompt_ids: list[int]
    response_ids: list[int]
    mask: list[int]
    turn_ends: list[int]
    prompt_text: str
    response_text: str


def play(name, prompt, turns, tools=None):
    """The tokens of a rollout in which one of FAMILIES wrote the assistant's `turns`.

    A last turn with `reasoning_content` and nothing else is cut off while thinking.
    """
    family, tokenizer = FAMILIES[name], policy_tokenizer(name)
    prompt_text = rendered(tokenizer, prompt, ask=True, tools=tools, **family.options)
    pieces, is_opened = [], family.opens_thinking
    for role, group in groupby(turns, lambda turn: turn["role"]):
        group = list(group)
        if role == "assistant":
            pieces += [(_written(family, turn, is_opened), 1) for turn in group]
            continue
        between = family.results(group) if role == "tool" else family.user.format(group[0]["content"])
        is_opened = family.opens_thinking and (name, role) != ("deepseek", "tool")
        pieces.append((between + family.thought[0] * is_opened, 0))
    ids, mask, turn_ends = [], [], []
    for text, is_own in pieces:
        ids += ids_of(tokenizer, text)
        mask += [is_own] * (len(ids) - len(mask))
        turn_ends += [len(ids) - 1] * is_own
    return Played(ids_of(tokenizer, prompt_text), ids, mask, turn_ends, prompt_text, "".join(t for t, _ in pieces))


def _written(family, turn, is_opened):
    reasoning, content = turn.get("reasoning_content") or "", turn.get("content") or ""
    functions = [call["function"] for call in turn.get("tool_calls") or ()]
    text = ""
    if reasoning or is_opened:
        text = ("" if is_opened else family.thought[0]) + reasoning
        if reasoning and not content and not functions:
            return text
        text += family.thought[1]
    if content or not functions:
        text += family.content.format(content)
    if not functions:
        return text + family.stop
    calls = [family.call(f["name"], json.loads(a) if isinstance(a := f["arguments"], str) else a) for f in functions]
    text += family.before_calls * bool(content) + family.calls.format(family.between_calls.join(calls))
    return text + (family.stop_for_result or family.stop)
