import os
import tempfile
from unittest import mock

import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from mindspeed_reward import RewardWorkerBase, TransferDock
from mindspeed_reward.runtime.ray_connection import private_node_environment, ray_connection
from tests.tiny_models import save_tiny_model
from tests.workers.trainer import GROUPS, SAMPLES, megatron_config, rl_config


@pytest.fixture(scope="package")
def cluster():
    """Two Ray nodes on this machine, each declaring NPUs that it does not have."""
    with ray_connection(num_cpus=1, resources={"NPU": 4, "node0": 100}), tempfile.TemporaryDirectory() as home:
        head = ray._private.worker._global_node
        options = RayParams(
            gcs_address=head.gcs_address,
            node_ip_address=head.node_ip_address,
            num_cpus=1,
            resources={"NPU": 4, "node1": 100},
            object_store_memory=100 * 2**20,
            min_worker_port=0,
            max_worker_port=0,
            include_log_monitor=False,
        )
        with private_node_environment(home):
            node = Node(options, head=False, shutdown_at_exit=False)
        try:
            yield
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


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
