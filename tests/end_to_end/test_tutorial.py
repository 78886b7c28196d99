"""Follows docs/tutorial.md: saves its configs, runs its commands, and looks for the lines that it shows."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mindspeed_reward.cli import app

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("policy", ["tiny", pytest.param("real", marks=[pytest.mark.full, pytest.mark.timeout(1800)])])
def test_the_tutorial_runs_as_written(policy, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name, config in re.findall(r"```yaml\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(config)

    statuses = []
    for command, shown in re.findall(r"^\$ (.+)\n((?:[^$`].*\n)*)", PAGE, re.MULTILINE):
        program, *arguments = shlex.split(command)
        if program == "python":
            smaller = ["--model", str(tiny(causal=True)), "--steps", "2"] if policy == "tiny" else []
            monkeypatch.setattr(sys, "argv", arguments + smaller)
            runpy.run_path(arguments[0], run_name="__main__")
            continue
        result = CliRunner().invoke(app, arguments)
        statuses.append(result.exit_code)
        printed = [line.split() for line in result.output.splitlines()]
        missing = [line for line in shown.splitlines() if line != "..." and line.split() not in printed]
        assert missing == [], result.output
    assert statuses == [0, 0, 0, 3, 0, 0]

    summary = json.loads(CliRunner().invoke(app, ["eval", "grpo-run/record", "--json"]).stdout)
    assert [step["step"] for step in summary["steps"]] == ([1, 2] if policy == "tiny" else list(range(1, 11)))
    assert "brief" in (tmp_path / "report.html").read_text(encoding="utf-8")
