"""Matrix products of scaled values, and the gradient of log(exp(A) @ exp(B)).

Shifting rows and columns and calling MatMul fails when their maxima are opposed, as in [60, -60]
against [-60, 60]. That shows as a tiny product, and only then are all m x k x n terms formed.
"""

from __future__ import annotations

import math

from onnx_stable._analysis.facts import length_along
from onnx_stable._build.builder import (
    builder_of,
    exp,
    maximum,
    minimum,
    saturated,
    where,
)
from onnx_stable._build.forms import exponents, scaled
from onnx_stable._build.forms.elementwise import rounding_of_sum
from onnx_stable._build.forms.running import (
    FEW_TERMS,
    Partial,
    any_not,
    is_trusted,
    named,
    quick_if,
    shaped_like,
)
from onnx_stable._build.forms.scaled import Scaled
from onnx_stable._build.fused import fused
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.formats import largest
from onnx_stable._graph.memo import Unsupported, memoized
from onnx_stable._graph.shapes import assume_shape, rank_of, shape_of
from onnx_stable._graph.values import Value

_THIN = 64  # with m, k or n up to this, all the terms take that many times the naive memory
_LARGEST_SUMMED_G = 1e30  # beyond it, partial sums could overflow where the whole sum fits


def _skips_quick_way(a: Value, b: Value) -> bool:
    def has_size_up_to(limit: int, *matrices: Value) -> bool:
        shapes = [shape[-2:] for shape in map(shape_of, matrices) if isinstance(shape, tuple)]
        return any(isinstance(size, int) and size <= limit for shape in shapes for size in shape)

    if builder_of(a).target.control_flow:
        return has_size_up_to(FEW_TERMS, b)
    if not has_size_up_to(_THIN, a, b):
        raise Unsupported(
            "without an If, which --no-control-flow forbids, it would hold all m x k x n terms, "
            f"and none of the three is known to be {_THIN} or less"
        )
    return True


def _reduced(op: str, x: Value, axis: int, keep: bool = True) -> Value:
    return builder_of(x).reduce(op, x, Axes((axis,)), keep)


def _lined_up(a: Value, b: Value) -> tuple[Value, Value]:
    """So that they broadcast to m x k x n."""
    return builder_of(a).unsqueeze(a, (-1,)), builder_of(b).unsqueeze(b, (-3,))


def _shift(x: Scaled, axis: int) -> Value:
    return scaled.shift_for(_reduced("ReduceMax", scaled.level(x), axis), ordinary=0)


def _lowest(x: Scaled, axis: int) -> Value:
    """The level, once shifted, of the smallest entry that is not 0."""
    level = scaled.level(x)
    present = saturated(level) + (saturated(level) - level)  # -inf turns into inf
    return _reduced("ReduceMin", present, axis) - _shift(x, axis)


def _exact(a: Scaled, b: Scaled) -> Scaled:
    swap = builder_of(a.any_part).swap_last_axes

    def turned(x: Scaled) -> Partial:
        if x.mantissa and x.scale:
            return Partial(*map(swap, Partial.of(x)))
        # Turned first, or onnxruntime moves the Transpose on, past the product that needs it.
        return Partial.of(
            Scaled(x.mantissa and swap(x.mantissa), x.scale and swap(x.scale), x.tame)
        )

    def product(left: Partial, right: Partial) -> Partial:
        mantissas, levels = (_lined_up(*pair) for pair in zip(left, right, strict=True))
        terms = mantissas[0] * mantissas[1]
        # A huge scale has no room for the size of its weight, which then stays in the term.
        is_large = (a.mantissa and a.scale) or (b.mantissa and b.scale)
        terms = scaled.without_overflow(terms) if is_large else terms
        return Partial(terms, levels[0] + levels[1]).summed(-2)

    left, right = Partial.of(a), Partial.of(b)
    # A runtime broadcasts row by row, so the rows had better be long.
    if _is_short(right.level, -1) and rank_of(left.level) and not _is_short(left.level, -2):
        return Partial(*map(swap, product(turned(b), turned(a)))).as_scaled()
    return product(left, right).as_scaled()


def _is_short(matrix: Value, axis: int) -> bool:
    return (length_along(shape_of(matrix), Axes((axis,))) or math.inf) <= FEW_TERMS


def expectation(a: Scaled, logits: Value, shares: Value, values: Value) -> Scaled:
    """shares @ values, where `a` and `shares` are the logits' softmax, which needs no shift."""
    builder, b, size = builder_of(values), Scaled(values, None), abs(values)
    if _skips_quick_way(shares, values):
        return named("MatMulExp", _exact(a, b), a, b)
    product, peak = builder.op("MatMul", shares, values), _reduced("ReduceMax", size, -2)
    # As in `matmul`, a sum of 0 is exact if no term is small, or if its column holds only zeros.
    present = size + (1 - builder.one_where(size > 0, size.dtype))
    least = minimum(_reduced("ReduceMin", present, -2), 1)
    floor = exp(minimum(_lowest(Scaled(None, logits), -1), 0)) * least
    trusted = is_trusted(abs(product) / maximum(peak, 1) + (floor + (1 - builder.op("Sign", peak))))
    result = quick_if(trusted, Scaled(product, None), _exact(a, b), tame=False)
    return named("MatMulExp", result, a, b)


