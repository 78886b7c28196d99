"""Stand-ins for the objects and classes that live in the other process.

In the tests' process they follow one rule: the program never learns what its result is compared with, and never gives
the verdict on that comparison.
"""

from __future__ import annotations

import operator
from importlib import import_module
from types import MethodType, SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .link import Link

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_NUMBERS = "abs neg pos invert round trunc floor ceil int float complex index bool"
_OTHERS = "call len iter next reversed getitem setitem delitem enter exit aiter anext aenter aexit str repr format"
# What `getattr` may fetch besides public names. Libraries trust others, such as `__array_interface__`, with memory.
DESCRIPTIVE = ("__name__", "__qualname__", "__doc__")
_READABLE: tuple[str, ...] = (
    *DESCRIPTIVE,
    "__dict__",
    "__slots__",
    "__annotations__",
    "__wrapped__",
    "__members__",
    "__init__",
)
_READABLE += ("__defaults__", "__kwdefaults__", "__self__", "__func__", "__abstractmethods__", "__match_args__")

# Methods of text, sets, data frames and tensors that say whether a result is the expected one.
_VERDICTS = ("equals", "equal", "allclose", "isclose", "startswith", "endswith", "issubset", "issuperset", "isdisjoint")

link: Link = None  # type: ignore[assignment]  # A process has one, which sets this.


def is_remote(value: object) -> bool:
    return issubclass(type(value), (Handle, Mirror))


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _read(owner: Any, name: str) -> Any:
    if name == "__signature__":
        return _signature(owner)
    if name == "__code__" and link.guarded:
        return SimpleNamespace(**dict(link.ask("code", owner)))
    if _is_special(name) and name not in _READABLE:
        raise AttributeError(name)
    return link.ask("getattr", owner, name)


def _signature(function: Any) -> Any:
    inspect = import_module("inspect")
    try:
        described, returned = link.ask("signature", function)
    except (TypeError, ValueError):
        raise AttributeError("__signature__") from None

    def given(optional: tuple) -> Any:
        return optional[0] if optional else inspect.Parameter.empty

    parameters = [
        inspect.Parameter(name, kind, default=given(default), annotation=given(annotation))
        for name, kind, default, annotation in described
    ]
    return inspect.Signature(parameters, return_annotation=given(returned))


def _unpickle(pickled: bytes) -> Any:
    """The bytes are the program's, so they are only ever loaded in its process."""
    return link.ask("unpickle", pickled)


def _block(handle: Any) -> Any:
    """Keep a handle from judging a value of the tests."""
    link.blocked[id(handle)] = handle
    return NotImplemented


