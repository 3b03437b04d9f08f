"""The floating-point types, and the accuracy asked of each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from onnx_stable._graph.values import Array, Value


@dataclass(frozen=True)
class Format:
    dtype: np.dtype[Any]
    tolerance: float  # relative

    @cached_property
    def _limits(self) -> Any:
        limits_of: Any = ml_dtypes.finfo
        return limits_of(self.dtype)

    @property
    def roundoff(self) -> float:
        return float(self._limits.eps) / 2

    @property
    def largest(self) -> float:
        return float(self._limits.max)

    @property
    def smallest_normal(self) -> float:
        return float(self._limits.smallest_normal)

    @property
    def exponents(self) -> range:
        """Every power of two that the type holds, subnormal ones included."""
        return range(self._limits.minexp - self._limits.nmant, self._limits.maxexp)

    @property
    def is_half(self) -> bool:
        return self.dtype.itemsize == 2

    def round(self, values: Array) -> Array:
        """The nearest values of this type; finite ones stay finite."""
        inside = np.clip(values, -self.largest, self.largest)
        return np.asarray(np.where(np.isfinite(values), inside, values).astype(self.dtype))


BRAIN_FLOAT = Format(np.dtype(ml_dtypes.bfloat16), 2e-2)
HALF_FLOAT = Format(np.dtype(np.float16), 2e-3)
SINGLE = Format(np.dtype(np.float32), 1e-5)
DOUBLE = Format(np.dtype(np.float64), 1e-12)
FORMATS = {form.dtype: form for form in (BRAIN_FLOAT, HALF_FLOAT, SINGLE, DOUBLE)}
_BY_NUMBER = {int(helper.np_dtype_to_tensor_dtype(dtype)): form for dtype, form in FORMATS.items()}


def format_of(dtype: int) -> Format | None:
    """For one of ONNX's type numbers."""
    return _BY_NUMBER.get(dtype)


def coarsest(dtypes: Iterable[int]) -> Format:
    """The least accurate of these types."""
    return max(filter(None, map(format_of, dtypes)), key=lambda f: f.tolerance, default=SINGLE)


def is_floating(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in FORMATS


def retyped(value: Any, dtype: Any) -> Any:
    """Whatever is floating, in this type."""
    if isinstance(value, list):
        return [retyped(item, dtype) for item in value]
    with np.errstate(over="ignore"):
        return value.astype(dtype, copy=False) if is_floating(value) else value


def as_stored(value: Value, array: Any) -> Any:
    """Rounded to the type that the model gives the value."""
    return retyped(array, (format_of(value.dtype) or SINGLE).dtype)


def largest(dtype: int) -> float:
    return (format_of(dtype) or SINGLE).largest


def smallest_normal(dtype: int) -> float:
    return (format_of(dtype) or SINGLE).smallest_normal
