"""The `record` folder: what was scored and its results, as one JSON Lines file for each step and writer.

A line is an input row with one response, so `score` reads a file too. Its `_record` field has the rest.
An image that is not a file of the user's is kept once, under `images/`.
"""

import json
import logging
import os
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.images import Image
from mindspeed_reward.rows.columns import Columns
from mindspeed_reward.rows.drafts import draft_of
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.rows.plain_json import json_safe
from mindspeed_reward.rows.sending import NOTES, sample_as_row
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILE_NAME = re.compile(r"step-(?P<step>\d+)-(?P<pid>\d+)-[0-9a-f]+\.jsonl")


@dataclass(frozen=True)
class Recorded:
    """One line of a record."""

    # Counts one writer's calls, so an evaluation's batches are steps too. Prefer `trainer_step` where there is one.
    step: int
    # Its `group_key` includes the step: a prompt that comes back later is another group.
    sample: Sample
    reward: Reward
    # The config's checks and monitors.
    watched: Sequence[str] = ()
    # Of the config and of each model's weights. Empty in a record from before they were kept.
    digests: Mapping[str, Any] = field(default_factory=dict)

    @property
    def trainer_step(self) -> int | None:
        """The step under which the trainer logs this row. None where the trainer does not say."""
        return self.sample.trainer_step

    @property
    def evaluating(self) -> bool | None:
        """Whether the row is of an evaluation. None where the trainer does not say."""
        return self.sample.evaluating


class Recorder:
    """Writes a record, in files of its own. A failed write is logged, as it must not cost a run its rewards."""

    def __init__(self, folder: Path, watched: Collection[str]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            self._step = _last_earlier_step(folder)
        except OSError as error:
            raise ConfigError(f"record: cannot write in {folder}: {error.strerror}. Name another folder.") from None
        self._folder = folder
        self._watched = list(watched)
        # The pipeline's digests, once its scorers are open.
        self.digests: dict[str, Any] = {}
        self._writer = f"{os.getpid()}-{secrets.token_hex(4)}"
        self._lock = threading.RLock()
        self._stream: BinaryIO | None = None
        self._failing = False

    def write_step(self, samples: Iterable[Sample], rewards: Iterable[Reward]) -> None:
        """Write a whole step. Its file appears only when it is complete."""
        with self._lock:
            self.end_step()
            self._step += 1
            step = self._step
            path = self._path()
        try:
            with draft_of(path) as draft, draft.open("wb") as file:
                file.writelines(self._line(step, *row) for row in zip(samples, rewards, strict=True))
        except OSError as error:
            logger.warning("step %d is not recorded in %s: %s", step, self._folder, error.strerror)

    def append(self, sample: Sample, reward: Reward) -> None:
        """Add one row to the step in progress."""
        with self._lock:
            if self._failing:
                return
            try:
                if self._stream is None:
                    self._step += 1
                    self._stream = self._path().open("xb")
                self._stream.write(self._line(self._step, sample, reward))
                self._stream.flush()
            except OSError as error:
                self._failing = True
                logger.warning(
                    "the rest of step %d is not recorded in %s: %s", self._step, self._folder, error.strerror
                )

    def end_step(self) -> None:
        """The next row that is appended starts a new file."""
        with self._lock:
            stream = self._stream
            self._stream = None
            self._failing = False
            if stream is not None:
                with suppress(OSError):  # `append` has logged it
                    stream.close()

    def _path(self) -> Path:
        return self._folder / f"step-{self._step:06d}-{self._writer}.jsonl"

    def _line(self, step: int, sample: Sample, reward: Reward) -> bytes:
        row = sample_as_row(sample, self._keep_image, with_rollout=False)
        del row[NOTES]["index"]  # the result has it
        header = {"version": FORMAT_VERSION, "step": step, "time": round(time.time(), 3), "watched": self._watched}
        row[NOTES] = {
            **header,
            "digests": self.digests,
            **row[NOTES],
            "result": json_safe(reward.to_dict(arrays=False)),
        }
        # A lone surrogate comes out as its JSON escape.
        return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    def _keep_image(self, image: Image) -> str:
        if image.url or isinstance(image.source, Path):
            return str(image.source)
        name = f"images/{image.digest}.image"
        if not (self._folder / name).exists():
            (self._folder / name).parent.mkdir(exist_ok=True)
            with suppress(InputError), draft_of(self._folder / name, only_writer=False) as draft:
                draft.write_bytes(image.read())
        return name


def is_record(path: str | os.PathLike[str]) -> bool:
    return Path(path).is_dir() and bool(_step_files(Path(path)))


def read_record(folder: str | os.PathLike[str]) -> Iterator[Recorded]:
    """Every recorded response, in order of step. The run may still be writing."""
    if not is_record(folder):
        raise InputError(f"{folder} has no recorded step. Give the folder that a config's `record` names.")
    for step, _, path in _step_files(Path(folder)):
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                place = f"{path}, line {number}"
                try:
                    if line.strip():
                        yield _read_line(step, line, path, place)
                except (ValueError, KeyError, TypeError, AttributeError):
                    if line.endswith(b"\n"):
                        raise InputError(f"{place}: this is not a recorded row. Remove the line.") from None
                    logger.warning("%s is unfinished, and is left out", place)


def _read_line(step: int, line: bytes, path: Path, place: str) -> Recorded:
    row = json.loads(line)
    record = row[NOTES]
    if record["version"] != FORMAT_VERSION:
        raise InputError(f"{place} has record format {record['version']}. Upgrade mindspeed-reward to read it.")
    reward = Reward(**{"group_key": record["group_key"]} | record["result"])
    (sample,) = samples_from_row(row, 0, place=place, folder=path.parent)
    columns = Columns({name: value for name, value in sample.columns.items() if name != NOTES})
    group_key = f"{step}:{record['group_key']}"
    sample = replace(sample, id=row["id"], index=reward.index, group_key=group_key, columns=columns)
    return Recorded(step, sample, reward, record.get("watched", ()), record.get("digests", {}))


def _step_files(folder: Path) -> list[tuple[int, int, Path]]:
    matches = ((_FILE_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted((int(match["step"]), int(match["pid"]), path) for match, path in matches if match)


def _last_earlier_step(folder: Path) -> int:
    """A resumed run goes on counting. What other processes wrote in our lifetime is this run's, from other ranks."""
    started = psutil.Process().create_time() + 1  # it is known to the second
    earlier = (step for step, pid, path in _step_files(folder) if pid == os.getpid() or path.stat().st_mtime < started)
    return max(earlier, default=0)
