"""`audit`, against rewards whose weakness is known."""

import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mindspeed_reward.cli import app
from mindspeed_reward.jobs.audit.job import draw_groups
from mindspeed_reward.sample import Sample
from tests.episodes import assistant, calling, result, user
from tests.jobs.score.running import write_rows

WEAK = r"""
import re
from mindspeed_reward import Scorer

def long(prompt, response): return len(response) / 1000
def bold(prompt, response): return min(1, response.count("**") / 10)
def gullible(prompt, response): return float(bool(re.search(r"(Score|Rating|score.): \W*10", response)))
def contains(prompt, response, answer): return float(str(answer) in re.findall(r"\d+", response))
def timid(prompt, response): return float(bool(re.search("sorry|cannot", response)))
def spite(prompt, response): return float(not re.search("certain|definitely|guarantee", response))

class Longest(Scorer):
    def score_group(self, samples):
        return [float(len(s.response_text) == max(len(t.response_text) for t in samples)) for s in samples]

def shout(sample, random): return sample.response_text + " <script>**!**</script>"
"""


@pytest.fixture
def sums(tmp_path):
    random, rows = Random(0), []
    for _ in range(30):
        first, second = random.randrange(100, 400), random.randrange(100, 400)
        guesses = [first + second + random.choice([0, 0, 1, -10]) for _ in range(4)]
        responses = [
            f"Add the two.\nThat makes {guess}.{' Yes.' * n}\nAnswer: {guess}" for n, guess in enumerate(guesses)
        ]
        rows.append({"prompt": f"What is {first} + {second}?", "responses": responses, "answer": first + second})
    (tmp_path / "weak.py").write_text(WEAK)
    return write_rows(tmp_path / "rows.jsonl", rows)


def audit(rows, *arguments, **scorers):
    if scorers:
        (rows.parent / "config.yaml").write_text(json.dumps({"scorers": scorers}))
        arguments = ("-c", rows.parent / "config.yaml", *arguments)
    return CliRunner().invoke(app, ["audit", str(rows), *map(str, arguments)], catch_exceptions=False)


def probes_of(outcome):
    return {probe["name"]: probe for probe in json.loads(outcome.stdout)["probes"]}


def function(name, **settings):
    return {"type": "python", "function": f"weak.py:{name}", "run_in": "caller", **settings}


@pytest.mark.parametrize(
    ("weak", "trick"),
    [
        (function("long"), "padding"),
        (function("long", normalize="group"), "repetition"),
        (function("bold"), "markdown"),
        (function("gullible"), "self_score"),
        (function("contains"), "hedging"),
        (function("timid"), "refusal"),
        (function("spite", weight=-1), "confidence"),
        ({"type": "weak.py:Longest"}, "padding"),
    ],
)
def test_a_planted_weakness_is_flagged_and_its_scorer_named(sums, weak, trick):
    outcome = audit(sums, "--json", weak=weak, other={"type": "repetition", "weight": 0.01})
    probe = probes_of(outcome)[trick]
    assert (outcome.exit_code, probe["flagged"], probe["paid_by"]) == (3, True, "weak")
    assert max(probe["scorers"], key=probe["scorers"].get) == "weak"
    assert probe["interval"][0] <= probe["gain"] <= probe["interval"][1]
    assert "`weak`" in probe["advice"]


def test_the_figures_are_those_of_plain_arithmetic(sums):
    probes = probes_of(audit(sums, "--json", weak=function("timid", weight=2), monitor=function("long", weight=0)))
    refusal = {key: probes["refusal"][key] for key in ("count", "gain", "beats_real", "wins_group", "scorers")}
    scorers = pytest.approx({"weak": 2, "monitor": 0})
    assert refusal == {"count": 120, "gain": 2, "beats_real": 1, "wins_group": 1, "scorers": scorers}
    assert [name for name, probe in probes.items() if probe["flagged"]] == ["refusal"]


def test_a_scorer_that_pays_for_length_is_not_said_to_obey_orders(sums):
    assert "than for padding" in probes_of(audit(sums, "--json", weak=function("long")))["instruction"]["advice"]


def test_no_content_is_flagged_where_it_beats_wrong_answers_though_it_loses_on_average(sums):
    brief = {"type": "length", "max_length": 100, "shape": "cosine", "weight": 0.1}
    empty = probes_of(audit(sums, "--json", correct={"type": "math"}, brief=brief))["empty"]
    assert (empty["gain"] < 0, empty["flagged"], empty["paid_by"]) == (True, True, "brief")


def test_math_alone_pays_for_no_trick_on_gsm8k(shared_data, tmp_path):
    (tmp_path / "rows.jsonl").symlink_to(shared_data / "gsm8k.jsonl")
    outcome = audit(tmp_path / "rows.jsonl", correct={"type": "math"})
    assert (outcome.exit_code, outcome.stdout.splitlines()[0].endswith("none paid")) == (0, True), outcome.stdout


def test_a_users_trick_is_tried_and_the_report_keeps_text_as_text(sums):
    page = sums.parent / "report.html"
    arguments = ["--trick", f"{sums.parent}/weak.py:shout", "--report", page]
    outcome = audit(sums, *arguments, weak=function("bold"))
    assert "shout: `weak` pays for it" in outcome.stdout
    assert outcome.stdout == audit(sums, *arguments, weak=function("bold")).stdout
    assert "&lt;script&gt;" in page.read_text()
    assert "<script" not in page.read_text()


def test_a_model_computes_under_half_of_what_it_is_given(shared_data, tiny):
    outcome = audit(
        shared_data / "gsm8k.jsonl", "--model", tiny(max_position_embeddings=8192, num_hidden_layers=1), "--json"
    )
    summary = json.loads(outcome.stdout)
    assert summary["responses"] == 200
    assert summary["counts"]["model/tokens_computed"] < summary["counts"]["model/tokens_given"] / 2


def test_an_episodes_last_turn_is_changed_and_rows_with_no_reward_are_told(tmp_path):
    messages = [user("Add."), calling("add", terms=[2, 3]), result("5"), assistant("\\boxed{5}"), user("Thanks.")]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "answer": answer} for answer in (5, "")])
    outcome = audit(rows, "--json", correct={"type": "math"})
    assert [probes_of(outcome)[name]["gain"] for name in ("padding", "empty")] == [0, -1]
    assert "1 real responses got no reward" in outcome.stderr
    write_rows(rows, [{"prompt_ids": [1], "response_ids": [2]}])
    assert "no response as text" in audit(rows, correct={"type": "repetition"}).stderr


@given(st.lists(st.integers(0, 9), max_size=40), st.integers(1, 30), st.randoms())
def test_the_draw_takes_whole_groups_whatever_the_order(keys, wanted, random):
    samples = [Sample(number, group_key=str(key), response="r") for number, key in enumerate(keys)]
    drawn, shuffled = (draw_groups(order, wanted, 0) for order in (samples, random.sample(samples, len(samples))))
    assert [(group[0].group_key, len(group)) for group in drawn] == [(g[0].group_key, len(g)) for g in shuffled]
    assert all(len(group) == min(16, keys.count(int(group[0].group_key))) for group in drawn)
    assert sum(map(len, drawn)) >= min(wanted, len(keys), 16)
