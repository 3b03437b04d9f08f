"""elu(x) + 1, which stands for exp(x) below 0, and which the model rounds to 0 from x = -17."""

from __future__ import annotations

from onnx_stable._analysis.idioms import without_casts
from onnx_stable._analysis.safeguards import readers_of, results_of
from onnx_stable._build.builder import builder_of, maximum, minimum
from onnx_stable._graph.constants import split_constant
from onnx_stable._graph.operators import CASTING, ELUS, MOVING, PRODUCTS, SCALING
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.terms import Plain, Sum, Term, plain, power_of_e

_EPSILON = 1e-3


def depth_of(elu: Value) -> float:
    return float(elu.attribute("alpha", 1.0))


def is_raised_elu(total: Value) -> bool:
    """By its depth, and perhaps an epsilon."""
    split = split_constant(total) if total.op == "Add" else None
    if split is None or split[1].op not in ELUS:
        return False
    return 0 < depth_of(split[1]) <= split[0] < depth_of(split[1]) + _EPSILON


def stands_for_an_exponential(elu: Value) -> bool:
    """As a scale or a rate does. The features of linear attention, before a product, do not."""
    raised = [*filter(is_raised_elu, readers_of(elu))]
    near = (x for each in raised for x in results_of(each, CASTING | MOVING | SCALING))
    return bool(raised) and not any(node.op in PRODUCTS for x in near for node in x.readers)


def elu_in(term: Term) -> Value | None:
    """If the term is a multiple of one."""
    value = without_casts(term.sole.value) if isinstance(term.sole, Plain) else None
    return value if value and value.op in ELUS and depth_of(value) > 0 else None


def height_of(elu: Value) -> Term:
    """Over its floor: exp(min(x, 0)) * (alpha + max(x, 0))."""
    x, alpha = builder_of(elu).widened(elu.inputs[0]), depth_of(elu)
    decay = power_of_e(minimum(x, 0)) ** (1 / alpha if elu.op == "Celu" else 1)
    return decay * Sum.term(elu.graph, (Term(elu.graph, alpha), plain(maximum(x, 0))))
