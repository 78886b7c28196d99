"""Whether two numbers or formulas, with their units, are the same."""

import math
import re
from fractions import Fraction

from mindspeed_reward.scorers.math.arithmetic import Arithmetic
from mindspeed_reward.scorers.math.values import Node, Quantity, number

_SHARES = {"%": 100, "‰": 1000}
_DECIMAL = re.compile(r"-?(\d*)\.(\d+)")
_FEWEST_PLACES = 6
_FEWEST_DIGITS = 4
# With this many digits, a decimal came from a float, and its last ones are noise.
_FLOAT_DIGITS = 15


def same_quantity(gold: Quantity, given: Quantity, arithmetic: Arithmetic, slack: float = 0.0) -> bool:
    """`slack` is how far off the gold may be, as a share of itself."""
    if gold.product or given.product:
        products = [side.product or (None if side.unit else side.formula) for side in (gold, given)]
        if products[0] and products[1] and arithmetic.equal(products[0], products[1]):
            return True
    if (gold.needs_unit and not given.unit) or (given.needs_unit and not gold.unit):
        return False
    if not gold.unit.agrees_with(given.unit):
        return False
    tolerance = _tolerance(gold, given)
    if _same_formula(gold.formula, given.formula, arithmetic, tolerance, slack):
        return True
    # 12.5% is 12.5 to a question that asks for a percentage, and 0.125 to one that does not.
    for symbol, whole in _SHARES.items():
        for share, other in ((gold, given), (given, gold)):
            if share.unit.is_just(symbol) and not other.unit:
                scaled = Node("product", (other.formula, number(whole)))
                scaled_tolerance = tolerance * (whole if _places(other) else 1)
                return _same_formula(share.formula, scaled, arithmetic, scaled_tolerance, slack)
    return False


def is_near(first: Node, second: Node, arithmetic: Arithmetic, share: float) -> bool:
    return _same_formula(first, second, arithmetic, Fraction(0), share)


def _same_formula(gold: Node, given: Node, arithmetic: Arithmetic, tolerance: Fraction, slack: float) -> bool:
    if not (tolerance or slack) or gold.variables() or given.variables():
        return arithmetic.equal(gold, given)
    try:
        first, second, allowed, share = arithmetic.values((gold, given, number(tolerance), number(Fraction(slack))))
        return bool(first == second or abs(first - second) <= max(allowed, abs(first) * share) < math.inf)
    except ArithmeticError:
        return False


def _places(quantity: Quantity) -> int:
    decimal = _DECIMAL.fullmatch("".join(quantity.spelling))
    return len(decimal[2]) if decimal else 0


def _digits(quantity: Quantity) -> int:
    return len("".join(quantity.spelling).replace(".", "").lstrip("-0")) if _places(quantity) else 0


def _tolerance(gold: Quantity, given: Quantity) -> Fraction:
    """A decimal may be the other value, rounded to six places or more and to four significant digits or more."""
    if _places(gold) == _places(given):
        return Fraction(0)
    longer, shorter = sorted((gold, given), key=_places, reverse=True)
    rounded = shorter if _places(shorter) else longer
    if _digits(longer) >= _FLOAT_DIGITS and _places(longer) >= _FEWEST_PLACES:
        noise = Fraction(10) ** (_digits(longer) - _FLOAT_DIGITS - _places(longer))
    else:
        noise = Fraction(0)
    # A whole number is exact: 5.0000001 is not 5.
    is_whole = not _places(shorter) and "".join(shorter.spelling).lstrip("-").isdigit()
    if is_whole or _places(rounded) < _FEWEST_PLACES or _digits(rounded) < _FEWEST_DIGITS:
        return noise
    return max(noise, Fraction(1, 2 * 10 ** _places(rounded)))
