"""A user's Scorer, however it is named and however it behaves."""

import asyncio
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from mindspeed_reward import Pipeline, RewardError, Score, Scorer
from mindspeed_reward.errors import ConfigError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.runtime.threads import start_thread
from tests.scorers.scoring import eventually, pipeline

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
EXAMPLE, PROJECT = (re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1] for language in ("python", "toml"))
ROW = {"prompt": "Tea?", "responses": ["Yes, thanks.", "Yes.", "No thanks, I have had enough."]}


def rows(*responses):
    return [{"prompt": "p", "responses": list(responses)}]


def test_the_manuals_scorers_work_from_a_file_and_in_another_process(tmp_path):
    assert len(EXAMPLE.splitlines()) <= 20
    (tmp_path / "my_scorers.py").write_text(EXAMPLE)
    scorers = (
        "{mentions: {type: 'my_scorers.py:Mentions', word: thanks, weight: 2}, short: {type: 'my_scorers.py:Shortest'}}"
    )
    (tmp_path / "rewards.yaml").write_text(f"scorers: {scorers}")
    script = (
        "import pickle, sys, mindspeed_reward as m; print([r.reward for r in m.Pipeline(pickle.load(sys.stdin.buffer))"
    )
    pickled = pickle.dumps(load_config(tmp_path / "rewards.yaml"))
    output = subprocess.check_output([sys.executable, "-c", f"{script}.score([{ROW}])])"], input=pickled)
    assert json.loads(output) == [2, 1, 2]


def test_a_separately_installed_package_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    (source / "my_scorers.py").write_text(EXAMPLE)
    (source / "pyproject.toml").write_text(PROJECT)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", tmp_path / "site", source], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    for name in ("mentions", "my_scorers:Mentions"):
        with pipeline(name, word="thanks") as rewards:
            assert [reward.reward for reward in rewards.score([ROW])] == [1, 0, 1]
    with pytest.raises(ConfigError, match=r"scorers\.it\.wrod: unknown key; the nearest known one is 'word'"):
        pipeline("mentions", wrod="thanks")
    with pytest.raises(ConfigError, match="the nearest is 'mentions'"):
        pipeline("mention")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("os.path:join", "not a subclass"), (Scorer, "needs one of the methods"), ("gone.py:A", "there is no file")],
)
def test_what_is_no_scorer_is_refused(name, cause):
    with pytest.raises(ConfigError, match=cause):
        pipeline(name)


def behave(response):
    if response == "exit":
        sys.exit(0)
    if response == "broken":
        raise RewardError("out of order")
    return {"none": None, "nan": float("nan"), "text": "1", "noted": Score(2, extras={"a": 1})}[response]


class Plain(Scorer):
    def score(self, sample):
        if sample.response == "hang":
            threading.Event().wait(30)
        return behave(sample.response)


class Async(Scorer):
    async def score(self, sample):
        if sample.response == "hang":
            await asyncio.Event().wait()
        return behave(sample.response)


@pytest.mark.parametrize("kind", [Plain, Async])
def test_a_bad_answer_fails_its_own_row_and_a_broken_scorer_raises(kind):
    with pipeline(kind, timeout=1) as rewards:
        results = rewards.score(rows("hang", "exit", "unknown", "nan", "text", "none", "noted"))
        assert [reward.status for reward in results] == ["failed"] * 5 + ["skipped", "ok"]
        assert results[0].errors["it"] == "timed out after 1 s"
        assert results[2].errors["it"].startswith("KeyError: 'unknown' (test_own_scorers.py, line")
        assert (results[-1].reward, results[-1].extras) == (2, {"it": {"a": 1}})
        with pytest.raises(RewardError, match="out of order"):
            rewards.score(rows("broken"))


def test_a_group_with_too_few_scores_fails():
    class Short(Scorer):
        def score_group(self, samples):
            return [1.0]

    with pipeline(Short) as rewards:
        results = rewards.score([*rows("a", "b"), {"prompt": "q", "response": "c"}])
    assert [reward.status for reward in results] == ["failed", "failed", "ok"]


@pytest.mark.parametrize("run_in", ["scorer", "threads", "caller"])
@pytest.mark.parametrize("received_by", ["any thread", "the scorer's thread"])
def test_ctrl_c_cancels_the_rows_that_have_not_started(run_in, received_by):
    started = []

    def slow(prompt, response):
        started.append(response)
        if len(started) == 1 and received_by == "any thread":
            os.kill(os.getpid(), signal.SIGINT)
        elif len(started) == 1:
            time.sleep(0.1)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        time.sleep(0.1)
        return 1

    class Slow(Scorer):
        def score(self, sample):
            return slow(sample.prompt, sample.response)

    settings = {"type": Slow} if run_in == "scorer" else {"type": "python", "function": slow, "run_in": run_in}
    with Pipeline.from_config(
        {"scorers": {"it": settings | ({"workers": 1} if run_in == "threads" else {})}}
    ) as rewards:
        with pytest.raises(KeyboardInterrupt):
            rewards.score(rows(*["abandoned"] * 500))
        assert rewards.score(rows("wanted"))[0].reward == 1
    assert started.count("abandoned") < 100


@pytest.mark.parametrize("step", ["call", "return"])
@pytest.mark.parametrize("function", ["wait_for", "call_soon_threadsafe", "add_done_callback"])
def test_ctrl_c_while_a_call_starts_leaves_no_work_and_takes_no_room(function, step):
    class Waits(Scorer):
        async def score(self, sample):
            await asyncio.sleep(0 if sample.response == "wanted" else 60)
            return 1

    def interrupt(frame, event, _):
        if (frame.f_code.co_name, event) == (function, step):
            raise KeyboardInterrupt

    with Pipeline.from_config({"scorers": {"it": {"type": Waits}}, "max_pending": 1}) as rewards:
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupt)
            rewards.score(rows("abandoned"))
        assert start_thread("next", lambda: rewards.score(rows("wanted"))).result(20)[0].reward == 1


def test_cancelling_ascore_or_a_future_reaches_the_scorer():
    waiting = []

    class Waits(Scorer):
        async def score(self, sample):
            waiting.append(sample)
            try:
                await asyncio.Event().wait()
            finally:
                waiting.pop()

    async def give_up():
        call = asyncio.create_task(rewards.ascore(rows("a", "b")))
        assert await asyncio.to_thread(eventually, lambda: len(waiting) == 3)
        call.cancel()

    with pipeline(Waits) as rewards:
        future = rewards.submit({"prompt": "p", "response": "r"})
        asyncio.run(give_up())
        assert eventually(lambda: len(waiting) == 1)
        assert future.cancel()
        assert eventually(lambda: not waiting)


def test_a_callback_may_call_the_pipeline():
    results = []
    with pipeline("length", target=1) as rewards:
        future = rewards.submit({"prompt": "p", "response": "a"})
        future.add_done_callback(lambda _: results.extend(rewards.score(rows("b"))))
        assert eventually(lambda: results)
