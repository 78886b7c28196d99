"""Tool calls that are written in a response's text, in the forms that chat templates ask for."""

import ast
import re
import warnings
from typing import Any

from mindspeed_reward.messages import ToolCall, Untyped
from mindspeed_reward.rows.strict_json import DECODER, load_json

# An attempt at a call counts as one, and matches nothing.
UNREADABLE = ToolCall("", None)

_LONGEST_PYTHON = 100_000
_OPENERS = re.compile(
    r"<\|(?:python_tag|python_start|tool_call_start|tool_calls?|START_ACTION|plugin)\|>|\[TOOL_CALLS\]|functools(?=\[\{)"
)
_CLOSERS = re.compile(r"<\|(?:python_end|tool_call_end|/tool_calls?|END_ACTION|action_end)\|>")
# Families and prompts spell the tag around a call in many ways, such as `<TOOLCALL>` and `<minimax:tool_call>`.
_CALL_TAG = re.compile(r"<(/?)(?:\w{1,20}[:_]|｜DSML｜ ?)?(?:(?:tool|function)[_-]?calls?|calls)>", re.IGNORECASE)
_INVOKE = re.compile(r"<([\w:｜ ]{0,20})invoke name=")
_OTHER_FORMS = re.compile(r"tool▁call|<\|tool_call|\bto=functions\.|<invoke |invoke name=")
_FENCED = re.compile(r"\A```\w{0,10}|```\Z")
_BETWEEN_VALUES = re.compile(r"[\s;,]*")
_LOOKS_LIKE_JSON_CALL = re.compile(r"\[?\s{0,20}\{\s{0,20}\"(?:name|type|function|tool_name|tool_call_id)\"")
_LOOKS_LIKE_PYTHON_CALL = re.compile(r"\[\s{0,20}[\w.]{1,200}\(|[\w.]{1,200}\((?:\)\Z|\w{1,200} ?=)")


def written_calls(text: str) -> list[ToolCall]:
    """Every call in a text that no parser has read. One that cannot be read is `UNREADABLE`."""
    if "<tool_call>" not in text:
        text = _CALL_TAG.sub(r"<\1tool_call>", text)
    before, *blocks = text.split("<tool_call>")
    calls = _untagged(before)
    for block in blocks:
        body, closed, after = block.partition("</tool_call>")
        # Hermes' parser lets the last closing tag go, as it is often the stop string.
        is_cut_off = not closed and "<arg_key>" in body and not body.rstrip().endswith("</arg_value>")
        calls += [UNREADABLE] if is_cut_off else _tagged(body.strip()) or [UNREADABLE]
        calls += _untagged(after)
    return calls


def python_calls(text: str) -> list[ToolCall]:
    """`[get_weather(city="Oslo"), get_time()]`, which is parsed and never run."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of a backslash that escapes nothing.
            body = ast.parse(text[:_LONGEST_PYTHON].strip(), mode="eval").body
        return [_python_call(node) for node in (body.elts if isinstance(body, ast.List | ast.Tuple) else [body])]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return [UNREADABLE]


def as_call(value: Any) -> ToolCall:
    """From `{"name": ..., "arguments": ...}`, with Llama's `parameters` or inside OpenAI's `function`."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if isinstance(value, dict) and "tool_name" in value:  # Cohere's
        value = {"name": value["tool_name"], **value}
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return UNREADABLE
    given = [value[key] for key in ("arguments", "parameters", "args", "kwargs") if value.get(key) not in (None, "")]
    try:
        arguments = (load_json(given[0]) if isinstance(given[0], str) else given[0]) if given else {}
    except ValueError:
        return UNREADABLE
    return ToolCall(value["name"], arguments) if isinstance(arguments, dict) and len(given) <= 1 else UNREADABLE


def _tagged(body: str) -> list[ToolCall]:
    if body.startswith("<function="):
        return _functions(body)
    if invoke := _INVOKE.match(body):
        return _invocations(body, invoke[1])
    if _LOOKS_LIKE_PYTHON_CALL.match(body):  # OLMo writes one on each line
        calls = python_calls(body)
        return python_calls(",".join(body.splitlines())) if calls == [UNREADABLE] else calls
    name, found, rest = body.partition("<arg_key>")
    if found or re.fullmatch(r"[\w.-]+", body):  # GLM
        pairs = [piece.partition("</arg_key>") for piece in rest.split("<arg_key>") if found]
        values = [
            (key, value.strip().removeprefix("<arg_value>").removesuffix("</arg_value>")) for key, _, value in pairs
        ]
        return [_with_untyped(name, values)]
    return _json_calls(body)


