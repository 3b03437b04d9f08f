"""Differences whose leading terms cancel near one point, and quotients that are 0 / 0 there."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx_stable._analysis.safeguards import gives_way_near_zero
from onnx_stable._build.builder import builder_of, clip, is_number, log, where, without_subnormals
from onnx_stable._build.forms.elementwise import expm1, log1p, polynomial
from onnx_stable._graph.constants import is_fixed
from onnx_stable._graph.dtypes import FLOAT64, is_float
from onnx_stable._graph.formats import smallest_normal
from onnx_stable._graph.shapes import keeps_dims, reduction_axes
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import upstream
from onnx_stable.rewriters.algebra.doubts import doubt_in
from onnx_stable.rewriters.algebra.evaluation import evaluator_for
from onnx_stable.rewriters.algebra.reading import follows_exponential, read, whole
from onnx_stable.rewriters.algebra.sites import stable_value
from onnx_stable.rewriters.explog.logs import is_log_site
from onnx_stable.rewriters.patterns import (
    Call,
    Variable,
    X,
    Y,
    Z,
    in_shape_of,
    replaces,
    replaces_log_of,
)
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds, one_of
from onnx_stable.rewriters.spellings import multiple

_EXP, _LOG = Call("Exp", X), Call("Log", X)
_LOG1P = Call("Log", 1 + X) | Call("Log1p", X)
_EXPM1 = _EXP - 1 | Call("Expm1", X)


def _series(x: Value, edge: float, coefficient: Callable[[int], float], elsewhere: Value) -> Value:
    """Within the edge, the sum of coefficient(n) x^n, to as many terms as the type can tell."""
    powers = [n for n in range(64) if coefficient(n)]
    first, step = powers[0], powers[1] - powers[0]
    least = abs(coefficient(first)) * edge**first * 2.0 ** (-54 if x.dtype == FLOAT64 else -25)
    kept = [coefficient(n) for n in powers if abs(coefficient(n)) * edge**n > least]
    near = polynomial(x**step, kept)
    for _ in range(first):
        near *= x
    return where(abs(x) < edge, near, elsewhere)


def _taylor(first: int, step: int, sign: int = 1) -> Callable[[int], float]:
    """1 / n! for every step-th n from the first, with signs that may alternate."""
    return lambda n: (
        sign ** ((n - first) // step) / math.factorial(n) if n in range(first, 64, step) else 0
    )


def _op(name: str, x: Value) -> Value:
    return builder_of(x).op(name, x)


@replaces(Call("Cosh", X) - 1)
def _cosh_minus_one(x: Value) -> Value:
    return _series(x, 1, _taylor(2, 2), _op("Cosh", x) - 1)


def _versine(x: Value) -> Value:
    sine = _op("Sin", x * 0.5)
    return sine * 2 * sine


@replaces_log_of(Call("Cos", X))
def _log_cos(x: Value) -> Value:
    return where(abs(x) < 1, log1p(-_versine(x)), log(_op("Cos", x)))


@Rule(
    "one-minus-cos",
    "1 - cos(x), also in log(cos(x)) -> 2 sin(x / 2)^2; cosh(x) - 1 -> its series near 0",
    "float32 misses 1e-5 below abs(x) = 0.08 and gives 0 below 2e-4",
    fixes=Example("1 - Cos(x)", x=[1e-8, -1e-3, 2.5, 6.283]),
    leaves="2 - Cos(x)",
    finders=(_cosh_minus_one, _log_cos),
    default=False,
    stays_finite=True,
)
@replaces(1 - Call("Cos", X), is_unrounded=True)
def one_minus_cos(x: Value) -> Value:
    return _versine(x)


def _log1p_shortfall(x: Value, elsewhere: Value) -> Value:
    return _series(x, 0.25, lambda n: (-1) ** n / n if n > 1 else 0, elsewhere)


@replaces(-_LOG + X - 1 | -_LOG + X - 1 + Y)
def _ratio_minus_its_log(ratio: Value, rest: Value | None = None) -> Value:
    excess = ratio - 1
    return _log1p_shortfall(excess, excess - log(ratio)) + (rest or 0)


@replaces(-_LOG1P + X)
def _x_minus_log1p(x: Value) -> Value:
    return _log1p_shortfall(x, x - log1p(x))


@replaces(-Call("Sin", X) + X)
def _x_minus_sin(x: Value) -> Value:
    return _series(x, 1, _taylor(3, 2, -1), x - _op("Sin", x))


@replaces(Call("Tan", X) - X)
def _tan_minus_x(x: Value) -> Value:
    """(sin(x) - x cos(x)) / cos(x)"""
    cosine, of_sine = _op("Cos", x), _taylor(3, 2, -1)
    return _series(x, 1, lambda n: (n - 1) * of_sine(n), _op("Sin", x) - x * cosine) / cosine


@replaces(Call("Sinh", X) - X)
def _sinh_minus_x(x: Value) -> Value:
    return _series(x, 1, _taylor(3, 2), _op("Sinh", x) - x)


@Rule(
    "series-remainder",
    "exp(x) - 1 - x, x - log(1 + x), r - 1 - log(r), x - sin(x), also tan and sinh -> a series",
    "no digit is left below abs(x) = 3e-4, as in the KL divergence of near-equal normals",
    fixes=Example("Exp(x) - 1 - x", x=[1e-8, -1e-3, 0.9, -30, 5]),
    leaves="Exp(x) + 1 - x",
    finders=(_ratio_minus_its_log, _x_minus_log1p, _x_minus_sin, _tan_minus_x, _sinh_minus_x),
    default=False,
    stays_finite=True,
)
@replaces(_EXP - 1 - X | _EXP - 1 - X + Y)
def exp_remainder(x: Value, rest: Value | None = None) -> Value:
    return _series(x, 1, _taylor(2, 1), expm1(x) - x) + (rest or 0)


_PRODUCT = Variable(lambda value: value.op == "ReduceProd")


@finds("Add", "Sub", if_model_has=["ReduceProd"])
def _noisy_or(root: Value) -> Fix | None:
    outer = (_PRODUCT - 1).match(root) if is_float(root) else None
    if outer is None or (product := outer.bound[_PRODUCT]).scale != 1:
        return None
    total, builder = product.core, builder_of(root)
    inner = (1 + X).match(total.inputs[0])
    if inner is None or inner.scale != 1 or gives_way_near_zero(root):
        return None

    def build() -> Value:
        axes, keep, given = reduction_axes(total), keeps_dims(total), inner.bound[X]
        x = given.moved(stable_value(given.core, read(given.core)) * given.scale)
        x = in_shape_of(total.inputs[0], x, inner.inside)
        near = expm1(builder.reduce("ReduceSum", log1p(clip(x, -0.5, 0.5)), axes, keep))
        is_near = abs(builder.reduce("ReduceMax", abs(x), axes, keep)) < 0.5
        result = where(is_near, near, builder.reduce("ReduceProd", 1 + x, axes, keep) - 1)
        return in_shape_of(root, product.moved(result) * outer.scale, outer.inside)

    return Fix(build, one_of(total, *inner.inside, *outer.inside))


@replaces((1 + X) * (1 + Y) - 1 | (1 + X) * (1 + Y) * (1 + Z) - 1, is_unrounded=True)
def _few_factors(first: Value, *others: Value) -> Value:
    naive, excess, size = 1 + first, first, abs(first)
    for x in others:
        naive, excess, size = naive * (1 + x), excess + x * (1 + excess), size + abs(x)
    return where(abs(size) < 0.5, excess, naive - 1)


def _has_a_term(x: Value) -> bool:
    """From which it can be computed with the digits that the runtime's probability lacks."""
    return read(x).is_exponential and not doubt_in(read(x), True)


