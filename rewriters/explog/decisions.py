"""Comparisons and rankings of exponentials, which are mended along with the sites beside them.

Two exponentials that overflow or underflow tie, and the model takes the wrong branch or index. Its
NaN or infinity shows that, until a site makes a plausible number of it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable

from onnx_stable._analysis.idioms import without_casts
from onnx_stable._analysis.safeguards import results_of
from onnx_stable._build.builder import builder_of, where
from onnx_stable._build.forms import scaled
from onnx_stable._build.forms.reductions import rankable
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.formats import SINGLE, format_of, largest, smallest_normal
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import (
    CASTING,
    EXPONENTIAL,
    NORMS,
    ORDERING,
    RANKING,
    SHAPE_ONLY,
    traits,
)
from onnx_stable._graph.shapes import shape_of, softmax_axes
from onnx_stable._graph.values import Node, Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.cancelling import share_of
from onnx_stable.rewriters.algebra.evaluation import Evaluator, evaluator_for
from onnx_stable.rewriters.algebra.identities import add
from onnx_stable.rewriters.algebra.masking import mask_in
from onnx_stable.rewriters.algebra.reach import Degree, reach
from onnx_stable.rewriters.algebra.reading import follows_exponential, is_read_through, read, whole
from onnx_stable.rewriters.algebra.rectifiers import decision_behind, rectified
from onnx_stable.rewriters.algebra.rounding import is_coarse
from onnx_stable.rewriters.algebra.sites import reach_at
from onnx_stable.rewriters.algebra.terms import Logistic, MatMul, Reduced, Softmax, Term, power_of_e
from onnx_stable.rewriters.algebra.unmasking import below_peak, unmasked

_ENDS_OF_A_FORMULA = NORMS | SHAPE_ONLY
_MOST_VISITED, _NEARBY, _ROUNDINGS = 96, 12, 16


def _can_be_nan(x: Value) -> bool:
    """As inf - inf or inf * 0, which is neither above nor below a threshold."""
    is_signed = x.op == "Sub" or not read(x).unit.is_nonnegative
    return is_signed and reach_at(x).large is Degree.BADLY


@memoized
def _multiplies_extremes(term: Term) -> bool:
    """Does a product along an axis meet both an overflow and an underflow? No site mends that."""
    for atom, _ in term.factors:
        is_product = isinstance(atom, Reduced) and atom.op == "ReduceProd"
        sizes = [*map(reach, atom.operands)] if is_product or isinstance(atom, MatMul) else []
        pairs = zip(sizes, sizes[::-1], strict=True)
        if any(min(a.large, b.small) is Degree.BADLY for a, b in pairs):
            return True
    return any(_multiplies_extremes(each) for atom, _ in term.factors for each in atom.operands)


def _is_lost_inside(decision: Value) -> bool:
    return any(_multiplies_extremes(read(x)) for x in _sides(decision))


def _sides(decision: Value) -> list[Value]:
    """What it compares. A 0 is left out, so that `x > 0` is the same as `Sign(x)`."""
    return [x for x in decision.inputs if uniform(x) != 0]


def _selects_a_constant(decision: Value) -> bool:
    choices = (x for x in results_of(decision, ("Not", "Where")) if x.op == "Where")
    return any(uniform(arm) is not None for each in choices for arm in each.inputs[1:])


@memoized
def _rectifies(decision: Value) -> bool:
    """What it lets through is computed anew, so its sign has to be too, however small it is."""
    near = results_of(decision, CASTING | {"Mul", "Not", "Sub", "Where"}, _NEARBY)
    switched = (x for x in near if x.op in ("Mul", "Where") and is_read_through(x))
    return any(rectified(x, read) and decision in map(decision_behind, x.inputs) for x in switched)


def _can_tie(decision: Value) -> bool:
    if _rectifies(decision):
        return True
    sides = _sides(decision)
    sizes = [*map(reach_at, sides)]
    if len(sides) == 1:
        # p > 0 finds what a mask has flushed, and Where(d > 0, y / d, 0) guards the model's own d.
        is_guard = read(sides[0]).unit.is_nonnegative or _selects_a_constant(decision)
        return sizes[0].small is Degree.BADLY and not is_guard
    return Degree.BADLY in (min(x.large for x in sizes), min(x.small for x in sizes))


def _compares_badly(decision: Value) -> bool:
    sides = _sides(decision)
    # A value against itself or against the end of the range is a test for NaN or infinity.
    is_far = any(abs(uniform(x) or 0) > math.sqrt(largest(x.dtype)) for x in sides)
    if is_far or len({*sides}) < len(sides):
        return False
    return _can_tie(decision) or _is_lost_inside(decision) or any(map(_can_be_nan, sides))


def _is_in_range(size: Value, dtype: int) -> Value:
    return (size > smallest_normal(dtype)) & (size < largest(dtype))


def _loses_beside_a_mask(term: Term) -> bool:
    """Would a mask round away a weight, or another exponent, in its logarithm?"""
    mask, is_lone = mask_in(term), term.is_simple or (not term.factors and len(term.exponent) == 1)
    return bool(mask) and (mask.is_rounded or not is_lone or abs(term.coefficient) != 1)


def _without_common_masks(evaluator: Evaluator, terms: list[Term]) -> list[Term]:
    if len(terms) < 2 or not (all(map(mask_in, terms)) and any(map(_loses_beside_a_mask, terms))):
        return terms
    first, second = (unmasked(evaluator, each) for each in terms)
    gap = first.times(second.raised(-1)).offset(evaluator)
    return [first.rest * power_of_e(gap), second.rest]


def _lead(evaluator: Evaluator, terms: list[Term], *, are_close: bool) -> Value:
    """A number with the sign of the first term less the second: 0 or NaN if they are equal."""
    if len(terms) == 2 and all(each.is_nonnegative for each in terms) and not are_close:
        return evaluator.log(terms[0]) - evaluator.log(terms[1])
    gap = evaluator.scaled(add([terms[0], *(-each for each in terms[1:])]))
    is_present = gap.scale_or_zero() > -largest(evaluator.dtype)
    return where(is_present, gap.mantissa_or_one(), 0)


def _compared(decision: Value) -> Value:
    """As the model has it, unless its sides are out of range or have lost their digits."""
    sides, can_tie = _sides(decision), _can_tie(decision)
    builder, terms, dtype = builder_of(decision), [*map(whole, sides)], sides[0].dtype
    rectifies = _rectifies(decision)
    is_inexact = rectifies or (can_tie and any(map(is_coarse, sides)))
    both = math.prod(terms[1:], start=terms[0])
    evaluator = evaluator_for(sides[0], both, falls_back=is_inexact, drops_vast_weights=True)
    lead = _lead(evaluator, _without_common_masks(evaluator, terms), are_close=is_inexact)
    noise = 0 if rectifies else _ROUNDINGS * (format_of(lead.dtype) or SINGLE).roundoff
    is_overruled = abs(lead) > noise
    if not (is_inexact or _is_lost_inside(decision)):
        size = functools.reduce(operator.add, (abs(builder.cast(x, lead.dtype)) for x in sides))
        is_sound = _is_in_range(size, dtype) if can_tie else size < largest(dtype)
        is_overruled &= builder.op("Not", is_sound)
    operands = [
        where(is_overruled, lead if x is sides[0] else 0, builder.cast(x, lead.dtype))
        for x in decision.inputs
    ]
    return builder.repeat(decision, operands)


def _ranked_axes(decision: Value) -> Axes:
    if decision.op == "Hardmax":
        return softmax_axes(decision)
    axis = decision.attribute("axis", -1 if decision.op == "TopK" else 0)
    return Axes.of((axis,), shape_of(decision.inputs[0]))


def _ranks_badly(decision: Value) -> bool:
    x = without_casts(decision.inputs[0])
    term, size = read(x), reach_at(x)
    total = term.sole if isinstance(term.sole, Softmax) else share_of(term)
    is_share = isinstance(total, Softmax | Reduced) and total.axes == _ranked_axes(decision)
    if is_share and decision.op in ("ArgMax", "Hardmax") and term.coefficient > 0:
        return False  # the largest share is in range
    return size.worst is Degree.BADLY


def _order(x: Value, axes: Axes) -> Value:
    """Numbers that are in the order of x's true values along these axes."""
    builder, term = builder_of(x), whole(x).unit
    evaluator, sign = evaluator_for(x, term), math.copysign(1, read(x).coefficient)
    if isinstance(term.sole, Logistic):
        return rankable(evaluator.exponent(term.sole.odds) * sign)
    if isinstance(term.sole, Softmax) and term.sole.axes == axes:
        return rankable(evaluator.logits(term.sole) * sign)
    term = below_peak(evaluator, term, axes) if _loses_beside_a_mask(term) else term
    if not term.factors:
        return rankable(evaluator.log(term) * sign)

    def in_row(holds: Value) -> Value:
        return builder.reduce("ReduceSum", builder.cast(holds, evaluator.dtype), axes) > 0

    # A logarithm rounds more coarsely, so a row that is in range keeps the model's own order.
    own, parts = builder.cast(x, evaluator.dtype), evaluator.scaled(term)
    level = evaluator.log(term) if term.is_nonnegative else scaled.level(parts)
    is_lost = level > -largest(level.dtype)
    if not is_coarse(x):
        is_lost &= builder.op("Not", _is_in_range(abs(own), x.dtype))
    is_overruled = in_row(is_lost)
    if not term.is_nonnegative:
        is_negative = builder.spread(parts.mantissa_or_one(), x) < 0
        is_overruled &= builder.op("Not", in_row(is_negative))
    return where(is_overruled, rankable(level * sign), own)


