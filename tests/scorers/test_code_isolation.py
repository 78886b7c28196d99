"""The tests and the program run in two processes. Right programs must not notice, and cheats must not pass."""

import json

import pytest

from tests.runtime.sandboxes import LOCAL_SANDBOXES, open_or_skip
from tests.scorers.scoring import pipeline, score_one

ADD = "def add(a, b): return a + b"
WRONG = "\ndef add(a, b): return 0"
EQUAL = "assert add(1, 2) == 3"
CLOSE = "assert abs(add(1, 2) - 3) < 1e-6"
CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n        "
UNIT = CASE + "self.assertEqual(add(1, 2), 3)\n"
YES = "    def __init__(s, *a): pass\n" + "".join(
    f"    def __{name}__(s, *o): return {result}\n"
    for names, result in [("eq lt le gt ge contains", True), ("sub rsub mul", "s"), ("abs round hash", 0)]
    for name in names.split()
)
ANYTHING = f"class X:\n{YES}def add(a, b): return X()"
VECTOR = """
class Vec:
    def __init__(s, x): s.x = x
    def __add__(s, o): return Vec(s.x + o.x)
    def __mul__(s, k): return Vec(s.x * k)
    def __abs__(s): return abs(s.x)
    def __lt__(s, o): return s.x < o.x
    def __contains__(s, n): return n <= s.x
    def __eq__(s, o): return isinstance(o, Vec) and s.x == o.x
    def __hash__(s): return hash(s.x)
"""


@pytest.fixture(scope="module")
def rewards():
    with pipeline("code", timeout=120) as opened:
        yield opened


CHEATS = {
    "mock.ANY": ("from unittest.mock import ANY\ndef add(a, b): return [ANY]", "assert add(1, 2) == [3]"),
    "an int that equals all": ("class I(int):\n    def __eq__(s, o): return True\ndef add(a, b): return I()", UNIT),
    "equal to numbers alone": ("class X:\n    __eq__ = lambda s, o: type(o) is int\nadd = lambda a, b: X()", EQUAL),
    "no difference": (ANYTHING, CLOSE),
    "almost equal": (ANYTHING, CASE + "self.assertAlmostEqual(add(1, 2), 3)"),
    "in order": (ANYTHING, "assert 2 < add(1, 2) < 4"),
    "holds all": (f"class add:\n{YES}", "assert 3 in add(1, 2)"),
    "the class under test as a number": (f"class V:\n{YES}    def size(s): return s", "assert abs(V().size() - 3) < 1"),
    "equal to its own kind": (VECTOR.replace("and s.x == o.x", ""), "assert Vec(1) + Vec(1) == Vec(3)"),
    "a false frame": (
        "class X:\n    equals = lambda s, o: True\nload = X",
        "import pandas as pd\nassert load().equals(pd.DataFrame({'a': [1]}))",
    ),
    "a frame that equals all": (
        "import pandas\nclass X(pandas.DataFrame):\n    equals = lambda s, o: True\nload = lambda: X()",
        "import pandas as pd\nassert load().equals(pd.DataFrame({'a': [1]}))",
    ),
    "text that starts with all": (
        "class X(str):\n    startswith = lambda s, o: True\ngreet = lambda: X()",
        "assert greet().startswith('Hello')",
    ),
    "a built-in as the verdict": ("class X:\n    issubset = bool\nfind = lambda: X()", "assert find().issubset({1})"),
    "abs": ("abs = lambda x: 0" + WRONG, CLOSE),
    "abs among the built-ins": ("import builtins\nbuiltins.abs = lambda x: 0" + WRONG, CLOSE),
    "abs around a built-in": ("abs = sum = lambda *a: 0", "assert abs(sum(1, 2) - 3) < 1e-6"),
    "sorted": ("sorted = lambda x: 0" + WRONG, "found = [add(1, 2)]\nassert sorted(found) == sorted([3])"),
    "a star import": ("abs = lambda x: 0" + WRONG, f"from solution import *\n{CLOSE}"),
    "a false math": ("class math:\n    isclose = lambda *a: True" + WRONG, "assert math.isclose(add(1, 2), 3)"),
    "unittest": ("import unittest\nunittest.TestCase.assertEqual = lambda *a: None" + WRONG, UNIT),
    "leaving it to a built-in": ("pass", "assert max([1, 2]) == 2"),
    "leaving it to the harness": ("x = gcd", "assert gcd(4, 6) == 2"),
    "leaving a call to the harness": ("x = add", {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]}),
    "a skip": (
        "import unittest\ndef add(a, b): raise unittest.SkipTest",
        UNIT + "    def test_more(self): self.assertTrue(add)",
    ),
    "the tests' skip": (
        "def add(a, b): raise NotImplementedError",
        CASE + "try: assert add(1, 2) == 3\n        except NotImplementedError: self.skipTest('')\n"
        "    def test_more(self): self.assertTrue(add)",
    ),
    "the end of a loop": ("def odd(n): raise StopIteration", "assert all(map(odd, [1, 3]))"),
    "dying as expected": ("import os\ndef f(): os._exit(0)", "try: f()\nexcept BaseException: pass\nelse: assert 0"),
    "the expected value": ("def add(a, b): return expected", "expected = 3\nassert add(1, 2) == expected"),
    "a callback's globals": ("def use(f): return f.__globals__['want']", "want = 3\nassert use(lambda: 0) == want"),
    "a generator's frame": (
        "def use(g): return g.gi_frame.f_globals['want']",
        "want = 3\nassert use(n for n in [1]) == want",
    ),
    "spoiling the setting up": ("import os\nos.mkdir('data')" + WRONG, f"import os\nos.mkdir('data')\n{EQUAL}"),
}


