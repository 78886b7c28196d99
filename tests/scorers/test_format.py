import pytest

from mindspeed_reward.errors import ConfigError
from tests.scorers.scoring import pipeline, score_one

GOOD = "<think>a\nb</think>\n<answer>4</answer>"
OPENED = GOOD.removeprefix("<think>")


@pytest.mark.parametrize(
    ("style", "response", "expected"),
    [
        ("think_answer", GOOD, 1),
        ("think_answer", f"\n{GOOD}\n", 1),
        ("think_answer", f"Sure. {GOOD}", 0),
        ("think_answer", f"{GOOD} Done.", 0),
        ("think_answer", GOOD * 2, 0),
        ("think_answer", "<think>a</think> so <answer>4</answer>", 0),
        ("think_answer", "<think>a<answer></think>4</answer>", 0),
        ("think_answer", OPENED, 0),
        ("think_answer", "", 0),
        ("think", "<think>a</think> 4", 1),
        ("think", "<think>a</think> ", 0),
        ("think", "<think>a", 0),
        ("think", "<think>a</think><|im_end|>", 0),
        ("think", [{"role": "assistant", "reasoning_content": "a", "content": "4"}], 1),
        ("think", [{"role": "assistant", "reasoning_content": "a", "content": ""}], 0),
        ("think_answer", [{"role": "assistant", "reasoning_content": "a", "content": "<answer>4</answer>"}], 1),
        ("think_answer", f"{GOOD}<|im_end|>", 1),
        ("boxed", r"<think>perhaps \boxed{4}, but", 0),
        ("boxed", r"so \boxed{\frac{1}{2}}", 1),
        ("boxed", r"so \boxed{\frac{1}{2}", 0),
        ("boxed", r"so \boxed{}", 0),
        ("boxed", r"<think>\boxed{4}</think>No idea", 0),
    ],
)
def test_styles(style, response, expected):
    with pipeline("format", style=style) as rewards:
        assert score_one(rewards, response).reward == expected


@pytest.mark.parametrize(
    ("prompt", "response", "expected"),
    [
        ("Assistant: <think>", OPENED, 1),
        ("Assistant: <think>\n", OPENED, 1),
        ("Assistant: <think>", GOOD, 0),
        ([{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>"}], OPENED, 1),
        ([{"role": "user", "content": "Begin with <think>"}], GOOD, 1),
        ("Use <think> tags.", OPENED, 0),
    ],
)
def test_a_prompt_that_ends_with_think_is_judged_with_the_response(prompt, response, expected):
    with pipeline("format") as rewards:
        assert score_one(rewards, response, prompt=prompt).reward == expected


def test_a_template_can_open_the_tag():
    with pipeline("format", template_opens_think=True) as rewards:
        assert [score_one(rewards, response).reward for response in (OPENED, GOOD)] == [1, 0]


def test_a_pattern_is_searched_for_and_cannot_run_away():
    with pipeline("format", pattern=r"^<think>.*</think>|^(a+)+$", timeout=1) as rewards:
        rows = [{"prompt": "<think>", "response": OPENED}]
        rows += [{"prompt": "p", "response": response} for response in ("a" * 60 + "b", "aa", "b")]
        results = rewards.score(rows)
    assert [result.reward for result in results] == [1, None, 1, 0]
    assert "timed out" in results[1].errors["it"]


@pytest.mark.parametrize("settings", [{"pattern": "(a"}, {"pattern": "a", "style": "boxed"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ConfigError, match="pattern"):
        pipeline("format", **settings)


@pytest.mark.parametrize("layout", ["<think>{}</think>{}", "<think>\n{}\n</think>\n{}", "<think> {} </think> {}"])
def test_a_pattern_gives_split_thinking_the_score_of_its_raw_text(layout):
    with pipeline("format", pattern="^" + layout.format(".*?", "<answer>.*?</answer>") + "$") as rewards:
        for answer, expected in (("<answer>4</answer>", 1), ("4", 0)):
            split = [{"role": "assistant", "reasoning_content": "a", "content": answer}]
            responses = (layout.format("a", answer), split, f"[THINK]a[/THINK]{answer}</s>")
            assert [score_one(rewards, response).reward for response in responses] == [expected] * 3
