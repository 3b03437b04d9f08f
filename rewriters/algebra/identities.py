"""The identities that turn sums and quotients of exponentials into named atoms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_stable._analysis.idioms import squared
from onnx_stable._graph import dims
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ELUS, SELECTING
from onnx_stable.rewriters.algebra.cancelling import lines_up, share_of
from onnx_stable.rewriters.algebra.elus import depth_of, height_of
from onnx_stable.rewriters.algebra.gaussians import without_square
from onnx_stable.rewriters.algebra.parts import (
    TALLEST_DISTRIBUTED,
    common_factor,
    has_digits_near_one,
    has_exact_log,
    result_of,
    summands,
)
from onnx_stable.rewriters.algebra.portions import Portion, less_its_part
from onnx_stable.rewriters.algebra.reach import Degree, reach
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Choice,
    Difference,
    Extent,
    Extreme,
    Group,
    Hyperbolic,
    Logistic,
    LogisticGap,
    MatMul,
    Moved,
    Normal,
    NormalGap,
    Plain,
    Reduced,
    Softmax,
    SoftmaxRest,
    Softplus,
    Sum,
    Term,
    exp_of,
    is_nonnegative,
    plain,
    power_of_e,
    shape,
)

_MOST_TERMS = 8
_OF_COMPLEMENTS = {"ReduceMax": "ReduceMin", "ReduceMean": "ReduceMean", "ReduceMin": "ReduceMax"}


def logistic(odds: Term) -> Term:
    return Logistic.term(odds.graph, odds) if odds.exponent else Term(odds.graph, 0.5)


def _tanh_of(odds: Term) -> Term:
    """(odds - 1) / (odds + 1), with one atom for both signs."""
    sign = math.copysign(1, odds.exponent[-1][1])
    return Hyperbolic.term(odds.graph, odds ** (sign / 2)) * sign


def add(terms: Sequence[Term]) -> Term:
    graph = terms[0].graph
    opened = [part for term in terms for part in summands(term)]
    collected = _collected(opened)
    if len(opened) <= _MOST_TERMS and (shorter := _without_a_part(collected)):
        return shorter
    # Opening a signed sum would hide it from the identities below, unless something cancels.
    if len(opened) > _MOST_TERMS or (
        len(collected) == len(opened) and any(term.coefficient < 0 for term in opened)
    ):
        collected = _collected(terms)
    if len(collected) < 2:
        return collected[0] if collected else Term(graph, 0.0)
    if len(collected) == 2 and (named := _named_pair(*collected)):
        return named
    if len(collected) > 2 and (paired := _with_complement(collected)):
        return paired
    if all(t.is_nonnegative for t in collected) and (shared := common_factor(collected)).factors:
        rests = [each / shared for each in collected]
        if any(each.is_exponential for each in rests):
            return shared * add(rests)
    common = collected[0].coefficient
    if any(term.coefficient != common for term in collected):
        # k a - k b shares the rounding of a - b, which may cancel against it.
        size = abs(common) if all(abs(t.coefficient) == abs(common) for t in collected) else 1.0
        common = -1.0 if all(term.coefficient < 0 for term in collected) else size
    parts = (term.with_coefficient(term.coefficient / common) for term in collected)
    return Sum.term(graph, tuple(sorted(parts, key=_order))) * common


def _order(term: Term) -> list[tuple[int, float]]:
    return [(a.serial, n) for a, n in term.factors] + [(v.serial, n) for v, n in term.exponent]


def _collected(terms: Sequence[Term]) -> list[Term]:
    totals: dict[Term, list[float]] = {}
    for term in terms:
        totals.setdefault(term.unit, []).append(term.coefficient)
    return [unit * sum(weights) for unit, weights in totals.items() if sum(weights)]


def _with_complement(terms: list[Term]) -> Term | None:
    """(1 + eps - p), (1 - p + q): the constant pairs with the probability it is taken from."""
    constant = next((term for term in terms if term.is_constant), None)
    for other in terms:
        if constant and other is not constant and (named := _from_constant(constant, other)):
            return add([named, *(term for term in terms if term not in (constant, other))])
    return None


def _named_pair(a: Term, b: Term) -> Term | None:
    graph = a.graph
    shared = tuple(
        (atom, min(power, b.power_of(atom), key=abs))
        for atom, power in a.factors
        if power * b.power_of(atom) > 0 and not (power - b.power_of(atom)) % 1
    )
    common = Term(graph, 1.0, shared, a.exponent if a.exponent == b.exponent else ())
    a, b = a / common, b / common
    for first, second in ((a, b), (b, a)):
        if first.is_constant and (named := _from_constant(first, second)):
            return common * named
        if named := _mirrored_softplus(first, second):
            return common * named
    if abs(a.coefficient) == abs(b.coefficient) and (gap := _gap_of_errors(a, b)):
        return common * gap
    if a.coefficient != -b.coefficient:
        return None
    if a.coefficient < 0:
        a, b = b, a
    size, a, b = a.coefficient, a.unit, b.unit
    if isinstance(a.sole, Logistic) and isinstance(b.sole, Logistic):
        if a.sole.odds == b.sole.odds**-1:
            return common * _tanh_of(a.sole.odds) * size
        return common * LogisticGap.term(graph, a.sole.odds, b.sole.odds) * size
    if (upper := _argument_of("Tanh", a)) and (lower := _argument_of("Tanh", b)):
        return common * LogisticGap.term(graph, upper**2, lower**2) * (2 * size)
    if isinstance(a.sole, Normal) and isinstance(b.sole, Normal):
        return common * NormalGap.term(graph, a.sole.growth, b.sole.growth) * size
    if isinstance(a.sole, Reduced) and isinstance((share := simplify(b / a)).sole, Softmax):
        return common * a * SoftmaxRest.term(graph, share) * size  # the sum, leaving one out
    from_one = a.is_constant and b.is_exponential and b.is_nonnegative and not reach(b).large
    from_one = from_one and (has_digits_near_one(b) or is_product_of_rests(b))
    if from_one or (has_exact_log(a) and has_exact_log(b)):
        # exp(a) - exp(b) and exp(b) - exp(a) share one atom, so that they can cancel.
        # The order is the model's, which decides the sign of a 0, and so of a pole.
        if graph.memo[_named_pair].setdefault(frozenset((a, b)), a) != a:
            size, a, b = -size, b, a
        return common * Difference.term(graph, a, b) * size
    return None


def is_product_of_rests(term: Term) -> bool:
    """As prod(1 - p q) is. Its sums have their digits near 1 in their complements."""

    def has_digits(atom: Atom) -> bool:
        if isinstance(atom, Reduced) and atom.op == "ReduceProd":
            return is_product_of_rests(atom.inner)
        own = atom.as_term()
        return bool(complement(own)) if isinstance(atom, Sum) else has_digits_near_one(own)

    is_bare = term.coefficient == 1 and not term.exponent and term.is_nonnegative
    return is_bare and all(n > 0 and x.is_exponential and has_digits(x) for x, n in term.factors)


def _without_a_part(terms: list[Term]) -> Term | None:
    """Whatever its signs and order, or a quotient would be mended on one side only."""
    for total in terms:
        for atom in (atom for atom, power in total.factors if power == 1 and Portion.of(atom)):
            weight = total.without(atom)
            for part in (each for each in terms if each.coefficient == -total.coefficient):
                if rest := less_its_part(atom.as_term(), -part / weight, complement):
                    return add([add(rest) * weight, *(t for t in terms if t not in (total, part))])
    return None


def complement_of_portion(p: Term) -> Term | None:
    """For a part of a distribution, or a part of a sum over that sum."""
    for total in (atom.as_term() for atom, n in p.factors if n == -1 and is_nonnegative(atom)):
        if rest := less_its_part(total, p * total, complement):
            return add(rest) / total
    if portion := Portion.of(p.sole):
        for distribution in portion.distributions():
            if addends := portion.rest_of(distribution, complement):
                return add(addends)
    return None


def _mirrored_softplus(a: Term, b: Term) -> Term | None:
    """softplus(x) - x = softplus(-x), read from either side."""
    if isinstance(a.sole, Softplus) and isinstance(b.sole, Softplus):
        (logit, weight), *others = a.sole.odds.exponent
        if not others and a.sole.odds == b.sole.odds**-1 and a.coefficient == -b.coefficient:
            return plain(logit) * (weight * a.coefficient)
    if isinstance(a.sole, Softplus) and isinstance(b.sole, Plain):
        odds, x = a.sole.odds, exp_of(b.sole.value)
        if odds == x ** (-b.coefficient / a.coefficient):
            return Softplus.term(a.graph, odds**-1) * a.coefficient
    return None


def _gap_of_errors(a: Term, b: Term) -> Term | None:
    """k erf(x) - k erf(y), or with a plus for -y."""
    first, second = _argument_of("Erf", a.unit), _argument_of("Erf", b.unit)
    if first is None or second is None:
        return None
    second = second ** (-b.coefficient / a.coefficient)
    return NormalGap.term(a.graph, first, second) * (2 * a.coefficient)


def _from_constant(constant: Term, other: Term) -> Term | None:
    """c - k p = (c - k) + k (1 - p), and c + k tanh x = (c - k) + 2 k sigmoid(2x), as for erf."""
    c, k = constant.coefficient, other.coefficient
    if k == -2 * c and isinstance(other.sole, Logistic):  # 2 sigmoid(x) - 1 = tanh(x / 2)
        return _tanh_of(other.sole.odds) * -c
    if (elu := result_of(ELUS, other)) and 0 < (depth := depth_of(elu.core)) <= c / k:
        return add([constant.with_coefficient(c - k * depth), height_of(elu) * k])
    if isinstance(choice := other.sole, Choice) and any(_raised(x * k, c) for x in choice.terms):
        return choice.with_operands(lambda x: _raised(x * k, c) or add([constant, x * k])).as_term()
    if abs(k) > abs(c):
        return None
    rest = complement(other.unit) if (c > 0) != (k > 0) else None
    if rest is None and (c > 0) != (k > 0) and other.factors and not other.exponent:
        inverse = complement(other.unit**-1)  # 1 - 1 / p = -(1 - p) / p
        rest = inverse and -inverse * other.unit
    if growth := _tanh_argument(other.unit):
        rest = logistic(growth ** (2 if (c > 0) == (k > 0) else -2)) * 2
    if growth := _argument_of("Erf", other.unit):
        rest = Normal.term(other.graph, growth ** (1 if (c > 0) == (k > 0) else -1)) * 2
    if rest is None:
        return None
    taken = math.copysign(k, c)
    return add([constant.with_coefficient(c - taken), rest * taken])


def _raised(term: Term, by: float) -> Term | None:
    """Back to the exponential that the same constant was taken from, as in a hand-written ELU."""
    if not (isinstance(gap := term.sole, Difference) and abs(term.coefficient) == abs(by)):
        return None
    power, one = gap.operands if term.coefficient == by else gap.operands[::-1]
    return power * by if one.is_constant else None


def _argument_of(op: str, term: Term) -> Term | None:
    """exp(x), if the term is a multiple of op(x), for an odd op."""
    found = result_of((op,), term, SELECTING | {"Abs"})
    return found and power_of_e(found.moved(found.core.inputs[0]))


def _tanh_argument(term: Term) -> Term | None:
    return term.sole.growth if isinstance(term.sole, Hyperbolic) else _argument_of("Tanh", term)


@memoized
def complement(p: Term) -> Term | None:
    """1 - p as a term that does not cancel, for a p that is known to lie in [0, 1]."""
    graph, atom = p.graph, p.sole
    if p.is_constant:
        return Term(graph, 1 - p.coefficient) if 0 <= p.coefficient <= 1 else None
    if isinstance(atom, Extent):
        rest = complement(p.without(atom))
        return rest and rest * p.unit
    if p.coefficient != 1:
        return None
    if isinstance(whole := share_of(p), Sum) and is_nonnegative(whole):
        others = add([*whole.terms, -(own := p.without(whole))])
        # Over the whole, infinite others would give NaN.
        odds = simplify(own / others) if others.is_nonnegative else None
        return odds and simplify(add([Term(graph), odds]) ** -1)
    if isinstance(whole, Reduced) and whole.inner.coefficient == 1 and p.is_nonnegative:
        return SoftmaxRest.term(graph, p)
    if (rest := complement_of_portion(p)) or p.exponent:
        return rest
    if atom is None:
        return _complement_of_product(p)
    match atom:
        case Logistic(odds):
            return logistic(odds**-1)
        case Normal(growth):
            return Normal.term(graph, growth**-1)
        case Difference(_, survival) if is_nonnegative(atom):
            return survival
        case Softmax():
            return SoftmaxRest.term(graph, p)
        case SoftmaxRest(softmax):
            return softmax
        case Plain() if (found := result_of(("Mul", "Pow"), p)) and (base := squared(found.core)):
            power = _tanh_argument(plain(found.moved(base)))
            return power and _slope_of_tanh(power)
        case Group(inner):
            return complement(inner)
        case Reduced(op, inner, axes, keep) if op in _OF_COMPLEMENTS:
            rest = complement(inner)
            if rest and rest.shape == inner.shape:
                return Reduced.term(graph, _OF_COMPLEMENTS[op], rest, axes, keep)
        case Sum((first, second)):
            return _complement_of_mixture(first, second)
        case Moved() | Choice() | Extreme():
            return _complement_of_each(atom)
    return None


def _slope_of_tanh(growth: Term) -> Term:
    """1 - tanh(x)^2"""
    return logistic(growth**2) * logistic(growth**-2) * 4


def _complement_of_product(p: Term) -> Term | None:
    """1 - a b = (1 - a) + a (1 - b)"""
    first, power = p.factors[0]
    if len(p.factors) == 1 and power == 2 and isinstance(first, Hyperbolic):
        return _slope_of_tanh(first.growth)
    if len(p.factors) == 1 and power == 0.5:  # 1 - sqrt(a) = (1 - a) / (1 + sqrt(a))
        rest = complement(first.as_term())
        return rest and rest / add([Term(p.graph), p])
    powers = [power for _, power in p.factors]
    if any(power < 0 or power % 1 for power in powers) or sum(powers) > _MOST_TERMS:
        return None
    head = first.as_term()
    head_rest, tail_rest = complement(head), complement(p / head)
    return add([head_rest, head * tail_rest]) if head_rest and tail_rest else None


def _complement_of_mixture(first: Term, second: Term) -> Term | None:
    """1 - (g a + (1 - g) b) = g (1 - a) + (1 - g) (1 - b), for a gate g or a constant."""
    if first.is_constant and first.coefficient > 0 and first.coefficient + second.coefficient == 1:
        rest = complement(second.unit)
        return rest and rest * second.coefficient
    for atom, power in first.factors:
        gates = atom.as_term(), complement(atom.as_term()) if power == 1 else None
        if gates[1] and gates[1].sole and second.power_of(gates[1].sole) == 1:
            a, b = complement(first / gates[0]), complement(second / gates[1])
            if a and b:
                return add([each for each in (gates[0] * a, gates[1] * b) if each.coefficient])
    return None


def _complement_of_each(atom: Moved | Choice | Extreme) -> Term | None:
    rests = [complement(term) for term in atom.terms]
    terms = tuple(rest for rest in rests if rest)
    if len(terms) < len(rests) or any(
        rest.shape != term.shape for rest, term in zip(terms, atom.terms, strict=True)
    ):
        return None
    if isinstance(atom, Extreme):
        return Extreme.term(atom.graph, "Min" if atom.op == "Max" else "Max", terms)
    if isinstance(atom, Choice):
        return Choice.term(atom.graph, atom.condition, terms)
    return None if atom.move.depends_on_order else Moved.term(atom.graph, atom.move, terms)


def reduce(op: str, inner: Term, axes: Axes, keep: bool) -> Term:
    """A sum or mean, with the normalisers that do not vary along its axes taken outside."""
    outside = Term(inner.graph, inner.coefficient or 1.0)
    for atom, power in inner.factors if keep else ():
        is_normaliser = power < 0 and atom.is_exponential
        if is_normaliser and dims.constant_along(shape(atom), axes):
            rest = inner / (outside * atom.as_term(power))
            if dims.covers(rest.shape, shape(atom)):
                outside *= atom.as_term(power)
    return outside * Reduced.term(inner.graph, op, inner / outside, axes, keep)


@memoized
def simplify(term: Term) -> Term:
    while True:
        for atom, power in term.factors:
            if (simpler := _absorb(term, atom, power)) is not None:
                term = simpler
                break
        else:
            return term.bounded_in_size()


def _holds(term: Term, part: Term, sign: float) -> bool:
    """Is part ^ sign one of the term's factors?"""
    weights = dict(term.exponent)
    return all(weights.get(value, 0) / (weight * sign) >= 1 for value, weight in part.exponent)


