"""The host memory that the weights of several sleeping replicas take on one node.

    python -m benchmarks.sleeping

Each replica is a process. Its memory is its proportional set size, which divides a shared page among its holders, less
what it held before it loaded the model. The replicas run on the CPU, so this shows the host's side alone.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import transformers

from benchmarks.workloads import BACKBONE
from mindspeed_reward.engine.checkpoints.hub import locate_model
from mindspeed_reward.engine.checkpoints.weights import StoredWeights
from mindspeed_reward.engine.devices import cpu
from mindspeed_reward.engine.devices.base import Projection
from mindspeed_reward.engine.interface import Engine, Request, Task
from mindspeed_reward.engine.launch.opening import open_engine
from mindspeed_reward.engine.settings import EngineSettings

_POLL_SECONDS = 0.1
_engines: list[Engine] = []


def _load(folder: Path, settings: EngineSettings) -> None:
    cpu.fastest_projection = lambda dtype: Projection  # an accelerator's; oneDNN's weights cannot be shared
    _engines.append(open_engine(folder, settings, Task.FEATURES, asleep=True))


def _step() -> None:
    """As in one step of training: wake, score and sleep."""
    if errors := _engines[-1].run([Request(np.arange(64, dtype=np.int32))]).errors:
        raise RuntimeError(errors)
    _engines[-1].sleep()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=BACKBONE)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--engine", default="auto", choices=("auto", "transformers"))
    arguments = parser.parse_args()

    folder = locate_model(arguments.model)
    settings = EngineSettings(device="cpu", dtype="float32", engine=arguments.engine, threads=1)
    sizes = StoredWeights(folder).sizes
    one_copy = 4 * sum(np.prod(size) for name, size in sizes.items() if not name.startswith("lm_head"))
    print(f"One copy of the weights is {one_copy / 1e6:.0f} MB.")

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        replicas = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(arguments.replicas)]

        def held() -> int:
            return sum(child.memory_full_info().pss for child in psutil.Process().children())

        def on_all(*call: Any) -> tuple[int, int]:
            """What the replicas hold once all have made the call, and the most that they held meanwhile."""
            calls, peak = [replica.submit(*call) for replica in replicas], 0
            while wait(calls, _POLL_SECONDS).not_done:
                peak = max(peak, held())
            for each in calls:
                each.result()
            time.sleep(_POLL_SECONDS)
            return held(), max(peak, held())

        # A tiny model goes first, so that the libraries which loading imports do not count as weights.
        tiny = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=1, vocab_size=64, pad_token_id=None)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tiny)
        on_all(_load, tiny, settings)
        before, _ = on_all(_step)

        for event, call in (("loading", (_load, folder, settings)), ("a step", (_step,)), ("another step", (_step,))):
            after, peak = ((size - before) / one_copy for size in on_all(*call))
            print(f"After {event}, {len(replicas)} sleeping replicas hold {after:.2f} copies. The peak was {peak:.2f}.")


if __name__ == "__main__":
    main()
