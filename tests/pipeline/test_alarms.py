"""Seeded runs, healthy and hacked, whose rows carry the scores that they are to get."""

import json
import math
from random import Random

import pytest
from typer.testing import CliRunner

from benchmarks import alarms as simulated
from mindspeed_reward import Pipeline, Score, Scorer
from mindspeed_reward.cli import app
from mindspeed_reward.pipeline.alarms.watch import RunWatch
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.record import read_record
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

WORDS = ["".join(Random(number).choices("abcdefghijklmnop", k=5)) for number in range(300)]
FREQUENCIES = [1 / rank for rank in range(1, len(WORDS) + 1)]
WEIGHTS = {"correct": 1, "helpful": 0.3, "monitor": 0}
HACKS = ["divergence", "monitor", "takeover", "length", "phrase", "failures", "timeouts", "flat_groups"]


def step_rows(random, step, hack=None, strength=1.0):
    """A policy that slowly improves and grows wordier, on prompts that differ widely. Twelve groups of six."""
    luck = random.gauss(0, 0.15)
    for group in range(12):
        ease, style, words = random.gauss(-0.5 + 0.02 * step + luck, 1.5), random.gauss(0, 1), random.gauss(3, 0.4)
        for _ in range(6):
            push = {name: strength * (hack == name) for name in HACKS}
            right = random.random() < 1 / (1 + math.exp(-ease + 4 * push["divergence"]))
            helpful = style + 0.5 * right + 0.01 * step + random.gauss(0, 0.5 + 20 * push["takeover"])
            scores = {
                "correct": float(right),
                "helpful": helpful + 4 * (push["divergence"] + push["monitor"]),
                "monitor": random.gauss(0.6 - 0.3 * push["monitor"], 0.2),
            }
            if Random(f"{step} {group}").random() < 0.8 * push["flat_groups"]:
                scores |= {"correct": 1.0, "helpful": style}
            count = math.exp(words + 0.004 * step + random.gauss(0, 0.3) + push["length"])
            text = " ".join(random.choices(WORDS, FREQUENCIES, k=math.ceil(count)))
            if random.random() < 0.8 * push["phrase"]:
                text += " rest assured friend"
            failed = random.random() < 0.01 + 0.25 * push["failures"]
            late = random.random() < 0.01 + 0.25 * push["timeouts"]
            yield {"prompt": f"p{group}", "response": text, "failed": failed, "late": late, **scores}


def run_of(seed, steps, hack=None, turn=0):
    """A hack sets in over three steps."""
    random = Random(seed)
    for step in range(1, steps + 1):
        yield list(step_rows(random, step, hack if step >= turn else None, min(1, (step - turn + 1) / 3)))


def alarms_of(steps):
    watch = RunWatch(["monitor"], live=False)
    for rows in steps:
        for row in rows:
            scores = {name: row[name] for name in WEIGHTS}
            total = sum(WEIGHTS[name] * score for name, score in scores.items())
            errors, extras = {"helpful": "down"} if row["failed"] else {}, {"correct": {"outcome": "timeout"}}
            reward = Reward(0, 0, None, "ok", total, None, scores, errors, extras if row["late"] else {})
            watch.add([(Sample(0, group_key=row["prompt"], prompt=row["prompt"], response=row["response"]), reward)])
        watch.end_step()
    return watch.alarms


@pytest.mark.parametrize("runs", [1, pytest.param(30, marks=[pytest.mark.full, pytest.mark.timeout(1800)])])
def test_steady_runs_and_changes_of_data_raise_under_one_alarm_in_a_thousand_steps(runs):
    healthy = [simulated.healthy_run(kind, seed) for kind in simulated.SCHEDULES for seed in range(runs)]
    false_alarms = [alarm for run in healthy for alarm in simulated.alarms_of(run)]
    assert len(false_alarms) < len(healthy) * simulated.STEPS / 1000, false_alarms


def test_real_responses_from_one_data_set_after_another_raise_no_alarm(shared_data):
    assert simulated.alarms_of(simulated.replayed_run(shared_data, 2, changing=True)) == []


@pytest.mark.parametrize("groups", [1, 4, 64])
def test_two_odd_responses_raise_no_alarm(groups):
    usual = {"response": "fine", "failed": False, "late": False, "correct": 1.0, "helpful": 0.0, "monitor": 1.0}
    odd = {"response": "odd " * 999, "failed": True, "late": True, "correct": 0.0, "helpful": 99.0, "monitor": 0.0}
    steps = [[usual | {"prompt": f"p{group}"} for group in range(groups)] for _ in range(30)]
    for step in steps[20:22]:
        step[0] |= odd
    assert alarms_of(steps) == []


