"""The types of value that a gold answer or a response's answer is read as."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

from mindspeed_reward.scorers.math.units import NO_UNIT, Unit


class Node(NamedTuple):
    """A formula's tree. The operands are nodes, except that a leaf has its Fraction or its name."""

    operation: str
    operands: tuple[Any, ...]

    def variables(self) -> set[str]:
        names = {self.operands[0]} if self.operation in ("variable", "call") else set()
        return names.union(*(operand.variables() for operand in self.operands if isinstance(operand, Node)))

    def uses(self, operation: str) -> bool:
        inner = (operand for operand in self.operands if isinstance(operand, Node))
        return self.operation == operation or any(operand.uses(operation) for operand in inner)


def number(value: Fraction | int) -> Node:
    return Node("number", (Fraction(value),))


INFINITY = Node("constant", ("∞",))
MINUS_INFINITY = Node("negative", (INFINITY,))


@dataclass(frozen=True)
class Quantity:
    """A number or a formula, with its unit."""

    formula: Node
    unit: Unit = NO_UNIT
    # The formula's tokens.
    spelling: tuple[str, ...] = field(default=(), compare=False)
    # Where the unit may be a variable, as in `3m`: the product that it would then be.
    product: Node | None = None
    # The product is as likely as the unit, so the other side may not leave the unit out.
    needs_unit: bool = False


@dataclass(frozen=True)
class Numeral:
    digits: str
    base: int


@dataclass(frozen=True)
class Date:
    year: int | None
    month: int
    day: int
    # False for 04/12/2029, whose month and day may be the other way round.
    is_order_known: bool = True


@dataclass(frozen=True)
class Time:
    hour: int
    minute: int
    second: int | None
    # Whether it says a.m. or p.m.
    has_half: bool


@dataclass(frozen=True)
class Sequence:
    """Values in an order: a point, a vector, a ratio, the blanks of a question, or the rows of a matrix or grid."""

    items: tuple["Value", ...]
    # Its brackets, such as "(]", or ":" for a ratio, "matrix" for a matrix, or "" for none.
    marks: str = ""


@dataclass(frozen=True)
class Set:
    """Values in no order, unless they are only listed and the question asks for one."""

    items: tuple["Value", ...]
    joined_by: Literal["braces", ",", "and", "or"]


@dataclass(frozen=True)
class Relation:
    """An equation, an inequality or a chain of them. A side that is Text is a name, as in "Area = 7"."""

    sides: tuple["Value", ...]
    signs: tuple[str, ...]


@dataclass(frozen=True)
class Intervals:
    """A union, an intersection or a difference of sets of real numbers."""

    operation: str
    parts: tuple["Value", ...]


@dataclass(frozen=True)
class Text:
    """Words, or anything that could not be read whole as another type."""

    spelling: tuple[str, ...]
    # For bare letters, such as `abc`: the product that they may be.
    product: Node | None = field(default=None, compare=False)


Value: TypeAlias = Quantity | Numeral | Date | Time | Sequence | Set | Relation | Intervals | Text


def type_name(value: Value) -> str:
    """The type, as `extras` and reasons name it."""
    if isinstance(value, Quantity):
        return "formula" if value.formula.variables() else "number"
    if isinstance(value, Relation):
        return "equation" if set(value.signs) <= {"=", "≈"} else "inequality"
    if isinstance(value, Sequence) and value.marks in ("[]", "[)", "(]") and len(value.items) == 2:
        return "interval"
    return "interval" if isinstance(value, Intervals) else type(value).__name__.lower()
