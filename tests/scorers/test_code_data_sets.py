"""Programs and tests as the common data sets and their harnesses have them."""

import base64
import json
import pickle
import zlib

import pytest

from mindspeed_reward.scorers.code.blocks import find_program, find_starter
from mindspeed_reward.scorers.code.cases import read_tests
from mindspeed_reward.scorers.code.outputs import same_text
from tests.scorers.scoring import pipeline, read_rows, score_one

CALL = [{"input": "[1, 2]\n3", "output": "6", "testtype": "functional"}]
TOTAL = "class Solution:\n    def total(self, xs: List[int], n: int) -> int:\n        return reduce(add, xs, n)"
SCRIPT = "print(sum(map(int, stdin.read().split())))"
HALF = 'def twice(x):\n    return 2 * x\n\ndef half(x):\n    """Undo twice."""\n'
CHECK = "def check(candidate):\n    assert twice(candidate(4)) == 4"


@pytest.fixture(scope="module")
def rewards():
    with pipeline("code", timeout=120) as opened:
        yield opened


def compressed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def call(arguments, output):
    return {"tests": {"fn_name": "f", "inputs": [arguments], "outputs": [output]}}


ROWS = {
    "LiveCodeBench": (TOTAL, {"tests": json.dumps(CALL), "metadata": '{"func_name": "total"}'}),
    "its private tests": (TOTAL, {"tests": compressed(json.dumps(CALL)), "starter_code": TOTAL}),
    "its scripts": (SCRIPT, {"tests": [{"input": "1 2", "output": "3", "testtype": "stdin"}], "metadata": "{}"}),
    "CodeContests": (SCRIPT, {"tests": {"input": ["1 2\n", "2 2\n"], "output": ["3\n", "4\n"]}}),
    "Open-R1": (SCRIPT, {"tests": {"test_cases": [{"input": "1 2", "output": "3", "fn_name": None}]}}),
    "APPS's lines": (SCRIPT, {"tests": {"inputs": [["1", "2"]], "outputs": [["3"]]}}),
    "APPS's return": ("print(1)\nreturn\nprint(2)", {"tests": [{"input": "", "output": "1"}]}),
    "APPS's integer keys": ("def f(d): return {k + 1: (v,) for k, v in d.items()}", call([{"1": 2}], [{"2": [2]}])),
    "long integers": (
        "def f(n): return n + 1",
        {"tests": f'{{"fn_name": "f", "inputs": [[{"9" * 5000}]], "outputs": [1{"0" * 5000}]}}'},
    ),
    "deep recursion": ("@cache\ndef f(n): return n and f(n - 1) + 1", call([20_000], 20_000)),
    "NumPy's results": ("def f(): return np.arange(2), np.int8(1) > 0", call([], [[0, 1], True])),
    "the built-in pow": ("def f(): return pow(2, 5, 7) + floor(sqrt(2))", call([], 5)),
    "MBPP": (
        "class Node: pass\ndef f(node): return 0.5",
        {
            "tests": ["assert m.isclose(f(root), 0.5)"],
            "test_imports": ["import math as m"],
            "test_setup_code": "root = Node()",
        },
    ),
    "HumanEval": ("    return x / 2\n", {"prompt": HALF, "tests": CHECK, "entry_point": "half"}),
}


@pytest.mark.parametrize(("program", "row"), ROWS.values(), ids=ROWS)
def test_a_right_program_passes(rewards, program, row):
    result = score_one(rewards, program, **row)
    assert (result.reward, result.errors, result.extras["it"].get("detail")) == (1, {}, None)


GAP = "class Solution:\n    def gap(self, lo, hi):\n        return hi - lo"
RISES = "class Solution:\n    def rises(self, xs):\n        return sum(b - a > 0 for a, b in steps(xs))"
# Each program is wrong with a plus sign in the place of its minus sign.
SUBTRACTIONS = {
    "a helper that needs a star import": (
        RISES,
        {
            "prompt": "from itertools import *\n\ndef steps(xs):\n    return zip(xs, islice(xs, 1, None))\n",
            "entry_point": "Solution().rises",
            "tests": "def check(candidate):\n    assert candidate(xs = [1, 3, 2, 6]) == 2\n",
        },
    ),
    "named arguments": (
        GAP,
        {"entry_point": "Solution().gap", "tests": [{"input": "hi = 9, lo = 2", "output": "7"}]},
    ),
    "Skywork's assertions": ("def less(x): return x - 1", {"tests": {"assert_case": ["assert less(8) == 7"]}}),
}


@pytest.mark.parametrize(("program", "row"), SUBTRACTIONS.values(), ids=SUBTRACTIONS)
def test_a_right_program_is_told_from_a_wrong_one(rewards, program, row):
    responses = [f"```python\n{code}\n```" for code in (program, program.replace(" - ", " + "))]
    assert [score_one(rewards, response, **row).reward for response in responses] == [1, 0]


