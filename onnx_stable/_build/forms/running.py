"""Sums of scaled values that no one shift serves: how to add them, and prefix sums."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from onnx_stable._analysis.facts import length_along
from onnx_stable._build.builder import END, Builder, builder_of, clip, exp, floor, saturated, where
from onnx_stable._build.forms import scaled
from onnx_stable._build.forms.scaled import Scaled
from onnx_stable._build.fused import labelled
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT64, INT64
from onnx_stable._graph.formats import largest, smallest_normal
from onnx_stable._graph.shapes import assume_shape, rank_of, shape_of
from onnx_stable._graph.values import Value

FEW_TERMS = 8  # up to here the exact way costs little more than the quick one and its test
_WIDEST_WINDOW = 32
_MOST_ROUNDS = 3
_STRIDES = (1, 8, 64, 1024, 32768)  # of the rounds along an axis of unknown length
_HALF_MARGIN = 3e-5
_ORDINARY_DECAY = 32.0  # whose rounding leaves 2e-6


class Partial(NamedTuple):
    """mantissa * exp(level), where the level is that of the largest term so far.

    Levels are whole numbers, so that adding two of them rounds nothing away.
    """

    mantissa: Value
    level: Value

    @classmethod
    def of(cls, x: Scaled) -> Partial:
        level = floor(scaled.level(x) + 0.5)  # the nearest, or a term just below 1 is e / e
        return cls(scaled.multiply_out(x, saturated(level)), level)

    def summed(self, axis: int) -> Partial:
        builder, along = builder_of(self.level), Axes.of((axis,), shape_of(self.level))
        peak = builder.reduce("ReduceMax", self.level, along)
        terms = self.mantissa * exp(self.level - floor(saturated(peak)))
        total = builder.reduce("ReduceSum", terms, along, False)
        return Partial(total, builder.drop_axes(peak, along, False))

    def decayed(self, rates: Value, axis: int) -> tuple[Partial, Value]:
        """The sum of a window that runs back in time, and the total of its rates."""
        builder = builder_of(rates)
        # The float16 converter puts the Casts of a float32 CumSum outside its branch.
        wide = builder.cast(rates, FLOAT64) if builder.target.control_flow else rates
        since = builder.op("CumSum", wide, builder.constant(axis, INT64), exclusive=1)
        since = builder.cast(since, rates.dtype)
        mantissa, peak = Partial(self.mantissa, self.level + since).summed(axis)
        total = builder.reduce("ReduceSum", rates, Axes.of((axis,), shape_of(rates)), False)
        return Partial(mantissa, floor(peak)), total

    def as_scaled(self) -> Scaled:
        return Scaled(self.mantissa, self.level, tame=True)


def is_trusted(size: Value, depth: float = 2 / 3) -> Value:
    """Is it so far above the smallest normal number that what underflowed in it does not count?

    A float16 converter raises the limit to 6e-8, which with the margin asks for 2e-3.
    """
    return size * _HALF_MARGIN > math.pow(smallest_normal(size.dtype), depth) * _HALF_MARGIN


def any_not(dtype: int, *flags: Value) -> Value:
    builder = builder_of(flags[0])
    failures = (builder.one_where(builder.op("Not", each), dtype) for each in flags)
    count = scaled.add_all(*(builder.reduce("ReduceSum", x, Axes(), False) for x in failures))
    assert count is not None
    return count > 0


def shaped_like(result: Value, like: Value) -> Value:
    """An If's result. With open sizes and no Reshape, OpenVINO spoils a Concat further on."""
    builder = builder_of(like)
    if (sizes := builder.shape(like)).tensor is None:
        result = builder.op("Reshape", result, sizes)
    return assume_shape(result, shape_of(like))


