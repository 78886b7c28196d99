"""Taking the port, loading the scorers, and stopping without losing what was accepted."""

import errno
import ipaddress
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import uvicorn
from fastapi import FastAPI

from mindspeed_reward.errors import RefusedError, RewardError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.server.admission import Backlog
from mindspeed_reward.server.app import Service
from mindspeed_reward.sharing import Host

logger = logging.getLogger(__name__)

_WAITING_CONNECTIONS = 4096
# Longer than clients keep theirs, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        listener = socket.create_server(address, family=family, backlog=_WAITING_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise RefusedError(f"Port {port} on {host} is in use. Stop what uses it, or pass another --port.") from None
        raise RefusedError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from None
    # Connections inherit it. Without it, an answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def warn_if_exposed(host: str, config: PipelineConfig, token: str | None) -> None:
    if token or ipaddress.ip_address(host).is_loopback:
        return
    runs_code = any(scorer.runs_responses for scorer in config.scorer_classes().values())
    logger.warning(
        "Listening on %s with no token: whoever reaches this port can %s. Set MINDSPEED_REWARD_TOKEN.",
        host,
        "run code here, through the `code` scorer" if runs_code else "use the scorers",
    )


def serve(
    listener: socket.socket,
    config: PipelineConfig,
    backlog: Backlog,
    token: str | None,
    say: Callable[[str], None],
    teacher_name: str | None = None,
) -> None:
    """Answer on `listener` until SIGTERM or Ctrl-C. Call it from the main thread."""
    host, port = listener.getsockname()[:2]
    warn_if_exposed(host, config, token)
    with closing(Service(backlog, token)) as service, _http_thread(service.app(), listener) as (server, thread):
        pipeline = Host(Runner(config))
        with closing(pipeline), _stop_requests() as requests:
            service.open(pipeline, teacher_name)
            say(f"Ready on http://{f'[{host}]' if ':' in host else host}:{port}")
            _wait(lambda: len(requests) > 0 or not thread.is_alive())
            if not requests:
                raise RewardError("The HTTP server stopped by itself. The lines above say why.")
            say(f"Finishing the {backlog.rows:,} responses that were accepted. A second signal stops at once.")
            backlog.stop_waiting_for_bodies()
            server.should_exit = True
            _wait(lambda: len(requests) > 1 or not thread.is_alive())
            if thread.is_alive() and backlog.rows:
                raise RewardError(f"Stopped with {backlog.rows:,} responses unanswered.")


@contextmanager
def _http_thread(app: FastAPI, listener: socket.socket) -> Iterator[tuple[uvicorn.Server, threading.Thread]]:
    """Off the main thread, so that /health answers while that loads the scorers, and signals stay ours."""
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        backlog=_WAITING_CONNECTIONS,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listener],), name="reward-http", daemon=True)
    thread.start()
    try:
        yield server, thread
    finally:
        server.should_exit = server.force_exit = True
        thread.join(timeout=5)


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait(done: Callable[[], bool]) -> None:
    while not done():
        time.sleep(0.05)
