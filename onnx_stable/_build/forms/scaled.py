"""Signed scaled values: a number of any size carried as mantissa * exp(scale)."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_stable._build.builder import (
    builder_of,
    clip,
    exp,
    floor,
    is_minus_infinity,
    keeping_its_guard,
    log,
    maximum,
    minimum,
    saturated,
    where,
    without_zero,
)
from onnx_stable._build.forms.elementwise import rounding_of_sum
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import BOOL
from onnx_stable._graph.formats import SINGLE, format_of
from onnx_stable._graph.operators import SUMS
from onnx_stable._graph.values import Reference, Value

# These sizes suit float16, so that a form stays right if the model is converted afterwards.
ORDINARY_LEVEL = 2.0  # within exp(+-2) nothing is rescaled, so it rounds as the naive graph did
_SAFE_SCALE = 9.0
_ROUNDINGS = 2.7  # not a whole number, which could just turn the sign of a sum under a square
_Binary = Callable[[Value, Value], Value]
_MASK = 2.0**24  # so large a scale has no fraction left, and a sum of such terms no reliable sign


@dataclass(frozen=True)
class Scaled:
    """A missing mantissa is 1 and a missing scale is 0; one of them is always there."""

    mantissa: Value | None
    scale: Value | None
    # The mantissa is 0, not finite, or ordinary enough to be multiplied by two or three more.
    tame: bool = False
    is_tamed_by_a_sum: bool = False  # it is not far from ordinary wherever the scale is huge

    @property
    def any_part(self) -> Value:
        part = self.mantissa or self.scale
        assert part is not None
        return part

    @property
    def stays_wild(self) -> bool:
        """Even in a sum: a huge scale has no room to take over the size of a weight."""
        return bool(self.mantissa and self.scale) and not (self.tame or self.is_tamed_by_a_sum)

    def mantissa_or_one(self) -> Value:
        return self.mantissa or builder_of(self.any_part).constant(1, self.any_part.dtype)

    def scale_or_zero(self) -> Value:
        return self.scale or builder_of(self.any_part).constant(0, self.any_part.dtype)


def is_switch(value: Value) -> bool:
    return value.op == "Cast" and value.inputs[0].dtype == BOOL


def of_mask(value: Value, dtype: int) -> Scaled | None:
    """Booleans that were cast need no mantissa."""
    builder = builder_of(value)
    if not is_switch(value) or not builder.has("Where"):
        return None
    return Scaled(None, where(value.inputs[0], builder.constant(0, dtype), -math.inf))


def add_all(*values: Value | None) -> Value | None:
    present = [value for value in values if value is not None]
    return functools.reduce(operator.add, present) if present else None


def level(x: Scaled) -> Value:
    """log |x|. A zero mantissa makes it -inf, so that term never decides a shift."""
    if x.mantissa is None:
        return x.any_part
    size = log(abs(x.mantissa))
    return x.scale + size if x.scale else size


def _whole_beyond(size: Value, ordinary: float) -> Value:
    beyond = size - clip(size, -ordinary, ordinary) if ordinary else size
    return floor(beyond)


def shift_for(size: Value, ordinary: float = ORDINARY_LEVEL) -> Value:
    """A finite whole number near a level, because subtracting one is exact."""
    return saturated(_whole_beyond(size, ordinary))


def _rounded_away(a: Value, b: Value) -> Value:
    """The factor, near 1, that exp(a + b) lacks because the sum is rounded."""
    return exp(clip(rounding_of_sum(a, b), -1, 1))


def times_exp(x: Scaled, more: Value) -> Scaled:
    """x * exp(more). What adding the scales rounds away, up to 1, goes into the mantissa."""
    if x.scale is None:
        return Scaled(x.mantissa, more, x.tame)
    return Scaled(x.mantissa_or_one() * _rounded_away(x.scale, more), x.scale + more, x.tame)


def multiply_out(x: Scaled, shift: Value | None = None) -> Value:
    """x / exp(shift) as an ordinary tensor."""
    scale = x.scale
    if shift:
        scale = scale - shift if scale else -shift
    if scale is None:
        return x.any_part
    if x.mantissa is None:
        return exp(scale)
    # An ordinary scale goes in whole, with the naive graph's bits, so that equal terms still
    # cancel. The rest goes in parts that span the mantissa's range, none of them 0 or infinite.
    near, count = clip(scale, -_SAFE_SCALE, _SAFE_SCALE), 2 if x.tame else 4
    part = without_zero(exp((scale - near) * (1 / count)))
    factors = [exp(near), *[part] * count]
    if not x.tame:  # a subnormal mantissa keeps its digits only if one step makes it normal
        factors[:2] = [without_zero(factors[0] * part)]
    product = keeping_its_guard(functools.reduce(operator.mul, factors, x.mantissa), scale)
    if x.scale and shift and not x.tame and uniform(x.mantissa) is None:
        # The shift holds the mantissa's size too, so scale - shift is large for the leading term.
        product = product * _rounded_away(x.scale, -shift)
    return product


def tamed(x: Scaled, ordinary: float = ORDINARY_LEVEL) -> Scaled:
    """Move the mantissa's size into the scale."""
    if x.mantissa is None:
        return x
    size = log(without_zero(abs(x.mantissa)))
    shift = _whole_beyond(size, ordinary)
    half = exp(shift * -0.5)
    return Scaled(x.mantissa * half * half, add_all(x.scale, shift), tame=True)


