"""Turns planned values into protobuf nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from onnx_stable._build.builder import builder_of
from onnx_stable._build.stencils import Stencil
from onnx_stable._files.wire import counted, header
from onnx_stable._graph.operators import MADE_BY, STENCIL
from onnx_stable._graph.ports import TWIN
from onnx_stable._graph.protos import Names, set_nodes
from onnx_stable._graph.values import Body, Node, Reference, Value

_INPUT, _OUTPUT, _NAME = (header(number, 0)[:1] for number in (1, 2, 3))


def _planned_inputs(node: Node) -> Sequence[Value]:
    """What must be computed, in the node's own graph, before a planned node."""
    bodies = (each for each in node.attributes.values() if isinstance(each, Body))
    return [*node.inputs, *(value for body in bodies for value in body.outer)]


@functools.lru_cache(256)
def _common_fields(op: str, rule: str) -> bytes:
    domain, _, op_type = op.rpartition("::")
    note = MADE_BY + rule if rule else None
    fields = onnx.NodeProto(op_type=op_type, domain=domain or None, doc_string=note)
    return fields.SerializeToString()


class Writer:
    """Writes planned values into one graph, each once."""

    def __init__(
        self,
        names: Names,
        name_twin: Callable[[Value], str] | None = None,
        parent: Writer | None = None,
    ) -> None:
        self.nodes: list[onnx.NodeProto | bytes] = []  # for `set_nodes`
        self.written: dict[Value, str] = dict(parent.written) if parent and parent.parent else {}
        self.parent: Writer | None = parent
        self.stem: str = parent.stem if parent else ""
        self.rule: str = parent.rule if parent else ""
        self.aliases: dict[Value, str] = parent.aliases if parent else {}
        self.avoids_extremes = parent is not None
        self.ifs: set[str] = set()  # the names of those written
        self._names = names
        self._name_twin = name_twin
        self._top: Writer = parent._top if parent else self

    def _known(self, value: Value) -> str | None:
        if value.scope is not None or value is value.graph.absent:
            return self.aliases.get(value, value.name)
        if value.op == TWIN and self._name_twin:
            return self._name_twin(value)
        return self.written.get(value) or self._top.written.get(value)

    def name(self, value: Value, wanted: str = "") -> str:
        """Write what the value needs and return its name, which is `wanted` if that is given."""
        known, written = self._known, self.written
        waiting = [value] if known(value) is None else []
        while waiting:
            spelled = waiting[-1]
            if self.avoids_extremes:
                spelled = builder_of(spelled).without_extreme(spelled)
            node = spelled.node
            assert node is not None
            inputs = []
            for each in _planned_inputs(node) if node.attributes else node.inputs:
                if (name := written.get(each) or known(each)) is None:
                    waiting.append(each)
                    break
                inputs.append(name)
            else:
                current = waiting.pop()
                self._write(node, inputs, spelled, "" if waiting else wanted)
                written[current] = written[spelled]
        name = known(value)
        assert name is not None
        if wanted and name != wanted:
            self._append("Identity", [name], [wanted], self._names.fresh(f"{self.stem}/Identity"))
        return wanted or name

    def own_name(self, value: Value) -> str:
        """A name that only this graph's outputs will use."""
        return self.name(value, self._names.fresh(f"{self.stem}/out"))

    def _write(self, node: Node, inputs: list[str], value: Value, wanted: str) -> None:
        if node.op == STENCIL:
            self._write_steps(node.attributes["stencil"], inputs, value, wanted)
            return
        stem = f"{self.stem}/{node.op.rpartition('::')[2]}"
        outputs = []
        for output in node.outputs:
            outputs.append(wanted if wanted and output is value else self._names.fresh(stem))
            self.written[output] = outputs[-1]
        rest = b""
        if node.attributes:
            listed = [self._attribute(*item) for item in sorted(node.attributes.items())]
            rest = onnx.NodeProto(attribute=listed).SerializeToString()
            del inputs[len(node.inputs) :]  # the rest are its subgraphs'
        # Node names are a namespace of their own, so a fresh value name serves for both.
        name = self._names.fresh(stem) if outputs[0] is wanted else outputs[0]
        self._append(node.op, inputs, outputs, name, rest)
        if node.op == "If":
            self.ifs.add(name)

    def _write_steps(self, stencil: Stencil, names: list[str], value: Value, wanted: str) -> None:
        for step in stencil.steps:
            name = self._names.fresh(f"{self.stem}/{step[0]}")
            names.append(wanted if wanted and step is stencil.steps[-1] else name)
            self._append(step[0], [names[at] for at in step[1]], names[-1:], name)
        self.written[value] = names[-1]

    def _append(
        self, op: str, inputs: list[str], outputs: list[str], name: str, rest: bytes = b""
    ) -> None:
        """As protobuf's bytes: a message for each of many thousand nodes is slow, and large."""
        message = _INPUT.join([b"", *map(counted, inputs)])
        message = _OUTPUT.join([message, *map(counted, outputs)])
        message += _NAME + counted(name) + _common_fields(op, self.rule) + rest
        self.nodes.append(header(1, len(message)) + message)

    def _attribute(self, name: str, content: Any) -> onnx.AttributeProto:
        if isinstance(content, Reference):
            return onnx.AttributeProto(name=name, type=content.kind, ref_attr_name=content.name)
        if isinstance(content, Body):
            content = self._graph(content)
        if content == ():
            return onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS)
        return onnx.helper.make_attribute(name, content)

    def _graph(self, body: Body) -> onnx.GraphProto:
        inner = Writer(self._names, self._name_twin, parent=self)
        outputs = [
            onnx.helper.make_tensor_value_info(inner.own_name(value), value.dtype, None)
            for value in body.outputs
        ]
        graph = onnx.GraphProto(name=self._names.fresh(f"{self.stem}/body"), output=outputs)
        set_nodes(graph, inner.nodes)
        return graph
