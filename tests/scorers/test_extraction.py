"""Any response gives a program or nothing, and any column gives tests or a clear error."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.scorers.code.blocks import find_program
from mindspeed_reward.scorers.code.cases import read_tests

PIECES = [
    *("\\boxed{", "\\boxed ", "\\boxed{}", "{", "}", "\\", "$", "$$", "\\[", "####", "Answer:", "answer is", "A:"),
    *("<think>", "</think>", "<answer>", "</answer>", "```", "```python\n", "~~~", "`", "def f", "\n", "\r\n", " "),
    *("1", ",", ".", "*", "or", "答案", "\x00", "\ud800"),
]
responses = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30).map("".join)
prose = st.text("abc xyz,.\n0123", max_size=40)
keys = st.sampled_from(["input", "output", "inputs", "outputs", "fn_name"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | responses,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@given(responses, st.none() | prose)
def test_any_response_gives_a_program_from_its_own_text(response, tests):
    assert all(line.strip() in response for line in find_program(response, tests).split("\n"))


@given(prose, st.text("abc=1()\n", min_size=1), prose)
def test_a_fenced_program_comes_back_unchanged(before, code, after):
    assert find_program(f"{before}\n```python\n{code}\n```\n{after}", "assert f()") == code


@given(values, responses)
def test_any_column_is_read_or_refused(column, output):
    try:
        tests = read_tests(column, {})
    except ValueError:
        return
    assert tests.assertions or tests.accepts(0, output) in (True, False)


@pytest.mark.timeout(120)  # A search that took quadratic time would need hours.
def test_long_repetitive_responses_are_read_in_bounded_time():
    for piece in [*PIECES, "\\boxed{1}", "<think></think>", "</think> ", "Answer: $", "```\n"]:
        response = piece * (300_000 // len(piece))
        assert len(find_program(response, None)) <= len(response)


SOLUTION = "def add(a, b):\n    return a + b"


@pytest.mark.parametrize(
    "response",
    [
        SOLUTION,
        f"```\n{SOLUTION}\n```",
        f"Here: ```python\n{SOLUTION}```",
        f"```python\n{SOLUTION}",
        f"```Python\r\n{SOLUTION}\r\n```\r\n",
        f"~~~py\n{SOLUTION}\n~~~",
        "1. Write it:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        f"```python\ndef add(a, b): pass\n```\nBetter:\n```python\n{SOLUTION}\n```",
        f"```python\n{SOLUTION}\n```\nUse:\n```python\nprint(add(1, 2))\n```\n```\n3\n```\n```bash\nls\n```",
        f"```python\ndef add(): pass\n```\n<answer>\n{SOLUTION}\n</answer>",
    ],
)
def test_the_solution_is_picked_out(response):
    assert find_program(response, "assert add(1, 2) == 3") == SOLUTION


def test_a_fence_in_a_docstring_does_not_end_the_block():
    code = 'def add(a, b):\n    """\n    ```\n    add(1, 2)\n    ```\n    """\n    return a + b'
    assert find_program(f"```python\n{code}\n```", "add") == code
