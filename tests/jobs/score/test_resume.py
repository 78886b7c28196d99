"""KILLS=20 in the environment makes each of the two kill tests kill twenty times."""

import errno
import os
import random
import resource
import shutil
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from mindspeed_reward.jobs.score.resume import ResumeState
from tests.jobs.score.running import (
    calls,
    is_running,
    read_lines,
    scattered_rows,
    score,
    start,
    wait_for,
    write_config,
    write_rows,
)

SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)


class Job:
    def __init__(self, folder, rows, **config):
        self.folder, self.count = folder, len(rows)
        self.source = write_rows(folder / "in.jsonl", rows)
        self.config = write_config(folder, **config)
        self.output, self.state = folder / "out" / "rewards.jsonl", folder / "out" / "rewards.jsonl.resume"
        self.output.parent.mkdir()
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.arguments = [self.source, "-c", self.config, "-o", self.output]

    def score(self, *flags):
        return score(*self.arguments, *flags)

    def start(self, *flags, **options):
        environment = {**os.environ, "TMPDIR": str(self.scratch), "SQLITE_TMPDIR": str(self.scratch)}
        return start(*self.arguments, *flags, env=environment, start_new_session=True, **options)

    def clean_output(self):
        assert self.score().exit_code == 0
        content = self.output.read_bytes()
        self.output.unlink()
        (self.folder / "calls").unlink()
        return content

    def kill(self, number, after_calls):
        """Resume, and send a signal once that many rows have been started. Gives the rows that the run started."""
        before = len(calls(self.folder))
        process = self.start("--resume")
        try:
            wait_for(lambda: len(calls(self.folder)) >= before + after_calls or process.poll() is not None, 200)
            children = []
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                children = psutil.Process(process.pid).children(recursive=True)
                # A terminal sends Ctrl-C to the whole foreground group.
                (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            process.wait(60)
            wait_for(lambda: not any(map(is_running, children)), 10)
            assert "Traceback" not in process.stderr.read()
            assert process.returncode in (0, 1, -number)
        finally:
            process.kill()
            process.wait()
            process.stderr.close()
        return calls(self.folder)[before:]


def kill_and_resume(job, kills, seed):
    """Kills at seeded moments, then finishes. No kill costs more than 512 rows."""
    moments, seen = random.Random(seed), set()
    for kill in range(kills + 1):
        if kill < kills:
            started = job.kill(SIGNALS[kill % len(SIGNALS)], after_calls=moments.randint(1, 700))
            assert not job.output.exists(), "the input is too short for this many kills"
        else:
            before = len(calls(job.folder))
            process = job.start("--resume")
            assert "after resuming with" in process.communicate(timeout=300)[1]
            assert process.returncode == 0
            started = calls(job.folder)[before:]
        assert len(seen.intersection(started)) <= 512
        seen.update(started)
    assert seen == set(range(job.count))
    assert list(job.output.parent.iterdir()) == [job.output]
    return job.output.read_bytes()


def test_kills_with_rules_each_resumed_give_the_clean_output(tmp_path):
    kills = int(os.environ.get("KILLS", 8))
    rules = "  repeats: {type: repetition}\n  boxed: {type: format, style: boxed}\n"
    job = Job(tmp_path, scattered_rows(600 * kills + 1000, groups=997), run_in="processes, workers: 1", more=rules)
    clean = job.clean_output()
    assert kill_and_resume(job, kills, seed=0) == clean
    assert not list(job.scratch.iterdir())


@pytest.mark.full
def test_kills_with_a_model_each_resumed_give_the_clean_output(tmp_path):
    from tests.tiny_models import save_tiny_model

    kills = int(os.environ.get("KILLS", 2))
    model = f"  model: {{type: model, model: {save_tiny_model(tmp_path / 'model')}, threads: 1}}\n"
    job = Job(tmp_path, scattered_rows(600 * kills + 1000, groups=97), more=model)
    clean = read_lines(job.clean_output())
    for line, expected in zip(read_lines(kill_and_resume(job, kills, seed=0)), clean, strict=True):
        assert (line["id"], line["status"]) == (expected["id"], "ok")
        assert line["scores"] == pytest.approx(expected["scores"], abs=1e-4)
        assert line["advantage"] == pytest.approx(expected["advantage"], abs=1e-4)


def test_a_kill_while_the_output_is_written_leaves_no_half_file_and_redoes_nothing(tmp_path):
    job = Job(tmp_path, scattered_rows(6000, groups=7))
    process = job.start()
    wait_for(lambda: list(job.output.parent.glob(".*.part")) or process.poll() is not None, 60)
    process.kill()
    process.communicate()
    if job.output.exists():
        pytest.skip("the run finished before the kill")
    assert job.score("--resume").exit_code == 0
    assert len(read_lines(job.output.read_text())) == len(calls(tmp_path)) == 6000
    assert list(job.output.parent.iterdir()) == [job.output]


def test_a_full_disk_loses_no_more_than_a_kill(tmp_path):
    job = Job(tmp_path, scattered_rows(1500, groups=7))
    clean = job.clean_output()
    process = job.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)))
    message = process.communicate(timeout=60)[1]
    assert (process.returncode, job.output.exists()) == (1, False)
    assert "cannot be saved" in message and "--resume" in message and "Traceback" not in message
    assert job.score("--resume").exit_code == 0
    assert job.output.read_bytes() == clean
    assert len(calls(tmp_path)) <= 1500 + 512


