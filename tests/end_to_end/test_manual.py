"""Runs the manual's configs, commands and programs. CONTRIBUTING.md says how a page marks its blocks."""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from typer.testing import CliRunner

from mindspeed_reward.cli import app
from mindspeed_reward.pipeline.config import load_config

ROOT = Path(__file__).resolve().parents[2]
# The tutorial trains a policy, and has a test of its own.
PAGES = [ROOT / "README.md", *sorted(page for page in (ROOT / "docs").rglob("*.md") if page.stem != "tutorial")]
BLOCK = re.compile(r"((?:^ *<!--.*-->\n+)*)^( *)```(\w*)\n((?s:.*?))^\2```\n*", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    marks: dict
    span: tuple

    @property
    def file(self):
        named = re.match(r"# ([\w./-]+\.(?:yaml|py))\n", self.text)
        return self.marks.get("file") or (named and named[1])


def blocks_of(page):
    return [
        Block(found[3], textwrap.dedent(found[4]), dict(re.findall(r"<!-- (\w+): (.*?) -->", found[1])), found.span())
        for found in BLOCK.finditer(page.read_text(encoding="utf-8"))
    ]


def run_command(command):
    """The exit status and the output. Our own command runs in this process, which has already imported torch."""
    program, *arguments = shlex.split(command, comments=True)
    if program in ("mindspeed-reward", "scripts/run.sh") and not {"|", ">", "&&", ";", "<"} & set(arguments):
        result = CliRunner().invoke(app, arguments)
        return result.exit_code, f"{result.output}\n{result.exception!r}"
    result = subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_page_runs_as_written(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for folder in ("examples", "configs"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    blocks, names = blocks_of(page), {"__name__": "__main__"}
    for block in blocks:
        if block.file:
            Path(block.file).write_text(block.text, encoding="utf-8")

    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        if block.file:  # a page may give a file again, with a change
            Path(block.file).write_text(block.text, encoding="utf-8")
        if "needs" in block.marks:
            continue
        if block.language == "yaml" and "scorers" in yaml.safe_load(block.text):
            assert load_config(yaml.safe_load(block.text)).scorers
        elif block.language == "console":
            for command in re.findall(r"^\$ ((?:.*\\\n)*.*)", block.text, re.MULTILINE):
                status, output = run_command(command.replace("\\\n", " "))
                assert status == int(block.marks.get("exit", 0)), f"{command}\n{output}"
        elif block.language == "python" and not block.file:
            capsys.readouterr()
            exec(compile(block.text, str(page), "exec"), names)
            if following and following.language == "text" and following.span[0] == block.span[1]:
                assert capsys.readouterr().out.split() == following.text.split()
