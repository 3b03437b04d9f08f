"""Sends a second value into or out of a subgraph, along the way that a port goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx

from onnx_stable._build.builder import builder_of
from onnx_stable._graph.ports import TWIN, state_count, state_sources
from onnx_stable._graph.shapes import assume_shape, shape_of
from onnx_stable._graph.values import Value


def twin(port: Value, payloads: Sequence[Value]) -> Value:
    """What comes through `port` when its sources are swapped for these, of the same shapes."""
    value = builder_of(port).op(TWIN, port, *payloads)
    value.dtype = payloads[0].dtype
    return assume_shape(value, shape_of(port))


def state_twin(
    state: Value, part: str, dtype: int, payloads: Callable[[], Sequence[Value]]
) -> Value:
    """A second state beside a body's own. Its next value reads it, so that is planned later."""
    builder = builder_of(state)
    value = builder.op(TWIN, state, part=part, dtype=dtype)
    value.dtype = dtype
    builder.carried.setdefault(value, payloads)  # an accepted site may rely on the first
    return assume_shape(value, shape_of(state))


def payloads_of(value: Value) -> Sequence[Value]:
    """What a twin carries, for each source of its port."""
    later = builder_of(value).carried.get(value)
    return later() if later else value.inputs[1:]


def attach(twins: Sequence[tuple[Value, str, list[str]]], fresh_input: list[str]) -> None:
    """Add twins, each with its name and its payloads' names, to the one node that they all cross.

    Old inputs and outputs keep their order, but state has to go in before the scanned values.
    """
    added_states = 0
    for (value, name, payloads), spare in zip(twins, fresh_input, strict=True):
        port = value.inputs[0]
        scope = port.scope
        assert scope is not None
        node = port.node or scope.owner
        assert node is not None and node.proto is not None
        proto = node.proto
        body_name, result_name = spare, name
        if state_sources(port):
            body_name, result_name = name, spare
            port = node.outputs[scope.inputs.index(port) - 2 * (node.op == "Loop")]
        elif port.node is None:
            position = scope.inputs.index(port)
            proto.input.append(payloads[0])
            scope.graph.input.append(_declare(name, value, port.declared))
            _extend_settings(proto, "scan_input", position - state_count(node))
            next(a for a in proto.attribute if a.name == "num_scan_inputs").i += 1
            continue
        if node.op == "If":
            proto.output.append(name)
            for body, payload in zip(node.bodies.values(), payloads, strict=True):
                body.graph.output.append(_declare(payload, value, None))
            continue
        body, is_loop, states = node.bodies["body"], node.op == "Loop", state_count(node)
        old_type = body.outputs[port.index + is_loop].declared
        if port.index >= states:
            proto.output.append(name)
            body.graph.output.append(_declare(payloads[0], value, old_type))
            _extend_settings(proto, "scan_output", port.index - states)
            continue
        place = states + added_states
        added_states += 1
        carried_type = body.inputs[port.index + 2 * is_loop].declared
        proto.input.insert(place + 2 * is_loop, payloads[1])
        body.graph.input.insert(place + 2 * is_loop, _declare(body_name, value, carried_type))
        body.graph.output.insert(place + is_loop, _declare(payloads[0], value, old_type))
        proto.output.insert(place, result_name)


def _declare(name: str, value: Value, like: onnx.TypeProto | None) -> onnx.ValueInfoProto:
    info = onnx.ValueInfoProto(name=name, type=like)
    info.type.tensor_type.elem_type = value.dtype
    return info


def _extend_settings(proto: onnx.NodeProto, prefix: str, position: int) -> None:
    for attribute in proto.attribute:
        if attribute.name in (f"{prefix}_axes", f"{prefix}_directions") and attribute.ints:
            attribute.ints.append(attribute.ints[position])
