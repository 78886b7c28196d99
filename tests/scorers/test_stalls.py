from mindspeed_reward.runtime.pool import Stopped
from mindspeed_reward.scorers.stalls import Stalls


def test_stopped_checks_are_counted_once():
    stalls = Stalls()
    assert stalls.note("fine") == {}
    assert stalls.note(Stopped(True, "late")) == {"outcome": "timeout", "detail": "late"}
    assert stalls.note("fine", out_of_memory=True) == {"outcome": "memory_limit"}
    assert stalls.take() == {"timeouts": 1, "crashes": 1}
    assert stalls.take() == {"timeouts": 0, "crashes": 0}
