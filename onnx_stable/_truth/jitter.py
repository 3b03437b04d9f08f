"""Ways to show where float64's own rounding or range decides a value."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_stable._graph.formats import is_floating
from onnx_stable._graph.operators import CASTING, COMPARING, POINTWISE, PRODUCTS, traits
from onnx_stable._graph.values import Array, Node
from onnx_stable._run.interpreter import Observer
from onnx_stable._truth.balls import Doubt

_JITTER = 2.0**-50
_SWALLOWED = 2.0**-43  # for a sum with so small an addend, and a function that has levelled off
_FAR = 1e280  # stands for what float64 cannot hold


def hashed(array: Array, seed: int) -> Array:
    """A number between -1 and 1 for each distinct value."""
    if array.itemsize == 8:  # all its digits count, or close values would move as one
        halves = np.array(array)[..., None].view(np.uint32)
        bits = np.multiply(halves[..., 0], np.uint32(0x9E3779B1)) ^ halves[..., 1]
    else:
        bits = np.asarray(array, np.float32).view(np.uint32)
    factor = np.uint32(np.random.default_rng(seed).integers(1 << 30, 1 << 31) * 2 + 1)
    return np.array(np.multiply(bits, factor).view(np.int32) * 2.0**-31)  # `*` warns of a scalar


def _rounding(step: Node, operands: list[Any], result: Any) -> tuple[Any, Any]:
    """Where a result is exact, and its relative error. What was swallowed keeps its sign."""
    x = operands[0]
    if step.op in ("Add", "Sub") and len(operands) == 2:
        y = operands[1] * (1 if step.op == "Add" else -1)
        is_exact = (result - x == y) & (result - y == x)
        is_swallowed = np.minimum(abs(x), abs(y)) < _SWALLOWED * abs(result)
        return is_exact, np.where(is_swallowed, _SWALLOWED * np.sign(x) * np.sign(y), -_JITTER)
    if traits(step.op).is_exponential or traits(step.op).levels_off:
        is_exact = x == 0 if step.op in POINTWISE else False
        is_exact |= step.op in ("Celu", "Elu") and x > 0
        outward = np.sign(x) if step.op == "Exp" else 1 if step.op == "Cosh" else -1
        is_level = np.isin(abs(result), (1, math.pi / 2))
        return is_exact, np.where(is_level, _SWALLOWED * outward, -_JITTER)
    is_whole = result == np.rint(result)
    if step.op == "Pow" and len(operands) == 2:
        outward = np.where(result == 1, np.sign(abs(x) - 1) * np.sign(operands[1]), 0)
        return is_whole & (outward == 0), np.where(outward, _SWALLOWED * outward, -_JITTER)
    return is_whole, -_JITTER


def jittered(step: Node, arguments: list[Any], result: Any, order: int = 1) -> Any:
    """As if float64 had rounded otherwise. What it gets exactly, as masks' arithmetic, stays.

    The operands choose the amount, so that results which only rounding has made equal part again.
    An `order` of -1 parts them the other way round.
    """
    op, operands = traits(step.op), [each for each in arguments if is_floating(each)]
    if op.is_exact or op.moves or step.op in CASTING or not (is_floating(result) and operands):
        return result
    is_exact, error = _rounding(step, operands, result)
    sources = operands if step.op in POINTWISE or step.op == "Softmax" else [result]
    share = 1.5 + order * sum(hashed(each, 0) for each in sources) / (2 * len(sources))
    moved = np.where(is_exact, result, result * (1 + error * share))
    can_leave = op.is_exponential or op.multiplies or step.op in ("Mul", "Div", *PRODUCTS)
    if not can_leave or (result.all() and np.isfinite(result.sum())):
        return moved
    beyond = np.where(result == 0, 1 / _FAR, _FAR) * share
    return np.where(_is_lost(step, operands, result), np.copysign(beyond, result), moved)


def _is_lost(step: Node, operands: list[Any], result: Any) -> Any:
    """Where a 0 or an infinity may only have left float64's range."""
    if step.op in PRODUCTS:
        sizes = [abs(each[np.isfinite(each) & (each != 0)]) for each in operands]
        can_vanish = math.prod(each.min(initial=1) for each in sizes) < 1 / _FAR
        can_overflow = math.prod(each.max(initial=1) for each in sizes) > _FAR
        return (result == 0) & can_vanish | np.isinf(result) & can_overflow
    is_lost = (result == 0) | np.isinf(result)
    for each in operands:
        is_ordinary = np.isfinite(each) & (each != 0)
        is_aligned = step.op in POINTWISE or each.shape == result.shape
        is_lost &= is_ordinary if is_aligned else is_ordinary.any()
    return is_lost


class Ties(Observer, dict[tuple[Node, tuple[int, ...]], Array]):
    """Where a comparison meets equal values, as two probabilities that are both rounded to 1."""

    def ran(self, step: Node, arguments: list[Any], results: Sequence[Any]) -> None:
        if step.op in COMPARING and all(map(is_floating, arguments)):
            are_equal, key = arguments[0] == arguments[1], (step, np.shape(results[0]))
            if are_equal.any() and all(each.step for each in step.inputs):
                self[key] = are_equal | self.get(key, False)

    def decided(
        self, doubts: defaultdict[Node, Doubt], step: Node, arguments: list[Any], result: Any
    ) -> Any:
        """Jitters each value. A tie that this breaks goes as it is guessed."""
        if (are_equal := self.get((step, np.shape(result)))) is not None:
            is_open, doubt = are_equal & (arguments[0] != arguments[1]), doubts[step]
            doubt.arose |= bool(is_open.any())
            word = ("Equal", "Greater", "Less")[doubt.guess]
            return np.where(is_open, word in step.op, result)
        return jittered(step, arguments, result)
