"""A Qwen3-8B layer of a CudaDevice on meta tensors: its Triton launches, and the bytes outside products and attention.

As a program, it builds each of those launches for sm_90, in both precisions. That needs Triton's interpreter off.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_reward.engine.checkpoints.shape import ModelShape
from mindspeed_reward.engine.devices import cuda, triton_kernels
from mindspeed_reward.engine.networks.base import Step
from mindspeed_reward.engine.networks.forward_pass import ForwardPass, RankState
from mindspeed_reward.engine.networks.tuned.attention import SelfAttention
from mindspeed_reward.engine.networks.tuned.layers import FeedForward, PrefixTreeLayer, ShardReader
from mindspeed_reward.engine.networks.tuned.rotary import RotaryAngles
from mindspeed_reward.engine.packing.micro_batches import plan_micro_batches
from mindspeed_reward.engine.packing.prefix_cache import PrefixCache
from mindspeed_reward.engine.packing.tree import PrefixTree
from mindspeed_reward.engine.parallel import Place
from tests.engine.devices.kernel_models import modelled_gpu

QWEN3_8B = ModelShape(36, 4096, 12288, 32, 8, 128, 151936, 40960, 1e-6, 1e6, qk_norm=True)
META = torch.device("meta")
_NOT_COUNTED = {"mm", "addmm", "_flash_attention_forward", "_efficient_attention_forward"}
_NO_KERNEL = {"empty_like", "new_empty", "empty", "_unsafe_view"}


def _bytes(*values):
    return sum(value.numel() * value.element_size() for value in values if torch.is_tensor(value))


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.launches = [], []  # (name, bytes read and written), and Triton's (kernel, arguments, warps)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if name in _NOT_COUNTED:
            self.kernels.append((name, 0))
        elif name == "index_select":  # it reads only the rows that it takes
            self.kernels.append((name, 2 * _bytes(result) + _bytes(args[2])))
        elif name == "index_copy_":
            self.kernels.append((name, 2 * _bytes(args[3]) + _bytes(args[2])))
        elif name == "copy_":
            self.kernels.append((name, _bytes(*args)))
        elif not function.is_view and name not in _NO_KERNEL:
            self.kernels.append((name, _bytes(*args, *(result if isinstance(result, tuple) else [result]))))
        return result

    def standing_in_for(self, kernel):
        def launch(*arguments, num_warps):
            self.kernels.append((kernel.fn.__name__, _bytes(*arguments)))
            self.launches.append((kernel, arguments, num_warps))

        stand_in = mock.MagicMock()
        stand_in.__getitem__.return_value = launch
        return stand_in


def modelled_gpu_on_meta():
    with modelled_gpu() as (device, _):
        device.__class__, device.torch_device = cuda.CudaDevice, META
    return device


def trace_layers(dtype=torch.bfloat16, layers=(1,), *, groups=6, prompt=210, response=300, in_parts=True):
    """Groups of 8 responses, by default as in long-answers. Half of the prompts are cached. Returns the tokens too."""
    device = modelled_gpu_on_meta()
    device.attends_in_parts = in_parts
    rows = [
        np.array([group] * prompt + [100 + row] * response, np.int32) for group in range(groups) for row in range(8)
    ]
    directory = PrefixCache(2**15)
    earlier = [np.append(row[:prompt], np.int32(ending)) for row in rows[::16] for ending in (50, 51)]
    list(plan_micro_batches(PrefixTree.build(earlier), device.token_budget, directory))
    (batch,) = plan_micro_batches(PrefixTree.build(rows), device.token_budget, directory)

    stage, sizes = RankState(QWEN3_8B, range(36), dtype, device, Place()), QWEN3_8B.backbone_weights()
    reader = ShardReader(SimpleNamespace(read=lambda name, *_: torch.empty(sizes[name], device=META)), stage)
    cache = torch.empty(36, directory.capacity, *stage.key_value_size, dtype=dtype, device=META)
    forward = ForwardPass(stage, Step(batch, device), RotaryAngles(QWEN3_8B, META), cache)
    states = torch.empty(len(batch.tokens), 1, 4096, dtype=dtype, device=META)
    modules, trace = (
        [PrefixTreeLayer(reader, layer, SelfAttention, FeedForward, layer_number=1) for layer in layers],
        Trace(),
    )
    forward.pending_residual = states[:, 0] if layers[0] else None
    stand_ins = {name: trace.standing_in_for(getattr(triton_kernels, name)) for name in ("_norm", "_rotate", "_swiglu")}
    with mock.patch.multiple(triton_kernels, **stand_ins), trace:
        for module in modules:
            module(states, forward)
        if not layers[0]:  # as in a model with no norm on its heads
            device.norm_and_rotate(states.view(-1, 32, 128), *forward.angles, None, 0)
    return trace, len(batch.tokens)


def trace_recurrent_kernels(dtype):
    """The launches of our two kernels for recurrent layers, at the sizes of Qwen3.5-9B."""
    device, trace = modelled_gpu_on_meta(), Trace()
    inputs, heads = (
        torch.empty(100, 8192, dtype=dtype, device=META),
        torch.empty(100, 32, 128, dtype=dtype, device=META),
    )
    earlier = torch.empty(100, 3, dtype=torch.int64, device=META)
    stand_ins = {name: trace.standing_in_for(getattr(triton_kernels, name)) for name in ("_convolve", "_gated_norm")}
    with mock.patch.multiple(triton_kernels, **stand_ins):
        device.convolve(inputs, inputs[:4], earlier, torch.empty(4, 8192, device=META))
        device.gated_rms_norm(heads, heads, torch.empty(128, device=META), 1e-6)
    return trace


def compile_for_hopper(kernel, arguments, warps):
    from triton.backends.compiler import GPUTarget

    types = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64", float: "fp32", int: "i32"}
    signature, constants = {}, {}
    for parameter, value in zip(kernel.params, arguments, strict=True):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = types[getattr(value, "dtype", type(value))]
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})


if __name__ == "__main__":
    for dtype in (torch.float32, torch.bfloat16):
        for launch in trace_layers(dtype, layers=(0,))[0].launches + trace_recurrent_kernels(dtype).launches:
            built = compile_for_hopper(*launch)
            assert built.asm["cubin"] and ".target sm_90" in built.asm["ptx"]
            print(built.name)
