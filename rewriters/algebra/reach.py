"""How far a term can stray from the range of its type. This decides which sites are worth fixing.

It also chooses among forms, and which of them get a guard against huge scales that cancel. So an
estimate must err towards a wider range.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from onnx_stable._analysis.facts import ASSUMED_LENGTH, Facts, facts, length_along
from onnx_stable._analysis.idioms import peak_axes, shared_maximum
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.formats import SINGLE, format_of
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.shapes import reduction_axes, shape_of, softmax_axes
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.moves import Ranked
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Carried,
    Cumulative,
    Difference,
    Extreme,
    Far,
    Hyperbolic,
    Logistic,
    LogisticGap,
    Magnitude,
    MatMul,
    Moved,
    Normal,
    NormalGap,
    NormalRatio,
    Plain,
    Reduced,
    Softmax,
    SoftmaxRest,
    Softplus,
    Sum,
    Term,
    is_nonnegative,
)

_ORDINARY = Facts(0, 0)


class Degree(enum.IntEnum):
    NO = 0
    # An activation that merely has an exponential in its past, as after attention, a gate or a
    # coupling layer. Dividing by it is everyday work, so only a Log makes it a site.
    UNDER_LOG = 1
    BADLY = 2


@dataclass(frozen=True)
class Reach:
    large: Degree = Degree.NO
    small: Degree = Degree.NO
    inverted: bool = False  # it divides by a probability or by a sum of exponentials
    # The logarithm of its size and of any partial product's, with plain tensors counted as 1.
    level: Facts = _ORDINARY

    @property
    def worst(self) -> Degree:
        return max(self.large, self.small)

    def reciprocal(self) -> Reach:
        return Reach(self.small, self.large, self.inverted, self.level.scaled(-1))

    def softened(self) -> Reach:
        return Reach(min(self.large, Degree.UNDER_LOG), min(self.small, Degree.UNDER_LOG))

    def stored_as(self, dtype: int) -> Reach:
        """Parts that each fit the type may have a product or a sum that does not."""
        (low, high), limit = self.level, safe_exponent(dtype)
        large = Degree.BADLY if limit < high < math.inf else self.large
        small = Degree.BADLY if -math.inf < low < -limit else self.small
        return Reach(large, small, self.inverted, self.level)


def safe_exponent(dtype: int) -> float:
    """exp stays a normal number for arguments up to this size."""
    return -math.log((format_of(dtype) or SINGLE).smallest_normal)


def _either(reaches: Iterable[Reach]) -> Reach:
    reaches = [Reach(), *reaches]
    lows, highs = zip(*(each.level for each in reaches), strict=True)
    return Reach(
        max(each.large for each in reaches),
        max(each.small for each in reaches),
        any(each.inverted for each in reaches),
        Facts(min(lows), max(highs)),
    )


def _product(reaches: Sequence[Reach]) -> Reach:
    low = sum(min(each.level.low, 0) for each in reaches)
    high = sum(max(each.level.high, 0) for each in reaches)
    return replace(_either(reaches), level=Facts(low, high))


def _summed(terms: Reach, count: int | None) -> Reach:
    # Probabilities count as ordinary tensors do, or worst cases would compound down a deep model.
    if terms.level.high <= 0 and (count or 0) <= ASSUMED_LENGTH:
        return terms
    return replace(terms, level=terms.level.plus(Facts(0, math.log(count or ASSUMED_LENGTH))))


@memoized
def reach(term: Term) -> Reach:
    parts = []
    for value, weight in term.exponent:
        level, limit = facts(value).scaled(weight), safe_exponent(value.dtype)
        large, small = Degree(2 * (level.high > limit)), Degree(2 * (level.low < -limit))
        parts.append(Reach(large, small, level=level))
    for atom, power in term.factors:
        own = _of_atom(atom)
        if power < 0:
            own = replace(own.reciprocal(), inverted=own.worst is Degree.BADLY)
        parts.append(replace(own, level=own.level.scaled(abs(power))))
    whole = _product(parts)
    is_norm = any(
        power > 0 and power % 2 == 0 and not is_nonnegative(atom) for atom, power in term.factors
    )
    is_norm &= all(power % 2 == 0 for atom, power in term.factors if atom.is_exponential)
    return whole.softened() if is_norm and not whole.large else whole


@memoized
def _of_atom(atom: Atom) -> Reach:
    if isinstance(atom, Plain | Hyperbolic):
        return Reach()
    if isinstance(atom, Far):
        return _of_far(atom.value)
    if isinstance(atom, Carried):
        return Reach(Degree.BADLY, Degree.BADLY, level=Facts())
    if isinstance(atom, NormalRatio):
        return Reach(large=Degree.BADLY, level=Facts(0, math.inf))
    if isinstance(atom, Logistic | Normal) and _is_at_least_one(atom.operands[0]):
        return Reach(level=Facts(-math.log(2), 0))
    if isinstance(
        atom, Logistic | LogisticGap | Normal | NormalGap | Softmax | SoftmaxRest | Softplus
    ):
        return Reach(small=Degree.BADLY, level=Facts(-math.inf, 0))
    reaches = [reach(term) for term in atom.operands]
    whole = _either(reaches)
    match atom:
        case Difference():
            return replace(whole, small=Degree.BADLY)
        case Sum(terms):
            whole = _summed(_at_least(whole, reaches), len(terms))
            whole = _at_least(whole, [Reach()]) if _share_a_maximum(terms) else whole
            return whole.softened() if _is_affine(terms) and not whole.inverted else whole
        case Extreme("Max", _):
            return _at_least(whole, reaches)
        case Extreme("Min", _):
            return _at_least(whole.reciprocal(), [r.reciprocal() for r in reaches]).reciprocal()
        case Reduced("ReduceProd", inner, axes, _):
            count = length_along(inner.shape, axes) or ASSUMED_LENGTH
            return replace(whole, level=whole.level.scaled(count))
        case Reduced(op, inner, axes, _) if op != "ReduceMin":
            if op != "ReduceMax" and math.isfinite(whole.level.high):
                whole = _summed(whole, length_along(inner.shape, axes))
            return _at_least(whole, [Reach()]) if peaks_along(inner, axes) else whole
        case Cumulative(inner, axis):
            return _summed(whole, length_along(inner.shape, Axes((axis,))))
        case MatMul(left, right) if not (left.is_exponential and right.is_exponential):
            is_ratio = reach(left).inverted and not left.is_nonnegative
            return whole if whole.large and (is_ratio or not whole.inverted) else whole.softened()
        case MatMul(left, _):
            return _summed(_product(reaches), length_along(left.shape, Axes((-1,))))
        case Magnitude() if not whole.large:
            return whole.softened()
    return whole


def is_vast(term: Term) -> bool:
    """Can it both overflow and underflow?"""
    return min(reach(term).large, reach(term).small) is Degree.BADLY


def _of_far(value: Value) -> Reach:
    """Powers are everyday arithmetic, so only a Log makes one a site."""
    base, count = value.inputs[0], Facts(1, math.inf)
    if value.op == "Pow":
        count = facts(value.inputs[1])
    elif value.op == "ReduceProd":
        count = Facts(1, length_along(shape_of(base), reduction_axes(value)) or math.inf)
    sizes = Facts() if value.op == "Det" else facts(base)
    level = sizes.magnitude().rising(lambda x: math.log(x) if x else -math.inf).times(count)
    degree, limit = Degree(1 + (value.op != "Pow")), safe_exponent(value.dtype)
    large, small = (degree if end > limit else Degree.NO for end in (level.high, -level.low))
    return Reach(large, small, level=level)


def _is_at_least_one(power: Term) -> bool:
    return all(facts(value).scaled(weight).is_nonnegative for value, weight in power.exponent)


def _at_least(whole: Reach, floors: Sequence[Reach]) -> Reach:
    """It is no smaller than any of these."""
    low = max(each.level.low for each in floors)
    small = min(each.small for each in floors)
    return replace(whole, small=small, level=Facts(low, whole.level.high))


def _is_affine(terms: tuple[Term, ...]) -> bool:
    """x * exp(s) + t"""
    return any(not term.is_exponential and not term.is_constant for term in terms) and any(
        term.is_exponential and not term.unit.is_nonnegative for term in terms
    )


@memoized
def is_activation(term: Term) -> bool:
    """Is a weighted quotient added to a plain tensor in it, as in a residual stream?"""
    return any(
        (isinstance(atom, Sum) and _is_affine(atom.terms) and _of_atom(atom).inverted)
        or any(map(is_activation, atom.operands))
        for atom, _ in term.factors
    )


def peaks_along(term: Term, axes: Axes) -> bool:
    """Is some element along the axes sure to be of ordinary size?"""
    atom = term.sole
    peak = None
    if isinstance(atom, Moved) and isinstance(atom.move, Ranked):
        ranked = atom.move.output
        along = Axes.of((ranked.attribute("axis", -1),), shape_of(ranked))
        is_top = ranked.attribute("largest", 1) and along == axes
        return bool(is_top) and peaks_along(atom.terms[0], axes)
    if isinstance(atom, Softmax):
        peak = atom.axes
    elif not term.factors and len(term.exponent) == 1 and term.exponent[0][1] > 0:
        value = term.exponent[0][0]
        peak = softmax_axes(value) if value.op == "LogSoftmax" else peak_axes(value)
    if peak and peak.listed and axes.listed:
        return set(peak.listed) <= set(axes.listed)
    return peak == axes


def _share_a_maximum(terms: tuple[Term, ...]) -> bool:
    maxima = {_maximum_subtracted(term) for term in terms}
    return len(maxima) == 1 and None not in maxima


def _maximum_subtracted(term: Term) -> Value | None:
    if isinstance(term.sole, Reduced):
        term = term.sole.inner
    return next(filter(None, (shared_maximum(value) for value, _ in term.exponent)), None)
