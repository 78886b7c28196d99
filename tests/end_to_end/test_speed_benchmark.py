"""The benchmark's arithmetic and its choice of rows. Nothing is timed here."""

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.speed_report import Measurement, check_scores, draw, render
from benchmarks.workloads import load_workload, token_lists
from mindspeed_reward.engine.checkpoints.families import read_shape
from mindspeed_reward.jobs.bench.limit import DistinctTokens, least_arithmetic

BATCHES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6)


@given(BATCHES, BATCHES)
def test_distinct_tokens_are_the_prefixes_that_no_earlier_round_had(earlier, later):
    def prefixes(batch):
        return {tuple(tokens[: end + 1]) for tokens in batch for end in range(len(tokens))}

    distinct = DistinctTokens()
    distinct.add(earlier)
    counts = distinct.add(later)
    new = [len(prefix) - 1 for prefix in prefixes(later) - prefixes(earlier)]
    assert counts.tolist() == np.bincount(np.array(new, int), minlength=len(counts)).tolist()


def test_least_arithmetic_is_two_for_each_weight_and_causal_attention(tiny):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tiny()))
    weights = sum(weight.numel() for weight in model.layers.parameters() if weight.dim() > 1)
    attention = 3 * 4 * (2 * 2 * 16) * (10 * 11 // 2)  # layers x heads x two products x query-key pairs
    assert least_arithmetic(read_shape(tiny()), np.ones(10)) == 10 * 2 * weights + attention


@pytest.mark.skipif("qwen3_5_text" not in transformers.CONFIG_MAPPING, reason="needs transformers 5")
def test_a_recurrent_layer_costs_the_same_at_any_position(tiny):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tiny("qwen3_5")))
    weights = sum(weight.numel() for weight in model.layers.parameters() if weight.dim() > 1)
    states = 2 * 8 * 3 * (12 * 20)  # layers x heads x two reads and a write
    attention = 4 * (2 * 2 * 16) * (10 * 11 // 2)
    assert least_arithmetic(read_shape(tiny("qwen3_5")), np.ones(10)) == 10 * 2 * (weights + states) + attention


def test_long_reasoning_is_four_long_responses_to_a_prompt(shared_data, tiny):
    (rows,) = load_workload("long-reasoning", shared_data, 1, model=str(tiny())).rounds
    assert len({str(row["prompt"]) for row in rows}) == 1
    assert [len(row["response"][0]["content"].encode()) for row in rows] == [6000] * 4  # a token is a byte here


def test_episodes_keep_their_calls_and_are_cut_to_the_context(shared_data, tiny):
    folder = tiny(max_position_embeddings=22_000)
    (rows,) = load_workload("episodes", shared_data, 1, model=str(folder)).rounds
    lengths = [len(tokens) for tokens in token_lists(transformers.AutoTokenizer.from_pretrained(folder), rows)]
    assert len(rows) == 4 and 18_000 < min(lengths) <= max(lengths) <= 22_000
    assert all(row["response"][-1]["role"] == "assistant" and '"arguments"' in str(row["response"]) for row in rows)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("long-answers", 32), ("short-answers", 96), ("dialogue", 96), ("few-shot", 32), ("nothing-shared", 48)],
)
def test_no_prompt_is_in_two_rounds(shared_data, name, rows):
    workload = load_workload(name, shared_data)
    assert [len(batch) for batch in workload.rounds] == [rows] * 3
    prompts = [{str(row["prompt"]) for row in batch} for batch in (workload.warm_up, *workload.rounds)]
    assert len(set().union(*prompts)) == sum(map(len, prompts))


def test_the_table_compares_with_the_faster_peer_and_shows_wrong_scores(tmp_path):
    seconds = {"ours": [1, 2, 1], "transformers-single": [3, 6, 3], "transformers-sorted": [2, 4, 9]}
    result = Measurement("rows", "float32", 2, seconds, [9] * 3, [6] * 3, [5e8] * 3, [0.01] * 3, {"a": 1e9, "b": 1e8})
    check_scores(result, {"ours": [1.0, 2.001], "transformers-single": [1.0, 2.0]}, [1.0, 2.0])
    machine = {"model": "m", "device": "d", "threads": 1}
    line = next(line for line in render(machine, [result]).splitlines() if line.startswith("| rows"))
    assert [cell.strip() for cell in line.split("|")[3:-1]] == ["2.00", "50%", "1.0%", "WRONG: within 1.0e-03"]
    pytest.importorskip("matplotlib")
    draw(machine, [result], tmp_path / "speed.png")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
