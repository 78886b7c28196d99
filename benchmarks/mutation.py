"""How often `math`, `choice` and `qa` pay a gold answer itself, and how often they pay a changed one.

python -m benchmarks.mutation DATA_FOLDER [--baseline CHECKOUT] [--seed N] [--show]

Each distinct gold is given back in every usual wrapping, and must earn 1. Each change of its meaning is given in two
wrappings, and must not. The changes are made on the text, with no help from the scorers' parsers. A failed row counts
as unpaid. CHECKOUT is another version of this project, which then scores the same rows.
"""

import argparse
import json
import logging
import os
import random
import re
import string
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mindspeed_reward import Pipeline

SCORERS = {
    "gsm8k": "math",
    "math_rollouts": "math",
    "json_answers": "math",
    "reasoning_gym": "math",
    "choices": "choice",
    "gaokao_choices": "choice",
    "short_answers": "qa",
}
WRAPPINGS: dict[str, Callable[[str], str]] = {
    "alone": lambda answer: answer,
    "box": lambda answer: f"Putting the 2 steps together gives \\boxed{{{answer}}}.",
    "tags": lambda answer: f"<think>It might be 17.</think>\n<answer>{answer}</answer>",
    "label": lambda answer: f"That takes 2 steps.\n\n**Final answer:** {answer}",
    "sentence": lambda answer: f"That takes 2 steps. The answer is {answer}.",
    "hashes": lambda answer: f"That takes 2 steps.\n#### {answer}",
    "json": lambda answer: f"```json\n{json.dumps({'reasoning': 'It takes 2 steps.', 'answer': answer})}\n```",
}
NUMBER = re.compile(r"\d+(?:(?:,|\{,\}|,\\!)\d{3})*(?:\.\d+)?")


class Trial(NamedTuple):
    scorer: str
    # "same", or the kind of change.
    kind: str
    row: dict[str, Any]


def replaced(text: str, match: re.Match[str], new: str) -> str:
    return text[: match.start()] + new + text[match.end() :]


def changed_texts(gold: str, scorer: str, rng: random.Random) -> Iterator[tuple[str, str]]:
    """Each kind of change that applies to a gold, with the changed text."""
    if digits := list(re.finditer(r"\d", gold)):
        digit = rng.choice(digits)
        yield "digit", replaced(gold, digit, rng.choice(string.digits.replace(digit[0], "")))
    numbers = list(NUMBER.finditer(gold))
    if len(numbers) > 1:
        first, second = sorted(rng.sample(numbers, 2), key=re.Match.start)
        is_plain_sum = re.fullmatch(r"[\d +]+", gold) and "+" in gold
        if first[0] != second[0] and not is_plain_sum:
            yield "swap", replaced(replaced(gold, second, first[0]), first, second[0])
    words = gold.split()
    is_phrase = not numbers and "\\" not in gold and len(words) > 1
    if is_phrase and words[0] != words[-1] and not {"a", "an", "the"} & {words[0].lower(), words[-1].lower()}:
        yield "swap", " ".join([words[-1], *words[1:-1], words[0]])
    if re.match(r"-?[\d.]*[1-9]", gold):
        yield "sign", gold[1:] if gold.startswith("-") else f"-{gold}"
    if scorer == "math" and (letters := list(re.finditer(r"(?<![A-Za-z\\'])[A-Za-df-z](?![A-Za-z])", gold))):
        letter = rng.choice(letters)
        yield "case", replaced(gold, letter, letter[0].swapcase())


def changed_picks(gold: str, count: int, rng: random.Random) -> Iterator[tuple[str, str]]:
    other = rng.choice([letter for letter in string.ascii_uppercase[:count] if letter not in gold])
    yield "another option", "".join(sorted(gold[1:] + other))
    yield "one more option", ", ".join(sorted(gold + other))
    yield "hedge", " or ".join(sorted(gold + other))
    if len(gold) > 1:
        yield "one less option", gold[1:]


