"""The packer's plans are run on a model of the network in which a token's key is its whole prefix."""

from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.packing import prefix_cache
from mindspeed_reward.engine.packing.balance import cut_into_pieces, shard_micro_batch, split_among_replicas
from mindspeed_reward.engine.packing.layouts import check_layout
from mindspeed_reward.engine.packing.micro_batches import pipeline_budget, plan_micro_batches
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.spans import rows_of
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.settings import Layout
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.tokens.ids import common_length

# Few tokens, so that prefixes are shared; 256 sorts before 1 as bytes.
sequences = st.lists(st.sampled_from([1, 256]), min_size=1, max_size=9)
batches = st.lists(sequences, min_size=1, max_size=10)


def prefixes(batch):
    return {tuple(tokens[:end]) for tokens in batch for end in range(1, len(tokens) + 1)}


def attend(spans, query_rows, keys, tokens):
    """Fill in each query's prefix, checking that its keys are exactly its ancestors, in order."""
    rows = iter(query_rows)
    for span in spans:
        key_rows = rows_of(span.key_runs).tolist()
        for seen in range(span.keys - span.queries, span.keys):
            row = next(rows)
            assert key_rows[seen] == row
            history = keys[key_rows[seen - 1]] if seen else ()
            assert [keys[key] for key in key_rows[:seen]] == [history[: end + 1] for end in range(seen)]
            keys[row] = (*history, int(tokens[row]))
    assert next(rows, None) is None


def execute(batch, slots, ranks):
    """The prefixes that a micro-batch reads, in order."""
    keys = [None] * len(batch.tokens) + [slots[slot] for slot in batch.cached_slots]
    shards = [shard_micro_batch(batch, rank, ranks, key_cost=0.1) for rank in range(ranks)]
    assert sum(shards[0].counts) == len(batch.tokens)
    read = {}
    for shard in shards:
        own = range(*shard.rows)
        attend(shard.spans, own, keys, batch.tokens)
        assert shard.positions.tolist() == [len(keys[row]) - 1 for row in own]
        last = [own[row] for row in shard.last_rows]
        attend(shard.last_spans, last, keys, batch.tokens)
        for number, query in zip(shard.reads, shard.read_queries, strict=True):
            assert number not in read
            read[number] = keys[last[query]]
    assert len(set(batch.store_slots)) == len(batch.store_slots)
    slots.update({slot: keys[row] for slot, row in zip(batch.store_slots, batch.store_rows, strict=True)})
    return [read[number] for number in range(len(read))]


@settings(max_examples=400)
@given(st.lists(batches, min_size=1, max_size=3), st.integers(1, 30), st.integers(0, 30), st.integers(1, 4), st.data())
def test_every_sequence_is_read_once_at_its_own_positions_within_the_budget(calls, budget, capacity, ranks, data):
    cache, slots = PrefixCache(capacity), {}
    for batch in calls:
        anywhere = (st.lists(st.integers(0, len(tokens) - 1), min_size=1).map(np.unique) for tokens in batch)
        asked = data.draw(st.none() | st.tuples(*anywhere))
        unread = [list(positions) for positions in asked or [[len(tokens) - 1] for tokens in batch]]
        reusable = data.draw(st.none() | st.tuples(*(st.none() | st.integers(0, 9) for _ in batch)))
        for micro_batch in plan_micro_batches(PrefixTree.build(batch, reusable), budget, cache, asked):
            assert len(micro_batch.tokens) <= budget or len(micro_batch.spans) == 1
            members = zip(micro_batch.members, micro_batch.reads, strict=True)
            assert execute(micro_batch, slots, ranks) == [
                tuple(batch[member][: unread[member].pop(0) + 1]) for member, reads in members for _ in reads
            ]
        assert not any(unread)
        assert set(slots) <= set(range(capacity))


@given(batches, st.integers(1, 20), st.sampled_from([None, 0]))
def test_with_a_cache_each_distinct_token_is_computed_once_at_any_budget(batch, budget, reusable):
    tree = PrefixTree.build(batch, [reusable] * len(batch))
    sizes = [len(micro_batch.tokens) for micro_batch in plan_micro_batches(tree, budget, PrefixCache(100))]
    assert max(sizes) <= budget
    assert sum(sizes) == tree.distinct_tokens == len(prefixes(batch))


