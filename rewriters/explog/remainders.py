"""A logarithm, a root or a quotient of what is left when a site's result cancels.

The site is right to a rounding, which is then all there is. The model's own value is no worse.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import squared
from onnx_stable._build.builder import builder_of, maximum, where, without_subnormals
from onnx_stable._graph.constants import is_fixed, uniform
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, EXPONENTIAL, KEEPING_SMALL, POINTWISE, SELECTING
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import upstream
from onnx_stable.rewriters.algebra.cancelling import may_lose_digits
from onnx_stable.rewriters.algebra.doubts import doubt_in
from onnx_stable.rewriters.algebra.evaluation import Evaluator, evaluator_for
from onnx_stable.rewriters.algebra.fallbacks import half_its_digits, or_as_written
from onnx_stable.rewriters.algebra.near_one import is_rough_logarithm
from onnx_stable.rewriters.algebra.reading import LOGARITHMS, follows_exponential, read
from onnx_stable.rewriters.algebra.rounding import (
    EPSILON,
    can_cancel,
    can_vanish,
    cancels_huge_terms,
    is_epsilon_added,
    is_huge,
    least_size,
    magnifies,
)
from onnx_stable.rewriters.algebra.sites import GROWING, PARTIAL, stable_value, value_fix
from onnx_stable.rewriters.algebra.terms import Sum, growth_of_tanh, holds_a
from onnx_stable.rewriters.explog.logs import is_site_for_its_masks
from onnx_stable.rewriters.explog.neighbours import POOLING, is_site, sites_behind
from onnx_stable.rewriters.explog.ratios import value_site
from onnx_stable.rewriters.half.large_results import Source, carried
from onnx_stable.rewriters.rule import Fix, finds

_MAGNIFYING = ("Div", "Log", "Pow", "Reciprocal", "ReduceLogSum", "Sqrt")
_OF_THE_FIRST = SELECTING | CASTING | KEEPING_SMALL | {"Abs", "Div", "Neg", "Pow", "Relu"}
_Test = Callable[[Value], bool]
_NEARBY = 24
_ROUNDINGS_OF_A_SITE = 4  # a huge one shares the rounding of its logarithm
CAN_CANCEL = f"{PARTIAL} its subtraction can still cancel"
_UNMASKED_SIZE = 64.0  # of logarithms once their masks are off, for the rounding that they leave


@memoized
def cancels_a_site(value: Value) -> bool:
    if not can_cancel(value) or is_epsilon_added(value):
        return False
    builder = builder_of(value)
    if builder.is_site(value):  # its own form has kept the digits, if an identity could
        has_none = builder.is_own_site(value) and may_lose_digits(read(value), True)
        return has_none or is_site_for_its_masks(value)
    return any(map(_follows_a_site, value.inputs))


def _follows_a_site(value: Value) -> bool:
    return any(map(builder_of(value).is_site, sites_behind(value)))


def _carriers(value: Value) -> tuple[Value, ...]:
    """The operands whose smallness it keeps. In a sum of squares, one that cancels is no matter."""
    if value.op in ("Clip", "Max", "Min", "Mul") or is_epsilon_added(value):
        return value.inputs
    is_total = value.op in POOLING and not squared(value.inputs[0])
    return value.inputs[:1] if is_total or value.op in _OF_THE_FIRST else ()


def _cancels_anything(value: Value) -> bool:
    """The logarithm of a sum that comes to 1 is what is left beside that 1."""
    if value.op == "Log":
        return is_rough_logarithm(value)
    if builder_of(value).is_site(value):
        return cancels_a_site(value)
    return can_cancel(value) and not is_epsilon_added(value)


@memoized
def _differences_in(value: Value, cancels: _Test) -> frozenset[Value]:
    if not follows_exponential(value) or (is_site(value) and value.op != "Log"):
        return frozenset()
    if cancels(value):
        return frozenset([value])
    return frozenset().union(*(_differences_in(each, cancels) for each in _carriers(value)))


def _has_an_identity(difference: Value) -> bool:
    term = read(difference)
    return term.is_exponential and not holds_a(term, Sum) and not doubt_in(term, True)


def _with_its_rounding(evaluator: Evaluator, difference: Value) -> Value:
    first, *others = (abs(evaluator.factor(each)) + least_size(each) for each in difference.inputs)
    size = _UNMASKED_SIZE if is_site_for_its_masks(difference) else sum(others, first)
    size = 1.0 if difference.op == "Log" else size
    return evaluator.factor(difference) + half_its_digits(difference, size, evaluator.dtype)


@memoized
def _recomputed(evaluator: Evaluator, value: Value, cancels: _Test, is_moved: bool) -> Value:
    """With its differences exact where an identity allows. The others may be moved by noise."""
    if value is value.graph.absent or not is_float(value):
        return value
    if not any(is_moved or _has_an_identity(each) for each in _differences_in(value, cancels)):
        return evaluator.factor(value)
    if not cancels(value):
        count = len(value.inputs) if value.op in POINTWISE else 1  # the rest are indices or axes
        operands = [_recomputed(evaluator, x, cancels, is_moved) for x in value.inputs[:count]]
        if value.op in CASTING:
            return operands[0]
        return evaluator.builder.repeat(value, [*operands, *value.inputs[count:]])
    if _has_an_identity(value):
        return evaluator.builder.cast(stable_value(value, read(value)), evaluator.dtype)
    return _with_its_rounding(evaluator, value)


def _formula_of(value: Value) -> set[Value]:
    return {*upstream([value], follows_exponential, _NEARBY)}


def _unless_noise(root: Value, position: int, cancels: _Test) -> Fix | None:
    """The root, with the model's own value where this operand is mostly rounding."""
    x = root.inputs[position]
    if not builder_of(root).has("Where"):
        return None
    is_exact = all(map(_has_an_identity, _differences_in(x, cancels)))

    def build() -> Value:
        evaluator = evaluator_for(root, read(x))
        operands = [_recomputed(evaluator, each, cancels, False) for each in root.inputs]
        if is_exact:
            return evaluator.builder.repeat(root, operands)
        held, moved = (_recomputed(evaluator, x, cancels, is_moved) for is_moved in (False, True))
        is_noise = abs(without_subnormals(moved) - held) > abs(held) * 0.5
        if root.op == "Div" and position == 0:  # over an ordinary divisor, it is just a rounding
            is_noise &= abs(operands[1]) < EPSILON
        operands[position] = where(is_noise, math.nan, held)
        return or_as_written(root, evaluator.builder.repeat(root, operands))

    return Fix(build, lambda x: bool(_differences_in(x, cancels)), "" if is_exact else CAN_CANCEL)


