"""Other ways to write an operator, for a runtime that computes it badly or lacks it in a type."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_stable._build.builder import END, builder_of, exp, where
from onnx_stable._build.forms import elementwise, reductions
from onnx_stable._build.retyping import Compute, converted
from onnx_stable._graph.constants import is_taken_for_zero, numpy_type, uniform
from onnx_stable._graph.definitions import definition
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT32, FLOATS
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.shapes import rank_of, reduction_axes, shape_of, softmax_axes
from onnx_stable._graph.values import Array, Node, Value

_LONGEST_TRANSFORM = 2048  # its matrix has the square of this
_LARGEST_WINDOW = 256


def _root_of_rest(x: Value) -> Value:
    return ((1 - x) * (1 + x)) ** 0.5


def _angle(op: str, x: Value, sine: Value, cosine: Value | float) -> Value:
    """From float32's answer and one step that triples its digits."""
    builder = builder_of(x)
    rough = converted(builder.op(op, converted(x, FLOAT32)), x.dtype)
    sin, cos = builder.op("Sin", rough), builder.op("Cos", rough)
    step = (sine * cos - sin * cosine) / (cos * cosine + sine * sin)
    return rough + where(abs(step) < 1, step, 0)


def _cosh(x: Value) -> Value:
    return (exp(x) + exp(-x)) * 0.5


def _asinh(x: Value) -> Value:
    size = abs(x)
    found = elementwise.log1p(size + size / (1 / size + (1 + 1 / size / size) ** 0.5))
    return where(x < 0, -found, found)


_OF_ONE: dict[str, Callable[[Value], Value]] = {
    "Sigmoid": elementwise.sigmoid,
    "Softplus": elementwise.softplus,
    "Tanh": lambda x: 1 / (1 + 2 / elementwise.expm1(2 * x)),
    "Tan": lambda x: builder_of(x).op("Sin", x) / builder_of(x).op("Cos", x),
    "Cosh": _cosh,
    "Sinh": lambda x: builder_of(x).op("Tanh", x) * _cosh(x),
    "Atan": lambda x: _angle("Atan", x, x, 1),
    "Asin": lambda x: _angle("Asin", x, x, _root_of_rest(x)),
    "Acos": lambda x: _angle("Acos", x, _root_of_rest(x), x),
    "Asinh": _asinh,
    "Acosh": lambda x: elementwise.log1p(x - 1 + (x - 1) ** 0.5 * (x + 1) ** 0.5),
    "Atanh": lambda x: (elementwise.log1p(x) - elementwise.log1p(-x)) * 0.5,
}


def respelled(node: Node, inputs: Sequence[Value], compute: Compute) -> Sequence[Value]:
    """`compute` plans the nodes of a function's body. Raises Unsupported if there is no way."""
    if node.op in _OF_ONE:
        return [_OF_ONE[node.op](inputs[0])]
    if node.op in _OF_NODE and not any(value.name for value in node.outputs[1:]):
        return [_OF_NODE[node.op](node, *inputs)]
    types = [helper.make_tensor_type_proto(v.dtype, _sizes(v)) for v in inputs]
    function = definition(node, types) if node.proto else None
    if function is None:
        raise Unsupported(f"{node.op} has no other spelling")
    absent = inputs[0].graph.absent
    values = dict(zip(function.input, inputs, strict=False))
    for proto in function.node:
        name = f"{proto.domain}::{proto.op_type}".removeprefix("::")
        inner = Node(name, (), attributes=Node(name, (), proto).attributes)
        inner.outputs = [absent] * len(proto.output)
        operands = [values.get(each, absent) for each in proto.input]
        made = (
            compute(inner, operands)
            if operands
            else builder_of(absent).node(name, (), inner.attributes)
        )
        values |= zip(proto.output, made, strict=False)
        values.pop("", None)
    return [values.get(name, absent) for name in function.output]


def _sizes(value: Value) -> list[int | None] | None:
    shape = shape_of(value)
    return [n if isinstance(n, int) else None for n in shape] if isinstance(shape, tuple) else None


def _rank(value: Value) -> int:
    if (rank := rank_of(value)) is None:
        raise Unsupported("its rank is unknown")
    return rank


def _constant(like: Value, array: Array) -> Value:
    typed = array.astype(numpy_type(like.dtype)) if array.dtype.kind == "f" else array
    return builder_of(like).op("Constant", value=numpy_helper.from_array(typed))


