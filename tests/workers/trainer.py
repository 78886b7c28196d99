"""The trainer's side of a step, as MindSpeed-RL plays it."""

import json
import os
import random
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import ray
import torch

from mindspeed_reward import RewardWorker
from tests.tiny_models import reference_scores

GROUPS, SAMPLES = 4, 4
ROWS = GROUPS * SAMPLES
PATIENCE = 240


def megatron_config(tp=1, pp=1, cp=1, **more):
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "context_parallel_size": cp}
    return SimpleNamespace(**{"stage": "ray_grpo", "global_batch_size": GROUPS, **sizes, **more})


def rl_config(**more):
    return SimpleNamespace(**{"n_samples_per_prompt": SAMPLES, "reward_dispatch_size": 4, **more})


def launch(ranks, megatron, rl, actor=RewardWorker, functions=(None, None, None), **keywords):
    """Rank 0 first, then the others at its address; odd and even ranks on different nodes."""
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    provider, initialize, get_module = functions
    workers, address, port = [], "localhost", ""
    for rank in range(ranks):
        variables = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": address, "MASTER_PORT": port}
        variables |= {"PYTHONPATH": search_path, "OMP_NUM_THREADS": 1, "PYTHONWARNINGS": "ignore"}
        options = actor.options(
            num_cpus=0,
            resources={"NPU": 0.1, f"node{rank % 2}": 1},
            runtime_env={"env_vars": {name: str(value) for name, value in variables.items()}},
        )
        workers.append(
            options.remote(
                megatron,
                rl,
                None,
                model_provider=provider,
                initialize_func=initialize,
                get_megatron_module=get_module,
                profiler_config=None,
                msprobe_config=None,
                global_batch_size=ROWS,
                **keywords,
            )
        )
        if rank == 0:
            address, port = ray.get(workers[0].get_master_addr_port.remote(), timeout=PATIENCE)
    return workers


def start(workers, method, *arguments, **keywords):
    return [getattr(worker, method).remote(*arguments, **keywords) for worker in workers]


def call(workers, method, *arguments, **keywords):
    return ray.get(start(workers, method, *arguments, **keywords), timeout=PATIENCE)


def errors_of(calls):
    errors = []
    for each in calls:
        try:
            ray.get(each, timeout=PATIENCE)
            errors.append(None)
        except ray.exceptions.RayTaskError as error:
            errors.append(error.cause)
    return errors


def rollouts(seed):
    """Groups of (prompt, response). Token 0 is common, as it is also the dock's padding; one response is empty."""
    generator = random.Random(seed)

    def tokens(low, high):
        return [generator.choice([0, generator.randrange(288)]) for _ in range(generator.randint(low, high))]

    prompts = [tokens(5, 40) for _ in range(GROUPS)]
    rows = [(prompt, tokens(1, 25)) for prompt in prompts for _ in range(SAMPLES)]
    rows[5] = (rows[5][0], [])
    return rows


def put(dock, rows, indexes=None, **more):
    indexes = list(range(len(rows))) if indexes is None else indexes
    columns = {
        "prompts": [prompt for prompt, _ in rows],
        "responses": [response for _, response in rows],
        "input_ids": [prompt + response for prompt, response in rows],
        "prompt_length": [[len(prompt)] for prompt, _ in rows],
        "response_length": [[len(response)] for _, response in rows],
        **more,
    }
    cells = {name: [torch.tensor(cells[i], dtype=torch.int64) for i in indexes] for name, cells in columns.items()}
    ray.get(dock.put_experience.remote(data_dict=cells, indexes=indexes))


def put_late_and_shuffled(dock, rows, seed):
    order = random.Random(seed).sample(range(len(rows)), len(rows))
    for first in range(0, len(order), 3):
        time.sleep(0.03)
        put(dock, rows, order[first : first + 3])


def column(dock, name="rm_scores", indexes=range(ROWS)):
    batch, _ = ray.get(dock.get_experience.remote("trainer", [name], len(indexes), indexes=list(indexes)), timeout=60)
    assert batch[name].dtype == torch.float32
    assert batch[name].shape == (len(indexes), 1)
    return batch[name][:, 0].numpy()


def metrics(dock):
    return ray.get(dock.get_metrics.remote()).metric


def expected_scores(model, rows):
    """As transformers reads a classifier: at the last token that is not the pad id."""
    pad = json.loads(Path(model, "config.json").read_text()).get("pad_token_id")
    sequences = [prompt + response for prompt, response in rows]
    ends = [max(at for at, token in enumerate(tokens) if token != pad) for tokens in sequences]
    return reference_scores(model, [tokens[: end + 1] for tokens, end in zip(sequences, ends, strict=True)])[:, 0]


def check_two_steps(workers, dock, model, replicas, dispatch_size=4, more_metrics=()):
    """Rows arrive late and out of order. Returns the largest difference from transformers."""
    call(workers, "init_transfer_dock", dock)
    largest = 0.0
    for seed in (1, 2):
        ray.get(dock.clear.remote())
        rows, before = rollouts(seed), time.time() - 1e-3
        step = start(workers, "compute_rm_score")
        put_late_and_shuffled(dock, rows, seed)
        ray.get(step, timeout=PATIENCE)
        largest = max(largest, np.abs(column(dock) - expected_scores(model, rows)).max())
        assert largest < 1e-4
        found = metrics(dock)
        assert all(len(found.pop(name)) == ROWS for name in more_metrics)
        if more_metrics:  # a pipeline also watches its rewards
            found = {name: values for name, values in found.items() if not name.startswith(("signals/", "alarms/"))}
        assert set(found) == {"start_time/reward_model", "timing/reward_model", "end_time/reward_model"}, list(found)
        assert len(found["start_time/reward_model"]) == replicas
        assert len(found["timing/reward_model"]) == 2 * ROWS // dispatch_size
        assert len(found["end_time/reward_model"]) == 1
        assert all(before <= value <= time.time() and value == round(value, 4) for v in found.values() for value in v)
    return largest
