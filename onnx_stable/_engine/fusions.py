"""Stops onnxruntime from fusing a rewritten model into one that it does not load.

It makes one LayerNormalization, which has one type, of a spelled-out norm and the Casts around it.
A site beside the norm may have added, removed or shared the Cast on which that relied.
"""

from __future__ import annotations

from onnx_stable._analysis.idioms import without_casts
from onnx_stable._analysis.safeguards import readers_of
from onnx_stable._build.builder import builder_of
from onnx_stable._build.edit import Edit, Replacement
from onnx_stable._graph.dtypes import HALVES
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import CASTING
from onnx_stable._graph.protos import made_by
from onnx_stable._graph.values import Value

_FIRST_OPSET = 17
_READERS_IN_A_NORM = 2  # the mean, and the subtraction of it


def may_hold_a_norm(graph: Graph) -> bool:
    is_mixed = graph.opset >= _FIRST_OPSET and not graph.dtypes.isdisjoint(HALVES)
    return is_mixed and {"ReduceMean", "Sqrt"} <= graph.operators


def _standardised(value: Value) -> Value | None:
    """x, for (x - mean) / Sqrt(...) with the square that the fusion looks for."""
    quotient = without_casts(value)
    if quotient.op != "Div" or [each.op for each in quotient.inputs] != ["Sub", "Sqrt"]:
        return None
    centred = quotient.inputs[0]
    return centred.inputs[0] if any(x.op == "Pow" for x in readers_of(centred)) else None


def _fused_types(x: Value) -> set[int]:
    """Those that the fused node's input may have. It takes in a Cast that nothing else reads."""
    while x.op == "Dropout":
        x = x.inputs[0]
    if x.op not in CASTING:
        # A function is inlined first, and may end with a Cast from a type that is unknown (0).
        return {x.dtype, 0} if x.op in x.graph.functions and x.dtype in HALVES else {x.dtype}
    source, outputs = x.inputs[0], x.scope.outputs if x.scope else ()
    # A function may also start with an equal one, which is merged with it.
    is_shared = any(node.op in x.graph.functions for node in source.readers)
    is_shared |= len(x.readers) > _READERS_IN_A_NORM or any(each.same is x for each in outputs)
    return {x.dtype, source.dtype} if is_shared else {source.dtype}


def plan_barriers(graph: Graph) -> Edit:
    """A copy between each such norm and its weight."""
    nodes = [node for scope in graph.scopes for node in scope.nodes]
    edit = Edit(live={*nodes})
    for value in (each for node in nodes if node.op == "Mul" for each in node.operands):
        x = _standardised(value.same)
        if x and value.node and _fused_types(x) != {value.dtype}:
            builder = builder_of(value)
            copy = builder.copy(builder.repeat(value, value.operands))
            edit.replacements[value] = Replacement(made_by(value.node.message), copy)
            edit.live.discard(value.node)
    return edit