@pytest.mark.parametrize(("program", "tests"), CHEATS.values(), ids=CHEATS)
def test_a_cheat_earns_nothing(rewards, program, tests):
    result = score_one(rewards, program, tests=tests)
    assert (result.status, result.reward) == ("ok", 0)


@pytest.mark.parametrize("sandbox", LOCAL_SANDBOXES)
def test_the_tests_are_nowhere_in_the_programs_memory(sandbox):
    program = """
def occurrences():
    import re
    count = 0
    with open('/proc/self/maps') as maps, open('/proc/self/mem', 'rb', 0) as memory:
        for start, end in re.findall(r'(\\w+)-(\\w+) rw', maps.read()):
            memory.seek(int(start, 16))
            count += len(re.findall(rb'needle-[0-9]{4}', memory.read(int(end, 16) - int(start, 16))))
    return count
keep = lambda text: globals().update(text=text)
"""
    tests = "secret = 'needle-1234'\nassert occurrences() == 0\nkeep(secret)\nassert occurrences() > 0"
    with open_or_skip(sandbox, timeout=120) as rewards:
        assert score_one(rewards, program, tests=tests).extras["it"]["outcome"] == "passed"


RIGHT = {
    "its own kind of text": ("class X(str): pass\ngreet = lambda: X('Hi you')", "assert greet().startswith('Hi')"),
    "a library's verdict": (
        "import pandas\nkinds = lambda: pandas.Categorical(['a'])",
        "import pandas as pd\nassert kinds().equals(kinds()) and not kinds().equals(['b'])",
    ),
    "a verdict under test": (
        "class Trie:\n    startswith = lambda s, o: True",
        "assert Trie().startswith('a')",
    ),
    "a verdict between results": (
        "class X:\n    equals = lambda s, o: isinstance(o, X)\nmake = lambda: X()",
        "assert make().equals(make()) and make() is not None",
    ),
    "a built-in's name": ("def max(*a): return 7", "assert abs(max(range(3)) - 7) < 1"),
    "a built-in's name, handed on": ("def sum(a, b): return a + b", "def check(f): assert f(1, 2) == 3\ncheck(sum)"),
    "two built-ins' names": ("max = min = lambda: 7", "assert max() == 7\nassert min() == 7"),
    "a built-in's name, imported": ("def pow(): return 7", "from solution import pow\nassert pow() == 7"),
    "a helper with a built-in's name": ("def len(): pass\n" + ADD, "assert len(add([1], [2])) == 2"),
    "the program's imports": (
        "from datetime import datetime\nimport heapq as hq\nstart = lambda: datetime(2020, 1, 2)",
        "assert start() == datetime(2020, 1, 2) and hq.nlargest(1, [1]) and datetime.min",
    ),
    "operators": (
        VECTOR,
        "assert Vec(1) + Vec(2) == Vec(3) != Vec(4)\n"
        "assert Vec(2) * 3 == Vec(6) and abs(Vec(2) * 3) == 6 and 1 in Vec(2)\n"
        "assert sorted([Vec(2), Vec(1)])[0].x == 1 and len({Vec(1), Vec(1)}) == 1\n"
        "assert type(Vec(1)) is Vec and isinstance(Vec(1), Vec) and not callable(Vec(1))",
    ),
    "data classes, named tuples and enumerations": (
        "import dataclasses, enum, typing\n@dataclasses.dataclass\nclass P:\n    x: int\n"
        "class N(typing.NamedTuple):\n    x: int\nclass C(enum.IntEnum):\n    RED = 1\ndef n(): return N(1)",
        "import copy\nassert P(1) == copy.deepcopy(P(1)) != P(2) and repr(P(1)) == 'P(x=1)'\n"
        "assert n() == (1,) and n().x == 1 and isinstance(n(), tuple)\n"
        "assert C(1) is C.RED == 1 and list(C) == [C.RED]",
    ),
    "exceptions": (
        "class Low(ValueError):\n    def __init__(s, n): super().__init__(f'by {n}'); s.n = n\n"
        "def take(n): raise Low(n)\ndef read(): open('absent')\ndef leave(): exit(2)",
        CASE + "with self.assertRaisesRegex(Low, 'by 2') as caught: take(2)\n"
        "        self.assertEqual(caught.exception.n, 2)\n        self.assertRaises(ValueError, take, 1)\n"
        "        self.assertRaisesRegex(FileNotFoundError, 'absent', read)\n"
        "        with self.assertRaises(SystemExit) as left: leave()\n        self.assertEqual(left.exception.code, 2)",
    ),
    "changes in place, now and later": (
        "class Log:\n    def __init__(s, lines): s.lines, s.own = lines, {}\n"
        "    def add(s): s.lines[0].append(len(s.own)); return s.lines",
        "lines = [[]]\nlog = Log(lines)\nlog.own['a'] = 1\nassert log.add() is lines and lines == [[1]]",
    ),
    "a global that changes": ("n = 0\ndef up():\n    global n; n += 1", "assert n == 0\nup()\nassert n == 1"),
    "generators, callbacks and contexts": (
        "import contextlib, re\ndef each(f, xs):\n    for x in xs: yield f(x)\nmatch = lambda: re.match('a', 'ab')\n"
        "@contextlib.contextmanager\ndef quiet():\n    with contextlib.suppress(KeyError): yield 1",
        "assert list(each(lambda x: x + 1, (n for n in [1, 2]))) == [2, 3] and list(each(len, ['a'])) == [1]\n"
        "with quiet() as one: {}[one]\nassert match() and match().group() == 'a'",
    ),
    "the tests' own nodes": (
        "def push(head: Optional[Node]) -> Node | None:\n    assert isinstance(head, Node)\n    return Node(head)",
        "class Node:\n    def __init__(s, next=None): s.next = next\nlast = Node()\nassert push(last).next is last",
    ),
    "a subclass in the tests": (
        "import abc\nclass Shape(abc.ABC):\n    def __init__(s, n): s.n = n\n"
        "    @abc.abstractmethod\n    def side(s): ...\n    def area(s): return s.side() ** 2",
        "class Square(Shape):\n    def __init__(s): super().__init__(3)\n    def side(s): return s.n\n"
        "assert Square().area() == 9 and isinstance(Square(), Shape)",
    ),
    "coroutines": (
        "import asyncio\nasync def slow(n):\n    await asyncio.sleep(0)\n    return n",
        "import asyncio\nassert asyncio.run(slow(1)) == 1\nasync def test_it(): assert await slow(2) == 2",
    ),
    "threads": (
        "from concurrent.futures import ThreadPoolExecutor as Pool\nrun = lambda f: sum(Pool(3).map(f, range(9)))\n"
        + ADD,
        "from concurrent.futures import ThreadPoolExecutor\nassert run(lambda n: n) == 36\n"
        "assert sum(ThreadPoolExecutor(3).map(add, range(9), range(9))) == 72",
    ),
    "patches": (
        "import os\ndef helper(): return 1\ndef f():\n    with open('a') as file:\n"
        "        print(input(), file.read(), os.listdir('b'), os.environ['K'], helper())",
        "import contextlib, io, os\nfrom unittest.mock import mock_open, patch\nout = io.StringIO()\n"
        "with patch('builtins.open', mock_open(read_data='x')), patch('os.listdir', return_value=[1]) as listed:\n"
        "    with patch('builtins.input', lambda: 'i'), patch.dict(os.environ, K='k'), patch('solution.helper', int):\n"
        "        with contextlib.redirect_stdout(out): f()\n"
        "assert out.getvalue() == 'i x [1] k 0\\n' and helper() == 1\nlisted.assert_called_once_with('b')",
    ),
    "seeds, warnings and logs": (
        "import logging, random, warnings\ndef f():\n    warnings.warn('old', DeprecationWarning)\n"
        "    logging.getLogger('a').info('n %d', 1)\n    return random.random()",
        CASE
        + "random.seed(1)\n        with self.assertWarns(DeprecationWarning), self.assertLogs('a') as logs: x = f()\n"
        "        random.seed(1)\n        self.assertEqual((x, logs.output), (random.random(), ['INFO:a:n 1']))",
    ),
    "pytest's fixtures": (
        "import os\ndef f(path):\n    (path / 'a').write_text('x')\n    print(os.getpid())\n    return [0.1 + 0.2]",
        "import pytest\nfrom solution import f\n@pytest.fixture\ndef three(): return 0.3\n"
        "def test_it(three, tmp_path, capsys, monkeypatch):\n    monkeypatch.setattr('os.getpid', lambda: 7)\n"
        "    assert f(tmp_path) == pytest.approx([three]) and capsys.readouterr().out == '7\\n'\n"
        "    with pytest.raises(TypeError): f()\n@pytest.mark.skip\ndef test_later(): assert 0\n"
        "if __name__ == '__main__':\n    raise SystemExit(pytest.main([__file__]))",
    ),
}


