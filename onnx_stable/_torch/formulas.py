"""Special functions in standard operators, for float32 and float64.

They rest on Log and Exp alone, and on no rounding, so `repair` can widen them. Some runtimes' Min,
Max and Exp drop a NaN, so each function carries it past them.
`ops/math/fit_special.py` writes the polynomials, and says what each stands for.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import Any

import numpy as np

_POLYNOMIALS = json.loads(Path(__file__).with_name("polynomials.json").read_text("utf-8"))
_LARGE = 8  # from here on, the asymptotic series are good
_WHOLE = 2.0**53  # every float beyond it is a whole number
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Operand:
    """A value of the graph that is being written. `x("Max", 1)` applies an operator."""

    value: Any
    dtype: str
    emit: Callable[..., Any]  # is given an operator, and values or constant arrays as its inputs

    def __call__(self, op: str, *others: Any, mirrored: bool = False, **attributes: int) -> Operand:
        operands = (*others, self) if mirrored else (self, *others)
        return Operand(
            self.emit(op, *map(self._input, operands), **attributes), self.dtype, self.emit
        )

    def _input(self, x: Any) -> Any:
        is_axes = isinstance(x, list)
        return (
            x.value if isinstance(x, Operand) else np.array(x, "int64" if is_axes else self.dtype)
        )

    def __add__(self, other: Any) -> Operand:
        return self("Add", other)

    def __mul__(self, other: Any) -> Operand:
        return self("Mul", other)

    def __sub__(self, other: Any) -> Operand:
        return self("Sub", other)

    def __truediv__(self, other: Any) -> Operand:
        return self("Div", other)

    __radd__, __rmul__ = __add__, __mul__
    __rsub__ = partialmethod(__call__, "Sub", mirrored=True)
    __rtruediv__ = partialmethod(__call__, "Div", mirrored=True)
    __lt__ = partialmethod(__call__, "Less")
    __gt__ = partialmethod(__call__, "Less", mirrored=True)  # OpenVINO calls NaN greater than 0


def _where(test: Operand, chosen: Operand | float, other: Operand | float) -> Operand:
    return test("Where", chosen, other)


def _fitted(name: str, x: Operand) -> Operand:
    coefficients: list[float] = _POLYNOMIALS[x.dtype][name]
    first, *others, last = coefficients
    total = x * last
    for coefficient in reversed(others):
        total = (total + coefficient) * x
    return total + first


def _stirling_rest(large: Operand) -> Operand:
    inverse: Operand = 1 / large
    return _fitted("lgamma_tail", inverse * inverse) * inverse


def _fraction(x: Operand) -> Operand:
    """The exact way from the nearest whole number."""
    x = x("Max", -_WHOLE)("Min", _WHOLE)
    return x - x("Round")


def _lgamma_above(less_one: Operand, y: Operand) -> Operand:
    """For y >= 1/2. Below 8 it goes by y - 1, and has the zeros at 1 and 2 as factors."""
    w, large = (less_one - 1) / (less_one + 3), y("Max", _LARGE)
    stirling = (y - 0.5) * (large("Log") - 1) + (_stirling_rest(large) + (_LOG_ROOT_TWO_PI - 0.5))
    return _where(y < _LARGE, less_one * w * _fitted("lgamma", w), stirling)


def lgamma(x: Operand) -> Operand:
    """Near 0, gamma(x) = gamma(1 + x) / x. Below, gamma(x) gamma(-x) = -pi / (x sin(pi x))."""
    size = _where(x < -_WHOLE, _WHOLE, x("Abs"))
    is_small, is_reflected, r = size < 0.5, x("LessOrEqual", -0.5), _fraction(x)
    above = _lgamma_above(_where(is_small, x, size("Min", _LARGE) - 1), size)
    sine = r("Abs") * _fitted("sine", r * r)
    divisor = _where(is_reflected, size * sine, _where(is_small, size, 1))
    return _where(is_reflected, above("Neg"), above) - divisor("Log")


def digamma(x: Operand) -> Operand:
    """The derivatives of lgamma's pieces, with the positive zero as a factor."""
    size, r = x("Abs"), _fraction(x)
    is_small, large = size < 0.5, size("Max", _LARGE)
    less_one = _where(is_small, x, size("Min", _LARGE) - 1)
    zero, at_zero = _POLYNOMIALS[x.dtype]["digamma_zero"]
    more, inverse = less_one + 3, 1 / large
    middle = (less_one - (zero - 1)) / more * _fitted("digamma", (less_one - 1) / more) + at_zero
    rest = (_fitted("digamma_tail", inverse * inverse) * inverse + 0.5) * inverse
    above = _where(size < _LARGE, middle, size("Log") - rest)
    square, distance = r * r, r("Abs")
    cotangent = (0.5 - distance) * (0.5 + distance) / ((1 - square) * r)
    reflection = _where(distance > 0, cotangent * _fitted("cotangent", square) * 4, math.nan)
    above = above - _where(x("LessOrEqual", -0.5), reflection, 0)
    return _where(x < 0.5, above - 1 / x, above)


