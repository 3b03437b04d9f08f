"""The special functions that PyTorch's exporter lacks, as entries of its translation table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from onnxscript import ir
from onnxscript import opset18 as _opset18

from onnx_stable._torch import formulas
from onnx_stable._torch.formulas import Operand

opset18: Any = _opset18  # its annotations describe eager use, not the exporter's
_EXACT_STEPS = (0.5, 1, 2)  # constants that fold without rounding


def _emit(op: str, *inputs: Any, **attributes: int) -> Any:
    inputs = tuple(
        opset18.Constant(value=ir.tensor(x)) if isinstance(x, np.ndarray) else x for x in inputs
    )
    return getattr(opset18, op)(*inputs, **attributes)


def _translation(formula: Callable[..., Operand]) -> Callable[..., Any]:
    """As in PyTorch, the 16-bit types compute in float32, and integers give float32."""

    def translate(*given: Any) -> Any:
        floats = [x.dtype for x in given if x.dtype.is_floating_point()]
        result_type = max(floats, key=lambda each: each.itemsize, default=ir.DataType.FLOAT)
        working = result_type if result_type == ir.DataType.DOUBLE else ir.DataType.FLOAT
        values = (x if x.dtype == working else opset18.Cast(x, to=working) for x in given)
        result = formula(*(Operand(x, working.numpy().name, _emit) for x in values)).value
        return result if result_type == working else opset18.Cast(result, to=result_type)

    return translate


def _number(value: Any) -> float | None:
    while (node := value.producer()) and node.op_type in ("Cast", "CastLike"):
        value = node.inputs[0]
    tensor = ir.convenience.get_const_tensor(value) if node else None
    return float(tensor.numpy()) if tensor is not None and not tensor.shape.rank() else None


def _affine(value: Any) -> tuple[Any, float, float]:
    """The v, scale and shift with which the value is scale * v + shift."""
    node = value.producer()
    if node and node.op_type in ("Add", "Sub", "Mul", "Div"):
        number = _number(node.inputs[1])
        if number in _EXACT_STEPS:
            core, scale, shift = _affine(node.inputs[0])
            number = {"Sub": -number, "Div": 1 / number}.get(node.op_type, number)
            is_sum = node.op_type in ("Add", "Sub")
            return (
                (core, scale, shift + number) if is_sum else (core, scale * number, shift * number)
            )
    return value, 1, 0


def _erfinv(x: Operand) -> Operand:
    """A normal quantile is erfinv(2 p - 1), whose argument has rounded away the tail of p."""
    core, scale, shift = _affine(x.value)
    scaled = replace(x, value=core) * scale if scale != 1 else replace(x, value=core)
    x = scaled + shift if shift else scaled
    return formulas.erfinv(x, ((1 - shift) - scaled) * (scaled + (1 + shift)))


TRANSLATIONS = {
    torch.ops.aten.lgamma.default: _translation(formulas.lgamma),
    torch.ops.aten.digamma.default: _translation(formulas.digamma),
    torch.ops.aten.erfinv.default: _translation(_erfinv),
    torch.ops.aten.special_ndtri.default: _translation(formulas.ndtri),
    torch.ops.aten.igamma.default: _translation(formulas.gammainc),
}
