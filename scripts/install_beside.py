#!/usr/bin/env python3
"""Installs this checkout into a Python that already trains, and changes no package that is there.

Only missing libraries are added. Megatron, torch and Triton never are: MindSpeed-RL keeps its Megatron in the job's
folder, where pip cannot see it, torch must be the build that torch_npu was made for, and PyPI's Triton would overwrite
Ascend's.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement  # which transformers and Ray have brought
from packaging.utils import canonicalize_name

PACKAGE = "mindspeed-reward"
NEVER_ADDED = {PACKAGE, "megatron-core", "torch", "torch-npu", "triton"}


def installed_versions() -> dict[str, str]:
    # Of two copies, the first on the path is the one in use.
    found = reversed([each for each in metadata.distributions() if each.metadata["Name"]])
    return {canonicalize_name(each.metadata["Name"]): each.version for each in found}


def requirements(extras: set[str]) -> list[Requirement]:
    listed = [Requirement(line) for line in metadata.requires(PACKAGE) or ()]
    wanted = [
        each for each in listed if not each.marker or any(each.marker.evaluate({"extra": x}) for x in {"", *extras})
    ]
    implied = extras.union(*(each.extras for each in wanted if each.name == PACKAGE))
    return wanted if implied == extras else requirements(implied)


def pip_install(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "install", *arguments]).returncode:
        sys.exit("Error: pip failed, as it says above. No installed version was changed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="extras whose libraries to add too, such as serve")
    extras = set(parser.parse_args().extras)
    installed = installed_versions()
    installed.pop(PACKAGE, None)

    pip_install("--no-deps", str(Path(__file__).resolve().parents[1]))
    importlib.invalidate_caches()
    if unknown := extras - set(metadata.metadata(PACKAGE).get_all("Provides-Extra") or ()):
        sys.exit(f"Error: there is no extra named {', '.join(sorted(unknown))}.")
    missing, unsuitable = [], []
    for requirement in requirements(extras):
        name, requirement.marker = canonicalize_name(requirement.name), None
        if name not in installed:
            missing += [] if name in NEVER_ADDED else [str(requirement)]
        elif not requirement.specifier.contains(installed[name], prereleases=True):
            unsuitable.append(f"{name} is {installed[name]}, and we need {requirement.specifier}")
    if missing:
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
            pins.writelines(f"{name}==={version}\n" for name, version in installed.items())
            pins.flush()
            pip_install("--constraint", pins.name, *missing)
    if unsuitable:
        sys.exit(f"Error: {'; '.join(unsuitable)}. Nothing was upgraded: that is for you to decide.")
    print("Installed, with no other package changed. Now run `mindspeed-reward doctor` in your job's folder.")


if __name__ == "__main__":
    main()
