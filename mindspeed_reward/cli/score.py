"""`mindspeed-reward score`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mindspeed_reward.cli import options
from mindspeed_reward.cli.terminal import one_line, say, stdout_to_stderr
from mindspeed_reward.errors import RefusedError

if TYPE_CHECKING:
    from mindspeed_reward.jobs.score.job import ScoredFile
    from mindspeed_reward.rows.inputs import Inputs

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write .jsonl, .json, .csv, .tsv or .parquet, by its suffix."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from where an earlier run with this -o stopped.")]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="As --resume, and score the failed rows again.")]
Restart = Annotated[bool, typer.Option("--restart", help="Discard the results that an earlier run with this -o saved.")]


@options.with_model_flags
def command(
    inputs: options.Inputs,
    config: options.Config = None,
    model: options.Model = None,
    output: Output = None,
    resume: Resume = False,
    retry_failed: RetryFailed = False,
    restart: Restart = False,
    report: options.Report = None,
    **flags: Any,
) -> None:
    """Give each response in a file its reward.

    Without -o, a terminal gets a table and a pipe gets JSON Lines. With neither -c nor --model, a small demo reward
    model is used. The exit status is 3 if some rows failed.
    """
    from mindspeed_reward.cli import EXIT_ROWS_FAILED
    from mindspeed_reward.jobs.score.job import SavedResults, scored_file
    from mindspeed_reward.rows.inputs import Inputs
    from mindspeed_reward.rows.writing import write_rewards

    file = output if output and not _is_stream(output) else None
    if (resume or retry_failed) and file is None:
        raise RefusedError("--resume and --retry-failed need -o FILE, as a run's results are kept beside that file.")
    if restart and (resume or retry_failed):
        raise RefusedError("--restart discards the results that --resume and --retry-failed go on from. Give only one.")
    saved: SavedResults = None
    if restart:
        saved = "restart"
    elif retry_failed:
        saved = "retry_failed"
    elif resume:
        saved = "resume"
    settings = options.pipeline_config(config, model, **flags)
    scorers = list(settings.scorers)
    with Inputs(*inputs) as source:
        _check_destinations(source, config, file, report)
        with ExitStack() as resources:
            # What a user's reward function prints must not land among the results.
            with stdout_to_stderr():
                scored = resources.enter_context(scored_file(source, settings, file, saved))
            if file:
                write_rewards(file, scored.rewards, scorers)
            else:
                _write_stream(output, scored, scorers)
            if report:
                from mindspeed_reward.jobs.report import write_report

                write_report(report, scored.groups(), title=Path(source.name).name)
            for line in [*scored.summary.lines(), *(f"Wrote {path}." for path in (file, report) if path)]:
                say(one_line(line))
    if scored.summary.statuses["failed"]:
        raise typer.Exit(EXIT_ROWS_FAILED)


def _is_stream(output: Path) -> bool:
    """`-`, a device or a pipe: written to, and never replaced."""
    special = output.exists() and not output.is_file() and not output.is_dir()
    return special or str(output) in ("-", "/dev/stdout") or str(output).startswith("/dev/fd/")


def _check_destinations(source: "Inputs", config: Path | None, output: Path | None, report: Path | None) -> None:
    from mindspeed_reward.rows.writing import check_output

    for flag, path in (("-o", output), ("--report", report)):
        if path and source.is_file(path):
            raise RefusedError(f"{flag} {path} is the input, which is never overwritten. Choose another name.")
        if path and config and path.exists() and path.samefile(config):
            raise RefusedError(f"{flag} {path} is the config, which is never overwritten. Choose another name.")
    if output and report and output.resolve() == report.resolve():
        raise RefusedError(f"-o and --report are both {output}. Give each its own file.")
    if output:
        check_output(output)
    if report:
        from mindspeed_reward.jobs.report import check_report_path

        check_report_path(report)


def _write_stream(output: Path | None, scored: "ScoredFile", scorers: list[str]) -> None:
    from mindspeed_reward.rows.writing import write_json_lines

    if output is None and sys.stdout.isatty():
        from mindspeed_reward.cli.table import print_table

        print_table(scored.samples(), scored.rewards(), scorers)
    elif output is None or str(output) == "-":
        write_json_lines(sys.stdout.buffer, scored.rewards())
    else:
        with output.open("ab") as stream:
            write_json_lines(stream, scored.rewards())
    sys.stdout.flush()
