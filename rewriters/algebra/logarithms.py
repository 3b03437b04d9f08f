"""Pushes Log back through a term, to named forms where it can and to scaled values where not."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from onnx_stable._build.builder import builder_of, exp, log, maximum, minimum, where
from onnx_stable._build.forms import (
    elementwise,
    exponents,
    gaussian,
    products,
    reductions,
    scaled,
)
from onnx_stable._build.forms.scaled import Scaled, add_all
from onnx_stable._build.fused import has_fused_ops
from onnx_stable._graph.dtypes import FLOAT64
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.cancelling import (
    cancels_along_an_axis,
    cancels_rounded_scales,
    divides,
    divides_by_its_own_part,
    raised_share,
    share_of,
)
from onnx_stable.rewriters.algebra.identities import add
from onnx_stable.rewriters.algebra.masking import cancels_a_mask, has_opposed_masks, may_cancel_in
from onnx_stable.rewriters.algebra.near_one import excess_over_one, odds_of_share, raised_pair
from onnx_stable.rewriters.algebra.parts import as_power_of_cosh, common_factor, has_exact_log
from onnx_stable.rewriters.algebra.reach import is_vast, reach
from onnx_stable.rewriters.algebra.scaling import (
    averaging_softmax,
    expanded,
    has_no_negatives,
    scaled_term,
    split_extent,
)
from onnx_stable.rewriters.algebra.slopes import sharpened, shortfall_of, slope_of, width_of
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Choice,
    Difference,
    Extreme,
    Group,
    Logistic,
    Magnitude,
    MatMul,
    Moved,
    Normal,
    Plain,
    Reduced,
    Softmax,
    SoftmaxRest,
    Sum,
    Term,
    chooses,
    holds_a,
    is_nonnegative,
    selects,
)
from onnx_stable.rewriters.algebra.unmasking import unmasked

if TYPE_CHECKING:
    from onnx_stable.rewriters.algebra.evaluation import Evaluator

_NEAR_ZERO = 0.125


@memoized
def log_of_term(evaluator: Evaluator, term: Term) -> Value:
    if term.is_simple and term.coefficient == 1 and (named := _log_of_atom(evaluator, term.sole)):
        return named
    # Without its extent, a share would no longer be a part of its total.
    term, sizes = (term, []) if isinstance(share_of(term), Reduced) else split_extent(term)
    return expanded(_with_a_leading_share(evaluator, term, _log_of_product(evaluator, term)), sizes)


def _with_a_leading_share(evaluator: Evaluator, term: Term, rough: Value) -> Value:
    """A share of terms that have signs has no named logarithm, and so no digits near 0."""
    total = None if term.is_nonnegative else share_of(term)
    if not (total and evaluator.builder.has("Where")):
        return rough
    own = term.without(total)
    if own not in total.operands or not any(atom.is_exponential for atom, _ in own.factors):
        return rough
    if isinstance(total, Reduced):
        near = evaluator.normalised(term, total, reductions.log_of_leading_share)
    else:
        ratio = evaluator.value(add([each for each in total.terms if each != own]) / own)
        near = 0 - elementwise.log1p(ratio)
    return where(abs(near - rough) + abs(near) < _NEAR_ZERO, near, rough)


def _log_of_product(evaluator: Evaluator, term: Term) -> Value:
    builder, atom, coefficient = builder_of(term), term.sole, term.coefficient
    if term.is_constant:
        undefined = math.nan if coefficient else -math.inf
        return evaluator.constant(math.log(coefficient) if coefficient > 0 else undefined)
    if isinstance(atom, Difference) and coefficient < 0:
        atom, coefficient = Difference.of(builder.graph, atom.second, atom.first), -coefficient
    if hyperbolic := as_power_of_cosh(term):
        growth, power, coefficient = hyperbolic
        return elementwise.log_cosh(evaluator.exponent(growth)) * power + math.log(coefficient)
    if coefficient > 0 and (odds := odds_of_share(term)):
        return elementwise.log_sigmoid(evaluator.log(odds[0])) + math.log(coefficient / odds[1])
    if excess := excess_over_one(term):
        return elementwise.softplus(evaluator.log(excess))
    if coefficient > 0 and (raised := _log_of_power(evaluator, term)):
        return raised + math.log(coefficient)
    if switches := _switches_in(term):
        masks = (log(evaluator.factor(each.value)) * term.power_of(each) for each in switches)
        return sum(masks, evaluator.log(term.without(*switches)))
    if isinstance(atom, Normal) and coefficient == 2:
        far = evaluator.log(term.unit) + math.log(2)
        return gaussian.log1p_erf(evaluator.exponent(atom.growth), far)
    if cancels_a_mask(term) and term.is_nonnegative:
        apart = unmasked(evaluator, term)
        result = evaluator.log(apart.rest) + apart.offset(evaluator)
        is_of_a_winner = any(chooses(x) for x, _ in term.factors) and _can_be_exactly_one(term)
        return scaled.without_rounding_of_one(result) if is_of_a_winner else result
    if isinstance(atom, Sum) and coefficient == 0.5 and _is_of_two_alike(atom):
        return elementwise.log_mean_exp(*map(evaluator.log, atom.terms))
    # log(sum / n) near 0 would lose what log(sum) - log(n) rounds away.
    is_whole = coefficient == 1 or (coefficient > 0 and not isinstance(atom, Reduced))
    if atom and is_whole and (named := _log_of_atom(evaluator, atom)):
        return named + math.log(coefficient)
    if isinstance(atom, Sum) and not is_nonnegative(atom):
        term = _factored(atom) * coefficient
    # The log of a product splits over factors that cannot be negative. Beside a sum,
    # everything stays together, so that the scales cancel before anything is rounded.
    split = {
        atom: named * power
        for atom, power in term.factors
        if is_nonnegative(atom)
        and (has_exact_log(atom.as_term()) or not reach(atom.as_term()).large)
        and not (isinstance(atom, Reduced | Sum) and _increment_in(atom) is None)
        and (named := _log_of_atom(evaluator, atom))
    }
    if (
        any(atom.is_exponential and atom not in split for atom, _ in term.factors)
        or (evaluator.has_exact_scales and cancels_rounded_scales(term))
        or (cancels_a_mask if term.is_bare else has_opposed_masks)(term)
    ):
        split = {}
    rest = term.without(*split)
    offset = 0.0
    if not rest.factors and coefficient > 0:
        rest, offset = rest.unit, math.log(coefficient)
    parts = Scaled(None, None) if rest == Term(builder.graph) else scaled_term(evaluator, rest)
    if len(rest.factors) > 1 and parts.scale:
        parts = scaled.tamed(parts)  # or a large log(m) would cancel against the scale
    addends = [each for each in (parts.scale, *split.values()) if each]
    scale = add_all(*addends)
    if scale and len(addends) > 1 and cancels_rounded_scales(term):
        scale = exponents.unless_cancelled(scale, addends)
    whole = Scaled(parts.mantissa, scale)
    result = scaled.logarithm(whole, signed=not rest.is_nonnegative, divided=divides(term)) + offset
    is_noise_at_one = parts.mantissa and _can_be_exactly_one(term)
    return scaled.without_rounding_of_one(result) if is_noise_at_one else result


def _increment_in(atom: Atom) -> Term | None:
    """u, for 1 + u with no exponential in it."""
    match atom:
        case Sum((one, u)) if one == Term(atom.graph) and u.is_nonnegative:
            return None if u.is_exponential else u
    return None


def _is_of_two_alike(total: Sum) -> bool:
    """As the mixture of a Jensen-Shannon divergence is, which has to vanish where they agree."""
    kinds = [[(type(atom), power) for atom, power in each.factors] for each in total.terms]
    are_alike = len(kinds) == 2 and kinds[0] == kinds[1]
    return are_alike and is_nonnegative(total) and not any(t.is_constant for t in total.terms)


def _switches_in(term: Term) -> list[Plain]:
    """Factors of 0 or 1, which would only hide the named logarithm of a sum or a share."""
    plain = (atom for atom, power in term.factors if isinstance(atom, Plain) and power > 0)
    switches = [atom for atom in plain if scaled.is_switch(atom.value)]
    is_named = switches and (holds_a(term, Sum) or raised_share(term.without(*switches)))
    return switches if is_named and term.is_nonnegative else []


def _can_be_exactly_one(term: Term) -> bool:
    """As the model has p / max(p), whose two sides are now rounded apart. A share is not."""
    totals = [a for a, n in term.factors if n < 0 and isinstance(a, Reduced | Sum)]
    is_quotient = divides(term) and (not totals or any(map(selects, totals)))
    is_quotient |= bool(term.exponent) and holds_a(term, Extreme)
    return is_quotient and divides_by_its_own_part(term)


def _log_of_power(evaluator: Evaluator, term: Term) -> Value | None:
    """n log(t), for a share, a t that was raised as a whole, or a 1 + u that may be near 1."""
    if found := raised_share(term):
        share, power = found
        total = share_of(share)
        assert isinstance(total, Reduced)
        # A share near 1 then has no rounding that a power, or the logarithm, makes much of.
        # Under a mask that is carried apart, one infinite weight would make its whole row NaN.
        weights = [atom for atom, _ in total.inner.factors]
        is_safe = weights and not cancels_a_mask(share)
        if power != 1 or is_safe or any(atom.is_exponential for atom in weights):
            return evaluator.normalised(share, total, reductions.log_of_shares) * power
    if found := raised_pair(term):
        return evaluator.log(found[0]) * found[1]
    match term:
        case Term(factors=((Group(inner), power),), exponent=()) if power != 1 and power % 2 == 1:
            return evaluator.log(inner) * power
        case Term(factors=((Sum(addends) as whole, power),), exponent=()) if power != 1:
            if Term(term.graph) in addends and is_nonnegative(whole):
                return evaluator.log(whole.as_term()) * power
    return None


def _factored(total: Sum) -> Term:
    """p (a - b) for p a - p b, or a tiny p would round the scales of a and b away."""
    common = common_factor(total.terms)
    return common * Sum.term(total.graph, tuple(each / common for each in total.terms))


@memoized
def _log_of_atom(evaluator: Evaluator, atom: Atom | None) -> Value | None:
    builder, log_of = evaluator.builder, evaluator.log
    if evaluator.is_noisy and atom and cancels_along_an_axis(atom):
        return None
    match atom:
        case Plain(value):
            return log(evaluator.factor(value))
        case Logistic(odds):
            return elementwise.log_sigmoid(evaluator.exponent(odds))
        case Normal(growth):
            return gaussian.log_ndtr(evaluator.exponent(growth ** math.sqrt(2)))
        case Softmax(_, axes, _) if evaluator.keeps_small and axes.onward_from is None:
            return reductions.log_of_shares(Scaled(None, evaluator.logits(atom)), axes)
        case Softmax(_, axes, by_hand):
            return reductions.log_softmax(evaluator.logits(atom), axes, by_hand=by_hand)
        case SoftmaxRest(softmax):
            whole = softmax.sole or share_of(softmax)
            assert isinstance(whole, Softmax | Reduced)
            # Only a winner's complement cancels, and that is the sum of the others.
            share = log_of(softmax)
            wins = share > math.log(0.75)
            others = reductions.log_sum_exp(where(wins, -math.inf, share), whole.axes, True)
            return where(wins, others, elementwise.log1p(-exp(share)))
        case Sum() if increment := _increment_in(atom):
            return elementwise.log1p(evaluator.value(increment))
        case Sum() if mixture := _log_of_mixture(evaluator, atom):
            return mixture
        case Sum(terms) if is_nonnegative(atom):
            others_only = [log_of(term) for term in terms if term != Term(builder.graph)]
            total = functools.reduce(elementwise.log_add_exp, others_only)
            return elementwise.softplus(total) if len(others_only) < len(terms) else total
        case Difference():
            result = _log_of_difference(evaluator, atom)
            slope = slope_of(evaluator, atom) or shortfall_of(evaluator, atom)
            return where(slope.applies, log_of(slope.term), result) if slope else result
        case Reduced():
            return _log_of_reduction(evaluator, atom)
        case Magnitude(inner):
            weighted = _weighted_sum(evaluator, inner.sole)
            return weighted[0] if weighted else None
        case MatMul(_, right) if has_fused_ops(atom) and (rows := averaging_softmax(atom)):
            return products.log_softmax_matmul(evaluator.logits(rows), evaluator.value(right))
        case MatMul(left, right) if has_no_negatives(atom):
            if (
                evaluator.has_exact_scales
                or may_cancel_in(atom)
                or any(map(divides, atom.operands))
            ):
                return None
            return products.log_matmul_exp(log_of(left), log_of(right))
        case Moved(move, (term,)) if move.depends_on_order:
            return move.apply([reductions.rankable(log_of(term))]) * 2
        case Moved(move, terms):
            return move.apply([log_of(term) for term in terms])
        case Choice(condition, (a, b)):
            return where(condition, log_of(a), log_of(b))
        case Extreme(op, terms):
            return functools.reduce(maximum if op == "Max" else minimum, map(log_of, terms))
        case Group(inner):
            return log_of(inner)
    return None


def _log_of_difference(evaluator: Evaluator, gap: Difference) -> Value:
    if gap.first.is_constant:
        return elementwise.log1mexp(evaluator.log_near_zero(gap.second))
    first = evaluator.log(sharpened(evaluator, gap.first))
    if gap.second.is_constant:
        return first + elementwise.log1mexp(-maximum(first, -1))
    second = evaluator.log(sharpened(evaluator, gap.second))
    return elementwise.log_diff_exp(first, second, width_of(evaluator, *gap.operands))


def _log_of_mixture(evaluator: Evaluator, total: Sum) -> Value | None:
    """Of p a + (1 - p) b, for a sigmoid p and parts that cannot undo its smallness."""
    if len(total.terms) != 2 or has_fused_ops(total) or evaluator.dtype == FLOAT64:
        return None
    first, second = total.terms
    for gate in (atom for atom, _ in first.factors if isinstance(atom, Logistic)):
        other = Logistic.of(total.graph, gate.odds**-1)
        parts = first.without(gate), second.without(other)
        is_gate = first.power_of(gate) == second.power_of(other) == 1
        if is_gate and all(each.is_nonnegative and not reach(each).large for each in parts):
            logits = evaluator.exponent(gate.odds)
            return elementwise.log_of_mixture(logits, *map(evaluator.log, parts))
    return None


def _log_of_reduction(evaluator: Evaluator, atom: Reduced) -> Value | None:
    inner, axes, keep = atom.inner, atom.axes, atom.keep
    if not inner.is_nonnegative:
        if not (weighted := _weighted_sum(evaluator, atom)):
            return None
        # The size of a divisor goes into the exponent, where a mask hides which weight is larger.
        size, sign = weighted
        return scaled.logarithm(Scaled(sign, size), signed=divides(inner))
    if atom.op == "ReduceMean":
        return None
    if atom.op == "ReduceSum":
        return reductions.log_sum_exp(evaluator.log(inner), axes, keep)
    if atom.op == "ReduceProd":
        return exponents.sum_along(evaluator.log(inner), axes, keep, is_vast=is_vast(inner))
    result = reductions.extreme_along(atom.op, evaluator.log(inner), axes, keep)
    return evaluator.unless_skipped(result, atom, evaluator.log(inner))


def _weighted_sum(evaluator: Evaluator, atom: Atom | None) -> list[Value] | None:
    if not isinstance(atom, Reduced) or atom.op != "ReduceSum" or not evaluator.builder.has("Sign"):
        return None
    terms = scaled_term(evaluator, atom.inner)
    if not terms.scale or not terms.mantissa:
        return None
    mantissas = [scaled_term(evaluator, each.as_term()).mantissa for each, _ in atom.inner.factors]
    tame = sum(map(bool, mantissas)) > 1  # so each was made ordinary
    return reductions.weighted_log_sum_exp(
        terms.scale, terms.mantissa, atom.axes, atom.keep, tame=tame
    )
