"""Finds where two graphs differ, without being told what was done to them.

Each value gets a number that is equal for equal computations. Where two values should correspond
(they share a name, or a place among the outputs) but their numbers differ, that is a change. The
new value then takes the old one's number, so whatever follows compares equal again.
"""

from __future__ import annotations

import hashlib
import math
from collections import ChainMap, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from onnx_stable._verify.interpreter import Scope
from onnx_stable._verify.judge.evaluator import SHAPE_ONLY
from onnx_stable._verify.program import Block, Program, Step, Tensor
from onnx_stable._verify.runtime import is_random

Address = tuple[Scope, str]

# Opset 13 changed what these mean, and not how they are written.
_FLATTENING = ("Softmax", "LogSoftmax", "Hardmax")
_WORTH_A_THREAD = 1 << 16  # elements
_WEIGHT_SIZE = 16


@dataclass(eq=False)
class Value:
    name: str
    scope: Scope
    step: Step | None = None
    operands: dict[str, Value] = field(default_factory=dict)  # all that the step reads
    constant: Tensor | None = None
    fixed: bool = False  # it follows from constants and shapes alone
    position: int = 0  # rises along every edge
    number: int = -1

    @property
    def address(self) -> Address:
        return self.scope, self.name

    @property
    def op(self) -> str:
        return self.step.op if self.step else ""


@dataclass(frozen=True)
class Change:
    old: Value
    new: Value
    final: bool  # an output of its graph, so it has to mean the same in both


class Graph:
    """Every value of a program, in all its scopes, linked to the values it is made from."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.values: dict[Address, Value] = {}
        self.outputs: dict[Scope, list[Value]] = {}
        self._digests: dict[Value, Hashable] = {}
        self._add(program.block, (), {})
        self.live = ancestors(value for outputs in self.outputs.values() for value in outputs)

    def _add(self, block: Block, scope: Scope, outer: Mapping[str, Value]) -> None:
        local: dict[str, Value] = {}
        visible = ChainMap(local, dict(outer))

        def define(value: Value) -> None:
            value.position = len(self.values)
            local[value.name] = self.values[value.address] = value

        for name, tensor in block.constants.items():
            if scope or not self.program.overridable(name):
                define(Value(name, scope, constant=tensor, fixed=True))
        for name in block.inputs:
            if name not in local:
                define(Value(name, scope))
        for step in block.steps:
            operands = {name: visible[name] for name in step.reads}
            for attribute, body in step.bodies.items():
                self._add(body, (*scope, (step.key, attribute)), operands)
            fixed = all(value.fixed for value in operands.values()) and not is_random(step.node)
            for name in filter(None, step.outputs):
                define(Value(name, scope, step, operands, fixed=fixed or step.op in SHAPE_ONLY))
        self.outputs[scope] = [visible[name] for name in block.outputs]

    def digest(self, value: Value) -> Hashable:
        """A constant's contents, however the file spells them."""
        if value not in self._digests:
            tensor = value.constant or self.program.block.constants[value.name]
            array = self.program.array(tensor)
            is_text = array.dtype == object
            data = repr(array.tolist()).encode() if is_text else array.ravel().view(np.uint8).data
            self._digests[value] = str(array.dtype), array.shape, hashlib.sha256(data).digest()
        return self._digests[value]


def digest_weights(graphs: Iterable[Graph]) -> None:
    """Ahead of time and two at once, since reading and hashing release the interpreter."""
    weights = [
        (graph, value)
        for graph in graphs
        for value in graph.values.values()
        if value.constant is not None and math.prod(value.constant.dims) >= _WORTH_A_THREAD
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda weight: Graph.digest(*weight), weights))


def ancestors(values: Iterable[Value]) -> set[Value]:
    found = set(values)
    waiting = list(found)
    while waiting:
        fresh = set(waiting.pop().operands.values()) - found
        found |= fresh
        waiting += fresh
    return found


