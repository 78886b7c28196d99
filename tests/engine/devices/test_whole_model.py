"""A whole model on each accelerator's code, against transformers: on models of the kernels, and on any real device."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings

from mindspeed_reward.engine.checkpoints.huggingface import HuggingFaceCheckpoint
from mindspeed_reward.engine.devices import device_count, open_device
from mindspeed_reward.engine.devices.npu import NpuDevice
from mindspeed_reward.engine.devices.self_check import check_kernels
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.parallel import Place
from mindspeed_reward.engine.replica import build_replica
from mindspeed_reward.errors import RankError
from mindspeed_reward.scorers.model import ModelSettings
from tests.engine.devices.kernel_models import modelled_gpu, modelled_npu
from tests.engine.devices.recurrences import assert_recurs_rightly, chunk_gated_delta_rule, delta_net, recurrences
from tests.engine.devices.trees import (
    TOLERANCES,
    assert_attends_rightly,
    group,
    inputs_for,
    sharing_every_prefix,
    trees,
)
from tests.engine.rows import last_tokens, outputs_of
from tests.tiny_models import FAMILIES, reference_scores, save_tiny_model

PROMPT = list(range(10, 70))
ROWS = [PROMPT + [100 + response] * (3 + 9 * response) for response in range(5)] + [PROMPT, [7]]
# YaRN scales cosines by 1.14 here, and the NPU's operator is defined only up to 1. Its model asserts that.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {
    "yarn": ("qwen3", {"rope_scaling": dict(YARN), "rope_theta": 1e6}),
    "window": ("mistral", {}),
    "hybrid": ("qwen3_5", {"rope_parameters": YARN | {"rope_theta": 1e6, "partial_rotary_factor": 0.25}}),
}
DTYPES = pytest.mark.parametrize("dtype", list(TOLERANCES), ids=str)


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    family, config = MODELS[request.param]
    if FAMILIES[family][0] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    folder = save_tiny_model(tmp_path_factory.mktemp(family), family, **config)
    return folder, {dtype: reference_scores(folder, ROWS, dtype) for dtype in TOLERANCES}


@pytest.fixture(scope="module", params=["cuda", "npu"])
def real_device(request):
    if not device_count(request.param):
        pytest.skip(f"no {request.param} device")
    return open_device(request.param, 0)


def kernel_warnings(caplog):
    return [record.message for record in caplog.records if record.name.startswith("mindspeed_reward.engine.devices")]


def assert_scores_match(device, model, dtype):
    """In bfloat16, we may be as far from float32's scores as transformers is, three times over."""
    folder, references = model
    tolerance = max(1e-4, 3 * np.abs(references[dtype] - references[torch.float32]).max())
    options = ModelSettings(dtype=str(dtype).removeprefix("torch."), token_budget=100, cache_mb=1)
    with closing(build_replica(HuggingFaceCheckpoint(folder), options, Task.REWARD, device, Place())) as replica:
        for _ in ("cold", "from the cache"):
            scores = outputs_of(replica, ROWS)
            np.testing.assert_allclose(scores, references[torch.float32], atol=tolerance, rtol=0)


@DTYPES
def test_on_a_model_of_the_npu(model, dtype, caplog):
    with modelled_npu() as torch_npu, sharing_every_prefix():
        assert_scores_match(NpuDevice(for_megatron=False), model, dtype)
    assert torch_npu.calls and not kernel_warnings(caplog)


@DTYPES
def test_on_a_model_of_a_gpu(model, dtype, caplog):
    with modelled_gpu(linear_attention=chunk_gated_delta_rule) as (device, calls), sharing_every_prefix():
        assert_scores_match(device, model, dtype)
    assert calls and not kernel_warnings(caplog)


@DTYPES
def test_on_a_real_device(real_device, model, dtype, caplog):
    assert_scores_match(real_device, model, dtype)
    assert not kernel_warnings(caplog)


@DTYPES
@pytest.mark.parametrize("head_size", [64, 128])
def test_a_real_devices_kernels(real_device, dtype, head_size):
    checks = check_kernels(real_device, dtype, head_size, delta_net(head_size, head_size))
    assert [check for check in checks if not check.passed] == []
    assert_attends_rightly(real_device, group(3000, 8, 40), dtype, head_size)
    settings(max_examples=10)(
        given(recurrences())(lambda segments: assert_recurs_rightly(real_device, segments, dtype, 64, head_size))
    )()
    assert_attends_rightly(real_device, group(3, 1100, 2), dtype, head_size)
    assert_attends_rightly(real_device, group(2100, 2, 70, window=300), dtype, head_size)
    settings(max_examples=30)(
        given(trees(150))(lambda spans: assert_attends_rightly(real_device, spans, dtype, head_size))
    )()


@DTYPES
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
def test_attention_on_a_real_gpu_never_waits_for_the_host(dtype):
    device, spans = open_device("cuda", 0), group(100, 4, 20)
    inputs = [states.to(device.torch_device) for states in inputs_for(spans, dtype, size=64)]
    attend = device.prepare_attention(spans, dtype, 64)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert attend(*inputs).shape == inputs[0].shape
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("cause", "first_error"), [("NPU out of memory.", "no longer computes"), ("aicore error.", "Inner error")]
)
def test_no_score_comes_from_an_npu_whose_task_queue_has_ended(model, cause, first_error):
    """Neither the retry after running out of memory, nor the call after one that raised."""
    rows, options = last_tokens(ROWS), ModelSettings(cache_mb=1)
    with modelled_npu() as torch_npu:
        device = NpuDevice(for_megatron=False)
        with closing(build_replica(HuggingFaceCheckpoint(model[0]), options, Task.REWARD, device, Place())) as replica:
            torch_npu.fail_in_queue(cause)
            with pytest.raises((RankError, RuntimeError), match=first_error):
                replica.run(rows)
            with pytest.raises(RankError, match="no longer computes"):
                replica.run(rows)
