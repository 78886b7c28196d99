"""From a checkpoint that Megatron saved at one layout to scores at another."""

import pickle
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from mindspeed_reward import Pipeline
from mindspeed_reward.engine.checkpoints.megatron import open_megatron_checkpoint
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.launch.replicas import ReplicaPool
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.scorers.model import ModelSettings
from tests.engine.checkpoints.conftest import HEAD_BIAS, JOBS, ROWS
from tests.engine.rows import outputs_of
from tests.tiny_models import reference_scores


def assert_scores_as_transformers(engine, source):
    with closing(engine):
        scores = outputs_of(engine, [np.array(row, dtype=np.int32) for row in ROWS])
    np.testing.assert_allclose(scores, reference_scores(source, ROWS) + HEAD_BIAS, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", JOBS)
def test_on_one_rank(saved, name):
    folder, source = saved[name]
    replica = build_replica(open_megatron_checkpoint(folder), ModelSettings(), Task.REWARD, open_device("cpu"), Place())
    assert_scores_as_transformers(replica, source)


def replica_under_mindspeed(checkpoint, settings, device, place):
    """MindSpeed's all_reduce sums a copy of a float64 tensor, and leaves the tensor as it was."""
    real = torch.distributed.all_reduce

    def all_reduce(tensor, **options):
        return real(tensor.float() if tensor.dtype == torch.float64 else tensor, **options)

    torch.distributed.all_reduce = all_reduce  # in a rank's own process
    return build_replica(checkpoint, settings, Task.REWARD, device, place)


@pytest.mark.full
def test_saved_on_one_rank_and_scored_on_four_with_mindspeeds_all_reduce(saved):
    folder, source = saved["plain"]
    checkpoint, settings = open_megatron_checkpoint(folder), ModelSettings(device="cpu", parallel={"tp": 2, "pp": 2})
    assert len(pickle.dumps(checkpoint)) < 2000  # the ranks are sent no weights
    build = partial(replica_under_mindspeed, checkpoint, settings)
    assert_scores_as_transformers(ReplicaPool(build, settings, 0), source)


def test_a_pipeline_takes_the_folder_as_its_model(saved):
    folder, source = saved["virtual"]
    with Pipeline.from_config({"scorers": {"model": {"type": "model", "model": str(folder)}}}) as pipeline:
        rewards = pipeline.score([{"prompt_ids": row[:2], "response_ids": row[2:]} for row in ROWS[:2]])
    expected = reference_scores(source, ROWS[:2])[:, 0] + HEAD_BIAS
    np.testing.assert_allclose([each.reward for each in rewards], expected, atol=1e-4, rtol=0)
