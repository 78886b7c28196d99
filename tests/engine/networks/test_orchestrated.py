"""The orchestrator's own network under the scheduler. tests/workers/test_their_network.py runs its layouts."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mindspeed_reward.engine.networks.orchestrated.batches import BatchRules
from mindspeed_reward.engine.networks.orchestrated.choosing import orchestrated_engine
from mindspeed_reward.engine.settings import EngineSettings
from tests.engine.forked_ranks import on_ranks
from tests.engine.rows import last_tokens, tree_of_rows
from tests.tiny_models import reference_scores
from tests.workers import their_network

ROWS = tree_of_rows(groups=2)
LONG_ROW = np.arange(250, dtype=np.int32)


def run_short_of_memory(folder, device, place):
    """The first stage has room for 200 tokens. Gives the network's name and a result, padded and then on the tree."""

    def check_room(model, arguments, keywords):
        if place.pp == 0 and keywords["input_ids"].numel() > 200:
            torch.empty(2**60, dtype=torch.uint8)

    def model_provider(pre_process, post_process):
        model = their_network.model_provider(pre_process, post_process)
        model.register_forward_pre_hook(check_room, with_kwargs=True)
        return model

    outcomes = []
    for obstacle in (1, None):
        config = SimpleNamespace(load=str(folder), attention="plain", micro_batch_size=8, softmax_scale=obstacle)
        their_network.state.config = config
        rules, settings = BatchRules.from_configs(config, None), EngineSettings(cache_mb=0)
        modules = their_network.get_module()
        engine = orchestrated_engine(modules, model_provider, str(folder), rules, device, place, settings, config)
        outcomes.append((type(engine.network).__name__, engine.run(last_tokens([*ROWS, LONG_ROW]))))
    return outcomes


@pytest.mark.parametrize("parallel", [pytest.param({}, marks=pytest.mark.full), {"pp": 2}], ids=str)
def test_it_goes_on_when_memory_runs_out_and_fails_only_a_row_too_long_alone(tiny, parallel):
    folder = tiny("qwen3", num_hidden_layers=2)
    expected = reference_scores(folder, ROWS)
    for outcomes in on_ranks(parallel, partial(run_short_of_memory, folder)):
        assert [name for name, _ in outcomes] == ["OrchestratedPaddedNetwork", "OrchestratedTreeNetwork"]
        for _, result in outcomes:
            assert list(result.errors) == [len(ROWS)]
            assert "out of memory on this row alone (250 tokens)" in result.errors[len(ROWS)]
            np.testing.assert_allclose(result.arrays[:-1], expected, atol=1e-4, rtol=0)
