"""The edits that may cure a departure, cheapest first."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnx_stable import _engine
from onnx_stable._build.builder import Builder, builder_of
from onnx_stable._build.edit import Edit, Editor, Replacement
from onnx_stable._build.retyping import again, converted, retype
from onnx_stable._compare.departure import Cause, Departure
from onnx_stable._engine.choice import Choice
from onnx_stable._graph.constants import numpy_type, stored_size
from onnx_stable._graph.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.operators import CASTING, MOVING, POINTWISE, Layout, is_quantised, traits
from onnx_stable._graph.region import Region, declare, model_like
from onnx_stable._graph.values import Node, Value
from onnx_stable._graph.walks import walk
from onnx_stable._records import Site
from onnx_stable._repair.pairs import in_pairs
from onnx_stable._repair.remedy import Kind
from onnx_stable._repair.respellings import in_integers, respelled
from onnx_stable._run.runtime import LoadError, Runtime
from onnx_stable._target import Target
from onnx_stable.rewriters.catalog import CATALOG

_LARGEST_EXPRESSION = 96  # nodes
_NEAR = 8  # values around a departure, in which a rule or a spelling may apply
_BIG_WEIGHT = 1 << 16  # elements
_ALWAYS_SPELLED = ("Sigmoid", "LayerNormalization")  # their wide kernels are no better than narrow

Planner = Callable[[Region], dict[Value, Value]]


class Proposal(NamedTuple):
    kind: Kind
    action: str
    nodes: tuple[str, ...]
    model: Callable[[], onnx.ModelProto]  # raises Unsupported


class Edits:
    """Of one graph, which none of them changes."""

    def __init__(self, graph: Graph, runtimes: Sequence[Runtime], kept: Container[str]) -> None:
        self._graph, self._runtimes, self._kept = graph, runtimes, kept
        self._has_kernel: dict[bytes, bool] = {}

    def of(self, departure: Departure) -> Iterator[Proposal]:
        core = Region(self._graph, (n for n in departure.region if self._is_editable(n)))
        near = core.upstream(self._is_editable, _NEAR) | core.downstream(self._is_editable, _NEAR)
        yield from self._rules({node.label for node in near})
        for node in core.nodes[:_NEAR]:
            action = f"{node.message.op_type} written in other operators"
            yield self._proposal(Kind.SPELLING, action, [node], _spelled)
        for node in (each for each in near if each.op == "Cast"):
            yield self._proposal(Kind.SPELLING, "integer operators for floats", [node], _integers)
        if departure.cause is Cause.FUSION:
            readers = [
                n for n in core if any(v.step in core and v.dtype in FLOATS for v in n.reads)
            ]
            for nodes in [*([each] for each in readers[:_NEAR]), readers]:
                yield self._proposal(Kind.BARRIER, "a barrier to the optimiser", nodes, _barred)
        regions = list(self._expressions(core))
        is_half = any(v.dtype in HALVES for v in (*core.inputs, *core.values))
        for dtype in (FLOAT32, FLOAT64) if is_half else (FLOAT64,):
            plan = partial(retype, dtype=dtype, compute=self._computed)
            for region in regions:
                yield self._proposal(Kind.WIDER, f"in {numpy_type(dtype)}", region.nodes, plan)
        for region in regions[:2]:
            for dtype in (FLOAT64, FLOAT32):
                plan = partial(in_pairs, dtype=dtype, compute=self._computed)
                yield self._proposal(
                    Kind.PAIRS, f"in pairs of {numpy_type(dtype)}", region.nodes, plan
                )

    def _is_editable(self, node: Node) -> bool:
        return node.label not in self._kept and not node.bodies and bool(node.reads)

    def _rules(self, near: set[str]) -> Iterator[Proposal]:
        graph, rules = self._graph, CATALOG.choose(["all"])
        rewrite = partial(_engine.rewrite_model, graph.model, rules, read_tensor=graph.read_tensor)

        def only(site: Site) -> onnx.ModelProto:
            return rewrite(choice=Choice(listed=frozenset([(site.scope, site.output)]))).model

        for site in rewrite().sites if near else ():
            if near.intersection(site.nodes) and not any(name in self._kept for name in site.nodes):
                yield Proposal(Kind.RULE, site.rule, site.nodes, partial(only, site))

    def _expressions(self, core: Region) -> Iterator[Region]:
        """The whole expression around it; then with its sums, its products, and its big weights."""
        seen: list[list[Node]] = []
        for level in range(4):
            region = self._expression(core, level)
            if region and region.nodes not in seen:
                seen.append(region.nodes)
                yield region

    def _expression(self, core: Region, dearest: int) -> Region:
        def joins(node: Node | None) -> bool:
            return bool(node and self._is_editable(node) and _dearness(node) <= dearest)

        def neighbours(node: Node) -> Iterator[Node]:
            makers = (value.step for value in node.reads if value.dtype in FLOATS)
            floats = (value for value in node.outputs if value.dtype in FLOATS)
            users = (user for value in floats for user in self._graph.users.get(value, ()))
            scope = node.outputs[0].scope
            return (n for n in (*makers, *users) if n and joins(n) and n.outputs[0].scope is scope)

        start = [node for node in core if _dearness(node) < 4]
        found = walk(start, neighbours, _LARGEST_EXPRESSION + len(start))
        if len(found) < _LARGEST_EXPRESSION + len(start):
            return Region(self._graph, found)
        # In a network it has no end, so it starts where all that it reads comes from one value.
        region = Region(self._graph, start)
        while (
            len(open_ends := [v for v in region.inputs if v.dtype in FLOATS and joins(v.step)]) > 1
        ):
            if len(region) >= _LARGEST_EXPRESSION:
                break
            region |= filter(None, [max(open_ends, key=lambda value: value.serial).step])
        return region.downstream(joins, _NEAR)

    def _computed(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        """As it is, if the runtimes have it in this type; else spelled out; else in float32."""
        if node.op == "Cast" and node.attributes["to"] in FLOATS and inputs[0].dtype == FLOAT64:
            return inputs  # a function's body would narrow what it is given
        if node.op not in _ALWAYS_SPELLED and self._runs(node, inputs):
            return again(node, inputs)
        try:
            return respelled(node, inputs, self._computed)
        except Unsupported:
            dtype = next((each.dtype for each in inputs if each.dtype in FLOATS), FLOAT32)
            results = again(node, [converted(each, FLOAT32) for each in inputs])
            return [converted(each, dtype) for each in results]

    def _runs(self, node: Node, inputs: Sequence[Value]) -> bool:
        """Only onnxruntime tells at once; any other is tried with the whole model."""
        if all(each.dtype != FLOAT64 for each in inputs):
            return True
        names = [f"in{at}" if each.dtype else "" for at, each in enumerate(inputs)]
        domain, _, op = node.op.rpartition("::")
        outputs = [f"out{at}" for at, _ in enumerate(node.outputs)]
        single = helper.make_node(op, names, outputs, None, None, domain, **node.attributes)
        typed = [
            declare(n, np.zeros(0, numpy_type(v.dtype)))
            for n, v in zip(names, inputs, strict=True)
            if n
        ]
        part = helper.make_graph([single], "probe", typed, [onnx.ValueInfoProto(name=outputs[0])])
        if (key := part.SerializeToString()) not in self._has_kernel:
            try:
                for runtime in (each for each in self._runtimes if each.name in ("cpu", "cuda")):
                    runtime.session(model_like(self._graph, part))
                self._has_kernel[key] = True
            except LoadError:
                self._has_kernel[key] = False
        return self._has_kernel[key]

    def _proposal(self, kind: Kind, action: str, nodes: Sequence[Node], plan: Planner) -> Proposal:
        labels = tuple(node.label for node in nodes)
        return Proposal(kind, action, labels, partial(self._edited, kind, nodes, plan))

    def _edited(self, kind: Kind, nodes: Sequence[Node], plan: Planner) -> onnx.ModelProto:
        model = deepcopy(self._graph.model)
        graph = Graph(model, self._graph.read_tensor)
        Builder(graph, Target.of(model, None, control_flow=False))
        places = (next(v for v in node.outputs if v.name).address for node in nodes)
        found = plan(Region.of(graph, map(graph.values.__getitem__, places))) if nodes else {}
        if not found:
            raise Unsupported("there is nothing to edit")
        idle = [value for value in graph.values.values() if value not in graph.live]
        ends = [*idle, *(value for scope in graph.scopes for value in scope.outputs)]

        def operands(value: Value) -> Sequence[Value]:
            return (
                [found[value]]
                if value in found
                else value.operands
                if value.scope
                else value.inputs
            )

        live = {v.node for v in walk(ends, operands) if v.node and v.scope and v not in found}
        Editor(graph, Edit({v: Replacement(kind, new) for v, new in found.items()}, live)).apply()
        return model


def _dearness(node: Node) -> int:
    """0 for an elementwise node, 1 for a sum, 2 for a product, 3 with a big weight, 4 for never."""
    op, values = traits(node.op), (*node.reads, *node.outputs)
    is_typed = all(value.dtype or not value.name for value in values)
    if not is_typed or is_quantised(node.op) or all(value.dtype not in FLOATS for value in values):
        return 4
    if any(stored_size(value) > _BIG_WEIGHT for value in node.reads):
        return 3
    if node.op in POINTWISE | CASTING | MOVING - {"Dropout"}:
        return 0
    if op.layout in (Layout.REDUCE, Layout.ALONG, Layout.NORM, Layout.WINDOW):
        return 4 if op.narrow_inputs == 1 else 1
    return 2 if op.sums else 4


def _spelled(region: Region) -> dict[Value, Value]:
    (node,) = region
    made = zip(node.outputs, respelled(node, node.reads, again), strict=False)
    return {value: new for value, new in made if value.name}


def _integers(region: Region) -> dict[Value, Value]:
    return {value: in_integers(value) for value in region.values}


def _barred(region: Region) -> dict[Value, Value]:
    def barred(value: Value) -> Value:
        return builder_of(value).copy(value) if value.step and value.dtype in FLOATS else value

    made = (zip(n.outputs, again(n, [*map(barred, n.reads)]), strict=True) for n in region)
    return {value: new for each in made for value, new in each if value.name}
