"""A judge on our own engine: one forward pass, and the probabilities of the tokens that are verdicts."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_reward.engine.interface import Candidates, Task
from mindspeed_reward.errors import ConfigError, InputError, ModelError
from mindspeed_reward.messages import Message
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.judge.question import Question
from mindspeed_reward.scorers.judge.settings import JudgingSettings
from mindspeed_reward.scorers.judge.verdicts import Verdicts
from mindspeed_reward.scorers.neural.network import NetworkScorer
from mindspeed_reward.thinking import THINK_CLOSE, THINK_OPEN
from mindspeed_reward.tokens.encoding import Encoded
from mindspeed_reward.types import Score

# Each holds its row's text once more. This many still fill an accelerator's calls.
_QUESTIONS_AT_ONCE = 8192
_ADVICE = "the model must answer at once. Turn its thinking off with `chat_template_kwargs`, or reword the question"


class LocalJudge(NetworkScorer):
    """A judge on our own engine, which reads each verdict's probability."""

    task = Task.LOG_LIKELIHOOD
    asks = True

    def __init__(self, settings: JudgingSettings, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._turn = asyncio.Semaphore(_QUESTIONS_AT_ONCE)
        try:
            super().__init__(settings)
        except ModelError as error:
            error.args = (f"{error} (With no `base_url`, a judge's `model` is loaded here.)",)
            raise

    async def ask(self, write: Callable[[], Question], about: Sequence[Sample]) -> Score:
        async with self._turn:
            try:
                has_images = any(sample.images for sample in about)  # reading them would hold up the event loop
                question = await asyncio.to_thread(write) if has_images else write()
            except InputError as error:
                return Score(error=str(error))
            system: list[Message] = [{"role": "system", "content": question.system}] if question.system else []
            parts: list[dict[str, Any]] = [{"type": "image"} for _ in question.images]
            content = [*parts, {"type": "text", "text": question.text}] if parts else question.text
            prompt: list[Message] = [*system, {"role": "user", "content": content}]
            first = about[0]
            return await self.score(Sample(first.id, group_key=first.group_key, prompt=prompt, images=question.images))

    def _check_model(self, tokenizer: Any) -> None:
        if tokenizer is None:
            raise ModelError(f"{self.folder} has no tokenizer, and a judge reads text.")
        self.control_tokens: Sequence[str] = _control_tokens(tokenizer)
        # Every spelling counts, as it does among a server's candidates: "Yes", " yes", "YES".
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self._candidates = {token: text for token, text in enumerate(texts) if self._verdicts.score(text)}
        whole = {text.strip() for text in self._candidates.values()}
        if split := [word for word in self._verdicts.spellings if word not in whole]:
            raise ConfigError(
                f"the verdict {split[0]!r} is not one token of this model, so one forward pass cannot give its "
                "probability. Give `choices` of one token each, or use a server and `verdict: text`."
            )
        self._candidate_ids = list(self._candidates)

    def _read(self, row: Encoded) -> Candidates:
        return Candidates(self._candidate_ids)

    def _score(self, row: Encoded, outputs: NDArray[np.float32]) -> Score:
        candidates = zip(self._candidates.values(), outputs.tolist(), strict=True)
        return self._verdicts.from_probabilities(candidates, _ADVICE)


def _control_tokens(tokenizer: Any) -> list[str]:
    """Its special tokens, and the others that its chat template writes. A response's thinking keeps its tags."""
    template = str(tokenizer.chat_template or "")
    added = tokenizer.added_tokens_decoder.values()
    tokens = {token.content for token in added if token.special or token.content in template}
    return sorted(token for token in tokens - {THINK_OPEN, THINK_CLOSE} if len(token.strip()) > 1)
