"""Means, variances and dot products, however they are spelled."""

from __future__ import annotations

from onnx_stable._analysis.facts import length_along
from onnx_stable._analysis.idioms import (
    base_of_power,
    data,
    is_scalar_setting,
    squared,
    without_casts,
)
from onnx_stable._build.builder import builder_of
from onnx_stable._build.retyping import lifted
from onnx_stable._graph.constants import is_fixed, uniform
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, ARITHMETIC, CONTRACTIONS, RESHAPING, SUMS, VIEWS
from onnx_stable._graph.shapes import keeps_dims, reduction_axes, shape_of
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.patterns import in_shape_of
from onnx_stable.rewriters.spellings import Multiple, multiple, sums

_KEEPING_LENGTH = ARITHMETIC | SUMS | VIEWS | {"Sqrt", "Pow", "Reciprocal"}


def averaged(mean: Value) -> Value | None:
    """x, if the value is a multiple of its sum or mean."""
    while mean.op in VIEWS or (mean.op in ("Mul", "Div") and is_fixed(mean.inputs[1])):
        mean = mean.inputs[0]
    return without_casts(mean.inputs[0]) if mean.op in SUMS else None


def is_centred(value: Value) -> bool:
    return value.op == "Sub" and averaged(value.inputs[1]) is without_casts(value.inputs[0])


def factors_of_dot(value: Value) -> tuple[Value, ...]:
    """a and b, but for their scales and layouts, if the value holds sums of a * b."""
    product = multiple(value.inputs[0]).core if value.op in SUMS else value
    if product.op not in (("Mul",) if value.op in SUMS else CONTRACTIONS):
        return ()
    factors = product.inputs[:2] if product.op == "Gemm" else product.inputs
    return tuple(multiple(each).core for each in factors) if len(factors) == 2 else ()


def base_of_squares(value: Value) -> Value | None:
    """As `base_of_power`, and also for the product of a matrix with itself."""
    factors = factors_of_dot(value) if value.op in CONTRACTIONS else ()
    return value.inputs[0] if factors and factors[0] is factors[1] else base_of_power(value)


@memoized
def measured_by(value: Value) -> frozenset[Value]:
    """The tensors from whose lengths alone the value is made."""
    if base := (value.inputs[0] if value.op == "ReduceL2" else base_of_squares(value)):
        return measured_by(base) or frozenset([multiple(base).core])
    operands = data(value) if value.op in _KEEPING_LENGTH else ()
    parts = [measured_by(each) for each in operands if not is_scalar_setting(each)]
    return frozenset().union(*parts) if all(parts) else frozenset()


def in_two_passes(value: Value) -> Value | None:
    """a * mean(x^2) + b * m^2 = a * mean((x - m)^2) + (a + b) * m^2, for m = mean(x).

    A variance has b = -a, and in one pass it cancels even in float32: mean 1000 leaves no digit.
    """
    readings = sums(multiple(value)) if value.op in ADDITIONS else ()
    for constant, parts, opened in readings:
        for (a, squares), (b, square) in (parts, parts[::-1]) if len(parts) == 2 else ():
            if (variance := _variance(a, squares, b, square)) is not None:
                return in_shape_of(value, variance + constant, opened)
    return None


def _variance(a: float, squares: Multiple, b: float, square: Multiple) -> Value | None:
    total, root = squares.core, squared(square.core)
    if root is None or not (total.op in SUMS or total.op == "ReduceSumSquare"):
        return None
    mean, inner = multiple(root), multiple(total.inputs[0])
    x = squared(inner.core) if total.op in SUMS else total.inputs[0]
    if x is None or mean.core.op not in SUMS or (total.op in SUMS and inner.moves):
        return None
    axes = reduction_axes(total)
    if averaged(mean.core) is not without_casts(x) or reduction_axes(mean.core) != axes:
        return None
    if not _line_up(squares, square, mean):
        return None
    length = length_along(shape_of(x), axes) or 0  # a sum of unknown length is no known mean
    a *= (inner.scale if total.op in SUMS else 1) * (1 if total.op == "ReduceMean" else length)
    b *= (mean.scale * (1 if mean.core.op == "ReduceMean" else length)) ** 2
    if not abs(a + b) < abs(a) / 2:
        return None
    builder, x, keep = builder_of(x), lifted(without_casts(x)), keeps_dims(total)
    centred = x - builder.reduce("ReduceMean", x, axes)
    result = builder.reduce("ReduceMean", centred**2, axes, keep) * a
    if abs(a + b) > 1e-14 * abs(a):  # as when 1 / n was rounded
        result = result + builder.reduce("ReduceMean", x, axes, keep) ** 2 * (a + b)
    return squares.moved(result)


def _line_up(squares: Multiple, square: Multiple, mean: Multiple) -> bool:
    """Does each row's sum of squares meet that same row's mean?"""
    moves = (*squares.moves, *square.moves, *mean.moves)
    keeps_order = all(m.op in RESHAPING or shape_of(m) == shape_of(m.inputs[0]) for m in moves)
    first, second = (shape_of((*each.moves, each.core)[0]) for each in (squares, square))
    return keeps_order and first == second and all(m.op != "Transpose" for m in moves)


def is_plain_sum(value: Value) -> bool:
    """A contraction that only adds up: with ones, or of squares with squares."""
    factors = value.inputs[:2] if value.op in CONTRACTIONS else ()
    kinds = (uniform(f) is not None or base_of_power(multiple(f).core) for f in factors)
    return bool(factors) and all(kinds)
