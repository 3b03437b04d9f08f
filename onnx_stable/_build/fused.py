"""Named forms: standard operators, or one custom op that carries them as its function body."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from onnx_stable._build.builder import Builder, InGraph, builder_of
from onnx_stable._build.emit import Writer
from onnx_stable._build.node_table import CAST_LIKE_OPSET
from onnx_stable._graph import dims
from onnx_stable._graph.dims import Axes, Shape, broadcast
from onnx_stable._graph.dtypes import FLOAT32
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.operators import DOMAIN, OP_PREFIX
from onnx_stable._graph.protos import Names, all_nodes, set_nodes
from onnx_stable._graph.shapes import assume_shape, shape_of
from onnx_stable._graph.values import Context, Reference, Value
from onnx_stable._graph.walks import walk
from onnx_stable._target import Target

Standard = Callable[..., Value | tuple[Value, ...]]

_LIFTED = ("value", "axes", "perm", "min", "max")  # all that depends on a type or a rank
_CALLER_SETTINGS = {
    "axes": Axes(given=Reference("axes", onnx.AttributeProto.INTS)),
    "across": Axes(given=Reference("axes", onnx.AttributeProto.INTS)),
    "keep": Reference("keepdims", onnx.AttributeProto.INT),
}


def labelled(name: str, result: Value, *operands: Value) -> Value:
    """Have reports spell the result as name(operands)."""
    result.graph.forms.setdefault(result, (name, operands))
    return result


def has_fused_ops(part: InGraph) -> bool:
    return builder_of(part).target.custom


def fused(
    name: str,
    standard: Standard,
    *tensors: Value,
    shapes: Sequence[Shape] = (),
    given: Mapping[str, Any] | None = None,
    **settings: Any,
) -> list[Value]:
    """The outputs of `standard(*tensors, **settings)`, from the custom op `name` if it may be used.

    The settings are `axes` alone, for an op over one axis, `across` for one over any number, or
    `axes` and `keep`, for a reduction.
    `shapes` has one entry per output; by default the one output is the inputs' broadcast.
    The `given` attributes are for the kernel alone.
    """
    builder = builder_of(tensors[0])
    attributes = _attributes(tensors, **settings) if builder.target.custom else None
    if attributes is not None:
        attributes |= given or {}
        is_product = bool(shapes) and not settings
        operands = tuple(_outline(each, builder.target) if is_product else None for each in tensors)
        signature = name, standard, tensors[0].dtype, operands, (*settings,), (*attributes,)
        function, constants = _function(builder.target, *signature)
        if function and builder.adopt(function):
            op = f"{DOMAIN}::{function.name}"
            outputs = builder.node(op, tensors, attributes | constants, len(shapes) or 1)
            for output, shape in zip(outputs, shapes, strict=False):
                assume_shape(output, shape)
            return [labelled(f"{DOMAIN}.{name}", output, *tensors) for output in outputs]
    outputs = list(_listed(standard(*tensors, **settings)))
    for output, shape in zip(outputs, shapes, strict=False):
        assume_shape(output, shape)
    return [labelled(name, output, *tensors) for output in outputs]


def _listed(result: Value | tuple[Value, ...]) -> tuple[Value, ...]:
    return result if isinstance(result, tuple) else (result,)


def _attributes(
    tensors: Sequence[Value],
    axes: Axes | None = None,
    keep: bool | None = None,
    across: Axes | None = None,
) -> dict[str, Any] | None:
    axes = axes or across
    if axes is None:
        return {}
    listed = Builder.from_front(axes.listed or (), dims.rank_of(broadcast(*map(shape_of, tensors))))
    if keep is not None:
        return {"axes": listed, "keepdims": int(keep)} if listed else None
    if across:
        return {"axes": listed} if listed else None
    # A function body cannot turn one attribute into a list, so the node carries both.
    return {"axis": listed[0], "axes": listed} if len(listed) == 1 else None


def _outline(matrix: Value, target: Target) -> Shape | None:
    """What a body needs of an operand's shape: the rank, and without an If the sizes too."""
    shape = shape_of(matrix)
    if not isinstance(shape, tuple):
        return None
    return tuple(
        size if isinstance(size, int) and not target.control_flow else frozenset([(axis,)])
        for axis, size in enumerate(shape, -len(shape))
    )


