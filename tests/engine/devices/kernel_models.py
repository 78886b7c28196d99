"""What accelerators' kernels compute, on a CPU, with their limits and their traps.

The NPU's follow the operator pages of Ascend/op-plugin. The GPU's follow torch's attention.cu and kernel_forward.h,
and are registered under the real operators, so torch itself checks our calls against their signatures.
"""

import os
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

UNLIMITED = 2147483647
INTERPRETS_TRITON = os.environ.get("TRITON_INTERPRET") == "1"


def _attend(query, key, value, query_starts, key_starts, scale, *, end_aligned, before, after):
    """Each query sees from `before` keys before its diagonal to `after` keys after it.

    Returns the output, and the logits' log-sum-exps as [heads, queries].
    """
    output = torch.full_like(query, torch.nan)
    log_sums = torch.full((query.shape[1], len(query)), torch.nan)
    group = query.shape[1] // key.shape[1]
    for (q0, q1), (k0, k1) in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        diagonal = torch.arange(q1 - q0)[:, None] + ((k1 - k0) - (q1 - q0) if end_aligned else 0)
        columns = torch.arange(k1 - k0)
        seen = (columns >= diagonal - before) & (columns <= diagonal + after)
        keys, values = (each[k0:k1].double().repeat_interleave(group, 1).transpose(0, 1) for each in (key, value))
        logits = query[q0:q1].double().transpose(0, 1) @ keys.mT * scale
        logits = logits.masked_fill(~seen, -torch.inf)
        output[q0:q1] = (logits.softmax(-1) @ values).transpose(0, 1)
        log_sums[:, q0:q1] = logits.logsumexp(-1)
    return output, log_sums


