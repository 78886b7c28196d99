"""Any input gives samples or an InputError, and whatever a standard writer saves comes back as it was."""

import csv
import gzip
import json
from contextlib import suppress
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_reward.errors import InputError
from mindspeed_reward.rows import json_rows
from mindspeed_reward.rows.cells import Cell
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.rows.reading import read_rows, read_samples
from tests.rows.test_reading import MIXED, ROWS, TEXTS, parquet, table

COLUMNS = "prompt Prompt response responses messages chosen rejected prompt_ids response_ids id group query output"
WORDS = st.sampled_from(["role", "content", "from", "value", "type", "text", "user", "assistant", "tool_calls", ""])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=8)
MESSAGES = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": SCALARS})
VALUES = st.recursive(
    SCALARS | MESSAGES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
FILES = [
    *(text.encode() for text in TEXTS.values()),
    json.dumps(MIXED).encode(),
    table(MIXED).encode(),
    table().encode("utf-16"),
    gzip.compress(table().encode(), mtime=0),
    parquet(pa.Table.from_pylist(ROWS)),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "rows"


def check_well_formed(samples):
    assert samples
    for sample in samples:
        assert isinstance(sample.response_text, str) or sample.response_ids is not None
        assert all(isinstance(message["content"], str) for message in sample.prompt_messages)
        json.dumps([sample.id, sample.group], allow_nan=False)


@settings(max_examples=200)
@given(
    st.dictionaries(st.sampled_from(COLUMNS.split()), VALUES | VALUES.map(repr).map(Cell), max_size=3), st.booleans()
)
def test_any_row_gives_samples_or_an_input_error(row, complete):
    with suppress(InputError):
        check_well_formed(samples_from_row({"prompt": "p", "response": "r", **row} if complete else row, 0))


@settings(max_examples=500)
@given(
    st.sampled_from(FILES),
    st.lists(
        st.tuples(
            st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4) | st.sampled_from(b'" [ { , \n'.split(b" "))
        )
    ),
)
def test_any_damaged_file_gives_samples_or_an_input_error(path, content, edits):
    for share, removed, inserted in edits[:4]:
        at = int(share * len(content))
        content = content[:at] + inserted + content[at + removed :]
    path.write_bytes(content)
    with suppress(InputError):
        for samples in read_samples(path):
            check_well_formed(samples)


@given(
    st.lists(st.dictionaries(WORDS, VALUES), max_size=4),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.integers(1, 40),
)
def test_json_comes_back_wherever_the_buffer_cuts_it(path, rows, indent, as_array, chunk):
    pieces = [rows] if as_array else rows
    path.write_text("\r\n// a remark\r\n".join(json.dumps(piece, indent=indent) for piece in pieces))
    with patch.object(json_rows, "_CHUNK_CHARACTERS", chunk):
        assert json.dumps([row.fields for row in read_rows(path)]) == json.dumps(rows)


TEXT = st.text(st.sampled_from(list("a é,;|\t\"'\n\r[{\\")), max_size=8)


@given(st.lists(st.tuples(TEXT, TEXT), max_size=4), st.sampled_from(",\t;|"))
def test_a_table_comes_back_whatever_its_cells_hold(path, pairs, separator):
    rows = [{"prompt": "p" + prompt, "response": response} for prompt, response in [("", ""), *pairs]]
    path.write_bytes(table(rows, delimiter=separator, quoting=csv.QUOTE_ALL).encode())
    assert [{"prompt": sample.prompt, "response": sample.response} for (sample,) in read_samples(path)] == rows
