"""Which inputs of a node can be half precision, by the schemas of ONNX and of onnxruntime."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx_stable import _native
from onnx_stable._graph.constants import is_fixed
from onnx_stable._graph.dtypes import schema_of
from onnx_stable._graph.formats import Format
from onnx_stable._graph.operators import traits
from onnx_stable._graph.values import Node


class _Formal(NamedTuple):
    variable: str
    types: frozenset[str]


def half_inputs(
    node: Node, form: Format, singles: Sequence[bool], made: Sequence[bool]
) -> set[int]:
    """Which float32 inputs are narrowed along with the float32 outputs; none if it cannot be."""
    signature = _signature(node.op, node.outputs[0].graph.opset)
    if not signature or "Sequence" in node.op or "Optional" in node.op or _lacks_kernel(node, form):
        return set()
    inputs, outputs = (
        {at: formals[min(at, len(formals) - 1)] for at, is_single in enumerate(flags) if is_single}
        for formals, flags in zip(signature, (singles, made), strict=True)
    )
    count, narrow = traits(node.op).narrow_inputs, f"tensor({form.dtype})"
    chosen = {at for at, formal in inputs.items() if narrow in formal.types and at < count}
    follows = {inputs[at].variable for at in chosen}
    return chosen if all(formal.variable in follows for formal in outputs.values()) else set()


def _lacks_kernel(node: Node, form: Format) -> bool:
    """Or has one that stores more in the narrow type than can be measured."""
    if node.op == "DequantizeLinear":  # an activation's scale has to match its quantizer's
        return not is_fixed(node.inputs[0])
    alpha = abs(node.attributes.get("alpha", 1)) if node.op == "Gemm" else 1
    return (
        node.attributes.get("reduction", "none") != "none"
        or (node.op == "Einsum" and len(node.inputs) > 2)
        or not form.smallest_normal <= alpha <= form.largest
    )


@functools.cache
def _signature(op: str, opset: int) -> tuple[list[_Formal], list[_Formal]] | None:
    schema = schema_of(op, opset) or _runtime_schemas().get(op)
    if schema is None or not schema.inputs or not schema.outputs:
        return None
    inputs, outputs = (
        [
            _Formal(
                getattr(each, "type_str", None) or getattr(each, "typeStr", ""),
                frozenset(each.types),
            )
            for each in side
        ]
        for side in (schema.inputs, schema.outputs)
    )
    return inputs, outputs


@functools.cache
def _runtime_schemas() -> dict[str, Any]:
    """onnxruntime's own operators, which its optimiser leaves in many published models."""
    bindings = _native.import_onnxruntime().capi.onnxruntime_pybind11_state
    return {
        f"{schema.domain}::{schema.name}".removeprefix("::"): schema
        for schema in getattr(bindings, "get_all_operator_schema", list)()
        if schema.domain == "com.microsoft" or schema.name == "SimplifiedLayerNormalization"
    }
