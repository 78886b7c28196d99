"""NpuDevice against a model of torch_npu's operators. None of this ran on an NPU."""

import logging
import logging.config
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_reward.engine.devices import npu
from mindspeed_reward.engine.devices.npu import NpuDevice
from mindspeed_reward.engine.devices.self_check import check_kernels
from mindspeed_reward.engine.packing.spans import AttentionSpans, Span
from mindspeed_reward.errors import ConfigError, RefusedError
from tests.engine.devices.kernel_models import modelled_npu
from tests.engine.devices.recurrences import assert_recurs_rightly, delta_net, recurrences
from tests.engine.devices.trees import assert_attends_rightly, group, sharing_every_prefix, trees

DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(scope="module")
def torch_npu():
    with modelled_npu() as module:
        yield module


@pytest.fixture(scope="module")
def device(torch_npu):
    return NpuDevice(for_megatron=False)


@given(spans=trees(), dtype=st.sampled_from(DTYPES), kv_heads=st.sampled_from([1, 2, 4]))
def test_any_tree_takes_one_call(device, torch_npu, spans, dtype, kv_heads):
    torch_npu.calls.clear()
    assert_attends_rightly(device, spans, dtype, kv_heads=kv_heads)
    assert len(torch_npu.calls) == any(span.queries for span in spans.spans)


@given(spans=trees(), dtype=st.sampled_from(DTYPES), most_sequences=st.sampled_from([2, 1024]))
def test_any_tree_can_attend_in_two_parts(device, spans, dtype, most_sequences):
    with sharing_every_prefix(), mock.patch.object(npu, "_MOST_SEQUENCES", most_sequences):
        assert_attends_rightly(device, spans, dtype)


def test_each_long_prompt_is_read_once_under_a_short_system_prompt(device, torch_npu):
    """As a micro-batch has them, a prompt and its first response are one span."""
    spans, system = [Span(20, [(0, 20)])], (0, 20)
    for start in (20, 1220):
        spans.append(Span(1010, [system, (start, start + 1010)]))
        own_rows = range(start + 1010, start + 1200, 10)
        spans += [Span(10, [system, (start, start + 1000), (own, own + 10)]) for own in own_rows]
    torch_npu.calls.clear()
    assert_attends_rightly(device, AttentionSpans(spans), torch.float32)
    assert torch_npu.calls == [(41, 20 + 2 * (1030 + 190)), (1, 1020), (1, 1020)]


@settings(max_examples=20)
@given(segments=recurrences(), dtype=st.sampled_from(DTYPES))
def test_the_delta_rule_over_any_tree_is_right(device, segments, dtype):
    assert_recurs_rightly(device, segments, dtype)


def test_more_sequences_than_a_call_takes(device, torch_npu):
    torch_npu.calls.clear()
    assert_attends_rightly(device, group(3, 1100, 2), torch.float32)
    assert [sequences for sequences, _ in torch_npu.calls] == [1024, 77]


def test_more_keys_than_a_call_takes(device, torch_npu, monkeypatch):
    """Few tokens, but each response's keys include the prompt's."""
    monkeypatch.setattr(device, "attends_in_parts", False)
    torch_npu.calls.clear()
    spans = AttentionSpans([Span(1, [(0, 20_000), (20_000 + index, 20_001 + index)]) for index in range(60)])
    queries, keys = torch.zeros(60, 1, 1), torch.zeros(20_060, 1, 1)
    values = torch.arange(20_060.0).view(-1, 1, 1)
    found = device.prepare_attention(spans, torch.float32, 1)(queries, keys, values)
    torch.testing.assert_close(found.flatten(), (sum(range(20_000)) + torch.arange(20_000, 20_060)) / 20_001)
    assert sum(keys for _, keys in torch_npu.calls) > 2**20 and len(torch_npu.calls) > 1


def test_keys_outside_the_window_are_not_copied(device, torch_npu):
    torch_npu.calls.clear()
    assert_attends_rightly(device, group(100, 3, 5, window=8), torch.float32)
    assert torch_npu.calls == [(4, 100 + 3 * (7 + 5))]


