"""Time to judge rows by 8 criteria: our engine against one criterion, transformers and llama.cpp's server.

    python -m benchmarks.rubric DATA_FOLDER --llama-server PATH

The exit status is 1 if our scores differ from transformers'.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.contenders import Process, Setup
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.workloads import BACKBONE, Row, load_workload
from mindspeed_reward import Pipeline, Sample
from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.errors import RowError
from mindspeed_reward.jobs.bench.peers import PEER_BATCH
from mindspeed_reward.scorers.judge.scorer import question_forms
from mindspeed_reward.scorers.judge.settings import JudgeSettings
from mindspeed_reward.tokens.encoding import load_tokenizer

CRITERIA = [
    "Ends with one final answer, written in a box.",
    "Says which method it will use before it calculates.",
    "Makes no mistake in arithmetic or algebra.",
    "Uses every condition that the problem gives.",
    "Defines each variable before using it.",
    "Checks the result against the original problem.",
    "Does not repeat a step that it has already taken.",
    "Answers the question that was asked, in the form that was asked for.",
]
TOLERANCE = 1e-4


def questions(tokenizer: Any, rows: Sequence[Row]) -> list[list[int]]:
    """The tokens of what our judge is asked: each row's criteria, in turn."""
    forms = question_forms(JudgeSettings.model_validate({"model": "any", "criteria": CRITERIA}))
    samples = [Sample(0, prompt=row["prompt"], response=row["response"]) for row in rows]
    chats = [[{"role": "user", "content": form.fill([sample]).text}] for sample in samples for form in forms]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


class Ours:
    def __init__(self, criteria: int, setup: Setup) -> None:
        scorer = {"type": "judge", "model": str(setup.folder), "criteria": CRITERIA[:criteria]}
        engine = {"dtype": setup.dtype, "device": setup.device, "threads": setup.threads}
        self._pipeline = Pipeline.from_config({"scorers": {"rubric": scorer | engine}})

    def score(self, rows: Sequence[Row], way: str) -> list[float]:
        results = self._pipeline.score(rows)
        if failed := next((result for result in results if result.reward is None), None):
            raise RowError(f"A row failed, so nothing can be compared: {failed.errors}")
        return [result.reward for result in results]

    def close(self) -> None:
        self._pipeline.close()


class Transformers:
    """Logits are computed only where they are read."""

    def __init__(self, setup: Setup) -> None:
        import torch
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        torch.set_num_threads(setup.threads)
        torch.set_grad_enabled(False)
        self._tokenizer = load_tokenizer(setup.folder)
        self._model = AutoModelForCausalLM.from_pretrained(setup.folder, dtype=getattr(torch, setup.dtype)).eval()
        texts = self._tokenizer.batch_decode([[token] for token in range(len(self._tokenizer))])
        words = [text.strip().lower() for text in texts]
        self._yes, self._no = ([at for at, word in enumerate(words) if word == one] for one in ("yes", "no"))
        self._tensor = torch.tensor

    def score(self, rows: Sequence[Row], way: str) -> list[float]:
        asked, count = questions(self._tokenizer, rows), len(CRITERIA)
        starts = range(0, len(asked), count)
        if way == "transformers, reusing each row's keys":
            return [fmean(self._from_shared_keys(asked[start : start + count])) for start in starts]
        size = PEER_BATCH if way == "transformers, sorted batches" else 1
        order, met = sorted(range(len(asked)), key=lambda at: len(asked[at])), {}
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            met.update(zip(batch, self._forward([asked[at] for at in batch]), strict=True))
        return [fmean(met[at] for at in range(start, start + count)) for start in starts]

    def _from_shared_keys(self, asked: list[list[int]]) -> list[float]:
        shared = next(at for at, column in enumerate(zip(*asked, strict=False)) if len(set(column)) > 1)
        keys = self._model.model(self._tensor([asked[0][:shared]]), use_cache=True).past_key_values
        keys.batch_repeat_interleave(len(asked))
        return self._forward([tokens[shared:] for tokens in asked], keys)

    def _forward(self, batch: list[list[int]], keys: Any = None) -> list[float]:
        # Padding at the end needs no mask, as no earlier token attends to it.
        width = max(map(len, batch))
        ids = self._tensor([tokens + [0] * (width - len(tokens)) for tokens in batch])
        states = self._model.model(ids, past_key_values=keys, use_cache=keys is not None).last_hidden_state
        last = states[range(len(batch)), [len(tokens) - 1 for tokens in batch]]
        probabilities = self._model.lm_head(last).float().softmax(-1)
        yes, no = probabilities[:, self._yes].sum(1), probabilities[:, self._no].sum(1)
        return (yes / (yes + no)).tolist()

    def close(self) -> None:
        del self._model


class LlamaCppJudge(LlamaCpp):
    def score(self, rows: Sequence[Row], way: str) -> None:
        self.read(questions(self._tokenizer, rows))


# Our two ways have a process each, or the second would find the first one's keys in its cache.
WAYS: dict[str, Callable[[Setup], Any]] = {
    "ours": partial(Ours, len(CRITERIA)),
    "ours, 1 criterion": partial(Ours, 1),
    "transformers, one at a time": Transformers,
    "transformers, sorted batches": Transformers,
    "transformers, reusing each row's keys": Transformers,
    "llama.cpp": LlamaCppJudge,
}


def race(setup: Setup, warm_up: list[Row], rounds: list[list[Row]]) -> tuple[dict[str, list[float]], float]:
    """Each way's seconds by round, and our largest difference from transformers."""
    ways = [way for way in WAYS if way != "llama.cpp" or setup.llama_server]
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    difference = 0.0
    with ExitStack() as stack:
        builds = dict.fromkeys(WAYS[way] for way in ways)
        processes = {build: stack.enter_context(closing(Process(build, setup))) for build in builds}
        for build, way in {WAYS[way]: way for way in ways}.items():
            processes[build].time(warm_up, way)
        for index, rows in enumerate(rounds):
            scores = {}
            for way in ways[index:] + ways[:index]:  # nobody is always first
                took, scores[way] = processes[WAYS[way]].time(rows, way)
                seconds[way].append(took)
                print(f"round {index + 1}: {way} {took:.2f} s", file=sys.stderr)
            for way in (way for way in ways if way.startswith("transformers")):
                difference = max(difference, *(abs(a - b) for a, b in zip(scores["ours"], scores[way], strict=True)))
    return seconds, difference


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of math_rollouts.jsonl")
    parser.add_argument("--model", default=BACKBONE)
    parser.add_argument("--rounds", type=int, default=3, help="each on another problem")
    parser.add_argument("--responses", type=int, default=4, help="of a round's problem")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--llama-server", default="llama-server", help="llama.cpp's server; default: from PATH")
    options = parser.parse_args()
    if not (llama_server := shutil.which(options.llama_server)):
        print("llama.cpp is left out: give --llama-server", file=sys.stderr)
    workload = load_workload("long-answers", options.data, options.rounds, problems=1)
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(locate_model(options.model), "float32", "cpu", options.threads, Path(scratch), llama_server)
        rounds = [rows[: options.responses] for rows in workload.rounds]
        seconds, difference = race(setup, workload.warm_up[:1], rounds)
    print(f"{open_device('cpu').describe()}; {options.threads} threads, float32, {options.responses} rows a round")
    for way, times in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(times, seconds["ours"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{way:<40}{median(times):7.2f} s  {median(ratios):5.2f} times ours ({spread})")
    print(f"largest difference from transformers: {difference:.1e}")
    return int(not difference <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
