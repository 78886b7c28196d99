"""Tables for a terminal. Rewards are printed row by row, so that a file of any length can be shown."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from rich.cells import cell_len, set_cell_size

from mindspeed_reward.cli.terminal import one_line, printable
from mindspeed_reward.jobs.evaluate.tables import Table
from mindspeed_reward.sample import Sample
from mindspeed_reward.types import Reward

_ROWS_MEASURED = 1000
_MAX_LABEL_WIDTH = 24
_MIN_TEXT_WIDTH = 20
_GAP = "  "


def print_table(samples: Iterable[Sample], rewards: Iterable[Reward], scorers: Sequence[str]) -> None:
    # A lone scorer's column would repeat the reward.
    shown = scorers if len(scorers) > 1 else []
    header = ["id", "index", "reward", "advantage", *map(_cell_text, shown), "response"]
    rows = (_cells(sample, reward, shown) for sample, reward in zip(samples, rewards, strict=True))
    first_rows = [header, *islice(rows, _ROWS_MEASURED)]
    widths = [min(max(map(cell_len, column)), _MAX_LABEL_WIDTH) for column in zip(*first_rows, strict=True)]
    widths[-1] = max(shutil.get_terminal_size().columns - sum(widths[:-1]) - len(_GAP) * len(widths), _MIN_TEXT_WIDTH)
    encoding = sys.stdout.encoding or "utf-8"
    for cells in chain(first_rows, rows):
        print(_GAP.join(_aligned(cells, widths)).rstrip().encode(encoding, "replace").decode(encoding))


def _cells(sample: Sample, reward: Reward, scorers: Sequence[str]) -> list[str]:
    text = sample.response_text
    if reward.status == "failed":
        text = "; ".join(f"{name}: {message}" for name, message in reward.errors.items())
    elif text is None:
        text = f"({len(sample.response_ids or ())} tokens)"
    return [
        _cell_text(str(reward.id)),
        str(reward.index),
        reward.status if reward.reward is None else _number(reward.reward),
        _number(reward.advantage),
        *(_number(reward.scores.get(name)) for name in scorers),
        _cell_text(text),
    ]


def _aligned(cells: list[str], widths: list[int]) -> Iterator[str]:
    for place, (cell, width) in enumerate(zip(cells, widths, strict=True)):
        if 0 < place < len(cells) - 1:
            yield " " * (width - cell_len(cell)) + cell
        else:
            yield set_cell_size(cell, width) if cell_len(cell) <= width else set_cell_size(cell, width - 1) + "…"


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.3e}"


def _cell_text(text: str) -> str:
    return printable(" ".join(text[:1000].split()))


def print_figures(headline: str, tables: Iterable[Table]) -> None:
    print(headline)
    for table in tables:
        rows = [[" ".join(printable(cell).split()) for cell in row] for row in (table.header, *table.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        print("\n" + one_line(table.title))
        for name, *cells in rows:
            padded = (" " * (width - cell_len(cell)) + cell for cell, width in zip(cells, widths[1:], strict=True))
            print("  " + "  ".join([name + " " * (widths[0] - cell_len(name)), *padded]).rstrip())
