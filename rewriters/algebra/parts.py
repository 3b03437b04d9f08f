"""What a term is made of: its addends, what they share, and the named forms that it spells."""

from __future__ import annotations

from collections.abc import Container, Sequence

from onnx_stable._analysis.idioms import without_casts
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import SELECTING, SUMS
from onnx_stable.rewriters.algebra.terms import (
    Choice,
    Cumulative,
    Extreme,
    Logistic,
    MatMul,
    Moved,
    Plain,
    Reduced,
    Softmax,
    SoftmaxRest,
    Softplus,
    Sum,
    Term,
    is_nonnegative,
)
from onnx_stable.rewriters.spellings import Multiple

TALLEST_DISTRIBUTED = 3  # multiplying out taller sums could grow without bound


def summands(term: Term) -> Sequence[Term]:
    atom = term.sole
    if isinstance(atom, Sum):
        opens_further = atom.height <= TALLEST_DISTRIBUTED
        parts = [each * term.coefficient for each in atom.terms]
        return [inner for part in parts for inner in (summands(part) if opens_further else [part])]
    return [term]


def result_of(
    ops: Container[str], term: Term, through: Container[str] = SELECTING
) -> Multiple | None:
    """If the term is a multiple of what one of these operators gives, perhaps moved or cast."""
    if not isinstance(term.sole, Plain):
        return None
    core, moves = without_casts(term.sole.value), []
    while core.op in through:
        moves.append(core)
        core = without_casts(core.inputs[0])
    return Multiple(1.0, core, tuple(moves)) if core.op in ops else None


def common_factor(terms: Sequence[Term]) -> Term:
    """The positive exponentials that all of them hold."""
    first, *others = terms
    factors = tuple(
        (atom, power)
        for atom, power in first.factors
        if atom.is_exponential
        and is_nonnegative(atom)
        and all(each.power_of(atom) == power for each in others)
    )
    exponent = tuple(part for part in first.exponent if all(part in t.exponent for t in others))
    return Term(first.graph, 1.0, factors, exponent)


@memoized
def has_digits_near_one(term: Term) -> bool:
    """Does its logarithm? That of a quotient or a total is only right to a rounding of 1."""
    return all(
        isinstance(atom, SoftmaxRest)
        or (
            power > 0
            and not isinstance(atom, Cumulative | MatMul | Softmax | Softplus | Sum)
            and not (isinstance(atom, Reduced) and atom.op in SUMS)
            and all(map(has_digits_near_one, atom.operands))
        )
        for atom, power in term.factors
        if atom.is_exponential
    )


def has_exact_log(term: Term) -> bool:
    """exp(x), or a choice among such."""
    if term.coefficient != 1:
        return False
    if isinstance(term.sole, Choice | Extreme | Moved):
        return term.is_exponential and all(map(has_exact_log, term.sole.operands))
    return not term.factors


def as_power_of_cosh(term: Term) -> tuple[Term, float, float] | None:
    """(exp x, p, c) if the term is c * cosh(x) ^ p."""
    if term.exponent or term.coefficient <= 0:
        return None
    match term.factors:
        case ((Sum((a, b)), 1),) if not a.factors and a.coefficient == 1 and b == a**-1:
            return b, 1, 2 * term.coefficient
        case ((Logistic(a), 1), (Logistic(b), 1)) if b == a**-1:
            return a**0.5, -2, term.coefficient / 4
    return None


def as_odds(term: Term) -> Term | None:
    """exp(x), for p / (1 - p) under a logarithm. In a sum, p may yet cancel against an addend."""
    match term.factors:
        case ((Logistic(a), power), (Logistic(b), other)) if b == a**-1 and power == -other:
            return term.without(*dict(term.factors)) * a**power
    return None
