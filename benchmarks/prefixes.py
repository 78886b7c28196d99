"""Every prefix of one response, with the cache on and off. The model is tiny, so that the planning shows.

python -m benchmarks.prefixes [--tokens 1000]
"""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import LlamaConfig, LlamaForSequenceClassification

from benchmarks.speed_report import FLOAT32_TOLERANCE
from mindspeed_reward.engine.interface import Engine, Request, Task, Tokens
from mindspeed_reward.engine.launch.opening import open_engine
from mindspeed_reward.engine.settings import EngineSettings

_VOCABULARY, _PROMPT = 512, 50
ENDINGS = {"as they are": [], "each with an end of turn": [0]}


def save_model(folder: Path, context: int) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=_VOCABULARY, max_position_embeddings=context, num_labels=1, **sizes)
    LlamaForSequenceClassification(config).save_pretrained(folder)


def timed(engine: Engine, rows: list[Tokens]) -> tuple[float, NDArray[np.float32]]:
    started = time.perf_counter()
    values = np.stack(engine.run([Request(row) for row in rows]).arrays)
    return time.perf_counter() - started, values


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=1000)
    length, generator, difference = _PROMPT + parser.parse_args().tokens, np.random.default_rng(0), 0.0
    with tempfile.TemporaryDirectory() as scratch:
        save_model(folder := Path(scratch), length + 1)
        with (
            closing(open_engine(folder, EngineSettings(device="cpu"), Task.REWARD)) as cached,
            closing(open_engine(folder, EngineSettings(device="cpu", cache_mb=0), Task.REWARD)) as uncached,
        ):
            for name, ending in ENDINGS.items():
                seconds = []
                for _ in range(4):  # the first warms up
                    tokens = generator.integers(1, _VOCABULARY, length)
                    rows = [np.append(tokens[: end + 1], ending).astype(np.int32) for end in range(_PROMPT, length)]
                    (on, values), (off, expected) = timed(cached, rows), timed(uncached, rows)
                    seconds.append((on, off))
                    difference = max(difference, np.abs(values - expected).max())
                on, off = np.median(seconds[1:], axis=0)
                print(f"{len(rows):,} prefixes, {name}: {on:.2f} s, {on / off:.2f} times as long as with no cache.")
    return int(difference > FLOAT32_TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
