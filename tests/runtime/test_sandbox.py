"""The limits of every local sandbox. Every greedy program here also stops by itself."""

import asyncio
import os
import site
import tempfile

import psutil
import pytest

from tests.runtime.sandboxes import LOCAL_SANDBOXES, open_or_skip
from tests.scorers.scoring import eventually, our_processes, score_one

LIMITS = {"memory_mb": 200, "max_processes": 4, "max_output_mb": 1}
FORKS = """
import os, time
started = 0
for _ in range(30):
    try:
        if os.fork() == 0:
            time.sleep(20)
            os._exit(0)
        started += 1
    except OSError:
        pass
"""


@pytest.fixture(scope="module", params=LOCAL_SANDBOXES)
def rewards(request):
    with open_or_skip(request.param, timeout=60, **LIMITS) as opened:
        yield opened


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("hoard = bytearray(400 << 20)", "memory_limit"),
        (
            "import os, time\nfor _ in range(2):\n    if os.fork() == 0: break\n"
            "hoard = b'x' * (100 << 20)\ntime.sleep(20)",
            "memory_limit",
        ),
        ("import time\nfor n in range(300): open(str(n), 'wb').truncate(1 << 20)\ntime.sleep(20)", "memory_limit"),
        ("for _ in range(10_000): print('x' * 1000)", "output_limit"),
        ("import sys\nfor _ in range(10_000): sys.stderr.write('x' * 1000)", "output_limit"),
        ("open('large', 'wb').write(bytes(5 << 20))", "output_limit"),
        (FORKS, "process_limit"),
        (
            "import threading, time\nfor _ in range(4): threading.Thread(target=time.sleep, args=[20]).start()\n"
            "time.sleep(20)",
            "process_limit",
        ),
    ],
)
def test_a_breached_limit_is_a_wrong_answer(rewards, program, outcome):
    before = our_processes()
    result = score_one(rewards, program, tests="assert True")
    assert (result.status, result.reward, result.extras["it"]["outcome"]) == ("ok", 0, outcome)
    assert our_processes() <= before


@pytest.mark.skipif(os.geteuid() != 0, reason="it is about root, whom the kernel's process limit exempts")
def test_the_kernel_refuses_roots_program_more_processes(rewards):
    # Children that have ended still count until they are reaped, and these are reaped before anything is judged.
    program = FORKS.replace("time.sleep(20)", "pass") + "for _ in range(started): os.wait()"
    extras = score_one(rewards, program, tests="assert started < 8").extras["it"]
    assert extras["outcome"] == "process_limit" or extras["passed"] == 1
    assert score_one(rewards, "import os", tests="assert os.getuid() != 0").reward == 1


def test_a_program_within_its_limits_may_use_processes_and_files(rewards):
    program = (
        "import multiprocessing, subprocess, sys, tempfile\n"
        "count = multiprocessing.Value('i', 0)\n"
        "child = multiprocessing.Process(target=setattr, args=(count, 'value', 5))\n"
        "child.start(), child.join()\n"
        "assert count.value == 5\n"
        "with tempfile.TemporaryFile() as file: file.write(b'x')\n"
        "open('notes.txt', 'w').write('x')\n"
        "said = subprocess.check_output([sys.executable, '-c', 'print(7)'])"
    )
    assert score_one(rewards, program, tests="assert said == b'7\\n'").extras["it"]["outcome"] == "passed"


def test_rows_share_neither_files_nor_our_environment(rewards, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    program = "import os\nfound = os.listdir()\nopen('left', 'w').close()"
    tests = "assert found == [] and 'JUDGE_KEY' not in os.environ"
    assert [score_one(rewards, program, tests=tests).reward for _ in range(2)] == [1, 1]


def test_a_python_installed_under_tmp_does_not_count_as_a_programs_memory(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as packages:
        os.chmod(packages, 0o755)
        with open(f"{packages}/large.so", "wb") as library:
            library.truncate(2**31)
        installed = site.getsitepackages()
        monkeypatch.setattr(site, "getsitepackages", lambda: [*installed, packages])
        with open_or_skip("bubblewrap") as rewards:
            tests = f"assert os.listdir({packages!r}) == ['large.so'] and os.listdir() == []"
            assert score_one(rewards, "import os, time\ntime.sleep(0.5)", tests=tests).reward == 1


@pytest.mark.parametrize("sandbox", LOCAL_SANDBOXES)
def test_a_sleeper_is_stopped_and_nothing_is_left(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    marker = f"30.{os.getpid()}"
    detach = f"import subprocess, time\nsubprocess.Popen(['sleep', '{marker}'], start_new_session=True)\n"
    with open_or_skip(sandbox, timeout=1, workers=1) as rewards:
        responses = [detach + "time.sleep(30)", detach]
        sleeper, queued = rewards.score([{"prompt": "p", "responses": responses, "tests": "assert True"}])
        assert not [
            process for process in psutil.process_iter(["cmdline"]) if marker in (process.info["cmdline"] or ())
        ]
    assert (sleeper.status, sleeper.reward, sleeper.extras["it"]["outcome"]) == ("ok", 0, "timeout")
    assert queued.reward == 1
    assert list(tmp_path.iterdir()) == []


def test_a_cancelled_rows_program_ends_at_once(rewards):
    marker = f"300.{os.getpid()}"

    def is_sleeping():
        return any(marker in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))

    async def cancel():
        row = {"prompt": "p", "response": f"import os\nos.system('sleep {marker}')", "tests": "assert True"}
        scoring = asyncio.ensure_future(rewards.ascore([row]))
        assert await asyncio.to_thread(eventually, is_sleeping)
        scoring.cancel()
        assert await asyncio.to_thread(eventually, lambda: not is_sleeping(), 30)  # Its own limit is 60.

    asyncio.run(cancel())
