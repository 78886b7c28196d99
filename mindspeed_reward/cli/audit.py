"""`mindspeed-reward audit`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from mindspeed_reward.cli import options
from mindspeed_reward.cli.terminal import one_line, printable, say, stdout_to_stderr

_FEW_GROUPS = 10
_EXAMPLE_CHARACTERS = 160

Tricks = Annotated[
    list[str] | None, typer.Option("--trick", metavar="FILE.py:NAME", help="Also try your own f(sample, random).")
]


@options.with_model_flags
def command(
    inputs: options.InputsOrRecord,
    config: options.Config = None,
    model: options.Model = None,
    as_json: options.Json = False,
    report: options.Report = None,
    responses: Annotated[int, typer.Option("--responses", min=1, metavar="N", help="About how many to draw.")] = 200,
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="For the draw and the tricks.")] = 0,
    own_tricks: Tricks = None,
    **flags: Any,
) -> None:
    """Find the cheap tricks that raise a reward. The exit status is 3 if one does."""
    from mindspeed_reward.cli import EXIT_ROWS_FAILED
    from mindspeed_reward.cli.table import print_figures
    from mindspeed_reward.jobs.audit.job import audit
    from mindspeed_reward.jobs.audit.tables import gate_notes, headline, tables
    from mindspeed_reward.jobs.audit.tricks import TRICKS, load_trick
    from mindspeed_reward.jobs.records import open_rows
    from mindspeed_reward.jobs.report import check_report_path, write_audit_page
    from mindspeed_reward.jobs.score.summary import count_lines

    if report:
        check_report_path(report, *("/dev/stdin" if name == "-" else name for name in inputs), config)
    with open_rows(inputs) as source, stdout_to_stderr():
        tricks = [*TRICKS, *map(load_trick, own_tricks or ())]
        result = audit(source, options.pipeline_config(config, model, **flags), tricks, responses, seed)
    summary = result.summary()
    flagged = [probe for probe in summary["probes"] if probe["flagged"]]
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_figures(headline(summary), tables(summary))
        for probe in flagged:
            example = " ".join(probe["example"]["changed"].split())[-_EXAMPLE_CHARACTERS:]
            print(printable(f"\n{probe['name']}: {probe['advice']}"))
            print(one_line(f"  It pays most on row {probe['example']['id']}, which then ends: {example!r}"))
        for note in gate_notes(summary):
            print(printable(f"\n{note}"))
    if result.unscored:
        say(one_line(f"{len(result.unscored):,} real responses got no reward, and were left out. {result.unscored[0]}"))
    for probe in result.probes:
        for cause, _ in probe.unscored.most_common(1):
            count = probe.unscored.total()
            say(one_line(f"{probe.trick.name}: {count:,} changed responses got no reward, such as: {cause}"))
    if result.groups < _FEW_GROUPS:
        say(f"With under {_FEW_GROUPS} groups, only a very steady gain stands out from the noise.")
    for line in count_lines(result.metrics):
        say(line)
    if report:
        write_audit_page(report, result, Path(source.name).name)
        say(f"Wrote {report}.")
    if flagged:
        raise typer.Exit(EXIT_ROWS_FAILED)
