"""A `serve` process on loopback and its clients, for the serving benchmarks and tests."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_START_SECONDS = 300
_ANSWER_SECONDS = 300


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    port: int = 0

    @property
    def log(self) -> str:
        return self.log_file.read_text()

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            ended = self.process.poll() is not None
            if found := re.search(pattern, self.log):
                return found
            if ended or time.monotonic() > deadline:
                raise RuntimeError(f"The server never said {pattern!r}:\n{self.log}")
            time.sleep(0.05)

    def processes(self) -> list[psutil.Process]:
        server = psutil.Process(self.process.pid)
        return [server, *server.children(recursive=True)]

    def ranks(self) -> list[psutil.Process]:
        """The Ray actors that hold this server's model."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if "".join(process.cmdline()[:1]).startswith("ray::_Rank"):
                    found.append(process)
        return found


@contextmanager
def running_server(*arguments: Any, wait: bool = True, **popen: Any) -> Iterator[Server]:
    command = [sys.executable, "-m", "mindspeed_reward", "serve", "--port", "0", *map(str, arguments)]
    with tempfile.NamedTemporaryFile() as log:
        server = Server(subprocess.Popen(command, stdout=log, stderr=log, **popen), Path(log.name))
        try:
            if wait:
                server.port = int(server.wait_for_log(r"Ready on http://127\.0\.0\.1:(\d+)")[1])
            yield server
        finally:
            server.process.terminate()
            try:
                server.process.wait(60)
            finally:
                server.process.kill()


def post_each(
    port: int,
    requests: Sequence[tuple[str, Mapping[str, Any]]],
    clients: int = 32,
    after: Callable[[int], None] = lambda answered: None,
) -> list[tuple[int, Any]]:
    """Each request's status and answer. A client waits for one answer before its next request, and never retries."""
    answers: list[tuple[int, Any]] = [(0, None)] * len(requests)
    pending, answered, lock = iter(enumerate(requests)), 0, threading.Lock()

    def client() -> None:
        nonlocal answered
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_ANSWER_SECONDS)) as connection:
            while True:
                with lock:
                    position, request = next(pending, (0, None))
                if request is None:
                    return
                route, body = request
                connection.request("POST", route, json.dumps(body).encode(), {"Content-Type": "application/json"})
                response = connection.getresponse()
                answers[position] = response.status, json.loads(response.read())
                with lock:
                    answered += 1
                    after(answered)

    with ThreadPoolExecutor(clients) as pool:
        for running in [pool.submit(client) for _ in range(clients)]:
            running.result()
    return answers


def score_each(port: int, rows: Sequence[Mapping[str, Any]], **options: Any) -> list[float | None]:
    """One request a row. None stands for a request that got no reward."""
    answers = post_each(port, [("/v1/score", {"rows": [row]}) for row in rows], **options)
    return [answer["results"][0]["reward"] if status == 200 else None for status, answer in answers]
