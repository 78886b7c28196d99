"""Giving a scorer the policy's text instead of its tokens, which mean something else to another model."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import PipelineConfig
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.encoding import load_tokenizer
from mindspeed_reward.workers.policy_text import PolicyText

logger = logging.getLogger(__name__)

# What MindSpeed-RL writes into a prompt for each <image>.
_IMAGE_TOKENS = re.compile(r"<\|vision_start\|>(?:<\|image_pad\|>)+<\|vision_end\|>")


@dataclass(frozen=True)
class DockSample(Sample):
    # Outlives `strip_think`, which drops a sample's other ids.
    policy_prompt_ids: tuple[int, ...] = ()


class Retokenizing:
    """With `always` false, only samples that have lost their tokens are read as text.

    `finishes` is for a model with the policy's tokenizer, which keeps the tokens and ends their last turn.
    """

    def __init__(self, text: PolicyText, always: bool, finishes: bool = False) -> None:
        self.always = always
        self._finishes = finishes
        self._transcripts = text.transcripts
        self._prompt_text = lru_cache(maxsize=64)(lambda ids: text.transcripts.text(list(ids)))

    def __call__(self, sample: Sample) -> Sample:
        if not isinstance(sample, DockSample):
            return sample
        transcripts, ids = self._transcripts, sample.response_ids
        if ids is not None and not self.always:
            return self._with_text(sample, ids) if self._finishes else sample
        text = self._prompt_text(sample.policy_prompt_ids)
        # Skipping control tokens alone would leave the template's words, such as `assistant`, in the user's turn.
        prompt, tools = transcripts.prompt(_IMAGE_TOKENS.sub("<image>", text))
        response = sample.response if ids is None else transcripts.response(ids, text).response
        return replace(
            sample,
            prompt=prompt or sample.prompt,
            response=response,
            tools=tools or sample.tools,
            prompt_ids=None,
            response_ids=None,
        )

    def _with_text(self, sample: DockSample, ids: Sequence[int]) -> Sample:
        header = self._transcripts.marks.header
        if not header or min((*sample.policy_prompt_ids, *ids), default=0) < 0:  # the model will fail that row
            return sample
        prompt = self._prompt_text(sample.policy_prompt_ids)
        if header not in prompt:
            return sample
        return replace(sample, prompt=prompt, templated=prompt + self._transcripts.text(ids))


def token_guards(config: PipelineConfig, text: PolicyText | None, own_tokenizer: Any = None) -> dict[str, Retokenizing]:
    """For each scorer that would take the policy's ids for its own. `own_tokenizer` is that of a worker's network."""
    guards = {}
    for name, scorer in config.scorer_classes().items():
        if scorer.reads_token_ids:
            always = _always_retokenizes(name, config.scorers[name], text, own_tokenizer)
            if text is not None:
                finishes = getattr(config.scorers[name], "retokenize", "auto") == "auto"
                guards[name] = Retokenizing(text, always, finishes)
    return guards


def _always_retokenizes(name: str, settings: Any, text: PolicyText | None, own_tokenizer: Any) -> bool:
    if not isinstance(settings, EngineSettings):
        return True  # the vocabulary behind a remote scorer is not known
    choice, tokenizer = getattr(settings, "retokenize", "auto"), None
    if text is not None and settings.model is None:
        tokenizer = own_tokenizer
    elif text is not None and settings.model is not None:
        trusted = settings.trust_remote_code
        tokenizer = load_tokenizer(locate_model(settings.model, settings.revision, trusted), trusted)
    if choice == "always" and tokenizer is None:
        raise ConfigError(
            f"scorer {name!r}: retokenize: always needs the policy's `tokenizer`, and the reward model's, in its "
            "folder or at tokenizer_name_or_path."
        )
    if choice != "auto" or text is None:
        return choice == "always"
    if tokenizer is None:
        logger.warning("scorer %r has no tokenizer to compare with the policy's, and takes its ids as given.", name)
        return False
    if differs := text.differs_from(tokenizer):
        logger.warning("scorer %r has another vocabulary or template than the policy: rows are retokenized.", name)
    return differs
