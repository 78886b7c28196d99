"""Turning a sandbox's report into a score and its reason."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from mindspeed_reward.runtime.sandbox.protocol import Job, JobReport, Run
from mindspeed_reward.scorers.code.cases import Tests
from mindspeed_reward.types import Score

_BREACHES = ("memory_limit", "process_limit", "output_limit")
_SHOWN_CHARACTERS = 200
_WHAT_HAPPENED = {
    "compile_error": "The program does not compile",
    "crash": "The program crashed",
    "early_exit": "The program ended early",
    "exception": "An exception was raised",
    "memory_limit": "The program used more than `memory_mb`",
    "output_limit": "The program wrote more than `max_output_mb`",
    "process_limit": "The program had more than `max_processes` processes and threads",
    "timeout": "The program ran out of time",
    "wrong_answer": "A test failed",
}


class _Failure(NamedTuple):
    outcome: str
    detail: str
    run: Run
    # None for assertions, and for a program that never ran.
    case: int | None = None


def score_report(report: JobReport, tests: Tests, accepted: set[int], job: Job) -> Score:
    """`accepted` has the numbers of the cases whose outputs are right."""
    passed = len(accepted) + sum(run.passed for run in report.runs)
    failures = list(_failures(report, tests, accepted))
    if not failures:
        extras: dict[str, Any] = {"outcome": "passed", "passed": passed, "total": report.total}
        return Score(float(passed == report.total), extras=extras, reason=f"Tests passed: {passed} of {report.total}.")
    failure = next((failure for failure in failures if failure.outcome in _BREACHES), failures[0])
    extras = {"outcome": failure.outcome, "passed": passed, "total": report.total}
    if failure.detail:
        extras["detail"] = failure.detail
    # Full marks are for a clean run alone.
    total = report.total or 0
    has_share = job.keep_going and failure.outcome not in _BREACHES and passed < total
    until = "" if job.keep_going or total == 1 else " before the first failure"
    count = f"Tests passed{until}: {passed} of {total}." if total else ""
    reason = " ".join(filter(None, [count, *_explain(failure, tests)]))
    return Score(passed / total if has_share else 0.0, extras=extras, reason=reason)


def _failures(report: JobReport, tests: Tests, accepted: set[int]) -> Iterator[_Failure]:
    for case, run in enumerate(report.runs):
        if tests.assertions or run.outcome == "compile_error":
            if run.outcome:
                yield _Failure(run.outcome, run.detail, run)
        elif run.outcome:
            yield _Failure(run.outcome, f"case {case + 1}: {run.detail}".rstrip(": "), run, case)
        elif case not in accepted:
            yield _Failure("wrong_answer", f"case {case + 1} gave {run.output[:100]!r}", run, case)


def _explain(failure: _Failure, tests: Tests) -> Iterator[str]:
    run, case = failure.run, failure.case
    if case is not None:
        yield f"Case {case + 1} has the input {_shown(tests.inputs[case])} and expects {_shown(tests.outputs[case])}."
    if run.outcome:
        yield f"{_WHAT_HAPPENED[run.outcome]}: {run.detail}".rstrip(":. ") + "."
        yield run.explanation
    elif tests.function:
        yield f"The function returned {_cut(run.output)}."
    elif case is not None:
        yield f"The program printed {_shown(run.output)}."
        yield _first_difference(run.output, tests.outputs[case])


def _first_difference(output: str, expected: str) -> str:
    """For texts too long to show whole."""
    if max(len(output), len(expected)) <= _SHOWN_CHARACTERS:
        return ""
    ours, theirs = ([*text.strip().split("\n"), ""] for text in (output, expected))
    for number, (line, wanted) in enumerate(zip(ours, theirs, strict=False), 1):
        if line.split() != wanted.split():
            return f"Its line {number} is {_shown(line)}, where {_shown(wanted)} is expected."
    return ""


def _shown(value: Any) -> str:
    try:
        return _cut(repr(value[: _SHOWN_CHARACTERS + 1] if isinstance(value, str) else value))
    except ValueError:
        return "a value with a very long integer"


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
