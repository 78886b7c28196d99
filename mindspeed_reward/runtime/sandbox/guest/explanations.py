"""Saying why a test failed: its text, the last call that it made, and the two values that it compared."""

from __future__ import annotations

from importlib import import_module

from .handles import is_remote
from .notes import line_in_tests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Explainer:
    """Remembers what the running test has compared."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._compared: dict[int, tuple[int, Any]] = {}

    def see(self, line: int, side: int, value: Any) -> Any:
        """Each side of `assert left == right` passes through this."""
        if not side:
            self._compared.clear()
        self._compared[side] = (line, value)
        return value

    def forget(self) -> None:
        self._compared.clear()

    def explain(self, error: BaseException, last_call: tuple | None) -> str:
        show = _bounded_repr()
        line = line_in_tests(error)
        sentences = []
        if line:
            test = "".join(self._text.split("\n")[line - 1 : line]).strip()
            sentences.append(f"The test is `{test[:300]}`.")
        if last_call:
            name, arguments, options = last_call
            shown = [*map(show, arguments[:8]), *(f"{key}={show(value)}" for key, value in options[:8])]
            sentences.append(f"Its last call was {name}({', '.join(shown)[:400]}).")
        if isinstance(error, AssertionError) and [seen for seen, _ in self._compared.values()] == [line, line]:
            left, right = (show(value)[:300] for _, value in self._compared.values())
            sentences.append(f"The left side was {left}, and the right side was {right}.")
        return " ".join(sentences)


def _bounded_repr() -> Any:
    class Bounded(import_module("reprlib").Repr):  # type: ignore[misc]
        def repr1(self, value: Any, level: int) -> str:
            # A handle's own text would be the program's to write, and might never come.
            if is_remote(value) or (type(value) is int and value.bit_length() > 10_000):
                return f"<{type(value).__name__}>"
            return super().repr1(value, level)

    bounded = Bounded()
    bounded.maxlevel, bounded.maxstring, bounded.maxother = 3, 100, 100
    bounded.maxlist = bounded.maxtuple = bounded.maxdict = bounded.maxset = 12
    return bounded.repr
