"""Against brute force, NumPy and published values."""

from contextlib import closing
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.jobs.evaluate.evaluation import Evaluation
from mindspeed_reward.jobs.evaluate.statistics import wilson_interval
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward


def scored(value, correct=None, response="r"):
    sample = Sample("row", prompt="p", response=response, columns={"correct": correct})
    return sample, Reward("row", 0, None, "failed" if value is None else "ok", value, scores={"only": value})


def figures(groups):
    with closing(Evaluation()) as evaluation:
        for group in groups:
            evaluation.add_group([scored(*row) for row in group])
        return evaluation.summary()["reward"]


def pick(rows):
    top = max(value for value, _ in rows)
    return fmean(correct for value, correct in rows if value == top)


def every_comparison(rows):
    outcomes = [(np.sign(good - bad) + 1) / 2 for good, right in rows for bad, other in rows if right and not other]
    return fmean(outcomes) if outcomes else None


values = st.integers(-3, 3).map(lambda number: number / 10)


@given(st.lists(st.lists(st.tuples(values, st.booleans()), min_size=1, max_size=10), min_size=1, max_size=4))
def test_best_of_n_and_auc_equal_brute_force(groups):
    found = figures(groups)["correct"]
    assert found["best_of_n"][-1]["n"] == max(map(len, groups))
    for point in found["best_of_n"]:
        draws = [list(combinations(group, min(point["n"], len(group)))) for group in groups]
        assert point["accuracy"] == pytest.approx(fmean(fmean(map(pick, drawn)) for drawn in draws))
        possible = fmean(fmean(any(correct for _, correct in rows) for rows in drawn) for drawn in draws)
        assert point["best_possible"] == pytest.approx(possible)
        assert point["random"] == pytest.approx(fmean(fmean(correct for _, correct in group) for group in groups))
    assert found["auc"] == pytest.approx(every_comparison([row for group in groups for row in group]))
    within = [auc for auc in map(every_comparison, groups) if auc is not None]
    assert found["auc_within_groups"] == pytest.approx(fmean(within) if within else None)


@given(st.lists(st.lists(st.tuples(values, st.integers(0, 9)), min_size=1, max_size=6), min_size=2, max_size=5))
def test_spread_and_correlations_equal_numpys(groups):
    def correlation(points):
        return np.corrcoef(points.T)[0, 1] if np.ptp(points, axis=0).min() > 1e-9 else None

    found = figures([[(value, None, "x" * length) for value, length in group] for group in groups])
    arrays = [np.array(group, dtype=float) for group in groups]
    together = np.concatenate(arrays)
    assert [found["mean"], found["std"]] == pytest.approx([together[:, 0].mean(), together[:, 0].std(ddof=1)])
    assert found["length_correlation"] == pytest.approx(correlation(together), abs=1e-9)
    centred = np.concatenate([array - array.mean(axis=0) for array in arrays])
    assert found["length_correlation_within_groups"] == pytest.approx(correlation(centred), abs=1e-9)
    flat = [np.ptp(array[:, 0]) == 0 for array in arrays if len(array) > 1]
    assert found["all_equal_groups"] == pytest.approx(fmean(flat) if flat else None)


def test_rewards_equal_up_to_rounding_teach_nothing_and_failures_are_left_out():
    found = figures([[(5.0, True), (5.0 + 1e-6, False), (None, True)], [(0.0, True), (1.0, False)]])
    assert (found["all_equal_groups"], found["count"]) == (0.5, 4)


@pytest.mark.parametrize(("wins", "count", "interval"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))])
def test_wilson_interval_equals_newcombes_1998_examples(wins, count, interval):
    assert wilson_interval(wins / count, count) == pytest.approx(interval, abs=1e-4)