@replaces(Call("Pow", X, Y) - 1, when=lambda found: not is_fixed(found.bound[Y].core))
def _power_near_one(x: Value, n: Value) -> Value:
    """As in a Box-Cox transform."""
    naive = builder_of(x).op("Pow", x, n) - 1
    if _has_a_term(x):
        evaluator = evaluator_for(x, read(x), keeps_small=True)
        level = without_subnormals(n) * evaluator.log_near_zero(whole(x))
        return where(is_number(level), expm1(level), naive)
    level = n * log(x)
    return where(abs(level) < 0.5, expm1(level), naive)


@Rule(
    "at-least-one",
    "1 - (1 - p)^n, 1 - prod(1 - p), x^n - 1 -> expm1 of the sum of the logarithms",
    "float32 misses 1e-5 below p = 0.003 and gives 0 below 3e-8",
    fixes=Example("1 - (1 - p) ** n", p=[1e-15, 1e-5, 0.3, 1, 3], n=[10, 100, 3, 0, 3]),
    leaves="2 - (1 - p) ** n",
    finders=(_noisy_or, _few_factors, _power_near_one),
    default=False,
    stays_finite=True,
)
@replaces(Call("Pow", 1 + X, Y) - 1, is_unrounded=True)
def compounded(x: Value, n: Value) -> Value:
    naive = builder_of(x).op("Pow", 1 + x, n) - 1
    small = without_subnormals(stable_value(x, read(x))) if _has_a_term(x) else x
    level = builder_of(x).keep_where(abs(small) > 0, n * log1p(small))
    return where(abs(x) < 0.5, expm1(level), naive)


