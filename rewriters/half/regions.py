"""Half-precision regions whose squares overflow though their result fits.

Each pattern is a value that fits again. Its fix computes all from the squares on in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import data, is_scalar_setting, without_casts
from onnx_stable._analysis.safeguards import is_safeguarded, readers_of
from onnx_stable._build.retyping import lifted, recomputed, unrounded, widened
from onnx_stable._graph.constants import is_fixed, split_constant, uniform
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32, HALVES
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import (
    ADDITIONS,
    ARITHMETIC,
    CASTING,
    CONTRACTIONS,
    POINTWISE,
    SELECTING,
    SUMS,
    VIEWS,
)
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.half import moments
from onnx_stable.rewriters.half.large_results import Source, carried
from onnx_stable.rewriters.half.overflow import ENDS, region_before
from onnx_stable.rewriters.patterns import After, Call, Pattern, Variable, When, X, Y
from onnx_stable.rewriters.rule import Example, Finder, Fix, Rule
from onnx_stable.rewriters.spellings import multiple

_LARGEST_SAFE_BASE = 4.0  # sums of squares of such numbers are far from overflow
_NEARBY = 8
_POWERS = ("Mul", "Pow", "ReduceSumSquare", *sorted(CONTRACTIONS))
_KEEPING_SIZE = ARITHMETIC | SELECTING | {"Pad"}
_TOTALS = SUMS | {"ReduceSumSquare", "AveragePool", "GlobalAveragePool"}


def _is_half(value: Value) -> bool:
    return value.dtype in HALVES


def _may_be_large(square: Value) -> bool:
    base = moments.base_of_squares(square)
    return base is not None and facts(base).size > _LARGEST_SAFE_BASE


def _is_large_square(value: Value) -> bool:
    return _is_half(value) and _may_be_large(value)


def _is_wide_square(value: Value) -> bool:
    return value.dtype == FLOAT32 and _may_be_large(value)


def _summands(value: Value) -> tuple[Value, ...]:
    """The operands whose size a polynomial or a sum inherits."""
    if value.op in ("Mul", "Div") and (is_safeguarded(value) or _NORMALISED.match(value)):
        return ()
    is_power = value.op == "Pow" and (uniform(value.inputs[1]) or 0) >= 1
    is_total = value.op in _TOTALS or moments.is_plain_sum(value)
    return data(value) if is_power or is_total or value.op in _KEEPING_SIZE else ()


def _wide_summands(value: Value) -> tuple[Value, ...]:
    """A float32 sum of squares, up to its epsilon. Another tensor would make it something else."""
    tensors = tuple(each for each in _summands(value) if not is_scalar_setting(each))
    computed = [each for each in tensors if not is_fixed(each)]
    return tensors if all(map(_WIDE_SQUARES.holds, computed)) else ()


def _guarded(value: Value) -> tuple[Value, ...]:
    """What an epsilon, a clamp or a power is applied to, or two norms that are combined."""
    tensors = tuple(each for each in data(value) if not is_scalar_setting(each))
    is_guard = value.op in ARITHMETIC or value.op in ("Pow", "Sqrt", "Reciprocal")
    return tensors if is_guard and all(map(_NORM.holds, tensors)) else ()


def _gated(value: Value) -> tuple[Value, ...]:
    """What follows a tanh, up to a residual sum or the squares of a norm."""
    if value.op == "Mul" or value.op == "Pow":
        return () if _is_large_square(value) else data(value)
    tensors = tuple(each for each in data(value) if uniform(each) is None)
    return tensors if value.op in ARITHMETIC and all(map(_GELU.holds, tensors)) else ()


def _averages(value: Value) -> bool:
    """A variance fits more often than its squares do."""
    if value.op in ("Mul", "Div"):
        totals = [without_casts(each) for each in data(value)]
        return any(each.op in ("ReduceSum", "ReduceSumSquare") for each in totals) or (
            any(map(is_fixed, totals))
            and abs(multiple(value).scale) <= 1
            and any(each.op in CONTRACTIONS for each in totals)
        )
    return value.op == "ReduceMean"


def _is_average_of_squares(value: Value) -> bool:
    return _averages(value) and any(map(_SQUARES.holds, data(value)))


def _roots_of(squares: Pattern) -> Pattern:
    return squares**0.5 | squares**-0.5 | squares**-1


def _ends_of(squares: Pattern) -> Pattern:
    return X / squares | Call("Log", squares)


_SQUARES = After(Variable(_is_large_square, *_POWERS), _summands)
# These are safe until they are cast down.
_WIDE_SQUARES = After(Variable(_is_wide_square, *_POWERS), _wide_summands)
_VARIANCE = After(Variable(_is_average_of_squares, "ReduceMean"), _summands, *ARITHMETIC)
_ROOTS = _roots_of(_SQUARES) | When(_roots_of(_WIDE_SQUARES), _is_half)
_NORM = After(_ROOTS, _guarded, *ARITHMETIC)
_NORMALISED = X * _NORM | X / _NORM | _ends_of(_SQUARES) | When(_ends_of(_WIDE_SQUARES), _is_half)
_GELU = After(Call("Tanh", _SQUARES), _gated, "Pow", *ARITHMETIC)

# Flax and Keras fold the weight into the inverse norm, and take the mean off afterwards.
_GAIN = Variable(lambda value: _NORM.holds(value) or _is_weighted_norm(value))
_MEAN = Variable(lambda value: moments.averaged(value) is not None)
_CENTRED = Variable(moments.is_centred)
_SHIFTED = X * _GAIN - _MEAN * _GAIN
_STANDARDISED = _CENTRED * _GAIN | _SHIFTED + Y | _SHIFTED


def _is_weighted_norm(value: Value) -> bool:
    return value.op in ("Mul", "Div") and any(map(_NORM.holds, value.inputs))


def _in_region(value: Value) -> bool:
    return value.dtype in (*HALVES, FLOAT32) and any(
        region.holds(value) for region in (_SQUARES, _WIDE_SQUARES, _NORM, _GELU)
    )


@memoized
def _wide(value: Value) -> Value:
    """The value in float32, recomputed from the region's edge."""
    return moments.in_two_passes(value) or recomputed(value, _wide_operand)


