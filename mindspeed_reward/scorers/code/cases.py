"""Reading a row's tests, in the shapes that code data sets give them."""

import base64
import contextlib
import io
import json
import pickle
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mindspeed_reward.scorers.code.named_arguments import has_named_arguments, read_named_cases
from mindspeed_reward.scorers.code.outputs import read_json, same_text, same_value

_SHAPES = (
    'assertions as text or a list of texts, [{"input": ..., "output": ...}], or {"inputs": [...], "outputs": [...]}'
)
_MOST_UNPACKED_BYTES = 1 << 29
_CASE_KINDS = {
    "functional": True,
    "function_call": True,
    "stdin": False,
    "stdin_stdout": False,
    "stdin_to_stdout": False,
}
# The columns beside the tests that data sets fill, and that are read if they are there.
COMPANION_COLUMNS = (
    "entry_point",
    "fn_name",
    "func_name",
    "metadata",
    "starter_code",
    "test_imports",
    "test_setup_code",
)


@dataclass(frozen=True)
class Tests:
    """Either assertions, or inputs with their outputs."""

    assertions: Sequence[str] = ()
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    # The function under test. An input is then its arguments, and an output is what it returns.
    function: str | None = None
    # APPS and TACO put what some functions return in a list of one.
    wrapped: bool = False
    # The language that the column itself names, if it does.
    language: Any = None

    def accepts(self, case: int, output: str) -> bool:
        expected = self.outputs[case]
        if self.function is None:
            return same_text(output, expected)
        try:
            returned = read_json(output, as_decimals=True)
            return same_value(returned, expected) or (self.wrapped and same_value([returned], expected))
        except (ValueError, RecursionError, ArithmeticError):
            return False


def read_tests(column: Any, companions: Mapping[str, Any], prompt: str = "", has_checker: bool = False) -> Tests:
    """Raises ValueError, with the end of a sentence about the column."""
    column, language = _unpacked(column), None
    if isinstance(column, Mapping):
        language = column.get("language")
        # Open-R1 and Skywork-OR1 keep the tests one level down. A Parquet file gives every row every key.
        inner = [column[key] for key in ("test_cases", "assert_case") if column.get(key) is not None]
        column = _unpacked(inner[0]) if inner else column
    tests = _read_shape(column, companions, prompt)
    if tests.inputs and not (tests.function or has_checker or any(text.strip() for text in tests.outputs)):
        raise ValueError("expects no output in any case, so a program that does nothing would pass")
    return replace(tests, language=language)


def _read_shape(column: Any, companions: Mapping[str, Any], prompt: str) -> Tests:
    if isinstance(column, str):
        column = [column] if column.strip() else []
    if isinstance(column, Mapping):
        if "inputs" in column and "outputs" in column:
            return _cases(_plain(column["inputs"]), _plain(column["outputs"]), column.get("fn_name") or None)
        inputs, outputs = _plain(column.get("input")), _plain(column.get("output"))
        if isinstance(inputs, list) and isinstance(outputs, list) and not column.get("fn_name"):  # CodeContests
            return _cases(inputs, outputs, None)
        column = [column]
    if column is None or column == []:
        raise ValueError("has no tests. Give some, or leave such rows out with `when`")
    if isinstance(column, list) and all(isinstance(test, str) for test in column):
        setup = [_plain(companions.get(name)) for name in ("test_imports", "test_setup_code")]  # MBPP
        setup = [line for part in setup for line in (part if isinstance(part, list) else [part])]
        sources = [str(source) for source in (*setup, *column) if isinstance(source, str)]
        return Tests(assertions=sources, function=_identifier(companions.get("entry_point")))
    if isinstance(column, list) and all(
        isinstance(case, Mapping) and {"input", "output"} <= set(case) for case in column
    ):
        function = _function_of(column, companions)
        inputs, outputs = [case["input"] for case in column], [case["output"] for case in column]
        if function and has_named_arguments(inputs):
            return _named_cases(inputs, outputs, function, f"{companions.get('starter_code')}\n{prompt}")
        return _cases(inputs, outputs, function)
    raise ValueError(f"must hold {_SHAPES}")


def _named_cases(inputs: list[str], outputs: list[Any], function: str, question: str) -> Tests:
    signature = re.search(rf"def {function}\(.*", question)
    try:
        arguments, values = read_named_cases(inputs, outputs, signature[0] if signature else "")
        return Tests(inputs=arguments, outputs=_data(values), function=function)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"has cases for {function!r} that cannot be used: {error}") from None


def _unpacked(column: Any) -> Any:
    if isinstance(column, str) and re.fullmatch(r"eJ[A-Za-z0-9+/]{16,}={0,2}", column):
        column = _decompressed(column)
    if isinstance(column, str) and column.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            column = read_json(column)
    return _plain(column)


