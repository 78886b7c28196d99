"""Which libraries are in use, and which of them do not belong together. None of them is imported."""

import re
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

_MEGATRON_OF_MINDSPEED_RL = "0.12.1"
# MindSpeed's branches from this one on are built on MegatronAdaptor, and all call themselves 0.12.1.
_FIRST_WITH_ADAPTOR = "0.17"


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def use_job_folder() -> Path | None:
    """In MindSpeed-RL's folder, see what its job would: their guide copies megatron/ and mindspeed/ into it."""
    folder = Path.cwd()
    if not (folder / "mindspeed_rl").is_dir():
        return None
    sys.path.insert(0, str(folder))
    return folder


def megatron_in_use() -> tuple[str, Path] | None:
    """Its version and its folder."""
    package = PathFinder.find_spec("megatron") or find_spec("megatron")
    for place in (package and package.submodule_search_locations) or ():
        if (file := Path(place, "core", "package_info.py")).is_file():
            numbers = re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", file.read_text("utf-8"), re.MULTILINE)
            return ".".join(numbers), Path(place)
    return None


def is_verl_without_megatron() -> bool:
    """Whether this is verl's install for FSDP alone. Our models can then run only through transformers."""
    return installed_version("verl") is not None and megatron_in_use() is None


def mismatches() -> Iterator[tuple[str, str]]:
    """Each library that does not suit another, and why."""
    megatron, _ = megatron_in_use() or (None, None)
    yield from _unmet_requirements(megatron)
    if megatron:
        yield from _mindspeed_mismatches(megatron)
    yield from _npu_mismatches()


def _unmet_requirements(megatron: str | None) -> Iterator[tuple[str, str]]:
    for requirement in _requirements("mindspeed-reward"):
        if requirement.name == "triton" and (find_spec("triton") or Version(megatron or "0") < Version("0.17")):
            continue  # Ascend's comes under another name, and an older Megatron needs none
        if requirement.name == "megatron-core" and is_verl_without_megatron():
            continue
        version = megatron if requirement.name == "megatron-core" else installed_version(requirement.name)
        if version is None and requirement.name == "megatron-core":
            yield requirement.name, 'not found: run doctor in MindSpeed-RL\'s folder, or pip install "." in ours'
        elif version is None and requirement.name == "triton":
            yield requirement.name, f"not installed, and megatron-core {megatron} imports it: pip install triton"
        elif version is None:
            yield requirement.name, "not installed: in the checkout, run python scripts/install_beside.py"
        elif not requirement.specifier.contains(version, prereleases=True):
            yield requirement.name, f"is {version}, and we need {requirement.specifier}"


def _mindspeed_mismatches(megatron: str) -> Iterator[tuple[str, str]]:
    if _mindspeed_needs_adaptor() and not find_spec("mindspeed_rl"):
        if Version(megatron) < Version(_FIRST_WITH_ADAPTOR):
            yield "megatron-core", f"is {megatron}, and this MindSpeed is made for {_FIRST_WITH_ADAPTOR} or later"
        if not find_spec("megatron_adaptor"):
            yield "mindspeed", "imports MegatronAdaptor, which is not installed: see MindSpeed's README"
        return
    # An older MindSpeed takes the number of the Megatron that it patches. A copied folder has none.
    owner, wanted = "MindSpeed", installed_version("mindspeed")
    if find_spec("mindspeed_rl"):
        owner, wanted = "MindSpeed-RL", _MEGATRON_OF_MINDSPEED_RL
    if wanted and not _same_series(megatron, wanted):
        remedy = f"pip install --no-deps megatron-core=={wanted}, or copy its megatron/ into the job's folder"
        yield "megatron-core", f"is {megatron}, and {owner} is made for {wanted}: {remedy}"


def _mindspeed_needs_adaptor() -> bool:
    package = PathFinder.find_spec("mindspeed") or find_spec("mindspeed")
    return bool(package and package.origin and "import megatron_adaptor" in Path(package.origin).read_text("utf-8"))


def _npu_mismatches() -> Iterator[tuple[str, str]]:
    torch, torch_npu = installed_version("torch"), installed_version("torch-npu")
    if torch and torch_npu and not _same_series(torch, torch_npu):
        yield "torch-npu", f"{torch_npu} is not built for torch {torch}"
    if torch and torch_npu and any(each.name.startswith(("nvidia-", "cuda-")) for each in _requirements("torch")):
        yield "torch", f"{torch} is a CUDA build, and torch_npu needs the CPU build"
    numpy = installed_version("numpy")
    if torch_npu and installed_version("verl") and numpy and Version(numpy).major >= 2:
        # verl's own package asks for NumPy 2, so installing it again with its dependencies upgrades NumPy.
        yield "numpy", f"is {numpy}, and verl on Ascend needs one below 2: pip install -r requirements-npu.txt in verl"


def _requirements(distribution: str) -> list[Requirement]:
    """Those that hold on this machine, with no extra."""
    lines = metadata.requires(distribution) if installed_version(distribution) else None
    return [each for each in map(Requirement, lines or ()) if not each.marker or each.marker.evaluate({"extra": ""})]


def _same_series(first: str, second: str) -> bool:
    return Version(first).release[:2] == Version(second).release[:2]
