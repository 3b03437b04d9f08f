"""A tensor as coefficient * product(atom ^ power) * exp(sum(weight * value)).

Terms are symbolic, so exp(x) / exp(x) and p / p cancel before anything is computed. A term may
have a smaller shape than the tensor it was read from; `Extent` restores it where that matters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.recurrences import stays_nonnegative
from onnx_stable._build.builder import builder_of
from onnx_stable._graph import dims
from onnx_stable._graph.constants import split_constant
from onnx_stable._graph.dims import Axes, Shape
from onnx_stable._graph.dtypes import FLOAT64
from onnx_stable._graph.memo import Memo, Unsupported, memoized
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Context, Value
from onnx_stable.rewriters.algebra.moves import Move

Exponent = tuple[tuple[Value, float], ...]
_Key = TypeVar("_Key", "Atom", Value)
_MOST_FACTORS = 8  # a longer product becomes one atom, so that chains stay linear


def merged(*groups: tuple[tuple[_Key, float], ...]) -> tuple[tuple[_Key, float], ...]:
    if len(groups) == 2 and not (groups[0] and groups[1]):
        return groups[0] or groups[1]
    weights: dict[_Key, float] = {}
    for group in groups:
        for key, weight in group:
            weights[key] = weights.get(key, 0) + weight
    return tuple(sorted(((k, w) for k, w in weights.items() if w), key=lambda item: item[0].serial))


def times(group: Iterable[tuple[_Key, float]], factor: float) -> tuple[tuple[_Key, float], ...]:
    return tuple((key, weight * factor) for key, weight in group if factor)


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one is slow to make
class Term:
    graph: Context = field(repr=False, compare=False)
    coefficient: float = 1.0
    factors: tuple[tuple[Atom, float], ...] = ()
    exponent: Exponent = ()

    @property
    def memo(self) -> Memo:
        return self.graph.memo

    @property
    def is_constant(self) -> bool:
        return not self.factors and not self.exponent

    @property
    def is_exponential(self) -> bool:
        """Does it hold an Exp, a Sigmoid or one of their kin?"""
        return bool(self.exponent) or any(atom.is_exponential for atom, _ in self.factors)

    @property
    def is_bare(self) -> bool:
        """Is it without a weight, a factor that holds no exponential?"""
        return all(atom.is_exponential for atom, _ in self.factors)

    @property
    def is_wide(self) -> bool:
        return any(value.dtype == FLOAT64 for value, _ in self.exponent) or any(
            atom.is_wide for atom, _ in self.factors
        )

    @property
    def sole(self) -> Atom | None:
        """The atom, if the term is just a multiple of one."""
        if len(self.factors) == 1 and not self.exponent and self.factors[0][1] == 1:
            return self.factors[0][0]
        return None

    @property
    def is_simple(self) -> bool:
        """One function of exponents, such as a sigmoid. Most sites are, and need no analysis."""
        atom = self.sole
        return atom is not None and atom.is_simple

    @property
    def shape(self) -> Shape:
        return dims.broadcast(
            *[shape_of(value) for value, _ in self.exponent],
            *[shape(atom) for atom, _ in self.factors],
        )

    @property
    def is_nonnegative(self) -> bool:
        return self.coefficient >= 0 and all(
            power % 2 == 0 or is_nonnegative(atom) for atom, power in self.factors
        )

    @property
    def unit(self) -> Term:
        return self if self.coefficient == 1 else self.with_coefficient(1.0)

    def with_coefficient(self, coefficient: float) -> Term:
        return Term(self.graph, coefficient, self.factors, self.exponent)

    def power_of(self, atom: Atom) -> float:
        return next((power for each, power in self.factors if each is atom), 0)

    def without(self, *atoms: Atom) -> Term:
        factors = tuple(item for item in self.factors if item[0] not in atoms)
        return Term(self.graph, self.coefficient, factors, self.exponent)

    def __mul__(self, other: Term | float) -> Term:
        if not isinstance(other, Term):
            other = Term(self.graph, other)
        coefficient = _checked(self.coefficient * other.coefficient)
        if not coefficient and self.coefficient and other.coefficient:
            raise Unsupported("its constants multiply to a number outside float64")
        exponent = merged(self.exponent, other.exponent)
        return Term(self.graph, coefficient, merged(self.factors, other.factors), exponent)

    def __neg__(self) -> Term:
        return self * -1

    def __truediv__(self, other: Term) -> Term:
        return self * other**-1

    def __pow__(self, power: float) -> Term:
        # sqrt(a * b) is not sqrt(a) * sqrt(b) when both are negative, nor is sqrt(a^2) just a.
        splits = float(power).is_integer() or (
            self.coefficient > 0 and all(is_nonnegative(atom) for atom, _ in self.factors)
        )
        if not splits or not self.coefficient:
            return Term(self.graph, 1.0, ((Group.of(self.graph, self), power),))
        try:
            coefficient = self.coefficient**power or math.inf
        except OverflowError:
            coefficient = math.inf
        factors, exponent = times(self.factors, power), times(self.exponent, power)
        return Term(self.graph, _checked(coefficient), factors, exponent)

    def bounded_in_size(self) -> Term:
        if len(self.factors) + len(self.exponent) <= _MOST_FACTORS:
            return self
        return Group.term(self.graph, self.unit) * self.coefficient


def _checked(coefficient: float) -> float:
    if not math.isfinite(coefficient):
        raise Unsupported("its constants multiply to a number outside float64")
    return coefficient


def exponential(graph: Context, exponent: Exponent) -> Term:
    return Term(graph, exponent=exponent)


def power_of_e(x: Value) -> Term:
    return Term(x.graph, exponent=((x, 1.0),))


def exp_of(x: Value) -> Term:
    """exp(x), with x's sign and constant factor drawn out so that exp(-2x) meets exp(2x)."""
    weight = 1.0
    if x.op == "Neg":
        weight, x = -1.0, x.inputs[0]
    if x.op == "Mul" and (split := split_constant(x)) and 0 < abs(split[0]) < math.inf:
        weight, x = weight * split[0], split[1]
    if x.op == "Neg":
        weight, x = -weight, x.inputs[0]
    return exponential(x.graph, ((x, weight),))


