"""One rank's stage of Megatron's GPTModel, and Megatron's forward-only schedule over it.

Import this under `megatron_on`: on an NPU, MindSpeed must have patched Megatron first.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig

from mindspeed_reward.engine.checkpoints.shape import Experts
from mindspeed_reward.engine.devices.megatron_import import quietly
from mindspeed_reward.engine.interface import Task
from mindspeed_reward.engine.networks.forward_pass import ForwardPass, RankState
from mindspeed_reward.engine.networks.tuned.layers import BuildBlock, Embedding, PrefixTreeLayer, ShardReader
from mindspeed_reward.engine.readouts import build_readout


class RewardNetwork(GPTModel):
    """Megatron's GPTModel with our layers, each built from a pair of `blocks`, and a readout on the last stage."""

    def __init__(self, reader: ShardReader, task: Task, blocks: list[tuple[BuildBlock, BuildBlock]]) -> None:
        stage, config = reader.stage, _transformer_config(reader.stage)
        layers = [
            ModuleSpec(PrefixTreeLayer, params={"reader": reader, "layer": layer, "mixer": mixer, "feed_forward": mlp})
            for layer, (mixer, mlp) in zip(stage.layers, blocks, strict=True)
        ]
        super().__init__(
            config=config,
            transformer_layer_spec=TransformerBlockSubmodules(layer_specs=layers),
            vocab_size=stage.place.layout.tp,  # a row a rank, for an embedding that is replaced below
            max_sequence_length=stage.shape.max_length,
            pre_process=stage.place.pp == 0,
            post_process=False,  # so that no vocabulary projection is built
            position_embedding_type="none",  # the layers rotate by depth in the tree
        )
        for layer in self.decoder.layers:
            layer.config = config  # which Megatron's newer schedules read
        if self.pre_process:
            self.embedding = Embedding(reader)
        self.readout = build_readout(reader, task) if stage.place.is_last_stage else None
        self.eval()

    def compute(self, forward: ForwardPass) -> torch.Tensor:
        embedded = forward.embed(self.embedding) if self.pre_process else None
        return self(forward.tokens[None], None, None, decoder_input=embedded, extra_block_kwargs={"context": forward})

    def run_schedule(
        self, steps: Iterator[ForwardPass], count: int, finish: Callable[[ForwardPass, torch.Tensor], None]
    ) -> None:
        """`finish` gets each step with this stage's output, [tokens, hidden]."""

        def forward_step(
            steps: Iterator[ForwardPass], network: RewardNetwork
        ) -> tuple[torch.Tensor, Callable[..., Any]]:
            step = next(steps)
            output = network.compute(step)
            finish(step, output[:, 0])
            return output, lambda output, non_loss_data: None

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=steps,
            model=self,
            num_microbatches=count,
            seq_length=1,  # unused: stages send their shapes
            micro_batch_size=1,
            forward_only=True,
            collect_non_loss_data=True,
        )


@quietly()
def _transformer_config(stage: RankState) -> TransformerConfig:
    shape, layout = stage.shape, stage.place.layout
    config = TransformerConfig(
        # Megatron only checks that this divides. The stage's real layers are in its spec.
        num_layers=shape.layers + -shape.layers % layout.pp,
        hidden_size=shape.hidden_size,
        ffn_hidden_size=shape.ffn_size,
        num_attention_heads=shape.heads,
        num_query_groups=max(shape.kv_heads, layout.tp),
        kv_channels=shape.head_size,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        params_dtype=stage.dtype,
        pipeline_dtype=stage.dtype,
        use_cpu_initialization=True,
        perform_initialization=False,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable_seq_lengths demands it, even with no experts
        batch_p2p_comm=False,
        **(_expert_options(shape.experts) if shape.experts else {}),
    )
    if shape.experts:
        # Set afterwards, as Megatron refuses what it could not train: a softmax over one chosen expert, and in 0.12
        # tensor and expert ranks with no sequence parallelism.
        config.expert_model_parallel_size = layout.expert_ranks
        config.moe_router_pre_softmax = not shape.experts.normalized
    return config


def _expert_options(experts: Experts) -> dict[str, Any]:
    return {
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.ffn_size,
        "moe_router_topk": experts.per_token,
        "moe_router_pre_softmax": True,
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": "fp32",
        "expert_tensor_parallel_size": 1,
    }
