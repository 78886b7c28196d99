"""One server with two teachers, asked in each client's form."""

import base64
import io
import json

import numpy as np
import pytest

from mindspeed_reward import Pipeline
from tests.scorers.scoring import read_rows
from tests.scorers.test_teacher import table
from tests.server.conftest import metric, served
from tests.tiny_models import tiny_tokenizer

TOKENS = np.random.default_rng(0).integers(4, 256, 300).tolist()  # more than one chunk of a reply
SHORT = TOKENS[:6]


@pytest.fixture(scope="module")
def folders(tiny):
    return {"big": tiny(causal=True, max_position_embeddings=32768), "small": tiny(causal=True, seed=1)}


@pytest.fixture(scope="module")
def running(folders, tmp_path_factory):
    config = tmp_path_factory.mktemp("teachers") / "config.yaml"
    scorers = {
        name: {"type": "teacher", "model": str(folder), "top_k": 2, "when": {"teacher": name}}
        for name, folder in folders.items()
    }
    config.write_text(json.dumps({"scorers": scorers}))
    with served("-c", config, "--max-reply-mb", 2) as server_and_client:
        yield server_and_client


@pytest.fixture(scope="module")
def expected(folders):
    return table(folders["big"], TOKENS)


def post(running, route, **body):
    response = running[1].post(f"/teachers/big{route}", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def generate(running, tokens=TOKENS, **body):
    sampling = {"temperature": 0, "max_new_tokens": 0, "skip_special_tokens": False}
    given = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0} | body
    return post(running, "/generate", **given)


def near(values):
    return pytest.approx(np.asarray(values), abs=1e-4)


def test_trl_s_own_client_gets_transformers_values(running, folders, monkeypatch):
    vllm_client = pytest.importorskip("trl.generation.vllm_client")
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)  # it needs vLLM only to send weights
    client = vllm_client.VLLMClient(base_url=f"http://127.0.0.1:{running[0].port}/teachers/small")
    sequences, prompts = [TOKENS, [*TOKENS[:20], 9, 8]], [10, 20]
    found = client.get_sequence_logprobs(sequences, prompts, top_logprobs=5, temperature=0.8)
    for place, (tokens, prompt) in enumerate(zip(sequences, prompts, strict=True)):
        rows = table(folders["small"], tokens, 0.8)[prompt - 1 : -1]
        assert found["logprobs"][place] == near(-np.sort(-rows)[:, :5])
        assert found["logprobs"][place] == near(
            np.take_along_axis(rows, np.array(found["logprob_token_ids"][place]), 1)
        )
        assert found["actual_logprobs"][place] == near(np.take_along_axis(rows, np.array(tokens[prompt:])[:, None], 1))


def test_one_more_token_is_the_likeliest_and_text_is_tokenized(running, folders):
    (choice,) = post(running, "/v1/completions", prompt="Why not?", max_tokens=1)["choices"]
    likeliest = int(table(folders["big"], tiny_tokenizer()("Why not?")["input_ids"])[-1].argmax())
    assert (choice["token_ids"], choice["text"]) == ([likeliest], tiny_tokenizer().decode([likeliest]))
    assert choice["prompt_logprobs"] is None
    answer = generate(running, [7], sampling_params={"max_new_tokens": 1}, top_logprobs_num=2, token_ids_logprob=[5])
    row = table(folders["big"], [7])[0]
    assert answer["output_ids"] == [row.argmax()]
    assert answer["meta_info"]["output_token_logprobs"] == [[pytest.approx(row.max(), abs=1e-4), row.argmax(), None]]
    assert answer["meta_info"]["output_token_ids_logprobs"] == [[[pytest.approx(row[5], abs=1e-4), 5, None]]]


def test_the_actual_token_is_the_first_entry_as_prime_rl_assumes(running, expected):
    sampling = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    first, *others = post(running, "/inference/v1/generate", token_ids=TOKENS, sampling_params=sampling)[
        "prompt_logprobs"
    ]
    assert first is None
    assert [int(next(iter(entries))) for entries in others] == TOKENS[1:]
    assert [next(iter(entries.values()))["logprob"] for entries in others] == near(expected[range(299), TOKENS[1:]])


