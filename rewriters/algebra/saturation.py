"""Differences of terms that each come close to 1, as probabilities do over half their range."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnx_stable._build.builder import where
from onnx_stable._build.forms.scaled import add_all
from onnx_stable.rewriters.algebra.identities import add, complement
from onnx_stable.rewriters.algebra.reading import LOGARITHMS
from onnx_stable.rewriters.algebra.terms import Choice, Hyperbolic, Logistic, Plain, Term, plain

if TYPE_CHECKING:
    from onnx_stable.rewriters.algebra.evaluation import Evaluator


def _as_shortfall(term: Term) -> tuple[float, Term] | None:
    """c and r, if the term is c * (1 - r) for an r that has all its digits."""
    match term:
        case Term(factors=()) if any(x.op in LOGARITHMS for x, _ in term.exponent):
            return None  # near 0, the logarithm of a sum is right only to a rounding of 1
        case Term(factors=()):
            return term.coefficient, add([Term(term.graph), -term.unit])
        case Term(factors=((Logistic(a), 1), (Logistic(b), 1)), exponent=()) if b == a**-1:
            return term.coefficient / 4, Hyperbolic.term(term.graph, a**0.5) ** 2
    rest = complement(term.unit)
    return (term.coefficient, rest) if rest and rest.shape == term.shape else None


def _weight_of(term: Term) -> Term:
    """Its one plain factor, such as a label, or else 1."""
    weights = [(atom, power) for atom, power in term.factors if not atom.is_exponential]
    is_lone = len(weights) == 1 and isinstance(weights[0][0], Plain) and weights[0][1] == 1
    return Term(term.graph, factors=tuple(weights) if is_lone else ())


def with_ones_apart(evaluator: Evaluator, addends: Sequence[Term]) -> Sequence[Term]:
    """Each that is near 1 is split into 1 and the rest, so that the ones cancel exactly.

    Of two addends, each may have a weight: the difference of two close numbers is exact too.
    """
    weights = {
        term: _weight_of(term) if len(addends) == 2 else Term(term.graph) for term in addends
    }
    split = {term: found for term in addends if (found := _as_shortfall(term / weights[term]))}
    if len({size > 0 for size, _ in split.values()}) < 2:
        return addends
    terms, ones = [term for term in addends if term not in split], []
    for term in filter(split.__contains__, addends):
        (size, rest), weight = split[term], weights[term]
        one, unit = evaluator.value(weight * size), term / weight * (1 / size)
        if unit.is_constant:
            ones.append(one)
            continue
        is_near = abs(evaluator.log(unit)) < 0.25
        ones.append(where(is_near, one, 0))
        terms.append(Choice.term(term.graph, is_near, (-rest, unit)) * weight * size)
    whole = add_all(*ones)
    assert whole is not None
    return [plain(whole), *terms]
