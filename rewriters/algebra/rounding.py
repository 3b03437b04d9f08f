"""Values of the model that are much less accurate than their type, and when that matters."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Set

from onnx_stable._analysis.facts import Facts, facts, scanned
from onnx_stable._analysis.safeguards import readers_of, results_of, results_that
from onnx_stable._graph.constants import is_fixed, split_constant, uniform
from onnx_stable._graph.dtypes import HALVES
from onnx_stable._graph.formats import largest
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import (
    ADDITIONS,
    BROADCASTING,
    COMPARING,
    KEEPING_SMALL,
    MOVING,
    PRODUCTS,
    REDUCING,
    SAME_SHAPE,
    SCALING,
    Layout,
    traits,
)
from onnx_stable._graph.values import Node, Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.cancelling import exponents_in, is_weighted
from onnx_stable.rewriters.algebra.log_shares import is_log_softmax
from onnx_stable.rewriters.algebra.parts import summands
from onnx_stable.rewriters.algebra.reach import Degree, reach
from onnx_stable.rewriters.algebra.reading import (
    LOGARITHMS,
    follows_exponential,
    log_argument,
    read,
)
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Difference,
    Extreme,
    MatMul,
    Moved,
    Plain,
    Sum,
    Term,
    plain,
)
from onnx_stable.rewriters.spellings import multiple

_MOST_VISITED, _NEARBY = 32, 4
KEEPING_ERROR = (SAME_SHAPE | BROADCASTING | REDUCING | MOVING) - COMPARING - {"Log"}
_KEEPING_SMALL = SCALING | REDUCING | MOVING | KEEPING_SMALL | {"CumSum", "Max", "Min", "Pow"}
EPSILON = 1e-3  # a floor or an addend below this still lets an error be magnified


@memoized
def is_coarse(value: Value) -> bool:
    """Is it only right to about 1e-7 absolutely, as a runtime's Sigmoid and any 1 - p are?"""
    if not follows_exponential(value) or not (term := read(value)).is_exponential:
        return False
    if value.op in ("Add", "Sub") and not isinstance(term.sole, Sum | Difference):
        return True
    if value.op in ("Exp", "Sigmoid", "Softmax", "Softplus", "Log"):
        return value.op == "Sigmoid"
    return any(map(is_coarse, value.inputs))


def least_size(operand: Value) -> float:
    """Near 0, a runtime's sigmoid and most logarithms are right only to a rounding of 1."""
    scale, core, *_ = multiple(operand)
    is_logarithm = core.op in (*LOGARITHMS, "LogSoftmax") and not read(core).is_exponential
    return abs(scale) if is_logarithm or is_coarse(core) else 0.0


def _range_of(value: Value) -> Facts:
    """Its term may know of a sign that its operands do not, as of p / p."""
    low, high = facts(value)
    is_positive = follows_exponential(value) and read(value).is_nonnegative
    return Facts(max(low, 0) if is_positive else low, high)


def can_cancel(total: Value) -> bool:
    """Is it a sum of which only the rounding of its addends may be left?"""
    if total.op not in ADDITIONS or len({*total.inputs}) < 2:  # of x and x, nothing or twice it is
        return False
    ranges = [*map(_range_of, total.inputs)]
    ranges[1] = ranges[1].scaled(-1 if total.op == "Sub" else 1)
    is_signed = min(each.low for each in ranges) < 0 < max(each.high for each in ranges)
    return is_signed or any(map(least_size, total.inputs))


def is_huge(value: Value) -> bool:
    """And no activation: that has signs of its own, and is centred as a matter of course."""
    if not follows_exponential(value) or reach(term := read(value)).large is not Degree.BADLY:
        return False
    return not any(is_weighted(each) and not each.unit.is_nonnegative for each in summands(term))


