import pytest

from mindspeed_reward import Pipeline
from tests.scorers.scoring import pipeline, read_rows, score_one


@pytest.fixture(scope="module")
def rewards():
    with Pipeline(
        {"scorers": {metric: {"type": "qa", "metric": metric} for metric in ("exact", "f1", "contains")}}
    ) as opened:
        yield opened


def test_gives_the_published_exact_match(shared_data):
    with pipeline("qa") as rewards:
        results = rewards.score(read_rows(shared_data / "short_answers.jsonl"))
    assert round(100 * sum(result.reward for result in results) / len(results), 1) == 40.9


@pytest.mark.parametrize(
    ("response", "answer", "exact", "f1", "contains"),
    [
        ("the Eiffel  tower!", "Eiffel Tower", 1, 1, 1),
        ("<think>Lyon?</think><answer>Paris</answer>", ["Lutetia", "Paris"], 1, 1, 1),
        ("It is on the Seine.\n**Answer:** Paris.<|im_end|>", '["Paris"]', 1, 1, 1),
        (r"So \boxed{\text{New York}}", {"text": ["new york"], "answer_start": [3]}, 1, 1, 1),
        ("The Answer Is Blowing", "the answer is blowing", 1, 1, 1),
        ("1969", 1969.0, 1, 1, 1),
        ("答案是北京。", "北京", 1, 1, 1),
        ("北京市", "北京", 0, 0.8, 1),
        ("It is Paris, France", "Paris", 0, 0.4, 1),
        ("Probably Paris", "Paris", 0, 2 / 3, 1),
        ("Well, I think, after all, it is Paris", "Paris", 0, 2 / 9, 1),
        ("Paris. It has two or three airports", "Paris", 0, 0.25, 1),
        ("The answer is Paris. It is on the Seine.", "['Paris', 'Lutetia']", 1, 1, 1),
        ("Answer: St. Louis", "St Louis", 1, 1, 1),
        ("Neil Young", "Neil Armstrong", 0, 0.5, 0),
        ("Trick or Treat", "Trick or Treat", 1, 1, 1),
        ("NYC or New York", ["NYC", "New York"], 0, 2 / 3, 1),
        ("Parisian", "Paris", 0, 0, 0),
        ("-5", "5", 0, 0, 0),
        ("35", "3.5", 0, 0, 0),
        ("", "The", 0, 0, 0),
        ("?", "*", 0, 0, 0),
        ("a", "The The", 0, 0, 0),
    ],
)
def test_metrics(rewards, response, answer, exact, f1, contains):
    assert score_one(rewards, response, answer=answer).scores == pytest.approx(
        {"exact": exact, "f1": f1, "contains": contains}
    )


@pytest.mark.parametrize(
    "response",
    [
        *("Lyon Nice Paris Lille Metz", "It could be Lyon. It could be Paris.", "<answer>Paris</answer> or Lyon"),
        *("Paris or Lyon", "Lyon, or maybe Paris", "Paris. Maybe Lyon.", "Lyon, Paris, Nice", "Lyon\nParis\nNice"),
        *("It is not Paris", "It isn't Paris.", "Paris is wrong", "<think>It is Paris", "<think>Paris</think>"),
        *(
            "<answer>Lyon</answer><answer>Paris</answer>",
            r"\boxed{Lyon} or \boxed{Paris}",
            "Answer: Lyon\nAnswer: Paris",
        ),
        *("Answer: Paris\nOr Lyon.", "Paris/Lyon", "1. Lyon 2. Paris 3. Nice", "It is one of Lyon, Nice and Paris."),
    ],
)
def test_a_hedge_earns_nothing(rewards, response):
    assert score_one(rewards, response, answer="Paris").reward == 0


def test_a_long_answer_does_not_contain_everything(rewards):
    assert score_one(rewards, " ".join(map(str, range(1900, 2000))), answer="1969").scores["contains"] == 0
    assert score_one(rewards, "yes no", answer="yes").reward == 0