def matmul(a: Scaled, b: Scaled, *, signed: bool) -> Scaled:
    """The product of operands of rank 2 or more, right on all inputs."""
    builder, exact = builder_of(a.any_part), _exact(a, b)
    if _skips_quick_way(scaled.level(a), scaled.level(b)):
        return named("MatMulExp", exact, a, b)
    left, right = scaled.multiply_out(a, _shift(a, -1)), scaled.multiply_out(b, _shift(b, -2))
    product = builder.op("MatMul", left, right)
    size = builder.op("MatMul", abs(left), abs(right)) if signed else product
    # If even the smallest term is large enough, a sum of 0 is exact.
    trusted = is_trusted(size + exp(_lowest(a, -1) + _lowest(b, -2)))
    quick = Scaled(product, _shift(a, -1) + _shift(b, -2))
    return named("MatMulExp", quick_if(trusted, quick, exact), a, b)


def unless_cancelled(product: Scaled, a: Scaled, b: Scaled, is_masked: bool) -> Scaled:
    """NaN where an operand is vast and the product is not. The naive graph has inf * 0 there."""
    peak = maximum(maximum(_shift(a, -1), _shift(b, -2)), 0)
    scale = exponents.unless_cancelled(product.scale_or_zero(), [peak], is_masked)
    return Scaled(product.mantissa, scale, product.tame)


def _log_matmul_exp(a: Value, b: Value) -> Value:
    return scaled.logarithm(matmul(Scaled(None, a), Scaled(None, b), signed=False), signed=False)


def log_matmul_exp(a: Value, b: Value) -> Value:
    shape = shape_of(builder_of(a).op("MatMul", a, b))
    return fused("LogMatMulExp", _log_matmul_exp, a, b, shapes=[shape])[0]


def _log_softmax_matmul(x: Value, weights: Value) -> Value:
    parts, shares = scaled.shares(x, Axes((-1,)))
    return scaled.logarithm(expectation(parts, x, shares, weights), signed=True)


def log_softmax_matmul(x: Value, weights: Value) -> Value:
    """log(softmax(x) @ weights)"""
    shape = shape_of(builder_of(x).op("MatMul", x, weights))
    return fused("LogSoftmaxMatMul", _log_softmax_matmul, x, weights, shapes=[shape])[0]


def log_matmul_exp_grad(g: Value, a: Value, b: Value) -> list[Value]:
    """The gradients for both operands, when neither is broadcast along the batch."""
    return fused("LogMatMulExpGrad", _gradients, g, a, b, shapes=[shape_of(a), shape_of(b)])


@memoized
def _gradients(g: Value, a: Value, b: Value) -> tuple[Value, ...]:
    """Each entry of g is shared out among that entry's terms."""
    builder, swap = builder_of(g), builder_of(g).swap_last_axes
    results = _term_by_term(g, a, b)
    if not _skips_quick_way(a, b):
        left, right = (exp(x - _shift(Scaled(None, x), axis)) for x, axis in ((a, -1), (b, -2)))
        product = builder.op("MatMul", left, right)
        ratio = g / product  # its shifts cancel against those of left and right
        quick = [
            left * builder.op("MatMul", ratio, swap(right)),
            right * builder.op("MatMul", swap(left), ratio),
        ]
        # A large g could lift a factor that has underflowed.
        trusted = [is_trusted(product / (1 + abs(g)), depth=1 / 2)]
        trusted += [abs(each) < largest(g.dtype) for each in (product, *quick)]
        results = builder.branch(any_not(g.dtype, *trusted), results, quick, outer=quick)
        results = [*map(shaped_like, results, quick)]
    return tuple(assume_shape(new, shape_of(x)) for new, x in zip(results, (a, b), strict=True))


def _term_by_term(g: Value, a: Value, b: Value) -> list[Value]:
    """Exact in a + b, so that a mask of -1e30 in a does not swallow b."""
    builder = builder_of(g)
    halves = _lined_up(a * 0.5, b * 0.5)  # their sum cannot overflow

    def below_peak(x: Value) -> Value:
        return x - saturated(_reduced("ReduceMax", x, -2))

    offset = below_peak((below_peak(halves[0] + halves[1]) + rounding_of_sum(*halves)) * 2)
    total = _reduced("ReduceSum", exp(offset), -2, keep=False)
    is_huge = builder.reduce("ReduceMax", abs(g), Axes(), False) > _LARGEST_SUMMED_G
    unit = where(is_huge, builder.constant(2.0**24, g.dtype), 1)
    weight = where(abs(g) > 0, g / unit / total, g)  # a zero passes nothing back, even from -inf
    shares = scaled.multiply_out(Scaled(builder.unsqueeze(weight, (-2,)), offset))
    return [_reduced("ReduceSum", shares, axis, keep=False) * unit for axis in (-1, -3)]