def test_a_disk_that_fills_while_the_output_is_written_loses_nothing(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job = Job(tmp_path, scattered_rows(6, groups=2))
    clean = job.clean_output()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        result = job.score()
    assert (result.exit_code, list(job.output.parent.iterdir())) == (1, [job.state])
    assert "No space left" in result.stderr
    assert (job.score("--resume").exit_code, job.output.read_bytes(), len(calls(tmp_path))) == (0, clean, 6)


@pytest.fixture
def failed_job(tmp_path):
    job = Job(tmp_path, scattered_rows(6, groups=2))
    job.clean = job.clean_output()
    (tmp_path / "fail-2").touch()
    result = job.score()
    assert result.exit_code == 3
    assert "Add --retry-failed" in result.stderr
    (tmp_path / "fail-2").unlink()
    (tmp_path / "calls").unlink()
    return job


def test_only_the_failed_rows_are_retried(failed_job):
    assert failed_job.score("--resume").exit_code == 3
    assert calls(failed_job.folder) == []
    assert failed_job.score("--retry-failed").exit_code == 0
    assert (calls(failed_job.folder), failed_job.output.read_bytes()) == ([2], failed_job.clean)
    assert not failed_job.state.exists()


def test_a_resumed_run_may_begin_at_a_row_that_lacks_a_column(tmp_path):
    rows = [{"prompt": "p", "response": "2", "answer": "2"}, {"prompt": "p", "response": "2"}]
    job = Job(tmp_path, rows)
    job.config.write_text("scorers: {correct: {type: math, workers: 1}}")
    assert (job.score().exit_code, job.score("--retry-failed").exit_code) == (3, 3)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("in.jsonl", "p1", "p7", "the input has changed"),
        ("config.yaml", "run_in", "weight: 2, run_in", "`weight` for scorer 'mine' has changed"),
        ("mine.py", "/ 7", "/ 8", "the Python file of scorer 'mine' has changed"),
    ],
)
def test_resume_refuses_a_change_and_keeps_the_results(failed_job, name, old, new, cause):
    path = failed_job.folder / name
    original = path.read_text()
    path.write_text(original.replace(old, new))
    result = failed_job.score("--resume")
    assert result.exit_code == 2
    assert cause in result.stderr
    path.write_text(original.replace("run_in", "workers: 1, run_in"))
    assert (failed_job.score("--retry-failed").exit_code, calls(failed_job.folder)) == (0, [2])


def test_forgetting_resume_loses_nothing(failed_job):
    result = failed_job.score()
    assert (result.exit_code, calls(failed_job.folder)) == (2, [])
    assert "left 6 results" in result.stderr
    assert (failed_job.score("--retry-failed").exit_code, calls(failed_job.folder)) == (0, [2])