class Comparison:
    """Numbers the values of both graphs. `redefined` lists names that are not to be matched."""

    def __init__(self, old: Graph, new: Graph, redefined: Collection[Address] = ()) -> None:
        self.old, self.new = old, new
        self.changes: list[Change] = []
        self._redefined = redefined
        self._numbers: dict[Hashable, int] = {}
        self._number_old()
        self._by_weight = self._pairs_by_weight()
        self._finals = {
            new_value: old_value
            for scope, outputs in new.outputs.items()
            if self._corresponds(scope)
            for new_value, old_value in self._paired_outputs(scope, outputs)
            if new_value.scope == scope and new_value.step
        }
        self._number_new()
        self.old_by_number = {value.number: value for value in reversed(old.values.values())}
        self.shared = {v.number for v in old.live} & {v.number for v in new.live}

    def _number_old(self) -> None:
        for value in self.old.values.values():
            value.number = self._number(self.old, value)

    def _number_new(self) -> None:
        for value in self.new.values.values():
            value.number = self._number(self.new, value)
            if value.step and value.step.bodies and (twin := self._same_control(value)):
                value.number = twin.number
            partner = self._partner(value)
            if partner and partner.number != value.number and value in self.new.live:
                self.changes.append(Change(partner, value, value in self._finals))
                value.number = partner.number
        # An output may also be an input, a constant, an outer value or a repeat of another.
        for scope in filter(self._corresponds, self.new.outputs):
            for value, partner in self._paired_outputs(scope, self.new.outputs[scope]):
                if value.number != partner.number:
                    self.changes.append(Change(partner, value, True))

    def _number(self, graph: Graph, value: Value) -> int:
        step = value.step
        key: Hashable
        if value.constant is not None:
            key = graph.digest(value)
        elif step is None:
            has_default = not value.scope and value.name in graph.program.block.constants
            key = ("input", value.address, has_default and graph.digest(value))
        elif step.op == "Identity":
            return value.operands[step.inputs[0]].number
        else:
            function = graph.program.functions.get(step.op)
            key = (
                step.op,
                step.spelling,
                tuple(value.operands[name].number if name else None for name in step.inputs),
                tuple(operand.number for operand in value.operands.values() if step.bodies),
                step.outputs.index(value.name),
                step.op == "Split" and len(step.outputs),
                step.op in _FLATTENING and graph.program.opset < 13,
                is_random(step.node) and value.address,
                function and function.SerializeToString(deterministic=True),
            )
        return self._numbers.setdefault(key, len(self._numbers))

    def _partner(self, value: Value) -> Value | None:
        """The old value that this one is meant to equal."""
        if value in self._finals:
            return self._finals[value]
        if value.step is None or value.address in self._redefined:
            return None
        partner = self._by_weight.get(value) or self.old.values.get(value.address)
        usable = partner and partner.step and partner in self.old.live
        return partner if usable and self._corresponds(value.scope) else None

    def _twin(self, scope: Scope, key: str) -> tuple[Value, Value] | None:
        """The If, Loop or Scan of this key in both graphs, if their bodies can be compared."""
        old, new = self.old.values.get((scope, key)), self.new.values.get((scope, key))
        if not (old and new and old.step and new.step and old.op == new.op):
            return None
        before, after = old.step, new.step
        same = (
            after.outputs[: len(before.outputs)] == before.outputs
            and len(after.inputs) == len(before.inputs)
            and after.bodies.keys() == before.bodies.keys()
            and all(after.bodies[name].inputs == b.inputs for name, b in before.bodies.items())
            and _settings(after, len(after.outputs) - len(before.outputs)) == _settings(before, 0)
        )
        return (old, new) if same else None

    def _corresponds(self, scope: Scope) -> bool:
        return all(self._twin(scope[:depth], key) for depth, (key, _) in enumerate(scope))

    def _same_control(self, value: Value) -> Value | None:
        """Changes inside a body are judged there, so the node around it counts as unchanged."""
        assert value.step
        twins = self._corresponds(value.scope) and self._twin(value.scope, value.step.key)
        if not twins or not twins[0].step or value.name not in twins[0].step.outputs:
            return None
        old = self.old.values[value.address]
        inputs = [
            [name and side.operands[name].number for name in step.inputs]
            for side, step in ((old, twins[0].step), (value, value.step))
        ]
        return old if inputs[0] == inputs[1] else None

    def _paired_outputs(self, scope: Scope, outputs: list[Value]) -> list[tuple[Value, Value]]:
        if scope:
            return list(zip(outputs, self.old.outputs[scope], strict=False))
        by_name = {value.name: value for value in self.old.outputs[()]}
        return [(value, by_name[value.name]) for value in outputs if value.name in by_name]

    def _pairs_by_weight(self) -> dict[Value, Value]:
        """Where a tool has renamed values, the two readers of one weight still correspond."""
        old_readers, new_readers = _weight_readers(self.old), _weight_readers(self.new)
        pairs = {}
        for key, (old, *others) in old_readers.items():
            if not others and len(new_readers.get(key, ())) == 1:
                (new,) = new_readers[key]
                if old.step and new.step and len(old.step.inputs) == len(new.step.inputs):
                    for before, after in zip(old.step.inputs, new.step.inputs, strict=True):
                        if before and after and before != after:
                            pairs[new.operands[after]] = old.operands[before]
        return {new: old for new, old in pairs.items() if new.scope == old.scope}


def _weight_readers(graph: Graph) -> dict[Hashable, list[Value]]:
    readers: dict[Hashable, list[Value]] = defaultdict(list)
    for value in graph.values.values():
        for operand in value.operands.values():
            if operand.constant and np.prod(operand.constant.dims) >= _WEIGHT_SIZE:
                readers[value.op, graph.digest(operand)].append(value)
    return readers


def _settings(step: Step, added_outputs: int) -> dict[str, object]:
    """A control node's own attributes, less the entries for outputs that were added."""
    return {
        name: value[: len(value) - added_outputs] if name.startswith("scan_output") else value
        for name, value in step.attributes.items()
        if name not in step.bodies
    }
