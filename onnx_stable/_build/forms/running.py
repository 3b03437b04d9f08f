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
from onnx_stable._graph.dtypes import INT64
from onnx_stable._graph.formats import largest, smallest_normal
from onnx_stable._graph.shapes import assume_shape, rank_of, shape_of
from onnx_stable._graph.values import Value

FEW_TERMS = 8  # up to here the exact way costs little more than the quick one and its test
_WIDEST_WINDOW = 32
_MOST_ROUNDS = 3
_STRIDES = (1, 8, 64, 1024, 32768)  # of the rounds along an axis of unknown length
_HALF_MARGIN = 3e-5


class Partial(NamedTuple):
    """mantissa * exp(level), where the level is that of the largest term so far.

    Levels are whole numbers, so that adding two of them rounds nothing away.
    """

    mantissa: Value
    level: Value

    @classmethod
    def of(cls, x: Scaled) -> Partial:
        level = floor(scaled.level(x))
        return cls(scaled.multiply_out(x, saturated(level)), level)

    def summed(self, axis: int) -> Partial:
        builder, along = builder_of(self.level), Axes.of((axis,), shape_of(self.level))
        peak = builder.reduce("ReduceMax", self.level, along)
        terms = self.mantissa * exp(self.level - floor(saturated(peak)))
        total = builder.reduce("ReduceSum", terms, along, False)
        return Partial(total, builder.drop_axes(peak, along, False))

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
    length = length_along(shape_of(terms), Axes((axis,)))
    if not builder.target.control_flow or (length is not None and length <= FEW_TERMS):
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


def _by_windows(x: Scaled, axis: int, *, exclusive: bool, reverse: bool) -> Scaled:
    """Each round adds up a window of w sums, so that after round r each holds w^r terms."""
    terms = Partial.of(x)
    builder, shape = builder_of(terms.level), shape_of(terms.level)
    # A zero stands before the first term, and whatever reaches back too far reads it.
    slab = builder.reduce("ReduceSum", terms.level, Axes.of((axis,), shape))
    zero = (builder.constant(n, slab.dtype) for n in (0, -largest(slab.dtype)))
    pairs = zip((builder.spread(each, slab) for each in zero), terms, strict=True)
    sums = Partial(*(builder.op("Concat", *(p[::-1] if reverse else p), axis=axis) for p in pairs))
    known = length_along(shape, Axes((axis,)))
    positions, length = _positions(sums.level, axis, known)
    for window_steps in _windows(positions, known):
        steps = builder.unsqueeze(window_steps, (1,))
        if reverse:
            earlier = where(positions + steps > length, length, positions + steps)
        else:
            earlier = where(positions < steps, 0, positions - steps)
        window = Partial(*(builder.op("Gather", each, earlier, axis=axis) for each in sums))
        sums = window.summed(axis - (axis < 0))
    start, end = (0, -1) if exclusive != reverse else (1, END)
    trimmed = (builder.slice(each, axis, start, end) for each in sums)
    mantissa, level = (assume_shape(each, shape) for each in trimmed)
    return Partial(saturated(mantissa) if x.stays_wild else mantissa, level).as_scaled()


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
