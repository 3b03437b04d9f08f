"""Squares, products and sums that can overflow float16 on their way to a quotient or a root.

It goes by ranges alone, whatever the type, so that `half` can ask before it narrows a model.
"""

from __future__ import annotations

import math

from onnx_stable._analysis.facts import ASSUMED_LENGTH, facts, length_along
from onnx_stable._analysis.idioms import base_of_power, data, is_scalar_setting, without_moves
from onnx_stable._graph.constants import is_fixed, uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT16, is_float
from onnx_stable._graph.formats import largest
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ARITHMETIC, CONTRACTIONS, SELECTING
from onnx_stable._graph.shapes import reduction_axes, shape_of
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk

ENDS = ("Div", "Mul", "Pow", "Reciprocal", "Sqrt")
_LIMIT = largest(FLOAT16)
# A tensor of unknown range is taken to be well inside the type, so that a + b is no hazard.
_ORDINARY = _LIMIT / 4
_TOTALS = ("CumSum", "ReduceL1", "ReduceSum")
_ADDING = ARITHMETIC - {"Mul", "Div"}
_POOLS = ("AveragePool", "GlobalAveragePool", "ReduceMax", "ReduceMean")
_KEEPING = SELECTING | {*_TOTALS, *_POOLS, "Abs", "Mul", "Neg", "Pad", "Relu", "Trilu", "Where"}


@memoized
def _varies(value: Value) -> bool:
    """With the data, unlike a weight, a setting or a size."""
    if is_fixed(value) or is_scalar_setting(value):
        return False
    given = (each for each in value.inputs if each is not value.graph.absent)
    return value.node is None or bool(value.node.bodies) or any(map(_varies, given))


def _count(total: Value) -> float:
    """Of the terms in a sum, or in a product of matrices."""
    axes = reduction_axes(total) if total.op.startswith("Reduce") else Axes((-1,))
    known = length_along(shape_of(total.inputs[0]), axes)
    return known or ASSUMED_LENGTH ** len(axes.listed or (0, 1))


def _outgrows(value: Value) -> bool:
    """Can it overflow while its operands fit?"""
    sizes = [min(facts(each).size, _ORDINARY) for each in data(value) if _varies(each)]
    if base_of_power(value) is not None:
        sizes *= 2 if len(sizes) == 1 else 1
    elif len(sizes) < 2 and value.op not in _TOTALS:
        return False
    if value.op in CONTRACTIONS or value.op in _TOTALS or value.op == "ReduceSumSquare":
        sizes.append(_count(value))
    elif value.op not in ("Mul", "Pow"):
        return False
    return math.prod(sizes) > _LIMIT


def _is_inverse(value: Value) -> bool:
    if value.op == "Pow":
        return (uniform(value.inputs[1]) or 0) < 0
    return value.op == "Reciprocal" or (value.op == "Div" and not _varies(value.inputs[0]))


def _shrinks(value: Value) -> bool:
    """Is it a root, or a quotient by a tensor?"""
    if value.op == "Mul":
        return any(_is_inverse(each) and _varies(each) for each in value.inputs)
    if value.op == "Pow":
        return (uniform(value.inputs[1]) or 1) < 1
    return value.op in ("Reciprocal", "Sqrt") or (value.op == "Div" and _varies(value.inputs[1]))


@memoized
def can_overflow(value: Value) -> bool:
    if not is_float(value) or not value.op or not _varies(value) or _shrinks(value):
        return False
    inherited = [can_overflow(each) for each in data(value) if _varies(each)]
    if value.op in _ADDING:  # but not down a residual stream, which has other readers
        inherits = any(inherited) and (all(inherited) or len(value.readers) == 1)
    elif value.op in CONTRACTIONS:  # a layer's weights stay in half precision
        inherits = any(inherited) and len(inherited) > 1
    else:
        inherits = any(inherited) and (value.op in _KEEPING or value.op == "Div")
    return (inherits or _outgrows(value)) and facts(value).size > _LIMIT


def _is_mean(value: Value) -> bool:
    """A sum over its count. A product that is merely scaled, as attention's scores are, is not."""
    totals = [without_moves(each) for each in value.inputs if _varies(each)]
    if value.op not in ("Div", "Mul") or len(totals) != 1 or totals[0].op not in _TOTALS:
        return False
    return value.op == "Div" or any(0 < abs(uniform(each) or 0) < 1 for each in value.inputs)


def region_before(end: Value) -> list[Value]:
    """What has to be wider for this root or quotient to be right, with itself first, or nothing."""

    def operands(value: Value) -> list[Value]:
        is_divisor = value is end and end.op == "Mul"
        found = (x for x in data(value) if x.dtype == end.dtype and x.scope is end.scope)
        return [x for x in found if can_overflow(x) or (is_divisor and _is_inverse(x))]

    if end.op not in ENDS or not is_float(end) or not (_shrinks(end) or _is_mean(end)):
        return []
    region = walk([end], operands)
    return region if any(map(can_overflow, region[1:])) else []
