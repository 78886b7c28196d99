"""Who may ask, and how much: the token, and the limits on bodies, replies and the queue."""

import asyncio
import base64
import json
import math
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from mindspeed_reward.rows.limits import NESTED_TOO_DEEPLY, nested_too_deeply

_BODIES_IN_FLIGHT = 4  # of the largest size
_BODY_SECONDS = 60.0
_BODY_SECONDS_WHEN_STOPPING = 2.0
_POLL_SECONDS = 0.25
# About what one log-probability takes in a reply, with its token id.
_BINARY_VALUE_BYTES, _JSON_VALUE_BYTES = 8, 32


class Refusal(Exception):
    """An answer other than 200, with its cause."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})


def unavailable(message: str) -> Refusal:
    """Not 429: verl never retries a 4xx."""
    return Refusal(503, message, {"Retry-After": "1"})


def check_caller(request: Request, token: str | None) -> None:
    if "origin" in request.headers:  # any web page may post to localhost, and a `code` scorer runs what it gets
        raise Refusal(403, "Requests from web pages are refused. Call this server from a program.")
    if token and not secrets.compare_digest(_presented_token(request), token.encode()):
        message = "This server needs its token, as the header 'Authorization: Bearer TOKEN'."
        raise Refusal(401, message, {"WWW-Authenticate": "Bearer"})


def _presented_token(request: Request) -> bytes:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode("latin-1")
    if scheme.lower() == "basic":  # OpenRLHF sets no headers, but its URL can hold a password
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            pass
    return b""


@dataclass
class Claim:
    """What one request holds of the queue."""

    size: int = 0
    rows: int = 0


class Backlog:
    """The bytes and responses accepted and not yet answered. Used on the event loop alone."""

    def __init__(self, max_body_mb: float, max_queue: int, max_reply_mb: float) -> None:
        self.max_rows = max_queue
        self.rows = 0
        self._max_body_mb = max_body_mb
        self._max_body = int(max_body_mb * 2**20)
        self._max_reply_mb = max_reply_mb
        self._size = 0
        self._last_call = math.inf

    def stop_waiting_for_bodies(self) -> None:
        """The server is stopping. Any thread may call it."""
        self._last_call = time.monotonic() + _BODY_SECONDS_WHEN_STOPPING

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        self._check_room(1)
        claim = Claim()
        try:
            yield claim
        finally:
            self._size -= claim.size
            self.rows -= claim.rows

    async def read_body(self, request: Request, claim: Claim) -> bytearray:
        self._check_body(int(request.headers.get("content-length", 0)))
        reading, deadline = asyncio.ensure_future(self._read(request, claim)), time.monotonic() + _BODY_SECONDS
        try:
            while not (await asyncio.wait([reading], timeout=_POLL_SECONDS))[0]:
                if time.monotonic() > self._last_call:
                    raise Refusal(503, "The server is stopping, and the body has not arrived.", {"Connection": "close"})
                if time.monotonic() > deadline:
                    message = f"The body did not arrive within {_BODY_SECONDS:g} seconds."
                    raise Refusal(408, message, {"Connection": "close"})
            return reading.result()
        finally:
            reading.cancel()

    async def _read(self, request: Request, claim: Claim) -> bytearray:
        body = bytearray()
        async for chunk in request.stream():
            claim.size += len(chunk)
            self._size += len(chunk)
            self._check_body(claim.size)
            if self._size > _BODIES_IN_FLIGHT * self._max_body:
                raise unavailable("Too many large requests are waiting. Try again shortly.")
            body += chunk
        return body

    def add_rows(self, count: int, claim: Claim) -> None:
        check_row_count(count, self.max_rows)
        self._check_room(count)
        claim.rows += count
        self.rows += count

    def check_reply(self, values: int, is_binary: bool) -> None:
        """Refuse a request whose reply would be too large with this many log-probabilities."""
        megabytes = values * (_BINARY_VALUE_BYTES if is_binary else _JSON_VALUE_BYTES) / 2**20
        if megabytes > self._max_reply_mb:
            raise Refusal(
                413,
                f"The reply's {values:,} log-probabilities would take about {megabytes:,.0f} MB, and the limit is "
                f"{self._max_reply_mb:,g} MB. Send fewer rows, ask for a smaller K, or raise --max-reply-mb.",
            )

    def _check_body(self, size: int) -> None:
        if size > self._max_body:
            raise Refusal(413, f"The body is over {self._max_body_mb:g} MB. Send fewer rows, or raise --max-body-mb.")

    def _check_room(self, count: int) -> None:
        if self.rows + count > self.max_rows:
            raise unavailable(f"The queue is full: {self.rows:,} responses are waiting. Try again shortly.")


def check_row_count(count: int, max_rows: int) -> None:
    if count > max_rows:
        raise Refusal(413, f"The request has over {max_rows:,} responses. Send fewer, or raise --max-queue.")


def parse_body(body: bytearray) -> dict[str, Any]:
    too_deep = Refusal(400, f"In the body, {NESTED_TOO_DEEPLY}")
    try:
        parsed = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(400, f"The body is not JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise Refusal(400, "The body must be a JSON object.")
    if nested_too_deeply(parsed):
        raise too_deep
    return parsed
