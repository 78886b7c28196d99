"""E2B's service is never contacted. A stand-in checks each call against the SDK's own signature, and runs it here."""

import asyncio
import inspect
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.runtime.sandbox import e2b as e2b_sandbox
from tests.scorers.scoring import pipeline, score_one

e2b = pytest.importorskip("e2b")

from e2b.sandbox_async.commands.command import Commands  # noqa: E402
from e2b.sandbox_async.filesystem.filesystem import Filesystem  # noqa: E402

CREATE = inspect.signature(e2b.AsyncSandbox.create)


class Machine:
    def __init__(self, options):
        self.options = options
        self.files = self.commands = self
        self.killed = False

    async def write_files(self, *arguments, **options):
        for entry in inspect.signature(Filesystem.write_files).bind(self, *arguments, **options).arguments["files"]:
            Path(entry["path"]).parent.mkdir(parents=True, exist_ok=True)
            Path(entry["path"]).write_bytes(entry["data"])

    async def run(self, *arguments, **options):
        call = inspect.signature(Commands.run).bind(self, *arguments, **options).arguments
        environment = {**call["envs"], "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_shell(call["cmd"], env=environment, **pipes)
        stdout, stderr = (stream.decode() for stream in await process.communicate())
        result = e2b.CommandExitException if process.returncode else e2b.CommandResult
        outcome = result(stdout=stdout, stderr=stderr, exit_code=process.returncode, error=None)
        if process.returncode:
            raise outcome
        return outcome

    async def kill(self):
        self.killed = True


@pytest.fixture
def service(monkeypatch, tmp_path):
    service = SimpleNamespace(machines=[], errors=[])

    async def create(**options):
        assert set(options) <= set(CREATE.parameters)
        if service.errors:
            raise service.errors.pop()
        service.machines.append(Machine(options))
        return service.machines[-1]

    monkeypatch.setattr(e2b.AsyncSandbox, "create", create)
    monkeypatch.setattr(e2b_sandbox, "_HOME", str(tmp_path / "program"))
    monkeypatch.setattr(e2b_sandbox, "_CODE", str(tmp_path / "sandbox"))
    monkeypatch.setattr(e2b_sandbox, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setenv("E2B_API_KEY", "not-a-key")
    return service


def test_each_row_gets_a_machine_with_no_network_that_is_then_removed(service):
    service.errors = [e2b.RateLimitException("slow down")]
    with pipeline("code", sandbox="e2b", e2b_template="mine") as rewards:
        results = [score_one(rewards, code, tests="assert x == 1") for code in ("x = 1", "x = 2", "exit()")]
    assert [result.reward for result in results] == [1, 0, 0]
    assert len(service.machines) == 3
    for machine in service.machines:
        assert machine.killed
        assert (machine.options["template"], machine.options["allow_internet_access"]) == ("mine", False)


@pytest.mark.parametrize("errors", [[e2b.AuthenticationException("bad key")], [e2b.SandboxException("down")] * 4])
def test_a_failing_service_is_a_failure_and_not_a_score(service, errors):
    service.errors = list(errors)
    with pipeline("code", sandbox="e2b") as rewards:
        result = score_one(rewards, "x = 1", tests="assert x == 1")
    assert result.reward is None
    assert str(errors[0]) in result.errors["it"]


def test_a_missing_key_is_refused(service, monkeypatch):
    monkeypatch.delenv("E2B_API_KEY")
    with pytest.raises(ConfigError, match="E2B_API_KEY"):
        pipeline("code", sandbox="e2b")


def test_a_machine_never_asks_to_live_longer_than_e2b_allows(service):
    with pipeline("code", sandbox="e2b", case_timeout=60) as rewards:
        assert score_one(rewards, "print(1)", tests=[{"input": "", "output": "1"}] * 70).reward == 1
    assert service.machines[0].options["timeout"] <= 3600
