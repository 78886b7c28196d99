"""What a RewardWorker refuses because it would run on the wrong device, or with the wrong rotary base."""

from types import SimpleNamespace

import pytest

from mindspeed_reward.errors import ConfigError, ModelError
from mindspeed_reward.workers import placement
from mindspeed_reward.workers.networks import check_rotary_base


@pytest.fixture
def choose(monkeypatch):
    def on_machine(assigned, wanted="auto", ascend=True, **counts):
        monkeypatch.setattr(placement, "npus_are_only_declared", lambda: not ascend)
        monkeypatch.setattr(placement, "device_count", lambda kind: counts.get(kind, 0))
        return placement.Placement(0, 1, "127.0.0.1", 1, assigned).choose_device(wanted)

    return on_machine


@pytest.mark.parametrize(("assigned", "counts"), [({"npu": 0}, {}), ({"npu": 3}, {"npu": 1}), ({"cuda": 0}, {})])
def test_an_accelerator_that_torch_cannot_use_is_an_error(choose, assigned, counts):
    with pytest.raises(ConfigError, match=r"torch finds \d such devices.*_VISIBLE_DEVICES"):
        choose(assigned, **counts)


def test_the_assigned_device_is_used_unless_the_config_names_the_cpu(choose):
    assert choose({"npu": 3}, npu=8) == ("npu", 3)
    assert choose({"npu": 3}, "cpu") == ("cpu", None)


def test_an_npu_that_is_only_a_name_in_ray_gives_way_to_a_gpu_or_the_cpu(choose, caplog):
    assert choose({"npu": 0, "cuda": 1}, ascend=False, cuda=2) == ("cuda", 1)
    with pytest.raises(ConfigError, match="cuda:1"):
        choose({"npu": 0, "cuda": 1}, ascend=False)
    assert not caplog.text
    assert choose({"npu": 0}, ascend=False) == ("cpu", None)
    assert "RUNNING ON THE CPU" in caplog.text


@pytest.mark.parametrize(
    ("given", "saved", "message"),
    [
        (None, None, "default of 10000"),
        (10000, None, "default of 10000"),
        (1000000, None, None),
        (10000, '{"rope_theta": 10000.0}', None),
        (1000000, '{"rope_theta": 500000.0}', "inherits the policy's"),
        (10000, '{"rope_parameters": {"rope_theta": 1000000}}', "inherits the policy's"),
    ],
)
def test_the_orchestrators_network_needs_a_known_rotary_base(tmp_path, given, saved, message):
    config = SimpleNamespace(position_embedding_type="rope", rotary_base=given)
    if saved:
        (tmp_path / "config.json").write_text(saved)
    if message is None:
        assert check_rotary_base(config, tmp_path) is None
    else:
        with pytest.raises(ModelError, match=message):
            check_rotary_base(config, tmp_path)
