"""Scoring a file: check every row, score what has no result yet, then finish the groups."""

import logging
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, islice
from pathlib import Path

from mindspeed_reward.errors import InputError, RewardError
from mindspeed_reward.jobs.progress import progress_bar
from mindspeed_reward.jobs.score.feeding import Numbered, score_and_save
from mindspeed_reward.jobs.score.resume import ResumeState
from mindspeed_reward.jobs.score.spool import Spool, temporary_database
from mindspeed_reward.jobs.score.summary import Summary, counted
from mindspeed_reward.pipeline.conditions import When
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.fingerprint import fingerprint
from mindspeed_reward.pipeline.groups import finish_group
from mindspeed_reward.pipeline.record import Recorder
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.inputs import Inputs, Location, opened
from mindspeed_reward.rows.limits import MAX_GROUP_RESPONSES
from mindspeed_reward.rows.reading import read_samples
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

logger = logging.getLogger(__name__)


class ScoredFile:
    """A file's samples and rewards. After `score`, each can be read as often as needed."""

    def __init__(self, source: Inputs, config: PipelineConfig, spool: Spool) -> None:
        self.summary = Summary()
        self._source, self._config, self._spool = source, config, spool
        # Whether some scorer's score for a row may depend on the rest of its group.
        self._whole_groups = bool(config.scorers_by("group", "batch"))

    def samples(self) -> Iterator[Sample]:
        return chain.from_iterable(read_samples(self._source, self._config.columns))

    def rewards(self) -> Iterator[Reward]:
        return self._spool.rewards()

    def groups(self) -> Iterator[list[tuple[Sample, Reward]]]:
        self._spool.keep_samples(self.samples())
        return self._spool.groups()

    def score(self, state: ResumeState | None, resume: bool, retry_failed: bool) -> None:
        source, config, spool = self._source, self._config, self._spool
        saved = spool.count_results()
        if saved and not resume:
            logger.warning("An earlier run left %s. Without --resume, this run starts again.", counted(saved, "result"))
        elif resume and not saved:
            logger.warning("There is nothing to resume, so every row is scored.")
        resuming = resume and saved > 0
        input_digest = source.digest()
        if state and resuming:
            state.check_unchanged({"the input": input_digest} | fingerprint(config))
        whens = {name: When(config, name) for name in config.scorers}
        self._check_rows([when for when in whens.values() if when])
        if resuming:
            if retry_failed:
                spool.forget_failures()
            if self._whole_groups:
                spool.forget_unfinished_groups()
            self.summary.resumed = spool.count_results()
        recorder = Recorder(config.record, config.watched_scorers()) if config.record else None
        if not resuming or self.summary.resumed < spool.count_responses():
            # The window bounds what is in flight, and on many replicas it is larger than the default.
            pending = config.max_pending if "max_pending" in config.model_fields_set else sys.maxsize
            own_config = config.model_copy(update={"record": None, "max_pending": pending})
            with closing(Runner(own_config, continuing=resuming)) as runner:
                for scorer in runner.scorers:
                    scorer.when = whens[scorer.name]  # which has seen the whole file
                # Only now, so that a run which cannot start leaves an earlier one's results alone.
                if state and not resuming:
                    state.start_again({"the input": input_digest} | fingerprint(config))
                self._score_the_rest(runner)
        if source.digest() != input_digest:
            raise InputError(f"{source.name} changed while it was scored. Score a copy, or wait until it is complete.")
        spool.finish(self._finish_group)
        if recorder and spool.count_responses():
            recorder.write_step(self.samples(), self.rewards())

    def _check_rows(self, whens: list[When]) -> None:
        """Read everything before any scorer starts, so that a bad last line costs no scoring."""
        with progress_bar("Reading", None) as advance:

            def group_keys() -> Iterator[str]:
                for sample in self.samples():
                    advance(1)
                    for when in whens:
                        when.matches(sample)
                    yield sample.group_key

            self._spool.add_members(group_keys())
        for when in whens:
            when.refuse_scorers_names()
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

    def _score_the_rest(self, runner: Runner) -> None:
        spool, total = self._spool, self._spool.count_responses()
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
def scored_groups(location: Location, config: PipelineConfig) -> Iterator[Iterator[list[tuple[Sample, Reward]]]]:
    """Whole groups with their finished rewards, in the order in which they first appear."""
    with opened(location) as source, scored_file(source, config) as scored:
        yield scored.groups()


@contextmanager
def scored_file(
    source: Inputs, config: PipelineConfig, output: Path | None = None, resume: bool = False, retry_failed: bool = False
) -> Iterator[ScoredFile]:
    """With `output`, results are saved beside it, and stay there if a row failed or the block is left by an error."""
    state, complete = None, False
    try:
        with ExitStack() as resources:
            state = ResumeState(output) if output else None
            spool = Spool(state.database if state else resources.enter_context(closing(temporary_database())))
            scored = ScoredFile(source, config, spool)
            scored.score(state, resume or retry_failed, retry_failed)
            yield scored
            complete = True
    except sqlite3.DatabaseError as error:
        scratch = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp"
        folders = f"{output.parent} and {scratch}" if output else scratch
        raise RewardError(f"the run's working data cannot be saved ({error}). Check for space in {folders}.") from None
    finally:
        if state and state.close(keep=not complete or scored.summary.statuses["failed"] > 0):
            advice = "--retry-failed to score only the failed rows again" if complete else "--resume to go on"
            logger.warning("The results so far are kept in %s. Add %s.", state.path, advice)
