"""Decides the type of every node, given the scaling and the nodes that must be float32."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from onnx_stable._graph.operators import PRODUCTS, Inside, traits
from onnx_stable._graph.values import Node, Value
from onnx_stable._graph.walks import walk
from onnx_stable._repair.half.islands import Reason
from onnx_stable._repair.half.measured import Measured, Slot, only_moves
from onnx_stable._repair.half.scale_search import Scaling


class TypePlan:
    def __init__(
        self,
        model: Measured,
        scaling: Scaling,
        wide: Mapping[Node, Reason],
        ends: Mapping[Value, int],
        patterns: Sequence[Sequence[Node]] = (),
    ) -> None:
        """`ends` holds the types of the inputs and outputs that are not float32."""
        self.model, self.scaling, self.ends = model, scaling, ends
        self.wide = with_patterns(wide, patterns)
        given = {value for value, dtype in ends.items() if dtype == model.dtype and not value.node}
        while True:
            # For a product that fits only so: the exponent of each input, applied just before it.
            self.shifts: dict[Node, tuple[int, ...]] = {}
            self.halves = set(given)  # the computed values that are stored in half precision
            for node in model.steps:
                if node not in self.wide and (reason := self._obstacle(node)):
                    self.wide[node] = reason
                if node not in self.wide and not self.shift_of_result(node):
                    self.halves.update(model.results(node))
            wider = dict.fromkeys(self._not_worth_casts(), Reason.FREE) | self.wide
            if len(wider := with_patterns(wider, patterns)) == len(self.wide):
                break
            self.wide = wider
        self.computes_in_half = bool(self.halves - given or self.shifts)

    def _not_worth_casts(self) -> list[Node]:
        """Light nodes that are cut off from every product by float32 ones."""
        model = self.model
        narrow = [node for node in model.steps if node not in self.wide]

        def is_anchor(node: Node) -> bool:
            is_end = not self.ends.keys().isdisjoint((*node.outputs, *model.operands[node]))
            return is_end or not model.is_light(node) or model.reads_table(node)

        def neighbours(node: Node) -> Iterable[Node]:
            around = (*model.sources(node), *model.followers(node))
            return (each for each in around if each not in self.wide)

        held = set(walk(filter(is_anchor, narrow), neighbours))
        return [node for node in narrow if node not in held and model.results(node)]

    def exponent(self, slot: Slot) -> int:
        return self.scaling.exponents.get(slot, 0)

    def shift_of_input(self, node: Node, at: int) -> int:
        shifts = self.shifts.get(node, ())
        return shifts[at] if at < len(shifts) else sum(shifts)  # a bias goes with the result

    def shift_of_result(self, node: Node) -> int:
        return sum(self.shifts.get(node, ()))

    def half_inputs(self, node: Node) -> set[int]:
        return set() if node in self.wide else self.model.half_inputs(node)

    def is_rounded_weight(self, node: Node, at: int) -> bool:
        """A float32 node that is only there for its range can still keep its weights narrow."""
        value, reason = self.model.operands[node][at], self.wide.get(node)
        if not (reason and reason.rounds_weights and self.model.is_constant(value)):
            return False
        return not self.model.is_vector(value) and self._fits(self.model.slot(node, at))

    def _room(self, slot: Slot) -> tuple[float, float]:
        least, most = self.model.room(slot)
        return least - self.exponent(slot), most - self.exponent(slot)

    def _fits(self, slot: Slot) -> bool:
        least, most = self._room(slot)
        return least <= 0 <= most

    def _obstacle(self, node: Node) -> Reason | None:
        model = self.model
        inputs = model.fitting(node)
        results = model.results(node)
        if only_moves(node) or not results:
            computed = [v for v in map(model.value_of, inputs) if not model.is_constant(v)]
            if computed and self.halves.isdisjoint(computed):
                return Reason.FOLLOWS
        if inside := model.inside.get(node):
            degree = 1 if traits(node.op).inside is Inside.SUM else 2
            if math.ldexp(inside, degree * max(self.exponent(inputs[0]), 0)) > model.ceiling:
                return Reason.INSIDE
        if all(map(self._fits, (*inputs, *results))):
            return None
        is_lookup = node.op == "Gather" and model.is_constant(model.operands[node][0])
        if (node.op in PRODUCTS or is_lookup) and len(results) == 1:
            factors = len(inputs) if node.op == "Einsum" else min(len(inputs), 2)
            if shifts := self._shifts(inputs[:factors], [*results, *inputs[factors:]]):
                self.shifts[node] = shifts
                return None
        return Reason.RANGE

    def _shifts(self, factors: list[Slot], sums: list[Slot]) -> tuple[int, ...] | None:
        """The least shifts that bring each factor, and their product, into range."""
        rooms = [self._room(slot) for slot in factors]
        least = max(self._room(slot)[0] for slot in sums)
        most = min(self._room(slot)[1] for slot in sums)
        shifts = [_nearest(0, *room) for room in rooms]
        # A weight takes its shift for free.
        is_weight = [self._is_private_weight(slot) for slot in factors]
        for at in sorted(range(len(factors)), key=lambda at: not is_weight[at]):
            lacking = _nearest(sum(shifts), least, most) - sum(shifts)
            shifts[at] = _nearest(shifts[at] + lacking, *rooms[at])
        return tuple(shifts) if least <= sum(shifts) <= most else None

    def _is_private_weight(self, slot: Slot) -> bool:
        model = self.model
        return model.is_constant(model.value_of(slot)) and len(model.uses_of(slot)) == 1


def with_patterns(
    wide: Mapping[Node, Reason], patterns: Sequence[Sequence[Node]]
) -> dict[Node, Reason]:
    found = dict(wide)
    for nodes in patterns:
        if any(
            found.get(node, Reason.FOLLOWS) not in (Reason.FOLLOWS, Reason.FREE) for node in nodes
        ):
            found |= {node: Reason.FUSED for node in nodes if node not in found}
    return found


def _nearest(wish: int, least: float, most: float) -> int:
    return math.floor(min(max(wish, least), most))
