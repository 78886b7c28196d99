"""An engine over replicas that split experts. All their ranks call `run` with the same requests."""

from collections.abc import Sequence

from mindspeed_reward.engine.interface import Engine, EngineResult, Request
from mindspeed_reward.engine.packing.balance import split_among_replicas
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.parallel import Place


class ExpertReplicas:
    """Each replica attends to its own share of the rows, and every rank gets all the results."""

    def __init__(self, replica: Engine, place: Place, key_cost: float) -> None:
        self.info = replica.info
        self._replica, self._place, self._key_cost = replica, place, key_cost

    def run(self, requests: Sequence[Request]) -> EngineResult:
        place = self._place
        tree = PrefixTree.build([request.tokens for request in requests])
        share = split_among_replicas(tree, place.layout.ep, self._key_cost)[place.ep]
        result = self._replica.run([requests[index] for index in share])
        parts = place.from_peers((share, result) if place.speaks_for_replica else None)
        return EngineResult.joined(len(requests), filter(None, parts))

    def sleep(self) -> None:
        self._replica.sleep()

    def wake(self) -> None:
        self._replica.wake()

    def close(self) -> None:
        self._replica.close()
