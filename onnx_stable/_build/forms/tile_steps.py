"""A program of elementwise steps as operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx_stable._build.builder import builder_of
from onnx_stable._build.forms import elementwise
from onnx_stable._graph.programs import Program
from onnx_stable._graph.values import Value

NAMED: dict[str, Callable[..., Value]] = {
    "LogSigmoid": elementwise.log_sigmoid,
    "Softplus": elementwise.softplus,
    "Log1p": elementwise.log1p,
    "Expm1": elementwise.expm1,
    "LogAddExp": elementwise.log_add_exp,
}


def _step(name: str, *operands: Value) -> Value:
    return NAMED[name](*operands) if name in NAMED else builder_of(operands[0]).op(name, *operands)


@dataclass(frozen=True)
class Spelled:
    """Equal for equal programs, so that their function is built once."""

    program: Program

    def __call__(self, *inputs: Value) -> Value:
        return self.program.run(_step, inputs)
