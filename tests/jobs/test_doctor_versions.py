"""Environments made of metadata alone: the installer and `doctor` import none of the libraries."""

import os
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from mindspeed_reward.jobs.doctor.job import examine

INSTALLER = Path(__file__).parents[2] / "scripts" / "install_beside.py"


def description(name, version, *requirements):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: more"]
    return "\n".join(lines + [f"Requires-Dist: {requirement}" for requirement in requirements])


def install(site, name, version, *requirements):
    (folder := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text(description(name, version, *requirements))


def copy_megatron(folder, minor):
    (folder / "megatron" / "core").mkdir(parents=True)
    (folder / "megatron" / "core" / "package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\nPATCH = 1\n")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """It comes before all that is really installed. The working folder is the job's."""
    for name in ("site", "job"):
        (tmp_path / name).mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.chdir(tmp_path / "job")
    install(
        tmp_path / "site", "mindspeed-reward", "0.1", "megatron-core>=0.12.1", "ray>=2.42", "absent; extra == 'more'"
    )
    return tmp_path / "site"


def versions(status):
    findings = {}
    for finding in examine("cpu"):
        if finding.section != "Versions":
            return findings
        if finding.status == status:
            findings[finding.subject] = finding.detail


def test_the_copy_in_the_jobs_folder_is_the_megatron_that_counts(site):
    copy_megatron(site, 16)
    Path("mindspeed_rl").mkdir()
    assert versions("problem")["megatron-core"].startswith("is 0.16.1, and MindSpeed-RL is made for 0.12.1: pip")
    copy_megatron(Path.cwd(), 12)
    sys.path_importer_cache.clear()
    assert not versions("problem") and versions("ok")["megatron-core"] == f"0.12.1 in {Path.cwd() / 'megatron'}"


def test_each_mismatch_is_named(site):
    copy_megatron(site, 16)
    install(site, "mindspeed", "0.12.1")
    install(site, "torch", "2.9.0", "nvidia-cublas-cu12==12.8")
    install(site, "torch-npu", "2.7.1.post2")
    install(site, "ray", "2.10.0")
    assert {name: detail.partition(":")[0] for name, detail in versions("problem").items()} == {
        "megatron-core": "is 0.16.1, and MindSpeed is made for 0.12.1",
        "torch": "2.9.0 is a CUDA build, and torch_npu needs the CPU build",
        "torch-npu": "2.7.1.post2 is not built for torch 2.9.0",
        "ray": "is 2.10.0, and we need >=2.42",
    }


@pytest.mark.parametrize(("minor", "problem"), [(17, None), (18, None), (16, "made for 0.17 or later")])
def test_mindspeeds_newer_branches_misname_their_version_and_need_no_older_megatron(site, minor, problem):
    copy_megatron(site, minor)
    install(site, "mindspeed", "0.12.1")
    (site / "mindspeed").mkdir()
    (site / "mindspeed" / "__init__.py").write_text("import megatron_adaptor")
    assert "MegatronAdaptor" in versions("problem")["mindspeed"]
    (site / "megatron_adaptor.py").touch()
    sys.path_importer_cache.clear()
    found = versions("problem")
    assert problem in found.pop("megatron-core") if problem else not found


def install_verls_stack(site, numpy="1.26.4"):
    stack = {"verl": "0.9.1", "torch": "2.10.0+cpu", "torch-npu": "2.10.0.post4", "vllm-ascend": "0.23.0"}
    for name, version in (stack | {"numpy": numpy}).items():
        install(site, name, version)


def test_verls_stack_on_ascend_is_sound_with_or_without_megatron(site, monkeypatch):
    install_verls_stack(site)
    copy_megatron(site, 16)
    install(site, "mindspeed", "0.16.0")
    assert not versions("problem") and versions("ok")["vllm-ascend"] == "0.23.0"
    for module in ("job", "versions"):
        monkeypatch.setattr(f"mindspeed_reward.jobs.doctor.{module}.megatron_in_use", lambda: None)
    assert not versions("problem") and "engine: transformers" in versions("note")["megatron-core"]


def test_numpy_2_is_a_problem_for_verl_on_ascend(site):
    install_verls_stack(site, numpy="2.2.0")
    assert list(versions("problem")) == ["numpy"]


def test_the_installer_adds_what_is_missing_and_moves_nothing(tmp_path):
    """With the real pip, and a folder of empty wheels for an index."""
    wheels, environment = tmp_path / "wheels", tmp_path / "environment"
    wheels.mkdir()

    def wheel(name, version, *requirements):
        stem = f"{name.replace('-', '_')}-{version}"
        with zipfile.ZipFile(path := wheels / f"{stem}-py3-none-any.whl", "w") as archive:
            archive.writestr(f"{stem}.dist-info/METADATA", description(name, version, *requirements))
            archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
            archive.writestr(f"{stem}.dist-info/RECORD", "")
        return path

    for release in [("torch", "9"), ("megatron-core", "9"), ("old", "2"), ("tool", "2", "torch>=9"), ("tool", "1")]:
        wheel(*release)
    wheel("extra-tool", "1")
    ours = wheel("mindspeed-reward", "1", "torch", "megatron-core", "old>=2", "tool", "extra-tool; extra == 'more'")
    checkout = tmp_path / "checkout"
    (checkout / "scripts").mkdir(parents=True)
    (checkout / "scripts" / INSTALLER.name).write_bytes(INSTALLER.read_bytes())
    (checkout / "pyproject.toml").write_text('[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]')
    (checkout / "b.py").write_text(
        f"import shutil\ndef build_wheel(to, *_, **__): shutil.copy({str(ours)!r}, to); return {ours.name!r}"
    )

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (site,) = environment.glob("lib/python*.[0-9][0-9]/site-packages")
    for library in ("pip", "packaging"):
        (site / library).symlink_to(metadata.distribution(library).locate_file(library))
    install(site, "torch", "2.7.1+cpu")
    install(site, "old", "1")
    variables = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheels),
        "PIP_NO_CACHE_DIR": "1",
    }
    command = [environment / "bin" / "python", checkout / "scripts" / INSTALLER.name, "more"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 1 and "old is 1, and we need >=2" in result.stderr, result.stderr
    found = {each.name: each.version for each in metadata.distributions(path=[str(site)])}
    assert found == {"torch": "2.7.1+cpu", "old": "1", "tool": "1", "extra-tool": "1", "mindspeed-reward": "1"}
