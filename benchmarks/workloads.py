"""The rows and the model of the speed benchmarks. No prompt is in two rounds, or in a round and the warm-up."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from mindspeed_reward.engine.checkpoints.families import read_shape
from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.reading import read_samples
from mindspeed_reward.tokens.loading import load_tokenizer

BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHOTS = 5
LONG_RESPONSE = 6000  # tokens

# {"prompt": messages, "response": messages}
Row = dict[str, Any]
# The rows of one prompt.
Problem = list[Row]


@dataclass(frozen=True)
class Workload:
    """Rows to warm up on, and the rows of each timed round."""

    name: str
    warm_up: list[Row]
    rounds: list[list[Row]]


@dataclass(frozen=True)
class _Source:
    """A file's problems, and the model in whose tokens long rows are measured."""

    problems: list[Problem]
    model: str

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(locate_model(self.model))

    @cached_property
    def context(self) -> int:
        return read_shape(locate_model(self.model)).max_length


def _together(problems: Sequence[Problem], source: _Source) -> list[Row]:
    return [row for problem in problems for row in problem]


def _few_shot(problems: Sequence[Problem], source: _Source) -> list[Row]:
    """The first problems are the solved examples, so each round has a system prompt of its own."""
    solved = [next((row for row in problem if row["correct"]), problem[0]) for problem in problems[:SHOTS]]
    examples = "\n\n".join(f"Q: {row['prompt'][-1]['content']}\n{row['response'][0]['content']}" for row in solved)
    system = {"role": "system", "content": examples}
    return [row | {"prompt": [system, *row["prompt"]]} for row in _together(problems[SHOTS:], source)]


def _nothing_shared(problems: Sequence[Problem], source: _Source) -> list[Row]:
    """One response a problem. The problem is the system prompt, or the template's own would be shared."""
    question = {"role": "user", "content": "Solve it."}
    return [first | {"prompt": [first["prompt"][0] | {"role": "system"}, question]} for first, *_ in problems]


def _long_reasoning(problems: Sequence[Problem], source: _Source) -> list[Row]:
    return [_lengthened(row, source) for problem in problems for row in problem[:4]]


def _one_long_row(problems: Sequence[Problem], source: _Source) -> list[Row]:
    return [_lengthened(problem[0], source) for problem in problems]


def _lengthened(row: Row, source: _Source) -> Row:
    """The row's solution, followed by the file's next ones, up to `LONG_RESPONSE` tokens."""
    rows = _together(source.problems, source)
    first = next(index for index, other in enumerate(rows) if other is row)
    tokens: list[int] = []
    for other in rows[first:] + rows[:first]:
        tokens += source.tokenizer.encode(other["response"][0]["content"] + "\n\n", add_special_tokens=False)
        if len(tokens) >= LONG_RESPONSE:
            break
    return row | {"response": [{"role": "assistant", "content": source.tokenizer.decode(tokens[:LONG_RESPONSE])}]}


