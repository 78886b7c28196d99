"""Scores an answer with Reasoning Gym's own function for the row's task, in a sandbox, as it evaluates text."""

import asyncio
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import Field

from mindspeed_reward.errors import import_extra
from mindspeed_reward.messages import text_of
from mindspeed_reward.runtime.sandbox.local import open_local_sandbox
from mindspeed_reward.runtime.sandbox.protocol import Job, Run, SandboxError
from mindspeed_reward.runtime.threads import Threads, default_workers
from mindspeed_reward.sample import CUT_OFF_REASON, Sample
from mindspeed_reward.scorers.answers.boxes import last_boxes
from mindspeed_reward.scorers.answers.tags import tagged_answers
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column, structured
from mindspeed_reward.types import Score

# Rows that wait together share a sandbox, as importing the library takes as long as scoring a hundred of them.
_MOST_ROWS_A_SANDBOX = 256
_SHOWN_CHARACTERS = 200


class ReasoningGymSettings(Scorer.Settings):
    type: str = "reasoning_gym"
    # The column that has the entry's `answer`. Tasks with many right answers leave it empty.
    answer: str = "answer"
    # The column that has the entry's `metadata`, as an object or as JSON text. Its `source_dataset` names the task.
    metadata: str = "metadata"
    # The column that names the task, for rows whose metadata does not. They may then have no metadata at all.
    task: str | None = None
    # How the library is isolated, as for the `code` scorer.
    sandbox: Literal["auto", "bubblewrap", "landlock", "process"] = "auto"
    # The seconds for which the library may compute on one answer.
    timeout: float = Field(default=10, gt=0)
    # The memory that the library may take for one answer.
    memory_mb: int = Field(default=1024, ge=64)
    # How many sandboxes run at once. The default is one a core, up to 16.
    workers: int | None = Field(default=None, ge=1)


class _PendingAnswer(NamedTuple):
    """One answer to one of the library's entries, and where its score goes."""

    task: str
    answer: str
    entry: dict[str, Any]
    score: "asyncio.Future[Score]"


