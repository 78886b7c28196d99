"""Runs a response's Python against the row's tests, in a sandbox."""

from functools import partial
from typing import ClassVar, Literal, TypeAlias

from pydantic import Field, model_validator

from mindspeed_reward.messages import text_of
from mindspeed_reward.runtime.pool import Pool, Stopped, has_cluster, open_pool
from mindspeed_reward.runtime.sandbox.e2b import E2BSandbox
from mindspeed_reward.runtime.sandbox.local import open_local_sandbox
from mindspeed_reward.runtime.sandbox.protocol import Job
from mindspeed_reward.runtime.threads import Threads, default_workers
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.code.cases import COMPANION_COLUMNS
from mindspeed_reward.scorers.code.grading import Grader, Submission
from mindspeed_reward.types import Score

_NAME = "The code scorer"
_REMOTE_WORKERS = 16
# A sandbox keeps its own time, which depends on the row. A pool's limit only has to be longer.
_POOL_SECONDS = 1e6


class CodeSettings(Scorer.Settings):
    free_keys: ClassVar[frozenset[str]] = Scorer.Settings.free_keys | {"run_in"}

    type: str = "code"
    # The column with the tests: assertions, or input and output cases.
    tests: str = "tests"
    credit: Literal["all", "share"] = "all"
    # `auto` is bubblewrap, or `process` with a warning where bubblewrap cannot start.
    sandbox: Literal["auto", "bubblewrap", "process", "e2b"] = "auto"
    timeout: float = Field(default=10, gt=0)
    # Seconds for each case or test, in place of `timeout`.
    case_timeout: float | None = Field(default=None, gt=0)
    memory_mb: int = Field(default=1024, ge=64)
    # Processes and threads that one program may have at once.
    max_processes: int = Field(default=16, ge=1)
    max_output_mb: float = Field(default=16, gt=0)
    run_in: Literal["processes", "ray"] = "processes"
    # Programs at once on a machine; None is one a core, up to 16, or 16 on E2B.
    workers: int | None = Field(default=None, ge=1)
    e2b_template: str | None = None

    @model_validator(mode="after")
    def _one_place(self) -> "CodeSettings":
        if self.sandbox == "e2b" and self.run_in == "ray":
            raise ValueError("`sandbox: e2b` runs programs on E2B's machines, so remove `run_in: ray`")
        return self


class CodeScorer(Scorer):
    Settings: TypeAlias = CodeSettings
    is_check = True
    applies_timeout = True
    runs_responses = True

    def __init__(self, settings: CodeSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.tests,)
        self._place: Pool | _Here
        if settings.run_in == "ray" and has_cluster(_NAME):
            self._place = open_pool(_NAME, partial(open_grader, settings), settings.workers, run_in="ray")
        else:
            self._place = _Here(settings)

    async def score(self, sample: Sample) -> Score:
        text = sample.last_turn
        if text is None:
            return NO_TEXT
        prompt = text_of(sample.prompt_messages[-1]) if sample.prompt_messages else ""
        companions = {name: sample.columns.get(name) for name in COMPANION_COLUMNS}
        submission = Submission(prompt, text, sample.columns.get(self.settings.tests), companions)
        score = await self._place.run(submission, _POOL_SECONDS)
        return Score(error=f"the sandbox failed: {score.reason}") if isinstance(score, Stopped) else score

    def close(self) -> None:
        self._place.close()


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
    return Grader(sandbox, limits, settings.tests)


class _Here:
    """A sandbox is a process already, so on this machine threads do a pool's work."""

    def __init__(self, settings: CodeSettings) -> None:
        self._grader = open_grader(settings)
        workers = settings.workers or (_REMOTE_WORKERS if settings.sandbox == "e2b" else default_workers())
        self._threads = Threads(_NAME, workers)

    async def run(self, submission: Submission, _: float) -> Score:
        return await self._threads.run(self._grader, submission)

    def close(self) -> None:
        self._grader.close()
        self._threads.close(wait_seconds=10)
