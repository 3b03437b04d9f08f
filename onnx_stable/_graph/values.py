"""Values, nodes and scopes: those read from a model and those planned for it look the same."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, Protocol

import onnx
from numpy.typing import NDArray

from onnx_stable._graph.memo import Memo

Array = NDArray[Any]
Tensor = onnx.TensorProto | onnx.SparseTensorProto
TensorReader = Callable[[onnx.TensorProto], Array | None]
# The way to a subgraph: for each node around it, that node's key and the attribute's name.
Path = tuple[tuple[str, str], ...]
Address = tuple[Path, str]

NO_ATTRIBUTES: dict[str, Any] = {}  # shared by most nodes
_NO_READERS: list[Node] = []  # shared by the planned values
_NO_BODIES: Mapping[str, Scope] = MappingProxyType({})


class Planner(Protocol):
    """Whoever turns arithmetic on values into planned nodes."""

    def op(self, op: str, *inputs: Value) -> Value: ...

    def arithmetic(self, op: str, a: Value | float, b: Value | float) -> Value: ...


class Context:
    """What all the values of one model, or of one function body, have in common."""

    planner: Planner

    def __init__(self, opset: int, read_tensor: TensorReader | None = None) -> None:
        self.opset = opset
        self.read_tensor: TensorReader = read_tensor or (lambda tensor: None)
        self.memo = Memo()
        self.serials = itertools.count()
        self.absent = Value(self)  # an optional input that is left out
        self.absent.readers = []
        self.functions: dict[str, onnx.FunctionProto] = {}  # by "domain::name"
        self.defaults: dict[Value, Tensor] = {}  # of the inputs that the caller may leave out
        self.dtypes: set[int] = set()  # all that the model has
        self.operators: set[str] = set()  # likewise
        self.assumed: dict[Value, Any] = {}  # the shapes of planned values that inference misses
        self.symbols: dict[Hashable, int] = {}  # for sizes that are not known
        self.forms: dict[Value, tuple[str, tuple[Value, ...]]] = {}  # named forms, with operands

    @property
    def users(self) -> Mapping[Value, list[Node]]:
        """The nodes that need each value as the file names it, in a subgraph or themselves."""
        return {}

    @property
    def live(self) -> set[Value]:
        """The values that an output needs."""
        return set()


class Value:
    """One tensor. Arithmetic on values plans new nodes and leaves the model as it is."""

    __slots__ = (
        "declared",
        "dtype",
        "graph",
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

    def __init__(
        self, graph: Context, node: Node | None = None, index: int = 0, dtype: int = 0
    ) -> None:
        self.graph = graph
        self.memo = graph.memo
        self.serial: int = next(graph.serials)
        self.node = node
        self.index = index
        self.op: str = node.op if node else ""
        self.inputs: tuple[Value, ...] = node.inputs if node else ()
        self.dtype = dtype
        self.name = ""
        self.scope: Scope | None = None  # None while the value is only planned
        self.same = self  # the first value known to be equal to this one
        self.readers: list[Node] = _NO_READERS
        self.tensor: Tensor | None = None  # its contents, if the caller cannot override them
        self.declared: onnx.TypeProto | None = None

    def hide(self) -> None:
        """Look as a value of which nothing is known."""
        self.op, self.inputs = "", ()

    @property
    def step(self) -> Node | None:
        """The node that has to run to make it: none for an input or a constant."""
        return self.node if self.tensor is None else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.operands if self.node else ()

    @property
    def address(self) -> Address:
        return self.scope.path if self.scope else (), self.name

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default) if self.node else default

    def optional_input(self, position: int) -> Value | None:
        if position < len(self.inputs) and self.inputs[position] is not self.graph.absent:
            return self.inputs[position]
        return None

    def __add__(self, other: Value | float) -> Value:
        if isinstance(other, Value) and other.op == "Neg":
            return self - other.inputs[0]
        return self if other == 0 else self.graph.planner.arithmetic("Add", self, other)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __sub__(self, other: Value | float) -> Value:
        return self if other == 0 else self.graph.planner.arithmetic("Sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.graph.planner.arithmetic("Sub", other, self)

    def __mul__(self, other: Value | float) -> Value:
        if other == 1:
            return self
        return -self if other == -1 else self.graph.planner.arithmetic("Mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __truediv__(self, other: Value | float) -> Value:
        return self.graph.planner.arithmetic("Div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.graph.planner.arithmetic("Div", other, self)

    def __pow__(self, power: float) -> Value:
        if power in (1, 2):
            return self if power == 1 else self * self
        planner = self.graph.planner
        return planner.op("Sqrt", self) if power == 0.5 else planner.arithmetic("Pow", self, power)

    def __lt__(self, other: Value | float) -> Value:
        return self.graph.planner.arithmetic("Less", self, other)

    def __gt__(self, other: Value | float) -> Value:
        """Mirrored, because OpenVINO's Greater is true for a NaN."""
        return self.graph.planner.arithmetic("Less", other, self)

    def __and__(self, other: Value) -> Value:
        return self.graph.planner.op("And", self, other)

    def __neg__(self) -> Value:
        return self.inputs[0] if self.op == "Neg" else self.graph.planner.op("Neg", self)

    def __abs__(self) -> Value:
        return self.graph.planner.op("Abs", self.inputs[0] if self.op in ("Neg", "Abs") else self)


