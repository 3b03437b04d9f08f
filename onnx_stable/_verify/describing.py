"""Words and formulas for parts of a graph."""

from __future__ import annotations

import numpy as np

from onnx_stable._verify.cutting import Cone
from onnx_stable._verify.difference import Value
from onnx_stable._verify.interpreter import Scope
from onnx_stable._verify.program import Program
from onnx_stable._verify.results import Node

_LONGEST_FORMULA = 100


def scope_name(scope: Scope) -> str:
    return " > ".join(f"{attribute} of {key}" for key, attribute in scope)


def rule_of(cone: Cone) -> str:
    return next((step.rule for step in reversed(cone.steps) if step.rule), "")


def formula(cone: Cone, program: Program) -> str:
    """Such as Log(Sigmoid(x)); a long one is cut short with the count of its nodes."""
    texts = {value: _leaf(value, program) for value in cone.given}
    for value in cone.inside:
        assert value.step
        operands = [texts[value.operands[name]] for name in value.step.inputs if name]
        text = operands[0] if value.op == "Identity" else f"{value.op}({', '.join(operands)})"
        texts[value] = text[: _LONGEST_FORMULA + 1]
    text = texts[cone.root]
    if len(text) <= _LONGEST_FORMULA:
        return text
    return f"{text[: _LONGEST_FORMULA - 20]}... ({len(cone.steps)} nodes)"


def nodes(cone: Cone, program: Program) -> tuple[Node, ...]:
    leaves = {value.name: _leaf(value, program) for value in cone.given}
    return tuple(
        Node(step.op, tuple(leaves.get(name, name) for name in step.reads), step.outputs)
        for step in cone.steps
    )


def _leaf(value: Value, program: Program) -> str:
    if value.constant is None or np.prod(value.constant.dims) > 4:
        return value.name
    array = program.array(value.constant)
    if array.dtype.kind in "OUSc":
        return value.name
    listed = ", ".join(f"{number:.4g}" for number in array.astype(float).ravel())
    return f"[{listed}]" if array.ndim else listed
