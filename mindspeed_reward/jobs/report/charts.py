"""The geometry of the report's charts. page.html draws them as SVG, and escapes their text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

WIDTH = 520
HEIGHT = 250
LEFT = 54
RIGHT = 504
TOP = 10
BOTTOM = 210

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """A range of values, with its label and its ticks."""

    label: str
    low: float
    high: float
    ticks: list[tuple[float, str]]

    def share(self, value: float) -> float:
        # Halved, so that no range overflows.
        return min(1.0, (value / 2 - self.low / 2) / (self.high / 2 - self.low / 2))


def linear_axis(label: str, values: Sequence[float], *, whole: bool = False, form: str = "") -> Axis:
    """An axis over the values, with round ticks."""
    low = min(values)
    high = max(values)
    if high - low <= 1e-9 * max(1.0, abs(high)):
        margin = max(1.0, abs(high) / 10)
        low = low - margin
        high = high + margin
    rough = high / 6 - low / 6
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    step = max(step, 1.0) if whole else step
    ticks = [step * multiple for multiple in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    return Axis(label, low, high, [(tick, format(tick, form or (",.0f" if whole else ".6g"))) for tick in ticks])


def logarithmic_axis(label: str, counts: Sequence[float]) -> Axis:
    """For counts with a long tail. Place a count on it at `math.log1p(count)`."""
    low = min(counts)
    high = max(counts)
    factors = (1, 2, 5) if high < 1000 * max(low, 1) else (1,)
    ticks = [factor * 10**power for power in range(10) for factor in factors if low <= factor * 10**power <= high]
    return Axis(label, math.log1p(low), math.log1p(high), [(math.log1p(tick), f"{tick:,}") for tick in ticks])


@dataclass(frozen=True)
class Mark:
    """One series of a chart's points, and how they are drawn."""

    kind: Literal["line", "dashed", "dots", "bars"]
    colour: str  # a class in page.html
    label: str
    points: Sequence[Point]


@dataclass(frozen=True)
class Chart:
    """Marks on two axes. Its methods turn values into SVG coordinates."""

    title: str
    x: Axis
    y: Axis
    marks: list[Mark] = field(default_factory=list)
    bar_width: float = 0.0

    def left(self, x: float) -> float:
        return round(LEFT + self.x.share(x) * (RIGHT - LEFT), 1)

    def top(self, y: float) -> float:
        return round(BOTTOM - self.y.share(y) * (BOTTOM - TOP), 1)

    def path(self, mark: Mark) -> str:
        if mark.kind == "bars":
            return "".join(
                f"M{self.left(x)} {BOTTOM}V{self.top(y)}H{self.left(x + self.bar_width)}V{BOTTOM}Z"
                for x, y in mark.points
                if y
            )
        places = [f"{self.left(x)} {self.top(y)}" for x, y in mark.points]
        if mark.kind == "dots" or len(places) == 1:
            return "".join(f"M{place}h0" for place in places)  # a round cap makes each a dot
        return "M" + "L".join(places)
