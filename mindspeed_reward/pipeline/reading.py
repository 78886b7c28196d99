"""Finding the policy's turns in each sample, as the config's `policy` and `policy_turns` say."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.rows.inputs import Location
from mindspeed_reward.rows.reading import read_samples
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.turn_reader import PolicyTurnsCheck, TurnReader

# A job reads its file several times, and loading a tokenizer takes seconds.
_cached_reader = lru_cache(maxsize=4)(TurnReader)


class SampleReader:
    """Reads the samples of any number of calls under one config. A sample that has been read stays as it is."""

    def __init__(self, config: PipelineConfig) -> None:
        self._reader = _cached_reader(config.policy, config.policy_turns, config.policy_trust_remote_code)
        self.policy = self._reader.policy
        self._dependent = None if config.policy_turns else config.scorer_of_every_turn()

    def read(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Refuses one call's samples if a score depends on `policy_turns`, and they leave it in doubt."""
        check = None if self._dependent is None else PolicyTurnsCheck(self._dependent)
        for sample in map(self._reader, samples):
            if check:
                check.see(sample)
            yield sample


def samples_in(location: Location, config: PipelineConfig) -> Iterator[Sample]:
    """A file's samples, as the scorers will get them."""
    return SampleReader(config).read(chain.from_iterable(read_samples(location, config.columns)))
