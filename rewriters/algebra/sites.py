"""From a term to the fix of the site that it was read from."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from onnx_stable._analysis.idioms import peak_axes
from onnx_stable._build.builder import (
    builder_of,
    clip,
    keeping_nan,
    may_give_up,
    without_subnormals,
)
from onnx_stable._build.forms.elementwise import log1p_near_zero
from onnx_stable._graph.memo import Unsupported, memoized
from onnx_stable._graph.operators import EXPONENTIAL
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.cancelling import (
    divides_by_its_own_part,
    exponents_in,
    has_an_inner_pole,
    needs_exact_scales,
    raised_share,
    share_of,
)
from onnx_stable.rewriters.algebra.doubts import (
    UNKNOWN_ERROR,
    doubt_in,
    magnifies_an_unknown_error,
    unless_moved,
)
from onnx_stable.rewriters.algebra.evaluation import Evaluator, evaluator_for
from onnx_stable.rewriters.algebra.fallbacks import (
    backed,
    lacks_digits_that_are_needed,
    with_cancelled,
)
from onnx_stable.rewriters.algebra.fractions import ceiling_of
from onnx_stable.rewriters.algebra.identities import add, reduce
from onnx_stable.rewriters.algebra.masking import Origin, cancels_a_shifted_mask, mask_in
from onnx_stable.rewriters.algebra.near_one import added_to_one, odds_of_share, raised_pair
from onnx_stable.rewriters.algebra.reach import Reach, reach, safe_exponent
from onnx_stable.rewriters.algebra.reading import (
    LOGARITHMS,
    filled,
    follows_exponential,
    is_read_through,
    read,
)
from onnx_stable.rewriters.algebra.rounding import (
    divides_out_its_own_error,
    is_added_to_what_needs_digits,
    is_magnified,
    is_under_a_root,
    needs_its_digits_near_zero,
)
from onnx_stable.rewriters.algebra.scans import in_steps, scan_in
from onnx_stable.rewriters.algebra.terms import (
    Group,
    Logistic,
    Reduced,
    Softmax,
    Sum,
    Term,
    holds_at_any_depth,
    is_nonnegative,
    power_of_e,
)
from onnx_stable.rewriters.algebra.unmasking import below_peak, unmasked
from onnx_stable.rewriters.rule import Fix

# Nothing is huge without one of these, or without a division by something tiny.
GROWING = ("Exp", "Expm1", "Cosh", "Sinh", "Pow")
DIVIDING = ("Div", "Reciprocal", "Pow")
CANCELLING_ERRORS = (
    "both sides of its division depend on one probability, one of them through operators that "
    "have no stable form"
)
PARTIAL = ", rearranged to keep its range; a partial cure, as"


def _prepared(evaluator: Evaluator, root: Value, term: Term) -> Term:
    if divides_out_its_own_error(term):
        raise Unsupported(CANCELLING_ERRORS)
    whole = filled(term, root)
    if scan := scan_in(whole):
        return in_steps(evaluator, whole, scan)
    return _with_exact_shifts(evaluator, whole) if cancels_a_shifted_mask(term) else whole


def _with_exact_shifts(evaluator: Evaluator, term: Term) -> Term:
    """A share stays one, as only then has its logarithm any digits near 0."""
    if found := odds_of_share(term):
        against = _without_masks(evaluator, found[0]) ** -1
        return add([Term(term.graph), against]) ** -1 * (term.coefficient / found[1])
    if raised := raised_pair(term):
        return _with_exact_shifts(evaluator, raised[0]) ** raised[1] * term.coefficient
    if isinstance(total := share_of(term), Reduced):
        part = below_peak(evaluator, total.inner.unit, total.axes)
        whole = reduce(total.op, part, total.axes, total.keep) * total.inner.coefficient
        return part / whole * term.coefficient
    return _without_masks(evaluator, term)


def _without_masks(evaluator: Evaluator, term: Term) -> Term:
    apart = unmasked(evaluator, term)
    return apart.rest * power_of_e(apart.offset(evaluator))


@memoized
def _divides_by_what_cancels(term: Term) -> bool:
    """As p @ (q / p).T does. A weight may have overflowed, or lose its size to a vast exponent."""
    cancels = not (term.is_simple or raised_share(term)) and divides_by_its_own_part(term)
    return cancels and has_an_inner_pole(term) and builder_of(term).has("Where")


def _evaluator(root: Value, term: Term, *, keeps_small: bool, falls_back: bool) -> Evaluator:
    return evaluator_for(
        root,
        term,
        has_exact_scales=needs_exact_scales(term),
        keeps_small=keeps_small,
        falls_back=falls_back,
        drops_vast_weights=falls_back and _divides_by_what_cancels(term),
    )


def _doubt_at(root: Value, term: Term, is_logged: bool) -> str:
    is_exposed = not is_logged and isinstance(term.sole, Sum) and is_under_a_root(root)
    return doubt_in(term, is_logged or is_exposed)


def stable_value(root: Value, term: Term, *, falls_back: bool = False) -> Value:
    """The term, computed safely in the root's shape. If it `falls_back`, NaN where in doubt."""
    evaluator = _evaluator(root, term, keeps_small=is_magnified(root), falls_back=falls_back)
    is_in_doubt = falls_back and _doubt_at(root, term, False)
    most = ceiling_of(term)
    result = evaluator.value(term := _prepared(evaluator, root, term))
    result = keeping_nan(clip(result, -most, most), result) if most else result
    if not is_in_doubt:
        return result
    return unless_moved(result, replace(evaluator, is_noisy=True).value(term), is_log=False)


