"""What a fix keeps of the model: the NaN of a cancelled factor, and a value to fall back on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from onnx_stable._build.builder import builder_of, clip, nans_of, unless_nan, where, with_nans_of
from onnx_stable._build.retyping import lifted, unrounded, widened
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT16
from onnx_stable._graph.formats import SINGLE, format_of, largest, smallest_normal
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, CHAINED, EXPONENTIAL, POINTWISE, REDUCING
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.cancelling import divides, has_an_inner_pole
from onnx_stable.rewriters.algebra.fractions import needs_the_models_bits
from onnx_stable.rewriters.algebra.near_one import added_to_one, odds_of_share, rounds_near_one
from onnx_stable.rewriters.algebra.reading import (
    LOGARITHMS,
    follows_exponential,
    is_read_through,
    read,
)
from onnx_stable.rewriters.algebra.rounding import KEEPING_ERROR, needs_its_digits_near_zero
from onnx_stable.rewriters.algebra.terms import (
    Carried,
    Far,
    NormalRatio,
    Plain,
    Term,
    holds_a,
    selects,
)

_MOST_VISITED, _ROUNDINGS = 32, 16


@memoized
def _values_in(term: Term, is_whole: bool = False) -> frozenset[Value]:
    """If `is_whole`, only those of which no element can be passed over."""
    own = [value for value, _ in term.exponent]
    own += [atom.value for atom, _ in term.factors if isinstance(atom, Plain | Far | Carried)]
    atoms = (atom for atom, _ in term.factors if not (is_whole and selects(atom)))
    return frozenset(own).union(*(_values_in(t, is_whole) for atom in atoms for t in atom.operands))


def _cancelled(root: Value, term: Term, is_passed: Callable[[Value], bool]) -> list[Value]:
    """The exponents and addends behind these operators that the term no longer holds."""

    def behind(value: Value) -> list[Value]:
        is_inner = value.op not in EXPONENTIAL and value not in held and is_passed(value)
        return [*filter(follows_exponential, value.inputs)] if is_inner else []

    if holds_a(term, NormalRatio) or (root.inputs[0].op in EXPONENTIAL and len(root.inputs) == 1):
        return []  # most sites, told at a glance
    kept = _values_in(term, is_passed is _is_in_place)
    held = {*walk(kept, lambda value: () if value.scope else value.inputs)}
    parts = walk([root], behind, _MOST_VISITED)
    sources = [each for each in parts if each.op in EXPONENTIAL]
    totals = (each for each in parts if each.op in ADDITIONS and behind(each))
    addends = [x for each in totals for x in each.inputs if not follows_exponential(x)]
    read_from = {x for each in (*sources, *addends) for x in _values_in(read(each))} - held
    gone = {x.inputs[0] if x in sources else x for x in read_from} - held  # as of Erf and Tanh
    # A Softmax spreads a NaN along its row, so it stands in for its logits.
    shares = {each.inputs[0]: each for each in sources if each.op == "Softmax"}
    return sorted((shares.get(x, x) for x in gone), key=lambda x: x.serial)


def _is_in_place(value: Value) -> bool:
    is_idle = value.op in REDUCING and shape_of(value) == shape_of(value.inputs[0])
    return is_idle or (value.op in POINTWISE and value.op != "Where")


def _moved_quotients(root: Value) -> list[Value]:
    """What cancels in one may be held by the rest of the term, but in other places."""

    def operands(value: Value) -> Iterable[Value]:
        return () if value.op in EXPONENTIAL else filter(is_read_through, value.inputs)

    parts = walk([root], operands, _MOST_VISITED)
    moved = (each.inputs[0] for each in parts if each.op in ("Gather", "Transpose"))
    return [each for each in moved if each.op == "Div" and each in parts]


def with_cancelled(
    root: Value, term: Term, result: Value, *, falls_back: bool, is_logged: bool
) -> Value:
    """p / p is 1, but NaN for a p that is NaN. Past a move or a sum, the model tells where."""
    odds = odds_of_share(term) if is_logged else None
    used = odds[0] if odds else term  # what both parts of a share hold is not in its odds
    builder, near = builder_of(root), _cancelled(root, used, _is_in_place)
    wholes = [(root, used), *((x, read(x)) for x in _moved_quotients(root))]
    anywhere = dict.fromkeys(x for each in wholes for x in _cancelled(*each, lambda _: True))
    far = [x for x in anywhere if x not in near]
    for x in near:
        result += nans_of(builder.cast(x, result.dtype))
    for x in far:
        result = with_nans_of(result, builder.cast(x, result.dtype), Axes(), False)
    is_in_doubt = falls_back or bool(far)
    return backed(root, term, result, is_in_doubt=is_in_doubt, is_logged=is_logged)


def _is_magnified(logarithm: Value, term: Term) -> bool:
    is_needed = not term.is_simple and needs_its_digits_near_zero(logarithm)
    return is_needed and not added_to_one(logarithm, term)


def lacks_digits_that_are_needed(logarithm: Value, term: Term) -> bool:
    """Near 0, where the model's own value is therefore taken."""
    return _is_magnified(logarithm, term) and rounds_near_one(term, is_magnified=True)


