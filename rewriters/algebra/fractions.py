"""Quotients of a part and its whole, which the model has as 1 at most, and often as exactly 1.

A new form rounds the two apart. One ULP too many then makes NaN of sqrt(1 - r) or acos(r).
"""

from __future__ import annotations

from onnx_stable._analysis.safeguards import readers_of, results_that
from onnx_stable._graph.constants import split_constant, uniform
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import COMPARING, SCALING
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.cancelling import divides, divides_by_its_own_part, lines_up
from onnx_stable.rewriters.algebra.rounding import (
    EPSILON,
    can_vanish,
    is_under_a_root,
    needs_its_digits_near_zero,
)
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Cumulative,
    Extreme,
    Hyperbolic,
    Reduced,
    Sum,
    Term,
    holds_a,
    is_nonnegative,
    selects,
)

_WITH_AN_EDGE = ("Acos", "Acosh", "Asin", "Atanh", "Ceil", "Floor")
_KEEPING_AN_END = SCALING | {"Pow", "Sqrt"}
_NEARBY = 12


def _bounds_its_operands(atom: Atom, power: float) -> bool:
    """From above if it divides, and from below if it is divided."""
    match atom:
        case Extreme(op):
            return (op, power) in (("Max", -1), ("Min", 1))
        case Reduced(op) if lines_up(atom):  # a softmax has one shift for both, and needs no bound
            return (op, power) in (("ReduceMax", -1), ("ReduceMin", 1))
    is_total = isinstance(atom, Sum) or (isinstance(atom, Cumulative) and not atom.exclusive)
    return is_total and power == -1


def ceiling_of(term: Term) -> float | None:
    """The largest size of a multiple of such a quotient, if even float16 could hold that bound."""
    if isinstance(term.sole, Hyperbolic):  # onnxruntime's Tanh passes 1 by an ULP near 8
        return abs(term.coefficient)
    for atom, power in term.factors:
        if _bounds_its_operands(atom, power) and is_nonnegative(atom):
            part = term.unit.without(atom) ** -power
            weights = (each.coefficient for each in atom.operands if each.unit == part)
            if weight := next(filter(None, weights), None):
                most = abs(term.coefficient) * (weight if power > 0 else 1 / weight)
                return most if EPSILON < most < 1 / EPSILON else None
    return None


def _is_read_at_one(value: Value) -> bool:
    def has_an_edge(reader: Value) -> bool:
        if _is_shifted(reader):
            is_exposed = is_under_a_root(reader) or needs_its_digits_near_zero(reader)
            return is_exposed and can_vanish(reader)
        is_tested = reader.op in COMPARING and any(abs(uniform(x) or 0) == 1 for x in reader.inputs)
        return is_tested or reader.op in _WITH_AN_EDGE

    found = results_that(value, lambda x: x.op in _KEEPING_AN_END or _is_shifted(x), _NEARBY)
    return any(not is_float(x) or any(map(has_an_edge, readers_of(x))) for x in found)


def _is_shifted(value: Value) -> bool:
    """An epsilon moves nothing to an edge."""
    split = split_constant(value) if value.op in ("Add", "Sub") else None
    return split is not None and abs(split[0]) > EPSILON


@memoized
def _holds_a_winner(term: Term) -> bool:
    return any(
        (isinstance(atom, Reduced) and selects(atom)) or any(map(_holds_a_winner, atom.operands))
        for atom, _ in term.factors
    )


def needs_the_models_bits(root: Value, term: Term) -> bool:
    """As p / max(p) does to be 1 for the winner, and any quotient if an ULP can decide."""
    if not divides(term):
        return False
    is_clamped = holds_a(term, Extreme) and ceiling_of(term) is not None
    is_of_a_winner = _holds_a_winner(term) and divides_by_its_own_part(term)
    return is_clamped or is_of_a_winner or _is_read_at_one(root)
