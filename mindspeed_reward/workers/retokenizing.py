"""Giving a scorer the policy's text instead of its tokens, which mean something else to another model."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.types import Message, Sample, Score
from mindspeed_reward.workers.policy_text import PolicyText


@dataclass(frozen=True)
class DockSample(Sample):
    # Outlives `strip_think`, which drops a sample's other ids.
    policy_prompt_ids: tuple[int, ...] = ()


class Retokenizing(Scorer):
    """With `always` false, only samples that have lost their tokens are read as text."""

    def __init__(self, scorer: Scorer, text: PolicyText, always: bool) -> None:
        self._scorer, self._text, self._always = scorer, text, always

    def submit(self, samples: Sequence[Sample]) -> list[Future[Score]]:
        conversations: dict[tuple[int, ...], list[Message] | None] = {}

        def as_text(sample: Sample) -> Sample:
            if not isinstance(sample, DockSample) or (sample.response_ids is not None and not self._always):
                return sample
            if (ids := sample.policy_prompt_ids) not in conversations:
                conversations[ids] = self._text.conversation(list(ids))
            return replace(sample, prompt=conversations[ids] or sample.prompt, prompt_ids=None, response_ids=None)

        return self._scorer.submit([as_text(sample) for sample in samples])

    def take_counts(self) -> Mapping[str, float]:
        return self._scorer.take_counts()

    def sleep(self) -> None:
        self._scorer.sleep()

    def wake(self) -> None:
        self._scorer.wake()

    def close(self) -> None:
        self._scorer.close()
