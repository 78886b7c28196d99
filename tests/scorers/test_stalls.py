from mindspeed_reward.runtime.pool import Stopped
from mindspeed_reward.scorers.stalls import Stalls


def test_many_stopped_checks_give_one_warning_and_a_few_give_none(caplog):
    stalls = Stalls("math")
    for result in [*["fine"] * 300, Stopped(True, "late")] * 3:
        stalls.note(result)
    assert not caplog.records
    for _ in range(20):
        assert stalls.note(Stopped(False, "killed")) == {"outcome": "crash", "detail": "killed"}
    assert ["overloaded" in record.getMessage() for record in caplog.records] == [True]
    assert stalls.take() == {"timeouts": 3, "crashes": 20}
