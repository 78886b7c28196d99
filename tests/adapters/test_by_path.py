"""The adapters that a trainer loads from a file, loaded as each trainer does."""

import asyncio
import importlib.util
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.adapters import connecting
from mindspeed_reward.adapters.openrlhf_rows import samples_from_queries
from mindspeed_reward.errors import ConfigError, InputError, RankError, RowError
from mindspeed_reward.sample import Sample
from mindspeed_reward.sharing import Host
from mindspeed_reward.types import Score
from tests.adapters.senders import Base, beside_stand_ins
from tests.chat_templates import ids_of, tokenizer_for
from tests.scorers.held import HeldScorer, runner_of
from tests.scorers.scoring import eventually

REWARDS = """
def exact(prompt, response, answer, **columns):
    if response == "fail":
        raise ValueError("cannot check this")
    return None if response == "skip" else {"score": float(response == answer), f"saw_{response}": prompt}
"""


@pytest.fixture(autouse=True)
def configure(tmp_path, monkeypatch):
    def write(**settings):
        scorers = {
            "exact": {"type": "python", "function": "exact.py:exact", "run_in": "threads", "weight": 2},
            "chinese": {"type": "language_ratio", "when": {"data_source": ["zh"]}},
        }
        (tmp_path / "rewards.yaml").write_text(json.dumps({"scorers": scorers, **settings}))

    (tmp_path / "exact.py").write_text(REWARDS)
    monkeypatch.setenv("MINDSPEED_REWARD_CONFIG", str(tmp_path / "rewards.yaml"))
    write()
    yield write
    while connecting._connections:
        connecting._connections.popitem()[1].close()


@cache
def path_of(trainer):
    return subprocess.check_output([sys.executable, "-m", "mindspeed_reward.adapters", trainer], text=True).strip()


def load(trainer):
    """Outside any package and outside sys.modules."""
    spec = importlib.util.spec_from_file_location("reward_func", path_of(trainer))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_verl_gets_the_same_keys_for_every_row_and_all_the_extras():
    compute_score = load("verl").compute_score
    worked = {"question": "1+1?", "answer": "One and one make two."}
    right = compute_score(data_source="sums", solution_str="2", ground_truth="2", extra_info=worked)
    chat = [{"role": "user", "content": "几?"}]
    wrong = compute_score("zh", "三", "2", {"raw_prompt": np.array(chat)}, reward_router_address="unused")
    assert list(right) == list(wrong)
    numbers = ("score", "rewards/exact", "rewards/chinese", "applied/chinese")
    assert [[row[key] for key in numbers] for row in (right, wrong)] == [[2, 1, 0, 0], [1, 0, 1, 1]]
    assert json.loads(right["extras"])["exact"] == {"saw_2": "1+1?"}
    assert json.loads(wrong["extras"])["exact"] == {"saw_三": chat}


def test_verl_raises_for_a_failed_or_skipped_row():
    for response, cause in [("fail", "cannot check this"), ("skip", "on_skip")]:
        with pytest.raises(RowError, match=cause):
            load("verl").compute_score("sums", response, "2")


def test_on_skip_gives_a_skipped_row_its_number(configure):
    configure(on_skip=-1)
    assert load("verl").compute_score("sums", "skip", "2")["score"] == -1
    assert load("openrlhf").reward_func(["Q skip"], ["Q "], ["2"])["rewards"] == [-1]


def test_verl_never_lets_a_judge_score_without_the_prompt(configure):
    configure(scorers={"rated": {"type": "judge", "base_url": "http://127.0.0.1:1/v1", "model": "never-called"}})
    with pytest.raises(InputError, match="'rated' needs the prompt"):
        load("verl").compute_score("sums", "2", "2", {"index": 0})


def test_the_config_comes_from_the_variable_or_verls_reward_kwargs(monkeypatch, tmp_path):
    monkeypatch.delenv("MINDSPEED_REWARD_CONFIG")
    with pytest.raises(ConfigError, match="MINDSPEED_REWARD_CONFIG is not set"):
        load("verl").compute_score("sums", "2", "2")
    assert load("verl").compute_score("sums", "2", "2", config=str(tmp_path / "rewards.yaml"))["score"] == 2


def test_threads_and_repeated_loads_share_one_pipeline():
    functions = [load("openrlhf").reward_func for _ in range(2)]
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda n: functions[n % 2]([f"Q {n % 3}</s>"], ["Q "], ["0"]), range(60))
    assert [answer["rewards"] for answer in answers] == [[2], [0], [0]] * 20
    assert len(connecting._connections) == 1


def test_openrlhf_errors_are_logged_as_it_swallows_them(caplog):
    with pytest.raises(RowError):
        load("openrlhf").reward_func(["Q fail"], ["Q "], ["2"])
    assert "cannot check this" in caplog.text


def response_of(query, prompt):
    (sample,) = samples_from_queries([query], [prompt], [{"tests": "t"}], {})
    assert (sample.templated, sample.prompt, sample.columns["tests"]) == (query, prompt, "t")
    return sample.response


@pytest.mark.parametrize(
    ("query", "prompt"),
    [
        ("Say it, assistant\n 4<|im_end|>\n", "Say it, assistant\n"),
        ("Say it, assistant\n 4<｜end▁of▁sentence｜>", "Say it, assistant\n"),
        ("<s> Say it, assistant\n 4</s>", "<s>Say it , assistant\n"),
        ("Caf\xe9, assistant\n 4", "Cafe\u0301, assistant\n"),
        ("\ufffd it, assistant\n 4", "Say 这 it, assistant\n"),
    ],
)
def test_the_response_is_found_in_a_query_that_a_tokenizer_has_changed(query, prompt):
    assert response_of(query, prompt) == " 4"


