"""A summary's figures as tables of text, the same on a terminal and in the report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mindspeed_reward.jobs.evaluate.evaluation import headline_figure

Figures = Mapping[str, Any]

_CHANGES_SHOWN = 5
_REWARDS_SHOWN = 8


@dataclass(frozen=True)
class Table:
    """Cells of text. The first of each row is its name."""

    title: str
    header: list[str]
    rows: list[list[str]]


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 1e6 else f"{value:.2g}"


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def headline(summary: Figures) -> str:
    text = f"{summary['responses']:,} responses in {summary['groups']:,} groups"
    if summary["steps"]:
        text += f" over {len(summary['steps']):,} steps"
    text += f"; {summary['failed']:,} failed, {summary['skipped']:,} skipped"
    return text if summary["cut_off"] is None else f"{text}, {percent(summary['cut_off'])} cut off"


def named_series(summary: Figures) -> list[tuple[str, Figures]]:
    """The reward, then each scorer, unless the only scorer would just repeat it."""
    repeats = list(summary["scorers"].values()) == [summary["reward"]]
    return [("reward", summary["reward"]), *([] if repeats else summary["scorers"].items())]


def tables(summary: Figures) -> list[Table]:
    series = named_series(summary)
    pairs = [(name, figures["pairs"]) for name, figures in series if figures["pairs"]]
    subsets = list(summary["reward"]["pairs"]["subsets"].items()) if pairs else []
    every_table = [
        _pair_table("Pairs: is the chosen response ahead?", pairs),
        _pair_table("Pairs by subset", subsets),
        _correct_table([(name, figures["correct"]) for name, figures in series if figures["correct"]]),
        _spread_table(series),
        _digest_table(summary["digests"]),
    ]
    return [table for table in every_table if table.rows]


def _pair_table(title: str, entries: list[tuple[str, Figures]]) -> Table:
    rows = [
        [
            name,
            percent(pairs["accuracy"]),
            " to ".join(map(percent, pairs["interval"] or [None])),
            *(f"{pairs[key]:,}" for key in ("count", "ties", "unscored")),
        ]
        for name, pairs in entries
    ]
    return Table(title, ["", "accuracy", "95% interval", "pairs", "ties", "unscored"], rows)


def _correct_table(entries: list[tuple[str, Figures]]) -> Table:
    largest = max((correct["best_of_n"][-1]["n"] for _, correct in entries), default=1)
    rows = [
        [
            name,
            *(percent(correct["best_of_n"][-1][key]) for key in ("accuracy", "random", "best_possible")),
            number(correct["auc"]),
            number(correct["auc_within_groups"]),
        ]
        for name, correct in entries
    ]
    header = ["", f"best of {largest}", "random pick", "best possible", "AUC", "AUC in groups"]
    return Table("Groups: is the top response correct?", header, rows)


def _spread_table(entries: list[tuple[str, Figures]]) -> Table:
    keys = ("mean", "std", "length_correlation", "length_correlation_within_groups")
    rows = [
        [name, f"{figures['count']:,}", *(number(figures[key]) for key in keys), percent(figures["all_equal_groups"])]
        for name, figures in entries
    ]
    header = ["", "scored", "mean", "std", "r with length", "r in groups", "all-equal groups"]
    return Table("Spread, and correlation with length", header, rows)


def change_line(summary: Figures) -> str:
    changes = summary["changes"]
    text = (
        f"Against the old config, {changes['rows']:,} of {summary['responses']:,} rewards changed, and the order in "
        f"{changes['groups']:,} of {summary['groups']:,} groups."
    )
    if figure := headline_figure(summary):
        text += f"\nThe {figure[0]} went from {percent(changes['accuracy_before'])} to {percent(figure[1])}."
    if changes["failed_before"]:
        text += f"\nUnder the old config, {changes['failed_before']:,} responses failed."
    return text


def change_tables(summary: Figures) -> list[Table]:
    """Empty unless the summary has `changes`."""

    def result(side: Figures) -> str:
        return side["status"] if side["reward"] is None else number(side["reward"])

    def listed(rewards: list[float]) -> str:
        shown = [f"{round(reward, 12):.3g}" for reward in rewards[:_REWARDS_SHOWN]]
        return " ".join([*shown, "…"] if len(rewards) > _REWARDS_SHOWN else shown)

    changes = summary.get("changes", {"largest": [], "reordered": []})
    rows = [
        [str(row["id"]), str(row["index"]), result(row["before"]), result(row["after"]), ", ".join(row["scorers"])]
        for row in changes["largest"][:_CHANGES_SHOWN]
    ]
    groups = [
        [str(group["id"]), listed(group["before"]), listed(group["after"])]
        for group in changes["reordered"][:_CHANGES_SHOWN]
    ]
    every_table = [
        Table("The largest changes", ["id", "index", "before", "after", "scores that changed"], rows),
        Table("The first groups in a new order", ["first id", "rewards before", "rewards after"], groups),
    ]
    return [table for table in every_table if table.rows]


def step_tables(summary: Figures) -> list[Table]:
    """About ten steps of each, evenly spaced, with the first and the last."""
    curves = [("Means by step", summary["steps"]), ("Means of the evaluations", summary["evaluation_steps"])]
    if len(summary["sources"]) > 1:
        curves += [(f"Means by step: {source}", own["steps"]) for source, own in summary["sources"].items()]
    shows_cut_off = summary["cut_off"] is not None
    header = ["step", "reward", "length", *(["cut off"] if shows_cut_off else []), *summary["scorers"]]
    return [Table(title, header, _step_rows(steps, shows_cut_off)) for title, steps in curves if steps]


def _step_rows(steps: list[Figures], shows_cut_off: bool) -> list[list[str]]:
    stride = max(1, round(len(steps) / 10))
    rows = []
    for step in [*steps[:-1:stride], steps[-1]]:
        row = [str(step["step"]), number(step["reward"]), f"{step['length']:,.0f}"]
        if shows_cut_off:
            row.append(percent(step["cut_off"]))
        rows.append([*row, *map(number, step["scores"].values())])
    return rows


def _digest_table(digests: list[Figures]) -> Table:
    """Empty unless a record holds more than one reward, which a reader of its curves must know."""
    rows = [
        [str(own["step"]), own["config"], ", ".join(f"{name} {digest}" for name, digest in own["weights"].items())]
        for own in digests
    ]
    header = ["from step", "config", "weights"]
    return Table("The config or a model changed during the run", header, rows if len(rows) > 1 else [])
