"""A private Ray cluster of two nodes on this machine."""

import tempfile
from contextlib import contextmanager

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from mindspeed_reward.runtime.ray_connection import private_node_environment, ray_connection


@contextmanager
def two_nodes(cpus=1):
    """Each declares these CPUs, and NPUs that it does not have."""
    with ray_connection(num_cpus=cpus, resources={"NPU": 4, "node0": 100}), tempfile.TemporaryDirectory() as home:
        head = ray._private.worker._global_node
        options = RayParams(
            gcs_address=head.gcs_address,
            node_ip_address=head.node_ip_address,
            num_cpus=cpus,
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
