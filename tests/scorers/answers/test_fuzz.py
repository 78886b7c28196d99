"""No text may raise, and formulas compare as Python's own arithmetic says."""

import random
from fractions import Fraction

import pytest

from mindspeed_reward import Pipeline
from tests.scorers.scoring import pipeline

PIECES = r"""
\boxed{ \text{ \frac \frac{ \sqrt \sqrt[ \binom \sum \int \log \sin \overline{ \vec \pm \mp \cup \cap \setminus \in
\infty \pi \approx \le \ne \mid \left( \right) \begin{pmatrix} \end{pmatrix} \begin{cases} \end{cases} \begin{array}
\end{array} \\ \ \{ \} \( \) \[ \] \circ \dots \emptyset \mathbb{R} { } { } ( ) ( ) [ ] $ & | ! ' " ` , , . : ; = = < >
+ - - * ** / ^ ^ _ % ° ² ½ √ ∠ ⌊ ⌋ 0 1 1 2 3 12 0.5 0. 1e9 1,000 0x1b 4:30 2031-04-09 1/0 x x y e i f( A B (C) m km
kg per square million twenty one or and not is the maybe pm Answer: answer #### 答案是 万 十 或 元 选 ٣ ① İ ß
<answer> </answer> {"answer": [" ['
""".split()  # noqa: SIM905
PIECES += ["\n", "\n\n", "\ud800", "\x00", "```", "The answer is ", " is correct"]
WRAPPINGS = ["@", r"\boxed{@}", "Answer: @", "<answer>@</answer>"]


def random_text(rng):
    return rng.choice(["", " "]).join(rng.choices(PIECES, k=rng.randint(1, 9)))


@pytest.fixture(scope="module")
def rewards():
    scorers = {
        "math": {"type": "math", "timeout": 1, "workers": 1},
        "choice": {"type": "choice"},
        "qa": {"type": "qa", "metric": "contains"},
    }
    with Pipeline({"scorers": scorers}) as opened:
        yield opened


@pytest.mark.parametrize("count", [2000, pytest.param(60_000, marks=pytest.mark.full)])
def test_no_text_raises(rewards, count):
    """A gold that cannot be read may fail its row, with a message about its column. Nothing else may."""
    rng = random.Random(count)
    rows = []
    for _ in range(count):
        answer = random_text(rng)
        gold = rng.choice([answer, random_text(rng), "A", "1", "x+1", "(0, 1]", "x>1", "1:2", "1, 2", "x=1", "east"])
        response = rng.choice(WRAPPINGS).replace("@", answer + rng.choice(["", "", rng.choice(PIECES)]))
        rows.append({"prompt": "p", "response": response, "answer": gold})
    faults = [
        (row, result.errors, result.extras)
        for row, result in zip(rows, rewards.score(rows), strict=True)
        if not all(error.startswith("the column") for error in result.errors.values())
        or result.extras.get("math", {}).get("outcome") == "crash"
    ]
    assert faults == []


@pytest.mark.full
@pytest.mark.timeout(600)  # A search that took quadratic time would need hours.
@pytest.mark.parametrize("length", [9000, 200_000])
def test_long_repetitive_responses_are_read_in_bounded_time(rewards, length):
    for piece in dict.fromkeys(PIECES):
        responses = [wrapping.replace("@", piece * (length // len(piece))) for wrapping in WRAPPINGS[:3]]
        results = rewards.score([{"prompt": "p", "responses": responses, "answer": gold} for gold in ("A", "1")])
        assert [result.errors for result in results] == [{}] * 6


def random_formula(rng, depth):
    """LaTeX, and the same formula as a function of x."""
    if not depth:
        digit = rng.randint(1, 9)
        return rng.choice([(str(digit), lambda x: Fraction(digit)), ("x", lambda x: x)])
    (left, first), (right, second) = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    return rng.choice(
        [
            (f"{left} + {right}", lambda x: first(x) + second(x)),
            (f"{left} - ({right})", lambda x: first(x) - second(x)),
            (rf"\left({left}\right) \cdot ({right})", lambda x: first(x) * second(x)),
            (rf"\frac{{{left}}}{{({right})^2 + 1}}", lambda x: first(x) / (second(x) ** 2 + 1)),
            (f"-({left})^{{2}}", lambda x: -(first(x) ** 2)),
        ]
    )


def test_a_formula_has_the_value_that_python_gives_it():
    rng = random.Random(0)
    rows = []
    for _ in range(200):
        latex, function = random_formula(rng, 3)
        value = function(Fraction(7, 3))
        response = "\\boxed{" + latex.replace("x", r"(\frac{7}{3})") + "}"
        rows += [{"prompt": "p", "response": response, "answer": value + error} for error in (0, Fraction(1, 10**12))]
    with pipeline("math", workers=1) as rewards:
        assert [result.reward for result in rewards.score(rows)] == [1, 0] * 200
