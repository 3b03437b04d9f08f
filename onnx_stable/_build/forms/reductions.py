"""Named forms that run along axes."""

from __future__ import annotations

import math

from onnx_stable._build.builder import (
    builder_of,
    clip,
    exp,
    floor,
    log,
    minimum,
    saturated,
    where,
    without_zero,
)
from onnx_stable._build.forms import scaled
from onnx_stable._build.forms.elementwise import log1p
from onnx_stable._build.forms.scaled import Scaled
from onnx_stable._build.fused import fused, has_fused_ops, labelled
from onnx_stable._graph.dims import Axes, broadcast, reduced
from onnx_stable._graph.dtypes import FLOAT64
from onnx_stable._graph.formats import largest, smallest_normal
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Reference, Value

_ROOM = 2.0**15  # for a sum of the largest numbers; float16 holds it too


def _peak(x: Value, axes: Axes) -> Value:
    peak = builder_of(x).reduce("ReduceMax", x, axes)
    # For axes fed at run time the maximum is spelled at length, and only known for one as a shift.
    return scaled.shift_for(peak, 0) if isinstance(axes.given, Value) else saturated(peak)


def rankable(x: Value) -> Value:
    """Half of x, in the same order and never infinite. Doubling restores it, infinities too.

    CUDA's TopK, ArgMax and ArgMin give an infinity an index outside the tensor.
    """
    limit = 0.75 * largest(x.dtype)
    return clip(x * 0.5, -limit, limit)


def extreme_along(op: str, x: Value, axes: Axes, keep: bool | Reference) -> Value:
    """A maximum is taken of halves, since CUDA's of -inf is the lowest finite number."""
    builder = builder_of(x)
    if op == "ReduceMin":
        return builder.reduce(op, x, axes, keep)
    return builder.reduce(op, x * 0.5, axes, keep, as_written=True) * 2


def below_maximum(x: Value, axes: Axes) -> Value:
    return x - _peak(x, axes)


def _log_softmax(x: Value, axes: Axes) -> Value:
    # x - logsumexp(x) would lose log 2 when two logits are 1e8.
    below = below_maximum(x, axes)
    return below - log(builder_of(x).reduce("ReduceSum", exp(below), axes))


def log_softmax(x: Value, axes: Axes, *, by_hand: bool) -> Value:
    """The LogSoftmax operator is a last resort: tract and OpenCV compute it naively."""
    builder = builder_of(x)
    is_only_way = axes.onward_from is not None or (builder.opset < 8 and x.dtype == FLOAT64)
    if is_only_way and not by_hand and (result := builder.normalize("LogSoftmax", x, axes)):
        # CUDA's rounds the maximum plus the logarithm of the sum. A second one takes that out.
        return labelled("LogSoftmax", builder.repeat(result, [result]), x)
    return fused("LogSoftmax", _log_softmax, x, axes=axes)[0]


def log_of_shares(terms: Scaled, axes: Axes) -> Value:
    """log(t / sum(t)). With the largest term out of the sum, a result near 0 keeps its digits."""
    builder = builder_of(terms.any_part)
    peak = builder.reduce("ReduceMax", scaled.level(terms), axes)
    shift = where(abs(peak) > largest(peak.dtype), 0, floor(peak))
    below = below_maximum(scaled.level(Scaled(terms.mantissa, terms.scale_or_zero() - shift)), axes)
    wins = floor(minimum(exp(below), 1))
    others, ties = (builder.reduce("ReduceSum", each, axes) for each in (exp(below) - wins, wins))
    return below - log1p(others + (ties - 1))


def log_of_leading_share(terms: Scaled, axes: Axes) -> Value:
    """log(t / sum(t)) for a t that outweighs the others, whatever their signs. Theirs is NaN."""
    builder, (parts, _) = builder_of(terms.any_part), scaled.shifted(terms, axes)
    leads = abs(parts) > builder.reduce("ReduceSum", abs(parts), axes) * 0.8
    others = builder.reduce("ReduceSum", where(leads, 0, parts), axes)
    return where(leads, 0 - log1p(others / parts), math.nan)


def softmax(x: Value, axes: Axes, *, by_hand: bool) -> Value:
    builder = builder_of(x)
    if by_hand and x.dtype == FLOAT64 and axes.onward_from is None:
        return gradual_softmax(x, axes)  # CUDA's operator takes its exponentials in float32
    # Beside a +inf, a hand-written softmax is rightly 0, where the operator gives NaN.
    finite = minimum(x, largest(x.dtype)) if by_hand else x
    result = builder.normalize("Softmax", finite, axes)
    return labelled("Softmax", result, x) if result else gradual_softmax(x, axes)


def gradual_softmax(x: Value, axes: Axes) -> Value:
    """Without the operator, which flushes a subnormal share that a large factor could lift."""
    builder = builder_of(x)
    terms = exp(below_maximum(x, axes))
    return labelled("Softmax", terms / builder.reduce("ReduceSum", terms, axes), x)