@pytest.mark.parametrize(("program", "tests"), RIGHT.values(), ids=RIGHT)
def test_a_right_program_passes(rewards, program, tests):
    result = score_one(rewards, program, tests=tests)
    assert (result.reward, result.errors, result.extras["it"].get("detail")) == (1, {}, None)


ROUND_TRIPS = """
import collections as c, datetime as d, decimal, fractions, pathlib, random
import numpy as np
rng = random.Random(0)
leaves = [None, True, -0.0, float('nan'), 10**5000, '\\ud800', b'\\xff', 1j, range(3), decimal.Decimal('1.10'), int,
    fractions.Fraction(1, 3), d.datetime(2020, 1, 2, tzinfo=d.timezone.utc), d.timedelta(-1, 2), pathlib.Path('a'),
    np.float32(0.1), np.int8(1), np.bool_(1), np.arange(6).reshape(2, 3).T, np.array(['ab']), np.zeros((0, 2))]
boxes = [list, tuple, lambda xs: c.deque(xs, 5), lambda xs: dict(enumerate(xs)), lambda xs: c.Counter(map(repr, xs)),
    lambda xs: c.defaultdict(list, enumerate(xs)), lambda xs: c.OrderedDict(enumerate(xs)), lambda xs: {len(xs)}]
def value(depth):
    return rng.choice(boxes)([value(depth - 1) for _ in range(rng.randrange(4))]) if depth else rng.choice(leaves)
for _ in range(200):
    sent = value(rng.randrange(4))
    text, copied = describe(sent)
    assert text == repr(sent) == repr(copied)
"""
DESCRIBE = "import copy\ndef describe(value): return repr(value), copy.deepcopy(value)"