def without_idle_sign(x: Scaled, *, divided: bool) -> Value:
    """The mantissa, fit for a logarithm or a root.

    -1 * exp(-inf) is 0, as it is under a large mask. Nor has a quotient by 0 any sign.
    """
    mantissa, scale = x.mantissa_or_one(), x.scale
    if divided:
        # Only the scale's infinity is a quotient by 0: a large one may be of a negative number.
        pole = minimum(mantissa, -scale) if scale else mantissa
        mantissa = where(is_minus_infinity(pole), abs(mantissa), mantissa)
    # Elsewhere a negative one may change in size. A Where would take three times as long.
    return maximum(mantissa, minimum(-mantissa, -_MASK - scale)) if scale else mantissa


def logarithm(x: Scaled, *, signed: bool, divided: bool = False) -> Value:
    if x.mantissa is None:
        return x.any_part
    size = log(without_idle_sign(x, divided=divided) if signed else x.mantissa)
    return x.scale + size if x.scale else size


def without_rounding_of_one(size: Value) -> Value:
    """The logarithm of a mantissa, with 0 for what is only the rounding of its few steps."""
    noise = 8.5 * (format_of(size.dtype) or SINGLE).roundoff
    return where(abs(size) < noise, 0, size) if builder_of(size).has("Where") else size


def _combined(pick: _Binary, combine: _Binary, terms: Sequence[Scaled]) -> Scaled:
    """An infinite level stays in the scale, so that 0 / 0 and inf / inf are NaN."""
    scale = _whole_beyond(functools.reduce(pick, map(level, terms)), ORDINARY_LEVEL)
    parts = (multiply_out(term, saturated(scale)) for term in terms)
    tame = not any(term.stays_wild for term in terms)
    return Scaled(functools.reduce(combine, parts), scale, tame)


def add(terms: Sequence[Scaled]) -> Scaled:
    return _combined(maximum, operator.add, terms)


def with_error(x: Value, error: Value | float) -> Value:
    """Larger by that. What is all error becomes 0, as growing alike would not move its share."""
    return where((abs(x) > 0) & (abs(x) < error * 2), 0, x + error)


def with_noise(total: Scaled, terms: Sequence[Scaled], quiet: Scaled) -> Scaled:
    """A sum, moved by as much as the rounding of terms of these sizes can move it.

    It is `quiet` without the noise inside its terms, which must not take it from 0 and back.
    """
    shift = saturated(total.scale_or_zero())
    size = functools.reduce(operator.add, (abs(multiply_out(term, shift)) for term in terms))
    noise = saturated(size) * (_ROUNDINGS * (format_of(size.dtype) or SINGLE).roundoff)
    moved = with_error(total.mantissa_or_one(), noise)
    if quiet != total:
        moved = where(abs(quiet.mantissa_or_one()) + abs(moved) > 0, moved, noise)
    return Scaled(moved, total.scale, total.tame)


def extreme(op: str, terms: Sequence[Scaled]) -> Scaled:
    """Max or Min of nonnegative terms. The winner keeps its bits, so it can cancel itself."""
    pick = maximum if op == "Max" else minimum
    return _combined(pick, pick, terms)


def shifted(x: Scaled, axes: Axes, peak: str = "ReduceMax") -> tuple[Value, Value]:
    """The terms of a sum over the axes, safe to add, and the scale that they have lost."""
    size = builder_of(x.any_part).reduce(peak, level(x), axes)
    scale = _whole_beyond(size, ORDINARY_LEVEL if x.mantissa else 0)
    return multiply_out(x, saturated(scale)), scale


def shares(logits: Value, axes: Axes, *, exact: bool = False) -> tuple[Scaled, Value]:
    """A softmax, as a scaled value and as an ordinary tensor."""
    terms, scale = shifted(Scaled(None, logits), axes)
    whole, shift = builder_of(logits).reduce("ReduceSum", terms, axes), saturated(scale)
    if exact:
        return times_exp(Scaled(1 / whole, logits, tame=True), -shift), terms / whole
    return Scaled(1 / whole, logits - shift, tame=True), terms / whole


def without_overflow(mantissa: Value) -> Value:
    return keeping_its_guard(saturated(mantissa), mantissa)


def total(x: Scaled, axes: Axes, keep: bool | Reference, op: str = "ReduceSum") -> Scaled:
    builder = builder_of(x.any_part)
    terms, shift = shifted(x, axes, op if op == "ReduceMin" else "ReduceMax")
    mantissa = builder.reduce(op, terms, axes, keep, as_written=True)
    mantissa = without_overflow(mantissa) if op in SUMS and x.stays_wild else mantissa
    return Scaled(mantissa, builder.drop_axes(shift, axes, keep), not x.stays_wild)
