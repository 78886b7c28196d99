"""Reward workers on a dock, driven as a trainer drives them."""

from types import SimpleNamespace

import ray
import torch

from mindspeed_reward import RewardWorker


def start_workers(model, rows, samples, dispatch_size, pp=1, keys=(), **keywords):
    megatron_config = SimpleNamespace(load=str(model), pipeline_model_parallel_size=pp, dataset_additional_keys=keys)
    rl_config = SimpleNamespace(n_samples_per_prompt=samples, reward_dispatch_size=dispatch_size)
    workers, address, port = [], "localhost", ""
    for rank in range(pp):
        variables = {"RANK": str(rank), "WORLD_SIZE": str(pp), "MASTER_ADDR": address, "MASTER_PORT": str(port)}
        actor = RewardWorker.options(resources={}, num_cpus=0, runtime_env={"env_vars": variables})
        workers.append(actor.remote(megatron_config, rl_config, None, None, None, global_batch_size=rows, **keywords))
        if rank == 0:
            address, port = ray.get(workers[0].get_master_addr_port.remote())
    ray.get([worker.initialize.remote() for worker in workers])
    return workers


def run_step(dock, workers, rows, **more_columns):
    """From an empty dock to the scores in the trainer's hands. A row is (prompt ids, response ids)."""
    ray.get(dock.clear.remote())
    scoring = [worker.compute_rm_score.remote() for worker in workers]
    columns = {
        "prompts": [prompt for prompt, _ in rows],
        "responses": [response for _, response in rows],
        "input_ids": [prompt + response for prompt, response in rows],
        "prompt_length": [[len(prompt)] for prompt, _ in rows],
        "response_length": [[len(response)] for _, response in rows],
        **more_columns,
    }
    indexes = list(range(len(rows)))
    tensors = {name: [torch.tensor(cell) for cell in cells] for name, cells in columns.items()}
    ray.get([dock.put_experience.remote(tensors, indexes), *scoring])
    batch, _ = ray.get(dock.get_experience.remote("trainer", ["rm_scores"], len(rows), indexes=indexes))
    return batch["rm_scores"][:, 0].numpy()
