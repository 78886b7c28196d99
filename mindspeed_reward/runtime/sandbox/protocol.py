"""What a scorer asks of a sandbox, and what it gets back."""

import json
import marshal
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from mindspeed_reward.errors import RewardError
from mindspeed_reward.runtime.faults import ATTEMPTS, backstop_seconds
from mindspeed_reward.runtime.sandbox.guest.processes import describe_exit, is_outside_kill

GUEST_FOLDER = Path(__file__).with_name("guest")
# Seconds past a job's wall-clock limit after which a sandbox that has not answered is killed.
GRACE_SECONDS = 30
# Tests in Python are counted only as they run, so together they get the time of this many.
_MOST_TIMED_TESTS = 100
_COMPILE_SECONDS = 60
_SENDS_SIGNALS = re.compile(
    r"\b(?:p|t|tg|pthread_)?kill(?:pg|all)?\b|raise_signal|send_signal|\bSIG(?:KILL|STOP|TSTP|TERM|INT|HUP)\b"
    r"|\braise\s?\(\d|Killed|Terminated"
)
# All that a program sees of the environment: ours may hold keys.
ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "PYTHONNOUSERSITE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "OPENSSL_CONF": "/dev/null",  # Node will not start if the system's file is there and cannot be read.
}


class SandboxError(RewardError):
    """The sandbox failed, which says nothing about the response."""


@dataclass(frozen=True)
class Commands:
    """How to build and run a program that is not Python. Its source is saved as `file`, in the working folder."""

    file: str
    compile: Sequence[str]
    run: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    # The toolchain's own folders, which the sandbox must show.
    folders: Sequence[str] = ()


@dataclass(frozen=True)
class Job:
    """A response, and either assertions to run beside it or inputs to run it on. Expected outputs stay outside."""

    # None stands for a program that has every name, and does nothing.
    code: str | None
    # Seconds that the program may compute or sleep for.
    timeout: float
    memory_bytes: int
    output_bytes: int
    processes: int
    assertions: Sequence[str] = ()
    # Text for standard input, or else arguments for `function`: a list, or a dict of named ones.
    inputs: Sequence[Any] = ()
    # With assertions, the name that they are about, if the row says.
    function: str | None = None
    # The code that the prompt gave. The program and its tests may use its imports, constants and helpers.
    preamble: str = ""
    keep_going: bool = False
    # Whether `timeout` is for each case or test.
    per_case: bool = False
    commands: Commands | None = None
    # What it may cost to start a case's process. That is our doing, so each case gets it on top of `timeout`.
    start_seconds: float = 0.03
    # The time for the assertions' own work, and for the messages between them and the program.
    tests_seconds: float = 30
    # Run the program in the tests' process. It could cheat there, so a pass must never be paid.
    in_one_process: bool = False
    # Code of our own, run once before the cases as the module `prepared`. It is not confined, and not charged.
    preparation: str = ""

    @property
    def total_seconds(self) -> float:
        return self.timeout * ((len(self.inputs) or _MOST_TIMED_TESTS) if self.per_case else 1)

    @property
    def wall_seconds(self) -> float:
        """When to give up on a job that the machine is starving."""
        harness = self.start_seconds * len(self.inputs) if self.inputs else self.tests_seconds
        return backstop_seconds(self.total_seconds + harness) + (5 * _COMPILE_SECONDS if self.commands else 0)

    @property
    def sends_signals(self) -> bool:
        """Whether the program might kill or stop itself, going by its text."""
        return bool(_SENDS_SIGNALS.search(self.code or ""))

    def encode(self, folders: Sequence[str], **place: Any) -> bytes:
        """The supervisor's input. `folders` are the program's to write in, and `place` replaces the defaults below."""
        # The second part is for the tests' process alone.
        tests = {"assertions": list(self.assertions), "entry_point": self.function or ""}
        job = {name: value for name, value in vars(self).items() if name != "assertions"}
        job |= {name: getattr(self, name) for name in ("total_seconds", "wall_seconds", "sends_signals")}
        job |= {"commands": self.commands and asdict(self.commands), "compile_seconds": _COMPILE_SECONDS}
        # `other_tasks` count towards the kernel's limit on the program's processes. It must be able to read `installs`.
        job |= {"folders": folders, "other_tasks": 0, "installs": [], "landlock": None, **place}
        # Not JSON, which refuses very long integers. Version 4 is every Python's since 3.4.
        parts = [marshal.dumps(part, 4) for part in (job, tests)]
        return b"".join(len(part).to_bytes(8, "big") + part for part in parts)


@dataclass(frozen=True)
class Run:
    """One process's end. An empty `outcome` is a clean one."""

    outcome: str
    detail: str = ""
    passed: int = 0
    output: str = ""
    # More about a failure, in whole sentences.
    explanation: str = ""


@dataclass(frozen=True)
class JobReport:
    """What came of a job: a run for each case that was reached, or one for all the assertions."""

    # How many tests there are; None if the program brought the sandbox down.
    total: int | None = None
    runs: Sequence[Run] = field(default_factory=list)
    bad_tests: str | None = None
    # Why the tests may be at fault. They are, if a job with no `code` gives a reason too.
    doubt: str | None = None
    # How the machine got in the way, if it did.
    disturbed: str | None = None
    # The assertions used up `tests_seconds`, and whether they had asked the program anything by then.
    overran: bool = False
    used_program: bool = False
    # The assertions failed, and perhaps only because the program's objects were in another process.
    relied_on_handles: bool = False


class Sandbox(ABC):
    """Runs jobs. Any number of threads may call `run` at once."""

    # Its name in the `sandbox` setting.
    kind: str

    def run(self, job: Job) -> JobReport:
        """Raises SandboxError if the machine disturbs every attempt."""
        for _ in range(ATTEMPTS):
            report = self._run_once(job)
            if report.disturbed is None:
                return report
        if report.runs and job.sends_signals:  # Killed every time, and able to do that itself.
            return replace(report, disturbed=None)
        raise SandboxError(f"{report.disturbed} (tried {ATTEMPTS} times)")

    @abstractmethod
    def _run_once(self, job: Job) -> JobReport: ...

    @abstractmethod
    def close(self) -> None:
        """End the programs that are running."""


def guest_arguments(parent_folder: str) -> list[str]:
    """Python's arguments to start the supervisor, whose package is in `parent_folder`."""
    start = f"import sys; sys.path[0] = {parent_folder!r}; from guest.supervisor import main; del sys.path[0]; main()"
    return ["-S", "-c", start]


def read_report(output: str, errors: str, status: int) -> JobReport:
    """The report in a supervisor's output, or one that says how it ended without giving any."""
    _, started, report = output.partition("started\n")
    try:
        fields = json.loads(report)
    except ValueError:
        status = 128 - status if status > 128 else status  # That is how bubblewrap and shells pass on a signal.
        if not started or status >= 0:
            cause = errors.strip().rpartition("\n")[2][:300]
            return JobReport(disturbed=cause or f"the sandbox {describe_exit(status)}")
        # A response's source can crash Python's compiler, which runs in the supervisor.
        ending = f"the sandbox {describe_exit(status)}"
        return JobReport(runs=[Run("crash", ending)], disturbed=ending if is_outside_kill(status) else None)
    return JobReport(**{**fields, "runs": [Run(**run) for run in fields.get("runs", ())]})
