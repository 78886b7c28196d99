"""The policy as a trainer shows it: what an adapter needs to turn the trainer's row into a `Rollout`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from mindspeed_reward.messages import Message
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.loading import load_tokenizer
from mindspeed_reward.tokens.policy import Policy


class TrainersPolicy:
    """`processor` is the trainer's tokenizer, or a processor that holds one. The options are its template's."""

    def __init__(self, processor: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self._processor = processor
        self._options = dict(template_options or {})
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._policy = Policy(self.tokenizer, self._options)

    def read(self, sample: Sample) -> Sample:
        return self._policy.read(sample)

    def text(self, ids: Sequence[int]) -> str:
        return self._policy.text(ids)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt_text(self, prompt: Any, tools: Any = None, **options: Any) -> str:
        """What the policy was given, for a trainer that passes the prompt's messages and not its tokens."""
        if isinstance(prompt, str):
            return prompt
        options = {"tools": tools or None, "add_generation_prompt": True, **self._options, **options}
        return self._processor.apply_chat_template(list(prompt), tokenize=False, **options)

    def turns(self, rollouts: Iterable[Rollout]) -> list[list[Message]]:
        """The messages of each rollout, for a trainer that keeps the tokens of each turn apart."""
        turns = []
        for rollout in rollouts:
            sample = self.read(Sample(0, rollout=rollout))
            if isinstance(sample.response, str):
                turns.append([Message(role="assistant", content=sample.last_turn or "")])
            else:
                turns.append(sample.response_messages)
        return turns

    def finish_reason(self, response_ids: Sequence[int], limit: int | None) -> str | None:
        """Why a response ended, for a trainer that does not say. `limit` is the most tokens that it lets one have."""
        if len(response_ids) and self._is_control(response_ids[-1]):
            return "stop"
        if not limit:
            return None
        return "length" if len(response_ids) >= limit else "stop"

    def deletes(self, marker: str) -> bool:
        """Whether text that was decoded without its control tokens has lost a part of this marker."""
        return any(map(self._is_control, self.encode(marker)))

    def _is_control(self, token: int) -> bool:
        return not self.tokenizer.decode([token], skip_special_tokens=True) and bool(self.tokenizer.decode([token]))


def configured_policy(config: PipelineConfig) -> TrainersPolicy | None:
    """The policy that the config names, for a trainer that shows us none."""
    return None if config.policy is None else _policy_named(config.policy, config.policy_trust_remote_code)


@cache
def _policy_named(name: str, trust_remote_code: bool) -> TrainersPolicy:
    return TrainersPolicy(load_tokenizer(name, trust_remote_code))
