"""llama.cpp as a peer: its server reads the same tokens, at the same precision and threads, with its cache on."""

import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import httpx

from benchmarks.contenders import Setup
from benchmarks.workloads import Row, token_lists
from mindspeed_reward.errors import ModelError, RewardError, import_extra
from mindspeed_reward.tokens.loading import load_tokenizer

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_LONGEST_ROW = 8192
_START_SECONDS = 300


class LlamaCpp:
    def __init__(self, setup: Setup) -> None:
        weights, log = setup.scratch / f"{setup.dtype}.gguf", setup.scratch / "llama-server.log"
        write_gguf(setup.folder, weights, setup.dtype)
        self._tokenizer = load_tokenizer(setup.folder)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # Of its two 16-bit caches, f16 is the one with fast attention.
        precision = "f32" if setup.dtype == "float32" else "f16"
        options = {
            "--model": weights,
            "--host": "127.0.0.1",
            "--port": port,
            "--threads": setup.threads,
            "--parallel": 1,
            "--ctx-size": _LONGEST_ROW,
            "--cache-type-k": precision,
            "--cache-type-v": precision,
            "--flash-attn": "on",
        }
        command = [str(setup.llama_server), "--offline", *(str(word) for option in options.items() for word in option)]
        with log.open("wb") as output:
            self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
        if not self._becomes_ready():
            self.close()
            raise RewardError(f"llama-server did not start:\n{log.read_text(errors='replace')[-2000:]}")

    def _becomes_ready(self) -> bool:
        deadline = time.monotonic() + _START_SECONDS
        while self._server.poll() is None and time.monotonic() < deadline:
            try:
                if self._client.get("/health").is_success:
                    return True
            except httpx.TransportError:
                pass
            time.sleep(0.1)
        return False

    def score(self, rows: Sequence[Row], way: str) -> None:
        self.read(token_lists(self._tokenizer, rows))

    def read(self, sequences: Sequence[list[int]]) -> None:
        # In sorted order each row follows the one that it shares most with, which is the best case for one slot.
        for tokens in sorted(sequences):
            request = {"prompt": tokens, "n_predict": 1, "temperature": 0, "cache_prompt": True}
            timings = self._client.post("/completion", json=request).raise_for_status().json()["timings"]
            if timings["prompt_n"] + timings["cache_n"] != len(tokens):
                raise RewardError(f"llama-server did not read all {len(tokens)} tokens of a row: {timings}")

    def close(self) -> None:
        self._client.close()
        self._server.kill()
        self._server.wait()


def write_gguf(folder: Path, file: Path, dtype: str) -> None:
    """For timing only: the backbone's arithmetic, with no head, no rotary scaling and a placeholder vocabulary."""
    import torch

    from mindspeed_reward.engine.checkpoints.transformers_loading import load_config, load_model
    from mindspeed_reward.engine.interface import Task

    gguf = import_extra("gguf", "benchmark", "The llama.cpp peer")
    config = load_config(folder)
    if config.model_type not in _ARCHITECTURES:
        raise ModelError(f"No GGUF is written for {config.model_type} models. Leave llama.cpp out of --contenders.")
    architecture = _ARCHITECTURES[config.model_type]
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<0x0A>", *(f"t{index}" for index in range(1, config.vocab_size))])

    member = next(member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, config.num_hidden_layers)
    for name, weight in load_model(folder, config, Task.FEATURES, getattr(torch, dtype)).state_dict().items():
        stored_name = names.get_name(f"model.{name}", try_suffixes=(".weight", ".bias"))
        if dtype == "bfloat16" and weight.dim() == 2:
            writer.add_tensor(stored_name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(stored_name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
