import json
import math
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.serving import score_each
from mindspeed_reward import Pipeline
from tests.chat_templates import rendered, tokenizer_for
from tests.scorers.scoring import eventually
from tests.server.conftest import metric, served


@pytest.fixture(scope="module")
def running(letters_config):
    with served("-c", letters_config, "--max-body-mb", 1, "--max-queue", 100) as server_and_client:
        yield server_and_client


@pytest.fixture
def client(running):
    return running[1]


def score(client, *rows):
    return client.post("/v1/score", json={"rows": rows})


def test_score_takes_every_form_and_finishes_groups(client):
    results = score(
        client,
        {"id": "a", "prompt": "p", "response": "x"},
        {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "four"}]},
        {"prompt": "p", "responses": ["xxx", "fail", "skip"]},
    ).json()["results"]
    assert [(row["id"], row["index"], row["status"], row["reward"]) for row in results] == [
        ("a", 0, "ok", 2),
        (1, 0, "ok", 8),
        (2, 0, "ok", 6),
        (2, 1, "failed", None),
        (2, 2, "skipped", None),
    ]
    assert [row["advantage"] for row in results[:3]] == pytest.approx([-(0.5**0.5), 0, 0.5**0.5])
    assert "cannot count this" in results[3]["errors"]["letters"]
    assert score(client).json() == {"results": []}


def test_concurrent_clients_each_get_their_own_reward(running):
    rows = [{"prompt": "p", "response": "x" * length} for length in range(300)]
    assert score_each(running[0].port, rows) == [2 * length for length in range(300)]


def test_a_lone_surrogate_comes_back(client):
    answer = client.post("/v1/score", content=rb'{"rows": [{"id": "\ud800", "prompt": "p", "response": "\ud800"}]}')
    assert answer.json()["results"][0]["id"] == "\ud800"


def test_get_reward_scores_the_response_alone(client):
    body = {"query": ["<s>Q: 1+1\nA: two<|im_end|>"], "prompts": ["<s>Q: 1+1\nA: "], "labels": ["2"]}
    assert client.post("/get_reward", json=body).json() == {
        "rewards": [6],
        "scores": [6],
        "extra_logs": {"rewards/letters": [3], "applied/letters": [1], "failures/letters": [0]},
    }


@pytest.mark.parametrize(("response", "cause"), [("fail", "cannot count this"), ("skip", "on_skip")])
def test_a_row_without_a_number_is_an_error_and_is_logged(running, response, cause):
    server, client = running
    for route, body in [("/get_reward", {"query": [response], "prompts": [""]}), ("/classify", {"input": response})]:
        answer = client.post(route, json=body)
        assert answer.status_code == 422
        assert cause in answer.json()["error"]
        server.wait_for_log(f"POST {route} answered 422: .*{cause}")


