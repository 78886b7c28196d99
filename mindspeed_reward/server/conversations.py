"""Reading a whole conversation that comes under a chat template, with nothing to say where its prompt ends."""

import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.pipeline.reading import SampleReader
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.model import ModelScorer
from mindspeed_reward.tokens.encoding import Encoded, Encoder
from mindspeed_reward.tokens.known_families import with_known_markers_read
from mindspeed_reward.tokens.policy import Policy

_MOST_TOKENS_TO_CUT = 2**20
_TEMPLATES_MARKER = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|\[/?INST\]|^(?:Human|User|Assistant): ", re.MULTILINE)


class ConversationReader:
    """Cuts a conversation into its prompt and its response, so that rules never take the one for the other.

    A reward model still reads the text or the tokens as they were sent, unless they are under the policy's template.
    """

    def __init__(self, runner: Runner) -> None:
        scorers = [configured.scorer for configured in runner.scorers]
        self._policy = SampleReader(runner.config).policy
        self._has_only_models = all(isinstance(scorer, ModelScorer) for scorer in scorers)
        self._encoder_makers = [scorer.new_encoder for scorer in scorers if hasattr(scorer, "new_encoder")]
        self._lock = threading.Lock()

    @property
    def has_model(self) -> bool:
        return bool(self._encoder_makers)

    def read(self, conversation: str | list[int], position: int) -> Sample:
        if isinstance(conversation, str):
            (whole,) = samples_from_row({"prompt": "", "response": conversation}, position)
            whole = replace(whole, templated=conversation)
        else:
            whole = Sample(position, prompt_ids=[], response_ids=conversation)
        if self._policy is not None and (read := _cut_in_two(self._policy, whole)):
            return read
        if self._has_only_models:
            return whole
        if self._models_template is not None and (read := _cut_in_two(self._models_template, whole)):
            return replace(
                read,
                rollout=None,
                templated=whole.templated,
                prompt_ids=whole.prompt_ids,
                response_ids=whole.response_ids,
            )
        if isinstance(conversation, str):
            if (read := with_known_markers_read(whole)).prompt:
                return read
            if not _TEMPLATES_MARKER.search(conversation):  # a response alone
                return whole
        raise InputError(
            f"Input {position} does not show where its prompt ends, and the config's rules must see only the response. "
            "Send `messages`, or set `policy` in the config to the tokenizer whose template wrote the input."
        )

    def truncated(self, samples: Sequence[Sample], count: int, side: str | None) -> list[Sample]:
        """The samples, of which the model will read at most `count` tokens. With -1, that is as many as it can."""
        if len(self._encoder_makers) != 1:
            raise InputError("`truncate_prompt_tokens` counts a model's tokens, so the config must have exactly one.")
        encoder, context = self._encoder
        count = context if count == -1 else count
        side = side or getattr(encoder.tokenizer, "truncation_side", "right")
        kept = slice(count) if side == "right" else slice(-count, None)
        shortened = []
        for sample, row in zip(samples, self._encode(samples), strict=True):
            if row is not None and len(row.tokens) > count and not sample.images:
                sample = replace(sample, templated=None, prompt_ids=[], response_ids=row.tokens[kept].tolist())
            shortened.append(sample)
        return shortened

    def count_tokens(self, samples: Sequence[Sample]) -> list[int]:
        """As the config's first model reads them."""
        if not self.has_model:
            return [len(sample.response_ids or ()) for sample in samples]
        return [0 if row is None else min(len(row.tokens), self._encoder[1]) for row in self._encode(samples)]

    def _encode(self, samples: Sequence[Sample]) -> list[Encoded | None]:
        with self._lock:
            return [row if isinstance(row, Encoded) else None for row in self._encoder[0].encode(samples)]

    @cached_property
    def _encoder(self) -> tuple[Encoder, int]:
        """A copy of the first model's encoder, as that is for one thread, with its limit taken off. And that limit."""
        encoder = self._encoder_makers[0]()
        context = encoder.max_length
        encoder.max_length = max(context, _MOST_TOKENS_TO_CUT)
        return encoder, context

    @cached_property
    def _models_template(self) -> Policy | None:
        tokenizer = self._encoder_makers[0]().tokenizer if self.has_model else None
        if getattr(tokenizer, "chat_template", None):
            with suppress(ConfigError):
                return Policy(tokenizer)
        return None


def _cut_in_two(template: Policy, whole: Sample) -> Sample | None:
    """None if this template did not write the conversation."""
    if whole.response_ids is None:
        read = template.read(whole)
    elif max(whole.response_ids) < len(template.tokenizer):
        read = template.read(replace(whole, rollout=Rollout([], whole.response_ids)))
    else:
        return None
    return read if read.prompt else None
