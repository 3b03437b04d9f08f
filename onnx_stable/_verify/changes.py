"""Finds where two graphs differ, without being told what was done to them.

Each value gets a number that is equal for equal computations. Where two values should correspond
(they share a name, or a place among the outputs) but their numbers differ, that is a change. The
new value then takes the old one's number, so whatever follows compares equal again.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_stable._graph.constants import contents, stored_size
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.protos import is_random, spelling
from onnx_stable._graph.values import Address, Array, Node, Path, Scope, Value

# Opset 13 changed what these mean, and not how they are written.
_FLATTENING = ("Softmax", "LogSoftmax", "Hardmax")
_WEIGHT_SIZE = 16


@dataclass(frozen=True)
class Change:
    old: Value
    new: Value
    final: bool  # an output of its graph, so it has to mean the same in both


class Digests(dict[Value, Hashable]):
    """The contents of constants and defaults, however the file spells them."""

    def __init__(self, *graphs: Graph) -> None:
        self._defaults = {value: t for graph in graphs for value, t in graph.defaults.items()}
        self._alike: dict[Hashable, list[Value]] = defaultdict(list)

    def __missing__(self, value: Value) -> Hashable:
        if (array := self._contents(value)) is None:
            return None
        # A checksum and a numbering are as exact as a strong hash, and several times faster.
        data = _bytes(array)
        key = str(array.dtype), array.shape, zlib.crc32(data.data)
        alike = self._alike[key]
        first = next((v for v in alike if np.array_equal(_bytes(self._contents(v)), data)), value)
        if first is value:
            alike.append(value)
        self[value] = key, alike.index(first)
        return self[value]

    def _contents(self, value: Value) -> Any:
        tensor = value.tensor or self._defaults.get(value)
        return None if tensor is None else contents(value.graph, tensor)


def _bytes(array: Array) -> Array:
    if array.dtype == object:
        return np.frombuffer(repr(array.tolist()).encode(), np.uint8)
    return array.ravel().view(np.uint8)


class Numbering:
    """Numbers the values of both graphs. `redefined` lists names that are not to be matched."""

    def __init__(
        self, old: Graph, new: Graph, digests: Digests, redefined: Collection[Address] = ()
    ) -> None:
        self.old, self.new = old, new
        self.changes: list[Change] = []
        self.number: dict[Value, int] = {}
        self._digests, self._redefined = digests, redefined
        self._numbers: dict[Hashable, int] = {}
        for value in old.values.values():
            self.number[value] = self._number(old, value)
        self._by_weight = self._pairs_by_weight()
        outputs = list(self._paired_outputs())
        self._finals = {
            value: partner
            for scope, value, partner in outputs
            if value.scope is scope and value.step
        }
        self._number_new()
        # An output may also be an input, a constant, an outer value or a repeat of another.
        for _, value, partner in outputs:
            if self.number[value] != self.number[partner]:
                self.changes.append(Change(partner, value, True))
        self.old_by_number = {self.number[value]: value for value in reversed(old.values.values())}
        self.shared = {self.number[v] for v in old.live} & {self.number[v] for v in new.live}

    def _number_new(self) -> None:
        number = self.number
        for value in self.new.values.values():
            number[value] = self._number(self.new, value)
            if value.step and value.step.bodies and (twin := self._same_control(value, value.step)):
                number[value] = number[twin]
            partner = self._partner(value)
            if partner and number[partner] != number[value] and value in self.new.live:
                self.changes.append(Change(partner, value, value in self._finals))
                number[value] = number[partner]

    def _number(self, graph: Graph, value: Value) -> int:
        step = value.step
        key: Hashable
        if value.tensor is not None:
            key = self._digests[value]
        elif step is None:
            key = ("input", value.address, self._digests[value])
        elif step.op == "Identity":
            return self.number[step.reads[0]]
        else:
            function = graph.functions.get(step.op)
            key = (
                step.op,
                spelling(step.message),
                tuple(map(self.number.get, step.reads)),
                tuple(map(self.number.get, step.operands if step.bodies else ())),
                value.index,
                step.op == "Split" and len(step.outputs),
                step.op in _FLATTENING and graph.opset < 13,
                is_random(step.message) and value.address,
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
        return partner if usable and self._corresponds(value.address[0]) else None

    def _twin(self, path: Path, key: str) -> Node | None:
        """The old If, Loop or Scan of this key, if its bodies can be compared with the new ones."""
        old, new = self.old.values.get((path, key)), self.new.values.get((path, key))
        before, after = old and old.step, new and new.step
        if not (before and after and before.op == after.op):
            return None
        same = (
            _names(after.outputs[: len(before.outputs)]) == _names(before.outputs)
            and len(after.reads) == len(before.reads)
            and _body_inputs(after) == _body_inputs(before)
            and _settings(after, len(after.outputs) - len(before.outputs)) == _settings(before, 0)
        )
        return before if same else None

    def _corresponds(self, path: Path) -> bool:
        return all(self._twin(path[:depth], key) for depth, (key, _) in enumerate(path))

    def _same_control(self, value: Value, step: Node) -> Value | None:
        """Changes inside a body are judged there, so the node around it counts as unchanged."""
        path = value.address[0]
        twin = self._twin(path, step.key) if self._corresponds(path) else None
        if not twin or value.name not in _names(twin.outputs):
            return None
        inputs = [list(map(self.number.get, each.reads)) for each in (twin, step)]
        return self.old.values[value.address] if inputs[0] == inputs[1] else None

    def _paired_outputs(self) -> Iterator[tuple[Scope, Value, Value]]:
        old_outputs = {scope.path: scope.outputs for scope in self.old.scopes}
        for scope in self.new.scopes[:0:-1]:
            if self._corresponds(scope.path):
                for pair in zip(scope.outputs, old_outputs[scope.path], strict=False):
                    yield scope, *pair
        by_name = {value.name: value for value in self.old.main.outputs}
        for value in self.new.main.outputs:
            if value.name in by_name:
                yield self.new.main, value, by_name[value.name]

    def _pairs_by_weight(self) -> dict[Value, Value]:
        """Where a tool has renamed values, the two readers of one weight still correspond."""
        old_readers, new_readers = self._weight_readers(self.old), self._weight_readers(self.new)
        pairs: dict[Value, Value] = {}
        for key, (old, *others) in old_readers.items():
            if not others and len(new_readers.get(key, ())) == 1:
                (new,) = new_readers[key]
                if len(old.reads) == len(new.reads):
                    pairs |= dict(zip(new.reads, old.reads, strict=True))
        return {
            new: old
            for new, old in pairs.items()
            if old.name not in ("", new.name) and new.address[0] == old.address[0]
        }

    def _weight_readers(self, graph: Graph) -> dict[Hashable, list[Node]]:
        readers: dict[Hashable, list[Node]] = defaultdict(list)
        for step in graph.steps():
            for operand in step.operands:
                if stored_size(operand) >= _WEIGHT_SIZE:
                    readers[step.op, self._digests[operand]].append(step)
        return readers


def _names(values: Iterable[Value]) -> list[str]:
    return [value.name for value in values]


def _body_inputs(step: Node) -> dict[str, list[str]]:
    return {name: _names(body.inputs) for name, body in step.bodies.items()}


def _settings(step: Node, added_outputs: int) -> dict[str, object]:
    """A control node's own attributes, less the entries for outputs that were added."""
    return {
        name: value[: len(value) - added_outputs] if name.startswith("scan_output") else value
        for name, value in step.attributes.items()
        if name not in step.bodies
    }
