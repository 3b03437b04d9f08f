"""The common operators in float64, as the specification defines them.

These are the ones from which ONNX builds its function bodies, and those that networks hold by the
hundred. `library.py` finds the rest.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_stable._graph.values import Array
from onnx_stable._run.stepper import TENSORFLOW
from onnx_stable._truth.balls import Call, Operator, turned

_erf = np.frompyfunc(math.erf, 1, 1)


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


def _of_inputs(function: Callable[..., Any]) -> Operator:
    return lambda call: function(*call.inputs)


def _across(function: Callable[..., Any]) -> Operator:
    return lambda call: functools.reduce(function, call.inputs)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _clip(call: Call) -> Any:
    x = call.inputs[0]
    for at, name, limit in ((1, "min", np.maximum), (2, "max", np.minimum)):
        bound = call.attributes.get(name, call.optional(at))
        x = x if bound is None else limit(x, bound)
    return x


def _reduction(function: Callable[..., Any]) -> Operator:
    def reduce(call: Call) -> Any:
        x, keep = call.inputs[0], bool(call.attributes.get("keepdims", 1))
        return np.asarray(function(x, axis=tuple(call.axes()), keepdims=keep)).astype(x.dtype)

    return reduce


def _peak(x: Array, axis: tuple[int, ...]) -> Array:
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(peak), peak, 0)


def _log_sum_exp(x: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
    result = np.log(np.exp(x - _peak(x, axis)).sum(axis, keepdims=True)) + _peak(x, axis)
    return result if keepdims else result.squeeze(axis)


def _log_softmax(call: Call) -> Any:
    x, axes = call.inputs[0], tuple(call.softmax_axes())
    below = x - _peak(x, axes)
    return below - np.log(np.exp(below).sum(axes, keepdims=True))


def _running(accumulate: Callable[..., Any], neutral: int) -> Operator:
    def run(call: Call) -> Any:
        step = -1 if call.attributes.get("reverse") else 1
        x = np.moveaxis(call.inputs[0], axis := call.inputs[1].item(), 0)[::step]
        if call.attributes.get("exclusive"):
            x = np.concatenate([np.full_like(x[:1], neutral), x[:-1]])
        return np.moveaxis(accumulate(x, 0, x.dtype)[::step], 0, axis)

    return run


def _gemm(call: Call) -> Any:
    a, b = map(turned, call.inputs, map(call.attributes.get, ("transA", "transB")))
    result, beta = call.attributes.get("alpha", 1) * (a @ b), call.attributes.get("beta", 1)
    return result + beta * call.inputs[2] if beta and call.optional(2) is not None else result


def _layer_norm(call: Call) -> Any:
    """In two passes, where ONNX's function body takes one."""
    x, axes = call.inputs[0], tuple(range(call.axis(-1), call.inputs[0].ndim))
    centre = x.mean(axes, keepdims=True)
    variance = np.square(x - centre).mean(axes, keepdims=True)
    inverse = 1 / np.sqrt(variance + call.attributes.get("epsilon", 1e-5))
    shift = 0 if call.optional(2) is None else call.inputs[2]
    return [(x - centre) * inverse * call.inputs[1] + shift, centre, inverse]


def _lp_norm(call: Call) -> Any:
    x = call.inputs[0]
    length = np.linalg.norm(x, call.attributes.get("p", 2), call.axis(-1), keepdims=True)
    return np.where(length == 0, 0, x / length)


def _listed(call: Call, name: str) -> tuple[int, ...] | None:
    given = call.attributes.get(name, call.optional(1))
    return None if given is None else tuple(np.ravel(given).tolist())


def _reshape(call: Call) -> Any:
    x, sizes = call.inputs[0], _listed(call, "shape") or ()
    copies = not call.attributes.get("allowzero")
    return x.reshape([x.shape[at] if copies and not n else n for at, n in enumerate(sizes)])


def _shape(call: Call) -> Any:
    window = slice(call.attributes.get("start"), call.attributes.get("end"))
    return np.array(call.inputs[0].shape[window], np.int64)


_AS_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op.lower()) for op in ("Abs", "Ceil", "Floor", "Round", "Sign", "Sqrt")},
    **{op: getattr(np, op.lower()) for op in ("Exp", "Log", "Sin", "Cos", "Tan", "IsNaN")},
    **{op: getattr(np, op.lower()) for op in ("Sinh", "Cosh", "Tanh", "MatMul", "Where")},
    **{op: getattr(np, op.lower()) for op in ("Add", "Less", "Greater", "Equal", "Reciprocal")},
    **{f"A{op}": getattr(np, f"arc{op}") for op in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{op: getattr(np, f"logical_{op.lower()}") for op in ("And", "Or", "Not")},
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "Neg": np.negative,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Pow": lambda x, y: np.power(x, y).astype(x.dtype),
    "Relu": lambda x: np.maximum(x, 0),
    "Erf": lambda x: np.asarray(_erf(x), float),
    "Sigmoid": sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Expand": lambda x, sizes: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(sizes))),
    **TENSORFLOW,
}

DOUBLES: dict[str, Operator] = {
    **{op: _of_inputs(function) for op, function in _AS_IN_NUMPY.items()},
    "Sum": _across(np.add),
    "Max": _across(np.maximum),
    "Min": _across(np.minimum),
    "Clip": _clip,
    "ReduceSum": _reduction(np.sum),
    "ReduceMean": _reduction(np.mean),
    "ReduceProd": _reduction(np.prod),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "Softmax": lambda call: np.exp(_log_softmax(call)),
    "LogSoftmax": _log_softmax,
    "CumSum": _running(np.cumsum, 0),
    "CumProd": _running(np.cumprod, 1),
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "Concat": lambda call: np.concatenate(call.inputs, call.attributes["axis"]),
    "Gather": lambda call: np.take(call.inputs[0], call.inputs[1], call.axis(0)),
    "Reshape": _reshape,
    "Shape": _shape,
    "Squeeze": lambda call: call.inputs[0].squeeze(_listed(call, "axes") or None),
    "Transpose": lambda call: call.inputs[0].transpose(call.attributes.get("perm")),
    "Unsqueeze": lambda call: np.expand_dims(call.inputs[0], _listed(call, "axes") or ()),
}
