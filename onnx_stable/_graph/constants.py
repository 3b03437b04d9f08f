"""What is known of a tensor's contents before the model runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx

from onnx_stable._errors import InputError
from onnx_stable._graph.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, SELECTING, SHAPE_ONLY
from onnx_stable._graph.protos import is_random
from onnx_stable._graph.values import Array, Context, Tensor, Value

_SMALL = 8
_LARGEST_KEPT = 1024
_LARGEST_UNIFORM = 1 << 16
_LARGEST_READ = 1 << 22  # elements; anything larger is taken to hold arbitrary numbers
_NUMERIC = (*FLOATS, BOOL, INT64, onnx.TensorProto.INT32)
_FOLDED = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}


class UnreadableError(InputError):
    pass


def stored_size(value: Value) -> int:
    return 1 if value.tensor is None else math.prod(value.tensor.dims[:])


def contents(graph: Context, tensor: Tensor) -> Array:
    """The values of any tensor of the model, wherever and however they are kept."""
    if isinstance(tensor, onnx.SparseTensorProto):
        values, where = contents(graph, tensor.values), contents(graph, tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense[np.unravel_index(where, dense.shape) if where.ndim == 1 else tuple(where.T)] = values
        return dense
    try:
        if tensor.data_location != tensor.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise UnreadableError(f"the tensor {tensor.name!r} is damaged: {error}") from None
    if (found := graph.read_tensor(tensor)) is None:
        raise UnreadableError(
            f"the data of {tensor.name!r} is not in the model: pass the model by its path"
        )
    return found


def stored(value: Value) -> Array | None:
    """The contents of a constant of numbers, if it is worth reading and can be read.

    Only small ones are kept, or a walk through the layers would come to hold all their weights.
    """
    return (_kept if stored_size(value) <= _LARGEST_KEPT else _numbers_of)(value)


@memoized
def _kept(value: Value) -> Array | None:
    return _numbers_of(value)


def _numbers_of(value: Value) -> Array | None:
    tensor = value.tensor
    if value.dtype not in _NUMERIC or not isinstance(tensor, onnx.TensorProto):
        return None
    try:
        return contents(value.graph, tensor) if stored_size(value) <= _LARGEST_READ else None
    except UnreadableError:  # the runtime's to report
        return None


def content_key(value: Value) -> Hashable:
    """Equal for equal small constants, and None for anything else."""
    tensor = value.tensor
    if not isinstance(tensor, onnx.TensorProto) or tensor.data_location == tensor.EXTERNAL:
        return None
    if value.dtype not in _NUMERIC or stored_size(value) > _SMALL:
        return None
    if data := tensor.raw_data:
        return value.dtype, tuple(tensor.dims), data
    array = stored(value)
    return None if array is None else (value.dtype, array.shape, array.tobytes())


@memoized
def is_fixed(value: Value) -> bool:
    """Does it follow from constants and shapes alone?"""
    node = value.step
    if node is None:
        return value.tensor is not None
    is_drawn = node.proto is not None and is_random(node.proto)
    return node.op in SHAPE_ONLY or (not is_drawn and all(map(is_fixed, node.operands)))


@functools.cache
def numpy_type(dtype: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(dtype))


@memoized
def uniform(value: Value) -> float | None:
    """The number that every element is, exactly, whatever the caller feeds."""
    if value.dtype not in _NUMERIC:
        return None
    if value.tensor is not None:
        return _repeated(value)
    if value.op == "ConstantOfShape":
        fill = value.attribute("value")
        return 0.0 if fill is None else float(onnx.numpy_helper.to_array(fill).flat[0])
    if value.op in SELECTING:
        return uniform(value.inputs[0])
    if value.dtype not in FLOATS:
        return None
    if value.op in CASTING:
        number = uniform(value.inputs[0])
        return None if number is None else rounded(number, value.dtype)
    if value.op in _FOLDED:
        numbers = []
        for source in value.inputs:
            if (number := uniform(source)) is None:
                return None
            numbers.append(np.float64(number))
        with np.errstate(all="ignore"):
            return rounded(float(_FOLDED[value.op](*numbers)), value.dtype)
    return None


def _repeated(constant: Value) -> float | None:
    if (size := stored_size(constant)) > _LARGEST_UNIFORM:
        return None
    data = getattr(constant.tensor, "raw_data", b"")
    if not data and (array := stored(constant)) is not None:
        data = array.tobytes()
    dtype = numpy_type(constant.dtype)
    if not data or data != data[: dtype.itemsize] * size:
        return None
    number = float(np.frombuffer(data, dtype, 1)[0])
    return None if math.isnan(number) else number


def rounded(number: float, dtype: int) -> float:
    with np.errstate(all="ignore"):
        return float(np.array(number).astype(numpy_type(dtype)))


def is_taken_for_zero(value: Value) -> bool:
    """onnxruntime's optimiser reads a constant as float32, and deletes an Add of a lone 0."""
    number = uniform(value) if value.dtype == FLOAT64 else None
    return bool(number and not rounded(number, FLOAT32))


def split_constant(value: Value) -> tuple[float, Value] | None:
    """For a node of two inputs of which one is a uniform constant: that number and the other."""
    if len(value.inputs) == 2:
        for constant, other in (value.inputs[::-1], value.inputs):
            if (number := uniform(constant)) is not None:
                return number, other
    return None
