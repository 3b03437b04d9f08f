"""Norms and cosines whose squares leave the range of their type."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import is_scalar_setting, squared, without_casts
from onnx_stable._analysis.safeguards import is_scaled_by_its_size
from onnx_stable._build.builder import builder_of, maximum, where, without_zero
from onnx_stable._build.fused import labelled
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32, FLOAT64, is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import SELECTING, SUMS
from onnx_stable._graph.shapes import keeps_dims, rank_of, reduction_axes, shape_of
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.half.moments import factors_of_dot, measured_by
from onnx_stable.rewriters.patterns import in_shape_of
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds, one_of
from onnx_stable.rewriters.spellings import multiple, sums

_SAFE_SIZE = 1e9


def _is_unit(value: Value) -> bool:
    if value.op not in ("Div", "Mul"):
        return value.op == "LpNormalization"
    pairs = (value.inputs, value.inputs[::-1])
    return any(measured_by(length) == {multiple(x).core} for x, length in pairs)


@memoized
def is_cosine(value: Value) -> bool:
    """A dot product of unit vectors, or one that is divided by both lengths."""
    if factors := factors_of_dot(value):
        return all(map(_is_unit, factors))
    lengths: frozenset[Value] = frozenset()
    while value.op == "Div" and (own := measured_by(value.inputs[1])):
        lengths, value = lengths | own, multiple(value.inputs[0]).core
    return bool(lengths) and lengths == set(factors_of_dot(value))


def summed_squares(total: Value) -> Value | None:
    """x, if the value is the sum or the mean of x ^ 2, or its root."""
    if total.op in ("ReduceSumSquare", "ReduceL2"):
        return total.inputs[0]
    return squared(total.inputs[0]) if total.op in ("ReduceSum", "ReduceMean") else None


def _peak(x: Value, axes: Axes) -> Value:
    return without_zero(builder_of(x).reduce("ReduceMax", abs(x), axes))


def root_of(total: Value) -> Value:
    """The root of a square, or of their sum or mean."""
    builder, x = builder_of(total), summed_squares(total)
    if x is None:
        return abs(total.inputs[0])
    axes, keep = reduction_axes(total), keeps_dims(total)
    op = "ReduceMean" if total.op == "ReduceMean" else "ReduceSum"
    size = builder.reduce(op, (x / _peak(x, axes)) ** 2, axes, keep) ** 0.5
    return labelled("ScaledNorm", size * builder.drop_axes(_peak(x, axes), axes, keep), x)


def _hypot(lengths: list[Value]) -> Value:
    if len(lengths) == 1:
        return lengths[0]
    peak = without_zero(functools.reduce(maximum, lengths))
    squares = functools.reduce(operator.add, [(each / peak) ** 2 for each in lengths])
    return labelled("Hypot", squares**0.5 * peak, *lengths)


@memoized
def _is_from_float16(x: Value) -> bool:
    """Then float32 holds its square, even once it is centred."""
    if x.op in SELECTING | {"Add", "Sub", "ReduceMean"}:
        return all(map(_is_from_float16, filter(is_float, x.inputs)))
    return without_casts(x).dtype == FLOAT16


def is_at_risk(x: Value, *, has_floor: bool = False) -> bool:
    if x.dtype not in (FLOAT32, FLOAT64) or _is_from_float16(x):
        return False
    return not is_scaled_by_its_size(x) and not (has_floor and facts(x).size < _SAFE_SIZE)


@finds("Sqrt", "Pow")
def _root_of_squares(root: Value) -> Fix | None:
    power = uniform(root.inputs[1]) if root.op == "Pow" else 0.5
    whole = multiple(root.inputs[0])
    for constant, parts, opened in sums(whole) if power in (0.5, -0.5) else ():
        bases = [squared(part.core) or summed_squares(part.core) for _, part in parts]
        floor, weights = constant * whole.scale, [weight * whole.scale for weight, _ in parts]
        if (
            not (bases and all(bases))
            or min(floor, *weights) < 0
            or "ReduceL2" in [p.core.op for _, p in parts]
        ):
            continue
        if not any(x and is_at_risk(x, has_floor=floor > 0) for x in bases):
            return None
        if any(x and x.dtype != root.dtype for x in bases):
            return None
        inside = (*whole.passed, *opened, *(part.core for _, part in parts))

        def build() -> Value:
            pairs = zip(weights, parts, strict=True)  # noqa: B023
            lengths = [part.moved(root_of(part.core)) * w**0.5 for w, (_, part) in pairs]
            lengths += [builder_of(root).constant(floor**0.5, root.dtype)] * (floor > 0)  # noqa: B023
            length = _hypot(lengths)
            return in_shape_of(root, length if power == 0.5 else 1 / length, inside)  # noqa: B023

        return Fix(build, one_of(*inside))
    return None


@finds("Sqrt", "Pow")
def _root_of_powers(root: Value) -> Fix | None:
    """A p-norm, or a length by MatMul or Einsum. Any common factor can be taken out of those."""
    total, power = root.inputs[0], uniform(root.inputs[1]) if root.op == "Pow" else 0.5
    builder, inner = builder_of(root), (total.inputs or (total,))[0]
    if total.op in ("MatMul", "Einsum") and total.inputs == (inner, inner) and power == 0.5:
        if rank_of(total) != 0 or not is_at_risk(inner):
            return None
        peak = without_zero(builder.reduce("ReduceMax", abs(inner), Axes(), False))
        return Fix(lambda: builder.repeat(total, [inner / peak] * 2) ** 0.5 * peak, one_of(total))
    order = uniform(inner.inputs[1]) if total.op in SUMS and inner.op == "Pow" else None
    if not order or not power or order == 2 or order <= 1 or abs(order * power - 1) > 1e-6:
        return None
    if not is_at_risk(x := inner.inputs[0]):
        return None

    def build() -> Value:
        axes, keep = reduction_axes(total), keeps_dims(total)
        near = builder.reduce(total.op, (x / _peak(x, axes)) ** order, axes, keep)
        return near**power * builder.drop_axes(_peak(x, axes), axes, keep)

    return Fix(build, one_of(total, inner))


@finds("LpNormalization")
def _normalization(root: Value) -> Fix | None:
    x = root.inputs[0]
    if root.attribute("p", 2) != 2 or not is_at_risk(x):
        return None

    def build() -> Value:
        axes = Axes.of((root.attribute("axis", -1),), shape_of(x))
        near = x / _peak(x, axes)
        length = builder_of(x).reduce("ReduceSum", near**2, axes) ** 0.5
        return where(length < _SAFE_SIZE**-2, x, near / length)  # a zero vector stays

    return Fix(build)


class _Homogeneous(NamedTuple):
    """It is `near` times the product of each tensor's peak to its power."""

    near: Value
    powers: dict[Value, float]


