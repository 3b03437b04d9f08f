"""Opt-in rules for what a float16 converter does to masks, Softmax and Casts."""

from __future__ import annotations

import math

from onnx_stable._build.builder import builder_of
from onnx_stable._build.forms.elementwise import rounding_of_sum
from onnx_stable._graph.constants import rounded, split_constant, uniform
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, SELECTING
from onnx_stable._graph.shapes import softmax_axes
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds, one_of

_WIDE = (FLOAT32, FLOAT64)


def _overflowed_constant(value: Value) -> bool:
    """Is it a finite constant that its Cast turns infinite?"""
    number = uniform(value.inputs[0]) if value.op in CASTING and value.dtype in HALVES else None
    return number is not None and math.isfinite(number) and math.isinf(rounded(number, value.dtype))


@Rule(
    "half-mask-constant",
    "mask * c, for a c that is -inf in half precision -> 0 where the mask is 0",
    "-1e9 becomes -inf in float16, and 0 * -inf is NaN at every position that is not masked",
    fixes=Example("mask * Cast(float32(-1e9), to=10)", "float16", mask=[0, 1]),
    leaves="mask * -1e4",
    default=False,
)
@finds("Mul")
def infinite_mask_constant(root: Value) -> Fix | None:
    split = split_constant(root) if root.dtype in HALVES else None
    if split is None or not math.isinf(split[0]):
        return None
    constant = next(each for each in root.inputs if each is not split[1])
    return Fix(lambda: _masked(split[1], constant), one_of(constant))


def _masked(mask: Value, constant: Value) -> Value:
    builder = builder_of(mask)
    mask = builder.cast(mask, FLOAT32)
    if _overflowed_constant(constant):
        return mask * builder.cast(constant.inputs[0], FLOAT32)
    return mask * builder.keep_where(abs(mask) > 0, builder.cast(constant, FLOAT32))


@memoized
def _before_narrowing(value: Value) -> Value | None:
    """A float16 mask in float32, if some of it was cast down, where a huge constant turns -inf."""
    builder = builder_of(value)
    if value.op in CASTING and value.inputs[0].dtype in _WIDE:
        return builder.cast(value.inputs[0], FLOAT32)
    if value.op not in SELECTING and value.op not in ("Mul", "Where"):
        return None
    positions = {"Mul": (0, 1), "Where": (1, 2)}.get(value.op, (0,))
    restored = {position: _before_narrowing(value.inputs[position]) for position in positions}
    if not any(restored.values()):
        return None
    inputs = [
        (restored[position] or builder.cast(each, FLOAT32)) if position in restored else each
        for position, each in enumerate(value.inputs)
    ]
    return builder.repeat(value, inputs)


def _path_to_mask(softmax: Value) -> list[Value]:
    """From the logits back to where a float16 mask is applied, or nothing."""
    path = [softmax.inputs[0]]
    while path[-1].op in SELECTING:
        path.append(path[-1].inputs[0])
    masked = path[-1]
    is_mask = masked.op in ("Add", "Sub") or (masked.op == "Where" and _before_narrowing(masked))
    return path if is_mask and masked.dtype == FLOAT16 else []


def _softmax_in(dtype: int, softmax: Value) -> Value:
    builder, path = builder_of(softmax), _path_to_mask(softmax)

    def widened(value: Value) -> Value:
        return builder.cast(_before_narrowing(value) or value, dtype)

    if not path or path[-1].op == "Where":
        logits = widened(softmax.inputs[0]) if path else builder.cast(softmax.inputs[0], dtype)
        return builder.repeat(softmax, [logits])
    *moves, masked = path
    a, b = map(widened, masked.inputs)
    b = -b if masked.op == "Sub" else b
    # Even float32 rounds a score beside a mask, so that error goes back in after the shift.
    total, lost = a + b, rounding_of_sum(a, b)
    for move in reversed(moves):
        total, lost = (builder.repeat(move, [each, *move.inputs[1:]]) for each in (total, lost))
    below = total - builder.reduce("ReduceMax", total, softmax_axes(softmax))
    return builder.repeat(softmax, [below + lost])


@Rule(
    "half-mask-sum",
    "Softmax(score + mask) in float16 -> in float32, with the sum's rounding error kept",
    "-65504 plus a score below -16 is -inf, so a wholly masked row is NaN",
    fixes=Example("Softmax(x + mask)", "float16", x=[-20, -21], mask=[-65504, -65504]),
    leaves="Softmax(x * mask)",
    default=False,
)
@finds("Softmax", "LogSoftmax")
def masked_softmax(root: Value) -> Fix | None:
    path = _path_to_mask(root)
    return Fix(lambda: _softmax_in(FLOAT32, root), one_of(*path)) if path else None


@Rule(
    "half-softmax-cast",
    "Cast(Softmax(x)) from half precision -> Softmax(Cast(x))",
    "float16 probabilities lose digits below 6e-5 and are 0 below 3e-8",
    fixes=Example("Cast(Softmax(x), to=1)", "float16", x=[0, -20]),
    leaves="Softmax(Cast(x, to=1))",
    default=False,
)
@finds(*CASTING)
def softmax_cast_late(root: Value) -> Fix | None:
    softmax = root.inputs[0]
    if softmax.op not in ("Softmax", "LogSoftmax"):
        return None
    if softmax.dtype not in HALVES or root.dtype not in _WIDE:
        return None
    return Fix(lambda: _softmax_in(root.dtype, softmax), one_of(softmax))


@Rule(
    "half-cast-pair",
    "a Cast down to half precision and straight back up -> nothing",
    "inf from 65520 in float16",
    fixes=Example("Cast(Cast(x, to=10), to=1)", x=[1e5]),
    leaves="Cast(x, to=10)",
    default=False,
)
@finds(*CASTING)
def cast_down_and_up(root: Value) -> Fix | None:
    narrow = root.inputs[0]
    if narrow.op not in CASTING or narrow.dtype not in HALVES or root.dtype not in _WIDE:
        return None
    if narrow.inputs[0].dtype not in _WIDE:
        return None
    return Fix(lambda: narrow.inputs[0], one_of(narrow))


RULES = (infinite_mask_constant, masked_softmax, softmax_cast_late, cast_down_and_up)
