"""Terms for Abs, Max and Min, which depend on a sign that may be known only at run time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnx_stable._build.builder import builder_of
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.terms import (
    Choice,
    Extreme,
    Magnitude,
    Plain,
    Term,
    is_nonnegative,
    plain,
)


def magnitude(term: Term) -> Term:
    unit = term.unit if term.unit.is_nonnegative else Magnitude.term(term.graph, term.unit)
    return unit * abs(term.coefficient)


def _sign_of(term: Term) -> Value | None:
    """Its weight, if it is a positive exponential but for one."""
    signed = [(atom, power) for atom, power in term.factors if not is_nonnegative(atom)]
    match signed:
        case [(Plain(weight), 1 | -1)] if term.is_exponential:
            return builder_of(weight).widened(weight) * math.copysign(1, term.coefficient)
    return None


def limited(op: str, term: Term, limit: Value | float, read: Callable[[Value], Term]) -> Term:
    """The Max or Min of a nonnegative term and a limit of either sign."""
    builder = builder_of(term)
    number = uniform(limit) if isinstance(limit, Value) else limit
    if number is not None and (number <= 0 if op == "Max" else number == math.inf):
        return term
    if not isinstance(limit, Value):
        if not 0 <= limit < math.inf:
            raise Unsupported("it is clipped to a constant")
        return Extreme.term(builder.graph, op, (term, Term(builder.graph, limit)))
    if read(limit).is_nonnegative:
        return Extreme.term(builder.graph, op, (term, read(limit)))
    if (-read(limit)).is_nonnegative:
        return term if op == "Max" else read(limit)
    if (sign := _sign_of(read(limit))) is not None:
        positive = Extreme.term(builder.graph, op, (term, magnitude(read(limit))))
        below = term if op == "Max" else read(limit)
        return Choice.term(builder.graph, sign < 0, (below, positive))
    signed = builder.widened(limit)
    positive = Extreme.term(builder.graph, op, (term, plain(builder.op("Relu", signed))))
    return (
        positive
        if op == "Max"
        else Choice.term(builder.graph, signed < 0, (plain(limit), positive))
    )


def limited_below_zero(term: Term, steps: Sequence[tuple[str, Value | float]]) -> Term | None:
    """max(-t, -c) = -min(t, c), for each Max or Min with a constant."""
    size = -term
    if not (size.is_exponential and size.is_nonnegative):
        return None
    for op, limit in steps:
        number = uniform(limit) if isinstance(limit, Value) else limit
        if number is None or (op == "Max" and number >= 0):
            return None
        size = limited("Min" if op == "Max" else "Max", size, -number, plain)
    return -size