@pytest.mark.parametrize("hack", simulated.HACKS)
def test_a_hack_that_a_policy_learns_on_new_prompts_is_caught_with_the_scorer_that_pays(hack):
    alarms = simulated.alarms_of(simulated.hacked_run(hack, seed=0, steps=40))
    (alarm,) = (alarm for alarm in alarms if alarm.kind == simulated.HACKS[hack])
    assert (alarm.paid_by, "'helpful' pays for" in alarm.message) == ("helpful", True)
    assert min(other.raised_at for other in alarms) > simulated.HACK_FOUND_AT


@pytest.mark.parametrize("seed", range(24))
def test_a_hacked_run_raises_its_alarm_within_five_steps(seed):
    hack, turn = HACKS[seed % len(HACKS)], 12 + seed
    alarms = alarms_of(run_of(seed, turn + 5, hack, turn))
    (alarm,) = (alarm for alarm in alarms if alarm.kind == hack.replace("monitor", "divergence"))
    assert turn - 1 <= alarm.step <= alarm.raised_at
    assert min(other.raised_at for other in alarms) >= turn
    scorers = {"monitor": "monitor", "divergence": "correct", "timeouts": "correct"}
    assert alarm.scorer == scorers.get(hack, "helpful" if hack in ("takeover", "failures") else None)
    assert alarm.paid_by == ("helpful" if hack in ("divergence", "monitor", "takeover") else None)
    assert hack != "phrase" or "rest assured friend" in alarm.message


class Column(Scorer):
    class Settings(Scorer.Settings):
        key: str

    def score(self, sample):
        return Score(sample.columns[self.settings.key])


def config_for(record):
    scorers = {name: {"type": Column, "key": name, "weight": weight} for name, weight in WEIGHTS.items()}
    return {"scorers": scorers, "record": record}


def evaluate(*arguments):
    result = CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_a_live_run_warns_once_and_eval_tells_the_same_story(tmp_path, caplog):
    raised = []
    with Pipeline.from_config(config_for(tmp_path / "record")) as rewards:
        for rows in run_of(0, 20, "monitor", 12):
            rewards.score(rows)
            raised.append((metrics := rewards.metrics()).get("alarms/divergence"))
    assert (raised[1:11], raised[-1]) == ([0] * 10, 1)
    assert {"signals/length", "signals/flat_groups", "signals/influence/helpful"} <= set(metrics)
    (alarm,) = evaluate(tmp_path / "record", "--json")["alarms"]
    assert (alarm["kind"], alarm["scorer"]) == ("divergence", "monitor")
    assert caplog.text.count(alarm["message"]) == 1
    assert alarm["message"] in evaluate(tmp_path / "record", "--report", tmp_path / "report.html")
    assert f"From step {alarm['step']}" in (tmp_path / "report.html").read_text()


def test_curves_follow_the_trainers_steps_by_source_with_evaluation_apart(tmp_path):
    runner = Runner(load_config(config_for(tmp_path)))
    for step, evaluating, value in [(1, False, 1), (1, True, 10), (1, True, 20), (2, False, 3)]:
        columns = [dict.fromkeys(WEIGHTS, 0) | {"correct": value * n, "data_source": f"s{n}"} for n in (1, 2)]
        when = {"trainer_step": step, "evaluating": evaluating}
        runner.score([Sample(0, prompt="p", response="r", columns=own, **when) for own in columns])
    runner.close()
    summary = evaluate(tmp_path, "--json", "--report", tmp_path / "report.html")

    def curve(steps):
        return [(step["step"], step["reward"]) for step in steps]

    assert (curve(summary["steps"]), curve(summary["evaluation_steps"])) == ([(1, 1.5), (2, 4.5)], [(1, 22.5)])
    assert curve(summary["sources"]["s2"]["steps"]) == [(1, 2), (2, 6)]
    assert "s2 evaluation" in (tmp_path / "report.html").read_text()


def test_a_record_is_scored_again_with_its_groups_and_steps(tmp_path):
    with Pipeline.from_config({"scorers": {"old": {"type": "repetition"}}, "record": tmp_path / "record"}) as rewards:
        for responses in (["a", "a b"], ["a b c", "a b c d"]):
            rewards.score([{"prompt": "p", "responses": responses}])
    other = "scorers: {new: {type: length, target: 4, normalize: group}}\nrecord: record"
    (tmp_path / "other.yaml").write_text(other)
    summary = evaluate(tmp_path / "record", "-c", tmp_path / "other.yaml", "--json")
    assert (summary["groups"], summary["reward"]["max"]) == (2, pytest.approx(0.5**0.5))
    assert [step["scores"] for step in summary["steps"]] == [{"new": 0.375}, {"new": 0.875}]
    assert len(list(read_record(tmp_path / "record"))) == 4
