import asyncio
import re

import pytest

from mindspeed_reward import Score
from mindspeed_reward.scorers.judge.server import ServerJudge
from tests.scorers.stub_server import Reply, completion, stub_server
from tests.scorers.test_judge import judge, with_logprobs


def group(*responses, prompt="Name a large number.", **columns):
    return [{"prompt": prompt, "response": response, **columns} for response in responses]


def pair_in(request):
    return re.findall(r"<response_[ab]>\n(.*?)\n</response_[ab]>", request.question, re.DOTALL)


def prefers_larger(request):
    first, second = map(int, pair_in(request))
    return completion(f"So.\nScore: {'A' if first > second else 'B' if first < second else 'tie'}")


def compare(answer, rows, **settings):
    with stub_server(answer) as server, judge(server.url, type="pairwise", **settings) as rewards:
        return rewards.score(rows), server.requests


@pytest.mark.parametrize("pairs", ["all", "ring"])
@pytest.mark.parametrize(
    ("verdict", "reply"), [("text", completion("Score: A")), ("probabilities", with_logprobs({"A": 0.7, "B": 0.2}))]
)
def test_a_judge_that_always_prefers_the_first_gives_every_response_a_half(pairs, verdict, reply):
    results, _ = compare(lambda _: reply, group(*"12345") + group(*"12", prompt="q"), pairs=pairs, verdict=verdict)
    assert [result.reward for result in results] == pytest.approx([0.5] * 7, abs=1e-12)
    assert {result.extras["a"]["disagreement"] for result in results} == {1}


@pytest.mark.parametrize(
    ("pairs", "expected", "calls"), [("all", [0.625, 0, 1, 0.25, 0.625], 20), ("ring", [0.75, 0, 1, 0, 0.75], 10)]
)
def test_a_score_is_the_share_of_wins(pairs, expected, calls):
    results, requests = compare(prefers_larger, group(*"51935"), pairs=pairs)
    assert ([result.reward for result in results], len(requests)) == (expected, calls)
    assert results[0].extras["a"] == {"comparisons": calls // 5, "disagreement": 0}


def test_groups_are_compared_apart_and_a_lone_response_has_no_score():
    first, second, alone = group(*"12"), group(*"43", prompt="q"), group("5", prompt="r")
    results, _ = compare(prefers_larger, [first[0], second[0], *alone, first[1], second[1]])
    assert [result.reward for result in results] == [0, 1, None, 1, 0]
    assert results[2].status == "skipped"


def test_a_comparison_with_no_verdict_fails_both_of_its_rows():
    def answer(request):
        return Reply("too long", 400) if pair_in(request) == ["1", "2"] else prefers_larger(request)

    results, _ = compare(answer, group(*"123"))
    assert [result.reward for result in results] == [None, None, 1]
    assert "too long" in results[1].errors["a"]


def test_a_row_that_cannot_be_shown_fails_alone():
    rows = group(*"12", answer="9") + group("3", answer=None) + group(*"45", prompt="q", answer="9")
    rows[-1]["answer"] = "8"
    results, _ = compare(prefers_larger, rows, rubric="Nearer to {{ answer }}")
    assert [result.reward for result in results] == [0, 1, None, None, None]
    assert "is empty" in results[2].errors["a"]
    assert "differ in the column 'answer'" in results[3].errors["a"]


def test_episodes_that_part_ways_are_each_shown_with_their_own_turns():
    def run(words):
        roles, texts = ["user", "assistant"] * 2, ["Book it.", f"{words}?", f"{words}.", f"{words}!"]
        return {"group": "g", "messages": [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]}

    _, requests = compare(lambda _: completion("A"), [run("Rome"), run("Oslo")], concurrency=1, policy_turns="last")
    assert "<prompt>\nBook it.\n</prompt>" in requests[0].question
    assert [(text.count("Rome"), text.count("Oslo")) for text in pair_in(requests[0])] == [(3, 0), (0, 3)]


def test_a_large_group_holds_a_bounded_number_of_questions(monkeypatch):
    tasks = []

    async def larger_wins(self, write, about):
        if len(tasks) < 10:
            tasks.append(len(asyncio.all_tasks()))
        return Score(float(int(about[0].response) > int(about[1].response)))

    monkeypatch.setattr(ServerJudge, "ask", larger_wins)
    results, _ = compare(None, group(*map(str, range(150))))
    assert [result.reward for result in results] == pytest.approx([rank / 149 for rank in range(150)])
    assert max(tasks) < 5000  # of 22,350 questions
