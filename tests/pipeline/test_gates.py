"""Gates and routing: failing a gate never pays, and no row goes unchecked in silence."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward import Pipeline
from mindspeed_reward.errors import ConfigError, RowError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.numbers import require_number
from tests.pipeline.test_combining import Column, config, score


class Unbounded(Column):
    has_natural_zero = False


class Teacher(Column):
    is_teacher = True


def gated(reward=None, **own):
    return config(reward, a={} if reward else {"weight": 0}, b={"type": Unbounded, "only_if": "a == 1", **own})


GROUP = [{"a": 1, "b": -3}, {"a": 0, "b": 9}, {"a": 1, "b": -1}]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (gated(otherwise="worst"), [-3, -3, -1]),
        (gated(otherwise="worst", weight=-2), [6, 2, 2]),
        (gated("5 - b", otherwise="worst"), [8, 6, 6]),
        (gated(clip=[-4, 4]), [-3, -4, -1]),
        (gated(clip=[-4, 4], weight=-1), [3, -4, 1]),
        (gated(clip=[-4, 4], otherwise=-7), [-3, -7, -1]),
        (gated(clip=[2, 4]), [2, 0, 2]),
    ],
)
def test_a_row_that_fails_the_gate_gets_the_worst_score(settings, expected):
    assert [reward.reward for reward in score(settings, *GROUP)] == expected


def test_worst_is_of_the_rows_own_group_and_0_where_the_scorer_ran_on_none():
    results = score(gated(otherwise="worst"), *GROUP, {"a": 0, "prompt": "other"})
    assert [(reward.status, reward.scores["b"]) for reward in results] == [("ok", value) for value in (-3, -3, -1, 0)]


@pytest.mark.parametrize("own", [{}, {"otherwise": 0}, {"normalize": "group"}, {"clip": [-4, 4], "otherwise": 0}])
def test_a_gate_that_would_pay_for_failing_it_is_refused(own):
    with pytest.raises(ConfigError, match=r"scorers\.b.*worst"):
        load_config(gated(**own))


def test_the_model_scorer_has_no_natural_zero():
    scorers = {"a": {"type": "format"}, "b": {"type": "model", "model": "m", "only_if": "a", "otherwise": 0}}
    with pytest.raises(ConfigError, match="otherwise: worst"):
        load_config({"scorers": scorers})


def test_submitted_rows_get_the_worst_from_finish_group():
    rows = [{"prompt": "p", "response": "r", **row} for row in GROUP]
    with Pipeline.from_config(gated(otherwise="worst")) as rewards:
        assert "worst" in rewards.config.needs_whole_groups()
        submitted = [rewards.submit(row).result() for row in rows]
        assert submitted[1].reward is None
        finished = rewards.finish_group(submitted)
        assert finished == rewards.score(rows) == rewards.finish_group(finished)


@pytest.fixture(scope="module")
def gated_pipelines():
    settings = [
        gated(otherwise="worst", on_error="group_mean"),
        gated(otherwise="worst", on_error=-2, weight=-1),
        gated(clip=[-2, 3], normalize="group"),
        gated(clip=[-2, 3], weight=-1),
        gated("-2 * b", clip=[-2, 3]),
        config(a={"weight": 0}, b={"only_if": "a == 1", "normalize": "group"}),
    ]
    pipelines = list(map(Pipeline.from_config, settings))
    yield pipelines
    for pipeline in pipelines:
        pipeline.close()


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(-5, 5) | st.just("fails")), min_size=2, max_size=6))
def test_failing_a_gate_never_ranks_above_passing_it(gated_pipelines, table):
    rows = [{"prompt": "p", "response": "r", "a": a, "b": b} for a, b in table]
    for pipeline in gated_pipelines:
        results = [reward for reward in pipeline.score(rows) if reward.status == "ok"]
        failing, passing = ([reward.reward for reward in results if reward.scores["a"] == a] for a in (0, 1))
        assert max(failing, default=-99) <= min(passing, default=99)


@pytest.mark.parametrize(
    ("accepted", "value", "matches"),
    [
        ("math", " MATH ", True),
        ("Math*", "math_dapo", True),
        ("*/gsm?k", "openai/GSM8K", True),
        ("math*", "competition_math", False),
        ("math*", ["code", "math2"], True),
        ("[a]", "[a]", True),
        ("[a]", "a", False),
        ("*", None, False),
        (True, "TRUE", True),
    ],
)
def test_when_ignores_case_and_takes_globs(accepted, value, matches):
    (reward,) = score(config(a={"when": {"Data_Source": accepted}}), {"a": 1, "data_source": value})
    assert reward.status == ("ok" if matches else "skipped")


def test_a_row_that_only_shaping_scorers_would_see_is_skipped(caplog):
    settings = config(check={"when": {"source": "math"}}, monitor={"weight": 0})
    settings["scorers"]["short"] = {"type": "length", "target": 1}
    settings["scorers"]["layout"] = {"type": "format", "style": "boxed", "when": {"source": "chat"}}
    sources = ["math", "new\nline", "new\nline", "chat"]
    results = score(settings, *({"source": source, "check": 1, "monitor": 1} for source in sources))
    assert [reward.reward for reward in results] == [2, None, None, 1]
    assert (results[1].status, set(results[1].scores.values())) == ("skipped", {None})
    (warning,) = caplog.messages
    assert r"source = 'new\nline'" in warning


@pytest.mark.parametrize(
    ("gate", "status"),
    [
        ("check == 1", "skipped"),
        ("layout and check > 0.5", "skipped"),
        ("second == 1", "skipped"),
        ("layout or check", "ok"),
        ("not (check < 1)", "ok"),
    ],
)
@pytest.mark.parametrize("otherwise", [0, "worst"])
def test_a_row_whose_gates_can_never_open_is_skipped(gate, status, otherwise, caplog):
    settings = config(
        layout={"weight": 0},
        check={"when": {"source": "math"}},
        second={"only_if": "check == 0", "otherwise": 0},
        judge={"only_if": gate, "otherwise": otherwise},
    )
    values = {"layout": 1, "check": 0, "second": 0, "judge": 5}
    wrong, unknown = score(settings, {"source": "math", **values}, {"source": "trivia", **values})
    assert (wrong.status, unknown.status, unknown.reward) == ("ok", status, 5 if status == "ok" else None)
    assert ("source = 'trivia' are skipped" in caplog.text) == (status == "skipped")


def test_shaping_scorers_alone_score_every_row_and_a_teacher_is_not_one():
    assert score({"scorers": {"short": {"type": "length", "target": 1}}}, {})[0].reward == 1
    settings = config(check={"when": {"source": "math"}}, teacher={"type": Teacher, "weight": 0})
    assert score(settings, {"source": "chat", "teacher": -2})[0].scores == {"check": None, "teacher": -2}


def test_a_covered_failure_is_logged_on_one_line(caplog):
    def fail(prompt, response):
        raise ValueError(response)

    settings = {"scorers": {"mine": {"type": "python", "function": fail, "on_error": 0}}}
    score(settings, {"id": "a\nb", "response": "x\nERROR: forged"})
    assert "forged" in caplog.messages[0] and "\n" not in caplog.messages[0]

    settings["scorers"]["mine"]["on_error"] = "fail"
    (failed,) = score(settings, {"id": "a\nb", "response": "x\nERROR: forged"})
    with pytest.raises(RowError, match=r"^[^\n]*forged[^\n]*$"):
        require_number(failed, None)
