"""Elementwise named forms, built on Exp and Log alone.

A runtime's Sigmoid is an approximation that loses the tail, and its Softplus may overflow or
lack float64, so neither is used.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_stable._build.builder import (
    builder_of,
    clip,
    exp,
    is_minus_infinity,
    keeping_its_guard,
    log,
    maximum,
    minimum,
    near_zero,
    saturated,
    where,
)
from onnx_stable._build.fused import fused, has_fused_ops, labelled
from onnx_stable._build.stencils import stenciled
from onnx_stable._graph.dtypes import FLOAT64
from onnx_stable._graph.formats import largest
from onnx_stable._graph.values import Value

# Up to these, the two series are right to float32's last digit.
_EXPM1_EDGE, _LOG1P_EDGE = 0.35, 0.3
_WIDE_LOG1P_EDGE = 0.05  # the same for float64, with one more term
_TANH_IS_LINEAR = 2.0**-28  # even in float64


def rounding_of_sum(a: Value, b: Value) -> Value:
    """What a + b loses to rounding, exactly (Knuth's two-sum). It is finite if neither is NaN."""

    def two_sum(first: Value, second: Value) -> Value:
        of_second = (first + second) - first
        return (first - ((first + second) - of_second)) + (second - of_second)

    if has_fused_ops(a) and builder_of(a).has("Where"):  # which is cheap only inside a tile
        lost = two_sum(a, b)
        return where(lost > -largest(a.dtype), lost, 0)  # an overflow has made it NaN
    return two_sum(saturated(a) * 0.5, saturated(b) * 0.5) * 2


def unfused(x: Value) -> Value:
    """x, after a Sign. That ends a run of fused nodes on OpenVINO, whose registers are few."""
    builder = builder_of(x)
    return builder.op("Sign", x) * abs(x) if builder.has("Sign") and not has_fused_ops(x) else x


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """From the constant term up."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _one_plus(x: Value) -> Value:
    """The Abs keeps OpenVINO from folding (1 + x) - 1, or log(1 + exp) into its naive SoftPlus."""
    return abs(1 + x)


def _rational_log1p(e: Value) -> Value:
    """A fit within 3e-8 from 0 to 1. On a CPU, a Log alone takes as long as all of it.

    At 1 it gives the very log 2 that a model subtracts, as a shifted softplus does.
    """
    inner = (e + 5.1311326) - 1.55472863 / (e + 1.87817752)
    return e / (1 + e * (0.251179665 + 1.07075369 / inner))


def _log1p_of_fraction(e: Value) -> Value:
    """log(1 + e) for e in [0, 1]."""
    if e.dtype != FLOAT64:
        return stenciled(_rational_log1p, e)
    # The second term is what rounding 1 + e dropped.
    u = _one_plus(e)
    corrected = log(u) + (e - (u - 1))
    if not builder_of(e).has("Where"):
        return corrected
    # OpenCV rounds the argument of a float64 Log to float32, which would drop a small e.
    return near_zero(e, _WIDE_LOG1P_EDGE, lambda e: log1p_series(e, 5), corrected)


def log1p_series(x: Value, count: int = 4) -> Value:
    """That of 2 atanh(w / 2), to this many terms."""
    w = x / (1 + x * 0.5)
    square = w * w
    return w + w * (square * polynomial(square, [4**-n / (2 * n + 1) for n in range(1, count)]))


def _log_sigmoid(x: Value) -> Value:
    return minimum(x, 0) - _log1p_of_fraction(exp(-abs(x)))


def log_sigmoid(x: Value) -> Value:
    return fused("LogSigmoid", _log_sigmoid, x)[0]


def _softplus(x: Value) -> Value:
    return maximum(x, 0) + _log1p_of_fraction(exp(-abs(x)))


def softplus(x: Value) -> Value:
    return fused("Softplus", _softplus, x)[0]


def _has_series(x: Value) -> bool:
    """A series needs no Log near 1, where that of a GPU is inexact."""
    return x.dtype != FLOAT64


def plain_log1p(x: Value) -> Value:
    """In standard operators, for use inside another form."""
    if _has_series(x):
        return near_zero(x, _LOG1P_EDGE, log1p_series, log(1 + x))
    # Outside this range nothing needs correcting, and at its ends the correction is exactly 0.
    near = clip(x, -0.5, 1)
    u = _one_plus(near)
    return log(u + (x - near)) + (near - (u - 1)) / u


def log1p(x: Value) -> Value:
    return fused("Log1p", plain_log1p, x)[0]


def log1p_near_zero(x: Value, elsewhere: Value) -> Value:
    """For a form of log(1 + x) that is only right to a rounding of 1."""
    if _has_series(x):
        return near_zero(x, _LOG1P_EDGE, log1p_series, elsewhere)
    return where(abs(x) < 0.5, log1p(x), elsewhere)


def _expm1_series(x: Value) -> Value:
    """From that of x / expm1(x)."""
    square = x * x
    return x / (1 + (square * (1 / 12 - square * (1 / 720)) - x * 0.5))


def _expm1(x: Value) -> Value:
    u = exp(x)
    if _has_series(x):
        return near_zero(x, _EXPM1_EDGE, _expm1_series, u - 1)
    # u is the exact exponential of log u, so one Newton step from there recovers its rounding.
    near = clip(u, 0.25, 4)
    step = near * (clip(x, -1, 1) - log(near))
    return (u - 1) + step * builder_of(x).cast(abs(x) < 1, x.dtype)


def expm1(x: Value) -> Value:
    return fused("Expm1", _expm1, x)[0]


def _log_add_exp(a: Value, b: Value) -> Value:
    return maximum(a, b) + _log1p_of_fraction(exp(-abs(saturated(a) - b)))


def log_add_exp(a: Value, b: Value) -> Value:
    result = fused("LogAddExp", _log_add_exp, a, b)[0]
    return result if has_fused_ops(a) else keeping_its_guard(result, a)


def log_mean_exp(a: Value, b: Value) -> Value:
    """log((exp(a) + exp(b)) / 2), which for equal terms is exactly a."""
    gap = -abs(saturated(a) - b)
    excess = softplus(gap) if has_fused_ops(a) else _log1p_of_fraction(exp(gap))
    return labelled("LogMeanExp", maximum(a, b) + (excess - math.log(2)), a, b)


def _twice_atanh(w: Value) -> Value:
    """A minimax fit within 1.7e-8 from -1/3 to 1/3."""
    square = w * w
    return w * (2 + square * (0.115071469 + 0.761209286 / (1.38 - square)))


def log_of_mixture(x: Value, a: Value, b: Value) -> Value:
    """log(sigmoid(x) exp(a) + sigmoid(-x) exp(b)), with one logarithm for the gate and the sum."""
    a, b = minimum(x, 0) + a, minimum(-x, 0) + b
    of_sum, of_gate = exp(-abs(saturated(a) - b)), exp(-abs(x))
    # log((1 + s) / (1 + g)) = 2 atanh((s - g) / (2 + s + g))
    return maximum(a, b) + _twice_atanh((of_sum - of_gate) / (2 + (of_sum + of_gate)))


def sigmoid(x: Value) -> Value:
    return labelled("StableSigmoid", exp(minimum(x, 0)) / (1 + exp(-abs(x))), x)


def tanh_with_small(x: Value) -> Value:
    """onnxruntime's Tanh loses the digits of a float32 below 1e-36, which a logarithm shows."""
    builder = builder_of(x)
    result = builder.op("Tanh", x)
    return where(abs(x) < _TANH_IS_LINEAR, x, result) if builder.has("Where") else result


def log1mexp(x: Value) -> Value:
    """log(1 - exp(x)). Standard operators choose the spelling that does not cancel."""
    rest = -expm1(x)
    if has_fused_ops(x):  # one logarithm, and then what rounding its argument dropped
        result = log(rest) + ((1 - rest) - exp(x))
    else:
        result = log1p_near_zero(-exp(x), log(rest))
    return labelled("Log1mExp", result, x)


def log_diff_exp(a: Value, b: Value, width: Value | None = None) -> Value:
    """log(exp(a) - exp(b)). The `width` is a - b, if that is known better than from the two."""
    fall = where(is_minus_infinity(b), b, -width if width else b - a)
    return labelled("LogDiffExp", a + log1mexp(fall), a, b)


def log_cosh(x: Value) -> Value:
    """cosh x = 1 + t^2 / (2 (1 + t)) with t = expm1 |x|, and far out its log grows as |x|."""
    near = minimum(abs(x), 20 if x.dtype == FLOAT64 else 10)  # 2 exp(10) fits even float16
    t = expm1(near)
    return labelled("LogCosh", log1p(t * (t / (2 + 2 * t))) + (abs(x) - near), x)


def _log_sigmoid_grad(g: Value, x: Value) -> Value:
    # In two halves, so that a large g can lift an exponential that would have underflowed.
    half = exp(maximum(x, 0) * -0.5)
    return g * half * half / (1 + exp(-abs(x)))


def log_sigmoid_grad(g: Value, x: Value) -> Value:
    """g * sigmoid(-x)"""
    return fused("LogSigmoidGrad", _log_sigmoid_grad, g, x)[0]


def _sigmoid_grad(g: Value, x: Value) -> Value:
    half = exp(abs(x) * -0.5)
    root = half / (1 + half * half)
    return g * root * root


def sigmoid_grad(g: Value, x: Value) -> Value:
    """g * sigmoid(x) * sigmoid(-x)"""
    return fused("SigmoidGrad", _sigmoid_grad, g, x)[0]
