"""A language model as a teacher: every read is exact, and a prefix that was scored before costs nothing."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.devices import open_device, vocabulary
from mindspeed_reward.engine.interface import Head, LogProbs, Request, Task
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.engine.settings import EngineSettings
from tests.engine.checkpoints.editing import edit_weights
from tests.engine.forked_ranks import on_ranks
from tests.engine.networks.families import LONGROPE, save_family
from tests.engine.rows import (
    assert_log_probs_exact,
    assert_teacher_exact,
    engine_for,
    reference_logits,
    teacher_requests,
    tree_of_rows,
)
from tests.tiny_models import save_tiny_model

ROWS = tree_of_rows(groups=2)
SMALL_TILE = 50, 100  # so that a tiny model has several, and the last is ragged
CACHES = [0, 0.1, 8]  # megabytes: off, evicting both keys and results, and ample
full = partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(vocabulary, "_CPU_TILE", SMALL_TILE)


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama", causal=True, vocab_size=289)


def teacher(folder, **settings):
    return engine_for(folder, Task.LOG_LIKELIHOOD, **settings)


def whole(tokens, **options):
    return Request(np.array(tokens, np.int32), LogProbs(1, **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device_name", ["cpu", "npu"])
@pytest.mark.parametrize(("widths", "top_k"), [([100, 37], 5), ([3, 16, 64], 20), ([5], 0), ([400, 400], 300)])
def test_folding_tiles_equals_the_whole_table(dtype, device_name, widths, top_k):
    """Under any other name than the CPU's, a device takes the accelerators' path."""
    device = open_device("cpu")
    device.name = device_name
    logits = (8 * torch.randn(9, sum(widths), generator=torch.Generator().manual_seed(0)) - 30).to(dtype)
    scales = torch.linspace(0.5, 3, 9)
    top_logits, top_ids = torch.full((9, top_k), -torch.inf), torch.zeros(9, top_k, dtype=torch.long)
    totals = [
        vocabulary.fold_logits(device, tile.clone(), scales, sum(widths[:number]), top_logits, top_ids)
        for number, tile in enumerate(logits.split(widths, dim=1))
    ]
    expected = (logits.double() * scales[:, None]).logsumexp(1)
    torch.testing.assert_close(torch.stack(totals).logsumexp(0).double(), expected, atol=1e-5, rtol=0)
    assert torch.equal(top_logits, logits.float().topk(top_k).values)
    assert torch.equal(top_logits, logits.float().gather(1, top_ids))


def teach_with_each_cache(folder, calls, device, place):
    vocabulary._CPU_TILE = SMALL_TILE
    results = []
    for cache_mb in CACHES:
        settings = EngineSettings(token_budget=70, cache_mb=cache_mb)
        engine = build_replica(HuggingFaceCheckpoint(folder), settings, Task.LOG_LIKELIHOOD, device, place)
        results.append([engine.run(requests) for requests in calls])
    return results


@pytest.mark.parametrize(
    "parallel",
    [{"tp": 2}, full({"pp": 2}), full({"cp": 2}), full({"ep": 2}), full({"tp": 2, "pp": 2, "cp": 2})],
    ids="-".join,
)
def test_every_read_is_exact_at_every_layout_cold_warm_and_evicting(tiny, parallel):
    folder = tiny("qwen3_moe" if "ep" in parallel else "llama", causal=True, vocab_size=289)
    repeated = [whole(row, top_k=4) for row in ROWS]
    calls = [teacher_requests(ROWS), teacher_requests(ROWS[::-1], seed=1), repeated, repeated]
    logits = [reference_logits(folder, requests) for requests in calls]
    for by_cache in on_ranks(parallel, partial(teach_with_each_cache, folder, calls)):
        for results in by_cache:
            for result, requests, expected in zip(results, calls, logits, strict=True):
                assert_log_probs_exact(result, requests, expected)
        off, evicting, ample = (results[-1].tokens_computed for results in by_cache)
        assert off > 0 and evicting > 0
        assert ample == 0


@pytest.fixture(scope="module")
def few_tokens(folder):
    """Reads of sequences over two tokens, so that they branch everywhere, and each one's logits."""
    random = np.random.default_rng(0)
    requests = teacher_requests([random.integers(5, 7, random.integers(1, 14)).astype(np.int32) for _ in range(30)])
    return requests, reference_logits(folder, requests)


