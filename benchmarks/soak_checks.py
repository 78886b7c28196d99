"""Right answers under a hostile machine. None may score 0.

python -m benchmarks.soak_checks busy [--rows N]      beside eight busy processes
python -m benchmarks.soak_checks kills [--rows N]     while the scorers' own processes are killed at random
python -m benchmarks.soak_checks formulas [--rows N]  distinct nested formulas, with the workers' memory

The exit status is 1 if a right answer scored 0.
"""

import argparse
import contextlib
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import psutil

from mindspeed_reward import Pipeline

Row = dict[str, Any]

_BUSY_PROCESSES = 8
_SECONDS_BETWEEN_KILLS = 0.5
_FORMULAS_A_BATCH = 2500
_PROGRAMS = [
    ("def total(n): return sum(range(n))", "assert total({n}) == {total}"),
    ("print(sum(range(int(input()))))", '[{{"input": "{n}", "output": "{total}"}}]'),
]


def formula_row(number: int) -> Row:
    """The answer has each sum and product of the gold in the other order, so comparing their text cannot decide."""
    a, b, c = number % 37 + 2, number // 37 % 41 + 2, number // (37 * 41) + 2
    gold = rf"\frac{{\sqrt{{{a} + \sqrt{{x + {b}}}}}}}{{{c} + \frac{{1}}{{y + {a}}}}}"
    answer = rf"\frac{{\sqrt{{\sqrt{{{b} + x}} + {a}}}}}{{\frac{{1}}{{{a} + y}} + {c}}}"
    return {"prompt": "Simplify.", "response": rf"So it is $\boxed{{{answer}}}$.", "answer": gold}


def program_row(number: int) -> Row:
    program, tests = _PROGRAMS[number % len(_PROGRAMS)]
    n = 100_000 + number
    return {"prompt": "Add them up.", "response": program, "tests": tests.format(n=n, total=n * (n - 1) // 2)}


@contextlib.contextmanager
def busy_processes() -> Iterator[None]:
    # Each has a session of its own, as Linux may share the cores out by session.
    loop = [sys.executable, "-c", f"import os\nwhile os.getppid() == {psutil.Process().pid}: sum(range(10**6))"]
    processes = [subprocess.Popen(loop, start_new_session=True) for _ in range(_BUSY_PROCESSES)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


@contextlib.contextmanager
def random_kills() -> Iterator[None]:
    """Kills one of this process's own descendants at random moments."""
    done, chance, killed = threading.Event(), random.Random(0), []

    def keep_killing() -> None:
        while not done.wait(chance.expovariate(1 / _SECONDS_BETWEEN_KILLS)):
            with contextlib.suppress(IndexError, psutil.Error):
                victim = chance.choice(psutil.Process().children(recursive=True))
                victim.kill()
                killed.append(victim)

    killer = threading.Thread(target=keep_killing)
    killer.start()
    try:
        yield
    finally:
        done.set()
        killer.join()
        print(f"{len(killed)} processes were killed")


def score_and_count(name: str, rewards: Pipeline, rows: list[Row]) -> int:
    """Prints how the rows fared, and gives the number of zeros."""
    started = time.perf_counter()
    counts = Counter(result.reward for result in rewards.score(rows))
    seconds = time.perf_counter() - started
    print(f"{name}: {counts[1]} scored 1, {counts[0]} scored 0, {counts[None]} failed, in {seconds:.0f} s", flush=True)
    return counts[0]


def open_pipeline(scorer: str) -> Pipeline:
    return Pipeline.from_config({"scorers": {scorer: {"type": scorer}}})


def soak_disturbed(mode: str, count: int) -> int:
    zeros = 0
    for scorer, make_row in (("math", formula_row), ("code", program_row)):
        with open_pipeline(scorer) as rewards, busy_processes() if mode == "busy" else random_kills():
            zeros += score_and_count(scorer, rewards, [make_row(number) for number in range(count)])
    return zeros


def soak_formulas(count: int) -> int:
    zeros = 0
    with open_pipeline("math") as rewards:
        for start in range(0, count, _FORMULAS_A_BATCH):
            end = min(start + _FORMULAS_A_BATCH, count)
            zeros += score_and_count(f"up to {end}", rewards, [formula_row(number) for number in range(start, end)])
            sizes = [process.memory_info().rss >> 20 for process in psutil.Process().children(recursive=True)]
            own = psutil.Process().memory_info().rss >> 20
            print(f"  the largest worker has {max(sizes, default=0)} MB, and the pipeline {own} MB", flush=True)
    return zeros


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["busy", "kills", "formulas"])
    parser.add_argument("--rows", type=int, help="500 for each scorer by default, or 30,000 formulas")
    options = parser.parse_args()
    if options.mode == "formulas":
        zeros = soak_formulas(options.rows or 30_000)
    else:
        zeros = soak_disturbed(options.mode, options.rows or 500)
    sys.exit(int(zeros > 0))


if __name__ == "__main__":
    main()
