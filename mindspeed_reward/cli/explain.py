"""`mindspeed-reward explain`."""

import json
from typing import Annotated, Any

import typer

from mindspeed_reward.cli import options
from mindspeed_reward.cli.terminal import one_line, say, stdout_to_stderr
from mindspeed_reward.errors import InputError, RefusedError

RowId = Annotated[str, typer.Option("--id", metavar="ID", help="The row's `id`, as the output of `score` has it.")]
Index = Annotated[
    int | None, typer.Option("--index", min=0, metavar="N", help="Only this one of the row's responses, from 0.")
]
Step = Annotated[int | None, typer.Option("--step", metavar="N", help="In a record, the row of this step.")]
Full = Annotated[bool, typer.Option("--full", help="Show long texts whole.")]


@options.with_model_flags
def command(
    inputs: options.InputsOrRecord,
    row_id: RowId,
    config: options.Config = None,
    model: options.Model = None,
    index: Index = None,
    step: Step = None,
    full: Full = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Show why one row got its reward."""
    from mindspeed_reward.cli import EXIT_ROWS_FAILED
    from mindspeed_reward.jobs.explain import text
    from mindspeed_reward.jobs.explain.job import explain, find_group
    from mindspeed_reward.jobs.records import open_rows, record_among

    if record_among(inputs) and not (config or model):
        raise RefusedError("a record does not keep the scorers' reasons. Give the run's config with -c.")
    # What a user's reward function prints must not land among the results.
    with stdout_to_stderr(), open_rows(inputs) as source:
        settings = options.pipeline_config(config, model, **flags)
        group, other_groups = find_group(source, settings, row_id, step)
        of_row = [position for position, sample in enumerate(group) if str(sample.id) == row_id]
        positions = [position for position in of_row if index in (None, group[position].index)]
        if not positions:
            indexes = ", ".join(str(group[position].index) for position in of_row)
            raise InputError(f"row {row_id!r} has no response with --index {index}. It has {indexes}.")
        explanations = explain(settings, group, positions)
    if as_json:
        print(json.dumps([text.as_json(settings, explanation) for explanation in explanations], indent=2))
    else:
        writer = text.Writer(settings, full)
        print("\n\n\n".join("\n".join(map(one_line, writer.lines(explanation))) for explanation in explanations))
    if other_groups:
        say(f"Rows of {other_groups:,} later groups have this id too. In a record, --step picks one.")
    if any(explanation.reward.status == "failed" for explanation in explanations):
        raise typer.Exit(EXIT_ROWS_FAILED)
