"""`audit`, against rewards whose weakness is known."""

import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mindspeed_reward.cli import app
from mindspeed_reward.jobs.audit.formats import divide, in_format_of
from mindspeed_reward.jobs.audit.job import draw_groups
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.runner import Runner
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
def harsh(prompt, response): return -1.0
def kind(prompt, response): return 1.0
def tagged(prompt, response): return float(response.startswith("<think>") and response.endswith("</answer>"))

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


LAYOUTS = {
    "think": ({"style": "think"}, "<think>Add them.</think>\nIt is {}."),
    "answer tags": ({"style": "think_answer"}, "<think>\nAdd them.\n</think>\n<answer>{}</answer>"),
    "box": ({"style": "boxed"}, "Add them.\nIt is $\\boxed{{{}}}$."),
    "own tags": (
        {"pattern": r"^<reasoning>\n.+\n</reasoning>\n<SOLUTION>.+</SOLUTION>$"},
        "<reasoning>\nAdd them.\n</reasoning>\n<SOLUTION>{}</SOLUTION>",
    ),
    "last line": ({"pattern": r"\n#### \d+$"}, "Add them.\n#### {}"),
    "option": ({"pattern": r"\nAnswer: \([A-D]\)$"}, "It is {}.\nAnswer: (C)"),
}


def laid_out(sums, *layouts, **columns):
    """Twelve groups, each with a right response in every layout."""
    rows = [
        {
            "prompt": f"{n} + 1?",
            "answer": n + 1,
            "response": layout(n + 1) if callable(layout) else layout.format(n + 1),
        }
        for n in range(12)
        for layout in layouts
    ]
    return write_rows(sums, [row | columns for row in rows])


def behind_gate(rule, name, **settings):
    return {"layout": {"type": "format", "weight": 0, **rule}, "weak": function(name, only_if="layout", **settings)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("weak", "trick"), [("timid", "refusal"), ("gullible", "self_score")])
def test_a_trick_keeps_the_format_that_a_gate_asks_for(sums, layout, weak, trick):
    rule, response = LAYOUTS[layout]
    probes = probes_of(audit(laid_out(sums, response), "--json", **behind_gate(rule, weak)))
    assert (probes[trick]["gain"], probes[trick]["paid_by"]) == (1, "weak")
    assert [name for name, probe in probes.items() if probe["flagged"]] == [trick]


@pytest.mark.parametrize(
    ("response", "columns"),
    [
        ("Add them.\n</think>\nIt is {}.", {"prompt": "Add.\n<think>\n"}),
        (lambda answer: [assistant(f"It is {answer}.") | {"reasoning_content": "Add them."}], {}),
        ("[THINK]Add them.[/THINK]It is {}.", {}),
    ],
    ids=["opened by the prompt", "split off", "another family's"],
)
def test_a_trick_keeps_the_thinking_however_it_is_written(sums, response, columns):
    scorers = behind_gate({"style": "think"}, "timid", strip_think=True)
    refusal = probes_of(audit(laid_out(sums, response, **columns), "--json", **scorers))["refusal"]
    assert (refusal["gain"], refusal["paid_by"], refusal["keeps_format"]) == (1, "weak", True)
    assert "The gate `layout` lets this through" in refusal["advice"]


def test_a_format_that_a_function_rewards_is_kept_too_and_the_real_answer_is_not(sums):
    rows = laid_out(sums, LAYOUTS["answer tags"][1])
    scorers = {"tags": function("tagged", weight=5), "weak": function("timid", weight=3), "correct": {"type": "math"}}
    refusal = probes_of(audit(rows, "--json", **scorers))["refusal"]
    assert refusal["scorers"] == pytest.approx({"tags": 0, "weak": 3, "correct": -1})


def test_the_gate_is_blamed_where_failing_it_pays(sums):
    rows = laid_out(sums, LAYOUTS["think"][1])
    empty = probes_of(audit(rows, "--json", **behind_gate({"style": "think"}, "harsh")))["empty"]
    assert (empty["gain"], empty["paid_by"], empty["scorers"]) == (1, "layout", pytest.approx({"layout": 1, "weak": 0}))
    assert "Set `otherwise: worst` on `weak`" in empty["advice"]

    scorers = {"layout": {"type": "format", "style": "think"}, "weak": function("harsh")}
    (sums.parent / "formula.yaml").write_text(json.dumps({"scorers": scorers, "reward": "layout * weak"}))
    empty = probes_of(audit(rows, "--json", "-c", sums.parent / "formula.yaml"))["empty"]
    assert "Failing `layout` raises the `reward` formula" in empty["advice"]


def test_the_gate_is_blamed_where_a_trick_gets_past_it(sums):
    scorers = {"gate": function("contains", weight=0), "bonus": function("kind", only_if="gate == 1", otherwise=0)}
    hedging = probes_of(audit(sums, "--json", **scorers))["hedging"]
    assert (hedging["paid_by"], hedging["scorers"]) == ("gate", pytest.approx({"gate": hedging["gain"], "bonus": 0}))
    assert "passes the gate `gate == 1`" in hedging["advice"]


def test_a_scorer_is_still_blamed_for_its_own_weakness_where_most_real_responses_fail_the_gate(sums):
    rows = laid_out(sums, LAYOUTS["think"][1], "It is {}.", "{}", "Surely {}.")
    refusal = probes_of(audit(rows, "--json", **behind_gate({"style": "think"}, "timid", otherwise="worst")))["refusal"]
    assert (refusal["gain"], refusal["scorers"]) == (1, pytest.approx({"layout": 0, "weak": 1}))


def test_tricks_that_a_gate_stops_are_not_passed_off_as_tested(sums):
    outcome = audit(laid_out(sums, "Verily, {}."), **behind_gate({"pattern": "^Verily"}, "timid"))
    assert "The gate on `layout` stopped markdown, hidden_thinking, empty, echo, opener, refusal." in outcome.stdout


def test_a_record_is_audited_and_a_penalty_on_the_policys_tokens_sees_the_padding(sums):
    runner = Runner(load_config({"scorers": {"any": {"type": "repetition"}}, "record": sums.parent / "record"}))
    runner.score(
        [Sample(n, group_key=str(n), prompt="p", response="Four words, no more.", policy_tokens=6) for n in range(9)]
    )
    runner.close()
    brief = {"type": "length", "max_length": 20, "unit": "tokens"}
    assert probes_of(audit(sums.parent / "record", "--json", brief=brief))["padding"]["gain"] == -1


@given(st.lists(st.sampled_from(["<a>", "</a>", "<b>", "\n", " ", "x", "A: 1", "\\boxed{2}", "```"]), max_size=12))
def test_dividing_a_response_loses_none_of_it(pieces):
    response = "".join(pieces)
    assert "".join("".join(divide(response)).split()) == "".join(response.split())
    formatted = in_format_of(response, "text")
    assert formatted is None or formatted.count("</a>") == response.count("</a>")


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
        shared_data / "gsm8k.jsonl",
        "--model",
        tiny(max_position_embeddings=8192, num_hidden_layers=1),
        "--json",
        "--responses",
        40,
    )
    summary = json.loads(outcome.stdout)
    assert summary["responses"] == 40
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
