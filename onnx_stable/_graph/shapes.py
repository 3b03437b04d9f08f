"""Shape inference on demand, which follows the shape arithmetic that exporters emit.

Declared shapes of inner values go stale when people edit a model, so only their rank is used,
and only where nothing else tells it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np
import onnx

from onnx_stable._graph import dims
from onnx_stable._graph.constants import numpy_type, stored
from onnx_stable._graph.dims import Axes, Dim, Shape
from onnx_stable._graph.dtypes import INT64, schema_of
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import (
    BROADCASTING,
    DOMAIN,
    POINTWISE,
    REDUCING,
    SAME_SHAPE,
    SELECTING,
)
from onnx_stable._graph.values import Context, Node, Reference, Value

_INTEGERS = (INT64, onnx.TensorProto.INT32)
_LONGEST_SHAPE = 32
ENDLESS = 2**31 - 2  # beyond this, the end of a Slice stands for that of its axis
_SLICE_OPERANDS = {"starts": None, "ends": None, "axes": (0,), "steps": (1,)}  # with defaults


def assume_shape(value: Value, shape: Shape) -> Value:
    """Record the shape of a planned value that inference cannot see into."""
    value.graph.assumed[value] = shape
    return value


def _unknown(value: Value, key: Hashable) -> frozenset[Hashable]:
    """The symbol for whatever `key` describes. It is a number, so that shapes never nest."""
    symbols = value.graph.symbols
    return frozenset([symbols.setdefault(key, len(symbols))])


def rank_of(value: Value) -> int | None:
    return dims.rank_of(shape_of(value))


@memoized
def shape_of(value: Value) -> Shape:
    if value in value.graph.assumed:
        return cast(Shape, value.graph.assumed[value])
    if value.same is not value:
        return shape_of(value.same)
    node = value.node if value.op else None
    if value.tensor is not None:
        return tuple(value.tensor.dims)
    shape = _of_given(value) if node is None else _of_output(value, node)
    if isinstance(shape, frozenset) and (sizes_declared := _declared(value)) is not None:
        return tuple(_unknown(value, (shape, axis)) for axis in range(len(sizes_declared)))
    return shape


def _declared(value: Value) -> list[int | None] | None:
    sizes = value.declared.tensor_type.shape.dim if value.declared else None
    if not sizes:  # onnxruntime lets any tensor pass for one that is declared a scalar
        return None
    if value.op in SAME_SHAPE or value.op in BROADCASTING or value.op in REDUCING:
        return None  # it must stay comparable with its inputs
    return [size.dim_value if size.dim_value > 0 else None for size in sizes]


def _of_given(value: Value) -> Shape:
    scope, sizes = value.scope, _declared(value)
    is_model_input = scope is not None and scope.parent is None and value.node is None
    if is_model_input and sizes is not None:  # the runtime enforces these
        return tuple(
            size or _unknown(value, (value.serial, axis)) for axis, size in enumerate(sizes)
        )
    return _unknown(value, value.serial)


def _of_output(value: Value, node: Node) -> Shape:
    op, inputs = node.op, node.inputs
    if op in SAME_SHAPE or flipped_axis(value):
        return shape_of(inputs[0])
    if op in BROADCASTING:
        return dims.broadcast(*[shape_of(each) for each in inputs])
    if op.startswith(f"{DOMAIN}::") and "MatMul" not in op:
        whole = dims.broadcast(*[shape_of(each) for each in inputs])
        if not op.endswith("LogSumExp"):
            return whole
        if isinstance(listed := value.attribute("axes", ()), tuple):
            return dims.reduced(whole, Axes.of(listed or None, whole), keeps_dims(value))
    if op in REDUCING:
        return dims.reduced(shape_of(inputs[0]), reduction_axes(value), keeps_dims(value))
    if op == "ConstantOfShape":
        return shape_held_by(inputs[0])
    if op == "Expand" and inputs[0].op == "Reshape" and inputs[0].inputs[1:] == inputs[1:]:
        return shape_of(inputs[0])
    if op == "Expand":
        return dims.broadcast(shape_of(inputs[0]), shape_held_by(inputs[1]))
    if op == "Reshape" and len(inputs) == 2 and (shape := _reshaped(value)) is not None:
        return shape
    if op == "If":
        ranks = {rank_of(body.outputs[value.index]) for body in node.bodies.values()}
        if len(ranks) == 1 and (rank := ranks.pop()) is not None:
            return tuple(_unknown(value, (value.serial, axis)) for axis in range(rank))
    return _by_schema(value, node)


def keeps_dims(reduction: Value) -> bool:
    return bool(reduction.attribute("keepdims", 1))


def reduction_axes(reduction: Value) -> Axes:
    shape = shape_of(reduction.inputs[0])
    listed = reduction.attribute("axes", ())
    if isinstance(listed, Reference):
        return Axes(given=listed)
    empty_is_none = bool(reduction.attribute("noop_with_empty_axes", 0))
    if given := reduction.optional_input(1):
        listed = integers(given)
        if listed is None:
            return Axes(given=given, empty_is_none=empty_is_none)
    return Axes.of(listed if listed or empty_is_none else None, shape)


def softmax_axes(softmax: Value) -> Axes:
    flattens = softmax.graph.opset < 13
    first = softmax.attribute("axis", 1 if flattens else -1)
    if first < 0:
        return Axes(tuple(range(first, 0)) if flattens else (first,))
    shape = shape_of(softmax.inputs[0])
    if not flattens:
        return Axes.of((first,), shape)
    if isinstance(shape, tuple) and first < len(shape):
        return Axes.of(tuple(range(first, len(shape))), shape)
    return Axes(onward_from=first)


def slicing(value: Value) -> list[Sequence[int] | None]:
    """The starts, ends, axes and steps of a Slice, each if it is known."""
    return [
        integers(x) if (x := value.optional_input(at)) else value.attribute(name, default)
        for at, (name, default) in enumerate(_SLICE_OPERANDS.items(), 1)
    ]


def flipped_axis(value: Value) -> int | None:
    """The axis, from the end, of a Slice that only turns one round."""
    if value.op != "Slice" or not value.optional_input(4):
        return None
    starts, ends, along, steps = slicing(value)
    if not (starts == steps == (-1,) and ends and along):
        return None
    shape = shape_of(value.inputs[0])
    axes = Axes.of(tuple(along), shape)
    if not (isinstance(shape, tuple) and axes.single and -axes.single <= len(shape)):
        return None
    length = shape[axes.single]
    return axes.single if -ends[0] > (length if isinstance(length, int) else ENDLESS) else None


def positions_taken(value: Value, axis: int) -> list[int] | None:
    """By a Slice, a Split or a Gather, if it selects along this axis alone and keeps the rank."""
    shape, node = shape_of(value.inputs[0]), value.node
    if not isinstance(shape, tuple) or not isinstance(length := shape[axis], int) or not node:
        return None
    along: Sequence[int] | None = (value.attribute("axis", 0),)
    positions = None
    if value.op == "Slice":
        starts, ends, along, steps = slicing(value)
        if starts and ends and steps and len(starts) == 1 and steps[0] > 0:
            positions = [*range(length)[starts[0] : ends[0] : steps[0]]]
    elif value.op == "Split":
        parts = (shape_of(each) for each in node.outputs[: value.index + 1])
        sizes = [each[axis] if isinstance(each, tuple) else None for each in parts]
        if len(known := [size for size in sizes if isinstance(size, int)]) == len(sizes):
            positions = [*range(sum(known[:-1]), sum(known))]
    elif value.op == "Gather" and rank_of(value.inputs[1]) == 1:
        indices = stored(value.inputs[1])
        positions = None if indices is None else (indices % length).tolist()
    return positions if along and Axes.of(tuple(along), shape) == Axes.of((axis,), shape) else None


def shape_held_by(sizes: Value) -> Shape:
    """The shape that a one-dimensional tensor of sizes spells."""
    if sizes.op == "Shape" and sizes.node and not sizes.node.attributes:
        return shape_of(sizes.inputs[0])
    listed = _entries(sizes)
    return _unknown(sizes, (sizes.serial, "spelled")) if listed is None else listed


def integers(value: Value) -> tuple[int, ...] | None:
    """The elements of a short constant integer tensor."""
    listed = _entries(value)
    if listed is None:
        return None
    known = tuple(entry for entry in listed if isinstance(entry, int))
    return known if len(known) == len(listed) else None


@memoized
def _entries(value: Value) -> tuple[Dim, ...] | None:
    """The elements of a scalar or short vector of integers, each a number or a symbol."""
    shape = shape_of(value) if value.dtype in _INTEGERS else None
    if not isinstance(shape, tuple) or len(shape) > 1:
        return None
    length = shape[0] if shape else 1
    if not isinstance(length, int) or length > _LONGEST_SHAPE:
        return None
    if (array := stored(value)) is not None:
        return tuple(int(entry) for entry in array.flat)
    listed = _computed_entries(value)
    if listed is None or len(listed) != length:
        return tuple(
            _unknown(value, (value.serial, "entry", position)) for position in range(length)
        )
    return listed


def _computed_entries(value: Value) -> tuple[Dim, ...] | None:
    op = value.op
    if op == "Shape":
        shape = shape_of(value.inputs[0])
        window = slice(value.attribute("start"), value.attribute("end"))
        return shape[window] if isinstance(shape, tuple) else None
    if op not in ("Cast", "Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"):
        return None
    if (first := _entries(value.inputs[0])) is None:
        return None
    if op == "Concat":
        return tuple(entry for part in value.inputs for entry in _entries(part) or ())
    if op == "Gather":
        positions = integers(value.inputs[1])
        if positions is None or not all(-len(first) <= p < len(first) for p in positions):
            return None
        return tuple(first[position] for position in positions)
    if op == "Slice":
        starts, ends = value.attribute("starts"), value.attribute("ends")
        if len(value.inputs) > 2:
            starts, ends = integers(value.inputs[1]), integers(value.inputs[2])
        steps = value.optional_input(4)
        if not starts or not ends or (steps and integers(steps) != (1,)):
            return None
        return first[starts[0] : ends[0]]
    if op == "Cast" and any(isinstance(entry, int) and abs(entry) >= 2**31 for entry in first):
        return None
    return first


def _reshaped(value: Value) -> Shape | None:
    source, wanted = shape_of(value.inputs[0]), _entries(value.inputs[1])
    if wanted is None:
        return None
    sizes = list(wanted)
    for axis, size in enumerate(wanted):
        own = source[axis] if isinstance(source, tuple) and axis < len(source) else None
        if size == 0 and not value.attribute("allowzero"):
            sizes[axis] = _unknown(value, (source, wanted, axis)) if own is None else own
        elif isinstance(size, frozenset) and not (isinstance(source, tuple) and size in source):
            sizes[axis] = _unknown(
                value, (source, wanted, axis)
            )  # it may be a 0 or a -1 at run time
    open_axes = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
    if len(open_axes) == 1 and -1 not in sizes:  # the count of elements leaves it no choice
        axis = open_axes[0]
        sizes[axis] = _quotient(source, sizes[:axis] + sizes[axis + 1 :]) or sizes[axis]
    if -1 in sizes:
        axis = sizes.index(-1)
        rest = _quotient(source, sizes[:axis] + sizes[axis + 1 :])
        sizes[axis] = _unknown(value, (source, wanted, axis)) if rest is None else rest
    return tuple(sizes)


def _quotient(source: Shape, others: list[Dim]) -> Dim | None:
    if not isinstance(source, tuple):
        return None
    symbols = Counter(dim for dim in source if not isinstance(dim, int))
    symbols.subtract(dim for dim in others if not isinstance(dim, int))
    have = math.prod(dim for dim in source if isinstance(dim, int))
    taken = math.prod(dim for dim in others if isinstance(dim, int))
    if taken <= 0 or have % taken or -symbols:
        return None
    left = list(symbols.elements())
    if not left:
        return have // taken
    return left[0] if len(left) == 1 and have == taken else None


def _by_schema(value: Value, node: Node) -> Shape:
    inputs = [each for each in node.inputs if each is not value.graph.absent]
    if node.bodies or node.op in ("If", "Loop") or not schema_of(node.op, value.graph.opset):
        return _unknown(value, value.serial)
    signature = tuple(
        (each.dtype, shape_of(each), integers(each)) if each in inputs else None
        for each in node.inputs
    )
    sizes = _ask_onnx(value.graph, _Question(node, signature))[value.index]
    # Moving tensors of equal shapes in the same way gives equal shapes.
    name: Hashable = value.serial
    if node.op in SELECTING or node.op in ("Concat", "MatMul", "Pad", "TopK"):
        data = node.inputs if node.op in ("Concat", "MatMul") else node.inputs[:1]
        steering = tuple(each.serial for each in node.inputs[len(data) :])
        name = (node.op, node.settings, value.index, tuple(map(shape_of, data)), steering)
    if sizes is None:
        return _unknown(value, name)
    return tuple(
        _unknown(value, (name, axis)) if size is None else size for axis, size in enumerate(sizes)
    )


_Signature = tuple[tuple[int, Shape, tuple[int, ...] | None] | None, ...]


class _Question:
    """A node's inference problem. Deep networks ask the same few again and again."""

    def __init__(self, node: Node, signature: _Signature) -> None:
        self.node, self.signature = node, signature
        self._key = (node.op, node.settings, len(node.outputs), signature)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Question) and self._key == other._key


