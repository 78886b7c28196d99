"""The Hugging Face model families that run on Megatron, and their shapes."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindspeed_reward.engine.checkpoints.hub import base_folder
from mindspeed_reward.engine.checkpoints.shape import DeltaNet, Experts, ModelShape
from mindspeed_reward.errors import ModelError, first_line


class UnsupportedModelError(ModelError):
    """A sound model that only transformers can run."""


def _attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _qwen_windows(config: Any) -> dict[int, int]:
    if not (config.use_sliding_window and config.sliding_window):
        return {}
    kinds = getattr(config, "layer_types", None)
    return {
        layer: config.sliding_window
        for layer in range(config.num_hidden_layers)
        if (kinds[layer] == "sliding_attention" if kinds else layer >= config.max_window_layers)
    }


def _one_window(config: Any) -> dict[int, int]:
    return dict.fromkeys(range(config.num_hidden_layers if config.sliding_window else 0), config.sliding_window)


def _mixtral(config: Any) -> dict[str, Any]:
    layers = frozenset(range(config.num_hidden_layers))
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, True, layers)
    return {"windows": _one_window(config), "experts": experts}


def _qwen_experts(config: Any) -> Experts | None:
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return Experts(*sizes, config.norm_topk_prob, layers) if layers and config.num_experts else None


def _qwen3_moe(config: Any) -> dict[str, Any]:
    fields = {"qk_norm": True, "windows": _one_window(config), "experts": _qwen_experts(config)}
    return _attention_biases(config) | fields


def _qwen3_5(config: Any) -> dict[str, Any]:
    if others := set(config.layer_types) - {"linear_attention", "full_attention"}:
        raise UnsupportedModelError(f"it has layers of the kind {min(others)}")
    kinds = config.layer_types[: config.num_hidden_layers]
    delta_net = DeltaNet(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        layers=frozenset(layer for layer, kind in enumerate(kinds) if kind == "linear_attention"),
    )
    if not delta_net.layers or delta_net.taps < 2:
        raise UnsupportedModelError("it has no recurrent layer with a convolution")
    rotary = _rotary_parameters(config)
    rotary_size = int(config.head_dim * rotary.get("partial_rotary_factor", 1))
    if rotary_size % 2 or config.head_dim % 2:
        raise UnsupportedModelError(f"it rotates {rotary_size} of a head's {config.head_dim} numbers")
    return _attention_biases(config) | {
        "delta_net": delta_net,
        "qk_norm": True,
        "attention_gate": True,
        "centred_norms": True,
        "rotary_size": rotary_size,
        "rotary_sections": tuple(rotary.get("mrope_section", _QWEN3_5_SECTIONS)),
    }


def _qwen3_5_moe(config: Any) -> dict[str, Any]:
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    experts = Experts(*sizes, True, frozenset(range(config.num_hidden_layers)), config.shared_expert_intermediate_size)
    return _qwen3_5(config) | {"experts": experts}


def _qwen3_next(config: Any) -> dict[str, Any]:
    if experts := _qwen_experts(config):
        experts = replace(experts, shared_ffn_size=config.shared_expert_intermediate_size)
    return _qwen3_5(config) | {"experts": experts}


# What sets each family apart, as fields of ModelShape.
_FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": lambda config: _attention_biases(config) | {"mlp_bias": config.mlp_bias},
    "mistral": lambda config: {"windows": _one_window(config)},
    "mixtral": _mixtral,
    "qwen2": lambda config: {"qkv_bias": True, "windows": _qwen_windows(config)},
    "qwen3": lambda config: _attention_biases(config) | {"qk_norm": True, "windows": _qwen_windows(config)},
    "qwen3_moe": _qwen3_moe,
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5_moe,
    "qwen3_next": _qwen3_next,
}
# Vision-language models whose language model is one of those.
_VISION_FAMILIES = ("qwen3_5", "qwen3_5_moe")
_QWEN3_5_SECTIONS = (11, 11, 10)  # transformers' default
# Rotary parameters that have fields of their own in ModelShape.
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
# Other kinds change their angles with a sequence's length, so a shared prefix would not be the same for all.
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")


def _rotary_parameters(config: Any) -> dict[str, Any]:
    """As transformers 5 holds them. Version 4 keeps some on the config itself."""
    names = ("rope_theta", "partial_rotary_factor")
    older = {name: value for name in names if (value := getattr(config, name, None)) is not None}
    return older | dict(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {})


def read_shape(folder: Path | str) -> ModelShape:
    from transformers import AutoConfig

    folder = base_folder(Path(folder))
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        cause = first_line(error)
        raise ModelError(f"{Path(folder, 'config.json')} is not a config that transformers reads: {cause}") from error
    is_quantised = getattr(config, "quantization_config", None)
    if config.model_type in _VISION_FAMILIES:
        config = config.text_config
    if config.model_type not in _FAMILIES:
        raise UnsupportedModelError(f"it is a {config.model_type} model, and not one of {', '.join(_FAMILIES)}")

    family = _FAMILIES[config.model_type](config)
    parameters = _rotary_parameters(config)
    rotary = {name: value for name, value in parameters.items() if name not in _NOT_SCALING}
    kind = rotary.setdefault("rope_type", rotary.get("type", "default"))
    for unsupported, feature in (
        (kind not in _ROTARY_KINDS, f"{kind} rotary scaling"),
        (parameters.get("partial_rotary_factor", 1) != 1 and "rotary_size" not in family, "partial rotary embedding"),
        (config.hidden_act not in ("silu", "swish"), f"the activation {config.hidden_act}"),
        (is_quantised or getattr(config, "quantization_config", None), "quantised weights"),
        (not getattr(config, "is_causal", True), "attention in both directions"),
    ):
        if unsupported:
            raise UnsupportedModelError(f"it has {feature}")

    max_length = config.max_position_embeddings
    if kind == "yarn":
        # Qwen's cards add YaRN and leave max_position_embeddings at the unscaled length.
        original = rotary["original_max_position_embeddings"] = (
            rotary.get("original_max_position_embeddings") or max_length
        )
        rotary["factor"] = rotary.get("factor") or max_length / original
        max_length = max(max_length, int(original * rotary["factor"]))
    return ModelShape(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_size=getattr(config, "intermediate_size", None) or config.moe_intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_length=max_length,
        norm_epsilon=config.rms_norm_eps,
        rotary_base=parameters["rope_theta"],
        rotary_scaling={} if kind == "default" else rotary,
        **family,
    )