def _absorb(term: Term, atom: Atom, power: float) -> Term | None:
    """Combine one power of an atom with what it normalises."""
    graph, step = term.graph, math.copysign(1, power)
    if abs(power) < 1:
        return None
    match atom:
        case Reduced("ReduceSum", inner, axes, _) if lines_up(atom):
            if not inner.factors and inner.exponent and _holds(term, inner, -step):
                share = Softmax.term(graph, inner, axes, True)
                return term * (share * atom.as_term() / inner) ** -step
        case Sum((a, b)) if not (a.factors or b.factors) and a.coefficient == b.coefficient == 1:
            return _absorb_pair(term, atom, a, b, step)
        case Sum(terms) if power == 1 and atom.height <= TALLEST_DISTRIBUTED:
            rest = term.without(atom)
            if rest.is_exponential and _cancels_inside(rest, atom):
                parts = [simplify(rest * each) for each in terms]
                # Where nothing cancels, multiplying out only risks inf - inf.
                before = sum(_degree(rest) + _degree(each) for each in terms)
                return add(parts) if sum(map(_degree, parts)) < before else None
        case Logistic(odds) if _holds(term, odds, -step):
            return term * (logistic(odds**-1) * odds / atom.as_term()) ** step
        case Normal() if term.exponent:
            return without_square(term, atom, step)
        case MatMul(left, right) if power == 1:
            return _normalise_rows(term, atom, left, right)
    return None