def test_vllm_s_asked_ids_come_back_as_an_array_with_gaps_at_minus_infinity(running, expected):
    sampling = {"max_tokens": 1, "prompt_logprobs": 0, "prompt_logprob_start": 2}
    sampling["prompt_logprob_token_ids"] = [[5, 6], [7], [-1, 8]]
    answer = post(running, "/inference/v1/generate", token_ids=SHORT, sampling_params=sampling)
    found = np.load(io.BytesIO(base64.b64decode(answer["prompt_token_id_logprobs"])))
    assert found == near([expected[2, [5, 6]], [expected[3, 7], -np.inf], [-np.inf, expected[4, 8]]])
    assert [entries is None for entries in answer["prompt_logprobs"]] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("start", [0, 7])
def test_sglang_s_lists_begin_with_an_empty_entry_at_the_start(running, expected, start):
    found = generate(running, logprob_start_len=start, top_logprobs_num=3, token_ids_logprob=[9, 4])["meta_info"]
    rows = expected[start:-1]
    assert [entry[1:] for entry in found["input_token_logprobs"]] == [[token, None] for token in TOKENS[start:]]
    assert (found["input_token_logprobs"][0][0], found["input_top_logprobs"][0]) == (None, None)
    assert [entry[0] for entry in found["input_token_logprobs"][1:]] == near(
        rows[range(len(rows)), TOKENS[start + 1 :]]
    )
    assert [[entry[0] for entry in top] for top in found["input_top_logprobs"][1:]] == near(-np.sort(-rows)[:, :3])
    assert [[entry[0] for entry in top] for top in found["input_token_ids_logprobs"][1:]] == near(rows[:, [9, 4]])


def test_miles_s_ids_for_each_position_and_a_batch(running, expected):
    asked = [[], [], [], [5, 6], [7], [8, 9, 10]]
    (answer,) = generate(running, [SHORT], token_ids_logprob_positions=asked)
    first, *others = answer["meta_info"]["input_token_ids_logprobs"]
    assert first is None
    assert others == [
        [[pytest.approx(expected[position, token], abs=1e-4), token, None] for token in ids]
        for position, ids in enumerate(asked[1:])
    ]


def test_a_request_s_model_picks_the_teacher(running, folders):
    client = running[1]
    listed = [model["id"] for model in client.get("/v1/models").json()["data"]]
    assert listed == [str(folders["big"]), str(folders["small"]), "big", "small"]
    for model in (str(folders["small"]), "small"):
        body = {"model": model, "prompt": SHORT, "max_tokens": 0, "prompt_logprobs": 0}
        entry = client.post("/v1/completions", json=body).json()["choices"][0]["prompt_logprobs"][-1]
        assert entry[str(SHORT[-1])]["logprob"] == pytest.approx(
            table(folders["small"], SHORT)[-2, SHORT[-1]], abs=1e-4
        )
    assert client.get("/health_generate").status_code == 200
    weights = client.get("/health").json()["digests"]["weights"]
    assert len({weights["big"], weights["small"]}) == 2


COMPLETION = {"model": "small", "prompt": SHORT, "max_tokens": 1, "prompt_logprobs": 1}
GENERATION = {"model": "small", "input_ids": SHORT, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (COMPLETION | {"model": None}, 400, "must name one of the teachers"),
        (COMPLETION | {"model": "huge"}, 404, "no teacher 'huge'"),
        (COMPLETION | {"max_tokens": 2}, 400, "does not generate"),
        (COMPLETION | {"echo": True}, 400, "`echo` is not supported"),
        (COMPLETION | {"prompt_logprobs": 1025}, 400, "prompt_logprobs"),
        (COMPLETION | {"temperature": -1}, 400, "temperature"),
        (COMPLETION | {"prompt": []}, 400, "no tokens"),
        (COMPLETION | {"prompt": [[4, True]]}, 400, "prompt.0.1"),
        (COMPLETION | {"prompt": [SHORT, [4, 10_000]]}, 422, "sequence 1: token id 10000"),
        (COMPLETION | {"prompt": [4] * 2049}, 422, "limit of 2048"),
        (COMPLETION | {"prompt": [TOKENS] * 3, "prompt_logprobs": 100}, 413, "--max-reply-mb"),
        (GENERATION | {"sampling_params": {}}, 400, "does not generate"),
        (GENERATION | {"image_data": ["..."]}, 400, "`image_data` is not supported"),
        (GENERATION | {"logprob_start_len": 6}, 400, "there are 6 tokens"),
        (GENERATION | {"logprob_start_len": 0, "token_ids_logprob_positions": [[4]]}, 400, "one for each of 6"),
        (GENERATION | {"logprob_start_len": 0, "token_ids_logprob": [10_000]}, 422, "vocabulary"),
    ],
)
def test_what_cannot_be_answered_rightly_is_refused_with_its_cause(running, body, status, cause):
    response = running[1].post("/generate" if "input_ids" in body else "/v1/completions", json=body)
    assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text


