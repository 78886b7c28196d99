"""`mindspeed-reward eval`."""

import json
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from mindspeed_reward.cli import options
from mindspeed_reward.cli.terminal import one_line, say, stdout_to_stderr
from mindspeed_reward.errors import RefusedError

Labelled = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...", help="Files or folders of pairs, or of rows with a `correct` column; or a `record` folder."
    ),
]
FailUnder = Annotated[
    float | None,
    typer.Option("--fail-under", metavar="X", help="Exit with status 3 if pair or best-of-n accuracy is below X."),
]
Against = Annotated[
    Path | None, typer.Option("--against", metavar="FILE", help="An older config: show what changes. Needs no labels.")
]


@options.with_model_flags
def command(
    inputs: Labelled,
    config: options.Config = None,
    model: options.Model = None,
    as_json: options.Json = False,
    report: options.Report = None,
    fail_under: FailUnder = None,
    against: Against = None,
    **flags: Any,
) -> None:
    """Measure how well a reward ranks answers."""
    from mindspeed_reward.cli import EXIT_ROWS_FAILED
    from mindspeed_reward.jobs.evaluate.evaluation import Evaluation
    from mindspeed_reward.jobs.evaluate.job import check_labels, evaluate_change, evaluate_file, evaluate_record
    from mindspeed_reward.jobs.records import open_rows, record_among
    from mindspeed_reward.jobs.report import check_report_path, write_page
    from mindspeed_reward.pipeline.config import load_config

    if fail_under is not None and not 0 <= fail_under <= 1:
        raise RefusedError(f"--fail-under {fail_under:g} is not a share between 0 and 1. For 90%, give 0.9.")
    if against and not (config or model):
        raise RefusedError("--against names the old config. Give the new one with -c.")
    if report:
        check_report_path(report, *("/dev/stdin" if name == "-" else name for name in inputs), config, against)
    record = record_among(inputs)
    changes = None
    with closing(Evaluation()) as evaluation:
        if record and not (config or model):
            evaluate_record(record, evaluation)
            title = record.resolve().name
        else:
            # What a user's reward function prints must not land among the results.
            with stdout_to_stderr(), open_rows(inputs) as source:
                title = record.resolve().name if record else Path(source.name).name
                settings = options.pipeline_config(config, model, **flags)
                if not record:
                    check_labels(source, settings, required=against is None or fail_under is not None)
                if against:
                    changes = evaluate_change(source, load_config(against), settings, evaluation)
                else:
                    evaluate_file(source, settings, evaluation)
        summary = evaluation.summary() | ({} if changes is None else {"changes": changes})
        _print_summary(summary, as_json)
        for name, count in summary["errors"].items():
            first = next(excerpt for excerpt in evaluation.failures.examples if name in excerpt.errors)
            cause = first.errors[name][:300]
            say(one_line(f"{name} failed on {count:,} of the responses, first on row {first.id}: {cause}"))
        if report:
            write_page(report, evaluation, summary, title)
            say(f"Wrote {report}.")
    is_too_low = fail_under is not None and _is_under(summary, fail_under)
    if summary["failed"] or is_too_low:
        raise typer.Exit(EXIT_ROWS_FAILED)


def _print_summary(summary: dict[str, Any], as_json: bool) -> None:
    from mindspeed_reward.cli.table import print_figures
    from mindspeed_reward.jobs.evaluate.tables import change_line, change_tables, headline, step_tables, tables

    if as_json:
        print(json.dumps(summary, indent=2))
        return
    print_figures(headline(summary), [*tables(summary), *step_tables(summary)])
    if "changes" in summary:
        print_figures(f"\n{change_line(summary)}", change_tables(summary))
    for alarm in summary["alarms"]:
        print("\n" + one_line(f"Alarm: {alarm['message']}"))


def _is_under(summary: dict[str, Any], least: float) -> bool:
    from mindspeed_reward.jobs.evaluate.evaluation import headline_figure

    figure = headline_figure(summary)
    if figure is None:
        say("--fail-under is not met, as no labelled response has a reward.")
        return True
    name, accuracy = figure
    is_under = accuracy < least - 1e-12  # a mean of exact shares may be a rounding short
    say(f"The {name} is {accuracy:.1%}, which is {'below' if is_under else 'at least'} {least:.1%}.")
    return is_under
