"""Applies a move to a term so that its factors can still cancel against unmoved ones."""

from __future__ import annotations

import functools
import operator

from onnx_stable._graph import dims
from onnx_stable._graph.shapes import shape_of
from onnx_stable.rewriters.algebra.identities import reduce
from onnx_stable.rewriters.algebra.moves import AsIn, Move, Rearranged
from onnx_stable.rewriters.algebra.terms import (
    Logistic,
    Moved,
    Normal,
    Plain,
    Reduced,
    Term,
    exponential,
    plain,
    shape,
)


def moved(move: Move, term: Term) -> Term:
    """A move of one operand. It goes inside a lone exponential, where it stays comparable."""
    if move == Rearranged():
        return term
    if not term.factors and len(term.exponent) == 1:
        ((value, weight),) = term.exponent
        return exponential(term.graph, ((move.apply([value]), weight),)) * term.coefficient
    return Moved.term(term.graph, move, (term.unit,)) * term.coefficient


def as_two_of_a_kind(terms: list[Term]) -> list[Term]:
    """Two sigmoids or normal CDFs, for two selections of them: their gap has a form of its own."""
    inside = [each for each in map(_moved_inside, terms) if each]
    are_alike = len(inside) == len(terms) == 2 and type(inside[0].sole) is type(inside[1].sole)
    return inside if are_alike and terms[0].coefficient == -terms[1].coefficient else terms


def _moved_inside(term: Term) -> Term | None:
    match term.sole:
        case Moved(AsIn() as move, (Term(coefficient=1, sole=Logistic() | Normal() as atom),)):
            if not move.depends_on_order and len(atom.operands[0].exponent) == 1:
                inside = atom.with_operands(functools.partial(moved, move))
                return inside.as_term() * term.coefficient
    return None


def through_unit_axes(term: Term, before: dims.Shape, move: AsIn) -> Term | None:
    """Reshape a term factor by factor, if they all have the shape `before`."""
    wanted = shape_of(move.output)
    parts = [Term(term.graph, term.coefficient)]
    parts += [exponential(term.graph, (item,)) for item in term.exponent]
    if any(part.shape != before for part in parts[1:]):
        return None
    parts[1:] = [moved(move, part) for part in parts[1:]]
    for atom, power in term.factors:
        if shape(atom) != before:
            return None
        if isinstance(atom, Reduced) and dims.reduced(atom.inner.shape, atom.axes, True) == wanted:
            is_sum = atom.op in ("ReduceSum", "ReduceMean")
            fields = (atom.op, atom.inner, atom.axes, True)
            part = reduce(*fields) if is_sum else Reduced.term(term.graph, *fields)
        elif isinstance(atom, Plain):
            part = plain(move.apply([atom.value]))
        else:
            part = moved(move, atom.as_term())
        parts.append(part**power)
    return functools.reduce(operator.mul, parts)
