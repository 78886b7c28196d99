"""One server with two replicas on Ray, shared by the tests in the order in which they stand."""

import json

import psutil
import pytest

from benchmarks.serving import score_each
from tests.server.conftest import metric, served
from tests.tiny_models import chat_tokens, reference_scores, save_tiny_model, tiny_tokenizer

RAW = {"use_activation": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def running(model):
    with served("--model", model, "--dp", 2) as server_and_client:
        yield server_and_client


def expected(model, rows):
    return reference_scores(model, [chat_tokens(model, row["prompt"], row["response"]) for row in rows])[:, 0].tolist()


def test_templated_text_gets_one_bos_and_no_second_template(running, model):
    tokenizer, client = tiny_tokenizer(), running[1]
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    prompt = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
    assert text.startswith(tokenizer.bos_token)
    classified = client.post("/classify", json={"input": text.removeprefix(tokenizer.bos_token)} | RAW).json()
    rewarded = client.post("/get_reward", json={"query": [text], "prompts": [prompt], "labels": [""]}).json()
    wanted = pytest.approx(expected(model, [{"prompt": "Why?", "response": "Because."}]), abs=1e-4)
    assert classified["data"][-1]["probs"] == wanted
    assert rewarded["rewards"] == wanted


def test_classify_takes_messages_ids_and_sglangs_keys_and_counts_tokens(running, model):
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    text, ids = tiny_tokenizer().apply_chat_template(chat, tokenize=False), chat_tokens(model, "Why?", "Because.")
    wanted = pytest.approx(expected(model, [{"prompt": "Why?", "response": "Because."}]), abs=1e-4)
    for body, count in [({"messages": chat}, 1), ({"input": ids}, 1), ({"input": [ids, ids]}, 2), ({"input": text}, 1)]:
        answer = running[1].post("/classify", json=body | RAW).json()
        assert [entry["probs"] for entry in answer["data"]] == [wanted] * count
        assert answer["usage"]["prompt_tokens"] == answer["usage"]["total_tokens"] == count * len(ids)
    sglangs = {"embedding": wanted, "meta_info": {"prompt_tokens": len(ids)}}
    assert running[1].post("/classify", json={"text": text}).json() == sglangs
    assert running[1].post("/classify", json={"input_ids": [ids]}).json() == [sglangs]


@pytest.mark.parametrize(("side", "kept"), [(None, slice(9)), ("right", slice(9)), ("left", slice(-9, None))])
def test_classify_truncates_as_vllm_does(running, model, side, kept):
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    text, ids = tiny_tokenizer().apply_chat_template(chat, tokenize=False), chat_tokens(model, "Why?", "Because.")
    for body in ({"messages": chat}, {"input": text}, {"input": ids}):
        body |= RAW | {"truncate_prompt_tokens": 9, "truncation_side": side}
        answer = running[1].post("/classify", json=body).json()
        assert answer["data"][0]["probs"] == pytest.approx(reference_scores(model, [ids[kept]])[0], abs=1e-4)
        assert answer["usage"]["prompt_tokens"] == 9


def test_classify_truncates_to_the_models_context(running, model):
    context = json.loads((model / "config.json").read_text())["max_position_embeddings"]
    ids = [40 + position % 50 for position in range(context + 5)]
    assert running[1].post("/classify", json={"input": ids}).status_code == 422
    answer = running[1].post("/classify", json=RAW | {"input": ids, "truncate_prompt_tokens": -1}).json()
    assert answer["data"][0]["probs"] == pytest.approx(reference_scores(model, [ids[:context]])[0], abs=1e-4)


def test_single_rows_from_many_clients_share_their_prompt(running, model):
    server, client = running
    rows = [{"prompt": "A long question. " * 20, "response": f"Answer {number}"} for number in range(64)]
    assert score_each(server.port, rows) == pytest.approx(expected(model, rows), abs=1e-4)
    given, computed = (metric(client, f'scorer_counts_total{{name="tokens_{kind}"') for kind in ("given", "computed"))
    assert 0 < computed < given / 2


def test_a_replica_killed_under_load_loses_no_request(running, model):
    server = running[0]
    rows = [{"prompt": f"Question {number // 4}", "response": f"Answer {number}"} for number in range(240)]
    victim, _ = server.ranks()
    rewards = score_each(server.port, rows, after=lambda answered: answered == 60 and victim.kill())
    assert rewards == pytest.approx(expected(model, rows), abs=1e-4)
    assert "Restarting replica" in server.log


def test_no_process_outlives_the_server(running):
    server = running[0]
    children = server.processes()[1:]
    server.process.terminate()
    assert server.process.wait(60) == 0
    _, alive = psutil.wait_procs(children, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