class TorchNpu(ModuleType):
    """Stands in for the `torch_npu` module. `calls` has each attention call's sequences and keys.

    Its task queue follows NPUQueue.cpp: after `fail_in_queue` the next operator raises, and all later ones are dropped.
    """

    def __init__(self, count=2):
        super().__init__("torch_npu")
        self.__spec__ = ModuleSpec("torch_npu", None)
        self.calls, self.selected = [], [0]
        self._queue_error, self._queue_has_exited = None, False
        for name in ("npu_fusion_attention", "npu_rms_norm", "npu_add_rms_norm", "npu_rotary_mul", "npu_swiglu"):
            setattr(self, name, self.queued(getattr(self, name)))
        self.npu = SimpleNamespace(
            device_count=lambda: count,
            set_device=self.selected.append,
            current_device=lambda: self.selected[-1],
            get_device_properties=lambda index: SimpleNamespace(name="Ascend910B3", total_memory=64 * 2**30),
            empty_cache=lambda: None,
        )

    def fail_in_queue(self, cause):
        self._queue_error = RuntimeError(f"The Inner error is reported as above. {cause}")

    def queued(self, operator):
        def run(*arguments, **options):
            if self._queue_error and not self._queue_has_exited:
                self._queue_has_exited = True
                raise self._queue_error
            result = operator(*arguments, **options)
            if self._queue_has_exited:  # trap: no error, and whatever finite numbers lay in that memory
                (result[0] if isinstance(result, tuple) else result).fill_(0.25)
            return result

        return run

    def npu_fusion_attention(
        self,
        query,
        key,
        value,
        head_num,
        input_layout,
        pse=None,
        padding_mask=None,
        atten_mask=None,
        scale=1.0,  # trap: not 1/sqrt(size)
        keep_prob=1.0,
        pre_tockens=UNLIMITED,
        next_tockens=UNLIMITED,
        inner_precise=0,
        prefix=None,
        actual_seq_qlen=None,
        actual_seq_kvlen=None,
        sparse_mode=0,
    ):
        assert input_layout == "TND" and keep_prob == 1
        assert query.dtype == key.dtype == value.dtype and key.shape == value.shape
        assert head_num == query.shape[1] <= 256 and head_num % key.shape[1] == 0 and query.shape[2] <= 768
        assert 1 <= len(query) <= 2**20 and 1 <= len(key) <= 2**20
        assert 1 <= len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024
        for ends, states in ((actual_seq_qlen, query), (actual_seq_kvlen, key)):
            assert type(ends) is list and all(type(end) is int for end in ends)
            assert ends[0] > 0 and ends[-1] == len(states)
        self.calls.append((len(actual_seq_qlen), len(key)))
        before = after = UNLIMITED
        if atten_mask is not None:  # trap: without one, the mode is ignored and nothing is masked
            assert sparse_mode in (2, 3, 4)
            assert atten_mask.dtype == torch.bool and atten_mask.shape == (2048, 2048)
            rows = torch.tensor([0, 1, 1000, 2047])
            assert torch.equal(atten_mask[rows], torch.arange(2048) > rows[:, None])
            # trap: only the band reads its two limits, and mode 2 is aligned at the start
            before, after = (pre_tockens, next_tockens) if sparse_mode == 4 else (UNLIMITED, 0)
        starts = [0, *actual_seq_qlen], [0, *actual_seq_kvlen]
        sides = {"end_aligned": sparse_mode != 2, "before": before, "after": after}
        output, log_sums = _attend(query, key, value, *starts, scale, **sides)
        # trap: whatever their shape says, each sequence's softmax statistics lie head by head
        log_sums = torch.cat([log_sums[:, start:end].flatten() for start, end in pairwise(starts[0])])
        log_sums = log_sums.view(len(query), head_num, 1).expand(-1, -1, 8)
        peaks = log_sums.floor() - 1  # any split into a maximum and a sum will do
        return output, peaks, (log_sums - peaks).exp(), None, 0, 0, 0

    def npu_rms_norm(self, states, gamma, epsilon=1e-6):
        assert 2 <= states.dim() <= 8 and gamma.dtype in (states.dtype, torch.float32)
        inverse = (states.double().square().mean(-1, keepdim=True) + epsilon) ** -0.5
        return (states * inverse * gamma).to(states.dtype), inverse.float()

    def npu_add_rms_norm(self, x1, x2, gamma, epsilon=1e-6):
        assert x1.numel() and x1.shape == x2.shape and x1.dtype == x2.dtype == gamma.dtype
        return *TorchNpu.npu_rms_norm(self, x1 + x2, gamma, epsilon), x1 + x2

    def npu_rotary_mul(self, states, r1, r2):
        batch, tokens, heads, size = states.shape
        assert states.numel() and batch < 1000 and heads < 1000 and size < 896
        assert r1.shape == r2.shape == (1, tokens, 1, size) and states.dtype == r1.dtype == r2.dtype
        assert r1.abs().max() <= 1 and r2.abs().max() <= 1
        return states * r1 + states.roll(size // 2, -1) * torch.tensor([-1, 1]).repeat_interleave(size // 2) * r2

    def npu_swiglu(self, states, dim=-1):
        assert states.numel() and states.is_contiguous()
        first, second = states.double().chunk(2, dim)
        return (first * first.sigmoid() * second).to(states.dtype)


class _TorchWithNpuOnCpu:
    def __init__(self, module):
        self.add = module.queued(torch.add)

    def __getattr__(self, name):
        return (lambda kind, index: torch.device("cpu")) if name == "device" else getattr(torch, name)


@contextmanager
def modelled_npu():
    """NpuDevice's tensors stay on the CPU, and its operators are the model's."""
    from mindspeed_reward.engine.devices import npu

    sys.modules["torch_npu"] = module = TorchNpu()
    try:
        with mock.patch.object(npu, "torch", _TorchWithNpuOnCpu(module)):
            yield module
    finally:
        del sys.modules["torch_npu"]


def _check_starts(query, key, query_starts, key_starts, most_queries, most_keys):
    for starts, states, most in ((query_starts, query, most_queries), (key_starts, key, most_keys)):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and states.stride(-1) == 1
        assert starts[0] == 0 and starts[-1] == len(states) and starts.diff().max() == most
    return query_starts.tolist(), key_starts.tolist()


def flash_attention_3(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    return_attn_probs=False,
):
    """`flash_attn_varlen_func`, after hopper/flash_attn_interface.py in Dao-AILab/flash-attention."""
    assert q.dtype == k.dtype == v.dtype != torch.float32 and q.shape[2] % 8 == 0 and q.shape[2] <= 256
    starts = _check_starts(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    before, after = (UNLIMITED if side < 0 else side for side in (window_size[0], 0 if causal else window_size[1]))
    scale = softmax_scale or q.shape[2] ** -0.5
    result = _attend(q, k, v, *starts, scale, end_aligned=True, before=before, after=after)
    return result if return_attn_probs else result[0]


@contextmanager
def modelled_gpu(capability=(9, 0), flash_3=None, linear_attention=None):
    """A CudaDevice on the CPU, and the list of the attention kernels that it calls.

    Our Triton kernels run under Triton's interpreter where that is on. Otherwise the reference path stands in.
    """
    from mindspeed_reward.engine.devices import cuda
    from mindspeed_reward.engine.devices.base import Device

    between_products = ("rms_norm", "add_rms_norm", "rotate", "norm_and_rotate", "swiglu", "convolve", "gated_rms_norm")
    plain = {} if INTERPRETS_TRITON else {name: getattr(Device, name) for name in between_products}
    calls = []

    def flash(query, key, value, q_starts, k_starts, max_q, max_k, dropout, is_causal, debug, **options):
        assert capability[0] >= 8 and not dropout
        assert options.keys() <= {"scale", "window_size_left", "window_size_right"}  # all that torch 2.7 has too
        assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.bfloat16, torch.float16)
        assert query.dim() == 3 and query.shape[2] % 8 == 0 and query.shape[2] <= 256
        starts = _check_starts(query, key, q_starts, k_starts, max_q, max_k)
        left, right = options.get("window_size_left", -1), 0 if is_causal else options.get("window_size_right", -1)
        before, after = (UNLIMITED if side < 0 else side for side in (left, right))
        scale = options.get("scale", query.shape[2] ** -0.5)
        calls.append("flash")
        output, log_sums = _attend(query, key, value, *starts, scale, end_aligned=True, before=before, after=after)
        return output, log_sums, *[torch.empty(0)] * 3

    def efficient(query, key, value, bias, q_starts, k_starts, max_q, max_k, dropout, mask, log_sum=False, **options):
        assert bias is None and not dropout and options.keys() <= {"scale", "window_size"}
        assert query.dim() == 4 and len(query) == 1 and (capability[0] >= 8 or query.dtype != torch.bfloat16)
        assert query.shape[2] == key.shape[2] == value.shape[2]  # trap: no KV groups
        assert all(states.stride(2) % 4 == 0 and states.stride(2) for states in (query, key, value))
        starts = _check_starts(query[0], key[0], q_starts, k_starts, max_q, max_k)
        before = options.get("window_size", UNLIMITED) - 1  # trap: unlike flash, it counts the query's own key
        scale, after = options.get("scale", query.shape[3] ** -0.5), 0 if mask else UNLIMITED
        calls.append("efficient")
        sides = {"end_aligned": mask == 2, "before": before, "after": after}
        output, _ = _attend(query[0], key[0], value[0], *starts, scale, **sides)
        return output[None], *[torch.empty(0)] * 3, max_q, max_k

    runtime = {"current_device": lambda: 0, "get_device_capability": lambda device: capability}
    with (
        mock.patch.multiple(torch.cuda, **runtime),
        mock.patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: True),
        mock.patch.object(cuda, "_flash_attention_3", lambda: flash_3),
    ):
        device = type("ModelledGpu", (cuda.CudaDevice,), plain)()
    device.torch_device = torch.device("cpu")
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(cuda, "_linear_attention", lambda: linear_attention),
    ):
        library.impl("_flash_attention_forward", flash, "CPU")
        library.impl("_efficient_attention_forward", efficient, "CPU")
        yield device, calls
