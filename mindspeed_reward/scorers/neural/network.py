"""What the scorers that run a network have in common: an engine, an encoder, and batching between them."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from mindspeed_reward.engine.checkpoints.hub import base_folder, locate_model
from mindspeed_reward.engine.interface import Candidates, Engine, Head, LogProbs, Replicated, Request, Task
from mindspeed_reward.engine.packing.sizes import call_tokens, overlapping_call_rows
from mindspeed_reward.engine.settings import EngineSettings
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import Scorer
from mindspeed_reward.scorers.neural.batching import Batcher
from mindspeed_reward.scorers.neural.shared_engines import SharedEngine, hold_engine
from mindspeed_reward.scorers.neural.trial_inputs import FolderTrialInputs
from mindspeed_reward.scorers.settings import folder_or_hub_name
from mindspeed_reward.tokens.encoding import Encoded, Encoder, EncodingError
from mindspeed_reward.tokens.loading import model_tokenizer
from mindspeed_reward.tokens.turn_ends import TurnEnd
from mindspeed_reward.types import Score

logger = logging.getLogger(__name__)


class NetworkSettings(Scorer.Settings, EngineSettings):
    """The keys of every scorer that runs a network."""

    free_keys = frozenset({"parallel", "threads", "token_budget", "cache_mb", "rank_timeout"})

    def anchored(self, folder: Path) -> dict[str, Any]:
        return {"model": folder_or_hub_name(self.model, folder)}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"model": None}

    def locate(self) -> Path:
        """The model's folder, downloaded if need be."""
        return locate_model(self.model or "", self.revision, self.trust_remote_code)

    def files(self) -> dict[str, Path]:
        phrase = "the model of {scorer} (its weights, tokenizer or config.json)"
        if not self.model:
            return super().files()
        base = base_folder(folder := self.locate())
        return super().files() | {phrase: folder} | ({"the base model of {scorer}": base} if base != folder else {})


