"""Our Triton kernels with no GPU. scripts/test.sh runs these with Triton in a folder of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from mindspeed_reward.engine.devices.self_check import check_kernels
from tests.engine.devices.kernel_models import INTERPRETS_TRITON, modelled_gpu
from tests.engine.devices.recurrences import delta_net

if not INTERPRETS_TRITON:
    pytest.skip("needs Triton, and TRITON_INTERPRET=1", allow_module_level=True)

from mindspeed_reward.engine.devices import triton_kernels
from tests.engine.devices.traced_layer import trace_layers

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def noise(*size, dtype=torch.float32):
    return torch.randn(size, generator=torch.Generator().manual_seed(sum(size))).to(dtype)


def assert_rounded_once(found, expected, dtype):
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), expected, rtol=2**-7 if dtype == torch.bfloat16 else 1e-5, atol=1e-5)


@DTYPES
@pytest.mark.parametrize(("tokens", "size"), [(0, 8), (1, 2), (3, 576), (2, 4096), (2, 12288)])
def test_norms_and_swiglu(dtype, tokens, size):
    states, residual = noise(tokens, 2 * size, dtype=dtype).chunk(2, dim=1)
    weight, total = noise(size, dtype=dtype), states.double() + residual.double()
    normed, found_total = triton_kernels.add_rms_norm(states, residual, weight, 0.1)
    assert_rounded_once(found_total, total, dtype)
    assert_rounded_once(normed, F.rms_norm(total, [size], weight.double(), 0.1), dtype)
    normed, _ = triton_kernels.add_rms_norm(states, None, weight.float(), 0.1)
    assert_rounded_once(normed, F.rms_norm(states.double(), [size], weight.double(), 0.1), dtype)
    gated = triton_kernels.swiglu(torch.cat((states, residual), dim=1))
    assert_rounded_once(gated, F.silu(states.double()) * residual.double(), dtype)


@DTYPES
@pytest.mark.parametrize("with_norm", [False, True])
@pytest.mark.parametrize(("tokens", "heads", "size"), [(0, 2, 8), (1, 1, 2), (3, 9, 64), (2, 40, 128), (2, 3, 80)])
def test_rotation_is_a_complex_product_and_leaves_the_values_alone(dtype, with_norm, tokens, heads, size):
    both, angles = noise(tokens, 2, heads, size, dtype=dtype), 3 * noise(tokens, 1, size // 2)
    weight, before, keys = noise(size, dtype=dtype) if with_norm else None, both.clone(), both[:, 0]
    normed = F.rms_norm(keys.double(), [size], weight.double(), 0.1) if with_norm else keys.double()
    turned = torch.complex(*normed.chunk(2, dim=2)) * torch.exp(1j * angles.double())
    expected, turns = torch.cat((turned.real, turned.imag), dim=2), angles.repeat(1, 1, 2)

    assert_rounded_once(triton_kernels.rotate(keys, turns.cos(), turns.sin(), weight, 0.1), expected, dtype)
    assert torch.equal(both, before)
    assert triton_kernels.rotate(keys, turns.cos(), turns.sin(), weight, 0.1, in_place=True) is keys
    assert_rounded_once(keys, expected, dtype)
    assert torch.equal(both[:, 1], before[:, 1])


@DTYPES
@pytest.mark.parametrize(("tokens", "channels"), [(1, 6), (5, 1100)])
def test_the_convolution_goes_on_from_its_tail(dtype, tokens, channels):
    rows, weight = noise(3 + tokens, channels, dtype=dtype), noise(4, channels)
    expected = F.silu(F.conv1d(rows.double().T, weight.double().T[:, None], groups=channels)).T
    earlier = (torch.arange(tokens)[:, None] + torch.arange(-3, 0)) % (tokens + 3)
    assert_rounded_once(triton_kernels.convolve(rows[3:], rows[:3], earlier, weight), expected, dtype)


@DTYPES
@pytest.mark.parametrize(("tokens", "heads", "size"), [(0, 2, 8), (3, 5, 20), (2, 40, 128)])
def test_the_gated_norm(dtype, tokens, heads, size):
    (states, gate), weight = noise(2, tokens, heads, size, dtype=dtype), noise(size)
    expected = F.rms_norm(states.double(), [size], weight.double(), 0.1) * F.silu(gate.double())
    assert_rounded_once(triton_kernels.gated_rms_norm(states, gate, weight, 0.1), expected, dtype)


@pytest.mark.full
@DTYPES
def test_they_pass_the_self_check(dtype):
    with modelled_gpu() as (device, _):
        checks = check_kernels(device, dtype, 128, delta_net(128, 128))
    assert len(checks) == 10 and [check for check in checks if not check.passed] == []


def test_an_8b_layer_moves_at_most_200_kb_a_token():
    trace, tokens = trace_layers()
    moved = sum(size for _, size in trace.kernels) / tokens
    print(
        f"{len(trace.kernels)} kernels, {moved:,.0f} bytes a token",
        [(name, size // tokens) for name, size in trace.kernels],
    )
    assert len(trace.launches) == 5
    assert 150_000 < moved <= 200_000


@pytest.mark.parametrize("response", [300, 30])
def test_a_long_shared_prompt_is_not_copied_for_each_response(response):
    moved = {}
    for in_parts in (False, True):
        trace, tokens = trace_layers(groups=2, prompt=8000, response=response, in_parts=in_parts)
        moved[in_parts] = sum(size for _, size in trace.kernels) // tokens
    print(f"Responses of {response}: {moved[True]:,} bytes a token, and {moved[False]:,} with a copy for each")
    assert moved[True] <= 200_000 < moved[False]  # the bound for short prompts, above


def test_they_compile_for_sm_90(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.devices.traced_layer"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    kernels = ["_norm", "_rotate", "_rotate", "_norm", "_swiglu", "_rotate", "_convolve", "_gated_norm"]
    assert result.stdout.split() == kernels * 2, result.stderr
