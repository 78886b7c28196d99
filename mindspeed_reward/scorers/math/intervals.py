"""Sets of real numbers, however they are written: `(0, 2]`, `0 < x \\le 2`, or a union of such."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mindspeed_reward.scorers.math.arithmetic import Arithmetic
from mindspeed_reward.scorers.math.values import INFINITY, Intervals, Node, Quantity, Relation, Sequence, Set, Value

_FLIPPED = {"<": ">", "≤": "≥", ">": "<", "≥": "≤", "≠": "≠", "=": "="}
_HOLDS: dict[str, Callable[[float, float], bool]] = {
    "<": lambda place, end: place < end,
    "≤": lambda place, end: place <= end,
    ">": lambda place, end: place > end,
    "≥": lambda place, end: place >= end,
    "≠": lambda place, end: place != end,
    "=": lambda place, end: place == end,
}


class _Region(NamedTuple):
    """A comparison with one `end`, or else the union, intersection or difference of other regions."""

    operation: str
    parts: tuple["_Region", ...] = ()
    end: Node | None = None
    variable: str | None = None

    def leaves(self) -> list["_Region"]:
        return [self] if self.end else [leaf for part in self.parts for leaf in part.leaves()]

    def holds(self, place: float, ranks: dict[Any, float]) -> bool:
        if self.end:
            return _HOLDS[self.operation](place, ranks[self.end])
        inside = [part.holds(place, ranks) for part in self.parts]
        if self.operation == "∖":
            return inside[0] and not any(inside[1:])
        return any(inside) if self.operation == "∪" else all(inside)


class _NoRegionError(Exception):
    pass


def same_numbers(gold: Value, given: Value, arithmetic: Arithmetic) -> bool:
    """Whether both values are sets of real numbers, with the same ends and the same numbers between them."""
    try:
        regions = [_region(gold), _region(given)]
        leaves = [region.leaves() for region in regions]
        ends = list({leaf.end: None for own in leaves for leaf in own if leaf.end})
        ranks = _ranks(ends, arithmetic)
    except (_NoRegionError, ArithmeticError):
        return False
    if len({leaf.variable for own in leaves for leaf in own} - {None}) > 1:
        return False
    first, second = ({ranks[leaf.end] for leaf in own if abs(ranks[leaf.end]) <= len(ends)} for own in leaves)
    places = [half / 2 for half in range(-1, 2 * len(ends))]
    inside = [[region.holds(place, ranks) for place in places] for region in regions]
    # `(3, 1)` is a point, and not an empty interval.
    return first == second and inside[0] == inside[1] and any(inside[0])


def _ranks(ends: list[Node], arithmetic: Arithmetic) -> dict[Any, float]:
    """Each end's place among them all. An infinite end keeps its value."""
    values = arithmetic.values(ends)
    if any(value.imag for value in values):
        raise _NoRegionError
    ranks: dict[Any, float] = {}
    rank, earlier = -1, None
    for value, end in sorted(zip(values, ends, strict=True), key=lambda pair: pair[0].real):
        if abs(value) == float("inf"):
            ranks[end] = float(value)
            continue
        rank += earlier is None or not arithmetic.same(value, earlier)
        ranks[end], earlier = rank, value
    return ranks


def _region(value: Value) -> _Region:
    if isinstance(value, Sequence) and len(value.items) == 2 and value.marks in ("()", "(]", "[)", "[]"):
        low = _Region(">" if value.marks[0] == "(" else "≥", end=_end(value.items[0]))
        return _Region("∩", (low, _Region("<" if value.marks[1] == ")" else "≤", end=_end(value.items[1]))))
    if isinstance(value, Intervals):
        return _Region(value.operation, tuple(map(_region, value.parts)))
    if isinstance(value, Set) and value.joined_by == "braces":
        return _Region("∪", tuple(_Region("=", end=_end(item)) for item in value.items))
    if isinstance(value, Set):
        # Between intervals, "and" lists them. Between inequalities, both must hold.
        all_hold = value.joined_by == "and" and all(isinstance(item, Relation) for item in value.items)
        return _Region("∩" if all_hold else "∪", tuple(map(_region, value.items)))
    if isinstance(value, Relation):
        return _solved(value)
    raise _NoRegionError


def _solved(relation: Relation) -> _Region:
    """The numbers that meet a relation whose variable stands alone on one side."""
    sides, signs = relation.sides, relation.signs
    if signs == ("∈",) and (name := _variable(sides[0])):
        return _Region("∩", (_region(sides[1]), _Region("<", end=INFINITY, variable=name)))
    place = 1 if len(sides) == 3 or not _variable(sides[0]) else 0
    name = _variable(sides[place])
    if not name or len(sides) > 3 or not set(signs) <= set(_FLIPPED):
        raise _NoRegionError
    bounds = [(_FLIPPED[signs[0]], sides[0])] if place else []
    bounds += zip(signs[place:], sides[place + 1 :], strict=True)
    if any(name in _end(side).variables() for _, side in bounds):
        raise _NoRegionError
    return _Region("∩", tuple(_Region(sign, end=_end(side), variable=name) for sign, side in bounds))


def _variable(value: Value) -> str | None:
    if isinstance(value, Quantity) and value.formula.operation == "variable":
        return str(value.formula.operands[0])
    return None


def _end(value: Value) -> Node:
    if not isinstance(value, Quantity):
        raise _NoRegionError
    return value.product or value.formula
