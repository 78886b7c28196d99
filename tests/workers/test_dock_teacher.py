"""A teacher's log-probabilities as a column of the dock."""

import numpy as np
import pytest
import torch
import transformers

from mindspeed_reward.errors import ConfigError, RowError
from tests.tiny_models import chat_tokens, tiny_tokenizer
from tests.workers.in_process import WORKERS, scored_dock

COLUMN = "ref_log_prob"


@pytest.fixture(scope="module")
def rollouts(tiny):
    tokens = [chat_tokens(tiny(causal=True), "Why?", response) for response in ("Because.", "I do not know why.")]
    return [(ids[:12], ids[12:]) for ids in tokens]


def config_of(folder, **settings):
    teacher = {"type": "teacher", "model": str(folder), "dock_column": COLUMN} | settings
    return {"scorers": {"teacher": teacher, "brief": {"type": "length", "target": 5, "unit": "tokens"}}}


@pytest.mark.parametrize("worker", WORKERS)
def test_each_response_token_gets_the_log_probability_of_transformers(tiny, rollouts, worker):
    folder = tiny(causal=True)
    dock = scored_dock(worker, config_of(folder), tiny_tokenizer(), rollouts, more_columns=[COLUMN])
    teacher = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for (prompt, response), cell in zip(rollouts, dock.column(COLUMN), strict=True):
        with torch.no_grad():
            table = teacher(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        np.testing.assert_allclose(cell, table[range(len(response)), list(response)], atol=1e-4)


def test_a_row_that_the_teacher_fails_is_never_a_cell_of_zeros(tiny, rollouts):
    config = config_of(tiny(causal=True), max_length=14, on_error=0)
    with pytest.raises(RowError, match="no log-probabilities"):
        scored_dock("RuleReward", config, tiny_tokenizer(), rollouts, more_columns=[COLUMN])


@pytest.mark.parametrize(
    ("column", "rl", "cause"),
    [
        (COLUMN, {"use_integrated_worker": True}, "reference model would overwrite"),
        ("old_log_prob", {}, "has another use"),
    ],
)
def test_a_column_that_another_worker_writes_is_refused(tiny, rollouts, column, rl, cause):
    with pytest.raises(ConfigError, match=cause):
        scored_dock("RuleReward", config_of(tiny(causal=True), dock_column=column), tiny_tokenizer(), rollouts, rl=rl)