class NetworkScorer(Scorer):
    """A scorer that turns samples into tokens, runs them through an engine in batches, and scores the arrays.

    A subclass says what to read from each row (`_read`) and what score the array gives (`_score`).
    With an engine given, nothing is loaded, and closing the engine stays with the caller.
    """

    task: Task
    # Its samples are prompts, and it reads what the model would answer.
    asks = False
    # Whether `overlong: truncate` is open to it.
    may_truncate = True
    applies_timeout = needs_prompt = shares_prompts = loads_slowly = reads_token_ids = True

    def __init__(
        self, settings: NetworkSettings, engine: Engine | None = None, tokenizer: Any = None, folder: Path | None = None
    ) -> None:
        super().__init__(settings)
        self.folder = folder
        self._owns_engine = engine is None
        self._weights_digest: str | None = None
        if engine is None:
            if settings.model is None:
                raise ConfigError("A scorer that runs a model needs `model`: a hub name or a folder.")
            self.folder = settings.locate()
            tokenizer = model_tokenizer(self.folder, settings.trust_remote_code) if tokenizer is None else tokenizer
        self._check_model(tokenizer)
        if engine is None:
            self._shared = self._open_engine(settings)
        else:
            self._shared = SharedEngine(engine)
        self._engine = engine = self._shared.engine
        self._engine_lock = self._shared.lock
        self._overlaps = isinstance(engine, Replicated) and settings.parallel.copies > 1
        self.replicas = settings.parallel.dp
        self._told_of_truncation = False
        try:
            self._encoder = Encoder(
                tokenizer,
                engine.info.vocab_size,
                _max_length(settings, engine),
                truncate=settings.overlong == "truncate",
                may_truncate=self.may_truncate,
                find_responses=self.task is Task.LOG_LIKELIHOOD and not self.asks,
                asks=self.asks,
                turn_end=self._turn_end(tokenizer),
                template_variables=settings.chat_template_kwargs,
                processor=_image_processor(engine),
            )
            self._prepare()
            self._batcher = Batcher(
                self._encode,
                self._run,
                call_tokens(_device_kind(settings, engine), settings.parallel, settings.token_budget),
                settings.timeout,
                stoppable=self._owns_engine,  # the ranks of a given engine would fall out of step if one stopped early
                turn=self._shared.turn,
                overlapping_rows=overlapping_call_rows(settings.parallel) if self._overlaps else None,
            )
        except BaseException:
            self._close_engine()
            raise

    def _open_engine(self, settings: NetworkSettings) -> SharedEngine:
        from mindspeed_reward.engine.checkpoints.digest import weights_digest
        from mindspeed_reward.engine.launch.opening import open_engine

        assert self.folder is not None
        self._weights_digest = weights_digest(self.folder)
        load = partial(open_engine, self.folder, settings, self.task, FolderTrialInputs(self.folder))
        return hold_engine(self.folder, settings, self.task, load)

    def weights_digest(self) -> str | None:
        return self._weights_digest

    def _turn_end(self, tokenizer: Any) -> TurnEnd:
        return "template"

    def _check_model(self, tokenizer: Any) -> None:
        """Check the settings against the model's folder, before the wait for its weights."""

    def _encode(self, samples: Sequence[Sample]) -> list[Encoded | EncodingError]:
        return self._encoder.encode(samples)

    def _read(self, row: Encoded) -> Head | LogProbs | Candidates:
        return Head(row.positions)

    def _request(self, row: Encoded) -> Request:
        pair_start = row.response_start if self._encoder.reads_pairs else None
        return Request(row.tokens, self._read(row), row.images, row.reusable, pair_start)

    def _prepare(self) -> None:
        """Check the settings against the open engine."""

    def _score(self, row: Encoded, outputs: NDArray[Any]) -> Score:
        """The score of a row, from the array that answers its `_read`."""
        raise NotImplementedError

    async def score(self, sample: Sample) -> Score:
        return await self._batcher.score(sample)

    def new_encoder(self) -> Encoder:
        """One like the model's, for another thread."""
        return copy.deepcopy(self._encoder)

    def take_counts(self) -> Mapping[str, float]:
        return self._batcher.take_counts()

    def sleep(self) -> None:
        with self._engine_lock:
            self._engine.sleep()

    def wake(self) -> None:
        with self._engine_lock:
            self._engine.wake()

    def close(self) -> None:
        self._batcher.close()
        self._close_engine()

    def _close_engine(self) -> None:
        if self._owns_engine:
            self._owns_engine = False
            self._shared.release()

    def _run(self, rows: Sequence[Encoded], halfway: Callable[[], object]) -> tuple[list[Score], int]:
        requests = [self._request(row) for row in rows]
        if self._overlaps and isinstance(self._engine, Replicated):
            result = self._engine.run_overlapping(requests, halfway)
        else:
            with self._engine_lock:
                result = self._engine.run(requests)
        scores = []
        for position, row in enumerate(rows):
            error = result.errors.get(position)
            score = Score(error=error) if error else self._score(row, result.arrays[position])
            if row.unseen:
                score = replace(score, extras={**score.extras, "dropped_characters": row.unseen})
            scores.append(self._noting_truncation(score, row) if row.dropped else score)
        return scores, result.tokens_computed

    def _noting_truncation(self, score: Score, row: Encoded) -> Score:
        if not self._told_of_truncation:
            self._told_of_truncation = True
            logger.warning("Rows longer than %d tokens are cut to their ending, and counted.", len(row.tokens))
        return replace(score, extras={**score.extras, "truncated_tokens": row.dropped})


def _image_processor(engine: Engine) -> Any:
    folder, image_token = engine.info.processor_folder, engine.info.image_token
    if folder is None or image_token is None:
        return None
    from mindspeed_reward.tokens.image_inputs import ImageProcessor

    return ImageProcessor(Path(folder), image_token)


def _max_length(settings: EngineSettings, engine: Engine) -> int:
    context = engine.info.max_length
    if settings.max_length is not None and settings.max_length > context:
        logger.warning("max_length is %d, but the model's context of %d is the limit.", settings.max_length, context)
    return min(settings.max_length or context, context)


def _device_kind(settings: EngineSettings, engine: Engine) -> str:
    """Replicas on a cluster may have accelerators that this machine lacks."""
    from mindspeed_reward.engine.devices import resolve_kind

    if isinstance(engine, Replicated):
        return engine.device_kind
    return resolve_kind("auto") if settings.device == "auto" else settings.device