class Atom:
    """A factor that is not taken apart further. Equal atoms are the same object."""

    graph: Context
    memo: Memo
    serial: int
    is_exponential: bool
    is_wide: bool
    is_simple: bool
    height: int  # how deep sums nest inside it
    fields: tuple[Any, ...]
    operands: tuple[Term, ...]

    @classmethod
    def of(cls, graph: Context, *fields: Any) -> Self:
        known: dict[Any, Self] = graph.memo[cls]
        if (atom := known.get(fields)) is None:
            atom = known[fields] = cls(*fields)
            atom.graph, atom.memo, atom.serial = graph, graph.memo, next(graph.serials)
            atom.fields = fields
            terms = atom.operands = tuple(_terms_in(fields))
            atom.is_exponential = cls in (Far, Carried) or any(
                term.is_exponential for term in terms
            )
            atom.is_wide = any(term.is_wide for term in terms) or (
                isinstance(atom, Plain | Far | Carried) and atom.value.dtype == FLOAT64
            )
            atom.is_simple = cls in (Logistic, Softmax) and not terms[0].factors
            inner = (each.height for term in terms for each, _ in term.factors)
            atom.height = max(inner, default=0) + isinstance(atom, Sum)
        return atom

    @classmethod
    def term(cls, graph: Context, *fields: Any) -> Term:
        return cls.of(graph, *fields).as_term()

    def with_operands(self, change: Callable[[Term], Term]) -> Self:
        def changed(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(changed, part))
            return change(part) if isinstance(part, Term) else part

        return self.of(self.graph, *map(changed, self.fields))

    def as_term(self, power: float = 1.0) -> Term:
        return Term(self.graph, 1.0, ((self, power),))


def _terms_in(fields: Sequence[Any]) -> Iterator[Term]:
    for each in fields:
        if isinstance(each, Term):
            yield each
        elif isinstance(each, tuple):
            yield from (item for item in each if isinstance(item, Term))


@dataclass(eq=False, repr=False)
class Plain(Atom):
    """A tensor taken as it is."""

    value: Value


@dataclass(eq=False, repr=False)
class Far(Atom):
    """A product, power or determinant of plain tensors, which may not fit its type."""

    value: Value


@dataclass(eq=False, repr=False)
class Carried(Atom):
    """A running product, as a body receives it. Its next value holds it, so is read later."""

    value: Value
    read: Callable[[Value], Term]


@dataclass(eq=False, repr=False)
class Extent(Atom):
    """Ones, in the broadcast of the shapes that these tensors spell."""

    sizes: tuple[Value, ...]
    shape: Shape


@dataclass(eq=False, repr=False)
class Logistic(Atom):
    """odds / (1 + odds): with odds = exp(x), the sigmoid of x."""

    odds: Term


@dataclass(eq=False, repr=False)
class LogisticGap(Atom):
    """The difference of two sigmoids."""

    first: Term
    second: Term


@dataclass(eq=False, repr=False)
class Normal(Atom):
    """(1 + erf(u)) / 2, for growth = exp(u)."""

    growth: Term


@dataclass(eq=False, repr=False)
class NormalRatio(Atom):
    """That, times exp(u^2)."""

    growth: Term


@dataclass(eq=False, repr=False)
class NormalGap(Atom):
    """The difference of two of the first."""

    first: Term
    second: Term


