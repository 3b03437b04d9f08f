"""From a term to the fix of the site that it was read from."""

from __future__ import annotations

import math

from onnx_stable._build.builder import builder_of, clip, where
from onnx_stable._graph.formats import SINGLE, format_of
from onnx_stable._graph.memo import Unsupported, memoized
from onnx_stable._graph.operators import EXPONENTIAL, POINTWISE, REDUCING
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.cancelling import (
    log_needs_exact_scales,
    may_lose_digits,
    subtracts_rounded_terms,
)
from onnx_stable.rewriters.algebra.evaluation import evaluator_for
from onnx_stable.rewriters.algebra.reach import Reach, reach, safe_exponent
from onnx_stable.rewriters.algebra.reading import filled, follows_exponential, read
from onnx_stable.rewriters.algebra.rounding import (
    adds_what_may_underflow,
    divides_out_its_own_error,
    is_magnified,
    needs_its_digits_near_zero,
)
from onnx_stable.rewriters.algebra.terms import NormalRatio, Plain, Softmax, Term, holds_a, plain
from onnx_stable.rewriters.rule import Fix

# Nothing is huge without one of these, or without a division by something tiny.
GROWING = ("Exp", "Expm1", "Cosh", "Sinh", "Pow")
DIVIDING = ("Div", "Reciprocal", "Pow")
_MOST_VISITED = 32
_PARTIAL = ", rearranged to keep its range; a partial cure, as"


def is_read_through(value: Value) -> bool:
    """Is the value part of an exponential term, rather than one of its plain inputs?"""
    return follows_exponential(value) and (
        value.op in ("Log", "Tanh", "Erf") or read(value) != plain(value)
    )


def _checked(root: Value, term: Term) -> Term:
    if divides_out_its_own_error(term):
        raise Unsupported(
            "both sides of its division depend on one probability, one of them through operators "
            "that have no stable form"
        )
    return filled(term, root)


@memoized
def _values_in(term: Term) -> frozenset[Value]:
    own = [value for value, _ in term.exponent]
    own += [atom.value for atom, _ in term.factors if isinstance(atom, Plain)]
    return frozenset(own).union(*(_values_in(t) for atom, _ in term.factors for t in atom.operands))


@memoized
def _holds_a_softmax(term: Term) -> bool:
    inner = (each for atom, _ in term.factors for each in atom.operands)
    return holds_a(term, Softmax) or any(map(_holds_a_softmax, inner))


def _with_cancelled(root: Value, term: Term, result: Value) -> Value:
    """p / p is 1, but NaN for a p that is NaN."""

    def in_place(value: Value) -> list[Value]:
        is_idle = value.op in REDUCING and shape_of(value) == shape_of(value.inputs[0])
        is_in_place = is_idle or (value.op in POINTWISE and value.op not in EXPONENTIAL | {"Where"})
        return [*filter(is_read_through, value.inputs)] if is_in_place else []

    if root.inputs[0].op in EXPONENTIAL and len(root.inputs) == 1:
        return result  # most sites, told at a glance
    sources = [each for each in walk([root], in_place, _MOST_VISITED) if each.op in EXPONENTIAL]
    gone = {x for each in sources for x in _values_in(read(each))} - {*_values_in(term), *sources}
    for x in () if holds_a(term, NormalRatio) else sorted(gone, key=lambda x: x.serial):
        result += clip(builder_of(x).cast(x, result.dtype), 0, 0)
    return result


def _or_as_written(root: Value, result: Value) -> Value:
    """Where a subtraction leaves only rounding, the model's own is as good, and may be infinite."""
    builder = builder_of(root)
    naive = builder.cast(builder.repeat(root, root.inputs), result.dtype)
    return where(builder.op("IsNaN", result), naive, result)


def stable_value(root: Value, term: Term, *, falls_back: bool = False) -> Value:
    """The term, computed safely in the root's shape."""
    return evaluator_for(
        root,
        term,
        has_exact_scales=subtracts_rounded_terms(term),
        keeps_small=is_magnified(root),
        falls_back=falls_back,
    ).value(_checked(root, term))


def stable_log(root: Value, term: Term, *, falls_back: bool = False) -> Value:
    """The term's logarithm, computed safely in the root's shape."""
    evaluator = evaluator_for(
        root,
        term,
        has_exact_scales=log_needs_exact_scales(term),
        keeps_small=_holds_a_softmax(term) and needs_its_digits_near_zero(root),
        falls_back=falls_back,
    )
    result = evaluator.log(_checked(root, term))
    if adds_what_may_underflow(term) and evaluator.builder.has("Where"):
        # Below every float, the addend that was lost may be the larger, so -inf stays.
        least = (format_of(result.dtype) or SINGLE).exponents.start - 1
        return where(result < least * math.log(2), -math.inf, result)
    return result


def _fix(root: Value, term: Term, *, is_logged: bool) -> Fix:
    falls_back = may_lose_digits(term, is_logged) and builder_of(root).has("Where")

    def build() -> Value:
        result = (stable_log if is_logged else stable_value)(root, term, falls_back=falls_back)
        result = _with_cancelled(root, term, result)
        return _or_as_written(root, result) if falls_back else result

    if falls_back:
        return Fix(build, is_read_through, remark=f"{_PARTIAL} its subtraction can still cancel")
    if is_logged and adds_what_may_underflow(term):
        return Fix(build, is_read_through, remark=f"{_PARTIAL} what it adds can still underflow")
    return Fix(build, is_read_through)


def value_fix(root: Value, term: Term) -> Fix:
    return _fix(root, term, is_logged=False)


def log_fix(root: Value, term: Term) -> Fix:
    return _fix(root, term, is_logged=True)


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
