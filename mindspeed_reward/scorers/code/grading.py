"""From a response and its row's tests to a score."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from mindspeed_reward.runtime.sandbox.protocol import Job, JobReport, Sandbox, SandboxError
from mindspeed_reward.scorers.code.blocks import find_program, find_starter, find_whole_program, other_language
from mindspeed_reward.scorers.code.cases import Tests, read_tests
from mindspeed_reward.scorers.code.checker import Checker
from mindspeed_reward.scorers.code.languages import PYTHON, Language, find_language, is_asked_for
from mindspeed_reward.scorers.code.reports import score_report
from mindspeed_reward.scorers.code.toolchains import Toolchains, install_hint
from mindspeed_reward.scorers.columns import bad_column
from mindspeed_reward.types import Score

# A program that looks for the tests' variables finds them only in the tests' own process.
_PRIES = re.compile(r"\b(?:_getframe|currentframe|f_back|f_globals|f_locals|__globals__|get_objects|get_referrers)\b")


@dataclass(frozen=True)
class Submission:
    """A response, with the values of its row's columns."""

    prompt: str
    # What follows the thinking.
    response: str
    tests: Any
    # The row's values for `cases.COMPANION_COLUMNS`.
    companions: Mapping[str, Any]
    language: Any = None
    checker: Any = None


class Grader:
    """Scores submissions. `limits` is a job with no program and no tests; its `keep_going` gives partial credit."""

    def __init__(self, sandbox: Sandbox, limits: Job, tests_column: str, checker_column: str | None) -> None:
        self._sandbox = sandbox
        self._limits = limits
        self._tests_column = tests_column
        self._checker_column = checker_column or ""
        self._checker = Checker(sandbox, limits)
        self._toolchains = Toolchains()
        self._fault_of_tests = lru_cache(256)(self._try_with_no_program)
        self._prove_toolchain = lru_cache(None)(self._run_trial_program)

    def __call__(self, submission: Submission) -> Score:
        checker = submission.checker if submission.checker == submission.checker else None  # A data frame's NaN.
        try:
            tests = read_tests(submission.tests, submission.companions, submission.prompt, has_checker=bool(checker))
        except ValueError as error:
            return bad_column(self._tests_column, error)
        if checker and (tests.assertions or not isinstance(checker, str)):
            return bad_column(self._checker_column, "must hold Python text, and the tests must be inputs and outputs")
        try:
            named = find_language(submission.language) or find_language(tests.language)
        except ValueError as error:
            return Score(error=str(error))
        language = named or PYTHON
        if language is not PYTHON and (tests.assertions or tests.function):
            return bad_column(self._tests_column, f"must hold standard input and output to test {language.name}")
        try:
            if tests.assertions:
                score = self._run_assertions(submission, tests)
            else:
                score = self._run_cases(submission, tests, language, checker)
        except SandboxError as error:
            return Score(error=f"the sandbox failed: {error}")
        return _noting_other_language(score, submission, named) if score.value == 0 else score

    def close(self) -> None:
        self._sandbox.close()
        self._toolchains.close()

    def _run_assertions(self, submission: Submission, tests: Tests) -> Score:
        job = self._python_job(submission, tests)
        report = self._sandbox.run(job) if job.code else None
        fault = report and report.bad_tests
        if report is None or report.doubt is not None or (report.overran and not report.used_program):
            fault = self._fault_of_tests(replace(job, code=None, keep_going=True))
        if report and not fault:
            fault = self._fault_of_harness(job, report)
        if fault:
            return Score(error=f"the tests in the column {self._tests_column!r} cannot be used: {fault}")
        return score_report(report, tests, set(), job) if report else _no_code(PYTHON)

    def _run_cases(self, submission: Submission, tests: Tests, language: Language, checker: str | None) -> Score:
        if language is PYTHON:
            job = self._python_job(submission, tests)
        else:
            code = find_whole_program(submission.response, language)
            job = replace(self._job_in(language, code), inputs=tests.inputs)
        if not job.code:
            return _no_code(language)
        report = self._sandbox.run(job)
        outputs = {case: run.output for case, run in enumerate(report.runs) if not run.outcome}
        if not outputs and language is not PYTHON:
            self._prove_toolchain(language)
        if not checker:
            return score_report(report, tests, {case for case in outputs if tests.accepts(case, outputs[case])}, job)
        try:
            return score_report(report, tests, self._checker.accepted_cases(checker, tests, outputs), job)
        except ValueError as error:
            return bad_column(self._checker_column, f"has a checker that {error}")

    def _python_job(self, submission: Submission, tests: Tests) -> Job:
        starter = find_starter(submission.prompt)
        names = "\n".join([*tests.assertions, f"{tests.function} Solution" if tests.function else ""]).strip()
        code = find_program(submission.response, names or None, starter)
        return replace(
            self._limits,
            code=code if code.strip() else "",
            assertions=tuple(tests.assertions),
            inputs=tests.inputs,
            function=tests.function,
            preamble=starter,
        )

    def _job_in(self, language: Language, code: str) -> Job:
        assert language.commands
        commands = language.commands(code, self._limits.memory_bytes >> 20)
        if self._sandbox.kind != "e2b":  # Its machines have their own toolchains.
            commands = self._toolchains.find(language).added_to(commands)
        processes = self._limits.processes + language.runtime_threads
        return replace(
            self._limits, code=code, commands=commands, processes=processes, start_seconds=language.start_seconds
        )

    def _run_trial_program(self, language: Language) -> None:
        """Raises SandboxError if a program that is known to be right fails too."""
        (run,) = self._sandbox.run(replace(self._job_in(language, language.trial), inputs=[""], timeout=30)).runs
        if run.outcome or run.output.strip() != "1":
            cause = " ".join(filter(None, (run.outcome, run.detail, run.explanation)))
            raise SandboxError(f"it cannot run a trial {language.name} program ({cause}). {install_hint(language)}")

    def _try_with_no_program(self, job: Job) -> str | None:
        """No response has a say in this, so none can turn its 0 into a failed row."""
        report = self._sandbox.run(job)
        if report.overran and not report.used_program:
            return f"they run for over {job.tests_seconds:g} s before they use the program"
        return report.bad_tests or report.doubt

    def _fault_of_harness(self, job: Job, report: JobReport) -> str | None:
        """Whether the program failed only because we keep it apart from its tests.

        It could cheat in their process, so a pass there is not paid. It only shows that a 0 would not be sure either.
        """
        if not (report.relied_on_handles or report.overran) or _PRIES.search(job.code or ""):
            return None
        together = self._sandbox.run(replace(job, in_one_process=True, tests_seconds=job.total_seconds))
        if not together.runs or together.runs[0].outcome:
            return None
        cause = f"they run for over {job.tests_seconds:g} s" if report.overran else report.runs[0].detail
        return f"they pass only in the program's own process, where it could cheat. Apart from it: {cause}"


def _no_code(language: Language) -> Score:
    return Score(0.0, extras={"outcome": "no_code"}, reason=f"The response has no {language.name} code.")


def _noting_other_language(zero: Score, submission: Submission, named: Language | None) -> Score:
    """A 0 for a program in the language that its prompt asked for would be the config's fault, so that row fails.

    `named` is the language that the config or the row gave, if either did.
    """
    other = other_language(submission.response, named or PYTHON)
    if other is None:
        return zero
    if named is None and is_asked_for(other, submission.prompt):
        return Score(error=f"the prompt asks for {other.name}. Set the scorer's `language`, or add that column")
    return replace(zero, reason=f"{zero.reason} It has a {other.name} block, which `language: {other.name}` would run.")
