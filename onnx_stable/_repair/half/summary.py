"""Puts a plan into words and figures."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx

from onnx_stable._files import Source
from onnx_stable._files.contents import contents_of
from onnx_stable._files.external import byte_size
from onnx_stable._graph.dtypes import FLOATS, HALVES
from onnx_stable._graph.operators import traits
from onnx_stable._graph.protos import all_nodes
from onnx_stable._graph.values import Value
from onnx_stable._records import Site
from onnx_stable._repair.half.conversion import Change, TensorRange
from onnx_stable._repair.half.islands import Reason
from onnx_stable._repair.half.type_plan import TypePlan


def changes(plan: TypePlan, sites: Iterable[Site]) -> list[Change]:
    rewrites = [
        Change("rewrite", f"{site.before} -> {site.after}", site.nodes, f"the rule {site.rule}")
        for site in sites
    ]
    return [*rewrites, *_scales(plan), *_shifts(plan), *_widenings(plan)]


def _scales(plan: TypePlan) -> Iterator[Change]:
    model, causes = plan.model, plan.scaling.causes
    groups: dict[tuple[Value, int], list[str]] = defaultdict(list)
    for slot, exponent in plan.scaling.exponents.items():
        value = model.value_of(slot)
        is_stored = model.is_constant(value) or value.op == "ConstantOfShape"
        if is_stored and model.range_of(value).peak:
            groups[causes[slot], exponent].append(value.name)
        for node, at in model.uses_of(slot):
            if traits(node.op).epsilon and at == 0:
                groups[causes[slot], 2 * exponent].append(f"the epsilon of {node.label}")
    for (cause, exponent), names in groups.items():
        peak, typical = model.range_of(cause)
        size = f"reaches {peak:.3g}" if peak > 1 else f"is about {typical:.3g}"
        yield Change(
            "scale", f"times 2^{exponent}", tuple(dict.fromkeys(names)), f"{cause.name} {size}"
        )


def _shifts(plan: TypePlan) -> Iterator[Change]:
    for node, shifts in plan.shifts.items():
        operands = zip(plan.model.operands[node], shifts, strict=False)
        steps = [f"{value.name} times 2^{shift}" for value, shift in operands if shift]
        steps += [f"the result times 2^{-sum(shifts)} in float32"] if sum(shifts) else []
        yield Change("shift", ", ".join(steps), (node.label,), Reason.RANGE.value)


def _widenings(plan: TypePlan) -> Iterator[Change]:
    model = plan.model
    for reason in Reason:
        names = tuple(
            node.label
            for node in model.steps
            if plan.wide.get(node) is reason and model.results(node) and not node.bodies
        )
        if names and reason is not Reason.FOLLOWS:
            yield Change("float32", "kept in float32", names, reason.value)


def tensor_ranges(plan: TypePlan) -> list[TensorRange]:
    model, found = plan.model, []
    for value in (value for node in model.steps for value in model.results(node)):
        if (peak := model.range_of(value).peak) and value not in model.masked:
            assert value.node is not None
            is_half = value.node not in plan.wide
            stored = math.ldexp(peak, plan.exponent(value) + plan.shift_of_result(value.node))
            found.append(
                TensorRange(value.name, peak, stored, is_half, model.form.largest / stored)
            )
    return found


def flop_share(plan: TypePlan) -> float:
    flops = plan.model.flops
    wide = sum(count for node, count in flops.items() if node in plan.wide)
    return 1 - wide / flops.total() if flops else float(plan.computes_in_half)


def casts(model: onnx.ModelProto) -> int:
    return sum(node.op_type == "Cast" for node in all_nodes(model.graph.node))


def weight_share(model: onnx.ModelProto) -> float:
    floats = [tensor for tensor in contents_of(model).tensors if tensor.data_type in FLOATS]
    wide = sum(math.prod(tensor.dims) for tensor in floats if tensor.data_type not in HALVES)
    return 1 - wide / (sum(math.prod(tensor.dims) for tensor in floats) or 1)


def weight_bytes(source: Source) -> int:
    return sum(byte_size(tensor) or 0 for tensor in contents_of(source.model).tensors)
