"""The expected values are those of MindSpeed-RL's functions of the same names."""

import contextlib

import pytest

from mindspeed_reward.errors import ConfigError, RowError
from mindspeed_reward.pipeline.numbers import require_number
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.sample import Sample
from mindspeed_reward.workers import verifiers as module
from mindspeed_reward.workers.verifiers import verifier_config

NAMES = "acc acc_for_ppo math_17k_acc base_acc math_verify_reward format strict_format retool_reward acc_for_dapo step"
LAID_OUT = "<think>t</think>\n<answer>\\boxed{0.5}</answer>"


class Verifiers(Runner):
    def __init__(self, names):
        super().__init__(verifier_config(dict.fromkeys(names, 1)))

    def score(self, samples):
        rewards = super().score(samples)
        for reward in rewards:
            require_number(reward, None)
        return {name: [reward.scores[name] for reward in rewards] for name in self.config.scorers}


def sample(response, labels="0.5", prompt="p", **columns):
    return Sample(id=0, prompt=prompt, response=response, columns={"labels": labels, **columns})


@pytest.fixture(scope="module")
def verifiers():
    with contextlib.closing(Verifiers(NAMES.split())) as opened:
        yield opened


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (LAID_OUT, [1, 1, 1, 1, 1, 1, 1, 1, -1, 0]),
        (LAID_OUT.replace("0.5", r"\frac{1}{2}"), [1, 1, 1, 1, 1, 1, 1, -1, -1, 0]),
        (LAID_OUT.replace("0.5", "3"), [-0.5, 0, 0, 0, 0, 1, 1, -1, -1, 0]),
        (LAID_OUT + "\nBye", [1, 1, 1, 0, 0, 1, -0.5, 1, -1, 0]),
        (LAID_OUT.replace("\n", " so "), [1, 1, 1, 1, 1, 0, 1, 1, -1, 0]),
        (LAID_OUT.replace("t<", "\\boxed{1}<"), [1, 1, 1, 1, 1, 1, -0.5, 1, -1, 0]),
        ("\\boxed{0.5}" + " " * 100, [1, 1, 1, 0, 0, 0, -0.5, -1, -1, 0]),
        ("Step 1: halve.\nAnswer: $0.5$ meters", [-1, 0, 0, 0, 0, 0, -0.5, -1, 1, 1 / 3]),
        ("Answer: 0.5\n" + "." * 300, [-1, 0, 0, 0, 0, 0, -0.5, -1, -1, 0]),
        ("1. First, a\n- b\n* c\n2. d", [-1, 0, 0, 0, 0, 0, -0.5, -1, -1, 1]),
        ("", [-1, 0, 0, 0, 0, 0, -0.5, -1, -1, 0]),
    ],
)
def test_all_ten(verifiers, response, expected):
    assert verifiers.score([sample(response)]) == {
        name: [value] for name, value in zip(NAMES.split(), expected, strict=True)
    }


def test_a_miss_gains_from_tool_calls_up_to_zero(verifiers):
    samples = [sample("no", tool_call_num=3), sample("no", tool_call_num=30), sample(LAID_OUT, tool_call_num=3)]
    assert verifiers.score(samples)["retool_reward"] == pytest.approx([-0.7, 0, 1])


def test_the_prompts_think_tag_counts(verifiers):
    scores = verifiers.score([sample(LAID_OUT.removeprefix("<think>"), prompt="Assistant: <think>")])
    assert scores["format"] == scores["strict_format"] == scores["base_acc"] == [1]


def test_a_time_out_is_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(module, "_MATH_SETTINGS", module._MATH_SETTINGS.model_copy(update={"timeout": 0.5}))
    with contextlib.closing(Verifiers(["acc"])) as verifiers:
        assert verifiers.score([sample(r"\boxed{9^{9^{9^{9}}}}"), sample(r"\boxed{3}")]) == {"acc": [-0.5, -0.5]}


def test_a_misspelt_name_is_an_error():
    with pytest.raises(ConfigError, match="Did you mean 'base_acc'"):
        Verifiers(["format", "base_ac"])


@pytest.mark.parametrize("name", ["acc", "acc_for_dapo", "retool_reward"])
def test_a_row_with_no_label_raises(name):
    with contextlib.closing(Verifiers([name])) as verifiers, pytest.raises(RowError, match="labels"):
        verifiers.score([sample(LAID_OUT, labels="")])


def test_a_label_that_cannot_be_read_warns_and_does_not_end_the_run(verifiers, caplog):
    samples = [sample(response, labels="2 +* 3") for response in (r"\boxed{2 +* 3}", r"\boxed{5}", "5")]
    assert verifiers.score(samples)["acc"] == [1, -0.5, -1]
    assert "'2 +* 3' cannot be read" in caplog.text
