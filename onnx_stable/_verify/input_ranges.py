"""What a user's ranges say of the values that follow from them."""

from __future__ import annotations

import inspect

import numpy as np

from onnx_stable._analysis.facts import ANYTHING, Facts, facts
from onnx_stable._graph.constants import stored
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.values import Address, Value
from onnx_stable._run.bounds import Bounds


def narrowed(whole: Graph, bounds: Bounds) -> dict[Address, Facts]:
    if not bounds:
        return {}
    graph = Graph(whole.model, whole.read_tensor)  # its facts hold only within the ranges
    known = graph.memo[inspect.unwrap(facts)]
    found: dict[Address, Facts] = {}
    for value in graph.values.values():
        if value.scope is graph.main and value.name in bounds:
            known[value] = Facts(*bounds[value.name])
        elif not any(operand.address in found for operand in value.operands):
            continue
        elif value.op == "Identity":
            known[value] = facts(value.inputs[0])
        elif value.op in ("MatMul", "Gemm"):
            known[value] = _of_linear_layer(value)
        if facts(value) != ANYTHING:
            found[value.address] = facts(value)
    return found


def _of_linear_layer(value: Value) -> Facts:
    x, weights, *bias = (each for each in value.inputs if each.name)
    matrix = stored(weights)
    if matrix is None or matrix.ndim != 2 or not np.isfinite(matrix).all():
        return ANYTHING
    sums = np.abs(matrix).sum(int(value.attribute("transB", 0)), dtype=np.float64)
    gain = float(sums.max(initial=0)) * value.attribute("alpha", 1.0)
    product = facts(x).times(Facts(-gain, gain))
    return product.plus(facts(bias[0]).scaled(value.attribute("beta", 1.0))) if bias else product
