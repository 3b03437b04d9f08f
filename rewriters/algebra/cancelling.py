"""Where the large scales inside a term cancel, so that their rounding is what is left."""

from __future__ import annotations

import itertools
import math

from onnx_stable._analysis.idioms import peak_axes, without_moves
from onnx_stable._build.forms.scaled import is_switch
from onnx_stable._graph import dims
from onnx_stable._graph.constants import is_fixed
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import HALVES
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import SELECTING, SUMS
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.reach import reach
from onnx_stable.rewriters.algebra.terms import (
    GAUSSIAN,
    Atom,
    Choice,
    Cumulative,
    Difference,
    Extent,
    Extreme,
    Group,
    Hyperbolic,
    Logistic,
    LogisticGap,
    Magnitude,
    MatMul,
    Moved,
    NormalGap,
    Plain,
    Reduced,
    Softmax,
    SoftmaxRest,
    Sum,
    Term,
    holds_a,
    holds_at_any_depth,
    selects,
)

_KEEPING_SCALES = (Choice, Cumulative, Extreme, Group, Logistic, Magnitude, Moved, Reduced, Sum)
_MOST_SOURCES = 32
ORDINARY_CONSTANT = 4.0  # the logarithm of the largest that can stay in a mantissa
_Sources = frozenset[tuple[Value, bool]]  # exponents, and whether each is above the line


def cancels_rounded_scales(term: Term) -> bool:
    """Can the scales of its factors have opposite signs, while one is itself a rounded sum?"""
    factors = [(atom, power) for atom, power in term.factors if atom.is_exponential]
    sides = {(power > 0, bool(reach(atom.as_term()).large)) for atom, power in factors}
    if not term.exponent and sides in ({(True, False)}, {(False, False)}):
        return False
    return rounds_before_it_cancels(term)


def rounds_before_it_cancels(term: Term) -> bool:
    return count_of_roundings(term) + hides_a_weight(term) > 1


@memoized
def hides_a_weight(term: Term) -> bool:
    """Does a part of it add the size of a weight to a scale, where a mask would swallow that?"""
    total = share_of(term)
    if isinstance(total, Reduced):  # its own weights are added once it is shifted
        term = total.inner
    parts = ((each, atom) for atom, _ in term.factors for each in atom.operands)
    return any(_sizes_a_weight(each, atom) or hides_a_weight(each) for each, atom in parts)


def _sizes_a_weight(term: Term, whole: Atom) -> bool:
    """A lone one stays in the mantissa, unless a difference splits its term."""
    size = abs(term.coefficient)
    if not size or not term.is_exponential:
        return False
    is_lone = size == 1 and [power for _, power in term.factors] == [1] and not subtracts(whole)
    return (is_weighted(term) and not is_lone) or abs(math.log(size)) > ORDINARY_CONSTANT


@memoized
def is_weighted(term: Term) -> bool:
    return any(
        (isinstance(atom, Plain) and not is_switch(atom.value))
        or any(map(is_weighted, atom.operands))
        for atom, _ in term.factors
    )


@memoized
def count_of_roundings(term: Term) -> int:
    """How often its scale is rounded, at most."""
    factors = [(atom, power) for atom, power in term.factors if atom.is_exponential]
    count = max(len(factors) + len(term.exponent) - 1, 0)
    count += sum(math.frexp(abs(power))[0] != 0.5 for _, power in (*factors, *term.exponent))
    for atom, _ in factors:
        is_exact = isinstance(atom, _KEEPING_SCALES) and getattr(atom, "op", "") != "ReduceProd"
        # Where these choose among logarithms, a coefficient's is added to its term's.
        is_exact &= not isinstance(atom, Moved | Choice) or all(
            each.coefficient == 1 or not each.is_exponential for each in atom.operands
        )
        count += max(map(count_of_roundings, atom.operands), default=0) + (not is_exact)
    return count


@memoized
def divides(term: Term) -> bool:
    return any(power < 0 or any(map(divides, atom.operands)) for atom, power in term.factors)


