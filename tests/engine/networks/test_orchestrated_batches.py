import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.engine.networks.orchestrated.batches import BatchRules, batch_shape, group_rows, lay_out


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=9),
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    max_rows=st.none() | st.integers(1, 4),
    max_tokens=st.none() | st.integers(1, 100),
)
def test_each_token_is_found_once_within_the_limits(lengths, sizes, flags, max_rows, max_tokens):
    (tp, cp), (ring, packed, one_shape) = sizes, flags
    rules = BatchRules(tp, cp, ring, packed, ring and packed, max_rows, max_tokens)
    sequences = [np.arange(length, dtype=np.int32) + 100 * (row + 1) for row, length in enumerate(lengths)]
    groups = group_rows(lengths, rules, 1000, max(lengths) if one_shape and not packed else None)
    shapes = [batch_shape([lengths[row] for row in group], rules) for group in groups]
    if one_shape:
        shapes = [tuple(np.max(shapes, axis=0))] * len(shapes)
    found = []
    for rank in range(cp):
        for group, shape in zip(groups, shapes, strict=True):
            tokens = np.concatenate([sequences[row] for row in group])
            batch = lay_out(tokens, [lengths[row] for row in group], shape, rules, rank)
            real = batch.tokens > 0
            assert (batch.positions[real] == batch.tokens[real] % 100).all()
            assert batch.tokens.shape[1] % tp == 0
            assert len(group) <= (max_rows or len(lengths))
            if max_tokens:
                assert batch.tokens.size * cp <= max(max_tokens, rules.padded_length(max(lengths)))
            own = batch.columns >= 0
            assert batch.tokens[batch.lines[own], batch.columns[own]].tolist() == tokens[own].tolist()
            assert own.sum() == real.sum()
            found += tokens[own].tolist()
    assert sorted(found) == np.concatenate(sequences).tolist()
