"""Tiny random language models of many families, each with what sets it apart switched on."""

import pytest
import torch
import transformers
from packaging.version import Version

from tests.tiny_models import _randomise

_DECODER = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 288,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Longer than the probe's rows, and shorter than the tests'.
_WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_NO_GROUPS = {"num_key_value_heads": None, "head_dim": None}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}

ON_THE_TREE = {
    "gemma2": _WINDOWS | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 5},
    "gemma3_text": _WINDOWS | {"query_pre_attn_scalar": 5},
    "phi3": {"sliding_window": 40},
    "olmo2": {},
    "qwen3_moe": _EXPERTS,
    "gpt_oss": _WINDOWS | _LOCAL_EXPERTS,
    "deepseek_v3": _ROUTED | _LATENT | {"num_key_value_heads": 4},
    "apertus": {},
    "arcee": {},
    "cohere": {"logit_scale": 0.5},
    "cohere2": _WINDOWS,
    "ernie4_5": {},
    "exaone4": _WINDOWS,
    "gemma": {},
    "glm4": {},
    "glm4_moe": _ROUTED,
    "gpt2": _NO_GROUPS | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _NO_GROUPS,
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    "granitemoe": _LOCAL_EXPERTS,
    "llama": {},
    "ministral": _WINDOWS,
    "mixtral": _LOCAL_EXPERTS | {"sliding_window": 40},
    "olmo": {},
    "olmo3": _WINDOWS,
    "olmoe": _EXPERTS,
    "opt": _NO_GROUPS | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "phi": {},
    "phimoe": _LOCAL_EXPERTS | {"sliding_window": 40},
    "qwen2_moe": _EXPERTS | _WINDOWS | {"use_sliding_window": True, "shared_expert_intermediate_size": 16},
    "seed_oss": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "stablelm": {},
    "starcoder2": {"sliding_window": 40},
}
FROM_STATES = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": _LOCAL_EXPERTS | {"attention_chunk_size": 40, "intermediate_size_mlp": 48},
    "bloom": _NO_GROUPS,
}
LONGROPE = {"rope_scaling": _LONGROPE, "original_max_position_embeddings": 90}
IS_BEFORE_5_11 = Version(transformers.__version__) < Version("5.11")
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
# There these cannot run on the tree, or from states, so they take the next way.
FROM_STATES_IN_4 = ("gpt2", "granitemoe", "olmoe", "opt", "stablelm")
PADDED_IN_4 = ("phimoe", "qwen2_moe", "qwen3_next", "lfm2")


def save_family(folder, family, *, auto=transformers.AutoModelForCausalLM, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    fields = _DECODER | (ON_THE_TREE | FROM_STATES)[family] | changes
    config = transformers.AutoConfig.for_model(family, **{k: v for k, v in fields.items() if v is not None})
    model = auto.from_config(config)
    _randomise(model, seed=0)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.copy_(torch.linspace(-0.2, 0.2, len(buffer)))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    return folder
