import numpy as np
import pytest
import torch

from mindspeed_reward.engine.interface import Candidates, Head, Request, Task
from mindspeed_reward.engine.networks.tuned.layers import GatedMlp
from mindspeed_reward.engine.packing.budget import TokenBudget
from mindspeed_reward.tokens.ids import ProcessedImage
from tests.engine.rows import (
    assert_candidates_exact,
    assert_positions_exact,
    engine_for,
    last_tokens,
    tree_of_rows,
)

ROWS = tree_of_rows()


@pytest.mark.parametrize("engine", ["megatron", "transformers"])
def test_the_head_is_read_at_given_positions(tiny, engine):
    folder = tiny("qwen3", num_labels=2)
    assert_positions_exact(engine_for(folder, engine=engine, token_budget=100), folder)


@pytest.mark.parametrize("engine", ["megatron", "transformers"])
def test_each_row_has_its_own_candidates(tiny, engine):
    folder = tiny("llama", causal=True)
    assert_candidates_exact(engine_for(folder, Task.LOG_LIKELIHOOD, engine=engine, token_budget=100), folder)


def test_a_request_that_cannot_be_read_fails_alone(tiny):
    tokens = np.arange(5, dtype=np.int32)
    causes = {
        "outside the row's 5 tokens": Request(tokens, Head([5])),
        "nothing to read": Request(tokens, Head([])),
        "need a language model": Request(tokens, Candidates([1])),
        "cannot see": Request(tokens, images=[ProcessedImage(b"cat", 1, {})]),
    }
    result = engine_for(tiny("llama")).run([*causes.values(), Request(tokens)])
    assert [cause in result.errors[place] for place, cause in enumerate(causes)] == [True] * 4
    assert [len(array) for array in result.arrays] == [0, 0, 0, 0, 1]


def test_the_budget_recovers_once_memory_is_back(tiny, monkeypatch):
    feed_forward, sizes, room = GatedMlp.forward, [], [150]

    def within_room(mlp, states, residual):
        if len(states) > room[0]:
            torch.empty(2**60, dtype=torch.uint8)
        sizes.append(len(states))
        return feed_forward(mlp, states, residual)

    monkeypatch.setattr(GatedMlp, "forward", within_room)
    engine = engine_for(tiny("llama"), token_budget=400, cache_mb=0)
    rows = [np.full(50, token, np.int32) for token in range(8)]
    assert not engine.run(last_tokens(rows)).errors
    assert max(sizes) == 100
    room[0] = 400
    for _ in range(10):
        engine.run(last_tokens(rows))
    assert max(sizes) == 400


def test_a_lasting_shortage_is_tried_less_and_less_often():
    budget, failures = TokenBudget(1024), 0
    for _ in range(1000):
        if budget.tokens > 300:
            failures += 1
            budget.shrink(256)
        budget.finish_call()
    assert 2 < failures < 10
