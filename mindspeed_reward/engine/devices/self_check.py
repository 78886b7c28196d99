"""Comparing a device's kernels with the reference path, before any score depends on them."""

import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType

import torch

from mindspeed_reward.engine.checkpoints.shape import DeltaNet
from mindspeed_reward.engine.devices.base import Device, reference_attention
from mindspeed_reward.engine.packing.spans import NO_STATE, AttentionSpans, Segment, Span
from mindspeed_reward.errors import RankError, first_line

logger = logging.getLogger(__name__)

# Of |found - expected| / (1 + |expected|). A window that is one key too wide gives over 0.2.
_FLOAT32_TOLERANCE = 1e-4
_HALF_TOLERANCE = 3e-2
_HEADS, _KV_HEADS, _TOKENS = 4, 2, 260
# A prompt, three responses of which two branch again, and a lone token. Lengths straddle kernels' blocks of 64 and 128.
_TREE = (
    Span(131, [(0, 131)]),
    Span(70, [(0, 201)]),
    Span(9, [(0, 131), (201, 210)]),
    Span(16, [(0, 131), (201, 226)]),
    Span(33, [(0, 131), (201, 210), (226, 259)]),
    Span(1, [(259, 260)]),
)
_LAST_TOKENS = tuple(Span(1, span.key_runs) for span in _TREE)  # as in the last layer
# Many short responses to one prompt, which is enough for an accelerator to attend in two parts.
_MANY_RESPONSES = (
    Span(131, [(0, 131)]),
    *(Span(1 + start % 3, [(0, 131), (start, start + 3)]) for start in range(131, 211)),
)
_ATTENTION_TREES = {
    "prepare_attention": [AttentionSpans(tree, window) for tree in (_TREE, _LAST_TOKENS) for window in (None, 7)],
    "attends_in_parts": [AttentionSpans(_MANY_RESPONSES)],
}
# The first tree for a recurrent layer. The lone token goes on from state 0, as from the cache.
_SEGMENTS = (
    Segment(0, 131, NO_STATE, 1),
    Segment(131, 201, 1),
    Segment(201, 210, 1, 2),
    Segment(210, 226, 2, 3),
    Segment(226, 259, 2),
    Segment(259, 260, 0, 4),
)
_STATES = 5
_WIDE_ROWS = 3, 5120  # as wide as a model's states: several blocks of a kernel, and not a power of two
_KERNEL_NAMES = {
    "prepare_attention": "attention",
    "attends_in_parts": "two-part attention",
    "rms_norm": "norm",
    "rotate": "rotation",
    "swiglu": "SwiGLU",
    "add_rms_norm": "add+norm",
    "norm_and_rotate": "norm+rotation",
    "prepare_delta_rule": "delta-rule",
    "convolve": "convolution",
    "gated_rms_norm": "gated-norm",
}
_RECURRENT = ("prepare_delta_rule", "convolve", "gated_rms_norm")
# Unless a device has its own, these only call the kernels before them.
_COMPOSED = ("add_rms_norm", "norm_and_rotate", "gated_rms_norm")

# A kernel, the same by the reference path, and their inputs.
_Case = tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor], list[torch.Tensor]]


class _Reference(Device):
    """A device with no kernel of its own."""

    def describe(self) -> str:
        return "the reference path"


@dataclass(frozen=True)
class KernelCheck:
    """How far one of a device's kernels was from the reference path, or the error that it raised."""

    method: str
    tolerance: float
    difference: float = float("nan")
    error: str | None = None

    @property
    def kernel(self) -> str:
        return _KERNEL_NAMES[self.method]

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance

    def describe(self) -> str:
        if self.error is not None:
            return f"raised {self.error}"
        return f"differs from the reference by {self.difference:.1e} (at most {self.tolerance:.0e} is allowed)"


def verified(device: Device, dtype: torch.dtype, head_size: int, delta_net: DeltaNet | None = None) -> Device:
    """The device, or after a warning a copy of it on which each kernel that failed takes the reference path."""
    failed = [check for check in check_kernels(device, dtype, head_size, delta_net) if not check.passed]
    if not failed:
        return device
    for check in failed:
        if stock := device.without_library(check.method):
            logger.warning("The optional %s library %s. Using torch instead.", check.kernel, check.describe())
            return verified(stock, dtype, head_size, delta_net)
    corrected = copy.copy(device)
    for check in failed:
        if check.method == "attends_in_parts":
            logger.warning(
                "Attention in two parts on %s %s. A shared prompt's keys will be copied for each response instead.",
                device.torch_device,
                check.describe(),
            )
            corrected.attends_in_parts = False
            continue
        logger.warning(
            "The %s kernel on %s in %s %s. Using the reference path for it, which is right but slower. "
            "Run `mindspeed-reward doctor` to check the installed versions.",
            check.kernel,
            device.torch_device,
            str(dtype).removeprefix("torch."),
            check.describe(),
        )
        setattr(corrected, check.method, MethodType(getattr(Device, check.method), corrected))
    return corrected


