"""The Gaussian tail, from one polynomial. A runtime's Erf is no help: 1 - Erf has lost it."""

from __future__ import annotations

import math

from onnx_stable._build.builder import builder_of, clip, exp, log, maximum, minimum, where
from onnx_stable._build.forms.elementwise import log1p_series, plain_log1p, polynomial
from onnx_stable._build.forms.scaled import Scaled
from onnx_stable._build.fused import fused, has_fused_ops, labelled
from onnx_stable._graph.dtypes import FLOAT64
from onnx_stable._graph.values import Value

# erfcx(a) / t in powers of t - 1/2, for t = 3 / (3 + a): Chebyshev fits within 5e-8 and 4e-16.
_SINGLE = (
    *(0.358002302, 0.588929486, 0.786970978, 0.827924757, 0.63749471, 0.285882309),
    *(-0.0261693583, -0.126849393, -0.0438880954, 0.0359731392, 0.0240316605),
)
_DOUBLE = (
    *(0.3580023023627799, 0.5889296354465859, 0.7869711428054704, 0.8279126984026325),
    *(0.6374813935317455, 0.2861571692117779, -0.02586488799917186, -0.12945330650736292),
    *(-0.04678909593319115, 0.0472366055053913, 0.036714378700386144, -0.020749440682168566),
    *(-0.023854068641027237, 0.012944068583073594, 0.015112251221148095, -0.010746001141048168),
    *(-0.008977434192862087, 0.009486975517473033, 0.004318070516305138, -0.006899456347529363),
    *(-0.001167877358250644, 0.0028113720217598746, -4.7672340858579176e-05),
)
_NARROW = 0.15


def _erfcx_of_size(a: Value) -> Value:
    t = 3 / (3 + a)
    return t * polynomial(t - 0.5, _DOUBLE if a.dtype == FLOAT64 else _SINGLE)


def _erfc(x: Value) -> Value:
    tail = _erfcx_of_size(abs(x)) * exp(-(x * x))
    return where(x < 0, 2 - tail, tail)


def erfc(x: Value) -> Value:
    return fused("Erfc", _erfc, x)[0]


def _erfcx(x: Value) -> Value:
    mirrored = _erfcx_of_size(abs(x))
    return where(x < 0, exp(x * x) * 2 - mirrored, mirrored)


def erfcx(x: Value) -> Value:
    """exp(x^2) erfc(x)"""
    return fused("Erfcx", _erfcx, x)[0]


def _log_ndtr(x: Value) -> Value:
    half, exponent = _erfcx_of_size(abs(x) * math.sqrt(0.5)) * 0.5, x * -0.5 * x
    return where(x < 0, log(half) + exponent, plain_log1p(-(half * exp(exponent))))


def log_ndtr(x: Value) -> Value:
    """The logarithm of the standard normal distribution function."""
    return fused("LogNdtr", _log_ndtr, x)[0]


def log1p_erf(u: Value, far: Value) -> Value:
    """Near 0, where the log 2 in `far` cancels. onnxruntime has no Erf in float64."""
    if u.dtype == FLOAT64:
        return far
    return where(abs(u) < 0.25, log1p_series(builder_of(u).op("Erf", u)), far)


def _of_size(a: Value) -> Value:
    return erfcx(a) if has_fused_ops(a) else labelled("Erfcx", _erfcx_of_size(a), a)


def _tail_mantissa(z: Value) -> Value:
    """erfc(z) exp(max(z, 0)^2), which is never far from 1."""
    mirrored = _of_size(abs(z))
    return where(z < 0, 2 - mirrored * exp(-(z * z)), mirrored)


def scaled_tail(z: Value, *, lifted: bool) -> Scaled:
    """erfc(z) / 2, or erfcx(z) / 2 if `lifted`."""
    scale = minimum(z, 0) ** 2 if lifted else -(maximum(z, 0) ** 2)
    return Scaled(_tail_mantissa(z) * 0.5, scale, tame=True)


def scaled_gap(a: Value, b: Value, width: Value | None) -> Scaled:
    """(erf(a) - erf(b)) / 2, mirrored if need be so that it is a difference of right tails.

    The `width` is a - b, if that is known better than from the two.
    """
    is_left = a + b < 0
    high = where(is_left, -minimum(a, b), maximum(a, b))
    low = where(is_left, -maximum(a, b), minimum(a, b))
    start = maximum(low, 0)
    fall = minimum(where(high > start, (start - high) * (start + high), 0), 0)
    wide = (_tail_mantissa(low) - _of_size(high) * exp(fall)) * 0.5
    middle, radius = (high + low) * 0.5, (abs(width) if width else high - low) * 0.5
    height = exp(clip((start - middle) * (start + middle), -1, 1)) * (2 / math.sqrt(math.pi))
    narrow = radius * height * _mean_over_height(middle, radius)
    size = where(radius * (1 + middle) < _NARROW, narrow, wide)
    return Scaled(where(width < 0 if width else a < b, -size, size), -(start**2))


def _mean_over_height(middle: Value, radius: Value) -> Value:
    """Of exp(-z^2) over a narrow interval: the sum of H_2n(middle) radius^2n / (2n + 1)!."""
    slope, curve = middle * radius * 2, radius * radius * 2
    hermite = [slope, slope * slope - curve]  # H_n radius^n, from n = 1
    total = 1 + hermite[1] * (1 / 6)
    for n in range(3, 15 if middle.dtype == FLOAT64 else 5):
        hermite.append(slope * hermite[-1] - curve * hermite[-2] * (n - 1))
        if n % 2 == 0:
            total += hermite[-1] * (1 / math.factorial(n + 1))
    return total
