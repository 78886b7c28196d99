"""`when`: which rows each scorer applies to, by their columns."""

import fnmatch
import logging
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.pipeline.formulas import formula
from mindspeed_reward.rows.columns import MISSING, find_column
from mindspeed_reward.rows.plain_json import json_safe
from mindspeed_reward.sample import Sample

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 20


class Routing:
    """Applies every scorer's `when`, and skips a row that would be left with shaping scorers alone.

    A scorer counts as excluded if its gate cannot open, because `when` keeps the row from the gate's own scorers.
    """

    def __init__(self, config: PipelineConfig, continuing: bool = False) -> None:
        self._config = config
        self.conditions = {name: When(config, name, continuing) for name in config.scorers}
        shaping = config.shaping_scorers()
        self._main = [name for name in config.scorers if name not in shaping]
        self._is_checked = lru_cache(maxsize=1024)(self._leaves_a_check)
        self._may_skip = bool(self._main) and any(self.conditions.values())
        self._warned_of: set[str] = set()

    def route(self, samples: Sequence[Sample]) -> dict[str, Sequence[int]]:
        """For each scorer, the positions of the samples that it applies to."""
        chosen = {name: when.positions(samples) for name, when in self.conditions.items()}
        self.refuse_scorers_names()
        if not self._may_skip:
            return chosen
        named = {name: set(chosen[name]) for name, when in self.conditions.items() if when}
        skipped = set()
        for position, sample in enumerate(samples):
            excluded = tuple(name for name in named if position not in named[name])
            if not self._is_checked(excluded):
                skipped.add(position)
                self._warn_of_skip(sample, excluded)
        return {name: [at for at in positions if at not in skipped] for name, positions in chosen.items()}

    def note_columns(self, sample: Sample) -> None:
        """For a caller that sees all its rows before any is scored."""
        for when in self.conditions.values():
            when.matches(sample)

    def refuse_scorers_names(self) -> None:
        for when in self.conditions.values():
            when.refuse_scorers_names()

    def warn_of_unseen_columns(self) -> None:
        for when in self.conditions.values():
            when.warn_of_unseen_columns()

    def _leaves_a_check(self, excluded: tuple[str, ...]) -> bool:
        """Whether a row is still scored when `when` keeps it from these scorers."""
        if not excluded:
            return True
        # The scores that such a row is sure to get.
        settled: dict[str, float | None] = dict.fromkeys(excluded)
        for name in self._config.in_gate_order():
            gate = self._config.scorers[name].only_if
            if name not in settled and gate is not None and formula(gate).is_false_given(settled):
                score = self._config.gated_out_score(name)
                settled[name] = None if score == "worst" else score
        return any(name not in settled and (name in self._main or when) for name, when in self.conditions.items())

    def _warn_of_skip(self, sample: Sample, excluded: Sequence[str]) -> None:
        if len(self._warned_of) >= _MOST_WARNINGS:
            return
        causes = [name for name in excluded if name in self._main] or excluded
        columns = dict.fromkeys(column for name in causes for column in self.conditions[name].columns)
        values = " and ".join(describe_column(sample, column) for column in columns)
        if values not in self._warned_of:
            self._warned_of.add(values)
            logger.warning("Rows with %s are skipped, as no scorer's `when` names them. One is %r.", values, sample.id)


class When:
    """One scorer's `when`. It keeps track of columns that no row has had, as those turn the scorer off."""

    def __init__(self, config: PipelineConfig, name: str, continuing: bool = False) -> None:
        self._name = name
        when = config.scorers[name].when
        self.columns: Mapping[str, _AcceptedValues] = {column: _AcceptedValues(when[column]) for column in when}
        self._unseen = set() if continuing else set(when)
        # Keys that are other scorers' names, until a row shows them to be columns too.
        self._maybe_scorers = self._unseen & set(config.scorers) - {name}
        self._tested = False

    def __bool__(self) -> bool:
        return bool(self.columns)

    def positions(self, samples: Sequence[Sample]) -> Sequence[int]:
        if not self:
            return range(len(samples))
        return [position for position, sample in enumerate(samples) if self.matches(sample)]

    def matches(self, sample: Sample) -> bool:
        return not self.unmatched_columns(sample)

    def unmatched_columns(self, sample: Sample) -> list[str]:
        self._tested = True
        unmatched = []
        for column, accepted in self.columns.items():
            value = find_column(sample, column)
            if value is not MISSING:
                self._unseen.discard(column)
                self._maybe_scorers.discard(column)
            if value is MISSING or not accepted.accepts(value):
                unmatched.append(column)
        return unmatched

    def refuse_scorers_names(self) -> None:
        """Call it once some rows have been tested."""
        if self._tested and self._maybe_scorers:
            refuse_scorers_name(self._name, min(self._maybe_scorers))

    def warn_of_unseen_columns(self) -> None:
        if not self._tested:
            return
        for column in sorted(self._unseen - self._maybe_scorers):
            logger.warning("scorer %r has applied to no row: none had the column %r of its `when`", self._name, column)
        self._unseen = set()


class _AcceptedValues:
    """The values that `when` lists for one column. Each matches itself, and one with `*` or `?` is also a glob."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._exact = set(map(_spelling, values))
        self._globs = [re.compile(fnmatch.translate(text)) for text in self._exact if text and set(text) & set("*?")]

    def accepts(self, value: Any) -> bool:
        """A column that holds a list matches if any item does."""
        plain = value if isinstance(value, str) else json_safe(value)
        for text in map(_spelling, plain if isinstance(plain, list) else [plain]):
            if text in self._exact or (text is not None and any(glob.match(text) for glob in self._globs)):
                return True
        return False


def refuse_scorers_name(scorer: str, key: str) -> None:
    raise ConfigError(
        f"scorers.{scorer}.when: {key!r} is a scorer, and `when` reads columns. "
        f'To depend on a score, use `only_if`, as in only_if: "{key} == 1".'
    )


def describe_column(sample: Sample, column: str) -> str:
    value = find_column(sample, column)
    return f"no column {column!r}" if value is MISSING else f"{column} = {json_safe(value)!r:.100}"


def _spelling(value: Any) -> str | None:
    """Values are compared as text, because a CSV file has "3" and "TRUE" where a config has 3 and true."""
    if value is None:
        return None
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip().casefold()
