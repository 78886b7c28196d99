"""What a confined process tells the supervisor, in a file that is open in no other."""

from __future__ import annotations

from os import write

from .quick_json import dumps, loads

TESTS_FILE = "<tests>"


class Notes:
    """Writes lines of JSON, each a kind and a text."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def write(self, kind: str, text: str = "") -> None:
        write(self.descriptor, f"\n{dumps([kind, text])}\n".encode())

    def write_error(self, error: BaseException, is_verdict: bool = False) -> None:
        """`is_verdict` is for a test that ran and found the result wrong."""
        if isinstance(error, MemoryError):
            self.write("memory_limit")
        elif isinstance(error, SystemExit) and not is_verdict:
            self.write("early_exit", "exited before the tests ended")
        else:
            self.write("wrong_answer" if is_verdict else "exception", describe(error))


def line_in_tests(error: BaseException) -> int | None:
    line, trace = None, error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == TESTS_FILE:
            line = trace.tb_lineno
        trace = trace.tb_next
    return line


def describe(error: BaseException) -> str:
    line = line_in_tests(error)
    try:
        text = f"{type(error).__name__}: {str(error)[:300]}".rstrip(": ")
    except BaseException:
        text = type(error).__name__
    return f"{text} (line {line} of the tests)" if line else text


def read_notes(content: bytes) -> list[tuple[str, str]]:
    notes = []
    for line in content.splitlines():
        if line.startswith(b'["'):
            try:
                kind, text = loads(line)
            except (ValueError, RecursionError):
                continue
            notes.append((str(kind), str(text)))
    return notes
