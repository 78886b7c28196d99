"""How long a step waits for a slow judge after its last response is generated.

python -m benchmarks.judge
"""

import argparse
import json
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from mindspeed_reward import Pipeline

Row = dict[str, str]


class SlowJudge(ThreadingHTTPServer):
    """Stands in for a model server with room for every call: each takes the same time."""

    request_queue_size = 1024

    def __init__(self, seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.seconds = seconds
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: SlowJudge

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(self.server.seconds)
        body = json.dumps({"choices": [{"message": {"content": "Score: 7"}, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def serial_loop(base_url: str, rows: Iterator[Row]) -> list[float | None]:
    def rate(row: Row) -> float:
        request = {"model": "judge", "messages": [{"role": "user", "content": f"{row['prompt']}\n{row['response']}"}]}
        answer = client.post(f"{base_url}/chat/completions", json=request).json()
        return int(answer["choices"][0]["message"]["content"].split()[-1]) / 10

    with httpx.Client(trust_env=False, timeout=None) as client:
        return [rate(row) for row in list(rows)]


def score_afterwards(pipeline: Pipeline, rows: Iterator[Row]) -> list[float | None]:
    return [result.reward for result in pipeline.score(rows)]


def submit_each(pipeline: Pipeline, rows: Iterator[Row]) -> list[float | None]:
    futures = [pipeline.submit(row) for row in rows]
    return [future.result().reward for future in futures]


def wait_after_last(rate: Callable[[Iterator[Row]], list[float | None]], responses: int, per_second: float) -> float:
    started = time.perf_counter()

    def generate() -> Iterator[Row]:
        for number in range(1, responses + 1):
            time.sleep(max(0.0, started + number / per_second - time.perf_counter()))
            yield {"prompt": f"Question {number // 8}", "response": f"Answer {number}. " * 100}

    rewards = rate(generate())
    # From when the last response was due, so that time spent in `submit` counts against us.
    waited = time.perf_counter() - (started + responses / per_second)
    if rewards != [0.7] * responses:
        raise SystemExit(f"wrong rewards: {rewards}")
    return waited


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=int, default=40)
    parser.add_argument("--per-second", type=float, default=20, help="responses generated a second")
    parser.add_argument("--judge-seconds", type=float, default=1)
    options = parser.parse_args()
    print(f"{options.responses} responses at {options.per_second:g} a second; a call takes {options.judge_seconds:g} s")
    with SlowJudge(options.judge_seconds) as judge:
        config = {"scorers": {"rated": {"type": "judge", "base_url": judge.base_url, "model": "judge"}}}
        with Pipeline.from_config(config) as pipeline:
            contenders: dict[str, Callable[[Iterator[Row]], list[float | None]]] = {
                "submit, as each is generated": lambda rows: submit_each(pipeline, rows),
                "score, after the last": lambda rows: score_afterwards(pipeline, rows),
                "a serial loop, after the last": lambda rows: serial_loop(judge.base_url, rows),
            }
            waits = {
                name: wait_after_last(rate, options.responses, options.per_second) for name, rate in contenders.items()
            }
        judge.shutdown()
    serial = waits["a serial loop, after the last"]
    for name, wait in waits.items():
        print(f"{name:<32}{wait:6.2f} s after the last response  {serial / wait:5.1f}x")


if __name__ == "__main__":
    main()
