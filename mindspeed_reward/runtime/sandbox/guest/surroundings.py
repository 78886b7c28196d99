"""What tests arrange around a call, carried over to the program: patches, streams, the folder, the environment, seeds.

The program's warnings and log records come back the other way.
"""

from __future__ import annotations

import contextlib
import sys
from importlib import import_module
from os import chdir, environ, getcwd

from .encoding import find, library_path
from .handles import is_remote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_ABSENT = object()
_SIGNS = {"seeds": ("seed",), "warnings": ("warn", "Warn"), "logs": ("assertLogs", "assertNoLogs", "caplog")}


def wanted_by(tests: str) -> tuple[str, ...]:
    """The parts that cost time at every call, and so are carried only for tests that mention them."""
    return tuple(part for part, signs in _SIGNS.items() if any(sign in tests for sign in signs))


def _place() -> tuple:
    """The folder and the environment. The raw bytes are ten times quicker to copy, and this runs at every call."""
    return getcwd(), environ._data.copy()  # type: ignore[attr-defined]


def _random_states() -> tuple:
    numpy = sys.modules.get("numpy") and import_module("numpy.random").get_state()
    return import_module("random").getstate(), numpy and (numpy[0], tuple(numpy[1].tolist()), *numpy[2:])


def _set_random_states(python: tuple, numpy: tuple | None) -> None:
    import_module("random").setstate(python)
    if numpy:
        import_module("numpy.random").set_state(numpy)


class AroundTests:
    """Notices what the tests change, and reports it with their next message."""

    def __init__(self, wanted: tuple[str, ...], tests: ModuleType, solution: ModuleType) -> None:
        self._wanted = wanted
        self._tests, self._solution = tests, solution
        self._watched: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._patches: list[tuple] = []
        self._place = _place()
        for name in ("stdin", "stdout", "stderr", "argv"):
            self.watch(sys, name)

    def watch(self, owner: Any, name: str) -> None:
        """Call this before `owner.name` is replaced."""
        if not is_remote(owner) and (owner is self._tests or library_path(owner)):
            self._watched.setdefault((id(owner), name), (owner, name, vars(owner).get(name, _ABSENT)))

    def watch_mock(self) -> None:
        patch = import_module("unittest.mock")._patch
        enter = patch.__enter__

        def watched_enter(patcher: Any) -> Any:
            self.watch(patcher.getter(), patcher.attribute)
            return enter(patcher)

        patch.__enter__ = watched_enter

    def watch_monkeypatch(self) -> None:
        cls = import_module("pytest").MonkeyPatch
        replace = cls.setattr

        def watched_setattr(patcher: Any, target: Any, *rest: Any, **options: Any) -> None:
            if isinstance(target, str):
                path, _, name = target.rpartition(".")
                self.watch(import_module("pkgutil").resolve_name(path), name)
            else:
                self.watch(target, rest[0] if rest else options["name"])
            replace(patcher, target, *rest, **options)

        cls.setattr = watched_setattr

    def report(self) -> tuple:
        patches = [("solution", "", *entry) for entry in vars(self._solution).items() if not entry[0].startswith("__")]
        for owner, name, original in self._watched.values():
            if (value := vars(owner).get(name, original)) is not original:
                patches.append((*(library_path(owner) or ("solution", "")), name, value))
        news: list[tuple] = []
        if [(*patch[:3], id(patch[3])) for patch in patches] != [(*old[:3], id(old[3])) for old in self._patches]:
            self._patches = patches
            news.append(("patches", *patches))
        with contextlib.suppress(FileNotFoundError):
            if (place := _place()) != self._place:
                self._place = place
                news.append(("place", place[0], tuple(environ.items())))
        if "seeds" in self._wanted:
            news.append(("seeds", *_random_states()))
        return tuple(news)

    def adopt(self, news: tuple) -> None:
        for part, *details in news:
            if part not in self._wanted:
                raise ValueError(f"{part} were not asked for")
            if part == "seeds":
                _set_random_states(*details)
            elif part == "warnings":
                with contextlib.suppress(Warning):  # The tests have made warnings errors.
                    import_module("warnings").warn(details[0], stacklevel=1)
            else:
                import_module("logging").getLogger(details[0]).log(details[1], str(details[2]))


class AroundProgram:
    """Applies what the tests have changed, and reports the program's warnings and logs."""

    def __init__(self, wanted: tuple[str, ...]) -> None:
        self._wanted = wanted
        self._replaced: list[tuple[Any, str, Any]] = []
        self._news: list[tuple] = []
        if "warnings" in wanted:
            warnings = import_module("warnings")
            warnings.simplefilter("always")
            vars(warnings)["showwarning"] = lambda warning, *_: self._news.append(("warnings", warning))
        if "logs" in wanted:
            logging = import_module("logging")
            logging.root.setLevel(logging.DEBUG)
            handle = logging.Logger.handle

            def reported_handle(logger: Any, record: Any) -> None:
                self._news.append(("logs", record.name, record.levelno, record.getMessage()))
                handle(logger, record)

            logging.Logger.handle = reported_handle

    def report(self) -> tuple:
        news, self._news = self._news, []
        return (*news, ("seeds", *_random_states())) if "seeds" in self._wanted else tuple(news)

    def adopt(self, news: tuple) -> None:
        for part, *details in news:
            if part == "seeds":
                _set_random_states(*details)
            elif part == "place":
                chdir(details[0])
                environ.clear()
                environ.update(details[1])
            else:
                self._patch(details)

    def _patch(self, patches: list[tuple]) -> None:
        while self._replaced:
            owner, name, original = self._replaced.pop()
            delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
        owners = [find(module, path, importing=True) for module, path, _, _ in patches]
        for number, (_, _, name, value) in enumerate(patches):
            self._replaced.append((owners[number], name, vars(owners[number]).get(name, _ABSENT)))
            setattr(owners[number], name, value)