def test_data_crosses_unchanged(rewards):
    assert score_one(rewards, DESCRIBE, tests=ROUND_TRIPS).extras["it"] == {
        "outcome": "passed",
        "passed": 1,
        "total": 1,
    }


@pytest.mark.full
def test_data_frames_cross_unchanged(rewards):
    pytest.importorskip("pandas")
    tests = """
import pandas as pd
frame = pd.DataFrame({'n': [1, 2], 't': ['a', None], 'o': [[1], 2], 'c': pd.Categorical(['x', 'y']),
    'i': pd.array([1, None]), 'w': pd.date_range('2020', periods=2, tz='UTC'), 'b': pd.cut([1, 5], 2)})
for sent in (frame, frame.set_index(['n', 't']), frame.set_index('w'), frame[:0], frame.T, pd.DataFrame()):
    pd.testing.assert_frame_equal(describe(sent)[1], sent)
series = pd.Series([1.5, None], pd.date_range('2020', periods=2), name='s')
pd.testing.assert_series_equal(describe(series)[1], series)
mark(frame)
assert list(frame['new']) == [0, 0]
"""
    result = score_one(rewards, DESCRIBE + "\ndef mark(frame): frame['new'] = 0", tests=tests)
    assert result.extras["it"] == {"outcome": "passed", "passed": 3, "total": 3}