def _layer_norm(node: Node, x: Value, scale: Value, bias: Value | None = None) -> Value:
    """In two passes; ONNX's own function takes one."""
    builder, axis = builder_of(x), node.attributes.get("axis", -1)
    axes = Axes(tuple(range(axis, 0 if axis < 0 else _rank(x))))
    centred = x - builder.reduce("ReduceMean", x, axes)
    variance = builder.reduce("ReduceMean", centred * centred, axes)
    # The scale comes first, so that no optimiser sees a norm to fuse again.
    scaled: Value = centred * scale / (variance + node.attributes.get("epsilon", 1e-5)) ** 0.5
    return scaled if bias is None or bias is x.graph.absent else scaled + bias


def _log_sum_exp(node: Node, x: Value, *_: Value) -> Value:
    keep = bool(node.attributes.get("keepdims", 1))
    return reductions.log_sum_exp(x, reduction_axes(node.outputs[0]), keep)


def _windows(node: Node, x: Value, kernel: Sequence[int]) -> Iterator[Value]:
    """For each place in the kernel, the elements that it meets."""
    builder, setting, count = builder_of(x), node.attributes.get, len(kernel)
    is_plain = setting("auto_pad", "NOTSET") in ("NOTSET", "VALID") and not setting("ceil_mode")
    if not is_plain or builder.opset < 11 or math.prod(kernel) > _LARGEST_WINDOW:
        raise Unsupported("its window has no spelling in slices")
    if any(pads := setting("pads", ())):
        x = builder.op("Pad", x, builder.integers(0, 0, *pads[:count], 0, 0, *pads[count:]))
    gaps, strides = setting("dilations", (1,) * count), setting("strides", (1,) * count)
    for place in itertools.product(*map(range, kernel)):
        starts = [at * gap for at, gap in zip(place, gaps, strict=True)]
        ends = [
            (at + 1 - size) * gap or END for at, size, gap in zip(place, kernel, gaps, strict=True)
        ]
        limits = (starts, ends, range(2, 2 + count), strides)
        yield builder.op("Slice", x, *(builder.integers(*each) for each in limits))


def _average_pool(node: Node, x: Value) -> Value:
    builder, kernel = builder_of(x), node.attributes["kernel_shape"]
    total: Value = functools.reduce(operator.add, _windows(node, x, kernel))
    if node.attributes.get("count_include_pad") or not any(node.attributes.get("pads", ())):
        return total / int(math.prod(kernel))
    ones = builder.spread(builder.constant(1, x.dtype), x)
    return total / functools.reduce(operator.add, _windows(node, ones, kernel))


def _convolution(node: Node, x: Value, weight: Value, bias: Value | None = None) -> Value:
    builder, sizes, groups = (
        builder_of(x),
        _sizes(weight) or [None],
        node.attributes.get("group", 1),
    )
    outer, inner, *kernel = [n for n in sizes if n] if all(sizes) else (0, 0)
    is_depthwise = inner == 1 and groups in (1, outer)
    if not (kernel and (is_depthwise or groups == 1)):
        raise Unsupported("its groups have no spelling in slices")
    column = builder.integers(outer, *[1] * len(kernel))
    taps, terms = builder.op("Reshape", weight, builder.integers(outer, inner, -1)), []
    for at, window in enumerate(_windows(node, x, kernel)):
        tap = builder.op("Gather", taps, builder.constant(at, onnx.TensorProto.INT64), axis=2)
        if is_depthwise:
            terms.append(window * builder.op("Reshape", tap, column))
        else:
            terms.append(builder.op("Einsum", window, tap, equation="nc...,oc->no..."))
    terms += [] if bias in (None, x.graph.absent) else [builder.op("Reshape", bias, column)]
    return functools.reduce(operator.add, terms)


def _transformed(frames: Value, length: int, *, onesided: bool, inverse: bool = False) -> Value:
    """From [..., length, 1 or 2] to [..., bins, 2]. The file holds one turn, and not the matrix."""
    builder, parts, rank = builder_of(frames), (_sizes(frames) or [None])[-1], _rank(frames)
    if length > _LONGEST_TRANSFORM or parts is None or (onesided and inverse) or builder.opset < 14:
        raise Unsupported("its matrix would be too large, or is not known")
    turn = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length) / (
        length if inverse else 1
    )
    table = np.array([[turn.real, turn.imag], [-turn.imag, turn.real]])[:parts].transpose(2, 0, 1)
    bins = length // 2 + 1 if onesided else length
    places = _constant(frames, np.arange(length)[:, None]) * _constant(frames, np.arange(bins))
    matrix = builder.op(
        "Gather", _constant(frames, table), builder.arithmetic("Mod", places, length)
    )
    matrix = builder.op("Transpose", matrix, perm=(0, 2, 1, 3))
    leading = [0] * (rank - 2)
    flat = builder.op("Reshape", frames, builder.integers(*leading, length * parts))
    product = builder.op(
        "MatMul", flat, builder.op("Reshape", matrix, builder.integers(-1, 2 * bins))
    )
    return builder.op("Reshape", product, builder.integers(*leading, bins, 2))


