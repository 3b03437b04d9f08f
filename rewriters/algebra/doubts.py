"""Parts of a term that may be mostly error, which no rearrangement can bring back.

A site with one is computed twice, the second time with that error added. Where the two results
part, the first is no better than the model's own value.
"""

from __future__ import annotations

import enum
import math

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import as_log_of_increment, without_moves
from onnx_stable._build.builder import builder_of, minimum, saturated, where, without_zero
from onnx_stable._build.forms.scaled import with_error
from onnx_stable._build.retyping import unrounded, widened
from onnx_stable._graph.constants import is_fixed, split_constant
from onnx_stable._graph.dtypes import HALVES
from onnx_stable._graph.formats import SINGLE, format_of
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import MULTIPLYING, REDUCING, SCALING, SELECTING, SUMS
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.cancelling import divides, may_lose_digits, share_of
from onnx_stable.rewriters.algebra.elus import is_raised_elu
from onnx_stable.rewriters.algebra.increments import increment_of
from onnx_stable.rewriters.algebra.log_shares import is_log_softmax
from onnx_stable.rewriters.algebra.masking import passes_over_a_guard
from onnx_stable.rewriters.algebra.near_one import is_rough_logarithm
from onnx_stable.rewriters.algebra.parts import summands
from onnx_stable.rewriters.algebra.reach import reach
from onnx_stable.rewriters.algebra.reading import (
    follows_exponential,
    is_read_through,
    log_argument,
    raised_probability,
    read,
)
from onnx_stable.rewriters.algebra.rounding import (
    KEEPING_ERROR,
    can_cancel,
    hides_an_overflow,
    inexact_sources,
    is_coarse,
    least_size,
)
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Choice,
    Cumulative,
    Difference,
    Extreme,
    Far,
    Logistic,
    MatMul,
    Moved,
    Normal,
    Plain,
    Reduced,
    Softmax,
    Term,
    holds_a,
)

UNKNOWN_ERROR = (
    "the logarithm of, or divides by, a function of a probability that has no stable form, where "
    "an infinity is better than a wrong number"
)
_THREE_DIGITS = 1e-3
_ORDINARY_FACTOR = 1e3
_MOST_FACTORS = 8
_PASSING_ON = SELECTING | {"Abs", "Neg"} | (REDUCING - {"ReduceLogSum", "ReduceLogSumExp"})


class _Loss(enum.IntEnum):
    NONE = 0
    KNOWN = 1  # in its size, so that it can be added
    UNKNOWN = 2


@memoized
def doubt_in(term: Term, is_logged: bool) -> str:
    """Why the site needs the model's own value beside it, if it does."""
    if term.is_simple:
        return ""
    if passes_over_a_guard(term):
        return "its largest or least element can be lost among vast exponents"
    if may_lose_digits(term, is_logged) or _magnifies_a_rounded_gap(term, is_logged):
        return "its subtraction can still cancel"
    return "what it reads can still underflow or overflow" if _loss(term, is_logged, False) else ""


def has_rounded_ends(first: Term, second: Term) -> bool:
    """Are exp(a) and exp(b) of two hazards or rates, which the model has rounded apart?"""
    ends = [read(x).unit for x, _ in (*first.exponent, *second.exponent)]
    if len(ends) != 2 or first.factors or second.factors or increment_of(first, second):
        return False
    shared = [atom for atom, n in ends[0].factors if n == ends[1].power_of(atom)]
    ends = [end.without(*shared) for end in ends]
    a, b = ({each.unit for each in summands(end)} for end in ends)
    are_bare = all(t.is_exponential and t.is_nonnegative and not holds_a(t, Plain) for t in ends)
    return are_bare and len(a ^ b) > 1  # one addend more is itself their difference


def _magnifies_a_rounded_gap(term: Term, is_logged: bool) -> bool:
    gaps = (a for a, n in term.factors if isinstance(a, Difference) and (is_logged or n < 0))
    return any(has_rounded_ends(*gap.operands) for gap in gaps)


def magnifies_an_unknown_error(term: Term, is_logged: bool) -> bool:
    """Does it take the logarithm of, or divide by, an unreadable function of a probability?"""
    return not term.is_simple and _loss(term, is_logged, False) is _Loss.UNKNOWN


@memoized
def _loss(term: Term, is_magnified: bool, is_lifted: bool) -> _Loss:
    """In the plain tensors that a logarithm or a division magnifies, or a huge factor lifts.

    Other weights of a sum are taken as they are: they are often a mask or a whole layer.
    """
    found = [_Loss.NONE]
    for atom, power in term.factors:
        magnifies = is_magnified or power < 0
        rest = reach(term.without(atom))
        is_sum = isinstance(atom, Reduced) and atom.op in SUMS
        if is_sum or isinstance(atom, Cumulative | Logistic | MatMul | Softmax):
            # Over another sum, it is only an average of its weights.
            lifts = magnifies or is_lifted or bool(rest.large and not rest.inverted)
            found += (_loss(_without_weights(each), False, lifts) for each in atom.operands)
            continue
        lifts = magnifies or is_lifted or bool(rest.large)
        found += (_loss(each, magnifies, lifts) for each in atom.operands)
        if isinstance(atom, Plain) and lifts and _is_of_exponentials(atom.value):
            # The logarithms among a share's weights are below the line too.
            is_divisor = bool(share_of(term)) and not any(inexact_sources(atom.value))
            is_unknown = (magnifies or is_divisor) and not _has_digits_near_zero(atom.value)
            found.append(_Loss.UNKNOWN if is_unknown else _Loss.KNOWN)
        elif (lifts and _can_have_left_its_range(atom)) or (rest.inverted and _has_a_plateau(atom)):
            found.append(_Loss.KNOWN)
    return max(found)


