"""The speed benchmark's figures, as a table and a plot. Each is the median over rounds of that round's ratio."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mindspeed_reward.errors import import_extra
from mindspeed_reward.jobs.bench.exactness import BFLOAT16_ERROR_RATIO, FLOAT32_TOLERANCE


@dataclass
class Measurement:
    """One workload at one precision. Lists have an entry for each round."""

    workload: str
    dtype: str
    rows: int
    seconds: dict[str, list[float]] = field(default_factory=dict)
    tokens_given: list[int] = field(default_factory=list)
    tokens_distinct: list[int] = field(default_factory=list)
    operations: list[float] = field(default_factory=list)
    preparing_seconds: list[float] = field(default_factory=list)
    product_rates: dict[str, float] = field(default_factory=dict)
    # By contender, against transformers in float32.
    largest_error: dict[str, float] = field(default_factory=dict)
    rms_error: dict[str, float] = field(default_factory=dict)
    scores_agree: bool | None = None

    def best_peer(self) -> list[float] | None:
        """The times of transformers at its best: one row at a time, or batches sorted by length."""
        ways = [self.seconds[way] for way in ("transformers-single", "transformers-sorted") if way in self.seconds]
        return np.min(ways, axis=0).tolist() if ways else None


def check_scores(result: Measurement, scores: Mapping[str, list[float]], reference: list[float]) -> None:
    for way, values in scores.items():
        if values:
            errors = np.subtract(values, reference)
            result.largest_error[way] = float(np.abs(errors).max())
            result.rms_error[way] = float(np.sqrt(np.square(errors).mean()))
    ours = [way for way in result.rms_error if way.startswith("ours")]
    if result.dtype == "float32":
        passed = [result.largest_error[way] <= FLOAT32_TOLERANCE for way in ours]
    else:
        theirs = min(error for way, error in result.rms_error.items() if way.startswith("transformers"))
        passed = [result.rms_error[way] <= BFLOAT16_ERROR_RATIO * theirs for way in ours]
    result.scores_agree = all(passed) if passed else None


def _ratio(above: Sequence[float] | None, below: Sequence[float] | None) -> float | None:
    return float(np.median(np.divide(above, below))) if above and below else None


def _best_rates(results: Sequence[Measurement], dtype: str) -> dict[str, float]:
    measured = [result.product_rates for result in results if result.dtype == dtype]
    return {library: max(rates[library] for rates in measured) for library in measured[0]}


def _limit_seconds(result: Measurement, results: Sequence[Measurement]) -> list[float]:
    rate = max(_best_rates(results, result.dtype).values())
    return [operations / rate for operations in result.operations]


def _score_check(result: Measurement) -> str | None:
    if result.scores_agree is None:
        return "not checked"
    verdict = "ok" if result.scores_agree else "WRONG"
    if result.dtype == "float32":
        return f"{verdict}: within {max(e for way, e in result.largest_error.items() if way.startswith('ours')):.1e}"
    ours = max(error for way, error in result.rms_error.items() if way.startswith("ours"))
    theirs = min(error for way, error in result.rms_error.items() if way.startswith("transformers"))
    return f"{verdict}: RMS error {ours:.3f}, theirs {theirs:.3f}"


def _table(results: Sequence[Measurement], cells_of: Callable[[Measurement], dict[str, str | None]]) -> str:
    """Markdown, without the columns that are empty."""
    rows = [{"workload": result.workload, "dtype": result.dtype} | cells_of(result) for result in results]
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if any(row.get(name) for row in rows)]
    lines = [names, ["---"] * len(names), *([row.get(name) or "" for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _shown(value: float | None, style: str) -> str | None:
    return None if value is None else style.format(value)


def render(machine: Mapping[str, Any], results: Sequence[Measurement]) -> str:
    def ratios(result: Measurement) -> dict[str, str | None]:
        ours, of = result.seconds.get("ours"), result.seconds.get
        untuned = _ratio(result.best_peer(), of("ours-transformers"))
        sharing = _ratio(result.tokens_given, result.tokens_distinct)
        return {
            "x transformers at its best": _shown(_ratio(result.best_peer(), ours), "{:.2f}"),
            "x padded batches": _shown(_ratio(of("transformers-padded"), ours), "{:.2f}"),
            "x llama.cpp": _shown(_ratio(of("llama.cpp"), ours), "{:.2f}"),
            "x OpenVINO": _shown(_ratio(of("openvino"), ours), "{:.2f}"),
            "x vLLM": _shown(_ratio(of("vllm"), ours), "{:.2f}"),
            "of the limit": _shown(_ratio(_limit_seconds(result, results), ours), "{:.0%}"),
            "their layers on our tree, x their best": _shown(untuned, "{:.2f}"),
            "that, of the sharing's gain": _shown(untuned and sharing and untuned / sharing, "{:.0%}"),
            "one call a row, of batched": _shown(_ratio(ours, of("ours-single")), "{:.0%}"),
            "tokenizing and packing": _shown(_ratio(result.preparing_seconds, ours), "{:.1%}"),
            "scores": _score_check(result),
        }

    def rates(result: Measurement) -> dict[str, str | None]:
        times = result.seconds | {"the limit": _limit_seconds(result, results)}
        return {
            "rows": str(result.rows),
            "given / distinct": _shown(_ratio(result.tokens_given, result.tokens_distinct), "{:.2f}"),
            **{way: _shown(_ratio(result.tokens_given, seconds), "{:,.0f}") for way, seconds in times.items()},
        }

    products = [
        f"- {dtype}: " + "; ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in _best_rates(results, dtype).items())
        for dtype in dict.fromkeys(result.dtype for result in results)
    ]
    sections = [
        ", ".join(f"{name}: {value}" for name, value in machine.items()),
        "Our speed:",
        _table(results, ratios),
        "Tokens given a second:",
        _table(results, rates),
        "Large matrix products, GFLOP/s:",
        "\n".join(products),
    ]
    return "\n\n".join(sections) + "\n"


def draw(machine: Mapping[str, Any], results: Sequence[Measurement], file: Path) -> None:
    """Speed as a multiple of transformers at its best, or of the first contender if that did not run."""
    dtypes = list(dict.fromkeys(result.dtype for result in results))
    ways = list(dict.fromkeys(way for result in results for way in result.seconds))
    figure = import_extra("matplotlib.figure", "benchmark", "The plot").Figure(
        (11, 1 + 3 * len(dtypes)), layout="constrained"
    )
    width = 0.85 / len(ways)
    for axes, dtype in zip(figure.subplots(len(dtypes), squeeze=False)[:, 0], dtypes, strict=True):
        shown = [result for result in results if result.dtype == dtype]
        for place, result in enumerate(shown):
            base = result.best_peer() or next(iter(result.seconds.values()))
            for slot, (way, seconds) in enumerate(result.seconds.items()):
                middle = place + (slot - (len(result.seconds) - 1) / 2) * width
                bar = axes.bar(middle, _ratio(base, seconds), width, color=f"C{ways.index(way)}", label=way)
                axes.bar_label(bar, fmt="%.1f", fontsize=8)
            limit = _ratio(base, _limit_seconds(result, results))
            axes.hlines(limit, place - 0.45, place + 0.45, "black", "dashed", linewidth=1, label="the limit")
        axes.set_xticks(range(len(shown)), [result.workload for result in shown])
        axes.set_ylabel("x transformers at its best" if shown[0].best_peer() else f"x {ways[0]}")
        axes.set_title(dtype, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False, fontsize=9)
    figure.suptitle(f"{machine['model']} on {machine['device']}, {machine['threads']} threads")
    figure.savefig(file, dpi=110)
