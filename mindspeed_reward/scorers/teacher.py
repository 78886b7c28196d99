"""A teacher for distillation: a language model's log-probabilities of the policy's own tokens."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from mindspeed_reward.engine.interface import LogProbs, Task
from mindspeed_reward.errors import ConfigError, InputError, ModelError
from mindspeed_reward.rollout import Rollout, Vocabulary
from mindspeed_reward.rows.cells import parse_collection
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.neural.network import NetworkScorer, NetworkSettings
from mindspeed_reward.settings import Number
from mindspeed_reward.tokens.encoding import Encoded, EncodingError, or_error
from mindspeed_reward.tokens.loading import vocabulary_of
from mindspeed_reward.tokens.policy import Policy
from mindspeed_reward.types import Score

MAX_TOP_K = 1024
MAX_VALUES = 2**26  # log-probabilities of one row, which take 256 MB
# The server's routes put a LogProbs here, in place of the scorer's settings. No file or request can hold one.
READ_COLUMN = "_read"
_MOST_CHARACTERS_IN_A_TOKEN = 64


class TeacherSettings(NetworkSettings):
    type: str = "teacher"
    # The teacher's score is multiplied by this. By default it adds nothing to the reward.
    weight: Number = 0.0
    # How many of the likeliest tokens to give at each position.
    top_k: int = Field(default=0, ge=0, le=MAX_TOP_K)
    # The logits are divided by this.
    temperature: Number = Field(default=1.0, gt=0)
    # On a dock, the column that gets this teacher's `logprobs`.
    dock_column: str | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _keeps_every_token(self) -> "TeacherSettings":
        for key, drops_tokens in (
            ("overlong: truncate", self.overlong == "truncate"),
            ("strip_think", self.strip_think),
        ):
            if drops_tokens:
                raise ValueError(
                    f"a teacher's arrays line up with every token of a response, so it cannot take `{key}`"
                )
        return self


@dataclass(frozen=True, kw_only=True)
class _TeacherRow(Encoded):
    """A row's tokens, with what the teacher is to read at them."""

    read: LogProbs
    # Which of the response's tokens the policy wrote. None for a request to a route, which has no score.
    mask: NDArray[np.bool_] | None


