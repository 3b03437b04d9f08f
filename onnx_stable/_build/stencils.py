"""A fixed elementwise formula, planned as one node and spelled out only as it is written.

A model can have ten thousand sites, and a planned node for each step of each takes most of the
memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from onnx_stable._build.builder import Builder, builder_of
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.operators import STENCIL
from onnx_stable._graph.values import Context, Value
from onnx_stable._graph.walks import walk
from onnx_stable._target import Target

Formula = Callable[[Value], Value]


@dataclass(frozen=True)
class Stencil:
    numbers: tuple[float, ...]
    steps: tuple[tuple[str, tuple[int, ...]], ...]  # an operand counts x, the numbers, the steps


def stenciled(formula: Formula, x: Value) -> Value:
    """The formula may hold only scalar constants, and operators without attributes."""
    builder = builder_of(x)
    stencil = _traced(formula, builder.target, x.dtype)
    numbers = (builder.constant(number, x.dtype) for number in stencil.numbers)
    result = builder.op(STENCIL, x, *numbers, stencil=stencil)
    result.dtype = x.dtype
    return result


@functools.cache
def _traced(formula: Formula, target: Target, dtype: int) -> Stencil:
    x = Builder(Context(target.opset), target).placeholder(dtype)
    found = walk([formula(x)], lambda value: value.inputs)
    order = sorted(found, key=lambda value: (value is not x, value.tensor is None, value.serial))
    steps = (value for value in order if value.inputs)
    return Stencil(
        tuple(uniform(value) or 0.0 for value in order if value.tensor is not None),
        tuple((step.op, tuple(map(order.index, step.inputs))) for step in steps),
    )
