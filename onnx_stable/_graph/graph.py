"""Reads a model into scopes of linked values, without changing it."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import (
    Collection,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import Any

import numpy as np
import onnx

from onnx_stable._errors import InputError
from onnx_stable._graph import protos
from onnx_stable._graph.constants import content_key
from onnx_stable._graph.dtypes import UNKNOWN, infer_dtype, same_typed_inputs, schema_of
from onnx_stable._graph.operators import (
    BROADCASTING,
    LEFTOVERS,
    OLDEST_OPSET,
    REDUCING,
    RESHAPING,
    SAME_SHAPE,
    STANDARD_DOMAINS,
)
from onnx_stable._graph.values import (
    NO_ATTRIBUTES,
    Address,
    Context,
    Node,
    Scope,
    Tensor,
    TensorReader,
    Value,
)
from onnx_stable._graph.walks import upstream

# Two such nodes with equal inputs and attributes give equal values.
_REPEATABLE = SAME_SHAPE - {"Dropout"} | BROADCASTING | REDUCING | RESHAPING
_REPEATABLE |= {"Transpose", "Constant"}
_Firsts = MutableMapping[Hashable, Value]


class _Unsorted(Exception):
    def __init__(self, name: str) -> None:
        self.name = name


class Graph(Context):
    """Every scope of a model, outermost first."""

    def __init__(self, model: onnx.ModelProto, read_tensor: TensorReader | None = None) -> None:
        super().__init__(protos.standard_opset(model.opset_import) or OLDEST_OPSET, read_tensor)
        self.model = model
        self.functions = {f"{each.domain}::{each.name}": each for each in model.functions}
        # Until IR version 4 every initializer had to be listed as an input.
        self._inputs_override = model.ir_version >= 4
        self._sort = False
        self.names: set[str] = set()  # of nodes, values and declarations, in any scope
        self.scopes: list[Scope] = []
        try:
            try:
                self.main = self._read(Scope(model.graph), {})
            except _Unsorted:
                self._sort, self.scopes = True, []
                self.main = self._read(Scope(model.graph), {})
        except _Unsorted as unsorted:
            raise InputError(
                f"the graph reads {unsorted.name!r}, which no input, initializer or node "
                "provides; export the model again"
            ) from None
        self._type_backwards()

    def nodes_of(self, ops: Collection[str]) -> Iterator[Node]:
        """Those with one of these operators, in every scope."""
        scopes = () if self.operators.isdisjoint(ops) else self.scopes
        return (node for scope in scopes for node in scope.nodes if node.op in ops)

    def steps(self) -> Iterator[Node]:
        return (node for scope in self.scopes for node in scope.steps)

    @functools.cached_property
    def values(self) -> dict[Address, Value]:
        """Of every scope, each after all that it is made from."""
        found = (value for scope in self.scopes for value in scope.values.values())
        return {value.address: value for value in sorted(found, key=lambda value: value.serial)}

    @functools.cached_property
    def live(self) -> set[Value]:
        return set(upstream(value for scope in self.scopes for value in scope.outputs))

    @functools.cached_property
    def users(self) -> Mapping[Value, list[Node]]:
        found: dict[Value, list[Node]] = {}
        for node in self.steps():
            for value in node.operands:
                found.setdefault(value, []).append(node)
        return found

    def release(self) -> None:
        """Free the large tables now. The graph is full of cycles, so it would keep them long."""
        self.names = set()
        self.memo.clear()
        self.forms.clear()
        for scope in self.scopes:
            scope.values.clear()

    def _read(self, scope: Scope, firsts: _Firsts) -> Scope:
        self.scopes.append(scope)
        graph = scope.graph
        self._read_given(scope, firsts)
        declared = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        nodes: Sequence[onnx.NodeProto] = graph.node
        if self._sort or scope.parent:  # in a body, a name read too early could mean an outer one
            nodes = protos.sorted_nodes(nodes)
        values = scope.values
        for proto in nodes:
            node = self._read_node(proto, scope, firsts)
            for name in proto.output[:]:
                value = Value(self, node, len(node.outputs))
                value.name, value.scope, value.readers = name, scope, []
                value.dtype = infer_dtype(value, node)
                if name in declared:
                    value.declared = declared[name]
                    value.dtype = value.dtype or declared[name].tensor_type.elem_type
                node.outputs.append(value)
                if name:
                    values[name] = value
            scope.nodes.append(node)
            if node.outputs and node.op in _REPEATABLE:
                self._find_equal(node, firsts)
        self.names.update(scope.values, declared)
        scope.outputs = [self._find(scope, output.name) for output in graph.output]
        return scope

    def _read_given(self, scope: Scope, firsts: _Firsts) -> None:
        def define(name: str, dtype: int) -> Value:
            value = scope.values[name] = Value(self)
            value.name, value.scope, value.dtype, value.readers = name, scope, dtype, []
            return value

        for info in scope.graph.input:
            scope.inputs.append(define(info.name, info.type.tensor_type.elem_type))
            scope.inputs[-1].declared = info.type
        given = set(scope.values)
        held: list[tuple[onnx.TensorProto, Tensor]] = [(t, t) for t in scope.graph.initializer]
        held += ((sparse.values, sparse) for sparse in scope.graph.sparse_initializer)
        for named, tensor in held:
            if named.name in given and (self._inputs_override or scope.parent):
                self.defaults[scope.values[named.name]] = tensor
                continue
            value = define(named.name, named.data_type)
            value.tensor = tensor
            if key := content_key(value):
                value.same = firsts.setdefault(key, value)
        if scope.owner:
            _link_body_inputs(scope, scope.owner)

    def _read_node(self, proto: onnx.NodeProto, scope: Scope, firsts: _Firsts) -> Node:
        local = scope.values
        reads = tuple([local.get(name) or self._find(scope, name) for name in proto.input[:]])
        op, arity = _operator(proto.op_type, proto.domain, self.opset)
        if len(reads) not in arity or (self.absent in reads and _lacks_input(op, reads, arity)):
            op = f"malformed::{op}"  # rules index a node's inputs freely, so they must not see it
        attributes = proto.attribute
        inputs = tuple([value.same for value in reads])
        node = Node(op, inputs, proto, None if attributes else NO_ATTRIBUTES)
        if inputs != reads:
            node.reads = reads
        for value in inputs:
            value.readers.append(node)
        self.operators.add(op)
        self.names.add(proto.name)
        if attributes:
            if not _typed_as_declared(op, self.opset, attributes):
                node.op = f"malformed::{op}"
            for name, graph in protos.bodies(proto):
                body = Scope(graph, scope, node, name, scope.depth + 1)
                node.bodies = {**node.bodies, name: self._read(body, ChainMap({}, firsts))}
        return node

    def _find(self, scope: Scope, name: str) -> Value:
        value = scope.find(name) if name else self.absent
        if value is None:
            raise _Unsorted(name)
        return value

    @staticmethod
    def _find_equal(node: Node, firsts: _Firsts) -> None:
        value = node.outputs[0]
        key: Hashable = None
        if node.op == "Identity":
            value.same = node.inputs[0]
        elif node.op == "Constant":
            if len(node.attributes) == len(node.outputs) == 1:
                value.tensor = _held_by(node)
            key = content_key(value)
        else:
            key = (node.op, node.inputs, node.settings)
        if key and value.name:
            value.same = firsts.setdefault(key, value)

    def _type_backwards(self) -> None:
        """After an operator without a schema, only a declared type further on can tell."""
        dtypes = self.dtypes
        dtypes.update(value.dtype for scope in self.scopes for value in scope.values.values())
        if UNKNOWN not in dtypes:
            return
        for scope in reversed(self.scopes):
            for value in reversed(scope.values.values()):
                if value.dtype and value.inputs and not all(each.dtype for each in value.inputs):
                    for source in same_typed_inputs(value):
                        source.dtype = source.dtype or value.dtype
        for scope in self.scopes:
            for value in scope.values.values():
                if not value.dtype and value.node:
                    value.dtype = infer_dtype(value, value.node)


def _held_by(constant: Node) -> Tensor | None:
    ((name, content),) = constant.attributes.items()
    if isinstance(content, Tensor):
        return content
    kinds: dict[str, type] = {"value_float": np.float32, "value_int": np.int64}
    kind = (kinds | {"value_string": object}).get(str(name).removesuffix("s"))
    return onnx.numpy_helper.from_array(np.array(content, kind)) if kind else None


@functools.cache
def _operator(op_type: str | bytes, domain: str, opset: int) -> tuple[str, range]:
    """Its name, and how many inputs it may have."""
    op, any_number = str(op_type), range(1 << 31)  # bytes, if it is not UTF-8
    if domain not in STANDARD_DOMAINS:
        return f"{domain}::{op}", any_number
    if schema := schema_of(op, opset):
        return op, range(schema.min_input, schema.max_input + 1)
    if op in LEFTOVERS:
        return op, range(2, 3) if op.endswith("Grad") else range(1, 2)
    return op, range(0) if onnx.defs.has(op) else any_number  # another opset's, or a runtime's


def _lacks_input(op: str, reads: tuple[Value, ...], arity: range) -> bool:
    return op not in ("Loop", "Scan", "Resize") and not all(v.name for v in reads[: arity.start])


@functools.cache
def _attribute_types(op: str, opset: int) -> dict[str, int]:
    schema = schema_of(op, opset)
    declared: dict[str, Any] = schema.attributes if schema else {}
    return {name: int(each.type) for name, each in declared.items()}


def _typed_as_declared(op: str, opset: int, attributes: Iterable[onnx.AttributeProto]) -> bool:
    declared = _attribute_types(op, opset)
    return all(
        not each.ref_attr_name and each.type == declared.get(each.name, each.type)
        for each in attributes
    )


def _link_body_inputs(body: Scope, owner: Node) -> None:
    """Give body inputs their types, and see that state which is handed on unchanged is constant."""
    if owner.op not in ("Loop", "Scan") or len(body.inputs) != len(owner.inputs):
        return
    if owner.op == "Loop":
        states, offset = range(2, len(body.inputs)), -1
    else:
        states, offset = range(len(body.inputs) - owner.attributes.get("num_scan_inputs", 0)), 0
    copies = {
        node.output[0]: node.input[0]
        for node in body.graph.node
        if node.op_type == "Identity" and node.domain in STANDARD_DOMAINS and node.input
        if node.output
    }
    for position, (inner, outer) in enumerate(zip(body.inputs, owner.inputs, strict=True)):
        inner.dtype = inner.dtype or outer.dtype
        if position in states and position + offset < len(body.graph.output):
            handed_on = body.graph.output[position + offset].name
            if copies.get(handed_on, handed_on) == inner.name and outer.name:
                inner.same = outer
