"""Computes a part of a half-precision graph again in float32."""

from __future__ import annotations

from collections.abc import Callable

from onnx_stable._build.builder import builder_of
from onnx_stable._graph.constants import is_fixed, uniform
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32, FLOATS
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, POINTWISE, REDUCING, RESHAPING, SELECTING
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk

VIEWS = RESHAPING | CASTING | {"Expand", "Transpose", "Neg"}
ARITHMETIC = frozenset(["Add", "Sub", "Sum", "Mul", "Div", "Max", "Min", "Clip"])
SUMS = frozenset(["ReduceSum", "ReduceMean"])
CONTRACTIONS = frozenset(["MatMul", "Einsum", "Gemm"])
# onnxruntime's CPU provider runs a float16 chain of these in float32, with no rounding between.
CHAINED = (POINTWISE - CASTING) | REDUCING | SELECTING | {"Concat", "CumSum", "Softmax", "Trilu"}
_EXACT = SELECTING | {"Abs", "Clip", "Concat", "Max", "Min", "Neg", "Relu", "Trilu", "Where"}
_LONGEST_CHAIN = 24


def data(value: Value) -> tuple[Value, ...]:
    """The operands that the result is made of, without axes, shapes, exponents and conditions."""
    if value.op in ARITHMETIC or value.op in CONTRACTIONS or value.op == "Concat":
        return tuple(each for each in value.inputs if each is not value.graph.absent)
    return value.inputs[1:] if value.op == "Where" else value.inputs[:1]


def lifted(value: Value) -> Value:
    number = uniform(value) if value.node is None or value.op == "Constant" else None
    if number is not None and value.tensor is not None and not value.tensor.dims:
        return builder_of(value).constant(number, FLOAT32)
    return builder_of(value).cast(value, FLOAT32)


def recomputed(value: Value, wide: Callable[[Value], Value]) -> Value:
    """The value's own operation, on what `wide` makes of its operands."""
    if value.op in CASTING:
        return wide(value.inputs[0])
    own = data(value)
    inputs = [wide(each) if each in own or each.dtype in FLOATS else each for each in value.inputs]
    return builder_of(value).repeat(value, inputs)


@memoized
def in_float32(value: Value, inside: Callable[[Value], bool]) -> Value:
    """The value, and all before it that is inside."""
    return recomputed(
        value, lambda each: in_float32(each, inside) if inside(each) else lifted(each)
    )


def unrounded(value: Value) -> Value:
    """A float16 value that may have left its type's range, recomputed in float32.

    A plain Cast would make 0 or infinity of what the CPU provider had kept. The chain ends
    at another site, whose result is read before it is rounded.
    """

    def is_chained(each: Value) -> bool:
        is_local = each.dtype == FLOAT16 and each.op in CHAINED and each.scope is value.scope
        return is_local and not is_fixed(each) and not builder_of(each).is_site(each)

    start = [value] if value.scope and is_chained(value) else []
    chain = walk(start, lambda each: filter(is_chained, each.inputs), _LONGEST_CHAIN)
    wide: dict[Value, Value] = {}
    for each in sorted(chain, key=lambda each: each.serial):
        if each.op not in _EXACT or any(x in wide for x in each.inputs):
            wide[each] = recomputed(each, lambda x: wide.get(x) or lifted(x))
    return wide.get(value, value)
