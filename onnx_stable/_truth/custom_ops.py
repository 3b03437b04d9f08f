"""What our own operators mean, by docs/custom-ops.md, for a model that has lost their functions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from flint import arb

from onnx_stable._graph.operators import DOMAIN, OP_PREFIX
from onnx_stable._graph.programs import NAMES, Program
from onnx_stable._truth import reals
from onnx_stable._truth.balls import BALLS, Call, Operator, matmul
from onnx_stable._truth.tensors import Exact, pooled, total


def _exp(x: Exact) -> Exact:
    return x.map(reals.exp)


def _falling(x: Exact) -> Exact:
    return x.map(reals.negate).map(reals.sigmoid)


_ndtr = reals.function(lambda x: (-x / arb(2).sqrt()).erfc() / 2, reals.ZERO, reals.ONE)


def _weighted_log_sum_exp(call: Call) -> list[Exact]:
    sums = BALLS["ReduceSum"](replace(call, inputs=[_exp(call.x) * call.inputs[1]]))
    sign = BALLS["Sign"](replace(call, inputs=[sums]))
    return [sums.map(reals.absolute).map(reals.log), sign]


def _softmax_grad(call: Call) -> Exact:
    g, p = call.inputs
    result: Exact = p * (g - total(g * p, [call.axis(-1)]))
    return result


def _log_matmul_exp_grad(call: Call) -> list[Exact]:
    a, b = map(_exp, call.inputs[1:])
    weights = call.x / matmul(a, b)
    a_turned, b_turned = (replace(x, places=np.swapaxes(x.places, -1, -2)) for x in (a, b))
    return [a * matmul(weights, b_turned), b * matmul(a_turned, weights)]


def _weighted_softmax(call: Call) -> Exact:
    terms = _exp(call.x) * call.inputs[1]
    attributes = {**call.attributes, "keepdims": 1}
    result: Exact = terms / BALLS["ReduceSum"](replace(call, inputs=[terms], attributes=attributes))
    return result


def _log_softmax_matmul(call: Call) -> Exact:
    shares = BALLS["Softmax"](replace(call, inputs=[call.x], attributes={}, opset=13))
    return matmul(shares, call.inputs[1]).map(reals.log)


def _program(call: Call) -> Any:
    def apply(name: str, *operands: Any) -> Any:
        if name == "And":
            return operands[0] & operands[1]
        if name == "Where":
            pool, places = pooled(operands[1:])
            return pool.moved(np.where(operands[0], *places))
        definition = _DEFINITIONS.get(name) or BALLS[name]
        return definition(replace(call, inputs=list(operands), attributes={}))

    return Program.read(call.attributes.get("program"), len(call.inputs)).run(apply, call.inputs)


_DEFINITIONS: dict[str, Operator] = {
    "Softplus": BALLS["Softplus"],
    "Log1p": BALLS["Log1p"],
    "Expm1": BALLS["Expm1"],
    "Erfc": BALLS["Erfc"],
    "Erfcx": lambda call: _exp(call.x * call.x) * BALLS["Erfc"](call),
    "LogNdtr": lambda call: call.x.map(_ndtr).map(reals.log),
    "LogSigmoid": lambda call: call.x.map(reals.sigmoid).map(reals.log),
    "LogAddExp": lambda call: (_exp(call.x) + _exp(call.inputs[1])).map(reals.log),
    "LogSoftmax": lambda call: BALLS["LogSoftmax"](replace(call, opset=13)),
    "LogSumExp": BALLS["ReduceLogSumExp"],
    "WeightedLogSumExp": _weighted_log_sum_exp,
    "LogMatMulExp": lambda call: matmul(*map(_exp, call.inputs)).map(reals.log),
    "LogSigmoidGrad": lambda call: call.x * _falling(call.inputs[1]),
    "SigmoidGrad": lambda call: call.x * _falling(x := call.inputs[1]) * x.map(reals.sigmoid),
    "SoftmaxGrad": _softmax_grad,
    "LogSoftmaxGrad": lambda call: call.x - _exp(call.inputs[1]) * total(call.x, [call.axis(-1)]),
    "LogMatMulExpGrad": _log_matmul_exp_grad,
    "WeightedSoftmax": _weighted_softmax,
    "LogSoftmaxMatMul": _log_softmax_matmul,
    **dict.fromkeys(NAMES, _program),
}


def _spellings(*names: str) -> list[str]:
    return [f"{DOMAIN}::{prefix}{name}" for name in names for prefix in ("", OP_PREFIX)]


CUSTOM_OPS = {
    op: definition for name, definition in _DEFINITIONS.items() for op in _spellings(name)
}
LOGS_OF_SUMS = _spellings(
    "LogSoftmax", "LogSumExp", "WeightedLogSumExp", "LogMatMulExp", "LogSoftmaxMatMul"
)
