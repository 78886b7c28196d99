"""The adapters that a trainer loads from a file, loaded as each trainer does."""

import importlib.util
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_reward.adapters import connecting
from mindspeed_reward.adapters.openrlhf_rows import samples_from_queries
from mindspeed_reward.errors import ConfigError, InputError, RowError

pytestmark = pytest.mark.usefixtures("configure")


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


@pytest.mark.parametrize(
    ("placeholder", "expanded"),
    [
        ("<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|>" + "<|image_pad|>" * 9 + "<|vision_end|>"),
        ("<start_of_image>", "\n\n<start_of_image>" + "<image_soft_token>" * 9 + "<end_of_image>\n\n"),
        ("<image>", "<fake_token_around_image><global-img>" + "<image>" * 9 + "<fake_token_around_image>"),
        ("[IMG]", "[IMG][IMG][IMG_BREAK][IMG][IMG][IMG_END]"),
    ],
)
def test_openrlhf_rows_with_images_are_scored_though_their_tokens_were_expanded(placeholder, expanded):
    prompt = "<|im_start|>user\n{0} and {0}How many?<|im_end|>\n<|im_start|>assistant\n"
    queries = [prompt.format(expanded) + ending for ending in ("2<|im_end|>", "3")]
    prompts = [prompt.format(placeholder)] * 2
    assert load("openrlhf").reward_func(queries, prompts, ["2", "2"])["rewards"] == [2, 0]
    samples = samples_from_queries(queries, prompts, None, {})
    assert [sample.finish_reason for sample in samples] == ["stop", "length"]
    # A model must not score a row whose image it cannot see.
    assert all(sample.templated is None and "image" in sample.context_error for sample in samples)