def quick_if(trusted: Value, quick: Scaled, exact: Scaled, *, tame: bool = True) -> Scaled:
    """`quick` if every element is trusted. Only otherwise is `exact` computed at all."""
    like, builder = quick.any_part, builder_of(trusted)
    quick = scaled.tamed(quick) if tame else quick
    slow = [exact.any_part, exact.scale_or_zero()]
    # Constant zeros would be folded, and then copied to a GPU in every run.
    fast = [quick.any_part, builder.spread(quick.scale or clip(like, 0, 0), quick.any_part)]
    parts = builder.branch(any_not(like.dtype, trusted), slow, fast, outer=[like])
    mantissa, scale = (shaped_like(each, like) for each in parts)
    return Scaled(mantissa, scale, tame)


def named(name: str, result: Scaled, *operands: Scaled) -> Scaled:
    spelled = [operand.scale or operand.any_part for operand in operands]
    for part in (result.any_part, result.scale_or_zero()):
        labelled(name, part, *spelled)
    return result


def cumulative_sum(x: Scaled, axis: int, *, exclusive: bool, reverse: bool) -> Scaled:
    """The plain CumSum while every prefix is well inside the range.

    One shift for the whole axis is no cure: it flushes the early sums of a rising sequence.
    """
    builder, terms = builder_of(x.any_part), scaled.multiply_out(x)
    (axis,) = builder.from_front((axis,), rank_of(terms))
    exact = _by_windows(x, axis, exclusive=exclusive, reverse=reverse)
    if _is_always_exact(terms, axis):
        return named("CumSumExp", exact, x)
    along = builder.constant(axis, INT64)
    sums, sizes = (
        builder.op("CumSum", each, along, exclusive=int(skip), reverse=int(reverse))
        for each, skip in ((terms, exclusive), (abs(terms) if x.mantissa else terms, False))
    )
    trusted = is_trusted(sizes) & (sizes < largest(sizes.dtype))
    # A sum that decides the branch itself needs no scale, which would cost a Log.
    result = quick_if(trusted, Scaled(sums, None), exact, tame=sums is not sizes)
    return named("CumSumExp", result, x)


def after_a_zero(x: Value, axis: int, *, reverse: bool, is_delayed: bool) -> Value:
    """With 0 for the first element. If it is delayed, each has moved on a place to make room."""
    builder = builder_of(x)
    (axis,) = builder.from_front((axis,), rank_of(x))
    zero = builder.spread(builder.constant(0, x.dtype), builder.slice(x, axis, 0, 1))
    others = builder.slice(x, axis, *((0, -1) if is_delayed != reverse else (1, END)))
    parts = (others, zero) if reverse else (zero, others)
    return assume_shape(builder.op("Concat", *parts, axis=axis), shape_of(x))


def decayed_sum(x: Scaled, rates: Value, axis: int, *, exclusive: bool, reverse: bool) -> Scaled:
    """h[t] = exp(rates[t]) h[t - 1] + x[t], and without that last x if it is exclusive."""
    builder = builder_of(rates)
    x = Scaled(x.mantissa, builder.spread(x.scale_or_zero(), rates), x.tame)
    rates = builder.spread(rates, scaled.level(x))
    (axis,) = builder.from_front((axis,), rank_of(rates))
    # A vast growth could undo decays whose sum has overflowed.
    bounded = where(rates > math.sqrt(largest(rates.dtype)), math.nan, rates)
    states = _by_windows(x, axis, exclusive=False, reverse=reverse, rates=bounded)
    if not _is_always_exact(rates, axis):
        states = _unless_mild(states, x, rates, axis, reverse=reverse)
    if exclusive:
        parts = states.any_part, states.scale_or_zero()
        mantissa, scale = (after_a_zero(p, axis, reverse=reverse, is_delayed=True) for p in parts)
        states = scaled.times_exp(Scaled(mantissa, scale, states.tame), bounded)
    return named("CumSumExp", states, x)


def _unless_mild(exact: Scaled, x: Scaled, rates: Value, axis: int, *, reverse: bool) -> Scaled:
    """While the decay is in range, its rounding may cancel."""
    builder = builder_of(rates)
    along = builder.constant(axis, INT64)
    decay = builder.op("CumSum", rates, along, reverse=int(reverse))
    terms = scaled.multiply_out(x, decay)
    sums, sizes = (
        builder.op("CumSum", t, along, reverse=int(reverse)) for t in (terms, abs(terms))
    )
    trusted = is_trusted(sizes) & (sizes < largest(sizes.dtype)) & (abs(decay) < _ORDINARY_DECAY)
    return quick_if(trusted, Scaled(sums, decay), exact)


