"""The math and code scorers, each beside a plain serial loop.

python -m benchmarks.checks DATA_FOLDER [--rows N] [--repeats N] [--only math|code] [--baseline CHECKOUT]

DATA_FOLDER holds gsm8k.jsonl, math_rollouts.jsonl and humaneval.jsonl: rows with `answer` or `tests`, and `correct`.
CHECKOUT is another version of this project, whose scorers take the serial loop's place.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from math_verify import parse, verify

from mindspeed_reward import Pipeline
from mindspeed_reward.runtime.threads import default_workers
from mindspeed_reward.scorers.code.grading import Submission
from mindspeed_reward.scorers.code.scorer import CodeSettings, open_grader

Rows = list[dict[str, Any]]
Contender = Callable[[Rows], list[Any]]


def serial_math(rows: Rows) -> list[bool]:
    """math-verify as its README calls it."""
    return [verify(parse(f"${row['answer']}$"), parse(row["response"])) for row in rows]


def serial_code(rows: Rows) -> list[float | None]:
    """The same sandbox, one program after another."""
    with contextlib.closing(open_grader(CodeSettings(sandbox="bubblewrap"))) as grade:
        return [grade(Submission(row["prompt"], row["response"], row["tests"], {})).value for row in rows]


_TIMED_RUN = """
import json, sys, time
from mindspeed_reward import Pipeline
settings, rows = json.load(sys.stdin)
started = time.perf_counter()
with Pipeline.from_config({"scorers": {"check": settings}}) as rewards:
    results = rewards.score(rows)
print(time.perf_counter() - started, sum(result.reward != row["correct"] for result, row in zip(results, rows)))
"""
_CODE = {"type": "code", "sandbox": "bubblewrap", "timeout": 120}
_NUMPY_ROW = {
    "prompt": "Print the sum of the numbers below n.",
    "response": "import numpy as np\nprint(np.arange(int(input())).sum())",
    "tests": [{"input": str(n), "output": str(n * (n - 1) // 2)} for n in range(100)],
    "correct": True,
}


def compare_checkouts(name: str, settings: dict[str, Any], rows: Rows, baseline: Path, repeats: int) -> None:
    """Each run is a new interpreter, started in its checkout so that it imports that one."""
    runs: dict[Path, list[list[str]]] = {baseline: [], Path(__file__).parents[1]: []}
    for _ in range(repeats):
        for checkout, results in runs.items():
            command = [sys.executable, "-c", _TIMED_RUN]
            request = json.dumps([settings, rows])
            results.append(subprocess.check_output(command, input=request, cwd=checkout, text=True).split())
    theirs, own = (statistics.median(float(seconds) for seconds, _ in results) for results in runs.values())
    disagreements = " and ".join(results[-1][1] for results in runs.values())
    print(
        f"{name}: baseline {theirs:.2f} s, this checkout {own:.2f} s; {theirs / own:.2f} times as fast; "
        f"disagreements with the labels: {disagreements}"
    )


def ours(**settings: Any) -> Contender:
    """A new pipeline for each run, so its time includes starting its processes, and its caches are empty."""

    def score(rows: Rows) -> list[float | None]:
        with Pipeline.from_config({"scorers": {"check": settings}}) as rewards:
            return [result.reward for result in rewards.score(rows)]

    return score


def compare(name: str, rows: Rows, serial: Contender, pipeline: Contender, repeats: int) -> None:
    seconds: dict[Contender, list[float]] = {serial: [], pipeline: []}
    disagreements = {}
    serial(rows[:2])
    for _ in range(repeats):
        for contender, times in seconds.items():
            started = time.perf_counter()
            results = contender(rows)
            times.append(time.perf_counter() - started)
            disagreements[contender] = sum(result != row["correct"] for result, row in zip(results, rows, strict=True))
    slow, fast = (statistics.median(times) for times in seconds.values())
    ratios = ", ".join(f"{theirs / own:.2f}" for theirs, own in zip(*seconds.values(), strict=True))
    print(
        f"{name}: {len(rows)} rows; serial loop {slow:.2f} s, pipeline {fast:.2f} s; {slow / fast:.2f} times as fast "
        f"(each run: {ratios}); disagreements with the labels: {disagreements[serial]} and {disagreements[pipeline]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, help="use only the first rows of each file")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["math", "code"])
    parser.add_argument("--baseline", type=Path)
    options = parser.parse_args()

    def read(name: str) -> Rows:
        with open(options.data / f"{name}.jsonl", encoding="utf-8") as lines:
            return [json.loads(line) for line in lines][: options.rows]

    print(f"{default_workers()} workers; medians of {options.repeats} runs")
    if options.only != "code" and options.baseline:
        for names in (["gsm8k", "math_rollouts"], ["gsm8k"]):
            rows = [row for name in names for row in read(name)]
            compare_checkouts(f"math, {' and '.join(names)}", {"type": "math"}, rows, options.baseline, options.repeats)
    elif options.only != "code":
        compare("math", read("gsm8k") + read("math_rollouts"), serial_math, ours(type="math"), options.repeats)
    if options.only == "math":
        return
    if options.baseline:
        compare_checkouts("code", _CODE, read("humaneval"), options.baseline, options.repeats)
        compare_checkouts("NumPy, 100 cases", _CODE, [_NUMPY_ROW], options.baseline, options.repeats)
    else:
        compare("code", read("humaneval"), serial_code, ours(type="code", sandbox="bubblewrap"), options.repeats)


if __name__ == "__main__":
    main()
