"""The C kernels against float64, with this CPU's tiles and with those of others."""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_reward.engine.devices import cpu, cpu_products
from mindspeed_reward.engine.devices.base import Projection
from mindspeed_reward.engine.devices.cpu_kernels import load_kernels
from mindspeed_reward.engine.devices.cpu_products import PanelProjection
from mindspeed_reward.engine.devices.self_check import check_kernels
from tests.engine.devices.recurrences import assert_recurs_rightly, delta_net, recurrences
from tests.engine.devices.trees import assert_attends_rightly, group, inputs_for, trees

TILES = {
    "native": "",
    "AVX2": "-DLANES=8 -DREGISTERS=16",
    "AVX-512": "-DLANES=16 -DREGISTERS=32 -DTILE_UNROLL=1",
    "NEON": "-DLANES=4 -DREGISTERS=32",
}
# In bfloat16, the result's one rounding.
RELATIVE = {torch.float32: 1e-5, torch.bfloat16: 2**-8}


@pytest.fixture(
    scope="module",
    params=[(tile, dtype) for tile in TILES for dtype in RELATIVE],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def dtype(request):
    tile, dtype = request.param
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        with pytest.MonkeyPatch.context() as while_building:
            while_building.setenv("CC", f"{os.environ.get('CC') or 'cc'} {TILES[tile]}")
            kernels = load_kernels.__wrapped__(dtype)
        assert kernels
        for module in (cpu, cpu_products):
            patch.setattr(module, "load_kernels", lambda _: kernels)
        yield dtype
    torch.set_num_threads(threads)


def noise(dtype, *size):
    return torch.randn(size, generator=torch.Generator().manual_seed(sum(size))).to(dtype)


@settings(max_examples=40)
@given(
    rows=st.integers(0, 13) | st.integers(90, 200),
    inputs=st.integers(1, 70) | st.sampled_from([1024, 1025, 2051, 4100]),
    outputs=st.integers(1, 70) | st.sampled_from([128, 300]),
    has_bias=st.booleans(),
    has_residual=st.booleans(),
    gated=st.booleans(),
)
def test_a_product_of_any_size_is_right(dtype, rows, inputs, outputs, has_bias, has_residual, gated):
    states = noise(dtype, rows, inputs + 3)[:, 3:]
    weight = noise(dtype, outputs * (1 + gated), inputs) / inputs**0.5
    bias = noise(dtype, len(weight)) if has_bias else None
    residual = noise(dtype, rows, outputs) if has_residual else None
    expected = states.double() @ weight.double().T + (bias.double() if has_bias else 0)
    if gated:
        expected = F.silu(expected[:, :outputs]) * expected[:, outputs:]
    expected += residual.double() if has_residual else 0
    found = PanelProjection(weight, bias, gated)(states, residual)
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), expected, rtol=RELATIVE[dtype], atol=1e-5)


def test_a_rows_product_has_the_same_bits_in_any_batch_and_on_any_threads(dtype):
    states, projection = noise(dtype, 203, 2100), PanelProjection(noise(dtype, 150, 2100), None)
    states[7, 0] = torch.nan
    torch.set_num_threads(1)
    alone = torch.cat([projection(row[None]) for row in states])
    torch.set_num_threads(3)
    torch.testing.assert_close(projection(states), alone, rtol=0, atol=0, equal_nan=True)
    assert alone.isnan().sum(1).tolist() == [150 * (row == 7) for row in range(203)]


def test_a_number_beside_a_zero_is_kept(dtype):
    """As one float32, such a pair of bfloat16 is a denormal number."""
    weight = noise(dtype, 9, 40)
    assert torch.equal(PanelProjection(weight, None)(torch.eye(40, dtype=dtype)), weight.T)


@settings(max_examples=40)
@given(trees(longest=90), st.sampled_from([4, 20, 64, 128]), st.sampled_from([(1, 1), (4, 2), (9, 3), (7, 1)]))
def test_attention_over_any_tree_is_right(dtype, spans, size, heads):
    assert_attends_rightly(cpu.CpuDevice(), spans, dtype, size, heads=heads[0], kv_heads=heads[1])


@pytest.mark.parametrize("window", [None, 150])
def test_long_attention_is_right_and_has_the_same_bits_on_any_threads(dtype, window):
    spans = group(500, 2, 140, window)
    assert_attends_rightly(cpu.CpuDevice(), spans, dtype, 64)
    attend, inputs = cpu.CpuDevice().prepare_attention(spans, dtype, 64), inputs_for(spans, dtype, size=64)
    torch.set_num_threads(1)
    alone = attend(*inputs)
    torch.set_num_threads(3)
    assert torch.equal(attend(*inputs), alone)


def test_a_key_that_is_not_a_number_spoils_the_queries_that_see_it(dtype):
    spans = group(200, 0, 0)
    queries, keys, values = inputs_for(spans, dtype)
    keys[130, :, 0] = torch.nan
    found = cpu.CpuDevice().prepare_attention(spans, dtype, 8)(queries, keys, values)
    assert found[:130].isfinite().all() and found[130:].isnan().all()


@pytest.mark.parametrize("head_size", [12, 64])
def test_no_kernel_is_replaced_by_the_reference_path(dtype, head_size):
    checks = check_kernels(cpu.CpuDevice(), dtype, head_size, delta_net(head_size, head_size + 8))
    assert [check for check in checks if not check.passed] == []


@settings(max_examples=15)
@given(recurrences(), st.sampled_from([(12, 20), (64, 40)]))
def test_the_delta_rule_over_any_tree_is_right(dtype, segments, sizes):
    assert_recurs_rightly(cpu.CpuDevice(), segments, dtype, *sizes)


def test_states_that_do_not_fit_are_refused():
    projection = PanelProjection(torch.ones(5, 8), None)
    for arguments in ([torch.ones(2, 7)], [torch.ones(2, 8).bfloat16()], [torch.ones(2, 8), torch.ones(1, 5)]):
        with pytest.raises(ValueError, match="do not fit"):
            projection(*arguments)


def test_a_library_that_is_wrong_or_absent_is_not_chosen(monkeypatch, caplog):
    def absent(weight, bias):
        raise RuntimeError("not built")

    def quick_and_wrong(weight, bias):
        return lambda states: torch.zeros(len(states), len(weight))

    monkeypatch.setattr(cpu_products, "LIBRARIES", {"a": absent, "b": quick_and_wrong, "c": Projection})
    assert cpu_products.fastest_projection.__wrapped__(torch.float32) is Projection
    assert "'b' gives wrong products" in caplog.text
