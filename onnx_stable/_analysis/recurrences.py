"""Finds the states of a Loop or Scan that are a running product, or a running sum of exponentials.

Such a state leaves the range of its type as the iterations go by. That only matters where its
logarithm is taken, or where it is a normaliser, so every other recurrence is left as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.safeguards import is_safeguarded
from onnx_stable._graph import ports
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.formats import largest
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, SELECTING
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk

_PRODUCTS = frozenset(["Div", "Einsum", "Gemm", "MatMul", "Mul"])
_SUMS = frozenset(["Add", "Concat", "Max", "Sub", "Sum", "Where"])
_TOTALS = frozenset(["CumSum", "ReduceMax", "ReduceMean", "ReduceSum"])
_OF_FIRST = SELECTING | CASTING | _TOTALS | {"Abs", "Neg", "Pad"}
_LINEAR = _PRODUCTS | _SUMS | _OF_FIRST
_PROBABILITIES = ("Exp", "Sigmoid", "Softmax")


def _parts(value: Value) -> list[Value]:
    """The operands that the value scales with."""
    if crossing := ports.sources(value):
        return [source for _, source in crossing]
    if value.op not in _LINEAR:
        return []
    first_only = value.op in _OF_FIRST or value.op == "Div"
    return [each for each in value.inputs[: 1 if first_only else None] if is_float(each)]


def _makings(value: Value, only: Callable[[Value], bool] = bool) -> list[Value]:
    return walk(filter(only, [value]), lambda each: filter(only, _parts(each)))


def _next(state: Value) -> Value:
    return ports.state_sources(state)[0][1]


def _is_linear_in_itself(state: Value) -> bool:
    """Not so if the step measures the state, as one that rescales it does."""
    assert state.scope is not None
    after = {state}
    for node in state.scope.nodes:
        if node.op != "Shape" and not after.isdisjoint(node.operands):
            after.update(node.outputs)
    for value in filter(after.__contains__, _makings(_next(state))):
        uses = [each for each in value.inputs if each in after]
        if value is not state and not (_parts(value) and {*uses} <= {*_parts(value)}):
            return False
        if value.op in _PRODUCTS and len(uses) > 1:
            return False
    return True


def _can_vanish(state: Value, states: Collection[Value]) -> bool:
    """Each term of the next state has one of the states, or a probability, as a factor."""
    holds: dict[Value, bool] = {}
    for value in sorted(_makings(_next(state)), key=lambda each: each.serial):
        parts = [holds.get(each, False) for each in _parts(value) if uniform(each) != 0]
        if parts:
            holds[value] = any(parts) if value.op in _PRODUCTS else all(parts)
        else:
            holds[value] = value in states or (
                value.op in _PROBABILITIES and not is_safeguarded(value)
            )
    return holds[_next(state)] and _next(state) is not state


def _uses(start: Collection[Value]) -> Iterator[tuple[Value, Value]]:
    """(value, reader), for all that is linear in these, inside the loop and after it."""
    found, seen = list(start), set(start)
    for value in found:
        readers = [each for node in value.readers for each in node.outputs]
        owner = value.scope.owner if value.scope else None
        for reader in (*readers, *(owner.outputs if owner else ())):
            if reader in readers:
                yield value, reader
            if reader not in seen and reader.same is reader and value in _parts(reader):
                seen.add(reader)
                found.append(reader)


def _is_exposed(states: Collection[Value]) -> bool:
    makings = (each for state in states for each in _makings(_next(state)))
    grows = any(each.op == "Exp" and facts(each).high > largest(each.dtype) for each in makings)
    return any(
        (reader.op in ("Log", "ReduceLogSum") and not is_safeguarded(reader))
        or (grows and reader.op in ("Div", "Reciprocal") and reader.inputs[-1] is value)
        for value, reader in _uses(states)
    )


@memoized
def _running(first: Value) -> frozenset[Value]:
    assert first.scope is not None
    inputs = (each for each in first.scope.inputs if each.same is each and is_float(each))
    states = {each for each in inputs if ports.state_sources(each) and _is_linear_in_itself(each)}
    while steady := {each for each in states if not _can_vanish(each, states)}:
        states -= steady
    return frozenset(states if states and _is_exposed(states) else ())


def is_running_product(value: Value) -> bool:
    scope = value.scope
    if value.node is not None or scope is None or scope.owner is None or not scope.inputs:
        return False
    return value in _running(scope.inputs[0])


def stays_nonnegative(state: Value) -> bool:
    """By induction, over all the running products of its loop."""
    assert state.scope is not None
    states = _running(state.scope.inputs[0])
    sources = [source for each in states for _, source in ports.state_sources(each)]
    return all(
        value in states or _keeps_sign(value)
        for source in sources
        for value in _makings(source, lambda each: not facts(each).is_nonnegative)
    )


def _keeps_sign(value: Value) -> bool:
    if value.op == "Div":
        return facts(value.inputs[1]).is_nonnegative
    return bool(_parts(value)) and value.op not in ("Gemm", "Neg", "Pad", "Sub")
