"""Calling an HTTP endpoint from an event loop, with retries, time-outs and limits on calls and on replies."""

import asyncio
import ipaddress
import json
import logging
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

import httpx

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.runtime.http_settings import EndpointSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BACKOFF_SECONDS = 30.0
MAX_RETRY_AFTER_SECONDS = 300.0
# With the default back-off, the first number lasts three and a half minutes.
RETRIES_WHILE_AWAY, RETRIES_OTHERWISE = 12, 4
# After this many calls in a row found the server down, or once a call gives up on one that has been away for this
# long, each call gets one attempt, until the server answers again.
CALLS_UNTIL_DOWN = 100
SECONDS_UNTIL_DOWN = 180.0
_SECONDS_UNTIL_WARNING = 5.0
_QUOTED_BYTES = 2**16

# Our own, so that a retry draws nothing from the host's seeded generator.
_jitter = random.Random()


class CallError(Exception):
    """A call has no usable answer. The message becomes a row's error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RetryableError(CallError):
    """Another attempt may do better. `passing` is for a fault that time mends, as when a server is loading."""

    def __init__(self, message: str, *, down: bool = False, passing: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.down, self.passing, self.retry_after = down, passing, retry_after


def read_secret(variable: str | None, default: str) -> str | None:
    """A variable that the config names must be set; the default one need not be."""
    secret = os.environ.get(variable or default, "").strip()
    if variable and not secret:
        raise ConfigError("the environment variable that should hold its key is not set. Export it, or name another.")
    if not (secret.isascii() and secret.isprintable()):
        raise ConfigError(f"{variable or default} holds a character that an HTTP header cannot carry.")
    return secret or None


class Endpoint:
    """One route of a server, which takes JSON."""

    def __init__(
        self,
        url: str,
        path: str,
        settings: EndpointSettings,
        secret: str | None,
        timeout: float | None,
        max_reply_mb: int,
        decoders: Mapping[str, Callable[[bytes], Any]] | None = None,
    ) -> None:
        """`path` is added to `url`, unless the user wrote it there. `timeout` covers a call's attempts together.

        `decoders` read the media types that we prefer to JSON. Each raises ValueError for a damaged reply.
        """
        try:
            base = httpx.URL(url)
            self._url = base.copy_with(path=base.path.rstrip("/").removesuffix(path) + path)
        except (httpx.InvalidURL, ValueError) as error:
            raise ConfigError(f"its URL cannot be used: {error}") from None
        self._shown_url = self._url.copy_with(query=None)  # some servers take their key there
        self._settings = settings
        self._secret = secret
        self._timeout = timeout
        self._max_reply_mb = max_reply_mb
        self._decoders = dict(decoders or {})
        headers = {
            "Content-Type": "application/json",
            "Accept": ", ".join([*self._decoders, "application/json"]),
            "Accept-Encoding": "identity",  # one compressed chunk could pass the reply's limit many times over
        }
        if secret:
            headers["Authorization"] = f"Bearer {secret}"
        self._new_client = partial(
            httpx.AsyncClient,
            headers=headers,
            timeout=None,
            verify=httpx.create_ssl_context(),
            trust_env=not _is_loopback(self._url.host),  # a proxy cannot reach this machine's loopback
        )
        # One client for each call in flight, as httpx's own pool takes time quadratic in its connections.
        self._idle_clients = [self._new_client()]
        # Held around the making of a request as well as its call, so that waiting rows hold no bodies.
        self.turn = asyncio.Semaphore(settings.concurrency)
        self._calls_down = 0
        self._away_since: float | None = None
        self._gave_up = self._warned = False
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    async def call(self, body: Any, read: Callable[[Any], T]) -> T:
        """Post `body` until `read` accepts the answer, or raise CallError.

        `read` asks for another attempt with a RetryableError, and may change `body` first.
        """
        try:
            return await asyncio.wait_for(self._retry(body, read), self._timeout)
        except asyncio.TimeoutError:
            raise CallError(f"timed out after {self._timeout:g} s, calling {self._shown_url}") from None

    def quote(self, text: str, keep_end: bool = False) -> str:
        """A server's words, short and without the key, which some repeat when they refuse it."""
        text = " ".join((text.replace(self._secret, "[key]") if self._secret else text).split())
        return text if len(text) <= 300 else f"...{text[-300:]}" if keep_end else f"{text[:300]}..."

    def take_counts(self) -> dict[str, float]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return {"requests": counts["requests"], "retries": counts["retries"]}

    async def close(self) -> None:
        for client in self._idle_clients:
            await client.aclose()

    async def _retry(self, body: Any, read: Callable[[Any], T]) -> T:
        failed: Counter[bool] = Counter()  # by whether the fault was a passing one
        while True:
            attempt = failed.total()
            with self._lock:
                self._counts.update(requests=1, retries=int(attempt > 0))
            try:
                answer = read(await self._post(body))
            except RetryableError as error:
                if error.retry_after > MAX_RETRY_AFTER_SECONDS:
                    raise CallError(f"{error} (it asks for a wait of {error.retry_after:.0f} s)") from None
                away_for = self._note_fault(error)
                failed[error.passing] += 1
                if self._gave_up or self._has_no_retry_left(failed):
                    self._calls_down += error.down
                    self._gave_up |= self._calls_down >= CALLS_UNTIL_DOWN or away_for >= SECONDS_UNTIL_DOWN
                    raise CallError(f"{error} (after {attempt + 1} attempt{'s' if attempt else ''})") from None
                first = self._settings.backoff
                backoff = min(first * 2 ** (failed[error.passing] - 1), max(first, MAX_BACKOFF_SECONDS))
                # Rows that failed together should not all come back together.
                await asyncio.sleep(max(error.retry_after, backoff) + _jitter.uniform(0, backoff / 4))
            except CallError:
                self._note_return()
                raise
            else:
                self._note_return()
                return answer

    def _has_no_retry_left(self, failed: Counter[bool]) -> bool:
        if self._settings.retries is not None:
            return failed.total() > self._settings.retries
        return failed[True] > RETRIES_WHILE_AWAY or failed[False] > RETRIES_OTHERWISE

    def _note_fault(self, error: RetryableError) -> float:
        """For how many seconds no call has had an answer."""
        if not (error.down or error.passing):
            self._note_return()
            return 0.0
        if self._away_since is None:
            self._away_since = time.monotonic()
        seconds = time.monotonic() - self._away_since
        if seconds + error.retry_after >= _SECONDS_UNTIL_WARNING and not self._warned:
            self._warned = True
            logger.warning("Waiting for a server, and trying again: %s", error)
        return seconds

    def _note_return(self) -> None:
        self._calls_down = 0
        self._away_since = None
        self._gave_up = self._warned = False

    async def _post(self, body: Any) -> Any:
        client = self._idle_clients.pop() if self._idle_clients else self._new_client()
        limit = self._settings.request_timeout
        try:
            response, content = await asyncio.wait_for(self._exchange(client, body), limit)
        except asyncio.TimeoutError:
            raise RetryableError(f"{self._shown_url} did not answer within {limit:g} s", down=True) from None
        except (httpx.HTTPError, OSError) as error:
            cause = self.quote(f"{type(error).__name__}: {error}").removesuffix(":")
            raise RetryableError(f"no answer from {self._shown_url}: {cause}", down=True, passing=True) from None
        finally:
            self._idle_clients.append(client)
        status, retry_after = response.status_code, _retry_after(response)
        down = status >= 500 and not retry_after
        if not down:
            self._calls_down = 0
        if not response.is_success:
            message = f"{self._shown_url} answered {status}: {self._quote_start(content) or response.reason_phrase}"
            may_pass = status >= 500 or status in (408, 409, 425, 429)
            if may_pass and response.headers.get("x-should-retry") != "false":  # as OpenAI says of a spent quota
                raise RetryableError(message, down=down, passing=True, retry_after=retry_after)
            raise CallError(message, status)
        decode = self._decoders.get(response.headers.get("content-type", ""), json.loads)
        try:
            return decode(content)
        except (ValueError, RecursionError):
            raise RetryableError(f"{self._shown_url} answered {self._quote_start(content)!r}, not JSON") from None

    async def _exchange(self, client: httpx.AsyncClient, body: Any) -> tuple[httpx.Response, bytes]:
        content = bytearray()
        async with client.stream("POST", self._url, content=json.dumps(body)) as response:
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > self._max_reply_mb * 2**20:
                    raise CallError(f"the reply from {self._shown_url} is over {self._max_reply_mb:,} MB")
        return response, bytes(content)

    def _quote_start(self, content: bytes) -> str:
        return self.quote(content[:_QUOTED_BYTES].decode(errors="replace"))


def _retry_after(response: httpx.Response) -> float:
    with suppress(KeyError, ValueError):
        return max(0.0, float(response.headers["retry-after-ms"]) / 1000)
    header = response.headers.get("Retry-After", "0")
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, TypeError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
