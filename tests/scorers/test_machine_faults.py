"""A 0 must be the policy's doing: not the machine's, and not our harness's."""

import contextlib
import json
import os
import random
import subprocess
import sys
import threading
import time
from itertools import takewhile

import psutil
import pytest

from mindspeed_reward.runtime.cancellation import Cancellation, Cancelled
from mindspeed_reward.runtime.sandbox import protocol
from mindspeed_reward.runtime.sandbox.local import open_local_sandbox
from mindspeed_reward.runtime.sandbox.protocol import Job
from tests.runtime.sandboxes import ISOLATING_SANDBOXES, LOCAL_SANDBOXES, open_or_skip
from tests.scorers.scoring import eventually, is_running, our_processes, pipeline, score_one

# It names its process, so that a test can find it, and then computes for a while.
WORKS = """
import ctypes, time
ctypes.CDLL(None).prctl(15, b'right-program')
while time.process_time() < {seconds}: pass
done = True
print(1)
"""
SHAPES = {"assertions": "assert done", "cases": [{"input": "", "output": "1"}]}


def next_program(seen=()):
    """The process of WORKS, once one runs."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        for process in our_processes():
            with contextlib.suppress(psutil.Error):
                if process.name() == "right-program" and process not in seen:
                    return process
    raise TimeoutError


def start(rewards, tests, seconds=0.3):
    return rewards.submit({"prompt": "p", "response": WORKS.format(seconds=seconds), "tests": tests})


@pytest.mark.parametrize("tests", SHAPES.values(), ids=SHAPES)
def test_time_without_a_core_is_not_charged(tests):
    with pipeline("code", timeout=0.6) as rewards:
        pending = start(rewards, tests)
        program = next_program()
        program.suspend()
        time.sleep(1.2)
        program.resume()
        assert pending.result().reward == 1


def test_a_program_that_never_gets_a_core_fails_its_row(monkeypatch):
    with pipeline("code") as rewards:
        monkeypatch.setattr(protocol, "backstop_seconds", lambda _: 0.1)
        result = start(rewards, SHAPES["cases"], seconds=8).result()
    assert result.reward is None
    assert "waiting for its CPU time" in result.errors["it"]


@pytest.mark.parametrize("tests", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("stall", ["while True: pass", "import time\ntime.sleep(60)"])
def test_a_stalling_program_scores_0(stall, tests):
    with pipeline("code", timeout=0.2) as rewards:
        result = score_one(rewards, stall, tests=tests)
    assert (result.reward, result.extras["it"]["outcome"]) == (0, "timeout")


@pytest.mark.parametrize("sandbox", ISOLATING_SANDBOXES)
@pytest.mark.parametrize("victim", ["the program", "its supervisor", "the outermost process"])
def test_a_sandbox_killed_from_outside_is_run_again(sandbox, victim):
    with open_or_skip(sandbox) as rewards:
        pending = start(rewards, SHAPES["assertions"])
        program = next_program()
        ancestors = list(takewhile(lambda parent: parent.pid != os.getpid(), program.parents()))
        {"the program": program, "its supervisor": ancestors[0], "the outermost process": ancestors[-1]}[victim].kill()
        assert pending.result().reward == 1


def test_a_program_that_is_killed_every_time_fails_its_row():
    with pipeline("code") as rewards:
        pending, killed = start(rewards, SHAPES["cases"], seconds=8), []
        for _ in range(4):
            killed.append(next_program(killed))
            killed[-1].kill()
        assert "SIGKILL (tried 4 times)" in pending.result().errors["it"]


def test_a_program_that_kills_itself_scores_0():
    with pipeline("code") as rewards:
        result = score_one(rewards, "import os\nos.kill(os.getpid(), 9)", tests="assert done")
    assert (result.reward, result.extras["it"]["outcome"]) == (0, "crash")


def test_a_json_worker_killed_from_outside_is_replaced():
    before = our_processes()
    with pipeline("json", schema={"type": "array"}) as rewards:
        assert score_one(rewards, "[]").reward == 1
        for process in our_processes() - before:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert score_one(rewards, "[]").reward == 1


COUNTER = "class Counter:\n    n = 0\n    def up(self):\n        self.n += 1\n        return self.n"


@pytest.mark.parametrize(
    ("calls", "cases", "settings"),
    [(10_000, 200, {"timeout": 0.2}), pytest.param(100_000, 10_000, {}, marks=pytest.mark.full)],
)
def test_the_harnesss_own_cost_is_not_charged(calls, cases, settings):
    many_calls = f"counter = Counter()\nfor n in range({calls}): assert counter.up() == n + 1"
    many_cases = [{"input": str(n), "output": str(n)} for n in range(cases)]
    with pipeline("code", **settings) as rewards:
        assert score_one(rewards, COUNTER, tests=many_calls).reward == 1
        assert score_one(rewards, "print(input())", tests=many_cases).reward == 1


@pytest.mark.parametrize("sandbox", LOCAL_SANDBOXES)
def test_a_cancel_in_the_first_milliseconds_ends_the_sandbox(sandbox):
    open_or_skip(sandbox).close()
    sleeper = Job("import time\ntime.sleep(40)", 60, 1 << 30, 1 << 20, 4, inputs=[""])
    with contextlib.closing(open_local_sandbox(sandbox)) as opened:
        for milliseconds in (0, 1, 2, 3, 4, 6, 8, 10, 15, 25, 50):
            cancellation, started = Cancellation(), time.monotonic()
            threading.Timer(milliseconds / 1000, cancellation.request).start()
            with cancellation.governing(), pytest.raises(Cancelled):
                opened.run(sleeper)
            assert time.monotonic() - started < 30  # It did not wait for the sleeper.


# For each delay, it forks an owner that starts a sandbox and is killed after that many seconds.
KILLED_OWNERS = """
import json, os, sys, threading
from mindspeed_reward.runtime.sandbox.guest.processes import adopt_orphans
from mindspeed_reward.runtime.sandbox.local import open_local_sandbox
from mindspeed_reward.runtime.sandbox.protocol import Job

adopt_orphans()
sandbox = open_local_sandbox(sys.argv[1])
for delay in json.loads(sys.argv[2]):
    if not (owner := os.fork()):
        threading.Timer(delay, os.kill, [os.getpid(), 9]).start()
        sandbox.run(Job("import time; time.sleep(100)", 120, 1 << 30, 1 << 20, 4, inputs=[""]))
    os.waitpid(owner, 0)
print("killed", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("sandbox", ISOLATING_SANDBOXES)
def test_no_sandbox_outlives_an_owner_that_is_killed_as_it_starts(sandbox):
    open_or_skip(sandbox).close()
    chance = random.Random(0)
    delays = [chance.uniform(0, 0.012) for _ in range(15)] + [0.3]
    command = [sys.executable, "-c", KILLED_OWNERS, sandbox, json.dumps(delays)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"killed\n"
        orphans = psutil.Process(run.pid).children
        assert eventually(lambda: not any(map(is_running, orphans(recursive=True))), 30)