@functools.lru_cache(256)
def _function(
    target: Target,
    name: str,
    standard: Standard,
    dtype: int,
    operands: tuple[Shape | None, ...],
    settings: tuple[str, ...],
    attributes: tuple[str, ...],
) -> tuple[onnx.FunctionProto | None, dict[str, Any]]:
    """The function that stands in for the op, and the constants that a call must hand it.

    With its constants in the call, one body serves every type, and a converter that changes the
    model's type, but never looks into functions, changes them too.
    """
    inner = Builder(Context(target.opset), replace(target, custom=False))
    inner.blends = False  # a converter would leave the type of its Cast behind
    inputs = [inner.placeholder(dtype, shape) for shape in operands]
    can_widen = target.opset >= CAST_LIKE_OPSET
    one = inner.constant(1, dtype)
    try:
        results = standard(
            *(inner.op("CastLike", each, one) if can_widen else each for each in inputs),
            **{setting: _CALLER_SETTINGS[setting] for setting in settings},
        )
    except Unsupported:
        return None, {}
    writer = Writer(Names(set()))
    writer.stem = name
    input_names = [f"input{position}" for position in range(len(inputs))]
    writer.written.update(zip(inputs, input_names, strict=True))
    output_names = [
        writer.name(inner.op("CastLike", each, inputs[0]) if can_widen else each, f"output{index}")
        for index, each in enumerate(_listed(results))
    ]
    body = onnx.GraphProto()
    set_nodes(body, writer.nodes)
    if any(each.name == "to" and each.i == FLOAT32 for n in body.node for each in n.attribute):
        return None, {}  # a converter would leave that type behind
    constants = _lift_constants(body)
    opsets = [onnx.helper.make_opsetid("", target.opset)]
    declared = sorted([*attributes, *constants])
    function = onnx.helper.make_function(
        DOMAIN, OP_PREFIX + name, input_names, output_names, body.node, opsets, declared
    )
    return function, constants


def _lift_constants(body: onnx.GraphProto) -> dict[str, Any]:
    constants: dict[str, Any] = {}
    for attribute in (each for node in all_nodes(body.node) for each in node.attribute):
        for output in attribute.g.output:
            output.ClearField("type")
        if attribute.name in _LIFTED and not attribute.ref_attr_name:
            content = onnx.helper.get_attribute_value(attribute)
            key = f"c{len(constants)}"
            constants[key] = tuple(content) if isinstance(content, list) else copy.copy(content)
            reference = onnx.AttributeProto(name=attribute.name, type=attribute.type)
            attribute.CopyFrom(reference)
            attribute.ref_attr_name = key
    return constants


def forms_in(planned: Value) -> Iterator[str]:
    """The named forms of a plan, but for those that are only part of another."""
    forms = planned.graph.forms

    def operands(value: Value) -> Iterator[Value]:
        return (each for each in forms.get(value, ("", value.inputs))[1] if each.scope is None)

    found = walk([planned], operands)
    return (forms[each][0].removeprefix(f"{DOMAIN}.") for each in found if each in forms)


def is_lone_form(planned: Value) -> bool:
    """Is the plan one named form of values that the model has?"""
    while planned.op in ("Cast", "Neg") and planned not in planned.graph.forms:
        planned = planned.inputs[0]
    _, operands = planned.graph.forms.get(planned, ("", ()))
    sources = (x.inputs[0] if not x.scope and x.op in ("Cast", "Neg") else x for x in operands)
    return bool(operands) and all(source.scope for source in sources)
