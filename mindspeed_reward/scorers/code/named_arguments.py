"""Cases written as LeetCode shows them: the input `nums = [1, 2], k = 3`, and the output as Python prints it."""

import ast
import re
from typing import Any

_NAMED = re.compile(r"\s*[^\W\d]\w*\s*=(?!=)")
_JSON_NAMES = {"null": None, "true": True, "false": False}
_LINKED_ARGUMENT = re.compile(r"(?:root|head)[12AB]?")
# LeetCodeDataset's output where its own solution failed.
_NO_OUTPUT = re.compile(r"Error: |Execution timed out")


def has_named_arguments(inputs: list[Any]) -> bool:
    return all(isinstance(given, str) and _NAMED.match(given) for given in inputs)


def read_named_cases(inputs: list[str], outputs: list[Any], signature: str) -> tuple[list[dict], list[Any]]:
    """Each case's arguments and expected value. `signature` is the function's, if the row has it. Raises ValueError."""
    usable = [case for case in zip(inputs, outputs, strict=True) if not _NO_OUTPUT.match(str(case[1])[:20])]
    arguments = [_arguments(given) for given, _ in usable]
    if "Node" in signature or any(_LINKED_ARGUMENT.fullmatch(name) for named in arguments for name in named):
        raise ValueError("its lists stand for trees or linked lists, which only assertions can build")
    texts = [output for _, output in usable]
    try:
        values = [_literal(_parsed(text)) if isinstance(text, str) else text for text in texts]
    except ValueError:
        return arguments, texts  # Text is printed without quotes.
    if re.search(r"-> ?str\b", signature) and not all(isinstance(value, str) for value in values):
        return arguments, texts
    if all(value is None for value in values):
        raise ValueError("no case expects a result, so a program that does nothing would pass")
    return arguments, values


def _arguments(text: str) -> dict[str, Any]:
    separated = re.sub(r",?\s*\n(?=\w+ ?=)", ", ", text.strip())
    call = _parsed(f"f({separated})")
    if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError(f"{text[:50]!r} is not a list of named arguments")
    return {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}


def _parsed(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, MemoryError, RecursionError) as error:
        raise ValueError(str(error)) from None


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_JsonNames().visit(node))
    except (TypeError, ValueError):
        raise ValueError(f"{ast.unparse(node)[:50]!r} is not a plain value") from None
