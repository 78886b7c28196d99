"""`bench` on a tiny shape. No speed is asserted."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest
import torch
import transformers
from packaging.requirements import Requirement
from typer.testing import CliRunner

from mindspeed_reward.cli import app
from mindspeed_reward.engine.devices.cpu import CpuDevice
from mindspeed_reward.engine.devices.npu import NpuDevice
from mindspeed_reward.engine.networks.base import CacheTraffic
from mindspeed_reward.jobs.bench import exactness, job, limit, models, rows, speed
from mindspeed_reward.jobs.bench.subject import Subject
from tests.engine.devices.kernel_models import modelled_npu

TINY = dict(zip(models.SHAPES["small"], (2, 32, 64, 2, 1, 16, 512), strict=True))
CASES = ["cold", "cached", "reordered", "sleep and wake", "1,100 branches", "a 1,200-token row", "out of memory"]
LONG_WORKLOADS, SHORTENED = ["long-reasoning", "episodes"], rows.Recipe(1, 4, 400, 30, 200)
SHRUNK = f"""
from mindspeed_reward.cli import main
from mindspeed_reward.jobs.bench import exactness, limit, models, rows, speed
models.SHAPES["small"], exactness._LONG_ROW_ON_CPU, speed._SCALE_ON_CPU = {TINY}, 1200, 0.01
limit._CPU_PRODUCTS, limit._SECONDS_A_PRODUCT = [(64, 64, 64)], 0
rows.WORKLOADS.update(dict.fromkeys({LONG_WORKLOADS}, rows.{SHORTENED}))
speed._LONG_ROW = 500
main()
"""


@pytest.fixture
def shrunk(monkeypatch):
    monkeypatch.setitem(models.SHAPES, "small", TINY)
    monkeypatch.setattr(exactness, "_LONG_ROW_ON_CPU", 100)
    monkeypatch.setattr(speed, "_SCALE_ON_CPU", 0.01)
    monkeypatch.setattr(limit, "_CPU_PRODUCTS", [(64, 64, 64)])
    monkeypatch.setattr(limit, "_SECONDS_A_PRODUCT", 0)
    monkeypatch.setattr(speed, "WORKLOADS", rows.WORKLOADS | dict.fromkeys(LONG_WORKLOADS, SHORTENED))


@pytest.fixture(scope="module")
def run_bare(tmp_path_factory):
    """Runs a Python that sees only torch, transformers, megatron-core, pydantic, typer and what they require."""
    site, seen = tmp_path_factory.mktemp("site"), set()
    waiting = ["torch", "transformers", "megatron-core", "pydantic", "typer"]
    while waiting:
        distribution = metadata.distribution(waiting.pop())
        if distribution.name in seen:
            continue
        seen.add(distribution.name)
        needs = map(Requirement, distribution.requires or ())
        waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            with suppress(FileExistsError):
                (site / top).symlink_to(distribution.locate_file(top))
    assert not seen & {"ray", "simpleeval", "math-verify", "psutil", "jsonschema"}
    environment = os.environ | {"PYTHONPATH": f"{Path(__file__).parents[2]}:{site}"}
    return lambda *words: subprocess.run(
        [sys.executable, "-S", *words], env=environment, capture_output=True, text=True
    )


def test_bench_needs_nothing_else_installed(run_bare):
    result = run_bare("-c", SHRUNK, "bench", "--device", "cpu", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    expected = {(name, dtype) for name in [*CASES, "a sliding window"] for dtype in ("float32", "bfloat16")}
    assert {(check["name"], check["dtype"]) for check in report["checks"]} == expected | {("kernels", None)}
    assert report["passed"] and report["versions"]["torch"] == metadata.version("torch") and report["speed"]["profile"]
    assert len(report["speed"]["workloads"]) == 6
    for workload in report["speed"]["workloads"]:
        assert list(workload["tokens_per_second"]) == ["ours", "transformers", "limit"]
        assert workload["tokens_distinct"] < workload["tokens_given"]
        assert workload["largest_difference"]["transformers"] < 1e-4


@pytest.mark.full
def test_doctor_needs_nothing_else_installed(run_bare):
    result = run_bare("-m", "mindspeed_reward", "doctor", "--device", "cpu")
    assert "Traceback" not in result.stderr and "ok SwiGLU, bfloat16" in " ".join(result.stdout.split())


@pytest.mark.full
def test_a_cache_that_spoils_keys_fails_the_checks_that_read_it(shrunk, monkeypatch, tmp_path):
    exchange = CacheTraffic.exchange

    def spoiling(traffic, cache, rows):
        rows = exchange(traffic, cache, rows)
        cache[traffic._store_slots] *= 0.5
        return rows

    monkeypatch.setattr(CacheTraffic, "exchange", spoiling)
    monkeypatch.setattr(CpuDevice, "token_budget", 4096)  # so that a cold call is one micro-batch
    subject = Subject(models.save_seeded_model(tmp_path, TINY, torch.device("cpu")), CpuDevice())
    passed = {(check.name, check.dtype): check.passed for check in exactness.check_exactness(subject)}
    for dtype in exactness.DTYPES:
        assert passed["cold", dtype] and passed["sleep and wake", dtype] and not passed["cached", dtype]


def test_a_kernel_that_fell_back_is_a_failure_though_scores_are_right(shrunk, monkeypatch):
    monkeypatch.setattr(CpuDevice, "rotate", lambda device, states, cos, sin: states)
    monkeypatch.setattr(job, "check_exactness", lambda subject: iter(()))
    monkeypatch.setattr(job, "measure_speed", lambda subject, say: None)
    result = CliRunner().invoke(app, ["bench", "--device", "cpu"], catch_exceptions=False)
    marks = [line.split()[:4] for line in result.stdout.splitlines() if line.startswith("  ")]
    assert result.exit_code == 1
    assert marks == [["ok", "a", "sliding", "window"]] * 2 + [["FAIL", "kernels", "The", "rotation"]] * 2


@pytest.mark.full
@pytest.mark.parametrize("options", [{"family": "mistral"}, {"family": "llama", "causal": True}], ids=str)
def test_a_users_model(shrunk, tiny, options):
    result = CliRunner().invoke(app, ["bench", "--device", "cpu", "--model", str(tiny(**options))])
    assert result.exit_code == 0 and "few-shot" in result.stdout and "FAIL" not in result.stdout, result.output


@pytest.mark.full
@pytest.mark.skipif("qwen3_5_text" not in transformers.CONFIG_MAPPING, reason="needs transformers 5")
def test_a_hybrid_shape(shrunk, monkeypatch):
    small = TINY | {"num_hidden_layers": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    monkeypatch.setitem(models.SHAPES, "qwen3.5-small", models.SHAPES["qwen3.5-small"] | small)
    monkeypatch.setattr(exactness, "_LONG_ROW_ON_CPU", 1200)
    result = CliRunner().invoke(app, ["bench", "--device", "cpu", "--shape", "qwen3.5-small"])
    assert result.exit_code == 0 and "episodes" in result.stdout and "FAIL" not in result.stdout, result.output


@pytest.mark.full
def test_the_npus_rotation_in_bfloat16_stays_within_the_bound(tmp_path):
    folder = models.save_seeded_model(tmp_path, models.SHAPES["small"] | {"num_hidden_layers": 4}, torch.device("cpu"))
    with modelled_npu():
        checks = list(exactness.check_window(Subject(folder, NpuDevice(for_megatron=False))))
    print(checks)
    assert [check.passed for check in checks] == [True, True]


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--shape", "qwen9"], "Choose one of small"), (["--shape", "small", "--model", "demo"], "not both")],
)
def test_refusals(words, cause):
    result = CliRunner().invoke(app, ["bench", *words])
    assert result.exit_code == 2 and cause in result.output
