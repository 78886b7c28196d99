"""Standard error: notices and errors, in which a user's text is never markup or a terminal escape."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters, other than tabs and line feeds, spelled out."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """As `printable`, with line breaks spelled out too, so that a row's text cannot pass for a line of the log."""
    return printable(text).replace("\n", "\\n").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def say(text: str) -> None:
    # sys.stderr is looked up each time, as a progress bar replaces it to keep lines above itself.
    print(printable(text), file=sys.stderr, flush=True)


class NoticeHandler(logging.Handler):
    """Prints the package's warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send whatever this process or its children print to standard error."""
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
