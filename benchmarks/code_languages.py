"""One C++ program with 100 cases in each sandbox, beside compiling it and running the cases from a shell.

python -m benchmarks.code_languages [--repeats N]
"""

import argparse
import contextlib
import logging
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mindspeed_reward import Pipeline
from mindspeed_reward.scorers.code.languages import find_language

_MAIN = "int main() { long a, b; std::cin >> a >> b; std::cout << a + b << std::endl; }"
# The header decides how long compiling takes, and so how much of our own cost shows.
_PROGRAMS = {
    "<cstdio>": '#include <cstdio>\nint main() { long a, b; scanf("%ld %ld", &a, &b); printf("%ld\\n", a + b); }',
    "<iostream>": f"#include <iostream>\n{_MAIN}",
    "<bits/stdc++.h>": f"#include <bits/stdc++.h>\n{_MAIN}",
}
_CASES = [{"input": f"{n} {n * n}\n", "output": f"{n + n * n}\n"} for n in range(100)]


def in_shell(folder: Path, program: str) -> None:
    """With the scorer's own compiler options. The inputs are already in files, and the outputs are not compared."""
    (folder / "main.cpp").write_text(program)
    build = shlex.join(find_language("cpp").commands(program, 0).compile)
    script = f'{build} && for input in *.in; do ./main < "$input"; done'
    printed = subprocess.check_output(["bash", "-c", script], cwd=folder, text=True)
    assert len(printed.split()) == len(_CASES)


def in_sandbox(rewards: Pipeline, program: str) -> None:
    (result,) = rewards.score([{"prompt": "Add.", "response": program, "tests": _CASES}])
    assert result.reward == 1, result


def median_seconds(contenders: dict[str, Callable[[], None]], repeats: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    logging.disable(logging.WARNING)  # To the alarms, one program after another looks like a policy that changes.
    with contextlib.ExitStack() as opened:
        folder = Path(opened.enter_context(tempfile.TemporaryDirectory()))
        for number, case in enumerate(_CASES):
            (folder / f"{number}.in").write_text(case["input"])
        pipelines = {}
        for sandbox in ("bubblewrap", "landlock"):
            config = {"scorers": {"code": {"type": "code", "language": "cpp", "sandbox": sandbox}}}
            pipelines[sandbox] = opened.enter_context(Pipeline.from_config(config))
        for header, program in _PROGRAMS.items():
            contenders = {name: partial(in_sandbox, rewards, program) for name, rewards in pipelines.items()}
            medians = median_seconds({"shell": partial(in_shell, folder, program), **contenders}, repeats)
            shell = medians.pop("shell")
            ours = "; ".join(f"{name} {own:.2f} s, {own / shell:.2f} times that" for name, own in medians.items())
            print(f"{header}: shell {shell:.2f} s; {ours}")


if __name__ == "__main__":
    main()
