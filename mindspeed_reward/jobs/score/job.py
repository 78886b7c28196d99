"""Scoring a file: check every row, score what has no result yet, then finish the groups."""

import logging
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal

from mindspeed_reward.errors import InputError, RefusedError, RewardError
from mindspeed_reward.jobs.progress import progress_bar
from mindspeed_reward.jobs.score.feeding import Numbered, score_and_save
from mindspeed_reward.jobs.score.resume import ResumeState
from mindspeed_reward.jobs.score.spool import Spool, temporary_database
from mindspeed_reward.jobs.score.summary import Summary, counted
from mindspeed_reward.pipeline.conditions import Routing
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.fingerprint import digests, fingerprint, fingerprint_of_imports
from mindspeed_reward.pipeline.groups import finish_group
from mindspeed_reward.pipeline.reading import samples_in
from mindspeed_reward.pipeline.record import Recorder
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.inputs import Inputs
from mindspeed_reward.rows.limits import MAX_GROUP_RESPONSES
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

logger = logging.getLogger(__name__)

# What to do with the results that an earlier run saved beside the output. None refuses to throw them away.
SavedResults = Literal["resume", "retry_failed", "restart"] | None


class ScoredFile:
    """A file's samples and rewards. After `score`, each can be read as often as needed."""

    def __init__(self, source: Inputs, config: PipelineConfig, spool: Spool) -> None:
        self.summary = Summary()
        self._source = source
        self._config = config
        self._spool = spool
        # Whether some scorer's score for a row may depend on the rest of its group.
        self._whole_groups = bool(config.scorers_by("group", "batch"))

    def samples(self) -> Iterator[Sample]:
        return samples_in(self._source, self._config)

    def rewards(self) -> Iterator[Reward]:
        return self._spool.rewards()

    def groups(self) -> Iterator[list[tuple[Sample, Reward]]]:
        self._spool.keep_samples(self.samples())
        return self._spool.groups()

    def score(self, state: ResumeState | None, saved_results: SavedResults) -> None:
        """Check every row, score those that have no result yet, finish the groups and record them."""
        input_digest = self._source.digest()
        resuming = state is not None and self._is_resuming(state, saved_results, input_digest)
        routing = self._check_rows()
        if state and resuming:
            state.set_written(False)
            self._keep_saved_results(saved_results)
        recorder = Recorder(self._config.record, self._config.watched_scorers()) if self._config.record else None
        if not resuming or self.summary.resumed < self._spool.count_responses():
            with closing(self._open_runner(routing, resuming)) as runner:
                if recorder:
                    recorder.digests = runner.digests
                # Only now, so that a run which cannot start leaves an earlier one's results alone.
                if state and not resuming:
                    state.start_again(*self._fingerprints(input_digest))
                self._score_the_rest(runner)
        elif recorder:
            recorder.digests = digests(self._config, {})  # no model was loaded
        if self._source.digest() != input_digest:
            name = self._source.name
            raise InputError(f"{name} changed while it was scored. Score a copy, or wait until it is complete.")
        self._spool.finish(self._finish_group)
        if recorder and self._spool.count_responses():
            recorder.write_step(self.samples(), self.rewards())

    def _keep_saved_results(self, saved_results: SavedResults) -> None:
        if saved_results == "retry_failed":
            self._spool.forget_failures()
        if self._whole_groups:
            self._spool.forget_unfinished_groups()
        self.summary.resumed = self._spool.count_results()

    def _open_runner(self, routing: Routing, resuming: bool) -> Runner:
        config = self._config.without_record()
        if "max_pending" not in config.model_fields_set:
            # `score_and_save` bounds what is in flight, and on many replicas its bound is above the default.
            config = config.model_copy(update={"max_pending": sys.maxsize})
        runner = Runner(config, continuing=resuming)
        runner.routing = routing  # which has seen the whole file
        return runner

    def _fingerprints(self, input_digest: str) -> tuple[dict[str, str], dict[str, str]]:
        return {"the input": input_digest} | fingerprint(self._config), fingerprint_of_imports(self._config)

    def _is_resuming(self, state: ResumeState, saved_results: SavedResults, input_digest: str) -> bool:
        """Refuses to mix results of two configs, and to throw away results that only the state holds."""
        saved = state.count_results()
        asked_to_resume = saved_results in ("resume", "retry_failed")
        if asked_to_resume and not saved:
            logger.warning("There is nothing to resume, so every row is scored.")
        if not saved or saved_results == "restart":
            return False
        changed = state.changed_part(*self._fingerprints(input_digest))
        if changed and not asked_to_resume and state.was_written():
            return False
        if changed:
            raise RefusedError(
                f"cannot resume: {changed} has changed since {state.path} was saved. Put it back as it was and use "
                f"--resume, or use --restart to discard {counted(saved, 'result')} and score everything again."
            )
        if not asked_to_resume:
            flag = "--retry-failed" if state.was_written() else "--resume"
            raise RefusedError(
                f"an earlier run left {counted(saved, 'result')} in {state.path}. "
                f"Add {flag} to go on from there, or --restart to score everything again."
            )
        return True

    def _check_rows(self) -> Routing:
        """Read everything before any scorer starts, so that a bad last line costs no scoring."""
        routing = Routing(self._config)
        with progress_bar("Reading", None) as advance:

            def group_keys() -> Iterator[str]:
                for sample in self.samples():
                    advance(1)
                    routing.note_columns(sample)
                    yield sample.group_key

            self._spool.add_members(group_keys())
        routing.refuse_scorers_names()
        self.summary.groups = self._spool.count_groups()
        size, first = self._spool.largest_group()
        if size > MAX_GROUP_RESPONSES:
            raise InputError(
                f"{self._source.name}: the group of row {next(islice(self.samples(), first, None)).id!r} has {size:,} "
                f"responses, and the limit is {MAX_GROUP_RESPONSES:,}. Rows with the same prompt are one group: "
                "divide them with a `group` column."
            )
        if not size:
            logger.warning("%s has no rows.", self._source.name)
        return routing

    def _score_the_rest(self, runner: Runner) -> None:
        spool = self._spool
        total = spool.count_responses()
        samples: Iterable[Numbered] = zip(range(total), self.samples(), strict=False)
        shares_prompts = any(scorer.scorer.shares_prompts for scorer in runner.scorers)
        if (shares_prompts or self._whole_groups) and spool.has_scattered_groups():
            spool.keep_samples(self.samples())
            samples = spool.samples_by_group()
        if self.summary.resumed:
            samples = ((position, sample) for position, sample in samples if not spool.has_result(position))
        with progress_bar("Scoring", total, self.summary.resumed) as advance:

            def save(results: list[tuple[int, Reward]]) -> None:
                spool.save_results(results)
                advance(len(results))

            replicas = max(scorer.scorer.replicas for scorer in runner.scorers)
            score_and_save(samples, runner.start_rows, save, self._whole_groups, replicas)
        self.summary.metrics = runner.metrics()

    def _finish_group(self, rewards: Sequence[Reward]) -> list[Reward]:
        finished = finish_group(self._config, rewards)
        self.summary.count(finished)
        return finished


@contextmanager
def scored_file(
    source: Inputs, config: PipelineConfig, output: Path | None = None, saved_results: SavedResults = None
) -> Iterator[ScoredFile]:
    """With `output`, results are saved beside it, and stay there if a row failed or the block is left by an error."""
    state = None
    complete = refused = False
    try:
        with ExitStack() as resources:
            state = ResumeState(output) if output else None
            spool = Spool(state.database if state else resources.enter_context(closing(temporary_database())))
            scored = ScoredFile(source, config, spool)
            scored.score(state, saved_results)
            yield scored
            if state:
                state.set_written(True)
            complete = True
    except RefusedError:
        refused = True  # its message says what to do
        raise
    except sqlite3.DatabaseError as error:
        scratch = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp"
        folders = f"{output.parent} and {scratch}" if output else scratch
        raise RewardError(f"the run's working data cannot be saved ({error}). Check for space in {folders}.") from None
    finally:
        has_work_left = not complete or scored.summary.statuses["failed"] > 0
        was_kept = state is not None and state.close(keep=has_work_left)
        if state and was_kept and not refused:
            advice = "--retry-failed to score only the failed rows again" if complete else "--resume to go on"
            logger.warning("The results so far are kept in %s. Add %s.", state.path, advice)
