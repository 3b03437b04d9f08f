"""The patterns that runtimes fuse into one kernel, which then needs one type throughout."""

from __future__ import annotations

from collections import defaultdict

from onnx_stable._graph.constants import is_fixed
from onnx_stable._graph.operators import NORMS, PRODUCTS, REDUCING
from onnx_stable._graph.values import Node, Value
from onnx_stable._graph.walks import walk
from onnx_stable._repair.half.measured import Measured


def fusable(model: Measured) -> list[list[Node]]:
    """Each is a function of one tensor, as a norm, a GELU or the middle of an attention is."""
    root_of: dict[Value, Value] = {}
    groups: dict[Value, list[Node]] = defaultdict(list)
    for node in filter(model.is_light, model.steps):
        operands = enumerate(model.operands[node])
        floats = (v for at, v in operands if model.is_single(v) and (node, at) not in model.clamps)
        roots = {root_of.get(value, value) for value in floats if not is_fixed(value)}
        if len(roots) == 1 and model.results(node):
            groups[root := roots.pop()].append(node)
            root_of |= dict.fromkeys(node.outputs, root)
    found = (_pattern(model, root, nodes) for root, nodes in groups.items())
    return [nodes for nodes in found if len(nodes) > 1]


def _pattern(model: Measured, root: Value, nodes: list[Node]) -> list[Node]:
    def computed(node: Node) -> set[Value]:
        return {value for value in model.floats(node) if not is_fixed(value)}

    maker = [root.step] if root.step and root.step in model.operands else []
    if any(node.op == "Softmax" for node in nodes):
        around = (*maker, *(each for node in nodes for each in model.followers(node)))
        products = [n for n in around if n.op in PRODUCTS and not model.reads_table(n)]
        return [*nodes, *products] if len(products) > 1 else []
    # A norm or a GELU reads its input twice. What leads nowhere after it is no part of it.
    if not any(len(computed(node)) > 1 or node.op in NORMS for node in nodes):
        return []
    members = set(nodes)
    meetings = [node for node in nodes if len(computed(node)) > 1 or node.op in NORMS]
    found = walk(meetings, lambda node: members.intersection(model.sources(node)))
    affine = members.intersection(n for n in nodes if n.op in ("Add", "Mul"))
    found += walk(meetings, lambda node: affine.intersection(model.followers(node)))
    if any(node.op in REDUCING | NORMS for node in found):  # with the residual sum and its bias
        sums = [node for node in maker if node.op == "Add"]
        biases = (each for node in sums for each in model.sources(node) if each.op == "Add")
        found += [*sums, *(n for n in biases if len(computed(n)) == 1 == len(model.followers(n)))]
    return list(dict.fromkeys(found))
