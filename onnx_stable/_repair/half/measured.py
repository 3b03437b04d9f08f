"""A float32 graph together with what the samples showed of it."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import cached_property

import onnx
from onnx import helper

from onnx_stable._graph.constants import contents, stored_size
from onnx_stable._graph.dtypes import FLOAT32
from onnx_stable._graph.formats import Format
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import (
    ADDITIONS,
    CASTING,
    MOVING,
    NORMS,
    PRODUCTS,
    RESHAPING,
    traits,
)
from onnx_stable._graph.values import Node, Value
from onnx_stable._repair.half.narrow_inputs import half_inputs
from onnx_stable._run.ranges import Range, Survey

_LARGEST_COPIED = 4096  # elements: each reader of such a constant may have a copy of its own

# What has a scale of its own: a value, or one use of a small constant.
Slot = Value | tuple[Node, int]


class Measured:
    def __init__(self, graph: Graph, survey: Survey, form: Format, headroom: float) -> None:
        """Other inputs may make a tensor `headroom` times as large as the samples did."""
        self.graph, self.reached, self.flops = graph, survey.reached, survey.flops
        self.form, self.dtype = form, int(helper.np_dtype_to_tensor_dtype(form.dtype))
        self.ceiling = form.largest / headroom
        self.floor = 2 * form.smallest_normal  # below it, a tensor's typical element loses digits
        self._ranges, self.inside = survey.ranges, survey.inside
        self.clamps: dict[tuple[Node, int], float] = {}  # the masks that are clamped as they enter
        self.masked: set[Value] = set()  # the scores that they enter
        self._half_inputs: dict[Node, set[int]] = {}
        self.ports = dict.fromkeys(value for scope in self.graph.scopes for value in scope.outputs)
        self.operands: dict[Node, tuple[Value, ...]] = {}
        self.readers: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        self._originals: dict[Value, Value] = {}
        nodes = (node for node in self.graph.steps() if node.outputs)
        for node in sorted(nodes, key=lambda node: node.outputs[0].serial):
            operands = tuple(self._originals.get(each, each) for each in node.reads)
            if self._only_copies(node):
                self._originals[node.outputs[0]] = operands[0]
                continue
            self.operands[node] = operands
            for at, operand in enumerate(operands):
                self.readers[operand].append((node, at))

    @cached_property
    def steps(self) -> list[Node]:
        """Of every scope, each after those that it reads, without the mere copies."""
        return list(self.operands)

    def _only_copies(self, node: Node) -> bool:
        if node.op != "Identity" and node.op not in CASTING:
            return False
        source, copy = node.reads[0], node.outputs[0]
        return self.is_single(source) and self.is_single(copy) and copy not in self.ports

    def is_single(self, value: Value) -> bool:
        """Is it a float32 tensor? Inference stops at unknown operators, and a run does not."""
        if value.node in self.reached and value.tensor is None:
            return value in self._ranges
        return value.dtype == FLOAT32 or value in self._ranges

    def is_constant(self, value: Value) -> bool:
        """A float32 constant that may be stored in another way."""
        is_dense = isinstance(value.tensor, onnx.TensorProto)
        return is_dense and value.dtype == FLOAT32 and value not in self.ports

    def is_vector(self, value: Value) -> bool:
        """A constant with one long axis at most, such as a rotary embedding's frequencies."""
        while value.node in self.operands and value.op in RESHAPING | {"Expand"}:
            value = self.operands[value.node][0]
        return value.tensor is not None and sum(size > 1 for size in value.tensor.dims) <= 1

    def reads_table(self, node: Node) -> bool:
        operands = self.operands[node]
        return any(self.is_constant(each) and not self.is_vector(each) for each in operands)

    def range_of(self, value: Value) -> Range:
        if value not in self._ranges and self.is_single(value):
            is_filled = value.op == "ConstantOfShape"
            if tensor := value.attribute("value") if is_filled else value.tensor:
                self._ranges[value] = Range.of(contents(self.graph, tensor))
        return self._ranges.get(value, Range())

    def slot(self, node: Node, at: int) -> Slot:
        value = self.operands[node][at]
        is_copied = self.is_constant(value) and stored_size(value) <= _LARGEST_COPIED
        return (node, at) if is_copied else value

    def value_of(self, slot: Slot) -> Value:
        return slot if isinstance(slot, Value) else self.operands[slot[0]][slot[1]]

    def uses_of(self, slot: Slot) -> list[tuple[Node, int]]:
        return self.readers[slot] if isinstance(slot, Value) else [slot]

    def results(self, node: Node) -> list[Value]:
        return [value for value in node.outputs if value.name and self.is_single(value)]

    def half_inputs(self, node: Node) -> set[int]:
        if node not in self._half_inputs:
            singles = [self.is_single(value) for value in self.operands[node]]
            made = [bool(value.name) and self.is_single(value) for value in node.outputs]
            self._half_inputs[node] = half_inputs(node, self.form, singles, made)
        return self._half_inputs[node]

    def floats(self, node: Node) -> list[Value]:
        return [value for value in self.operands[node] if self.is_single(value)]

    def sources(self, node: Node) -> list[Node]:
        """The nodes that compute its floating operands."""
        return [
            step for value in self.floats(node) if (step := value.step) in self.operands and step
        ]

    def followers(self, node: Node) -> list[Node]:
        return [reader for value in self.results(node) for reader, _ in self.readers[value]]

    def is_light(self, node: Node) -> bool:
        """It costs no more than reading its input, so float32 costs little."""
        return not (traits(node.op).is_heavy or node in self.flops or node.bodies)

    def fitting(self, node: Node) -> list[Slot]:
        """The operands that have to fit the narrow type as they are."""
        chosen = sorted(self.half_inputs(node))
        return [self.slot(node, at) for at in chosen if (node, at) not in self.clamps]

    def room(self, slot: Slot) -> tuple[float, float]:
        """The least and the greatest power of two by which it can be scaled to suit the type."""
        value = self.value_of(slot)
        peak, typical = self.range_of(value)
        if not peak or value in self.masked:
            return -math.inf, math.inf
        most = math.floor(math.log2((self.form.largest if value.tensor else self.ceiling) / peak))
        uses = self.uses_of(slot)
        # A dead bias may vanish: what matters is the sum, which has its own range.
        if uses and value not in self.ports and all(_only_adds(*use) for use in uses):
            return -math.inf, most
        return min(math.ceil(math.log2(self.floor / typical)), most), most


def _only_adds(node: Node, at: int) -> bool:
    is_bias = at == 2 and (node.op in PRODUCTS or node.op in NORMS)
    return is_bias or node.op in (*ADDITIONS, "Concat", "Shape")


def only_moves(node: Node) -> bool:
    return node.op in MOVING or node.op in CASTING
