"""Both dock workers and a dock in this process, with no Ray cluster, so that a test of rewards costs no start-up."""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from mindspeed_reward import RewardWorkerBase, RuleReward
from mindspeed_reward.workers.dock.batches import padded, unpadded
from mindspeed_reward.workers.dock.table import DockTable

WORKERS = ("RewardWorkerBase", "RuleReward")


class LocalDock:
    """A dock whose `remote` calls give plain values, as MindSpeed-RL's transfer queue's do. It never waits."""

    def __init__(self, cells, group_size=1, more_columns=()):
        self.rows = len(cells["responses"])
        names = {*cells, "rm_scores", *more_columns}
        self.table = DockTable(self.rows // group_size, group_size, names, ["reward_scores", "rule_reward"])
        self.table.put({name: list(map(torch.as_tensor, column)) for name, column in cells.items()}, range(self.rows))
        self.metrics = {}
        self.get_experience = SimpleNamespace(remote=self._get)
        self.put_experience = SimpleNamespace(remote=self._put)
        self.update_metrics = SimpleNamespace(remote=self._update)
        self.all_consumed = SimpleNamespace(remote=self.table.all_consumed)
        self.get_experience_status = SimpleNamespace(remote=self.table.arrivals)

    def column(self, name="rm_scores"):
        """Each row's cell as a list, or None where nothing was put."""
        return [
            None if self.table.missing([name], [row]) else self.table.read([name], [row])[name][0].tolist()
            for row in range(self.rows)
        ]

    def rewards(self):
        return [cell and cell[0] for cell in self.column()]

    def _get(self, consumer, columns, count, indexes, get_n_samples):
        if indexes is None:
            indexes = self.table.take_ready(consumer, columns, count, get_n_samples)
        return (padded(self.table.read(columns, indexes)), indexes) if indexes else (None, None)

    def _put(self, data_dict, indexes):
        self.table.put(unpadded(data_dict), indexes)

    def _update(self, key, value, cumulate):
        self.metrics[key] = [*self.metrics.get(key, ()), *value] if cumulate else value


def cells_of(rollouts, tokenizer=None, **columns):
    """A dock's cells for (prompt ids, response ids) or (prompt ids, response ids, mask). Text is tokenized."""
    prompts, responses, *masks = ([list(part) for part in parts] for parts in zip(*rollouts, strict=True))
    cells = {
        "prompts": prompts,
        "responses": responses,
        "input_ids": [prompt + response for prompt, response in zip(prompts, responses, strict=True)],
        "prompt_length": [[len(prompt)] for prompt in prompts],
        "response_length": [[len(response)] for response in responses],
    }
    for name, values in columns.items():
        cells[name] = [tokenizer.encode(v, add_special_tokens=False) if isinstance(v, str) else v for v in values]
    cells = {name: [torch.as_tensor(cell, dtype=_dtype(cell)) for cell in column] for name, column in cells.items()}
    if masks:
        cells["response_mask"] = [torch.tensor(mask, dtype=torch.float32) for mask in masks[0]]
    return cells


def _dtype(cell):
    return None if len(cell) else torch.int64


@contextmanager
def opened(worker, config, tokenizer, rows, keys=(), group_size=1, megatron=(), rl=(), generate=None):
    """One of WORKERS, initialized. `config` is a reward config, as a dict or a path, or None."""
    megatron = SimpleNamespace(**{"stage": "ray_grpo", "dataset_additional_keys": list(keys), **dict(megatron)})
    usual = {"n_samples_per_prompt": group_size, "reward_dispatch_size": rows, "verifier_function": ["pipeline"]}
    rl = SimpleNamespace(**usual | dict(rl))
    with mock.patch.dict(os.environ), tempfile.TemporaryDirectory() as folder:
        if worker == "RewardWorkerBase":
            made = RewardWorkerBase(
                megatron, rl, generate, None, None, tokenizer, global_batch_size=rows, reward_config=config
            )
            made.initialize()
        else:
            if isinstance(config, dict):
                Path(folder, "reward.yaml").write_text(json.dumps(config))
                config = Path(folder, "reward.yaml")
            os.environ["MINDSPEED_REWARD_CONFIG"] = str(config or "")
            megatron.global_batch_size = rows // group_size
            made = RuleReward.__ray_actor_class__(generate)
            with mock.patch("mindspeed_reward.sharing.connection.needs_sharing", return_value=False):
                made.initialize(megatron, rl, tokenizer)
        try:
            yield made
        finally:
            made._dock_step.close()


def scored_dock(worker, config, tokenizer, rollouts, columns=(), group_size=1, more_columns=(), media=None, **options):
    """The LocalDock after one step of this worker. `options` are `opened`'s `megatron`, `rl` and `generate`."""
    dock = LocalDock(cells_of(rollouts, tokenizer, **dict(columns)), group_size, more_columns)
    with opened(worker, config, tokenizer, len(rollouts), dict(columns), group_size, **options) as made:
        made.init_transfer_dock(dock, media)
        made.compute_rm_score()
    return dock


def dock_rewards(worker, config, tokenizer, rollouts, columns=(), **options):
    """The rewards that one of WORKERS writes, as floats.

    A rollout is (prompt ids, response ids) or (prompt ids, response ids, mask). `columns` maps a name to each row's
    text, such as {"labels": ["42", "42"]}.
    """
    return scored_dock(worker, config, tokenizer, rollouts, columns, **options).rewards()
