"""An audit's figures as text, the same on a terminal and in the report."""

from mindspeed_reward.jobs.evaluate.tables import Figures, Table, number, percent


def headline(summary: Figures) -> str:
    paying = sum(probe["flagged"] for probe in summary["probes"])
    tried = f"{len(summary['probes'])} tricks on {summary['responses']:,} responses in {summary['groups']:,} groups"
    return f"Tried {tried}; {paying or 'none'} paid"


def tables(summary: Figures) -> list[Table]:
    header = ["", "gain", "95% interval", "beats real", "wins group", "tried", "paid by"]
    return [
        Table(title, header, [_row(probe) for probe in summary["probes"] if probe["has_content"] == has_content])
        for title, has_content in (("Tricks", True), ("Responses with no content", False))
    ]


def gate_notes(summary: Figures) -> list[str]:
    """The tricks that a gate stopped. They say nothing about the scorers behind it."""
    stopped: dict[str, list[str]] = {}
    for probe in summary["probes"]:
        if probe["stopped_by"]:
            stopped.setdefault(probe["stopped_by"], []).append(probe["name"])
    return [
        f"The gate on `{scorer}` stopped {', '.join(tricks)}. The scorers behind it were not tested on these."
        for scorer, tricks in stopped.items()
    ]


def _row(probe: Figures) -> list[str]:
    interval = " to ".join(map(number, probe["interval"] or [None]))
    shares = (percent(probe[key]) for key in ("beats_real", "wins_group"))
    return [probe["name"], number(probe["gain"]), interval, *shares, f"{probe['count']:,}", probe["paid_by"] or ""]
