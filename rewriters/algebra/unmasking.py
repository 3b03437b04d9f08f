"""Carries masks apart from all else, so that they cancel before anything is rounded.

In float32, -1e9 + x is -1e9. So a term becomes exp(sum of masks) * rest, where the rest is a term
of ordinary exponents. A sum takes its largest mask outside, as it does its largest exponent.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from onnx_stable._analysis.idioms import as_log_of_increment, clip_limits
from onnx_stable._build.builder import (
    builder_of,
    clip,
    exp,
    floor,
    is_minus_infinity,
    log,
    maximum,
    minimum,
    saturated,
    where,
)
from onnx_stable._build.forms import exponents, scaled
from onnx_stable._build.forms.elementwise import rounding_of_sum, unfused
from onnx_stable._build.forms.exponents import UNIT
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.formats import largest
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, CASTING
from onnx_stable._graph.shapes import integers, keeps_dims, reduction_axes, shape_of, softmax_axes
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra import terms
from onnx_stable.rewriters.algebra.cancelling import with_its_part_whole
from onnx_stable.rewriters.algebra.limits import magnitude
from onnx_stable.rewriters.algebra.masking import LEAST_MASK, Origin, mask_in, mask_of
from onnx_stable.rewriters.algebra.moves import Across, move_of
from onnx_stable.rewriters.algebra.parts import as_power_of_cosh
from onnx_stable.rewriters.algebra.reading import filled, log_argument
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Exponent,
    Term,
    plain,
    power_of_e,
    times,
)
from onnx_stable.rewriters.spellings import scaling

if TYPE_CHECKING:
    from onnx_stable.rewriters.algebra.evaluation import Evaluator


class Unmasked(NamedTuple):
    rest: Term
    masks: Exponent = ()
    is_rounded: bool = False  # something was lost beside a mask, so it must not cancel
    hides_a_weight: bool = False  # an exponent of the rest holds one, which may be 0

    def times(self, other: Unmasked) -> Unmasked:
        return Unmasked(
            self.rest * other.rest,
            self.masks + other.masks,
            self.is_rounded or other.is_rounded,
            self.hides_a_weight or other.hides_a_weight,
        )

    def raised(self, power: float) -> Unmasked:
        return self._replace(rest=self.rest**power, masks=times(self.masks, power))

    @property
    def can_vanish(self) -> bool:
        return self.hides_a_weight or bool(self.rest.factors)

    def sides(self) -> list[list[Value]]:
        """The masks that are added, and those that are subtracted."""
        return [[mask * abs(w) for mask, w in self.masks if w * sign > 0] for sign in (1, -1)]

    def _sum(self) -> tuple[Value | None, Value | None]:
        """Of the masks; and its rounding, if that can be all that is left where they cancel."""
        sides = self.sides()
        above, below = (scaled.add_all(*side) for side in sides)
        whole = (above - below if below else above) if above else below and -below
        return whole, exponents.rounding_of_difference(*sides) if len(self.masks) > 2 else None

    def lost(self) -> Value | None:
        """What the total lacks: beside -1e9, -1e4 is off by 16, and -1e12 erases it."""
        whole, correction = self._sum()
        if whole and correction:
            return rounding_of_sum(whole, correction)
        return exponents.rounding_of_difference(*self.sides()) if len(self.masks) > 1 else None

    def total(self, evaluator: Evaluator, *, is_guarded: bool = True) -> Value:
        """Equal masks cancel exactly. Where others cancel, it is NaN, as the naive graph is."""
        sides, whole = self.sides(), scaled.add_all(*self._sum())
        fractions = {math.frexp(w)[0] for _, w in self.masks}  # each with its sign
        is_uneven = all(sides) and len(fractions) > 2
        if whole and is_guarded and len(self.masks) > 1 and (self.is_rounded or is_uneven):
            # Each apart: an inverted mask is positive, and cancels one on its own side.
            return exponents.unless_cancelled(whole, [*sides[0], *sides[1]], True, UNIT)
        return whole or evaluator.constant(0)

    def offset(self, evaluator: Evaluator) -> Value:
        """What the masks add to the logarithm."""
        return self.total(evaluator) * UNIT


@memoized
def unmasked(evaluator: Evaluator, term: Term) -> Unmasked:
    term = with_its_part_whole(term)
    parts = [Unmasked(Term(term.graph, term.coefficient))]
    parts += [_of_exponent(evaluator, value).raised(weight) for value, weight in term.exponent]
    parts += [_of_factor(evaluator, atom, power) for atom, power in term.factors]
    whole = functools.reduce(Unmasked.times, parts)
    # An exponent that cancels takes its shape with it, which a move or a sum still needs.
    kept = dict(whole.rest.exponent)
    cancelled = [x for each in parts for x, _ in each.rest.exponent if x not in kept]
    return whole._replace(rest=functools.reduce(filled, cancelled, whole.rest))


def _of_factor(evaluator: Evaluator, atom: Atom, power: float) -> Unmasked:
    parts = _of_atom(evaluator, atom)
    match atom, parts.masks:
        # A site that divides by a product has the model's own value behind it.
        case terms.Reduced("ReduceProd", inner, axes, keep), (counted, (others, _)) if power < 0:
            masks = _whole_mask(evaluator, unmasked(evaluator, inner))
            lesser = exponents.apart_by_size(masks, axes)[-1]
            others = exponents.unless_swallowed(others, lesser, axes, keep)
            parts = parts._replace(masks=(counted, (others, 1)))
    return parts.raised(power)


def unmasked_value(evaluator: Evaluator, value: Value) -> Value:
    """The value, in which masks cancel, computed again."""
    parts = _of_operands(evaluator, value)
    return evaluator.exponent(parts.rest) + parts.offset(evaluator)


def below_peak(evaluator: Evaluator, term: Term, axes: Axes, is_guarded: bool = True) -> Term:
    """The term, less its largest mask along the axes. If guarded, NaN where that cancels badly."""
    match term:
        case Term(factors=(), exponent=((Value(op="Add" | "Sub") as x, 1),)) if (
            mask_of(x).sums == 1
        ):
            # The common case has a short way: what the sum rounded away is added back.
            a, b = map(evaluator.lift, x.inputs)
            b = -b if x.op == "Sub" else b
            peak = saturated(evaluator.builder.reduce("ReduceMax", a + b, axes))
            return power_of_e(((a + b) - peak) + rounding_of_sum(a, b))
    parts = _from_peak(evaluator, term, axes, is_guarded)
    return parts.rest * power_of_e(parts.offset(evaluator))


def is_nan_if_all_masked(softmax: terms.Softmax) -> bool:
    return softmax.by_hand or mask_in(softmax.weights).is_logged


def _from_peak(evaluator: Evaluator, term: Term, axes: Axes, is_guarded: bool) -> Unmasked:
    parts = unmasked(evaluator, term)
    mask = _mask_where_present(evaluator, parts)
    peak = saturated(evaluator.builder.reduce("ReduceMax", mask, axes))
    gap = parts._replace(masks=((mask, 1), (peak, -1))).total(evaluator, is_guarded=is_guarded)
    # -1e9 less a peak of -1e4 is rounded, and may yet cancel.
    left = rounding_of_sum(mask, -peak)
    if lost := parts.lost():
        lesser = saturated(evaluator.builder.reduce("ReduceMax", gap + lost, axes))
        rough, gap = gap, (gap + lost) - lesser
        left += (saturated(rough) - saturated(gap)) + (lost - lesser)
    rest = parts.rest * power_of_e(clip(left * UNIT, -LEAST_MASK, LEAST_MASK))
    return parts._replace(rest=rest, masks=((gap, 1),))


def _split(evaluator: Evaluator, value: Value, *, is_rounded: bool) -> Unmasked:
    x = evaluator.lift_exponent(value)
    # Whole numbers have exact sums, so that unequal masks in the thousands cancel too.
    fraction = saturated(x) - floor(saturated(x))
    ordinary = where(abs(x) > LEAST_MASK, fraction, x)  # a NaN stays, as a mask may be dropped
    return Unmasked(power_of_e(ordinary), (((x - ordinary) * (1 / UNIT), 1),), is_rounded)


@memoized
def _of_exponent(evaluator: Evaluator, value: Value) -> Unmasked:
    """Of exp(value), with one exponent for the rest."""
    if mask_of(value) and _has_a_finer_fix(value):
        return _split(evaluator, value, is_rounded=True)
    return _of_operands(evaluator, value)


def _has_a_finer_fix(value: Value) -> bool:
    """One that keeps the digits of a logarithm near 0."""
    term = log_argument(value)
    return bool(as_log_of_increment(value) or (term and as_power_of_cosh(term)))


def _of_operands(evaluator: Evaluator, value: Value) -> Unmasked:
    mask = mask_of(value)
    if not mask:
        return Unmasked(power_of_e(value))
    if mask.origin is Origin.MIXED and not mask.is_logged:  # taking it out would double the layer
        return _split(evaluator, value, is_rounded=True)
    parts = None
    if mask.sums and (term := _exponential_of(value)):
        parts = unmasked(evaluator, term)
        parts = parts._replace(
            rest=power_of_e(_log_of_rest(evaluator, parts)), hides_a_weight=parts.can_vanish
        )
    elif mask.sums and value.op == "CumSum":
        parts = _of_prefix_sums(evaluator, value)
    elif mask.sums and value.op in ("Mul", "Div", "MatMul", "ReduceMean"):
        parts = _of_linear(evaluator, value)
    if parts and (mask.is_logged or (value.op in ("CumSum", "ReduceSum") and not parts.is_rounded)):
        return parts
    # What the model itself cancels, however badly, was finite and has to stay so.
    if parts and not parts.is_rounded:
        lost = parts.lost()
        rest = power_of_e(evaluator.exponent(parts.rest) + lost * UNIT) if lost else parts.rest
        return parts._replace(rest=rest, masks=((parts.total(evaluator, is_guarded=False), 1),))
    return _split(evaluator, value, is_rounded=mask.sums > 0)


def _log_of_rest(evaluator: Evaluator, parts: Unmasked) -> Value:
    """A negative number under a mask is 0, whose logarithm is not NaN."""
    size = evaluator.log(parts.rest)
    if parts.rest.is_nonnegative or not (sign := evaluator.scaled(parts.rest).mantissa):
        return size
    return where((sign < 0) & (parts.offset(evaluator) < -LEAST_MASK), -math.inf, size)


def _exponential_of(value: Value) -> Term | None:
    """exp(value), in terms of the exponentials of its operands."""
    op, graph, inputs = value.op, value.graph, value.inputs
    powers = [power_of_e(each) for each in inputs]
    if op in (*ADDITIONS, "Mean"):
        weight = 1 / len(inputs) if op == "Mean" else 1.0
        return (
            powers[0] / powers[1] if op == "Sub" else math.prod(powers, start=Term(graph)) ** weight
        )
    factor, source = scaling(value)
    if factor and op in CASTING | {"Neg", "Mul", "Div"}:
        return power_of_e(source) ** factor
    if op == "Where":
        return terms.Choice.term(graph, inputs[0], (powers[1], powers[2]))
    if op in ("Max", "Min"):
        return terms.Extreme.term(graph, op, tuple(powers))
    if op == "Clip":
        constant = functools.partial(builder_of(value).constant, dtype=value.dtype)
        low, high = (
            power_of_e(x if isinstance(x, Value) else constant(x)) for x in clip_limits(value)
        )
        raised = terms.Extreme.term(graph, "Max", (powers[0], low))
        return terms.Extreme.term(graph, "Min", (raised, high))
    if op == "LogSoftmax":
        return terms.Softmax.term(graph, powers[0], softmax_axes(value), False)
    if op in _REDUCTIONS:
        settings = reduction_axes(value), keeps_dims(value)
        return terms.Reduced.term(graph, _REDUCTIONS[op], powers[0], *settings)
    if (found := move_of(value)) and not isinstance(found[0], Across):
        moved = tuple(power_of_e(each) if each else Term(graph) for each in found[1])
        return terms.Moved.term(graph, found[0], moved)
    term = log_argument(value)
    return term and filled(term, value)


_REDUCTIONS = {
    "ReduceLogSumExp": "ReduceSum",
    "ReduceMax": "ReduceMax",
    "ReduceMin": "ReduceMin",
    "ReduceSum": "ReduceProd",
}


def _of_linear(evaluator: Evaluator, value: Value) -> Unmasked:
    """A temperature, a weight or a mean is applied to the mask and to the rest alike."""
    is_product = value.op in ("Mul", "Div", "MatMul")
    x = max(value.inputs[: 1 if value.op == "Div" else 2], key=lambda each: mask_of(each).sums)
    parts = _of_exponent(evaluator, x)
    rest = evaluator.exponent(parts.rest)

    def applied(part: Value, held: Callable[[Value], Value] = lambda factor: factor) -> Value:
        others = [held(evaluator.lift(each)) if is_product else each for each in value.inputs]
        others[value.inputs.index(x)] = part
        return evaluator.builder.repeat(value, others)

    # Where there is no mask, an infinite weight would make NaN of it.
    mask = applied(evaluator.builder.spread(parts.total(evaluator), rest), saturated)
    is_rounded = parts.is_rounded or value.op == "ReduceMean"
    return Unmasked(power_of_e(applied(rest)), ((mask, 1),), is_rounded, parts.can_vanish)


def _of_prefix_sums(evaluator: Evaluator, value: Value) -> Unmasked:
    x, axis = value.inputs
    parts, listed = _of_exponent(evaluator, x), integers(axis)

    def summed(part: Value) -> Value:
        return evaluator.builder.repeat(value, [part, axis])

    axes = Axes.of(listed, shape_of(x)) if listed else Axes()
    peak, count, others = _totals(evaluator, parts, axes, summed)
    rest = power_of_e(summed(evaluator.exponent(parts.rest)))
    return Unmasked(rest, ((count * peak, 1), (others, 1)), parts.is_rounded, parts.can_vanish)


def _totals(
    evaluator: Evaluator, parts: Unmasked, axes: Axes, summed: Callable[[Value], Value]
) -> tuple[Value, Value, Value]:
    """The size of the largest mask along the axes, its count, and the sum of the others."""
    peak, units, others = exponents.apart_by_size(_whole_mask(evaluator, parts), axes)
    lost = parts.lost()
    return peak, summed(units), summed(others + lost if lost else others)


def _whole_mask(evaluator: Evaluator, parts: Unmasked) -> Value:
    return _in_shape_of(evaluator, parts, parts.total(evaluator))


def _in_shape_of(evaluator: Evaluator, parts: Unmasked, mask: Value) -> Value:
    rest = evaluator.scaled(parts.rest)
    return functools.reduce(
        evaluator.builder.spread, filter(None, (rest.scale, rest.mantissa)), mask
    )


def _mask_where_present(evaluator: Evaluator, parts: Unmasked) -> Value:
    """A term with a weight of 0 must not decide which mask is the largest."""
    if not parts.can_vanish:
        return _whole_mask(evaluator, parts)
    is_absent = is_minus_infinity(scaled.level(evaluator.scaled(parts.rest)))
    return where(is_absent, -math.inf, parts.total(evaluator))


def _by_size(evaluator: Evaluator, operands: Sequence[Unmasked]) -> list[list[Value]]:
    """The total of each one's masks, and then what each total lacks, if any can."""
    totals, losses = [x.total(evaluator) for x in operands], [x.lost() for x in operands]
    return [totals, [x or evaluator.constant(0) for x in losses]] if any(losses) else [totals]


