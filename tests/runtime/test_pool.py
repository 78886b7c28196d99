"""Pool processes and temporary folders, from their start to after their run's end."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial

import psutil
import pytest

from mindspeed_reward.errors import RewardError
from mindspeed_reward.runtime import pool_worker
from mindspeed_reward.runtime.faults import MachineFault
from mindspeed_reward.runtime.folders import TemporaryFolder
from mindspeed_reward.runtime.loop import EventLoop
from mindspeed_reward.runtime.pool import ProcessPool, Stopped
from tests.scorers.scoring import eventually, is_running, our_processes

# Its handler evaluates the text that it is sent.
EVALUATOR = partial(eval, "lambda source: eval(source, {'os': __import__('os'), 'time': __import__('time')})")
BUSY_RUN = """
import sys, time, psutil
from mindspeed_reward import Pipeline

def stuck(prompt, response):
    import re, subprocess
    subprocess.Popen(["sleep", "60"], start_new_session=True)
    re.match("(a+)+$", "a" * 33 + "b")  # Minutes in C.

scorers = {
    "stuck": {"type": "python", "function": stuck, "run_in": "processes"},
    "thread": {"type": "python", "function": lambda response: time.sleep(200), "run_in": "threads"},
    "auto": {"type": "code", "timeout": 60},
    "plain": {"type": "code", "timeout": 60, "sandbox": "process"},
}
rewards = Pipeline.from_config({"scorers": scorers})
rewards.submit({"prompt": "p", "response": "import subprocess; subprocess.run(['sleep', '60'])", "tests": "assert 1"})
while sum(child.name() == "sleep" for child in psutil.Process().children(recursive=True)) < 3:
    time.sleep(0.05)
print("busy", flush=True)
sys.stdin.readline()
"""


@pytest.fixture
def pool():
    with contextlib.closing(ProcessPool("The pool", EVALUATOR, workers=1, memory_mb=100, attempts=2)) as opened:
        yield opened


@pytest.fixture
def loop():
    with contextlib.closing(EventLoop()) as opened:
        yield opened
        opened.cancel_all()


def ask(pool, source):
    return pool.call(source, 60)


def test_memory_is_capped(pool):
    assert ask(pool, "len(bytearray(50 << 20))") == 50 << 20
    assert ask(pool, "len(bytearray(200 << 20))") == Stopped(False, "ran out of memory")


def test_a_worker_that_keeps_memory_is_replaced_before_it_fills_up(pool):
    keep = "os.__dict__.setdefault('kept', []).append(bytearray(10 << 20)) or len(os.kept)"
    assert [ask(pool, keep) for _ in range(7)] == [1, 2, 3, 1, 2, 3, 1]


@pytest.mark.parametrize("stall", ["time.sleep(60)", "9 ** 9 ** 8"])
def test_a_call_that_sleeps_or_computes_for_too_long_times_out(pool, stall):
    assert pool.call(stall, 0.3).timed_out


def test_time_without_a_core_is_not_charged(pool, loop):
    worker = psutil.Process(ask(pool, "os.getpid()"))
    worker.suspend()
    future = loop.submit(pool.run("1 + 1", 0.2))
    time.sleep(1)
    worker.resume()
    assert future.result() == 2


def test_a_call_that_never_gets_a_core_is_tried_again_and_then_fails(pool, monkeypatch):
    monkeypatch.setattr(pool_worker, "backstop_seconds", lambda _: 0.2)
    with pytest.raises(MachineFault, match=r"4 times.*s of CPU"):
        ask(pool, "os.kill(os.getpid(), 19)")


def test_a_kill_is_the_machines_doing_and_a_crash_is_the_requests(pool):
    with pytest.raises(MachineFault, match="SIGKILL"):
        ask(pool, "os.kill(os.getpid(), 9)")
    assert "SIGABRT" in ask(pool, "os.abort()").reason


def test_a_process_killed_from_outside_is_replaced(pool, loop, tmp_path):
    idle = psutil.Process(ask(pool, "os.getpid()"))
    idle.kill()
    busy = psutil.Process(ask(pool, "os.getpid()"))
    marker = tmp_path / "started"
    future = loop.submit(
        pool.run(f"os.path.exists({str(marker)!r}) or [os.mkdir({str(marker)!r}), time.sleep(60)]", 90)
    )
    assert eventually(marker.exists)
    busy.kill()
    assert future.result() is True


def test_a_cancelled_call_ends_its_process_and_frees_its_place(pool, loop, tmp_path):
    process = psutil.Process(ask(pool, "os.getpid()"))
    future = loop.submit(pool.run(f"[os.mkdir({str(tmp_path / 'started')!r}), time.sleep(600)]", 900))
    assert eventually((tmp_path / "started").exists)
    future.cancel()
    assert loop.submit(pool.run("1 + 1", 60)).result(60) == 2
    assert not is_running(process)


def test_closing_ends_the_processes_and_fails_what_is_open(pool, loop):
    others = our_processes()
    ask(pool, "1")
    futures = [loop.submit(pool.run("time.sleep(60)", 90)) for _ in range(3)]
    pool.close()
    assert eventually(lambda: all(future.done() for future in futures))
    assert all(future.cancelled() or isinstance(future.exception(), RewardError) for future in futures)
    assert our_processes() <= others


@pytest.mark.parametrize("ending", ["exit", "SIGKILL"])
def test_nothing_outlives_an_unguarded_script_that_never_closes(ending, tmp_path, monkeypatch):
    script, temporary = tmp_path / "run.py", tmp_path / "temporary"
    script.write_text(BUSY_RUN)
    temporary.mkdir()
    environment = {**os.environ, "TMPDIR": str(temporary)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=environment, **pipes) as run:
        try:
            assert run.stdout.readline() == b"busy\n"
            children = psutil.Process(run.pid).children(recursive=True)
            if ending == "SIGKILL":
                run.kill()
            run.stdin.close()
            assert run.wait(30) == (0 if ending == "exit" else -signal.SIGKILL)
        finally:
            run.kill()
    assert eventually(lambda: not any(map(is_running, children)), 10)
    if ending == "SIGKILL":
        assert list(temporary.iterdir())
        monkeypatch.setattr(tempfile, "tempdir", str(temporary))
        TemporaryFolder().close()
    assert list(temporary.iterdir()) == []


def test_a_live_runs_folder_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with TemporaryFolder() as first, TemporaryFolder() as second:
        assert set(tmp_path.iterdir()) == {first.path, second.path}
    assert list(tmp_path.iterdir()) == []


def test_math_in_a_ray_actor():
    from mindspeed_reward.runtime.ray_connection import ray_connection

    class Checker:
        def check(self, responses):
            from mindspeed_reward import Pipeline

            with Pipeline.from_config({"scorers": {"it": {"type": "math", "timeout": 2}}}) as rewards:
                results = rewards.score([{"prompt": "p", "responses": responses, "answer": "0.5"}])
            return [result.reward for result in results]

    with ray_connection(num_cpus=1):
        import ray  # After the connection's module, which keeps it on loopback.

        actor = ray.remote(Checker).options(max_concurrency=2).remote()
        responses = [r"\boxed{\frac{1}{2}}", r"\boxed{\frac{1}{3}}", r"\boxed{9^{9^{9^{9}}}}"]
        assert ray.get(actor.check.remote(responses), timeout=180) == [1, 0, 0]
