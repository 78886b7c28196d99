"""Agents' episodes through `score` and `Pipeline`, with transformers and TRL's real chat templates as the reference."""

import json
import subprocess
import sys
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from mindspeed_reward import Pipeline
from tests.episodes import TOOLS, assistant, calling, data_url, looking_at, result, user
from tests.jobs.score.running import read_lines, score, write_rows
from tests.tiny_models import chat_tokens, reference_scores, save_tiny_model

EPISODE = [user("Add them."), calling("add", terms=[2, 3]), result("5"), assistant("It is \\boxed{5}.")]


def template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def model_of(folder, **settings):
    return Pipeline.from_config({"scorers": {"model": {"type": "model", "model": str(folder), **settings}}})


def tokens_of(tokenizer, messages, tools):
    """As transformers' guide to tools asks: arguments as objects."""
    messages = deepcopy(messages)
    for call in (call["function"] for message in messages for call in message.get("tool_calls") or ()):
        call["arguments"] = json.loads(text) if isinstance(text := call["arguments"], str) else text
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.fixture(scope="module")
def airline(shared_data):
    """The episodes, and a tokenizer with about the tokens to a word that a real one has."""
    text = (shared_data / "airline_episodes.jsonl").read_text(encoding="utf-8")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, special_tokens=["<pad>", "<bos>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(text.splitlines(), trainer)
    return read_lines(text), transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<bos>")


@pytest.mark.parametrize("every", [13, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1"])
def test_airline_episodes_match_transformers_and_share_their_system_prompt(airline, tmp_path, name, every):
    rows, tokenizer = airline[0][every // 3 :: every], airline[1]
    size = {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 3000, "max_position_embeddings": 32768}
    folder = save_tiny_model(tmp_path / "model", "qwen3", **size)
    tokenizer.chat_template = template(name)
    tokenizer.save_pretrained(folder)
    outcome = score(write_rows(tmp_path / "in.jsonl", rows), "--model", folder)
    assert outcome.exit_code == 0, outcome.stderr

    ends = [max(at for at, turn in enumerate(row["messages"]) if turn["role"] == "assistant") + 1 for row in rows]
    sequences = [tokens_of(tokenizer, row["messages"][:end], row["tools"]) for row, end in zip(rows, ends, strict=True)]
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        expected = [reference(torch.tensor([tokens])).logits.item() for tokens in sequences]
    assert [line["reward"] for line in read_lines(outcome.stdout)] == pytest.approx(expected, abs=1e-4)

    shared = next(at for at, column in enumerate(zip(*sequences, strict=False)) if len(set(column)) > 1)
    computed = int(outcome.stderr.partition("computed ")[2].split()[0].replace(",", ""))
    assert shared > 2000
    assert computed <= sum(map(len, sequences)) - shared * (len(rows) - 1)


def test_a_template_that_needs_arguments_as_text_gets_them(tiny):
    joining = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}{{ '(' + c.function.arguments }}"
    folder = tiny(chat_template=joining + "{% endfor %}{% endfor %}")
    spelt = [EPISODE[0], deepcopy(EPISODE[1]), *EPISODE[2:]]
    spelt[1]["tool_calls"][0]["function"]["arguments"] = '{"terms": [2, 3]}'
    with model_of(folder) as rewards:
        (reward,) = rewards.score([{"messages": EPISODE}])
    assert reward.reward == pytest.approx(reference_scores(folder, [chat_tokens(folder, [], spelt)])[0, 0], abs=1e-4)


def test_a_model_fails_what_it_cannot_see_and_rules_go_on(tiny):
    rows = [
        {"prompt": looking_at(data_url("red")), "response": "3"},
        {"prompt": "How many?", "response": "3", "images": [data_url("red")]},
        {"prompt": [user([{"type": "video", "video": "a.mp4"}])], "response": "3"},
        {"prompt": "How many?", "response": "3", "tools": ["search"]},
        {"prompt": "How many?", "response": "3", "tools": TOOLS, "images": [], "image": "python:3.11"},
    ]
    scorers = {"model": {"type": "model", "model": str(tiny())}, "correct": {"type": "math"}}
    with Pipeline.from_config({"scorers": scorers}) as rewards:
        results = rewards.score(row | {"answer": 3} for row in rows)
    assert [reward.scores["correct"] for reward in results] == [1] * 5
    assert [reward.status for reward in results] == ["failed"] * 4 + ["ok"]
    for reward, cause in zip(results, ["image", "image", "video", "`tools`"], strict=False):
        assert cause in reward.errors["model"]


@pytest.fixture(scope="module")
def every_reader(tiny):
    scorers = {
        "model": {"type": "model", "model": str(tiny(chat_template=template("qwen3"), max_position_embeddings=8192))},
        "correct": {"type": "math"},
        "layout": {"type": "format", "style": "think"},
        "length": {"type": "length", "target": 300, "unit": "characters"},
        "answer": {"type": "length", "target": 30, "strip_think": True},
        "repeats": {"type": "repetition", "n": 2},
        "latin": {"type": "language_ratio", "script": "latin"},
    }
    with Pipeline.from_config({"scorers": scorers}) as rewards:
        yield rewards


WORDS = st.lists(st.sampled_from(["so", "add", "好", "5", "\\boxed{5}", '"a"']), min_size=1, max_size=6).map(" ".join)
SPELLINGS = st.fixed_dictionaries(
    {
        "thinking": st.sampled_from(["inline", "reasoning_content", "reasoning", "part"]),
        "calls": st.sampled_from(["object", "text", "flat", "function_call"]),
        "form": st.sampled_from(["messages", "apart", "completions", "json", "pair"]),
        "padded": st.booleans(),
        "parts": st.booleans(),
    }
)
PLAIN = {"thinking": "reasoning_content", "calls": "object", "form": "messages", "padded": False, "parts": False}


def spell(turns, how):
    """`turns` are (thinking, text, the query of a search or None)."""
    response = []
    for thinking, text, query in turns:
        turn = assistant([{"type": "text", "text": text}] if how["parts"] else text)
        if how["thinking"] == "inline":
            turn["content"] = f"<think>\n{thinking}\n</think>\n\n{text}"
        elif how["thinking"] == "part":
            turn["content"] = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": text}]
        else:
            turn[how["thinking"]] = thinking
        response.append(turn)
        if query is not None:
            (call,) = calling("search", how["calls"] != "object", query=query)["tool_calls"]
            if how["calls"] == "function_call":
                turn["function_call"] = call["function"]
            else:
                turn["tool_calls"] = [call["function"] if how["calls"] == "flat" else call]
            response.append(result("Nothing found. " * 3))
    prompt = [user([{"type": "text", "text": "Add them."}] if how["parts"] else "Add them.")]
    if how["padded"]:
        prompt, response = ([{"tool_calls": None, "name": None} | turn for turn in part] for part in (prompt, response))
    forms = {
        "messages": {"messages": prompt + response},
        "apart": {"prompt": "Add them.", "response": response},
        "completions": {"messages": [*prompt, assistant("A reference.")], "completions": [response]},
        "json": {"messages": json.dumps(prompt + response), "tools": json.dumps(TOOLS)},
        "pair": {"chosen": prompt + response, "rejected": [*prompt, assistant("No.")]},
    }
    return {"tools": TOOLS, "answer": 5} | forms[how["form"]]


@settings(max_examples=60)
@given(st.lists(st.tuples(WORDS, WORDS, WORDS), max_size=2), WORDS, WORDS, SPELLINGS)
def test_every_spelling_of_an_episode_gets_the_same_scores_and_group(every_reader, searches, thinking, text, how):
    turns = [*searches, (thinking, text, None)]
    lone = {"prompt": "Add them.", "response": "", "tools": TOOLS, "answer": 5}
    plain, _, spelt, *_ = every_reader.score([spell(turns, PLAIN), lone, spell(turns, how)])
    assert (plain.status, plain.scores["layout"]) == ("ok", 1)
    assert spelt.scores == pytest.approx(plain.scores, abs=1e-4)
    assert spelt.advantage == pytest.approx(plain.advantage, abs=1e-2)


HUGE = """
import resource, sys
from mindspeed_reward import Pipeline

row = {"prompt": "p", "response": "word " * 4_000_000 + "the end"}
scorers = {how: {"type": "model", "model": sys.argv[1], "overlong": how, "max_length": 64} for how in sys.argv[2:]}
with Pipeline.from_config({"scorers": scorers}) as rewards:
    ending = rewards.score([row | {"response": row["response"][-1000:]}])[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (huge,) = rewards.score([row])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak, huge.scores == ending.scores, huge.errors["fail"])
"""


@pytest.mark.parametrize("ways", [["fail"], pytest.param(["fail", "truncate"], marks=pytest.mark.full)])
def test_a_20_mb_response_is_refused_or_cut_in_bounded_memory(tiny, ways):
    output = subprocess.check_output([sys.executable, "-c", HUGE, tiny(), *ways], text=True)
    kilobytes, same_ending, error = output.split(maxsplit=2)
    assert int(kilobytes) < 400_000
    assert same_ending == "True"
    assert "longer than the limit of 64" in error