@dataclass(eq=False, repr=False)
class Hyperbolic(Atom):
    """tanh(x), for growth = exp(x)."""

    growth: Term


@dataclass(eq=False, repr=False)
class Softplus(Atom):
    """log(1 + odds)"""

    odds: Term


@dataclass(eq=False, repr=False)
class Softmax(Atom):
    """weights / sum(weights), for weights = exp(x)."""

    weights: Term
    axes: Axes
    by_hand: bool


@dataclass(eq=False, repr=False)
class SoftmaxRest(Atom):
    """1 - softmax, or 1 - t / sum(t): the share of all the others."""

    softmax: Term


@dataclass(eq=False, repr=False)
class Sum(Atom):
    terms: tuple[Term, ...]


@dataclass(eq=False, repr=False)
class Difference(Atom):
    """Of two positive terms whose logarithms are accurate, so that it need not cancel."""

    first: Term
    second: Term


@dataclass(eq=False, repr=False)
class Reduced(Atom):
    op: str  # ReduceSum, ReduceMean, ReduceProd, or for a nonnegative term ReduceMax or ReduceMin
    inner: Term
    axes: Axes
    keep: bool


@dataclass(eq=False, repr=False)
class Cumulative(Atom):
    inner: Term
    axis: int
    exclusive: bool
    reverse: bool


@dataclass(eq=False, repr=False)
class MatMul(Atom):
    """Of operands of rank 2 or more."""

    left: Term
    right: Term


@dataclass(eq=False, repr=False)
class Moved(Atom):
    """Elements of the terms, rearranged."""

    move: Move
    terms: tuple[Term, ...]


@dataclass(eq=False, repr=False)
class Choice(Atom):
    condition: Value
    terms: tuple[Term, Term]


@dataclass(eq=False, repr=False)
class Extreme(Atom):
    """Max or Min of nonnegative terms."""

    op: str
    terms: tuple[Term, ...]


@dataclass(eq=False, repr=False)
class Magnitude(Atom):
    inner: Term


@dataclass(eq=False, repr=False)
class Group(Atom):
    inner: Term


GAUSSIAN = (Normal, NormalGap, NormalRatio)


def holds_a(term: Term, *kinds: type[Atom]) -> bool:
    return any(isinstance(atom, kinds) for atom, _ in term.factors)


@memoized
def holds_at_any_depth(term: Term, *kinds: type[Atom]) -> bool:
    inner = (each for atom, _ in term.factors for each in atom.operands)
    return holds_a(term, *kinds) or any(holds_at_any_depth(each, *kinds) for each in inner)


def is_carried(term: Term) -> bool:
    """Does it hold the state of a loop?"""
    return holds_at_any_depth(term, Carried)


def selects(atom: Atom) -> bool:
    """Is each of its elements just one element of an operand?"""
    is_extreme = isinstance(atom, Reduced) and atom.op in ("ReduceMax", "ReduceMin")
    return is_extreme or isinstance(atom, Choice | Moved)


def chooses(atom: Atom) -> bool:
    """The same, or is it the larger or the lesser of its terms?"""
    return selects(atom) or isinstance(atom, Extreme)


def growth_of_tanh(term: Term) -> Term | None:
    """exp(x), if the term is tanh(x) and no more."""
    if isinstance(term.sole, Hyperbolic) and abs(term.coefficient) == 1:
        return term.sole.growth**term.coefficient
    return None


def plain(value: Value) -> Term:
    return Plain.term(value.graph, value)


@memoized
def shape(atom: Atom) -> Shape:
    match atom:
        case Plain(value) | Far(value) | Carried(value):
            return shape_of(value)
        case Extent():
            return atom.shape
        case Reduced(_, inner, axes, keep):
            return dims.reduced(inner.shape, axes, keep)
        case MatMul(left, right):
            return shape_of(builder_of(atom).op("MatMul", stand_in(left), stand_in(right)))
        case Moved(move, terms):
            return move.shape([stand_in(term) for term in terms])
        case Choice(condition, terms):
            return dims.broadcast(shape_of(condition), *(term.shape for term in terms))
    return dims.broadcast(*(term.shape for term in atom.operands))


@memoized
def stand_in(term: Term) -> Value:
    """A value with the term's shape, to infer shapes with."""
    return builder_of(term).placeholder(FLOAT64, term.shape)


@memoized
def is_nonnegative(atom: Atom) -> bool:
    match atom:
        case Plain(value) | Far(value):
            return facts(value).is_nonnegative
        case Carried(value):
            return stays_nonnegative(value)
        case Magnitude():
            return True
        case Difference(first, second) if first.is_constant and not second.factors:
            return all(facts(x).scaled(weight).high <= 0 for x, weight in second.exponent)
        case Difference() | LogisticGap() | NormalGap() | Hyperbolic():
            return False
    return all(term.is_nonnegative for term in atom.operands)
