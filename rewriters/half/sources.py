"""Opt-in rules for a float16 value that is lost before the node that would have made it fit."""

from __future__ import annotations

from onnx_stable._analysis.idioms import data, is_scalar_setting
from onnx_stable._build.retyping import widened
from onnx_stable._graph.constants import is_fixed, uniform
from onnx_stable._graph.dtypes import BOOL, FLOAT16, FLOAT32, FLOATS, HALVES
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import (
    ADDITIONS,
    ARITHMETIC,
    CASTING,
    CONTRACTIONS,
    SELECTING,
    SHAPE_ONLY,
    SUMS,
    VIEWS,
)
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.half.moments import factors_of_dot, measured_by
from onnx_stable.rewriters.rule import Example, Fix, Inside, Rule, finds

_MOVES = (VIEWS | SELECTING) - CASTING - {"Split"}
_NORMS = (
    *("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization"),
    *("LpNormalization", "MeanVarianceNormalization", "SimplifiedLayerNormalization"),
)


def _widening(root: Value, inside: Inside) -> Fix:
    return Fix(lambda: widened(root, inside), inside, remark=" in float32")


def _is_cast_up(value: Value) -> bool:
    return value.op in CASTING and value.dtype == FLOAT32 and value.inputs[0].dtype == FLOAT16


def _only_moves(value: Value) -> bool:
    """A converter leaves Casts from float16 to float16 behind."""
    return value.op in _MOVES or (value.op in CASTING and value.dtype == value.inputs[0].dtype)


# Scores


def _is_dot(value: Value) -> bool:
    return bool(factors_of_dot(value))


def _unmoved(value: Value) -> Value:
    while _only_moves(value):
        value = value.inputs[0]
    return value


def _scaled_dot(value: Value) -> Value | None:
    """The product, if the value may be a fraction of it."""
    orders = {"Mul": (value.inputs, value.inputs[::-1]), "Div": (value.inputs,)}
    for product, factor in orders.get(value.op, ()):
        if _is_dot(_unmoved(product)) and (is_fixed(factor) or is_scalar_setting(factor)):
            number = uniform(factor)
            if number is None or (abs(number) < 1 if value.op == "Mul" else abs(number) > 1):
                return _unmoved(product)
    return None


def _has_no_weights(product: Value) -> bool:
    return not any(map(is_fixed, factors_of_dot(product)))


@memoized
def _is_score(value: Value) -> bool:
    """A product of activations or a scaled one, or that after a bias, a mask or a cap."""
    if value.dtype != FLOAT16:
        return False
    if _is_dot(value):
        return _has_no_weights(value)
    passes_on = _only_moves(value) or value.op in ARITHMETIC or value.op in ("Where", "Tanh")
    return bool(_scaled_dot(value)) or (passes_on and any(map(_is_score, data(value))))


def _in_scores(value: Value) -> bool:
    """The scores, their products, and the terms of a product that is written as a sum."""
    if _is_score(value):
        return True
    readers = [node.outputs[0] for node in value.readers if node.outputs]
    is_term = value.op == "Mul" and any(each.op in SUMS for each in readers)
    return value.dtype == FLOAT16 and (is_term or _is_dot(_unmoved(value)))


@Rule(
    "half-scores",
    "(q @ k) * c, Softmax(q @ k * c + mask) in float16 -> in float32",
    "the product is inf before it is scaled, and from 2048 its rounding moves the Softmax",
    fixes=Example("Softmax(q @ k * 0.125)", "float16", q=[[300, 10]], k=[[300, 300], [1, 2]]),
    leaves="q @ k * 8",
    default=False,
)
@finds("Softmax", "LogSoftmax", "Mul", "Div", *CASTING, if_model_has=[FLOAT16])
def late_scale(root: Value) -> Fix | None:
    if root.op in ("Mul", "Div"):
        product = _scaled_dot(root) if root.dtype == FLOAT16 else None
        is_site = product is not None and _has_no_weights(product)
    else:
        is_site = (root.op not in CASTING or _is_cast_up(root)) and _is_score(root.inputs[0])
    return _widening(root, _in_scores) if is_site else None


