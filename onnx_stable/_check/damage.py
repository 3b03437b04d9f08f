"""Hazards that no rewrite can cure, because the information is no longer in the file."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

import numpy as np
from onnx import helper

from onnx_stable._analysis.facts import facts
from onnx_stable._check.findings import Finding
from onnx_stable._graph.constants import contents, is_fixed, is_taken_for_zero, uniform
from onnx_stable._graph.describe import formula, scope_name
from onnx_stable._graph.formats import FORMATS
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import MOVING
from onnx_stable._graph.provenance import SourceCall, is_dynamo_export, source_call, source_line
from onnx_stable._graph.values import Array, Value, op_of

LOST_EPSILON = "lost-epsilon"
IGNORED_ARGUMENT = "ignored-argument"
QUANTIZED_PROBABILITY = "quantized-probability"

_CARRYING = MOVING | {"Cast", "CastLike"}
_PROBABILITIES = {
    "Softmax",
    "Sigmoid",
    "com.microsoft::QLinearSoftmax",
    "com.microsoft::QLinearSigmoid",
}
# By operator: the call that it stands for, and the name and position of what it has no room for.
_IGNORED = {"SoftmaxCrossEntropyLoss": ("cross_entropy_loss", "label_smoothing", 5)}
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
        calls = ((value, source_call(value.step.message)) for value in self._values if value.step)
        self._calls = {value: call for value, call in calls if call}

    def _readers(self, value: Value) -> list[Value]:
        results = (each for node in self._graph.users.get(value, ()) for each in node.outputs)
        return [each for each in results if each in self._graph.live]

    def findings(self) -> list[Finding]:
        return [
            *self._lost_epsilons(),
            *self._epsilons_taken_for_zero(),
            *self._deleted_epsilons(),
            *self._ignored_arguments(),
            *self._quantized_probabilities(),
        ]

    def notes(self) -> list[str]:
        """Without the exporter's metadata, nothing tells whether the source had an epsilon."""
        if is_dynamo_export(self._graph) and not self._calls:
            for value in self._values:
                assert value.step
                if self._is_unguarded(value):
                    return [_DYNAMO_NOTE.format(node=f"the {op_of(value)} node {value.step.label}")]
        return []

    def _is_unguarded(self, value: Value) -> bool:
        at = _singular_operand(value)
        if at is None or is_fixed(_operand(value, at)):
            return False
        origin = _back_through(_operand(value, at), _CARRYING | {"Sqrt"})[-1]
        guarded = op_of(origin) in ("Add", "Max", "Clip")
        return not (guarded and any(is_fixed(operand) for operand in origin.operands))

    def _lost_epsilons(self) -> Iterator[Finding]:
        for guard in self._values:
            if op_of(guard) not in ("Add", "Max", "Clip"):
                continue
            if not (found := self._zero_guard(guard)):
                continue
            guarded, dtype = found
            is_half = dtype in FORMATS and FORMATS[dtype].is_half
            cannot_be_negative = facts(guarded.same).is_nonnegative
            # Max(x, 0) of any other x is a ReLU, and in float32 an added zero is usually a bias.
            if not (cannot_be_negative or (is_half and op_of(guard) == "Add")):
                continue
            if path := self._path_to_singularity(guard):
                yield _finding(
                    LOST_EPSILON,
                    path,
                    f"{op_of(path[-1])} behind {op_of(guard)}({guarded.name}, 0)",
                    f"{guarded.name} = 0: the constant that should prevent it is 0 in {dtype}",
                    "export with a larger epsilon (float16 rounds 3e-8 and less to 0; 1e-4 is "
                    "safe), or keep these nodes in float32",
                )

    def _epsilons_taken_for_zero(self) -> Iterator[Finding]:
        for guard in self._values:
            addends = filter(is_taken_for_zero, guard.inputs if guard.op == "Add" else ())
            is_dropped = any(self._scalar(each) is not None for each in addends)
            if is_dropped and (path := self._path_to_singularity(guard)):
                yield _finding(
                    LOST_EPSILON,
                    path,
                    formula(path[-1], {value.step for value in path if value.step}),
                    "at 0: onnxruntime's optimiser deletes the addition of a float64 constant "
                    "that float32 rounds to 0",
                    "export with an epsilon of 1e-38 or more, or guard with `clamp(min=...)`",
                )

    def _deleted_epsilons(self) -> Iterator[Finding]:
        """A call still names an addition as its argument, and no node is left that performs it."""
        performed = {call.name for call in self._calls.values()}
        reported: set[Value] = set()
        for reader, call in self._calls.items():
            for at, argument in enumerate(call.arguments):
                if not re.fullmatch(r"%(add|sub)(_\d+)?", argument) or argument[1:] in performed:
                    continue
                if not (guarded := self._stand_in(reader, call, at)):
                    continue
                path = self._path_to_singularity(guarded, through=reader)
                if path and path[-1] not in reported:
                    reported.add(path[-1])
                    yield _finding(
                        LOST_EPSILON,
                        path[1:],
                        formula(path[-1], {value.step for value in path[1:] if value.step}),
                        f"{guarded.name} = 0: the source adds a constant of 1e-8 or less to it "
                        f"({argument} in {call}), and the exporter deleted the addition",
                        "export again with `torch.onnx.export(..., optimize=False)`, or guard "
                        "with `clamp(min=...)`",
                    )

    def _stand_in(self, reader: Value, call: SourceCall, at: int) -> Value | None:
        """What a node reads in place of a vanished sum, unless that was folded, fused or shared."""
        assert reader.step
        if at >= len(reader.step.reads) or is_fixed(value := reader.step.reads[at]):
            return None
        maker = self._calls.get(value)
        if maker is None:
            return None if value.step else value
        if maker.name == call.name or op_of(value) in ("Gemm", "Conv"):
            return None
        users = {self._calls[each].name for each in self._readers(value) if each in self._calls}
        is_shared = op_of(value) in ("Add", "Sub") and len(users) > maker.users
        named = any(
            f"%{maker.name}" in c.arguments for c in map(self._calls.get, self._readers(value)) if c
        )
        return None if (is_shared and named) or self._is_guard(value) else value

    def _is_guard(self, value: Value) -> bool:
        constants = filter(None, map(uniform, value.operands))
        return op_of(value) in ("Add", "Max", "Clip") and any(each > 0 for each in constants)

    def _ignored_arguments(self) -> Iterator[Finding]:
        for value, call in self._calls.items():
            target, name, position = _IGNORED.get(op_of(value), ("", "", 0))
            given = call.argument(name, position) if target == call.target else None
            if value.index or not given or not re.fullmatch(r"[\d.e-]*[1-9][\d.e-]*", given):
                continue
            readers = (self._calls.get(each) for each in self._readers(value))
            if not any(each and each.name == call.name for each in readers):  # which would apply it
                yield _finding(
                    IGNORED_ARGUMENT,
                    [value],
                    str(call),
                    f"on nearly every input: the exporter ignored {name}={given}",
                    f"write what {name} does out in the source, and export again",
                )

    def _zero_guard(self, guard: Value) -> tuple[Value, np.dtype[np.generic]] | None:
        """The value to which a single floating zero is added, or which it bounds below."""
        assert guard.step
        if op_of(guard) == "Clip" and guard.step.attributes.get("min") == 0:
            return _operand(guard, 0), np.dtype(np.float32)
        operands = [value for value in guard.step.reads[:2] if value.name]
        if len(operands) < 2 or (op_of(guard) != "Clip" and len(guard.step.inputs) > 2):
            return None
        for guarded, other in (operands, operands[::-1])[: 1 if op_of(guard) == "Clip" else 2]:
            constant = self._scalar(other)
            if constant is not None and constant.dtype in FORMATS and not constant.any():
                return guarded, constant.dtype
        return None

    def _scalar(self, value: Value) -> Array | None:
        """A constant of one element, as it is after any Casts."""
        *moves, origin = _back_through(value, {"Cast", "Identity", "Reshape", "Unsqueeze"})
        if origin.tensor is None or np.prod(origin.tensor.dims) != 1:
            return None
        array = contents(self._graph, origin.tensor)
        for move in reversed(moves):
            if move.step and op_of(move) == "Cast" and array.dtype != object:
                with np.errstate(all="ignore"):
                    array = array.astype(
                        helper.tensor_dtype_to_np_dtype(move.step.attributes["to"])
                    )
        return array

    def _path_to_singularity(
        self, start: Value, through: Value | None = None
    ) -> list[Value] | None:
        paths, seen = [[start]], {start}
        for path in paths:
            for reader in [through] if through and len(path) == 1 else self._readers(path[-1]):
                at = _singular_operand(reader)
                if (
                    op_of(reader) == "Pow"
                    and (exponent := self._scalar(_operand(reader, 1))) is not None
                ):
                    at = 0 if exponent.item() < 0 else None
                if at is not None and _operand(reader, at) is path[-1]:
                    return [*path, reader]
                if (
                    op_of(reader) in _CARRYING | {"Sqrt"}
                    and reader not in seen
                    and len(path) < _FARTHEST
                ):
                    seen.add(reader)
                    paths.append([*path, reader])
        return None

    def _quantized_probabilities(self) -> Iterator[Finding]:
        quantizing = {
            f"{domain}{op}"
            for domain in ("", "com.microsoft::")
            for op in ("QuantizeLinear", "DequantizeLinear")
        }
        for log in self._values:
            if op_of(log) != "Log":
                continue
            path = _back_through(_operand(log, 0), _CARRYING | quantizing)
            steps = [value for value in path if op_of(value).endswith("DequantizeLinear")]
            if steps and op_of(path[-1]) in _PROBABILITIES:
                scale = self._scalar(_operand(steps[0], 1))
                limit = "half a step" if scale is None else f"{float(scale.item()) / 2:.2g}"
                yield _finding(
                    QUANTIZED_PROBABILITY,
                    [*reversed(path), log],
                    f"Log of a quantized {op_of(path[-1])}",
                    f"a probability below {limit} becomes 0, and its Log -inf",
                    "run `onnx-stable rewrite` on the float model and quantize afterwards, or "
                    "exclude these nodes from quantization",
                )


def _operand(value: Value, at: int) -> Value:
    assert value.step
    return value.step.reads[at]


def _singular_operand(value: Value) -> int | None:
    """Which input must not be zero."""
    return {"Log": 0, "Reciprocal": 0, "Div": 1}.get(op_of(value))


def _back_through(value: Value, ops: Collection[str]) -> list[Value]:
    """The value, and its first operands for as long as these operators make them."""
    path = [value]
    while op_of(path[-1]) in ops and op_of(path[-1]) != "Where" and len(path) < _FARTHEST:
        path.append(_operand(path[-1], 0))
    return path


def _finding(rule: str, path: list[Value], form: str, breaks: str, remedy: str) -> Finding:
    steps = [value.step for value in path if value.step]
    return Finding(
        rule,
        path[-1].name,
        tuple(step.label for step in steps),
        form,
        breaks,
        fixable=False,
        remedy=remedy,
        scope=scope_name(path[-1]),
        source=source_line(step.message for step in steps),
    )
