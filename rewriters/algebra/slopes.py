"""f(a) - f(b) for a near b, where it is a slope times a - b and the model has lost a - b."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from onnx_stable._build.builder import where, without_subnormals
from onnx_stable._build.forms.elementwise import log1p_near_zero
from onnx_stable._build.forms.reductions import log_of_shares
from onnx_stable._build.forms.scaled import Scaled, add_all
from onnx_stable._graph.formats import DOUBLE, format_of, smallest_normal
from onnx_stable._graph.operators import CASTING, SELECTING
from onnx_stable._graph.shapes import softmax_axes
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.cancelling import may_lose_digits
from onnx_stable.rewriters.algebra.doubts import doubt_in, has_rounded_ends
from onnx_stable.rewriters.algebra.identities import add, complement, is_product_of_rests, reduce
from onnx_stable.rewriters.algebra.increments import increment_of, roots_of
from onnx_stable.rewriters.algebra.parts import has_digits_near_one
from onnx_stable.rewriters.algebra.reach import Degree, reach
from onnx_stable.rewriters.algebra.reading import (
    filled,
    follows_exponential,
    log_argument,
    read,
    whole,
)
from onnx_stable.rewriters.algebra.rounding import is_coarse
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Difference,
    Reduced,
    Softmax,
    Sum,
    Term,
    exponential,
    plain,
    power_of_e,
)

if TYPE_CHECKING:
    from onnx_stable.rewriters.algebra.evaluation import Evaluator


class Slope(NamedTuple):
    applies: Value
    term: Term


def slope_of(evaluator: Evaluator, gap: Difference) -> Slope | None:
    """For exp(a t) - exp(b t), with a t that can underflow: (a - b) t, and where that will do."""
    exponents = {value for each in gap.operands for value, _ in each.exponent}
    if gap.first.factors or gap.second.factors or len(exponents) != 1:
        return slope_over_increment(evaluator, gap, gap.second)
    ((value, weight),) = (gap.first / gap.second).exponent
    steepest = max(abs(each) for term in gap.operands for _, each in term.exponent)
    if not follows_exponential(value) or not evaluator.builder.has("Where"):
        return None
    term = whole(value) * weight
    if reach(term).small is not Degree.BADLY or may_lose_digits(term, True):
        return None
    edge = (format_of(value.dtype) or DOUBLE).roundoff / 4 / steepest
    return Slope(abs(evaluator.lift_exponent(value)) < edge, term)


def slope_over_increment(evaluator: Evaluator, gap: Atom, slope: Term) -> Slope | None:
    """For f(x + d) - f(x), with a d that can underflow: d times the slope of f."""
    first, second = gap.operands
    if first.factors or second.factors:
        return None
    roots = roots_of(first, second) if isinstance(gap, Difference) else None
    d = increment_of(*map(power_of_e, roots[1:])) if roots else increment_of(first, second)
    if not (d and not d.moves and follows_exponential(d.core) and evaluator.builder.has("Where")):
        return None
    term = whole(d.core) * d.scale
    if reach(term).small is not Degree.BADLY or may_lose_digits(term, True):
        return None
    if roots:
        k, u, v = roots
        slope *= plain(evaluator.factor(u) + evaluator.factor(v)) * k
    edge = math.sqrt(smallest_normal(evaluator.dtype))
    return Slope(abs(_with_its_digits(evaluator, d.core)) < edge, term * slope)


def shortfall_of(evaluator: Evaluator, gap: Difference) -> Slope | None:
    """For 1 - prod(p): sum(1 - p), where the product's logarithm has underflowed."""
    one, product = sorted(gap.operands, key=lambda each: not each.is_constant)
    term = _first_order(product) if one.is_constant and evaluator.builder.has("Where") else None
    if term is None:
        return None
    applies = evaluator.log_near_zero(product) > -(format_of(evaluator.dtype) or DOUBLE).roundoff
    return Slope(applies, term if one is gap.first else -term)


