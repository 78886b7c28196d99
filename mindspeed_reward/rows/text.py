"""An input's text, in whichever encoding it was saved."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.encodings import detect_encoding
from mindspeed_reward.rows.source import Source

logger = logging.getLogger(__name__)


class DecodedText:
    """Decoded text with its line ends as they were saved. Bytes that are not text are refused with their line."""

    def __init__(self, source: Source, stream: IO[bytes], encoding: str) -> None:
        self.name = source.name
        self.source, self._stream, self._encoding = source, stream, encoding
        self._decoded = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
        self._line = 1

    def read(self, size: int) -> str:
        return self._checked(self._decoded.read, size)

    def readline(self, size: int) -> str:
        return self._checked(self._decoded.readline, size)

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        try:
            text = read(size)
            if text.endswith("\r") and len(text) == size:
                text += read(1)  # keep a CRLF in one piece
            if not text.isascii():
                text.encode()  # fails on the surrogates that stand for undecodable bytes
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeEncodeError) else None
            line = f"line {self._line} or later" if before is None else f"line {self._line + count_lines(before)}"
            raise InputError(
                f"{self.name}, {line}: the bytes here are not {self._encoding.removesuffix('-sig').upper()} text. "
                "Save the file as UTF-8."
            ) from None
        self._line += count_lines(text)
        self.source.check_size(self._stream)
        return text

    def release(self) -> None:
        if not self._stream.closed:
            self._decoded.detach()


def count_lines(text: str, start: int = 0, end: int | None = None) -> int:
    """The line ends in a stretch of text. A CRLF counts where its LF is."""
    end = len(text) if end is None else end
    lone_returns = text.count("\r", start, end)
    if lone_returns:
        lone_returns -= text.count("\r\n", start, end + 1)
    return text.count("\n", start, end) + lone_returns


@contextmanager
def open_text(source: Source) -> Iterator[DecodedText]:
    if source.encoding is None:
        with source.open() as stream:
            source.encoding = detect_encoding(stream)
        if not source.encoding.startswith("utf"):
            logger.warning("%s is not UTF-8, so it is read as %s.", source.name, source.encoding)
    with source.open() as stream:
        text = DecodedText(source, stream, source.encoding)
        try:
            yield text
        finally:
            text.release()
