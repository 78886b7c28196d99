"""`mindspeed-reward select`."""

import json
import math
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from mindspeed_reward.cli import options
from mindspeed_reward.cli.terminal import one_line, say, stdout_to_stderr
from mindspeed_reward.errors import RefusedError

Kept = Annotated[
    str, typer.Option("--keep", metavar="best|pairs", help="Each group's best response, or its best and its worst.")
]
MinReward = Annotated[
    float | None, typer.Option("--min-reward", metavar="R", help="Leave out a group whose best reward is below R.")
]
MinMargin = Annotated[
    float | None,
    typer.Option("--min-margin", metavar="M", help="Leave out a group whose best is less than M above its worst."),
]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="The .jsonl file to write.")]


@options.with_model_flags
def command(
    inputs: options.InputsOrRecord,
    keep: Kept,
    config: options.Config = None,
    model: options.Model = None,
    min_reward: MinReward = None,
    min_margin: MinMargin = None,
    output: Output = None,
    **flags: Any,
) -> None:
    """Write best-of-n or preference data for TRL's SFT and DPO trainers."""
    from mindspeed_reward.cli import EXIT_ROWS_FAILED
    from mindspeed_reward.jobs.records import open_rows, record_among, recorded_groups
    from mindspeed_reward.jobs.score.job import scored_file
    from mindspeed_reward.jobs.score.summary import counted
    from mindspeed_reward.jobs.select.job import Keep, RowForm, Selection
    from mindspeed_reward.pipeline.reading import samples_in
    from mindspeed_reward.pipeline.record import read_record
    from mindspeed_reward.rows.drafts import whole_file

    if keep not in ("best", "pairs"):
        raise RefusedError(f"--keep takes best or pairs, not {keep!r}.")
    if any(limit is not None and math.isnan(limit) for limit in (min_reward, min_margin)):
        raise RefusedError("--min-reward and --min-margin take a number.")
    file = None if output is None or str(output) == "-" else output
    if file:
        _check_output(file)
    record = record_among(inputs)
    with ExitStack() as resources:
        if record and not (config or model):
            if file and file.resolve().parent == record.resolve():
                raise RefusedError(f"-o {file} is inside the record. Choose another folder.")
            form = RowForm.for_samples(recorded.sample for recorded in read_record(record))
            groups = recorded_groups(record)
        else:
            source = resources.enter_context(open_rows(inputs))
            if file and source.is_file(file):
                raise RefusedError(f"-o {file} is the input, which is never overwritten. Choose another name.")
            # What a user's reward function prints must not land among the results.
            with stdout_to_stderr():
                settings = options.pipeline_config(config, model, **flags).without_record()
                form = RowForm.for_samples(samples_in(source, settings))
                scored = resources.enter_context(scored_file(source, settings))
            for line in scored.summary.lines():
                say(one_line(line))
            groups = scored.groups()
        selection = Selection(cast(Keep, keep), form, min_reward, min_margin)
        stream = resources.enter_context(whole_file(file)) if file else sys.stdout.buffer
        for row in selection.rows(groups):
            # Arrow refuses a lone surrogate, even as an escape.
            stream.write(json.dumps(row, ensure_ascii=False).encode(errors="replace") + b"\n")
    for cause, count in selection.left_out.most_common():
        say(f"Left out {counted(count, 'group')}: {cause}.")
    place = f" to {file}" if file else ""
    say(f"Wrote {counted(selection.written, 'row')} from {counted(selection.groups, 'group')}{place}.")
    if selection.failed_responses:
        say(f"{counted(selection.failed_responses, 'response')} failed, and could not be selected.")
        raise typer.Exit(EXIT_ROWS_FAILED)


def _check_output(file: Path) -> None:
    from mindspeed_reward.rows.writing import check_output

    if file.suffix.lower() != ".jsonl" or (file.exists() and not file.is_file()):
        raise RefusedError(f"-o {file}: `select` writes a JSON Lines file. End the name in .jsonl.")
    check_output(file)
