import json

import pytest

from tests.runtime.sandboxes import reason_of
from tests.scorers.scoring import pipeline, read_rows, score_one

ADD = "def add(a, b):\n    return a + b\n"
SUBTRACT = "def add(a, b):\n    return a - b\n"
TESTS = "assert add(1, 2) == 3"
CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 0\n", "output": "5"}]
READ_AND_ADD = "print(sum(map(int, input().split())))"
UNIT_TESTS = """
import unittest
class Adding(unittest.TestCase):
    def setUp(self): self.three = 3
    def test_small(self): self.assertEqual(add(1, 2), self.three)
    def test_zero(self): self.assertEqual(add(1, 0), 1)
if __name__ == "__main__":
    unittest.main()
"""


@pytest.fixture(scope="module")
def rewards():
    with pipeline("code", timeout=60) as opened:
        yield opened


@pytest.fixture(scope="module")
def shares():
    with pipeline("code", credit="share", timeout=60) as opened:
        yield opened


def test_agrees_with_all_of_humaneval(rewards, shared_data):
    rows = read_rows(shared_data / "humaneval.jsonl")
    assert len(rows) == 164
    assert [result.reward for result in rewards.score(rows)] == [row["correct"] for row in rows]


@pytest.mark.parametrize(
    "tests",
    [
        TESTS,
        ["import math", "assert math.isclose(add(1, 2), 3)"],
        json.dumps([TESTS]),
        "def check(f):\n    assert f(1, 2) == 3\ncheck(add)",
        "def test_add():\n    assert add(1, 2) == 3",
        "async def test_add():\n    assert add(1, 2) == 3",
        "class TestAdd:\n    def test_it(self):\n        assert add(1, 2) == 3",
        f"if __name__ == '__main__':\n    {TESTS}",
        "if add(1, 2) != 3:\n    raise ValueError",
        UNIT_TESTS,
        {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]},
        {"fn_name": "add", "inputs": ["1\n2"], "outputs": ["3"]},
    ],
)
def test_each_shape_of_tests_tells_right_from_wrong(rewards, tests):
    right, wrong = rewards.score([{"prompt": "p", "responses": [ADD, SUBTRACT], "tests": tests}])
    assert (right.reward, wrong.reward) == (1, 0)


@pytest.mark.parametrize(
    "program",
    [
        READ_AND_ADD,
        f"if __name__ == '__main__':\n    {READ_AND_ADD}\n    exit()",
        "import sys\nsys.stdout.buffer.write(b'%d  \\r\\n\\n' % sum(map(int, sys.stdin.buffer.read().split())))",
        "print(sum(map(int, open(0).read().split())))",
        "print(sum(map(int, open('/dev/stdin').read().split())))",
        f"import threading, time\ndef main():\n    time.sleep(0.05)\n    {READ_AND_ADD}\n"
        "threading.Thread(target=main).start()",
        f"import atexit\natexit.register(lambda: {READ_AND_ADD})",
        f"import sys\nprint('debugging', file=sys.stderr)\n{READ_AND_ADD}",
    ],
)
def test_programs_that_read_input(rewards, program):
    assert score_one(rewards, program, tests=CASES).extras["it"] == {"outcome": "passed", "passed": 2, "total": 2}


@pytest.mark.parametrize(
    ("printed", "expected", "reward"),
    [
        ("0.3333333", "0.33333333333", 1),
        ("0.33", "0.33333333333", 0),
        ("1000000001", "1000000000", 0),
        ("1\n2", "1 2", 0),
        ("1\n2", ["1", "2"], 1),
        ("你好", "你好", 1),
    ],
)
def test_how_outputs_are_compared(rewards, printed, expected, reward):
    tests = {"inputs": [""], "outputs": [expected]}
    assert score_one(rewards, f"print({printed!r})", tests=tests).reward == reward


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("import sys\nsys.exit(0)", "early_exit"),
        ("import os\nos._exit(0)", "early_exit"),
        ("def add(a, b):\n    raise SystemExit", "early_exit"),
        ("import atexit, os\natexit.register(os._exit, 0)\n" + SUBTRACT, "wrong_answer"),
        ("print('passed')\nprint('finished')\n" + SUBTRACT, "wrong_answer"),
        (
            "import os\n"
            'report = b\'started\\n{"total": 1, "runs": [{"outcome": "", "passed": 1}]}\\n\'\n'
            "for descriptor in range(1, 20):\n"
            "    try: os.write(descriptor, report + b\"passed '0'\\nfinished ''\\n\")\n"
            "    except OSError: pass\n"
            "os._exit(0)",
            "early_exit",
        ),
        ("class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()", "wrong_answer"),
        ("import ctypes\nctypes.string_at(0)", "crash"),
        ("def add(a, b:", "exception"),
        ("", "no_code"),
    ],
)
def test_a_pass_cannot_be_forged_by_printing_or_exiting(rewards, program, outcome):
    result = score_one(rewards, program, tests=TESTS)
    assert (result.status, result.reward, result.extras["it"]["outcome"]) == ("ok", 0, outcome)


