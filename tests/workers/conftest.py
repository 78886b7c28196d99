import os
from unittest import mock

import pytest
import ray

from mindspeed_reward import RewardWorkerBase, TransferDock
from tests.tiny_models import save_tiny_model
from tests.workers.nodes import two_nodes
from tests.workers.trainer import GROUPS, SAMPLES, megatron_config, rl_config


@pytest.fixture(scope="package")
def cluster():
    with two_nodes():
        yield


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """With no pad id, so that a last token of 0 counts."""
    return save_tiny_model(tmp_path_factory.mktemp("reward-model"), num_hidden_layers=2, pad_token_id=None)


@pytest.fixture(scope="package")
def two_docks(cluster):
    columns = ["metric_for_dapo", "categories", "tool_call_num"]
    return [TransferDock.remote(GROUPS, SAMPLES, addition_columns=columns) for _ in range(2)]


@pytest.fixture
def dock(two_docks):
    ray.get(two_docks[0].clear.remote())
    return two_docks[0]


@pytest.fixture
def sampling_dock(two_docks):
    ray.get(two_docks[1].clear.remote())
    return two_docks[1]


@pytest.fixture
def lone_worker(model, dock):
    """Makes a one-rank worker in this process, which costs no start-up."""
    workers = []

    def make(megatron=(), rl=(), **keywords):
        config = megatron_config(**{"load": str(model), **dict(megatron)})
        worker = RewardWorkerBase(
            config, rl_config(**dict(rl)), None, None, None, global_batch_size=GROUPS * SAMPLES, **keywords
        )
        worker.initialize()
        workers.append(worker)
        worker.init_transfer_dock(dock)
        return worker

    with mock.patch.dict(os.environ):
        yield make
    for worker in workers:
        worker._dock_step.close()
