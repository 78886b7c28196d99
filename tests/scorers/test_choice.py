import numpy as np
import pytest

from tests.scorers.scoring import pipeline, read_rows, score_one

OPTIONS = ["Mars", "Jupiter", "Venus", "Both A and B"]


@pytest.fixture(scope="module")
def rewards():
    with pipeline("choice") as opened:
        yield opened


def picked(rewards, response):
    results = rewards.score(
        [{"prompt": "p", "response": response, "answer": gold, "options": OPTIONS} for gold in "ABCD"]
    )
    return "".join(letter for letter, result in zip("ABCD", results, strict=True) if result.reward == 1)


def test_agrees_with_the_public_labels(rewards, shared_data):
    rows = read_rows(shared_data / "choices.jsonl")
    agreed = [result.reward == row["correct"] for row, result in zip(rows, rewards.score(rows), strict=True)]
    assert sum(agreed) / len(agreed) >= 0.99


@pytest.mark.parametrize(
    "response",
    [
        *(
            "B",
            "b",
            "(B)",
            "B.",
            "**B**",
            "B) Jupiter",
            "Jupiter",
            "Option B",
            "B<|im_end|>",
            "B because it is a gas giant",
        ),
        *("Answer: B", "ANSWER: $B$", "The answer is (b).", "**Answer:**\n\nB. Jupiter", "Final answer: Jupiter."),
        *(r"\boxed{B}", r"\boxed{\text{(B) Jupiter}}", "<answer>B</answer>", "<answer> B. Jupiter </answer>"),
        *('{"answer": "B"}', "The correct option is B.", "I choose B.", "Option B is correct.", "So it is B."),
        *("答案：B", "答案是（B）。", "故选Ｂ", "The best answer is B, I think.", "The answer is B, not A or C."),
        *("Answer - B", "Hence, option (B).", "[[B]]", "选B", "The answer is B; A, C and D are incorrect."),
        "B. Jupiter\n\nA planet of gas is larger.",
        "A. Mars\nB. Jupiter\nC. Venus\n\nB",
        "The answer is B. (A) is wrong, as Mars is small.",
        "The answer is B, and C is a distractor.",
        "Answer: B\n\nA) Mars is small.\nC) Venus is too.",
        "The answer is A. Wait, Mars is small. The answer is B.",
        "The answer is B. If size meant heat, the answer would be C.",
        "<think>The answer is A.</think>B",
        "First \\boxed{A}, which was a slip.\nAnswer: B",
    ],
)
def test_a_pick_is_read(rewards, response):
    assert picked(rewards, response) == "B"


@pytest.mark.parametrize("response", ["D) Both A and B", "The answer is (D) Both A and B.", "Answer: Both A and B"])
def test_an_option_may_name_other_letters(rewards, response):
    assert picked(rewards, response) == "D"


@pytest.mark.parametrize(
    "response",
    [
        *("", "A B C D", "AB", "A, B", "A/B", "Answer: A or B", "Answer: (A) and (B)", "Answer: B (or maybe C)"),
        *("Answer: B. Or C.", "Answer: B\nor C", "Answer: A\nAnswer: B", "A\nB", "Answer:\nA\nB", "Answer: a or b"),
        *(
            r"\boxed{A}\boxed{B}",
            r"\boxed{A} or maybe \boxed{B}",
            r"\boxed{A, B}",
            r"\boxed{B} or C",
            r"A or \boxed{B}",
        ),
        *("<answer>A</answer><answer>B</answer>", "<answer>A or B</answer>", "答案是A或B", "答案：A、B"),
        *("The answer is not B.", r"It is not \boxed{B}", "<think>The answer is B", r"So \boxed{B"),
        "A. Mars\nB. Jupiter\nC. Venus",
        *("Answer: B - C", "Answer: B to D.", "Answer: (B)+(C)"),
        "Answer: A) Mars B) Jupiter",
        "Answer: A. Mars, B. Jupiter",
        "Answer: (A) Jupiter",
        "I don't think the answer is B.",
        "<answer>B</answer> or maybe C",
        "The answer is B, but C is also correct.",
        "The answer is A. The answer is B.",
        "The answer is B, but it could be C.",
        "Either A or B is correct.",
        "A gas giant is what we want.",
        "The answer is A gas giant.",
    ],
)
def test_a_hedge_or_a_denial_picks_nothing(rewards, response):
    assert picked(rewards, response) == ""


@pytest.mark.parametrize(
    ("answer", "options"),
    [
        *((gold, OPTIONS) for gold in ("b", "(B)", 1, 1.0, "1", np.int64(1), "Jupiter", ["B"])),
        (1, None),
        ("B", '["Mars", "Jupiter"]'),
        ("B", np.array(["A. Mars", "B. Jupiter"])),
        ("B", {"A": "Mars", "B": "Jupiter", "C": None}),
        ("2", {"label": ["1", "2"], "text": ["Mars", "Jupiter"]}),
        ("40", [30, 40]),
    ],
)
def test_forms_of_the_gold_answer(rewards, answer, options):
    assert [score_one(rewards, letter, answer=answer, options=options).reward for letter in "AB"] == [0, 1]


@pytest.mark.parametrize(
    ("answer", "options"),
    [
        *((gold, OPTIONS) for gold in (None, "", "E", 4, -1, True, "AE", "ABA", ["A", "A"], "Pluto")),
        ("1", ["1", "2"]),
        ("A", "Mars, Venus"),
    ],
)
def test_a_row_that_is_not_understood_fails(rewards, answer, options):
    result = score_one(rewards, "A", answer=answer, options=options)
    assert result.status == "failed" and "the column" in result.errors["it"]
