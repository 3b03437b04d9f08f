"""Squares of differences that were multiplied out, so that their large terms cancel."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterable

from onnx_stable._analysis.idioms import data, squared
from onnx_stable._build.builder import builder_of, maximum, where
from onnx_stable._build.retyping import converted, widened
from onnx_stable._graph.constants import is_fixed, split_constant, uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT32, FLOAT64
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, CASTING, CONTRACTIONS, RESHAPING, SUMS
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.reading import follows_exponential
from onnx_stable.rewriters.half.moments import in_two_passes
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds, one_of
from onnx_stable.rewriters.special.lengths import summed_squares
from onnx_stable.rewriters.spellings import Multiple, multiple, sums

_LINEAR = RESHAPING | {*ADDITIONS, "Neg", "Transpose", "Expand", "Concat"}
_MOST_NODES = 32
_DEEPEST, _DEEPEST_WEIGHTED = 4, 6
_FLOAT64_NOISE = 1e-13
_Monomial = tuple[list[Value], list[Value]]


@finds("MeanVarianceNormalization")
def _standardisation(root: Value) -> Fix | None:
    def build() -> Value:
        builder = builder_of(root)
        x = builder.widened(root.inputs[0])
        axes = Axes.of(root.attribute("axes", (0, 2, 3)) or None, shape_of(x))
        for _ in range(2):  # the second takes out the first mean's rounding
            x = x - builder.reduce("ReduceMean", x, axes)
        deviation = builder.reduce("ReduceMean", x**2, axes) ** 0.5
        return x / (deviation + float(root.attribute("epsilon", 1e-9)))

    return Fix(build)


@Rule(
    "one-pass-variance",
    "mean(x^2) - mean(x)^2, MeanVarianceNormalization -> mean((x - mean(x))^2)",
    "no digit is left where the mean is 3000 deviations from 0, and a root of it can be NaN",
    fixes=Example("ReduceMean(x * x) - ReduceMean(x) ** 2", x=[1000.1, 1001, 1002.3, 1000.7]),
    leaves="ReduceMean(x * x) - ReduceMean(Abs(x)) ** 2",
    finders=(_standardisation,),
    default=False,
    stays_finite=True,
)
@finds(*ADDITIONS)
def one_pass_variance(root: Value) -> Fix | None:
    if root.dtype != FLOAT32 or (variance := in_two_passes(root)) is None:
        return None
    parts = [part.core for reading in sums(multiple(root)) for _, part in reading.parts]
    return Fix(lambda: variance, one_of(*parts, *(x for each in parts for x in each.inputs)))


def _is_linear(value: Value) -> bool:
    if value.op in ("Mul", "Div"):
        split = split_constant(value)
        return split is not None and (value.op == "Mul" or split[1] is value.inputs[0])
    return value.op in _LINEAR


def _squares_in(value: Value) -> Value | None:
    """The norm of a squared norm, or the sum of squares itself."""
    is_squared_norm = value.op in ("Mul", "Pow") and value.inputs[0].op == "ReduceL2"
    if is_squared_norm and (value.inputs[1] is value.inputs[0] or uniform(value.inputs[1]) == 2):
        return value.inputs[0]
    return value if value.op in ("ReduceSum", "ReduceSumSquare") and summed_squares(value) else None


@memoized
def _expanded_distance(root: Value) -> tuple[Value, ...]:
    """The values from a and b up to the root, if it is made of |a|^2, |b|^2 and a @ b."""
    found, bases = [root], set()
    products: list[Value] = []
    inside: list[Value] = []
    for value in found:
        if total := _squares_in(value):
            bases.add(multiple(summed_squares(total) or total).core)
            inside += [value, total, *total.inputs[: total.op == "ReduceSum"]]
        elif len(found) < _MOST_NODES and (_is_linear(value) or value.op in CONTRACTIONS):
            is_product = value.op in CONTRACTIONS
            if is_product and products:
                continue  # it made an operand
            inside.append(value)
            products += [value] * is_product
            found += [each for each in data(value) if each not in found]
    if not products or len(products[0].inputs) < 2:
        return ()
    sides = [multiple(each).core for each in products[0].inputs[:2]]
    blocks = [side.inputs if side.op == "Concat" else [side] for side in sides]
    is_distance = all(bases & {multiple(each).core for each in block} for block in blocks)
    return tuple(each for each in inside if each not in bases) if is_distance else ()


def _in_float64(value: Value, inside: tuple[Value, ...]) -> Value:
    return widened(value, inside.__contains__, _as_float64)


def _as_float64(value: Value) -> Value:
    return converted(value, FLOAT64)


@finds("Sqrt", "Pow")
def _root_of_distance(root: Value) -> Fix | None:
    is_root = root.op == "Sqrt" or uniform(root.inputs[1]) == 0.5
    if root.dtype not in (FLOAT32, FLOAT64) or not is_root:
        return None
    if not (inside := _expanded_distance(root.inputs[0])):
        return None

    def build() -> Value:
        square, builder = _in_float64(root.inputs[0], inside), builder_of(root)
        totals = [_in_float64(each, inside) for each in inside if _squares_in(each)]
        peaks = (builder.reduce("ReduceMax", each, Axes(), False) for each in totals)
        noise = functools.reduce(operator.add, peaks) * _FLOAT64_NOISE
        return where(square > -noise, maximum(square, 0), square) ** 0.5

    return Fix(build, one_of(*inside))


@Rule(
    "distance-by-matmul",
    "|a|^2 + |b|^2 - 2 a @ b, and its root -> in float64, which holds no m x n x k tensor",
    "no digit is left for points 3000 times closer together than to 0, and the root is NaN",
    fixes=Example(
        "ReduceSum(a * a, [1]) - 2 * a @ Transpose(b) + ReduceSum(b * b, [1], keepdims=0)",
        a=[[1000.1, 999.3], [1, 2]],
        b=[[1000.3, 999.2], [0, 1]],
    ),
    leaves="ReduceSum(a * a, [1]) - 2 * a @ Transpose(b)",
    finders=(_root_of_distance,),
    default=False,
    stays_finite=True,
)
@finds(*ADDITIONS, "MatMul", "Gemm")
def distance_by_matmul(root: Value) -> Fix | None:
    if root.dtype != FLOAT32 or not (inside := _expanded_distance(root)):
        return None
    return Fix(lambda: _in_float64(root, inside), one_of(*inside))


def _monomial(value: Value) -> _Monomial:
    """The tensors that are multiplied in it, through sums and means, and the values on the way."""
    whole = multiple(value)
    core = whole.core
    is_square = core.op == "ReduceSumSquare" or squared(core)
    if core.op not in SUMS | {"Mul"} and not is_square:
        return [core], [*whole.passed]
    operands = [core.inputs[0]] * 2 if is_square else data(core)
    parts = [_monomial(each) if _depth(each) < _DEEPEST else ([each], []) for each in operands]
    inside = [each for _, passed in parts for each in passed]
    return [x for factors, _ in parts for x in factors], [*whole.passed, core, *inside]


@memoized
def _depth(value: Value) -> int:
    core = multiple(value).core
    is_opened = core.op in SUMS | {"Mul", "Pow", "ReduceSumSquare"}
    return 1 + max(map(_depth, data(core))) if is_opened else 0


def _values_in(parts: Iterable[tuple[float, Multiple]], terms: list[_Monomial]) -> list[Value]:
    passed = [each for _, part in parts for each in part.passed]
    return passed + [each for _, values in terms for each in values]


def _weighted_monomial(value: Value, depth: int = _DEEPEST_WEIGHTED) -> _Monomial:
    """Also through a total that divides it, and a Softmax: weights must still add up to 1."""
    whole = multiple(value)
    core, passed = whole.core, [*whole.passed]
    operands = [core.inputs[0]] * 2 if squared(core) else list(data(core))
    if core.op == "Div" and depth and multiple(core.inputs[1]).core.op in SUMS:
        passed += _weighted_monomial(operands.pop(), 1)[1]
    elif not depth or not (core.op in SUMS | {"Mul"} or squared(core)):
        return [core], passed + [core] * (core.op == "Softmax")
    parts = [_weighted_monomial(each, depth - 1) for each in operands]
    inside = [each for _, values in parts for each in values]
    return [x for factors, _ in parts for x in factors], [*passed, core, *inside]


@finds(*ADDITIONS)
def _weighted_variance(root: Value) -> Fix | None:
    """sum(w a b) - sum(w a) sum(w b), as in attentive or masked pooling."""
    for _, parts, opened in sums(multiple(root)) if root.dtype == FLOAT32 else ():
        if len(parts) != 2 or parts[0][0] * parts[1][0] > 0:
            continue
        terms = [_weighted_monomial(part.core) for _, part in parts]
        once, twice = sorted((Counter(factors) for factors, _ in terms), key=Counter.total)
        weights = twice - once
        measured = once - weights
        if not weights or once - twice or measured.total() < 2 or not weights <= once:
            continue
        if all(each.op not in SUMS for each in terms[0][1]) or any(map(is_fixed, measured)):
            continue
        inside = tuple(
            each for each in (*opened, *_values_in(parts, terms)) if each.op not in CASTING
        )
        return Fix(functools.partial(_in_float64, root, inside), one_of(*inside))
    return None


@Rule(
    "expanded-product",
    "mean(a * b) - mean(a) * mean(b), also weighted, a^2 - 2ab + b^2, a^2 - b^2 -> in float64",
    "no digit is left where a and b are 3000 times closer to each other, or their means, than to 0",
    fixes=Example(
        "ReduceMean(a * b) - ReduceMean(a) * ReduceMean(b)",
        a=[1000.1, 999.3, 1001.2],
        b=[2000.3, 1999.2, 2000.9],
    ),
    leaves="ReduceMean(a * b) - ReduceMean(a)",
    finders=(_weighted_variance,),
    default=False,
    stays_finite=True,
)
@finds(*ADDITIONS)
def expanded_product(root: Value) -> Fix | None:
    for _, parts, opened in sums(multiple(root)) if root.dtype == FLOAT32 else ():
        if len({weight > 0 for weight, _ in parts}) < 2:
            continue
        terms = [_monomial(part.core) for _, part in parts]
        bases = {x for factors, _ in terms for x in factors}
        if len(bases) > 2 or any(len(factors) != 2 for factors, _ in terms):
            continue
        if any(is_fixed(x) or x.dtype != FLOAT32 or follows_exponential(x) for x in bases):
            return None
        # In (a + b)^2 - a^2, the rounding of a + b would be as large as what is gained.
        summed = [each for x in bases for each in sums(multiple(x))[-1].opened]
        inside = (*opened, *_values_in(parts, terms), *summed)
        return Fix(functools.partial(_in_float64, root, inside), one_of(*inside))
    return None


RULES = (one_pass_variance, distance_by_matmul, expanded_product)
