"""Values of the model that are much less accurate than their type, and when that matters."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_stable._graph.dtypes import HALVES
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import BROADCASTING, REDUCING, SAME_SHAPE, SELECTING
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.reading import follows_exponential, read
from onnx_stable.rewriters.algebra.terms import Difference, Plain, Sum, Term, plain

_MOST_VISITED = 32
_KEEPING_ERROR = (SAME_SHAPE | BROADCASTING | REDUCING | SELECTING) - {
    "Log",
    "Greater",
    "Less",
    "Equal",
}


@memoized
def is_coarse(value: Value) -> bool:
    """Is it only right to about 1e-7 absolutely, as a runtime's Sigmoid and any 1 - p are?"""
    if not follows_exponential(value) or not (term := read(value)).is_exponential:
        return False
    if value.op in ("Add", "Sub") and not isinstance(term.sole, Sum | Difference):
        return True
    if value.op in ("Exp", "Sigmoid", "Softmax", "Softplus", "Log"):
        return value.op == "Sigmoid"
    return any(map(is_coarse, value.inputs))


def divides_out_its_own_error(term: Term) -> bool:
    """f(p) / p or p / f(p), for an f that cannot be read and a p that is coarse.

    The model's p is wrong alike above and below the line. An accurate p on one side is worse.
    """
    exponents = dict(term.exponent)
    for atom, power in term.factors if term.is_exponential else ():
        for source in _coarse_sources(atom.value) if isinstance(atom, Plain) else ():
            pairs = [(term.power_of(a), n) for a, n in source.factors if a.is_exponential]
            pairs += [(exponents.get(x, 0), weight) for x, weight in source.exponent]
            if any(outside * inside * power < 0 for outside, inside in pairs):
                return True
    return False


def _coarse_sources(opaque: Value) -> Iterator[Term]:
    found = [opaque]
    for value in found:
        source = read(value)
        if source.is_exponential and (is_coarse(value) or value.dtype in HALVES):
            yield source
        is_opaque = source.unit == plain(value) or value.op == "Neg"
        if is_opaque and value.op in _KEEPING_ERROR and len(found) < _MOST_VISITED:
            found += [each for each in value.inputs if each not in found]