def _can_have_left_its_range(atom: Atom) -> bool:
    if isinstance(atom, Far):
        return _is_of_exponentials(atom.value.inputs[0]) and not raised_probability(atom)
    tests = _is_product, hides_an_overflow, is_raised_elu
    return isinstance(atom, Plain) and any(holds(atom.value) for holds in tests)


def _has_a_plateau(atom: Atom) -> bool:
    return isinstance(atom, Plain) and _ends_in_a_plateau(atom.value)


def _ends_in_a_plateau(value: Value) -> bool:
    """As LogSoftmax does, which is 0 for a winner however small its true logarithm is."""
    return is_kept_log_softmax(without_moves(value)) or _subtracts_a_plateau(value)


def is_kept_log_softmax(value: Value) -> bool:
    """However it is spelt. One with a naive total is rebuilt, and then has digits near 0."""
    if not is_log_softmax(value, read):
        return False
    is_by_hand = value.op == "Sub" and value.inputs[1].op == "Log"
    total = log_argument(value.inputs[1]) if is_by_hand else None
    return not (total and reach(total).worst)


def _subtracts_a_plateau(value: Value) -> bool:
    """y - tanh(x), which at a label of 1 is only what the runtime's Tanh or Erf lacks of 1."""

    def factors(each: Value) -> tuple[Value, ...]:
        return each.inputs if each is value or each.op in SCALING - {"Div"} else ()

    parts = walk([value], factors, _MOST_FACTORS) if value.op in ("Add", "Sub") else []
    return any(each.op in ("Erf", "Tanh") for each in parts)


def _subtracts_logarithms(value: Value) -> bool:
    are_rough = can_cancel(value) and all(map(least_size, value.inputs))
    return are_rough and not as_log_of_increment(value)  # whose own rule keeps its digits


def _has_digits_near_zero(value: Value) -> bool:
    """As the logarithm of a probability has, once it is mended, until it underflows."""
    term = None if value.dtype in HALVES else log_argument(without_moves(value))
    return term is not None and term.coefficient == 1 and isinstance(term.sole, Normal | Softmax)


def _without_weights(term: Term) -> Term:
    """Its choices, its divisors and its plain factors that are made of exponentials."""
    while isinstance(term.sole, Moved) and len(term.sole.terms) == 1:
        term = term.sole.terms[0]
    found = (
        (atom, power)
        for atom, power in term.factors
        if isinstance(atom, Choice | Extreme)
        or divides(atom.as_term(power))
        or (isinstance(atom, Plain) and _is_of_exponentials(atom.value))
    )
    return Term(term.graph, factors=tuple(found))


@memoized
def _is_of_exponentials(value: Value) -> bool:
    """And can it come near 0? A logarithm that does so underflows with what it is taken of."""
    is_clear = facts(value).magnitude().low > 1 / _ORDINARY_FACTOR
    is_increment = as_log_of_increment(value) and follows_exponential(value)
    return not is_clear and bool(
        is_increment or any(inexact_sources(value, KEEPING_ERROR | {"Log"}))
    )


@memoized
def _is_product(value: Value) -> bool:
    """Of factors that can take each other out of range, perhaps moved or summed since."""
    if value.scope is None or is_fixed(value) or is_read_through(value):
        return False
    if value.op in ("Mul", "Div") and (split := split_constant(value)):
        is_ordinary = 1 / _ORDINARY_FACTOR < abs(split[0]) < _ORDINARY_FACTOR
        return _is_product(split[1]) or not is_ordinary
    if value.op in ("Mul", "Div", *MULTIPLYING) and value.op != "Det":
        return not any(each.op == "Cast" and facts(each).size <= 1 for each in value.inputs)
    return value.op in _PASSING_ON and _is_product(value.inputs[0])


def _unless_zero(factor: Value) -> Value:
    size = abs(builder_of(factor).widened(unrounded(factor)))
    return builder_of(factor).one_where(size > 0, size.dtype)


def with_its_error(held: Value, value: Value) -> Value:
    """A plain tensor as the site holds it, moved by what the model may have lost of it."""
    form = format_of(held.dtype) or SINGLE
    has_plateau = _ends_in_a_plateau(value) or is_raised_elu(value)
    if has_plateau or _is_of_exponentials(value):
        is_rough = has_plateau or any(map(is_coarse, inexact_sources(value)))
        is_rough |= _subtracts_logarithms(value) or is_rough_logarithm(value)
        if is_rough:
            return with_error(saturated(held), 2 * form.roundoff)
        return saturated(held) + form.smallest_normal
    if not _is_product(value):
        return saturated(held) if hides_an_overflow(value) else held
    # With a factor of 0, the product has lost nothing.
    present = builder_of(held).cast(widened(value, _is_product, _unless_zero), held.dtype)
    return saturated(held) + minimum(abs(present), 1) * form.smallest_normal


def unless_moved(result: Value, noisy: Value, *, is_log: bool) -> Value:
    """NaN where the noise leaves less than three digits of the result."""
    moved = abs(saturated(result) - saturated(noisy))
    size = moved if is_log else moved / without_zero(abs(result))
    return where(size < _THREE_DIGITS, result, math.nan)
