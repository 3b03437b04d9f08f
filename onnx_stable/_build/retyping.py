"""Plans a region anew in another floating type."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_stable._build.builder import builder_of
from onnx_stable._graph.dtypes import FLOATS
from onnx_stable._graph.operators import CASTING
from onnx_stable._graph.region import Region
from onnx_stable._graph.values import Node, Value

Compute = Callable[[Node, Sequence[Value]], Sequence[Value]]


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
