import json
from contextlib import contextmanager

import httpx
import pytest

from benchmarks.serving import running_server

# A row with a `gate` waits until that file exists, so a test decides how long rows stay in the queue.
REWARDS = """
import os, time

def letters(prompt, response, gate=None, answer=None, **columns):
    deadline = time.monotonic() + 60
    while gate and not os.path.exists(gate) and time.monotonic() < deadline:
        time.sleep(0.01)
    if response == "fail":
        raise ValueError("cannot count this")
    return None if response == "skip" else {"score": len(response), "prompt": prompt, "answer": answer}
"""


@pytest.fixture(scope="session")
def letters_config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "letters.py").write_text(REWARDS)
    scorer = {"type": "python", "function": "letters.py:letters", "run_in": "threads", "weight": 2}
    (folder / "rewards.yaml").write_text(json.dumps({"scorers": {"letters": scorer}}))
    return folder / "rewards.yaml"


def client_of(server, **options):
    return httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=60, trust_env=False, **options)


@contextmanager
def served(*arguments, **options):
    with running_server(*arguments, **options) as server, client_of(server) as client:
        yield server, client


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"mindspeed_reward_{name}"))
