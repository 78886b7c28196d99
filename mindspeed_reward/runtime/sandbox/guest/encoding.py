"""Python values as JSON, for one end of the link between the tests and the program.

Data is copied, and copies that can change are kept in step. Any other object stays at home, and is sent as a number.
"""

from __future__ import annotations

import builtins
import contextlib
import sys
import types
from importlib import import_module

from .handles import SPECIAL_METHODS, is_remote, make_mirror
from .values import FORMS, SCALARS, data_maker, kind_of, unchanged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

OWN_MODULES = ("__main__", "solution")
# Containers from earlier calls are compared at every call, so only this many stay in step, with this many items.
_KEPT_CONTAINERS, _KEPT_ITEMS = 100, 10_000
_INSIDES = (types.FrameType, types.TracebackType, types.CodeType, types.CellType)
# Their exceptions skip a test, or end a run.
_TEST_RUNNERS = ("unittest", "_pytest", "pytest", "bdb")
_ERROR_FIELDS = ("errno", "strerror", "filename", "code", "value")
_TEXT = "_text_at_home"
# Built-in classes that go by another name, so that `isinstance(result, types.GeneratorType)` holds for a handle.
_NAMES_IN_TYPES = "FunctionType GeneratorType AsyncGeneratorType MethodType MappingProxyType ModuleType"
_TYPE_PATHS = {getattr(types, name): ("types", name) for name in _NAMES_IN_TYPES.split()}
_NONE_TYPE_PATH = ("types", "NoneType") if hasattr(types, "NoneType") else None  # From Python 3.10.
# Tests that only call these handles lose nothing by the split into two processes.
_PLAIN_HANDLES = ("function", "method", "Solution", "_lru_cache_wrapper")


def library_path(value: Any) -> tuple[str, str] | None:
    """The module and the name by which either process could import `value`."""
    if isinstance(value, types.ModuleType):
        return None if value.__name__ in OWN_MODULES else (value.__name__, "")
    path = (getattr(value, "__module__", None), getattr(value, "__qualname__", None))
    if isinstance(path[0], str) and isinstance(path[1], str) and path[0] not in OWN_MODULES:
        return (path[0], path[1]) if find(path[0], path[1]) is value else None
    return None


def find(module: str, name: str, *, importing: bool = False) -> Any:
    if importing:
        with contextlib.suppress(ImportError):
            import_module(module)
    found = sys.modules.get(module)
    for part in filter(None, name.split(".")):
        found = getattr(found, "__dict__", {}).get(part)
    return found