def cancels_huge_terms(total: Value) -> bool:
    """Of the same exponents, and so not by chance."""
    huge = filter(is_huge, total.inputs) if total.op in ADDITIONS else ()
    sources = itertools.combinations((exponents_in(read(each)) for each in huge), 2)
    return any(a & b for a, b in sources) and can_cancel(total)


def magnifies(node: Node, x: Value) -> bool:
    is_root = node.op == "Pow" and (uniform(node.inputs[1]) or 0) < 1
    is_divisor = node.op == "Div" and node.inputs[1] is x
    return is_root or is_divisor or node.op in ("Log", "Reciprocal", "ReduceLogSum", "Sqrt")


def is_epsilon_added(value: Value) -> bool:
    split = split_constant(value) if value.op == "Add" else None
    return split is not None and abs(split[0]) < EPSILON


def can_vanish(value: Value) -> bool:
    return facts(value).magnitude().low < EPSILON


@memoized
def needs_its_digits_near_zero(value: Value) -> bool:
    """Is a multiple of it under a root, a logarithm or a division, as in log(-log(p))?

    So is its expm1, as in log(1 - exp(log(p))). Or is it over what is 0 with it: log(p) / (1 - p)?
    """
    found = _small_with(value)
    powers = (x for each in found for x in readers_of(each) if x.op in ("Exp", "Expm1"))
    gaps = (x for power in powers for x in (power, *readers_of(power)))
    found += [x for gap in gaps if isinstance(read(gap).sole, Difference) for x in _small_with(gap)]
    readers = ((node, x) for x in found for node in x.readers)
    return any(magnifies(n, x) or _is_over_a_zero(n) or _is_lifted(n, x) for n, x in readers)


def _small_with(value: Value) -> list[Value]:
    return results_that(value, lambda x: x.op in _KEEPING_SMALL or adds_up_groups(x), _MOST_VISITED)


def adds_up_groups(product: Value) -> bool:
    """By a table of fractions, or probabilities by probabilities. Any other matrix is a layer."""
    if product.op != "MatMul":
        return False
    terms = (read(x) if follows_exponential(x) else plain(x) for x in product.inputs)
    are_shares = [term.is_nonnegative and term.is_bare for term in terms]
    ranges = scanned if any(are_shares) else facts  # a layer's weights are not worth reading
    tables = filter(is_fixed, product.inputs)
    return all(are_shares) or any(ranges(each).is_fraction for each in tables)


def is_under_a_root(value: Value) -> bool:
    """Or is a multiple of it? Then a rounding below 0 gives NaN, and one above it shows."""
    readers = (x for each in results_of(value, SCALING, _NEARBY) for x in readers_of(each))
    powers = (uniform(x.inputs[1]) if x.op == "Pow" else 0.5 * (x.op == "Sqrt") for x in readers)
    return any(power is None or power % 1 for power in powers)


def is_added_to_what_needs_digits(value: Value) -> bool:
    """To another function of exponentials, which may be near 0 as well."""
    totals = (each for each in readers_of(value) if each.op in ("Add", "Sub"))
    return any(
        all(map(follows_exponential, each.inputs)) and needs_its_digits_near_zero(each)
        for each in totals
    )


def _is_lifted(node: Node, x: Value) -> bool:
    """By the others in a product along an axis, or by an exponential that can be huge."""
    others = (each for each in node.inputs if each is not x and follows_exponential(each))
    sizes = (reach(read(each)) for each in others if node.op in ("Div", "Mul"))
    ends = (size.large if node.op == "Mul" else size.small for size in sizes)
    return node.op == "ReduceProd" or Degree.BADLY in ends


def _is_over_a_zero(node: Node) -> bool:
    factors = node.inputs if node.op == "Mul" else node.outputs[:1]
    quotients = (multiple(x).core for x in factors)
    divisors = (multiple(x.inputs[-1]).core for x in quotients if x.op in ("Div", "Reciprocal"))
    zeros = (
        log_argument(x) or is_log_softmax(x, read) or (is_coarse(x) and can_vanish(x))
        for x in divisors
    )
    return node.op in ("Div", "Mul") and any(zeros)


