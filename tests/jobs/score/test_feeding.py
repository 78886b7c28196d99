from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.errors import RankError
from mindspeed_reward.jobs.score.feeding import CHUNK_SIZE, chunks, score_and_save
from mindspeed_reward.sample import Sample


def numbered(group_sizes):
    keys = [str(group) for group, size in enumerate(group_sizes) for _ in range(size)]
    return [(position, Sample(position, group_key=key)) for position, key in enumerate(keys)]


@given(st.lists(st.sampled_from([1, 8, 100, CHUNK_SIZE, CHUNK_SIZE + 1]), max_size=6))
def test_chunks_keep_every_sample_and_every_group_that_fits(sizes):
    samples = numbered(sizes)
    pieces = list(chunks(samples))
    assert [sample for piece in pieces for sample in piece] == samples
    assert all(0 < len(piece) <= CHUNK_SIZE for piece in pieces)
    for before, after in pairwise(pieces):
        key = before[-1][1].group_key
        assert key != after[0][1].group_key or sizes[int(key)] > CHUNK_SIZE


@given(st.lists(st.sampled_from([1, 8, 100, CHUNK_SIZE, CHUNK_SIZE + 1, 3 * CHUNK_SIZE]), max_size=6))
def test_chunks_can_keep_every_group_whole(sizes):
    pieces = list(chunks(numbered(sizes), whole_groups=True))
    assert [sample for piece in pieces for sample in piece] == numbered(sizes)
    assert all(before[-1][1].group_key != after[0][1].group_key for before, after in pairwise(pieces))
    assert all(len(piece) <= CHUNK_SIZE or piece[0][1].group_key == piece[-1][1].group_key for piece in pieces)


def test_the_window_grows_with_the_replicas():
    handed_out, saved, peaks = [], [], []

    def start(samples, on_row):
        handed_out.extend(partial(on_row, place, None) for place in range(len(samples)))
        peaks.append(samples[-1].id + 1 - len(saved))
        if len(handed_out) == 4 * 512:
            while handed_out:
                handed_out.pop()()
        return Future()

    score_and_save(numbered([8] * 512), start, saved.extend, replicas=4)
    assert (max(peaks), len(saved)) == (4 * 512, 4096)


def test_at_most_512_are_unsaved_and_a_slow_row_holds_nothing_up():
    unsaved, peaks, slow = set(), [], []

    def start(samples, on_row):
        unsaved.update(sample.id for sample in samples)
        peaks.append(len(unsaved))
        for place, sample in enumerate(samples):
            if sample.id:
                pool.submit(on_row, place, sample.id)
            else:
                slow.append(on_row)
        if samples[-1].id == 3999:
            slow[0](0, 0)
        return Future()

    def save(results):
        for position, reward in results:
            unsaved.remove(position)
            assert reward == position

    with ThreadPoolExecutor(2) as pool:
        score_and_save(numbered([8] * 500), start, save)
    assert (max(peaks), unsaved) == (512, set())


def test_a_broken_scorer_stops_the_run_and_the_other_results_are_saved():
    def start(samples, on_row):
        on_row(2, "reward")
        call = Future()
        call.set_exception(RankError("rank 1 died"))
        return call

    saved = []
    with pytest.raises(RankError):
        score_and_save(numbered([3]), start, saved.extend)
    assert saved == [(2, "reward")]