def _dft(node: Node, x: Value, *_: Value) -> Value:
    builder, rank, root, setting = builder_of(x), _rank(x), node.outputs[0], node.attributes.get
    given_length, given_axis = root.optional_input(1), root.optional_input(2)
    axis = uniform(given_axis) if given_axis else setting("axis", -2 if builder.opset >= 20 else 1)
    length = None if axis is None else (_sizes(x) or ())[int(axis)]
    if axis is None or not length or (given_length and uniform(given_length) != length):
        raise Unsupported("its length is not known, or is not that of its input")
    order = [*range(rank)]
    order[int(axis)], order[-2] = order[-2], order[int(axis)]
    kinds = {name: bool(setting(name)) for name in ("onesided", "inverse")}
    result = _transformed(builder.op("Transpose", x, perm=(*order,)), length, **kinds)
    return builder.op("Transpose", result, perm=(*order,))


def _stft(
    node: Node, x: Value, step: Value, window: Value | None = None, given: Value | None = None
) -> Value:
    builder, window = builder_of(x), None if window is x.graph.absent else window
    length = (_sizes(window) or [None])[0] if window else given and uniform(given)
    if not length:
        raise Unsupported("its length is not known")
    whole = functools.partial(builder.cast, dtype=onnx.TensorProto.INT64)
    last = builder.size_along(x, 1) - (int(length) - 1)
    starts = builder.op("Range", builder.constant(0, last.dtype), last, whole(step))
    places = builder.op("Reshape", starts, builder.integers(-1, 1)) + _constant(
        x, np.arange(int(length))
    )
    frames = builder.op("Gather", x, places, axis=1)
    frames = frames * builder.unsqueeze(window, (1,)) if window else frames
    return _transformed(frames, int(length), onesided=bool(node.attributes.get("onesided", 1)))


def in_integers(cast: Value) -> Value:
    """A whole number that the model computes from integers, by way of floats."""
    builder, dtype = builder_of(cast), cast.dtype

    def whole(value: Value) -> Value:
        if value.op == "Cast" and value.inputs[0].dtype not in FLOATS:
            return builder.cast(value.inputs[0], dtype)
        if (number := uniform(value)) is not None and not rank_of(value) and number.is_integer():
            return builder.constant(number, dtype)
        if value.op in ("Add", "Sub", "Mul", "Neg", "Abs", "Max", "Min"):
            return builder.op(value.op, *map(whole, value.inputs))
        quotient = value.inputs[0] if value.op == "Floor" else value
        if quotient.op != "Div" or (value is quotient and value is not cast.inputs[0]):
            raise Unsupported("it is no whole number on the way")
        a, b = map(whole, quotient.inputs)
        b = where(builder.arithmetic("Equal", b, 0), 1, b)  # or the runtime would crash
        return (a if value is quotient else a - builder.op("Mod", a, b)) / b

    if cast.op != "Cast" or numpy_type(dtype).kind != "i" or cast.inputs[0].dtype not in FLOATS:
        raise Unsupported("it is no Cast to an integer")
    return whole(cast.inputs[0])


def _with_tiny_addend(node: Node, a: Value, b: Value) -> Value:
    if not any(map(is_taken_for_zero, (a, b))):
        raise Unsupported("Add has no other spelling")
    return builder_of(a).op("Sum", a, b)


_OF_NODE: dict[str, Callable[..., Value]] = {
    "Add": _with_tiny_addend,
    "LayerNormalization": _layer_norm,
    "PRelu": lambda node, x, slope: where(x < 0, x * slope, x),
    "Softmax": lambda node, x: reductions.softmax(x, softmax_axes(node.outputs[0]), by_hand=True),
    "LogSoftmax": lambda node, x: reductions.log_softmax(
        x, softmax_axes(node.outputs[0]), by_hand=True
    ),
    "ReduceLogSumExp": _log_sum_exp,
    "GlobalAveragePool": lambda node, x: builder_of(x).reduce(
        "ReduceMean", x, Axes((*range(2, _rank(x)),))
    ),
    "AveragePool": _average_pool,
    "Conv": _convolution,
    "DFT": _dft,
    "STFT": _stft,
}
