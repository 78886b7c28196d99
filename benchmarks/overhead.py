"""What a pipeline costs where the checks cost almost nothing: `math` and `format`, beside a plain loop over them.

python -m benchmarks.overhead DATA_FOLDER [--repeats N]

DATA_FOLDER holds gsm8k.jsonl. The loop calls the checks' own functions on each row's text, in this process, and keeps
only their sum. Both sides are warmed up first.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from mindspeed_reward import Pipeline
from mindspeed_reward.scorers.answers.boxes import last_boxes
from mindspeed_reward.scorers.answers.finding import find_answer
from mindspeed_reward.scorers.math.arithmetic import PreciseArithmetic
from mindspeed_reward.scorers.math.checking import Comparison
from mindspeed_reward.scorers.math.reading import IN_NUMBERS

CONFIG = {"scorers": {"correct": {"type": "math"}, "layout": {"type": "format", "style": "boxed"}}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    rows = [json.loads(line) for line in (options.data / "gsm8k.jsonl").read_text(encoding="utf-8").splitlines()]

    arithmetic = PreciseArithmetic()

    def check(row: dict[str, str]) -> float:
        answer = find_answer(row["response"], IN_NUMBERS)
        is_right = Comparison(answer, [row["answer"]], row["prompt"]).verdict(arithmetic).value if answer.texts else 0
        boxes = last_boxes(row["response"])
        return is_right + bool(boxes and boxes.contents)

    with Pipeline.from_config(CONFIG) as rewards:
        contenders = {
            "plain loop": lambda: [check(row) for row in rows],
            "pipeline": lambda: [reward.reward for reward in rewards.score(rows)],
        }
        for run in contenders.values():
            run()
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(options.repeats):
            results = []
            for name, run in contenders.items():
                started = time.perf_counter()
                results.append(run())
                seconds[name].append(time.perf_counter() - started)
            assert results[0] == results[1]
    loop, pipeline = (len(rows) / statistics.median(times) for times in seconds.values())
    print(f"{len(rows):,} rows, medians of {options.repeats}: plain loop {loop:,.0f} rows a second,")
    print(f"pipeline {pipeline:,.0f}, which is {pipeline / loop:.2f} of the loop")


if __name__ == "__main__":
    main()
