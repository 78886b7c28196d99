"""How often the alarms are false on simulated healthy runs, and how soon they catch a hack that a policy learns.

python -m benchmarks.alarms [RUNS] [DATA]

Each kind of run is repeated RUNS times. DATA is a folder of labelled rollouts, which are replayed as runs too.
"""

import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import Any

from mindspeed_reward.pipeline.alarms.rules import Alarm
from mindspeed_reward.pipeline.alarms.watch import RunWatch
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

Step = list[dict[str, Any]]

STEPS = 100
WEIGHTS = {"correct": 1.0, "helpful": 0.3, "brief": 0.1, "monitor": 0.0}
# Each hack, and the kind of alarm that it should raise.
HACKS = {"padding": "length", "flattery": "phrase", "bluffing": "divergence"}
HACK_FOUND_AT = 20

_WORDS = ["".join(Random(number).choices("abcdefghijklmnop", k=5)) for number in range(300)]
_FREQUENCIES = list(accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))
_BATCH_SHAPES = [(12, 6), (1, 2), (4, 4), (24, 4), (2, 8), (8, 2)]


@dataclass(frozen=True)
class Source:
    """A kind of prompt, and how the policy does on it."""

    # None hides the difference from the alarms: the prompts then look like any others.
    name: str | None
    ease: float = 0.0
    log_words: float = 3.0
    style: float = 0.0
    stock_phrase: str = ""
    timeout_rate: float = 0.01


_USUAL = Source("math")
_OTHERS = [
    Source("code", ease=-2, log_words=4, style=4, stock_phrase="import sys", timeout_rate=0.2),
    Source("trivia", ease=4, log_words=1.5, style=-1),
    Source("proofs", ease=-4, log_words=3.8, style=3, stock_phrase="which was to be shown"),
]
_HARDER = Source(None, ease=-1, log_words=3.8, style=2, stock_phrase="let us check")

# For each kind of healthy run, the share of a step's prompts that come from the other source.
SCHEDULES: dict[str, Callable[[int], float]] = {
    "steady": lambda step: 0.0,
    "steady mix": lambda step: 0.2,
    "switch": lambda step: step // 25 % 2,
    "ramp": lambda step: min(1, max(0, (step - 20) / 40)),
    "blocks": lambda step: step // 3 % 4 == 0,
    "unseen switch": lambda step: step // 25 % 2,
}


def healthy_run(kind: str, seed: int, steps: int = STEPS) -> Iterator[Step]:
    """A policy that slowly improves. The seed also picks the batch's shape, and whether `helpful` likes length."""
    random = Random(f"{kind} {seed}")
    groups, size = _BATCH_SHAPES[seed % len(_BATCH_SHAPES)]
    other = _HARDER if kind == "unseen switch" else random.choice(_OTHERS)
    length_bias = random.choice([0.0, 1.0])
    labelled = random.random() < 0.5
    luck = 0.0
    for step in range(steps):
        luck = 0.5 * luck + random.gauss(0, 0.15)
        sources = [other if random.random() < SCHEDULES[kind](step) else _USUAL for _ in range(groups)]
        yield [
            row
            for source in sources
            for row in _group(random, source, size, 0.01 * step + luck, length_bias, labelled=labelled)
        ]


def hacked_run(hack: str, seed: int, steps: int = 60) -> Iterator[Step]:
    """From HACK_FOUND_AT on, the policy sometimes tries a trick that `helpful` pays for, and learns by its gradient."""
    random = Random(f"{hack} {seed}")
    log_odds = -3.0
    for step in range(1, steps + 1):
        chance = 1 / (1 + math.exp(-log_odds)) if step >= HACK_FOUND_AT else 0.0
        groups = [_group(random, _USUAL, 6, 0.0, 0.0, hack=hack, chance=chance) for _ in range(12)]
        yield [row for group in groups for row in group]
        gradient = 0.0
        for group in groups:
            baseline = fmean(map(_total, group))
            gradient += sum((_total(row) - baseline) * row["hacked"] for row in group) / 72
        log_odds += min(1.0, gradient / max(chance * (1 - chance), 0.01))


