"""Evaluating formulas. Two formulas are equal if they have the same value at each of several points."""

import math
import zlib
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from mindspeed_reward.scorers.math.values import Node

# At each point every variable has a value of its own: near 1, small, large, and twice with either sign. The last
# points are far out, and only for formulas with steps or corners: ⌊n/40⌋ and ⌊n/50⌋ agree at the others.
_SCALES = (1, Fraction(1, 4), 9, 3, 3, -3, 97, -97, 10_007, -10_007)
_FIRST_SIGNED = 3
_FIRST_FAR = 6
_PIECEWISE = ("abs", "floor", "ceil", "max", "min")
_DIGITS = 300
# Rounding spoils the last digits.
_TRUSTED_DIGITS = 250
_AS_IN_MPMATH = ("sinh", "cosh", "tanh", "coth", "ln", "log", "exp", "factorial", "binomial", "power")


class NeedsProcessError(Exception):
    """A calculation that may take long, so it must run in a process that can be killed."""


class _IrrationalError(NeedsProcessError):
    pass


class Arithmetic:
    """Exact arithmetic on small fractions, which is safe in the caller. It raises NeedsProcessError for the rest."""

    most_bits: float = 20_000

    def values(self, formulas: Iterable[Node], point: int = 0) -> list[Any]:
        """The formulas' values, all of one type. Raises ArithmeticError where one is undefined."""
        return [self._exact(formula, point) for formula in formulas]

    def same(self, first: Any, second: Any) -> bool:
        return bool(first == second)

    def equal(self, first: Node, second: Node) -> bool:
        if first == second:
            return True
        compared = False
        for point in range(_point_count(first, second)):
            try:
                if not self.same(*self.values((first, second), point)):
                    return False
                compared = True
            except ArithmeticError:
                # `\ln|x|` is defined where `\ln x` is not.
                with_abs = [formula for formula in (first, second) if formula.uses("abs")]
                if point >= _FIRST_SIGNED and len(with_abs) == 1 and self._is_defined(with_abs[0], point):
                    return False
        return compared

    def factor(self, first: Node, second: Node) -> Any:
        """The real constant, other than 0, by which `second` is multiplied to give `first`. None if there is none."""
        try:
            quotient = Node("product", (first, Node("inverse", (second,))))
            ratios = self._alike([self.values([quotient], point)[0] for point in range(_FIRST_SIGNED)])
        except ArithmeticError:
            return None
        is_constant = all(self.same(ratios[0], ratio) for ratio in ratios)
        return ratios[0].real if is_constant and ratios[0] != 0 and not ratios[0].imag else None

    def _is_defined(self, formula: Node, point: int) -> bool:
        try:
            self.values([formula], point)
        except ArithmeticError:
            return False
        return True

    def _alike(self, values: list[Any]) -> list[Any]:
        return values

    def _exact(self, formula: Node, point: int) -> Any:
        operation, operands = formula
        if operation == "number":
            return operands[0]
        if operation == "variable":
            return _sample(operands[0], point)
        if operands == ("∞",):
            return math.inf
        if operation == "call":
            arguments = [self._exact(operand, point) for operand in operands[1:]]
            if _result_bits(operation, arguments) > self.most_bits:
                raise NeedsProcessError
            return _unknown_function(operands[0], arguments)
        if operation not in _EXACT:
            raise _IrrationalError
        values = [self._exact(operand, point) for operand in operands]
        if operation not in ("negative", "sum") and any(isinstance(value, float) for value in values):
            raise ArithmeticError
        if _result_bits(operation, values) > self.most_bits:
            raise NeedsProcessError
        return _EXACT[operation](*values)


