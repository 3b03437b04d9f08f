"""The range and the sign that a value is known to have."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from onnx_stable._analysis.idioms import (
    clip_limits,
    extreme_of,
    is_at_least,
    passes_on_nan,
    squared,
)
from onnx_stable._graph.constants import stored, stored_size, uniform
from onnx_stable._graph.dims import Axes, Shape
from onnx_stable._graph.dtypes import BOOL, FLOATS
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, OPS, SELECTING
from onnx_stable._graph.shapes import reduction_axes, shape_of
from onnx_stable._graph.values import Address, Value

INF = math.inf
ASSUMED_LENGTH = 2**15  # of a sum whose length the model leaves open; only guesses use it
_LARGEST_SCANNED = 1024  # elements: a range is not worth reading weights for
_ABOUT_ZERO = 1e-30  # a shift is recognised loosely, so no sign may be concluded from it


class Facts(NamedTuple):
    """Every element that is not NaN lies between these, up to rounding. Signs are exact."""

    low: float = -INF
    high: float = INF

    @property
    def is_nonnegative(self) -> bool:
        return self.low >= 0

    @property
    def is_fraction(self) -> bool:
        return self.low >= 0 and self.high <= 1

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def plus(self, other: Facts) -> Facts:
        low, high = self.low + other.low, self.high + other.high
        return ANYTHING if math.isnan(low) or math.isnan(high) else Facts(low, high)

    def times(self, other: Facts) -> Facts:
        corners = [x * y if x and y else 0 for x in self for y in other]
        return Facts(min(corners), max(corners))

    def scaled(self, factor: float) -> Facts:
        return self.times(Facts(factor, factor))

    def magnitude(self) -> Facts:
        return Facts(max(self.low, -self.high, 0), self.size)

    def reciprocal(self) -> Facts:
        if self.low > 0 or self.high < 0:
            return Facts(1 / self.high, 1 / self.low)
        return Facts(0, INF) if self.low == 0 else ANYTHING

    def rising(self, function: Callable[[float], float]) -> Facts:
        return Facts(function(self.low), function(self.high))


ANYTHING, NONNEGATIVE, FRACTION = Facts(), Facts(0, INF), Facts(0, 1)

_FIXED = {name: Facts(*op.range) for name, op in OPS.items() if op.range}
# Roots and logarithms of negative numbers are NaN, of which nothing is claimed.
_OF_ONE: dict[str, Callable[[Facts], Facts]] = {
    "Abs": Facts.magnitude,
    "Exp": lambda x: x.rising(lambda end: math.exp(end) if end < 709 else INF),
    "Log": lambda x: x.rising(lambda end: math.log(end) if end > 0 else -INF),
    "Neg": lambda x: Facts(-x.high, -x.low),
    "Reciprocal": Facts.reciprocal,
    "ReduceMax": lambda x: Facts(-INF, x.high),  # of no elements, it is -inf
    "ReduceMean": lambda x: x,
    "ReduceMin": lambda x: Facts(x.low, INF),
    "ReduceProd": lambda x: Facts(0, 1 if x.high <= 1 else INF) if x.low >= 0 else ANYTHING,
    "Relu": lambda x: x.rising(lambda end: max(end, 0)),
    "Sqrt": lambda x: x.rising(lambda end: math.sqrt(max(end, 0))),
    "Trilu": lambda x: Facts(min(x.low, 0), max(x.high, 0)),
}
_OF_TWO: dict[str, Callable[[Facts, Facts], Facts]] = {
    "Add": Facts.plus,
    "Div": lambda a, b: a.times(b.reciprocal()),
    "Mul": Facts.times,
    "Sub": lambda a, b: a.plus(Facts(-b.high, -b.low)),
}


@memoized
def facts(value: Value) -> Facts:
    op, inputs = value.op, value.inputs
    if value.dtype == BOOL:
        return FRACTION
    if op in _FIXED:
        return _FIXED[op]
    if value.tensor is not None or op == "ConstantOfShape":
        return _of_constant(value)
    if value.dtype not in FLOATS:  # integers wrap around
        return ANYTHING
    if op in SELECTING or op in CASTING or op == "Identity":
        return facts(inputs[0])
    if op in _OF_ONE:
        return _OF_ONE[op](facts(inputs[0]))
    if base := squared(value):
        return facts(base).magnitude().rising(lambda end: end * end)
    if op == "Pow" and ((uniform(inputs[1]) or 1) % 2 != 1 or facts(inputs[0]).low > 0):
        return NONNEGATIVE
    if op == "Sub" and is_at_least(inputs[1], inputs[0]):
        return Facts(-INF, _ABOUT_ZERO)
    if op in _OF_TWO:
        return _OF_TWO[op](facts(inputs[0]), facts(inputs[1]))
    if passes_on_nan(value):
        return facts(inputs[1])
    if op in ("Max", "Min", "Where", "Concat"):
        op, arms = extreme_of(value) or (op, inputs[1:] if op == "Where" else inputs)
        lows, highs = zip(*map(facts, arms), strict=True)
        return Facts((max if op == "Max" else min)(lows), (min if op == "Min" else max)(highs))
    if op == "Clip":
        x, floor, ceiling = (
            facts(each) if isinstance(each, Value) else (each, each)
            for each in (inputs[0], *clip_limits(value))
        )
        return Facts(*(min(max(x[end], floor[end]), ceiling[end]) for end in (0, 1)))
    if op in ("ReduceSum", "CumSum"):
        axes = reduction_axes(value) if op == "ReduceSum" else Axes()
        return facts(inputs[0]).times(Facts(0, length_along(shape_of(inputs[0]), axes) or INF))
    return ANYTHING


def _of_constant(value: Value) -> Facts:
    if value.op == "ConstantOfShape":
        number = uniform(value)
        return ANYTHING if number is None or math.isnan(number) else Facts(number, number)
    return scanned(value) if stored_size(value) <= _LARGEST_SCANNED else ANYTHING


@memoized
def scanned(value: Value) -> Facts:
    """As `facts`, at the cost of reading a weight."""
    if value.tensor is None:
        return facts(value)
    array = stored(value)
    if array is None or not array.size:
        return ANYTHING
    with np.errstate(invalid="ignore"):
        low, high = float(array.min()), float(array.max())
    return ANYTHING if math.isnan(low) else Facts(low, high)


def assuming(whole: Graph, bounds: Mapping[str, tuple[float, float]]) -> dict[Address, Facts]:
    """What follows for other values if these, of the main graph, lie in these ranges."""
    found: dict[Address, Facts] = {}
    graph = Graph(whole.model, whole.read_tensor)  # its facts hold only within the ranges
    for value in graph.values.values():
        if value.scope is graph.main and value.name in bounds:
            graph.memo.assume(facts, value, Facts(*bounds[value.name]))
        elif not any(operand.address in found for operand in value.operands):
            continue
        elif value.op in ("MatMul", "Gemm"):  # only here is it worth reading the weights
            graph.memo.assume(facts, value, _of_linear_layer(value))
        if facts(value) != ANYTHING:
            found[value.address] = facts(value)
    return found


def _of_linear_layer(value: Value) -> Facts:
    x, weights, *bias = (each for each in value.inputs if each.name)
    matrix = stored(weights)
    if matrix is None or matrix.ndim != 2 or not np.isfinite(matrix).all():
        return ANYTHING
    sums = np.abs(matrix).sum(int(value.attribute("transB", 0)), dtype=np.float64)
    gain = float(sums.max(initial=0)) * value.attribute("alpha", 1.0)
    product = facts(x).times(Facts(-gain, gain))
    return product.plus(facts(bias[0]).scaled(value.attribute("beta", 1.0))) if bias else product


def length_along(shape: Shape, axes: Axes) -> int | None:
    """How many elements a reduction takes in, if the model fixes that."""
    if not isinstance(shape, tuple) or axes.given is not None or axes.onward_from is not None:
        return None
    listed = range(len(shape)) if axes.listed is None else axes.listed
    sizes = [shape[axis] if -len(shape) <= axis < len(shape) else None for axis in listed]
    known = [size for size in sizes if isinstance(size, int)]
    return math.prod(known) if len(known) == len(sizes) else None