def _asks_for_a_sign(node: Node) -> bool:
    return node.op == "Sign" or (node.op in COMPARING and 0 in map(uniform, node.inputs))


def is_magnified(value: Value) -> bool:
    """Can a root, a logarithm, a division, a factor or a sign make much of a subnormal value?"""

    def lifts(node: Node, x: Value) -> bool:
        """Half precision holds neither so small a value nor a factor that would show it."""
        if x.dtype in HALVES or not (node.op in PRODUCTS or node.op in ("Div", "Mul")):
            return False
        factors = (facts(each) for each in node.inputs[:2] if each is not x)
        return any((each.reciprocal() if node.op == "Div" else each).size > 2 for each in factors)

    found = results_of(value, KEEPING_ERROR, _MOST_VISITED)
    readers = ((node, x) for x in found for node in x.readers)
    return any(
        magnifies(node, x) or lifts(node, x) or _asks_for_a_sign(node) for node, x in readers
    )


def divides_out_its_own_error(term: Term) -> bool:
    """f(p) / p or p / f(p), for an f that cannot be read and a p that is coarse or underflows.

    The model's p is wrong alike above and below the line. An accurate p on one side is worse.
    """
    is_lone = term.sole and not isinstance(term.sole, Sum)
    parts = _parts(term) if not is_lone and term.is_exponential else frozenset()
    return any(
        (shared, is_above != inner_is_above) in parts
        for part, is_above in parts
        if isinstance(part, Plain)
        for source in inexact_sources(part.value)
        for shared, inner_is_above in _parts(read(source))
        if not isinstance(shared, Plain)
    )


@memoized
def _parts(term: Term) -> frozenset[tuple[Atom | Value, bool]]:
    """Its atoms and exponents, through sums and moves, and whether each is above the line."""
    parts: set[tuple[Atom | Value, bool]] = {(x, weight > 0) for x, weight in term.exponent}
    for atom, power in term.factors:
        parts.add((atom, power > 0))
        for addend in atom.operands if isinstance(atom, Extreme | MatMul | Moved | Sum) else ():
            parts |= {(part, is_above == (power > 0)) for part, is_above in _parts(addend)}
    return frozenset(parts)


def _mixes_probabilities(value: Value) -> bool:
    """A pool or a convolution of them alone. One of gated activations is an ordinary layer."""
    if traits(value.op).layout is not Layout.WINDOW and value.op not in ("Conv", "ConvTranspose"):
        return False
    term = read(value.inputs[0])
    while isinstance(term.sole, Moved):
        term = term.sole.terms[0]
    return term.is_exponential and term.is_bare


def _sources(opaque: Value, through: Set[str]) -> Iterator[Value]:
    """The probabilities and exponentials that a plain tensor is made of."""

    def behind(value: Value) -> tuple[Value, ...]:
        is_opaque = read(value).unit == plain(value) or value.op == "Neg"
        is_passed = is_opaque and (value.op in through or _mixes_probabilities(value))
        return value.inputs if is_passed else ()

    return (each for each in walk([opaque], behind, _MOST_VISITED) if read(each).is_exponential)


def inexact_sources(opaque: Value, through: Set[str] = KEEPING_ERROR) -> Iterator[Value]:
    found = _sources(opaque, through)
    return (x for x in found if is_coarse(x) or x.dtype in HALVES or reach(read(x)).small)


@memoized
def hides_an_overflow(opaque: Value) -> bool:
    """As relu(w + exp(x)) does. A division or a minimum would make a number of its infinity."""
    sizes = (reach(read(each)).large for each in _sources(opaque, KEEPING_ERROR | {"Log"}))
    return Degree.BADLY in sizes and facts(opaque).size >= largest(opaque.dtype)
