"""Which terms near 1 have a logarithm with digits of its own, and which only a rounding of 1."""

from __future__ import annotations

from onnx_stable._analysis.idioms import without_casts, without_moves
from onnx_stable._graph.constants import split_constant
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import SELECTING, SUMS
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.cancelling import (
    raised_share,
    share_of,
)
from onnx_stable.rewriters.algebra.masking import cancels_a_mask
from onnx_stable.rewriters.algebra.moves import AsIn
from onnx_stable.rewriters.algebra.parts import as_power_of_cosh
from onnx_stable.rewriters.algebra.portions import Portion
from onnx_stable.rewriters.algebra.reading import filled, log_argument, read
from onnx_stable.rewriters.algebra.reshaping import moved
from onnx_stable.rewriters.algebra.terms import (
    Cumulative,
    Difference,
    Extreme,
    LogisticGap,
    MatMul,
    Moved,
    NormalGap,
    Reduced,
    Sum,
    Term,
    holds_a,
    is_nonnegative,
)


def odds_of_share(term: Term) -> tuple[Term, float] | None:
    """For a multiple of t / (c t + u), whose logarithm may be tiny: c t / u, and c."""
    total = share_of(term)
    if not isinstance(total, Sum) or len(total.terms) != 2 or not is_nonnegative(total):
        return None
    own, rival = sorted(total.terms, key=lambda each: each.unit != term.unit.without(total))
    odds = own / rival
    return (odds, own.coefficient) if odds.shape == term.shape else None


def raised_pair(term: Term) -> tuple[Term, float] | None:
    """t / (t + u) and n, for a multiple of its nth power."""
    for total, power in term.factors:
        is_raised = isinstance(total, Sum) and 0 > power != -1 and is_nonnegative(total)
        for share in (own.unit / total.as_term() for own in total.operands) if is_raised else ():
            if share**-power == term.unit and odds_of_share(share):
                return share, -power
    return None


def excess_over_one(term: Term) -> Term | None:
    """u / t, for (t + u) / t."""
    odds = None if term.sole else odds_of_share(term.unit**-1)
    return odds[0] ** -1 if odds and term.coefficient * odds[1] == 1 else None


def added_to_one(root: Value, term: Term) -> Term | None:
    """t, for a log(1 + t) that is read as a sum of complements, which hides a small t."""
    if root.op not in ("Log", "Log1p") or not _hides_its_one(term):
        return None
    return _less_one(root.inputs[0]) if root.op == "Log" else read(root.inputs[0])


@memoized
def _less_one(total: Value) -> Term | None:
    """t, for a 1 + t that may have been moved since."""
    x = without_casts(total)
    if x.op in SELECTING:
        inner = _less_one(x.inputs[0])
        return inner and moved(AsIn(x, (0,)), filled(inner, x.inputs[0]))
    split = split_constant(x) if x.op in ("Add", "Sub") else None
    if not split or split[0] != 1 or (x.op == "Sub" and x.inputs[0] is split[1]):
        return None
    return read(split[1]) * (1 if x.op == "Add" else -1)


@memoized
def _hides_its_one(term: Term) -> bool:
    if isinstance(term.sole, Sum):
        return term.is_nonnegative and not any(each.is_constant for each in term.sole.terms)
    if isinstance(term.sole, Moved):
        return any(map(_hides_its_one, term.sole.terms))
    return any(power > 0 and Portion.of(atom) for atom, power in term.factors)


def rounds_near_one(term: Term, *, is_magnified: bool = False) -> bool:
    """Is it a longer product with no named logarithm? Near 0, that one keeps several roundings.

    If the logarithm `is_magnified`, as in log(-log(p)), even the one rounding of a sum counts.
    """
    atoms = [atom for atom, _ in term.factors if atom.is_exponential]
    count = len(atoms) + bool(term.exponent)
    totals = [atom for atom in atoms if isinstance(atom, Cumulative | MatMul | Reduced | Sum)]
    is_nested = holds_a(term, Sum) or _has_a_nested_total(term)
    extremes = (each for atom in atoms if isinstance(atom, Extreme) for each in atom.terms)
    is_long = bool(totals) and count >= (2 if is_nested else 3)
    is_long |= any(map(_has_a_nested_total, extremes))
    if not (is_long or (is_magnified and _adds_up_to_one(term))):
        return False
    is_share = raised_share(term) and not (is_magnified and cancels_a_mask(term))
    named = odds_of_share, raised_pair, excess_over_one, as_power_of_cosh
    is_named = any(form(term) for form in named)
    return not (is_named or is_share)


def _has_a_nested_total(term: Term) -> bool:
    totals = (a for a, _ in term.factors if isinstance(a, Cumulative | MatMul | Reduced | Sum))
    inner = (each for atom in totals for operand in atom.operands for each, _ in operand.factors)
    return any(each.is_exponential for each in inner)


@memoized
def _adds_up_to_one(term: Term) -> bool:
    """From parts that are rounded. 1 + t and 1 - t have their 1 exactly."""
    for atom, _ in term.factors:
        if isinstance(atom, Difference | Sum) and Term(term.graph) in atom.operands:
            continue
        is_total = isinstance(atom, Reduced) and atom.op in SUMS
        if is_total or isinstance(
            atom, Cumulative | Difference | LogisticGap | MatMul | NormalGap | Sum
        ):
            return True
        if any(map(_adds_up_to_one, atom.operands)):
            return True
    return False


def is_rough_logarithm(value: Value) -> bool:
    """Even once it is mended, or if it needs no mending."""
    logarithm = without_moves(value)
    if (term := log_argument(logarithm)) is None or added_to_one(logarithm, term):
        return False
    return rounds_near_one(term, is_magnified=True)
