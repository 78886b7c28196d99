"""Reads the text of tests before any of it runs: its steps, which of them are tests, and what it needs."""

from __future__ import annotations

import ast
import builtins
import sys
from collections import namedtuple
from importlib import import_module
from importlib.machinery import PathFinder

from .notes import TESTS_FILE

# The functions that the tests' code is made to call: where it catches a failure, and on each side of a comparison.
CAUGHT, SEEN = "__caught__", "__seen__"
# `defines` is the name of a function or a class.
Step = namedtuple("Step", "code is_test defines")

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_WIDE_ERRORS = {"BaseException", "Exception", "AssertionError"}
_SURE_FAILURES = ("assert False", "assert 0", "self.fail(", "pytest.fail(")
_CHECKING_CALLS = ("assert", "raises", "fail", "warns")


class Plan:
    """The steps of a row's tests. Raises SyntaxError or ValueError for tests that cannot judge a response.

    `entry_point` names the function under test, and `preamble` has the prompt's statements. Either may be empty.
    """

    def __init__(self, sources: list[str], entry_point: str, preamble: list[ast.stmt]) -> None:
        statements = _top_level(ast.parse("\n".join(sources), TESTS_FILE).body)
        self.nodes = [node for statement in statements for node in ast.walk(statement)]
        self.used = {node.id for node in self.nodes if isinstance(node, ast.Name)}
        defined = {statement.name for statement in statements if isinstance(statement, _DEFINITIONS)}
        additions = _helpers(preamble, {*defined, entry_point}, self.used) if entry_point else []
        early = [*additions, *filter(_is_record, statements)]
        statements = [*additions, *statements]
        if entry_point and "check" in defined - self.used:  # HumanEval's harness makes this call.
            additions += ast.parse(f"check({entry_point})").body
            statements.append(additions[-1])
        self.nodes += [node for statement in additions for node in ast.walk(statement)]
        self.imports = _imports(self.nodes)
        self.has_definitions = bool(defined) or any(isinstance(node, ast.ImportFrom) for node in statements)

        checking = _checking_names(statements)
        for node in self.nodes:
            if isinstance(node, ast.Try):
                _report_caught_failures(node, checking)
        # These run before the program, which is given what they define: the prompt's helpers, and a list's node.
        self.early_steps = [_step(statement, checking) for statement in early]
        self.steps = [_step(statement, checking) for statement in statements if statement not in early]
        # Until a framework has collected them, this is our best count of its tests.
        self.uncalled = sum(self._uncalled_tests(statement) for statement in statements)
        has_cases = "TestCase" in "".join(sources)
        if not (any(step.is_test for step in self.steps) or (checking and (self.uncalled or has_cases))):
            raise ValueError(
                "they run no assertion. If they define a function such as check(), they must call it too, or the row "
                "must have an `entry_point`"
            )
        self.may_hide_failures = any(_hides_failures(node) for node in self.nodes)
        self.only_asks_yes_or_no = _only_asks_yes_or_no(self.nodes)
        _require_imports(self.nodes)

    def _uncalled_tests(self, statement: ast.stmt) -> int:
        if isinstance(statement, ast.ClassDef):
            return sum(isinstance(node, _FUNCTIONS) and node.name.startswith("test") for node in statement.body)
        return isinstance(statement, _FUNCTIONS) and statement.name[:4] == "test" and statement.name not in self.used


def _step(statement: ast.stmt, checking: set[str]) -> Step:
    code = _compile_with_sides_seen(statement)
    if isinstance(statement, _DEFINITIONS):
        return Step(code, False, statement.name)
    return Step(code, _checks(statement, checking), None)


def _compile_with_sides_seen(statement: ast.stmt) -> object:
    """Compile a statement so that the two sides of each asserted comparison can be shown if it fails."""
    asserts = [node for node in ast.walk(statement) if isinstance(node, ast.Assert)]
    compared = [(node, node.test) for node in asserts if isinstance(node.test, ast.Compare) and len(node.test.ops) == 1]
    for node, test in compared:
        left, right = _seen(test.left, node.lineno, 0), _seen(test.comparators[0], node.lineno, 1)
        node.test = ast.copy_location(ast.Compare(left, test.ops, [right]), test)
    try:
        return compile(ast.Module([statement], []), TESTS_FILE, "exec", dont_inherit=True)
    finally:
        for node, test in compared:
            node.test = test


def _seen(value: ast.expr, line: int, side: int) -> ast.expr:
    """`value`, passed through the function that remembers it."""
    place: dict = {"lineno": line, "col_offset": 0}
    arguments = [ast.Constant(line, **place), ast.Constant(side, **place), value]
    return ast.Call(ast.Name(SEEN, ast.Load(), **place), arguments, [], **place)