def _power_of_one_plus(term: Term) -> tuple[Term, float] | None:
    """t and n, for (1 + t)^n with a t that can be negative, so that no softplus serves."""
    match term:
        case Term(coefficient=1, factors=((Group(inner), power),), exponent=()) if not power % 1:
            return _power_of_one_plus(inner**power)
        case Term(factors=((Sum((one, t)) as total, power),), exponent=()) if one.is_constant:
            is_one = not power % 1 and term.coefficient * one.coefficient**power == 1
            return (t / one, power) if is_one and not is_nonnegative(total) else None
    return None


def stable_log(root: Value, term: Term, *, falls_back: bool = False) -> Value:
    """The term's logarithm, likewise."""
    tests = needs_its_digits_near_zero, is_added_to_what_needs_digits
    keeps_small = holds_at_any_depth(term, Softmax) and any(needs(root) for needs in tests)
    evaluator = _evaluator(root, term, keeps_small=keeps_small, falls_back=falls_back)
    is_in_doubt = falls_back and doubt_in(term, True)
    result = evaluator.log(term := _prepared(evaluator, root, term))
    if not term.factors and needs_its_digits_near_zero(root):
        result = 0 - (-result)  # log(exp(-0)) is 0, which decides the sign of a pole
    if not is_in_doubt and (small := added_to_one(root, term)):
        return log1p_near_zero(evaluator.value(small), result)
    noisy = replace(evaluator, is_noisy=True).log(term) if is_in_doubt else None
    if found := _power_of_one_plus(term):
        small, power = found
        result = log1p_near_zero(evaluator.value(small), result * (1 / power)) * power
    return unless_moved(result, noisy, is_log=True) if noisy else result


def lost_mask(term: Term, built: Value) -> str:
    """The remark for a form that has a guard which gives NaN, beside a mask that the model adds."""
    if isinstance(term.sole, Logistic) or mask_in(term).origin is Origin.INPUT or scan_in(term):
        return ""
    return f"{PARTIAL} a mask that cancels may leave NaN" if may_give_up(built) else ""


def _fix(root: Value, term: Term, *, is_logged: bool, sign: int = 1) -> Fix:
    doubt = _doubt_at(root, term, is_logged)

    def build() -> Value:
        falls_back = bool(doubt) or _divides_by_what_cancels(term)
        result = (stable_log if is_logged else stable_value)(root, term, falls_back=falls_back)
        if magnifies_an_unknown_error(term, is_logged):
            raise Unsupported(f"it takes {UNKNOWN_ERROR}")
        # The model's logarithm of a mask is infinite, and its limit is often the right value.
        # Nor need a guard be right that takes the model's exact x - max(x) apart again.
        has_limits = mask_in(term).is_logged or any(map(peak_axes, exponents_in(term)))
        is_in_doubt = bool(doubt) or (has_limits and may_give_up(result))
        is_in_doubt |= bool(scan_in(term))  # it gives up on a vast growth
        result *= sign
        if is_logged and builder_of(root).has("Where") and needs_its_digits_near_zero(root):
            result = without_subnormals(result)
        is_of_two_logs = len(root.inputs) == 2 and all(map(follows_exponential, root.inputs))
        if not is_logged or root.op in LOGARITHMS or is_of_two_logs:
            return with_cancelled(root, term, result, falls_back=is_in_doubt, is_logged=is_logged)
        return backed(root, term, result, is_in_doubt=is_in_doubt, is_logged=True)

    is_rough = is_logged and lacks_digits_that_are_needed(root, term)
    why = doubt or ("it has too few digits near 0 for what reads it" if is_rough else "")
    remark = why and f"{PARTIAL} {why}"
    return Fix(build, is_read_through, remark, partial(lost_mask, term))


def value_fix(root: Value, term: Term) -> Fix:
    return _fix(root, term, is_logged=False)


def log_fix(root: Value, term: Term, sign: int = 1) -> Fix:
    return _fix(root, term, is_logged=True, sign=sign)


def reach_at(value: Value, term: Term | None = None) -> Reach:
    """Of a term as the model computes it on the way to this value."""
    size = reach(term or read(value))
    is_open = size.level.low in (0, -math.inf) and size.level.high in (0, math.inf)
    return size if is_open else size.stored_as(_narrowest(value))


@memoized
def _narrowest(value: Value) -> int:
    """The narrowest type that holds more than a lone exponential on the way."""
    inner = (
        _narrowest(each)
        for each in value.inputs
        if follows_exponential(each) and each.op not in EXPONENTIAL
    )
    return min([value.dtype, *inner], key=safe_exponent)
