"""Plans nodes in the model's own opset. Nothing planned reaches the model unless it is emitted."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, cast

import numpy as np
import onnx

from onnx_stable._analysis.facts import length_along
from onnx_stable._analysis.idioms import without_casts
from onnx_stable._graph.constants import numpy_type, uniform
from onnx_stable._graph.dims import Axes, Shape, covers
from onnx_stable._graph.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT64,
    infer_dtype,
    is_float,
    same_typed_inputs,
    schema_of,
    working_type,
)
from onnx_stable._graph.formats import largest, smallest_normal
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.operators import DOMAIN, POINTWISE, PRODUCTS, REDUCING
from onnx_stable._graph.shapes import assume_shape, rank_of, shape_of, shape_source
from onnx_stable._graph.values import NO_ATTRIBUTES, Body, Context, Node, Reference, Value
from onnx_stable._target import Target

_FIRST_OPSET = {"Expand": 8, "Sign": 9, "Where": 9, "Range": 11, "Einsum": 12}
# Ops whose result can fit if an input does not, and the other way round.
_SHRINKING, _GROWING = ("Log1p", "WeightedLogSumExp", "Softmax", "Grad"), ("Erfcx", "Expm1")
CAST_LIKE_OPSET = 15
_TYPED_AS_FIRST = frozenset(["Abs", "Add", "Div", "Exp", "Log", "Max", "Min", "Mul", "Neg", "Sub"])
END = 2**63 - 1


class Builder:
    """Knows each opset's spelling and which types onnxruntime runs it in.

    Asking twice for the same node gives the same value, so sites share their work.
    """

    def __init__(self, graph: Context, target: Target) -> None:
        self.graph, self.target, self.opset = graph, target, target.opset
        graph.planner = self
        self.functions: dict[str, onnx.FunctionProto] = {}
        self.has_branched = False
        self.blends = not target.custom  # the library has a quick Where, in its tiles
        self.carried: dict[Value, Callable[[], Sequence[Value]]] = {}  # by the twins of states
        self.is_site: Callable[[Value], bool] = lambda value: False  # the plan answers this
        self.held: dict[Value, str] = {}  # the sites that a hold keeps as they are, and why
        self._planned: dict[Hashable, Node] = {}
        self._constants: dict[Hashable, Value] = {}

    def has(self, op: str) -> bool:
        return schema_of(op, self.opset) is not None

    def node(
        self, op: str, inputs: Sequence[Value], attributes: dict[str, Any], outputs: int = 1
    ) -> list[Value]:
        if self.opset < _FIRST_OPSET.get(op, 0):
            raise Unsupported(
                f"its stable form needs {op}, which came with opset {_FIRST_OPSET[op]}; "
                "export at a newer opset"
            )
        if not attributes and op in _TYPED_AS_FIRST:
            return [self.op(op, *inputs)]
        node = Node(op, tuple(inputs), attributes=attributes)
        known = self._planned.setdefault((op, node.inputs, node.settings, outputs), node)
        if known is node:
            for position in range(outputs):
                value = Value(self.graph, node, position)
                value.dtype = infer_dtype(value, node)
                node.outputs.append(value)
        return known.outputs

    def op(self, op: str, *inputs: Value, **attributes: Any) -> Value:
        if attributes or op not in _TYPED_AS_FIRST:
            return self.node(op, inputs, attributes)[0]
        node = self._planned.get(key := (op, inputs))  # most nodes, so they go a short way
        if node is None:
            node = self._planned[key] = Node(op, inputs, None, NO_ATTRIBUTES)
            node.outputs = [Value(self.graph, node, 0, inputs[0].dtype or inputs[-1].dtype)]
        return node.outputs[0]

    def forget(self) -> None:
        """Free the table through which sites share their work."""
        self._planned.clear()

    def repeat(self, value: Value, inputs: Sequence[Value]) -> Value:
        """The operation that made `value`, on other inputs."""
        node = value.node
        assert node is not None
        if node.op == "Div" and is_float(inputs[1]):
            return self._quotient(*inputs)
        return self.node(node.op, inputs, node.attributes, len(node.outputs))[value.index]

    def placeholder(self, dtype: int, shape: Shape | None = None) -> Value:
        value = Value(self.graph, dtype=dtype)
        return value if shape is None else assume_shape(value, shape)

    def adopt(self, function: onnx.FunctionProto) -> bool:
        """May the function be called? A model holds one body under each name."""
        held = self.functions.get(function.name)
        held = held or self.graph.functions.get(f"{DOMAIN}::{function.name}", function)
        self.functions[function.name] = held
        return held is function or (held.node, held.attribute) == (
            function.node,
            function.attribute,
        )

    # Constants and types

    def constant(self, content: float | tuple[int, ...], dtype: int) -> Value:
        # -0.0 is not 0.0
        key = content or repr(content if isinstance(content, tuple) else float(content)), dtype
        if key not in self._constants:
            with np.errstate(over="ignore"):
                tensor = onnx.numpy_helper.from_array(np.array(content).astype(numpy_type(dtype)))
            self._constants[key] = self.op("Constant", value=tensor)
            self._constants[key].tensor = tensor
        return self._constants[key]

    def integers(self, *numbers: int) -> Value:
        return self.constant(numbers, INT64)

    def cast(self, value: Value, dtype: int) -> Value:
        if value in self.graph.defaults and math.prod(self.graph.defaults[value].dims) == 1:
            # onnxscript takes a default of 0 or 1 for a constant, and deletes its Add or Mul.
            value = self.copy(value)
        if value.dtype == dtype:
            return value
        if value.op == "Cast" and not value.scope and value.inputs[0].dtype == dtype in HALVES:
            # onnxruntime drops a Cast up and back down, and forgets the subgraphs that read it.
            return value.inputs[0]
        if dtype in HALVES and (direct := self._in_half_precision(value, dtype)):
            return direct
        return self.op("Cast", value, to=dtype)

    def copy(self, value: Value) -> Value:
        """The value under another name. Optimisers would remove an Identity."""
        op = "Not" if value.dtype == BOOL else "Neg"
        return self.op(op, self.op(op, value))

    def _in_half_precision(self, value: Value, dtype: int) -> Value | None:
        """Custom ops compute in float32 by themselves, so a lone one needs no Casts."""
        node = value.node
        if not node or node.proto or not node.op.startswith(f"{DOMAIN}::"):
            return None
        if self.opset < CAST_LIKE_OPSET:  # its function could not widen the inputs
            return None
        if node.op.endswith(_GROWING) and dtype == FLOAT16:  # the next site may read it unrounded
            return None
        if not all(each.op == "Cast" and each.inputs[0].dtype == dtype for each in node.inputs):
            return None
        inputs = [each.inputs[0] for each in node.inputs]
        is_computed = any(each.op in POINTWISE | REDUCING | PRODUCTS for each in inputs)
        can_fit = node.op.endswith(_SHRINKING) or any(map(self.is_site, inputs))
        if is_computed and can_fit and dtype == FLOAT16:
            return None  # up to a Cast, the CPU provider keeps a large input in float32
        result = self.repeat(value, inputs)
        if value in self.graph.assumed:
            assume_shape(result, shape_of(value))
        self.graph.forms[result] = self.graph.forms.get(value, (node.op, node.inputs))
        return result

    def working_type(self, *values: Value) -> int:
        unknown = FLOAT64 if FLOAT64 in self.graph.dtypes else FLOAT32
        return working_type(*(value.dtype or unknown for value in values))

    def widened(self, value: Value) -> Value:
        return self.cast(value, self.working_type(value))

    def cast_like(self, value: Value, like: Value) -> Value:
        if like.dtype:
            return self.cast(value, like.dtype)
        source = like
        while sources := same_typed_inputs(source):
            source = sources[0]
        if source is like or self.opset < CAST_LIKE_OPSET:
            raise Unsupported(
                "its element type is unknown; record it in the graph's value_info, or export at "
                "opset 15 or newer"
            )
        return self.op("CastLike", value, source)

    # Elementwise

    def arithmetic(self, op: str, a: Value | float, b: Value | float) -> Value:
        if type(a) is not Value or type(b) is not Value:
            a, b = self._operands(a, b)
        return self._quotient(a, b) if op == "Div" else self.op(op, a, b)

    def _quotient(self, a: Value, b: Value) -> Value:
        """onnxruntime's optimiser turns (1 / a) * (1 / b) into a model that does not load."""
        number = without_casts(a)
        is_one = number.tensor is not None and uniform(number) == 1
        if is_one and (not shape_of(number) or covers(shape_of(b), shape_of(number))):
            return self.op("Reciprocal", b)
        return self.op("Div", a, b)

    def _operands(self, a: Value | float, b: Value | float) -> tuple[Value, Value]:
        if isinstance(a, Value):
            return a, b if isinstance(b, Value) else self.constant(b, a.dtype)
        assert isinstance(b, Value)
        return self.constant(a, b.dtype), b

    def maximum(self, a: Value, b: Value | float) -> Value:
        if self.opset >= 8:
            return self.arithmetic("Max", a, b)
        if b == 0:
            return self.op("Relu", a)
        if a.dtype == FLOAT32 and not isinstance(b, Value):
            return self.clip(a, b, math.inf)
        if a.dtype == FLOAT32 and isinstance(b, Value) and shape_of(a) == shape_of(b):
            return self.op("Max", a, b)
        raise Unsupported("its stable form needs the Max of opset 8; export at a newer opset")

    def minimum(self, a: Value, b: Value | float) -> Value:
        return self.arithmetic("Min", a, b) if self.opset >= 8 else -self.maximum(-a, -b)

    def clip(self, x: Value, low: float, high: float) -> Value:
        if self.opset >= 12 or (self.opset == 11 and x.dtype == FLOAT32):
            return self.op("Clip", x, self.constant(low, x.dtype), self.constant(high, x.dtype))
        # A float16 converter adapts a limit that is a tensor, but not one that is an attribute.
        is_adapted = self.opset >= 8 and low > -math.inf and largest(FLOAT16) < high < math.inf
        if self.opset < 11 and x.dtype == FLOAT32 and not is_adapted:
            return self.op("Clip", x, min=float(low), max=float(high))
        if self.opset < 8:
            return self.minimum(self.maximum(x, low), high)
        # With the limits second, onnxscript would make a Clip that this opset does not have.
        return self.arithmetic("Min", high, self.arithmetic("Max", low, x))

    def without_extreme(self, value: Value) -> Value:
        """The same without Max or Min, around which the float16 converter puts Casts.

        It misplaces them in a subgraph, and omits some after an operator that onnx cannot type.
        """
        if value.op not in ("Max", "Min") or len(value.inputs) != 2 or self.opset < 9:
            return value
        (a, b), is_max = value.inputs, value.op == "Max"
        a, b = (a, b) if a.tensor is None else (b, a)
        limit = uniform(b) if b.tensor is not None and not b.tensor.dims else None
        if limit is not None and (self.opset >= 12 or a.dtype == FLOAT32):
            return self.clip(a, *((limit, math.inf) if is_max else (-math.inf, limit)))
        wins = b > a if is_max else b < a
        if limit is None:
            wins = self.op("Or", wins, self.op("Not", is_number(b)))
        return self.where(wins, b, a)

    def where(self, condition: Value, a: Value | float, b: Value | float) -> Value:
        return self.op("Where", condition, *self._operands(a, b))

    def near_zero(
        self, x: Value, edge: float, series: Callable[[Value], Value], elsewhere: Value
    ) -> Value:
        """The series within the edge. `elsewhere` has to be finite there too."""
        is_near = abs(x) < edge
        if self.has("Where") and not self.blends:
            return self.where(is_near, series(x), elsewhere)
        # On mixed data, onnxruntime's Where takes as long as thirty products.
        near = self.cast(is_near, x.dtype)
        return near * series(self.clip(x, -edge, edge)) + (1 - near) * elsewhere

    def one_where(self, condition: Value, dtype: int) -> Value:
        """1 where the condition holds, else 0."""
        if self.blends or not self.has("Where"):
            return self.cast(condition, dtype)
        return self.where(condition, self.constant(1, dtype), 0)

    def keep_where(self, condition: Value, x: Value) -> Value:
        """x where the condition holds, else 0. Before opset 9 a NaN in x stays either way."""
        if self.has("Where"):
            return self.where(condition, x, 0)
        limit = 1 / (1 - self.cast(condition, x.dtype)) - 1
        return self.maximum(self.minimum(x, limit), -limit)

    # Shapes

    def shape(self, value: Value) -> Value:
        shape = shape_of(value)
        sizes = tuple(size for size in shape if isinstance(size, int))
        if isinstance(shape, tuple) and len(sizes) == len(shape) and self.opset >= 9:
            return self.integers(*sizes)
        return self.op("Shape", value)

    def size_along(self, value: Value, axis: int) -> Value:
        """A scalar. A constant where possible, since a GPU leaves shape arithmetic to the CPU."""
        if (known := length_along(shape_of(value), Axes((axis,)))) is not None:
            return self.constant(known, INT64)
        return self.squeeze(self.slice(self.shape(value), 0, axis, axis + 1 or END), (0,))

    def spread(self, value: Value, like: Value) -> Value:
        """Broadcast against another tensor's shape."""
        if covers(shape_of(value), shape_of(like)):
            return value
        return self.op("Expand", value, self.shape(like))

    def slice(self, value: Value, axis: int, start: int, end: int) -> Value:
        if self.opset < 10:
            return self.op("Slice", value, starts=(start,), ends=(end,), axes=(axis,))
        return self.op("Slice", value, *(self.integers(each) for each in (start, end, axis)))

    def squeeze(self, value: Value, axes: tuple[int, ...]) -> Value:
        return self._with_axes("Squeeze", value, self.from_front(axes, rank_of(value)))

    def unsqueeze(self, value: Value, axes: tuple[int, ...]) -> Value:
        rank = rank_of(value)
        return self._with_axes("Unsqueeze", value, self.from_front(axes, rank and rank + len(axes)))

    def _with_axes(self, op: str, value: Value, axes: tuple[int, ...]) -> Value:
        if not axes:
            return value
        if self.opset < 13:
            return self.op(op, value, axes=axes)
        return self.op(op, value, self.integers(*axes))

    @staticmethod
    def from_front(axes: tuple[int, ...], rank: int | None) -> tuple[int, ...]:
        """Negative axes need opset 11, and onnxruntime before 1.32 ignores them if x is empty."""
        return tuple(axis % rank for axis in axes) if rank else axes

    def axis_if_vector(self, operand: Value, axis: int) -> Value:
        """[axis] if a matrix operand turns out to be a vector, else [], for Unsqueeze to take."""
        if self.opset < 13:
            raise Unsupported("the rank of a matrix operand is unknown")
        rank = self.op("Shape", self.op("Shape", shape_source(operand)))
        return self.op("Slice", self.integers(axis), rank - 1, self.integers(1))

    def swap_last_axes(self, value: Value) -> Value:
        rank = rank_of(value)
        if rank is None:
            return self.op("Einsum", value, equation="...ij->...ji")
        return self.op("Transpose", value, perm=(*range(rank - 2), rank - 1, rank - 2))

    # Reductions

    def reduce(
        self, op: str, x: Value, axes: Axes, keep: bool | Reference = True, as_written: bool = False
    ) -> Value:
        """A maximum of the model's own is `as_written`: a runtime drops a NaN by its position."""
        if axes.listed == ():
            return x
        if axes.onward_from is not None:
            raise Unsupported("the axes of this Softmax depend on a rank that is unknown")
        if op == "ReduceMax" and not as_written and not length_along(shape_of(x), axes):
            # onnxruntime 1.17 refuses the maximum of no elements, but not their minimum.
            return -self.reduce("ReduceMin", -x, axes, keep)
        attributes: dict[str, Any] = {"keepdims": int(keep) if isinstance(keep, bool) else keep}
        axes_are_input = self.opset >= (13 if op == "ReduceSum" else 18)
        inputs = [x]
        if isinstance(axes.given, Value):
            if not axes_are_input:
                return self._reduce_axis_by_axis(op, x, axes, keep)
            inputs.append(axes.given)
            attributes["noop_with_empty_axes"] = int(axes.empty_is_none)
        elif axes.given and axes_are_input:
            inputs.append(self.op("Constant", value_ints=axes.given))
        elif axes.listed and axes_are_input:
            inputs.append(self.integers(*self.from_front(axes.listed, rank_of(x))))
        elif axes.given or axes.listed:
            attributes["axes"] = axes.given or self.from_front(axes.listed or (), rank_of(x))
        return self.node(op, inputs, attributes)[0]

    def drop_axes(self, kept: Value, axes: Axes, keep: bool | Reference) -> Value:
        """Unless `keep`, remove the axes of size 1 that a reduction left."""
        if keep is True:
            return kept
        if axes.listed is not None and keep is False:
            return self.squeeze(kept, axes.listed)
        return self.reduce("ReduceSum", kept, axes, keep)

    def _reduce_axis_by_axis(self, op: str, x: Value, axes: Axes, keep: bool | Reference) -> Value:
        """From opset 13 to 17 only ReduceSum takes axes at run time."""
        rank, shape = rank_of(x), shape_of(x)
        if rank is None:
            raise Unsupported("its axes and its rank are both unknown; export at opset 18 or newer")
        are_hit = [self._is_among(axis, axes, rank) for axis in range(rank)]
        for axis, is_hit in enumerate(are_hit):
            x = self.where(is_hit, self.op(op, x, axes=(axis,), keepdims=1), x)
        # A Slice would fetch its ends from the GPU, which bars CUDA graphs.
        ones = self.spread(self.constant(1, INT64), x)
        for axis, is_hit in enumerate(are_hit):
            is_later = self.op("CumSum", ones, self.constant(axis, INT64)) > 1
            x = self.where(is_hit & is_later, 0, x)
        # The sum of one element; along an empty axis it is what gives the size 1.
        return self.reduce("ReduceSum", assume_shape(x, shape), axes, keep)

    def _is_among(self, axis: int, axes: Axes, rank: int) -> Value:
        """Does a sum bring a mark one step along this axis to the corner of a 2 x 2 x ... tensor?

        Comparing the axes themselves would copy them to the GPU, which bars CUDA graphs.
        """
        marks = self.integers(*(int(at == 1 << (rank - 1 - axis)) for at in range(1 << rank)))
        sums = self.reduce("ReduceSum", self.op("Reshape", marks, self.integers(*[2] * rank)), axes)
        flat = self.op("Reshape", sums, self.integers(-1))
        return self.op("Gather", flat, self.constant(0, INT64)) > 0

    def normalize(self, op: str, x: Value, axes: Axes) -> Value | None:
        """Softmax or LogSoftmax, if this opset's operator can run over exactly these axes."""
        if axes.onward_from is not None:
            return self.op(op, x, axis=axes.onward_from)
        if self.opset >= 13 and axes.single is not None:
            return self.op(op, x, axis=axes.single)
        if self.opset < 13 and axes.listed and axes.listed == tuple(range(-len(axes.listed), 0)):
            return self.op(op, x, axis=self.from_front(axes.listed, rank_of(x))[0])
        return None

    # Control flow

    def branch(
        self,
        condition: Value,
        then: Sequence[Value],
        otherwise: Sequence[Value],
        outer: Sequence[Value],
    ) -> list[Value]:
        """An If whose `then` is always right. Beyond `outer`, only the branch taken is computed."""
        if not self.target.control_flow:
            raise Unsupported("its stable form needs an If, which --no-control-flow forbids")
        self.has_branched = True
        bodies = {
            "then_branch": Body(tuple(then), tuple(outer)),
            "else_branch": Body(tuple(otherwise), tuple(outer)),
        }
        return _typed_like(self.node("If", [condition], bodies, len(then)), then)


