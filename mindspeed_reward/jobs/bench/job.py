"""The checks and the timings, in order. What was measured is kept when a later part fails."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mindspeed_reward.engine.checkpoints.families import UnsupportedModelError, read_shape
from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.engine.devices import open_device
from mindspeed_reward.engine.devices.base import Device
from mindspeed_reward.errors import ConfigError, ModelError, RefusedError
from mindspeed_reward.jobs.bench.exactness import WINDOW, Check, cause_of, check_exactness, check_window
from mindspeed_reward.jobs.bench.models import SHAPES, benchmark_model, save_seeded_model
from mindspeed_reward.jobs.bench.speed import Speed, measure_speed
from mindspeed_reward.jobs.bench.subject import Subject, warnings_of
from mindspeed_reward.jobs.doctor.versions import installed_version, megatron_in_use, use_job_folder
from mindspeed_reward.runtime.folders import TemporaryFolder

_LIBRARIES = (
    "mindspeed-reward",
    "torch",
    "transformers",
    "triton",
    "flash-attn-3",
    "fla-core",
    "torch-npu",
    "mindspeed",
    "vllm",
)


@dataclass
class BenchReport:
    """All that `bench` found."""

    format: int = field(default=1, init=False)
    model: str
    device: str
    threads: int
    versions: dict[str, str]
    checks: list[Check] = field(default_factory=list)
    speed: Speed | None = None

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def bench(model: str | None, shape: str | None, kind: str, say: Callable[[str], None]) -> BenchReport:
    if model is not None and shape is not None:
        raise ConfigError("Give --model or --shape, not both.")
    if shape is not None and shape not in SHAPES:
        raise ConfigError(f"There is no shape {shape!r}. Choose one of {', '.join(SHAPES)}.")
    use_job_folder()
    with TemporaryFolder() as scratch, warnings_of("mindspeed_reward.engine.devices") as fallbacks:
        device = open_device(kind)
        if model is None:
            shape = shape or ("small" if device.name == "cpu" else "qwen3-8b")
            say(f"Building {shape} on {device.describe()}")
            subject = Subject(save_seeded_model(scratch.path / "model", SHAPES[shape], device.torch_device), device)
        else:
            _refuse_other_families(model)
            subject = Subject(benchmark_model(model, scratch.path), device)
        report = BenchReport(model or f"{shape}, seeded", device.describe(), torch.get_num_threads(), _versions())

        def record(checks: Iterator[Check]) -> None:
            for check in checks:
                say(f"Checked {check.name} in {check.dtype}: {'ok' if check.passed else 'FAIL'}")
                report.checks.append(check)

        say("Taking transformers' scores")
        with _as_a_check("exactness", report, device):
            record(check_exactness(subject))
        with _as_a_check("a sliding window", report, device):
            record(check_window(_with_window(subject, scratch.path / "windowed")))
        with _as_a_check("speed", report, device):
            report.speed = measure_speed(subject, say)
        causes = list(dict.fromkeys(warning.getMessage() for warning in fallbacks))
        report.checks += [Check("kernels", None, not causes, cause) for cause in causes or ["none fell back"]]
    return report


def _refuse_other_families(model: str) -> None:
    try:
        if read_shape(locate_model(model)).experts:
            raise UnsupportedModelError("it has experts")
    except UnsupportedModelError as error:
        raise ModelError(
            f"bench takes dense Llama, Mistral, Qwen2, Qwen3 and Qwen3.5 models, not {model}: {error}."
        ) from None


def _with_window(subject: Subject, folder: Path) -> Subject:
    """A small model with the subject's attention heads, and a window in all but its first layer."""
    shape = subject.shape
    heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads, "head_dim": shape.head_size}
    window = {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    fields = SHAPES["small"] | heads | window
    return Subject(save_seeded_model(folder, fields, subject.device.torch_device), subject.device)


@contextmanager
def _as_a_check(name: str, report: BenchReport, device: Device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RefusedError) and not report.checks:
            raise
        advice = " Choose a smaller model." if device.is_out_of_memory(error) else ""
        report.checks.append(Check(name, None, False, cause_of(error) + advice))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), **{name: installed_version(name) for name in _LIBRARIES}}
    versions |= {"megatron-core": (megatron_in_use() or [None])[0], "cuda": torch.version.cuda}
    return {name: version for name, version in versions.items() if version}
