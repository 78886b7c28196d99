import json

import pytest

from mindspeed_reward.adapters import connecting
from tests.sharing.share import config, no_ray  # noqa: F401

REWARDS = """
def exact(prompt, response, answer, **columns):
    if response == "fail":
        raise ValueError("cannot check this")
    return None if response == "skip" else {"score": float(response == answer), f"saw_{response}": prompt}
"""


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Writes the config that MINDSPEED_REWARD_CONFIG names. It starts as one of two rules."""

    def write(**settings):
        scorers = {
            "exact": {"type": "python", "function": "exact.py:exact", "run_in": "threads", "weight": 2},
            "chinese": {"type": "language_ratio", "when": {"data_source": ["zh"]}},
        }
        (tmp_path / "rewards.yaml").write_text(json.dumps({"scorers": scorers, **settings}))

    (tmp_path / "exact.py").write_text(REWARDS)
    monkeypatch.setenv("MINDSPEED_REWARD_CONFIG", str(tmp_path / "rewards.yaml"))
    write()
    yield write
    while connecting._connections:
        connecting._connections.popitem()[1].close()