def _of_lengths(value: Value, dot: Value, peaks: dict[Value, Value]) -> _Homogeneous | None:
    """A function of the lengths of the dot product's factors, with its clamps and epsilons."""
    builder, axes, keep = builder_of(value), reduction_axes(dot), keeps_dims(dot)
    if (x := summed_squares(value)) in peaks and x is not None:
        if value.op == "ReduceMean" or (reduction_axes(value), keeps_dims(value)) != (axes, keep):
            return None
        total = builder.reduce("ReduceSum", (x / peaks[x]) ** 2, axes, keep)
        power = 0.5 if value.op == "ReduceL2" else 1
        return _Homogeneous(total**power, {x: 2 * power})
    given = [each for each in value.inputs if each is not value.graph.absent]
    tensors = [each for each in given if not is_scalar_setting(each)]
    if value.op not in ("Sqrt", "Mul", "Add", "Max", "Clip") or not tensors:
        return None
    parts = [part for each in tensors if (part := _of_lengths(each, dot, peaks))]
    if len(parts) < len(tensors):
        return None
    near, powers = parts[0]
    if value.op == "Sqrt":
        return _Homogeneous(near**0.5, {x: power / 2 for x, power in powers.items()})
    if value.op == "Mul" and len(parts) == 2:
        both = {x: powers.get(x, 0) + parts[1].powers.get(x, 0) for x in peaks}
        return _Homogeneous(near * parts[1].near, {x: n for x, n in both.items() if n})
    is_floor = value.op != "Clip" or value.optional_input(2) is None
    if value.op == "Mul" or len(given) != 2 or len(parts) != 1 or not is_floor:
        return None
    if len({*powers.values()}) != 1:
        return None
    (epsilon,), (power,) = [each for each in given if each not in tensors], {*powers.values()}
    size = functools.reduce(operator.mul, (builder.drop_axes(peaks[x], axes, keep) for x in powers))
    floor = epsilon / size / size if power == 2 else epsilon / size**power
    return _Homogeneous(near + floor if value.op == "Add" else maximum(near, floor), powers)


@finds("Div")
def _cosine(root: Value) -> Fix | None:
    dot, below = root.inputs
    if dot.op == "Div":  # by one length, and then by the other
        dot, below = dot.inputs[0], dot.inputs[1] * below
    if dot.op != "ReduceSum" or dot.inputs[0].op != "Mul" or not is_cosine(root):
        return None
    a, b = dot.inputs[0].inputs
    if a is b or not (is_at_risk(a) and is_at_risk(b)) or not builder_of(root).has("Where"):
        return None
    peaks = {x: _peak(x, reduction_axes(dot)) for x in (a, b)}
    lengths = _of_lengths(below, dot, peaks)
    if lengths is None or lengths.powers != {a: 1, b: 1}:
        return None
    above = builder_of(root).repeat(dot, [a / peaks[a] * (b / peaks[b]), *dot.inputs[1:]])
    return Fix(
        lambda: labelled("ScaledCosine", above / lengths.near, a, b),
        lambda value: value in (dot, dot.inputs[0]) or bool(measured_by(value)),
    )


@Rule(
    "norm-range",
    "sqrt(sum(x^2)), hypot, ReduceL2, LpNormalization, a cosine -> with x divided by its peak",
    "inf from abs(x) = 1.8e19, and 0 below 3e-23, though the result fits",
    fixes=Example("Sqrt(a * a + b * b)", a=[3e25, 3e-25, 0, 1], b=[4e25, -4e-25, 0, 2]),
    leaves="Sqrt(a * a - b * b)",
    finders=(_root_of_squares, _root_of_powers, _normalization, _cosine),
    default=False,
)
@finds("ReduceL2")
def norm_range(root: Value) -> Fix | None:
    return Fix(lambda: root_of(root)) if is_at_risk(root.inputs[0]) else None


RULES = (norm_range,)