class Encoding:
    """Encodes and decodes for one end. `guarded` is the tests' end, which takes nothing on trust."""

    def __init__(self, guarded: bool) -> None:
        self.guarded = guarded
        # Whether an object has stayed behind as a handle, or a container in use is no longer kept in step.
        self.relied_on_handles = False
        self._lent: list[Any] = []
        self._lent_numbers: dict[int, int] = {}
        self._borrowed: dict[int, Any] = {}
        self._borrowed_numbers: dict[int, int] = {}
        self._library_paths: dict[type, list[str]] = {}
        # By number, oldest first: a container, its form, and its parts when the two ends last agreed.
        self._shared: dict[int, list] = {}
        self._shared_numbers: dict[int, int] = {}
        self._last_number = int(guarded)  # Odd at one end, and even at the other.

    def encode(self, value: Any) -> Any:
        cls = type(value)
        if cls in SCALARS:
            return value
        if id(value) in self._shared_numbers:
            number = self._shared_numbers[id(value)]
            self._shared[number] = self._shared.pop(number)
            return ["shared", number]
        if id(value) in self._borrowed_numbers:
            return ["yours", self._borrowed_numbers[id(value)]]
        if id(value) in self._lent_numbers:
            return ["again", self._lent_numbers[id(value)]]
        kind = kind_of(cls)
        try:
            parts = FORMS[kind].parts(value)
        except (LookupError, TypeError, ValueError, AttributeError):
            return self._encode_object(value)
        if not FORMS[kind].refill:
            return ["data", kind, self._encode_all(parts)]
        self._last_number = number = self._last_number + 2
        self._share(number, value, FORMS[kind], parts)
        return ["container", kind, number, self._encode_all(parts)]

    def decode(self, item: Any) -> Any:
        return getattr(self, f"_decode_{item[0]}")(*item[1:]) if type(item) in (list, dict) else item

    def changes(self) -> list:
        """What has changed in the containers of which the other end has a copy."""
        changed = []
        for number, entry in list(self._shared.items()):
            parts = entry[1].parts(entry[0])
            if not unchanged(entry[2], parts):
                entry[2] = parts
                self._shared[number] = self._shared.pop(number)
                changed.append([number, self._encode_all(parts)])
        return changed

    def apply(self, changes: list) -> None:
        for number, parts in changes:
            entry = self._shared[number] = self._shared.pop(number)
            entry[1].refill(entry[0], self._decode_all(parts))
            entry[2] = entry[1].parts(entry[0])

    def forget_stale(self) -> list[int]:
        """Stop watching the containers that nothing here holds any more, and the oldest of too many."""
        stale = []
        for number in list(self._shared):
            if sys.getrefcount(self._shared[number][0]) == 2:
                self.forget([number])
                stale.append(number)
        kept = items = 0
        for number, (value, form, parts) in reversed(list(self._shared.items())):
            size = len(parts) if form.empty else value.size
            if kept < _KEPT_CONTAINERS and items + size <= _KEPT_ITEMS:
                kept, items = kept + 1, items + size
            else:
                self.relied_on_handles = True
                self.forget([number])
                stale.append(number)
        return stale

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            del self._shared_numbers[id(self._shared.pop(number)[0])]

    def library_base(self, mirror: type) -> type | None:
        """The nearest class of a library that a mirror derives from, among those imported here."""
        return next((found for found in map(self.library_class, mirror.__mro__) if found is not None), None)

    def library_class(self, mirror: type) -> type | None:
        found = find(*self._library_paths[mirror]) if mirror in self._library_paths else None
        return found if isinstance(found, type) else None

    def _encode_all(self, parts: list) -> list:
        return parts if SCALARS.issuperset(map(type, parts)) else [self.encode(part) for part in parts]

    def _decode_all(self, parts: list) -> list:
        return parts if SCALARS.issuperset(map(type, parts)) else [self.decode(part) for part in parts]

    def _encode_object(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, BaseException):
            return self._encode_error(value)
        if issubclass(cls, _INSIDES):
            return None
        if issubclass(cls, type):
            # The tests' classes from libraries become the program's own. The other way, only those of data do.
            path = library_path(value) or (_NONE_TYPE_PATH if value is type(None) else None)
            if path and not issubclass(value, BaseException) and (self.guarded or _is_data_class(value)):
                return ["library", *path]
            return self._encode_class(value)
        importable = issubclass(cls, (types.ModuleType, types.FunctionType, types.BuiltinFunctionType))
        if self.guarded and importable and (path := library_path(value)):
            return ["library", *path]
        if self.guarded and issubclass(cls, types.ModuleType):
            return None
        self.relied_on_handles |= cls.__name__ not in _PLAIN_HANDLES
        described = self._encode_class(cls)
        return ["coroutine" if cls is types.CoroutineType else "object", self._lend(value), described]

    def _encode_class(self, cls: type) -> list:
        if id(cls) in self._lent_numbers or id(cls) in self._borrowed_numbers:
            return self.encode(cls)
        is_error = issubclass(cls, BaseException)
        bases = [
            base for base in cls.__bases__ if (issubclass(base, BaseException) if is_error else base is not object)
        ]
        path = library_path(cls) or _TYPE_PATHS.get(cls)
        described = [cls.__name__, [self._encode_class(base) for base in bases], path]
        if is_error:
            return ["error_class", self._lend(cls), *described]
        found = {name: method for base in reversed(cls.__mro__) for name, method in vars(base).items()}
        methods = [name for name in SPECIAL_METHODS if found.get(name) is not None]
        return ["class", self._lend(cls), *described, methods, data_maker(cls) is not None]

    def _encode_error(self, error: BaseException) -> list:
        fields = {name: getattr(error, name, None) for name in _ERROR_FIELDS}
        fields = {name: value for name, value in fields.items() if value is not None} | vars(error)
        try:
            text = str(error)
        except Exception:
            text = ""
        public = tuple(
            (name, value) for name, value in fields.items() if not name.startswith("_") and value is not error
        )
        return ["error", self._encode_class(type(error)), self.encode(error.args), self.encode(public), text]

    def _lend(self, value: Any) -> int:
        self._lent_numbers[id(value)] = len(self._lent)
        self._lent.append(value)
        return len(self._lent) - 1

    def _borrow(self, number: int, stand_in: Any) -> Any:
        self._borrowed[number] = stand_in
        self._borrowed_numbers[id(stand_in)] = number
        return stand_in

    def _share(self, number: int, value: Any, form: Any, parts: list) -> None:
        self._shared[number] = [value, form, parts]
        self._shared_numbers[id(value)] = number

    def _decode_yours(self, number: int) -> Any:
        return self._lent[number]

    def _decode_again(self, number: int) -> Any:
        return self._borrowed[number]

    def _decode_shared(self, number: int) -> Any:
        self._shared[number] = self._shared.pop(number)
        return self._shared[number][0]

    def _decode_data(self, kind: str, parts: list) -> Any:
        return FORMS[kind].build(*self._decode_all(parts))

    def _decode_container(self, kind: str, number: int, parts: list) -> Any:
        form = FORMS[kind]
        value = form.empty() if form.empty else form.build(*self._decode_all(parts))
        self._share(number, value, form, [])
        if form.empty:
            form.refill(value, self._decode_all(parts))
        self._shared[number][2] = form.parts(value)
        return value

    def _decode_library(self, module: str, name: str) -> Any:
        found = find(module, name, importing=not self.guarded or f"{module.partition('.')[0]}.{name}" in FORMS)
        if self.guarded and not (isinstance(found, type) and _is_data_class(found)):
            raise TypeError(f"{name} is not a class of data")
        return found

    def _decode_class(self, number: int, name: str, bases: list, path: Any, methods: list, holds_data: bool) -> type:
        mirrors = tuple(filter(is_remote, self._decode_all(bases)))
        mirror = make_mirror(name, mirrors, methods, holds_data)
        if path and path != ["builtins", "object"]:
            self._library_paths[mirror] = path
        return self._borrow(number, mirror)

    def _decode_object(self, number: int, described: list) -> Any:
        mirror = self.decode(described)
        if not is_remote(mirror):
            raise TypeError("an object's class is not its sender's")
        self.relied_on_handles |= mirror.__name__ not in _PLAIN_HANDLES
        return self._borrow(number, object.__new__(mirror))

    def _decode_coroutine(self, number: int, described: list) -> Any:
        handle = self._decode_object(number, described)

        async def result() -> Any:
            return self.ask("await", handle)  # type: ignore[attr-defined]

        return result()

    def _decode_error_class(self, number: int, name: str, bases: list, path: Any) -> Any:
        parents = tuple(base for base in self._decode_all(bases) if self._may_raise(base))
        found = find(*path, importing=not self.guarded) if path else None
        if self._may_raise(found):
            self._borrowed[number] = found
            return found
        body = {"__str__": lambda error: vars(error).get(_TEXT) or BaseException.__str__(error)}
        return self._borrow(number, type(name, parents or (Exception,), body))

    def _decode_error(self, described: list, arguments: list, fields: list, text: str) -> BaseException:
        cls, given = self.decode(described), self.decode(arguments)
        if not self._may_raise(cls):
            raise TypeError("not an exception")
        error = cls.__new__(cls, *given)
        error.args = given
        if getattr(builtins, cls.__name__, None) is cls:
            with contextlib.suppress(TypeError):
                error.__init__(*given)
        for name, value in self.decode(fields):
            if not name.startswith("_"):
                with contextlib.suppress(AttributeError):
                    setattr(error, name, value)
        vars(error)[_TEXT] = str(text)
        return error

    def _may_raise(self, cls: Any) -> bool:
        if type(cls) is not type and is_remote(cls):
            return False
        if not (isinstance(cls, type) and issubclass(cls, (Exception, SystemExit) if self.guarded else BaseException)):
            return False
        return not self.guarded or all(str(base.__module__).split(".")[0] not in _TEST_RUNNERS for base in cls.__mro__)


def came_over(error: BaseException) -> bool:
    """Whether the other process raised it."""
    return _TEXT in vars(error)


def _is_data_class(cls: type) -> bool:
    return cls in SCALARS or cls is object or kind_of(cls) in FORMS
