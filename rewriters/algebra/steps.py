"""What a prefix sum gains from one element to the next, which its own rounding may have lost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx_stable._analysis.facts import length_along
from onnx_stable._analysis.idioms import PrefixSums, as_prefix_sums
from onnx_stable._build.builder import builder_of
from onnx_stable._build.retyping import unrounded
from onnx_stable._graph import dims
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT64, is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, RESHAPING
from onnx_stable._graph.shapes import ENDLESS, flipped_axis, integers, shape_of, slicing
from onnx_stable._graph.values import Value

_ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_MOVES = RESHAPING | {"Concat", "Pad", "Slice", "Transpose"}
_LINEAR = _MOVES | CASTING | {*_ARITHMETIC, "Einsum", "Neg"}


class Steps(NamedTuple):
    """c[t] - c[t - 1], which is values[t - 1] if it comes late, and otherwise values[t]."""

    values: Value
    comes_late: bool


@memoized
def follows_a_prefix_sum(c: Value) -> bool:
    """The quick test: is it made of a prefix sum by operators that have steps?"""
    is_open = c.op in _LINEAR and is_float(c) and "CumSum" in c.graph.operators
    return c.op == "CumSum" or (is_open and any(map(follows_a_prefix_sum, c.inputs)))


@memoized
def steps_of(c: Value, axis: int) -> Steps | None:
    if not (follows_a_prefix_sum(c) and is_float(c)):
        return None
    if sums := as_prefix_sums(c):
        a = builder_of(c).widened(unrounded(sums.terms))
        own = Steps(-a if sums.reverse else a, sums.exclusive != sums.reverse)
        return own if Axes.of((sums.axis,), shape_of(c)).single == axis else None
    if c.op in _ARITHMETIC:
        return _of_arithmetic(c, axis)
    if c.op in ("Concat", "Einsum"):
        return (_after_a_start if c.op == "Concat" else _of_einsum)(c, axis)
    source = _axis_before(c, axis)
    steps = steps_of(c.inputs[0], source) if source else None
    if not steps or (c.op in CASTING and c.dtype != FLOAT64):
        return steps
    # A Pad's own zero may be of a narrower type.
    values = builder_of(c).repeat(c, [steps.values, *c.inputs[1 : 2 if c.op == "Pad" else None]])
    if flipped_axis(c) == axis:
        return Steps(-values, not steps.comes_late)
    return Steps(values, steps.comes_late)


def _after_a_start(c: Value, axis: int) -> Steps | None:
    """Of [0, cumsum(a)], and of [s, s + cumsum(a)]."""
    start, rest, along = c.inputs[0], c.inputs[-1], Axes.of((c.attribute("axis", 0),), shape_of(c))
    if len(c.inputs) != 2 or along.single != axis or length_along(shape_of(start), along) != 1:
        return None
    if rest.op == "Add" and start in rest.inputs:
        sums = as_prefix_sums(rest.inputs[rest.inputs[0] is start])
    else:
        sums = as_prefix_sums(rest) if uniform(start) == 0 else None
    if not sums or sums.exclusive or sums.reverse or not (steps := steps_of(rest, axis)):
        return None
    builder = builder_of(c)
    none = builder.spread(builder.constant(0, steps.values.dtype), start)
    return Steps(builder.repeat(c, [none, steps.values]), False)


def _of_einsum(c: Value, axis: int) -> Steps | None:
    """One that keeps the axis, which only one operand has."""
    spelled, _, result = c.attribute("equation", "").replace(" ", "").partition("->")
    label = result[axis] if -axis <= len(result.rpartition(".")[2]) else "?"
    if spelled.count(label) != 1:
        return None
    for position, labels in enumerate(spelled.split(",")):
        _, found, after = labels.partition(label)
        if found and "." not in after and (steps := steps_of(c.inputs[position], -1 - len(after))):
            operands = [builder_of(c).cast(unrounded(x), steps.values.dtype) for x in c.inputs]
            operands[position] = steps.values
            return steps._replace(values=builder_of(c).repeat(c, operands))
    return None


def _of_arithmetic(c: Value, axis: int) -> Steps | None:
    """With what is constant along the axis, as in A * cumsum(dt) or total - cumsum(a)."""
    builder = builder_of(c)
    for position in range(1 if c.op == "Div" else 2):
        own, other = c.inputs[position], c.inputs[1 - position]
        is_level = dims.constant_along(shape_of(other), Axes((axis,)))
        if not (steps := steps_of(own, axis) if is_level else None):
            continue
        a, level = steps.values, builder.cast(unrounded(other), steps.values.dtype)
        if c.op in ("Add", "Sub"):
            a = builder.spread(-a if c.op == "Sub" and position else a, level)
        else:
            a = a * level if c.op == "Mul" else a / level
        return steps._replace(values=a)
    return None


def _axis_before(moved: Value, axis: int) -> int | None:
    if moved.op in CASTING or moved.op == "Neg" or flipped_axis(moved):
        return axis
    if moved.op in ("CumSum", "Pad", "Slice"):
        # Before sums that start from 0, zeros are steps of 0.
        sums = moved.inputs[0]
        starts_from_zero = sums.op == "CumSum" and not sums.attribute("reverse")
        return axis if starts_from_zero and _zeros_before(moved) else None
    before, after = shape_of(moved.inputs[0]), shape_of(moved)
    if not (isinstance(before, tuple) and isinstance(after, tuple)) or -axis > len(after):
        return None
    if moved.op == "Transpose":
        return int(moved.attribute("perm", range(len(after))[::-1])[axis]) - len(before)
    old, new = ([n for n in range(-len(each), 0) if each[n] != 1] for each in (before, after))
    return old[new.index(axis)] if axis in new and dims.same_but_for_ones(before, after) else None


def _zeros_before(pad: Value) -> Sequence[int] | None:
    """How many along each axis, if a Pad adds nothing else."""
    if pad.op != "Pad" or pad.attribute("mode", "constant") != "constant" or pad.optional_input(3):
        return None
    sizes, fill = pad.optional_input(1), pad.optional_input(2)
    widths = integers(sizes) if sizes and not (fill and uniform(fill) != 0) else None
    if not widths or min(widths) < 0 or any(widths[len(widths) // 2 :]):
        return None
    return widths[: len(widths) // 2]


def _window(value: Value) -> tuple[int, int, int] | None:
    """The axis, the start and the end of a Slice that takes every element between the two."""
    starts, ends, along, strides = slicing(value) if value.op == "Slice" else [None] * 4
    if not (starts and ends and along and strides == (1,) and len(starts) == 1):
        return None
    shape = shape_of(value.inputs[0])
    axis = Axes.of(tuple(along), shape).single
    if not (axis and isinstance(shape, tuple) and -axis <= len(shape)):
        return None
    if isinstance(length := shape[axis], int):
        taken = range(length)[starts[0] : ends[0]]
        return axis, taken.start, taken.stop - length
    is_open = starts[0] >= 0 and (ends[0] < 0 or ends[0] > ENDLESS)
    return (axis, starts[0], min(ends[0], 0)) if is_open else None


def _delayed(value: Value, axis: int) -> Value | None:
    """x, if the value is x moved on by one place along the axis, after a zero."""
    if value.op not in ("Pad", "Slice"):
        return None
    pad, cut = (value, value.inputs[0]) if value.op == "Pad" else (value.inputs[0], value)
    widths = _zeros_before(pad) if _window(cut) == (axis, 0, -1) else None
    is_one_place = widths and -axis <= len(widths) and widths[axis] == sum(widths) == 1
    return value.inputs[0].inputs[0] if is_one_place else None


def _without_its_own(c: Value, axis: int) -> PrefixSums | None:
    """An exclusive prefix sum, however it is spelled."""
    undelayed = _delayed(c, axis)
    sums = as_prefix_sums(undelayed or c)
    if not sums or sums.exclusive or sums.reverse:
        return sums if sums and sums.exclusive and not undelayed else None
    terms = sums.terms if undelayed else _delayed(sums.terms, axis)
    return sums._replace(terms=terms, exclusive=True) if terms else None


def step_between(later: Value, earlier: Value) -> Value | None:
    """later - earlier, if the first holds the prefix sums that have one term more."""
    if not (follows_a_prefix_sum(later) and is_float(later)):
        return None
    if (sums := as_prefix_sums(later)) and not sums.exclusive:
        axis = Axes.of((sums.axis,), shape_of(later)).single
        others = _without_its_own(earlier, axis) if axis else None
        is_alike = others and (others.terms, others.reverse) == (sums.terms, sums.reverse)
        is_along_it = others and Axes.of((others.axis,), shape_of(later)).single == axis
        return sums.terms if is_alike and is_along_it else None
    ours, theirs = _window(later), _window(earlier)
    if not (ours and theirs and later.inputs[0] is earlier.inputs[0]):
        return None
    axis, start, end = theirs
    steps = steps_of(later.inputs[0], axis) if ours == (axis, start + 1, end + 1) else None
    if not steps:
        return None
    cut = earlier if steps.comes_late else later
    return builder_of(cut).repeat(cut, [steps.values, *cut.inputs[1:]])