def groups(count, responses, prompt=300, response=50):
    return [[group] * prompt + [1000 + own] * response for own in range(responses) for group in range(count)]


def test_without_a_cache_a_prompt_stays_with_its_responses():
    plan = list(plan_micro_batches(PrefixTree.build(groups(5, 4)), 1400, PrefixCache(0)))
    assert [len(micro_batch.tokens) for micro_batch in plan] == [1000, 1000, 500]


def test_a_hot_prefix_outlives_the_responses_that_overflow_the_cache():
    cache = PrefixCache(420)
    computed = [
        len(next(plan_micro_batches(PrefixTree.build([row]), 1024, cache)).tokens) for row in groups(1, responses=9)
    ]
    assert computed == [350] + [50] * 8


@given(st.lists(sequences, min_size=1, max_size=7), st.integers(1, 3))
def test_replicas_get_every_sequence_and_the_best_consecutive_split(batch, replicas):
    def work(places):
        return sum(1 + 0.25 * len(prefix) for prefix in prefixes([batch[place] for place in places]))

    tree = PrefixTree.build(batch)
    shares = split_among_replicas(tree, replicas, key_cost=0.25)
    assert len(shares) == replicas
    assert sorted(place for share in shares for place in share) == list(range(len(batch)))
    assert max(map(work, shares)) == min(
        max(work(tree.order[start:end]) for start, end in pairwise([0, *cuts, len(batch)]))
        for cuts in combinations_with_replacement(range(len(batch) + 1), replicas - 1)
    )


def test_only_what_can_be_used_again_is_written_to_the_cache():
    cache, rows = PrefixCache(10_000), groups(3, 4)
    plan = list(plan_micro_batches(PrefixTree.build(rows, [300] * 12), 400, cache))
    assert sum(len(micro_batch.store_slots) for micro_batch in plan) == 3 * 300
    assert [len(cache.find(np.array(row))) for row in rows] == [300] * 12


def test_a_deep_tree_is_not_walked_again_for_each_row(monkeypatch):
    compared = []
    monkeypatch.setattr(prefix_cache, "common_length", lambda *rows: compared.append(1) or common_length(*rows))
    rows = [[*range(1, length), 0] for length in range(2, 302)]
    plan = list(plan_micro_batches(PrefixTree.build(rows), 1024, PrefixCache(10_000)))
    assert sum(len(micro_batch.tokens) for micro_batch in plan) == len(prefixes(rows))
    assert len(compared) < 10 * len(rows)


@given(st.lists(sequences, max_size=40), st.integers(1, 3), st.integers(1, 3))
def test_every_sequence_is_in_one_piece(batch, replicas, smallest):
    pieces = cut_into_pieces(PrefixTree.build(batch), replicas, 0.25, smallest)
    assert all(pieces)
    assert sorted(place for piece in pieces for place in piece) == list(range(len(batch)))


def test_pieces_are_whole_groups_and_get_smaller():
    rows = groups(100, 4)
    pieces = cut_into_pieces(PrefixTree.build(rows), 4, 0, 256)
    assert sum(len({rows[place][0] for place in piece}) for piece in pieces) == 100
    sizes = list(map(len, pieces))
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-1]) == (32, 4)


def test_context_ranks_share_attention_and_not_just_tokens():
    (batch,) = plan_micro_batches(PrefixTree.build([np.arange(8000)]), 8000, PrefixCache(0))
    work = [(1 + 0.001 * (shard_micro_batch(batch, rank, 4, 0.001).positions + 1)).sum() for rank in range(4)]
    assert max(work) / min(work) < 1.01


def test_a_pipeline_gets_enough_micro_batches_to_stay_full():
    tree = PrefixTree.build(groups(64, 4))
    assert len(list(plan_micro_batches(tree, pipeline_budget(tree, 16384, stages=2), PrefixCache(4096)))) >= 16


@pytest.mark.parametrize(
    ("layout", "message"),
    [(Layout(tp=2), "tp can be 1 or 3.*tp 1 x pp 2 x dp 1"), (Layout(pp=6), "4 layers.*tp 3 x pp 2 x dp 1")],
)
def test_an_impossible_layout_is_refused_with_those_that_work(layout, message):
    with pytest.raises(ConfigError, match=message):
        check_layout(ModelShape(4, 48, 96, 3, 3, 16, 288, 2048, 1e-6, 1e4), layout)