@settings(max_examples=12)
@given(
    st.lists(st.lists(st.integers(0, 59), min_size=1, max_size=12), min_size=2, max_size=4),
    st.integers(1, 40),
    st.sampled_from([0, 0.01, 0.03, 8]),
)
def test_order_batch_budget_and_cache_change_no_value(folder, few_tokens, calls, budget, cache_mb):
    engine = teacher(folder, token_budget=budget, cache_mb=cache_mb)
    for indexes in calls:
        requests, logits = ([part[index] for index in indexes] for part in few_tokens)
        assert_log_probs_exact(engine.run(requests), requests, logits)


@pytest.mark.parametrize("engine", ["megatron", "transformers"])
def test_an_episode_sent_turn_by_turn_computes_each_token_once(folder, engine):
    engine, episode = teacher(folder, engine=engine, token_budget=64), np.arange(200) % 97
    turns = [whole(episode[:end], top_k=3) for end in (80, 120, 200, 120)]
    branch = whole([*episode[:100], 250, 251, 252], top_k=2)
    requests = [*turns, branch, whole(episode, top_k=3, next_token=True)]
    results = [engine.run([request]) for request in requests]
    # The last token predicts nothing until more follows. Where a row branches, one position's next token is new.
    assert [result.tokens_computed for result in results] == [79, 40, 80, 0, 3, 1]
    for result, request, logits in zip(results, requests, reference_logits(folder, requests), strict=True):
        assert_log_probs_exact(result, [request], [logits])


def test_a_group_over_several_micro_batches_computes_its_prompt_once(folder):
    requests = [whole([*range(100), *[own] * 30], top_k=2) for own in range(200, 208)]
    distinct = PrefixTree.build([request.tokens[:-1] for request in requests]).distinct_tokens
    assert distinct <= teacher(folder, token_budget=64).run(requests).tokens_computed <= distinct + len(requests)


def test_a_result_is_not_reused_where_a_rows_length_changes_its_prefix(tmp_path):
    folder = save_family(tmp_path, "phi3", **LONGROPE)
    assert_teacher_exact(teacher(folder), folder, [np.arange(length, dtype=np.int32) for length in (60, 130)])


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        output = function(*arguments, **options or {})
        if isinstance(output, torch.Tensor) and not function.is_view:
            self.size = max(self.size, output.numel())
        return output


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"], ids=["tuned", "tree", "states"])
def test_no_table_of_tokens_by_vocabulary_is_built(tmp_path, family, monkeypatch):
    monkeypatch.setattr(vocabulary, "_CPU_TILE", (50, 1000))
    engine = teacher(save_family(tmp_path, family, vocab_size=20_000), cache_mb=0)
    with LargestTensor() as largest:
        assert not engine.run([whole(range(100), top_k=16)]).errors
    assert largest.size < 5 * 20_000


def test_a_bad_read_fails_alone_with_its_cause(folder):
    tokens = np.arange(5, dtype=np.int32)
    causes = {
        "not at 0": LogProbs(0),
        "not at 6": LogProbs(6),
        "top_k must be": LogProbs(1, top_k=290),
        "temperature must be": LogProbs(1, temperature=0),
        "outside the model's vocabulary": LogProbs(1, asked_ids=np.array([-1])),
        "shape [3, 2], and 4 tokens": LogProbs(1, asked_ids=np.zeros((3, 2), int)),
        "whole numbers": LogProbs(1, asked_ids=np.array([1.5])),
        "no head": Head(),
    }
    reads = [*causes.values(), LogProbs(5), LogProbs(4, top_k=289)]
    result = teacher(folder).run([Request(tokens, read) for read in reads])
    assert [cause in result.errors[index] for index, cause in enumerate(causes)] == [True] * len(causes)
    assert len(result.errors) == len(causes)
    assert len(result.arrays[-2]) == 0
    assert sorted(result.arrays[-1]["top_ids"][0]) == list(range(289))


def test_a_logit_that_is_not_a_number_fails_the_row_every_time(tmp_path):
    folder = save_tiny_model(tmp_path, causal=True)
    edit_weights(folder, **{"lm_head.weight": torch.ones(288, 64).index_fill_(0, torch.tensor(270), torch.nan)})
    engine = teacher(folder)
    for _ in range(2):
        assert "not a finite number" in engine.run([whole(range(9), top_k=2)]).errors[0]