def test_another_config_starts_again_only_if_the_earlier_output_was_written(failed_job):
    failed_job.config.write_text(failed_job.config.read_text().replace("run_in", "weight: 2, run_in"))
    interrupted = ResumeState(failed_job.output)
    interrupted.set_written(False)
    interrupted.close(keep=True)
    assert (failed_job.score().exit_code, calls(failed_job.folder)) == (2, [])
    written = ResumeState(failed_job.output)
    written.set_written(True)
    written.close(keep=True)
    assert (failed_job.score().exit_code, calls(failed_job.folder)) == (0, list(range(6)))


def test_restart_starts_again_unless_the_run_cannot_start(failed_job):
    assert score(failed_job.source, "--model", "./missing", "-o", failed_job.output, "--restart").exit_code == 2
    assert failed_job.state.exists()
    result = failed_job.score("--restart")
    assert (result.exit_code, calls(failed_job.folder), failed_job.state.exists()) == (0, list(range(6)), False)


@pytest.mark.parametrize(
    "statement", ["import kit.outer", "from kit import outer", "import importlib; importlib.import_module('kit.outer')"]
)
def test_a_retry_is_refused_after_an_imported_module_changed(tmp_path, statement, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    job = Job(tmp_path, scattered_rows(4, groups=1))
    (tmp_path / "kit").mkdir()
    for name, text in {"__init__": "", "outer": "from .inner import SCALE", "inner": "SCALE = 1"}.items():
        (tmp_path / "kit" / f"{name}.py").write_text(text)
    with (tmp_path / "mine.py").open("a") as file:
        file.write(f"\ndef later():\n    {statement}\n")
    (tmp_path / "fail-2").touch()
    assert job.score().exit_code == 3
    (tmp_path / "kit" / "inner.py").write_text("SCALE = 2")
    result = job.score("--retry-failed")
    assert result.exit_code == 2
    assert "the module kit.inner, which scorer 'mine' imports, has changed" in result.stderr


@pytest.mark.parametrize(
    ("statement", "module"),
    [
        ("sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'lib', 'old')); import scales", "scales"),
        ("sys.path.append(str(Path(__file__).parent / 'lib/old')); from scales import SCALE", "scales"),
        ("importlib.util.spec_from_file_location('x', Path(__file__).parent / 'lib/old/scales.py')", "scales.py"),
    ],
)
def test_a_module_that_is_found_by_its_path_counts_too(tmp_path, statement, module):
    job = Job(tmp_path, scattered_rows(4, groups=1))
    (tmp_path / "lib/old").mkdir(parents=True)
    (tmp_path / "lib/old/scales.py").write_text("SCALE = 1")
    with (tmp_path / "mine.py").open("a") as file:
        file.write(f"\ndef later():\n    {statement}\n")
    (tmp_path / "fail-2").touch()
    assert [job.score().exit_code, job.score("--retry-failed").exit_code] == [3, 3]
    (tmp_path / "lib/old/scales.py").write_text("SCALE = 2")
    assert f"the module {module}, which scorer 'mine' imports, has changed" in job.score("--retry-failed").stderr


def test_a_second_run_on_one_output_is_refused(failed_job):
    running = ResumeState(failed_job.output)
    result = failed_job.score("--resume")
    assert running.close(keep=True)
    assert result.exit_code == 2
    assert "another run is writing" in result.stderr


def test_a_later_format_or_a_foreign_file_is_refused_and_kept(failed_job):
    with closing(sqlite3.connect(failed_job.state)) as database:
        database.execute("PRAGMA user_version = 2")
    assert "has format 2" in failed_job.score("--resume").stderr
    failed_job.state.write_text("my curriculum vitae " * 100)
    result = failed_job.score()
    assert "is not a run's saved state" in result.stderr
    assert (result.exit_code, failed_job.state.read_text()) == (2, "my curriculum vitae " * 100)


def test_a_version_1_state_still_resumes(tmp_path):
    """The state holds the first two rows, scored 100 and 300 so that rescoring them would show."""
    folder = shutil.copytree(Path(__file__).with_name("state_v1"), tmp_path / "copy")
    result = score(folder / "in.jsonl", "-c", folder / "config.yaml", "-o", folder / "out.jsonl", "--resume")
    assert result.exit_code == 0, result.stderr
    lines = read_lines((folder / "out.jsonl").read_text())
    assert [line["reward"] for line in lines] == [100, 300, 200]
    assert [line["advantage"] for line in lines] == pytest.approx([-1, 1, 0])