def backed(
    root: Value, term: Term, result: Value, *, is_in_doubt: bool, is_logged: bool = False
) -> Value:
    """The result, with the model's own value behind it if the term needs that."""
    is_magnified = is_logged and _is_magnified(root, term)
    is_rough = is_logged and rounds_near_one(term, is_magnified=is_magnified)
    is_rough = is_rough and (is_in_doubt or not added_to_one(root, term))
    has_poles = (divides(term) and _has_its_own_zeros(root)) or _defines_zero_over_zero(root)
    keeps_bits = not is_logged and needs_the_models_bits(root, term)
    is_prudent = is_rough or keeps_bits or has_poles or has_an_inner_pole(term)
    if is_in_doubt or (is_prudent and builder_of(root).has("Where")):
        if is_magnified and is_rough:
            result = where(abs(result) < half_its_digits(root, 1, result.dtype), math.nan, result)
        size = 1.0 if is_rough else abs(result) if keeps_bits else None
        return or_as_written(root, result, rounded_as=size)
    return result


def half_its_digits(difference: Value, size: Value | float, dtype: int) -> Value:
    """The least that a difference of operands of this size can be, and still have them."""
    least = size * math.sqrt((format_of(difference.dtype) or SINGLE).roundoff)
    return builder_of(difference).constant(smallest_normal(dtype), dtype) + least


def _formula_of(root: Value) -> list[Value]:
    return walk([root], lambda x: filter(is_read_through, x.inputs), _MOST_VISITED)


def _defines_zero_over_zero(root: Value) -> bool:
    """As 0, which an LpNormalization does and a term does not."""
    op = "LpNormalization"
    return op in root.graph.operators and any(each.op == op for each in _formula_of(root))


def _has_its_own_zeros(root: Value) -> bool:
    """p - 1 reaches 0 as +0, and -(1 - p) as -0, which would turn the sign of the infinity."""
    parts = _formula_of(root)
    divisors = [x.inputs[x.op == "Div"] for x in parts if x.op in ("Div", "Pow", "Reciprocal")]
    return any(read(x).is_exponential and read(x).coefficient < 0 for x in divisors)


def _is_of_the_formula(value: Value) -> bool:
    """It is read through, or lies between a probability and one of the term's plain tensors."""
    return is_read_through(value) or (follows_exponential(value) and value.op in KEEPING_ERROR)


@memoized
def _unmended(value: Value) -> Value:
    """A copy of it, if a fix would change the value."""
    builder = builder_of(value)
    is_origin = not value.node or value.node.bodies or value.op in EXPONENTIAL - {"Exp", "Sigmoid"}
    if is_origin or not _is_of_the_formula(value):
        return value
    inputs = tuple(each if value.op == "Sigmoid" else _unmended(each) for each in value.inputs)
    is_changed = inputs != value.inputs or builder.is_site(value)
    return builder.repeat(value, inputs) if is_changed else value


def _is_read_in_float16(value: Value) -> bool:
    return value.dtype == FLOAT16 and value.op in CHAINED and _is_of_the_formula(value)


def _unrounded(value: Value) -> Value:
    return lifted(unrounded(value))


def _as_written(root: Value, dtype: int) -> Value:
    builder = builder_of(root)
    naive = builder.cast(builder.repeat(root, [*map(_unmended, root.inputs)]), dtype)
    if root.dtype != FLOAT16 or root.op in LOGARITHMS:
        return naive
    # Until that Cast came between, the CPU provider kept a value that is too large for float16.
    wide = builder.cast(widened(root, _is_read_in_float16, _unrounded), dtype)
    return where(wide * clip(naive, -1, 1) > largest(FLOAT16), wide, naive)


def or_as_written(root: Value, result: Value, *, rounded_as: Value | float | None = None) -> Value:
    """Where the result is not finite, the model's own is as good, unless that is NaN.

    The model's own is also taken within a few roundings of the size that it is `rounded_as`.
    """
    builder = builder_of(root)
    naive, is_kept = _as_written(root, result.dtype), abs(result) < largest(result.dtype)
    if rounded_as:
        limit = rounded_as * (_ROUNDINGS * (format_of(result.dtype) or SINGLE).roundoff)
        is_kept &= builder.op("Not", abs(result - naive) < limit)
    return where(is_kept, result, unless_nan(naive, result))
