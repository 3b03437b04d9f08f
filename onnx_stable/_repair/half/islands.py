"""What stays in float32 whatever the samples show.

Half precision pays for weights, products and the activations between them. Nor can samples vouch
for everything: a square doubles an exponent, an epsilon matters only for the rare row of zeros, a
mask only once there is padding, and a position only far into a text.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from enum import Enum
from typing import NamedTuple

import numpy as np

from onnx_stable._analysis.facts import facts, length_along
from onnx_stable._analysis.idioms import base_of_power, clip_limits, is_scalar_setting
from onnx_stable._graph.constants import is_fixed, split_constant, stored, uniform
from onnx_stable._graph.dtypes import BOOL, FLOATS
from onnx_stable._graph.operators import CASTING, REDUCING, Inside, traits
from onnx_stable._graph.shapes import reduction_axes, shape_of
from onnx_stable._graph.values import Node, Value
from onnx_stable._graph.walks import walk
from onnx_stable._repair.half.measured import Measured, only_moves
from onnx_stable.rewriters.half.overflow import region_before

# Scores are lost beside it, as in float32, and their sum with it stays within float16.
_MASK = 1.5 * 2**15
_PHASES = ("Sin", "Cos", "Tan")


class Reason(Enum):
    """Why a node computes in float32."""

    KEPT = "--keep names these nodes"
    RULE = "a rule's stable form is written for float32"
    OPERATOR = "the operator has no half-precision form, or takes coordinates or scales"
    POSITION = "positions, phases, ids and what is compared or rounded need all their digits"
    POWER = "squares, products and sums leave the type's range long before their result does"
    EXPONENTIAL = "exponentials and logarithms leave the type's range long before their result does"
    EPSILON = "an epsilon or another constant is too small for the type"
    MASK = "a mask or another constant is too large for the type"
    RUNNING = "a GPU keeps a running sum or state in half precision too, and rounds it at each step"
    INSIDE = (
        "the kernel may store a sum, a count, squares or scores that are too large for the type"
    )
    UNREACHED = "no sample reaches these nodes"
    FREE = "they are not between two products, so half precision would save nothing"
    FUSED = "runtimes fuse these with float32 nodes, and a fused pattern needs one type"
    RANGE = "a tensor is too large or too small for the type, and no constant can absorb a scale"
    SUMS = "these products lost the most accuracy in their sums or results"
    LOSS = "these nodes lost the most accuracy in half precision"
    FOLLOWS = "it only moves or inspects a float32 tensor"

    @property
    def rounds_weights(self) -> bool:
        """Whether a weight matrix of such a node is stored in half precision all the same."""
        return self in (Reason.RANGE, Reason.SUMS, Reason.RUNNING, Reason.INSIDE, Reason.FUSED)


class _Extreme(NamedTuple):
    """A value that may lie far outside the type's range."""

    reason: Reason
    is_divisor: bool = False  # a norm or an inverse: its product with a tensor fits again


def islands(
    model: Measured, given: dict[Node, Reason], ends: Collection[Value]
) -> dict[Node, Reason]:
    """`ends` holds the inputs and outputs that are half precision."""
    steps = model.steps
    unsupported = [node for node in steps if _lacks_half_form(model, node)]
    positions = _positions(model)
    anchors = [
        n for n in steps if n not in positions and (not model.is_light(n) or _looks_up(model, n))
    ]
    after = set(walk([*anchors, *(n for v in ends for n, _ in model.readers[v])], model.followers))
    after |= {node for node in steps if is_fixed(node.outputs[0]) and node not in positions}
    last = [value.step for value in ends if value.step in model.operands and value.step]
    paying = after.intersection(walk([*anchors, *last], model.sources))
    _clamp_masks(model, after)
    wide = dict(given)
    for reason, found in (
        (Reason.UNREACHED, (node for node in steps if node not in model.reached)),
        (Reason.POSITION, positions),
        (Reason.OPERATOR, unsupported),
        (Reason.FREE, (node for node in steps if node not in paying)),
        (Reason.RUNNING, (n for n in steps if traits(n.op).inside is Inside.RUNNING)),
        (Reason.INSIDE, filter(_has_open_count, steps)),
        (Reason.POWER, _before_quotients(model)),
    ):
        wide = dict.fromkeys(found, reason) | wide
    return _extremes(model) | wide