class ReasoningGymScorer(Scorer):
    """Gives the library's score, which is 1 for a right answer. Many tasks give partial credit."""

    Settings: TypeAlias = ReasoningGymSettings
    is_check = True
    applies_timeout = True
    runs_responses = True

    def __init__(self, settings: ReasoningGymSettings) -> None:
        super().__init__(settings)
        if find_spec("reasoning_gym") is None:  # It is slow to import, and only the sandbox needs it.
            import_extra("reasoning_gym", "reasoning-gym", "The reasoning_gym scorer")
        self.required_columns = (settings.task or settings.metadata,)
        self._limits = Job(
            "from prepared import score",
            timeout=settings.timeout,
            memory_bytes=settings.memory_mb << 20,
            output_bytes=64 << 20,
            processes=4,
            function="score",
            keep_going=True,
            per_case=True,
            preparation=Path(__file__).with_name("in_sandbox.py").read_text(encoding="utf-8"),
        )
        self._sandbox = open_local_sandbox(settings.sandbox)
        self._workers = settings.workers or default_workers()
        self._threads = Threads("The reasoning_gym scorer", self._workers)
        self._waiting: list[_PendingAnswer] = []
        self._batchers: set[asyncio.Task[None]] = set()

    async def score(self, sample: Sample) -> Score:
        final = sample.final_answer
        if final is None:
            return NO_TEXT
        try:
            task, entry = self._read_entry(sample)
        except ValueError as error:
            return bad_column(self.settings.metadata, error)
        answers = _answers_in(final.text)
        if final.cut_off or not answers[0]:
            reason = CUT_OFF_REASON if final.cut_off else "The response is empty."
            return Score(0.0, extras={"outcome": "no_answer"}, reason=reason)
        if len(answers) > 1:
            return Score(0.0, extras={"outcome": "several_answers"}, reason="The response offers several answers.")
        attempt = _PendingAnswer(task, answers[0], entry, asyncio.get_running_loop().create_future())
        self._waiting.append(attempt)
        if len(self._batchers) < min(self._workers, math.ceil(len(self._waiting) / _MOST_ROWS_A_SANDBOX)):
            self._batchers.add(asyncio.create_task(self._score_waiting()))
        return await attempt.score

    def close(self) -> None:
        self._sandbox.close()
        self._threads.close(wait_seconds=10)

    def _read_entry(self, sample: Sample) -> tuple[str, dict[str, Any]]:
        """The task and the library's entry. Raises ValueError, with the end of a sentence about the metadata."""
        metadata = structured(sample.columns.get(self.settings.metadata)) or {}
        if not isinstance(metadata, Mapping):
            raise ValueError("must hold the entry's metadata, as an object or as JSON text")
        task = sample.columns.get(self.settings.task) if self.settings.task else metadata.get("source_dataset")
        if not isinstance(task, str):
            raise ValueError("must have a `source_dataset` that names the task, unless the `task` column names it")
        gold = sample.columns.get(self.settings.answer)
        entry = {
            "question": text_of(sample.prompt_messages[-1]) if sample.prompt_messages else "",
            "answer": None if gold is None or gold != gold or gold == "" else str(gold),
            "metadata": _plain(metadata),
        }
        return task, entry

    async def _score_waiting(self) -> None:
        try:
            while self._waiting:
                batch = [attempt for attempt in self._waiting[:_MOST_ROWS_A_SANDBOX] if not attempt.score.done()]
                del self._waiting[:_MOST_ROWS_A_SANDBOX]
                try:
                    scores = await self._threads.run(self._score_batch, batch)
                except Exception as error:
                    scores = [Score(error=f"the sandbox failed: {error}")] * len(batch)
                for attempt, score in zip(batch, scores, strict=True):
                    if not attempt.score.done():
                        attempt.score.set_result(score)
        finally:
            self._batchers.discard(asyncio.current_task())  # type: ignore[arg-type]

    def _score_batch(self, batch: list[_PendingAnswer]) -> list[Score]:
        """Each entry's gold is scored too. If it does not earn 1, the entry is damaged and a 0 means nothing."""
        if not batch:
            return []
        calls: dict[str, list[Any]] = {}

        def planned(attempt: _PendingAnswer, answer: str) -> str:
            call = [attempt.task, answer, attempt.entry]
            calls[key := repr(call)] = call
            return key

        keys = [(planned(one, one.answer), planned(one, one.entry["answer"] or one.answer)) for one in batch]
        preparation = f"{self._limits.preparation}\nprepare({sorted({attempt.task for attempt in batch})!r})"
        report = self._sandbox.run(replace(self._limits, inputs=list(calls.values()), preparation=preparation))
        if len(report.runs) != len(calls):
            raise SandboxError(f"it ended early: {report.runs[-1].outcome} {report.runs[-1].detail}")
        runs = dict(zip(calls, report.runs, strict=True))
        return [_score(attempt, runs[own], runs[gold]) for attempt, (own, gold) in zip(batch, keys, strict=True)]


def _answers_in(text: str) -> list[str]:
    """What the response offers in tags, or else in boxes, or else all of it."""
    if tagged := tagged_answers(text):
        return tagged
    boxes = last_boxes(text)
    return boxes.contents if boxes and boxes.contents else [text]


def _score(attempt: _PendingAnswer, run: Run, gold_run: Run) -> Score:
    task, gold, answer = attempt.task, attempt.entry["answer"], attempt.answer[:_SHOWN_CHARACTERS]
    value, gold_value = (None if one.outcome else json.loads(one.output) for one in (run, gold_run))
    for result in (gold_value, value):
        if isinstance(result, str):
            return Score(error=result)
    if gold is not None and gold_value != 1:
        return Score(
            error=f"the task {task} gives the row's own answer {gold_run.outcome or gold_value}, not 1. "
            "Keep the entry's answer and metadata as the library made them"
        )
    if value is None or not math.isfinite(value):
        outcome = run.outcome or "crash"
        reason = f"Reasoning Gym's {task} task could not score the answer {answer!r}: {outcome}."
        return Score(0.0, extras={"answer": answer, "outcome": outcome}, reason=reason)
    reason = f"Reasoning Gym's {task} task gives {value:g} to the answer {answer!r}."
    own = f" The entry's own answer is {gold[:_SHOWN_CHARACTERS]!r}." if gold else ""
    return Score(value, extras={"answer": answer}, reason=reason + own)


def _plain(value: Any) -> Any:
    """Built-in types alone, which are all that a sandbox can be sent."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, as a data frame has them
        return _plain(value.tolist())
    if isinstance(value, list | tuple | set):
        return next(kind for kind in (list, tuple, set) if isinstance(value, kind))(map(_plain, value))
    return value if value is None or type(value) in (bool, int, float, str) else str(value)
