import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from mindspeed_reward.errors import InputError
from mindspeed_reward.jobs.score.summary import Summary
from tests.scorers.scoring import our_processes, pipeline, read_rows, score_one

TOWER = r"\boxed{9^{9^{9^{9}}}}"
CASES = re.split(r"(?m)^\[(.+)\]$", (Path(__file__).parent / "math_cases.txt").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def rewards():
    with pipeline("math", timeout=30) as opened:
        yield opened


def test_agrees_with_the_public_labels(rewards, shared_data):
    rows = read_rows(shared_data / "gsm8k.jsonl") + read_rows(shared_data / "math_rollouts.jsonl")
    results = rewards.score(rows)
    disagreements = [row["id"] for row, result in zip(rows, results, strict=True) if result.reward != row["correct"]]
    assert len(rows) == 3040
    assert len(disagreements) <= 1, disagreements


@pytest.mark.parametrize("lines", CASES[2::2], ids=CASES[1::2])
def test_each_kind_of_answer(rewards, lines):
    cases = [line.replace("⏎", "\n").replace("□", "\\boxed").split(" | ", 2) for line in lines.strip().split("\n")]
    results = rewards.score([{"prompt": "p", "answer": gold, "response": response} for _, gold, response in cases])
    assert [case for case, result in zip(cases, results, strict=True) if result.reward != int(case[0])] == []


@pytest.mark.parametrize("name", ["json_answers", "reasoning_gym"])
def test_agrees_with_the_labels_of_json_answers_and_puzzles(rewards, shared_data, name):
    rows = read_rows(shared_data / f"{name}.jsonl")
    assert [result.reward for result in rewards.score(rows)] == [row["correct"] for row in rows]


@pytest.mark.parametrize("value", [0.1, 1234.56, 98765.4, -0.007, 2.5e-9, 3e10, 6.02e23])
def test_a_float32_gold_answer_means_the_number_that_was_stored(rewards, value):
    for gold in (np.float32(value), float(np.float32(value)), np.array([value], dtype=np.float32)):
        results = [score_one(rewards, rf"\boxed{{{given:.6g}}}", answer=gold) for given in (value, value * 1.001)]
        assert [result.reward for result in results] == [1, 0]


@pytest.mark.parametrize(
    ("prompt", "response", "answer", "expected"),
    [
        ("Find $2a+b$.", r"\boxed{2a + b = 7}", 7, 1),
        ("The line $2a+b=7$ has which slope?", r"\boxed{2a + b = 7}", 7, 0),
        ("Sort 3 and 2 in ascending order.", r"\boxed{3, 2}", "2, 3", 0),
        ("Find all roots.", r"\boxed{2.5}", "2,5", 0),
        ("Find all roots.", r"\boxed{1, 2, 3}", "3, 1, 2", 1),
        ("Give them as a list of strings.", r"\boxed{2.0}", "['2.0', '8.5']", 0),
        ("Sort them.", "<answer>['2.0', '8.5']</answer>", "['2.0', '8.5']", 1),
        ("Sort them.", "<answer>['8.5', '2.0']</answer>", "['2.0', '8.5']", 0),
        ("Which? A) 1 B) 2 C) 3", "Answer: c", "C", 1),
        ("Write 5 in base two.", r"\boxed{101_2}", 101, 1),
        ("Write $101_2$ in base ten.", r"\boxed{101_2}", 5, 0),
    ],
)
def test_the_question_settles_what_was_asked_for(rewards, prompt, response, answer, expected):
    assert score_one(rewards, response, prompt=prompt, answer=answer).reward == expected


def test_reasoning_that_the_template_opened_must_end():
    with pipeline("math", template_opens_think=True) as rewards:
        results = [score_one(rewards, text, answer=8) for text in (r"So \boxed{8}, or", "Twice 4.</think>8")]
    assert [result.reward for result in results] == [0, 1]


@pytest.mark.parametrize(
    "answer", [r"\frac{1}{", "???", "2 +* 3", "N/A", "We add 6 to it. Then 3 and 8 are left over."]
)
@pytest.mark.parametrize("response", [r"\boxed{4}", r"\boxed{x+1}", "No idea."])
def test_a_gold_answer_that_cannot_be_read_fails_the_row(rewards, answer, response):
    result = score_one(rewards, response, answer=answer)
    assert (result.status, result.reward) == ("failed", None)
    assert "'answer'" in result.errors["it"]


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"So \boxed{\frac{1}{2}}.", "0.5"),
        (r"\boxed{\dfrac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt2}"),
        (r"First \boxed{3}. No, that was wrong: \boxed{4}", 4),
        (r"\boxed{4}, as you asked for it in \boxed{}", 4),
        (r"$\boxed 7$", 7),
        (r"The roots are $\boxed{1}$ and $\boxed{2}$.", "2, 1"),
        (r"\boxed{x = 5}", "5"),
        (r"\boxed{(x+1)^2}", "x^2+2x+1"),
        (r"\boxed{[1, 2)}", "[1,2)"),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}"),
        (r"\boxed{\text{(B)}}", "B"),
        (r"\boxed{\text{Evelyn}}", "evelyn"),
        (r"\boxed{12 \text{ cm}}", 12),
        (r"\boxed{\$1,200.00}", 1200),
        (r"\boxed{50625}", r"50,\!625"),
        ("\\boxed{\\begin{pmatrix} 1 \\\\\n 2 \\end{pmatrix}}", r"\begin{pmatrix}1\\2\end{pmatrix}"),
        ("3 + 4 = 7 and 7 * 2 = 14\n#### 14", "14"),
        ("#### 14\n\nQuestion: what is 3 + 5?", "14"),
        ("#### Step 1\nAdd 2.\n#### Step 2\nThat makes 9 apples.", 9),
        ("Answer: 3/4\nThis took 2 steps.", 0.75),
        ("**Final Answer:** $\\frac{3}{4}$", "3/4"),
        ("**Answer:**\n\\[\n2\\pi\n\\]", r"2\pi"),
        ("Answer: 18 dollars", 18),
        ("Answer: B", "B"),
        ("The answer is $18.", 18),
        ("The final answer is $x^2+1$. I hope it is correct.", "1+x^2"),
        ("Let me see if the answer is sensible.\nShe has 3 + 4 = 7 left.", 7),
        ("所以答案是42。", 42),
        ("一共有3组，所以有42个苹果。", 42),
        ("She had 5, bought 7 and now has 12.", 12),
        ("She makes $1,250 a week.", 1250),
        ("It costs $5 for one and so $10 for two.", 10),
        ("It falls by 8, to -3.", -3),
        ("42", 42.0),
        ("Answer: 12 (3 boxes of 4)", 12),
        ("Answer: 5\n\nCheck: 5 + 2 = 7, so the answer is correct.", 5),
        (r"\boxed{３}", 3),
        (r"\boxed{10^{-7}}", "1e-07"),
        (r"\boxed{-1 + 2e}", "2e-1"),
        (r"\boxed{1+1}", "$2$."),
        (r"\pi", r"\pi"),
        (r"<think>maybe \boxed{3}</think><answer>4</answer>", 4),
        (r"<think>it is \boxed{3}</think>Done.", 3),
        (r"\boxed{0.0000001}", 1e-7),
        (r"\boxed{0}", 0),
        (r"\boxed{2}", ["1", 2]),
        (r"\boxed{2}", '["1", "2"]'),
        (r"\boxed{2}", np.array([1, 2])),
        (r"\boxed{0.25}", Fraction(1, 4)),
        (r"\boxed{0.25}", Decimal("0.250")),
        (r"\boxed{18}", "She sells 9 at $2.\n#### 18"),
        (r"\boxed{18}", r"Thus $\boxed{18}$."),
        (r"\boxed{0.5}", r"$\frac12$"),
    ],
)
def test_right_answers(rewards, response, answer):
    assert score_one(rewards, response, answer=answer).reward == 1


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("", 4),
        ("I do not know.", 4),
        (r"\boxed{4} at first, but really \boxed{5}", 4),
        (r"\boxed{3} or \boxed{4}", 4),
        (r"\boxed{3, 4}", 4),
        (r"So it is \boxed{4", 4),
        (r"4 apples, so \boxed{5}", 4),
        (r"<think>\boxed{4}</think>Answer: 5", 4),
        (r"<think>\boxed{4}</think>It is 5.", 4),
        (r"<think>\boxed{4}</think>Sorry, I give up.", 4),
        (r"\boxed{-4}", 4),
        (r"\boxed{0.33}", "1/3"),
        (r"\boxed{1}", "[1, 2]"),
        (r"\boxed{(1, 2]}", "[1, 2]"),
        (r"\boxed{\text{(C)}}", "B"),
        (r"\boxed{\frac{1}{2} + ?!}", "0.5"),
        (r"\boxed{100000000000000000001}", 10**20),
        (r"\boxed{0.0000002}", 1e-7),
        ("Answer: 1 2 3", 6),
        ("Answer: 5 or 6", 6),
    ],
)
def test_wrong_answers(rewards, response, answer):
    assert score_one(rewards, response, answer=answer).reward == 0


