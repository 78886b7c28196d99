"""What is installed here, and whether this machine's kernels can be trusted. It works when torch does not."""

import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Literal

from mindspeed_reward.errors import ConfigError, RankError, RefusedError, first_line
from mindspeed_reward.jobs.doctor.versions import (
    installed_version,
    is_verl_without_megatron,
    megatron_in_use,
    mismatches,
    use_job_folder,
)

if TYPE_CHECKING:
    from mindspeed_reward.engine.devices.base import Device

_LIBRARIES = ("mindspeed-reward", "torch", "megatron-core", "transformers", "ray", "numpy")
# Shown where they are installed.
_TRAINERS_LIBRARIES = ("verl", "vllm", "vllm-ascend", "triton-ascend")
_EXTRAS = {
    "dock": ("tensordict",),
    "e2b": ("e2b",),
    "instructions": ("py3langid",),
    "parquet": ("pyarrow",),
    "serve": ("fastapi", "uvicorn", "prometheus-client"),
    "npu": ("torch-npu",),
}
_HEAD_SIZES = (64, 128)  # those of nearly every model


@dataclass(frozen=True)
class Finding:
    """A `note` limits one feature. A `problem` gives errors, or scores on a slow path."""

    section: str
    subject: str
    detail: str
    status: Literal["ok", "note", "problem"] = "ok"


def examine(kind: str = "auto") -> Iterator[Finding]:
    """Each finding as soon as it is known, so that a driver that hangs or crashes shows where."""
    yield Finding("Versions", "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield from _versions()
    yield from _extras()
    yield _sandbox()
    yield from _devices(kind)


def _versions() -> Iterator[Finding]:
    if folder := use_job_folder():
        yield Finding("Versions", "MindSpeed-RL", f"in {folder}, whose copies of libraries come first")
    versions = {library: installed_version(library) for library in _LIBRARIES + _TRAINERS_LIBRARIES}
    versions["megatron-core"] = "{} in {}".format(*megatron) if (megatron := megatron_in_use()) else None
    problems = list(mismatches())
    if not versions["mindspeed-reward"]:
        problems.append(("mindspeed-reward", 'not installed: in the checkout, run pip install "."'))
    for library, version in versions.items():
        if version and library not in dict(problems):
            yield Finding("Versions", library, version)
    for library, problem in problems:
        yield Finding("Versions", library, problem, "problem")
    if is_verl_without_megatron():
        advice = "give each model `engine: transformers`, or install Megatron and MindSpeed as verl's guide does"
        yield Finding("Versions", "megatron-core", f"not installed: {advice}", "note")


def _extras() -> Iterator[Finding]:
    for extra, libraries in _EXTRAS.items():
        versions = {library: installed_version(library) for library in libraries}
        if all(versions.values()):
            yield Finding("Extras", extra, ", ".join(f"{library} {version}" for library, version in versions.items()))
        else:
            yield Finding("Extras", extra, f"not installed: {_how_to_install(extra)}", "note")


def _how_to_install(extra: str) -> str:
    if extra == "npu":  # torch_npu on a machine without CANN breaks `import torch`
        return "on Ascend machines only, scripts/install_ascend.sh"
    if installed_version("torch-npu") or installed_version("verl"):  # pip alone could move the trainer's versions
        return f"python scripts/install_beside.py {extra}"
    return f'pip install ".[{extra}]"'


def _sandbox() -> Finding:
    from mindspeed_reward.runtime.sandbox.local import open_local_sandbox

    try:
        sandbox = open_local_sandbox("auto")
    except ConfigError as error:
        return Finding("Sandbox", "isolation", f"{error} Only the scorers that run programs need it.", "note")
    sandbox.close()
    return Finding("Sandbox", sandbox.kind, "ran a trial program")


def _devices(kind: str) -> Iterator[Finding]:
    try:
        devices = import_module("mindspeed_reward.engine.devices")
        counts = {each: devices.device_count(each) for each in ("npu", "cuda")}
    except Exception as error:
        advice = " With torch_npu installed, source CANN's set_env.sh first." if installed_version("torch-npu") else ""
        yield Finding("Devices", "torch", f"cannot start: {_cause(error)}.{advice}", "problem")
        return
    for each, count in counts.items():
        yield Finding("Devices", each, f"{count or 'none'} found", "ok" if count else "note")
    if counts.get(kind) == 0:
        yield Finding("Devices", kind, "none was found: check the driver, and which devices are visible", "problem")
        return
    try:
        kind = devices.resolve_kind(kind)
        device = devices.open_device(kind, for_megatron=False)
        description = device.describe()
    except Exception as error:
        yield Finding("Devices", kind, f"cannot be opened: {_cause(error)}.", "problem")
        return
    yield Finding("Devices", "in use", f"{kind}: {description}")
    try:
        yield from _kernels(device)
    except RankError as error:
        yield Finding("Kernels", kind, str(error), "problem")
    if kind == "npu" and not is_verl_without_megatron():
        yield from _ascend()


def _kernels(device: "Device") -> Iterator[Finding]:
    import torch

    from mindspeed_reward.engine.devices.self_check import check_kernels

    for name in ("float32", "bfloat16"):
        for checks in zip(*(check_kernels(device, getattr(torch, name), size) for size in _HEAD_SIZES), strict=True):
            worst = max(checks, key=lambda check: (not check.passed, check.difference))
            subject = f"{worst.kernel}, {name}"
            if worst.passed:
                nearness = f"within {worst.difference:.1e} of" if worst.difference else "equal to"
                yield Finding("Kernels", subject, f"{nearness} the reference")
            else:
                yield Finding("Kernels", subject, f"{worst.describe()}; the reference path will be used", "problem")


def _ascend() -> Iterator[Finding]:
    from mindspeed_reward.engine.devices.npu import adapt_megatron

    if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") != "1":
        yield Finding("Ascend", "environment", "set CUDA_DEVICE_MAX_CONNECTIONS=1, as scripts/launch.sh does", "note")
    try:
        adapt_megatron()
    except Exception as error:
        yield Finding("Ascend", "MindSpeed", f"{_cause(error)}.", "problem")
    else:
        yield Finding("Ascend", "MindSpeed", f"{installed_version('mindspeed') or 'a source folder'} adapted Megatron")


def _cause(error: Exception) -> str:
    text = first_line(error).rstrip(".")
    return text if isinstance(error, RefusedError) else f"{type(error).__name__}: {text}"