def test_the_rows_of_a_client_that_has_left_are_dropped(running, tmp_path):
    server, client = running
    rows = [{"prompt": "p", "response": "abc", "gate": str(tmp_path / "open")}] * 50
    scored = metric(client, "rows_total")
    with socket.create_connection(("127.0.0.1", server.port)) as leaver:
        body = json.dumps({"rows": rows})
        leaver.sendall(f"POST /v1/score HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert eventually(lambda: metric(client, "queued_rows") == 50)
    assert eventually(lambda: metric(client, "queued_rows") == 0)
    (tmp_path / "open").touch()
    assert score(client, {"prompt": "p", "response": "a"}).status_code == 200
    assert metric(client, "rows_total") == scored + 1


def test_classify_applies_the_sigmoid_where_vllm_does(client):
    raw = client.post("/classify", json={"model": "any", "input": ["a", "abc"], "use_activation": False}).json()
    assert [entry["probs"] for entry in raw["data"]] == [[2], [6]]
    for asked in ({}, {"use_activation": True}, {"use_activation": None}):
        squashed = client.post("/classify", json={"input": "a"} | asked).json()
        assert squashed["data"][-1]["probs"][-1] == pytest.approx(1 / (1 + math.exp(-2)))
    assert client.post("/classify", json={"text": "a"}).json()["embedding"] == [2]


@pytest.mark.parametrize("family", ["qwen2_5", "llama3", "gemma3", "phi3", "deepseekv3"])
def test_classify_shows_rules_the_response_alone(client, family):
    chat = [{"role": "user", "content": "Put it in \\boxed{x}."}, {"role": "assistant", "content": "No idea"}]
    answer = client.post("/classify", json={"text": rendered(tokenizer_for(family), chat)})
    assert answer.json()["embedding"] == [2 * len("No idea")]


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/v1/score", b"{", 400, "not JSON"),
        ("/v1/score", b"\xff\xfe\xfd", 400, "not JSON"),
        ("/classify", b'{"input": "a", "text": "a"}', 400, "exactly one"),
        ("/verify", b'{"responses_create_params": {"input": [{"type": "x"}]}, "response": {}}', 400, "input[0]"),
        ("/v1/score", b"[]", 400, "JSON object"),
        ("/v1/score", b'{"rows": 1}', 400, "list of rows"),
        ("/v1/score", b'{"rows": [{"prompt": "p", "response": "r"}, {"prompt": "p"}]}', 400, "rows[1]"),
        ("/v1/score", b'{"rows": ' + b"[" * 101 + b"]" * 101 + b"}", 400, "nested deeper"),
        ("/v1/score", b"[" * 500_000, 400, "nested deeper"),
        ("/v1/score", b" " * (2**20 + 1), 413, "--max-body-mb"),
        ("/v1/score", json.dumps({"rows": [{"prompt": "p", "responses": ["r"] * 101}]}), 413, "--max-queue"),
        ("/get_reward", b'{"query": "text"}', 400, "must be a list"),
        ("/get_reward", b'{"query": ["a"], "prompts": []}', 400, "one for each query"),
        ("/get_reward", b'{"query": ["a"], "prompts": ["other"]}', 400, "followed by the response"),
        ("/classify", b'{"input": [1.5, 2]}', 400, "as text"),
        ("/classify", b'{"input": "<|asker|>Why?<|teller|>So."}', 400, "where its prompt ends"),
        ("/classify", b'{"input": [5, 6]}', 400, "where its prompt ends"),
        ("/classify", b'{"input": "a", "truncate_prompt_tokens": 5}', 400, "exactly one"),
        ("/score", b"{}", 404, "POST /v1/score"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests_are_refused_with_the_cause(client, route, body, status, cause):
    answer = client.post(route, content=body)
    assert answer.status_code == status
    assert cause in answer.json()["error"]
    assert metric(client, "queued_rows") == 0


def test_a_body_of_unstated_length_is_limited_too(client):
    assert client.post("/v1/score", content=(b" " * 2**16 for _ in range(20))).status_code == 413


def test_a_full_queue_answers_503_at_once_and_recovers(client, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(score, client, {"prompt": "p", "responses": ["r"] * 100, "gate": str(tmp_path / "open")})
        while metric(client, "queued_rows") < 100 and not held.done():
            time.sleep(0.01)
        refused = client.post("/classify", json={"input": "a"})
        healthy = client.get("/health")
        (tmp_path / "open").touch()
    assert (refused.status_code, refused.headers["retry-after"], healthy.status_code) == (503, "1", 200)
    assert len(held.result().json()["results"]) == 100
    assert client.post("/classify", json={"input": "a"}).status_code == 200


def test_a_request_cannot_name_a_function_or_a_config(client, tmp_path):
    (tmp_path / "other.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(*a, **k): return 99")
    named = {"type": "python", "function": f"{tmp_path}/other.py:f"}
    body = {"rows": [{"prompt": "p", "response": "r", **named}], "scorers": {"letters": named}, **named}
    assert client.post("/v1/score", json=body).json()["results"][0]["reward"] == 2
    assert not (tmp_path / "ran").exists()


def test_web_pages_are_refused(client):
    assert client.post("/classify", json={"input": "a"}, headers={"Origin": "null"}).status_code == 403


def test_metrics_count_rows_scores_and_errors(client):
    names = [
        'rows_total{status="failed"}',
        "score_sum",
        "errors_total",
        'requests_total{route="/v1/score",status="200"}',
    ]
    before = [metric(client, name) for name in names]
    score(client, {"prompt": "p", "responses": ["abc", "de", "fail"]})
    assert [metric(client, name) - start for name, start in zip(names, before, strict=True)] == [1, 5, 1, 1]


def test_the_remote_scorer_is_a_client_even_of_a_small_queue(running):
    remote = {"type": "remote", "url": f"http://127.0.0.1:{running[0].port}"}
    with Pipeline.from_config({"scorers": {"far": remote}}) as pipeline:
        results = pipeline.score([{"prompt": "p", "responses": ["x" * length for length in range(120)]}])
    assert [result.reward for result in results] == [2 * length for length in range(120)]