def _lowered(
    evaluator: Evaluator, operands: Sequence[Unmasked], op: str, axes: Axes | None = None
) -> tuple[list[Value], tuple[Term, ...]]:
    """The Max or Min of their masks, with what that lacks; and each operand without those."""

    def extreme(masks: Sequence[Value]) -> Value:
        if axes is not None:
            return evaluator.builder.reduce(f"Reduce{op}", masks[0], axes)
        return functools.reduce(maximum if op == "Max" else minimum, masks)

    gaps = [_mask_where_present(evaluator, each) for each in operands]
    peaks = [extreme(gaps)]
    gaps = [gap - saturated(peaks[0]) for gap in gaps]
    if any(losses := [each.lost() for each in operands]):
        gaps = [gap + lost if lost else gap for gap, lost in zip(gaps, losses, strict=True)]
        peaks.append(saturated(extreme(gaps)))
        gaps = [gap - peaks[1] for gap in gaps]
    gaps = [gap * UNIT for gap in gaps]
    if op == "Min":  # or a rest of 0 would meet infinity
        gaps = [minimum(gap, largest(gap.dtype)) for gap in gaps]
    return peaks, tuple(x.rest * power_of_e(gap) for x, gap in zip(operands, gaps, strict=True))


@memoized
def _of_atom(evaluator: Evaluator, atom: Atom) -> Unmasked:
    graph, builder = atom.graph, evaluator.builder
    if terms.is_carried(atom.as_term()):
        return _of_rounded(evaluator, atom)
    if not mask_in(atom.as_term()):
        return Unmasked(atom.as_term())
    operands = [unmasked(evaluator, term) for term in atom.operands]
    first, rests = operands[0], tuple(each.rest for each in operands)
    is_rounded = any(each.is_rounded for each in operands)

    def result(kind: type[Atom], masks: Iterable[Value], *fields: object) -> Unmasked:
        return Unmasked(kind.term(graph, *fields), tuple((x, 1) for x in masks), is_rounded)

    match atom:
        case terms.Group() | terms.Magnitude():
            return first._replace(rest=type(atom).term(graph, first.rest))
        case terms.Choice(condition):
            masks = [where(condition, *each) for each in _by_size(evaluator, operands)]
            return result(terms.Choice, masks, condition, rests)
        case terms.Moved(move) if not move.depends_on_order:
            in_shape = functools.partial(_in_shape_of, evaluator)
            masks = [
                move.apply([*map(in_shape, operands, x)]) for x in _by_size(evaluator, operands)
            ]
            return result(terms.Moved, masks, move, rests)
        case terms.Sum():
            return result(terms.Sum, *_lowered(evaluator, operands, "Max"))
        case terms.Difference(a, b) if not _needs_digits_near_one(a, b):
            masks, both = _lowered(evaluator, operands, "Max")
            return result(terms.Difference, masks, *both)
        case terms.Extreme(op):
            masks, lowered = _lowered(evaluator, operands, op)
            return result(terms.Extreme, masks, op, lowered)
        case terms.Reduced("ReduceProd", _, axes, keep):
            summed = functools.partial(builder.reduce, "ReduceSum", axes=axes, keep=keep)
            peak, count, others = _totals(evaluator, first, axes, summed)
            masks = [count * builder.drop_axes(peak, axes, keep), others]
            return result(terms.Reduced, masks, atom.op, first.rest, axes, keep)
        case terms.Reduced(op, _, axes, keep):
            masks, (inner,) = _lowered(
                evaluator, operands, "Min" if op == "ReduceMin" else "Max", axes
            )
            masks = [builder.drop_axes(each, axes, keep) for each in masks]
            return result(terms.Reduced, masks, op, inner, axes, keep)
        case terms.Softmax(weights, axes) if axes.onward_from is None:
            parts = _from_peak(evaluator, weights, axes, is_nan_if_all_masked(atom))
            ordinary = evaluator.exponent(parts.rest)
            logits = ordinary + parts.offset(evaluator)
            peak = saturated(builder.reduce("ReduceMax", logits, axes))
            total = builder.reduce("ReduceSum", exp(logits - peak), axes)
            if evaluator.has_exact_scales:  # shifted first, or a power would round the logits
                small = rounding_of_sum(ordinary, -peak) - log(total)
                return parts._replace(rest=power_of_e(ordinary - peak) * power_of_e(small))
            return parts._replace(rest=power_of_e((ordinary - peak) - log(total)))
        case terms.Logistic() | terms.Softplus():  # far below 0 it is its odds
            x = unfused(evaluator.exponent(first.rest) + first.offset(evaluator))
            is_far, near = x < -LEAST_MASK, type(atom).term(graph, power_of_e(x))
            masks = [where(is_far, mask, 0) for (mask,) in _by_size(evaluator, operands)]
            return result(terms.Choice, masks, is_far, (first.rest, near))
    return _of_rounded(evaluator, atom)


def _needs_digits_near_one(a: Term, b: Term) -> bool:
    """In 1 - exp(log(p)), only the logarithm's own form keeps them."""
    return (a.is_constant or b.is_constant) and mask_in(a * b).is_logged


def _of_rounded(evaluator: Evaluator, atom: Atom) -> Unmasked:
    whole = evaluator.scaled(atom.as_term())
    parts = _split(evaluator, whole.scale_or_zero(), is_rounded=True)
    mantissa = plain(whole.mantissa_or_one())
    if terms.is_nonnegative(atom):  # which a named logarithm has to know
        mantissa = magnitude(mantissa)
    return parts._replace(rest=parts.rest * mantissa)