class _TextUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _decompressed(text: str) -> Any:
    """LiveCodeBench's private tests: JSON text, pickled, compressed and in base 64."""
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_UNPACKED_BYTES)
        return _TextUnpickler(io.BytesIO(pickled)).load()
    except Exception as error:  # A damaged pickle may raise anything.
        raise ValueError(f"looks compressed, but is not pickled text of up to 512 MB: {error}") from None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _identifier(value: Any) -> str | None:
    # LeetCodeDataset's entry points are such as `Solution().twoSum`.
    found = isinstance(value, str) and re.fullmatch(r"(Solution\(\)\.)?[^\W\d]\w*", value.strip())
    return found[0] if found else None


def _function_of(cases: list[Mapping[str, Any]], companions: Mapping[str, Any]) -> str | None:
    """The function that the cases call, or None if they are for standard input."""
    kinds = {str(kind) for case in cases if (kind := case.get("testtype") or case.get("type"))}
    if unknown := kinds - set(_CASE_KINDS):
        raise ValueError(f"has a case of the unknown type {min(unknown)!r}")
    calls = {_CASE_KINDS[kind] for kind in kinds}
    given_names = [_plain(case.get("fn_name")) or None for case in cases]
    if not all(name is None or isinstance(name, str) for name in given_names):
        raise ValueError("must have a name as `fn_name`")
    named = set(given_names)
    if len(calls) > 1 or len(named) > 1:
        raise ValueError("must have cases of one type, and for one function")
    metadata = _unpacked(companions.get("metadata"))
    places = [companions, metadata] if isinstance(metadata, Mapping) else [companions]
    names = [*named, *(place.get(key) for place in places for key in ("func_name", "fn_name"))]
    entry_point = _identifier(companions.get("entry_point")) or ""
    if not calls and ("." in entry_point or (entry_point and has_named_arguments([case["input"] for case in cases]))):
        calls = {True}
    if calls == {True}:
        starter = companions.get("starter_code")
        methods = re.findall(r"^[ \t]*def (?!__)(\w+)", starter, re.MULTILINE) if isinstance(starter, str) else []
        names += [companions.get("entry_point"), *(methods if len(methods) == 1 else ())]
    function = next(filter(None, map(_identifier, names)), None)
    if calls == {True} and function is None:
        raise ValueError("has cases that call a function, and neither `fn_name` nor `metadata.func_name` names it")
    return function.rpartition(".")[2] if function and calls != {False} else None


def _cases(inputs: Any, outputs: Any, function: Any) -> Tests:
    if not (isinstance(inputs, list) and isinstance(outputs, list) and 0 < len(inputs) == len(outputs)):
        raise ValueError("must have as many outputs as inputs, and at least one")
    if function is None:
        return Tests(inputs=[_text(given) for given in inputs], outputs=[_text(output) for output in outputs])
    as_text = all(isinstance(given, str) for given in inputs)
    try:
        if as_text:  # LiveCodeBench: JSON, an argument a line.
            inputs = [[read_json(line) for line in given.split("\n") if line.strip()] for given in inputs]
            outputs = [read_json(output) if isinstance(output, str) else _data(output) for output in outputs]
        else:
            inputs, outputs = _data(inputs), _data(outputs)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"has a case for {function!r} that is not JSON: {error}") from None
    if not isinstance(function, str) or not all(isinstance(given, list) for given in inputs):
        raise ValueError("must have a name as `fn_name`, and then a list of arguments as each input")
    if as_text:
        return Tests(inputs=inputs, outputs=outputs, function=str(function))
    wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    return Tests(inputs=_with_integer_keys(inputs), outputs=outputs, function=str(function), wrapped=wrapped)


def _data(value: Any) -> Any:
    """As JSON would have stored it."""
    value = _plain(value)
    if isinstance(value, list):
        return [_data(item) for item in value]
    if isinstance(value, Mapping):
        return {
            str(key) if isinstance(key, str) else json.dumps(_data(key)): _data(item) for key, item in value.items()
        }
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise ValueError(f"it holds a {type(value).__name__}")


def _with_integer_keys(inputs: list[list[Any]]) -> list[list[Any]]:
    """JSON turned a dictionary's integer keys into text. APPS's harness turns the first argument's back."""
    for arguments in inputs:
        first = arguments[0] if arguments else None
        if isinstance(first, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", key) for key in first):
            arguments[0] = {int(key): value for key, value in first.items()}
    return inputs


def _text(value: Any) -> str:
    lines = _plain(value) if isinstance(_plain(value), list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError("must give each input and output as text, or name the function to call as `fn_name`")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")
