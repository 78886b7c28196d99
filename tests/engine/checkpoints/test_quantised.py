"""Quantised checkpoints, against the same numbers saved as plain weights."""

import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from mindspeed_reward.engine.interface import Task
from mindspeed_reward.errors import ModelError
from tests.engine.checkpoints.editing import edit_config, edit_weights
from tests.engine.networks.families import IS_TRANSFORMERS_4, save_family
from tests.engine.rows import assert_log_probs_exact, engine_for, reference_logits, teacher_requests, tree_of_rows

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 16


def as_fp8(name, weight):
    """The stored tensors, and the plain weight that they stand for."""
    if not name.endswith("proj.weight"):
        return None
    scales = 2.0 ** torch.randint(-3, 0, [size // BLOCK for size in weight.shape])
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread


def as_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    plain = (E2M1[codes.long()] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    blocks = codes[..., ::2] | codes[..., 1::2] << 4
    return {f"{name}_blocks": blocks, f"{name}_scales": (exponents + 127).to(torch.uint8)}, plain


METHODS = {
    "fp8": ("llama", as_fp8, {"weight_block_size": [BLOCK, BLOCK], "activation_scheme": "dynamic"}),
    "mxfp4": ("gpt_oss", as_mxfp4, {}),
}


@pytest.fixture(scope="module", params=METHODS)
def folders(request, tmp_path_factory):
    """The quantised model, and the plain one."""
    if IS_TRANSFORMERS_4 and request.param == "fp8":
        pytest.skip("transformers 4 cannot expand FP8")
    family, quantise, options = METHODS[request.param]
    plain = save_family(tmp_path_factory.mktemp("plain"), family, intermediate_size=64)
    quantised = shutil.copytree(plain, tmp_path_factory.mktemp("quantised"), dirs_exist_ok=True)
    torch.manual_seed(0)
    for name, weight in load_file(plain / "model.safetensors").items():
        if forms := quantise(name, weight):
            edit_weights(quantised, [name], **forms[0])
            edit_weights(plain, **{name: forms[1]})
    edit_config(quantised, quantization_config={"quant_method": request.param} | options)
    return quantised, plain


@contextmanager
def transformers_sees_a_gpu():
    """Its quantisers fall back to plain weights only where they find no recent GPU."""
    from transformers.quantizers import quantizer_finegrained_fp8, quantizer_mxfp4

    gpu = mock.Mock(wraps=torch, **{"cuda.is_available.return_value": True})
    gpu.cuda.get_device_capability.return_value = 9, 0
    with (
        mock.patch.object(quantizer_finegrained_fp8, "torch", gpu),
        mock.patch.multiple(
            quantizer_mxfp4, torch=gpu, is_triton_available=lambda *_: True, is_kernels_available=lambda: True
        ),
    ):
        yield


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_beside_a_gpu_the_weights_are_plain_have_the_dtype_and_sleep(folders, dtype):
    quantised, plain = folders
    with transformers_sees_a_gpu():
        engine = engine_for(quantised, Task.LOG_LIKELIHOOD, dtype=dtype)
    matrices = [weight for weight in engine.network.model.module.parameters() if weight.dim() > 1]
    assert {weight.dtype for weight in matrices} == {getattr(torch, dtype)}
    awake = {weight.data_ptr() for weight in matrices}
    engine.sleep()
    assert not awake & {weight.data_ptr() for weight in matrices}
    if dtype == "float32":
        requests = teacher_requests(tree_of_rows(groups=1))
        assert_log_probs_exact(engine.run(requests), requests, reference_logits(plain, requests))


@pytest.mark.parametrize("method", ["awq", "one that transformers would ignore"])
def test_other_methods_are_refused(tmp_path, method):
    edit_config(save_family(tmp_path, "llama"), quantization_config={"quant_method": method})
    with pytest.raises(ModelError, match=f"quantised with {method}"):
        engine_for(tmp_path, Task.LOG_LIKELIHOOD)