def erfinv(x: Operand, gap: Operand | None = None) -> Operand:
    """`gap` is 1 - x^2, from a caller that knows it better than the rounded x tells."""
    w = ((1 - x) * (1 + x) if gap is None else gap)("Log")("Neg")
    is_central = w < 6.25
    root = _where(is_central, 6.25, w)("Sqrt")
    tail = root * _fitted("erfinv_tail", 1 / root - 7 / 32)
    return x * _where(is_central, _fitted("erfinv", w("Min", 6.25) - 3), tail)


def ndtri(p: Operand) -> Operand:
    return erfinv(2 * p - 1, (4 * p) * (1 - p)) * math.sqrt(2)


def _excess(u: Operand) -> Operand:
    """exp(u) - 1 - u"""
    near = u("Max", -1)("Min", 1)
    return _where(u("Abs") < 1, near * near * _fitted("exp", near), u("Exp") - (1 + u))


def _gammainc_large(a: Operand, x: Operand) -> Operand:
    """Over u = log(t / a) the density is a bell, exp(-a excess(u)). Its smaller side is summed."""
    fall, nodes, weights = (_POLYNOMIALS[a.dtype][key] for key in ("fall", "nodes", "weights"))
    ratio, apart = (x / a)("Min", 1e3), x - a
    dropped = _where((ratio - 1)("Abs") < 0.5, (apart / a - (ratio - 1)) / ratio, 0)
    start = ratio("Log")("Max", -200) + dropped
    length = fall / (apart("Abs")("Min", 1e30) + x("Min", a)("Sqrt") * math.sqrt(fall / 2))
    is_below = apart < 0
    step = _where(is_below, length("Neg"), length)
    u = start("Unsqueeze", [-1]) + step("Unsqueeze", [-1]) * tuple(nodes)
    # Relative to the first height, as some runtimes' Exp is wrong where it underflows.
    depth = (_excess(start) * a)("Min", 1e3)
    falls = depth("Unsqueeze", [-1]) - _excess(u) * a("Unsqueeze", [-1])
    area = (falls("Exp") * tuple(weights))("ReduceSum", [-1], keepdims=0) * length
    peak = a("Sqrt") / (_stirling_rest(a) + _LOG_ROOT_TWO_PI)("Exp")
    side = area * peak * depth("Neg")("Exp")
    return _where(is_below, side, 1 - side)


def gammainc(a: Operand, x: Operand) -> Operand:
    """P(a, x) = x^a exp(-x) / gamma(a + 1) + P(a + 1, x) takes a small a to a large one."""
    is_small, small, near = a < _LARGE, a("Min", _LARGE), x("Min", 1e3)
    series = 1 + near / (small + (_LARGE - 1))
    for n in range(_LARGE - 2, 0, -1):
        series = 1 + near / (small + n) * series
    first = (small * near("Log") - near - lgamma(small + 1))("Exp")
    large = _where(is_small, a + _LARGE, a("Min", float(np.finfo(a.dtype).max)))
    total = _where(is_small, first * series, 0) + _gammainc_large(large, x)
    # Mirrored, as `>` is.
    is_defined = x("LessOrEqual", 0, mirrored=True)("And", a("LessOrEqual", 0, mirrored=True))
    is_defined = is_defined("And", (a("Max", x) > 0)("And", a("Min", x) < math.inf))
    return _where(is_defined, total("Min", 1), math.nan)
