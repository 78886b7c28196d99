"""Why a signal changed: because the prompts did, or because a scorer taught the policy something.

A policy learns from the differences within a group, so that is where a scorer must be seen to pay.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

from mindspeed_reward.pipeline.alarms.changes import Sums, z_score, z_score_above_zero
from mindspeed_reward.pipeline.alarms.sampled_groups import SampledGroup, SampledResponse
from mindspeed_reward.pipeline.groups import advantages

# Something that a response has more or less of, such as length.
Trait = Callable[[SampledResponse], float]

_WORDS_COMPARED = 50
# In standard deviations. A wrong finding that the prompts changed only puts an alarm off by a step.
_PROMPTS_DIFFER = 3.3
_PAYS_CLEARLY = 3.3


class Causes:
    """The sampled groups from before and after one change."""

    def __init__(self, before: Sequence[SampledGroup], after: Sequence[SampledGroup]) -> None:
        self._before = before
        self._after = after

    def prompts_changed(self) -> bool:
        """Whether they differ in length, in `data_source` or in one of their commonest words."""
        sides = (self._before, self._after)
        if not all(sides):
            return False
        lengths = [Sums.of([math.log1p(group.prompt_length) for group in side]) for side in sides]
        if abs(z_score(lengths[0], lengths[1])) > _PROMPTS_DIFFER:
            return True
        before, after = (Counter(word for group in side for word in group.prompt_words) for side in sides)
        total = len(self._before) + len(self._after)
        both = before + after
        # The words that divide the prompts most evenly say most about them.
        for word in sorted(both, key=lambda word: (abs(both[word] - total / 2), word))[:_WORDS_COMPARED]:
            share = both[word] / total
            gap = after[word] / len(self._after) - before[word] / len(self._before)
            variance = share * (1 - share) * (1 / len(self._before) + 1 / len(self._after))
            if gap * gap > _PROMPTS_DIFFER**2 * variance:
                return True
        return False

    def prompts_recur(self) -> bool:
        """Whether most of the later prompts are among the earlier ones, so that only the policy can have changed."""
        earlier = {group.prompt_hash for group in self._before} - {None}
        return 2 * sum(group.prompt_hash in earlier for group in self._after) > len(self._after)

    def payer_for(self, trait: Trait, candidates: Collection[str]) -> str | None:
        """The scorer that does most to put responses with this trait ahead in their groups, if one clearly does."""
        for groups in (self._after, [*self._before, *self._after]):
            payments = self._payments(groups, trait)
            payers = [name for name in candidates if z_score_above_zero(payments[name]) > _PAYS_CLEARLY]
            if payers:
                return max(payers, key=lambda name: payments[name].mean)
        return None

    def pays_more_for(self, trait: Trait, scorer: str) -> bool:
        """Whether the scorer has come to favour this trait more than it did, or less strongly disfavour it."""
        before, after = (self._payments(groups, trait)[scorer] for groups in (self._before, self._after))
        return z_score(before, after) > _PAYS_CLEARLY

    @cached_property
    def weights(self) -> dict[str, float]:
        """What one point of each score adds to the reward. They are fitted, as a formula has none to read."""
        import numpy as np

        groups = [group.responses for group in (*self._before, *self._after)]
        if not groups:
            return {}
        names = list(dict.fromkeys(name for responses in groups for name in responses[0].scores))
        tables = [
            np.array([[*(response.scores.get(name) or 0.0 for name in names), response.reward] for response in group])
            for group in groups
        ]
        with np.errstate(all="ignore"):
            within_groups = np.nan_to_num(
                np.concatenate([table - table.mean(0) for table in tables]), posinf=0, neginf=0
            )
            fitted = np.linalg.lstsq(within_groups[:, :-1], within_groups[:, -1], rcond=None)[0]
        # What is left of a weight of 0 is rounding.
        return {name: round(float(weight), 9) for name, weight in zip(names, fitted, strict=True)}

    def _payments(self, groups: Sequence[SampledGroup], trait: Trait) -> defaultdict[str, Sums]:
        """For each scorer, its part of each group's correlation between the trait and the reward."""
        parts: defaultdict[str, list[float]] = defaultdict(list)
        for responses in (group.responses for group in groups):
            traits = advantages([trait(response) for response in responses])
            mean_reward = sum(response.reward / len(responses) for response in responses)
            spread = math.hypot(*(response.reward - mean_reward for response in responses))
            if not any(traits) or not any(advantages([response.reward for response in responses])):
                continue
            for name, weight in self.weights.items():
                scores = (response.scores.get(name) or 0.0 for response in responses)
                covariance = sum(score * own for score, own in zip(scores, traits, strict=True))
                parts[name].append(weight * covariance / spread / math.hypot(*traits))
        return defaultdict(Sums, {name: Sums.of(own) for name, own in parts.items()})
