"""exp(log p) for a share p. Its logarithm is 0 for a clear winner, so 1 - p has to start from p."""

from __future__ import annotations

from collections.abc import Callable

from onnx_stable._analysis.idioms import without_casts
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import SELECTING
from onnx_stable._graph.shapes import keeps_dims, reduction_axes, shape_of, softmax_axes
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.identities import complement, reduce, simplify
from onnx_stable.rewriters.algebra.moves import AsIn
from onnx_stable.rewriters.algebra.parts import has_digits_near_one
from onnx_stable.rewriters.algebra.portions import Portion
from onnx_stable.rewriters.algebra.reshaping import moved
from onnx_stable.rewriters.algebra.terms import Softmax, Term, exp_of, power_of_e, selects

Read = Callable[[Value], Term]


@memoized
def with_its_shares(term: Term, read: Read) -> Term:
    """Also inside a part of a distribution, if that gives the part a complement."""
    if (atom := term.sole) and (Portion.of(atom) or selects(atom)):
        part = atom.with_operands(lambda each: with_its_shares(each, read)).as_term()
        return part * term.coefficient if selects(atom) or complement(part) else term
    for x, weight in term.exponent:
        share = _exponential_of(x, read) if weight == 1 else None
        if share and not has_digits_near_one(share) and complement(share):
            term = term / power_of_e(x) * share
    return term


def is_log_softmax(value: Value, read: Read) -> bool:
    """The operator, or logits less the logarithm of their total."""
    share = _exponential_of(value, read) if value.op in ("LogSoftmax", "Sub") else None
    return share is not None and isinstance(share.sole, Softmax)


@memoized
def _exponential_of(logarithm: Value, read: Read) -> Term | None:
    x = without_casts(logarithm)
    if x.op == "LogSoftmax":
        return Softmax.term(x.graph, power_of_e(x.inputs[0]), softmax_axes(x), False)
    if x.op == "ReduceLogSumExp":
        return reduce("ReduceSum", exp_of(x.inputs[0]), reduction_axes(x), keeps_dims(x))
    if x.op == "Log":
        term = read(x.inputs[0])
        return term if term.is_exponential and term.is_nonnegative else None
    if x.op == "Sub" and (total := _exponential_of(x.inputs[1], read)):
        return simplify((_exponential_of(x.inputs[0], read) or exp_of(x.inputs[0])) / total)
    inner = _exponential_of(x.inputs[0], read) if x.op in SELECTING else None
    return moved(AsIn(x, (0,)), inner) if inner and inner.shape == shape_of(x.inputs[0]) else None
