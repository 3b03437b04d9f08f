"""Computes a term, or its logarithm, so that no intermediate leaves the range of the type."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import as_prefix_sums
from onnx_stable._analysis.safeguards import results_of
from onnx_stable._build.builder import (
    Builder,
    builder_of,
    nans_of,
    saturated,
    where,
    with_nans_of,
    without_subnormals,
)
from onnx_stable._build.forms import elementwise, exponents, gaussian, reductions, scaled
from onnx_stable._build.forms.products import log_matmul_exp_grad
from onnx_stable._build.forms.scaled import Scaled
from onnx_stable._build.retyping import unrounded
from onnx_stable._graph.constants import split_constant
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT16, FLOAT64, HALVES, INT64
from onnx_stable._graph.formats import largest, smallest_normal
from onnx_stable._graph.memo import Memo, memoized
from onnx_stable._graph.operators import SELECTING
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra import gradients
from onnx_stable.rewriters.algebra.cancelling import (
    cancels_rounded_scales,
    share_of,
    subtracts,
    without_normalisers,
)
from onnx_stable.rewriters.algebra.doubts import with_its_error
from onnx_stable.rewriters.algebra.logarithms import log_of_term
from onnx_stable.rewriters.algebra.masking import (
    LEAST_MASK,
    cancels_a_mask,
    mask_in,
    rounds_beside_a_mask,
)
from onnx_stable.rewriters.algebra.reach import reach
from onnx_stable.rewriters.algebra.reading import read
from onnx_stable.rewriters.algebra.scaling import expanded, scaled_term, split_extent
from onnx_stable.rewriters.algebra.slopes import log_from_complements, sharpened, with_exact_shares
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Choice,
    Difference,
    Hyperbolic,
    Logistic,
    LogisticGap,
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
    holds_at_any_depth,
    is_nonnegative,
    selects,
)
from onnx_stable.rewriters.algebra.unmasking import below_peak, is_nan_if_all_masked, unmasked

_ORDINARY_FACTOR = 9.0  # as a logarithm
_NEARBY = 8
_GAPS = (Difference, Hyperbolic, LogisticGap, NormalGap)


@dataclass(frozen=True)
class Evaluator:
    """Computes in one type, float32 or float64."""

    builder: Builder
    dtype: int
    has_exact_scales: bool = False
    has_a_gap: bool = False  # such as 1 - exp(x), which near 0 has only the digits of x
    keeps_small: bool = False  # a subnormal share, and the digits of a logarithm near 0
    falls_back: bool = False  # on the model's own value, where its result is in doubt
    drops_vast_weights: bool = False  # they are NaN, and so a reason to fall back
    is_noisy: bool = False  # it adds what may have been lost, to see whether that matters

    @property
    def memo(self) -> Memo:
        return self.builder.graph.memo

    def lift(self, value: Value, *, is_unrounded: bool = False) -> Value:
        if value.dtype in HALVES and value.op in SELECTING and value.node and not value.node.proto:
            # Widened before the move, as its other readers have it: a CPU may never round it.
            moved = self.lift(value.inputs[0], is_unrounded=is_unrounded)
            return self.builder.repeat(value, [moved, *value.inputs[1:]])
        return self.builder.cast(unrounded(value) if is_unrounded else value, self.dtype)

    def lift_exponent(self, value: Value) -> Value:
        """Where exponents cancel, what float16 rounds off them is all that is left."""
        if value.op == "Sub" and (sums := as_prefix_sums(value)):
            # The last step of a ray is 1e10, and swallows those before it.
            terms, axis = self.lift_exponent(sums.terms), self.builder.constant(sums.axis, INT64)
            return self.builder.op("CumSum", terms, axis, exclusive=1, reverse=int(sums.reverse))
        return self.lift(value, is_unrounded=self.has_exact_scales or self.has_a_gap)

    def factor(self, value: Value) -> Value:
        """Unlike an exponent, a factor can matter though it is too large or small for float16."""
        held = self.lift(value, is_unrounded=True)
        most = math.sqrt(largest(self.dtype))
        if self.drops_vast_weights and facts(value).size > most:
            held = where(abs(held) > most, math.nan, held)
        return with_its_error(held, value) if self.is_noisy else held

    def constant(self, number: float) -> Value:
        return self.builder.constant(number, self.dtype)

    def addends(self, term: Term) -> list[Value]:
        """Of x, for a term exp(x)."""
        sizes = ((self.lift_exponent(x) * abs(weight), weight) for x, weight in term.exponent)
        return [size if weight > 0 else -size for size, weight in sizes]

    def exponent(self, term: Term) -> Value:
        """x, for a term exp(x)."""
        if cancels_a_mask(term):
            return self.log(term)
        addends = sorted(self.addends(term), key=lambda addend: addend.op == "Neg")
        total = exponents.exact_sum(addends) if len(addends) > 2 else scaled.add_all(*addends)
        return total or self.constant(0)

    def logits(self, softmax: Softmax) -> Value:
        mask = mask_in(softmax.weights)
        if (mask.is_rounded or mask.is_logged) and softmax.axes.onward_from is None:
            was_nan = is_nan_if_all_masked(softmax)
            return self.exponent(below_peak(self, softmax.weights, softmax.axes, was_nan))
        addends = self.addends(softmax.weights)
        if len(addends) > 1:
            return exponents.sum_below_peak(addends, softmax.axes)
        ((x, weight),) = softmax.weights.exponent
        if abs(weight) > 1 and softmax.axes.onward_from is None and not _is_multiplied(x, weight):
            signed = self.lift_exponent(x) * math.copysign(1, weight)
            return reductions.below_maximum(signed, softmax.axes) * abs(weight)
        return self.exponent(softmax.weights)

    def _simplified(self, term: Term, *, is_logged: bool = False) -> Term:
        """A Softmax keeps its own sum where a mask could not be cancelled without it."""
        short = term if term.is_simple else without_normalisers(term)
        if short is term:
            return term
        if not cancels_a_mask(short):  # a logarithm has no one shift for both sides
            return term if is_logged and cancels_rounded_scales(short) else short
        return term if unmasked(self, short).is_rounded else short

    def log(self, term: Term) -> Value:
        return log_of_term(self, self._simplified(term, is_logged=True))

    def log_near_zero(self, term: Term) -> Value:
        """For 1 - term. That of a probability is flushed once subnormal, as it has no digits."""
        exact = with_exact_shares(self, term) if self.builder.has("Where") else term
        size = log_from_complements(self, exact) or self.log(sharpened(self, exact))
        if exact == term and not any(atom.is_exponential for atom, _ in term.factors):
            return size
        return size * self.builder.one_where(abs(size) > smallest_normal(size.dtype), size.dtype)

    def scaled(self, term: Term) -> Scaled:
        return scaled_term(self, term)

    def normalised(
        self, share: Term, total: Reduced, form: Callable[[Scaled, Axes], Value]
    ) -> Value:
        """A form of t / sum(t), given t but for a factor that is constant along the sum."""
        inner, axes = total.inner, total.axes
        is_masked = cancels_a_mask(share)
        bare = below_peak(self, inner, axes, False) if is_masked else inner
        result = form(terms := scaled_term(self, bare, axes), axes)
        level = scaled.level(terms)
        below = level - saturated(self.builder.reduce("ReduceMax", level, axes))
        if is_masked:
            guards = [x for x, n in (below_peak(self, inner, axes) / bare).exponent if n > 0]
        else:
            atoms = (atom for atom, _ in inner.factors if rounds_beside_a_mask(atom))
            sizes = [self.scaled(atom.as_term()).scale_or_zero() for atom in atoms]
            guards = [exponents.unless_cancelled(below, sizes)] if sizes else []
        for doubts in map(nans_of, guards):
            # A lost term spoils every share that counts. Beside it, the others are rightly 0.
            shared = self.builder.reduce("ReduceSum", doubts, axes)
            result += (
                where(below > -LEAST_MASK, shared, doubts) if self.builder.has("Where") else doubts
            )
        return result

    def unless_skipped(self, result: Value, total: Reduced, elements: Value) -> Value:
        """NaN if a maximum or a minimum has passed over one, for a site that can fall back."""
        if not (self.falls_back and selects(total)):
            return result
        return with_nans_of(result, elements, total.axes, total.keep)

    @memoized
    def value(self, term: Term) -> Value:
        term, sizes = split_extent(self._simplified(term))
        if term.is_constant:
            return expanded(self.constant(term.coefficient), sizes)
        if isinstance(tail := term.sole, Normal | NormalRatio) and term.coefficient in (1, 2):
            form = gaussian.erfc if isinstance(tail, Normal) else gaussian.erfcx
            return expanded(form(self.exponent(tail.growth**-1)) * (term.coefficient / 2), sizes)
        # A named form is multiplied by the coefficient last, which must then be of no great size.
        size = abs(term.coefficient)
        named = self._named(term.unit) if size and abs(math.log(size)) < _ORDINARY_FACTOR else None
        if named and (size >= 1 or not _can_overflow(term)):
            return expanded(named * term.coefficient, sizes)
        return expanded(scaled.multiply_out(scaled_term(self, term)), sizes)

    def _named(self, term: Term) -> Value | None:
        if backward := gradients.softmax_backward(term):
            g = self.value(backward.g)
            if backward.of_log:
                result = reductions.log_softmax_grad(g, self.log(backward.p), backward.axes)
            else:
                result = reductions.softmax_grad(g, self.gradual(backward.p), backward.axes)
            return result * backward.coefficient
        if term.sole:
            return self._atom(term.sole)
        if self.builder.has("Range") and (product := gradients.matmul_backward(term)):
            operands = self.value(product.g), self.lift(product.a), self.lift(product.b)
            return log_matmul_exp_grad(*operands)[product.wanted]
        weighted = self._weighted_logistic(term) or self._weighted_softmax(term)
        return weighted or self._share(term) or self._share_beside_a_sink(term)

    def gradual(self, p: Term) -> Value:
        """The value, in which a hand-written softmax keeps its subnormal shares."""
        return replace(self, keeps_small=True).value(p)

    def _weighted_softmax(self, term: Term) -> Value | None:
        """g * p, just as the model has it, where p came from a Softmax operator."""
        for atom, power in term.factors:
            g = term.without(atom)
            if (
                isinstance(atom, Softmax)
                and not atom.by_hand
                and power == 1
                and isinstance(g.sole, Plain)
            ):
                return self.value(g) * self.value(atom.as_term())
        return None

    def _atom(self, atom: Atom) -> Value | None:
        builder = self.builder
        match atom:
            case Plain(value):
                return self.factor(value)
            case Logistic(odds):
                return elementwise.sigmoid(self.exponent(odds))
            case Hyperbolic(growth):
                return builder.op("Tanh", self.exponent(growth))
            case Softplus(odds):
                return elementwise.softplus(self.exponent(odds))
            case Softmax(_, axes, True) if self.keeps_small:
                return reductions.gradual_softmax(self.logits(atom), axes)
            case Softmax(_, axes, by_hand):
                return reductions.softmax(self.logits(atom), axes, by_hand=by_hand)
            case Difference(first, second) if first.is_constant:
                return 0 - self._less_one(second)  # 1 - 1 is 0, and not -0
            case Difference(first, second) if second.is_constant:
                gap = self._less_one(first)
                return 0 - (-gap) if self.keeps_small else gap  # a divisor's 0 has a sign
            case Moved(move, terms):
                return move.apply([self.value(term) for term in terms])
            case Choice(condition, (a, b)):
                return where(condition, self.value(a), self.value(b))
        if not all(map(_fits, atom.operands)):
            return None
        match atom:  # parts that fit the type can be combined as they are
            case Sum(terms) if not (self.falls_back and subtracts(atom)):
                return functools.reduce(operator.add, map(self.value, terms))
            case Reduced("ReduceSum" | "ReduceMean" as op, inner, axes, keep):
                return builder.reduce(op, self.value(inner), axes, keep)
            case MatMul(left, right) if not (left.is_exponential and right.is_exponential):
                return builder.op("MatMul", self.gradual(left), self.gradual(right))
        return None

    def _less_one(self, term: Term) -> Value:
        """An exponent that has all but underflowed counts as 0, as it does in log(exp(t))."""
        size = self.log(sharpened(self, term))
        is_faint = self.keeps_small and any(read(x).is_exponential for x, _ in term.exponent)
        is_flushed = is_faint and self.builder.has("Where")
        return elementwise.expm1(without_subnormals(size) if is_flushed else size)

    def _weighted_logistic(self, term: Term) -> Value | None:
        """g * sigmoid(x), and g * sigmoid(x) * sigmoid(-x)."""
        sigmoids = [atom for atom, _ in term.factors if isinstance(atom, Logistic)]
        g = term.without(*sigmoids)
        if any(term.power_of(atom) != 1 for atom in sigmoids):
            return None
        if not g.is_constant and not isinstance(g.sole, Plain):
            return None
        if len(sigmoids) == 1:
            return elementwise.log_sigmoid_grad(
                self.value(g), self.exponent(sigmoids[0].odds ** -1)
            )
        if len(sigmoids) == 2 and gradients.logistic_pair(term):
            return elementwise.sigmoid_grad(self.value(g), self.exponent(sigmoids[0].odds))
        return None

    def _share(self, term: Term) -> Value | None:
        """t / sum(t): one shift serves both."""
        total = share_of(term)
        if not isinstance(total, Reduced):
            return None
        return self.normalised(
            term, total, functools.partial(reductions.shares, gradual=self.keeps_small)
        )

    def _share_beside_a_sink(self, term: Term) -> Value | None:
        """exp(x) / (sum(exp(x)) + s), for s >= 0: the sum's own terms, times one factor per row."""
        match term.factors:
            case ((Sum(addends) as whole, -1),) if is_nonnegative(whole) and not cancels_a_mask(
                term
            ):
                own = term.without(whole)
            case _:
                return None
        for addend in addends:
            match addend.sole if addend.coefficient == 1 else None:
                case Reduced("ReduceSum", inner, axes, True) if inner == own and own.exponent:
                    terms, shift = scaled.shifted(scaled_term(self, own), axes)
                    inverse = scaled_term(self, whole.as_term(-1))
                    scale = saturated(shift) + inverse.scale_or_zero()  # the factor is 1 at most
                    return terms * scaled.multiply_out(replace(inverse, scale=scale))
        return None


def _is_multiplied(x: Value, factor: float) -> bool:
    """By the model. Otherwise it has a power of exp(x), and the product could overflow."""
    near = results_of(x, ("Mul", "Neg"), _NEARBY)
    splits = (split_constant(each) for each in near if each.op == "Mul")
    return any(split and abs(split[0]) == abs(factor) for split in splits)


def _can_overflow(term: Term) -> bool:
    """Even in float16, to which the model may yet be converted."""
    return bool(reach(term).stored_as(FLOAT16).large)


def _fits(term: Term) -> bool:
    return not _can_overflow(term) or (share_of(term) is not None and term.is_nonnegative)


def evaluator_for(root: Value, term: Term, **needs: bool) -> Evaluator:
    builder = builder_of(root)
    dtype = FLOAT64 if term.is_wide else builder.working_type(root)
    has_a_gap = root.dtype == FLOAT16 and holds_at_any_depth(term, *_GAPS)
    return Evaluator(builder, dtype, has_a_gap=has_a_gap, **needs)
