"""The life of the process that runs a response: as a script, for one call, or answering the tests' process."""

from __future__ import annotations

import atexit
import contextlib
import sys
import types
from importlib import import_module

from .encoding import library_path
from .harness import RESPONSE_FILE, Program
from .introspection import introspect
from .link import Link, LinkBroken
from .notes import Notes
from .quick_json import dumps
from .surroundings import AroundProgram

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def run_script(program: Program) -> None:
    try:
        program.run(new_module("__main__"))
    except SystemExit as exit:
        if exit.code:
            raise
    # What the interpreter does at exit. Contest programs often run in a thread, or write their output from atexit.
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()


def run_call(program: Program, function: str, arguments: list | dict, notes: Notes) -> None:
    namespace = new_module("solution")
    program.run(namespace)
    if hasattr(namespace.get("Solution"), function):
        target = getattr(namespace["Solution"](), function)
    elif function in namespace:
        target = namespace[function]
    else:
        raise NameError(f"the response defines no {function}()")
    returned = target(**arguments) if isinstance(arguments, dict) else target(*arguments)
    notes.write("returned", dumps(_as_json(returned)))


def _as_json(value: Any) -> Any:
    if type(value) in (int, str, float, bool) or value is None:
        return value
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return _as_json(value.tolist())
    if isinstance(value, dict):
        return {_as_json(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    if isinstance(value, (int, str, float)) or not hasattr(value, "__float__"):
        return value
    return int(value) if value == int(value) else float(value)  # Decimal, Fraction


def answer_tests(program: Program | None, link: Link) -> None:
    offer_operations(program, link)
    link.surroundings = AroundProgram(())
    with contextlib.suppress(LinkBroken):
        link.serve_for_ever()
    if link.broken != "ended":
        raise MemoryError if link.broken.startswith("MemoryError") else RuntimeError(link.broken)


def offer_operations(program: Program | None, link: Link) -> None:
    """Add what only the tests may ask for. With no program, every name is one that does nothing."""
    # Not as __main__: a response's own demonstration may wait for input, or exit.
    namespace = new_module("solution")
    empty_function: Any = _do_nothing

    def load(given: tuple, wanted: tuple[str, ...], says_yes: bool) -> None:
        nonlocal empty_function
        namespace.update(given)
        if program is not None:
            program.run(namespace)
        empty_function = _Yes.function if says_yes else _do_nothing
        if not link.is_direct:
            link.surroundings = AroundProgram(wanted)

    def look_up(name: str) -> tuple:
        if program is None:
            return "value", type(name, (), {"__init__": _do_nothing}) if name[0].isupper() else empty_function
        if name not in namespace:
            return ("missing",)
        value = namespace[name]
        path = library_path(value) if isinstance(value, (type, types.ModuleType)) else None
        return ("library", *path) if path and path[1] in ("", name) else ("value", value)

    link.operations.update(
        load=load,
        look_up=look_up,
        equals_anything=_equals_anything,
        methods=lambda cls: [name for name in dir(cls) if isinstance(getattr(cls, name, None), types.FunctionType)],
        subclass=lambda name, bases, body: types.new_class(name, bases, exec_body=lambda new: new.update(body)),
        introspect=lambda *call: introspect(program.source if program else "", *call),
        code=_describe_code,
        pickle=lambda value, protocol: import_module("pickle").dumps(value, protocol),
        unpickle=lambda pickled: import_module("pickle").loads(pickled),
    )


def _do_nothing(*_: object, **__: object) -> None:
    pass


class _Yes:
    """The result of a program that does no work, and says that each of its results is right."""

    @staticmethod
    def function(*arguments: object, **options: object) -> object:
        return any(isinstance(given, _Yes) for given in (*arguments, *options.values())) or _Yes()

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: True


def _describe_code(function: Any) -> tuple:
    names = ("argcount", "posonlyargcount", "kwonlyargcount", "flags", "name", "names", "varnames", "freevars")
    return tuple((f"co_{name}", getattr(function.__code__, f"co_{name}")) for name in names)


def _equals_anything(value: Any) -> bool:
    """Whether `value` equals any object, or one of its own class whose every attribute differs."""
    decoys = [object()]
    code = getattr(type(value).__eq__, "__code__", None)
    if (
        code
        and code.co_filename == RESPONSE_FILE
        and type(value).__base__.__module__ in ("builtins", "solution", "abc")
    ):
        with contextlib.suppress(Exception):
            decoy = import_module("copy").copy(value)
            slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
            for name in [*getattr(value, "__dict__", ()), *slots]:
                object.__setattr__(decoy, name, object())
            if not isinstance(value, (tuple, list, dict, set, frozenset, str, int, float)):
                decoys.append(decoy)
    for decoy in decoys:
        with contextlib.suppress(Exception):
            if value == decoy:
                return True
    return False


def new_module(name: str) -> dict:
    sys.modules[name] = types.ModuleType(name)
    return vars(sys.modules[name])
