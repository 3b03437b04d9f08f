"""The model's own softmax of masked logits, which is mended along with the sites beside it.

In a padded row the mask swallows the logits, and the shares become uniform. A site's NaN in that
row shows this, until the site makes a plausible number of it.
"""

from __future__ import annotations

from collections import defaultdict

from onnx_stable._analysis.idioms import peak_axes, without_moves
from onnx_stable._analysis.safeguards import readers_of
from onnx_stable._build.builder import builder_of
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import NORMALISING
from onnx_stable._graph.shapes import shape_of, softmax_axes
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import downstream
from onnx_stable.rewriters.algebra.evaluation import evaluator_for
from onnx_stable.rewriters.algebra.masking import mask_of
from onnx_stable.rewriters.algebra.rounding import KEEPING_ERROR
from onnx_stable.rewriters.algebra.terms import Softmax, power_of_e

_MOST_VISITED = 32


def _results(start: Value, but_for: Value | None = None) -> set[Value]:
    """Not past a matrix product, so attention stays as it is."""

    def is_passed(value: Value) -> bool:
        return value is not but_for and (value.op in KEEPING_ERROR or value.op == "Log")

    return {*filter(is_passed, downstream([start], is_passed, _MOST_VISITED))}


def _shifted_axes(value: Value) -> Axes | None:
    """Of a softmax, or of the x - max(x) that one by hand starts with and nothing corrects."""
    if value.op in NORMALISING:
        return axes if (axes := softmax_axes(value)).onward_from is None else None
    x, peak = value.inputs
    if without_moves(peak).op != "ReduceMax" or shape_of(value) != shape_of(x):
        return None
    readers = {each.op for each in readers_of(value)}
    return peak_axes(value) if "Exp" in readers and "Add" not in readers else None


@memoized
def _softmaxes_behind(graph: Graph) -> dict[Value, list[Value]]:
    found = defaultdict(list)
    ops = NORMALISING | {"Sub"} if "ReduceMax" in graph.operators else NORMALISING
    for root in (node.outputs[0] for node in graph.nodes_of(ops)):
        if root in graph.live and mask_of(root.inputs[0]).is_rounded and _shifted_axes(root):
            for value in _results(root):
                found[value].append(root)
    return dict(found)


def _unrounded(root: Value) -> Value:
    builder, weights, axes = builder_of(root), power_of_e(root.inputs[0]), _shifted_axes(root)
    logits = evaluator_for(root, weights).logits(Softmax.of(root.graph, weights, axes, False))
    if root.op in NORMALISING:
        return builder.repeat(root, [logits])
    assert axes
    return logits - builder.reduce("ReduceMax", logits, axes, as_written=True)


def meeting(graph: Graph, site: Value) -> dict[Value, Value]:
    """The softmaxes whose results meet the site's, and their replacements."""
    behind, site = _softmaxes_behind(graph), site.same
    if not behind or not builder_of(site).has("Where"):
        return {}
    near = {softmax for value in _results(site) for softmax in behind.get(value, ())}
    met = (each for each in near if _results(each, site) & _results(site, each))
    return {each: _unrounded(each) for each in sorted(met, key=lambda each: each.serial)}
