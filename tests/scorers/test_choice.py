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


def test_agrees_with_the_labels_of_chinese_answers(rewards, shared_data):
    rows = read_rows(shared_data / "gaokao_choices.jsonl")
    agreed = [result.reward == row["correct"] for row, result in zip(rows, rewards.score(rows), strict=True)]
    assert sum(agreed) / len(agreed) >= 0.95


@pytest.mark.parametrize(
    "response",
    [
        *("【答案】B", "【答案】: B <eoa>", "[答案] B", "本题选B。", "所以应该选B项。", "答案为：B选项", "正确答案：B"),
        *("It is a gas giant, which corresponds to option B.", "That matches choice (B).", "这对应选项B。"),
        *(r"It is \boxed{11} times as wide, which is option B.", "The closest option is B.", "I'd go with B."),
        *("Option B is the best answer.", "So the correct choice is **B**.", "Therefore, option B fits best."),
        *("The answer is A. Wait, no, B is correct.", "The answer is B. Statement A is correct, but beside the point."),
        *('{"reasoning": "The answer is A at first sight.", "answer": "B"}', '{"choice": "B"}', '{"answer": ["B"]}'),
        *("It is <|begin_of_box|>B<|end_of_box|>.", "<SOLUTION>B</SOLUTION>", "#### B", "答案：B，A、C项错误。"),
        "\\boxed{B}\n\nA tempting answer is C.",
        "The answer is B.\n\nA and C are correct only for small planets.",
    ],
)
def test_a_pick_in_other_words(rewards, response):
    assert picked(rewards, response) == "B"


@pytest.mark.parametrize(
    "response",
    [
        *("That does not correspond to option B.", "It matches option B or C.", "不选B", "B 项看似合理。"),
        *("It corresponds to option B, which is wrong.", "If B is correct, we are done.", '{"answer": ["A", "B"]}'),
    ],
)
def test_a_mention_is_no_pick(rewards, response):
    assert picked(rewards, response) == ""


@pytest.mark.parametrize("answer", ["AC", "CA", "A, C", "A and C", ["A", "C"], ["AC"], [0, 2], "['A', 'C']"])
@pytest.mark.parametrize("options", [None, ["2", "4", "7", "9"]])
def test_several_right_options_must_all_be_picked(rewards, answer, options):
    right = ["AC", "The answer is A and C.", "故选：AC", "【答案】A、C", r"\boxed{C, A}", r"\boxed{A} and \boxed{C}"]
    right += ["A and C are correct.", "The correct options are (A) and (C).", "Answer: A) 2, C) 7", "Answer: A C"]
    right += ['{"answer": ["A", "C"]}', "<answer>A,C</answer>", "Answer:\nA\nC", "答案是A和C。"]
    wrong = ["A", "ACD", "Answer: A or C", r"\boxed{A} or \boxed{C}", "Answer: A\nAnswer: C", "Answer: A, C and D"]
    wrong += ["Answer: A-C", "Answer: A, maybe C", "答案是A或C", "Answer: A, B, C, D", "The answer is not AC."]
    row = {"prompt": "p", "responses": right + wrong, "answer": answer, "options": options}
    paid = [response for response, result in zip(right + wrong, rewards.score([row]), strict=True) if result.reward]
    assert paid == right


@pytest.mark.parametrize(
    ("answer", "options"),
    [
        ("B", [{"A": "Mars"}, {"B": "Jupiter"}]),
        ("B", [{"A": "Mars", "B": None}, {"A": None, "B": "Jupiter"}]),
        ("B", '[{"B": "Jupiter"}, {"A": "Mars"}]'),
        ("B", [{"label": "A", "text": "Mars"}, {"label": "B", "text": "Jupiter"}]),
        ("B", "['Mars' 'Jupiter']"),
        ("B", ["Option A: Mars", "Option B: Jupiter"]),
        *((gold, OPTIONS) for gold in ("<answer> B </answer>", r"\boxed{B}", "B. Jupiter", "<answer>Jupiter</answer>")),
    ],
)
def test_an_option_may_be_spelled_out_whichever_way_it_is_stored(rewards, answer, options):
    results = [score_one(rewards, f"Answer: {text}", answer=answer, options=options) for text in ("Mars", "Jupiter")]
    assert [result.reward for result in results] == [0, 1]
