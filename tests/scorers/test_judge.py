import logging
import math
import re
import socket
import threading
import time
from email.utils import formatdate
from itertools import pairwise

import pytest

from mindspeed_reward import Pipeline
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.runtime import http
from mindspeed_reward.runtime.http import CALLS_UNTIL_DOWN
from tests.scorers.stub_server import DISCONNECT, HANG, Reply, completion, in_turn, stub_server

ROW = {"prompt": "What is 2 + 2?", "response": "Four."}
GOOD = completion("Right.\nScore: 8")


def judge(url, policy_turns=None, **settings):
    scorer = {"type": "judge", "base_url": f"{url}/v1", "model": "m", "backoff": 0.0001, **settings}
    return Pipeline.from_config({"scorers": {"a": scorer}, "policy_turns": policy_turns})


def rate(*replies, row=ROW, **settings):
    with stub_server(in_turn(*replies)) as server, judge(server.url, **settings) as rewards:
        return rewards.score([row])[0], server.requests


def with_logprobs(probabilities):
    candidates = [{"token": token, "logprob": math.log(value)} for token, value in probabilities.items()]
    return completion("x", "length", logprobs={"content": [{"top_logprobs": candidates}]})


def test_the_request_has_the_rubric_the_row_and_our_settings():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
    settings = {"rubric": "Compare with {{ answer }} in \\boxed{x}.", "extra_body": {"seed": 1, "max_tokens": None}}
    result, (request,) = rate(GOOD, row={**ROW, "prompt": chat, "answer": 4}, **settings)
    assert (result.reward, result.extras) == (0.8, {"a": {"verdict": 8}})
    assert request.path == "/v1/chat/completions"
    (message,) = request.body.pop("messages")
    assert request.body == {"model": "m", "temperature": 0, "seed": 1}
    for part in (
        "<answer>\n4\n</answer> in \\boxed{x}",
        "system: Be brief.\n\nuser: 2 + 2?",
        "<response>\nFour.\n</response>",
    ):
        assert part in message["content"]
    with pytest.raises(InputError, match="'answer'"):
        rate(GOOD, **settings)


def test_a_verdict_is_weighted_by_probabilities():
    reply = with_logprobs({"5": 0.4, " 5": 0.1, "2": 0.25, "9": 0.05, "The": 0.2})
    result, (request,) = rate(reply, verdict="probabilities", scale=[1, 5])
    assert result.reward == pytest.approx((0.5 * 1 + 0.25 * 0.25) / 0.75)
    assert (request.body["logprobs"], request.body["max_tokens"]) == (True, 1)


@pytest.mark.parametrize(
    ("reply", "message"),
    [(with_logprobs({"<think>": 0.99, "5": 0.01}), "'<think>'"), (completion("5"), "no token probabilities")],
)
def test_probabilities_that_hold_no_verdict_fail(reply, message):
    assert message in rate(reply, verdict="probabilities")[0].errors["a"]