def _before_quotients(model: Measured) -> list[Node]:
    """What `rewrite` would widen in the narrowed model. Products of matrices are measured."""
    regions = (value for node in model.steps for value in region_before(node.outputs[0]))
    steps = (value.step for value in regions if model.is_single(value))
    return [node for node in steps if node in model.operands and node and model.is_light(node)]


def _looks_up(model: Measured, node: Node) -> bool:
    """In a table of weights, as against one of ids."""
    if node.op != "Gather" or not model.reads_table(node):
        return False
    table = stored(model.operands[node][0])
    return table is None or not (table == np.rint(table)).all()


def _has_open_count(node: Node) -> bool:
    if node.op not in REDUCING or traits(node.op).inside is not Inside.SUM:
        return False
    return not length_along(shape_of(node.inputs[0]), reduction_axes(node.outputs[0]))


def _clamp_masks(model: Measured, after: Collection[Node]) -> None:
    """Note what is added to attention's scores from outside the network, and so may be a mask."""

    def masks_of(node: Node, first: int = 0) -> list[tuple[Node, int]]:
        return [
            (node, at)
            for at, value in enumerate(model.operands[node])
            if at >= first and model.is_single(value)
            if model.range_of(value).peak > _MASK / 8 or not (value.step in after or value.tensor)
        ]

    def adds(node: Node) -> bool:
        is_sum = node.op in ("Add", "Sub", "Max") or only_moves(node)
        return (
            is_sum
            and node in after
            and len(model.followers(node)) == 1
            and not is_fixed(node.outputs[0])
        )

    for node in model.steps:
        if traits(node.op).inside is Inside.SCORES:
            model.clamps |= {
                use: _MASK for use in masks_of(node, 3) if model.operands[node][use[1]].step
            }
        elif node.op == "Softmax":
            path = [node]
            while found := [each for each in model.sources(path[-1]) if adds(each)]:
                path.append(min(found, key=lambda each: model.range_of(each.outputs[0]).peak))
            inner = {each.outputs[0] for each in path}
            uses = [(n, at) for each in path[1:] for n, at in masks_of(each)]
            uses = [(n, at) for n, at in uses if model.operands[n][at] not in inner]
            masked = Counter(node for node, _ in uses)
            if uses and all(len(model.floats(node)) > count for node, count in masked.items()):
                added = sum(node.op != "Max" for node, _ in uses)
                model.clamps |= dict.fromkeys(uses, _MASK / max(added, 1))
                after_a_mask = path[1 : max(map(path.index, masked)) + 1]
                model.masked.update(value for each in after_a_mask for value in model.results(each))


def _lacks_half_form(model: Measured, node: Node) -> bool:
    is_source = node.op == "ConstantOfShape" or (node.op == "Cast" and node.reads[0].dtype == BOOL)
    return not is_source and not model.half_inputs(node)


def _positions(model: Measured) -> set[Node]:
    """What is made of integers and vectors alone, and all that leads up to a step or a phase."""
    counted: set[Value] = set()
    ends: list[Node] = []
    for node in model.steps:
        floats, result = model.floats(node), node.outputs[0]
        if node.op == "Range" or (
            node.op in CASTING and not floats and node.reads[0].dtype != BOOL
        ):
            counted.add(result)
        elif counted.intersection(floats) and all(
            each in counted or model.is_vector(each) for each in floats
        ):
            counted.update(node.outputs)
        if (floats and _needs_digits(node)) or (result in counted and model.is_light(node)):
            ends.append(node)

    def is_cheap(node: Node) -> bool:
        return (model.is_light(node) and not model.reads_table(node)) or node.outputs[0] in counted

    for node in model.steps:
        if 0 < (count := traits(node.op).narrow_inputs) < len(node.reads):  # it takes coordinates
            makers = (value.step for value in model.operands[node][int(count) :])
            ends += (each for each in makers if each in model.operands and each and is_cheap(each))
    return set(walk(ends, lambda node: filter(is_cheap, model.sources(node))))


