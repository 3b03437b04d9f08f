"""Differences of terms that each come close to 1, as probabilities do over half their range."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnx_stable._build.builder import where
from onnx_stable._build.forms.scaled import add_all
from onnx_stable.rewriters.algebra.identities import add, complement
from onnx_stable.rewriters.algebra.terms import Choice, Hyperbolic, Logistic, Term, plain

if TYPE_CHECKING:
    from onnx_stable.rewriters.algebra.evaluation import Evaluator


def _as_shortfall(term: Term) -> tuple[float, Term] | None:
    """c and r, if the term is c * (1 - r) for an r that has all its digits."""
    match term:
        case Term(factors=()):
            return term.coefficient, add([Term(term.graph), -term.unit])
        case Term(factors=((Logistic(a), 1), (Logistic(b), 1)), exponent=()) if b == a**-1:
            return term.coefficient / 4, Hyperbolic.term(term.graph, a**0.5) ** 2
    rest = complement(term.unit)
    return (term.coefficient, rest) if rest and rest.shape == term.shape else None


def with_ones_apart(evaluator: Evaluator, addends: Sequence[Term]) -> Sequence[Term]:
    """Each that is near 1 is split into 1 and the rest, so that the ones cancel exactly."""
    split = {term: found for term in addends if (found := _as_shortfall(term))}
    if len({size > 0 for size, _ in split.values()}) < 2:
        return addends
    terms, ones = [term for term in addends if term not in split], []
    for term in filter(split.__contains__, addends):
        size, rest = split[term]
        if term.is_constant:
            ones.append(evaluator.constant(size))
            continue
        unit = term * (1 / size)
        is_near = abs(evaluator.log(unit)) < 0.25
        ones.append(where(is_near, evaluator.constant(size), 0))
        terms.append(Choice.term(term.graph, is_near, (-rest, unit)) * size)
    whole = add_all(*ones)
    assert whole is not None
    return [plain(whole), *terms]
