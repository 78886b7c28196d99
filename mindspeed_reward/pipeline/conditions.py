"""`when`: which rows a scorer applies to, by their columns."""

import logging
from typing import Any

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.rows.columns import MISSING, find_column
from mindspeed_reward.rows.plain_json import json_safe
from mindspeed_reward.sample import Sample

logger = logging.getLogger(__name__)


class When:
    """A column that no row has would turn the scorer off without a word, so it keeps track of those."""

    def __init__(self, config: PipelineConfig, name: str, continuing: bool = False) -> None:
        self._name = name
        when = config.scorers[name].when
        self._accepted = {column: set(map(_spelling, values)) for column, values in when.items()}
        self._unseen = set() if continuing else set(when)
        # Keys that are other scorers' names, until a row shows them to be columns too.
        self._doubtful = self._unseen & set(config.scorers) - {name}
        self._tested = False

    def __bool__(self) -> bool:
        return bool(self._accepted)

    def matches(self, sample: Sample) -> bool:
        matches = self._tested = True
        for column, accepted in self._accepted.items():
            value = find_column(sample, column)
            if value is MISSING:
                matches = False
                continue
            self._unseen.discard(column)
            self._doubtful.discard(column)
            values = [value] if isinstance(value, str) else json_safe(value)
            matches &= not accepted.isdisjoint(map(_spelling, values if isinstance(values, list) else [values]))
        return matches

    def refuse_scorers_names(self) -> None:
        """Call it once some rows have been tested."""
        if self._tested and self._doubtful:
            refuse_scorers_name(self._name, min(self._doubtful))

    def warn_of_unseen_columns(self) -> None:
        if self._tested:
            unseen, self._unseen = self._unseen - self._doubtful, set()
            for column in sorted(unseen):
                message = "scorer %r has applied to no row: none had the column %r of its `when`"
                logger.warning(message, self._name, column)


def refuse_scorers_name(scorer: str, key: str) -> None:
    raise ConfigError(
        f"scorers.{scorer}.when: {key!r} is a scorer, and `when` reads columns. "
        f'To depend on a score, use `only_if`, as in only_if: "{key} == 1".'
    )


def _spelling(value: Any) -> str | None:
    """Values are compared as text, because a CSV file has "3" and "TRUE" where a config has 3 and true."""
    if value is None:
        return None
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text