def _ranked(decision: Value) -> Value:
    x, *others = decision.inputs
    return builder_of(x).repeat(decision, [_order(x, _ranked_axes(decision)), *others])


def _is_unsound(decision: Value) -> bool:
    operands = decision.inputs[:1] if decision.op in RANKING else decision.inputs
    if not any(follows_exponential(x) and read(x).is_exponential for x in operands):
        return False
    return (_ranks_badly if decision.op in RANKING else _compares_badly)(decision)


def _made_from(starts: Iterable[Value]) -> list[Value]:
    """Up to the next layer."""

    def results(value: Value) -> list[Value]:
        nodes = (
            node
            for node in value.readers
            if node.op not in _ENDS_OF_A_FORMULA
            and not (traits(node.op).is_heavy and any(x.tensor is not None for x in node.inputs))
        )
        owner = value.scope.owner if value.scope and value in value.scope.outputs else None
        return [each.same for node in (*nodes, owner) if node for each in node.outputs]

    return walk((each.same for each in starts), results, _MOST_VISITED)


def _exponents_of(decision: Value) -> list[Value]:
    def operands(value: Value) -> list[Value]:
        return [] if value.op in EXPONENTIAL else [*filter(follows_exponential, value.inputs)]

    parts = walk([decision], operands, _MOST_VISITED)
    return [each.inputs[0] for each in parts if each.op in EXPONENTIAL]


@memoized
def _decisions_near(graph: Graph) -> dict[Value, list[Node]]:
    """The unsound ones, by each value that is made from them or from their exponents."""
    found = defaultdict(list)
    for node in graph.nodes_of(ORDERING):
        if _is_unsound(decision := node.outputs[-1]) and decision in graph.live:
            for value in _made_from([decision, *_exponents_of(decision)]):
                found[value].append(node)
    return dict(found)


def meeting(graph: Graph, site: Value) -> dict[Value, Value]:
    """The decisions whose results meet the site's, and their replacements."""
    near = _decisions_near(graph).get(site.same, [])
    results = {*_made_from([site])} if near else set()
    met = (node.outputs[-1] for node in near if results.intersection(_made_from(node.outputs)))
    return {x: (_ranked if x.op in RANKING else _compared)(x) for x in met}