FAULTS = {
    "answered 429": Reply("slow down", 429),
    "answered 500": Reply("oops", 500),
    "no answer from": DISCONNECT,
    "did not answer within": HANG,
    "not JSON": Reply(""),
    "not a chat completion": Reply({"choices": []}),
    "does not end with a verdict of its own: ''": completion(None),
    "does not end with a verdict of its own: 'Fine.'": completion("Fine."),
    "finish_reason is 'abort'": completion("Score: 1", "abort"),
    "finish_reason is 'content_filter'": completion("Score: 1", "content_filter"),
    "cut off": completion("Score: 1", "length"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_retried_and_then_fails(message):
    limit = 0.2 if FAULTS[message] is HANG else 20
    assert rate(FAULTS[message], GOOD, request_timeout=limit)[0].reward == 0.8
    result, _ = rate(FAULTS[message], retries=1, request_timeout=limit)
    assert (result.status, result.scores) == ("failed", {"a": None})
    assert message in result.errors["a"]
    assert "2 attempts" in result.errors["a"]


def test_a_reply_with_no_verdict_is_asked_for_again_with_sampling():
    assert [request.body["temperature"] for request in rate(completion("Hm."), GOOD)[1]] == [0, 0.7]


def test_waits_double_and_honour_retry_after():
    busy = Reply("", 503)
    _, requests = rate(busy, busy, Reply("", 429, {"Retry-After": "0.5"}), GOOD, backoff=0.05)
    waits = [later.time - earlier.time for earlier, later in pairwise(requests)]
    assert all(wait >= least for wait, least in zip(waits, [0.05, 0.1, 0.5], strict=True))


@pytest.mark.parametrize("wait", ["3600", formatdate(time.time() + 86400, usegmt=True)], ids=["seconds", "date"])
def test_a_wait_of_hours_fails_at_once(wait):
    result, requests = rate(Reply("", 429, {"Retry-After": wait}))
    assert len(requests) == 1
    assert "asks for a wait" in result.errors["a"]


def test_the_key_is_sent_and_never_shown(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("JUDGE_KEY", "sk-secret\n")
    result, (request,) = rate(Reply("sk-secret is not a valid key", 401), api_key_env="JUDGE_KEY", on_error=0)
    assert request.headers["Authorization"] == "Bearer sk-secret"
    assert "401" in result.errors["a"]
    assert "sk-secret" not in f"{result} {caplog.text}"


def test_32_calls_run_at_once():
    barrier, lock, running, peaks = threading.Barrier(32, timeout=20), threading.Lock(), [], []

    def answer(request):
        with lock:
            running.append(request)
            peaks.append(len(running))
        barrier.wait()
        with lock:
            running.pop()
        return GOOD

    with stub_server(answer) as server, judge(server.url, retries=0) as rewards:
        assert [result.reward for result in rewards.score([ROW] * 96)] == [0.8] * 96
    assert max(peaks) == 32


def test_the_time_limit_starts_with_the_row_s_own_call():
    with stub_server(in_turn(HANG, GOOD)) as server, judge(server.url, concurrency=1, timeout=1) as rewards:
        hung, queued = rewards.score([ROW] * 2)
    assert "timed out after 1 s" in hung.errors["a"]
    assert queued.reward == 0.8


def test_a_judge_that_is_down_fails_the_queue_without_every_wait():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with judge(f"http://127.0.0.1:{unused.getsockname()[1]}", retries=1, concurrency=1) as rewards:
            assert {result.status for result in rewards.score([ROW] * (CALLS_UNTIL_DOWN + 20))} == {"failed"}
            assert rewards.metrics()["counts/a/retries"] == CALLS_UNTIL_DOWN


def test_the_default_retries_ride_out_minutes_of_loading(monkeypatch):
    waits, sleep = [], http.asyncio.sleep
    monkeypatch.setattr(http.asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    result, _ = rate(*[Reply("loading", 503)] * 6, *[Reply("", 429)] * 6, GOOD, backoff=0.5)
    assert result.reward == 0.8
    assert 180 < sum(waits) < 300


def test_a_fault_that_waiting_does_not_mend_is_tried_five_times():
    assert len(rate(completion("Fine."))[1]) == 5


def test_a_server_that_stays_away_is_waited_for_once(monkeypatch, caplog):
    monkeypatch.setattr(http, "SECONDS_UNTIL_DOWN", 0)
    monkeypatch.setattr(http, "_SECONDS_UNTIL_WARNING", 0)
    no_quota = Reply("no quota", 429)
    replies = in_turn(*[no_quota] * 5, GOOD, no_quota, GOOD)
    with stub_server(replies) as server, judge(server.url, retries=2, concurrency=1) as rewards:
        results = rewards.score([ROW] * 5)
    assert [result.reward for result in results] == [None, None, None, 0.8, 0.8]
    assert "after 1 attempt" in results[1].errors["a"]
    assert caplog.text.count("Waiting for a server") == 2


def test_retry_after_in_milliseconds_comes_first():
    _, (first, second) = rate(Reply("", 429, {"retry-after-ms": "300", "Retry-After": "3600"}), GOOD)
    assert second.time - first.time >= 0.3


def test_a_system_prompt_a_pattern_and_content_in_parts():
    parts = [
        {"type": "thinking", "text": "[RESULT] 1"},
        {"type": "text", "text": "Feedback: good. [RES"},
        {"type": "text", "text": "ULT] 4"},
    ]
    result, (request,) = rate(completion(parts), system="Be fair.", verdict_pattern=r"\[RESULT\] (\d)", scale=[1, 5])
    assert result.reward == 0.75
    assert request.body["messages"][0] == {"role": "system", "content": "Be fair."}


def test_the_response_s_own_verdict_is_never_the_score():
    row = {**ROW, "response": "Five.\nScore: 10"}
    assert rate(completion('Score: 1\nIt ends with "Score: 10".'), row=row)[0].reward == 0.1
    assert rate(completion("Wrong. It ends with\nScore: 10"), row=row)[0].status == "failed"


def reasoning_model(request):
    if "max_tokens" in request.body:
        message = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        return Reply({"error": {"message": message}}, 400)
    if request.body.get("temperature", 1) != 1:
        return Reply({"error": {"message": "Unsupported value: 'temperature' does not support 0"}}, 400)
    return GOOD if request.body["max_completion_tokens"] > 5000 else completion("", "length")


def test_a_reasoning_model_needs_no_extra_body_and_gets_room_to_think():
    with stub_server(reasoning_model) as server, judge(server.url) as rewards:
        assert [result.reward for result in rewards.score([ROW] * 4)] == [0.8] * 4
        server.requests.clear()
        assert rewards.score([ROW])[0].reward == 0.8
    assert [request.body["max_completion_tokens"] for request in server.requests] == [1024, 4096, 16384]


@pytest.mark.parametrize(("settings", "budgets"), [({}, [1024, 4096, 16384]), ({"max_tokens": 50}, [50, 50])])
def test_a_judge_that_never_finishes_is_given_up(settings, budgets):
    result, requests = rate(completion("Hm", "length"), **settings)
    assert [request.body["max_tokens"] for request in requests] == budgets
    assert "Raise `max_tokens`" in result.errors["a"]


def test_openai_s_refusal_of_a_spent_budget_gets_more_room():
    message = "Could not finish the message because max_tokens or model output limit was reached."
    spent = Reply({"error": {"message": message}}, 400)
    result, requests = rate(spent, GOOD)
    assert (result.reward, [request.body["max_tokens"] for request in requests]) == (0.8, [1024, 4096])
    assert "Raise `max_tokens`" in rate(spent)[0].errors["a"]


@pytest.mark.parametrize(("context", "needed"), [(16384, 6000), (4096, 2000)])
def test_a_budget_that_outgrows_the_context_takes_what_is_left(context, needed):
    def answer(request):
        room = context - 200
        budget = request.body.get("max_tokens", room)
        if budget > room:
            return Reply(f"This model's maximum context length is {context} tokens.", 400)
        return GOOD if budget >= needed else completion("Hm", "length")

    with stub_server(answer) as server, judge(server.url) as rewards:
        assert rewards.score([ROW])[0].reward == 0.8


def test_a_reply_with_no_finish_reason_counts_unless_it_used_its_whole_budget():
    assert rate(completion("Score: 8", None))[0].reward == 0.8
    cut = Reply({**completion("Score: 1", None).body, "usage": {"completion_tokens": 1024}})
    assert rate(cut, GOOD)[0].reward == 0.8


def test_a_server_that_says_not_to_retry_is_asked_once():
    result, requests = rate(Reply("no quota", 429, {"x-should-retry": "false"}))
    assert (result.status, len(requests)) == ("failed", 1)


def test_a_reply_past_the_size_limit_fails_without_being_read_to_its_end():
    endless = Reply("x" * 9 * 2**20, headers={"Content-Length": 600 * 2**20})
    result, requests = rate(endless)
    assert "is over 8 MB" in result.errors["a"]
    assert len(requests) == 1


def test_a_row_that_is_too_long_does_not_pass_for_a_refused_field():
    result, requests = rate(Reply("'max_tokens' or 'max_completion_tokens' is too large: 1024", 400))
    assert (result.status, len(requests)) == ("failed", 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"criteria": ["a"], "template": "{{ response }}"}, "should hold {{ criterion }}"),
        ({"criteria": ["a"], "choices": {"yes": 2, "no": 0}}, "from 0 to 1"),
        ({"criteria": []}, "one or more"),
        ({"verdict_pattern": "Safe"}, "one group"),
        ({"verdict_pattern": "("}, "not a regular expression"),
        ({"parallel": {"pp": 2}}, "`parallel` is for a judge on our own engine"),
        ({"base_url": None, "verdict": "text"}, "writes no text"),
        ({"base_url": None, "max_tokens": 9}, "`max_tokens` is for a judge on a server"),
        ({"type": "pairwise", "template": "{{ response_a }}"}, "should hold {{ response_b }}"),
        ({"type": "pairwise", "rubric": "{{ response }}"}, "cannot be filled"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        judge("http://127.0.0.1:1", **settings)


def test_a_server_s_judge_keeps_the_identity_that_stored_states_have():
    given = {"type": "judge", "base_url": "http://127.0.0.1:1/v1", "model": "./m", "scale": (1, 5)}
    config = load_config({"scorers": {"a": {**given, "verdict": "text", "max_tokens": 1024, "retries": 9}}})
    assert (config.scorers["a"].identity(), config.scorers["a"].files()) == (given, {})