def test_arrays_reach_a_remote_scorer_as_they_do_in_json_even_past_the_reply_limit(running, expected):
    row = {"prompt_ids": TOKENS[:10], "response_ids": TOKENS[10:], "teacher": "big", "asked_ids": [[5] * 200] * 290}
    (in_json,) = running[1].post("/v1/score", json={"rows": [row]}).json()["results"]
    assert in_json["tokens"]["big"]["logprobs"] == near(expected[range(9, 299), TOKENS[10:]])
    assert running[1].post("/v1/score", json={"rows": [row] * 2}).status_code == 413
    remote = {"type": "remote", "url": f"http://127.0.0.1:{running[0].port}"}
    with Pipeline.from_config({"scorers": {"far": remote}}) as rewards:
        results = rewards.score([row] * 6)
        assert rewards.metrics()["counts/far/requests"] == 3  # the whole is refused, and each half fits in binary
    for result in results:
        assert {key: array.tolist() for key, array in result.tokens["far"].items()} == {
            key: near(values) for key, values in in_json["tokens"]["big"].items()
        }


def check_turn_by_turn(running, episodes):
    """Each turn is sent with all that came before it, as an agent's trainer does."""
    tokenizer, distinct, counter = tiny_tokenizer(), {}, 'scorer_counts_total{name="tokens_computed",scorer="big"}'
    before, count = metric(running[1], counter), 0
    for messages in episodes:
        turns = [{"role": turn["role"], "content": turn.get("content") or json.dumps(turn)} for turn in messages]
        for end in (end for end, turn in enumerate(turns, 1) if turn["role"] == "assistant"):
            tokens = tokenizer.encode(
                tokenizer.apply_chat_template(turns[:end], tokenize=False), add_special_tokens=False
            )
            assert len(generate(running, tokens)["meta_info"]["input_token_logprobs"]) == len(tokens)
        node = distinct
        for token in tokens:
            count += token not in node
            node = node.setdefault(token, {})
    computed = metric(running[1], counter) - before
    print(f"computed {computed:,.0f} tokens for {count:,} distinct ones")
    assert 0 < computed <= 1.05 * count


def test_episodes_sent_turn_by_turn_compute_each_token_about_once(running):
    def episode(number):
        said = [
            ("user", "Book a flight. " * 20),
            *((role, f"Run {number}, {role}. " * 5) for role in ["assistant", "user"] * 3),
        ]
        return [{"role": role, "content": text} for role, text in said]

    check_turn_by_turn(running, map(episode, range(3)))


@pytest.mark.full
def test_airline_episodes_sent_turn_by_turn_compute_each_token_about_once(running, shared_data):
    check_turn_by_turn(running, (row["messages"] for row in read_rows(shared_data / "airline_episodes.jsonl")))


@pytest.mark.full
def test_serve_takes_one_teacher_by_the_name_that_was_typed(folders):
    with served("--teacher", folders["small"].name, "--dtype", "float32", cwd=folders["small"].parent) as (_, client):
        assert client.get("/v1/models").json()["data"][0]["id"] == folders["small"].name
        assert client.post("/generate", json=GENERATION | {"model": None}).status_code == 200
