"""Reads one job, runs the response in confined children, and writes what happened as JSON.

The response never runs in this process, and cannot write to its output. `protocol.Job` describes a job. A program
starts as a copy of this process, so the tests are never read here: they wait on standard input for their own process.
"""

from __future__ import annotations

import contextlib
import gc
import marshal
import os
import signal
import sys
import warnings
from collections.abc import Callable

from . import processes, program
from .binaries import launch_cases
from .clock import CONTACTS, Clock, new_meter
from .confinement import Confinement, Limits
from .examiner import examine
from .harness import Program, lift_interpreter_limits, read_preamble
from .link import DirectLink, Link
from .notes import Notes, read_notes
from .packages import add_packages
from .quick_json import dumps
from .watch import StarvedError, Watch

_FAULTS = ("memory_limit", "wrong_answer", "exception", "early_exit", "crash", "ended")
# What a shell or a compiler prints when one of its children is killed.
_SIGNS_OF_A_KILL = ("Killed", "Terminated", "SIGKILL", "SIGTERM", "signal: killed", "signal 9")
_MOST_CASES_A_LAUNCHER = 1000
_COMPILER_LIMITS = Limits(memory_bytes=2 << 30, file_bytes=1 << 28, processes=256, address_bytes=0, data_bytes=0)


def main() -> None:
    add_packages()
    job = _read_part()
    print("started", flush=True)
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        if job["preparation"]:
            exec(job["preparation"], program.new_module("prepared"))
        job["preamble"] = read_preamble(job["preamble"])
        response = None
        if job["code"] is not None and not job["commands"]:
            response = Program(job["code"], job["preamble"], is_script=bool(job["inputs"]) and not job["function"])
    supervisor = Supervisor(job, response)
    try:
        report = supervisor.run_cases() if job["inputs"] else supervisor.run_assertions()
        report["disturbed"] = supervisor.kill
    except StarvedError as error:
        report = {"disturbed": str(error)}
    finally:
        processes.end_descendants()
    print(dumps(report), flush=True)
    os._exit(0)


