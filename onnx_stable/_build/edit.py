"""Applies planned replacements to the protobuf that a graph was read from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx

from onnx_stable._build.branches import join_ifs
from onnx_stable._build.builder import builder_of
from onnx_stable._build.emit import Writer
from onnx_stable._build.twins import attach, payloads_of
from onnx_stable._graph import ports
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.operators import DOMAIN
from onnx_stable._graph.protos import Names, reorder_nodes
from onnx_stable._graph.values import Body, Node, Scope, Value

_DEEPEST_SCOPE = 31  # protobuf parses no deeper


@dataclass(frozen=True)
class Replacement:
    rule: str
    value: Value


@dataclass
class Edit:
    replacements: dict[Value, Replacement] = field(default_factory=dict)
    live: set[Node] = field(default_factory=set)  # all other nodes go
    # With the rule that needs each: values to send across a subgraph's edge, and outer values
    # that need a second name because a subgraph has one of theirs.
    twins: dict[Value, str] = field(default_factory=dict)
    hidden: dict[Value, str] = field(default_factory=dict)


@dataclass
class Needs:
    """What a planned value takes from the model."""

    values: dict[Value, None] = field(default_factory=dict)
    hidden: list[Value] = field(default_factory=list)
    twins: list[Value] = field(default_factory=list)
    planned: dict[Scope, set[Value]] = field(default_factory=lambda: defaultdict(set))


def needs_of(planned: Value, scope: Scope, settled: Mapping[Scope, set[Value]]) -> Needs:
    """Walk a plan as far as `settled`, and refuse it if it cannot be written in this scope."""
    needs = Needs()
    parts = [([planned], scope, scope.depth)]
    for waiting, scope, depth in parts:
        seen, before = needs.planned[scope], settled[scope]
        for value in waiting:
            if value.scope is not None:
                needs.values[value] = None
                if value.scope is not scope and scope.find(value.name) is not value:
                    needs.hidden.append(value)
            elif value.node is None or value in seen or value in before:
                continue
            elif value.op == ports.TWIN:
                port, payloads = value.inputs[0], payloads_of(value)
                seen.add(value)
                needs.twins.append(value)
                needs.values[port] = None
                for (origin, _), payload in zip(ports.twin_sources(port), payloads, strict=True):
                    parts.append(([payload], origin, origin.depth))
            else:
                seen.add(value)
                waiting += value.inputs
                for body in value.node.attributes.values():
                    if isinstance(body, Body):
                        if depth >= _DEEPEST_SCOPE - 1:
                            raise Unsupported(
                                "its stable form would nest subgraphs deeper than protobuf reads"
                            )
                        waiting += body.outer
                        parts.append(([*body.outputs], scope, depth + 1))
    return needs


class Editor:
    """Swaps each root for its replacement and drops the nodes that are no longer live."""

    def __init__(self, graph: Graph, edit: Edit) -> None:
        self._graph, self._replacements, self._live = graph, edit.replacements, edit.live
        twins, hidden = edit.twins, edit.hidden
        self._names = Names(graph.names)
        self._has_foreign_operators = any(
            "::" in op and op not in graph.functions and not op.startswith(("ai.onnx", DOMAIN))
            for op in graph.operators
        )
        self._hidden = hidden
        self._aliases = {value: self._names.fresh(f"{value.name}/outer") for value in hidden}
        self._twin_names = {
            twin: self._names.fresh(f"{twin.inputs[0].name}/twin") for twin in twins
        }
        self._payload_names: dict[Value, dict[int, str]] = defaultdict(dict)
        self._twins_of: dict[Node, list[Value]] = defaultdict(list)
        self._twin_rules = twins
        for twin in twins:
            port = twin.inputs[0]
            assert port.scope is not None
            crossed = port.node or port.scope.owner
            assert crossed is not None
            self._twins_of[crossed].append(twin)

    def apply(self) -> None:
        builder = builder_of(self._graph.absent)
        self._widened = {
            root: builder.op("Cast", root, to=FLOAT32)
            for root, each in self._replacements.items()
            if root.dtype == FLOAT16 and each.value.op == "Cast"
            if each.value.scope is None and each.value.inputs[0].dtype == FLOAT32
        }
        builder.forget()  # the edit is where memory peaks
        # Bodies first: placing a node copies it, with whatever its subgraphs hold by then.
        for scope in reversed(self._graph.scopes):
            self._edit(scope)

    def _edit(self, scope: Scope) -> None:
        writer = Writer(self._names, self._twin_names.__getitem__)
        writer.avoids_extremes = scope.parent is not None or self._has_foreign_operators
        writer.aliases = {v: name for v, name in self._aliases.items() if v.scope is not scope}
        removed: set[str] = set()
        unaliased = [value for value in self._hidden if value.scope is scope]
        changed = bool(unaliased)
        for node in scope.nodes:
            assert node.proto is not None
            if node.bodies and unaliased:
                for value in [each for each in unaliased if each.serial < node.outputs[0].serial]:
                    writer.stem, writer.rule = value.name, self._hidden[value]
                    writer.name(builder_of(value).copy(value), self._aliases[value])
                    unaliased.remove(value)
            if node in self._twins_of:
                self._write_payloads(node, scope, writer)
                self._attach(node)
                changed = True
            if node in self._live and self._replacements.keys().isdisjoint(node.outputs):
                writer.nodes.append(node.proto)
                continue
            roots = [output for output in node.outputs if output in self._replacements]
            if node in self._live:
                for root in roots:
                    position = list(node.proto.output).index(root.name)
                    node.proto.output[position] = self._names.fresh(f"{root.name}/unused")
                writer.nodes.append(node.proto)
            else:
                removed.update(output.name for output in node.outputs if output not in roots)
                changed = True
            for root in roots:
                replacement = self._replacements[root]
                writer.stem, writer.rule = root.name, replacement.rule
                writer.name(_kept_apart(root, replacement.value, writer), root.name)
                if root in self._widened:  # a CPU never rounded it, so the next site must not
                    writer.written[self._widened[root]] = writer.name(replacement.value.inputs[0])
                changed = True
        if scope.owner in self._twins_of:
            self._write_payloads(scope.owner, scope, writer)
            changed = True
        if changed:
            writer.written.clear()
            reorder_nodes(scope.graph, writer.nodes)
            _forget(scope.graph, removed)
        if len(writer.ifs) > 1:
            join_ifs(scope.graph, writer.ifs, self._names)

    def _write_payloads(self, crossed: Node, scope: Scope, writer: Writer) -> None:
        for twin in self._twins_of[crossed]:
            port, payloads = twin.inputs[0], payloads_of(twin)
            writer.stem, writer.rule = port.name, self._twin_rules[twin]
            for position, (origin, _) in enumerate(ports.twin_sources(port)):
                if origin is scope:
                    self._payload_names[twin][position] = writer.own_name(payloads[position])

    def _attach(self, crossed: Node) -> None:
        twins = [
            (
                twin,
                self._twin_names[twin],
                [n for _, n in sorted(self._payload_names[twin].items())],
            )
            for twin in self._twins_of[crossed]
        ]
        attach(twins, [self._names.fresh(f"{name}/previous") for _, name, _ in twins])


def _beside(root: Value, *readers: str) -> list[Value]:
    nodes = (node for node in root.same.readers if node.op in readers)
    return [x for node in nodes for x in node.inputs if x is not root.same and x.step]


def _kept_apart(root: Value, value: Value, writer: Writer) -> Value:
    """A copy, where onnxruntime would mistreat the replacement's last node."""
    # After a Cast, the CPU provider would round a choice's other operand to float16.
    others = _beside(root, "Max", "Min", "Where", "Concat") if root.dtype == FLOAT16 else ()
    if any(each.dtype == FLOAT16 for each in others):
        value = builder_of(root).copy(value)
    # Dropping an Identity or an idle Expand before a product with 1 / x breaks the model.
    if any(x.op == "Div" and uniform(x.inputs[0]) == 1 for x in _beside(root, "Mul")):
        while value.scope is not None or value in writer.written or value.op == "Expand":
            value = builder_of(root).copy(value)
    return value


def _forget(graph: onnx.GraphProto, names: set[str]) -> None:
    kept = [info for info in graph.value_info if info.name not in names]
    if len(kept) < len(graph.value_info):
        del graph.value_info[:]
        graph.value_info.extend(kept)
