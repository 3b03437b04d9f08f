"""Cuts a change out of both graphs, as two small models with the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import TensorShapeProto, helper, numpy_helper

from onnx_stable._analysis.facts import ANYTHING, facts
from onnx_stable._analysis.idioms import base_of_power
from onnx_stable._graph.constants import contents, is_fixed
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import ADDITIONS, MOVING, SHAPE_ONLY, Layout, family
from onnx_stable._graph.protos import all_nodes
from onnx_stable._graph.region import Region, declare
from onnx_stable._graph.values import Array, Value, op_of
from onnx_stable._graph.walks import upstream, walk
from onnx_stable._verify.changes import Change, Numbering

_OUTPUT = "out"

_CHEAP = family(lambda op: not op.is_heavy and op.layout not in (Layout.CONTROL, Layout.WINDOW))
# What they give may overflow or underflow, whatever else the site does.
UNBOUNDED = frozenset({"Exp", "Sigmoid", "Softmax"})
# A rewrite may rely on how their results relate to their operands, as it may on a range.
_RELATING = {"Min", "Max", "Pow", "Where", "Cast", "ReduceMax", "ReduceLogSumExp", "Expand"}
_ARITHMETIC = MOVING | {*ADDITIONS, "Mul", "Div", "Neg", "ReduceSum", "ReduceMean"}
_SHORT_PRODUCT = {"Unsqueeze", "ReduceSum"}  # a MatMul of few terms, as a rewrite spells it
_NEAR, _FAR = 32, 400  # how many values a search for related inputs may visit
_UPSTREAM_DEPTH = 6
_RELATION_ROUNDS = 2  # in a recurrence, each round would take in one more step


@dataclass(frozen=True)
class Cone:
    """One side of a cut: the values that it computes, and those that it is given."""

    root: Value
    inside: tuple[Value, ...]
    given: tuple[Value, ...]
    region: Region = field(compare=False)


@dataclass(frozen=True)
class Cut:
    old: Cone
    new: Cone
    inputs: tuple[Value, ...]  # in the original; input i of both models is named in{i}
    slots: Mapping[Value, int] = field(compare=False)  # the input that each given value is
    # What the edit reads from nodes that it leaves as they were, in the original. An exponential
    # is not among them: its exponent was at hand.
    inherited: tuple[Value, ...] = field(compare=False)

    def inherited_in(self, old: onnx.ModelProto) -> dict[str, str]:
        """Their own names, by those in the cut model."""
        nodes = dict(zip(self.old.region, old.graph.node, strict=False))
        return {nodes[v.step].output[v.index]: v.name for v in self.inherited if v.step}

    def model(self, cone: Cone, samples: list[Array]) -> onnx.ModelProto:
        """Names are replaced by numbers, so that sites which are alike give equal models."""
        region, given = cone.region, [value for value in cone.given if value.tensor is None]
        model = region.model(dict.fromkeys(given, np.zeros(())), [cone.root])
        graph, names = model.graph, _Names({v.name: f"in{self.slots[v]}" for v in given})
        if cone.inside:
            names[cone.root.name] = _OUTPUT
        else:
            graph.node.append(helper.make_node("Identity", [cone.root.name], [_OUTPUT]))
            graph.output[0].name = names[_OUTPUT] = _OUTPUT
            if cone.root.tensor is not None:
                array = contents(region.graph, cone.root.tensor)
                graph.initializer.append(numpy_helper.from_array(array, cone.root.name))
        del graph.input[:]
        _rename(graph, names, region.graph)
        graph.input.extend(declare(f"in{at}", sample) for at, sample in enumerate(samples))
        if any(node.op_type == "Scan" for node in all_nodes(graph.node)):
            # onnxruntime has to infer the ranks of its outputs.
            for declared, sample in zip(graph.input, samples, strict=True):
                declared.type.tensor_type.shape.CopyFrom(TensorShapeProto(dim=[{}] * sample.ndim))
        return model


class _Names(dict[str, str]):
    def __missing__(self, name: str) -> str:
        self[name] = name and f"v{len(self)}"
        return self[name]


def _rename(graph: onnx.GraphProto, names: _Names, whole: Graph) -> None:
    """It also takes in the weights, and leaves out all that only describes."""
    graph.name = "site"
    graph.ClearField("value_info")
    for tensor in graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(contents(whole, tensor), names[tensor.name]))
    for sparse in graph.sparse_initializer:
        sparse.values.name = names[sparse.values.name]
    for value in (*graph.input, *graph.output):
        value.name = names[value.name]
        for dimension in value.type.tensor_type.shape.dim:
            dimension.Clear()  # the site is also run at other sizes
    for node in graph.node:
        node.input[:] = [names[name] for name in node.input]
        # Another output of this node may also be among the inputs.
        node.output[:] = [names[n] + "_again" * names[n].startswith("in") for n in node.output]
        for described in ("name", "doc_string", "metadata_props"):
            node.ClearField(described)
        for attribute in node.attribute:
            if attribute.HasField("t"):
                attribute.t.CopyFrom(numpy_helper.from_array(contents(whole, attribute.t)))
            elif attribute.HasField("g"):
                _rename(attribute.g, names, whole)


class Cutter:
    """Makes the cuts around one change."""

    def __init__(self, numbering: Numbering, change: Change, opened: Iterable[Value] = ()) -> None:
        self._numbering, self._change = numbering, change
        self._number = numbering.number
        # These are shared, yet computed inside.
        self._opened = {self._number[value] for value in (change.old, change.new, *opened)}
        self.tight = self._closed()

        # A rewrite may be right only because of how the site's inputs are related, or because of
        # the range they lie in. These cuts take in the nodes that make it so.
        related = self._related()
        self._open(self._upstream(related))
        self.wider = list(dict.fromkeys((self.tight, related, self._related())))[1:]
        self.cuts = [self.tight, *self.wider]

        # An edit that takes the log of 1 + exp(z) as it finds it has left half of the site naive.
        self.unfinished: list[Cut] = []
        if naive := [value for start in self._exposed() for value in self._exponentials(start)]:
            self._open(naive)
            self.unfinished.append(replace(self._closed(), inherited=()))

    def _exposed(self) -> list[Value]:
        """The inputs of which the edit takes a logarithm, or by which it divides."""
        steps = (step for step in self.tight.new.region if step.op in ("Log", "Div", "Reciprocal"))
        return [step.reads[-1] for step in steps if step.reads[-1] in self.tight.new.given]

    def _exponentials(self, start: Value) -> list[Value]:
        """The arithmetic by which a value comes from exponentials, and those too."""
        found: list[Value] = []
        for value in sorted(
            self._nearest_ancestors(start, _NEAR, _ARITHMETIC | UNBOUNDED, ()),
            key=lambda value: value.serial,
        ):
            if op_of(value) in UNBOUNDED or any(each in found for each in value.operands):
                found.append(value)
        return found

    def _open(self, values: Iterable[Value]) -> bool:
        count = len(self._opened)
        self._opened |= {self._number[value] for value in values}
        return len(self._opened) > count

    def _related(self) -> Cut:
        cut = self._closed()
        for _ in range(_RELATION_ROUNDS):
            # A product that the site computes already costs nothing more to look through.
            old, new = ({step.op for step in side.region} for side in (cut.old, cut.new))
            through = _CHEAP | old | new | ({"MatMul"} if new - old >= _SHORT_PRODUCT else set())
            if not self._open(self._between(cut, lambda *_: True, _NEAR, through)):
                break
            cut = self._closed()
        return cut

    def _closed(self) -> Cut:
        """Where one side reads x and the other reads p = f(x), f has to be part of the site."""
        while True:
            cut = self._cut()
            both = {self._number[v] for v in cut.old.given} & {
                self._number[v] for v in cut.new.given
            }

            def needed(later: Value, earlier: Value, both: set[int] = both) -> bool:
                return is_fixed(later) or not {self._number[later], self._number[earlier]} <= both

            if not self._open(self._between(cut, needed, _FAR, None)):
                return cut

    def _cut(self) -> Cut:
        old, new = self._cone(self._change.old), self._cone(self._change.new)
        given = [value for value in (*old.given, *new.given) if value.tensor is None]
        originals = {self._number[value]: value for value in reversed(old.given)}
        inputs = {
            self._number[value]: originals.get(self._number[value])
            or self._numbering.old_by_number.get(self._number[value], value)
            for value in given
        }
        order = {number: at for at, number in enumerate(inputs)}
        slots = {value: order[self._number[value]] for value in given}
        shared = self._numbering.shared - {self._number[new.root]}
        edited = (value for value in new.inside if self._number[value] not in shared)
        read = {self._number[operand] for value in edited for operand in value.operands} & shared
        return Cut(old, new, tuple(inputs.values()), slots, self._inherited(old, read))

    def _inherited(self, old: Cone, read: set[int]) -> tuple[Value, ...]:
        """Not what the edit merely falls back on, which shows in that it reads its sources too."""
        at_hand: set[Value] = set()
        for value in old.inside:
            sources = (each for each in value.operands if not is_fixed(each))
            if any(each in at_hand or self._number[each] in read for each in sources):
                at_hand.add(value)
        taken = (v for v in old.inside if self._number[v] in read and v not in at_hand)
        return tuple(value for value in taken if op_of(value) not in UNBOUNDED)

    def _cone(self, root: Value) -> Cone:
        def is_inside(value: Value) -> bool:
            number = self._number[value]
            is_shared = number in self._numbering.shared and number not in self._opened
            return bool(value.step) and (
                not is_shared or (value.same.tensor is not None and value.op == "Identity")
            )

        found = walk([root], lambda value: value.operands if is_inside(value) else ())
        inside = sorted(filter(is_inside, found), key=lambda value: value.serial)
        given = tuple(value for value in found if not is_inside(value))
        graph = root.graph
        assert isinstance(graph, Graph)
        return Cone(root, tuple(inside), given, Region.of(graph, inside))

    def _between(
        self,
        cut: Cut,
        wanted: Callable[[Value, Value], bool],
        budget: int,
        through: Collection[str] | None,
    ) -> list[Value]:
        """The values on paths that lead from one of the cut's inputs to another."""
        ends = {self._number[value]: value for value in (*cut.old.given, *cut.new.given)}
        found = []
        for start in cut.inputs:
            # Any two values may well share a constant; only for a fixed value does that matter.
            goals = {
                number
                for number, end in ends.items()
                if number != self._number[start]
                and (end.tensor is None or is_fixed(start))
                and wanted(start, end)
            }
            if not goals:
                continue
            visited = self._nearest_ancestors(
                start, budget, through, ends.keys() - {self._number[start]}
            )
            for value in sorted(visited, key=lambda value: value.serial):
                # A shape says nothing of the values, but of another input's size it does.
                reads_values = op_of(value) not in SHAPE_ONLY or is_fixed(start)
                if reads_values and any(self._number[v] in goals for v in value.operands):
                    goals.add(self._number[value])
                    found.append(value)
        return found

    def _upstream(self, cut: Cut) -> list[Value]:
        """The cheap nodes that lead to an input from a value that cannot be just any number."""
        found: set[Value] = set()
        paths: list[tuple[Value, ...]] = [(value,) for value in cut.inputs if not is_fixed(value)]
        for _ in range(_UPSTREAM_DEPTH):
            paths = [path for path in paths if op_of(path[-1]) in _CHEAP][:_NEAR]
            for path in paths:
                end = path[-1].same
                if op_of(path[-1]) in _RELATING or facts(end) != ANYTHING or base_of_power(end):
                    found.update(path)
            paths = [
                (*path, operand)
                for path in paths
                for operand in path[-1].operands
                if not is_fixed(operand)
            ]
        return list(found)

    def _nearest_ancestors(
        self, start: Value, budget: int, through: Collection[str] | None, stops: Collection[int]
    ) -> list[Value]:
        def passable(value: Value) -> bool:
            return value.step is not None and (through is None or op_of(value) in through)

        if not passable(start):
            return []
        return upstream([start], lambda v: passable(v) and self._number[v] not in stops, budget)
