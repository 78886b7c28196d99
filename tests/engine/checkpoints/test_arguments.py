from argparse import Namespace

import pytest
import yaml

from mindspeed_reward.engine.checkpoints.megatron_arguments import (
    UNKNOWN_ROTARY_BASE,
    shape_from_arguments,
    stage_layers_from_arguments,
)
from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.errors import ModelError

SMALL = {"num_layers": 4, "hidden_size": 96, "num_attention_heads": 6}


def test_a_config_as_an_orchestrator_reads_it_from_yaml():
    arguments = yaml.safe_load(
        "{num_layers: 28, hidden_size: 3584, ffn_hidden_size: 18944, num_attention_heads: 28, kv_channels: null, "
        "group_query_attention: true, num_query_groups: 4, padded_vocab_size: 152064, max_position_embeddings: 32768, "
        "norm_epsilon: 1e-6, rotary_base: 1000000, add_qkv_bias: true, disable_bias_linear: true, swiglu: true, "
        "normalization: RMSNorm, position_embedding_type: rope, rope_scaling_type: null, rope_scaling_factor: 1.0}"
    )
    qwen25_7b = ModelShape(28, 3584, 18944, 28, 4, 128, 152064, 32768, 1e-6, 1e6, qkv_bias=True)
    assert shape_from_arguments(Namespace(**arguments)) == shape_from_arguments(arguments) == qwen25_7b


def test_absent_arguments_take_megatrons_defaults():
    shape = shape_from_arguments(SMALL | {"num_query_groups": 1})  # meant only with group_query_attention
    assert (shape.kv_heads, shape.head_size, shape.ffn_size) == (6, 16, 256)
    assert (shape.norm_epsilon, shape.rotary_base) == (1e-5, UNKNOWN_ROTARY_BASE)  # the checkpoint gives it


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    ("arguments", "field", "expected"),
    [
        ({"noop_layers": "0, 3"}, "layers", 2),
        ({"noop_layers": {1}}, "layers", 3),
        ({"noop_layers": 0}, "layers", 3),
        ({"disable_bias_linear": False}, "mlp_bias", True),
        ({"add_dense_bias": True}, "output_bias", True),
        ({"window_size": (23, 0)}, "windows", dict.fromkeys(range(4), 24)),
        ({"sliding_window": 24}, "windows", dict.fromkeys(range(4), 24)),
        ({"use_rope_scaling": True}, "rotary_scaling", LLAMA3),
        ({"rope_scaling_type": "llama3", "rope_scaling_factor": 32}, "rotary_scaling", LLAMA3 | {"factor": 32}),
        ({"rotary_seq_len_interpolation_factor": 2}, "rotary_scaling", {"rope_type": "linear", "factor": 2}),
        ({"position_embedding_type": "learned_absolute", "use_rotary_position_embeddings": True}, "layers", 4),
    ],
)
def test_an_argument_reaches_the_shape(arguments, field, expected):
    assert getattr(shape_from_arguments(SMALL | arguments), field) == expected


def test_yarn_takes_its_factor_from_the_two_lengths():
    lengths = {"max_position_embeddings": 131072, "rope_scaling_original_max_position_embeddings": 32768}
    yarn = SMALL | lengths | {"rope_scaling_type": "yarn", "rope_scaling_factor": 1.0}
    scaling = shape_from_arguments(yarn).rotary_scaling
    assert (scaling["factor"], scaling["attention_factor"]) == (4, pytest.approx(1.138629))
    with pytest.raises(ModelError, match="MindSpeed-LLM would scale positions by 4"):
        shape_from_arguments(yarn | {"rope_scaling_factor": 2})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hidden_size": None}, "lack hidden_size"),
        ({"experimental_attention_variant": "gated_delta_net"}, "experimental_attention_variant=gated_delta_net"),
        (
            {"num_experts": 8, "n_shared_experts": 1, "normalization": "LayerNorm"},
            "normalization=LayerNorm, n_shared_experts=1",
        ),
        ({"num_experts": 8, "moe_router_score_function": "sigmoid"}, "moe_router_score_function=sigmoid"),
        ({"num_experts": 8, "moe_router_load_balancing_type": ["sinkhorn"]}, "sinkhorn"),
        ({"num_experts": 8, "moe_router_topk": 9}, "from 1 to num_experts"),
        ({"rope_scaling_type": "longrope"}, "rope_scaling_type=longrope"),
        ({"group_query_attention": True, "num_query_groups": 4}, "must be a multiple of num_query_groups"),
        ({"noop_layers": "4"}, "counts the noop layers too"),
        ({"noop_layers": "first"}, "noop_layers is 'first'"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(arguments, message):
    with pytest.raises(ModelError, match=message):
        shape_from_arguments(SMALL | arguments)


@pytest.mark.parametrize(
    ("arguments", "normalized"),
    [
        ({}, True),
        ({"norm_topk_prob": False}, True),  # MindSpeed-RL's default, which adds nothing to Megatron's
        ({"moe_router_pre_softmax": True}, False),
        ({"moe_router_pre_softmax": True, "norm_topk_prob": True}, True),
        ({"moe_router_load_balancing_type": "softmax_topk"}, False),
        ({"moe_router_load_balancing_type": "softmax_topk", "norm_topk_prob": True}, True),
    ],
)
def test_whether_the_chosen_experts_weights_sum_to_one(arguments, normalized):
    experts = shape_from_arguments(SMALL | {"num_experts": 8, "moe_ffn_hidden_size": 24} | arguments).experts
    assert (experts.count, experts.per_token, experts.ffn_size, experts.normalized) == (8, 2, 24, normalized)


def test_layers_of_each_stage():
    staged = SMALL | {"pipeline_model_parallel_size": 2}
    assert stage_layers_from_arguments(staged) is None
    assert stage_layers_from_arguments(staged | {"num_layer_list": "1,3"}) == [1, 3]
    assert stage_layers_from_arguments(staged | {"num_layer_list": [1, 3], "noop_layers": "3"}) == [1, 2]
    with pytest.raises(ModelError, match=r"add up to num_layers \(4\)"):
        stage_layers_from_arguments(staged | {"num_layer_list": "2,3"})