class Mirror(type):
    """The type of a class of the other process."""

    def __new__(mcs, name: str, bases: tuple, body: dict) -> Any:
        """A `class` statement derives from a mirror. The class is made over there, and its methods call back."""
        for base in filter(is_remote, bases):
            for method in link.ask("methods", base):  # For super(), which looks nowhere else.
                if method not in SPECIAL_METHODS:
                    type.__setattr__(base, method, _inherited(base, method))
        cell = body.pop("__classcell__", None)
        made = link.ask("subclass", name, bases, body)
        if cell is not None:
            cell.cell_contents = made
        return made

    def __init__(cls, *_: object) -> None:
        pass

    def __call__(cls, /, *arguments: Any, **options: Any) -> Any:
        return link.ask("call", cls, arguments, tuple(options.items()))

    def __getattr__(cls, name: str) -> Any:
        if name in ("_abc_impl", "_is_protocol"):
            raise AttributeError(name)
        return _read(cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        link.ask("setattr", cls, name, value)

    def __delattr__(cls, name: str) -> None:
        link.ask("delattr", cls, name)

    def __bool__(cls) -> bool:
        return True

    # An enumeration's class is a collection.
    def __iter__(cls) -> Any:
        return link.ask("special", cls, "__iter__")

    def __len__(cls) -> int:
        return link.ask("special", cls, "__len__")

    def __getitem__(cls, key: Any) -> Any:
        return link.ask("special", cls, "__getitem__", key)


def _inherited(base: type, name: str) -> Any:
    return lambda *arguments, **options: link.ask("getattr", base, name)(*arguments, **options)


class Handle:
    """An object of the other process. Its class is a Mirror, with the special methods that the real class has."""

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # isinstance() asks this when the type itself does not match.
            return link.library_base(type(self)) or type(self)
        if name in SPECIAL_METHODS or name in ("__copy__", "__deepcopy__", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        if name in _VERDICTS and link.guarded and not link.is_named(type(self)):
            return _verdict(self, name)
        return _read(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        link.ask("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        link.ask("delattr", self, name)

    def __dir__(self) -> list[str]:
        return link.ask("dir", self)

    def __copy__(self) -> Any:
        return link.ask("copy", self, False)

    def __deepcopy__(self, _: dict) -> Any:
        return link.ask("copy", self, True)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        if not link.guarded:
            raise TypeError(f"cannot pickle the tests' {type(self).__name__}")
        return _unpickle, (link.ask("pickle", self, protocol),)


def make_mirror(name: str, bases: tuple, methods: list[str], holds_data: bool) -> type:
    body: dict[str, Any] = {method: SPECIAL_METHODS[method] for method in methods}
    body.setdefault("__hash__", None)
    if name == "function":
        body["__get__"] = lambda self, owner, _=None: self if owner is None else MethodType(self, owner)
    mirror = type.__new__(Mirror, name, bases or (Handle,), body)
    if holds_data:
        _holding_data.add(mirror)
    return mirror


_holding_data: set[type] = set()
# The ids of differences that a value of the tests went into, as in `abs(result - expected) < 1e-6`.
_differences: set[int] = set()


def _forwarded(name: str) -> Any:
    def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
        if name == "__call__":
            return link.ask("call", self, arguments, tuple(options.items()))
        return link.ask("special", self, name, *arguments)

    return method


def _comparison(name: str) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not link.guarded:
            return link.ask("special", self, name, other)
        if is_remote(other):
            if name in ("__eq__", "__ne__") and link.ask("equals_anything", self):
                _block(self)
                return (self is other) == (name == "__eq__")
            return link.ask("special", self, name, other)
        if type(self) in _holding_data and id(self) not in _differences:
            _block(self)
            return getattr(operator, name)(link.ask("data", self), other)
        return _block(self)

    return method


def _verdict(result: Any, name: str) -> Any:
    """A method such as `equals`, of a result that may only pose as data. It may not judge the tests' values."""
    if type(result) in _holding_data and hasattr(data := link.ask("data", result), name):
        _block(result)
        return getattr(data, name)
    own = _read(result, name)
    if hasattr(link.library_class(type(result)), name):
        return own

    def method(other: Any, /, *arguments: Any, **options: Any) -> Any:
        if not is_remote(other):
            _block(result)
            raise TypeError(f"a {type(result).__name__} cannot be compared with a {type(other).__name__}")
        return own(other, *arguments, **options)

    return method if callable(own) else own


def _arithmetic(side: str, operation: str) -> Any:
    name = f"__{side}{operation}__"

    def method(self: Any, other: Any) -> Any:
        mixed = link.guarded and not is_remote(other)
        if mixed and type(self) in _holding_data and side != "i" and not link.is_named(type(self)):
            _block(self)
            operands = (link.ask("data", self), other)
            return getattr(operator, f"__{operation}__")(*(operands[::-1] if side else operands))
        if mixed and not link.is_named(type(self)):
            return _block(self)
        result = link.ask("special", self, name, other)
        if (mixed and operation == "sub") or id(self) in _differences or id(other) in _differences:
            if not is_remote(result):
                return _block(self)
            if side != "i":
                _differences.add(id(result))
        return result

    return method


def _number(name: str) -> Any:
    def method(self: Any, *arguments: Any) -> Any:
        if id(self) in _differences:
            _block(self)
            raise TypeError(f"a {type(self).__name__} is not a number")
        return link.ask("special", self, name, *arguments)

    return method


def _contains(self: Any, item: Any) -> bool:
    if not link.guarded or is_remote(item) or link.is_named(type(self)):
        return link.ask("special", self, "__contains__", item)
    _block(self)
    return item in (link.ask("data", self) if type(self) in _holding_data else iter(self))


SPECIAL_METHODS: dict[str, Any] = {
    **{f"__{name}__": _forwarded(f"__{name}__") for name in (*_OTHERS.split(), "hash", "fspath", "bytes")},
    **{f"__{name}__": _comparison(f"__{name}__") for name in _COMPARISONS},
    **{f"__{name}__": _number(f"__{name}__") for name in _NUMBERS.split()},
    **{f"__{side}{name}__": _arithmetic(side, name) for name in _ARITHMETIC.split() for side in ("", "r", "i")},
    "__contains__": _contains,
}