def _one_at_zero(x: Value, quotient: Value) -> Value:
    return where(abs(x) < smallest_normal(x.dtype), 1, quotient)


def _can_divide(root: Value) -> bool:
    """Most products are told from a quotient at a glance."""
    inner = (multiple(each).core.op for each in root.inputs if each.op)
    return root.op != "Mul" or any(op in ("Div", "Mul", "Pow", "Reciprocal") for op in inner)


@replaces(X / _EXPM1, only_if=_can_divide)
def _over_expm1(x: Value) -> Value:
    return _one_at_zero(x, x / expm1(x))


@replaces(_LOG1P / X, only_if=_can_divide)
def _log1p_over(x: Value) -> Value:
    return _one_at_zero(x, log1p(x) / x)


@Rule(
    "exprel",
    "(exp(x) - 1) / x, its inverse, and log(1 + x) / x -> from expm1 or log1p, and 1 at x = 0",
    "NaN at 0, and 0 or inf below abs(x) = 3e-8",
    fixes=Example("(Exp(x) - 1) / x", x=[1e-8, -1e-30, 2]),
    leaves="(Exp(x) + 1) / x",
    finders=(_over_expm1, _log1p_over),
)
@replaces(_EXPM1 / X, only_if=_can_divide)
def exprel(x: Value) -> Value:
    return _one_at_zero(x, expm1(x) / x)


@Rule(
    "log-of-cancellation",
    "log(1 - (1 - p)^n), log(1 - prod(1 - p)), log(1 - cos(x)) -> the log of the stable difference",
    "-inf below p = 3e-8, and below abs(x) = 2e-4",
    fixes=Example("Log(1 - (1 - p) ** n)", p=[1e-15, 1e-5, 0.3], n=[10, 100, 3]),
    leaves="Log(2 - (1 - p) ** n)",
)
@finds("Log", if_model_has=["Cos", "Mul", "Pow", "ReduceProd"])
def log_of_cancellation(root: Value) -> Fix | None:
    argument = multiple(root.inputs[0])
    difference, finders = argument.core, (*compounded.finders, *one_minus_cos.finders)
    if difference.op not in ("Add", "Sub") or is_log_site(root):
        return None
    fixes = (each.find(difference) for each in finders if difference.op in each.roots)
    if (fix := next((each for each in fixes if isinstance(each, Fix)), None)) is None:
        return None

    parts = upstream([difference], fix.inside)
    is_tiny = any(follows_exponential(x) for each in parts for x in each.inputs)

    def build() -> Value:
        gap = fix.build()
        return log(argument.moved((without_subnormals(gap) if is_tiny else gap) * argument.scale))

    remark = "; a partial cure, as its probability can still underflow" if is_tiny else ""
    return Fix(build, lambda x: x is difference or x in argument.passed or fix.inside(x), remark)


RULES = (log_of_cancellation, one_minus_cos, exp_remainder, compounded, exprel)