@given(st.text("abc \n", max_size=40), st.integers(0, 40), st.text("xyz \n", max_size=20))
def test_the_response_is_found_after_a_prompt_cut_anywhere(question, cut, response):
    prompt = f"<user>{question}<assistant>\n"
    assert response_of(prompt[min(cut, len(question)) :] + response, prompt) == response


def test_ms_swift_finds_the_plug_in_by_its_bare_name(tmp_path):
    """A stand-in for its registry, and its way of importing: by name, with the file's folder first on the path."""
    (tmp_path / "swift").mkdir()
    (tmp_path / "swift" / "__init__.py").touch()
    (tmp_path / "swift" / "rewards.py").write_text("orms = {}\nclass ORM:\n    def __init__(self, args): pass")
    script = f"""
import importlib, pathlib, sys
from swift.rewards import orms
file = pathlib.Path({path_of("swift")!r})
sys.path.insert(0, str(file.parent))
importlib.import_module(file.stem)
answers = ["2", "3", "skip"]
messages = [[dict(role="user", content="1+1?"), dict(role="assistant", content=answer)] for answer in answers]
print(orms["mindspeed_reward"](args=None)(answers, messages=messages, solution=["2"] * 3, trainer_state=None))
print("torch" in sys.modules, "ray" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.splitlines() == ["[2.0, 0.0, None]", "False False"]


def held_stream(**settings):
    scorer = HeldScorer()
    return scorer, Host(runner_of(scorer, settings))


def test_a_pause_between_rows_puts_the_scorers_to_sleep(monkeypatch):
    monkeypatch.setattr("mindspeed_reward.sharing.host.IDLE_SECONDS", 0.05)
    scorer, rows = held_stream(sleep_between_steps=True)
    call = rows.submit([Sample(0, prompt="p", response="r")])
    assert not eventually(lambda: scorer.events[-2:] == ["score", "sleep"], 0.3)
    scorer.future(0).set_result(Score(1.0))
    assert call.result(10)[0].reward == 1
    assert eventually(lambda: scorer.events[-2:] == ["score", "sleep"])
    rows.close()


def test_a_broken_scorer_fails_the_call():
    scorer, rows = held_stream()
    call = rows.submit([Sample(0, prompt="p", response="r")])
    scorer.future(0).set_exception(RankError("rank 0 died"))
    assert isinstance(call.exception(10), RankError)
    rows.close()


def test_verls_text_of_several_turns_is_read_only_where_its_count_of_turns_agrees(configure):
    configure(scorers={"acc": {"type": "length", "target": 10, "unit": "characters", "weight": 2}})
    text, score = "ab\nuser\n<tool_response>\nlong result\n</tool_response>\nassistant\ncd", load("verl").compute_score
    answer = score("sums", text, "2", {"num_turns": 4})
    assert (answer["score"], answer["acc"]) == (1, 0.5)
    assert score("sums", text, "2", {"num_turns": 2})["score"] == 0  # the policy wrote all of it
    llamas = "abipython\n\nresultassistant\n\ncd"
    unread = [(text, {}), (text, {"num_turns": 6}), ("ab\nipython\nresult", {"num_turns": 4})]
    for solution, extra_info in (*unread, (llamas, {"num_turns": 4}), (llamas, {})):
        with pytest.raises(InputError, match="PromptRewardManager"):
            score("sums", solution, "2", extra_info)

    async def run_single(data_item, solution):
        """As verl's `dapo` manager, which has the count and does not pass it."""
        return await load("verl").acompute_score("sums", solution, "2", {})

    rollout = SimpleNamespace(non_tensor_batch={"__num_turns__": 4})
    assert asyncio.run(run_single(rollout, text))["score"] == 1
    with pytest.raises(InputError, match="PromptRewardManager"):
        asyncio.run(run_single(rollout, "a call, its result and an answer, in a template that leaves no trace"))


def test_a_result_inside_an_ms_swift_turn_is_not_the_policys(configure):
    configure(scorers={"right": {"type": "math"}, "brief": {"type": "length", "target": 100, "unit": "characters"}})
    with beside_stand_ins("swift", {"swift": {}, "swift.rewards": {"ORM": Base, "orms": {}}}) as swift:
        reward = swift.MindSpeedReward()
    reward._tokenizer = tokenizer = tokenizer_for("qwen2_5")

    def compute_rewards_per_func(*stretches):
        """As ms-swift's, which has the masks and does not pass them. Every second stretch is the scheduler's."""
        ids = [ids_of(tokenizer, stretch) for stretch in stretches]
        mask = [1 - place % 2 for place, stretch in enumerate(ids) for _ in stretch]
        samples = [SimpleNamespace(response_loss_mask=[mask])]
        chat = [{"role": "user", "content": "6 x 7?"}, {"role": "assistant", "content": "".join(stretches)}]
        columns = {"messages": [chat], "solution": ["42"], "response_token_ids": [[list(chain(*ids))]]}
        return reward([chat[-1]["content"] for _ in samples], **columns)[0]

    with closing(reward._connection):
        assert compute_rewards_per_func("Ask.", " Answer: 42", "Hmm.") == pytest.approx(len("Ask.\nHmm.") / 100)
        assert compute_rewards_per_func("Ask.", " Answer: 41", "42") == pytest.approx(1 + len("Ask.\n42") / 100)
        assert compute_rewards_per_func("42", "\n") == pytest.approx(1.03)
