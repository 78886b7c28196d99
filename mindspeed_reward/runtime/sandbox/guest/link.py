"""Requests and replies between the tests' process and the program's. Either may ask while it waits for an answer."""

from __future__ import annotations

import _thread
import sys
from importlib import import_module
from os import _exit, getpid  # By name, as tests may patch the module.
from time import thread_time

from . import handles
from .clock import CONTACTS, IS_WAITING, LINK_SECONDS
from .encoding import OWN_MODULES, Encoding
from .quick_json import dumps, loads
from .values import data_maker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class LinkBroken(BaseException):
    """The other process has ended, or has sent nonsense. Not an Exception, so that no test expects it."""


class Link(Encoding):
    """One end of the pipes. `meter` tells the supervisor's clock whose time is passing."""

    is_direct = False

    def __init__(self, reading: int, writing: int, meter: Any, guarded: bool) -> None:
        super().__init__(guarded)
        handles.link = self
        self._meter = meter
        self.broken = ""
        # The name and the arguments of the last call, for the explanation of a failed test.
        self.last_call: tuple | None = None
        # The handles that were not allowed to judge a value of the tests.
        self.blocked: dict[int, Any] = {}
        # Requests whose answers were the program's to choose.
        self.contacts = 0
        # The names under which the tests have asked for functions and classes, by id.
        self.named: dict[int, str] = {}
        self.method_names: dict[int, str] = {}
        # What travels with each message besides: it has `report()` and `adopt(report)`.
        self.surroundings: Any = None
        self.operations: dict[str, Any] = {
            "call": lambda function, arguments, options: function(*arguments, **dict(options)),
            "getattr": getattr,
            "setattr": setattr,
            "delattr": delattr,
            "dir": dir,
            "signature": _describe_signature,
            "special": _call_special,
            "data": lambda value: data_maker(type(value))(value),
            "copy": lambda value, deep: getattr(import_module("copy"), "deepcopy" if deep else "copy")(value),
            "await": self._await,
        }
        self._incoming, self._outgoing = open(reading, "rb"), open(writing, "wb")  # noqa: SIM115
        self._process = getpid()
        # Held to use the pipes, and let go while a request is worked on, as that work's threads may have their own.
        self._turn = _thread.RLock()  # type: ignore[attr-defined]
        self._depth = 0
        self._decoding = 0
        self._loop: Any = None

    def is_named(self, mirror: type) -> bool:
        """Whether the tests are about this class. A response may also write a function as a class, in lower case."""
        return any(self.named.get(id(base), "")[:1].isupper() for base in mirror.__mro__)

    def has_blocked_a_cheat(self) -> bool:
        """Whether a result wanted to judge itself, other than by the honest `==` of a class under test or a library."""
        for handle in list(self.blocked.values())[:20]:
            is_known = self.is_named(type(handle)) or type(handle) in self._library_paths
            if not is_known or self.ask("equals_anything", handle):
                return True
        return False

    def ask(self, operation: str, *arguments: Any) -> Any:
        self._meter[CONTACTS] = self.contacts
        self.contacts += 1
        if operation == "call":
            name = self.named.get(id(arguments[0])) or self.method_names.get(id(arguments[0]), "")
            self.last_call = (name, *arguments[1:])
        with self._turn:
            self._send("ask", (operation, *arguments))
            self._depth += 1
            try:
                kind, value = self.serve()
            finally:
                self._depth -= 1
        if kind == "return":
            if operation == "getattr" and type(value).__name__ == "method":
                self.method_names[id(value)] = arguments[1]
            return value
        if isinstance(value, StopIteration) and operation == "call" and id(arguments[0]) in self.named:
            raise RuntimeError("the function raised StopIteration")  # It would end `all(map(function, cases))` well.
        raise value

    def serve_for_ever(self) -> None:
        with self._turn:
            self.serve()

    def serve(self) -> tuple[str, Any]:
        """Answer requests until a reply comes."""
        while True:
            kind, value = self._receive()
            if kind != "ask":
                return kind, value
            self._turn.release()
            try:
                if self.guarded and (refusal := _refusal(*value)):
                    raise refusal
                reply = ("return", self.operations[value[0]](*value[1:]))
            except LinkBroken:
                raise
            except BaseException as error:
                reply = ("raise", error)
            finally:
                if getpid() != self._process:  # The work forked. A second reply would be taken for the next one.
                    _exit(0)
                self._turn.acquire()
            self._send(*reply)

    def _send(self, kind: str, value: Any) -> None:
        if self.broken:
            raise LinkBroken(self.broken)
        started = thread_time()
        try:
            # Decoding a set asks for its handles' hashes, while containers are half filled.
            changes = [] if self._decoding else self.changes()
            stale = self.forget_stale() if self.guarded and not (self._depth or self._decoding) else []
            around = self.surroundings.report() if self.surroundings and not self._decoding else None
            message = [kind, changes, stale, self.encode(around), self.encode(value)]
            self._outgoing.write(b"\n%s\n" % dumps(message).encode())
            self._outgoing.flush()
        except Exception as error:
            raise self._break(error) from None
        self._meter[LINK_SECONDS] += thread_time() - started

    def _receive(self) -> tuple[str, Any]:
        started = thread_time()
        self._meter[IS_WAITING] = True
        try:
            while not (line := self._incoming.readline()).startswith(b'["'):  # A program may write to any file.
                if not line:
                    raise BrokenPipeError
            kind, changes, stale, around, value = loads(line)
            self._decoding += 1
            try:
                self.apply(changes)
                self.forget(stale)
                around, value = self.decode(around), self.decode(value)
            finally:
                self._decoding -= 1
            if around:
                self.surroundings.adopt(around)
            if kind not in ("ask", "return") and not issubclass(type(value), BaseException):
                raise ValueError("a reply of no known kind")
        except Exception as error:
            raise self._break(error) from None
        finally:
            self._meter[IS_WAITING] = False
        self._meter[LINK_SECONDS] += thread_time() - started
        return kind, value

    def _break(self, error: Exception) -> LinkBroken:
        self.broken = "ended" if isinstance(error, BrokenPipeError) else f"{type(error).__name__}: {error}"[:300]
        return LinkBroken(self.broken)

    def _await(self, coroutine: Any) -> Any:
        asyncio = import_module("asyncio")
        if asyncio._get_running_loop():  # It is waiting for the other process, so it cannot run this.
            with import_module("concurrent.futures").ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, coroutine).result()
        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(coroutine)


