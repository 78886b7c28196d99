"""The few rows worth reading: the worst mistakes, the extremes and the failures."""

import heapq
from collections import Counter
from dataclasses import dataclass

from mindspeed_reward.messages import Message, shown
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

Scored = tuple[Sample, Reward]

_MAX_CHARACTERS = 4000
_FAILURES_OF_ONE_SCORER = 10


@dataclass(frozen=True)
class Excerpt:
    """One scored response as text, short enough to keep and to show."""

    id: str
    step: int | None
    # The start of the prompt's last turn, as the turns before it are often the same in every row.
    question: str
    prompt: str
    response: str
    reward: float | None
    scores: dict[str, float | None]
    errors: dict[str, str]

    @classmethod
    def of(cls, scored: Scored, step: int | None) -> "Excerpt":
        sample, reward = scored
        return cls(
            id=str(sample.id)[:200],
            step=step,
            question=_as_text(sample.prompt_messages[-1:])[:200],
            prompt=_shortened(_as_text(sample.prompt) if sample.prompt is not None else f"tokens {sample.prompt_ids}"),
            response=_shortened(
                _as_text(sample.response) if sample.response is not None else f"tokens {sample.response_ids}"
            ),
            reward=reward.reward,
            scores=reward.scores,
            errors={name: _shortened(message) for name, message in reward.errors.items()},
        )


def _as_text(content: str | list[Message]) -> str:
    if isinstance(content, str):
        return content
    if len(content) == 1:
        return shown(content[0])
    return "\n\n".join(f"{message.get('role')}: {shown(message)}" for message in content)


def _shortened(text: str) -> str:
    """Keeps the end too, where the answer is."""
    if len(text) <= _MAX_CHARACTERS:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


class Top:
    """The cases with the largest keys; of equal ones, the first."""

    def __init__(self, size: int) -> None:
        self.seen = 0
        self._size = size
        self._heap: list[tuple[float, int, list[Excerpt]]] = []

    def offer(self, key: float, step: int | None, *rows: Scored) -> None:
        self.seen += 1
        if len(self._heap) < self._size or key > self._heap[0][0]:
            heapq.heappush(self._heap, (key, -self.seen, [Excerpt.of(row, step) for row in rows]))
            if len(self._heap) > self._size:
                heapq.heappop(self._heap)

    def cases(self) -> list[list[Excerpt]]:
        return [excerpts for _, _, excerpts in sorted(self._heap, reverse=True)]


class Failures:
    """Counts every scorer's errors, also those that `on_error` covered, and keeps its first few."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: list[Excerpt] = []

    def add(self, scored: Scored, step: int | None) -> None:
        names = list(scored[1].errors)
        self.counts.update(names)
        if any(self.counts[name] <= _FAILURES_OF_ONE_SCORER for name in names):
            self.examples.append(Excerpt.of(scored, step))
