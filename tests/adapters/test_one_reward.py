"""One rollout gets one reward, whoever sends it and whichever family wrote it."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from mindspeed_reward import Pipeline
from mindspeed_reward.adapters import connecting
from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.server.admission import Backlog
from mindspeed_reward.server.app import Service
from mindspeed_reward.sharing import Host
from tests.adapters import senders
from tests.adapters.senders import PROMPT, STORIES, case_of
from tests.chat_templates import FAMILIES, ids_of, policy_tokenizer, rendered
from tests.tiny_models import reference_scores, save_tiny_model
from tests.workers.in_process import WORKERS, scored_dock

SENDERS = {name.removeprefix("by_"): send for name, send in vars(senders).items() if name.startswith("by_")}
# The reward model has this family's template, whichever the policy has.
MODELS_FAMILY = "qwen3"
# These senders bring the prompt's tokens or text, and no list of tools.
WITHOUT_TOOLS = {"openrlhf", "slime", "roll", "score_route_as_tokens", "get_reward", "classify_text", "classify_ids"}
# These templates write tools in a notation of their own, or not at all, so a prompt does not give the schemas back.
HIDES_TOOLS = {"gpt_oss", "gemma4", "deepseek"}
# /classify has no gold answer, so every sender gets it from here.
RULES = """
from mindspeed_reward import Score, Scorer

class Seen(Scorer):
    def score(self, sample):
        said = sample.final_answer
        return Score(
            float(not said.cut_off and "{42}" in said.text),
            extras={
                "roles": [turn["role"] for turn in sample.response_messages],
                "calls": [call.name for call in sample.tool_calls],
                "finish_reason": sample.finish_reason,
            },
        )
"""


class Watched(Host):
    """A host that keeps the last reward."""

    last = None

    def submit(self, *arguments):
        call = super().submit(*arguments)
        self.last = call.result(120)[0]
        return call


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("reward_model"))
    policy_tokenizer(MODELS_FAMILY).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=FAMILIES)
def place(request, model, tmp_path_factory):
    """One family's pipeline, which every sender reaches. tests/sharing has the real transports."""
    folder = tmp_path_factory.mktemp(request.param)
    policy_tokenizer(request.param).save_pretrained(folder / "policy")
    (folder / "rules.py").write_text(RULES)
    scorers = {
        "helpful": {"type": "model", "model": str(model)},
        "brief": {"type": "length", "target": 100, "unit": "characters"},
        "right": {"type": "rules.py:Seen"},
    }
    (path := folder / "rewards.yaml").write_text(json.dumps({"scorers": scorers, "policy": "policy"}))
    with Pipeline({"scorers": scorers | {"right": {"type": f"{folder}/rules.py:Seen"}}}) as pipeline:
        wanted = dict(zip(STORIES, pipeline.score(case_of(request.param, story).row for story in STORIES), strict=True))
    with (
        closing(Watched(Runner(load_config(path)))) as host,
        closing(Service(Backlog(1, 100, 1), None)) as service,
        TestClient(service.app()) as client,
    ):
        service.open(host)

        def post(route, body):
            answer = client.post(route, json=body)
            assert answer.status_code == 200, answer.text
            return answer.json()

        yield SimpleNamespace(
            family=request.param, path=path, policy=folder / "policy", model=model, host=host, post=post, wanted=wanted
        )


def test_score_itself_gives_the_rewards_computed_by_hand(place):
    tokenizer = policy_tokenizer(MODELS_FAMILY)
    for story, (turns, tools, right) in STORIES.items():
        assert place.wanted[story].scores["right"] == right
        if story != "cut off":
            (helpful,) = reference_scores(
                place.model, [ids_of(tokenizer, rendered(tokenizer, PROMPT + turns, tools=tools))]
            )
            assert place.wanted[story].scores["helpful"] == pytest.approx(helpful[0], abs=1e-4)


@pytest.mark.parametrize("sender", SENDERS)
def test_every_sender_gets_the_reward_of_score(place, monkeypatch, sender):
    monkeypatch.setenv("MINDSPEED_REWARD_CONFIG", str(place.path))
    monkeypatch.setattr(connecting, "_connections", {})
    monkeypatch.setattr("mindspeed_reward.sharing.connection._open_host", lambda *_: place.host)
    monkeypatch.setattr("mindspeed_reward.sharing.connection.needs_sharing", lambda *_: False)
    for story, wanted in place.wanted.items():
        case = case_of(place.family, story)
        number = SENDERS[sender](case, place)
        reward = place.host.last
        assert number == pytest.approx(reward.reward, abs=1e-6)
        assert_same_scores(reward.scores, wanted, case, has_tools=sender not in WITHOUT_TOOLS)
        seen = reward.extras["right"]
        assert (seen["roles"], seen["calls"]) == (wanted.extras["right"]["roles"], wanted.extras["right"]["calls"])
        assert seen["finish_reason"] == (None if sender.startswith("classify") else case.finish_reason), story


@pytest.mark.parametrize("worker", WORKERS)
def test_a_dock_gets_the_reward_of_score(place, worker):
    cases = [case_of(place.family, story) for story in STORIES]
    rollouts = [case.played[:3] for case in cases]
    tokenizer, options = cases[0].tokenizer, {"rl": {"multi_turn_enable": True}}
    dock = scored_dock(worker, place.path, tokenizer, rollouts, {"tool_call_num": [[0]] * len(cases)}, **options)
    for row, (case, wanted) in enumerate(zip(cases, place.wanted.values(), strict=True)):
        scores = {name: dock.metrics[f"{name}_rewards/mean"][row] for name in wanted.scores}
        assert_same_scores(scores, wanted, case, has_tools=False)
        assert dock.rewards()[row] == pytest.approx(sum(scores.values()), abs=1e-5)


def assert_same_scores(scores, wanted, case, has_tools):
    compared = dict(wanted.scores)
    if case.tools and not has_tools and case.family in HIDES_TOOLS:
        del compared["helpful"]
    assert {name: scores[name] for name in compared} == pytest.approx(compared, abs=1e-4), case.turns