@memoized
def has_an_inner_pole(term: Term, is_inner: bool = False) -> bool:
    """Is a divisor or a root part of a larger atom, or itself made of other atoms?

    Where its parts are 0 or infinite, the order of the steps decides the sign, or gives NaN.
    """
    for atom, power in term.factors:
        can_be_zero = atom.is_exponential or (isinstance(atom, Plain) and is_switch(atom.value))
        is_pole = can_be_zero and (power < 0 or power % 1)
        is_product = power < 0 and isinstance(atom, Reduced) and atom.op == "ReduceProd"
        if is_pole and (is_inner or is_product or any(map(_is_compound, atom.operands))):
            return True
        if isinstance(atom, SoftmaxRest) and holds_a(term, Reduced):  # sum(t) - t, if all are 0
            return True
        if any(has_an_inner_pole(each, True) for each in atom.operands):
            return True
    return False


def _is_compound(term: Term) -> bool:
    """More than a weighted exponential, or one positive function of exponents."""
    if term.sole and term.is_nonnegative:
        return any(each.factors for each in term.sole.operands)
    return any(atom.is_exponential for atom, _ in term.factors)


def lines_up(total: Reduced) -> bool:
    """Does the total broadcast back onto the very elements that it sums?"""
    if total.keep or total.axes == Axes():
        return True
    rank, listed = dims.rank_of(total.inner.shape), total.axes.listed
    return rank is not None and listed == tuple(range(-rank, -rank + len(listed or ())))


def share_of(term: Term) -> Sum | Reduced | None:
    """For a multiple of t / (t + ...) or of t / sum(t): the divisor."""
    for atom, power in term.factors:
        is_total = isinstance(atom, Reduced) and atom.op == "ReduceSum" and lines_up(atom)
        if power == -1 and (is_total or isinstance(atom, Sum)):
            assert isinstance(atom, Sum | Reduced)
            if term.unit.without(atom) in [each.unit for each in atom.operands]:
                return atom
    return None


def raised_share(term: Term) -> tuple[Term, float] | None:
    """t / sum(t) and n, for a multiple of its nth power."""
    if len(term.factors) == 1 and not term.exponent and isinstance(term.factors[0][0], Group):
        candidates = [(term.factors[0][0].inner, term.factors[0][1])]
    else:
        totals = ((a, n) for a, n in term.factors if isinstance(a, Reduced))
        shares = ((total.inner.unit / total.as_term(), -n) for total, n in totals)
        candidates = [(share, n) for share, n in shares if share**n == term.unit]
    for share, power in candidates:
        if share.coefficient == 1 and share.is_nonnegative and isinstance(share_of(share), Reduced):
            return share, power
    return None


def without_normalisers(term: Term) -> Term:
    """In t / sum(t), a softmax along the same axes need not be divided by its own sum first."""
    total = share_of(term)
    # An extent is taken off the top later, and what is left is no share with one shift for both.
    if not isinstance(total, Reduced) or holds_a(term, Extent):
        return term
    inner = total.inner
    for atom, power in total.inner.factors:
        # A power would multiply the logits, and round them, before they are shifted.
        is_factor = abs(power) == 1 and inner.sole is None
        if is_factor and isinstance(atom, Softmax) and atom.axes == total.axes:
            weights = atom.weights**power
            if not set(weights.exponent) & set(inner.exponent):  # twice the logits can overflow
                inner = inner.without(atom) * weights
    if inner.shape != total.inner.shape:  # the exponents have cancelled, and their shape with them
        return term
    if len(inner.exponent) > 2:  # a sum keeps masks of two sizes apart, but not of three
        return term
    whole = Reduced.term(term.graph, total.op, inner, total.axes, total.keep)
    return inner.unit / whole * term.coefficient


def with_its_part_whole(term: Term) -> Term:
    """Above and below the line, a share's part must round alike for the two to cancel."""
    whole = share_of(term)
    if whole is None or len(term.factors) + len(term.exponent) <= 2:
        return term
    return Group.term(term.graph, term.unit.without(whole)) / whole.as_term() * term.coefficient