class TeacherScorer(NetworkScorer):
    """The `teacher` scorer. Its score is the mean log-probability of the tokens that the policy wrote."""

    Settings: TypeAlias = TeacherSettings
    task = Task.LOG_LIKELIHOOD
    is_teacher = True
    may_truncate = False
    reads_token_ids = False  # it reads `Sample.rollout`

    def check_policy(self, policy: Policy) -> None:
        # A token that only one of them has matters only in a rollout that holds it.
        in_both = policy.vocabulary.used_by(list(self._vocabulary.added) if self._vocabulary else [])
        self._check_vocabulary(in_both)

    async def score(self, sample: Sample) -> Score:
        if sample.rollout and sample.rollout.vocabulary:
            self._check_vocabulary(sample.rollout.vocabulary)
        return await super().score(sample)

    def tokenize(self, text: str) -> list[int]:
        """A plain prompt's tokens. Any thread may call it."""
        if self._tokenizer is None:
            raise InputError("This teacher has no tokenizer. Send token ids.")
        if len(text) > self._engine.info.max_length * _MOST_CHARACTERS_IN_A_TOKEN:
            raise InputError(f"A text of {len(text):,} characters is longer than the teacher's context.")
        with self._spare_tokenizer_lock:
            return self._spare_tokenizer(text.encode(errors="replace").decode(), verbose=False)["input_ids"]

    def token_text(self, token: int) -> str:
        """Any thread may call it."""
        with self._spare_tokenizer_lock:
            return "" if self._tokenizer is None else self._spare_tokenizer.decode([token])

    def _check_model(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = None if tokenizer is None else vocabulary_of(tokenizer)
        # The first belongs to the thread that encodes rows.
        self._spare_tokenizer = copy.deepcopy(tokenizer)
        self._spare_tokenizer_lock = threading.Lock()

    def _prepare(self) -> None:
        if self.settings.top_k > (size := self._engine.info.vocab_size):
            raise ConfigError(f"`top_k` is {self.settings.top_k}, and the teacher has only {size} tokens.")

    def _check_vocabulary(self, of_policy: Vocabulary) -> None:
        name = self.settings.model or self.folder
        if self._vocabulary is None:
            raise ModelError(f"The teacher {name} has no tokenizer to compare with the policy's. Add its files.")
        if difference := of_policy.difference(self._vocabulary):
            raise ModelError(
                f"The teacher {name} has another vocabulary than the policy: {difference}. "
                "It scores the policy's tokens as they are, so choose a teacher with the policy's tokenizer."
            )

    def _encode(self, samples: Sequence[Sample]) -> list[Encoded | EncodingError]:
        rows = self._encoder.encode(list(map(_with_rollout_ids, samples)))
        return [
            row if isinstance(row, EncodingError) else or_error(self._with_read, row, sample)
            for row, sample in zip(rows, samples, strict=True)
        ]

    def _with_read(self, row: Encoded, sample: Sample) -> Encoded:
        read = sample.columns.get(READ_COLUMN)
        mask = None
        if not isinstance(read, LogProbs):
            mask = self._mask(row, sample)
            asked = _asked_ids(sample.columns.get("asked_ids"), len(mask), self._engine.info.vocab_size)
            read = LogProbs(row.response_start, self.settings.top_k, asked, self.settings.temperature)
        if (count := value_count(len(row.tokens), read)) > MAX_VALUES:
            raise EncodingError(_too_many(count))
        return _TeacherRow(**vars(row), read=read, mask=mask)

    def _mask(self, row: Encoded, sample: Sample) -> NDArray[np.bool_]:
        prompt, response = np.split(row.tokens, [row.response_start])
        if not len(prompt):
            raise EncodingError("the row has no prompt, so nothing predicts the response's first token")
        rollout = sample.rollout
        if rollout is None and len(sample.response_messages) > len(sample.policy_turns):
            unread = Sample(sample.id, rollout=Rollout(prompt.tolist(), response.tolist()))
            rollout = self._as_policy.read(unread).rollout
        mask = np.ones(len(response), bool) if rollout is None or rollout.mask is None else np.array(rollout.mask, bool)
        if not mask.any():
            raise EncodingError("the response has no token that the policy wrote")
        return mask

    @cached_property
    def _as_policy(self) -> Policy:
        """Finds the assistant's turns among the tokens of an episode that came as text."""
        return Policy(self._tokenizer, self.settings.chat_template_kwargs)

    def _read(self, row: Encoded) -> LogProbs:
        assert isinstance(row, _TeacherRow)
        return row.read

    def _score(self, row: Encoded, outputs: NDArray[Any]) -> Score:
        assert isinstance(row, _TeacherRow)
        arrays = {"ids": row.tokens[row.read.start :].astype(np.int64), "logprobs": outputs["logprobs"].copy()}
        if row.read.top_k or row.mask is None:
            arrays["top_ids"] = outputs["top_ids"].astype(np.int64)
            arrays["top_logprobs"] = outputs["top_logprobs"].copy()
        if row.read.asked_ids is not None:
            arrays["asked_logprobs"] = outputs["asked_logprobs"].copy()
        if row.mask is None:
            return Score(tokens=arrays)
        own = arrays["logprobs"][row.mask]
        reason = f"This is the teacher's mean log-probability of the {len(own):,} tokens that the policy wrote."
        return Score(float(own.mean(dtype=np.float64)), tokens=arrays, reason=reason)


def value_count(length: int, read: LogProbs) -> int:
    """How many log-probabilities a read gives for a sequence of this length."""
    asked = 0 if read.asked_ids is None else read.asked_ids.shape[-1]
    return (length - read.start + read.next_token) * (1 + read.top_k + asked)


def check_value_count(positions: int, width: int) -> None:
    """Raises InputError for a table that no row may have, before it is built."""
    if positions * width > MAX_VALUES:
        raise InputError(f"In the body, {_too_many(positions * width)}.")


def _too_many(count: int) -> str:
    return f"one row asks for {count:,} log-probabilities, and the limit is {MAX_VALUES:,}; ask for fewer at each token"


def _with_rollout_ids(sample: Sample) -> Sample:
    """The sample with the policy's tokens, if it has them, where a model takes tokens as they are."""
    if sample.rollout is not None:
        sample = replace(sample, prompt_ids=sample.rollout.prompt_ids, response_ids=sample.rollout.response_ids)
    return sample if sample.response_ids is None else replace(sample, templated=None)


def _asked_ids(given: Any, tokens: int, vocab_size: int) -> NDArray[np.int32] | None:
    """The column `asked_ids`, which may be a table, or its text in a CSV file."""
    if given is None or (isinstance(given, str) and not given.strip()):
        return None
    wanted = f"`asked_ids` should be {tokens:,} lists of token ids, one for each response token and all equally long"
    try:
        rows: Any = parse_collection(given) if isinstance(given, str) else given
        ids = np.stack([np.asarray(row) for row in rows])
    except (TypeError, ValueError):
        raise EncodingError(wanted) from None
    if ids.ndim != 2 or len(ids) != tokens or (ids.size and ids.dtype.kind not in "iu"):
        raise EncodingError(f"{wanted}, but it has the shape {list(ids.shape)} and the type {ids.dtype}")
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise EncodingError(f"`asked_ids` holds {outside[0]}, which is outside the teacher's {vocab_size:,} tokens")
    return ids.astype(np.int32)
