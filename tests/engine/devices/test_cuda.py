"""CudaDevice against a model of torch's GPU kernels."""

import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_reward.engine.devices import cuda
from mindspeed_reward.engine.devices.self_check import check_kernels, verified
from mindspeed_reward.engine.packing.spans import Segment, by_level
from tests.engine.devices.kernel_models import flash_attention_3, modelled_gpu
from tests.engine.devices.recurrences import assert_recurs_rightly, chunk_gated_delta_rule, delta_net, recurrences
from tests.engine.devices.trees import assert_attends_rightly, group, inputs_for, sharing_every_prefix, trees

KERNELS = {torch.float32: "efficient", torch.bfloat16: "flash"}


@given(spans=trees(), dtype=st.sampled_from(list(KERNELS)), kv_heads=st.sampled_from([1, 2, 4]))
def test_any_tree_takes_one_call(spans, dtype, kv_heads):
    with modelled_gpu() as (device, calls):
        assert_attends_rightly(device, spans, dtype, kv_heads=kv_heads)
    assert calls == [KERNELS[dtype]] * any(span.queries for span in spans.spans)


@pytest.mark.parametrize(
    ("capability", "size", "kernels"), [((7, 5), 8, ["efficient"]), ((9, 0), 264, ["efficient"]), ((9, 0), 6, [])]
)
def test_what_flash_attention_cannot_take(capability, size, kernels):
    with modelled_gpu(capability) as (device, calls):
        assert_attends_rightly(device, group(9, 3, 4, window=5), torch.bfloat16, size=size)
    assert calls == kernels


def early_flash_attention_3(*arguments, softmax_scale, causal, window_size):
    options = {"softmax_scale": softmax_scale, "causal": causal, "window_size": window_size}
    return flash_attention_3(*arguments, **options, return_attn_probs=True)


@given(spans=trees(), flash_3=st.sampled_from([flash_attention_3, early_flash_attention_3]))
def test_flash_attention_3_takes_the_place_of_torchs(spans, flash_3):
    with modelled_gpu(flash_3=flash_3) as (device, calls):
        assert_attends_rightly(device, spans, torch.bfloat16)
    assert not calls


@given(spans=trees(), flash_3=st.sampled_from([None, flash_attention_3, early_flash_attention_3]))
def test_any_tree_can_attend_in_two_parts(spans, flash_3):
    with modelled_gpu(flash_3=flash_3) as (device, _), sharing_every_prefix():
        assert_attends_rightly(device, spans, torch.bfloat16)


@settings(max_examples=20)
@given(segments=recurrences(), dtype=st.sampled_from(list(KERNELS)))
def test_flash_linear_attention_takes_each_level_of_a_tree_in_half_precision(segments, dtype):
    library = mock.Mock(side_effect=chunk_gated_delta_rule)
    with modelled_gpu(linear_attention=library) as (device, _):
        assert_recurs_rightly(device, segments, dtype)
    assert library.call_count == (0 if dtype == torch.float32 else len(by_level(segments)))


@pytest.mark.parametrize("fault", [{}, {"initial_state": None}, {"unknown_option": 1}], ids=str)
def test_a_wrong_flash_linear_attention_gives_way_to_torch(fault, caplog):
    library = mock.Mock(side_effect=lambda **options: chunk_gated_delta_rule(**options | fault))
    with modelled_gpu(linear_attention=library) as (device, _):
        device = verified(device, torch.bfloat16, 16, delta_net(12, 20))
        library.reset_mock()
        assert_recurs_rightly(device, [Segment(0, 5, 0, 2), Segment(5, 9, 2)], torch.bfloat16)
    assert library.called == (not fault)
    assert [text.startswith("The optional delta-rule library") for text in caplog.messages] == [True] * len(fault)


@pytest.mark.parametrize(("capability", "dtype"), [((8, 0), torch.bfloat16), ((9, 0), torch.float32)])
def test_flash_attention_3_is_only_for_half_precision_on_hopper(capability, dtype):
    with modelled_gpu(capability, flash_attention_3) as (device, calls):
        assert_attends_rightly(device, group(9, 3, 4), dtype)
    assert calls == [KERNELS[dtype]]


def test_a_wrong_flash_attention_3_gives_way_to_torchs(caplog):
    def without_windows(*arguments, window_size, **options):
        return flash_attention_3(*arguments, **options)

    with modelled_gpu(flash_3=without_windows) as (device, calls):
        device = verified(device, torch.bfloat16, 16)
        calls.clear()
        assert_attends_rightly(device, group(9, 3, 4, window=5), torch.bfloat16)
    assert calls == ["flash"] and len(caplog.messages) == 1 and "optional attention library" in caplog.text


def test_without_triton_its_kernels_take_the_reference_path(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "mindspeed_reward.engine.devices.triton_kernels", None)
    with modelled_gpu() as (device, _):
        device.__class__ = cuda.CudaDevice
        device = verified(device, torch.float32, 16)
    assert [text.split()[1] for text in caplog.messages] == ["norm", "rotation", "SwiGLU", "add+norm", "norm+rotation"]
    normed, total = device.add_rms_norm(torch.ones(1, 2), torch.ones(1, 2), torch.tensor([3.0, 4.0]), 0)
    assert (normed.tolist(), total.tolist()) == ([[3, 4]], [[2, 2]])


def test_copies_of_shared_keys_are_bounded(monkeypatch):
    monkeypatch.setattr(cuda, "_MOST_FLASH_KEYS", 50)
    with modelled_gpu() as (device, calls):
        assert_attends_rightly(device, group(20, 5, 5), torch.bfloat16)
    assert calls == ["flash"] * 3


@pytest.mark.parametrize("dtype", KERNELS)
def test_every_kernel_passes_the_self_check(dtype):
    with modelled_gpu() as (device, _):
        assert [check for check in check_kernels(device, dtype, 16, delta_net(12, 20)) if not check.passed] == []


@pytest.mark.parametrize("dtype", KERNELS)
def test_a_layer_neither_reads_from_the_device_nor_makes_tensors_on_the_host(dtype):
    operators = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operators.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    spans = group(9, 3, 4)
    queries, keys, values = inputs_for(spans, dtype)
    angles, weight = torch.zeros(len(keys), 1, 8), torch.ones(8, dtype=dtype)
    with modelled_gpu() as (device, _):
        attend = device.prepare_attention(spans, dtype, 8)
        with Recorder():
            device.swiglu(attend(device.rotate(device.rms_norm(queries, weight, 1e-5), angles, angles), keys, values))
    assert f"_{KERNELS[dtype]}_attention_forward" in operators
    assert not operators & {"_local_scalar_dense", "nonzero", "lift_fresh", "repeat_interleave", "equal"}


def test_out_of_memory_is_recognised():
    with modelled_gpu() as (device, _):
        assert device.is_out_of_memory(torch.OutOfMemoryError())
        assert device.is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"))
        assert not device.is_out_of_memory(RuntimeError("CUDA error: device-side assert triggered"))