def log_from_complements(evaluator: Evaluator, product: Term) -> Value | None:
    """Of a product of probabilities, if one is a sum, whose own logarithm has no digits near 0."""
    if has_digits_near_one(product) or not is_product_of_rests(product):
        return None
    logs = []
    for atom, power in product.factors:
        size = evaluator.log(atom.as_term())
        if isinstance(atom, Sum) and (rest := complement(atom.as_term())):
            size = log1p_near_zero(-evaluator.value(rest), size)
        elif isinstance(atom, Reduced) and (inner := log_from_complements(evaluator, atom.inner)):
            size = evaluator.builder.reduce("ReduceSum", inner, atom.axes, atom.keep)
        logs.append(size * power)
    return add_all(*logs)


def _first_order(product: Term) -> Term | None:
    rests = []
    for atom, power in product.factors:
        rest = complement(atom.as_term())
        if isinstance(atom, Reduced) and atom.op == "ReduceProd":
            inner = _first_order(atom.inner)
            is_whole = inner and inner.shape == atom.inner.shape
            rest = reduce("ReduceSum", inner, atom.axes, atom.keep) if inner and is_whole else None
        if rest is None or power < 0:
            return None
        rests.append(rest * power)
    rests += (whole(hazard) * -weight for hazard, weight in product.exponent)
    is_sure = product.coefficient == 1 and all(t.is_exponential and t.is_nonnegative for t in rests)
    return add(rests) if rests and is_sure else None


def _can_be_sharpened(t: Value) -> bool:
    return is_coarse(t) and not doubt_in(read(t), False)


def _with_its_digits(evaluator: Evaluator, t: Value) -> Value:
    return evaluator.value(whole(t)) if _can_be_sharpened(t) else evaluator.factor(t)


def sharpened(evaluator: Evaluator, power: Term) -> Term:
    """exp(t), with t computed anew if the model's own, such as a Sigmoid, has no digits near 0."""
    match power:
        case Term(factors=(), exponent=((t, weight),)) if _can_be_sharpened(t):
            return exponential(t.graph, ((evaluator.value(whole(t)), weight),))
    return power


def with_exact_shares(evaluator: Evaluator, power: Term) -> Term:
    """exp(t), with any log-softmax in t computed anew: for a winner, the usual forms give 0."""

    def anew(t: Value) -> Value | None:
        if t.op == "LogSoftmax" and softmax_axes(t).onward_from is None:
            return log_of_shares(Scaled(None, evaluator.lift(t.inputs[0])), softmax_axes(t))
        if (logged := log_argument(t)) and isinstance(logged.sole, Softmax):
            return replace(evaluator, keeps_small=True).log(filled(logged, t))
        if t.op in CASTING:
            return anew(t.inputs[0])
        inner = anew(t.inputs[0]) if t.op in SELECTING or t.op == "Neg" else None
        return inner and evaluator.builder.repeat(t, [inner, *t.inputs[1:]])

    return replace(power, exponent=tuple((anew(t) or t, n) for t, n in power.exponent))


def width_of(evaluator: Evaluator, first: Term, second: Term) -> Value | None:
    """a - b, for exp(a) and exp(b), if a shared addend has rounded it, or it can be subnormal."""
    if not evaluator.builder.has("Where") or any(
        t.factors or not t.exponent for t in (first, second)
    ):
        return None
    if len(first.exponent) > 1 or len(second.exponent) > 1:
        ratio = first / second
        is_shared = ratio.exponent and set(first.exponent) & set(second.exponent)
        exact = evaluator.exponent(ratio) if is_shared else None
    else:
        exact = _exact_width(evaluator, first, second)
    can_underflow = any(follows_exponential(x) for x, _ in (*first.exponent, *second.exponent))
    if not (exact or can_underflow):
        return None
    a, b = (evaluator.exponent(with_exact_shares(evaluator, each)) for each in (first, second))
    width = where(abs(a - b) < 1, exact, a - b) if exact else a - b
    if evaluator.is_noisy and has_rounded_ends(first, second):
        width += (abs(a) + abs(b)) * (format_of(width.dtype) or DOUBLE).roundoff
    return without_subnormals(width) if can_underflow else width


def _exact_width(evaluator: Evaluator, first: Term, second: Term) -> Value | None:
    if d := increment_of(first, second):
        return d.moved(_with_its_digits(evaluator, d.core)) * d.scale
    if not (roots := roots_of(first, second)):
        return None
    k, u, v = roots
    gap = _exact_width(evaluator, power_of_e(u), power_of_e(v))
    return gap and gap * (evaluator.factor(u) + evaluator.factor(v)) * k
