"""Any term as a signed scaled value. The named forms are shortcuts; this always works."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from onnx_stable._analysis.facts import scanned
from onnx_stable._build.builder import (
    builder_of,
    clip,
    exp,
    is_number,
    maximum,
    minimum,
    saturated,
    where,
)
from onnx_stable._build.forms import (
    elementwise,
    exponents,
    gaussian,
    products,
    running,
    scaled,
    wide,
)
from onnx_stable._build.forms.scaled import ORDINARY_LEVEL, Scaled, add_all
from onnx_stable._build.twins import state_twin
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT64
from onnx_stable._graph.formats import smallest_normal
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.ports import state_sources
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.cancelling import (
    ORDINARY_CONSTANT,
    cancels_along_an_axis,
    cancels_rounded_scales,
    divides,
    subtracts,
    with_its_part_whole,
)
from onnx_stable.rewriters.algebra.limits import magnitude
from onnx_stable.rewriters.algebra.masking import cancels_a_mask, mask_in, may_cancel_in
from onnx_stable.rewriters.algebra.parts import summands
from onnx_stable.rewriters.algebra.reach import is_vast
from onnx_stable.rewriters.algebra.reading import raised_probability
from onnx_stable.rewriters.algebra.saturation import with_ones_apart
from onnx_stable.rewriters.algebra.slopes import (
    shortfall_of,
    slope_of,
    slope_over_increment,
    width_of,
)
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Carried,
    Choice,
    Cumulative,
    Difference,
    Extent,
    Extreme,
    Far,
    Group,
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
    Softplus,
    Sum,
    Term,
    is_nonnegative,
    power_of_e,
)
from onnx_stable.rewriters.algebra.unmasking import unmasked

if TYPE_CHECKING:
    from onnx_stable.rewriters.algebra.evaluation import Evaluator

_MOST_TAME_FACTORS, _MOST_RAISED = 3, 8


@memoized
def scaled_term(evaluator: Evaluator, term: Term, normalised: Axes | None = None) -> Scaled:
    """If it is to be `normalised`, it may be off by a factor that is constant along those axes."""
    term, sizes = split_extent(term)
    if cancels_a_mask(term):
        apart = unmasked(evaluator, term)
        rest, masks = scaled_term(evaluator, apart.rest), apart.offset(evaluator)
        if evaluator.has_exact_scales:  # an exponent in the thousands counts as a mask too
            whole = scaled.times_exp(rest, masks)
        else:
            whole = replace(rest, scale=rest.scale_or_zero() + masks)
        return replace(whole, scale=expanded(whole.scale_or_zero(), sizes))
    term = with_its_part_whole(term)
    coefficient, offset = term.coefficient, 0
    if coefficient and abs(math.log(abs(coefficient))) > ORDINARY_CONSTANT:
        offset = round(math.log(abs(coefficient)))
        coefficient = coefficient * math.exp(-offset / 2) * math.exp(-offset / 2)
    parts = [(atom, power, _scaled_factor(evaluator, atom, power)) for atom, power in term.factors]
    parts.sort(key=lambda part: isinstance(part[0], Logistic | Softmax))
    count = sum(abs(power) for _, power, part in parts if part.mantissa)
    # Large scales first: they may cancel exactly, and small ones would not survive beside them.
    scales = [evaluator.exponent(term) if term.exponent else None]
    scales += [part.scale * power for _, power, part in parts if part.scale]
    has_two_scales = len(term.exponent) + len(scales) > 2
    wholes = [evaluator.constant(offset)] if offset else []
    above: list[Value] = []
    below: list[Value] = []
    tame, is_wild = count <= 1 and abs(coefficient) == 1, False
    for atom, power, part in parts:
        if part.mantissa is None:
            continue
        mantissa = part.mantissa
        if power % 1 and not is_nonnegative(atom):
            mantissa = scaled.without_idle_sign(part, divided=divides(atom.as_term()))
        # Exact scales put their rounding into the mantissa, which needs room for that.
        is_alone = count == power == abs(coefficient) == 1 and not (
            evaluator.has_exact_scales and has_two_scales
        )
        if count > _MOST_TAME_FACTORS or not (part.tame or is_alone):
            ordinary = 0 if count > _MOST_TAME_FACTORS else ORDINARY_LEVEL
            sized = scaled.tamed(Scaled(mantissa, None), ordinary)
            mantissa = sized.any_part
            wholes.append(sized.scale_or_zero() * power)
        elif not part.tame:
            tame, is_wild = False, not (part.is_tamed_by_a_sum and term.sole)
        raised = mantissa ** abs(power)
        has_signed_zero = power < 0 and power % 1 and not is_nonnegative(atom)  # Sqrt keeps a -0
        (above if power > 0 else below).append(abs(raised) if has_signed_zero else raised)
    if coefficient != 1 or (below and not above) or not any([*above, *scales, *wholes]):
        above.append(evaluator.constant(coefficient))
    product = functools.reduce(operator.mul, above) if above else None
    if product:
        product = functools.reduce(operator.truediv, below, product)
    of_mantissas = add_all(*wholes)
    addends = [*evaluator.addends(term), *filter(None, scales[1:])]
    steps = addends if evaluator.has_exact_scales else [*filter(None, scales)]
    if normalised and len(addends) + bool(of_mantissas) > 1:
        addends += [of_mantissas] if of_mantissas else []
        result = Scaled(product, exponents.sum_below_peak(addends, normalised, product), tame)
    elif of_mantissas or evaluator.has_exact_scales:
        # The other scales may cancel this one, so their rounding would be all that is left.
        start = Scaled(product, None, tame)
        result = functools.reduce(scaled.times_exp, filter(None, [*steps, of_mantissas]), start)
    else:
        result = Scaled(product, add_all(*scales), tame)
    if scale := result.scale:
        if not normalised and len(steps) > 1 and cancels_rounded_scales(term):
            scale = exponents.unless_cancelled(scale, steps)
        return Scaled(result.mantissa, expanded(scale, sizes), tame, not is_wild)
    return Scaled(expanded(result.any_part, sizes), None, tame)


def split_extent(term: Term) -> tuple[Term, list[Value]]:
    extents = [atom for atom, _ in term.factors if isinstance(atom, Extent)]
    return term.without(*extents), [size for extent in extents for size in extent.sizes]


def expanded(value: Value, sizes: Sequence[Value]) -> Value:
    for size in sizes:
        value = builder_of(value).op("Expand", value, size)
    return value


def _scaled_factor(evaluator: Evaluator, atom: Atom, power: float) -> Scaled:
    # The logarithm of a vast mantissa is rounded, and the power would multiply that.
    arms = [each.sole for each in atom.terms] if isinstance(atom, Choice) else [atom]
    is_large = any(isinstance(each, Plain | Softplus) for each in arms)
    most = _MOST_RAISED if is_large else _MOST_TAME_FACTORS
    if abs(power) > most and is_nonnegative(atom):
        return Scaled(None, evaluator.log(atom.as_term()))
    whole = _scaled_atom(evaluator, atom)
    if evaluator.is_noisy and cancels_along_an_axis(atom):
        sizes = _scaled_atom(evaluator, atom.with_operands(magnitude))
        return _with_noise(evaluator, atom, whole, [sizes])
    return whole


def _with_noise(evaluator: Evaluator, atom: Atom, total: Scaled, terms: list[Scaled]) -> Scaled:
    return scaled.with_noise(total, terms, _scaled_atom(replace(evaluator, is_noisy=False), atom))


@memoized
def _scaled_atom(evaluator: Evaluator, atom: Atom) -> Scaled:
    builder = builder_of(atom)
    parts = functools.partial(scaled_term, evaluator)
    match atom:
        case Plain(value):
            return scaled.of_mask(value, evaluator.dtype) or Scaled(evaluator.factor(value), None)
        case Far(value) if base := raised_probability(atom):
            power, size = evaluator.lift(value.inputs[1]), evaluator.log(base)
            is_one = minimum(abs(power), abs(size)) < smallest_normal(size.dtype)  # even 0 ^ 0
            return Scaled(None, where(is_one, 0, power * size))
        case Far(value):
            return wide.scaled_result(value, evaluator.factor(value.inputs[0]))
        case Carried():
            return _carried(evaluator, atom)
        case Normal(growth) | NormalRatio(growth):
            is_ratio = isinstance(atom, NormalRatio)
            return gaussian.scaled_tail(evaluator.exponent(growth**-1), lifted=is_ratio)
        case NormalGap(first, second) | LogisticGap(first, second):
            form = gaussian.scaled_gap if isinstance(atom, NormalGap) else _logistic_gap
            ends = evaluator.exponent(first), evaluator.exponent(second)
            gap = form(*ends, width_of(evaluator, first, second))
            # Where the two ends meet, the scale is that of the density.
            height = 1 / math.sqrt(math.pi) if isinstance(atom, NormalGap) else 1
            slope = slope_over_increment(evaluator, atom, power_of_e(gap.scale_or_zero()) * height)
            return _chosen(slope.applies, parts(slope.term), gap) if slope else gap
        case Hyperbolic(growth):
            return Scaled(elementwise.tanh_with_small(evaluator.exponent(growth)), None)
        case Logistic(odds):
            x = evaluator.exponent(odds)
            return Scaled(1 / (1 + exp(-abs(x))), minimum(x, 0), tame=True)
        case Softmax(_, axes, _) if axes.onward_from is None:
            return scaled.shares(evaluator.logits(atom), axes, exact=evaluator.has_exact_scales)[0]
        case Softplus(odds):
            return _softplus(evaluator.exponent(odds))
        case Sum() if evaluator.falls_back and subtracts(atom):
            addends = [*map(parts, with_ones_apart(evaluator, summands(atom.as_term())))]
            total = scaled.add(addends)
            return _with_noise(evaluator, atom, total, addends) if evaluator.is_noisy else total
        case Sum(terms):
            return scaled.add([parts(term) for term in terms])
        case Difference(first, second):
            a, b = map(evaluator.log_near_zero, (first, second))
            gap = _exponential_gap(a, b, width_of(evaluator, first, second))
            slope = slope_of(evaluator, atom) or shortfall_of(evaluator, atom)
            return _chosen(slope.applies, parts(slope.term), gap) if slope else gap
        case Extreme(op, terms):
            return scaled.extreme(op, [parts(term) for term in terms])
        case Reduced("ReduceMax" | "ReduceMin", Term(coefficient=1, factors=(), exponent=(_,))):
            pass  # its logarithm is exact
        case Reduced(op, inner, axes, keep) if op != "ReduceProd":
            total = scaled.total(parts(inner), axes, keep, op)
            if not evaluator.falls_back:
                return total
            mantissa = evaluator.unless_skipped(total.any_part, atom, scaled.level(parts(inner)))
            return replace(total, mantissa=mantissa)
        case Reduced("ReduceProd", inner, axes, keep) if not inner.is_nonnegative:
            factors = parts(inner)
            sign = builder.op("Sign", _spread(factors)[0])
            size = exponents.sum_along(scaled.level(factors), axes, keep, is_vast=is_vast(inner))
            return Scaled(builder.reduce("ReduceProd", sign, axes, keep), size, tame=True)
        case Reduced("ReduceProd", inner, axes, keep) if evaluator.has_exact_scales:
            mantissa, scale = _spread(parts(inner))
            whole = scaled.shift_for(scale, 0)  # whose sum is exact
            rest = scaled.level(Scaled(parts(inner).mantissa and mantissa, scale - whole))
            large = exponents.sum_along(whole, axes, keep, is_vast=is_vast(inner))
            small = builder.reduce("ReduceSum", rest, axes, keep)
            return scaled.times_exp(Scaled(None, large, tame=True), small)
        case Cumulative(inner, axis, exclusive, reverse):
            steps = parts(inner)
            sums = running.cumulative_sum(steps, axis, exclusive=exclusive, reverse=reverse)
            # A huge scale has no room for the size of a weight, which then stays in the mantissa.
            return replace(sums, tame=sums.tame and (steps.tame or not steps.mantissa))
        case MatMul(left, right) if rows := averaging_softmax(atom):
            given = [evaluator.logits(rows), evaluator.value(left), evaluator.value(right)]
            return products.expectation(parts(left), *given)
        case MatMul(left, right):
            pair = parts(left), parts(right)
            result = products.matmul(*pair, signed=not has_no_negatives(atom))
            if not may_cancel_in(atom):
                return result
            return products.unless_cancelled(result, *pair, mask_in(atom.as_term()).is_likely)
        case Moved(move, terms) if not move.depends_on_order:
            operands = [parts(term) for term in terms]
            mantissas, scales = zip(*map(_spread, operands), strict=True)
            return _assembled(operands, move.apply(mantissas), move.apply(scales))
        case Choice(condition, (a, b)):
            return _chosen(condition, parts(a), parts(b))
        case Magnitude(inner):
            signed = parts(inner)
            return Scaled(signed.mantissa and abs(signed.mantissa), signed.scale, signed.tame)
        case Group(inner):
            return parts(inner)
    return Scaled(None, evaluator.log(atom.as_term()))


def averaging_softmax(product: MatMul) -> Softmax | None:
    """For softmax(x) @ w, with the softmax along the rows and no exponential in w."""
    left, atom = product.left, product.left.sole
    if product.right.is_exponential or left.coefficient != 1 or not isinstance(atom, Softmax):
        return None
    return atom if atom.axes == Axes.of((-1,), left.shape) else None


def _carried(evaluator: Evaluator, atom: Carried) -> Scaled:
    """It goes round as a logarithm or, if it has a sign, as a mantissa and a scale."""

    def parts_of(source: Value) -> tuple[Value, ...]:
        if is_nonnegative(atom):
            return (evaluator.log(atom.read(source)),)
        return _spread(scaled.tamed(scaled_term(evaluator, atom.read(source))))

    def twin(part: str, position: int) -> Value:
        @functools.cache
        def payloads() -> list[Value]:
            return [parts_of(source)[position] for _, source in state_sources(atom.value)]

        return state_twin(atom.value, part, evaluator.dtype, payloads)

    mantissa = None if is_nonnegative(atom) else twin("mantissa", 0)
    return Scaled(mantissa, twin("scale", -1), tame=True)


def has_no_negatives(product: MatMul) -> bool:
    """This is where weights are read: an exporter folds exp(W) into a constant."""

    def holds(term: Term) -> bool:
        if term.is_nonnegative:
            return True
        atom = term.sole if term.coefficient > 0 else None
        if isinstance(atom, Moved) and len(atom.terms) == 1 and not atom.is_exponential:
            return holds(atom.terms[0])
        return isinstance(atom, Plain) and scanned(atom.value).is_nonnegative

    return holds(product.left) and holds(product.right)


def _spread(x: Scaled) -> tuple[Value, Value]:
    """Mantissa and scale, each in the shape of the whole."""
    builder, mantissa, scale = builder_of(x.any_part), x.mantissa_or_one(), x.scale_or_zero()
    return builder.spread(mantissa, scale), builder.spread(scale, mantissa)


def _assembled(operands: Sequence[Scaled], mantissa: Value, scale: Value) -> Scaled:
    return Scaled(
        mantissa if any(each.mantissa for each in operands) else None,
        scale if any(each.scale for each in operands) else None,
        tame=all(each.tame or not each.mantissa for each in operands),
    )


def _chosen(condition: Value, a: Scaled, b: Scaled) -> Scaled:
    mantissa = where(condition, a.mantissa_or_one(), b.mantissa_or_one())
    return _assembled([a, b], mantissa, where(condition, a.scale_or_zero(), b.scale_or_zero()))


def _softplus(x: Value) -> Scaled:
    """Below the edge it is exp(x) (1 - exp(x) / 2). Above, it fits even float16.

    The scale is x itself, as a mask would swallow anything that is added to it.
    """
    edge = 40 if x.dtype == FLOAT64 else 8
    mantissa = elementwise.softplus(maximum(x, -edge)) / exp(clip(x, -edge, 0))
    if x.dtype != FLOAT64:
        mantissa *= (1 + math.exp(-edge) / 2) - exp(minimum(x, -edge)) * 0.5
    return Scaled(mantissa, minimum(x, 0), is_tamed_by_a_sum=True)


def _exponential_gap(a: Value, b: Value, width: Value | None) -> Scaled:
    """exp(a) - exp(b), with one expm1: for two, OpenVINO runs out of registers."""
    larger = maximum(a, b)
    scale = saturated(larger)
    fall, is_negative = minimum(a, b) - scale, width < 0 if width else a < b
    fall = where(abs(fall) < 1, -abs(width), fall) if width else fall
    size = maximum(larger - scale, -1) - elementwise.expm1(elementwise.unfused(fall))
    # The Clips are 1 and 2, or a NaN that a runtime's Max and Min may have dropped.
    sign = clip(a, 1, 1) - clip(b, 2, 2) * builder_of(a).one_where(is_negative, a.dtype)
    return Scaled(size * sign, scale)


def _logistic_gap(a: Value, b: Value, width: Value | None) -> Scaled:
    """For a > b, sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)).

    All of it follows a Sign, which OpenVINO does not fuse, so that its registers suffice.
    """
    width = width or a - b
    gap = where(is_number(width), width, 0)
    sign = builder_of(gap).op("Sign", gap)
    high, low = where(sign > 0, a, b), where(sign > 0, b, a)
    mantissa = (0 - elementwise.expm1(-(gap * sign))) * sign
    return Scaled(mantissa, elementwise.log_sigmoid(high) + elementwise.log_sigmoid(-low))
