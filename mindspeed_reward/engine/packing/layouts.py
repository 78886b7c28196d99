"""Which parallel layouts a model allows."""

from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.settings import Layout
from mindspeed_reward.errors import ConfigError

_MOST_SUGGESTED = 8


def check_layout(shape: ModelShape, layout: Layout) -> None:
    """Raise ConfigError, with the layouts that would work, unless the model can be split this way."""
    if shape.delta_net and layout.cp > 1:
        raise ConfigError(
            f"cp is {layout.cp}, but a model with recurrent layers cannot split a row over devices. Use tp, pp or dp."
        )
    tensor_sizes = [size for size in range(1, shape.heads + 1) if _splits_heads(shape, size)]
    if layout.tp not in tensor_sizes:
        heads = f"{shape.kv_heads} key-value heads"
        if shape.delta_net:
            heads = f"{shape.heads} attention heads, {heads} and {shape.delta_net.key_heads} recurrent key heads"
        cause = f"tp {layout.tp} does not divide the model's {heads}"
    elif layout.pp > shape.layers:
        cause = f"pp {layout.pp} is more than the model's {shape.layers} layers"
    else:
        _check_experts(shape, layout)
        return
    ranks = layout.world_size
    others = [
        f"tp {tp} x pp {pp} x dp {ranks // (tp * pp)}"
        for tp in tensor_sizes
        for pp in range(1, shape.layers + 1)
        if ranks % (tp * pp) == 0
    ]
    free = "dp" if shape.delta_net else "cp and dp"
    raise ConfigError(
        f"{cause}. tp can be {' or '.join(map(str, tensor_sizes))}, pp 1 to {shape.layers}, and {free} anything. "
        f"On {ranks} ranks these work: {', '.join(others[:_MOST_SUGGESTED])}."
    )


def _splits_heads(shape: ModelShape, ranks: int) -> bool:
    if shape.delta_net is None:
        return shape.kv_heads % ranks == 0
    # Even the largest hybrid models have only two key-value heads, so several ranks may hold the same one.
    fits_key_values = shape.kv_heads % ranks == 0 or ranks % shape.kv_heads == 0
    return fits_key_values and shape.heads % ranks == 0 and shape.delta_net.key_heads % ranks == 0


def _check_experts(shape: ModelShape, layout: Layout) -> None:
    if shape.experts is None:
        if layout.ep > 1:
            raise ConfigError(f"ep is {layout.ep}, but the model has no experts. Use dp alone.")
    elif shape.experts.count % layout.expert_ranks:
        raise ConfigError(
            f"tp x cp x ep is {layout.expert_ranks}, which does not divide the model's {shape.experts.count} experts. "
            "Each rank of a stage holds whole experts: lower ep or tp, or use pp."
        )
