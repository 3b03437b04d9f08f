"""A part of a graph: a site, a cut, a stretch that one runtime computes, a float32 island."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import onnx
from onnx import helper, numpy_helper

from onnx_stable._graph import walks
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.protos import all_nodes
from onnx_stable._graph.values import Node, Value

_PORTABLE_IR_VERSION = 9  # every supported onnxruntime reads it, and it holds any node


class Region:
    """Nodes, each after those that it reads."""

    def __init__(self, graph: Graph, nodes: Iterable[Node | None]) -> None:
        self.graph = graph
        self._members = {node for node in nodes if node and node.outputs}
        self.nodes = sorted(self._members, key=lambda node: node.outputs[0].serial)

    @classmethod
    def of(cls, graph: Graph, values: Iterable[Value]) -> Region:
        """The nodes that compute these."""
        return cls(graph, (value.step for value in values))

    def __contains__(self, node: object) -> bool:
        return node in self._members

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def __or__(self, other: Iterable[Node]) -> Region:
        return Region(self.graph, [*self, *other])

    @cached_property
    def values(self) -> list[Value]:
        return [value for node in self for value in node.outputs if value.name]

    @cached_property
    def inputs(self) -> list[Value]:
        """All that it reads and does not compute, constants too."""
        read = dict.fromkeys(value for node in self for value in node.operands)
        return [value for value in read if value.step not in self]

    @cached_property
    def outputs(self) -> list[Value]:
        """All that it computes and that the rest of the graph needs."""
        return [
            value
            for value in self.values
            if any(node not in self for node in self.graph.users.get(value, ()))
            or (value.scope and value in value.scope.outputs)
        ]

    def upstream(self, through: Callable[[Node], object] = bool, limit: float = math.inf) -> Region:
        """With the nodes that lead to it, as far as each passes the test."""
        return self._grown(walks.upstream, through, limit)

    def downstream(
        self, through: Callable[[Node], object] = bool, limit: float = math.inf
    ) -> Region:
        """With the nodes that follow from it, as far as each passes the test."""
        return self._grown(walks.downstream, through, limit)

    def closed(self) -> Region:
        """With the nodes on each way out of it and back in, so that it can run at one time."""
        first, last = self.values[0].serial, self.values[-1].serial
        after = self.downstream(lambda node: node.outputs[0].serial <= last)
        return self.upstream(lambda node: node in after and node.outputs[0].serial >= first)

    def _grown(
        self, walk: Callable[..., list[Value]], through: Callable[[Node], object], limit: float
    ) -> Region:
        found = walk(self.values, lambda v: v.step and through(v.step), limit + len(self.values))
        return Region.of(self.graph, found)

    def model(
        self,
        given: Mapping[Value, Any],
        outputs: Iterable[Value] | None = None,
        *,
        fixed: Callable[[Value], object] = lambda value: False,
        sized: bool = False,
    ) -> onnx.ModelProto:
        """A model of its own, with inputs like the `given` arrays and the graph's constants.

        Those that are `fixed` become constants too. `sized` inputs declare their shapes.
        """
        part = onnx.GraphProto(name="region", node=[node.message for node in self])
        for value, content in given.items():
            if fixed(value):
                part.initializer.append(numpy_helper.from_array(content, value.name))
            else:
                part.input.append(declare(value.name, content, sized=sized))
        for value in (each for each in self.inputs if each not in given):
            tensor = value.tensor or self.graph.defaults.get(value)
            if isinstance(tensor, onnx.SparseTensorProto):
                part.sparse_initializer.append(tensor)
                part.sparse_initializer[-1].values.name = value.name
            elif tensor is not None:
                part.initializer.append(tensor)
                part.initializer[-1].name = value.name
        for value in self.outputs if outputs is None else outputs:
            declared = part.output.add(name=value.name)
            if sized and value.dtype:
                declared.type.tensor_type.elem_type = value.dtype
        return model_like(self.graph, part)


def model_like(whole: Graph, part: onnx.GraphProto) -> onnx.ModelProto:
    """A model of the part, at the opsets of the whole, with its functions if it needs any."""
    calls = any(f"{n.domain}::{n.op_type}" in whole.functions for n in all_nodes(part.node))
    opsets = {each.domain: each.version for each in whole.model.opset_import} | {"": whole.opset}
    opsets.pop("ai.onnx", None)
    for node in all_nodes(part.node):
        if node.domain == "ai.onnx":
            node.domain = ""
    return helper.make_model(
        part,
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=_PORTABLE_IR_VERSION,
        functions=whole.model.functions if calls else [],
    )


def declare(name: str, value: Any, *, sized: bool = False) -> onnx.ValueInfoProto:
    """An input of this value's type."""
    if isinstance(value, list):
        element = (
            helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        )
        return helper.make_tensor_sequence_value_info(name, element, None)
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, value.shape if sized else None)
