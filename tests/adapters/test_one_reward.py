"""One rollout gets one reward, whoever sends it."""

import json
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from mindspeed_reward import Pipeline
from mindspeed_reward.adapters import connecting, trl_reward
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.server.admission import Backlog
from mindspeed_reward.server.app import Service
from mindspeed_reward.sharing import Host
from tests.adapters import senders
from tests.adapters.senders import CASES, FAMILY
from tests.chat_templates import ids_of, tokenizer_for
from tests.tiny_models import reference_scores, save_tiny_model

SENDERS = {name.removeprefix("by_"): send for name, send in vars(senders).items() if name.startswith("by_")}
RULES = """
def right(response, answer, **columns):
    return float((response if isinstance(response, str) else response[-1]["content"]).endswith(answer))
"""


def has_no_turns(sender, case):
    """/classify has no gold answer, and OpenRLHF's reward call is for one turn. Only the model is compared there."""
    return sender.startswith("classify") or (case == "tools" and sender in ("openrlhf", "get_reward"))


def save_configs(folder):
    model = save_tiny_model(folder / "model")
    tokenizer_for(FAMILY).save_pretrained(model)
    (folder / "rules.py").write_text(RULES)
    helpful = {"helpful": {"type": "model", "model": str(model)}}
    rules = {
        "brief": {"type": "length", "target": 100, "unit": "characters"},
        "right": {"type": "python", "function": "rules.py:right", "run_in": "threads"},
    }
    for name, scorers in (("all", helpful | rules), ("model", helpful)):
        (folder / f"{name}.yaml").write_text(json.dumps({"scorers": scorers}))
    return model


@contextmanager
def opened(path, model):
    with (
        Pipeline(path) as pipeline,
        closing(Host(Runner(load_config(path)))) as rows,
        closing(Service(Backlog(1, 100), None)) as service,
        closing(trl_reward(path)) as trl,
        TestClient(service.app()) as client,
    ):
        service.stream = rows
        yield SimpleNamespace(
            path=path,
            model=model,
            rows=rows,
            trl=trl,
            post=lambda route, body: client.post(route, json=body).raise_for_status().json(),
            wanted={name: pipeline.score([case.row])[0] for name, case in CASES.items()},
        )


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    model = save_configs(folder := tmp_path_factory.mktemp("one_reward"))
    with opened(folder / "all.yaml", model) as everything, opened(folder / "model.yaml", model) as model_alone:
        yield everything, model_alone


def test_score_itself_gives_the_rewards_computed_by_hand(places):
    place = places[0]
    tokens = [ids_of(tokenizer_for(FAMILY), case.whole_text) for case in CASES.values()]
    lengths = [len("It is 42"), len("Let me see, six ti"), len('Looking.\n{"q": "six"}\nSo 42')]
    by_hand = reference_scores(place.model, tokens)[:, 0] + [length / 100 for length in lengths] + [1, 0, 1]
    assert [reward.reward for reward in place.wanted.values()] == pytest.approx(by_hand.tolist(), abs=1e-4)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("sender", SENDERS)
def test_every_adapter_and_route_gives_the_reward_of_score(places, monkeypatch, sender, case):
    place = places[has_no_turns(sender, case)]
    monkeypatch.setenv("MINDSPEED_REWARD_CONFIG", str(place.path))
    monkeypatch.setattr(connecting, "_connections", {})
    monkeypatch.setattr(connecting, "connect", lambda *_: place.rows)  # test_sharing.py has the real ones
    assert SENDERS[sender](CASES[case], place) == pytest.approx(place.wanted[case].reward, abs=1e-4)
