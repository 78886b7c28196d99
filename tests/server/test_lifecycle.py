import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi import Request

from benchmarks.serving import running_server
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.server import admission
from mindspeed_reward.server.lifecycle import warn_if_exposed
from tests.server.conftest import client_of, metric, served


def test_a_token_guards_all_but_health(letters_config):
    with served("-c", letters_config, env=os.environ | {"MINDSPEED_REWARD_TOKEN": "sesame"}) as (server, client):

        def status(**options):
            return client.post("/classify", json={"input": "a"}, **options).status_code

        assert status(headers={"Authorization": "Bearer sesame"}) == status(auth=("anyone", "sesame")) == 200
        wrong = [b"Bearer other", b"Bearer", b"sesame", b"Basic !", b"Basic \xe9", b"Bearer \xe9"]
        assert {status(), *(status(headers={"Authorization": header}) for header in wrong)} == {401}
        assert (client.get("/metrics").status_code, client.get("/health").status_code) == (401, 200)
        assert "sesame" not in server.log


@pytest.mark.parametrize(
    ("host", "token", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "t", False), ("127.0.0.1", None, False)]
)
def test_listening_beyond_loopback_without_a_token_warns(host, token, warns, caplog):
    warn_if_exposed(host, load_config({"scorers": {"passes": {"type": "code"}}}), token)
    assert ("run code here" in caplog.text) == warns


def hold_a_request(pool, client, gate):
    held = pool.submit(client.post, "/v1/score", json={"rows": [{"prompt": "p", "response": "abc", "gate": str(gate)}]})
    while not metric(client, "queued_rows") and not held.done():
        time.sleep(0.01)
    return held


def test_sigterm_finishes_what_was_accepted(letters_config, tmp_path):
    with served("-c", letters_config) as (server, client), ThreadPoolExecutor(1) as pool:
        held = hold_a_request(pool, client, tmp_path / "open")
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(httpx.TransportError):
            for _ in range(1000):
                client.get("/health")
                time.sleep(0.01)
        assert not held.done()
        (tmp_path / "open").touch()
        assert held.result().json()["results"][0]["reward"] == 6
        assert server.process.wait(30) == 0


def test_a_stalled_body_does_not_hold_a_shutdown(letters_config):
    with served("-c", letters_config) as (server, client), socket.create_connection(("127.0.0.1", server.port)) as slow:
        slow.sendall(b"POST /v1/score HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
        client.get("/health")
        server.process.send_signal(signal.SIGTERM)
        assert slow.recv(1000).startswith(b"HTTP/1.1 503")  # and not the 408 of a minute later
        assert server.process.wait(30) == 0


def test_a_second_signal_stops_at_once(letters_config, tmp_path):
    with served("-c", letters_config) as (server, client), ThreadPoolExecutor(1) as pool:
        hold_a_request(pool, client, tmp_path / "never")
        server.process.send_signal(signal.SIGINT)
        server.wait_for_log("Finishing the 1 ")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 1
        assert "1 responses unanswered" in server.log
        assert "Traceback" not in server.log


def test_a_port_in_use_is_refused_before_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "mindspeed_reward", "serve", "--model", tmp_path, "--port", str(port)]
        run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode == 2
    assert run.stderr == f"Error: Port {port} on 127.0.0.1 is in use. Stop what uses it, or pass another --port.\n"


def test_health_is_503_until_the_scorers_are_ready(tmp_path):
    (tmp_path / "slow.py").write_text("import sys, time\nprint('loading', file=sys.stderr)\ntime.sleep(60)")
    scorer = {"type": "python", "function": "slow.py:f", "run_in": "threads"}
    (tmp_path / "rewards.yaml").write_text(json.dumps({"scorers": {"slow": scorer}}))
    with running_server("-c", tmp_path / "rewards.yaml", wait=False) as server:
        server.wait_for_log("loading")
        server.port = next(one.laddr.port for one in server.processes()[0].net_connections() if one.status == "LISTEN")
        with client_of(server) as client:
            assert client.get("/health").status_code == 503
            assert client.post("/classify", json={"input": "a"}).status_code == 503
        server.process.terminate()
        assert server.process.wait(30) == 0


def unfinished_request(size):
    chunks = [{"type": "http.request", "body": b" " * size, "more_body": True}]

    async def receive():
        return chunks.pop() if chunks else await asyncio.Event().wait()

    return Request({"type": "http", "headers": []}, receive)


def test_bodies_that_never_end_are_bounded_in_size_and_time(monkeypatch):
    monkeypatch.setattr(admission, "_BODY_SECONDS", 0.2)
    backlog, statuses = admission.Backlog(max_body_mb=1, max_queue=10, max_reply_mb=1), []

    async def send():
        with backlog.claim() as claim:
            try:
                await backlog.read_body(unfinished_request(2**20), claim)
            except admission.Refusal as refusal:
                statuses.append(refusal.status)

    async def send_five():
        await asyncio.gather(*(send() for _ in range(5)))

    for _ in range(2):  # the second time shows that the first gave its room back
        statuses.clear()
        asyncio.run(send_five())
        assert statuses == [503, 408, 408, 408, 408]