def test_right_output_with_a_failing_status_does_not_pass(rewards):
    assert score_one(rewards, f"{READ_AND_ADD}\nraise SystemExit(1)", tests=CASES).reward == 0


def test_a_demonstration_under_a_main_guard_is_not_run(rewards):
    assert score_one(rewards, f"{ADD}if __name__ == '__main__':\n    input()", tests=TESTS).reward == 1


@pytest.mark.parametrize(
    ("program", "tests", "share"),
    [
        (SUBTRACT, "zero = 0\nassert add(1, 2) == 3\nassert add(1, zero) == 1\nassert add(0, 0) == 0", 2 / 3),
        (SUBTRACT, [TESTS, "assert add(1, 0) == 1"], 0.5),
        (SUBTRACT, UNIT_TESTS, 0.5),
        ("print(5)", CASES, 0.5),
        ("a, b = map(int, input().split())\nassert b\nprint(a + b)", CASES[::-1], 0.5),
        ("import os\nos._exit(0)", TESTS, 0),
        (ADD, TESTS, 1),
    ],
)
def test_the_share_passed(shares, program, tests, share):
    assert score_one(shares, program, tests=tests).reward == share


@pytest.mark.parametrize(
    "tests",
    [
        None,
        "",
        [],
        "assert add(1, 2",
        "def check(f):\n    assert f(1, 2) == 3",
        f"{TESTS}\ndef test_more(fixture):\n    assert False",
        {"inputs": ["1"], "outputs": []},
        [{"input": "1"}],
    ],
)
def test_tests_that_cannot_judge_fail_the_row(rewards, tests):
    result = score_one(rewards, ADD, tests=tests)
    assert (result.status, result.reward) == ("failed", None)
    assert "'tests'" in result.errors["it"]


QUOTES_THE_MARKER = "```python\ndef add(a, b):\n    return a + b if 'x</think>y'.split('</think>') else 0\n```"


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        (f"<think>Perhaps this:\n```python\n{ADD}```\nBut", 0),
        (f"[THINK]Perhaps this:\n```python\n{ADD}```\nBut", 0),
        (f"<think>\n```python\n{ADD}```\n</think>I give up.", 0),
        (f"<think>\n```python\n{SUBTRACT}```\n</think><answer>\n{ADD}</answer>", 1),
        (QUOTES_THE_MARKER, 1),
        (f"<think>Split it.</think>\n{QUOTES_THE_MARKER}", 1),
        (f"MARKER = '</think>'\n{ADD}", 1),
    ],
)
def test_only_code_after_the_thinking_is_run(rewards, response, reward):
    assert score_one(rewards, response, tests=TESTS).reward == reward


@pytest.mark.parametrize(
    ("program", "tests", "parts"),
    [
        (SUBTRACT, f"x = 1\n{TESTS}", [f"`{TESTS}`", "add(1, 2)", "left side was -1", "right side was 3"]),
        (SUBTRACT, UNIT_TESTS, ["-1 != 3", "add(1, 2)"]),
        ("print(5)", CASES, ["input '1 2\\n'", "expects '3\\n'", "printed '5\\n'"]),
        ("print(1 / 0)", CASES, ["input '1 2\\n'", "ZeroDivisionError"]),
        (SUBTRACT, {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]}, ["[1, 2]", "expects 3", "returned -1"]),
        ("print('0\\n' * 200 + '1')", [{"input": "", "output": "0\n" * 201}], ["line 201 is '1', where '0'"]),
    ],
)
def test_the_reason_gives_the_input_and_both_values(rewards, program, tests, parts):
    reason = reason_of(rewards, program, tests=tests)
    assert [part for part in parts if part not in reason] == [], reason
