"""Stops onnxruntime from fusing a rewritten model into one that it does not load or run.

It makes one LayerNormalization, which has one type, of a spelled-out norm and the Casts around it.
A site beside the norm may have added, removed or shared the Cast on which that relied.

On CUDA it makes a BiasSoftmax of an Add and a Softmax, and an empty tensor then kills the process.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from onnx_stable._analysis.facts import length_along
from onnx_stable._analysis.idioms import without_casts
from onnx_stable._analysis.safeguards import readers_of
from onnx_stable._build.builder import builder_of
from onnx_stable._build.edit import Edit, Replacement
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import HALVES
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import CASTING
from onnx_stable._graph.protos import made_by
from onnx_stable._graph.shapes import shape_of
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


def _mistyped_norms(graph: Graph) -> Iterator[Value]:
    for value in (each for node in graph.nodes_of({"Mul"}) for each in node.operands):
        if (x := _standardised(value.same)) and _fused_types(x) != {value.dtype}:
            yield value


def _ends_in_an_add(value: Value) -> bool:
    """A function is inlined first, and its idle Casts are dropped."""
    function = value.graph.functions.get(value.op)
    ops = [node.op_type for node in function.node] if function else [value.op]
    return [op for op in ops if op not in (*CASTING, "Identity")][-1:] == ["Add"]


def biased_logits(graph: Graph) -> Iterator[Value]:
    """The sums that may be empty, and that in their own graph only a Softmax reads."""
    for x in (node.operands[0] for node in graph.nodes_of({"Softmax"})):
        while x.op == "Identity":
            x = x.operands[0]
        readers = [node for node in x.same.readers if node.outputs[0].scope is x.scope]
        if _ends_in_an_add(x) and len(readers) == 1 and not length_along(shape_of(x), Axes()):
            yield x


def plan_barriers(graph: Graph, biased_before: Container[str], *, has_norms: bool) -> Edit:
    """A copy between each such norm and its weight, and before each Softmax that is newly fused."""
    edit = Edit(live={node for scope in graph.scopes for node in scope.nodes})
    values = [*_mistyped_norms(graph)] if has_norms else []
    values += [
        x
        for x in biased_logits(graph)
        if x.node and (made_by(x.node.message) or x.name not in biased_before)
    ]
    for value in values:
        if value.node and len(value.node.outputs) == 1:
            builder = builder_of(value)
            copy = builder.copy(builder.repeat(value, value.node.reads))
            edit.replacements[value] = Replacement(made_by(value.node.message), copy)
            edit.live.discard(value.node)
    return edit
