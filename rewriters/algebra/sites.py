"""From a term to the fix of the site that it was read from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from onnx_stable._build.builder import builder_of, clip, where
from onnx_stable._build.retyping import lifted, unrounded, widened
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT16
from onnx_stable._graph.memo import Unsupported, memoized
from onnx_stable._graph.operators import CHAINED, EXPONENTIAL, POINTWISE, REDUCING
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.cancelling import (
    log_needs_exact_scales,
    subtracts_rounded_terms,
)
from onnx_stable.rewriters.algebra.doubts import doubt_in, magnifies_an_unknown_error, unless_moved
from onnx_stable.rewriters.algebra.evaluation import evaluator_for
from onnx_stable.rewriters.algebra.reach import Reach, reach, safe_exponent
from onnx_stable.rewriters.algebra.reading import (
    LOGARITHMS,
    filled,
    follows_exponential,
    is_read_through,
    read,
)
from onnx_stable.rewriters.algebra.rounding import (
    KEEPING_ERROR,
    divides_out_its_own_error,
    is_magnified,
    needs_its_digits_near_zero,
)
from onnx_stable.rewriters.algebra.terms import (
    Carried,
    Far,
    NormalRatio,
    Plain,
    Softmax,
    Term,
    holds_a,
)
from onnx_stable.rewriters.rule import Fix

# Nothing is huge without one of these, or without a division by something tiny.
GROWING = ("Exp", "Expm1", "Cosh", "Sinh", "Pow")
DIVIDING = ("Div", "Reciprocal", "Pow")
_MOST_VISITED = 32
_PARTIAL = ", rearranged to keep its range; a partial cure, as"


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
    own += [atom.value for atom, _ in term.factors if isinstance(atom, Plain | Far | Carried)]
    return frozenset(own).union(*(_values_in(t) for atom, _ in term.factors for t in atom.operands))


@memoized
def _holds_a_softmax(term: Term) -> bool:
    inner = (each for atom, _ in term.factors for each in atom.operands)
    return holds_a(term, Softmax) or any(map(_holds_a_softmax, inner))


def _cancelled(root: Value, term: Term, is_passed: Callable[[Value], bool]) -> list[Value]:
    """The exponents behind these operators that the term no longer holds."""

    def behind(value: Value) -> list[Value]:
        is_inner = value.op not in EXPONENTIAL and value not in held and is_passed(value)
        return [*filter(is_read_through, value.inputs)] if is_inner else []

    if holds_a(term, NormalRatio) or (root.inputs[0].op in EXPONENTIAL and len(root.inputs) == 1):
        return []  # most sites, told at a glance
    held = {*walk(_values_in(term), lambda value: () if value.scope else value.inputs)}
    sources = [each for each in walk([root], behind, _MOST_VISITED) if each.op in EXPONENTIAL]
    read_from = {x for each in sources for x in _values_in(read(each))} - held
    gone = {x.inputs[0] if x in sources else x for x in read_from} - held  # as of Erf and Tanh
    return sorted(gone, key=lambda x: x.serial)


def _is_in_place(value: Value) -> bool:
    is_idle = value.op in REDUCING and shape_of(value) == shape_of(value.inputs[0])
    return is_idle or (value.op in POINTWISE and value.op != "Where")


def _with_cancelled(root: Value, term: Term, result: Value, *, falls_back: bool) -> Value:
    """p / p is 1, but NaN for a p that is NaN. Past a move or a sum, the model tells where."""
    builder, near = builder_of(root), _cancelled(root, term, _is_in_place)
    far = [x for x in _cancelled(root, term, lambda _: builder.has("Where")) if x not in near]
    for x in (*near, *far):
        zeros = clip(builder.cast(x, result.dtype), 0, 0)
        result += zeros if x in near else builder.reduce("ReduceSum", zeros, Axes(), False)
    return or_as_written(root, result) if falls_back or far else result


def _is_of_the_formula(value: Value) -> bool:
    """It is read through, or lies between a probability and one of the term's plain tensors."""
    return is_read_through(value) or (follows_exponential(value) and value.op in KEEPING_ERROR)


@memoized
def _unmended(value: Value) -> Value:
    """A copy of it, if a fix would change the value."""
    builder = builder_of(value)
    is_origin = not value.node or value.node.bodies or value.op in EXPONENTIAL - {"Sigmoid"}
    if is_origin or not _is_of_the_formula(value):
        return value
    inputs = tuple(each if value.op == "Sigmoid" else _unmended(each) for each in value.inputs)
    is_changed = inputs != value.inputs or builder.is_site(value)
    return builder.repeat(value, inputs) if is_changed else value


def _is_read_in_float16(value: Value) -> bool:
    return value.dtype == FLOAT16 and value.op in CHAINED and _is_of_the_formula(value)


def _unrounded(value: Value) -> Value:
    return lifted(unrounded(value))


def or_as_written(root: Value, result: Value) -> Value:
    """Where the result is in doubt, the model's own is as good, and may be infinite."""
    builder = builder_of(root)
    if root.dtype == FLOAT16:  # the CPU provider kept it in float32, until a Cast came between
        naive = widened(root, _is_read_in_float16, _unrounded)
    else:
        naive = builder.repeat(root, [*map(_unmended, root.inputs)])
    return where(builder.op("IsNaN", result), builder.cast(naive, result.dtype), result)


def stable_value(root: Value, term: Term, *, falls_back: bool = False) -> Value:
    """The term, computed safely in the root's shape. If it `falls_back`, NaN where in doubt."""
    evaluator = evaluator_for(
        root,
        term,
        has_exact_scales=subtracts_rounded_terms(term),
        keeps_small=is_magnified(root),
        falls_back=falls_back,
    )
    result = evaluator.value(term := _checked(root, term))
    if not falls_back:
        return result
    return unless_moved(result, replace(evaluator, is_noisy=True).value(term), is_log=False)


def stable_log(root: Value, term: Term, *, falls_back: bool = False) -> Value:
    """The term's logarithm, likewise."""
    evaluator = evaluator_for(
        root,
        term,
        has_exact_scales=log_needs_exact_scales(term),
        keeps_small=_holds_a_softmax(term) and needs_its_digits_near_zero(root),
        falls_back=falls_back,
    )
    result = evaluator.log(term := _checked(root, term))
    if not falls_back:
        return result
    return unless_moved(result, replace(evaluator, is_noisy=True).log(term), is_log=True)


def _fix(root: Value, term: Term, *, is_logged: bool, sign: int = 1) -> Fix:
    doubt = doubt_in(term, is_logged)

    def build() -> Value:
        result = (stable_log if is_logged else stable_value)(root, term, falls_back=bool(doubt))
        if magnifies_an_unknown_error(term, is_logged):
            raise Unsupported(
                "it takes the logarithm of, or divides by, a function of a probability that has "
                "no stable form, where an infinity is better than a wrong number"
            )
        if not is_logged or root.op in LOGARITHMS:
            return _with_cancelled(root, term, result, falls_back=bool(doubt))
        return or_as_written(root, result * sign) if doubt else result * sign

    return Fix(build, is_read_through, remark=doubt and f"{_PARTIAL} {doubt}")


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
