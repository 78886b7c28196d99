"""A config whose one scorer reads whole groups and loads slowly, so that it must be shared."""

import json
import sys

import pytest

from mindspeed_reward.adapters import connecting

SCORER = """
import os
import numpy as np
from mindspeed_reward import Score, Scorer

class Share(Scorer):
    loads_slowly = True

    class Settings(Scorer.Settings):
        scale: float = 1

    def score_group(self, samples):
        lengths = [len(sample.written_text) for sample in samples]
        where = {"pid": os.getpid(), "devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
        arrays = [{"ids": np.arange(length), "logprobs": np.full(length, -0.1, np.float32)} for length in lengths]
        shares = [self.settings.scale * length / sum(lengths) for length in lengths]
        return [Score(share, extras=where, tokens=own) for share, own in zip(shares, arrays)]
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "share.py").write_text(SCORER)
    path = tmp_path / "rewards.yaml"
    path.write_text(json.dumps({"scorers": {"share": {"type": "share.py:Share", "scale": 1}}, "record": "record"}))
    monkeypatch.setenv("MINDSPEED_REWARD_CONFIG", str(path))
    yield path
    while connecting._connections:
        connecting._connections.popitem()[1].close()


@pytest.fixture
def no_ray(monkeypatch):
    if "ray" in sys.modules:  # another test's session may still be open
        monkeypatch.setattr("ray.is_initialized", lambda: False)
