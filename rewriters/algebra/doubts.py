"""Parts of a term that may be mostly error, which no rearrangement can bring back.

A site with one is computed twice, the second time with that error added. Where the two results
part, the first is no better than the model's own value.
"""

from __future__ import annotations

import math

from onnx_stable._analysis.facts import facts
from onnx_stable._build.builder import builder_of, minimum, saturated, where, without_zero
from onnx_stable._build.retyping import widened
from onnx_stable._graph.constants import is_fixed, split_constant
from onnx_stable._graph.formats import SINGLE, format_of
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import MULTIPLYING, REDUCING, SELECTING
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.cancelling import may_lose_digits
from onnx_stable.rewriters.algebra.reach import reach
from onnx_stable.rewriters.algebra.rounding import KEEPING_ERROR, inexact_sources, is_coarse
from onnx_stable.rewriters.algebra.terms import Cumulative, MatMul, Plain, Reduced, Term

_ONE_DIGIT = 1 / 16
_ORDINARY_FACTOR = 1e3
_PASSING_ON = SELECTING | {"Abs", "Neg"} | (REDUCING - {"ReduceLogSum", "ReduceLogSumExp"})


def doubt_in(term: Term, is_logged: bool) -> str:
    """Why the site needs the model's own value beside it, if it does."""
    if not builder_of(term).has("Where"):
        return ""
    if may_lose_digits(term, is_logged):
        return "its subtraction can still cancel"
    return "what it reads can still underflow" if _lifts_a_loss(term, is_logged, False) else ""


@memoized
def _lifts_a_loss(term: Term, is_magnified: bool, is_summed: bool) -> bool:
    """Does a logarithm, a division or a huge factor read a plain tensor that may be all error?

    The weights of a sum are taken as they are: they are often a product, with a mask or a prior.
    """
    for atom, power in term.factors:
        is_exposed = is_magnified or power < 0 or bool(reach(term.without(atom)).large)
        read = atom.value if isinstance(atom, Plain) and is_exposed else None
        if read and (_is_of_exponentials(read) or (_is_product(read) and not is_summed)):
            return True
        is_inner = is_summed or isinstance(atom, Cumulative | MatMul | Reduced)
        if any(_lifts_a_loss(each, is_exposed, is_inner) for each in atom.operands):
            return True
    return False


def _is_of_exponentials(value: Value) -> bool:
    """A logarithm near 0 underflows with what it is taken of."""
    return any(inexact_sources(value, KEEPING_ERROR | {"Log"}))


@memoized
def _is_product(value: Value) -> bool:
    """Of factors that can take each other out of range, perhaps moved or summed since."""
    if value.scope is None or is_fixed(value):
        return False
    if value.op in ("Mul", "Div") and (split := split_constant(value)):
        is_ordinary = 1 / _ORDINARY_FACTOR < abs(split[0]) < _ORDINARY_FACTOR
        return _is_product(split[1]) or not is_ordinary
    if value.op in ("Mul", "Div", *MULTIPLYING) and value.op != "Det":
        return not any(each.op == "Cast" and facts(each).size <= 1 for each in value.inputs)
    return value.op in _PASSING_ON and _is_product(value.inputs[0])


def _unless_zero(factor: Value) -> Value:
    size = abs(builder_of(factor).widened(factor))
    return builder_of(factor).one_where(size > 0, size.dtype)


def with_its_error(held: Value, value: Value) -> Value:
    """A plain tensor as the site holds it, moved by what the model may have lost of it."""
    form = format_of(held.dtype) or SINGLE
    if _is_of_exponentials(value):
        is_rough = any(map(is_coarse, inexact_sources(value)))
        return saturated(held) + (2 * form.roundoff if is_rough else form.smallest_normal)
    if not _is_product(value):
        return held
    # With a factor of 0, the product has lost nothing.
    present = builder_of(held).cast(widened(value, _is_product, _unless_zero), held.dtype)
    return saturated(held) + minimum(abs(present), 1) * form.smallest_normal


def unless_moved(result: Value, noisy: Value, *, is_log: bool) -> Value:
    """NaN where the noise leaves less than about one digit of the result."""
    moved = abs(saturated(result) - saturated(noisy))
    size = moved if is_log else moved / without_zero(abs(result))
    return where(size < _ONE_DIGIT, result, math.nan)
