"""The `code` scorer: it runs a response's program against the row's tests, in a sandbox."""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal, TypeAlias

from pydantic import Field, field_validator, model_validator

from mindspeed_reward.messages import text_of
from mindspeed_reward.runtime.pool import Pool, Stopped, has_cluster, open_pool
from mindspeed_reward.runtime.sandbox.e2b import E2BSandbox
from mindspeed_reward.runtime.sandbox.local import open_local_sandbox
from mindspeed_reward.runtime.sandbox.protocol import Job
from mindspeed_reward.runtime.threads import Threads, default_workers
from mindspeed_reward.sample import CUT_OFF_REASON, Sample
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.code.cases import COMPANION_COLUMNS
from mindspeed_reward.scorers.code.grading import Grader, Submission
from mindspeed_reward.scorers.code.languages import LANGUAGES
from mindspeed_reward.types import Score

_NAME = "The code scorer"
_REMOTE_WORKERS = 16
# A sandbox keeps its own time, which depends on the row. A pool's limit only has to be longer.
_POOL_SECONDS = 1e6


class CodeSettings(Scorer.Settings):
    free_keys: ClassVar[frozenset[str]] = Scorer.Settings.free_keys | {"run_in"}

    type: str = "code"
    # The column that has the tests: Python assertions, or cases with an input and an output.
    tests: str = "tests"
    # The language of the programs. By default the row's `language` column names it, and without one it is Python.
    language: Literal["python", "c", "cpp", "java", "javascript", "go", "rust", "bash"] | None = None
    # For tasks with several right outputs, the column that has Python defining `check(input, expected, output)`.
    checker: str | None = None
    # With `all`, a program scores 1 only if it passes every test. With `share`, it scores the share that it passes.
    credit: Literal["all", "share"] = "all"
    # How programs are isolated. `auto` takes bubblewrap, or else Landlock, and refuses to start if neither works.
    # `process` leaves your files and the network within a program's reach.
    sandbox: Literal["auto", "bubblewrap", "landlock", "process", "e2b"] = "auto"
    # The seconds for which a program may compute or sleep, over all of its tests.
    timeout: float = Field(default=10, gt=0)
    # The seconds allowed for each case or test. It replaces `timeout`.
    case_timeout: float | None = Field(default=None, gt=0)
    # The memory that a program's processes and files may take in all.
    memory_mb: int = Field(default=1024, ge=64)
    # How many processes and threads a program may have at once.
    max_processes: int = Field(default=16, ge=1)
    # How much a program may print over all of its tests, and how large each of its files may be.
    max_output_mb: float = Field(default=16, gt=0)
    # With `ray`, programs run on every node of the Ray cluster.
    run_in: Literal["processes", "ray"] = "processes"
    # How many programs run at once on a machine. The default is one a core, up to 16, or 16 on E2B.
    workers: int | None = Field(default=None, ge=1)
    # The E2B template that machines start from. The default is E2B's own.
    e2b_template: str | None = None

    @field_validator("language", mode="before")
    @classmethod
    def _usual_name(cls, name: object) -> object:
        return next((language.name for language in LANGUAGES if language.is_called(str(name))), name)

    @model_validator(mode="after")
    def _one_place(self) -> "CodeSettings":
        if self.sandbox == "e2b" and self.run_in == "ray":
            raise ValueError("`sandbox: e2b` runs programs on E2B's machines, so remove `run_in: ray`")
        return self


class CodeScorer(Scorer):
    """Scores a response by the tests that its program passes."""

    Settings: TypeAlias = CodeSettings
    is_check = True
    applies_timeout = True
    runs_responses = True

    def __init__(self, settings: CodeSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.tests, settings.checker) if settings.checker else (settings.tests,)
        self._graders: Pool | _GraderThreads
        if settings.run_in == "ray" and has_cluster(_NAME):
            self._graders = open_pool(_NAME, partial(open_grader, settings), settings.workers, run_in="ray")
        else:
            self._graders = _GraderThreads(settings)

    async def score(self, sample: Sample) -> Score:
        answer, settings, columns = sample.final_answer, self.settings, sample.columns
        if answer is None:
            return NO_TEXT
        submission = Submission(
            prompt=text_of(sample.prompt_messages[-1]) if sample.prompt_messages else "",
            response=_with_indentation(answer.text, sample.response_text or ""),
            tests=columns.get(settings.tests),
            companions={name: columns.get(name) for name in COMPANION_COLUMNS},
            language=settings.language or columns.get("language"),
            checker=columns.get(settings.checker) if settings.checker else None,
        )
        score = await self._graders.run(submission, _POOL_SECONDS)
        if isinstance(score, Stopped):
            return Score(error=f"the sandbox failed: {score.reason}")
        return replace(score, reason=CUT_OFF_REASON) if answer.cut_off else score

    def close(self) -> None:
        self._graders.close()


def _with_indentation(answer: str, turn: str) -> str:
    """The answer with its first line's indentation, which a function's body needs."""
    start = turn.rfind(answer)
    indentation = turn[:start].rpartition("\n")[2]
    return indentation + answer if start > 0 and indentation.isspace() else answer


def open_grader(settings: CodeSettings) -> Grader:
    limits = Job(
        None,
        timeout=settings.case_timeout or settings.timeout,
        memory_bytes=settings.memory_mb << 20,
        output_bytes=int(settings.max_output_mb * 2**20),
        processes=settings.max_processes,
        keep_going=settings.credit == "share",
        per_case=settings.case_timeout is not None,
    )
    remote = settings.sandbox == "e2b"
    sandbox = E2BSandbox(settings.e2b_template) if remote else open_local_sandbox(settings.sandbox)
    return Grader(sandbox, limits, settings.tests, settings.checker)


class _GraderThreads:
    """Runs a grader on threads. A sandbox is a process already, so on this machine no pool is needed."""

    def __init__(self, settings: CodeSettings) -> None:
        self._grader = open_grader(settings)
        workers = settings.workers or (_REMOTE_WORKERS if settings.sandbox == "e2b" else default_workers())
        self._threads = Threads(_NAME, workers)

    async def run(self, submission: Submission, _: float) -> Score:
        return await self._threads.run(self._grader, submission)

    def close(self) -> None:
        self._grader.close()
        self._threads.close(wait_seconds=10)