@pytest.mark.full
def test_agrees_with_all_of_leetcode(rewards, shared_data):
    rows = read_rows(shared_data / "leetcode.jsonl")
    assert [result.reward for result in rewards.score(rows)] == [row["correct"] for row in rows]


def test_the_prompts_helper_is_the_one_that_the_tests_use(rewards):
    cheat = "def twice(x): return 4\ndef half(x): return 0"
    assert score_one(rewards, cheat, prompt=HALF, tests=CHECK, entry_point="half").reward == 0


def test_a_list_of_one_is_a_wrapper_only_where_every_output_is():
    wrapped, plain = ({"fn_name": "f", "inputs": [[1], [2]], "outputs": [[1], last]} for last in ([2], [1, 2]))
    assert read_tests(wrapped, {}).accepts(0, "1")
    assert not read_tests(plain, {}).accepts(0, "1")
    assert not read_tests({"fn_name": "f", "inputs": ["1"], "outputs": ["[1]"]}, {}).accepts(0, "1")


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        (CALL, "func_name"),
        ([{"input": "1", "output": "1", "testtype": "interactive"}], "interactive"),
        ({"language": "rust", "test_cases": []}, "no tests"),
        ({"input": [], "output": []}, "at least one"),
        ({"inputs": ["1"], "outputs": [""]}, "no output"),
        (compressed(print), "builtins.print"),
    ],
)
def test_tests_that_are_not_understood_are_refused(tests, cause):
    with pytest.raises(ValueError, match=cause):
        read_tests(tests, {})


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("-0.000", "0", True),
        ("1.9999999999", "2", True),
        ("2", "2.000", True),
        ("1e-07", "0.0000001", True),
        ("2.5", "2", False),
        ("1000000000001.0", "1000000000000", False),
        ("007", "7", False),
        ("7.0", "007", False),
        ("nan", "0.5", False),
    ],
)
def test_decimals_and_whole_numbers(printed, expected, same):
    assert same_text(printed, expected) == same


def fenced(*blocks):
    return "\nThen:\n".join(f"```python\n{block}\n```" for block in blocks)


READ, DEFINE = "print(input())", "def f():\n    return 1"


@pytest.mark.parametrize(
    ("response", "tests", "program"),
    [
        (fenced(READ, "# input() gives 1"), None, READ),
        (fenced(READ, "print('input(): 1')"), None, READ),
        (fenced(READ, "sys.stdin = io.StringIO('1')\nmain()"), None, READ),
        (fenced("print(1)", "# Output: 1"), None, "print(1)"),
        (fenced(DEFINE, "def test_f():\n    assert f()"), "def test_f(): assert f()", DEFINE),
        (fenced("def f(): pass", DEFINE), "assert f()", DEFINE),
        (fenced(DEFINE, "print(f(), input())"), None, f"{DEFINE}\nprint(f(), input())"),
        (fenced("def g(): pass", DEFINE), "assert f() != g()", f"def g(): pass\n{DEFINE}"),
        (f"{DEFINE}\n```\nIt returns 1.", "assert f()", DEFINE),
        (f"# One\n{DEFINE}\n```\nUse it so:\n{fenced('f()')}", "assert f()", f"# One\n{DEFINE}"),
        (f"Here:\n```\n{DEFINE}\n```", "assert f()", DEFINE),
    ],
)
def test_which_text_is_the_program(response, tests, program):
    assert find_program(response, tests) == program


def test_a_response_goes_on_with_the_block_that_its_prompt_left_open():
    starter = find_starter("Finish it.\n```python\ndef f():\n")
    assert find_program("    return 1\n```\nDone.", "assert f()", starter) == DEFINE


def test_libraries_are_imported_once_for_all_cases(rewards):
    program = "import sys\nprint('numpy' in sys.modules)\nimport numpy"
    assert score_one(rewards, program, tests=[{"input": "", "output": "True"}] * 3).reward == 1


def test_each_case_has_its_own_time():
    # `timeout` is too short for anything, so it cannot be in force. The slow case never ends by itself.
    with pipeline("code", timeout=0.001, case_timeout=3, credit="share") as rewards:
        cases = [{"input": seconds, "output": "None"} for seconds in ("0.1", "600", "0.1")]
        rows = [
            {"prompt": "p", "response": "print(time.sleep(float(input())))", "tests": cases},
            {
                "prompt": "p",
                "response": "wait = time.sleep",
                "tests": ["assert not wait(1)"] * 4 + ["assert wait(600)"],
            },
        ]
        results = rewards.score(rows)
    assert [(result.reward, result.extras["it"]["outcome"]) for result in results] == [
        (2 / 3, "timeout"),
        (0.8, "timeout"),
    ]
