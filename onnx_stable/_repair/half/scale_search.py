"""Chooses, among the scalings that change nothing, one that brings tensors into range."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, field

from onnx_stable._graph.formats import SINGLE
from onnx_stable._graph.values import Node, Value
from onnx_stable._repair.half.measured import Measured, Slot
from onnx_stable._repair.half.scale_algebra import Algebra

_MOST_PASSES = 12
_OVERFLOW_COST = 4  # for each squared power of two; underflow, which is gradual, costs 1
_FORBIDDEN_COST = 1e6
_CHANGE_COST = 1e-5  # so that of two cures, the one that touches less wins
_LEAST_SINGLE = 1e-30


@dataclass
class Scaling:
    exponents: dict[Slot, int] = field(default_factory=dict)
    causes: dict[Slot, Value] = field(default_factory=dict)  # for whose sake each was scaled


def choose_scaling(model: Measured, wide: Container[Node]) -> Scaling:
    slots: dict[Slot, None] = {}
    for node in model.steps:
        if node not in wide:
            slots |= dict.fromkeys(model.fitting(node))
            slots |= dict.fromkeys(model.results(node))
    search = _Search(model, {slot: model.room(slot) for slot in slots})
    for _ in range(_MOST_PASSES):
        misfits = sorted(filter(search.misfit, slots), key=search.misfit, reverse=True)
        if not sum(search.improve(slot) for slot in misfits if search.misfit(slot)):
            break
    found = search.scaling
    found.exponents = {slot: exponent for slot, exponent in found.exponents.items() if exponent}
    return found


class _Search:
    """Descends a convex cost, one unknown at a time."""

    def __init__(self, model: Measured, rooms: dict[Slot, tuple[float, float]]) -> None:
        self._model, self._rooms = model, rooms
        self._algebra: Algebra | None = None  # many models need none
        self.scaling = Scaling()

    def misfit(self, slot: Slot, change: int = 0) -> float:
        exponent = self.scaling.exponents.get(slot, 0) + change
        if room := self._rooms.get(slot):
            return (
                max(room[0] - exponent, 0) ** 2 + _OVERFLOW_COST * max(exponent - room[1], 0) ** 2
            )
        peak, typical = self._model.range_of(self._model.value_of(slot))
        if not peak or not exponent:
            return 0
        least, most = math.log2(_LEAST_SINGLE / typical), math.log2(SINGLE.largest / peak)
        return 0 if min(least, 0) <= exponent <= most else _FORBIDDEN_COST

    def improve(self, slot: Slot) -> bool:
        algebra = self._algebra = self._algebra or Algebra(self._model)
        is_high = self.scaling.exponents.get(slot, 0) > self._rooms[slot][1]
        moves = [
            self._best_move(algebra, unknown, -1 if is_high == (weight > 0) else 1)
            for unknown, weight in algebra.forms.get(slot, {}).items()
        ]
        gain, changes = max(moves, key=lambda move: move[0], default=(0, {}))
        for each, change in changes.items():
            self.scaling.exponents[each] = self.scaling.exponents.get(each, 0) + change
            self.scaling.causes.setdefault(each, self._model.value_of(slot))
        return gain > 0

    def _best_move(
        self, algebra: Algebra, unknown: int, sign: int
    ) -> tuple[float, dict[Slot, int]]:
        weights = {slot: algebra.forms[slot][unknown] for slot in algebra.scaled_by[unknown]}
        # Under a root, only an even exponent leaves a power of two.
        stride = sign * math.lcm(*(weight.denominator for weight in weights.values()))
        units = {slot: int(weight * stride) for slot, weight in weights.items()}
        exponents = self.scaling.exponents

        def cost(steps: int) -> float:
            return sum(
                self.misfit(slot, steps * unit)
                + _CHANGE_COST * abs(exponents.get(slot, 0) + steps * unit)
                for slot, unit in units.items()
            )

        steps = 0
        start = best = cost(0)
        while (further := cost(steps + 1)) < best:
            steps, best = steps + 1, further
        return start - best, {slot: steps * unit for slot, unit in units.items() if steps}
