"""h[t] = exp(a[t]) h[t - 1] + x[t], written as cumsum(x / exp(c)) * exp(c) for c = cumsum(a).

There c cancels and leaves its rounding, which after a reset of -1e9 is all that followed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from onnx_stable._build.builder import builder_of
from onnx_stable._build.forms import running
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.shapes import integers, shape_of
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.terms import Cumulative, Term, plain, power_of_e

if TYPE_CHECKING:
    from onnx_stable.rewriters.algebra.evaluation import Evaluator


class Scan(NamedTuple):
    sums: Cumulative
    decay: Term
    rates: Value
    axis: int


def scan_in(term: Term) -> Scan | None:
    for sums, power in term.factors:
        if not isinstance(sums, Cumulative) or power != 1 or sums.exclusive or sums.reverse:
            continue
        shape = sums.inner.shape
        axis = Axes.of((sums.axis,), shape).single if isinstance(shape, tuple) else None
        for c, weight in term.exponent:
            if axis and (c, -weight) in sums.inner.exponent and (rates := _steps_of(c, axis)):
                return Scan(sums, power_of_e(c) ** weight, rates, axis)
    return None


@memoized
def _steps_of(c: Value, axis: int) -> Value | None:
    """a, for c = cumsum(a) along the axis. Zeros in front of c are zeros in front of a."""
    if c.op == "Pad" and _only_prepends_zeros(c) and (steps := _steps_of(c.inputs[0], axis)):
        return builder_of(c).repeat(c, [steps, *c.inputs[1:]])
    is_forward = c.op == "CumSum" and not (c.attribute("exclusive") or c.attribute("reverse"))
    along = integers(c.inputs[1]) if is_forward else None
    return c.inputs[0] if along and Axes.of(along, shape_of(c)).single == axis else None


def _only_prepends_zeros(pad: Value) -> bool:
    sizes, fill = pad.optional_input(1), pad.optional_input(2)
    widths = integers(sizes) if sizes and pad.attribute("mode", "constant") == "constant" else None
    if not widths or (fill and uniform(fill) != 0):
        return False
    return min(widths) >= 0 and not any(widths[len(widths) // 2 :])


def shifted_back(sums: Term, c: Value) -> Term | None:
    """cumsum(exp(y - c)) * exp(c), as a scan that is written with logarithms has it."""
    match sums.sole:
        case Cumulative(Term(coefficient=1, factors=(), exponent=((x, 1),)), axis, False, False):
            if x.op == "Sub" and x.inputs[1] is c:
                apart = power_of_e(x.inputs[0]) / power_of_e(c)
                term = Cumulative.term(sums.graph, apart, axis, False, False) * power_of_e(c)
                return term * sums.coefficient if scan_in(term) else None
    return None


def in_steps(evaluator: Evaluator, term: Term, scan: Scan) -> Term:
    """The term, with its scan computed from a alone."""
    ((_, weight),) = scan.decay.exponent
    x, rates = evaluator.scaled(scan.sums.inner * scan.decay), evaluator.factor(scan.rates)
    states = running.decayed_sum(x, rates * weight, scan.axis)
    whole = plain(states.any_part) * power_of_e(states.scale_or_zero())
    return term.without(scan.sums) / scan.decay * whole
