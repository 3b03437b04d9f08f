"""Plans nodes, constants and casts. Nothing planned reaches the model unless it is emitted."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx

from onnx_stable._analysis.idioms import without_casts
from onnx_stable._graph.constants import numpy_type, uniform
from onnx_stable._graph.dims import Shape, covers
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
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.operators import DOMAIN, POINTWISE, PRODUCTS, REDUCING
from onnx_stable._graph.shapes import assume_shape, shape_of
from onnx_stable._graph.values import NO_ATTRIBUTES, Context, Node, Value
from onnx_stable._target import Target

_FIRST_OPSET = {"Expand": 8, "Sign": 9, "Where": 9, "Range": 11, "Einsum": 12}
# Ops whose result can fit if an input does not, and the other way round.
_SHRINKING, _GROWING = ("Log1p", "WeightedLogSumExp", "Softmax", "Grad"), ("Erfcx", "Expm1")
CAST_LIKE_OPSET = 15
_TYPED_AS_FIRST = frozenset(["Abs", "Add", "Div", "Exp", "Log", "Max", "Min", "Mul", "Neg", "Sub"])


class NodeTable:
    """Asking twice for the same node gives the same value, so sites share their work."""

    def __init__(self, graph: Context, target: Target) -> None:
        self.graph, self.target, self.opset = graph, target, target.opset
        self.functions: dict[str, onnx.FunctionProto] = {}
        self.has_branched = False
        self.blends = not target.custom  # the library has a quick Where, in its tiles
        self.carried: dict[Value, Callable[[], Sequence[Value]]] = {}  # by the twins of states
        self.is_site: Callable[[Value], bool] = lambda value: False  # the plan answers this
        self.is_own_site = self.is_site  # and this: not just by carrying on an earlier one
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

    def _quotient(self, a: Value, b: Value) -> Value:
        """onnxruntime's optimiser turns (1 / a) * (1 / b) into a model that does not load."""
        number = without_casts(a)
        is_one = number.tensor is not None and uniform(number) == 1
        if is_one and (not shape_of(number) or covers(shape_of(b), shape_of(number))):
            return self.op("Reciprocal", b)
        is_total = b.op == "ReduceSum" and b.inputs[0].op == "Exp"
        if is_total and self.opset < 13 and a is not b.inputs[0]:
            b = abs(b)  # or OpenCV takes the quotient for a Softmax, whatever is divided
        return self.op("Div", a, b)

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