def _weighted_softmax(x: Value, weights: Value, across: Axes) -> Value:
    """The root of the largest term fits the type, as does the fourth root of any that counts."""
    builder, tiny = builder_of(x), smallest_normal(x.dtype)
    root = abs(weights) ** 0.5
    unless_hidden = x - tiny ** (5 / 6) / root  # -inf under a weight of 0, and otherwise x
    shift = scaled.shift_for(builder.reduce("ReduceMax", unless_hidden, across), 0)
    quarter = exp((unless_hidden - shift) * 0.25)
    peak = builder.reduce("ReduceMax", root * (quarter * quarter), across)
    half = quarter * (1 / without_zero(peak)) * quarter
    # Beside an infinite weight the others' shares are 0, even if that weight meets a 0 itself.
    if not builder.has("Where"):  # a pass more, in which only such a row has anything added
        half += clip(peak - saturated(peak), 0, tiny * 2.0**-16)
    terms = weights * half * half
    total = builder.reduce("ReduceSum", terms, across)
    if builder.has("Where"):
        total = where(peak > largest(x.dtype), peak, total)
    return terms / total


def weighted_softmax(x: Value, weights: Value, axes: Axes) -> Value:
    """weights * exp(x), over its sum along the axes."""
    return fused("WeightedSoftmax", _weighted_softmax, x, weights, across=axes)[0]


def shares(terms: Scaled, axes: Axes, *, gradual: bool) -> Value:
    """t / sum(t)"""
    x = terms.scale_or_zero()
    if terms.mantissa:
        return weighted_softmax(x, terms.mantissa, axes)
    return gradual_softmax(x, axes) if gradual else softmax(x, axes, by_hand=True)


def _log_sum_exp(x: Value, axes: Axes, keep: bool | Reference) -> Value:
    # onnxruntime's ReduceLogSumExp is wrong after a leading -inf, and overflows at opset 28.
    builder = builder_of(x)
    peak = _peak(x, axes)
    total = builder.reduce("ReduceSum", exp(x - peak), axes, keep)
    return log(total) + builder.drop_axes(peak, axes, keep)


def log_sum_exp(x: Value, axes: Axes, keep: bool) -> Value:
    if axes.listed == ():
        return x
    shape = reduced(shape_of(x), axes, keep)
    return fused("LogSumExp", _log_sum_exp, x, shapes=[shape], axes=axes, keep=keep)[0]


def _weighted_log_sum_exp(
    x: Value, weights: Value, axes: Axes, keep: bool | Reference
) -> tuple[Value, Value]:
    builder = builder_of(x)
    terms, shift = scaled.shifted(Scaled(weights, x), axes)
    # A huge x has no room for the size of its weight, which then stays in the term.
    whole, part = (builder.reduce("ReduceSum", t, axes, keep) for t in (terms, terms / _ROOM))
    fits = abs(whole) < largest(x.dtype)
    total, shift = where(fits, whole, part), builder.drop_axes(shift, axes, keep)
    size = log(abs(total)) + where(fits, builder.constant(0, x.dtype), math.log(_ROOM))
    return shift + size, builder.op("Sign", total)


def weighted_log_sum_exp(
    x: Value, weights: Value, axes: Axes, keep: bool, *, tame: bool = False
) -> list[Value]:
    """log |sum(weights * exp(x))|, and the sum's sign."""
    if tame and not has_fused_ops(x):
        total = scaled.total(Scaled(weights, x, tame), axes, keep)
        return [scaled.level(total), builder_of(x).op("Sign", total.any_part)]
    shapes = [reduced(broadcast(shape_of(x), shape_of(weights)), axes, keep)] * 2
    return fused(
        "WeightedLogSumExp", _weighted_log_sum_exp, x, weights, shapes=shapes, axes=axes, keep=keep
    )


def has_fused_gradient(like: Value, axes: Axes) -> bool:
    return has_fused_ops(like) and axes.single is not None


def _softmax_grad(g: Value, p: Value, axes: Axes) -> Value:
    # Multiplied out, since g - sum(g * p) can overflow where the result fits.
    weighted = g * p
    return weighted - p * builder_of(g).reduce("ReduceSum", weighted, axes)


def softmax_grad(g: Value, p: Value, axes: Axes) -> Value:
    return fused("SoftmaxGrad", _softmax_grad, *_same_shape(g, p), axes=axes)[0]


def _log_softmax_grad(g: Value, y: Value, axes: Axes) -> Value:
    return g - exp(y) * builder_of(g).reduce("ReduceSum", g, axes)


def log_softmax_grad(g: Value, y: Value, axes: Axes) -> Value:
    return fused("LogSoftmaxGrad", _log_softmax_grad, *_same_shape(g, y), axes=axes)[0]


def _same_shape(a: Value, b: Value) -> tuple[Value, Value]:
    return builder_of(a).spread(a, b), builder_of(a).spread(b, a)
