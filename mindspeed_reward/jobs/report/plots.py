"""Which charts a report has."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import getitem
from statistics import fmean, median
from typing import Any

from mindspeed_reward.jobs.evaluate.evaluation import Evaluation, ValueFigures
from mindspeed_reward.jobs.evaluate.tables import Figures, named_series
from mindspeed_reward.jobs.report.charts import Axis, Chart, Mark, Point, linear_axis, logarithmic_axis

_BINS = 32
_MAX_LINE_POINTS = 500
_COLOURS = ("blue", "amber", "violet", "teal", "rose")
_LABEL_STYLES = {None: ("blue", "responses"), True: ("teal", "correct"), False: ("rose", "wrong")}


def ranking_charts(evaluation: Evaluation, summary: Figures) -> list[Chart]:
    return [chart for chart in (_best_of_n(summary), _against_length(evaluation)) if chart]


def distribution_charts(evaluation: Evaluation, summary: Figures) -> list[Chart]:
    shown = [evaluation.reward, *(evaluation.scorers[name] for name, _ in named_series(summary)[1:])]
    return [_histogram(evaluation, series) for series in shown if series.spread.overall.count]


def step_charts(summary: Figures) -> list[Chart]:
    """With several sources of data, each has its own line. Evaluation is dashed."""
    sources = summary["sources"] if len(summary["sources"]) > 1 else {"": summary}
    every_step = [step["step"] for key in ("steps", "evaluation_steps") for step in summary[key]]
    measures = [
        ("Reward", "mean", ["reward"]),
        ("Response length", "mean characters", ["length"]),
        ("Cut off", "share of the responses", ["cut_off"]),
    ]
    charts = []
    for title, unit, keys in (*measures, *((name, "mean", ["scores", name]) for name in summary["scorers"])):
        marks = []
        for number, (source, curves) in enumerate(sources.items()):
            colour = _COLOURS[number % len(_COLOURS)]
            if points := _curve(curves["steps"], keys):
                marks.append(Mark("line", colour, source or "training", points))
            if points := _curve(curves["evaluation_steps"], keys):
                marks.append(Mark("dashed" if len(points) > 1 else "dots", colour, f"{source} evaluation", points))
        if marks:
            y = linear_axis(unit, [value for mark in marks for _, value in mark.points])
            charts.append(Chart(title, linear_axis("step", every_step, whole=True), y, marks))
    return charts


def _curve(steps: Sequence[Figures], keys: Sequence[str]) -> list[Point]:
    points: list[Any] = [(step["step"], reduce(getitem, keys, step)) for step in steps]
    return _means([point for point in points if point[1] is not None], _MAX_LINE_POINTS)


def _means(points: Sequence[Point], parts: int) -> list[Point]:
    """At most this many points, each the mean of a run of neighbours."""
    size = max(1, math.ceil(len(points) / parts))
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [(fmean(x for x, _ in run), sum(y / len(run) for _, y in run)) for run in runs]


def _best_of_n(summary: Figures) -> Chart | None:
    curves = [(name, figures["correct"]["best_of_n"]) for name, figures in named_series(summary) if figures["correct"]]
    if not curves or len(curves[0][1]) < 2:
        return None

    def line(curve: Sequence[Figures], key: str) -> list[Point]:
        return [(math.log2(point["n"]), point[key]) for point in curve]

    marks = [
        *(Mark("line", _COLOURS[at % 5], name, line(curve, "accuracy")) for at, (name, curve) in enumerate(curves)),
        Mark("dashed", "ink", "best possible", line(curves[0][1], "best_possible")),
        Mark("dashed", "grey", "random pick", line(curves[0][1], "random")),
    ]
    largest = max(curve[-1]["n"] for _, curve in curves)
    ticks = [(float(power), str(2**power)) for power in range(largest.bit_length())]
    shares = [y for mark in marks for _, y in mark.points]
    y = linear_axis("top response is correct", [max(0, min(shares) - 0.03), min(1, max(shares) + 0.03)], form=".0%")
    return Chart("Best of n", Axis("n", 0, math.log2(largest), ticks), y, marks)


def _against_length(evaluation: Evaluation) -> Chart | None:
    if not (sample := evaluation.scatter):
        return None
    marks = [
        Mark("dots", *style, points)
        for label, style in _LABEL_STYLES.items()
        if (points := [(length, reward) for length, reward, correct in sample if correct is label])
    ]
    if len(sample) >= 40:
        by_length = sorted(((length, reward) for length, reward, _ in sample), key=lambda point: point[0])
        marks.append(Mark("line", "ink", "mean", _means(by_length, 10)))
    drawn = "" if len(sample) == evaluation.reward.spread.overall.count else f" ({len(sample):,} drawn at random)"
    lengths = [length for length, _, _ in sample]
    x = linear_axis("characters", lengths, whole=True)
    if max(lengths) > 5 * max(median(lengths), 1):
        x = logarithmic_axis("characters (log scale)", lengths)
        marks = [replace(mark, points=[(math.log1p(length), y) for length, y in mark.points]) for mark in marks]
    return Chart(f"Reward against length{drawn}", x, linear_axis("reward", [reward for _, reward, _ in sample]), marks)


def _histogram(evaluation: Evaluation, series: ValueFigures) -> Chart:
    x = linear_axis("reward" if series.scorer is None else "score", [series.spread.low, series.spread.high])
    width = x.high / _BINS - x.low / _BINS
    counts = evaluation.values.histogram(series.number, x.low, width, _BINS)
    marks = [
        Mark("bars", *style, [(x.low + width * at, count) for at, count in enumerate(counts[label])])
        for label, style in _LABEL_STYLES.items()
        if label in counts
    ]
    y = linear_axis("responses", [0, max(map(max, counts.values()))], whole=True)
    return Chart(series.scorer or "Reward", x, y, marks, bar_width=width)
