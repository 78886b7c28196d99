"""Whether `serve`'s memory, open files and processes stay flat over many requests.

python -m benchmarks.soak_serve [--model FOLDER]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.serving import Server, post_each, running_server

ROUNDS = 10
MAX_GROWTH_MB = 20


class Usage(NamedTuple):
    megabytes: float
    files: int
    threads: int
    processes: int


def usage(server: Server) -> Usage:
    time.sleep(0.5)  # for the server to see that the clients have gone
    processes = server.processes()
    return Usage(
        sum(process.memory_info().rss for process in processes) / 2**20,
        sum(process.num_fds() for process in processes),
        sum(process.num_threads() for process in processes),
        len(processes),
    )


def request(number: int) -> tuple[str, dict[str, Any], int]:
    """A route, a body and the status to expect. Every route and some refusals; no text comes twice."""
    prompt, response = f"Add {number // 4} and 1.", f"It is \\boxed{{{number}}}."
    if number % 50 == 0:
        return "/v1/score", {"rows": [{"prompt": prompt}]}, 400
    if number % 10 == 1:
        return "/get_reward", {"query": [prompt + response], "prompts": [prompt], "labels": [str(number)]}, 200
    if number % 10 == 2:
        return "/classify", {"input": prompt + response, "use_activation": False}, 200
    answer = f"{number - 1} + 1" if number % 100 == 3 else number  # only an expression reaches math's process pool
    return "/v1/score", {"rows": [{"prompt": prompt, "response": response, "task": "sum", "answer": answer}]}, 200


def write_config(folder: Path, model: str | None) -> Path:
    if model is None:
        from tests.tiny_models import save_tiny_model

        model = str(save_tiny_model(folder / "model"))
    scorers = {
        # The prefix cache is meant to grow, up to its limit. A small one reaches that in the first round.
        "model": {"type": "model", "model": model, "cache_mb": 4},
        "correct": {"type": "math", "when": {"task": ["sum"]}, "workers": 1},
        "repeats": {"type": "repetition"},
    }
    (folder / "rewards.yaml").write_text(json.dumps({"scorers": scorers}))
    return folder / "rewards.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--model", help="by default, a tiny random one")
    options = parser.parse_args()
    size, readings = options.requests // ROUNDS, []
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_server("-c", write_config(Path(scratch), options.model)) as server,
    ):
        print("requests      MB  files  threads  processes")
        for start in range(0, size * ROUNDS, size):
            requests = [request(number) for number in range(start, start + size)]
            answers = post_each(server.port, [(route, body) for route, body, _ in requests])
            for (_, body, wanted), (status, answer) in zip(requests, answers, strict=True):
                if status != wanted or any(result["status"] != "ok" for result in answer.get("results", ())):
                    raise SystemExit(f"{body} got {status}: {answer}")
            readings.append(usage(server))
            print("{:8,} {:7.1f} {:6} {:8} {:10}".format(start + size, *readings[-1]), flush=True)
    first, last = readings[0], readings[-1]
    if last.megabytes > first.megabytes + MAX_GROWTH_MB or last.files > first.files or last.processes > first.processes:
        raise SystemExit(f"Not flat: from {first} to {last}.")
    print(f"Flat: memory changed by {last.megabytes - first.megabytes:+.1f} MB after the first round.")


if __name__ == "__main__":
    main()
