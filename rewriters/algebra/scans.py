"""h[t] = exp(a[t]) h[t - 1] + x[t], written as cumsum(x / exp(c)) * exp(c) for c = cumsum(a).

There c cancels and leaves its rounding, which after a reset of -1e9 is all that followed. Either
sum may run backwards, as that of discounted returns does, or leave its own element out.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from onnx_stable._build.builder import nans_of
from onnx_stable._build.forms import running
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.steps import Steps, steps_of
from onnx_stable.rewriters.algebra.terms import Cumulative, Term, exp_of, plain, power_of_e

if TYPE_CHECKING:
    from onnx_stable.rewriters.algebra.evaluation import Evaluator


class Scan(NamedTuple):
    sums: Cumulative
    decay: Term
    steps: Steps
    axis: int


def scan_in(term: Term) -> Scan | None:
    for sums, power in term.factors:
        if not isinstance(sums, Cumulative) or power != 1:
            continue
        shape = sums.inner.shape
        axis = Axes.of((sums.axis,), shape).single if isinstance(shape, tuple) else None
        for c, weight in term.exponent:
            if axis and (c, -weight) in sums.inner.exponent and (steps := steps_of(c, axis)):
                return Scan(sums, power_of_e(c) ** weight, steps, axis)
    return None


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
    # Each rate goes to the term that it leads to. The first term has none, even if it is broadcast.
    is_early = scan.steps.comes_late != sums.reverse
    rates = running.after_a_zero(rates, axis, reverse=sums.reverse, is_delayed=is_early)
    x = evaluator.scaled(sums.inner * scan.decay)
    states = running.decayed_sum(x, rates, axis, exclusive=sums.exclusive, reverse=sums.reverse)
    nans = nans_of(evaluator.lift(c))  # also of the rates that no state has needed
    whole = plain(states.any_part) * power_of_e(states.scale_or_zero() + nans)
    return term.without(sums) / scan.decay * whole
