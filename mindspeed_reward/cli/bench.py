"""`mindspeed-reward bench`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from mindspeed_reward.cli import options
from mindspeed_reward.cli.terminal import printable, say, stdout_to_stderr

if TYPE_CHECKING:
    from mindspeed_reward.jobs.bench.job import BenchReport
    from mindspeed_reward.jobs.bench.speed import Speed

_SHAPE_HELP = (
    "Seeded weights: small (the default on a CPU), qwen3-0.6b, qwen3-4b, qwen3-8b (the default elsewhere), "
    "qwen3.5-small or qwen3.5-9b."
)


def command(
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="A model by hub name or folder, in place of --shape.")
    ] = None,
    shape: Annotated[str | None, typer.Option("--shape", metavar="NAME", help=_SHAPE_HELP)] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Check exactness and measure speed on this machine, beside transformers and the hardware's limit."""
    from mindspeed_reward.cli import EXIT_ERROR

    with stdout_to_stderr():
        from mindspeed_reward.jobs.bench.job import bench

        report = bench(model, shape, device or "auto", say)
    if as_json:
        print(json.dumps(asdict(report) | {"passed": report.passed}, indent=1))
    else:
        print(printable("\n".join(_lines(report))))
    if not report.passed:
        raise typer.Exit(EXIT_ERROR)


def _lines(report: "BenchReport") -> Iterator[str]:
    yield f"{report.model} on {report.device}, {report.threads} thread{'s' * (report.threads > 1)}"
    yield ", ".join(f"{name} {version}" for name, version in report.versions.items())
    yield "\nExactness, against transformers in float32"
    for check in report.checks:
        yield f"  {'ok' if check.passed else 'FAIL':<5}{check.name:<20}{check.dtype or '':<10}{check.detail}"
    if report.speed:
        yield from _speed_lines(report.speed)


def _speed_lines(speed: "Speed") -> Iterator[str]:
    yield f"\nTokens a second in {speed.dtype}. Products reach {speed.operations_per_second / 1e12:.3g} TFLOP/s"
    columns = *speed.workloads[0].tokens_per_second, "x transformers", "of the limit"
    yield " " * 16 + "".join(f"{column:>16}" for column in columns)
    for result in speed.workloads:
        rates = result.tokens_per_second
        ratios = f"{rates['ours'] / rates['transformers']:.2f}", f"{rates['ours'] / rates['limit']:.0%}"
        cells = *(f"{rate:,.0f}" for rate in rates.values()), *ratios
        yield f"  {result.workload:<14}" + "".join(f"{cell:>16}" for cell in cells)
    yield from speed.notes
    if speed.profile:
        yield "\nWhere our time goes on long-answers"
        yield from (f"  {line.share:>6.1%}  {line.name}" for line in speed.profile)
