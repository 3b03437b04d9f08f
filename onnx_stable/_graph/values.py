"""Values, nodes and scopes: those read from a model and those planned for it look the same."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import onnx

if TYPE_CHECKING:
    from onnx_stable._graph.builder import Builder


_NO_BODIES: Mapping[str, Scope] = MappingProxyType({})


class Value:
    """One tensor. Arithmetic on values plans new nodes and leaves the model as it is."""

    __slots__ = (
        "builder",
        "declared",
        "dtype",
        "index",
        "inputs",
        "memo",
        "name",
        "node",
        "op",
        "readers",
        "same",
        "scope",
        "serial",
        "tensor",
    )

    def __init__(self, builder: Builder, node: Node | None = None, index: int = 0) -> None:
        self.builder = builder
        self.memo = builder.memo
        self.serial: int = next(builder.serials)
        self.node = node
        self.index = index
        # What rules see. The operator is blank for a node that a rule made, which is stable.
        self.op: str = node.op if node and not node.stable else ""
        self.inputs: tuple[Value, ...] = node.inputs if node else ()
        self.dtype = 0
        self.name = ""
        self.scope: Scope | None = None  # None while the value is only planned
        self.same = self  # the first value known to be equal to this one
        self.readers: list[Node] = []
        self.tensor: onnx.TensorProto | None = None  # set if the caller cannot override it
        self.declared: onnx.TypeProto | None = None

    def hide(self) -> None:
        """Look as the value will when the rewritten model is read again."""
        self.op, self.inputs = "", ()

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default) if self.node else default

    def optional_input(self, position: int) -> Value | None:
        if position < len(self.inputs) and self.inputs[position] is not self.builder.absent:
            return self.inputs[position]
        return None

    def __add__(self, other: Value | float) -> Value:
        if isinstance(other, Value) and other.op == "Neg":
            return self - other.inputs[0]
        return self if other == 0 else self.builder.arithmetic("Add", self, other)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __sub__(self, other: Value | float) -> Value:
        return self if other == 0 else self.builder.arithmetic("Sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.builder.arithmetic("Sub", other, self)

    def __mul__(self, other: Value | float) -> Value:
        if other == 1:
            return self
        return -self if other == -1 else self.builder.arithmetic("Mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __truediv__(self, other: Value | float) -> Value:
        return self.builder.arithmetic("Div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.arithmetic("Div", other, self)

    def __lt__(self, other: Value | float) -> Value:
        return self.builder.arithmetic("Less", self, other)

    def __gt__(self, other: Value | float) -> Value:
        return self.builder.arithmetic("Greater", self, other)

    def __and__(self, other: Value) -> Value:
        return self.builder.op("And", self, other)

    def __neg__(self) -> Value:
        return self.inputs[0] if self.op == "Neg" else self.builder.op("Neg", self)

    def __abs__(self) -> Value:
        return self.builder.op("Abs", self.inputs[0] if self.op in ("Neg", "Abs") else self)


class Node:
    """One operator call. Outside the default domain, `op` is "domain::name"."""

    __slots__ = ("_attributes", "bodies", "inputs", "op", "outputs", "proto", "reads", "stable")

    def __init__(
        self,
        op: str,
        inputs: tuple[Value, ...],
        proto: onnx.NodeProto | None = None,
        attributes: dict[str, Any] | None = None,
    ) -> None:
        self.op = op
        self.inputs = inputs  # each one the first of its equals, so rules can compare by identity
        self.reads = inputs  # as the file names them
        self.outputs: list[Value] = []
        self.proto = proto
        self.stable = False
        self.bodies: Mapping[str, Scope] = _NO_BODIES
        self._attributes = attributes

    @property
    def attributes(self) -> dict[str, Any]:
        if self._attributes is None:
            assert self.proto is not None
            self._attributes = {a.name: _python_value(a) for a in self.proto.attribute}
        return self._attributes

    @property
    def settings(self) -> Hashable:
        """The attributes as a key. Messages cannot be hashed, so they count by identity."""
        if not self.attributes:
            return ()
        return tuple(
            (name, value if isinstance(value, _HASHABLE) else id(value))
            for name, value in sorted(self.attributes.items())
        )

    @property
    def label(self) -> str:
        name = self.proto.name if self.proto else ""
        return name or next((output.name for output in self.outputs if output.name), self.op)


@dataclass(eq=False)
class Scope:
    """A graph of the model: the main one, or a body of an If, Loop or Scan."""

    graph: onnx.GraphProto
    parent: Scope | None = None
    owner: Node | None = None
    label: str = ""
    depth: int = 0
    nodes: list[Node] = field(default_factory=list)  # sorted
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)

    def find(self, name: str) -> Value | None:
        scope: Scope | None = self
        while scope:
            if name in scope.values:
                return scope.values[name]
            scope = scope.parent
        return None


@dataclass(frozen=True, eq=False)
class Body:
    """A planned subgraph. `outer` is computed before it, and the rest of what it needs inside."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    outer: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Reference:
    """In a function's body, stands for an attribute of the calling node."""

    name: str
    kind: onnx.AttributeProto.AttributeType


_HASHABLE = (int, float, bytes, str, tuple, Reference)


def _python_value(attribute: onnx.AttributeProto) -> Any:
    if attribute.type in (attribute.INTS, attribute.FLOATS, attribute.STRINGS):
        return (*attribute.ints, *attribute.floats, *attribute.strings)
    if attribute.type == attribute.UNDEFINED or attribute.ref_attr_name:
        return attribute
    return onnx.helper.get_attribute_value(attribute)
