"""Time from rows of text to each response token's log-probability and top K: our teacher against its peers.

    python -m benchmarks.teacher DATA_FOLDER

The `model` scorer runs on the same rows, so that both shares of the hardware's limit come from one run. The exit status
is 1 if our log-probabilities differ from transformers'.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import Ours, Process, Setup
from benchmarks.peers import Ctranslate2
from benchmarks.workloads import BACKBONE, RECIPES, Row, Workload, load_workload, token_lists
from mindspeed_reward import Pipeline
from mindspeed_reward.engine.checkpoints.families import read_shape
from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.jobs.bench.limit import DistinctTokens, least_arithmetic, product_rates
from mindspeed_reward.jobs.bench.models import benchmark_model
from mindspeed_reward.jobs.bench.peers import PEER_BATCH
from mindspeed_reward.tokens.loading import load_tokenizer

TOP_K = 16
TOLERANCE = 1e-4


def tokenized(tokenizer: Any, rows: Sequence[Row]) -> tuple[list[list[int]], list[int]]:
    """Each row's tokens, and where its response starts."""
    prompts = tokenizer.apply_chat_template([row["prompt"] for row in rows], tokenize=False, add_generation_prompt=True)
    starts = [len(ids) for ids in tokenizer(prompts, add_special_tokens=False)["input_ids"]]
    return token_lists(tokenizer, rows), starts


class OurTeacher:
    """Each contender gives a table for each row: a token's log-probability, and then any top K."""

    def __init__(self, setup: Setup) -> None:
        teacher = {"type": "teacher", "model": str(setup.folder), "top_k": TOP_K, "threads": setup.threads}
        self._pipeline = Pipeline.from_config({"scorers": {"teacher": teacher | {"device": "cpu"}}})

    def score(self, rows: Sequence[Row], way: str) -> list[Any]:
        arrays = [reward.tokens["teacher"] for reward in self._pipeline.score(rows)]
        return [np.column_stack([own["logprobs"], own["top_logprobs"]]) for own in arrays]

    def close(self) -> None:
        self._pipeline.close()


class TransformersTeacher:
    """It computes logits only for the response's tokens, which is less than trainers do."""

    def __init__(self, setup: Setup) -> None:
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(setup.threads)
        self._tokenizer = load_tokenizer(setup.folder)
        self._model = AutoModelForCausalLM.from_pretrained(setup.folder, dtype=torch.float32)

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], way: str) -> list[Any]:
        sequences, starts = tokenized(self._tokenizer, rows)
        size = 1 if way == "transformers-single" else PEER_BATCH
        order = sorted(range(len(rows)), key=lambda row: len(sequences[row]))
        tables = {}
        for first in range(0, len(order), size):
            batch = order[first : first + size]
            # Padding on the right needs no mask, so the fastest attention applies.
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(sequences[row]) for row in batch], batch_first=True)
            states = self._model.base_model(ids[:, :-1], use_cache=False).last_hidden_state
            for line, row in enumerate(batch):
                start, end = starts[row], len(sequences[row])
                table = self._model.lm_head(states[line, start - 1 : end - 1]).log_softmax(-1)
                own = table.gather(1, ids[line, start:end, None])
                tables[row] = torch.cat([own, table.topk(TOP_K).values], dim=1).numpy()
        return [tables[row] for row in range(len(rows))]

    def close(self) -> None:
        pass


class Ctranslate2Teacher:
    """`score_batch` has no top K, so it does less than the others."""

    def __init__(self, setup: Setup) -> None:
        self._tokenizer = load_tokenizer(setup.folder)
        self._peer = Ctranslate2(setup)

    def score(self, rows: Sequence[Row], way: str) -> list[Any]:
        sequences, starts = tokenized(self._tokenizer, rows)
        found = self._peer.log_probabilities(sequences, 1 if way == "ctranslate2-single" else PEER_BATCH)
        return [np.asarray(values)[start - 1 :, None] for values, start in zip(found, starts, strict=True)]

    def close(self) -> None:
        pass


CONTENDERS: dict[str, Any] = {
    "teacher": OurTeacher,
    "model": Ours,
    "transformers-single": TransformersTeacher,
    "transformers-sorted": TransformersTeacher,
    "ctranslate2-single": Ctranslate2Teacher,
    "ctranslate2-sorted": Ctranslate2Teacher,
}