def _only_asks_yes_or_no(nodes: list[ast.AST]) -> bool:
    """Whether every check is that a call gives True."""
    checks = [node.test for node in nodes if isinstance(node, ast.Assert)]
    for node in nodes:
        if isinstance(node, ast.Call) and _last_name(node.func).startswith(_CHECKING_CALLS):
            if _last_name(node.func) != "assertTrue" or not node.args:
                return False
            checks.append(node.args[0])
    for check in checks:
        is_compared = isinstance(check, ast.Compare) and getattr(check.comparators[0], "value", None) is True
        if not isinstance(check.left if is_compared else check, ast.Call):  # type: ignore[attr-defined]
            return False
    return bool(checks)


def _top_level(body: list[ast.stmt]) -> list[ast.stmt]:
    statements: list[ast.stmt] = []
    for statement in body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            statements += _top_level(statement.body)
        else:
            statements.append(statement)
    return statements


def _helpers(preamble: list[ast.stmt], left_out: set[str], used: set[str]) -> list[ast.stmt]:
    """What the prompt's code defines besides. Tests check with these, and a response's copy could say anything."""
    helpers = [n for n in preamble if (isinstance(n, _FUNCTIONS) or _is_record(n)) and n.name not in left_out]  # type: ignore[attr-defined]
    wanted = used | {node.id for helper in helpers for node in ast.walk(helper) if isinstance(node, ast.Name)}
    wanted -= {*left_out, *vars(builtins)}
    statements = []
    for node in preamble:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            # As it stands, `from operator import *` would hide the `add` that a response was asked to write.
            names = sorted(wanted.intersection(_public_names(node.module or "")))
            statements += ast.parse(f"from {node.module} import {', '.join(names)}").body if names else []
        elif node in helpers or _bound_by(node) & wanted:
            statements.append(node)
    return statements


def _public_names(name: str) -> list[str]:
    try:
        module = import_module(name)
    except (ImportError, ValueError):
        return []
    return getattr(module, "__all__", None) or dir(module)


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    return {_last_name(target) for target in getattr(statement, "targets", ())}


def _report_caught_failures(node: ast.Try, checking: set[str]) -> None:
    """`except Exception: print("failed")` around an assertion would pass every response."""
    if not any(_checks(statement, checking) for statement in node.body):
        return
    last = node.body[-1]
    awaits_error = isinstance(last, ast.Raise) or ast.unparse(last).startswith(_SURE_FAILURES)
    for handler in node.handlers:
        is_wide = handler.type is None or not _WIDE_ERRORS.isdisjoint(map(_last_name, ast.walk(handler.type)))
        if is_wide and not any(_checks(statement, checking) for statement in handler.body):
            report = ast.parse(f"{CAUGHT}({awaits_error})").body[0]
            handler.body.insert(0, ast.increment_lineno(report, handler.lineno - 1))


def _checking_names(statements: list[ast.stmt]) -> set[str]:
    """The functions that assert something, and (with a mark, as to name one is not to run it) the classes."""
    definitions = [statement for statement in statements if isinstance(statement, _DEFINITIONS)]
    names: set[str] = set()
    while found := [definition for definition in definitions if _checks(definition, names)]:
        for definition in found:
            is_case = isinstance(definition, ast.ClassDef) and bool(definition.bases)
            names.add(f"class {definition.name}" if is_case else definition.name)
            definitions.remove(definition)
    return names


def _checks(statement: ast.AST, checking: set[str]) -> bool:
    """Whether a statement asserts something, itself or through a function of the tests."""
    for node in ast.walk(statement):
        if isinstance(node, (ast.Assert, ast.Raise)) or (isinstance(node, ast.Name) and node.id in checking):
            return True
        if isinstance(node, ast.Call) and _last_name(node.func).startswith(_CHECKING_CALLS):
            return True
    return False


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _hides_failures(node: ast.AST) -> bool:
    if isinstance(node, ast.Try):
        return not all(any(isinstance(part, ast.Raise) for part in handler.body) for handler in node.handlers)
    if isinstance(node, ast.Assert):  # `assert (condition, "message")`
        return isinstance(node.test, ast.Tuple)
    return isinstance(node, ast.Call) and _last_name(node.func) == "suppress"


def _is_record(statement: ast.stmt) -> bool:
    return (
        isinstance(statement, ast.ClassDef)
        and not (statement.bases or statement.decorator_list)
        and all(isinstance(node, (ast.FunctionDef, ast.Expr)) for node in statement.body)
        and all(node.name.startswith("__") for node in statement.body if isinstance(node, ast.FunctionDef))
    )


def _imports(nodes: list[ast.AST]) -> set[str]:
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    return {name.partition(".")[0] for name in names}


def _require_imports(nodes: list[ast.AST]) -> None:
    optional = {id(inner) for node in nodes if isinstance(node, (ast.Try, ast.If)) for inner in ast.walk(node)}
    for name in sorted(_imports([node for node in nodes if id(node) not in optional]) - {"solution"}):
        if not is_installed(name):
            raise ValueError(f"they import {name!r}, which is not installed. The response's module is `solution`")


def is_installed(name: str) -> bool:
    if name in sys.modules or name in sys.builtin_module_names or PathFinder.find_spec(name):
        return True
    return any(finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