def _wide_operand(value: Value) -> Value:
    if _in_region(value):
        return _wide(value)
    if value.op in CASTING and value.dtype == FLOAT32 and _is_half(value.inputs[0]):
        return _wide_operand(value.inputs[0])
    # In x * x - x * y, the two cancel only if both are rounded or neither is.
    if value.op == "Mul" and _is_half(value) and _meets_squares(value):
        return recomputed(value, _wide_factor)
    if value.op == "Mul" and _is_half(value) and split_constant(value):
        return recomputed(value, lifted)
    # In tanh(n) * x / n, the product underflows where the quotient does not.
    if value.op == "Mul" and _is_half(value) and _has_a_norm(value):
        return lifted(unrounded(value))
    # x - mean(x) overflows and cancels too, so it joins the region.
    if _is_half(value) and moments.is_centred(value):
        return lifted(value.inputs[0]) - _wide_mean(value.inputs[1])
    if value.op in VIEWS and _is_half(value) and moments.is_centred(multiple(value).core):
        return recomputed(value, _wide_operand)
    return lifted(value)


def _has_a_norm(product: Value) -> bool:
    """As a factor, perhaps under a function. What has been divided by one does not count."""

    def operands(value: Value) -> tuple[Value, ...]:
        return data(value) if value.op in POINTWISE and not _NORMALISED.match(value) else ()

    return any(map(_NORM.holds, walk([product], operands, _NEARBY)))


def _meets_squares(product: Value) -> bool:
    return any(
        any(map(_SQUARES.holds, each.inputs))
        if each.op in ADDITIONS
        else each.op == "Mul" and split_constant(each) and _meets_squares(each)
        for each in readers_of(product)
    )


