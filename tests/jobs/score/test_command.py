import os
import pty
import statistics
import subprocess
import sys
from contextlib import suppress

import pytest

from mindspeed_reward.jobs.score import job as score_job
from mindspeed_reward.pipeline.runner import Runner
from tests.jobs.score.running import COMMAND, calls, read_lines, scattered_rows, score, start, write_config, write_rows


@pytest.fixture
def config(tmp_path):
    return write_config(tmp_path)


def test_advantages_come_from_whole_groups_that_lie_far_apart(tmp_path, config):
    rows = scattered_rows(1200, groups=100)
    result = score(write_rows(tmp_path / "in.jsonl", rows), "-c", config)
    lines = read_lines(result.stdout)
    assert (result.exit_code, [line["id"] for line in lines]) == (0, list(range(1200)))
    rewards = [len(row["response"]) / 7 for row in rows]
    for position, line in enumerate(lines):
        group = rewards[position % 100 :: 100]
        assert line["reward"] == rewards[position]
        expected = (rewards[position] - statistics.fmean(group)) / (statistics.stdev(group) + 1e-8)
        assert line["advantage"] == pytest.approx(expected, abs=1e-9)
    assert "Scored 1,200 responses in 100 groups: 1,200 ok, 0 failed" in result.stderr


def test_standard_input_a_failed_row_and_a_report(tmp_path, config):
    (tmp_path / "fail-1").touch()
    table = 'id,prompt,responses,number\na,p,"[""x"", ""xyz""]",0\nb,q,"[""y""]",1\n'
    result = score("-", "-c", config, "--report", tmp_path / "report.html", stdin=table)
    assert result.exit_code == 3
    assert [(line["id"], line["index"], line["status"], line["reward"]) for line in read_lines(result.stdout)] == [
        ("a", 0, "ok", 1 / 7),
        ("a", 1, "ok", 3 / 7),
        ("b", 0, "failed", None),
    ]
    assert "mine: failed on 1 response, such as row 'b'" in result.stderr
    assert "standard input" in (tmp_path / "report.html").read_text()


def test_a_bad_last_line_is_refused_before_any_scoring(tmp_path, config):
    source = write_rows(tmp_path / "in.jsonl", [*scattered_rows(600, 3), {"prompt": "p"}])
    result = score(source, "-c", config, "-o", tmp_path / "out.jsonl")
    assert result.exit_code == 2
    assert "in.jsonl, line 601: the row has no response" in result.stderr
    assert not calls(tmp_path)
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-o in.jsonl", "is the input"),
        ("-o link.jsonl", "is the input"),
        ("-o hard.jsonl", "is the input"),
        ("--report in.jsonl", "is the input"),
        ("-o config.yaml", "is the config"),
        ("-o same --report same", "are both"),
        ("-o missing/out.jsonl", "does not exist"),
        ("-o .", "is a folder"),
        ("-o out.xlsx", "cannot be written"),
        ("--resume", "need -o"),
        ("--tp 2", "Set `parallel: {tp: 2}`"),
        ("--model m", "--model cannot be used with -c"),
        ("--dtype half", "not one of auto, float32, bfloat16"),
    ],
)
def test_refusals_leave_the_input_alone(tmp_path, config, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    source = write_rows(tmp_path / "in.jsonl", scattered_rows(2, 1))
    before = source.read_bytes()
    os.symlink(source, "link.jsonl")
    os.link(source, "hard.jsonl")
    result = score(source, "-c", config, *arguments.split())
    assert (result.exit_code, source.read_bytes(), calls(tmp_path)) == (2, before, [])
    assert cause in result.stderr


def test_a_device_is_written_to_and_never_replaced(tmp_path, config):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    result = score(write_rows(tmp_path / "in.jsonl", scattered_rows(2, 1)), "-c", config, "-o", tmp_path / "pipe")
    lines = read_lines(os.read(reader, 10_000))
    os.close(reader)
    assert (result.exit_code, len(lines), (tmp_path / "pipe").is_fifo()) == (0, 2, True)


def test_group_size_limit(tmp_path, config, monkeypatch):
    monkeypatch.setattr(score_job, "MAX_GROUP_RESPONSES", 3)
    result = score(write_rows(tmp_path / "in.jsonl", scattered_rows(7, 2)), "-c", config)
    assert (result.exit_code, calls(tmp_path)) == (2, [])
    assert "the group of row 0 has 4 responses, and the limit is 3" in result.stderr


def test_an_input_that_changes_during_the_run_is_refused(tmp_path, config, monkeypatch):
    source = write_rows(tmp_path / "in.jsonl", scattered_rows(4, 2))

    def open_runner(*arguments, **options):
        write_rows(source, scattered_rows(3, 2))
        return Runner(*arguments, **options)

    monkeypatch.setattr(score_job, "Runner", open_runner)
    result = score(source, "-c", config)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "changed while it was scored" in result.stderr


def test_an_empty_input_gives_an_empty_output_and_a_warning(tmp_path, config):
    result = score("-", "-c", config, "-o", tmp_path / "out.jsonl", stdin="\n")
    assert (result.exit_code, (tmp_path / "out.jsonl").read_text()) == (0, "")
    assert "standard input has no rows" in result.stderr


def test_a_terminal_gets_a_table_in_which_text_stays_text(tmp_path, config):
    row = {"id": "[red]\x1b]0;", "prompt": "p", "response": "[/b] \x1b[2J\x9b\nz", "number": 0}
    screen, terminal = pty.openpty()
    command = [*COMMAND, write_rows(tmp_path / "in.jsonl", [row]), "-c", config]
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env={**os.environ, "COLUMNS": "100"})
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert process.wait() == 0
    header, line = shown.decode().partition("id  ")[2].splitlines()[:2]
    assert header.split() == ["index", "reward", "advantage", "response"]
    assert line.split() == [r"[red]\x1b]0;", "0", f"{12 / 7:.4f}", "0.0000", "[/b]", r"\x1b[2J\x9b", "z"]


def test_a_pipe_gets_only_utf8_results_and_rules_import_no_torch(tmp_path):
    (tmp_path / "loud.py").write_text("import os\ndef f(prompt, response):\n    os.system('echo noise')\n    return 1")
    (tmp_path / "c.yaml").write_text("scorers: {a: {type: python, function: 'loud.py:f', run_in: threads}}")
    source = write_rows(tmp_path / "in.jsonl", [{"id": "行", "prompt": "p", "response": "r"}])
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], source, "-c", tmp_path / "c.yaml"]
    result = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert [(line["id"], line["reward"]) for line in read_lines(result.stdout)] == [("行", 1)]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert {"noise", "typer"} <= imported
    assert not {"torch", "ray"} & imported


def test_a_reader_that_leaves_early_causes_no_traceback(tmp_path, config):
    process = start(write_rows(tmp_path / "in.jsonl", scattered_rows(9, 3)), "-c", config, stdout=subprocess.PIPE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 1)
