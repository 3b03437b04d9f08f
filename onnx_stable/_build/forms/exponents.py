"""Sums of exponents. Beside a mask of -1e9 an ordinary one is rounded away, which does no harm
until the mask is cancelled."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from onnx_stable._build.builder import builder_of, clip, saturated, where
from onnx_stable._build.forms.elementwise import rounding_of_sum, unfused
from onnx_stable._build.forms.scaled import Scaled, level, shift_for
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT64
from onnx_stable._graph.formats import SINGLE, format_of, largest
from onnx_stable._graph.values import Value

UNIT = 16.0  # vast exponents are counted in these, so that several have a finite sum
_LARGEST_FITTING = 100.0  # beyond it a sum stands for 0 or infinity, or is a large logarithm


def _with_rounding(addends: Sequence[Value]) -> tuple[Value, Value]:
    total, losses = addends[0], []
    for addend in addends[1:]:
        losses.append(rounding_of_sum(total, addend))
        total += addend
    return total, functools.reduce(operator.add, losses)


def exact_sum(addends: Sequence[Value]) -> Value:
    total, lost = _with_rounding(addends)
    return total + lost


def sum_along(x: Value, axes: Axes, keep: bool, *, is_vast: bool) -> Value:
    """Along the axes. Vast addends of both signs have partial sums that overflow."""
    unit = UNIT if is_vast else 1
    return builder_of(x).reduce("ReduceSum", x * (1 / unit), axes, keep) * unit


def rounding_of_difference(above: Sequence[Value], below: Sequence[Value]) -> Value:
    """What sum(above) - sum(below) loses, for two or more addends in all."""
    below = [-each for each in below]
    totals = [functools.reduce(operator.add, side) for side in (above, below) if side]
    sums = (addends for addends in (above, below, totals) if len(addends) > 1)
    losses = [_with_rounding(addends)[1] for addends in sums]
    return functools.reduce(operator.add, map(unfused, losses) if len(losses) > 1 else losses)


def sum_below_peak(addends: Sequence[Value], axes: Axes, weights: Value | None = None) -> Value:
    """The sum, less a number that is constant along the axes. Its rounding goes back in after."""
    total, lost = _with_rounding(addends)
    peak = builder_of(total).reduce("ReduceMax", level(Scaled(weights, total)), axes)
    return (total - shift_for(peak)) + lost


def apart_by_size(masks: Value, axes: Axes) -> tuple[Value, Value, Value]:
    """The largest size along the axes, a 1 or -1 for each mask that has it, and the other masks.

    A count is exact, so equal numbers of masks cancel wherever they stand.
    """
    sizes = abs(masks)
    peak = clip(builder_of(masks).reduce("ReduceMax", sizes, axes), 1, largest(masks.dtype))
    is_lesser = sizes < peak
    return peak, where(is_lesser, 0, masks) / peak, where(is_lesser, masks, 0)


def unless_swallowed(total: Value, masks: Value, axes: Axes, keep: bool) -> Value:
    """Their sum, but NaN where one is lost beside a far larger one, which may yet cancel."""
    builder, sizes = builder_of(masks), abs(masks)
    least = builder.reduce("ReduceMin", where(sizes > 0, sizes, math.inf), axes, keep)
    return where(
        least < saturated(abs(total)) * (format_of(masks.dtype) or SINGLE).roundoff, math.nan, total
    )


def unless_cancelled(
    total: Value, addends: Sequence[Value], is_masked: bool = False, unit: float = 1.0
) -> Value:
    """NaN, as the naive graph has there, if the addends' own rounding is much of their sum.

    An exponent is lost once it has no fraction. Beside a mask, even -1e4 takes too much of it.
    """
    if not builder_of(total).has("Where"):
        return total
    least = 2.0 ** (12 if is_masked else 55 if total.dtype == FLOAT64 else 26)
    size = functools.reduce(operator.add, map(abs, addends))
    is_lost = size * (_LARGEST_FITTING / least) > abs(total) + _LARGEST_FITTING / unit
    return where(is_lost, math.nan, total)
