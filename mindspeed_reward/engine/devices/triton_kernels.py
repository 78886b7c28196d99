"""What lies between a layer's products on a GPU, each in one pass over memory and in float32.

A program takes one token, and the number of tokens is only in the grid, so no micro-batch needs a new build.
"""

from typing import Any

import torch
import triton
import triton.language as tl

_SWIGLU_BLOCK = 1024
_CONVOLUTION_BLOCK = 1024
_GATED_BLOCK = 2048
_ROTATED_BLOCK = 2048  # pairs
_ELEMENTS_A_WARP = 512


@triton.jit
def _norm(  # type: ignore[no-untyped-def]
    normed, total, states, residual, weight, epsilon, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    places = tl.program_id(0).to(tl.int64) * SIZE + columns
    row = tl.load(states + places, inside, other=0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + places, inside, other=0.0).to(tl.float32)
        tl.store(total + places, row, inside)
    scale = tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon)
    tl.store(normed + places, row * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def _rotate(  # type: ignore[no-untyped-def]
    output,
    states,
    cos,
    sin,
    weight,
    epsilon,
    output_stride,
    stride,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    in_half = columns < HALF
    inside = (heads < HEADS) & in_half
    places = heads * (2 * HALF) + columns
    first = tl.load(states + token * stride + places, inside, other=0.0).to(tl.float32)
    second = tl.load(states + token * stride + places + HALF, inside, other=0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first *= scale * tl.load(weight + columns, in_half).to(tl.float32)
        second *= scale * tl.load(weight + columns + HALF, in_half).to(tl.float32)
    # Both halves of a head turn by the same angles.
    cosines = tl.load(cos + token * (2 * HALF) + columns, in_half)
    sines = tl.load(sin + token * (2 * HALF) + columns, in_half)
    tl.debug_barrier()  # the output may be the input, and two threads may hold the same element
    tl.store(output + token * output_stride + places, first * cosines - second * sines, inside)
    tl.store(output + token * output_stride + places + HALF, second * cosines + first * sines, inside)


@triton.jit
def _swiglu(output, gate_and_up, SIZE: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    gate = tl.load(gate_and_up + token * (2 * SIZE) + columns, inside).to(tl.float32)
    up = tl.load(gate_and_up + token * (2 * SIZE) + SIZE + columns, inside).to(tl.float32)
    tl.store(output + token * SIZE + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["tokens"])
def _convolve(  # type: ignore[no-untyped-def]
    output, inputs, tails, earlier, weight, tokens, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < CHANNELS
    total = tl.load(inputs + token * CHANNELS + columns, inside).to(tl.float32)
    total *= tl.load(weight + (TAPS - 1) * CHANNELS + columns, inside)
    for tap in tl.static_range(TAPS - 1):
        row = tl.load(earlier + token * (TAPS - 1) + tap)
        source = tl.where(row < tokens, inputs + row * CHANNELS, tails + (row - tokens) * CHANNELS)
        total += tl.load(source + columns, inside).to(tl.float32) * tl.load(weight + tap * CHANNELS + columns, inside)
    tl.store(output + token * CHANNELS + columns, total * tl.sigmoid(total), inside)


@triton.jit
def _gated_norm(  # type: ignore[no-untyped-def]
    output,
    states,
    gate,
    weight,
    epsilon,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (heads < HEADS) & (columns < SIZE)
    places = (tl.program_id(0).to(tl.int64) * HEADS + heads) * SIZE + columns
    rows = tl.load(states + places, inside, other=0.0).to(tl.float32)
    gates = tl.load(gate + places, inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(rows * rows, 1) / SIZE + epsilon)[:, None]
    scale *= tl.load(weight + columns, columns < SIZE).to(tl.float32)
    tl.store(output + places, rows * scale * gates * tl.sigmoid(gates), inside)


def add_rms_norm(
    states: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of the sum, and the sum."""
    states, size = states.contiguous(), states.shape[-1]
    normed, block = torch.empty_like(states), triton.next_power_of_2(size)
    total, residual = (None, None) if residual is None else (torch.empty_like(states), residual.contiguous())
    arguments = normed, total, states, residual, weight.contiguous(), float(epsilon), size, block
    _launch(_norm, (states.numel() // size,), block, *arguments)
    return normed, states if total is None else total


def rotate(
    states: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    weight: torch.Tensor | None = None,
    epsilon: float = 0.0,
    *,
    in_place: bool = False,
) -> torch.Tensor:
    """With a weight, each head is normed first."""
    tokens, heads, size = states.shape
    if states.stride()[1:] != (size, 1):
        states = states.contiguous()
    output = states if in_place else states.new_empty(states.shape)
    block = triton.next_power_of_2(size // 2)
    head_block = min(triton.next_power_of_2(heads), max(1, _ROTATED_BLOCK // block))
    tensors = output, states, cos.contiguous(), sin.contiguous(), None if weight is None else weight.contiguous()
    sizes = output.stride(0), states.stride(0), heads, size // 2, head_block, block
    _launch(_rotate, (tokens, triton.cdiv(heads, head_block)), head_block * block, *tensors, float(epsilon), *sizes)
    return output


def swiglu(gate_and_up: torch.Tensor) -> torch.Tensor:
    size = gate_and_up.shape[-1] // 2
    output = gate_and_up.new_empty(*gate_and_up.shape[:-1], size)
    grid = output.numel() // size, triton.cdiv(size, _SWIGLU_BLOCK)
    _launch(_swiglu, grid, 2 * _SWIGLU_BLOCK, output, gate_and_up.contiguous(), size, _SWIGLU_BLOCK)
    return output


def convolve(inputs: torch.Tensor, tails: torch.Tensor, earlier: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    tokens, channels = inputs.shape
    output = inputs.new_empty(inputs.shape)
    tensors = (tensor.contiguous() for tensor in (inputs, tails, earlier, weight))
    grid = tokens, triton.cdiv(channels, _CONVOLUTION_BLOCK)
    _launch(
        _convolve, grid, 2 * _CONVOLUTION_BLOCK, output, *tensors, tokens, channels, len(weight), _CONVOLUTION_BLOCK
    )
    return output


def gated_rms_norm(states: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Of [tokens, heads, size]."""
    tokens, heads, size = states.shape
    output = states.new_empty(states.shape)
    block = triton.next_power_of_2(size)
    head_block = min(triton.next_power_of_2(heads), max(1, _GATED_BLOCK // block))
    arguments = states.contiguous(), gate.contiguous(), weight.contiguous(), float(epsilon), heads, size
    grid = tokens, triton.cdiv(heads, head_block)
    _launch(_gated_norm, grid, head_block * block, output, *arguments, head_block, block)
    return output


def _launch(kernel: Any, grid: tuple[int, ...], elements: int, output: torch.Tensor, *arguments: Any) -> None:
    if output.numel():
        with torch.cuda.device_of(output):  # Triton takes the thread's current GPU
            kernel[grid](output, *arguments, num_warps=min(max(elements // _ELEMENTS_A_WARP, 1), 16))
