"""A policy's tokenizer, which reads the policy's tokens or raw text back into turns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mindspeed_reward.errors import InputError
from mindspeed_reward.rollout import Vocabulary
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.loading import vocabulary_of
from mindspeed_reward.tokens.transcripts import Transcripts, tools_in


class Policy:
    """Undoes the policy's chat template. `template_options` are the trainer's `chat_template_kwargs`."""

    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self._options = dict(template_options or {})
        self._transcripts = Transcripts(tokenizer, template_options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self.tokenizer, self._options)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.tokenizer)

    def text(self, ids: Sequence[int]) -> str:
        """Tokens as text, with their control tokens."""
        if len(ids) and min(ids) < 0:
            raise InputError(f"{min(ids)} is not a token id.")
        return self._transcripts.text(ids)

    def is_templated(self, text: str) -> bool:
        """Whether a prompt stands under the policy's chat template."""
        header = self._transcripts.marks.header
        return bool(header) and header in text

    def read(self, sample: Sample) -> Sample:
        """The sample with its `rollout`, or else its raw text, read into a prompt, tools and a response."""
        rollout, transcripts = sample.rollout, self._transcripts
        if rollout is None or rollout.vocabulary is not None:
            return sample
        text = self.text(rollout.prompt_ids)
        whole = text + self.text(rollout.response_ids)
        response, count = transcripts.response(rollout.response_ids, text, rollout.mask)
        prompt: Any = sample.prompt
        if isinstance(prompt, list):
            tools = tools_in(text)
        else:
            prompt, tools = transcripts.prompt(text)
        return replace(
            sample,
            prompt=prompt
            or (
                text if self.is_templated(text) else self.tokenizer.decode(rollout.prompt_ids, skip_special_tokens=True)
            ),
            response=response,
            tools=sample.tools or tools,
            templated=whole if prompt is None and self.is_templated(text) else None,
            opening=transcripts.opening(text) if prompt else None,
            rollout=replace(
                rollout,
                turn_ends=rollout.ends_of_turns(),
                vocabulary=self.vocabulary.used_by(rollout.prompt_ids, rollout.response_ids),
            ),
            prompt_ids=None,
            response_ids=None,
            policy_tokens=count,
        )
