"""Pairs the values of two files that stand for the same thing: by value, name and structure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onnx_stable._compare.sketches import Sketch, Sketches
from onnx_stable._graph.constants import is_fixed
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.values import Array, Value
from onnx_stable._graph.walks import downstream

_ALIKE = 0.25  # of a tensor's spread
_BY_NAME = 4  # a namesake is preferred unless another value is this many times nearer
_CLASHING = 0.02  # of the namesakes
_ROUGHLY = 1e-6
_HEALED, _NOTICEABLE = 30, 1e-3
_NEAREST = 64  # values


def aligned(ours: Graph, theirs: Graph, mine: Sketches, yours: Sketches) -> dict[Value, Value]:
    """Each value goes by its last form: after the Casts and the quantisation that follow it."""
    ports = {value.name: value for value in (*theirs.main.inputs, *theirs.main.outputs)}
    pairs = {v: ports[v.name] for v in (*ours.main.inputs, *ours.main.outputs) if v.name in ports}
    kinds: dict[object, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for side, sketches in enumerate((mine, yours)):
        taken = {*pairs, *pairs.values()}
        for value, sketch in sketches.items():
            if (
                value.step
                and value not in taken
                and _last_form(value) is value
                and not is_fixed(value)
            ):
                kinds[sketch.shape][side].append(value)
    by_name = _names_correspond(mine, yours)
    for left, right in kinds.values():
        pairs |= _by_value(left, right, mine, yours, by_name) if left and right else {}
    free = {value for left, right in kinds.values() for value in (*left, *right)}
    free -= {*pairs, *pairs.values()}
    # What a fault has changed beyond recognition is reached from both ends.
    waiting = list(pairs.items())
    for pair in waiting:
        for ours_next, theirs_next in _neighbours(*pair):
            if {ours_next, theirs_next} <= free and mine[ours_next].shape == yours[
                theirs_next
            ].shape:
                free -= {ours_next, theirs_next}
                pairs[ours_next] = theirs_next
                waiting.append((ours_next, theirs_next))
    return _without_impostors(pairs, mine, yours)


def _names_correspond(mine: Sketches, yours: Sketches) -> bool:
    """They do not if an exporter numbers its values, and one file has a node more."""
    named = {value.name: value for value in yours}
    namesakes = [(a, b) for a in mine if (b := named.get(a.name))]
    clashes = sum(
        mine[a].shape != yours[b].shape or _ALIKE < _distance(mine[a], yours[b]) < np.inf
        for a, b in namesakes
        if _first_form(a).op != _first_form(b).op
    )
    return clashes <= 1 + _CLASHING * len(namesakes)


def _source(value: Value) -> Value | None:
    """The value of which this one is only another form."""
    is_cast = value.op == "Cast" and all(map(is_float, (value, *value.inputs)))
    is_form = is_cast or value.op.endswith(("Identity", "QuantizeLinear", "DequantizeLinear"))
    return value.operands[0] if is_form and "Dynamic" not in value.op else None


def _first_form(value: Value) -> Value:
    while source := _source(value):
        value = source
    return value


def _last_form(value: Value) -> Value:
    while len(users := [*value.graph.users.get(value, ())]) == 1:
        if _source(users[0].outputs[0]) is not value:
            break
        value = users[0].outputs[0]
    return value


def _by_value(
    left: list[Value], right: list[Value], mine: Sketches, yours: Sketches, by_name: bool
) -> dict[Value, Value]:
    """Those that are each other's nearest."""
    ours, others = (
        np.array([_flattened(sketches[value].elements) for value in values])
        for sketches, values in ((mine, left), (yours, right))
    )
    firsts = list(map(_first_form, right))
    names = {v.name: at for at, pair in enumerate(zip(firsts, right, strict=True)) for v in pair}
    ops = np.array([value.op for value in firsts])
    # One product gives every distance roughly, and the nearest are then measured well.
    costs = np.square(ours).sum(1)[:, None] + np.square(others).sum(1) - 2 * ours @ others.T
    for row, elements, value in zip(costs, ours, left, strict=True):
        first, is_near = _first_form(value), row <= 2 * max(row.min(), 0) + _ROUGHLY
        row[:] = _in_spreads(np.sqrt(np.abs(row)), elements)
        row[is_near] = _in_spreads(np.linalg.norm(others[is_near] - elements, axis=1), elements)
        row[ops != first.op] += row[ops != first.op] / 100 + 1e-12
        for at in {names[each.name] for each in (first, value) if by_name and each.name in names}:
            row[at] = min(row[at], _ALIKE) / _BY_NAME - 1e-13
    rows, columns = costs.argmin(0), costs.argmin(1)
    chosen = ((i, j) for i, j in enumerate(columns) if rows[j] == i and costs[i, j] < _ALIKE)
    return {left[i]: right[j] for i, j in chosen}


def _flattened(elements: Array) -> Array:
    """So that no mask or outlier drowns the rest."""
    return np.asarray(np.arcsinh(np.nan_to_num(elements, posinf=1e38, neginf=-1e38)))


def _in_spreads(distances: Any, elements: Array) -> Any:
    """Infinite for a tensor that is all one value, as any other might be."""
    spread = np.linalg.norm(elements - elements.mean()) if elements.size else 0
    return distances / spread if spread else np.full_like(distances, np.inf)


def _distance(ours: Sketch, theirs: Sketch) -> float:
    a, b = _flattened(ours.elements), _flattened(theirs.elements)
    return float(_in_spreads(np.linalg.norm(a - b), a))


def _neighbours(ours: Value, theirs: Value) -> Iterator[tuple[Value, Value]]:
    """What like nodes make of the two, and what like nodes made them of."""

    def made(value: Value) -> dict[object, list[Value]]:
        found: dict[object, list[Value]] = defaultdict(list)
        for form in downstream([value], lambda each: _source(each)):
            for node in form.graph.users.get(form, ()):
                for each in node.outputs:
                    found[node.op, each.index].append(_last_form(each))
        return found

    def operands(value: Value) -> Iterable[Value]:
        return (_last_form(_first_form(each)) for each in value.operands if not is_fixed(each))

    others = made(theirs)
    yield from (
        (a[0], b[0]) for key, a in made(ours).items() if len(a) == len(b := others[key]) == 1
    )
    ours, theirs = _first_form(ours), _first_form(theirs)
    if ours.op == theirs.op:
        yield from zip(operands(ours), operands(theirs), strict=False)


def _without_impostors(
    pairs: dict[Value, Value], mine: Sketches, yours: Sketches
) -> dict[Value, Value]:
    """Two values that differ, and whose readers agree again, were never the same thing."""
    apart = {
        a: _distance(mine[a], yours[b])
        for a, b in pairs.items()
        if a in mine and b in yours and mine[a].shape == yours[b].shape
    }

    def is_healed(value: Value) -> bool:
        between = downstream([value], lambda each: each not in apart, _NEAREST)
        users = (node for each in between for node in each.graph.users.get(each, ()))
        later = [apart[each] for node in users for each in node.outputs if each in apart]
        return bool(later) and max(later) * _HEALED < apart[value]

    suspects = (
        a
        for a, size in apart.items()
        if size > _NOTICEABLE and a.scope and a.step and a not in a.scope.outputs
    )
    impostors = set(filter(is_healed, suspects))
    return {a: b for a, b in pairs.items() if a not in impostors}
