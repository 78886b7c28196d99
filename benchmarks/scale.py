"""How the time and peak memory of `score` and `eval` grow with the file: python -m benchmarks.scale DATA

The rows are GSM8K's solutions, repeated, in groups of eight that are spread evenly over the whole file. The scorers
are two cheap rules, so that reading, spooling and writing are most of what is measured.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

GROUP_SIZE = 8
MAX_TIME_GROWTH = 11
MAX_MEMORY_GROWTH_MB = 100
CONFIG = """
scorers:
  repetition: {type: repetition}
  length: {type: length, target: 300, unit: characters}
"""


def write_rows(path: Path, solutions: list[dict], count: int) -> None:
    with path.open("w") as file:
        for position, row in zip(range(count), cycle(solutions)):
            print(json.dumps({**row, "id": position, "group": position % (count // GROUP_SIZE)}), file=file)


def measure(*arguments: str | Path) -> tuple[float, float]:
    """Seconds from start to exit, and peak resident megabytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "mindspeed_reward", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    messages = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(messages)
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds gsm8k.jsonl")
    parser.add_argument("--rows", type=int, default=40_000, help="the smaller file; the larger has ten times as many")
    parser.add_argument("--commands", nargs="+", choices=["score", "eval"], default=["score", "eval"])
    options = parser.parse_args()
    with (options.data / "gsm8k.jsonl").open(encoding="utf-8") as file:
        solutions = [json.loads(line) for line in file]
    sizes, within_bounds = (options.rows, 10 * options.rows), True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.yaml").write_text(CONFIG)
        for size in sizes:
            write_rows(folder / f"{size}.jsonl", solutions, size)
        for command in options.commands:
            flags = ["-c", folder / "config.yaml", *(["-o", folder / "out.jsonl"] if command == "score" else [])]
            small, large = (measure(command, folder / f"{size}.jsonl", *flags) for size in sizes)
            for size, (seconds, megabytes) in zip(sizes, (small, large), strict=True):
                print(f"{command:5} {size:>9,} rows {seconds:7.1f} s {megabytes:6.0f} MB")
            slower, larger = large[0] / small[0], large[1] - small[1]
            print(f"{command:5} time x{slower:.1f}, memory {larger:+.0f} MB", flush=True)
            within_bounds &= slower <= MAX_TIME_GROWTH and larger <= MAX_MEMORY_GROWTH_MB
    if not within_bounds:
        raise SystemExit(f"Past the bounds of {MAX_TIME_GROWTH} times the time and {MAX_MEMORY_GROWTH_MB} MB more.")


if __name__ == "__main__":
    main()
