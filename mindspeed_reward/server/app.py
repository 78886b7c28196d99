"""The routes."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mindspeed_reward.errors import InputError, RewardError, RowError
from mindspeed_reward.pipeline.stream import RowStream, submitted
from mindspeed_reward.sample import Sample
from mindspeed_reward.server.admission import Backlog, Refusal, check_caller, parse_body, unavailable
from mindspeed_reward.server.classify import TokenCounter
from mindspeed_reward.server.metrics import Metrics
from mindspeed_reward.server.protocols import PROTOCOLS, Body, Protocol

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Past these sizes, reading and writing JSON would hold up the other requests.
_INLINE_BYTES = 64 * 2**10
_INLINE_ROWS = 64


class Service:
    """Answers 503 until it is given its `stream`."""

    def __init__(self, backlog: Backlog, token: str | None) -> None:
        self.stream: RowStream | None = None
        self._backlog = backlog
        self._token = token
        self._metrics = Metrics(lambda: backlog.rows)
        # Submitting can block. One thread keeps the requests in their order of arrival.
        self._intake = ThreadPoolExecutor(1, "reward-intake")

    def app(self) -> FastAPI:
        # The generated pages would load scripts from another host.
        app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refused, HTTPException: _no_such_route})
        for route in PROTOCOLS:
            app.add_route(route, self._score, ["POST"])
        app.add_route("/seed_session", self._seed_session, ["POST"])
        app.add_route("/health", self._health, ["GET"])
        app.add_route("/metrics", self._show_metrics, ["GET"])
        return app

    def _ready_stream(self) -> RowStream:
        if self.stream is None:
            raise unavailable("The scorers are still loading. Wait until GET /health answers 200.")
        return self.stream

    async def _health(self, request: Request) -> Response:
        self._ready_stream()
        return _json({"status": "ok"})

    async def _seed_session(self, request: Request) -> Response:
        """NeMo Gym's agents call it before each episode. We keep no state."""
        check_caller(request, self._token)
        return _json({})

    async def _show_metrics(self, request: Request) -> Response:
        check_caller(request, self._token)
        if self.stream is not None:
            self._metrics.add_counts(await asyncio.to_thread(self.stream.runner.metrics))
        return Response(self._metrics.text(), media_type="text/plain; version=0.0.4")

    async def _score(self, request: Request) -> Response:
        route, started = request.scope["path"], time.monotonic()
        try:
            response = await self._answer(request, PROTOCOLS[route])
        except Exception as error:
            refusal = _as_refusal(error)
            # OpenRLHF swallows errors, so this line may be the only sign of one.
            logger.warning("POST %s answered %d: %s", route, refusal.status, _one_line(str(refusal)))
            response = await _refused(request, refusal)
        self._metrics.add_request(route, response.status_code, time.monotonic() - started)
        return response

    async def _answer(self, request: Request, protocol: Protocol) -> Response:
        check_caller(request, self._token)
        stream = self._ready_stream()

        def read(raw: bytearray) -> tuple[Body, list[Sample]]:
            body = parse_body(raw)
            return body, protocol.read(body, stream.config, self._backlog.max_rows)

        with self._backlog.claim() as claim:
            raw = await self._backlog.read_body(request, claim)
            body, samples = await _run(lambda: read(raw), inline=len(raw) <= _INLINE_BYTES)
            self._backlog.add_rows(len(samples), claim)
            rewards = await _unless_client_leaves(request, submitted(lambda: stream.submit(samples), self._intake))
        self._metrics.add_rewards(rewards)
        given: list[Any] = [body, rewards, stream.config]
        inline = len(rewards) <= _INLINE_ROWS and len(raw) <= _INLINE_BYTES
        if protocol.counts_tokens:
            given.append(await _run(lambda: self._counter.count(samples), inline=not self._counter.has_model))
        return await _run(lambda: _json(protocol.answer(*given)), inline=inline)

    @cached_property
    def _counter(self) -> TokenCounter:
        return TokenCounter(self._ready_stream().runner)

    def close(self) -> None:
        self._intake.shutdown(wait=False, cancel_futures=True)


async def _unless_client_leaves(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """A client that timed out will ask again, and the work would be done twice."""
    # With the body read, the only message that can still come is the disconnection.
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refusal(499, "The client left before its answer, so its rows were dropped.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _run(work: Callable[[], T], *, inline: bool) -> T:
    return work() if inline else await asyncio.to_thread(work)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(400, str(error))
    if isinstance(error, ClientDisconnect):
        return Refusal(400, "The client left before it had sent the body.")
    if isinstance(error, RowError):  # scorers have retried what can be; verl would retry a 5xx for minutes
        return Refusal(422, str(error))
    if isinstance(error, RewardError):
        return Refusal(500, str(error))
    logger.error("A request raised an unexpected error.", exc_info=error)
    return Refusal(500, f"The server raised {type(error).__name__}. Its log has the details.")


def _one_line(message: str) -> str:
    """A message can quote a client, who must not write the log."""
    return "".join(character if character.isprintable() else " " for character in message[:1000])


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # As ASCII, since text from a client can hold lone surrogates.
    return Response(json.dumps(content, default=str), status, headers, media_type="application/json")


async def _refused(request: Request, refusal: Refusal) -> Response:
    return _json({"error": str(refusal)}, refusal.status, refusal.headers)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    routes = ", ".join([*(f"POST {route}" for route in PROTOCOLS), "GET /health", "GET /metrics"])
    return _json({"error": f"{error.detail}. The routes are {routes}."}, error.status_code, error.headers)
