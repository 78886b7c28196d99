"""What reaches a server, and what may not."""

import pytest

from mindspeed_reward.pipeline.config import load_config
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.sample import Sample
from tests.episodes import TOOLS, assistant, calling, looking_at, png, result, user
from tests.scorers.scoring import pipeline
from tests.server.conftest import served

ECHO = """
from mindspeed_reward import Score, Scorer

class Echo(Scorer):
    def score(self, sample):
        seen = {name: getattr(sample, name) for name in ("templated", "tools", "after", "last_turn")}
        return Score(len(sample.response_text), extras=seen | {"images": [image.digest for image in sample.images]})
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    (folder / "echo.py").write_text(ECHO)
    (folder / "config.yaml").write_text("scorers: {echo: {type: 'echo.py:Echo', normalize: group}}")
    with served("-c", folder / "config.yaml", "--max-queue", "8") as (running, client):
        yield f"http://127.0.0.1:{running.port}", client


def test_remote_sends_all_of_a_sample(server, tmp_path):
    (tmp_path / "red.png").write_bytes(png("red"))
    messages = [*looking_at(tmp_path / "red.png"), calling("search"), result("None."), assistant("a"), user("Bye.")]
    (episode,) = samples_from_row({"messages": messages, "tools": TOOLS}, 0)
    templated = Sample(1, prompt="U:p", response="r", templated="U:p A:r", opening="<think>")
    runner = Runner(load_config({"scorers": {"far": {"type": "remote", "url": server[0]}}}))
    first, second = (reward.extras["far"]["extras"]["echo"] for reward in runner.score([episode, templated]))
    runner.close()
    assert (first["tools"], first["after"], first["images"]) == (TOOLS, [user("Bye.")], [episode.images[0].digest])
    assert (second["templated"], second["last_turn"]) == ("U:p A:r", "<think>r")


def test_a_server_normalises_whole_groups_and_refuses_parts(server):
    with pipeline("remote", url=server[0], batch_size=2) as rewards:
        results = rewards.score([{"prompt": "p", "responses": ["a", "aa", "aaa"]}])
        assert [reward.reward for reward in results] == pytest.approx([-1, 0, 1])
        refused = rewards.score([{"prompt": "p", "responses": ["a"] * 9}])
        refused.append(rewards.submit({"prompt": "p", "response": "a"}).result())
    assert all("only a part of each group" in reward.errors["it"] for reward in refused)


@pytest.mark.parametrize("named", [{"prompt": looking_at("red.png")}, {"images": [{"path": "file:///red.png"}]}])
def test_a_request_cannot_name_an_images_file(server, named):
    answer = server[1].post("/v1/score", json={"rows": [{"prompt": "p", "response": "r"} | named]})
    assert answer.status_code == 400
    assert "cannot name a file" in answer.json()["error"]
