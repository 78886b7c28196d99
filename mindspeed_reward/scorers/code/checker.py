"""Running a row's own `check(input, expected, output)`, for tasks that have several right outputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mindspeed_reward.runtime.sandbox.protocol import Job, Run, Sandbox
from mindspeed_reward.scorers.code.cases import Tests
from mindspeed_reward.scorers.code.outputs import read_json

_SECONDS_A_CASE = 30
_VERDICTS = {"true": True, "1": True, "false": False, "0": False}


class Checker:
    """Runs checkers in a sandbox of their own, which the response never enters."""

    def __init__(self, sandbox: Sandbox, limits: Job) -> None:
        self._sandbox = sandbox
        self._limits = replace(limits, function="check", timeout=_SECONDS_A_CASE, per_case=True, keep_going=True)

    def accepted_cases(self, source: str, tests: Tests, outputs: dict[int, str]) -> set[int]:
        """The cases whose outputs it accepts. Raises ValueError, with the end of a sentence, if it is at fault."""
        if not outputs:
            return set()
        calls = [[tests.inputs[case], tests.outputs[case], _as_given(text, tests)] for case, text in outputs.items()]
        verdicts = dict(zip(outputs, map(_verdict, self._run(source, calls)), strict=True))
        # A checker may well raise on a malformed output. It is at fault only if it does so on the expected one too.
        unjudged = [case for case, verdict in verdicts.items() if verdict is None]
        controls = [[tests.inputs[case], tests.outputs[case], tests.outputs[case]] for case in unjudged]
        for case, run in zip(unjudged, self._run(source, controls), strict=True):
            if _verdict(run) is None:
                cause = f"{run.outcome}: {run.detail}".rstrip(": ") if run.outcome else f"it returned {run.output[:50]}"
                raise ValueError(f"gives neither True nor False for the expected output of case {case + 1} ({cause})")
        return {case for case, verdict in verdicts.items() if verdict}

    def _run(self, source: str, calls: Sequence[list[Any]]) -> list[Run]:
        runs: list[Run] = []
        while len(runs) < len(calls):  # A job ends early at its limit on output.
            runs += self._sandbox.run(replace(self._limits, code=source, inputs=calls[len(runs) :])).runs
        return runs


def _verdict(run: Run) -> bool | None:
    return None if run.outcome else _VERDICTS.get(run.output)


def _as_given(output: str, tests: Tests) -> Any:
    """What a program printed, or the value that a function returned."""
    try:
        return output if tests.function is None else read_json(output)
    except (ValueError, RecursionError):
        return output
