"""What `math`, `choice` and `qa` share: finding the answer, and saying why it got its score."""

from itertools import groupby
from pathlib import Path

import pytest

from mindspeed_reward import Pipeline
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.choice import ChoiceScorer
from mindspeed_reward.scorers.math import MathScorer
from mindspeed_reward.scorers.qa import QaScorer
from tests.scorers.scoring import read_rows

CASES = {
    kind: list(cases)
    for kind, cases in groupby(read_rows(Path(__file__).parent / "cases.jsonl"), key=lambda case: case["kind"])
}


def scored(scorer_class, response, answer):
    scorer = scorer_class(scorer_class.Settings())
    try:
        return scorer.score(Sample(0, prompt="p", response=response, columns={"answer": answer}))
    finally:
        scorer.close()


@pytest.mark.parametrize("kind", CASES)
def test_each_kind_of_row_gets_its_reward(kind):
    for scorer, cases in groupby(CASES[kind], key=lambda case: case["scorer"]):
        with Pipeline.from_config({"scorers": {"it": scorer}}) as rewards:
            for case in cases:
                assert rewards.score([case["row"]])[0].reward == case["reward"], case


@pytest.mark.parametrize(("scorer", "gold"), [(MathScorer, "12"), (ChoiceScorer, "B"), (QaScorer, "Lima")])
@pytest.mark.parametrize(
    ("wrapping", "place"),
    [
        ("<answer>@</answer>", "tag"),
        ('{"answer": "@"}', "json"),
        (r"So \boxed{@}.", "box"),
        ("The answer is @.", "statement"),
        ("@", "text"),
    ],
)
def test_all_three_look_in_the_same_places(scorer, gold, wrapping, place):
    score = scored(scorer, wrapping.replace("@", gold), gold)
    assert (score.value, score.extras["found_in"]) == (1, place)


@pytest.mark.parametrize(
    ("scorer", "response", "gold", "rule", "reading"),
    [
        (MathScorer, "5 kg", "5 km", "number", "the number `5` with the unit `km`"),
        (MathScorer, "2x", "x+x", "formula", "the formula `x+x`"),
        (MathScorer, "2031-09-04", "2031-04-09", "date", "the date `2031-04-09`"),
        (MathScorer, "3, 2", "2, 3", "set", "the set `2, 3`"),
        (MathScorer, "3; 2", "2; 3", "sequence", "the sequence `2; 3`"),
        (MathScorer, "[0, 1]", "[0, 1)", "interval", "the interval `[0, 1)`"),
        (MathScorer, "west", "east", "text", "the text `east`"),
        (MathScorer, "Answer: 4 or 5", "5", "hedge", "the number `5`"),
        (MathScorer, "", "5", "no_answer", "the number `5`"),
        (MathScorer, "<think>5", "5", "cut_off", "the number `5`"),
        (ChoiceScorer, "B", 1, "option", "the option B"),
        (ChoiceScorer, "A or C", "AC", "hedge", "the options A, C"),
        (ChoiceScorer, "<think>B", "B", "cut_off", "the option B"),
        (QaScorer, "Lima", '["Lima", "Limaq"]', "exact", "the aliases `Lima | Limaq`"),
        (QaScorer, "<think>Lima", "Lima", "cut_off", "the text `Lima`"),
    ],
)
def test_a_verdict_names_its_rule_and_how_the_gold_was_read(scorer, response, gold, rule, reading):
    score = scored(scorer, response, gold)
    assert score.extras["rule"] == rule
    assert f"The gold was read as {reading}." in score.reason
