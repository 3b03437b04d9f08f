"""Which values may hold a mask, such as the -1e9 of a forbidden action, and where it cancels."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from onnx_stable._analysis.facts import scanned
from onnx_stable._analysis.idioms import peak_axes, squared
from onnx_stable._graph import ports
from onnx_stable._graph.constants import is_fixed, stored, uniform
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, CASTING, MOVING, REDUCING, SELECTING, family
from onnx_stable._graph.values import Array, Value
from onnx_stable.rewriters.algebra import terms
from onnx_stable.rewriters.algebra.cancelling import (
    cancels_rounded_scales,
    count_of_roundings,
    exponents_in,
    hides_a_weight,
    opposes_its_operands,
    rounds_before_it_cancels,
)
from onnx_stable.rewriters.algebra.reach import reach
from onnx_stable.rewriters.algebra.reading import (
    LOGARITHMS,
    follows_exponential,
    log_argument,
    read,
)
from onnx_stable.rewriters.algebra.terms import Atom, Term
from onnx_stable.rewriters.spellings import multiple

LEAST_MASK = 999.0
_MOST_SUMS = 16  # an input that is further back is part of the activations
_ADDING = (*ADDITIONS, "Mean", "ReduceSum", "ReduceMean", "CumSum", "ReduceLogSumExp")
_KEEPING = MOVING | CASTING | {"Neg", "Max", "Min", "Clip", "ReduceMax", "ReduceMin"}
# A mask stays large through these, but cannot be taken out again.
_DISTORTING = family(lambda op: (op.degree or 0) > 0) - _KEEPING - {*_ADDING}
_DISTORTING |= {"Celu", "Elu", "Gelu", "HardSwish", "Mish", "Pow", "PRelu", "Selu", "Swish"}
_PASSING = _KEEPING | _DISTORTING | {*_ADDING, "Div", "LogSoftmax", "MatMul", "Mul"}
# Their masks follow from those of their operands, one element or one axis at a time.
_SEPARABLE = (
    *(terms.Choice, terms.Difference, terms.Extreme, terms.Group, terms.Logistic),
    *(terms.Magnitude, terms.Moved, terms.Reduced, terms.Softmax, terms.Softplus, terms.Sum),
)
_PROBABILITIES = (terms.Logistic, terms.Softmax, terms.Normal)


class Origin(enum.IntEnum):
    MIXED = -1  # an added input that a layer has since spread over all its results
    INPUT = 0  # logits that may have come masked
    ADDED = 1  # an input that is added to scores
    CONSTANT = 2


class Mask(NamedTuple):
    signs: frozenset[int] = frozenset()  # none, if there is no mask
    origin: Origin = Origin.INPUT
    sums: int = 0  # how often the model has added to it, and so rounded something away
    is_logged: bool = False  # it has been through a Log, where the naive graph has an infinity
    is_biased: bool = False  # constants or its neighbours were added: it is no more likely for that

    def __bool__(self) -> bool:
        return bool(self.signs)

    @property
    def is_likely(self) -> bool:
        return self.origin > Origin.INPUT

    @property
    def is_rounded(self) -> bool:
        return (self.is_likely or self.is_biased) and self.sums > 0

    def times(self, factor: float) -> Mask:
        return self._replace(signs=frozenset(-s for s in self.signs)) if factor < 0 else self

    def added_to(self) -> Mask:
        is_kept = self and (
            self.origin in (Origin.CONSTANT, Origin.MIXED) or self.sums < _MOST_SUMS
        )
        return self._replace(sums=self.sums + 1) if is_kept else Mask()


_NEGATIVE, _POSITIVE, _BOTH = frozenset([-1]), frozenset([1]), frozenset([-1, 1])


def _either(masks: Iterable[Mask]) -> Mask:
    found = [*filter(None, masks)] or [Mask()]
    signs, origins, sums, logged, biased = zip(*found, strict=True)
    return Mask(frozenset().union(*signs), max(origins), max(sums), any(logged), any(biased))


def are_opposed(masks: Sequence[Mask]) -> bool:
    return any(a.signs & b.times(-1).signs for a, b in itertools.combinations(masks, 2))


def masks_of_operands(value: Value) -> list[Mask]:
    """Each with the sign that it has in the result."""
    given = value.inputs[:1] if value.op in ("Clip", "CastLike") else value.inputs
    negated = {"Neg": 0, "Sub": 1}.get(value.op)
    return [mask_of(each).times(-1 if at == negated else 1) for at, each in enumerate(given)]


@memoized
def follows_logarithm(value: Value) -> bool:
    """The quick test of whether a mask in it can have been through a Log."""
    if value.op in _PASSING:
        return any(map(follows_logarithm, value.inputs))
    return value.op in LOGARITHMS or (value.tensor is None and bool(ports.sources(value)))


@memoized
def mask_of(value: Value) -> Mask:
    op = value.op
    if not is_float(value) or (op == "Sub" and value.inputs[0] is value.inputs[1]):
        return Mask()
    if value.tensor is not None or op == "ConstantOfShape":
        return _of_constant(value)
    if sources := ports.sources(value):
        return _either(mask_of(source) for _, source in sources)
    if value.node is None:  # what a loop hands on may have been added to
        return Mask(_NEGATIVE, sums=int(bool(ports.state_sources(value))))
    if value.scope is None and op not in SELECTING:  # planned, with its masks taken care of
        return Mask()
    if op in _KEEPING:
        return _either(masks_of_operands(value))
    if (base := squared(value)) and (mask := mask_of(base)).is_logged:
        return mask._replace(signs=_POSITIVE)
    if op == "Mul" and (picked := _picked_by_a_label(value)):
        return picked
    if op in ("Mul", "Div", "MatMul"):
        pairs = [value.inputs] if op == "Div" else [value.inputs, value.inputs[::-1]]
        return _either(_of_multiple(op, *pair) for pair in pairs)
    if op == "Abs" and (mask := mask_of(value.inputs[0])) and not mask.is_logged:
        return mask._replace(signs=_POSITIVE)
    if op in _DISTORTING and (mask := mask_of(value.inputs[0])).is_logged:
        return mask._replace(signs=_BOTH)
    if op in _ADDING:
        return _of_sum(value)
    if op == "LogSoftmax":
        return _at_most_zero(mask_of(value.inputs[0])).added_to()
    term = log_argument(value)
    if term is None or not (mask := mask_in(term)) or not reach(term).worst:
        return Mask()
    logged = mask._replace(is_logged=True)
    is_bare = isinstance(term.sole, terms.Logistic) and not (mask.is_likely or mask.sums)
    return logged if is_bare else logged.added_to()  # log(sigmoid(mask)) is the mask itself


def _of_sum(value: Value) -> Mask:
    mask, is_along = _either(masks_of_operands(value)), value.op in REDUCING | {"CumSum"}
    if not mask or mask.origin is not Origin.INPUT or mask.is_logged:
        return mask.added_to()
    if is_along:
        return mask._replace(is_biased=value.op != "ReduceLogSumExp" or mask.is_biased).added_to()
    cores = [multiple(each).core for each in value.inputs]
    if bias := next(filter(is_fixed, cores), None):
        if not _finite_elements(bias).any():  # of 0 and -inf it swallows nothing
            return mask
        return (mask if uniform(bias) else mask._replace(is_biased=True)).added_to()
    if peak_axes(value):
        return _at_most_zero(mask).added_to()
    is_shift = any(each.op in REDUCING for each in cores)
    return (mask if is_shift else mask._replace(origin=Origin.ADDED)).added_to()


def _finite_elements(value: Value) -> Array:
    array = stored(value) if value.tensor is not None else np.array(uniform(value) or 0.0)
    return np.zeros(0) if array is None else array[np.isfinite(array)]


def _of_constant(value: Value) -> Mask:
    """An infinite mask needs no care: nothing is left of what is added to it, as it should be."""
    if scanned(value).size <= LEAST_MASK:  # most weights, told without a copy
        return Mask()
    sizes = _finite_elements(value)
    signs = frozenset(sign for sign in (-1, 1) if (sizes * sign > LEAST_MASK).any())
    return Mask(signs, Origin.CONSTANT) if signs else Mask()


def _picked_by_a_label(product: Value) -> Mask:
    """Of an x that has arrived masked, in sum(x * y) or in x * y + (1 - y) * mask."""
    masks = [*map(mask_of, product.inputs)]
    if not all(masks) or any(m.is_likely or m.is_logged for m in masks) or squared(product):
        return Mask()
    beside = (x for node in product.readers if node.op in ADDITIONS for x in node.inputs)
    is_blended = any(x.op == "Mul" and any(map(_is_constant_mask, x.inputs)) for x in beside)
    is_summed = any(node.op == "ReduceSum" for node in product.readers)
    return max(masks, key=lambda mask: mask.sums) if is_summed or is_blended else Mask()


def _is_constant_mask(value: Value) -> bool:
    return is_fixed(value) and bool(mask_of(value))


def _of_multiple(op: str, x: Value, factor: Value) -> Mask:
    """The product of two inputs is no mask, and nor is what a layer makes of them."""
    mask = mask_of(x)
    if op == "MatMul" and mask.origin < (Origin.ADDED if mask.is_logged else Origin.CONSTANT):
        is_mixed = mask and mask.origin is not Origin.INPUT
        return mask._replace(signs=_BOTH, origin=Origin.MIXED) if is_mixed else Mask()
    if not mask or not (number := uniform(factor) or mask.is_likely or mask.is_logged):
        return Mask()
    if math.isinf(number) or (_is_constant_mask(factor) and not mask.is_logged):
        return Mask()  # the factor is the mask, and this says where it applies
    if follows_exponential(factor) and mask_in(read(factor)):
        return Mask()  # a masked probability makes it 0
    is_signed = factor.tensor is not None and scanned(factor).low < 0 < scanned(factor).high
    return mask._replace(signs=_BOTH) if is_signed else mask.times(number)


def _at_most_zero(mask: Mask) -> Mask:
    return mask._replace(signs=_NEGATIVE) if mask else mask


def _masks_of_factors(term: Term) -> list[Mask]:
    masks = [mask_of(value).times(weight) for value, weight in term.exponent]
    return masks + [_of_atom(atom).times(power) for atom, power in term.factors]


@memoized
def mask_in(term: Term) -> Mask:
    """Of its logarithm."""
    return _either(_masks_of_factors(term))


@memoized
def _of_atom(atom: Atom) -> Mask:
    masks = [mask_in(term) for term in atom.operands]
    whole = _either(masks)
    if isinstance(atom, terms.Sum | terms.Difference) and not all(masks):
        return whole._replace(signs=whole.signs - _NEGATIVE)  # it vanishes beside the others
    return _at_most_zero(whole) if isinstance(atom, _PROBABILITIES) else whole


@memoized
def _is_separable(term: Term) -> bool:
    atoms = [atom for atom, _ in term.factors if _of_atom(atom)]
    return all(isinstance(a, _SEPARABLE) and all(map(_is_separable, a.operands)) for a in atoms)


def has_opposed_masks(term: Term) -> bool:
    return len(term.factors) + len(term.exponent) > 1 and are_opposed(_masks_of_factors(term))


@memoized
def cancels_a_mask(term: Term) -> bool:
    """Can one factor undo a mask in another, after something was rounded away beside it?"""
    if not has_opposed_masks(term) or terms.is_carried(term):  # which hides earlier steps' masks
        return False
    mask = mask_in(term)
    if mask.is_rounded or mask.is_logged or mask.origin is Origin.MIXED:
        return True
    return rounds_before_it_cancels(term) and (mask.is_likely or _is_separable(term))


@memoized
def _can_cancel_anywhere(term: Term) -> bool:
    return has_opposed_masks(term) or any(
        (isinstance(atom, terms.Softmax) and len(atom.weights.exponent) > 1)
        or any(map(_can_cancel_anywhere, atom.operands))
        for atom, _ in term.factors
    )


def cancels_a_shifted_mask(site: Term) -> bool:
    """Does another mask undo that of x - max(x) or LogSoftmax(x), which has lost its shift?

    Only a whole site is asked, as the exponent has to be exact in all of it or in none.
    """
    given = exponents_in(site)
    masks = [*filter(None, map(mask_of, given))] if len(given) > 1 else []
    if len(masks) < 2 or not any(each.sums for each in masks) or terms.is_carried(site):
        return False
    return _can_cancel_anywhere(site) and not cancels_a_mask(site)


def rounds_beside_a_mask(atom: Atom) -> bool:
    """Within itself, so that no shift of the whole can bring back what was lost."""
    parts = (count_of_roundings(each) for each in atom.operands)
    is_rounded = isinstance(atom, terms.MatMul) or hides_a_weight(atom.as_term()) or any(parts)
    return (is_rounded and bool(_of_atom(atom))) or terms.is_carried(atom.as_term())


@memoized
def _is_guarded(term: Term) -> bool:
    """May its form give up with NaN, where vast scales cancel?"""
    atoms = [atom for atom, _ in term.factors]
    return (
        cancels_rounded_scales(term)
        or any(isinstance(atom, terms.MatMul) and may_cancel_in(atom) for atom in atoms)
        or any(_is_guarded(each) for atom in atoms for each in atom.operands)
    )


@memoized
def passes_over_a_guard(term: Term) -> bool:
    """A runtime's ReduceMax and ReduceMin skip a NaN, and would give the next in line."""
    return any(
        (isinstance(atom, terms.Reduced) and terms.selects(atom) and _is_guarded(atom.inner))
        or any(map(passes_over_a_guard, atom.operands))
        for atom, _ in term.factors
    )


def may_cancel_in(product: terms.MatMul) -> bool:
    masks = [*map(mask_in, product.operands)]
    if are_opposed(masks) and any(each.sums for each in masks):
        return True
    return opposes_its_operands(product, is_masked=_of_atom(product).is_likely)