def _needs_digits(node: Node) -> bool:
    result, op = node.outputs[0], traits(node.op)
    if node.op in CASTING:
        return result.dtype not in (*FLOATS, BOOL)
    threshold = split[0] if (split := split_constant(result)) else math.nan
    # A sign, a zero and an infinity survive rounding.
    is_exact = node.op in ("IsInf", "IsNaN", "Sign") or threshold in (0, math.inf, -math.inf)
    return (
        node.op in _PHASES
        or (op.decides and not is_exact)
        or (not op.narrow_inputs and not node.bodies)
    )


def _extremes(model: Measured) -> dict[Node, Reason]:
    """From each value that may be extreme, forwards to where the result fits again."""
    wide: dict[Node, Reason] = {}
    extreme: dict[Value, _Extreme] = {}
    for node in model.steps:
        if not model.is_light(node) or not any(map(model.is_single, (*node.reads, *node.outputs))):
            continue
        operands = enumerate(model.operands[node])
        floats = [v for at, v in operands if model.is_single(v) and (node, at) not in model.clamps]
        given = [extreme.get(each) or _extreme_constant(model, node, each) for each in floats]
        own = _starts_region(model, node)
        if not (first := next(filter(None, given), own)):
            if node.op in ("Pow", "Log"):
                wide[node] = Reason.POWER if node.op == "Pow" else Reason.EXPONENTIAL
            continue
        wide[node] = (own or first).reason
        ordinary = [v for v, state in zip(floats, given, strict=True) if not (state or v.tensor)]
        if made := own or _passed_on(node, first, given, bool(ordinary)):
            extreme |= dict.fromkeys(model.results(node), made)
    return wide


def _starts_region(model: Measured, node: Node) -> _Extreme | None:
    result = node.outputs[0]
    if (base := base_of_power(result)) is not None and facts(base).size > 1:
        return _Extreme(Reason.POWER)
    if node.op in ("Exp", "Cosh", "Sinh"):
        return _Extreme(Reason.EXPONENTIAL)
    numbers = [model.range_of(result).peak] if node.op == "ConstantOfShape" else []
    if node.op == "Clip":  # before opset 11, its limits are attributes
        numbers = [each for each in clip_limits(result) if isinstance(each, float) and each < 1]
    if any(0 < number < model.floor for number in numbers):
        return _Extreme(Reason.EPSILON)
    return _Extreme(Reason.MASK) if any(number > model.ceiling for number in numbers) else None


def _extreme_constant(model: Measured, reader: Node, value: Value) -> _Extreme | None:
    peak = model.range_of(value).peak
    if is_scalar_setting(value) and 0 < peak < model.floor:
        return _Extreme(Reason.EPSILON)
    is_fixed = is_scalar_setting(value) or value.tensor is not None
    if not is_fixed or peak <= model.ceiling:
        return None
    # A large table, factor or bias is better scaled. No model means a weight of 1e8, though.
    is_factor = reader.op in ("Gather", "Mul", "Div") and (uniform(value) or 0) >= 0
    is_bias = (array := stored(value)) is not None and len(np.unique(array)) > 2
    return None if (is_factor or is_bias) and peak <= 1e8 else _Extreme(Reason.MASK)


def _passed_on(
    node: Node, first: _Extreme, given: list[_Extreme | None], has_ordinary: bool
) -> _Extreme | None:
    if traits(node.op).degree in (0.5, -1) or node.op == "Pow":
        return first._replace(is_divisor=True)
    if node.op == "Div" and given[-1]:
        is_inverse = not given[0] and not has_ordinary
        return first._replace(is_divisor=True) if is_inverse else None
    if node.op in ("Mul", "Div"):
        return None if has_ordinary and first.is_divisor else first
    return first if traits(node.op).degree in (1, 2) or node.op in REDUCING else None