def _untagged(text: str) -> list[ToolCall]:
    if "<function=" in text:
        return _functions(text)
    first, *announced = (_CLOSERS.split(piece)[0].strip() for piece in _OPENERS.split(text))
    calls = [call for piece in announced for call in _bare(piece) or [UNREADABLE]]
    return _bare(first) + calls + [UNREADABLE] * bool(not announced and _OTHER_FORMS.search(text))


def _bare(text: str) -> list[ToolCall]:
    """Llama writes its calls with nothing around them, so they count only where they are all of the text."""
    text = _FENCED.sub("", text).strip()
    if _LOOKS_LIKE_JSON_CALL.match(text) or text.startswith(('{"arguments"', '{"parameters"')):
        return _json_calls(text) if re.search(r'"(?:arguments|parameters)"', text) else []
    if mistral := re.match(r"([\w.-]{1,200})\[ARGS\]", text):
        return [as_call({"name": mistral[1], "arguments": text[mistral.end() :]})]
    return python_calls(text) if _LOOKS_LIKE_PYTHON_CALL.match(text) else []


def _json_calls(text: str) -> list[ToolCall]:
    calls: list[ToolCall] = []
    position = 0
    while position < len(text):
        try:
            value, position = DECODER.raw_decode(text, position)
        except (ValueError, RecursionError):
            return [*calls, UNREADABLE]
        calls += map(as_call, value if isinstance(value, list) else [value])
        position = gap.end() if (gap := _BETWEEN_VALUES.match(text, position)) else position
    return calls


def _functions(text: str) -> list[ToolCall]:
    """`<function=name>`, around Qwen's `<parameter=key>` tags or around Llama's JSON."""
    calls = []
    for piece in text.split("<function=")[1:]:
        content, closed, _ = piece.partition("</function>")
        name, _, body = content.partition(">")
        opening, *parameters = body.split("<parameter=")
        if not closed or (parameters and opening.strip()) or not all("</parameter>" in part for part in parameters):
            calls.append(UNREADABLE)
        elif parameters:
            pairs = [part.rpartition("</parameter>")[0].partition(">") for part in parameters]
            calls.append(
                _with_untyped(name, [(key, value.removeprefix("\n").removesuffix("\n")) for key, _, value in pairs])
            )
        else:
            calls.append(as_call({"name": name.strip(), "arguments": body.strip()}))
    return calls


def _invocations(text: str, namespace: str) -> list[ToolCall]:
    """`<invoke name="...">`, around `<parameter name="...">` tags."""
    calls = []
    for piece in text.split(f'<{namespace}invoke name="')[1:]:
        content, closed, _ = piece.partition(f"</{namespace}invoke>")
        head, *parameters = content.split(f'<{namespace}parameter name="')
        values = [part.partition(">")[2].rpartition(f"</{namespace}parameter>") for part in parameters]
        pairs = [(part.partition('"')[0], value[0]) for part, value in zip(parameters, values, strict=True)]
        is_whole = closed and all(value[1] for value in values)
        calls.append(_with_untyped(head.partition('"')[0], pairs) if is_whole else UNREADABLE)
    return calls


def _with_untyped(name: str, pairs: list[tuple[str, str]]) -> ToolCall:
    arguments = {key.strip(): Untyped(value) for key, value in pairs}
    return ToolCall(name.strip(), arguments) if len(arguments) == len(pairs) else UNREADABLE


def _python_call(node: ast.expr) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args:
        return UNREADABLE
    arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
    # Llama calls its built-in tools as `brave_search.call(...)`.
    name = ast.unparse(node.func)
    name = name.removesuffix(".call") if name in ("brave_search.call", "wolfram_alpha.call") else name
    return ToolCall(name, arguments) if len(arguments) == len(node.keywords) else UNREADABLE