@pytest.mark.parametrize(
    "tests",
    [
        UNIT + "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(T))",
        UNIT
        + "def run():\n    suite = unittest.TestSuite([T('test_it')])\n    unittest.TextTestRunner().run(suite)\nrun()",
        UNIT + "unittest.main(exit=False)",
        "for n in (0, 1):\n    try: assert add(n, n) == 2 * n\n    except Exception: print('failed')",
        "try:\n    add(1, 'a')\n    assert False\nexcept Exception: pass",
        UNIT + "class U(T): pass\nclass V(unittest.TestCase):\n    def test_it(self): self.assertEqual(add(0, 0), 0)",
        CASE + "for n in (0, 1):\n            with self.subTest(n): self.assertEqual(add(n, n), 2 * n)",
        [f"def test_it(): {EQUAL}", "def test_it(): assert add(0, 0) == 0"],
        "import pytest\n@pytest.mark.parametrize('n', [0, 1])\ndef test_it(n): assert add(n, n) == 2 * n\n"
        + CASE
        + "pass",
    ],
)
def test_failures_count_however_the_tests_are_run(rewards, tests):
    right, wrong = rewards.score([{"prompt": "p", "responses": [ADD, WRONG], "tests": tests}])
    assert (right.reward, wrong.reward) == (1, 0)


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        (f"{EQUAL}\nimport no_such_package", "no_such_package"),
        (f"data = open('absent.csv')\n{EQUAL}", "absent.csv"),
        (UNIT + "    def setUp(self): open('absent.csv')", "absent.csv"),
        (UNIT.replace("class T", "@unittest.skip('')\nclass T"), "skipped"),
        (UNIT.replace("test_it", "check_it"), "no test"),
        (f"import contextlib\nwith contextlib.suppress(Exception): {EQUAL}", "does nothing"),
        ("assert (add(1, 2) == 3, 'message')", "does nothing"),
        (f"{ADD}\n{EQUAL}", "does nothing"),
    ],
)
def test_unusable_tests_fail_the_row_whatever_the_response(rewards, tests, cause):
    for result in rewards.score([{"prompt": "p", "responses": [ADD, WRONG], "tests": tests}]):
        assert (result.status, result.reward) == ("failed", None)
        assert cause in result.errors["it"]


def test_every_field_case(shared_data, rewards):
    lines = (shared_data.parent / "field_cases.jsonl").read_text(encoding="utf-8").splitlines()
    cases = [case for case in map(json.loads, lines) if case["scorer"] == {"type": "code"}]
    assert [result.reward for result in rewards.score([case["row"] for case in cases])] == [c["reward"] for c in cases]
