"""What is known of a tensor's contents before the model runs."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnx_stable._graph.dtypes import BOOL, FLOATS, INT64
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, SELECTING
from onnx_stable._graph.values import Value

_SMALL = 8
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


def stored_shape(value: Value) -> tuple[int, ...] | None:
    if value.tensor is not None:
        return tuple(value.tensor.dims)
    array = stored(value)
    return None if array is None else array.shape


def stored_size(value: Value) -> int:
    return math.prod(stored_shape(value) or ())


@memoized
def stored(value: Value) -> NDArray[Any] | None:
    """The contents of an initializer or Constant node."""
    if value.dtype not in _NUMERIC:
        return None
    tensor = value.tensor
    if tensor is None:
        if value.node is None or value.node.op != "Constant":
            return None
        content = next(iter(value.node.attributes.values()), None)
        if isinstance(content, int | float | tuple):
            return np.array(content, numpy_type(value.dtype))
        if not isinstance(content, onnx.TensorProto):
            return None
        tensor = content
    if math.prod(tensor.dims) > _LARGEST_READ:
        return None
    if tensor.data_location == tensor.EXTERNAL:
        return value.builder.read_tensor(tensor)
    try:
        return onnx.numpy_helper.to_array(tensor)
    except ValueError:  # the data does not fill the shape: the runtime's to report
        return None


def content_key(value: Value) -> Hashable:
    """Equal for equal small constants, and None for anything else."""
    tensor = value.tensor
    if tensor is not None and (
        math.prod(tensor.dims) > _SMALL or tensor.data_location == tensor.EXTERNAL
    ):
        return None
    array = stored(value)
    if array is None or array.size > _SMALL:
        return None
    return value.dtype, array.shape, array.tobytes()


def numpy_type(dtype: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(dtype))


@memoized
def uniform(value: Value) -> float | None:
    """The number that every element is, exactly, whatever the caller feeds."""
    if value.dtype not in _NUMERIC:
        return None
    if value.tensor is not None or value.op == "Constant":
        if stored_size(value) > _LARGEST_UNIFORM:
            return None
        array = stored(value)
        if array is None or not array.size or not (array == array.flat[0]).all():
            return None
        return float(array.flat[0])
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


def rounded(number: float, dtype: int) -> float:
    with np.errstate(all="ignore"):
        return float(np.array(number).astype(numpy_type(dtype)))


def split_constant(value: Value) -> tuple[float, Value] | None:
    """For a node of two inputs of which one is a uniform constant: that number and the other."""
    if len(value.inputs) == 2:
        for constant, other in (value.inputs[::-1], value.inputs):
            if (number := uniform(constant)) is not None:
                return number, other
    return None