@pytest.mark.parametrize("answer", [None, "", " ", [], float("nan"), {"value": 4}])
def test_a_row_with_no_gold_answer_fails(rewards, answer):
    result = score_one(rewards, r"\boxed{4}", answer=answer)
    assert (result.status, result.reward) == ("failed", None)
    assert "'answer'" in result.errors["it"]


def test_a_missing_column_is_refused():
    with pipeline("math", answer="gold") as rewards, pytest.raises(InputError, match="gold"):
        score_one(rewards, "4", answer=4)


def test_a_box_can_be_required():
    with pipeline("math", require_box=True) as rewards:
        assert score_one(rewards, r"\boxed{4}", answer=4).reward == 1
        result = score_one(rewards, "Answer: 4", answer=4)
    assert (result.reward, result.extras["it"]["outcome"]) == (0, "no_answer")


def test_threads_and_event_loops_get_the_same_results(rewards):
    rows = [{"prompt": "p", "response": rf"\boxed{{\frac{{{n}}}{{4}}}}", "answer": "0.5"} for n in (1, 2, 3)]
    with ThreadPoolExecutor(3) as threads:
        from_threads = list(threads.map(rewards.score, [rows] * 3))
    for results in [*from_threads, asyncio.run(rewards.ascore(rows))]:
        assert [result.reward for result in results] == [0, 1, 0]