def _read_part() -> dict:
    """Exactly one part of the job, with nothing read ahead."""

    def read(size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            data += os.read(0, min(size - len(data), 1 << 20)) or sys.exit("the job is cut short")
        return data

    return marshal.loads(read(int.from_bytes(read(8), "big")))


class Supervisor:
    """Runs one job. `response` is None for a program in another language, or for the program that does nothing."""

    def __init__(self, job: dict, response: Program | None) -> None:
        self._job, self._response = job, response
        self._output_left = job["output_bytes"]
        self._confinement = Confinement(job)
        self._watch = Watch(job)
        self._limits = _limits_of(job)
        # How a process was killed, if we did not kill it and it did not crash.
        self.kill: str | None = None
        gc.freeze()  # A child's collections would copy every page.
        processes.adopt_orphans()
        processes.allow_inspection(False)
        lift_interpreter_limits(stack_bytes=(256 if job["commands"] else 120) << 20)
        sys.argv[:] = ["solution.py"]

    def run_assertions(self) -> dict:
        job = self._job
        streams = _new_streams()
        requests, replies = os.pipe(), os.pipe()
        program_meter = new_meter()

        def answer(_: Notes) -> None:
            _close(requests[1], replies[0])
            program.answer_tests(self._response, Link(requests[0], replies[1], program_meter, guarded=False))

        child = 0 if job["in_one_process"] else self._confinement.start(answer, streams, self._limits)
        _close(requests[0], replies[1])
        # Made only now, so that the program does not have them.
        verdicts, tests_meter = processes.memory_file(), new_meter()
        tests = {"preamble": job["preamble"]}

        def run_tests(notes: Notes) -> None:
            if job["in_one_process"]:
                link: Link = DirectLink()
                program.offer_operations(self._response, link)
            else:
                link = Link(replies[0], requests[1], tests_meter, guarded=True)
            examine(tests, job["keep_going"], link, notes)

        self._watch.examiner = examiner = self._confinement.start(
            run_tests, [*streams[:3], verdicts], self._limits, lambda: tests.update(_read_part())
        )
        _close(requests[1], replies[0])
        clock = Clock(job["sends_signals"])
        clock.add_tests(examiner, program_meter, tests_meter)
        statuses, breach = self._watch.wait(examiner, self._limits, clock, self._tests_overtime(clock, verdicts), child)
        notes = read_notes(_read_and_close(verdicts))
        last = dict(notes)
        if "bad_tests" in last:
            return {"bad_tests": last["bad_tests"]}
        if "ended" in last and child not in statuses and not breach:  # Its pipes close just before it ends.
            statuses.update(self._wait(child, self._limits, 1)[0])
        _, _, own_notes, breach = self._finish(streams, statuses, breach)
        overran = breach == "overran"
        outcome, detail = ("timeout" if overran else breach, "") if breach else _first_fault(notes)
        if outcome == "ended":
            outcome, detail = _outcome(statuses.get(child, 0), own_notes)
            outcome, detail = outcome or "early_exit", detail or "exited with status 0 before the tests ended"
        elif not outcome and "finished" not in last:
            outcome, detail = "crash", f"the tests' process {processes.describe_exit(statuses[examiner])}"
        run = {"outcome": outcome, "detail": detail, "passed": sum(kind == "passed" for kind, _ in notes)}
        doubts = [text for kind, text in notes if kind == "doubt"]
        return {
            "total": int(last.get("total", 0)) or None,
            "runs": [{**run, "explanation": last.get("explanation", "")}],
            "doubt": doubts[0] if doubts else None,
            "overran": overran,
            "used_program": bool(tests_meter[CONTACTS]),
            "relied_on_handles": "relied_on_handles" in last,
        }

    def run_cases(self) -> dict:
        job = self._job
        report: dict = {"total": len(job["inputs"]), "runs": []}
        if job["commands"] and (failure := self._compile()):
            return {**report, "runs": [failure]}
        seconds_left = job["total_seconds"]
        while (case := len(report["runs"])) < len(job["inputs"]):
            runs, seconds = self._run_from(case, min(job["timeout"], seconds_left) + job["start_seconds"])
            report["runs"] += runs
            run = runs[-1]
            seconds_left -= min(max(0, seconds - job["start_seconds"]), job["timeout"])
            out_of_time = run["outcome"] == "timeout" and (seconds_left < 1e-9 or not job["per_case"])
            if out_of_time or run["outcome"] == "output_limit" or (run["outcome"] and not job["keep_going"]):
                break
            if self.kill and not job["sends_signals"]:
                break
        return report

    def _tests_overtime(self, clock: Clock, verdicts: int) -> Callable[[], str]:
        """The time for one test starts again whenever the tests write a verdict."""
        job = self._job
        written, test_started = 0, 0.0

        def overtime() -> str:
            nonlocal written, test_started
            if job["per_case"] and (size := os.fstat(verdicts).st_size) > written:
                written, test_started = size, clock.program_seconds
            if clock.program_seconds > min(test_started + job["timeout"], job["total_seconds"]):
                return "timeout"
            return "overran" if clock.tests_seconds > job["tests_seconds"] else ""

        return overtime

    def _compile(self) -> dict | None:
        """Write the source file and build it. Gives the run that stands for a failure."""
        commands = self._job["commands"]
        with open(commands["file"], "w", encoding="utf-8", errors="replace") as source:
            source.write(self._job["code"] + "\n")
            os.fchmod(source.fileno(), 0o644)
        if not commands["compile"]:
            return None
        streams = _new_streams()
        child = self._confinement.start(lambda _: self._execute(commands["compile"]), streams, _COMPILER_LIMITS)
        statuses, breach, _ = self._wait(child, _COMPILER_LIMITS, self._job["compile_seconds"])
        output, errors, notes, _ = self._finish(streams, statuses, breach)
        self._output_left = self._job["output_bytes"]
        if not breach and statuses[child] == 0:
            _make_executable(commands["run"][0])
            return None
        lines = (errors or output).splitlines()
        first_error = next((line for line in lines if "error" in line.lower()), "\n".join(lines[:3]))
        detail = f"the compiler hit its {breach}" if breach else first_error or _outcome(statuses[child], notes)[1]
        return {"outcome": "compile_error", "detail": detail[:400]}

    def _run_from(self, case: int, seconds: float) -> tuple[list[dict], float]:
        """The run of this case, or for a binary those of several, and the time that the last one took."""
        job = self._job
        given, function = job["inputs"][case], job["function"]
        streams = _new_streams()
        if isinstance(given, str):
            with open(streams[0], "wb", closefd=False) as standard_input:
                standard_input.write(given.encode(errors="replace"))
            os.lseek(streams[0], 0, os.SEEK_SET)
        is_binary = bool(job["commands"]) and job["commands"]["run"][0].startswith("./")
        limits = self._limits._replace(processes=self._limits.processes + is_binary)
        meter = new_meter() if is_binary else None

        def body(notes: Notes) -> None:
            if meter is not None:
                self._prepare_to_execute()
                later = job["inputs"][case + 1 : case + _MOST_CASES_A_LAUNCHER]
                launch_cases(job["commands"]["run"], later, job["start_seconds"], self._output_left, meter, notes)
            elif self._response is None:
                self._execute(job["commands"]["run"])
            elif isinstance(given, str):
                program.run_script(self._response)
            else:
                program.run_call(self._response, function, given, notes)

        child = self._confinement.start(body, streams, limits)
        statuses, breach, seconds = self._wait(child, limits, seconds, meter)
        output, errors, notes, breach = self._finish(streams, statuses, breach)
        earlier = [{"outcome": "", "output": text} for kind, text in notes if is_binary and kind == "output"]
        self._output_left -= sum(len(run["output"]) for run in earlier)
        outcome, detail = (breach, "") if breach else _outcome(statuses[child], notes)
        if function:
            output = dict(notes).get("returned", "")
            self._output_left -= len(output)
            if self._output_left < 0:
                outcome, detail, output = "output_limit", "", ""
            elif not output and not outcome:
                outcome, detail = "early_exit", "exited with status 0 before it returned"
        explanation = f"Its standard error began {errors[:300]!r}." if outcome and errors else ""
        return [*earlier, {"outcome": outcome, "detail": detail, "output": output, "explanation": explanation}], seconds

    def _execute(self, command: list[str]) -> None:
        self._prepare_to_execute()
        os.execvp(command[0], command)

    def _prepare_to_execute(self) -> None:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it.
        os.environ.update(self._job["commands"]["environment"])

    def _wait(
        self, child: int, limits: Limits, seconds: float, meter: memoryview | None = None
    ) -> tuple[dict[int, int], str, float]:
        """The exit statuses, the limit that was breached, and the time taken. `meter` is a launcher's."""
        clock = Clock(self._job["sends_signals"])

        def taken() -> float:
            return clock.program_seconds - (meter[0] if meter else 0)

        statuses, breach = self._watch.wait(child, limits, clock, lambda: "timeout" if taken() > seconds else "")
        return statuses, breach, taken()

    def _finish(self, streams: list[int], statuses: dict[int, int], breach: str) -> tuple[str, str, list, str]:
        """End what is left, and give the program's output, its errors, its notes, and the limit that it breached."""
        processes.end_descendants()
        self._confinement.raise_if_failed()
        os.close(streams[0])
        output, errors, noted = (_read_and_close(stream) for stream in streams[1:])
        self._output_left -= len(output) + len(errors)
        if -signal.SIGXFSZ in statuses.values() or self._output_left < 0:
            breach = "output_limit"
        error_text = errors.decode(errors="replace")
        for status in filter(processes.is_outside_kill, statuses.values()):
            self.kill = f"the program {processes.describe_exit(status)}"
        if self._job["commands"] and any(sign in error_text for sign in _SIGNS_OF_A_KILL):
            self.kill = "a process that the program or its compiler started was killed"
        return output.decode(errors="replace"), error_text, read_notes(noted), breach


def _limits_of(job: dict) -> Limits:
    limits = Limits(job["memory_bytes"], job["output_bytes"], job["processes"], address_bytes=0, data_bytes=0)
    if not job["commands"]:
        return limits._replace(address_bytes=processes.own_memory()[0] + job["memory_bytes"])
    # Java, Node and Go reserve far more addresses than they use, and each thread's stack counts as data.
    return limits._replace(data_bytes=job["memory_bytes"] + (4 << 30))


def _make_executable(path: str) -> None:
    """Under Landlock, a linker that runs as our own user may change no file's mode."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as binary:
        os.fchmod(binary.fileno(), 0o755)


def _first_fault(notes: list[tuple[str, str]]) -> tuple[str, str]:
    return next((note for note in notes if note[0] in _FAULTS), ("", ""))


def _outcome(status: int, notes: list[tuple[str, str]]) -> tuple[str, str]:
    """What went wrong in a program's process, if anything did."""
    for kind, text in notes:
        if kind in ("memory_limit", "exception"):
            return kind, text[:400]
    if status:
        return "crash" if status < 0 else "early_exit", processes.describe_exit(status)
    return "", ""


def _new_streams() -> list[int]:
    """A child's input, output, errors and notes. Unlike pipes, files need no draining, and the kernel caps them."""
    return [processes.memory_file() for _ in range(4)]


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _read_and_close(descriptor: int) -> bytes:
    with open(descriptor, "rb") as file:
        file.seek(0)
        return file.read()
