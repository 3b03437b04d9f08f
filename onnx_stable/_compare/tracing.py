"""Follows NaN and infinity through a run node by node, to where they come from finite values.

It knows masks: their infinities, and the logarithms of their zeros, are meant.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_stable._compare.error import first_place
from onnx_stable._graph.formats import FORMATS, is_floating
from onnx_stable._graph.operators import MOVING, POINTWISE
from onnx_stable._graph.values import Array, Node, Tensor, Value
from onnx_stable._run.interpreter import Feeds, Interpreter
from onnx_stable._run.stepper import Stepper

_SUMS = {"Add", "Sum", "ReduceSum", "ReduceMean", "CumSum", "Max", "ReduceMax"}
_SCALING = {"Cast", "Mul", "Div", "Sqrt", "Pow", "Neg", "Abs"}


@dataclass(frozen=True)
class Origin:
    """A node that made NaN or infinity out of values that were neither."""

    order: int
    step: Node
    account: str
    is_overflow: bool  # else an operand is outside the operator's domain


@dataclass(frozen=True)
class _Traced:
    value: Any
    origin: Origin | None = None  # of its non-finite elements, unless they were put there
    unmeant: Array | None = None  # where it has zeros that do not come from a mask
    caused: Array | None = None  # where the origin's values are; None for all that are not finite

    def item(self) -> Any:
        return self.value.item()


class Tracer(Interpreter):
    def __init__(self, stepper: Stepper) -> None:
        super().__init__(stepper.graph)
        self._run = stepper.apply
        self._origins = 0

    def first(self, feeds: Feeds) -> Origin | None:
        """The earliest whose values come out."""
        traced = {name: _Traced(v, None, _unmeant_input_zeros(v)) for name, v in feeds.items()}
        with np.errstate(all="ignore"):
            return _earliest(list(map(_as_traced, self.run(traced))))

    def constant(self, value: Value, tensor: Tensor) -> Any:
        return _Traced(super().constant(value, tensor))

    def stack(self, items: list[Any], axis: int) -> Any:
        parts = list(map(_as_traced, items))
        value = np.stack([part.value for part in parts], axis)
        return _Traced(value, _earliest(parts), np.stack(list(map(_unmeant, parts)), axis))

    def unstack(self, value: Any, axis: int) -> list[Any]:
        whole = _as_traced(value)
        items, marks = super().unstack(whole.value, axis), super().unstack(_unmeant(whole), axis)
        return [
            _Traced(item, None if is_finite(item) else whole.origin, unmeant)
            for item, unmeant in zip(items, marks, strict=True)
        ]

    def apply(self, step: Node, arguments: list[Any]) -> Sequence[Any]:
        given = list(map(_as_traced, arguments))
        results = self._run(step, [each.value for each in given])
        inherited = _earliest(given)
        traced = []
        for slot, result in enumerate(results):
            origin = caused = None
            if not is_finite(result):
                caused = _inherited_places(step, given, result)
                if inherited and caused.any():
                    origin = inherited
                elif made := self._origin(step, given, result):
                    origin, caused = made
            traced.append(
                _Traced(result, origin, self._unmeant_zeros(step, given, result, slot), caused)
            )
        return traced

    def _unmeant_zeros(
        self, step: Node, given: list[_Traced], result: Any, slot: int
    ) -> Array | None:
        """The zeros that come of underflow, cancellation or the data, rather than of a mask."""
        operands = [each for each in given if is_floating(each.value)]
        if not is_floating(result) or not operands or result.all():
            return None
        zeros: Array = result == 0
        values = [each.value for each in operands]
        if step.op in ("Exp", "Sigmoid", "Softmax", "Softplus"):
            return np.asarray(zeros & np.isfinite(values[0]))
        if step.op in _SCALING:
            for each in operands:
                zeros = zeros & np.isfinite(each.value) & ((each.value != 0) | _unmeant(each))
            return zeros
        if step.op in MOVING - {"Dropout"} or (step.op in _SUMS and _cannot_cancel(values)):
            if not any(_unmeant(each).any() for each in operands):
                return None
            marks = [
                _unmeant(e).astype(np.float32) if is_floating(e.value) else e.value for e in given
            ]
            return np.asarray(zeros & (self._run(step, marks)[slot] > 0))
        are_masks = all(_is_binary(each.value) and not _unmeant(each).any() for each in operands)
        if step.op == "MatMul" and _cannot_cancel(values):
            present = [((e.value != 0) | _unmeant(e)).astype(np.float32) for e in operands]
            return np.asarray(zeros & (self._run(step, present)[slot] > 0))
        is_mask_arithmetic = are_masks and step.op in ("Sub", "Min")
        return None if is_mask_arithmetic else zeros

    def _origin(self, step: Node, given: list[_Traced], result: Any) -> tuple[Origin, Array] | None:
        if not is_floating(result) or step.op in MOVING or step.op == "ConstantOfShape":
            return None
        operands = {
            name: each.value.astype(np.float64)
            for name, each in zip(step.message.input, given, strict=True)
            if is_floating(each.value)
        }
        values = result.astype(np.float64)
        is_elementwise = step.op in POINTWISE
        if is_elementwise:
            operands = {name: np.broadcast_to(v, values.shape) for name, v in operands.items()}
        had_nan: Any = False
        had_infinity: Any = False
        for operand in operands.values():
            had_nan = had_nan | (np.isnan(operand) if is_elementwise else np.isnan(operand).any())
            infinite = np.isinf(operand)
            had_infinity = had_infinity | (infinite if is_elementwise else infinite.any())
        fresh = ~had_nan & (np.isnan(values) | (np.isinf(values) & ~had_infinity))
        if step.op == "Log":
            fresh &= ~np.isneginf(values) | _unmeant(given[0])  # the log of a mask is meant
        if step.op == "ReduceLogSumExp":  # it is -inf by right only if all of its terms are
            terms = np.where(np.isneginf(given[0].value), -np.inf, 0).astype(result.dtype)
            due = self._run(step, [terms, *(each.value for each in given[1:])])[0]
            fresh |= np.isneginf(values) & np.isfinite(due)
        if not any(operand.size for operand in operands.values()) or not np.any(fresh):
            return None
        self._origins += 1
        account = _account(values, np.asarray(fresh), operands, is_elementwise, result.dtype)
        is_overflow = not np.isnan(values[fresh]).any() and all(map(np.all, operands.values()))
        return Origin(self._origins, step, account, is_overflow), np.asarray(fresh)


def _inherited_places(step: Node, given: list[_Traced], result: Any) -> Array:
    """Which of a result's non-finite elements an origin has caused, as against a mask."""
    if not is_floating(result):
        return np.array(True)
    places = np.asarray(~np.isfinite(result))
    if step.op not in POINTWISE:
        return places
    marks = [
        (~np.isfinite(each.value) if each.caused is None else each.caused) if each.origin else False
        for each in given
    ]
    if step.op == "Where":
        return np.asarray(places & np.where(given[0].value, marks[1], marks[2]))
    return np.asarray(places & np.any(np.broadcast_arrays(*marks), axis=0))


def _account(
    values: Array, fresh: Array, operands: Mapping[str, Array], is_elementwise: bool, dtype: object
) -> str:
    at = first_place(fresh)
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
        f"{values[at]} at {list(at)}, with {', '.join(causes)}"
    )


def _unmeant_input_zeros(value: Any) -> Array | None:
    return value == 0 if is_floating(value) and not _is_binary(value) else None


def _unmeant(traced: _Traced) -> Array:
    return (
        np.zeros(traced.value.shape, bool) if traced.unmeant is None else np.asarray(traced.unmeant)
    )


def _cannot_cancel(values: Sequence[Array]) -> bool:
    return not any(np.any(value < 0) for value in values)


def _is_binary(value: Array) -> bool:
    return bool(np.all((value == 0) | (value == 1)))


def is_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(is_finite, value))
    return getattr(value, "dtype", None) not in FORMATS or bool(np.isfinite(value).all())


def _as_traced(value: Any) -> _Traced:
    return value if isinstance(value, _Traced) else _Traced(value)


def _earliest(values: Sequence[_Traced]) -> Origin | None:
    origins = (each.origin for each in values if each.origin)
    return min(origins, key=lambda origin: origin.order, default=None)