def test_a_head_too_large_for_the_kernel(device):
    assert_attends_rightly(device, group(3, 2, 2), torch.float32, size=776)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_passes_the_self_check(device, dtype):
    assert [check for check in check_kernels(device, dtype, 16, delta_net(12, 20)) if not check.passed] == []


def test_inputs_that_the_operators_refuse(device):
    angles = torch.zeros(0, 1, 8)
    assert device.rotate(torch.zeros(0, 4, 8), angles, angles).shape == (0, 4, 8)
    assert device.swiglu(torch.zeros(0, 8)).shape == (0, 4)
    assert device.swiglu(torch.ones(8, 3).T).shape == (3, 4)
    assert device.rms_norm(torch.ones(2, 8), torch.ones(8).bfloat16(), 0).tolist() == [[1] * 8] * 2


def test_choosing_a_device(torch_npu):
    chosen = NpuDevice(1, for_megatron=False)
    assert (torch_npu.selected[-1], chosen.backend, chosen.describe()) == (1, "hccl", "Ascend910B3, 64 GiB")
    with pytest.raises(ConfigError, match="NPU 2 was asked for, but torch sees 2"):
        NpuDevice(2)


def test_out_of_memory_is_recognised(device):
    assert device.is_out_of_memory(RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB"))
    assert not device.is_out_of_memory(RuntimeError("aicore error: timeout or trap error"))


def test_the_adaptor_comes_before_megatron_and_sees_no_command_line(tmp_path):
    (tmp_path / "mindspeed").mkdir()
    adaptor = "import sys; print('megatron.core' in sys.modules, sys.argv[1:])"
    (tmp_path / "mindspeed" / "megatron_adaptor.py").write_text(adaptor)
    program = (
        "import sys\n"
        "from mindspeed_reward.engine.checkpoints import megatron\n"
        "from mindspeed_reward.engine.devices import open_device, self_check\n"
        "from tests.engine.devices.kernel_models import modelled_npu\n"
        "with modelled_npu(): print(open_device('auto', 1).name, open_device('npu').name, sys.argv[1:])"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, "--tp", "2"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.splitlines() == ["False []", "npu npu ['--tp', '2']"], result.stderr


def test_megatron_imported_first_is_refused_unless_the_orchestrator_adapted_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core", sys.modules.get("megatron.core", object()))
    with pytest.raises(RefusedError, match="Megatron was imported before MindSpeed"):
        npu.adapt_megatron()
    monkeypatch.setitem(sys.modules, "mindspeed_llm", object())
    npu.adapt_megatron()


def test_without_mindspeed_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "megatron.core", raising=False)
    monkeypatch.setitem(sys.modules, "mindspeed", None)
    with pytest.raises(RefusedError, match=r"scripts/install_ascend\.sh"):
        npu.adapt_megatron()


def test_the_adaptor_leaves_the_hosts_logging_as_it_was(tmp_path, monkeypatch, capsys):
    (tmp_path / "adaptor.py").write_text(
        "import logging.config\n"
        "logging.config.dictConfig({'version': 1, 'root': {'level': 'DEBUG'}})\n"
        "logging.basicConfig(level='INFO', force=False)\n"
        "logging.root.addHandler(logging.StreamHandler(__import__('sys').stdout))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(npu, "_ADAPTOR", "adaptor")
    monkeypatch.delitem(sys.modules, "megatron.core", raising=False)
    file = logging.FileHandler(tmp_path / "host.log", "w")
    monkeypatch.setattr(logging.root, "handlers", [file])
    before = logging.root.level, logging.config.dictConfig
    npu.adapt_megatron()
    del sys.modules["adaptor"]
    logging.getLogger("host").error("still here")
    file.close()
    assert (logging.root.level, logging.config.dictConfig) == before and logging.root.handlers == [file]
    assert (tmp_path / "host.log").read_text() == "still here\n" and not capsys.readouterr().out
