"""`per_turn`: scoring an episode as it stood after each of the policy's turns, and making one score of those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from mindspeed_reward.types import Score

_REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "mean": lambda values: sum(values) / len(values),
    "sum": sum,
    "min": min,
}


class TurnScores:
    """Gathers the scores of several episodes' turns. The scorer gets all the turns as one list, episode by episode."""

    def __init__(self, turn_counts: Sequence[int]) -> None:
        self._places = [(episode, turn) for episode, count in enumerate(turn_counts) for turn in range(count)]
        self._scores = [[Score()] * count for count in turn_counts]
        self._missing = list(turn_counts)

    def add(self, place: int, score: Score) -> tuple[int, list[Score]] | None:
        """The episode's number and its turns' scores, once the last of them is in."""
        episode, turn = self._places[place]
        self._scores[episode][turn] = score
        self._missing[episode] -= 1
        return None if self._missing[episode] else (episode, self._scores[episode])


def reduce_turns(scores: Sequence[Score], reduction: str) -> Score:
    """One failed turn fails the episode, and a turn with a null score is left out. The extras are the last turn's."""
    for number, score in enumerate(scores, 1):
        if score.error is not None:
            return replace(score, error=f"{score.error} (after turn {number} of {len(scores)})")
    last = scores[-1]
    values = [score.value for score in scores if score.value is not None]
    if reduction == "last" or not values:
        return last
    value = _REDUCTIONS[reduction](values)
    if not math.isfinite(value):
        return replace(last, value=None, error=f"the {reduction} of the turns' scores overflows; set `clip`")
    reason = f"This is the {reduction} of the turns' scores."
    return replace(last, value=value, reason=f"{reason} On the last turn: {last.reason}" if last.reason else reason)
