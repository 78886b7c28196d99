"""transformers and vLLM, from token rows to scores."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

PEER_BATCH = 8
_PIECE = 1024  # tokens of a long row at a time: in float32, attention may hold all of its logits at once


class TransformersPeer:
    """A reward model under plain transformers."""

    def __init__(self, folder: Path, dtype: str, device: str) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, logging

        logging.disable_progress_bar()
        model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=getattr(torch, dtype))
        self._model = model.to(device).eval()

    def score(self, rows: Sequence[list[int]], size: int = PEER_BATCH, by_length: bool = True) -> list[float]:
        order = sorted(range(len(rows)), key=lambda row: len(rows[row]) if by_length else row)
        scores: dict[int, float] = {}
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            scores.update(zip(batch, self._forward([rows[row] for row in batch]), strict=True))
        return [scores[row] for row in range(len(rows))]

    def score_each_token(self, row: list[int]) -> list[float]:
        import torch
        from transformers import DynamicCache

        backbone, scores = self._model.base_model, []
        keyword = "cache" if "cache" in inspect.signature(backbone.forward).parameters else "past_key_values"
        cache = {keyword: DynamicCache(config=self._model.config)}  # releases differ in what they call it
        with torch.inference_mode():
            for piece in torch.tensor([row], device=self._model.device).split(_PIECE, dim=1):
                states = backbone(input_ids=piece, use_cache=True, **cache).last_hidden_state
                scores += self._model.score(states)[0, :, 0].tolist()
        return scores

    def _forward(self, batch: list[list[int]]) -> list[float]:
        import torch

        # A pad id that ends no row, so that transformers reads each true last token.
        pad = self._model.config.pad_token_id = min(set(range(len(batch) + 1)) - {tokens[-1] for tokens in batch})
        width = max(map(len, batch))
        padded = [tokens + [pad] * (width - len(tokens)) for tokens in batch]
        real = [[1] * len(tokens) + [0] * (width - len(tokens)) for tokens in batch]
        with torch.inference_mode():
            ids, mask = torch.tensor([padded, real], device=self._model.device)
            return self._model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, 0].tolist()

    def close(self) -> None:
        del self._model


class VllmPeer:
    """A reward model under vLLM, with prefix caching."""

    def __init__(self, folder: Path, dtype: str, **options: Any) -> None:
        from vllm import LLM

        # The other contenders hold their own copies on the same GPU.
        self._model = LLM(
            model=str(folder),
            runner="pooling",
            dtype=dtype,
            enable_prefix_caching=True,
            gpu_memory_utilization=0.3,
            **options,
        )

    def score(self, rows: Sequence[list[int]]) -> list[float]:
        from vllm import PoolingParams

        prompts = [{"prompt_token_ids": tokens} for tokens in rows]
        results = self._model.classify(prompts, pooling_params=PoolingParams(use_activation=False), use_tqdm=False)
        return [result.outputs.probs[0] for result in results]

    def close(self) -> None:
        del self._model