@memoized
def _ask_onnx(graph: Context, question: _Question) -> list[list[Dim | None] | None]:
    node = question.node
    outputs = [f"out{position}" for position in range(len(node.outputs))]
    symbols: dict[Dim, str] = {}
    types, data, names = {}, {}, []
    for position, entry in enumerate(question.signature):
        names.append(f"in{position}" if entry else "")
        if entry is None:
            continue
        dtype, shape, content = entry
        sizes = None
        if isinstance(shape, tuple):
            sizes = [
                dim if isinstance(dim, int) else symbols.setdefault(dim, f"s{len(symbols)}")
                for dim in shape
            ]
        dtype = dtype or onnx.TensorProto.FLOAT
        types[names[-1]] = onnx.helper.make_tensor_type_proto(dtype, sizes)
        if content is not None:
            array = np.array(content, numpy_type(dtype))
            data[names[-1]] = onnx.numpy_helper.from_array(array if sizes else array[0])
    proto = onnx.NodeProto(op_type=node.op, input=names, output=outputs)
    schema = schema_of(node.op, graph.opset)
    assert schema is not None
    try:
        proto.attribute.extend(
            node.proto.attribute
            if node.proto
            else (onnx.helper.make_attribute(*item) for item in node.attributes.items())
        )
        opsets = [onnx.helper.make_opsetid("", graph.opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
    except Exception:  # onnx refuses nodes that onnxruntime runs, with errors of many classes
        inferred = {}
    by_name = {name: dim for dim, name in symbols.items()}
    return [
        [
            size.dim_value if size.HasField("dim_value") else by_name.get(size.dim_param)
            for size in inferred[name].tensor_type.shape.dim
        ]
        if name in inferred and inferred[name].tensor_type.HasField("shape")
        else None
        for name in outputs
    ]


def shape_source(value: Value) -> Value:
    """The earliest value that plainly has this one's shape."""
    while value.op in SAME_SHAPE:
        value = value.inputs[0]
    return value


def has_shape_of(planned: Value, other: Value) -> bool:
    """The quick test, which needs no inference: an elementwise form of one operand."""
    _, operands = planned.graph.forms.get(planned, ("", ()))
    if planned.op in POINTWISE and len(operands) == 1 and planned not in planned.graph.assumed:
        planned = operands[0]
    return shape_source(planned) is shape_source(other)