@torch.no_grad()
def check_kernels(
    device: Device, dtype: torch.dtype, head_size: int, delta_net: DeltaNet | None = None
) -> list[KernelCheck]:
    """Run each kernel beside the reference path. Those of recurrent layers are checked only for a `delta_net`."""
    tolerance = _FLOAT32_TOLERANCE if dtype == torch.float32 else _HALF_TOLERANCE
    checks: list[KernelCheck] = []
    for method in _KERNEL_NAMES:
        if method == "attends_in_parts" and not (device.attends_in_parts and checks[-1].passed):
            continue  # it builds on plain attention, which was checked just before
        if method in _COMPOSED and getattr(type(device), method) is getattr(Device, method):
            continue
        if method not in _RECURRENT:
            cases = _cases(method, device, dtype, head_size)
        elif delta_net:
            cases = _recurrent_cases(method, device, dtype, delta_net)
        else:
            continue
        try:
            differences = [_difference(case, device) for case in cases]
            checks.append(KernelCheck(method, tolerance, torch.stack(differences).max().item()))
        except Exception as error:
            checks.append(KernelCheck(method, tolerance, error=f"{type(error).__name__}: {first_line(error)}"))
        if not checks[-1].passed:
            try:
                device.confirm_working()
            except RankError as error:
                raise RankError(f"The {checks[-1].kernel} kernel {checks[-1].describe()}. {error}") from None
    return checks


def _noise_source(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)  # not the host program's
    return lambda *size: torch.randn(size, generator=generator, device="cpu").to(dtype)


def _cases(method: str, device: Device, dtype: torch.dtype, head_size: int) -> Iterator[_Case]:
    noise = _noise_source(dtype)
    if method in _ATTENTION_TREES:
        keys, values = noise(2, _TOKENS, _KV_HEADS, head_size)
        for spans in _ATTENTION_TREES[method]:
            queries = noise(sum(span.queries for span in spans.spans), _HEADS, head_size)
            reference = reference_attention(spans, torch.device("cpu"))
            yield device.prepare_attention(spans, dtype, head_size), reference, [queries, keys, values]
        return
    states, wide = noise(_TOKENS, _HEADS, head_size), noise(*_WIDE_ROWS)
    angles = 3 * noise(_TOKENS, 1, head_size // 2).float().repeat(1, 1, 2)
    turns, weight, wide_weight = [angles.cos(), angles.sin()], noise(head_size), noise(wide.shape[1])

    def case(call: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> _Case:
        return partial(call, device), partial(call, _Reference()), list(inputs)

    if method == "rms_norm":
        for inputs in ((states, weight), (wide, wide_weight)):
            yield case(lambda on, *given: on.rms_norm(*given, 0.1), *inputs)
    elif method == "add_rms_norm":
        yield case(lambda on, *given: torch.stack(on.add_rms_norm(*given, 0.1)), wide, noise(*_WIDE_ROWS), wide_weight)
    elif method == "rotate":
        yield case(lambda on, *given: on.rotate(*given), states, *turns)
    elif method == "norm_and_rotate":
        yield case(_rotate_keys, states, *turns)
        yield case(_rotate_keys, states, *turns, 1 + weight / 4)
    else:
        for gate_and_up in (states.flatten(1), wide):
            yield case(lambda on, given: on.swiglu(given), gate_and_up)


def _recurrent_cases(method: str, device: Device, dtype: torch.dtype, net: DeltaNet) -> Iterator[_Case]:
    noise = _noise_source(dtype)
    values = noise(_TOKENS, _HEADS, net.value_size)

    def delta_rule(on: Device, *inputs: torch.Tensor) -> torch.Tensor:
        output = on.prepare_delta_rule(_SEGMENTS, dtype, max(net.key_size, net.value_size))(*inputs)
        # The rule divides its output by the root of the key size, which would hide an error.
        return torch.cat((output.flatten().float() * net.key_size**0.5, inputs[-1].flatten()))

    call: Callable[..., torch.Tensor]
    if method == "prepare_delta_rule":
        queries, keys = noise(2, _TOKENS, _KV_HEADS, net.key_size)
        steps, strengths = noise(2, _TOKENS, _HEADS).float().sigmoid()
        log_decays = -steps * torch.logspace(-2, 0.5, _HEADS, device="cpu")  # from long memories to short ones
        states = noise(_STATES, _HEADS, net.key_size, net.value_size).float()
        call, inputs = delta_rule, [queries, keys, values, log_decays, strengths, states]
    elif method == "convolve":
        rows, tails = noise(_TOKENS + net.taps, 1100).split([_TOKENS, net.taps])
        earlier = noise(_TOKENS, net.taps - 1).float().mul(1e3).long() % (_TOKENS + net.taps)
        weight = noise(net.taps, rows.shape[1]).float()
        call, inputs = (lambda on, *given: on.convolve(*given)), [rows, tails, earlier, weight]
    else:
        gate, weight = noise(*values.shape), noise(net.value_size).float()
        call, inputs = (lambda on, *given: on.gated_rms_norm(*given, 0.1)), [values, gate, weight]
    yield partial(call, device), partial(call, _Reference()), inputs


def _rotate_keys(
    device: Device, both: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, weight: torch.Tensor | None = None
) -> torch.Tensor:
    """As in a layer: they lie between the values, which must stay as they are."""
    keys, values = both.chunk(2, dim=1)
    return torch.cat((device.norm_and_rotate(keys, cos, sin, weight, 0.1), values), dim=1)


def _difference(case: _Case, device: Device) -> torch.Tensor:
    kernel, reference, inputs = case
    expected = reference(*(tensor.float().clone() if tensor.is_floating_point() else tensor for tensor in inputs))
    found = kernel(*(tensor.to(device.torch_device, copy=True) for tensor in inputs)).float().cpu()
    if found.shape != expected.shape:
        raise ValueError(f"its result has shape {list(found.shape)}, not {list(expected.shape)}")
    return ((found - expected).abs() / (1 + expected.abs())).max()
