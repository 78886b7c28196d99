"""Whether an answer's value is the gold's. Each type of gold has one rule."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from mindspeed_reward.scorers.answers.questions import asks_for_all, asks_for_order
from mindspeed_reward.scorers.math.arithmetic import Arithmetic
from mindspeed_reward.scorers.math.equality import is_near, same_quantity
from mindspeed_reward.scorers.math.intervals import same_numbers
from mindspeed_reward.scorers.math.lexer import spelling, tokenize
from mindspeed_reward.scorers.math.relations import difference, is_equation, is_name, same_inequality
from mindspeed_reward.scorers.math.values import (
    Date,
    Intervals,
    Node,
    Numeral,
    Quantity,
    Relation,
    Sequence,
    Set,
    Text,
    Time,
    Value,
    number,
)

# How far `\approx` may be off.
_ROUNDING = 0.05
_ASKS_FOR_BASE = re.compile("base|binary|octal|hexa|进制", re.IGNORECASE)
_VECTOR_MARKS = ("()", "⟨⟩", "matrix")


@dataclass(frozen=True)
class Comparer:
    arithmetic: Arithmetic
    # The question shows whether order matters, and whether `2a + b = 7` names what was asked for.
    question: str = ""
    # How far off the gold may be, as a share of itself.
    slack: float = 0.0

    def same(self, gold: Value, given: Value) -> bool:
        if gold == given:
            return True
        if isinstance(gold, Text) or isinstance(given, Text):
            return self._same_text(gold, given)
        if any(map(_is_region, (gold, given))) and same_numbers(gold, given, self.arithmetic):
            return True
        if isinstance(given, Set) and given.joined_by != "braces" and not isinstance(gold, Set | Sequence):
            # One value, said twice. "2 hours, or 120 minutes" says it again in another unit.
            first, *rest = given.items
            return self.same(gold, first) and all(self.same(gold, item) or _is_converted(first, item) for item in rest)
        if isinstance(given, Sequence) and not given.marks and not isinstance(gold, Set | Sequence):
            return all(self.same(gold, item) for item in given.items)
        if isinstance(gold, Relation):
            return self._same_relation(gold, given)
        if isinstance(given, Relation):
            return any(self.same(gold, claim) for claim in self._claims(given))
        if isinstance(gold, Set | Sequence) or isinstance(given, Set | Sequence):
            return self._same_collection(gold, given)
        if isinstance(gold, Quantity) and isinstance(given, Quantity):
            return not self._restates_question(gold, given) and same_quantity(gold, given, self.arithmetic, self.slack)
        return self._same_literal(gold, given)

    def _same_text(self, gold: Value, given: Value) -> bool:
        """Text equals only the same text, or the product or the list that its letters make."""
        text, other = (gold, given) if isinstance(gold, Text) else (given, gold)
        assert isinstance(text, Text)
        if isinstance(other, Quantity) and text.product:
            return not other.unit and self.arithmetic.equal(text.product, other.formula)
        if isinstance(other, Set) and other.joined_by != "or":
            letters = ["".join(item.spelling) if isinstance(item, Quantity) else "?" for item in other.items]
            written = "".join(text.spelling)
            is_set = other is gold and not asks_for_order(self.question) and len(letters) == 2
            return written.isupper() and letters == (sorted(written) if is_set else list(written))
        return False

    def _same_literal(self, gold: Value, given: Value) -> bool:
        if isinstance(gold, Date) and isinstance(given, Date):
            same_day = (gold.month, gold.day) == (given.month, given.day)
            same_year = gold.year in (None, given.year)
            return same_day and same_year and gold.is_order_known == given.is_order_known
        if isinstance(gold, Time) and isinstance(given, Time):
            halves = [time.has_half or time.hour > 12 for time in (gold, given)]
            hours = 24 if halves[0] == halves[1] else 12
            same_rest = (gold.minute, gold.second or 0) == (given.minute, given.second or 0)
            return (gold.hour - given.hour) % hours == 0 and same_rest
        if isinstance(gold, Numeral) and isinstance(given, Quantity):  # The base may go unsaid, as a unit may.
            return "".join(given.spelling).upper() == gold.digits and not given.unit
        if isinstance(gold, Quantity) and isinstance(given, Numeral):
            is_asked = given.base == 10 or _ASKS_FOR_BASE.search(self.question)
            return bool(is_asked) and "".join(gold.spelling).upper() == given.digits
        if isinstance(gold, Time) and isinstance(given, Quantity) and gold.has_half:
            return not gold.minute and not given.unit and given.formula == number(gold.hour % 12 or 12)
        return self._same_ratio(gold, given)

    def _same_ratio(self, gold: Value, given: Value) -> bool:
        first, second = _ratio_terms(gold, is_gold=True), _ratio_terms(given, is_gold=False)
        if not first or len(first) != len(second):
            return False
        shares = [
            [Node("product", (term, Node("inverse", (terms[-1],)))) for term in terms] for terms in (first, second)
        ]
        return all(map(self.arithmetic.equal, *shares))

    def _same_collection(self, gold: Value, given: Value) -> bool:
        if any(isinstance(value, Sequence) and value.marks == ":" for value in (gold, given)):
            return self._same_ratio(gold, given)
        if isinstance(gold, Set) and len(gold.items) == 1 and not isinstance(given, Set):
            return self.same(gold.items[0], given)
        if isinstance(given, Set) and len(given.items) == 1 and not isinstance(gold, Set):
            return self.same(gold, given.items[0])
        if not (isinstance(gold, Set | Sequence) and isinstance(given, Set | Sequence)):
            return False
        wanted, offered = _items(gold), _items(given)
        if len(wanted) != len(offered) or not _marks_agree(gold, given):
            return False
        if not self._is_ordered(gold, given):
            return self._in_any_order(wanted, offered)
        return not (isinstance(given, Set) and given.joined_by in ("or", "braces")) and all(
            map(self.same, wanted, offered)
        )

    def _is_ordered(self, gold: Set | Sequence, given: Set | Sequence) -> bool:
        names = [{_name(item) for item in value.items} - {None} for value in (gold, given)]
        if len(names[0]) > 1:  # Only their order tells x from y in `2, 1`.
            return not names[1]
        if isinstance(gold, Sequence):
            return True
        if gold.joined_by in ("or", "braces"):
            return False
        if len(names[1]) > 1 or asks_for_order(self.question):
            return True
        # Nobody lists a set as `3, 1, 2`, or with a member twice.
        letters = ["".join(item.spelling) if isinstance(item, Quantity) else "" for item in gold.items]
        if all(len(letter) == 1 and letter.isalpha() for letter in letters) and not asks_for_all(self.question):
            return letters != sorted(set(letters))
        numbers = [_plain_number(item) for item in gold.items]
        if None in numbers or asks_for_all(self.question):
            return False
        steps = {(later > earlier) - (later < earlier) for earlier, later in pairwise(numbers)}  # type: ignore[operator]
        return len(steps) > 1 and min(numbers) >= 0  # type: ignore[type-var,operator]

    def _in_any_order(self, wanted: tuple[Value, ...], offered: tuple[Value, ...]) -> bool:
        left = list(offered)
        for item in wanted:
            match = item if item in left else next((other for other in left if self.same(item, other)), None)
            if match is None:
                return False
            left.remove(match)
        return True

    def _same_relation(self, gold: Relation, given: Value) -> bool:
        if not is_equation(gold):
            return isinstance(given, Relation) and same_inequality(gold, given, self.arithmetic)
        if is_name(gold.sides[0], gold.sides[-1]):
            expected = gold.sides[-2:] if gold.signs[-1] == "≈" and len(gold.sides) > 2 else gold.sides[-1:]
            if not isinstance(given, Relation):
                return any(self.same(value, given) for value in expected)
            claims = [] if self._names_differ(gold.sides[0], given.sides[0]) else self._claims(given)
            if any(self.same(value, claim) for value in expected for claim in claims):
                return True
        # `y = 2x + 1` is `2x - y + 1 = 0`.
        if not (isinstance(given, Relation) and gold.signs == given.signs == ("=",)):
            return False
        if all(map(self.same, gold.sides, given.sides)):
            return True
        first, second = difference(*gold.sides), difference(*given.sides)
        return bool(first and second and first.variables() and self.arithmetic.factor(first, second))

    def _names_differ(self, gold: Value, given: Value) -> bool:
        """`y = 5` is not `x = 5`, but `f(x) = 2x` may be written `y = 2x`."""
        if isinstance(gold, Quantity) and isinstance(given, Quantity) and given.formula.variables():
            calls = [side.formula.operation == "call" for side in (gold, given)]
            return calls[0] == calls[1] and not self.arithmetic.equal(gold.formula, given.formula)
        return isinstance(gold, Sequence | Text) and type(given) is type(gold) and gold != given

    def _claims(self, given: Relation) -> list[Value]:
        """The values that an equation puts forward: the 3 of `x = 3`, but not the 0 of `2x + y = 0`."""
        if given.signs == ("∈",) and isinstance(given.sides[1], Set):
            return [given.sides[1]]
        if not is_equation(given):
            return []
        first, before_last, last = given.sides[0], given.sides[-2], given.sides[-1]
        if not (is_name(first, last) or is_name(before_last, last) or self._was_asked(first)):
            return []
        if not (isinstance(before_last, Quantity) and isinstance(last, Quantity)) or before_last.formula.variables():
            return [last]
        if given.signs[-1] == "≈":
            return [before_last, last] if is_near(before_last.formula, last.formula, self.arithmetic, _ROUNDING) else []
        # `4 = 9` is two guesses.
        numbers = [_plain_number(side) for side in (before_last, last)]
        return [] if None not in numbers and numbers[0] != numbers[1] and before_last.unit == last.unit else [last]

    def _was_asked(self, value: Value) -> bool:
        return isinstance(value, Quantity) and self._question_has(value, r"(?<![-+\d]){}(?![-+=<>^\d])")

    def _restates_question(self, gold: Quantity, given: Quantity) -> bool:
        """`30 + 48` does not answer "What is 30 + 48?". A fraction is a value, unless it comes out whole."""
        if (value := _plain_number(gold)) is None:
            return False
        is_sum = re.search(r"[\d)][-+*^/]" if value.denominator == 1 else r"[\d)][-+*^]", "".join(given.spelling))
        return bool(is_sum) and self._question_has(given, r"(?<![\d.]){}(?!\d)")

    def _question_has(self, quantity: Quantity, pattern: str) -> bool:
        question = "".join(spelling(tokenize(self.question)))
        question, formula = (re.sub("[{}]", "", text) for text in (question, "".join(quantity.spelling)))
        return re.search(pattern.format(re.escape(formula)), question) is not None


def _is_converted(first: Value, second: Value) -> bool:
    if not (isinstance(first, Quantity) and isinstance(second, Quantity)):
        return False
    amounts = [_plain_number(quantity) for quantity in (first, second)]
    sizes = [quantity.unit.size() for quantity in (first, second)]
    if not (amounts[0] and amounts[1] and sizes[0] and sizes[1]):
        return False
    return sizes[0][0] == sizes[1][0] and amounts[0] * sizes[0][1] == amounts[1] * sizes[1][1]


def _is_region(value: Value) -> bool:
    if isinstance(value, Set):
        return any(map(_is_region, value.items))
    return isinstance(value, Intervals) or (isinstance(value, Relation) and not is_equation(value))


def _plain_number(value: Value) -> Fraction | None:
    if not isinstance(value, Quantity):
        return None
    is_negative = value.formula.operation == "negative"
    operation, operands = value.formula.operands[0] if is_negative else value.formula
    return operands[0] * (-1 if is_negative else 1) if operation == "number" else None


def _name(value: Value) -> str | None:
    """The x of `x_1 = 3`."""
    if isinstance(value, Relation) and is_equation(value) and isinstance(value.sides[0], Quantity | Text):
        return "".join(value.sides[0].spelling).partition("_")[0]
    return None


def _items(collection: Set | Sequence) -> tuple[Value, ...]:
    """Its members. Those of a matrix with one row or one column are its cells."""
    if isinstance(collection, Sequence) and collection.marks == "matrix":
        rows = [row.items for row in collection.items if isinstance(row, Sequence)]
        if len(rows) == 1 or all(len(row) == 1 for row in rows):
            return tuple(cell for row in rows for cell in row)
    return collection.items


def _marks_agree(gold: Set | Sequence, given: Set | Sequence) -> bool:
    """Brackets may be left out, except that those around two numbers say which ends an interval has."""
    first, second = (value.marks if isinstance(value, Sequence) else "" for value in (gold, given))
    if first == second == "matrix":
        return len(gold.items) == len(given.items)
    if isinstance(gold, Set) and second:  # A point is not a set of solutions.
        return len({_name(item) for item in gold.items}) > 1 or (gold.joined_by == "," and len(gold.items) > 2)
    return (
        first == second
        or len(_items(gold)) != 2
        or {first, second} <= {"", *_VECTOR_MARKS}
        or "matrix" in (first, second)
    )


def _ratio_terms(value: Value, is_gold: bool) -> list[Node]:
    """The terms of a ratio, or of a number as a ratio to 1. 3:10 may be a ratio, but nobody leaves one as 4:30."""
    if isinstance(value, Sequence) and value.marks == ":":
        return [item.product or item.formula for item in value.items if isinstance(item, Quantity)]
    if isinstance(value, Time) and not value.has_half:
        terms = [value.hour, value.minute, *([] if value.second is None else [value.second])]
        is_ratio = min(terms[1:]) >= 10 and (math.gcd(*terms) == 1 or not is_gold)
        return list(map(number, terms)) if is_ratio else []
    return [value.formula, number(1)] if isinstance(value, Quantity) and not value.unit else []