def _is_always_exact(terms: Value, axis: int) -> bool:
    length = length_along(shape_of(terms), Axes((axis,)))
    return not builder_of(terms).target.control_flow or (length is not None and length <= FEW_TERMS)


def _by_windows(
    x: Scaled, axis: int, *, exclusive: bool, reverse: bool, rates: Value | None = None
) -> Scaled:
    """Each round adds up a window of w sums, so that after round r each holds w^r terms.

    With `rates`, each also holds the total of its own, by which it decays those before it.
    """
    terms = Partial.of(x)
    builder, shape = builder_of(terms.level), shape_of(terms.level)
    # A zero stands before the first term, and whatever reaches back too far reads it.
    slab = builder.reduce("ReduceSum", terms.level, Axes.of((axis,), shape))
    zero = (builder.constant(n, slab.dtype) for n in (0, -largest(slab.dtype)))
    pairs = zip((builder.spread(each, slab) for each in zero), terms, strict=True)
    sums = Partial(*(builder.op("Concat", *(p[::-1] if reverse else p), axis=axis) for p in pairs))
    if rates:
        none = builder.spread(builder.constant(0, slab.dtype), slab)
        rates = builder.op("Concat", *((rates, none) if reverse else (none, rates)), axis=axis)
    known = length_along(shape, Axes((axis,)))
    positions, length = _positions(sums.level, axis, known)
    for window_steps in _windows(positions, known):
        steps = builder.unsqueeze(window_steps, (1,))
        if reverse:
            earlier = where(positions + steps > length, length, positions + steps)
        else:
            earlier = where(positions < steps, 0, positions - steps)
        window = Partial(*(builder.op("Gather", each, earlier, axis=axis) for each in sums))
        if rates:
            sums, rates = window.decayed(builder.op("Gather", rates, earlier, axis=axis), axis)
        else:
            sums = window.summed(axis - (axis < 0))
    start, end = (0, -1) if exclusive != reverse else (1, END)
    trimmed = (builder.slice(each, axis, start, end) for each in sums)
    mantissa, level = (assume_shape(each, shape) for each in trimmed)
    mantissa = scaled.without_overflow(mantissa) if x.stays_wild else mantissa
    return Partial(mantissa, level).as_scaled()


def _range(builder: Builder, end: int, step: int = 1) -> Value:
    return builder.op("Range", *(builder.constant(n, INT64) for n in (0, end, step)))


def _positions(padded: Value, axis: int, known: int | None) -> tuple[Value, Value]:
    """0 to the length, and the length. Counted, as a GPU leaves shape arithmetic to the CPU."""
    builder, rank = builder_of(padded), rank_of(padded)
    if known is not None:
        return _range(builder, known + 1), builder.constant(known, INT64)
    if rank is None:
        size = builder.slice(builder.shape(padded), 0, axis, axis + 1 or END)
    else:
        others = Axes(tuple(each for each in range(rank) if each != axis))
        size = builder.op("Shape", builder.reduce("ReduceSum", padded, others, False))
    ones = builder.op("Expand", builder.constant(1, INT64), size)
    positions = builder.op("CumSum", ones, builder.constant(0, INT64)) - 1
    return positions, builder.reduce("ReduceSum", ones, Axes(), False) - 1


def _windows(positions: Value, known: int | None) -> list[Value]:
    """How far back each round reaches. An unknown length cuts its windows short by itself."""
    builder = builder_of(positions)
    if known is None:
        return [
            builder.op("Slice", positions, *(builder.integers(n) for n in (0, end, 0, step)))
            for step, end in itertools.pairwise([*_STRIDES, END])
        ]
    rounds = next((r for r in (1, 2) if known <= _WIDEST_WINDOW**r), _MOST_ROUNDS)
    width = max(1, math.ceil(known ** (1 / rounds)))
    return [_range(builder, width ** (r + 1), width**r) for r in range(rounds)]