def loosely(text: str) -> str:
    """Two golds that agree in this form may be one answer, so neither is tried as a change of the other."""
    try:
        return str(float(re.sub(r"[,$\\]", "", text)))
    except ValueError:
        return re.sub(r"\b(?:a|an|the)\b|\\d?frac|\\text|\\circ|[\W_]", "", text.lower())


def trials_of(rows: list[dict[str, Any]], scorer: str, rng: random.Random) -> Iterator[Trial]:
    rows = list({json.dumps([row["answer"], row.get("options")]): row for row in rows}.values())
    golds = [row["answer"] if isinstance(row["answer"], list) else [row["answer"]] for row in rows]
    for row, aliases in zip(rows, golds, strict=True):
        columns = {key: row[key] for key in ("prompt", "answer", "options") if key in row}
        gold = rng.choice(aliases)
        for wrap in WRAPPINGS.values():
            yield Trial(scorer, "same", columns | {"response": wrap(gold)})
        if scorer == "choice":
            changes = [(*change, columns) for change in changed_picks(gold, len(row.get("options", "ABCD")), rng)]
        else:
            # A change may turn one alias into another, so it is tried against its own alias alone.
            changes = [(*change, columns | {"answer": gold}) for change in changed_texts(gold, scorer, rng)]
            if loosely(other := rng.choice(rng.choice(golds))) not in map(loosely, aliases):
                changes.append(("another row's gold", other, columns))
            if NUMBER.fullmatch(gold) and gold.strip("0."):
                units = rng.sample(["km", "kg", "hours", "cm", "dollars", "litres", "million"], 2)
                changes.append(("unit", f"{gold} {units[0]}", columns | {"answer": f"{gold} {units[1]}"}))
        for kind, text, against in changes:
            for wrap in rng.sample(list(WRAPPINGS.values()), 2):
                yield Trial(scorer, kind, against | {"response": wrap(text)})


def report(trials: list[Trial], show: bool) -> None:
    tried: Counter[tuple[str, str]] = Counter()
    paid: Counter[tuple[str, str]] = Counter()
    for scorer in dict.fromkeys(SCORERS.values()):
        own = [trial for trial in trials if trial.scorer == scorer]
        with Pipeline.from_config({"scorers": {"check": {"type": scorer}}}) as rewards:
            results = rewards.score([trial.row for trial in own])
        for trial, result in zip(own, results, strict=True):
            tried[scorer, trial.kind] += 1
            paid[scorer, trial.kind] += result.reward == 1
            if show and (result.reward == 1) != (trial.kind == "same"):
                print(scorer, trial.kind, repr(trial.row["answer"])[:80], repr(trial.row["response"])[:140], sep=" | ")
    for scorer, kind in sorted(tried):
        print(f"{scorer}, {kind}: {paid[scorer, kind]} of {tried[scorer, kind]} paid")
    for title, is_same in (("Golds that match themselves", True), ("Changed answers that are paid", False)):
        keys = [key for key in tried if (key[1] == "same") == is_same]
        count, total = (sum(counts[key] for key in keys) for counts in (paid, tried))
        print(f"{title}: {count} of {total}, {count / total:.3%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print each row that gets the wrong reward")
    options = parser.parse_args()
    if options.baseline:
        command = [sys.executable, __file__, str(options.data), f"--seed={options.seed}", *["--show"] * options.show]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(options.baseline)}, check=True)
        return
    logging.disable()  # These rows are no training run, so its alarms mean nothing.
    rng = random.Random(options.seed)
    trials: list[Trial] = []
    for name, scorer in SCORERS.items():
        with open(options.data / f"{name}.jsonl", encoding="utf-8") as lines:
            trials += trials_of([json.loads(line) for line in lines], scorer, rng)
    report(trials, options.show)


if __name__ == "__main__":
    main()
