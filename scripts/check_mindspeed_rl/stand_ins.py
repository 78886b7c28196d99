"""Actors in the place of MindSpeed-RL's policy, reference and critic. They use the dock as those do, with no network.

As there, each takes the device first, and only then waits for its rows.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ray
import torch

from mindspeed_reward.workers.dock.batches import unpadded
from scripts.check_mindspeed_rl.events import VLLM_HELD, note, noting
from scripts.check_mindspeed_rl.rollouts import SAMPLES, Question, responses_to


class _StandIn:
    """One rank, which takes all of a step's rows at once."""

    def __init__(self, megatron_config: Any, rl_config: Any, generate_config: Any, tokenizer: Any, **_: Any) -> None:
        self._stage = megatron_config.stage
        self._rl_config = rl_config
        self._tokenizer = tokenizer.tokenizer

    def initialize(self) -> None:
        pass

    def init_transfer_dock(self, dock: Any, media: Any, sampling_dock: Any, sampling_media: Any) -> None:
        self._dock = dock
        self._rollout_dock = sampling_dock or dock

    def get_iteration(self) -> int:
        return 0

    def get_consumed_train_samples(self) -> int:
        return 0

    def save_ckpt(self, iteration: int) -> None:
        pass

    @contextmanager
    def _working(self, name: str, timer: str) -> Iterator[None]:
        """Logs the work, and gives the trainer the timings that it cannot do without."""
        with noting(name):
            start = time.time()
            yield
            self._report(f"timing/{timer}", time.time(), start)

    def _report(self, key: str, *values: float) -> None:
        ray.get(self._dock.update_metrics.remote(key, value=list(values), cumulate=True))

    def _fill_with_zeros(self, consumer: str, column: str) -> None:
        responses = _take(self._dock, consumer, ["responses"])["responses"]
        _put(self._dock, {column: [[0.0] * len(response) for response in responses]})


class _Reference(_StandIn):
    def compute_ref_log_prob(self) -> None:
        self._report("start_time/reference_model", time.time())
        with self._working("reference", "reference_model"):
            self._fill_with_zeros("ref_log_prob", "ref_log_prob")
        self._report("end_time/reference", time.time())


class _Policy(_StandIn):
    def enter_infer_mode(self) -> None:
        note(VLLM_HELD, on=True)

    def exit_infer_mode(self) -> None:
        note(VLLM_HELD, on=False)

    def generate_sequences(self) -> None:
        with_tools = self._rl_config.multi_turn_enable
        with self._working("generate", "rollout"):
            prompts = _take(self._rollout_dock, "actor_rollout", ["prompts"])["prompts"]
            cells: dict[str, list[Any]] = {}
            for index, prompt in enumerate(prompts):
                question = Question.in_prompt(self._tokenizer.decode(prompt))
                response = responses_to(question, with_tools)[index % SAMPLES]
                ids, mask = response.tokens(self._tokenizer)
                row = {"responses": ids, "input_ids": prompt + ids, "response_length": [len(ids)]}
                if with_tools:
                    row |= {"response_mask": mask, "tool_call_num": [len(response.stretches) // 2]}
                for column, cell in row.items():
                    cells.setdefault(column, []).append(cell)
            _put(self._rollout_dock, cells)
            time.sleep(1)  # vLLM leaves the device some time after the last row has arrived
        self._report("timing/resharding_to_infer", 0.0)

    def compute_log_prob(self) -> None:
        with self._working("log-probs", "old_log_p"):
            self._fill_with_zeros("actor_log_prob", "old_log_prob")
        self._report("end_time/old_log_p", time.time())

    def update(self, kl_ctrl: Any, skip_actor_log_prob: bool) -> None:
        columns = ["prompts", "responses", "rm_scores", "advantages"]
        if self._stage != "ray_dapo":
            columns.append("ref_log_prob")
        with self._working("update", "update"):
            note("trained on", cells=_take(self._dock, "actor_train", columns))
        self._report("timing/resharding_to_train", 0.0)


@ray.remote(resources={"NPU": 0.7})
class ActorHybridWorker(_Policy):
    pass


@ray.remote(resources={"NPU": 0.3})
class ReferenceWorker(_Reference):
    pass


@ray.remote(resources={"NPU": 0.7})
class IntegratedWorker(_Policy, _Reference):
    pass


@ray.remote(resources={"NPU": 0.3})
class CriticWorker(_StandIn):
    def compute_values(self) -> None:
        with self._working("values", "critic_model"):
            self._fill_with_zeros("critic_compute_values", "values")

    def update(self, kl_ctrl: Any) -> None:
        with self._working("update critic", "update_critic"):
            _take(self._dock, "critic_train", ["returns"])


@ray.remote
class VitWorker:
    """Only its name is read."""


def _take(dock: Any, consumer: str, columns: Sequence[str]) -> dict[str, list[Any]]:
    rows = ray.get(dock.get_experience_len.remote())
    batch, _ = ray.get(dock.get_experience.remote(consumer, list(columns), rows, indexes=list(range(rows))))
    return {name: [cell.tolist() for cell in cells] for name, cells in unpadded(batch).items()}


def _put(dock: Any, columns: Mapping[str, Sequence[Any]]) -> None:
    tensors = {name: [torch.tensor(cell) for cell in cells] for name, cells in columns.items()}
    rows = len(next(iter(tensors.values())))
    ray.get(dock.put_experience.remote(tensors, list(range(rows))))
