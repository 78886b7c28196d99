"""Calls Reasoning Gym's scoring functions. This file's text is sent to a sandbox, and runs only there."""

import ast
import builtins
import contextlib
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

_ARITHMETIC = {name: getattr(builtins, name) for name in ("abs", "max", "min", "pow", "round")}
_PLAIN_NODES: tuple[type, ...] = (ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load, ast.Call)
_PLAIN_NODES += (ast.keyword, ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop)
_PLOTTING = "matplotlib matplotlib.pyplot matplotlib.animation matplotlib.collections mpl_toolkits.mplot3d"
# These compare with a grid of tuples, which a file stores as lists.
_GRID_TASKS = ("arc_agi", "rearc")
_SYMPY_ATOMS = ("Symbol", "Function", "Float", "Integer", "Rational")

_functions: dict[str, Callable[[str, dict], float]] = {}
_missing_keys: list[str] = []


def prepare(tasks: list[str]) -> None:
    """Import the library once for a batch of rows."""
    # Only its pictures need these, and a new sandbox would spend seconds on listing fonts.
    for name in _PLOTTING.split():
        sys.modules[name] = ModuleType(name)
    vars(sys.modules["mpl_toolkits.mplot3d"])["Axes3D"] = None
    library = import_module("reasoning_gym")
    for name, module in list(sys.modules.items()):
        if name.startswith("reasoning_gym.") or name == "sympy.parsing.sympy_parser":
            vars(module)["eval"] = _evaluate_plainly
    for task in tasks:
        with contextlib.suppress(ValueError, AssertionError):  # An unknown task fails only its own rows.
            _functions[task] = library.get_score_answer_fn(task)


def score(task: str, answer: str, entry: dict) -> float | str:
    """The library's score for an answer, or else why the row cannot be scored."""
    if task not in _functions:
        return f"Reasoning Gym has no task named {task[:100]!r}"
    entry = _Watched(entry, metadata=_Watched(entry["metadata"]))
    if entry["answer"] is None:  # A task that compares with it would give every answer 0.
        del entry["answer"]
    if task in _GRID_TASKS and "output" in entry["metadata"]:
        entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
    try:
        value = float(_functions[task](answer, entry))
    except Exception:  # Several tasks raise on a malformed answer.
        value = 0.0
    return f"the task {task} needs the entry's {_missing_keys[0]!r}, which the row lacks" if _missing_keys else value


class _Watched(dict):
    """Notes the keys that it lacks, as most tasks catch the KeyError and give 0."""

    def __missing__(self, key: str) -> None:
        _missing_keys.append(key)
        raise KeyError(key)


def _evaluate_plainly(source: str, names: dict | None = None, local_names: dict | None = None) -> Any:
    """`eval` for data and formulas alone. With the real one, an answer could read the gold or write its own score."""
    tree = ast.parse(source.strip(), mode="eval")
    for node in ast.walk(tree):
        is_builtin = isinstance(node, ast.Name) and (node.id in vars(builtins) or node.id.startswith("_"))
        if not isinstance(node, _PLAIN_NODES) or (is_builtin and node.id not in _ARITHMETIC):  # type: ignore[attr-defined]
            raise ValueError("the answer is code")
    if names is not None:  # SymPy has functions that run text as code.
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        atoms = [part for call in calls if getattr(call.func, "id", "") in _SYMPY_ATOMS for part in call.args]
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes)):
                text = repr(node.value)[1:-1]
                if node not in atoms or not all(letter.isalnum() or letter in "_.+-" for letter in text):
                    raise ValueError("the answer is code")
    return eval(compile(tree, "<answer>", "eval"), {**(names or {}), "__builtins__": _ARITHMETIC}, local_names)
