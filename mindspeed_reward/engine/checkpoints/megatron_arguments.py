"""A model's shape from Megatron's arguments, as MindSpeed-RL's `megatron_config` or a checkpoint holds them."""

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from mindspeed_reward.engine.checkpoints.shape import Experts, ModelShape
from mindspeed_reward.errors import ModelError

# The values that our network computes. An absent argument passes: a checkpoint's weights give most such models away.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "swiglu": (True,),
    "position_embedding_type": ("rope",),
    "multi_latent_attention": (False,),
    "experimental_attention_variant": (),
    "linear_attention_type": (),
    "attention_output_gate": (False,),
    "rotary_percent": (1,),
    "partial_rotary_factor": (1,),
    "rotary_interleaved": (False,),
    "use_glm_rope": (False,),
    "no_rope_freq": (0,),
    "rope_scaling_type": ("llama3", "yarn"),
    "apply_layernorm_1p": (False,),
    "layernorm_zero_centered_gamma": (False,),
    "add_rmsnorm_offset": (False,),
    "apply_residual_connection_post_layernorm": (False,),
    "no_post_layer_norm": (False,),
    "qk_l2_norm": (False,),
    "embedding_multiplier_scale": (1,),
    "window_attn_skip_freq": (0,),
    "interleave_sliding_window": (0,),
}
# The same for a mixture of experts.
_SUPPORTED_ROUTING: dict[str, tuple[Any, ...]] = {
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none", "softmax_topk"),
    "moe_router_score_function": ("softmax",),
    "moe_router_enable_expert_bias": (False,),
    "moe_router_topk_scaling_factor": (1,),
    "routed_scaling_factor": (1,),
    "moe_router_group_topk": (0,),
    "moe_apply_probs_on_input": (False,),
    "moe_shared_expert_intermediate_size": (0,),
    "n_shared_experts": (0,),
    "add_bias_linear": (False,),
}
_DEFAULT_MAX_LENGTH = 32768
# These stand for what the arguments lack; a checkpoint then gives its own.
UNKNOWN_VOCABULARY = 0
UNKNOWN_ROTARY_BASE = 0.0
DEFAULT_ROTARY_BASE = 10000.0


def arguments_as_dict(arguments: Any) -> dict[str, Any]:
    """Those that are set: None is Megatron's word for absent."""
    if not isinstance(arguments, Mapping):
        arguments = {name: getattr(arguments, name, None) for name in dir(arguments) if not name.startswith("_")}
    return {name: value for name, value in arguments.items() if value is not None}


def is_converter_output(saved: Mapping[str, Any]) -> bool:
    """Whether a converter saved these arguments, and no training run. Their rotary settings are then not the model's.

    MindSpeed-LLM has three: one saves no arguments, one its own options, and one those of a run with no data.
    """
    is_empty_run = saved.get("mock_data") and saved.get("perform_initialization") is False
    return not saved or "model_type_hf" in saved or bool(is_empty_run)


