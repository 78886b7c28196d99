"""The formulas of `only_if` and `reward`: arithmetic and logic over scorers' names, which simpleeval evaluates."""

import ast
import math
import operator
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from simpleeval import SimpleEval

from mindspeed_reward.errors import ConfigError

_MAX_CHARACTERS = 1000
_ALLOWED = "numbers, scorers' names, arithmetic, comparisons, and, or, not, `a if c else b`, min, max and abs"


class FormulaError(Exception):
    """A formula has no value for one row. The message becomes that row's error."""


def _unless_null(function: Callable[..., Any], result: Any = None) -> Callable[..., Any]:
    return lambda *values: result if None in values else function(*map(float, values))


_ARITHMETIC: dict[Any, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg, ast.UAdd: operator.pos},
    ast.Pow: math.pow,  # which raises where `**` would give a complex number
}
_COMPARISONS: dict[Any, Any] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt},
    **{ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_OPERATORS: dict[Any, Any] = {
    **{kind: _unless_null(function) for kind, function in _ARITHMETIC.items()},
    **{kind: _unless_null(function, False) for kind, function in _COMPARISONS.items()},
    ast.Not: operator.not_,
}
_FUNCTIONS = {"min": _unless_null(min), "max": _unless_null(max), "abs": _unless_null(abs)}
_STRUCTURE = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.IfExp, ast.Name, ast.Load)


class Formula:
    """Arithmetic on a null gives a null, and a comparison with one is false. Any thread may use it."""

    def __init__(self, text: str) -> None:
        self._text = " ".join(text.split())
        if len(self._text) > _MAX_CHARACTERS:
            raise ConfigError(f"is longer than the limit of {_MAX_CHARACTERS:,} characters")
        try:
            self._tree = ast.parse(self._text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ConfigError(f"is not a formula ({getattr(error, 'msg', error)}). It may have {_ALLOWED}") from None
        nodes = list(ast.walk(self._tree))
        if wrong := next((node for node in nodes if not _is_allowed(node)), None):
            shown = ast.unparse(wrong) or type(wrong).__name__
            raise ConfigError(f"cannot have `{shown}`. A formula may have {_ALLOWED}")
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        self.names = list(dict.fromkeys(n.id for n in nodes if isinstance(n, ast.Name) and id(n) not in called))
        self._lock = threading.Lock()
        self._evaluator = SimpleEval(_OPERATORS, _FUNCTIONS)

    def evaluate(self, values: Mapping[str, float | None]) -> float | None:
        try:
            with self._lock:
                self._evaluator.names = values
                value = self._evaluator.eval(self._text, self._tree)
            if value is None or math.isfinite(value):
                return None if value is None else float(value)
            cause = f"it comes to {value}"
        except (ArithmeticError, ValueError, RecursionError) as error:
            cause = str(error)
        given = ", ".join(f"{name} = {values[name]}" for name in self.names)
        raise FormulaError(f"`{self._text}` has no value for {given} ({cause})")

    def is_false_given(self, known: Mapping[str, float | None]) -> bool:
        """Whether these scores make the formula false, whatever the others are. In doubt, it says no."""
        if isinstance(self._tree, ast.BoolOp):
            verdicts = [formula(ast.unparse(part)).is_false_given(known) for part in self._tree.values]
            return any(verdicts) if isinstance(self._tree.op, ast.And) else all(verdicts)
        try:
            return set(self.names) <= set(known) and not self.evaluate(known)
        except FormulaError:
            return False


@lru_cache(maxsize=256)
def formula(text: str) -> Formula:
    return Formula(text)


def _is_allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    if isinstance(node, ast.Call):
        name = getattr(node.func, "id", None)
        count = len(node.args)
        return name in _FUNCTIONS and not node.keywords and (count == 1 if name == "abs" else count > 1)
    return isinstance(node, _STRUCTURE) or type(node) in _OPERATORS