class DirectLink(Link):
    """Stands for the link when the tests and the program share one process, as in a plain test harness."""

    is_direct = True

    def __init__(self) -> None:
        super().__init__(0, 1, [0.0] * 3, guarded=False)

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.contacts += 1
        return self.operations[operation](*arguments)


def _describe_signature(function: Any) -> tuple:
    """A signature as data. A default or an annotation is in a tuple, which is empty if there is none."""
    signature = import_module("inspect").signature(function)

    def optional(value: Any) -> tuple:
        return () if value is signature.empty else (value,)

    parameters = signature.parameters.values()
    described = tuple((one.name, int(one.kind), optional(one.default), optional(one.annotation)) for one in parameters)
    return described, optional(signature.return_annotation)


def _call_special(value: Any, name: str, *arguments: Any) -> Any:
    if name not in handles.SPECIAL_METHODS:
        raise AttributeError(name)
    if not hasattr(type(value), name):
        raise TypeError(f"a {type(value).__name__} has no {name}")
    return (
        getattr(value, name)(*arguments)
        if not isinstance(value, type)
        else getattr(type(value), name)(value, *arguments)
    )


def _refusal(operation: str, target: Any, *rest: Any) -> Exception | None:
    """The error for a request that pries. The program may use what the tests hand it, but not reach the tests."""
    test_case = getattr(sys.modules.get("unittest"), "TestCase", ())
    if isinstance(target, test_case) or (isinstance(target, type) and target.__module__ not in OWN_MODULES):
        return TypeError("this belongs to the tests")
    if operation in ("getattr", "setattr", "delattr"):
        name = rest[0]
        readable = operation == "getattr" and name in handles.DESCRIPTIVE
        is_own = type(target).__module__ in OWN_MODULES
        if type(name) is not str or (name.startswith("__" if is_own else "_") and not readable):
            return AttributeError(name)
        if operation != "getattr" and isinstance(target, type):
            return AttributeError(name)
    return None
