"""Every way to scale a model's tensors by powers of two that leaves its outputs as they are.

A tensor is stored as its true value times 2 ^ e. Each constant brings an unknown e, each operator
gives its result an e that is linear in those of its operands, and each sum, output or nonlinear
function ties some together. A tie is solved for its latest unknown, so changing an unknown that is
left scales what follows it, up to the nearest constants that can undo that.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction

from onnx_stable._graph.constants import uniform
from onnx_stable._graph.operators import CASTING, PRODUCTS, SHAPE_ONLY, traits
from onnx_stable._graph.values import Node
from onnx_stable._repair.half.measured import Measured, Slot

Form = dict[int, Fraction]  # a weight for each unknown; the empty form is an e of 0

_LINEAR_IN_FIRST = frozenset(["Dropout", "PRelu", "Resize", "Upsample"])
_ATTRIBUTES_WITH_A_SCALE = {"min", "max", "value", "extrapolation_value"}


class Algebra:
    def __init__(self, model: Measured) -> None:
        self._model = model
        self._unknowns = itertools.count()
        self.forms: dict[Slot, Form] = {}
        self.scaled_by: dict[int, dict[Slot, None]] = defaultdict(dict)  # ordered, as a set is not
        for node in model.steps:
            self._relate(node)
        self._tie([{}, *(self.forms.get(port, {}) for port in model.ports)])

    def _relate(self, node: Node) -> None:
        model = self._model
        given = [self._operand(node, at) for at in range(len(node.reads))]
        floats = [f for f, v in zip(given, model.operands[node], strict=True) if model.is_single(v)]
        made = self._results(node, given, floats)
        if made is None:
            self._tie([{}, *floats])
            return
        for value in model.results(node):
            self._define(value, dict(made[min(value.index, len(made) - 1)]))

    def _results(self, node: Node, given: list[Form], floats: list[Form]) -> list[Form] | None:
        """The form of each output, or of all. None if the node must see its true inputs."""
        model, op = self._model, node.op
        if op == "ConstantOfShape":
            return [{next(self._unknowns): Fraction(1)}]
        if op in SHAPE_ONLY:
            return [{}]
        is_typed = node in model.reached or all(
            value.dtype for value in (*node.reads, *node.outputs) if value.name
        )
        if not floats or not is_typed or any(map(node.attributes.get, _ATTRIBUTES_WITH_A_SCALE)):
            return None
        if op in _LINEAR_IN_FIRST:
            self._tie([{}, *given[1:]])
            return given[:1]
        if op in CASTING:
            return given[:1] if model.results(node) else None
        degree = traits(op).degree
        if degree not in (None, 0, 1) or op == "Pow":
            power = degree or uniform(node.inputs[1])
            if power is None or not math.isfinite(power) or power * 2 % 1:
                return None
            self._tie([{}, *given[1:]])
            return [_sum([(Fraction(power), given[0])])]
        if degree is not None:  # 0 is for a result that is no float
            if node.attributes.get("reduction") == "mul":
                return None
            self._tie(floats)
            return floats[:1]
        if op in ("Mul", "Div") or op in PRODUCTS:
            factors = given if op == "Einsum" else given[:2]
            signs = (1, -1) if op == "Div" else (1,) * len(factors)
            if len(floats) > len(factors):  # a bias
                self._require_zero(_sum([*zip(signs, factors, strict=True), (-1, given[2])]))
            return [_sum(zip(signs, factors, strict=True))]
        # A norm is blind to the scale of its input, once its epsilon is scaled too.
        return self._norm(node, given) if traits(op).epsilon else None

    def _norm(self, node: Node, given: list[Form]) -> list[Form] | None:
        used = {value.index for value in self._model.results(node)}
        is_skip = "Skip" in node.op
        if not used <= ({0, 3} if is_skip else {0}):
            return None
        present = {at: form for at, form in enumerate(given) if node.reads[at].name}
        if is_skip:
            has_shift = "Simplified" not in node.op
            before, after = ([0, 1, 4], [2, 3]) if has_shift else ([0, 1, 3], [2])
        else:
            before, after = [0, 3], [1, 2]
        for side in (before, after):
            self._tie([present[at] for at in side if at in present])
        if node.op == "BatchNormalization":  # its variance
            self._require_zero(_sum([(2, given[0]), (-1, given[4])]))
        return [present.get(after[0], {}), given[0]]

    def _operand(self, node: Node, at: int) -> Form:
        """Later ties update the form in place."""
        slot = self._model.slot(node, at)
        if slot not in self.forms and self._model.is_constant(self._model.value_of(slot)):
            self._define(slot, {next(self._unknowns): Fraction(1)})
        return self.forms.get(slot, {})

    def _define(self, slot: Slot, form: Form) -> None:
        self.forms[slot] = form
        for unknown in form:
            self.scaled_by[unknown][slot] = None

    def _tie(self, forms: list[Form]) -> None:
        for form in forms[1:]:
            self._require_zero(_sum([(1, form), (-1, forms[0])]))

    def _require_zero(self, form: Form) -> None:
        if not form:
            return
        latest = max(form)
        for slot in self.scaled_by.pop(latest):
            own = self.forms[slot]
            solved = _sum([(1, own), (-own[latest] / form[latest], form)])
            for unknown in own.keys() - solved.keys() - {latest}:
                del self.scaled_by[unknown][slot]
            own.clear()
            own.update(solved)
            self._define(slot, own)


def _sum(terms: Iterable[tuple[Fraction | int, Form]]) -> Form:
    total: Form = {}
    for factor, form in terms:
        for unknown, weight in form.items():
            term = weight if factor == 1 else weight * factor
            total[unknown] = total[unknown] + term if unknown in total else term
    return {unknown: weight for unknown, weight in total.items() if weight}