class Limit:
    """The least arithmetic of each round. What an earlier round computed counts as free."""

    def __init__(self, folder: Path) -> None:
        self._shape = read_shape(folder)
        self._tokenizer = load_tokenizer(folder)
        self._whole_rows = DistinctTokens()
        self._predicting = DistinctTokens()
        self._unread = DistinctTokens()

    def operations(self, rows: Sequence[Row]) -> dict[str, float]:
        shape = self._shape
        sequences, starts = tokenized(self._tokenizer, rows)
        predicting = self._predicting.add([ids[:-1] for ids in sequences])
        unread = self._unread.add([ids[: start - 1] for ids, start in zip(sequences, starts, strict=True)])
        output_layer = 2.0 * shape.hidden_size * shape.vocab_size * (predicting.sum() - unread.sum())
        return {
            "teacher": least_arithmetic(shape, predicting) + output_layer,
            "model": least_arithmetic(shape, self._whole_rows.add(token_lists(self._tokenizer, rows))),
        }


def race(workload: Workload, processes: dict[str, Process], limit: Limit) -> bool:
    """Print the workload's figures. Returns whether our log-probabilities are right."""
    limit.operations(workload.warm_up)
    for way, process in processes.items():
        process.time(workload.warm_up, way)
    ways = list(processes)
    seconds: dict[str, list[float]] = defaultdict(list)
    rates: dict[str, list[float]] = defaultdict(list)
    tables: dict[str, list[Any]] = defaultdict(list)
    best_rate = 0.0
    for number, rows in enumerate(workload.rounds):
        best_rate = max(best_rate, *product_rates("float32", "cpu").values())
        for way in np.roll(ways, -number):  # nobody is always first
            elapsed, found = processes[way].time(rows, way)
            seconds[way].append(elapsed)
            tables[way] += found or []
        for way, operations in limit.operations(rows).items():
            if way in ways:
                rates[way].append(operations / seconds[way][-1])

    print(f"\n{workload.name}: {len(workload.rounds[0])} rows a round, at a limit of {best_rate / 1e9:.0f} GFLOP/s\n")
    print("| contender | seconds | times the teacher's | share of the limit | largest difference |")
    print("|---|---|---|---|---|")
    reference = tables[next((way for way in ways if way.startswith("transformers")), "teacher")]
    differences = {way: _largest_difference(tables[way], reference) for way in ways if way != "model"}
    for way in ways:
        ratio = median(np.divide(seconds[way], seconds["teacher"]))
        share = f"{median(rates[way]) / best_rate:.1%}" if way in ("teacher", "model") else ""
        difference = f"{differences[way]:.1e}" if way in differences else ""
        print(f"| {way} | {median(seconds[way]):.2f} | {ratio:.2f} | {share} | {difference} |", flush=True)
    return differences["teacher"] <= TOLERANCE


def _largest_difference(tables: list[Any], reference: list[Any]) -> float:
    pairs = zip(tables, reference, strict=True)
    return max(float(np.abs(found - expected[:, : found.shape[1]]).max()) for found, expected in pairs)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the workloads' files")
    parser.add_argument("--model", default=BACKBONE, help="a language model")
    parser.add_argument("--workloads", nargs="+", choices=RECIPES, default=["nothing-shared", "long-answers"])
    parser.add_argument("--without", nargs="+", choices=list(CONTENDERS)[1:], default=[], help="contenders")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--problems", type=int, help="prompts in a round, in place of each workload's own number")
    parser.add_argument("--scale", type=float, default=1, help="or this share of each workload's own number")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args(words)

    if not find_spec("ctranslate2"):
        print("CTranslate2 is left out: it needs the ctranslate2 package", file=sys.stderr)
        arguments.without += [way for way in CONTENDERS if way.startswith("ctranslate2")]
    torch.set_num_threads(arguments.threads)
    print(f"{open_device('cpu').describe()}, {arguments.threads} threads, float32, top {TOP_K}")
    folder = locate_model(arguments.model)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        setup = Setup(folder, "float32", "cpu", arguments.threads, Path(scratch))
        with_head = replace(setup, folder=benchmark_model(arguments.model, Path(scratch)))
        contenders = {way: build for way, build in CONTENDERS.items() if way not in arguments.without}
        started = {
            build: stack.enter_context(closing(Process(build, with_head if build is Ours else setup)))
            for build in dict.fromkeys(contenders.values())
        }
        processes = {way: started[build] for way, build in contenders.items()}
        limit = Limit(folder)
        agree = []
        for name in arguments.workloads:
            size = arguments.rounds, arguments.problems
            workload = load_workload(name, arguments.data, *size, scale=arguments.scale, model=arguments.model)
            agree.append(race(workload, processes, limit))
    return int(not all(agree))


if __name__ == "__main__":
    sys.exit(main())
