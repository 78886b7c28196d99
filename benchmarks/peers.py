"""OpenVINO and CTranslate2 as peers on a CPU, in float32. Each is optional: `pip install openvino ctranslate2`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.contenders import Setup
from benchmarks.workloads import Row, token_lists
from mindspeed_reward.tokens.loading import load_tokenizer


class _LastTokenScore(torch.nn.Module):
    """A reward model in a form that can be traced: one row, with its causal mask as an input."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.model.base_model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
        return self.model.score(states[:, -1])


def _traced_inputs(tokens: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    mask = torch.full((1, 1, len(tokens), len(tokens)), torch.finfo(torch.float32).min).triu_(1)
    return torch.tensor([tokens]), mask


class OpenVino:
    """Scores one row at a time."""

    def __init__(self, setup: Setup) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing OpenVINO reports home
        import openvino

        self._tokenizer = load_tokenizer(setup.folder)
        with torch.no_grad():
            graph = openvino.convert_model(
                _LastTokenScore(setup.folder).eval(),
                example_input=_traced_inputs(range(9)),
                input=[[1, -1], [1, 1, -1, -1]],
            )
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": setup.threads}
        self._model = openvino.compile_model(graph, "CPU", options | {"PERFORMANCE_HINT": "LATENCY"})

    def score(self, rows: Sequence[Row], way: str) -> list[float]:
        scores = []
        for tokens in token_lists(self._tokenizer, rows):
            inputs = [tensor.numpy() for tensor in _traced_inputs(tokens)]
            scores.append(float(self._model(inputs, share_inputs=True)[0][0, 0]))
        return scores

    def close(self) -> None:
        del self._model


class Ctranslate2:
    """A language model that gives each token's log-probability. It has no reward heads."""

    def __init__(self, setup: Setup) -> None:
        import ctranslate2

        converted = str(setup.scratch / "ctranslate2")
        ctranslate2.converters.TransformersConverter(str(setup.folder)).convert(converted, quantization="float32")
        self._generator = ctranslate2.Generator(converted, compute_type="float32", intra_threads=setup.threads)
        self._tokenizer = load_tokenizer(setup.folder)

    def log_probabilities(self, sequences: Sequence[list[int]], batch_size: int) -> list[Any]:
        """Of every token but each row's first. It sorts the rows by length itself."""
        pieces = [self._tokenizer.convert_ids_to_tokens(tokens) for tokens in sequences]
        results = self._generator.score_batch(pieces, max_batch_size=batch_size, max_input_length=0)
        return [result.log_probs for result in results]
