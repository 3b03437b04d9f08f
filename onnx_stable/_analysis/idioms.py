"""The ways in which exporters and authors spell a common idea."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from onnx_stable._graph.constants import split_constant, uniform
from onnx_stable._graph.dims import Axes, reduced
from onnx_stable._graph.dtypes import BOOL, FLOATS
from onnx_stable._graph.formats import largest
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import (
    ARITHMETIC,
    BROADCASTING,
    CASTING,
    CONTRACTIONS,
    RESHAPING,
    SELECTING,
)
from onnx_stable._graph.shapes import flipped_axis, integers, keeps_dims, reduction_axes, shape_of
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk


def data(value: Value) -> tuple[Value, ...]:
    """The operands that the result is made of, without axes, shapes, exponents and conditions."""
    if value.op in ARITHMETIC or value.op in CONTRACTIONS or value.op == "Concat":
        return tuple(each for each in value.inputs if each is not value.graph.absent)
    return value.inputs[1:] if value.op == "Where" else value.inputs[:1]


def takes_any_rank(gemm: Value) -> bool:
    """On its left."""
    return gemm.graph.opset >= 29


def is_unshifted(value: Value) -> bool:
    """From opset 28, onnxruntime runs a ReduceLogSumExp as its naive body, in float64."""
    return value.op == "ReduceLogSumExp" and value.graph.opset >= 28


def clip_limits(clip: Value) -> tuple[Value | float, Value | float]:
    return (
        clip.optional_input(1) or clip.attribute("min", -math.inf),
        clip.optional_input(2) or clip.attribute("max", math.inf),
    )


def squared(value: Value) -> Value | None:
    """x, if the value is x * x."""
    if value.op == "Mul" and value.inputs[0] is value.inputs[1]:
        return value.inputs[0]
    return value.inputs[0] if value.op == "Pow" and uniform(value.inputs[1]) == 2 else None


def base_of_power(value: Value) -> Value | None:
    """x, if the value grows at least as x ^ 2 does: c * x * x, x ^ 3 or a sum of squares."""
    if value.op == "Mul":
        is_power = _unscaled(value.inputs[0]) is _unscaled(value.inputs[1])
    else:
        is_power = value.op == "Pow" and (uniform(value.inputs[1]) or 0) >= 2
    return value.inputs[0] if is_power or value.op == "ReduceSumSquare" else None


def _unscaled(value: Value) -> Value:
    value = without_casts(value)
    while value.op == "Mul" and (split := split_constant(value)):
        value = without_casts(split[1])
    return value


def is_scalar_setting(value: Value) -> bool:
    """One number that the model holds, as an epsilon is, even if the caller may override it."""
    return uniform(value) is not None or (value.node is None and shape_of(value) in ((), (1,)))


def is_float_cast(value: Value) -> bool:
    return value.op in CASTING and value.dtype in FLOATS and value.inputs[0].dtype in FLOATS


def without_moves(value: Value) -> Value:
    while value.op in SELECTING:
        value = value.inputs[0]
    return value


def without_casts(value: Value) -> Value:
    while is_float_cast(value):
        value = value.inputs[0]
    return value


def as_selection(value: Value) -> tuple[Value, Value, Value] | None:
    """(condition, a, b) for a Where, or for m * a + (1 - m) * b with m = Cast(condition)."""
    if value.op == "Where":
        condition, a, b = value.inputs
        return condition, a, b
    if value.op != "Add":
        return None
    products = [each.inputs for each in value.inputs if each.op == "Mul"]
    for first, second in (products, products[::-1]) if len(products) == 2 else ():
        for (mask, a), (other, b) in itertools.product(
            (first, first[::-1]), (second, second[::-1])
        ):
            if mask.op == "Cast" and mask.inputs[0].dtype == BOOL and _is_rest_of(other, mask):
                return mask.inputs[0], a, b
    return None


def _is_rest_of(other: Value, mask: Value) -> bool:
    if other.op == "Sub":
        return other.inputs[1] is mask and uniform(other.inputs[0]) == 1
    test, opposite = mask.inputs[0], other.inputs[0] if other.op == "Cast" else other
    if (test.op, opposite.op) in (("Greater", "LessOrEqual"), ("Less", "GreaterOrEqual")):
        return test.inputs == opposite.inputs
    return opposite.op == "Not" and opposite.inputs[0] is test


def as_quadrants(value: Value) -> tuple[Value, Value] | None:
    """(y, x) for atan2 as it is exported: where(x < 0, where(y > 0, t + pi, t - pi), t)."""
    if value.op != "Where" or value.inputs[1].op != "Where" or value.inputs[2].op != "Atan":
        return None
    is_left, turned, angle = value.inputs
    is_upper, *arms = turned.inputs
    if angle.inputs[0].op != "Div" or (is_left.op, is_upper.op) != ("Less", "Greater"):
        return None
    y, x = angle.inputs[0].inputs
    if any(
        t.inputs[0] is not v or uniform(t.inputs[1]) != 0 for t, v in ((is_left, x), (is_upper, y))
    ):
        return None
    turns = [offset_of(arm, angle) or 0 for arm in arms]
    return (y, x) if turns[0] == -turns[1] and abs(turns[0] - math.pi) < 1e-2 else None


def as_log_of_increment(root: Value) -> tuple[Value, Value, int] | None:
    """log(a), d and the sign, for log(a + d) - log(a) or its negative."""
    if root.op != "Sub" or any(each.op != "Log" for each in root.inputs):
        return None
    for (whole, part), sign in ((root.inputs, 1), (root.inputs[::-1], -1)):
        total = whole.inputs[0]
        others = [each for each in total.inputs if each is not part.inputs[0]]
        if total.op == "Add" and len(others) == 1:
            return part, others[0], sign
    return None


def offset_of(value: Value, x: Value) -> float | None:
    """c, if the value is x + c."""
    split = split_constant(value) if value.op in ("Add", "Sub") else None
    if split is None or split[1] is not x or (value.op == "Sub" and value.inputs[0] is not x):
        return None
    return split[0] if value.op == "Add" else -split[0]


def as_excess(test: Value) -> tuple[Value, float] | None:
    """x and c, for x > c or c < x."""
    if test.op not in ("Greater", "Less"):
        return None
    x, bound = test.inputs if test.op == "Greater" else test.inputs[::-1]
    limit = uniform(without_casts(bound))
    return None if limit is None else (x, limit)


def _number_tested(test: Value) -> Value | None:
    """x, for abs(x) > -1, which only a NaN fails."""
    excess = as_excess(test)
    if not excess or excess[1] != -1:
        return None
    size = without_casts(excess[0])
    return without_casts(size.inputs[0]) if size.op == "Abs" else None


def _tests_for_nan(test: Value) -> bool:
    return test.op == "IsNaN" or (test.op == "Not" and bool(_number_tested(test.inputs[0])))


def is_unless_nan(choice: Value) -> bool:
    """Where(abs(x) > -1, x, y)"""
    tested = _number_tested(choice.inputs[0]) if choice.op == "Where" else None
    return tested is not None and tested is without_casts(choice.inputs[1])


def passes_on_nan(choice: Value) -> bool:
    """Where(abs(x) > -1, y, x), which is y or NaN."""
    tested = _number_tested(choice.inputs[0]) if choice.op == "Where" else None
    return tested is not None and tested is without_casts(choice.inputs[2])


def extreme_of(value: Value) -> tuple[str, tuple[Value, ...]] | None:
    """("Max" or "Min", the operands), also for a Where that compares its own arms."""
    if value.op in ("Max", "Min"):
        return value.op, value.inputs
    if value.op != "Where":
        return None
    test, *arms = value.inputs
    if test.op == "Or" and _tests_for_nan(test.inputs[1]):
        test = test.inputs[0]
    if test.op not in ("Greater", "Less") or {*test.inputs} != {*arms}:
        return None
    is_max = (test.op == "Greater") == (test.inputs[0] is arms[0])
    return "Max" if is_max else "Min", (*arms,)


def _is_end_of_range(limit: float | None, like: Value) -> bool:
    return limit is not None and limit >= largest(like.dtype)


def _only_saturates(clip: Value) -> bool:
    low, high = (uniform(each) if isinstance(each, Value) else each for each in clip_limits(clip))
    return _is_end_of_range(low and -low, clip) and _is_end_of_range(high, clip)


def _maximum_in(value: Value) -> Value:
    """Look past the broadcasting, and the guards against infinity, that surround a maximum."""
    while True:
        value = without_casts(value)
        if value.op in RESHAPING or value.op == "Expand":
            value = value.inputs[0]
        elif value.op in ("Max", "Min") and (split := split_constant(value)):
            if not _is_end_of_range(split[0] if value.op == "Min" else -split[0], value):
                return value
            value = split[1]
        elif value.op == "Clip" and _only_saturates(value):
            value = value.inputs[0]
        elif (selection := as_selection(value)) and tests_finiteness(selection[0]):
            value = selection[2] if uniform(selection[1]) is not None else selection[1]
        else:
            return value


def tests_finiteness(condition: Value) -> bool:
    def is_against_infinity(test: Value) -> bool:
        split = split_constant(test) if test.op in ("Equal", "Less", "Greater") else None
        return split is not None and math.isinf(split[0])

    tests = walk([condition], lambda x: x.inputs if x.op in ("Not", "And", "Or") else (), 16)
    return any(each.op in ("IsInf", "IsNaN") or is_against_infinity(each) for each in tests)


def _are_opposite(a: Value, b: Value) -> bool:
    pair = without_casts(a), without_casts(b)
    return any(x.op == "Neg" and without_casts(x.inputs[0]) is y for x, y in (pair, pair[::-1]))


def _maximum_axes(peak: Value, x: Value) -> Axes | None:
    """The axes along which `peak` is the maximum of x, lined up with it."""
    source = _maximum_in(peak)
    if source.op == "Neg" and source.inputs[0].op == "ReduceMin":
        source = source.inputs[0]
        if not _are_opposite(source.inputs[0], x):
            return None
    elif source.op != "ReduceMax" or without_casts(source.inputs[0]) is not without_casts(x):
        return None
    axes = reduction_axes(source)
    kept = reduced(shape_of(x), axes, True)
    if (isinstance(kept, frozenset) or shape_of(peak) in (kept, shape_of(x), ())) and (
        keeps_dims(source) or peak is not source or shape_of(peak) == ()
    ):
        return axes
    # Whatever it is broadcast to, it stays lined up.
    return _maximum_axes(peak.inputs[0], x) if peak.op == "Expand" else None


def is_at_least(peak: Value, x: Value) -> bool:
    if _maximum_axes(peak, x):
        return True
    source = _maximum_in(peak)
    return source.op == "Max" and any(
        each is x or _maximum_axes(each, x) or _maximum_in(each) is x for each in source.inputs
    )


def _shift_in(exponent: Value) -> Value | None:
    """The subtraction inside an exponent, past any temperature."""
    exponent = without_casts(exponent)
    while exponent.op in ("Mul", "Div") and (split := split_constant(exponent)) and split[0] > 0:
        exponent = without_casts(split[1])
    return exponent if exponent.op == "Sub" else None


def peak_axes(exponent: Value) -> Axes | None:
    """For x - max(x): the axes along which some element is 0."""
    shift = _shift_in(exponent)
    return _maximum_axes(shift.inputs[1], shift.inputs[0]) if shift else None


def shared_maximum(exponent: Value) -> Value | None:
    """For a - Max(a, b): the Max."""
    shift = _shift_in(exponent)
    if shift and is_at_least(shift.inputs[1], shift.inputs[0]):
        source = _maximum_in(shift.inputs[1])
        return source if source.op == "Max" else None
    return None


@memoized
def differ_by_a_move(a: Value, b: Value) -> bool:
    if any(x.op in SELECTING and x.inputs[0] is y for x, y in ((a, b), (b, a))):
        return True
    if a.op != b.op or a.op not in BROADCASTING or len(a.inputs) != len(b.inputs):
        return False
    orders = (b.inputs, b.inputs[::-1]) if a.op in ("Add", "Mul") else (b.inputs,)
    pairs = (zip(a.inputs, order, strict=True) for order in orders)
    return any(all(x is y or differ_by_a_move(x, y) for x, y in each) for each in pairs)


class PrefixSums(NamedTuple):
    terms: Value
    axis: int
    exclusive: bool
    reverse: bool


def as_prefix_sums(value: Value) -> PrefixSums | None:
    """Also as PyTorch has to spell them: backward between two flips, exclusive as cumsum(a) - a."""
    if value.op == "Sub" and value.inputs[0].op != "Sub":
        sums = as_prefix_sums(value.inputs[0])
        is_own = sums and not sums.exclusive and sums.terms is value.inputs[1]
        return sums._replace(exclusive=True) if sums and is_own else None
    if value.op == "CumSum" and (axis := integers(value.inputs[1])):
        exclusive, reverse = (bool(value.attribute(name, 0)) for name in ("exclusive", "reverse"))
        return PrefixSums(value.inputs[0], axis[0], exclusive, reverse)
    is_open = value.op == "Slice" and value.inputs[0].op == "CumSum"
    if not (is_open and (sums := as_prefix_sums(value.inputs[0]))):
        return None
    along = Axes.of((sums.axis,), shape_of(value)).single
    if not (along and flipped_axis(value) == flipped_axis(sums.terms) == along):
        return None
    return sums._replace(terms=sums.terms.inputs[0], reverse=not sums.reverse)
