"""What `judge` and `pairwise` have in common: a judge to ask, on a server or on our own engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.scorers.judge.question import Question
from mindspeed_reward.scorers.judge.server import ServerJudge
from mindspeed_reward.scorers.judge.settings import JudgingSettings
from mindspeed_reward.scorers.judge.verdicts import Verdicts
from mindspeed_reward.types import Score


class Judge(Protocol):
    """What answers a judging scorer's questions."""

    # Text that its tokenizer would read as structure, beyond that of the common chat templates.
    control_tokens: Sequence[str]

    async def ask(self, write: Callable[[], Question], about: Sequence[Sample]) -> Score:
        """The verdict, or why there is none. The question is written when its turn comes, to bound memory."""

    def take_counts(self) -> Mapping[str, float]: ...

    def sleep(self) -> None: ...

    def wake(self) -> None: ...

    def close(self) -> Any: ...


class JudgingScorer(Scorer):
    """A scorer that asks a language model, on a server or on our own engine."""

    applies_timeout = needs_prompt = loads_slowly = True

    def __init__(self, settings: JudgingSettings) -> None:
        super().__init__(settings)
        self._verdicts = Verdicts(settings.verdicts)
        self._judge: Judge
        if settings.base_url:
            self._judge = ServerJudge(settings, self._verdicts)
        else:
            from mindspeed_reward.scorers.judge.local import LocalJudge

            self._judge = LocalJudge(settings, self._verdicts)
            self.shares_prompts, self.replicas = True, self._judge.replicas

    def take_counts(self) -> Mapping[str, float]:
        return self._judge.take_counts()

    def weights_digest(self) -> str | None:
        return self._judge.weights_digest() if isinstance(self._judge, Scorer) else None

    def sleep(self) -> None:
        self._judge.sleep()

    def wake(self) -> None:
        self._judge.wake()

    def close(self) -> Any:
        return self._judge.close()


def least_sure(verdicts: Iterable[Score]) -> dict[str, Any]:
    """The extras of a score that several verdicts make up: of each, the worst."""
    extras = [verdict.extras for verdict in verdicts]
    worst = {"verdict_probability": min, "truncated_tokens": max}
    return {key: pick(values) for key, pick in worst.items() if (values := [one[key] for one in extras if key in one])}
