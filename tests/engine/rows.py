from functools import partial

import numpy as np
import torch
import transformers

from mindspeed_reward.engine.interface import Candidates, Head, LogProbs, Request, Task
from mindspeed_reward.engine.launch.opening import open_engine
from mindspeed_reward.scorers.model import ModelSettings
from mindspeed_reward.scorers.neural.trial_inputs import FolderTrialInputs
from tests.tiny_models import reference_log_likelihoods, reference_scores


def tree_of_rows(seed=0, groups=3):
    """A system prompt, prompts and responses; and a duplicate, a row that is another's prefix, and a lone token."""
    random = np.random.default_rng(seed)

    def tokens(low, high):
        return random.integers(0, 288, random.integers(low, high)).astype(np.int32)

    system, rows = tokens(20, 30), []
    for _ in range(groups):
        prompt = np.concatenate([system, tokens(5, 50)])
        rows += [np.concatenate([prompt, tokens(1, 70)]) for _ in range(3)]
    rows += [rows[0], rows[1][:-4], tokens(1, 2), tokens(90, 140)]
    return [rows[place] for place in random.permutation(len(rows))]


def engine_for(folder, task=Task.REWARD, **settings):
    return open_engine(folder, ModelSettings(**({"device": "cpu"} | settings)), task, FolderTrialInputs(folder))


def last_tokens(rows):
    """Requests for the head's outputs at the end of each row."""
    return [Request(np.asarray(row, np.int32)) for row in rows]


def outputs_of(engine, rows):
    """[rows, outputs]"""
    result = engine.run(last_tokens(rows))
    assert not result.errors
    return np.array(result.arrays)


def assert_exact(result, expected):
    assert not result.errors
    np.testing.assert_allclose(np.stack(result.arrays), expected, atol=1e-4, rtol=0)


def assert_positions_exact(engine, folder):
    """Cold and from the cache. A decoder's head at a position is the score of the row cut there."""
    rows, random = tree_of_rows(groups=2), np.random.default_rng(0)
    requests = [Request(row, Head(random.integers(0, len(row), 3).tolist())) for row in rows]
    expected = reference_scores(folder, [row.tokens[: end + 1] for row in requests for end in row.read.positions])
    for _ in range(2):
        result = engine.run([*requests, Request(rows[0])])
        np.testing.assert_allclose(np.concatenate(result.arrays[:-1]), expected, atol=1e-4, rtol=0)


def assert_candidates_exact(engine, folder):
    """Cold and from the cache, with candidates from both ends of the vocabulary."""
    rows = tree_of_rows(groups=2)
    requests = [Request(row, Candidates([287, place, 150][: 1 + place % 3])) for place, row in enumerate(rows)]
    continued = [[*row.tokens, token] for row in requests for token in row.read.ids]
    expected = reference_log_likelihoods(folder, continued, [len(row) - 1 for row in continued])
    for _ in range(2):
        np.testing.assert_allclose(np.concatenate(engine.run(requests).arrays), expected[:, 0], atol=1e-4, rtol=0)


def teacher_requests(rows, seed=0):
    """For each row: a read of all its tokens, which a cache can answer, and one with every option drawn at random."""
    random, requests = np.random.default_rng(seed), []
    for row in rows:
        start, next_token = int(random.integers(1, len(row) + 1)), bool(random.integers(2))
        asked = [None, random.integers(0, 288, 5), random.integers(0, 288, (len(row) - start + next_token, 3))]
        top_k, temperature = int(random.choice([0, 2, 7])), float(random.choice([1, 0.7]))
        drawn = LogProbs(start, top_k, asked[random.integers(3)], temperature, next_token)
        requests += [Request(row, LogProbs(1, top_k=4)), Request(row, drawn)]
    return requests


@torch.no_grad()
def reference_logits(folder, requests):
    """Each request's whole table from transformers, [tokens, vocabulary]."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return [model(torch.from_numpy(request.tokens).long()[None]).logits[0] for request in requests]


def assert_log_probs_exact(result, requests, logits):
    assert not result.errors
    close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
    for found, request, own_logits in zip(result.arrays, requests, logits, strict=True):
        read, tokens = request.read, request.tokens[request.read.start :]
        table = (own_logits[read.start - 1 :].double() / read.temperature).log_softmax(-1).numpy()
        table = table[: len(tokens) + read.next_token]
        close(found["logprobs"], [*table[np.arange(len(tokens)), tokens], *[np.nan] * read.next_token])
        close(found["top_logprobs"], -np.sort(-table)[:, : read.top_k])
        close(found["top_logprobs"], np.take_along_axis(table, found["top_ids"], 1))
        assert all(len(set(ids)) == read.top_k for ids in found["top_ids"])
        asked = np.empty(0, int) if read.asked_ids is None else read.asked_ids
        close(
            found["asked_logprobs"], np.take_along_axis(table, np.broadcast_to(asked, (len(table), asked.shape[-1])), 1)
        )


def assert_teacher_exact(engine, folder, rows=None):
    """Cold, and then warm with other reads of the same rows."""
    for seed in range(2):
        requests = teacher_requests(rows or tree_of_rows(groups=2), seed)
        assert_log_probs_exact(engine.run(requests), requests, reference_logits(folder, requests))
