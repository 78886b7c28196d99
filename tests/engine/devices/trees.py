"""Random prefix trees, and their attention by torch's own, one span at a time."""

from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from mindspeed_reward.engine.devices import varlen
from mindspeed_reward.engine.packing.spans import AttentionSpans, Span

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


@st.composite
def trees(draw, longest=12):
    """Some spans have fewer queries than tokens, or none, as in the last layer and under context parallelism."""
    spans, rows = [], 0
    for _ in range(draw(st.integers(1, 6))):
        ancestors = draw(st.sampled_from([[], *(span.key_runs for span in spans)]))
        length = draw(st.integers(1, longest))
        spans.append(Span(draw(st.sampled_from([length, length, 1, 0])), [*ancestors, (rows, rows + length)]))
        rows += length
    return AttentionSpans(spans, draw(st.none() | st.integers(1, 2 * longest)))


def group(prompt, responses, length, window=None):
    own = [(prompt + length * index, prompt + length * (index + 1)) for index in range(responses)]
    return AttentionSpans([Span(prompt, [(0, prompt)]), *(Span(length, [(0, prompt), run]) for run in own)], window)


def sharing_every_prefix():
    """Accelerators then attend in two parts wherever two spans have one key in common."""
    return mock.patch.multiple(varlen, _FEWEST_KEYS_SAVED=1, _KEYS_PER_MIXED_QUERY=0)


def inputs_for(spans, dtype, heads=4, kv_heads=2, size=8):
    """Views into a fused projection, as a network hands them over."""
    rows = max(end for span in spans.spans for _, end in span.key_runs)
    fused = torch.randn(rows, heads + 2 * kv_heads, size, generator=torch.Generator().manual_seed(rows)).to(dtype)
    queries, keys, values = fused.split([heads, kv_heads, kv_heads], 1)
    return queries[: sum(span.queries for span in spans.spans)], keys, values


def expected_attention(spans, queries, keys, values):
    outputs = []
    for span, own in zip(spans.spans, queries.split([span.queries for span in spans.spans]), strict=True):
        seen = [torch.cat([states[start:end] for start, end in span.key_runs]) for states in (keys, values)]
        mask = torch.ones(span.keys, span.keys, dtype=torch.bool).tril().triu(1 - (spans.window or span.keys))
        heads_first = (states.double().transpose(0, 1) for states in (own, *seen))
        output = F.scaled_dot_product_attention(*heads_first, mask[span.keys - span.queries :], enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def assert_attends_rightly(device, spans, dtype, size=8, **heads):
    inputs = inputs_for(spans, dtype, size=size, **heads)
    found = device.prepare_attention(spans, dtype, size)(*(states.to(device.torch_device) for states in inputs))
    assert found.dtype == dtype
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(found.cpu().double(), expected_attention(spans, *inputs), atol=tolerance, rtol=tolerance)
