"""A rollout as the policy's own tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from mindspeed_reward.errors import InputError


class Vocabulary(NamedTuple):
    """What a tokenizer's ids mean, in a form small enough to travel with a rollout."""

    # Of the ordinary tokens.
    digest: str
    # The added tokens, such as `<|im_end|>`, by id.
    added: Mapping[int, str]

    def used_by(self, *sequences: Sequence[int]) -> "Vocabulary":
        """The same vocabulary, with only the added tokens that these sequences hold."""
        used = set().union(*(self.added.keys() & ids for ids in sequences))
        return Vocabulary(self.digest, {int(number): self.added[number] for number in sorted(used)})

    def difference(self, other: "Vocabulary") -> str | None:
        """Why ids of this vocabulary would mean something else in the other. None if they would not."""
        if self.digest != other.digest:
            return "their ordinary tokens differ"
        for number, token in self.added.items():
            if other.added.get(number) != token:
                return f"id {number} is {token} in one, and {other.added.get(number, 'unused')} in the other"
        return None


@dataclass(frozen=True)
class Rollout:
    """What a policy was given and what followed, in the policy's vocabulary, without padding."""

    prompt_ids: Sequence[int]
    # Every turn of the response, with whatever tools and users said between them.
    response_ids: Sequence[int]
    # 1 for each of `response_ids` that the policy wrote, and 0 for a tool's or a user's. None where it is not known.
    mask: Sequence[int] | None = None
    # `Policy.read` fills in the mask and these two.
    # The index in `response_ids` of the last token of each of the policy's turns.
    turn_ends: Sequence[int] | None = None
    # The policy's vocabulary, with only those added tokens that this rollout holds.
    vocabulary: Vocabulary | None = None

    def __post_init__(self) -> None:
        if self.mask is not None and len(self.mask) != len(self.response_ids):
            raise InputError(
                f"`response_mask` has {len(self.mask):,} values for {len(self.response_ids):,} `response_ids`. "
                "It needs one for each."
            )

    @property
    def policy_tokens(self) -> int:
        """How many of the response's tokens the policy wrote."""
        return len(self.response_ids) if self.mask is None else int(sum(self.mask))

    def ends_of_turns(self) -> list[int]:
        """`turn_ends`, or where no tokenizer has found them, the ends of the mask's runs of ones."""
        if self.turn_ends is not None:
            return list(self.turn_ends)
        mask = [1] * len(self.response_ids) if self.mask is None else self.mask
        return [index for index, (own, following) in enumerate(pairwise([*mask, 0])) if own and not following]

    def through_turn(self, turn: int) -> "Rollout":
        """The rollout as it stood after this turn of the policy's, counted from 0."""
        ends = self.ends_of_turns()[: turn + 1]
        length = ends[-1] + 1
        mask = None if self.mask is None else self.mask[:length]
        return replace(self, response_ids=self.response_ids[:length], mask=mask, turn_ends=ends)