def _degree(term: Term) -> float:
    powers = [power for atom, power in term.factors if atom.is_exponential]
    return sum(map(abs, [*powers, *(weight for _, weight in term.exponent)]))


def _cancels_inside(factor: Term, total: Sum) -> bool:
    """Is it worth multiplying the sum out? Gradients are signed sums of quotients."""
    if reach(total.as_term()).inverted and not total.as_term().is_nonnegative:
        return True
    return any(
        atom.is_exponential and all(term.power_of(atom) * power < 0 for term in total.terms)
        for atom, power in factor.factors
    )


def _absorb_pair(term: Term, atom: Atom, a: Term, b: Term, step: float) -> Term | None:
    """exp a / (exp a + exp b) is a sigmoid, and (exp a - exp b) / (exp a + exp b) a tanh."""
    for other, power in term.factors:
        if isinstance(other, Difference) and {*other.operands} == {a, b} and power * step <= -1:
            tanh = _tanh_of(other.first / other.second)
            return term * (tanh * atom.as_term() / other.as_term()) ** -step
    for own, rival in sorted([(a, b), (b, a)], key=lambda pair: pair[0].is_constant):
        if _holds(term, own, -step) and (own.exponent or step < 0):
            return term * (logistic(own / rival) * atom.as_term() / own) ** -step
    return None


def _normalise_rows(term: Term, atom: Atom, left: Term, right: Term) -> Term | None:
    """(e @ v) / sum(e) = (e / sum(e)) @ v"""
    for other, power in term.factors:
        totals = [each.sole for each in other.terms] if isinstance(other, Sum) else [other]
        is_row_sum = any(
            isinstance(total, Reduced) and total.inner == left and total.axes.single == -1
            for total in totals
        )
        if (
            power == -1
            and is_row_sum
            and dims.constant_along(shape(other), Axes((-1,)))
            and dims.covers(left.shape, shape(other))
            and reach(right).large is not Degree.BADLY
        ):
            shares = simplify(left / other.as_term())
            return term.without(atom, other) * MatMul.term(term.graph, shares, right)
    return None
