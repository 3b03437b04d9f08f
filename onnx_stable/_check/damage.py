"""Hazards that no rewrite can cure, because the information is no longer in the file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
from onnx import helper

from onnx_stable._check.findings import Finding
from onnx_stable._check.provenance import is_dynamo_export, source_line
from onnx_stable._verify.describing import scope_name
from onnx_stable._verify.difference import Graph, Value
from onnx_stable._verify.formats import FORMATS
from onnx_stable._verify.judge.evaluator import MOVEMENT
from onnx_stable._verify.program import Array

LOST_EPSILON = "lost-epsilon"
QUANTIZED_PROBABILITY = "quantized-probability"

_CARRYING = MOVEMENT | {"Cast", "CastLike"}
_PROBABILITIES = {
    "Softmax",
    "Sigmoid",
    "com.microsoft.QLinearSoftmax",
    "com.microsoft.QLinearSigmoid",
}
_NON_NEGATIVE = {
    *("Sqrt", "Abs", "Exp", "Softplus", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
    *_PROBABILITIES,
}
_FARTHEST = 12  # nodes between a guard and what it guards

_DYNAMO_NOTE = (
    "PyTorch's dynamo exporter deletes the addition of a tiny constant, so a `+ 1e-8` that guarded "
    "{node} in the source would be missing from this file; if there was one, export again with "
    "`torch.onnx.export(..., optimize=False)`, or guard with `clamp(min=...)`"
)


class Damage:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values = [v for v in graph.values.values() if v.step and v in graph.live]
        self._readers: dict[Value, list[Value]] = defaultdict(list)
        for value in self._values:
            for operand in value.operands.values():
                self._readers[operand].append(value)

    def findings(self) -> list[Finding]:
        return [*self._lost_epsilons(), *self._quantized_probabilities()]

    def notes(self) -> list[str]:
        """Only a note: nothing in the file tells whether the source had an epsilon."""
        if is_dynamo_export(self._graph.program):
            for value in self._values:
                assert value.step
                if not value.step.rule and self._is_unguarded(value):
                    return [_DYNAMO_NOTE.format(node=f"the {value.op} node {value.step.label}")]
        return []

    def _is_unguarded(self, value: Value) -> bool:
        at = _singular_operand(value)
        if at is None or _operand(value, at).fixed:
            return False
        origin = _back_through(_operand(value, at), _CARRYING | {"Sqrt"})[-1]
        guarded = origin.op in ("Add", "Max", "Clip")
        return not (guarded and any(operand.fixed for operand in origin.operands.values()))

    def _lost_epsilons(self) -> Iterator[Finding]:
        for guard in self._values:
            if guard.op not in ("Add", "Max", "Clip") or (guard.step and guard.step.rule):
                continue
            if not (found := self._zero_guard(guard)):
                continue
            guarded, dtype = found
            is_half = dtype in FORMATS and FORMATS[dtype].is_half
            origin = _back_through(guarded, _CARRYING | {"ReduceSum", "ReduceMean"})[-1]
            cannot_be_negative = origin.op in _NON_NEGATIVE or self._is_square(origin)
            # Max(x, 0) of any other x is a ReLU, and in float32 an added zero is usually a bias.
            if not (cannot_be_negative or (is_half and guard.op == "Add")):
                continue
            if path := self._path_to_singularity(guard):
                yield _finding(
                    LOST_EPSILON,
                    path,
                    f"{path[-1].op} behind {guard.op}({guarded.name}, 0)",
                    f"{guarded.name} = 0: the constant that should prevent it is 0 in {dtype}",
                    "export with a larger epsilon (float16 rounds 3e-8 and less to 0; 1e-4 is "
                    "safe), or keep these nodes in float32",
                )

    def _zero_guard(self, guard: Value) -> tuple[Value, np.dtype[np.generic]] | None:
        """The value to which a single floating zero is added, or which it bounds below."""
        assert guard.step
        if guard.op == "Clip" and guard.step.attributes.get("min") == 0:
            return _operand(guard, 0), np.dtype(np.float32)
        operands = [guard.operands[name] for name in guard.step.inputs[:2] if name]
        if len(operands) < 2 or (guard.op != "Clip" and len(guard.step.inputs) > 2):
            return None
        for guarded, other in (operands, operands[::-1])[: 1 if guard.op == "Clip" else 2]:
            constant = self._scalar(other)
            if constant is not None and constant.dtype in FORMATS and not constant.any():
                return guarded, constant.dtype
        return None

    def _scalar(self, value: Value) -> Array | None:
        """A constant of one element, as it is after any Casts."""
        *moves, origin = _back_through(value, {"Cast", "Identity", "Reshape", "Unsqueeze"})
        if origin.constant is None or np.prod(origin.constant.dims) != 1:
            return None
        array = self._graph.program.array(origin.constant)
        for move in reversed(moves):
            if move.step and move.op == "Cast" and array.dtype != object:
                with np.errstate(all="ignore"):
                    array = array.astype(
                        helper.tensor_dtype_to_np_dtype(move.step.attributes["to"])
                    )
        return array

    def _is_square(self, value: Value) -> bool:
        if value.op == "Pow":
            exponent = self._scalar(_operand(value, 1))
            return exponent is not None and exponent.item() == 2
        return value.op == "Mul" and len(value.operands) == 1

    def _path_to_singularity(self, start: Value) -> list[Value] | None:
        paths, seen = [[start]], {start}
        for path in paths:
            for reader in self._readers[path[-1]]:
                at = _singular_operand(reader)
                if (
                    reader.op == "Pow"
                    and (exponent := self._scalar(_operand(reader, 1))) is not None
                ):
                    at = 0 if exponent.item() < 0 else None
                if at is not None and _operand(reader, at) is path[-1]:
                    return [*path, reader]
                if (
                    reader.op in _CARRYING | {"Sqrt"}
                    and reader not in seen
                    and len(path) < _FARTHEST
                ):
                    seen.add(reader)
                    paths.append([*path, reader])
        return None

    def _quantized_probabilities(self) -> Iterator[Finding]:
        quantizing = {
            f"{domain}{op}"
            for domain in ("", "com.microsoft.")
            for op in ("QuantizeLinear", "DequantizeLinear")
        }
        for log in self._values:
            if log.op != "Log":
                continue
            path = _back_through(_operand(log, 0), _CARRYING | quantizing)
            steps = [value for value in path if value.op.endswith("DequantizeLinear")]
            if steps and path[-1].op in _PROBABILITIES:
                scale = self._scalar(_operand(steps[0], 1))
                limit = "half a step" if scale is None else f"{float(scale.item()) / 2:.2g}"
                yield _finding(
                    QUANTIZED_PROBABILITY,
                    [*reversed(path), log],
                    f"Log of a quantized {path[-1].op}",
                    f"a probability below {limit} becomes 0, and its Log -inf",
                    "run `onnx-stable rewrite` on the float model and quantize afterwards, or "
                    "exclude these nodes from quantization",
                )


def _operand(value: Value, at: int) -> Value:
    assert value.step
    return value.operands[value.step.inputs[at]]


def _singular_operand(value: Value) -> int | None:
    """Which input must not be zero."""
    return {"Log": 0, "Reciprocal": 0, "Div": 1}.get(value.op)


def _back_through(value: Value, ops: Collection[str]) -> list[Value]:
    """The value, and its first operands for as long as these operators make them."""
    path = [value]
    while path[-1].op in ops and path[-1].op != "Where" and len(path) < _FARTHEST:
        path.append(_operand(path[-1], 0))
    return path


def _finding(rule: str, path: list[Value], formula: str, breaks: str, remedy: str) -> Finding:
    steps = [value.step for value in path if value.step]
    return Finding(
        rule,
        path[-1].name,
        tuple(step.label for step in steps),
        formula,
        breaks,
        fixable=False,
        remedy=remedy,
        scope=scope_name(path[-1].scope),
        source=source_line(step.node for step in steps),
    )
