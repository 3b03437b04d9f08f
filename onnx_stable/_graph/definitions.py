"""What an operator stands for: the function by which ONNX, or the model, defines it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from onnx_stable._graph.dtypes import schema_of
from onnx_stable._graph.protos import all_nodes, bind_attributes
from onnx_stable._graph.values import Node

_ML = "ai.onnx.ml"


def definition(node: Node, types: Sequence[onnx.TypeProto]) -> onnx.FunctionProto | None:
    """With the node's attributes filled in, and only the outputs that the node has."""
    graph, function = node.outputs[0].graph, onnx.FunctionProto()
    schema: Any = schema_of(node.op, graph.opset)
    given = {each.name: each for each in node.message.attribute}
    if node.op in graph.functions:
        function.CopyFrom(graph.functions[node.op])
        given = {each.name: each for each in function.attribute_proto} | given
    elif node.message.domain == _ML and node.attributes.get("post_transform") == "LOGISTIC":
        return _with_sigmoid_apart(node)
    elif schema and (text := _standard_body(schema, node, types, graph.opset)):
        function.ParseFromString(text)
        defaults = {name: each.default_value for name, each in schema.attributes.items()}
        given = {name: each for name, each in defaults.items() if each.type} | given
    else:
        return None
    for inner in list(all_nodes(function.node)):
        bind_attributes(inner, given)
    made = {*function.input, *(name for inner in function.node for name in inner.output)}
    outputs = zip(function.output, node.outputs, strict=False)
    function.output[:] = [name if value.name and name in made else "" for name, value in outputs]
    return function


def _standard_body(schema: Any, node: Node, types: Sequence[onnx.TypeProto], opset: int) -> bytes:
    def latest(versions: list[int]) -> int:
        return max((each for each in versions if each <= opset), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:
        given = node.message.SerializeToString(), [each.SerializeToString() for each in types]
        text = schema.get_context_dependent_function_with_opset_version(latest(versions), *given)
        return bytes(text)
    versions = schema.function_opset_versions
    return bytes(schema.get_function_with_opset_version(latest(versions))) if versions else b""


def _with_sigmoid_apart(node: Node) -> onnx.FunctionProto:
    """A classifier's scores, and then their Sigmoid."""
    raw = helper.make_node(node.message.op_type, ["x"], ["label", "raw"][-len(node.outputs) :])
    raw.domain = _ML
    raw.attribute.extend(each for each in node.message.attribute if each.name != "post_transform")
    nodes = [raw, helper.make_node("Sigmoid", ["raw"], ["scores"])]
    return onnx.FunctionProto(input=["x"], output=[*raw.output[:-1], "scores"], node=nodes)