@finds(*_MAGNIFYING, if_model_has=EXPONENTIAL)
def _magnified_remainder(root: Value) -> Fix | None:
    position = int(root.op == "Div")
    x = root.inputs[position]
    has_a_domain = root.op == "Pow" and (uniform(root.inputs[1]) or 0) % 1
    if not (root.node and _differences_in(x, cancels_a_site)):
        return None
    is_open = has_a_domain or magnifies(root.node, x)
    if not (is_open and can_vanish(x)) or (root.op == "Pow" and not is_fixed(root.inputs[1])):
        return None
    return _unless_noise(root, position, cancels_a_site)


@finds("Div", if_model_has=EXPONENTIAL)
def _remainder_over_a_site(root: Value) -> Fix | None:
    """As in (1 - p ^ n) / (1 - p), where 0 / 0 would become a plausible 0."""
    above, below = root.inputs
    is_open = all(map(follows_exponential, root.inputs)) and _follows_a_site(below)
    if not (is_open and can_vanish(below)):
        return None
    divisor = _formula_of(below)
    gaps = _differences_in(above, _cancels_anything) - divisor  # on both sides, its error cancels
    shared = (_formula_of(gap) & divisor for gap in gaps if not _has_an_identity(gap))
    vanishes = any(x.op in EXPONENTIAL for each in shared for x in each)
    vanishes |= any(gap.op == "Log" for gap in gaps)
    return _unless_noise(root, 0, _cancels_anything) if vanishes else None


def _cancels_a_huge_site(total: Value) -> bool:
    if not cancels_huge_terms(total) or is_site(total):
        return False
    sites = (x for each in total.inputs for x in sites_behind(each))
    return any(value_site(x) and is_huge(x) for x in sites)


@finds("Add", "Sub", "Sum", if_model_has=GROWING)
def _remainder_of_huge_terms(root: Value) -> Fix | None:
    """As in sqrt(exp(2x) + 1) - exp(x), whose rounding needs nothing to magnify it."""
    if not (_cancels_a_huge_site(root) and builder_of(root).has("Where")):
        return None
    if _has_an_identity(root):
        return value_fix(root, read(root))

    def build() -> Value:
        evaluator = evaluator_for(root, read(root))
        addends = [*map(evaluator.factor, root.inputs)]
        total, size = evaluator.builder.repeat(root, addends), abs(addends[0])
        is_noise = (size > 1) & (abs(total) < half_its_digits(root, size, evaluator.dtype))
        excess = maximum(size - abs(total), 0) * _ROUNDINGS_OF_A_SITE
        return or_as_written(root, where(is_noise, math.nan, total), rounded_as=excess)

    return Fix(build, lambda value: value in root.inputs, CAN_CANCEL)


def unless_at_a_pole(root: Value, distance: Value, result: Value) -> Value:
    """The model's own value, where the distance from 1 has less than half of its digits."""
    is_clear = distance > half_its_digits(root, 2, distance.dtype)
    return or_as_written(root, where(is_clear, result, math.nan))


@finds("Atanh", if_model_has=EXPONENTIAL)
def _atanh_of_a_site(root: Value) -> Fix | None:
    """It is the logarithm of 1 - abs(x), as far as its digits go."""
    x, builder = root.inputs[0], builder_of(root)
    if growth_of_tanh(read(x)):
        return None  # which it undoes exactly
    if not (_follows_a_site(x) and facts(x).size > 1 - EPSILON and builder.has("Where")):
        return None

    def build() -> Value:
        wide = builder.widened(x)
        return unless_at_a_pole(root, 1 - abs(wide), builder.repeat(root, [wide]))

    return Fix(build, remark=CAN_CANCEL)


_OF_REMAINDERS = (_magnified_remainder, _remainder_over_a_site, _remainder_of_huge_terms)


def _source_at(root: Value) -> Source | None:
    finders = (each for each in _OF_REMAINDERS if root.op in each.roots and not is_site(root))
    fix = next(filter(None, (each.find(root) for each in finders)), None)
    return Source(fix, root.op not in (*LOGARITHMS, "Sqrt")) if isinstance(fix, Fix) else None


REMAINDERS = (*_OF_REMAINDERS, _atanh_of_a_site, carried(_source_at))