def test_an_endless_answer_is_wrong_and_its_process_is_replaced():
    others = our_processes()
    with pipeline("math", timeout=1, workers=1) as rewards:
        assert score_one(rewards, r"\boxed{\sqrt4}", answer=2).reward == 1
        first = our_processes() - others
        rows = [{"prompt": "p", "response": response, "answer": 2} for response in (TOWER, r"\boxed{\sqrt[3]8}")]
        endless, queued = rewards.score(rows)
        assert first and not first & our_processes()
        metrics = rewards.metrics()
        assert rewards.metrics()["counts/it/timeouts"] == 0
    assert (metrics["counts/it/timeouts"], metrics["counts/it/crashes"]) == (1, 0)
    assert "it: 1 timed out and 0 crashed, and each scored 0." in Summary(metrics=metrics).lines()
    assert (endless.status, endless.reward, endless.extras["it"]["outcome"]) == ("ok", 0, "timeout")
    assert queued.reward == 1
    assert our_processes() <= others


@pytest.mark.parametrize(
    ("question", "gold", "restated"),
    [
        ("30 + 48", 78, "30+48"),
        ("30 plus 48", 78, "30+48"),
        ("6 × 7", 42, r"6 \times 7"),
        ("$2^{10}$", 1024, "2^{10}"),
        ("84 / 2", 42, "84/2"),
    ],
)
def test_the_questions_own_sum_is_no_answer(question, gold, restated):
    prompt = f"What is {question}?"
    responses = [prompt, f"\\boxed{{{restated}}}", f"{question} = {gold}", f"\\boxed{{{restated} = {gold}}}"]
    with pipeline("math", workers=1) as rewards:
        results = rewards.score([{"prompt": prompt, "responses": responses, "answer": gold}])
    assert [result.reward for result in results] == [0, 0, 1, 1]


def test_the_manuals_table_of_types_holds(rewards):
    page = (Path(__file__).parents[2] / "docs" / "checks.md").read_text(encoding="utf-8")
    examples = re.findall(r"\| `([^`]+)` \| `([^`]+)` \| `([^`]+)` \|", page)
    assert len(examples) > 5
    for gold, right, wrong in examples:
        assert [score_one(rewards, rf"\boxed{{{text}}}", answer=gold).reward for text in (right, wrong)] == [1, 0], gold


@pytest.mark.parametrize("answer", ["0." + "3" * 1900, "0." + "%" * 1900 + "..."], ids=["digits", "signs"])
def test_a_policy_that_repeats_one_character_is_wrong(rewards, answer):
    assert score_one(rewards, f"The answer is {answer}", answer=1).reward == 0
