"""Runs a model on the CPU, with the ways in which onnxruntime's CUDA operators differ.

Each was measured with onnxruntime 1.32 on an H100.
"""

import numpy as np

from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import REDUCING
from onnx_stable._run.interpreter import RunError
from onnx_stable._run.runtime import Runtime
from onnx_stable._run.stepper import Stepper

NO_INDEX = 2**31 - 1


def _extreme(step, run, x, *axes):
    """The search starts from the last finite number, and a NaN always wins."""
    (result,) = run(x, *axes)
    if x.size in (0, result.size) or x.dtype.kind != "f":
        return [result]
    sign, limit = 1 if step.op == "ReduceMax" else -1, np.finfo(x.dtype).max
    if x.dtype != np.float16:
        result = sign * np.maximum(sign * result, -limit)
    (marks,) = run(sign * np.isnan(x).astype(x.dtype), *axes)
    return [np.where(marks != 0, np.nan, result).astype(x.dtype)]


def _top_k(step, run, x, *count):
    """Its own padding beats an infinity, and the index is then that of the padding."""
    values, indices = run(x, *count)
    end = -np.inf if step.outputs[0].attribute("largest", 1) else np.inf
    is_padding = values == end
    values = np.where(is_padding, np.nan_to_num(values), values)
    return [values, np.where(is_padding, NO_INDEX, indices)]


def _arg_extreme(step, run, x):
    """Along any axis but the last, a row of infinities has no winner."""
    (indices,), axis = run(x), step.outputs[0].attribute("axis", 0) % x.ndim
    is_void = (x == (-np.inf if step.op == "ArgMax" else np.inf)).all(axis).reshape(indices.shape)
    return [np.where(is_void & (axis != x.ndim - 1), NO_INDEX, indices)]


def _softmax(step, run, x):
    """The exponentials are float32's, even in float64."""
    return [run(x)[0].astype(np.float32).astype(x.dtype)]


def _log_softmax(step, run, x):
    """The maximum and the logarithm of the sum are added up before they are subtracted."""
    (result,) = run(x)
    wide = np.promote_types(x.dtype, np.float32)
    total = x.astype(wide) - result
    return [np.where(np.isfinite(total), x - total, result).astype(x.dtype)]


def _drops_an_empty_axis(step, run, x, *axes):
    if x.size or step.outputs[0].attribute("keepdims", 1):
        return False
    return run(x, *axes)[0].shape.count(0) < x.shape.count(0)


OPERATORS = {
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "LogSoftmax": _log_softmax,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "Sign": lambda step, run, x: run(np.nan_to_num(x)),
    "Softmax": _softmax,
    "TopK": _top_k,
}


class _LikeCuda(Stepper):
    def apply(self, step, arguments):
        def on_the_cpu(*given):
            return Stepper.apply(self, step, list(given))

        if step.op in REDUCING and _drops_an_empty_axis(step, on_the_cpu, *arguments):
            raise RunError("Can't reduce on dim with value of 0 if 'keepdims' is false")
        if step.op not in OPERATORS:
            return on_the_cpu(*arguments)
        with np.errstate(all="ignore"):
            return [*map(np.asarray, OPERATORS[step.op](step, on_the_cpu, *arguments))]


def run_like_cuda(model, feeds):
    return _LikeCuda(Graph(model), Runtime()).run(feeds)
