"""Random prefix trees as recurrent layers take them, and their gated delta rule by transformers' own code."""

from itertools import pairwise

import pytest
import torch
from hypothesis import strategies as st

from mindspeed_reward.engine.checkpoints.shape import DeltaNet
from mindspeed_reward.engine.packing.spans import NO_STATE, Segment

KEY_HEADS, VALUE_HEADS, CACHED_STATES = 2, 4, 2
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def delta_net(key_size, value_size):
    return DeltaNet(KEY_HEADS, VALUE_HEADS, key_size, value_size, taps=4, layers=frozenset({0}))


@st.composite
def recurrences(draw):
    """A segment starts from nothing, from a cached state or from an earlier segment. Some are longer than a chunk."""
    segments, sources, rows = [], [NO_STATE, *range(CACHED_STATES)], 0
    for _ in range(draw(st.integers(1, 6))):
        length = draw(st.integers(1, 20) | st.sampled_from([64, 65, 130]))
        source = draw(st.sampled_from(sources[::-1]))
        target = draw(st.sampled_from([sources[-1] + 1, NO_STATE]))
        segments.append(Segment(rows, rows + length, source, target))
        rows += length
        if target != NO_STATE:
            sources.append(target)
    return segments


def one_sequence(queries, keys, values, log_decays, strengths, state):
    """The output and the last state, a token at a time. Inputs have no batch dimension."""
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    queries, keys = (heads.repeat_interleave(values.shape[1] // heads.shape[1], 1) for heads in (queries, keys))
    output, state = qwen.torch_recurrent_gated_delta_rule(
        *(tensor.float()[None] for tensor in (queries, keys, values, log_decays, strengths)),
        initial_state=None if state is None else state[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output[0], state[0]


def chunk_gated_delta_rule(
    q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu
):
    """Stands in for flash-linear-attention's kernel, with the limits in its fla/ops/gated_delta_rule/chunk.py."""
    assert q.dtype == k.dtype == v.dtype != torch.float32 and use_qk_l2norm_in_kernel
    assert len(q) == 1 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3] and k.shape[3] <= 256
    assert cu_seqlens.dtype == torch.int64 and cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
    assert cu_seqlens[0] == 0 and cu_seqlens[-1] == q.shape[1] and cu_seqlens.diff().min() > 0
    if initial_state is None:
        initial_state = [None] * (len(cu_seqlens) - 1)
    results = [
        one_sequence(*(tensor[0, start:end] for tensor in (q, k, v, g, beta)), state)
        for (start, end), state in zip(pairwise(cu_seqlens.tolist()), initial_state, strict=True)
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs).to(q.dtype)[None], torch.stack(states) if output_final_state else None


def assert_recurs_rightly(device, segments, dtype, key_size=12, value_size=20):
    tokens = segments[-1].end
    generator = torch.Generator().manual_seed(tokens)
    queries, keys = torch.randn(2, tokens, KEY_HEADS, key_size, generator=generator).to(dtype)
    values = torch.randn(tokens, VALUE_HEADS, value_size, generator=generator).to(dtype)
    steps, strengths = torch.rand(2, tokens, VALUE_HEADS, generator=generator)
    inputs = queries, keys, values, -steps * torch.tensor([1e-3, 0.1, 2, 100]), strengths
    states = torch.randn(CACHED_STATES + len(segments), VALUE_HEADS, key_size, value_size, generator=generator)
    states[CACHED_STATES:] = torch.nan  # as in memory that nothing has written

    expected, expected_states = [], states.clone()
    for start, end, source, target in segments:
        first_state = None if source == NO_STATE else expected_states[source]
        output, last_state = one_sequence(*(tensor[start:end] for tensor in inputs), first_state)
        expected.append(output)
        if target != NO_STATE:
            expected_states[target] = last_state

    states = states.to(device.torch_device)
    rule = device.prepare_delta_rule(segments, dtype, max(key_size, value_size))
    found = rule(*(tensor.to(device.torch_device) for tensor in inputs), states)
    assert found.dtype == dtype
    close = {"atol": TOLERANCES[dtype], "rtol": TOLERANCES[dtype]}
    torch.testing.assert_close(found.cpu().float(), torch.cat(expected), **close)
    torch.testing.assert_close(states.cpu(), expected_states, equal_nan=True, **close)