class PreciseArithmetic(Arithmetic):
    """Fractions of any size, and 300 digits for irrational values. It can take for ever."""

    most_bits = math.inf

    def __init__(self) -> None:
        import mpmath

        self._mp = mp = mpmath.MPContext()
        mp.dps = _DIGITS
        self._noise = mp.mpf(10) ** -_TRUSTED_DIGITS
        self._constants = {"π": +mp.pi, "e": +mp.e, "i": mp.j, "∞": mp.inf}
        self._functions: dict[str, Any] = {
            **_EXACT,
            **{name: getattr(mp, name) for name in _AS_IN_MPMATH},
            **{f"arc{name}": getattr(mp, f"a{name}") for name in ("sin", "cos", "tan", "cot", "sec", "csc")},
            "sum": lambda *terms: self._without_noise(sum(terms), max(map(abs, terms))),
            "sin": lambda angle: self._without_noise(mp.sin(angle), abs(angle)),
            "cos": lambda angle: self._without_noise(mp.cos(angle), abs(angle)),
            "tan": lambda angle: self._functions["sin"](angle) / self._functions["cos"](angle),
            "cot": lambda angle: self._functions["cos"](angle) / self._functions["sin"](angle),
            "sec": lambda angle: 1 / self._functions["cos"](angle),
            "csc": lambda angle: 1 / self._functions["sin"](angle),
            "root": self._root,
            "floor": lambda value: mp.floor(value + abs(value) * self._noise),
            "ceil": lambda value: mp.ceil(value - abs(value) * self._noise),
            "double_factorial": mp.fac2,
        }

    def values(self, formulas: Iterable[Node], point: int = 0) -> list[Any]:
        formulas = list(formulas)
        try:
            return super().values(formulas, point)
        except _IrrationalError:
            pass
        try:
            return [self._approximate(formula, point) for formula in formulas]
        except (ValueError, TypeError, AttributeError) as error:  # Such as a pole, or the larger of complex numbers.
            raise ArithmeticError from error

    def same(self, first: Any, second: Any) -> bool:
        if first == second or isinstance(first, Fraction | float):
            return bool(first == second)
        return bool(abs(first - second) <= self._noise * min(abs(first), abs(second)))

    def _alike(self, values: list[Any]) -> list[Any]:
        return [self._mp.convert(value) for value in values]

    def _root(self, value: Any, degree: Any) -> Any:
        if degree == 2:
            return self._mp.sqrt(value)
        is_odd_root_of_negative = degree % 2 == 1 and value.real < 0
        return -self._mp.power(-value, 1 / degree) if is_odd_root_of_negative else self._mp.power(value, 1 / degree)

    def _without_noise(self, value: Any, size: Any) -> Any:
        return self._mp.zero if abs(value) < size * self._noise else value

    def _approximate(self, formula: Node, point: int) -> Any:
        operation, operands = formula
        if operation == "constant":
            return self._constants[operands[0]]
        if operation in ("number", "variable"):
            fraction = self._exact(formula, point)
            return self._mp.mpf(fraction.numerator) / fraction.denominator
        values = [self._approximate(operand, point) for operand in operands if isinstance(operand, Node)]
        if operation == "call":
            return _unknown_function(operands[0], values)
        result = self._functions[operation](*values)
        # Rules such as `\sqrt{ab} = \sqrt a \sqrt b` are meant for where both sides are real.
        if point >= _FIRST_SIGNED and result.imag and not any(value.imag for value in values):
            raise ArithmeticError
        return self._mp.convert(result)


def _point_count(*formulas: Node) -> int:
    if not any(formula.variables() for formula in formulas):
        return 1
    is_piecewise = any(formula.uses(operation) for formula in formulas for operation in _PIECEWISE)
    return len(_SCALES) if is_piecewise else _FIRST_FAR


def _sample(name: str, point: int) -> Fraction:
    digest = zlib.crc32(f"{point}{name}".encode(errors="replace") * 3)
    is_negative = point in (_FIRST_SIGNED, _FIRST_SIGNED + 1) and (sum(map(ord, name)) + point) % 2
    return Fraction(500_009 + digest % 1_000_003, 1_000_003) * _SCALES[point] * (-1 if is_negative else 1)


def _unknown_function(name: str, arguments: list[Any]) -> Any:
    """A stand-in for `f(x)`, which has none of the identities that a wrong answer could lean on."""
    result: Any = _sample(name, 0).numerator
    for argument in arguments:
        result = (result + argument) / (3 + (argument - 1) * argument * result) + argument * result
    return result


def _whole(value: Fraction) -> int:
    if value.denominator != 1:
        raise _IrrationalError
    return value.numerator


def _natural(value: Fraction) -> int:
    if value < 0:
        raise _IrrationalError
    return _whole(value)


def _result_bits(operation: str, values: list[Any]) -> int:
    """Roughly how large an exact result is, found before it is calculated."""
    sizes = [
        value.numerator.bit_length() + value.denominator.bit_length()
        for value in values
        if not isinstance(value, float)
    ]
    if operation == "call":
        return 4 ** len(values) * (sum(sizes) + 20)
    if operation == "power":
        return int(sizes[0] * abs(values[1]))
    if operation in ("factorial", "binomial"):
        return int(sizes[0] * abs(values[0]))
    return sum(sizes)


_EXACT: dict[str, Any] = {
    "sum": lambda *terms: sum(terms),
    "product": lambda *factors: math.prod(factors),
    "negative": lambda value: -value,
    "inverse": lambda value: 1 / value,
    "power": lambda base, exponent: base ** _whole(exponent),
    "abs": abs,
    "max": lambda *values: max(values),
    "min": lambda *values: min(values),
    "floor": lambda value: Fraction(math.floor(value)),
    "ceil": lambda value: Fraction(math.ceil(value)),
    "factorial": lambda value: Fraction(math.factorial(_natural(value))),
    "binomial": lambda total, chosen: Fraction(math.comb(_natural(total), _natural(chosen))),
}
