"""Equations and inequalities."""

import re

from mindspeed_reward.scorers.math.arithmetic import Arithmetic
from mindspeed_reward.scorers.math.values import Node, Quantity, Relation, Sequence, Text, Value, number

_FLIPPED = {">": "<", "≥": "≤"}


def is_equation(relation: Relation) -> bool:
    return set(relation.signs) <= {"=", "≈"}


def is_name(left: Value, right: Value) -> bool:
    """Whether `left = right` gives a value, as `f(2) = 3`, `a + b = 7` and `3 + 4 = 7` do. `2x + y = 0` does not."""
    if not isinstance(left, Quantity):
        return isinstance(left, Text | Sequence)
    if not left.formula.variables() or left.formula.operation in ("variable", "call"):
        return True
    if _has_number(left.formula) and not re.match(r"\\(?:sin|cos|tan)", left.spelling[0]):
        return False
    is_curve = isinstance(right, Quantity) and (right.formula == number(0) or right.formula.variables())
    return not (is_curve and left.formula.operation == "sum")


def _has_number(formula: Node) -> bool:
    inner = (operand for operand in formula.operands if isinstance(operand, Node) and formula.operation != "call")
    return formula.operation == "number" or any(map(_has_number, inner))


def difference(left: Value, right: Value) -> Node | None:
    """`left - right`, if both are formulas. A unit would be lost in it."""
    formulas = [
        side.product or side.formula
        for side in (left, right)
        if isinstance(side, Quantity) and (side.product or not side.unit)
    ]
    return Node("sum", (formulas[0], Node("negative", (formulas[1],)))) if len(formulas) == 2 else None


def same_inequality(gold: Relation, given: Relation, arithmetic: Arithmetic) -> bool:
    """Whether two chains say the same, link for link. Either may be written backwards."""
    wanted, offered = _links(gold), _links(given)
    return len(wanted) == len(offered) and any(
        all(_same_link(first, second, arithmetic) for first, second in zip(wanted, links, strict=True))
        for links in (offered, offered[::-1])
    )


def _links(relation: Relation) -> list[tuple[str, Node | None]]:
    """Each link as its sign and the formula that it compares with 0. None of them has > or ≥."""
    return [
        (_FLIPPED[sign], difference(right, left)) if sign in _FLIPPED else (sign, difference(left, right))
        for sign, left, right in zip(relation.signs, relation.sides, relation.sides[1:], strict=False)
    ]


def _same_link(first: tuple[str, Node | None], second: tuple[str, Node | None], arithmetic: Arithmetic) -> bool:
    (sign, gold), (given_sign, given) = first, second
    if sign != given_sign or sign == "∈" or gold is None or given is None:
        return False
    factor = arithmetic.factor(gold, given) if gold.variables() else None
    return factor is not None and (factor > 0 or sign in "=≠")
