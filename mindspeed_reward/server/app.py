"""The server's routes."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mindspeed_reward.errors import InputError, RewardError, RowError
from mindspeed_reward.rows.binary_results import MEDIA_TYPE, pack_results
from mindspeed_reward.sample import Sample
from mindspeed_reward.server.admission import (
    Backlog,
    Claim,
    Refusal,
    check_caller,
    check_row_count,
    parse_body,
    unavailable,
)
from mindspeed_reward.server.classify import answer_inputs, read_inputs
from mindspeed_reward.server.conversations import ConversationReader
from mindspeed_reward.server.metrics import ServerMetrics
from mindspeed_reward.server.protocols import PROTOCOLS, Body
from mindspeed_reward.server.reply_sizes import least_values, values_in
from mindspeed_reward.server.teachers.directory import TEACHER_ROUTES, TeacherCall, Teachers
from mindspeed_reward.sharing import Host, submitted
from mindspeed_reward.types import Reward

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Takes the route, the request, its body, and its share of the queue.
_Answer = Callable[[str, Request, bytearray, Claim], Awaitable[Response]]

# Past these sizes, reading and writing JSON would hold up the other requests.
_INLINE_BYTES = 64 * 2**10
_INLINE_ROWS = 64


class Service:
    """The HTTP application. It answers 503 until `open` has given it a pipeline."""

    def __init__(self, backlog: Backlog, token: str | None) -> None:
        self._backlog = backlog
        self._token = token
        self._host: Host | None = None
        self._metrics = ServerMetrics(lambda: backlog.rows)
        # Submitting can block. One thread keeps the requests in their order of arrival.
        self._intake = ThreadPoolExecutor(1, "reward-intake")

    def open(self, host: Host, teacher_name: str | None = None) -> None:
        self._teachers = Teachers(host.runner, teacher_name)
        self._conversations = ConversationReader(host.runner)
        self._digests = host.runner.digests
        self._host = host

    def app(self) -> FastAPI:
        # The generated pages would load scripts from another host.
        app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refused, HTTPException: _no_such_route})
        for route in PROTOCOLS:
            app.add_route(route, partial(self._post, route, self._score), ["POST"])
        app.add_route("/classify", partial(self._post, "/classify", self._classify), ["POST"])
        app.add_route("/seed_session", self._seed_session, ["POST"])
        app.add_route("/metrics", self._show_metrics, ["GET"])
        # The second is for a client that can change only its URL, and must pick one of several teachers.
        for start in ("", "/teachers/{teacher}"):
            for route in TEACHER_ROUTES:
                app.add_route(start + route, partial(self._post, route, self._teach), ["POST"])
            app.add_route(start + "/v1/models", self._list_teachers, ["GET"])
            app.add_route(start + "/health", self._health, ["GET"])
            app.add_route(start + "/health_generate", self._health, ["GET"])
        return app

    def _ready_host(self) -> Host:
        if self._host is None:
            raise unavailable("The scorers are still loading. Wait until GET /health answers 200.")
        return self._host

    async def _health(self, request: Request) -> Response:
        self._ready_host()
        return _json({"status": "ok", "digests": self._digests})

    async def _list_teachers(self, request: Request) -> Response:
        check_caller(request, self._token)
        self._ready_host()
        return _json(self._teachers.listing(request.path_params.get("teacher")))

    async def _seed_session(self, request: Request) -> Response:
        """NeMo Gym's agents call it before each episode. We keep no state."""
        check_caller(request, self._token)
        return _json({})

    async def _show_metrics(self, request: Request) -> Response:
        check_caller(request, self._token)
        if self._host is not None:
            self._metrics.add_counts(await asyncio.to_thread(self._host.runner.metrics))
        return Response(self._metrics.text(), media_type="text/plain; version=0.0.4")

    async def _post(self, route: str, answer: _Answer, request: Request) -> Response:
        """Admit a request, have it answered, and count it. Any error becomes a refusal."""
        started = time.monotonic()
        try:
            check_caller(request, self._token)
            self._ready_host()
            with self._backlog.claim() as claim:
                raw = await self._backlog.read_body(request, claim)
                response = await answer(route, request, raw, claim)
        except Exception as error:
            refusal = _as_refusal(error)
            # OpenRLHF swallows errors, so this line may be the only sign of one.
            logger.warning("POST %s answered %d: %s", route, refusal.status, _one_line(str(refusal)))
            response = await _refused(request, refusal)
        self._metrics.add_request(route, response.status_code, time.monotonic() - started)
        return response

    async def _score(self, route: str, request: Request, raw: bytearray, claim: Claim) -> Response:
        host = self._ready_host()
        protocol = PROTOCOLS[route]
        gives_arrays = route == "/v1/score"
        is_binary = gives_arrays and MEDIA_TYPE in request.headers.get("accept", "")

        def read() -> tuple[Body, list[Sample]]:
            body = parse_body(raw)
            return body, protocol.read(body, host.config, self._backlog.max_rows)

        body, samples = await _run(read, inline=len(raw) <= _INLINE_BYTES)
        rewards = await self._rewards(request, samples, claim, as_json=gives_arrays and not is_binary)
        values = values_in(rewards) if gives_arrays else 0
        self._backlog.check_reply(values, is_binary)
        if is_binary and values:
            return Response(await asyncio.to_thread(pack_results, rewards), media_type=MEDIA_TYPE)
        inline = len(rewards) <= _INLINE_ROWS and len(raw) <= _INLINE_BYTES and not values
        return await _run(lambda: _json(protocol.answer(body, rewards, host.config)), inline=inline)

    async def _classify(self, route: str, request: Request, raw: bytearray, claim: Claim) -> Response:
        config, reader = self._ready_host().config, self._conversations

        def read() -> tuple[Body, list[Sample]]:
            body = parse_body(raw)
            return body, read_inputs(body, reader, self._backlog.max_rows)

        inline = len(raw) <= _INLINE_BYTES and not reader.has_model
        body, samples = await _run(read, inline=inline)
        rewards = await self._rewards(request, samples, claim, as_json=False)
        return await _run(
            lambda: _json(answer_inputs(body, rewards, config, reader.count_tokens(samples))), inline=inline
        )

    async def _rewards(self, request: Request, samples: list[Sample], claim: Claim, *, as_json: bool) -> list[Reward]:
        """`as_json` says that the rows' arrays will be written as JSON. They are made even if they are not sent."""
        host = self._ready_host()
        self._backlog.check_reply(least_values(samples, host.config), is_binary=not as_json)
        self._backlog.add_rows(len(samples), claim)
        rewards = await _unless_client_leaves(request, submitted(lambda: host.submit(samples), self._intake))
        self._metrics.add_rewards(rewards)
        return rewards

    async def _teach(self, route: str, request: Request, raw: bytearray, claim: Claim) -> Response:
        def read() -> TeacherCall:
            body = TEACHER_ROUTES[route].parse(parse_body(raw))
            check_row_count(len(body.sequences()), self._backlog.max_rows)
            return self._teachers.call(body, request.path_params.get("teacher"))

        call = await asyncio.to_thread(read)
        self._backlog.check_reply(call.value_count, is_binary=False)
        self._backlog.add_rows(len(call.sequences), claim)
        scores = await _unless_client_leaves(request, submitted(call.start, self._intake))
        return StreamingResponse(call.reply(scores), media_type="application/json")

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
    posts = (f"POST {route}" for route in (*PROTOCOLS, "/classify", *TEACHER_ROUTES))
    routes = ", ".join([*posts, "GET /v1/models", "GET /health", "GET /metrics"])
    return _json({"error": f"{error.detail}. The routes are {routes}."}, error.status_code, error.headers)