def _wide_factor(value: Value) -> Value:
    return recomputed(value, _wide_operand) if value.op == "Transpose" else _wide_operand(value)


def _wide_mean(mean: Value) -> Value:
    if mean.op in SUMS:
        return recomputed(mean, lambda x: lifted(without_casts(x)))
    return recomputed(mean, lambda each: (_wide_mean if each is mean.inputs[0] else lifted)(each))


def _with_more(
    root: Value, more: Container[Value], given: Callable[[Value], Value] = _wide_operand
) -> Fix:
    """The fix of a region that has these values too."""

    def is_added(value: Value) -> bool:
        return value in more and not _in_region(value)

    def edge(value: Value) -> Value:
        return _wide(value) if _in_region(value) else given(value)

    return Fix(
        lambda: widened(root, is_added, edge),
        lambda v: v in more or _in_region(v),
        remark=" in float32",
    )


def _standardised(root: Value) -> Fix | None:
    found = _STANDARDISED.match(root) if _is_half(root) and multiple(root).core is root else None
    if found is None:
        return None
    parts = (found.bound[each].core for each in (_GAIN, _MEAN) if each in found.bound)
    return _with_more(root, {*found.inside, *parts})


def _quotient(root: Value) -> Fix | None:
    """Of more than squares: a cosine, a weighted mean, an overlap, linear attention."""
    region = region_before(root) if root.dtype == FLOAT16 else []
    # A power such as the 0.75 of a local response norm ends none of the patterns.
    if all(map(_in_region, region if root.op == "Pow" else region[1:])):
        return None
    return _with_more(root, set(region), lambda value: lifted(unrounded(value)))


def _widening(*ends: Pattern) -> Finder:
    def find(root: Value) -> Fix | None:
        if root.dtype not in (*HALVES, FLOAT32):
            return None
        # A multiple or a view of a normalised value is outside: it fits, and may be a MatMul's.
        is_end = any(
            (isinstance(end, After) or multiple(root).core is root) and end.match(root)
            for end in ends
        )
        is_end = is_end or (_VARIANCE in ends and _is_average_of_squares(root))
        return Fix(lambda: _wide(root), _in_region, remark=" in float32") if is_end else None

    roots = (*VIEWS, *{op: None for end in ends for op in end.roots})
    return Finder(find, roots, frozenset(HALVES))


_NORMS = (
    Finder(_standardised, (*ADDITIONS, "Mul"), frozenset(HALVES)),
    Finder(_quotient, ENDS, frozenset([FLOAT16])),
    _widening(_NORMALISED, _NORM, _VARIANCE),
)


def _source_at(root: Value) -> Source | None:
    for finder in _NORMS:
        if root.op in finder.roots and isinstance(fix := finder.find(root), Fix):
            is_quotient = finder.find is _quotient and root.op != "Sqrt"
            is_over_squares = root.op == "Div" and _SQUARES.holds(root.inputs[1])
            return Source(fix, _SQUARES.holds(root) or is_quotient or is_over_squares)
    return None


RULES = (
    Rule(
        "half-norm",
        "half-precision squares, products and sums, up to their root or quotient -> in float32",
        "float16 squares are inf from abs(x) = 256, and sums sooner, which zeroes a norm or a mean",
        fixes=Example("x / Sqrt(ReduceMean(x * x) + 1e-5)", "float16", x=[300, -20]),
        leaves="x / Sqrt(ReduceMean(Tanh(x) ** 2) + 1e-5)",
        finders=(*_NORMS, carried(_source_at)),
    ),
    Rule(
        "half-gelu",
        "the cubic in tanh-GELU and in its gradient, in half precision -> in float32",
        "the float16 cube is inf from abs(x) = 40.3, and the gradient NaN from 256",
        fixes=Example("1 + (1 - Tanh(x + 0.04 * x**3) ** 2) * (x * x)", "float16", x=[300]),
        leaves="x * Tanh(x)",
        finders=(_widening(_GELU),),
    ),
)
