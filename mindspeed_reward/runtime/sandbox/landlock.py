"""The sandbox for containers, which needs no namespaces: Landlock hides files, and seccomp closes the network.

The rules are built here, with py-landlock and libseccomp. Each of the supervisor's children enters them.
"""

import contextlib
import mimetypes
import os
import re
from collections.abc import Iterator

import py_landlock
from py_landlock import AccessFs, LandlockError
from py_landlock.abi import get_supported_fs, get_supported_scope

from mindspeed_reward.runtime.sandbox.process import ProcessSandbox
from mindspeed_reward.runtime.sandbox.protocol import GUEST_FOLDER, Job, JobReport, SandboxError
from mindspeed_reward.runtime.sandbox.seccomp import compile_filters
from mindspeed_reward.runtime.sandbox.visible import visible_paths

_READ = AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.EXECUTE
_OF_A_FILE = AccessFs.READ_FILE | AccessFs.EXECUTE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
# Runtimes size themselves by these. The rest of /proc shows other processes' command lines.
_MACHINE_FACTS = ("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/sys/devices/system/cpu")
# Libraries read these if they exist, and Landlock can only deny a file: it cannot make it seem absent.
_PUBLIC_TABLES = ("/etc/localtime", "/etc/timezone", "/etc/os-release", "/etc/fonts", *map(str, mimetypes.knownfiles))
_DENIED_IN_TMP = re.compile(r"Permission denied: '(/tmp/[^'/]+)'")
_LOCAL_SERVER = re.compile(r"localhost|127\.0\.0\.1|\.bind\(")
_FILE_ATTRIBUTES = re.compile(r"st_mode|st_mtime|getmtime|os\.access")


class LandlockSandbox(ProcessSandbox):
    """A process that can read only the system and this Python, write only in its folder, and reach no socket."""

    kind = "landlock"

    def __init__(self) -> None:
        try:
            self._abi = py_landlock.get_abi_version()
        except LandlockError as error:
            raise SandboxError(f"{error}; it needs Linux 5.13 or later") from None
        self._filters = compile_filters(self._abi)
        self._readable = [*visible_paths(), str(GUEST_FOLDER), *_MACHINE_FACTS, *_PUBLIC_TABLES]
        super().__init__()

    def _run_in(self, folder: str, job: Job, landlock: dict | None = None) -> JobReport:
        with self._ruleset(folder, job) as ruleset:
            report = super()._run_in(folder, job, {"ruleset": ruleset, **self._filters})
        if need := _unmet_need(job, report):
            raise SandboxError(f"these tests need {need}, which Landlock cannot give. Use `sandbox: bubblewrap`")
        return report

    @contextlib.contextmanager
    def _ruleset(self, folder: str, job: Job) -> Iterator[int]:
        handled = get_supported_fs(self._abi)
        readable = [*self._readable, *(job.commands.folders if job.commands else ())]
        rules = dict.fromkeys(readable, _READ) | dict.fromkeys(_DEVICES, _OF_A_FILE) | {folder: handled}
        with contextlib.ExitStack() as opened:
            try:
                attributes = py_landlock.RulesetAttr(handled, 0, get_supported_scope(self._abi))
                ruleset = py_landlock.create_ruleset(attributes)
                opened.callback(os.close, ruleset)
                for path in filter(os.path.exists, rules):
                    access = rules[path] & handled if os.path.isdir(path) else rules[path] & handled & _OF_A_FILE
                    _allow(ruleset, path, access)
            except (LandlockError, OSError) as error:
                raise SandboxError(f"Landlock refused its rules: {error}") from error
            yield ruleset


def _allow(ruleset: py_landlock.RulesetFd, path: str, access: AccessFs) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        py_landlock.add_rule(ruleset, py_landlock.PathBeneathAttr(access, descriptor))
    finally:
        os.close(descriptor)


def _unmet_need(job: Job, report: JobReport) -> str | None:
    """What failed tests needed that only namespaces can give, so that their failure says nothing of the program."""
    if job.code is None or not (job.assertions and report.runs and report.runs[0].outcome):
        return None
    tests, detail = "\n".join(job.assertions), report.runs[0].detail
    denied = _DENIED_IN_TMP.search(detail)
    if denied and "/tmp" in tests and not os.path.exists(denied[1]):
        return "a /tmp of their own"
    if "Network is down" in detail and _LOCAL_SERVER.search(tests):
        return "a loopback network of their own"
    if os.geteuid() != 0 and _FILE_ATTRIBUTES.search(tests) and re.search(r"chmod|utime|shutil", job.code):
        return "a program that can change a file's mode or times"
    return None
