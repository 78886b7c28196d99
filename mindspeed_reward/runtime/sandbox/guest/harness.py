"""What the APPS and LiveCodeBench harnesses give a program unasked, and importing its libraries once for all cases."""

from __future__ import annotations

import _symtable
import ast
import builtins
import contextlib
import resource
import sys
import time
from importlib import import_module
from types import CodeType

RESPONSE_FILE = "<response>"
_RECURSION_LIMIT = 50_000
_PRELOAD_SECONDS = 5
# Every public name of these is given, from the first that has it, and so are the modules themselves.
_OPENED = "collections typing json sys io operator functools itertools statistics random math copy bisect heapq"
_OPENED += " datetime re string"
_MODULES = {name: name for name in (*_OPENED.split(), "time", "fractions")} | {"np": "numpy"}
# Importing these has no effect but its cost. The supervisor imports nothing else on a response's word.
_PRELOADED = {*_MODULES.values(), "dataclasses", "decimal", "enum", "queue", "threading"}
_PRELOADED |= {"matplotlib", "networkx", "pandas", "scipy", "sklearn", "sortedcontainers", "sympy"}


class Program:
    """A response, compiled. The supervisor makes it, so that every case starts with its imports done.

    `preamble` has the prompt's imports, constants and helpers. The response need not repeat them.
    """

    def __init__(self, source: str, preamble: list[ast.stmt], is_script: bool) -> None:
        self.source = source
        self._preamble = preamble
        self._undefined: set[str] = set()
        self._code: CodeType | Exception
        self._given: dict[str, str] = {}
        try:
            tree = ast.parse(source, RESPONSE_FILE)
            try:
                self._code = compile(tree, RESPONSE_FILE, "exec", dont_inherit=True)
            except SyntaxError:
                if not is_script:
                    raise
                source = _as_function(tree)
                self._code = compile(source, RESPONSE_FILE, "exec", dont_inherit=True)
            self._undefined = _undefined_names(source)
            self._given = _modules_of(self._undefined)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self._code = error
        else:
            used_preamble = ast.Module(preamble if self._undefined else [], [])
            _preload([*_imported(tree), *_imported(used_preamble), *self._given.values()])

    def run(self, namespace: dict) -> None:
        if isinstance(self._code, Exception):
            raise self._code
        # As built-ins, so that `operator.add` is never taken for the `add` that a response was asked to write.
        for name, module in self._given.items():
            with contextlib.suppress(ImportError):
                found = import_module(module)
                setattr(builtins, name, found if name in _MODULES else getattr(found, name))
        if self._undefined and self._preamble:
            vars(builtins).update(self._names_from_prompt())
        exec(self._code, namespace)

    def _names_from_prompt(self) -> dict[str, object]:
        defined: dict[str, object] = {"__name__": "solution"}
        for statement in self._preamble:
            with contextlib.suppress(Exception):  # The program will meet a NameError, if it needs this one.
                exec(compile(ast.Module([statement], []), "<prompt>", "exec", dont_inherit=True), defined)
        return {name: defined[name] for name in self._undefined if name in defined}


def read_preamble(code: str) -> list[ast.stmt]:
    """The imports, constants and finished definitions in a prompt's code, whose last definition may break off."""
    for text in (code, code.rpartition("\ndef ")[0], code.rpartition("\nclass ")[0]):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            if statements := ast.parse(text).body:
                return list(filter(_is_given, statements))
    return []


def _is_given(statement: ast.stmt) -> bool:
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):  # One that is only a docstring is the task.
        return not isinstance(statement.body[-1], (ast.Expr, ast.Pass))
    if isinstance(statement, ast.Assign):  # An example such as `result = solve(3)` must not run.
        calls = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
        return all(getattr(function, "id", "") in ("float", "int", "TypeVar") for function in calls)
    if isinstance(statement, ast.ImportFrom):
        return statement.module != "__future__"
    return isinstance(statement, (ast.Import, ast.ClassDef))


def lift_interpreter_limits(stack_bytes: int) -> None:
    sys.setrecursionlimit(_RECURSION_LIMIT)
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    most = resource.getrlimit(resource.RLIMIT_STACK)[1]
    # Not unlimited: it is also the size of each thread's stack in any interpreter that the program starts.
    resource.setrlimit(resource.RLIMIT_STACK, (stack_bytes if most < 0 else min(most, stack_bytes), most))


def _as_function(tree: ast.Module) -> str:
    """Both harnesses run a script as a function's body, so their data sets' programs use `return` and `nonlocal`."""
    wrapper = ast.parse("def __script__(): pass\n__script__()")
    imports = [statement for statement in tree.body if isinstance(statement, (ast.Import, ast.ImportFrom))]
    wrapper.body[0].body = [statement for statement in tree.body if statement not in imports]  # type: ignore[attr-defined]
    return ast.unparse(ast.Module([*imports, *wrapper.body], []))


def _undefined_names(source: str) -> set[str]:
    module = _symtable.symtable(source, RESPONSE_FILE, "exec")  # `symtable` wraps this, and is slow to import.
    names, tables = set(), [module]
    for table in tables:
        tables += table.children
        for name, flags in table.symbols.items():
            scope = flags >> _symtable.SCOPE_OFF & _symtable.SCOPE_MASK
            if flags & _symtable.USE and (table is module or scope == _symtable.GLOBAL_IMPLICIT):
                names.add(name)
    defined = {name for name, flags in module.symbols.items() if flags & _symtable.DEF_IMPORT}
    defined |= {child.name for child in module.children}
    return {name for name in names - defined - set(vars(builtins)) if not name.startswith("_")}


def _modules_of(names: set[str]) -> dict[str, str]:
    given = {name: _MODULES[name] for name in names if name in _MODULES}
    for module in _OPENED.split():
        if missing := names - set(given):
            public = getattr(import_module(module), "__all__", None) or dir(sys.modules[module])
            given.update(dict.fromkeys(missing.intersection(public), module))
    return given


def _imported(tree: ast.Module) -> list[str]:
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return modules


def _preload(modules: list[str]) -> None:
    deadline = time.process_time() + _PRELOAD_SECONDS
    for module in modules:
        parts = module.split(".")
        is_library = parts[0] in _PRELOADED and not any(part.startswith(("_", "test", "conftest")) for part in parts)
        if is_library and time.process_time() < deadline:
            with contextlib.suppress(Exception, SystemExit):  # The program will meet the same error.
                import_module(module)
