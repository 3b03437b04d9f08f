"""Arithmetic on pairs of floats: a value, and what rounding it has lost: twice the digits."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from onnx_stable._build.builder import builder_of, exp, floor, log, unless_nan, where
from onnx_stable._build.forms import elementwise
from onnx_stable._build.retyping import Compute, converted, retype
from onnx_stable._graph.constants import rounded, uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT32, FLOAT64, FLOATS
from onnx_stable._graph.operators import CASTING, SELECTING
from onnx_stable._graph.region import Region
from onnx_stable._graph.values import Node, Value

_SPLITTERS = {FLOAT32: 2.0**12 + 1, FLOAT64: 2.0**27 + 1}
_GREATEST_POWER = 16
_NEAR, _DEGREE = 1 / 16, 13  # the series then have 80 bits at least
# The first power, the step to the next, the sign between terms; and the derivative, with its sign.
_SERIES = {
    "Exp": (0, 1, 1, "Exp", 1),
    "Sin": (1, 2, -1, "Cos", 1),
    "Cos": (0, 2, -1, "Sin", -1),
    "Sinh": (1, 2, 1, "Cosh", 1),
    "Cosh": (0, 2, 1, "Sinh", 1),
}


@dataclass(frozen=True)
class Pair:
    high: Value
    low: Value | None = None

    @property
    def value(self) -> Value:
        return self.high + self.low if self.low else self.high

    def plus_small(self, *terms: Value | None) -> Pair:
        """Each is far below the high part, unless that has cancelled."""
        rest = functools.reduce(operator.add, filter(None, (self.low, *terms)))
        return Pair(self.high) + Pair(rest)

    def __neg__(self) -> Pair:
        return Pair(-self.high, self.low and -self.low)

    def __add__(self, other: Pair | float) -> Pair:
        other = self._like(other)
        total = Pair(self.high + other.high, elementwise.rounding_of_sum(self.high, other.high))
        return total.plus_small(self.low, other.low) if self.low or other.low else total

    def __sub__(self, other: Pair | float) -> Pair:
        return self + -other

    def __mul__(self, other: Pair | float) -> Pair:
        other = self._like(other)
        product, (a, b), (c, d) = self.high * other.high, _halves(self.high), _halves(other.high)
        exact = Pair(product, a * c - product + a * d + b * c + b * d)
        crossed = self.low and self.low * other.high, other.low and other.low * self.high
        return exact.plus_small(*crossed) if any(crossed) else exact

    def __truediv__(self, other: Pair | float) -> Pair:
        other = self._like(other)
        quotient = Pair(self.high / other.high)
        return quotient.plus_small((self - quotient * other).high / other.high)

    def root(self) -> Pair:
        rough = Pair(self.high**0.5)
        return rough.plus_small(
            where(rough.high > 0, (self - rough * rough).high / (2 * rough.high), 0)
        )

    def series(self, coefficients: Sequence[Fraction]) -> Pair:
        total = self._like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total * self + self._like(coefficient)
        return total

    def elementary(self, op: str, compute: Callable[[str, Value], Value]) -> Pair:
        """Near 0, which is where these cancel, by its series. Elsewhere to first order."""
        first, step, sign, slope, slope_sign = _SERIES[op]
        powers = range(first, _DEGREE, step)
        terms = [Fraction(sign**at, math.factorial(power)) for at, power in enumerate(powers)]
        near = (self * self if step == 2 else self).series(terms)
        far = Pair(
            compute(op, self.high), self.low and self.low * compute(slope, self.high) * slope_sign
        )
        return chosen(abs(self.high) < _NEAR, near * self if first else near, far)

    def log(self) -> Pair:
        """Near 1 by a step of Newton's method."""
        rough = Pair(log(self.high))
        step = (self * (-rough).elementary("Exp", lambda _, x: exp(x)) - 1).high
        far = rough.plus_small(self.low / self.high) if self.low else rough
        return chosen(abs(rough.high) < _NEAR, rough.plus_small(step * (1 - step * 0.5)), far)

    def map(self, change: Callable[[Value], Value]) -> Pair:
        return Pair(change(self.high), self.low and change(self.low))

    def _like(self, other: Pair | float | Fraction) -> Pair:
        if isinstance(other, Pair):
            return other
        builder, dtype = builder_of(self.high), self.high.dtype
        high = rounded(float(other), dtype)
        low = float(Fraction(other) - Fraction(high))
        return Pair(builder.constant(high, dtype), builder.constant(low, dtype) if low else None)