@memoized
def _origin(value: Value) -> Value:
    """Of an exponent that was moved about, masked, or shifted by its maximum."""
    if value.op in SELECTING or (value.op == "Sub" and peak_axes(value)):
        return _origin(value.inputs[0])
    if value.op in ("Add", "Where"):
        computed = [each for each in value.inputs[-2:] if not is_fixed(each)]
        return _origin(computed[0]) if len(computed) == 1 else value
    return value


@memoized
def exponents_in(term: Term) -> set[Value]:
    inner = (each for atom, _ in term.factors for each in atom.operands)
    return {without_moves(value) for value, _ in term.exponent}.union(*map(exponents_in, inner))


def _sources_by_factor(term: Term) -> list[_Sources]:
    found = [frozenset([(_origin(value), weight > 0)]) for value, weight in term.exponent]
    sigmoids: _Sources = frozenset()  # each is at most 1, so none cancels another
    for atom, power in term.factors:
        inner = [source for each in atom.operands for source in _sources(each)]
        own = frozenset((value, is_above == (power > 0)) for value, is_above in inner)
        if isinstance(atom, Logistic) and power > 0:
            sigmoids |= own
        else:
            found.append(own)
    return [*found, sigmoids]


@memoized
def _sources(term: Term) -> _Sources:
    found = frozenset().union(*_sources_by_factor(term))
    return found if len(found) <= _MOST_SOURCES else frozenset()


def _are_opposed(factors: list[_Sources]) -> bool:
    pairs = itertools.combinations(factors, 2)
    return any((value, not is_above) in b for a, b in pairs for value, is_above in a)


@memoized
def divides_by_its_own_part(term: Term) -> bool:
    """Is one exponential in two factors, above and below the line? Then they cancel by design."""
    return _are_opposed(_sources_by_factor(term)) or any(
        any(map(divides_by_its_own_part, atom.operands))
        or (isinstance(atom, MatMul) and _are_opposed([*map(_sources, atom.operands)]))
        for atom, _ in term.factors
    )


@memoized
def subtracts_rounded_terms(term: Term) -> bool:
    """Does a sum in it take one term from another, and so magnify the rounding of their scales?"""
    return any(
        any(map(subtracts_rounded_terms, atom.operands))
        or (
            isinstance(atom, Sum)
            and len({each.coefficient > 0 for each in atom.terms if count_of_roundings(each)}) > 1
        )
        for atom, _ in term.factors
    )


def subtracts(atom: Atom) -> bool:
    """By its coefficients, or by an addend such as exp(x) - 1 that has a sign of its own."""
    addends = atom.terms if isinstance(atom, Sum) else ()
    has_both_signs = len({term.coefficient > 0 for term in addends}) > 1
    is_signed = not all(each.unit.is_nonnegative for each in addends) and _has_a_label(atom)
    return has_both_signs or is_signed or any(map(_has_a_gap, addends))


def _has_a_label(total: Atom) -> bool:
    """In p - y and 1 - y p, a label of 1 leaves only what p lacks of 1."""
    parts = [each for each in total.operands if each.is_exponential]
    return len(total.operands) == 2 and len(parts) == 1 and not reach(parts[0]).large


@memoized
def _has_a_gap(term: Term) -> bool:
    return any(
        isinstance(atom, Difference | LogisticGap | NormalGap)
        or (selects(atom) and any(map(_has_a_gap, atom.operands)))
        for atom, power in term.factors
        if power % 2
    )


def cancels_along_an_axis(atom: Atom) -> bool:
    """Does it add up probabilities of both signs, whose plateaus cancel and leave their tails?"""
    is_total = isinstance(atom, Cumulative | MatMul) or (
        isinstance(atom, Reduced) and atom.op in SUMS
    )
    return is_total and any(map(_has_signed_plateaus, atom.operands))


