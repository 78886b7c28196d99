"""The step that every row takes between its file or request and the scorers: finding the policy's turns."""

from typing import Literal

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows.forms import with_every_turn
from mindspeed_reward.rows.groups import group_key
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.known_families import with_known_markers_read
from mindspeed_reward.tokens.loading import load_tokenizer
from mindspeed_reward.tokens.policy import Policy

PolicyTurns = Literal["last", "all"]


class TurnReader:
    """Applies the config's `policy` and `policy_turns` to a sample. Applying it again changes nothing."""

    def __init__(
        self, policy: str | None = None, policy_turns: PolicyTurns | None = None, trust_remote_code: bool = False
    ) -> None:
        self.policy = None if policy is None else Policy(load_tokenizer(policy, trust_remote_code))
        self._policy_turns = policy_turns

    def __call__(self, sample: Sample) -> Sample:
        if self._policy_turns == "all":
            sample = with_every_turn(sample)
        if self.policy is None:
            return with_known_markers_read(sample)
        try:
            return self.policy.read(sample)
        except InputError as error:
            raise InputError(f"row {sample.id!r}: {error}") from None


class PolicyTurnsCheck:
    """Refuses the rows of one input if they leave `policy_turns` in doubt. `scorer` is one that depends on it.

    Rollouts of one task that begin alike, and differ before their last user turn, had a simulated user. The policy
    then wrote the earlier assistant turns too, which the default would take for a part of the prompt.
    """

    _REMEMBERED_GROUPS = 100_000

    def __init__(self, scorer: str) -> None:
        self._scorer = scorer
        self._prompts: dict[tuple[str, str], str] = {}

    def see(self, sample: Sample) -> None:
        if sample.after is None or sample.group is None:
            return
        start = (sample.group_key, group_key(prompt=with_every_turn(sample).prompt))
        prompt = group_key(prompt=sample.prompt)
        if self._prompts.setdefault(start, prompt) != prompt:
            raise InputError(
                f"the conversations of group {sample.group!r} differ before their last user turn, and the score of "
                f"{self._scorer!r} depends on which turns the policy wrote. Set `policy_turns: all` in the config "
                "if it wrote every assistant turn, or `policy_turns: last` if only those after the last user turn."
            )
        if len(self._prompts) > self._REMEMBERED_GROUPS:
            del self._prompts[next(iter(self._prompts))]