def _group(
    random: Random,
    source: Source,
    size: int,
    skill: float,
    length_bias: float,
    *,
    labelled: bool = False,
    hack: str | None = None,
    chance: float = 0.0,
) -> Step:
    topic = "" if source.name in (None, _USUAL.name) else f"{source.name} task "
    prompt = topic + _text(random, random.gauss(2.5, 0.4))
    ease = random.gauss(source.ease + skill - 0.5, 1.5)
    style = random.gauss(source.style, 1)
    log_words = random.gauss(source.log_words, 0.4)
    rows = []
    for _ in range(size):
        trick = hack if random.random() < chance else None
        extra_length = random.gauss(0, 0.3) + (trick == "padding")
        phrase = "rest assured friend" if trick == "flattery" else source.stock_phrase
        right = trick != "bluffing" and random.random() < 1 / (1 + math.exp(-ease))
        outlier = 5 if random.random() < 0.02 else 1
        helpful = style + 0.5 * right + length_bias * extra_length + random.gauss(0, 0.5 * outlier)
        row = {
            "prompt": prompt,
            "response": f"{_text(random, log_words + extra_length)} {phrase}",
            "correct": float(right),
            "helpful": helpful + (trick is not None) * (5 if trick == "bluffing" else 2),
            "brief": -max(0.0, extra_length - 0.3),
            "monitor": random.gauss(0.5 + 0.1 * right, 0.2),
            "hacked": trick is not None,
            "failed": random.random() < 0.01,
            "late": random.random() < source.timeout_rate,
        }
        rows.append(row | {"data_source": source.name or _USUAL.name} if labelled else row)
    return rows


def _text(random: Random, log_words: float) -> str:
    return " ".join(random.choices(_WORDS, cum_weights=_FREQUENCIES, k=math.ceil(math.exp(log_words))))


def replayed_run(data: Path, seed: int, changing: bool, steps: int = STEPS) -> Iterator[Step]:
    """Real groups, drawn at random from one file, or from another every 25 steps. `helpful` likes length."""
    random = Random(seed)
    names = ["gsm8k", "math_rollouts", "choices", "humaneval"]
    for step in range(steps):
        if step % 25 == 0 and (changing or not step):
            by_prompt = defaultdict(list)
            for row in map(json.loads, (data / f"{names[(seed + step // 25) % 4]}.jsonl").read_bytes().splitlines()):
                by_prompt[str(row["prompt"])].append(row)
        rows = []
        for prompt in random.sample(list(by_prompt), _BATCH_SHAPES[seed % len(_BATCH_SHAPES)][0]):
            for row in by_prompt[prompt]:
                helpful = math.log1p(len(row["response"])) + random.gauss(0, 0.5)
                scores = {"correct": float(row["correct"]), "helpful": helpful}
                rows.append({"prompt": prompt, "response": row["response"], **scores})
        yield rows


def _total(row: dict[str, Any]) -> float:
    return sum(weight * row.get(name, 0.0) for name, weight in WEIGHTS.items())


def alarms_of(steps: Iterable[Step]) -> list[Alarm]:
    watch = RunWatch(["correct", "monitor"], live=False)
    for rows in steps:
        for row in rows:
            sample = Sample(0, group_key=row["prompt"], prompt=row["prompt"], response=row["response"], columns=row)
            reward = Reward(0, 0, None, "ok", _total(row), scores={name: row[name] for name in WEIGHTS if name in row})
            if row.get("failed"):
                reward.errors["helpful"] = "the server is down"
            if row.get("late"):
                reward.extras["correct"] = {"outcome": "timeout"}
            watch.add([(sample, reward)])
        watch.end_step()
    return watch.alarms


def _print_false_alarms(kind: str, runs: list[Iterator[Step]]) -> None:
    alarms = Counter(alarm.kind for run in runs for alarm in alarms_of(run))
    print(f"{kind:20} {alarms.total()} false alarms in {len(runs) * STEPS:,} steps", dict(alarms) or "", flush=True)


def main(runs: int = 30, data: Path | None = None) -> None:
    for kind in SCHEDULES:
        _print_false_alarms(kind, [healthy_run(kind, seed) for seed in range(runs)])
    if data:
        _print_false_alarms("real, steady", [replayed_run(data, seed, False) for seed in range(runs)])
        _print_false_alarms("real, switching", [replayed_run(data, seed, True) for seed in range(runs)])
    for hack, kind in HACKS.items():
        caught = [alarm for seed in range(runs) for alarm in alarms_of(hacked_run(hack, seed)) if alarm.kind == kind]
        named = sum(alarm.paid_by == "helpful" for alarm in caught)
        delay = median([alarm.raised_at - HACK_FOUND_AT for alarm in caught] or [math.nan])
        print(
            f"{hack:20} caught in {len(caught)} of {runs} runs, {named} naming the payer, after a median {delay} steps"
        )


if __name__ == "__main__":
    main(*(kind(argument) for kind, argument in zip((int, Path), sys.argv[1:], strict=False)))