def _halves(x: Value) -> tuple[Value, Value]:
    """Each has half the digits, so that products of them are exact."""
    scaled = x * _SPLITTERS[x.dtype]
    high = scaled - (scaled - x)
    return high, x - high


def chosen(condition: Value, a: Pair, b: Pair) -> Pair:
    low = where(condition, a.low or 0, b.low or 0) if a.low or b.low else None
    return Pair(where(condition, a.high, b.high), low)


def _summed(x: Pair, add_up: Callable[[Value], Value]) -> Pair:
    """Values on a grid that is coarse enough for the whole sum add up exactly."""
    parts, rest = [], x.high
    for _ in range(2):
        bound = builder_of(rest).reduce("ReduceMax", add_up(abs(rest)), Axes(None), False)
        power = builder_of(rest).arithmetic("Pow", 2, floor(log(bound) / math.log(2)) + 3)
        parts.append(Pair(add_up(coarse := rest + power - power)))
        rest = rest - coarse
    return parts[0] + parts[1] + Pair(add_up(rest + x.low if x.low else rest))


def _paired(node: Node, given: Sequence[Pair], compute: Compute) -> Pair | None:
    x, op, others = given[0], node.op, [each.high for each in given[1:]]
    plain = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
    of_one = {"Neg": Pair.__neg__, "Sqrt": Pair.root, "Log": Pair.log}

    def on(first: Value) -> Value:
        return compute(node, [first, *others])[0]

    def other(name: str, value: Value) -> Value:
        planned = builder_of(value).op(name, value).node
        assert planned
        return compute(planned, [value])[0]

    if op in _SERIES:
        return x.elementary(op, other)
    if op in plain:
        return functools.reduce(plain[op], given)
    if op in of_one:
        return of_one[op](x)
    if (
        op == "Pow"
        and (power := uniform(node.reads[1]))
        and abs(power) <= _GREATEST_POWER
        and (2 * power).is_integer()
    ):
        factors = [x] * int(abs(power)) + [x.root()] * (not power.is_integer())
        product = functools.reduce(operator.mul, factors)
        return product if power > 0 else x._like(1) / product
    match op:
        case "Reciprocal":
            return x._like(1) / x
        case "Abs":
            return chosen(x.high < 0, -x, x)
        case "Where":
            return chosen(x.high, *given[1:])
        case "ReduceSum" | "CumSum":
            return _summed(x, on)
        case "Tan":
            return x.elementary("Sin", other) / x.elementary("Cos", other)
        case "Tanh":
            near = x.elementary("Sinh", other) / x.elementary("Cosh", other)
            return chosen(abs(x.high) < _NEAR, near, Pair(on(x.high)))
    return x.map(on) if op in SELECTING and len(node.outputs) == 1 else None


def in_pairs(region: Region, dtype: int, compute: Compute) -> dict[Value, Value]:
    """A replacement for each output. Pairs make NaN of infinities, so plain floats stand by."""
    made: dict[Value, Pair] = {}
    for node in region:
        given = [made.get(value) or Pair(converted(value, dtype)) for value in node.reads]
        is_floating = node.outputs[0].dtype in FLOATS
        if is_floating and node.op in CASTING:
            made[node.outputs[0]] = given[0].map(lambda part: builder_of(part).cast(part, dtype))
        elif pair := is_floating and _paired(node, given, compute):
            made[node.outputs[0]] = pair
        else:
            made |= zip(
                node.outputs, map(Pair, compute(node, [each.high for each in given])), strict=False
            )
    found = retype(region, dtype, compute)
    for value in (each for each in found if each.dtype in FLOATS):
        precise = converted(made[value].high, value.dtype)
        found[value] = unless_nan(precise, found[value])
    return found
