"""Plans a part of a graph anew in another floating type."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_stable._analysis.idioms import data
from onnx_stable._build.builder import builder_of
from onnx_stable._build.forms.reductions import gradual_softmax
from onnx_stable._graph.constants import is_fixed, uniform
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32, FLOATS
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, CHAINED, Layout, traits
from onnx_stable._graph.region import Region
from onnx_stable._graph.shapes import softmax_axes
from onnx_stable._graph.values import Node, Value
from onnx_stable._graph.walks import walk

Compute = Callable[[Node, Sequence[Value]], Sequence[Value]]
_LONGEST_CHAIN = 24


def again(node: Node, inputs: Sequence[Value]) -> list[Value]:
    """The same operation on other inputs."""
    return builder_of(inputs[0]).node(node.op, inputs, node.attributes, len(node.outputs))


def converted(value: Value, dtype: int) -> Value:
    """If it is floating."""
    return builder_of(value).cast(value, dtype) if value.dtype in FLOATS else value


def retype(region: Region, dtype: int, compute: Compute = again) -> dict[Value, Value]:
    """A replacement for each of its outputs, in that output's own type."""
    made: dict[Value, Value] = {}
    for node in region:
        inputs = [made.get(value) or converted(value, dtype) for value in node.reads]
        if node.op in CASTING and node.outputs[0].dtype in FLOATS:
            made[node.outputs[0]] = builder_of(inputs[0]).cast(inputs[0], dtype)
        else:
            made |= zip(node.outputs, compute(node, inputs), strict=False)
    return {value: converted(made[value], value.dtype) for value in region.outputs}


def lifted(value: Value) -> Value:
    number = uniform(value) if value.node is None or value.op == "Constant" else None
    if number is not None and value.tensor is not None and not value.tensor.dims:
        return builder_of(value).constant(number, FLOAT32)
    return builder_of(value).cast(value, FLOAT32)


def recomputed(value: Value, wide: Callable[[Value], Value]) -> Value:
    """The value's own operation, on what `wide` makes of its operands."""
    if value.op in CASTING:
        return wide(value.inputs[0])
    if value.op == "Softmax" and value.dtype == FLOAT16 and builder_of(value).opset >= 13:
        # The CPU provider has no kernel for it, and its function body keeps subnormal shares.
        return gradual_softmax(wide(value.inputs[0]), softmax_axes(value))
    own = data(value)
    inputs = [wide(each) if each in own or each.dtype in FLOATS else each for each in value.inputs]
    return builder_of(value).repeat(value, inputs)


@memoized
def widened(
    value: Value, inside: Callable[[Value], bool], edge: Callable[[Value], Value] = lifted
) -> Value:
    """For a rule, which knows its region only by a test: the value, from what `edge` gives."""
    return recomputed(value, lambda x: widened(x, inside, edge) if inside(x) else edge(x))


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
    inexact: set[Value] = set()
    for each in sorted(chain, key=lambda each: each.serial):
        op = traits(each.op)
        is_exact = op.moves or (op.is_exact and op.layout is not Layout.REDUCE and not op.decides)
        reads_a_site = any(x.dtype == FLOAT16 and builder_of(x).is_site(x) for x in each.inputs)
        if not is_exact or reads_a_site or not inexact.isdisjoint(each.inputs):
            inexact.add(each)
    return widened(value, inexact.__contains__) if value in inexact else value
