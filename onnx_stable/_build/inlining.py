"""Opens calls of local functions for the rules to see, and closes those that no rule touched.

One function may be called with two types, two axes, or an argument that is a Sigmoid in one
call only. So a site belongs to a call rather than to the function, and that call stays inlined.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass

import onnx

from onnx_stable._errors import InputError
from onnx_stable._graph import protos
from onnx_stable._graph.dtypes import schema_of
from onnx_stable._graph.operators import DOMAIN, STANDARD_DOMAINS
from onnx_stable._graph.walks import walk

MOST_INLINED_NODES = 2_000_000
DEEPEST_CALL = 100
_Key = tuple[str, str, str]


def _called(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _key(function: onnx.FunctionProto) -> _Key:
    return function.domain, function.name, function.overload


@dataclass
class _Call:
    node: onnx.NodeProto
    inlined: dict[str, bytes]  # by node name
    inner_values: set[str]


class Inliner:
    """Inlines in place, and remembers how to undo it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._import_count = len(model.opset_import)
        self._calls: dict[str, list[_Call]] = {}  # by first node, innermost first
        self.function_of: dict[str, str] = {}  # by node name
        self.closed: list[str] = []  # functions that mean something else at the model's opsets
        self._functions = {
            _key(function): function
            for function in model.functions
            if function.domain != DOMAIN
            # The runtime prefers a standard operator to a function of the same name.
            and not (function.domain in STANDARD_DOMAINS and onnx.defs.has(function.name))
        }
        if not self._functions:
            return
        self._check_size()
        self._used = self._reachable()
        for key in sorted(self._used):
            if not self._adopt_opsets(self._functions[key]):
                self.closed.append(self._functions.pop(key).name)
        self._names = protos.Names.of(model.graph)
        self._open_graph(model.graph)

    def _check_size(self) -> None:
        def calls(nodes: Iterable[onnx.NodeProto]) -> list[_Key]:
            return [_called(node) for node in protos.all_nodes(nodes)]

        callees = {key: calls(function.node) for key, function in self._functions.items()}
        size: dict[_Key, int] = {}
        depth: dict[_Key, int] = {}
        try:
            for key in graphlib.TopologicalSorter(callees).static_order():
                size[key] = max(1, sum(size[callee] for callee in callees.get(key, ())))
                depth[key] = max((depth[callee] + 1 for callee in callees.get(key, ())), default=0)
        except graphlib.CycleError as cycle:
            raise InputError(
                f"the local function {cycle.args[1][0][1]!r} calls itself, which ONNX forbids; "
                "export the model again"
            ) from None
        called = [key for key in calls(self._model.graph.node) if key in self._functions]
        if sum(size[key] for key in called) > MOST_INLINED_NODES:
            raise InputError(
                f"its local functions expand past the limit of {MOST_INLINED_NODES:,} nodes; "
                "export the model in parts"
            )
        if max((depth[key] for key in called), default=0) > DEEPEST_CALL:
            raise InputError(
                f"its local functions nest past the limit of {DEEPEST_CALL} calls; export the "
                "model with its functions inlined"
            )

    def _reachable(self) -> set[_Key]:
        functions = {_key(function): function for function in self._model.functions}

        def calls(nodes: Iterable[onnx.NodeProto]) -> Iterator[_Key]:
            return (key for key in map(_called, protos.all_nodes(nodes)) if key in functions)

        found = walk(calls(self._model.graph.node), lambda key: calls(functions[key].node))
        return self._functions.keys() & found

    def _adopt_opsets(self, function: onnx.FunctionProto) -> bool:
        imports = self._model.opset_import
        inner, outer = map(protos.standard_opset, (function.opset_import, imports))
        if inner and outer and inner != outer:
            for node in protos.all_nodes(function.node):
                schemas = [schema_of(node.op_type, opset) for opset in (inner, outer)]
                versions = {schema.since_version if schema else 0 for schema in schemas}
                if node.domain in STANDARD_DOMAINS and len(versions) > 1:
                    return False
        known = {each.domain: each.version for each in imports}
        for each in function.opset_import:
            if each.domain in STANDARD_DOMAINS and outer:
                continue
            if each.domain not in known:
                imports.append(each)
            elif known[each.domain] != each.version:
                return False
        return True

    def _open_graph(self, graph: onnx.GraphProto) -> None:
        if any(_called(node) in self._functions for node in protos.all_nodes(graph.node)):
            protos.set_nodes(graph, self._open(graph.node))

    def _open(self, nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
        opened = []
        for node in nodes:
            if _called(node) not in self._functions:
                for _, body in protos.bodies(node):
                    self._open_graph(body)
                opened.append(node)
                continue
            inlined = self._open(self._instantiate(node, self._functions[_called(node)]))
            if inlined:
                inner = {name for each in inlined for name in each.output} - {"", *node.output}
                call = _Call(node, {each.name: each.SerializeToString() for each in inlined}, inner)
                self._calls.setdefault(inlined[0].name, []).append(call)
            opened += inlined
        return opened

    def _instantiate(
        self, call: onnx.NodeProto, function: onnx.FunctionProto
    ) -> list[onnx.NodeProto]:
        stem = call.name or next(filter(None, call.output), function.name)
        renamed = dict.fromkeys(["", *function.input], "")
        renamed.update(zip(function.input, call.input, strict=False))
        copy = onnx.GraphProto(node=function.node)
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and formal in renamed:  # an input, or an output given twice
                alias = self._names.fresh(f"{stem}/alias")
                copy.node.add(op_type="Identity", input=[formal], output=[alias])
                renamed[alias] = actual
            elif actual:
                renamed[formal] = actual

        def rename(name: str) -> str:
            if name not in renamed:
                renamed[name] = self._names.fresh(f"{stem}/{name}")
            return renamed[name]

        arguments = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
        for node in list(protos.all_nodes(copy.node)):
            node.input[:], node.output[:] = [*map(rename, node.input)], [*map(rename, node.output)]
            node.name = self._names.fresh(f"{stem}/{node.name or node.op_type}")
            self.function_of[node.name] = function.name
            for _, body in protos.bodies(node):
                for named in _named_parts(body):
                    named.name = rename(named.name)
            protos.bind_attributes(node, arguments)
        return list(copy.node)

    def close_untouched(self) -> None:
        if not self._calls:
            return
        graph = self._model.graph
        self._close_graph(graph)
        unused = self._used - self._reachable()
        functions = self._model.functions
        for position in reversed(range(len(functions))):
            if _key(functions[position]) in unused & self._functions.keys():
                del functions[position]
        domains = {node.domain for node in protos.all_nodes(graph.node)}
        imports = self._model.opset_import
        for position in reversed(range(self._import_count, len(imports))):
            if imports[position].domain not in domains:
                del imports[position]

    def _close_graph(self, graph: onnx.GraphProto) -> None:
        present = {node.name: node for node in graph.node}
        readers: dict[str, set[str]] = defaultdict(set)
        for node in graph.node:
            for name in protos.names_read(node):
                readers[name].add(node.name)
        closed: dict[str, onnx.NodeProto | None] = {}
        calls = [call for name in present for call in reversed(self._calls.get(name, []))]
        for call in sorted(calls, key=lambda call: -len(call.inlined)):
            is_private = all(readers[name] <= call.inlined.keys() for name in call.inner_values)
            if is_private and all(
                name in present and name not in closed and present[name].SerializeToString() == was
                for name, was in call.inlined.items()
            ):
                closed.update(dict.fromkeys(call.inlined))
                closed[next(iter(call.inlined))] = call.node
        for node in graph.node:
            if node.name not in closed:
                for _, body in protos.bodies(node):
                    self._close_graph(body)
        if closed:
            nodes = [closed.get(node.name, node) for node in graph.node]
            protos.set_nodes(graph, protos.sorted_nodes([node for node in nodes if node]))


def _named_parts(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto | onnx.TensorProto]:
    yield from (*graph.input, *graph.output, *graph.value_info)
    yield from graph.initializer
    yield from (sparse.values for sparse in graph.sparse_initializer)


def inline_all(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with every call opened, under the value names that a rewrite would use."""
    copy = deepcopy(model)
    Inliner(copy)
    return copy
