"""elu(x) + 1, which stands for exp(x) below 0, and which the model rounds to 0 from x = -17."""

from __future__ import annotations

from onnx_stable._analysis.idioms import without_moves
from onnx_stable._analysis.safeguards import readers_of, results_of
from onnx_stable._build.builder import builder_of, maximum, minimum
from onnx_stable._graph.constants import split_constant
from onnx_stable._graph.operators import ELUS, MOVING, PRODUCTS, SCALING, SELECTING
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.terms import Sum, Term, plain, power_of_e
from onnx_stable.rewriters.spellings import Multiple

_EPSILON = 1e-3


def depth_of(elu: Value) -> float:
    return float(elu.attribute("alpha", 1.0))


def is_raised_elu(total: Value) -> bool:
    """By its depth, and perhaps an epsilon."""
    split = split_constant(total) if total.op == "Add" else None
    if split is None or (elu := without_moves(split[1])).op not in ELUS:
        return False
    return 0 < depth_of(elu) <= split[0] < depth_of(elu) + _EPSILON


def stands_for_an_exponential(elu: Value) -> bool:
    """As a scale or a rate does. The features of linear attention, before a product, do not."""
    raised = [
        x for each in results_of(elu, SELECTING) for x in readers_of(each) if is_raised_elu(x)
    ]
    near = (x for each in raised for x in results_of(each, MOVING | SCALING))
    readers = {node.op for x in near for node in x.readers}
    return bool(raised) and ("Log" in readers or readers.isdisjoint(PRODUCTS))


def height_of(elu: Multiple) -> Term:
    """Over its floor: exp(min(x, 0)) * (alpha + max(x, 0))."""
    unit, graph = elu.core, elu.core.graph
    x, alpha = builder_of(unit).widened(elu.moved(unit.inputs[0])), depth_of(unit)
    decay = power_of_e(minimum(x, 0)) ** (1 / alpha if unit.op == "Celu" else 1)
    return decay * Sum.term(graph, (Term(graph, alpha), plain(maximum(x, 0))))
