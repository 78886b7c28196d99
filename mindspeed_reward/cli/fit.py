"""`mindspeed-reward fit`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from mindspeed_reward.cli import options
from mindspeed_reward.cli.terminal import say


@options.with_model_flags
def command(
    pairs: Annotated[
        str, typer.Argument(metavar="PAIRS", help="Rows with `chosen` and `rejected`, in any format that score reads.")
    ],
    model: Annotated[str, typer.Option("--model", metavar="NAME", help="The backbone, by hub name or folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder for the reward model.")],
    **flags: Any,
) -> None:
    """Fit a reward head on a frozen backbone from preference pairs."""
    from mindspeed_reward.cli import EXIT_ROWS_FAILED
    from mindspeed_reward.jobs.fit.job import fit
    from mindspeed_reward.scorers.neural.network import NetworkSettings

    summary = fit(pairs, NetworkSettings(model=model, **options.engine_settings(**flags)), output)
    accuracy = summary.held_out_accuracy
    print(f"Held-out accuracy: {accuracy:.1%} ({summary.pairs:,} pairs, five folds; L2 penalty {summary.penalty:.2g})")
    # Guessing has a standard error of 0.5 / sqrt(pairs).
    if accuracy - 0.5 < 1 / math.sqrt(summary.pairs):
        say("That is within the reach of guessing. Use more pairs, or a stronger backbone.")
    say(f"Wrote {output}")
    if summary.failed_pairs:
        say(f"{summary.failed_pairs:,} of {summary.pairs + summary.failed_pairs:,} pairs failed and were left out.")
        raise typer.Exit(EXIT_ROWS_FAILED)