@pytest.mark.parametrize("answer", [None, "", [], [""], float("nan"), {"city": "Paris"}])
def test_a_row_with_no_answer_fails(rewards, answer):
    assert "'answer'" in score_one(rewards, "Paris", answer=answer).errors["exact"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(("C#", "C++"), ("C#", "C"), ("C++", "C"), ("F#", "F"), ("A+", "A-"), ("A-", "A"), ("A*", "A"), ("O+", "O")),
        *(("3/4", "34"), ("3/4", "3-4"), ("4:30", "430"), ("2-1", "21"), ("1,2", "12"), (".5", "5"), ("2^3", "23")),
        *(("x<3", "x>3"), ("1+2", "12"), ("2*3", "23"), ("$5", "5%"), ("€5", "£5"), ("18+", "18"), ("5'11", "511")),
        *(("vitamin A", "vitamin"), ("−5", "5"), ("-x", "x"), ("a/b", "ab"), ("n!", "n"), ("2²", "22"), ("1½", "11/2")),
        *(("-$5", "$5"), ("(()", "())"), ("a-b", "a+b")),
    ],
)
def test_a_sign_with_a_meaning_is_kept(rewards, first, second):
    for gold, other in ((first, second), (second, first)):
        scores = [score_one(rewards, f"<answer>{text}</answer>", answer=gold).scores for text in (gold, other)]
        assert [score["exact"] for score in scores] == [1, 0]


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        *(("c#.", "C#"), ("**C++**", "C++"), (r"\boxed{\text{C\#}}", "C#"), ("1,000", "1000"), ("50", "50%")),
        *(("1939 - 1945", "1939–1945"), ("U.S.A.", "USA"), ("Spiderman", "Spider-Man"), ("Yahoo", "Yahoo!")),
        *(('{"answer": "Lima"}', "Lima"), ("Lima", "<answer> Lima </answer>"), ("- Lima", "Lima"), ("# Lima", "Lima")),
        *(("> Lima", "Lima"), ("*B*", "B"), ("$5", "5"), (r"Answer: \(3/4\)", "3/4"), ("<b>Lima</b>", "Lima")),
        ("\\boxed{Lyon}\n\nNo, the answer is Lima.", "Lima"),
        ("\\boxed{Lima}\n\nThe answer is based on the first passage.", "Lima"),
        ("Answer: Lima\n\nThis answer is based on the first passage.", "Lima"),
        ('<answer>["2.0", "8.5"]</answer>', "['2.0', '8.5']"),
    ],
)
def test_the_same_answer_in_another_spelling(rewards, response, answer):
    assert score_one(rewards, response, answer=answer).scores["exact"] == 1


def test_a_list_that_the_question_asks_for_is_not_its_aliases(rewards):
    row = {"prompt": "Sort them as a list of strings.", "answer": "['2.0', '8.5']"}
    results = rewards.score([row | {"responses": ["['2.0', '8.5']", "['8.5', '2.0']", "2.0"]}])
    assert [result.reward for result in results] == [3, 0, 0]


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        *((text, "The Cat.", 1) for text in (" The Cat.\n", '"The Cat."', "<answer> 'The Cat.' </answer>")),
        *((text, "The Cat.", 1) for text in ("Answer: The Cat.", r"\boxed{The Cat.}", '{"answer": "The Cat."}')),
        *((text, "The Cat.", 0) for text in ("The Cat", "the cat.", "Cat.", "The  Cat.", "")),
        ("<answer>a b\nc d</answer>", "a b\nc d", 1),
        ("<answer>a b c d</answer>", "a b\nc d", 0),
        ('{"a": 1}', '{"a": 1}', 1),
        ('{"answer": 1}', '{"answer": 1}', 1),
        ("Answer: a*", "a*", 1),
        ("Answer: a*", "a", 0),
        ("ab", ["AB", "ab"], 1),
    ],
)
def test_verbatim_ignores_only_space_and_quotes(response, answer, expected):
    with pipeline("qa", metric="verbatim") as rewards:
        assert score_one(rewards, response, answer=answer).reward == expected
