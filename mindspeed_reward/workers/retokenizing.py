"""Whether a model on a dock scores the policy's tokens as they are, or the conversation under its own template."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.loading import model_tokenizer
from mindspeed_reward.tokens.policy import Policy

logger = logging.getLogger(__name__)


class KeepTokens:
    """Gives a model the policy's tokens in place of the conversation that was read from them.

    With `as_trained`, the model still gets what its template would have written: a cut-off turn is given its ending.
    An episode stays a conversation, as a trainer joins turns in its own way, and so does an unfinished thought.
    """

    def __init__(self, policy: Policy, as_trained: bool) -> None:
        self._policy = policy
        self._as_trained = as_trained
        self._prompt_text = lru_cache(maxsize=64)(self._text)

    def __call__(self, sample: Sample) -> Sample:
        rollout = sample.rollout
        if rollout is None:
            return sample
        with_tokens = replace(sample, prompt_ids=rollout.prompt_ids, response_ids=rollout.response_ids)
        if not self._as_trained:
            return replace(with_tokens, templated=None)
        prompt = self._prompt_text(tuple(rollout.prompt_ids))
        if not self._policy.is_templated(prompt):
            return with_tokens
        is_episode = rollout.policy_tokens < len(rollout.response_ids)
        if is_episode or ((answer := sample.final_answer) is not None and answer.cut_off):
            return sample
        return replace(with_tokens, prompt=prompt, templated=prompt + self._text(rollout.response_ids))

    def _text(self, ids: Sequence[int]) -> str:
        return self._policy.text(list(ids))


def token_keepers(config: PipelineConfig, policy: Policy | None, own_tokenizer: Any = None) -> dict[str, KeepTokens]:
    """For each scorer that is to read the policy's tokens. `own_tokenizer` is that of a RewardWorker's network."""
    keepers = {}
    for name, kind in config.scorer_classes().items():
        settings = config.scorers[name]
        # A teacher always reads the policy's tokens, and the vocabulary behind a remote scorer is not known.
        if not isinstance(settings, EngineSettings) or not kind.reads_token_ids or kind.is_teacher:
            continue
        choice = getattr(settings, "retokenize", "auto")
        tokenizer = None if policy is None or choice == "never" else _tokenizer_of(settings, own_tokenizer)
        if choice == "always" and tokenizer is None:
            raise ConfigError(
                f"scorer {name!r}: retokenize: always needs the policy's `tokenizer`, and the reward model's, in its "
                "folder or at tokenizer_name_or_path."
            )
        if policy is None or choice == "always" or config.scorers[name].strip_think:
            continue
        if choice == "auto" and tokenizer is None:
            raise ConfigError(
                f"scorer {name!r} has no tokenizer, so nothing shows that the policy's token ids mean the same to it. "
                "Put its tokenizer in its folder or at tokenizer_name_or_path, or set `retokenize: never` if they do."
            )
        if choice == "auto" and _differ(policy.tokenizer, tokenizer):
            logger.info("scorer %r has another vocabulary or template than the policy: rows are retokenized.", name)
        else:
            keepers[name] = KeepTokens(policy, as_trained=choice == "auto")
    return keepers


def _tokenizer_of(settings: EngineSettings, own_tokenizer: Any) -> Any:
    if settings.model is None:
        return own_tokenizer
    trusted = settings.trust_remote_code
    return model_tokenizer(locate_model(settings.model, settings.revision, trusted), trusted)


def _differ(one: Any, other: Any) -> bool:
    """Whether the same conversation would be other tokens under the two tokenizers."""
    same_template = getattr(one, "chat_template", None) == getattr(other, "chat_template", None)
    return not same_template or one.get_vocab() != other.get_vocab()
