"""A total less a part of itself, as the sum of the other part: a survival function, for one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnx_stable._analysis.facts import length_along, scanned
from onnx_stable._build.builder import builder_of
from onnx_stable._build.forms.scaled import is_switch
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.operators import SELECTING
from onnx_stable._graph.shapes import positions_taken
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.cancelling import lines_up
from onnx_stable.rewriters.algebra.moves import AsIn
from onnx_stable.rewriters.algebra.terms import (
    Atom,
    Choice,
    Cumulative,
    MatMul,
    Moved,
    Plain,
    Reduced,
    Softmax,
    Term,
    plain,
    power_of_e,
    stand_in,
)

Complement = Callable[[Term], Term | None]


class Portion(NamedTuple):
    """A sum, a prefix sum or a matrix product, as what it adds up along which axes."""

    atom: Atom
    inner: Term
    axes: Axes
    keep: bool

    @classmethod
    def of(cls, atom: Atom | None) -> Portion | None:
        match atom:
            case Reduced("ReduceSum", inner, axes, keep):
                return cls(atom, inner, axes, keep)
            case Cumulative(inner, axis):
                return cls(atom, inner, Axes.of((axis,), inner.shape), True)
            case MatMul(left, _):
                return cls(atom, left, Axes((-1,)), True)
        return None

    def distributions(self) -> Iterator[Term]:
        """What it may be a part of, if that adds up to 1."""
        source, _ = _selection(self.inner, self.axes) or (self.inner, None)
        for atom, power in source.factors:
            if isinstance(atom, Softmax) and atom.axes == self.axes:
                yield atom.as_term()
            whole = self.total_in(atom) if power < 0 else None
            if whole and lines_up(whole) and whole.inner.is_nonnegative:
                yield whole.inner / whole.as_term()

    def total_in(self, atom: Atom | None) -> Reduced | None:
        """The atom, if it is a sum along the same axes."""
        match atom:
            case Reduced("ReduceSum", _, self.axes, _):
                return atom
        return None

    def rest_of(self, whole: Term, complement: Complement) -> list[Term]:
        """The addends of sum(whole) less this, if it is a part of that."""
        graph, atom = whole.graph, self.atom
        others = []
        if isinstance(atom, Cumulative):
            flags = not atom.exclusive, not atom.reverse
            others.append(Cumulative.term(graph, self.inner, atom.axis, *flags))
        if self.inner == whole and not isinstance(atom, MatMul):
            return others
        # Along an axis of another length, the whole could be empty or broadcast.
        if (length_along(whole.shape, self.axes) or 0) < 2:
            return []
        if isinstance(atom, MatMul):
            rest = _rest_of_fractions(atom.right) or complement(atom.right)
            if not (rest and self.inner == whole and rest.shape == atom.right.shape):
                return []
            return [MatMul.term(graph, whole, rest.unit) * rest.coefficient]
        left = _left_out(self.inner, whole, self.axes, complement)
        if not left or (others and not (left.is_nonnegative and self.inner.is_nonnegative)):
            return []
        total = Reduced.term(graph, "ReduceSum", left.unit, self.axes, self.keep)
        return [*others, total * left.coefficient]


def less_its_part(whole: Term, part: Term, complement: Complement) -> list[Term]:
    """The addends of sum(t) - cumsum(t), sum(t) - sum(t * mask), cumsum(t) - t or sum(t) - t."""
    graph = whole.graph
    match whole.sole:
        case Cumulative(inner, axis, False, reverse) if inner == part:
            return [Cumulative.term(graph, inner, axis, True, reverse)]
        case Reduced("ReduceSum", inner, Axes(single=int(axis)), True) if inner == part:
            # Bare exponentials have the complement of a softmax, which costs less.
            if inner.factors and inner.is_exponential and builder_of(whole).has("CumSum"):
                return [Cumulative.term(graph, inner, axis, True, way) for way in (False, True)]
    portion = Portion.of(part.sole)
    total = portion and portion.total_in(whole.sole)
    if not (portion and total and total.keep == portion.keep):
        return []
    return portion.rest_of(total.inner, complement)


def _left_out(part: Term, whole: Term, axes: Axes, complement: Complement) -> Term | None:
    if found := _selection(part, axes):
        return found[1] if found[0] == whole else None
    weight = part / whole
    atom = weight.sole if weight.coefficient == 1 else None
    rest = _one_less(atom.value) if isinstance(atom, Plain) else complement(weight)
    return whole * rest if rest and (whole * rest).shape == part.shape else None


def _one_less(weight: Value) -> Term:
    builder = builder_of(weight)
    if is_switch(weight):
        return plain(builder.cast(builder.op("Not", weight.inputs[0]), weight.dtype))
    return plain(1 - builder.widened(weight))


def _rest_of_fractions(matrix: Term) -> Term | None:
    """As of a table that says which classes make up a group. Any other matrix is a layer."""
    if matrix.coefficient != 1 or not isinstance(matrix.sole, Plain):
        return None
    return _one_less(matrix.sole.value) if scanned(matrix.sole.value).is_fraction else None


def _selection(part: Term, axes: Axes) -> tuple[Term, Term] | None:
    """What some elements along the axes were taken from, and the others."""
    graph = part.graph
    match part:
        case Term(coefficient=1, sole=Choice(condition, (a, b))):
            if not (a.coefficient and b.coefficient):
                return a if a.coefficient else b, Choice.term(graph, condition, (b, a))
        case Term(coefficient=1, sole=Moved(AsIn(taken), (source,))):
            return _with_the_others(taken, source, axes)
        case Term(coefficient=1, factors=(), exponent=((x, weight),)) if x.op in SELECTING:
            return _with_the_others(x, power_of_e(x.inputs[0]) ** weight, axes)
    return None


def _with_the_others(taken: Value, source: Term, axes: Axes) -> tuple[Term, Term] | None:
    axis, length = axes.single, length_along(source.shape, axes)
    if not (axis and length and (positions := positions_taken(taken, axis))):
        return None
    if not len(positions) == len({*positions}) < length:
        return None
    builder, others = builder_of(taken), sorted({*range(length)} - {*positions})
    (axis,) = builder.from_front((axis,), len(source.shape))
    move = AsIn(builder.op("Gather", stand_in(source), builder.integers(*others), axis=axis), (0,))
    return source, Moved.term(source.graph, move, (source,))
