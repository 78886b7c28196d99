"""A run's record as a command's input: with the rewards that it holds, or as rows to score again."""

import json
import pickle
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindspeed_reward.errors import RewardError
from mindspeed_reward.jobs.score.spool import Spool, temporary_database
from mindspeed_reward.pipeline.record import Recorded, is_record, read_record
from mindspeed_reward.rows.inputs import Inputs
from mindspeed_reward.rows.sending import NOTES, sample_as_row
from mindspeed_reward.runtime.folders import TemporaryFolder
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward


def record_among(names: Sequence[str]) -> Path | None:
    """The record that a command's INPUT names, if it names one."""
    return Path(names[0]) if len(names) == 1 and is_record(names[0]) else None


@contextmanager
def open_rows(names: Sequence[str]) -> Iterator[Inputs]:
    """A command's INPUT as rows to score. A record is copied, as its run may still be writing."""
    folder = record_among(names)
    if folder is None:
        with Inputs(*names) as source:
            yield source
        return
    with TemporaryFolder() as scratch:
        copy = scratch.path / "record.jsonl"
        with copy.open("w") as file:
            for recorded in read_record(folder):
                print(json.dumps(_as_row(recorded)), file=file)
        with Inputs(copy) as source:
            yield source


def recorded_step(sample: Sample) -> int | None:
    """The record's own count of calls, for a sample that `open_rows` took from one."""
    notes = sample.columns.get(NOTES)
    return notes.get("step") if isinstance(notes, dict) else None


def _as_row(recorded: Recorded) -> dict[str, Any]:
    sample = recorded.sample
    if sample.policy_tokens is not None and sample.response is not None:
        sample = replace(sample, prompt_ids=None, response_ids=None)  # another model must not take them for its own
    row = sample_as_row(sample, lambda image: str(image.source))
    row[NOTES]["step"] = recorded.step
    return row


def recorded_groups(
    folder: Path, on_read: Callable[[Recorded], None] | None = None
) -> Iterator[list[tuple[Sample, Reward]]]:
    """Whole groups, in order of step. `on_read` gets every row before the first group comes."""
    # A group's rows can be in the files of several processes, and a step can be of any size.
    try:
        with tempfile.TemporaryFile() as snapshot, closing(temporary_database()) as database:
            # The spool takes three readings, and the run may still be writing.
            count = 0
            for recorded in read_record(folder):
                pickle.dump(recorded, snapshot)
                count += 1
                if on_read:
                    on_read(recorded)

            def rows() -> Iterator[Recorded]:
                snapshot.seek(0)
                return (pickle.load(snapshot) for _ in range(count))

            spool = Spool(database)
            spool.add_members(row.sample.group_key for row in rows())
            spool.keep_samples(row.sample for row in rows())
            spool.save_results(enumerate(row.reward for row in rows()))
            spool.finish(list)
            yield from spool.groups()
    except sqlite3.DatabaseError as error:
        raise RewardError(f"the record's working copy cannot be saved ({error}). Free space, or set TMPDIR.") from None
