"""A user's model as a graph that can be run."""

from __future__ import annotations

from onnx_stable._build.inlining import inline_all
from onnx_stable._errors import InputError
from onnx_stable._files.source import Source
from onnx_stable._graph.dtypes import schema_of
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import STANDARD_DOMAINS
from onnx_stable._graph.values import Node


def open_graph(source: Source) -> Graph:
    """With its functions inlined. A malformed node raises InputError."""
    graph = Graph(inline_all(source.model), source.read_tensor)
    for scope in graph.scopes:
        for node in scope.nodes:
            if problem := _malformation(node, graph.opset):
                raise InputError(
                    f"the {node.message.op_type} node {node.label!r} {problem}; export the model "
                    "again"
                )
            for value in node.outputs:
                if value.name and scope.values[value.name] is not value:
                    raise InputError(
                        f"the graph defines {value.name!r} twice; export the model again"
                    )
    return graph


def _malformation(node: Node, opset: int) -> str | None:
    proto = node.message
    schema = schema_of(proto.op_type, opset) if proto.domain in STANDARD_DOMAINS else None
    if schema is None:
        return None
    if not schema.min_input <= len(proto.input) <= schema.max_input:
        return f"cannot have {len(proto.input)} inputs"
    if not schema.min_output <= len(proto.output) <= schema.max_output:
        return f"cannot have {len(proto.output)} outputs"
    for name, formal in zip(proto.input, schema.inputs, strict=False):
        if not name and formal.option != formal.option.Optional:
            return f"lacks its input {formal.name}"
    given = {attribute.name for attribute in proto.attribute}
    lacking = (name for name, a in schema.attributes.items() if a.required and name not in given)
    return next((f"lacks its attribute {name}" for name in lacking), None)