def _episodes(problems: Sequence[Problem], source: _Source) -> list[Row]:
    """Whole episodes, each cut after the last of the policy's turns that fits the model's context."""
    rows = []
    for row in _together(problems, source):
        system, request, *turns = map(_as_plain_text, row["prompt"] + row["response"])
        system["content"] += f"\n\nTools: {json.dumps(row['tools'])}"
        ends = [index + 1 for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        cuts = [{"prompt": [system, request], "response": turns[:end]} for end in reversed(ends)]
        fitting = (cut for cut in cuts if len(token_lists(source.tokenizer, [cut])[0]) <= source.context)
        rows.append(next(fitting, cuts[-1]))
    return rows


def _as_plain_text(message: dict[str, Any]) -> dict[str, str]:
    """Calls become JSON and results become the user's turns, so that a template with no tools drops nothing."""
    calls = [json.dumps(call["function"]) for call in message.get("tool_calls") or ()]
    content = "\n".join(part for part in (message.get("content"), *calls) if part)
    return {"role": "user" if message["role"] == "tool" else message["role"], "content": content}


def _first_turn_only(problems: Sequence[Problem], source: _Source) -> list[Row]:
    """A short warm-up, where one of the workload's own rows would take as long as a round."""
    return [{"prompt": problems[0][0]["prompt"][-1:], "response": [{"role": "assistant", "content": "Yes. " * 300}]}]


_MakeRows = Callable[[Sequence[Problem], _Source], list[Row]]


@dataclass(frozen=True)
class _Recipe:
    """How a workload's rows are made from a file."""

    file: str
    problems: int  # in a round
    make_rows: _MakeRows = _together
    examples: int = 0  # problems that a round takes for its system prompt
    make_warm_up: _MakeRows | None = None


RECIPES = {
    "long-answers": _Recipe("math_rollouts.jsonl", 4),
    "short-answers": _Recipe("gsm8k.jsonl", 24),
    "dialogue": _Recipe("harmless_pairs.jsonl", 48),
    "few-shot": _Recipe("gsm8k.jsonl", 8, _few_shot, SHOTS),
    "nothing-shared": _Recipe("gsm8k.jsonl", 48, _nothing_shared),
    "one-long-row": _Recipe("math_rollouts.jsonl", 1, _one_long_row, make_warm_up=_first_turn_only),
    "long-reasoning": _Recipe("math_rollouts.jsonl", 1, _long_reasoning, make_warm_up=_first_turn_only),
    "episodes": _Recipe("airline_episodes.jsonl", 1, _episodes, make_warm_up=_first_turn_only),
}


def load_workload(
    name: str, data: Path, rounds: int = 3, problems: int | None = None, *, scale: float = 1, model: str = BACKBONE
) -> Workload:
    """Consecutive problems from the start of the workload's file. `problems` or `scale` changes a round's size."""
    recipe = RECIPES[name]
    source = _Source(_read_problems(data / recipe.file), model)
    return _cut(name, source, recipe, rounds, problems or max(1, round(recipe.problems * scale)))


def own_workload(file: Path, rounds: int = 3, problems: int | None = None) -> Workload:
    """By default the whole file is used, shared among the rounds and the warm-up."""
    source = _Source(_read_problems(file), BACKBONE)
    problems = problems or max(1, 4 * len(source.problems) // (4 * rounds + 1))
    return _cut(file.name, source, _Recipe(file.name, problems), rounds, problems)


def _cut(name: str, source: _Source, recipe: _Recipe, rounds: int, problems: int) -> Workload:
    found = source.problems
    size = problems + recipe.examples
    warm_up_size = max(1, problems // 4) + recipe.examples
    if len(found) < (needed := rounds * size + warm_up_size):
        raise InputError(f"{recipe.file} has {len(found)} prompts, and {rounds} rounds need {needed}.")
    timed = [recipe.make_rows(found[index * size : (index + 1) * size], source) for index in range(rounds)]
    return Workload(name, (recipe.make_warm_up or recipe.make_rows)(found[-warm_up_size:], source), timed)


def _read_problems(file: Path) -> list[Problem]:
    samples = [sample for row in read_samples(file) for sample in row]
    if any(sample.response is None for sample in samples):
        raise InputError(f"{file} has rows with only token ids. The benchmark times from text.")

    def as_row(sample: Any) -> Row:
        row = {"prompt": sample.prompt_messages, "response": sample.response_messages}
        return row | {"correct": sample.columns.get("correct")} | ({"tools": sample.tools} if sample.tools else {})

    return [list(map(as_row, problem)) for _, problem in groupby(samples, lambda sample: sample.group_key)]


def token_lists(tokenizer: Any, rows: Sequence[Row]) -> list[list[int]]:
    """Each row's tokens, made as model cards make them."""
    texts = tokenizer.apply_chat_template([row["prompt"] + row["response"] for row in rows], tokenize=False)
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
