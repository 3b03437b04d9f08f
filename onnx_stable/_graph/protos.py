"""Walks over plain protobuf graphs, by name."""

from __future__ import annotations

import heapq
import itertools
from array import array
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import cast

import onnx

from onnx_stable._errors import InputError
from onnx_stable._graph.operators import MADE_BY, STANDARD_DOMAINS


def bodies(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        for position, graph in enumerate(attribute.graphs):
            yield f"{attribute.name}[{position}]", graph


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes and those of their subgraphs, at any depth."""
    waiting = [nodes]
    while waiting:
        for node in waiting.pop():
            yield node
            if node.attribute:
                waiting.extend(graph.node for _, graph in bodies(node))


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    inner = (body for node in all_nodes(graph.node) for _, body in bodies(node))
    return [graph, *inner]


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    return max((each.version for each in imports if each.domain in STANDARD_DOMAINS), default=None)


def is_random(node: onnx.NodeProto) -> bool:
    if node.op_type == "Dropout":
        return len(node.input) > 2 and bool(node.input[2])
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def bind_attributes(node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]) -> None:
    for position in reversed(range(len(node.attribute))):
        attribute = node.attribute[position]
        if attribute.ref_attr_name in arguments:
            name = attribute.name
            attribute.CopyFrom(arguments[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[position]


def spelling(node: onnx.NodeProto) -> tuple[bytes, ...]:
    """The attributes, in a form that is equal for equal nodes."""
    ordered = sorted(node.attribute, key=lambda attribute: attribute.name)
    return tuple(attribute.SerializeToString(deterministic=True) for attribute in ordered)


def made_by(node: onnx.NodeProto) -> str:
    """The rule that wrote the node, if a tool has not dropped that note. Only reports use it."""
    before, mark, rule = str(node.doc_string).partition(MADE_BY)
    return rule if mark and not before else ""


def given_names(graph: onnx.GraphProto) -> set[str]:
    """What a graph has before any node runs."""
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names | {sparse.values.name for sparse in graph.sparse_initializer}


def names_read(node: onnx.NodeProto) -> set[str]:
    """The node's inputs and whatever its subgraphs take from outside themselves."""
    names = set(node.input)
    for _, graph in bodies(node):
        inner = {output.name for output in graph.output}.union(*map(names_read, graph.node))
        names |= inner - given_names(graph).union(*(each.output for each in graph.node))
    return names - {""}


def _dependency_order(reads: Sequence[Iterable[str]], producer: Mapping[str, int]) -> list[int]:
    """Positions, producers before readers and otherwise as given. A cycle leaves some out."""
    readers: list[list[int]] = [[] for _ in reads]
    missing = [0] * len(reads)
    for position, names in enumerate(reads):
        for name in names:
            if name in producer:
                readers[producer[name]].append(position)
                missing[position] += 1
    ready = [position for position, count in enumerate(missing) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, reader)
    return order


def sorted_nodes(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    producer = {name: position for position, node in enumerate(nodes) for name in node.output}
    reads = [names_read(node) for node in nodes]
    order = _dependency_order(reads, producer)
    if stuck := set(range(len(nodes))).difference(order):
        name = _name_on_cycle(reads, producer, stuck)
        raise InputError(
            f"the graph has a cycle: {name!r} is computed from itself; export the model again"
        )
    return [nodes[position] for position in order]


def _name_on_cycle(reads: Sequence[set[str]], producer: dict[str, int], stuck: set[int]) -> str:
    position, name, seen = min(stuck), "", set()
    while position not in seen:
        seen.add(position)
        name = min(each for each in reads[position] if producer.get(each) in stuck)
        position = producer[name]
    return name


def set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto | bytes]) -> None:
    """A node may come serialized, as a graph's field."""
    del graph.node[:]
    for is_serialized, run in itertools.groupby(nodes, lambda node: isinstance(node, bytes)):
        if is_serialized:
            graph.MergeFromString(b"".join(cast(Iterable[bytes], run)))
        else:
            graph.node.extend(cast(Iterable[onnx.NodeProto], run))


def reorder_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto | bytes]) -> None:
    """As `set_nodes`, for messages that are the graph's own, which saves a copy of each."""
    own = {id(node): place for place, node in enumerate(nodes) if not isinstance(node, bytes)}
    places = array("l", (own.get(id(node), len(nodes)) for node in graph.node))
    del own
    places.extend(place for place, node in enumerate(nodes) if isinstance(node, bytes))
    for start in range(0, len(nodes), 1024):
        graph.MergeFromString(
            b"".join(x for x in nodes[start : start + 1024] if isinstance(x, bytes))
        )
    in_turn = iter(places)
    graph.node.sort(key=lambda _: next(in_turn))
    del graph.node[len(nodes) :]


class Names:
    """Hands out names that nothing in the model has, in any scope."""

    def __init__(self, taken: Container[str]) -> None:
        self._taken, self._given = taken, set[str]()
        self._counts: dict[str, int] = {}

    @classmethod
    def of(cls, graph: onnx.GraphProto) -> Names:
        taken: set[str] = set()
        for each in all_graphs(graph):
            taken.update(given_names(each), (info.name for info in each.value_info))
            taken.update(name for node in each.node for name in (node.name, *node.output))
        return cls(taken)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._given or name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._given.add(name)
        return name
