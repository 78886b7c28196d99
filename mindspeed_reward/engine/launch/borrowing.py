"""Finding devices for a model in a Ray cluster where a trainer holds most of them, or all."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mindspeed_reward.engine.settings import Layout
from mindspeed_reward.errors import ConfigError

logger = logging.getLogger(__name__)

# A Ray node's id, and a device's index on it.
Slot = tuple[str, int]

# Without these, only one process on each NPU can use HCCL.
SHARED_PORTS = {"HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050", "HCCL_NPU_SOCKET_PORT_RANGE": "61000-61050"}


@dataclass
class _Borrower:
    """One pipeline's use of the trainer's devices, while its models are being opened."""

    may_borrow: bool
    slots: tuple[Slot, ...] = ()
    next_slot: int = 0


_borrower: ContextVar[_Borrower | None] = ContextVar("borrower", default=None)


def npus_are_only_declared() -> bool:
    """Whether this machine has nothing of Ascend's, so that any "NPU" in Ray is only a name, as in a trial on a CPU."""
    return find_spec("torch_npu") is None and not any(Path("/dev").glob("davinci*"))


@contextmanager
def beside_trainer(may_borrow: bool, slots: tuple[Slot, ...] = ()) -> Iterator[None]:
    """Engines that are opened within get free devices from Ray, or else the trainer's if they sleep while it works.

    With `slots`, they get those devices, which the trainer has reserved for them.
    """
    token = _borrower.set(_Borrower(may_borrow, slots))
    try:
        yield
    finally:
        _borrower.reset(token)


def is_beside_trainer() -> bool:
    """Whether we are within `beside_trainer`, where this process's own accelerator may be the trainer's."""
    return _borrower.get() is not None


def borrow(resource: str, layout: Layout) -> tuple[Slot, ...]:
    """The trainer's devices that these ranks are to share. Empty where Ray is to assign them free ones."""
    import ray

    borrower = _borrower.get()
    if borrower and borrower.slots:
        return borrower.slots
    ranks = layout.world_size
    if borrower is None or (free := int(ray.available_resources().get(resource, 0))) >= ranks:
        return ()
    if not borrower.may_borrow:
        raise ConfigError(
            f"tp x pp x cp x dp needs {ranks} {resource}s, and the trainer has left {free} free. Leave it more, "
            "share the trainer's with `sleep_between_steps: true`, or serve the model elsewhere and use `remote`."
        )
    counts = {node["NodeID"]: int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]}
    slots = [(node, index) for node in sorted(counts) for index in range(counts[node])]
    # A second model goes on after the first, at a place where its replicas need not straddle nodes.
    first = -(-borrower.next_slot // layout.replica_size) * layout.replica_size
    first = first if first + ranks <= len(slots) else 0
    borrower.next_slot = first + ranks
    logger.info("A reward model shares %d of the trainer's %ss, and leaves them between steps.", ranks, resource)
    return tuple(slots[first : first + ranks])