@memoized
def _has_signed_plateaus(term: Term) -> bool:
    def is_signed(atom: Atom) -> bool:
        if isinstance(atom, Choice | Moved):
            signs = {each.coefficient > 0 for each in atom.terms if each.is_exponential}
            return len(signs) > 1 or any(map(_has_signed_plateaus, atom.terms))
        return isinstance(atom, Hyperbolic) or subtracts(atom)

    return any(power == 1 and is_signed(atom) for atom, power in term.factors)


@memoized
def may_lose_digits(term: Term, is_magnified: bool) -> bool:
    """Does a logarithm, a root, a division or a huge factor read a subtraction that can cancel?"""
    for atom, power in term.factors:
        is_exposed = is_magnified or power < 1
        if subtracts(atom) and (is_exposed or _lifts_probabilities(term, atom)):
            return True
        if is_exposed and cancels_along_an_axis(atom):
            return True
        is_of_losers = power < 0 and holds_at_any_depth(atom.as_term(), SoftmaxRest)
        if is_of_losers and _subtracts_anywhere(term.without(atom)):  # as w - mean(w) for a winner
            return True
        if any(may_lose_digits(each, is_exposed) for each in atom.operands):
            return True
    return False


def _lifts_probabilities(term: Term, total: Atom) -> bool:
    is_signed = not all(each.unit.is_nonnegative for each in total.operands)
    rest = term.without(total)
    # Whatever its weights, it may vanish together with a divisor of the same exponents.
    is_over_its_like = divides(rest) and bool(exponents_in(rest) & exponents_in(total.as_term()))
    is_over_its_like |= _are_opposed([_sources(rest), _sources(total.as_term())])
    can_cancel = _has_a_label(total) or not is_signed or is_over_its_like
    return bool(can_cancel and reach(rest).large)


@memoized
def _subtracts_anywhere(term: Term) -> bool:
    return any(subtracts(x) or any(map(_subtracts_anywhere, x.operands)) for x, _ in term.factors)


def opposes_its_operands(product: MatMul, *, is_masked: bool) -> bool:
    """Is one operand divided by an exponential, which may undo a mask in a rounded scale?"""
    pairs = (product.left, product.right), (product.right, product.left)
    is_rounded = is_masked or any(t.factors or count_of_roundings(t) for t in product.operands)
    return is_rounded and any(
        reach(a).large and reach(b).small and _is_divided_by(a, b) for a, b in pairs
    )


def _is_divided_by(large: Term, small: Term) -> bool:
    is_normalised = holds_a(small, Softmax) and _sources(small) & _sources(large)
    return bool(is_normalised) or any(not is_above for _, is_above in _sources(large))


def _rounds_alike(term: Term) -> bool:
    """A share's part does, on both sides. That is enough unless its rivals hold it too."""
    whole = share_of(term)
    if not isinstance(whole, Sum):
        return whole is not None
    pairs = itertools.combinations(whole.terms, 2)
    return not any(
        a.power_of(atom) for a, b in pairs for atom, _ in b.factors if atom.is_exponential
    )


def needs_exact_scales(term: Term) -> bool:
    """Rounded, two scales near 50 leave 4e-6, which is most of a logarithm near 0."""
    if term.sole and not any(each.factors for each in term.sole.operands):
        return False  # most sites, told at a glance
    roundings = count_of_roundings(term) + any(x.dtype in HALVES for x, _ in term.exponent)
    cancels = not _rounds_alike(term) and roundings > 1 and divides_by_its_own_part(term)
    return cancels or subtracts_rounded_terms(term) or _has_a_half_density(term)


def _has_a_half_density(term: Term) -> bool:
    """Over its tail, or added to it. The tail's square is exact, so the density's has to be."""
    meets = any(power < 0 and isinstance(atom, GAUSSIAN) for atom, power in term.factors)
    addends = term.sole.terms if isinstance(term.sole, Sum) else ()
    meets |= any(t.exponent for t in addends) and any(holds_a(t, *GAUSSIAN) for t in addends)
    return meets and any(x.dtype in HALVES for x, _ in _sources(term))