# Sums that only feed norms


def _is_normalised(wide: Value, depth: int = 3) -> bool:
    """Is it squared, perhaps after being regrouped and centred?"""
    readers = (node.outputs[0] for node in wide.same.readers if node.outputs)
    return any(
        each.op in _NORMS
        or bool(measured_by(each))
        or (depth > 0 and each.op in VIEWS | {"Sub"} and _is_normalised(each, depth - 1))
        for each in readers
    )


@memoized
def _only_feeds_norms(value: Value) -> bool:
    """Directly, or through further sums, as a residual stream does."""
    is_combined = _only_moves(value) or value.op in CONTRACTIONS
    if value.dtype != FLOAT16 or not (is_combined or value.op in (*ADDITIONS, "Mul")):
        return False
    readers = [node.outputs[0] for node in value.readers if node.outputs]
    if value.scope and any(each.same is value for each in value.scope.outputs):
        return False
    return bool(readers) and all(
        each.op in SHAPE_ONLY
        or each.op == "Identity"
        or (each.op in _NORMS and each.inputs[0] is value)
        or (_is_cast_up(each) and _is_normalised(each.same))
        or (each.op not in CONTRACTIONS and _only_feeds_norms(each.same))
        for each in readers
    )


@Rule(
    "half-norm-input",
    "a float16 sum or product that feeds nothing but norms -> in float32",
    "a residual sum is inf from 65520, and its norm is then NaN",
    fixes=Example("LpNormalization(a + b)", "float16", a=[40000, 300], b=[40000, -20]),
    leaves="LpNormalization(Tanh(a + b))",
    default=False,
)
@finds(*_NORMS, *CASTING, if_model_has=[FLOAT16])
def sum_before_norm(root: Value) -> Fix | None:
    if root.index or not root.inputs or (root.op in CASTING and not _is_cast_up(root)):
        return None
    is_site = _only_feeds_norms(root.inputs[0]) and _only_feeds_norms(_unmoved(root.inputs[0]))
    return _widening(root, _only_feeds_norms) if is_site else None


# Angles

_ANGULAR = _MOVES | CASTING | CONTRACTIONS | {"Add", "Sub", "Mul", "Div", "Concat"}
_OF_CONSTANTS = _ANGULAR | {"Pow", "Exp", "Reciprocal"}


@memoized
def _is_angle(value: Value) -> bool:
    """Made from integers, or a tensor times constant frequencies."""
    if value.op not in _ANGULAR or value.dtype not in (*HALVES, FLOAT32):
        return False
    source = value.inputs[0].dtype
    if value.op in CASTING and source not in FLOATS:
        return source != BOOL
    if value.op in CASTING and source not in HALVES:
        return value.dtype in HALVES
    is_phase = value.op == "Mul" and any(is_fixed(f) and uniform(f) is None for f in value.inputs)
    return is_phase or any(map(_is_angle, data(value)))


def _in_angle(value: Value) -> bool:
    is_frequency = value.op in _OF_CONSTANTS and value.dtype in HALVES and is_fixed(value)
    return is_frequency or _is_angle(value)


@Rule(
    "half-angles",
    "sin and cos of position * frequency in half precision -> in float32, from the integer on",
    "float16 skips positions from 2049, and rounds an angle of 1000 by a quarter of a radian",
    fixes=Example("Cos(Cast(Cast(n, to=7) * [3], to=10))", "float16", n=[1001, 5]),
    leaves="Cos(n)",
    default=False,
)
@finds("Sin", "Cos", if_model_has=HALVES)
def rounded_angle(root: Value) -> Fix | None:
    is_site = root.dtype in HALVES and _is_angle(root.inputs[0])
    return _widening(root, _in_angle) if is_site else None


RULES = (late_scale, sum_before_norm, rounded_angle)
