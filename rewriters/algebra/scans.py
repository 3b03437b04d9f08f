"""h[t] = exp(a[t]) h[t - 1] + x[t], written as cumsum(x / exp(c)) * exp(c) for c = cumsum(a).

There c cancels and leaves its rounding, which after a reset of -1e9 is all that followed. Either
sum may run backwards, as that of discounted returns does, or leave its own element out.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from onnx_stable._analysis.idioms import PrefixSums, as_prefix_sums
from onnx_stable._build.builder import builder_of, clip
from onnx_stable._build.forms import running
from onnx_stable._build.retyping import unrounded
from onnx_stable._graph import dims
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT64, is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, RESHAPING
from onnx_stable._graph.shapes import flipped_axis, integers, shape_of
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.terms import Cumulative, Term, exp_of, plain, power_of_e

if TYPE_CHECKING:
    from onnx_stable.rewriters.algebra.evaluation import Evaluator

_ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_LINEAR = RESHAPING | CASTING | {*_ARITHMETIC, "Einsum", "Neg", "Pad", "Slice", "Transpose"}


class _Steps(NamedTuple):
    """c[t] - c[t - 1], which is values[t - 1] if it comes late, and otherwise values[t]."""

    values: Value
    comes_late: bool


class Scan(NamedTuple):
    sums: Cumulative
    decay: Term
    steps: _Steps
    axis: int


def scan_in(term: Term) -> Scan | None:
    for sums, power in term.factors:
        if not isinstance(sums, Cumulative) or power != 1:
            continue
        shape = sums.inner.shape
        axis = Axes.of((sums.axis,), shape).single if isinstance(shape, tuple) else None
        for c, weight in term.exponent:
            if axis and (c, -weight) in sums.inner.exponent and (steps := _steps_of(c, axis)):
                return Scan(sums, power_of_e(c) ** weight, steps, axis)
    return None


@memoized
def may_be_a_decay(c: Value) -> bool:
    """The quick test: is it made of a prefix sum by operators that have steps?"""
    is_open = c.op in _LINEAR and is_float(c) and "CumSum" in c.graph.operators
    return c.op == "CumSum" or (is_open and any(map(may_be_a_decay, c.inputs)))


@memoized
def _steps_of(c: Value, axis: int) -> _Steps | None:
    if not (may_be_a_decay(c) and is_float(c)):
        return None
    if sums := as_prefix_sums(c) or _less_its_own(c):
        a = builder_of(c).widened(unrounded(sums.terms))
        steps = _Steps(-a if sums.reverse else a, sums.exclusive != sums.reverse)
        return steps if Axes.of((sums.axis,), shape_of(c)).single == axis else None
    if c.op in _ARITHMETIC:
        return _of_arithmetic(c, axis)
    if c.op == "Einsum":
        return _of_einsum(c, axis)
    source = _axis_before(c, axis)
    steps = _steps_of(c.inputs[0], source) if source else None
    if not steps or (c.op in CASTING and c.dtype != FLOAT64):
        return steps
    values = builder_of(c).repeat(c, [steps.values, *c.inputs[1:]])
    if flipped_axis(c) == axis:
        return _Steps(-values, not steps.comes_late)
    return _Steps(values, steps.comes_late)


def _less_its_own(c: Value) -> PrefixSums | None:
    """cumsum(a) - a, which is how PyTorch has to spell an exclusive one."""
    sums = as_prefix_sums(c.inputs[0]) if c.op == "Sub" else None
    is_own = sums and not sums.exclusive and sums.terms is c.inputs[1]
    return sums._replace(exclusive=True) if sums and is_own else None


def _of_einsum(c: Value, axis: int) -> _Steps | None:
    """One that keeps the axis, which only one operand has."""
    spelled, _, result = c.attribute("equation", "").replace(" ", "").partition("->")
    label = result[axis] if -axis <= len(result.rpartition(".")[2]) else "?"
    if spelled.count(label) != 1:
        return None
    for position, labels in enumerate(spelled.split(",")):
        _, found, after = labels.partition(label)
        if found and "." not in after and (steps := _steps_of(c.inputs[position], -1 - len(after))):
            operands = [builder_of(c).cast(unrounded(x), steps.values.dtype) for x in c.inputs]
            operands[position] = steps.values
            return steps._replace(values=builder_of(c).repeat(c, operands))
    return None


def _of_arithmetic(c: Value, axis: int) -> _Steps | None:
    """With what is constant along the axis, as in A * cumsum(dt) or total - cumsum(a)."""
    builder = builder_of(c)
    for position in range(1 if c.op == "Div" else 2):
        own, other = c.inputs[position], c.inputs[1 - position]
        is_level = dims.constant_along(shape_of(other), Axes((axis,)))
        if not (steps := _steps_of(own, axis) if is_level else None):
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
        return axis if moved.op == "Pad" and _only_prepends_zeros(moved) else None
    before, after = shape_of(moved.inputs[0]), shape_of(moved)
    if not (isinstance(before, tuple) and isinstance(after, tuple)) or -axis > len(after):
        return None
    if moved.op == "Transpose":
        return int(moved.attribute("perm", range(len(after))[::-1])[axis]) - len(before)
    old, new = ([n for n in range(-len(each), 0) if each[n] != 1] for each in (before, after))
    return old[new.index(axis)] if axis in new and dims.same_but_for_ones(before, after) else None


def _only_prepends_zeros(pad: Value) -> bool:
    """To sums that start from 0, so that they are zeros in front of the steps too."""
    sums, sizes, fill = pad.inputs[0], pad.optional_input(1), pad.optional_input(2)
    widths = integers(sizes) if sizes and pad.attribute("mode", "constant") == "constant" else None
    if not widths or (fill and uniform(fill) != 0):
        return False
    starts_from_zero = sums.op == "CumSum" and not sums.attribute("reverse")
    return starts_from_zero and min(widths) >= 0 and not any(widths[len(widths) // 2 :])


def shifted_back(sums: Term, c: Value, sign: int) -> Term | None:
    """cumsum(exp(y - sign c)) * exp(sign c), as a scan that is written with logarithms has it."""
    match sums.sole:
        case Cumulative(Term(coefficient=1, factors=(), exponent=((x, 1),))) as total:
            is_taken_off = x.op == "Sub" and x.inputs[1] is c
            if is_taken_off if sign > 0 else x.op == "Add" and c in x.inputs:
                y, decay = x.inputs[x.inputs[0] is c], exp_of(c) ** sign
                apart = total.with_operands(lambda _: power_of_e(y) / decay)
                term = apart.as_term() * decay * sums.coefficient
                return term if scan_in(term) else None
    return None


def in_steps(evaluator: Evaluator, term: Term, scan: Scan) -> Term:
    """The term, with its scan computed from a alone."""
    ((c, weight),), sums, axis = scan.decay.exponent, scan.sums, scan.axis
    rates = evaluator.factor(scan.steps.values) * (-weight if sums.reverse else weight)
    rates = running.between_terms(
        rates, axis, reverse=sums.reverse, is_early=scan.steps.comes_late != sums.reverse
    )
    x = evaluator.scaled(sums.inner * scan.decay)
    states = running.decayed_sum(x, rates, axis, exclusive=sums.exclusive, reverse=sums.reverse)
    nans = clip(evaluator.lift(c), 0, 0)  # also of the rates that no state has needed
    whole = plain(states.any_part) * power_of_e(states.scale_or_zero() + nans)
    return term.without(sums) / scan.decay * whole
