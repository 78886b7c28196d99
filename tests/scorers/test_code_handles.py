"""Tests that look at what an object is. A right program passes them, or else its row fails: it never gets 0."""

import pytest

from tests.scorers.scoring import pipeline, score_one

POINT = "import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int\n    tags: list"
# A right program, a piece of it with what makes it wrong, and the tests.
ROWS = {
    "a generator": (
        "def evens(n): return (x for x in range(0, n, 2))",
        ("(x for x in range(0, n, 2))", "list(range(0, n, 2))"),
        "import types\nassert isinstance(evens(5), types.GeneratorType)\nassert list(evens(5)) == [0, 2, 4]",
    ),
    "a signature": (
        "def scale(x: int, factor=2): return x * factor",
        ("factor", "by"),
        "import inspect\nfound = inspect.signature(scale).parameters\nassert list(found) == ['x', 'factor']\n"
        "assert found['factor'].default == 2 and found['x'].annotation is int and scale(3) == 6",
    ),
    "kinds of function": (
        "async def wait(): pass\ndef each(): yield 1\nclass K: pass",
        ("async ", ""),
        "from inspect import *\nassert iscoroutinefunction(wait) and isgeneratorfunction(each)\n"
        "assert isgenerator(each()) and isfunction(each) and isclass(K)",
    ),
    "source": (
        "def total(xs):\n    return sum(xs)",
        ("sum(xs)", "xs[0] + xs[1]"),
        "import inspect\nassert 'sum(' in inspect.getsource(total) and total([1, 2]) == 3",
    ),
    "a data class": (
        POINT,
        ("tags", "labels"),
        "from dataclasses import asdict, fields, is_dataclass\nassert is_dataclass(Point)\n"
        "assert asdict(Point(1, [2])) == {'x': 1, 'tags': [2]} and [f.name for f in fields(Point)] == ['x', 'tags']",
    ),
    "pickle": (
        POINT,
        ("tags: list", "tags: list\n    __getstate__ = lambda self: {'x': 0, 'tags': []}"),
        "import pickle\nagain = pickle.loads(pickle.dumps(Point(1, [2])))\nassert again.x == 1 and again.tags == [2]",
    ),
    "type hints": (
        "def first(xs: list[int]) -> int | None: return xs[0]",
        ("list[int]", "list"),
        "import typing\nassert typing.get_type_hints(first) == {'xs': list[int], 'return': int | None}",
    ),
}


@pytest.fixture(scope="module")
def rewards():
    with pipeline("code", timeout=60) as opened:
        yield opened


@pytest.mark.parametrize(("program", "mistake", "tests"), ROWS.values(), ids=ROWS)
def test_introspection_tells_right_from_wrong(rewards, program, mistake, tests):
    results = rewards.score([{"prompt": "p", "responses": [program, program.replace(*mistake)], "tests": tests}])
    assert [result.reward for result in results] == [1, 0], results


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("class K: pass", "import weakref\nk = K()\nalive = weakref.ref(k)\ndel k\nassert alive() is None"),
        ("class Data(bytes): pass", "import hashlib\nassert len(hashlib.md5(Data(b'a')).digest()) == 16"),
        ("class Row(dict): pass", "import json\nassert json.dumps(Row(a=1)) == '{\"a\": 1}'"),
        (
            "kept = []\ndef keep(xs): kept.append(xs)\ndef grow(): kept[0].append(1)",
            "xs = [0] * 20_000\nkeep(xs)\nkeep([])\ngrow()\nassert len(xs) == 20_001",
        ),
    ],
)
def test_what_a_handle_cannot_do_never_gives_a_right_program_0(rewards, program, tests):
    result = score_one(rewards, program, tests=tests)
    assert result.reward == 1 or "only in the program's own process" in result.errors["it"]


def test_tests_that_only_ask_the_program_for_its_verdict_fail_the_row(rewards):
    program = "class Result:\n    is_right = lambda self: True\nsolve = lambda: Result()"
    assert "its own results" in score_one(rewards, program, tests="assert solve().is_right()").errors["it"]
