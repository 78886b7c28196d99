import sys

import pytest
from typer.testing import CliRunner

from mindspeed_reward.cli import app
from mindspeed_reward.jobs.doctor import job as doctor
from tests.engine.devices.kernel_models import modelled_npu


def run_doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    return result.exit_code, [" ".join(line.split()) for line in result.stdout.splitlines()]


def starting(lines, start):
    return [line for line in lines if line.startswith(start)]


def test_a_sound_machine():
    status, lines = run_doctor("--device", "cpu")
    assert status == 0 and not starting(lines, "FAIL")
    for start in ("ok torch 2.", "ok serve fastapi", "ok in use cpu", "ok attention, float32", "ok SwiGLU, bfloat16"):
        assert starting(lines, start), lines
    assert any("ran a trial program" in line for line in lines)


def test_an_npu_with_a_wrong_kernel_and_no_mindspeed(monkeypatch):
    monkeypatch.delitem(sys.modules, "megatron.core", raising=False)
    monkeypatch.setitem(sys.modules, "mindspeed", None)
    monkeypatch.setattr(doctor, "_HEAD_SIZES", (8,))
    with modelled_npu() as torch_npu:
        torch_npu.npu_rotary_mul = lambda states, cos, sin: states
        status, lines = run_doctor()
    assert status == 1 and "ok npu 2 found" in lines and starting(lines, "ok attention, bfloat16")
    assert [line.split()[1] for line in starting(lines, "FAIL")] == ["rotation,", "rotation,", "MindSpeed"]


def test_a_driver_that_cannot_start_is_a_finding_not_a_traceback():
    def no_driver():
        raise ImportError("libhccl.so: cannot open shared object file")

    with modelled_npu() as torch_npu:
        torch_npu.npu.device_count = no_driver
        status, lines = run_doctor()
    assert status == 1 and starting(lines, "FAIL torch cannot start: ImportError: libhccl.so")


@pytest.mark.skipif(doctor.installed_version("torch-npu") is not None, reason="this machine may have an NPU")
def test_a_device_that_is_not_there():
    status, lines = run_doctor("--device", "npu")
    assert status == 1 and starting(lines, "FAIL npu none was found")
