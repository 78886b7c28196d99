"""Lets tests look at the program's objects with `inspect`, `dataclasses`, `typing` and the like.

These functions need the real object. Given a handle, each is called in the program's process instead.
"""

from __future__ import annotations

import sys
from importlib import import_module

from . import handles
from .harness import RESPONSE_FILE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FUNCTIONS = {
    "asyncio": "iscoroutinefunction",
    "dataclasses": "asdict astuple fields is_dataclass replace",
    "inspect": "getclosurevars getdoc getfullargspec getgeneratorstate getmembers getsource getsourcelines isabstract "
    "isasyncgenfunction iscoroutinefunction isgeneratorfunction",
    "sys": "getsizeof",
    "typing": "get_type_hints",
}


def forward_introspection(tests: str) -> None:
    """Replace the functions that the text of the tests mentions, in the tests' process."""
    for module, names in _FUNCTIONS.items():
        for name in names.split():
            if module in tests and name in tests:
                _forward(import_module(module), name)


def _forward(module: Any, name: str) -> None:
    original = getattr(module, name)

    def forwarded(subject: Any, /, *arguments: Any, **options: Any) -> Any:
        if not handles.is_remote(subject):
            return original(subject, *arguments, **options)
        return handles.link.ask("introspect", module.__name__, name, (subject, *arguments), tuple(options.items()))

    setattr(module, name, forwarded)


def introspect(source: str, module: str, name: str, arguments: tuple, options: tuple) -> Any:
    """Make a forwarded call, in the program's process."""
    if name.startswith("getsource"):
        lines = f"{source}\n".splitlines(keepends=True)
        import_module("linecache").cache[RESPONSE_FILE] = (len(source), None, lines, RESPONSE_FILE)
        vars(sys.modules["solution"]).setdefault("__file__", RESPONSE_FILE)
    return getattr(import_module(module), name)(*arguments, **dict(options))
