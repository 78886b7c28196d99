"""A host program's torch settings change no score, and are as it left them afterwards."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mindspeed_reward.engine import torch_settings
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.torch_settings import computing_on
from tests.engine.rows import assert_exact, engine_for, last_tokens, tree_of_rows
from tests.tiny_models import reference_scores

ROWS = tree_of_rows(groups=1)
NEWER_SWITCHES = """
import torch
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.torch_settings import computing_on

torch.backends.fp32_precision = "tf32"
operations = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
with computing_on(open_device("cpu"), None):
    assert {each.fp32_precision for each in operations} == {"ieee"}
assert {each.fp32_precision for each in operations} == {"tf32"}
"""


@pytest.fixture
def host_with_tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32_is_off_while_a_model_runs_and_on_again_for_the_host(tiny, host_with_tf32):
    engine, seen = engine_for(tiny("llama")), set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.add((torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32))
    ):
        engine.run(last_tokens(ROWS))
    assert seen == {("highest", False)}
    assert torch.get_float32_matmul_precision() == "high"
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_it_stays_off_until_the_last_of_two_models_ends(host_with_tf32):
    first, second = (computing_on(open_device("cpu"), None) for _ in range(2))
    with torch.inference_mode(False):  # which puts back this thread's modes, as the two end out of order
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert not torch.backends.cuda.matmul.allow_tf32
        second.__exit__(None, None, None)
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.full
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_host_may_use_torchs_newer_switches():
    subprocess.run([sys.executable, "-c", NEWER_SWITCHES], check=True)


def test_an_npus_hf32_is_off_too(monkeypatch):
    npu = SimpleNamespace(matmul=SimpleNamespace(allow_hf32=True), conv=SimpleNamespace(allow_hf32=True))
    monkeypatch.setattr(torch, "get_device_module", lambda kind: npu)
    with torch_settings._WITHOUT_HF32.held():
        assert not npu.matmul.allow_hf32 and not npu.conv.allow_hf32
    assert npu.matmul.allow_hf32 and npu.conv.allow_hf32


@pytest.mark.parametrize("engine", ["megatron", "transformers"])
def test_a_hosts_autocast_and_inference_mode_change_no_score(tiny, engine):
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        opened = engine_for(tiny("llama"), engine=engine)
        opened.sleep()
        result = opened.run(last_tokens(ROWS))
    assert_exact(result, reference_scores(tiny("llama"), ROWS))