class Node:
    """One operator call. Outside the default domain, `op` is "domain::name"."""

    __slots__ = ("attributes", "bodies", "inputs", "op", "outputs", "proto", "reads")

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
        self.bodies: Mapping[str, Scope] = _NO_BODIES
        if attributes is None:
            assert proto is not None
            attributes = {each.name: _python_value(each) for each in proto.attribute}
        self.attributes: dict[str, Any] = attributes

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
    def operands(self) -> tuple[Value, ...]:
        """Each value that must exist before it runs, those that its subgraphs read included."""
        captured = (value for body in self.bodies.values() for value in body.captures)
        return tuple(value for value in dict.fromkeys((*self.reads, *captured)) if value.scope)

    @property
    def key(self) -> str:
        """The first output: unlike the node's name, it is always there and unique."""
        return next((output.name for output in self.outputs if output.name), "")

    @property
    def label(self) -> str:
        return (self.proto.name if self.proto else "") or self.key or self.op

    @property
    def message(self) -> onnx.NodeProto:
        assert self.proto is not None, "a planned node has no message"
        return self.proto


@dataclass(eq=False)
class Scope:
    """A graph of the model: the main one, or a body of an If, Loop or Scan."""

    graph: onnx.GraphProto
    parent: Scope | None = None
    owner: Node | None = None
    attribute: str = ""  # the owner's, which holds this graph
    depth: int = 0
    nodes: list[Node] = field(default_factory=list)  # sorted
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)

    @cached_property
    def path(self) -> Path:
        if not (self.parent and self.owner):
            return ()
        return (*self.parent.path, (self.owner.key, self.attribute))

    @cached_property
    def label(self) -> str:
        if not (self.parent and self.owner):
            return ""
        own = f"{self.owner.message.name or self.owner.op}.{self.attribute}"
        return f"{self.parent.label}/{own}".lstrip("/")

    @cached_property
    def steps(self) -> list[Node]:
        """The nodes but for the constants."""
        return [node for node in self.nodes if not node.outputs or node.outputs[0].tensor is None]

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        """What it reads from the graphs around it."""
        read = (*(value for node in self.nodes for value in node.operands), *self.outputs)
        return tuple(dict.fromkeys(value for value in read if value.scope is not self))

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
    if attribute.type == attribute.STRING:
        return attribute.s.decode(errors="replace")
    return onnx.helper.get_attribute_value(attribute)


def op_of(value: Value) -> str:
    return value.step.op if value.step else ""