def shape_from_arguments(megatron_config: Any) -> ModelShape:
    """Noop layers are left out. A model that our network would compute wrongly is refused."""
    given = arguments_as_dict(megatron_config)
    _require(given, "num_layers", "hidden_size", "num_attention_heads")
    _refuse_unsupported(given)
    hidden, heads = int(given["hidden_size"]), int(given["num_attention_heads"])
    kv_heads = int(given.get("num_query_groups") or 1) if given.get("group_query_attention") else heads
    if heads % kv_heads:
        raise ModelError(f"num_attention_heads ({heads}) must be a multiple of num_query_groups ({kv_heads}).")
    layers = int(given["num_layers"]) - len(_noop_layers(given))
    linear_bias = bool(given.get("add_bias_linear", not given.get("disable_bias_linear", True)))
    window = _window(given)
    ffn_size = int(given.get("ffn_hidden_size", int(4 * hidden * 2 / 3 / 64) * 64))  # Megatron's rule for SwiGLU
    return ModelShape(
        layers=layers,
        hidden_size=hidden,
        ffn_size=ffn_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=int(given.get("kv_channels", hidden // heads)),
        vocab_size=int(given.get("vocab_size") or given.get("padded_vocab_size") or UNKNOWN_VOCABULARY),
        max_length=int(given.get("max_position_embeddings") or given.get("seq_length") or _DEFAULT_MAX_LENGTH),
        norm_epsilon=float(given.get("norm_epsilon", 1e-5)),  # YAML reads 1e-6 as text
        rotary_base=float(given.get("rotary_base", UNKNOWN_ROTARY_BASE)),
        rotary_scaling=_rotary_scaling(given),
        qkv_bias=linear_bias or bool(given.get("add_qkv_bias")),
        output_bias=linear_bias or bool(given.get("add_dense_bias")),
        mlp_bias=linear_bias,
        qk_norm=bool(given.get("qk_layernorm")),
        windows=dict.fromkeys(range(layers), window) if window else {},
        experts=_experts(given, layers, ffn_size),
    )


def trained_constants(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `ModelShape` that a training run's arguments settle, and that no weight's size would show."""
    constants: dict[str, Any] = {name: float(saved[name]) for name in ("rotary_base", "norm_epsilon") if name in saved}
    if "rotary_base" in saved:
        constants["rotary_scaling"] = _rotary_scaling(saved)
    return constants


def router_normalizes(given: Mapping[str, Any]) -> bool:
    """Megatron's softmax is by default over the chosen experts alone. MindSpeed's `softmax_topk` is over all."""
    kind = given.get("moe_router_load_balancing_type", "aux_loss")
    if kind in ("aux_loss", "softmax_topk") and given.get("norm_topk_prob"):
        return True
    return kind != "softmax_topk" and not given.get("moe_router_pre_softmax")


def _experts(given: Mapping[str, Any], layers: int, ffn_size: int) -> Experts | None:
    """In every layer. A checkpoint's routers then show which layers have them."""
    if not given.get("num_experts"):
        return None
    count, per_token = int(given["num_experts"]), int(given.get("moe_router_topk", 2))
    if not 1 <= per_token <= count:
        raise ModelError(f"moe_router_topk ({per_token}) must be from 1 to num_experts ({count}).")
    size = int(given.get("moe_ffn_hidden_size") or given.get("moe_intermediate_size") or ffn_size)
    return Experts(count, per_token, size, router_normalizes(given), frozenset(range(layers)))


def stage_layers_from_arguments(megatron_config: Any) -> list[int] | None:
    """How many real layers each pipeline stage holds, if `num_layer_list` says so; else None."""
    given = arguments_as_dict(megatron_config)
    stages = int(given.get("pipeline_model_parallel_size", 1))
    if stages == 1 or not (counts := _integers(given, "num_layer_list")):
        return None
    total = int(given.get("num_layers", sum(counts)))
    if len(counts) != stages or sum(counts) != total:
        raise ModelError(
            f"num_layer_list is {counts}, but it must have {stages} entries, one for each pipeline stage, "
            f"that add up to num_layers ({total})."
        )
    noop = _noop_layers(given | {"num_layers": total})
    return [len(set(range(start, end)) - noop) for start, end in pairwise(accumulate(counts, initial=0))]


def _require(given: Mapping[str, Any], *names: str) -> None:
    if missing := [name for name in names if not given.get(name)]:
        raise ModelError(f"The model's Megatron arguments lack {', '.join(missing)}. Add them to its config.")


def _refuse_unsupported(given: dict[str, Any]) -> None:
    if given.get("use_rotary_position_embeddings"):  # the older way to ask for it
        given = given | {"position_embedding_type": "rope"}
    supported = _SUPPORTED | (_SUPPORTED_ROUTING if given.get("num_experts") else {})
    found = [f"{name}={given[name]}" for name, values in supported.items() if not _is_among(given.get(name), values)]
    if found:
        raise ModelError(
            f"The built-in network does not compute a model with {', '.join(found)}: it is a decoder with RMSNorm, "
            "SwiGLU, rotary positions and perhaps experts under a softmax router. Correct the arguments, or give the "
            "worker your own model_provider."
        )


def _is_among(value: Any, values: tuple[Any, ...]) -> bool:
    """Megatron takes a list of load-balancing losses."""
    return value is None or all(each in values for each in (value if isinstance(value, list) else [value]))


def _integers(given: Mapping[str, Any], name: str) -> list[int]:
    value = given.get(name, ())
    try:
        return [int(item) for item in (str(value).split(",") if isinstance(value, (str, int)) else value) if item != ""]
    except (TypeError, ValueError):
        raise ModelError(f"{name} is {value!r}, but it must be whole numbers with commas between them.") from None


def _noop_layers(given: Mapping[str, Any]) -> set[int]:
    noop = set(_integers(given, "noop_layers"))
    if not noop < set(range(int(given["num_layers"]))):
        raise ModelError(
            f"noop_layers is {sorted(noop)}, but it must name some of the layers from 0 to num_layers - 1. "
            f"num_layers ({given['num_layers']}) counts the noop layers too."
        )
    return noop


def _window(given: Mapping[str, Any]) -> int | None:
    if sizes := _integers(given, "window_size"):  # Megatron's: the tokens before the query, and those after
        return sizes[0] + 1 if sizes[0] >= 0 else None
    return int(given.get("sliding_window", 0)) or None


def _rotary_scaling(given: Mapping[str, Any]) -> dict[str, Any]:
    kind = given.get("rope_scaling_type") or ("llama3" if given.get("use_rope_scaling") else None)
    if kind == "llama3":
        return {
            "rope_type": kind,
            "factor": float(given.get("rope_scaling_factor", 8)),
            "low_freq_factor": float(given.get("low_freq_factor", 1)),
            "high_freq_factor": float(given.get("high_freq_factor", 4)),
            "original_max_position_embeddings": int(given.get("original_max_position_embeddings", 8192)),
        }
    if kind == "yarn":
        return _yarn(given)
    factor = given.get("rotary_seq_len_interpolation_factor")
    return {"rope_type": "linear", "factor": float(factor)} if factor else {}


def _yarn(given: Mapping[str, Any]) -> dict[str, Any]:
    _require(given, "max_position_embeddings", "rope_scaling_original_max_position_embeddings")
    original = int(given["rope_scaling_original_max_position_embeddings"])
    implied = int(given["max_position_embeddings"]) / original
    factor = float(given.get("rope_scaling_factor", 1))
    if factor == 1:
        factor = implied
    elif not math.isclose(factor, implied):
        raise ModelError(
            f"rope_scaling_factor is {factor:g}, but MindSpeed-LLM would scale positions by {implied:g}, the ratio of "
            "max_position_embeddings to the original length. Make the two agree on the factor that the model was "
            "trained with, or convert it to Hugging Face's format."
        )

    def magnitude(name: str, default: float) -> float:
        return 1 + 0.1 * float(given.get(name, default)) * math.log(max(factor, 1))

    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": float(given.get("beta_fast", 32)),
        "beta_slow": float(given.get("beta_slow", 1)),
        "attention_factor": magnitude("rope_scaling_mscale", 1) / magnitude("rope_scaling_mscale_all_dim", 0),
    }