def _typed_like(values: list[Value], models: Sequence[Value]) -> list[Value]:
    for value, model in zip(values, models, strict=True):
        value.dtype = model.dtype
    return values


class InGraph(Protocol):
    @property
    def graph(self) -> Context: ...


def builder_of(part: InGraph) -> Builder:
    return cast(Builder, part.graph.planner)


def exp(x: Value) -> Value:
    return builder_of(x).op("Exp", x)


def log(x: Value) -> Value:
    return builder_of(x).op("Log", x)


def floor(x: Value) -> Value:
    return builder_of(x).op("Floor", x)


def maximum(a: Value, b: Value | float) -> Value:
    return builder_of(a).maximum(a, b)


def minimum(a: Value, b: Value | float) -> Value:
    return builder_of(a).minimum(a, b)


def clip(x: Value, low: float, high: float) -> Value:
    return builder_of(x).clip(x, low, high)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    return builder_of(condition).where(condition, a, b)


def near_zero(x: Value, edge: float, series: Callable[[Value], Value], elsewhere: Value) -> Value:
    return builder_of(x).near_zero(x, edge, series, elsewhere)


def saturated(x: Value) -> Value:
    """x, with the largest finite number for an infinity. A float16 converter adapts that limit."""
    return clip(x, -largest(x.dtype), largest(x.dtype))


def without_zero(size: Value) -> Value:
    """A magnitude, moved into the normal numbers. A float16 converter adapts both limits."""
    return clip(size, smallest_normal(size.dtype), largest(size.dtype))


def is_number(x: Value) -> Value:
    """OpenVINO's IsNaN overwrites its operand with 0 for the nodes that it is fused with."""
    return abs(x) > -1


def without_subnormals(x: Value) -> Value:
    """They have too few digits for a logarithm or a division. Nor is the 0 ever -0."""
    return where(abs(x) < smallest_normal(x.dtype), 0, x)


def unless_nan(x: Value, otherwise: Value) -> Value:
    return where(is_number(x), x, otherwise)


def is_minus_infinity(x: Value) -> Value:
    """Some runtimes make infinite constants finite, so none is used."""
    return x < -largest(x.dtype)
