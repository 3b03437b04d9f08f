"""Runs a model node by node, and finds where NaN or infinity first comes from finite values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_stable._verify.formats import FORMATS, is_float
from onnx_stable._verify.interpreter import Scope
from onnx_stable._verify.judge.evaluator import MOVEMENT, SHAPE_ONLY
from onnx_stable._verify.judge.operators import ELEMENTWISE
from onnx_stable._verify.program import OWN_DOMAIN, Array, Block, Program, Step
from onnx_stable._verify.runtime import Runtime, Stepper

_EXPONENTIALS = {"Exp", "Sigmoid", "Softmax", "LogSoftmax", "Softplus", "ReduceLogSumExp"}
# If these leave nothing non-finite, the model has discarded it on purpose.
_DISCARDING = (
    MOVEMENT | SHAPE_ONLY | {"Max", "Min", "Clip", "Relu", "ReduceMax", "ReduceMin", "TopK"}
)
_TESTS = {"IsNaN", "IsInf", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# These give a zero only where they are given one.
_ZERO_KEEPING = MOVEMENT | {"Cast", "Mul", "Div", "Sqrt", "Pow", "Neg", "Abs"}
_SUMS = {"Add", "Sum", "ReduceSum", "ReduceMean", "CumSum", "MatMul", "Gemm", "Einsum", "Max"}


@dataclass(frozen=True)
class Event:
    """A node that made NaN or infinity out of values that were neither."""

    order: int
    step: Step
    scope: Scope
    account: str


@dataclass(frozen=True)
class _Traced:
    value: Any
    origin: Event | None = None  # of its non-finite elements, unless they were put there
    stray_zeros: bool = False  # it has zeros that do not come from a mask

    def item(self) -> Any:
        return self.value.item()


class Tracer(Stepper):
    """An event counts once it has had an effect: on an output, or on a finite value."""

    def __init__(self, program: Program, runtime: Runtime) -> None:
        super().__init__(program, runtime)
        self._events = 0
        self._harmful: list[Event] = []

    def first_event(self, feeds: Mapping[str, Any]) -> Event | None:
        traced = {name: _Traced(v, None, _has_stray_zeros(v)) for name, v in feeds.items()}
        with np.errstate(all="ignore"):
            outputs = self.run(traced)
        self._harmful += (o.origin for o in map(_as_traced, outputs) if o.origin)
        return min(self._harmful, key=lambda event: event.order, default=None)

    def constant(self, block: Block, name: str) -> Any:
        return _Traced(super().constant(block, name))

    def stack(self, items: list[Any], axis: int) -> Any:
        parts = list(map(_as_traced, items))
        value = np.stack([part.value for part in parts], axis)
        return _Traced(value, _earliest(parts), any(part.stray_zeros for part in parts))

    def unstack(self, value: Any, axis: int) -> list[Any]:
        whole = _as_traced(value)
        items = super().unstack(whole.value, axis)
        return [
            _Traced(i, None if _is_finite(i) else whole.origin, whole.stray_zeros) for i in items
        ]

    def apply(self, step: Step, arguments: list[Any], scope: Scope) -> Sequence[Any]:
        given = list(map(_as_traced, arguments))
        results = super().apply(step, [each.value for each in given], scope)
        inherited = _earliest(given)
        traced = []
        for result in results:
            origin = None
            if not _is_finite(result):
                origin = inherited or self._event(step, scope, given, result)
            traced.append(_Traced(result, origin, _makes_stray_zeros(step, given, result)))
        absorbed = inherited and not any(each.origin for each in traced)
        if inherited and absorbed and not _is_harmless(step, given, inherited):
            self._harmful.append(inherited)
        return traced

    def _event(self, step: Step, scope: Scope, given: list[_Traced], result: Any) -> Event | None:
        if not is_float(result) or step.op in MOVEMENT or step.op == "ConstantOfShape":
            return None
        operands = {
            name: each.value.astype(np.float64)
            for name, each in zip(step.inputs, given, strict=True)
            if is_float(each.value)
        }
        values = result.astype(np.float64)
        is_elementwise = step.op in ELEMENTWISE and step.op != "CastLike"
        if is_elementwise:
            operands = {name: np.broadcast_to(v, values.shape) for name, v in operands.items()}
        had_nan: Any = False
        had_infinity: Any = False
        for operand in operands.values():
            had_nan = had_nan | (np.isnan(operand) if is_elementwise else np.isnan(operand).any())
            infinite = np.isinf(operand)
            had_infinity = had_infinity | (infinite if is_elementwise else infinite.any())
        fresh = ~had_nan & (np.isnan(values) | (np.isinf(values) & ~had_infinity))
        if step.op == "Log" and not given[0].stray_zeros:
            fresh &= ~np.isneginf(values)  # the log of a mask
        if not operands or not np.any(fresh):
            return None
        self._events += 1
        account = _account(values, np.asarray(fresh), operands, is_elementwise, result.dtype)
        return Event(self._events, step, scope, account)


def _account(
    values: Array, fresh: Array, operands: Mapping[str, Array], is_elementwise: bool, dtype: object
) -> str:
    at = tuple(int(i) for i in np.unravel_index(int(np.argmax(fresh)), fresh.shape))
    if is_elementwise:
        causes = [f"{name} = {operand[at]:.7g}" for name, operand in operands.items()]
    else:
        causes = [
            f"{name} from {operand.min():.7g} to {operand.max():.7g}"
            for name, operand in operands.items()
            if operand.size
        ]
    return (
        f"{np.count_nonzero(fresh):,} of {fresh.size:,} {dtype} values; the first is "
        f"{values[at]} at {list(at)}, with {', '.join(causes) or 'empty inputs'}"
    )


def _is_harmless(step: Step, given: list[_Traced], event: Event) -> bool:
    """Whether a node whose results are all finite was meant to swallow what it was given."""
    if step.op in _DISCARDING | _TESTS or _is_ours(event.step):
        return True
    tainted = [
        each.value.astype(np.float64) for each in given if each.origin and is_float(each.value)
    ]
    if step.op in _EXPONENTIALS or step.node.domain == OWN_DOMAIN:
        return not any((np.isnan(v) | np.isposinf(v)).any() for v in tainted)  # -inf is a mask
    # 1 / (1 + exp(-x)) comes out as the 0 that it should be.
    numerator = given[0].value if step.op == "Div" else np.ones(())
    is_unit = is_float(numerator) and bool(np.all(numerator == 1))
    return event.step.op == "Exp" and step.op in ("Div", "Reciprocal") and is_unit


def _makes_stray_zeros(step: Step, given: list[_Traced], result: Any) -> bool:
    if not is_float(result) or result.all():
        return False
    operands = [each.value for each in given if is_float(each.value)]
    if any(each.stray_zeros for each in given) and step.op not in _EXPONENTIALS:
        return True
    if step.op in ("Exp", "Sigmoid", "Softmax", "Softplus"):
        return bool(np.any((result == 0) & np.isfinite(operands[0])))
    if step.op in ("Cast", "Mul", "Div", "Pow") and operands:  # which can also underflow
        unexplained = result == 0
        for operand in operands:
            unexplained = unexplained & (operand != 0) & np.isfinite(operand)
        return bool(np.any(unexplained))
    if step.op in _SUMS:
        return any(np.any(operand < 0) for operand in operands)
    if step.op in _ZERO_KEEPING or not operands:
        return False
    return not (step.op == "Sub" and all(map(_is_binary, operands)))  # 1 - mask


def _has_stray_zeros(value: Any) -> bool:
    return is_float(value) and not value.all() and not _is_binary(value)


def _is_binary(value: Array) -> bool:
    return bool(np.all((value == 0) | (value == 1)))


def _is_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_finite, value))
    return getattr(value, "dtype", None) not in FORMATS or bool(np.isfinite(value).all())


def _is_ours(step: Step) -> bool:
    return str(step.node.doc_string).startswith("onnx-stable:")


def _as_traced(value: Any) -> _Traced:
    return value if isinstance(value, _Traced) else _Traced(value)


def _earliest(values: Sequence[_Traced]) -> Event | None:
    origins = (each.origin for each in values if each.origin)
    return min(origins, key=lambda event: event.order, default=None)
