"""MatMul, Gemm and Einsum as moves around one product of matrices."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_stable._analysis.idioms import takes_any_rank
from onnx_stable._build.builder import builder_of
from onnx_stable._graph import dims
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.identities import reduce, simplify
from onnx_stable.rewriters.algebra.moves import Rearranged, UnitAxes
from onnx_stable.rewriters.algebra.reshaping import moved
from onnx_stable.rewriters.algebra.terms import MatMul, Term

Labels = list[str]


def matrix_product(left: Term, right: Term) -> Term:
    return MatMul.term(left.graph, left.unit, right.unit) * left.coefficient * right.coefficient


def _rank(term: Term) -> int:
    rank = dims.rank_of(term.shape)
    if rank is None:
        raise Unsupported("the rank of a matrix operand is unknown")
    return rank


def _matmul_of_any_rank(left: Term, right: Term, operands: Sequence[Value]) -> Term:
    builder = builder_of(left)
    added = [*map(builder.axis_if_vector, operands, (-2, -1))]
    matrices = (
        term if (dims.rank_of(term.shape) or 0) > 1 else moved(UnitAxes(axes, add=True), term)
        for term, axes in zip((left, right), added, strict=True)
    )
    return moved(UnitAxes(builder.op("Concat", *added, axis=0)), matrix_product(*matrices))


def matmul(left: Term, right: Term, operands: Sequence[Value]) -> Term:
    """The operands are the values that the terms were read from."""
    if dims.rank_of(left.shape) is None or dims.rank_of(right.shape) is None:
        return _matmul_of_any_rank(left, right, operands)
    dropped: tuple[int, ...] = ()
    if _rank(left) == 1:
        left, dropped = moved(Rearranged(added=(0,)), left), (-2,)
    if _rank(right) == 1:
        right, dropped = moved(Rearranged(added=(1,)), right), (*dropped, -1)
    return moved(Rearranged(dropped=dropped), matrix_product(left, right))


def gemm(value: Value, left: Term, right: Term) -> Term:
    """Without its alpha and its bias."""
    has_any_rank = takes_any_rank(value)
    if value.attribute("transA", 0) and (rank := _rank(left) if has_any_rank else 2) > 1:
        left = moved(Rearranged(order=(*range(rank - 2), rank - 1, rank - 2)), left)
    if value.attribute("transB", 0):
        right = moved(Rearranged(order=(1, 0)), right)
    return matmul(left, right, value.inputs[:2]) if has_any_rank else matrix_product(left, right)


def einsum(equation: str, terms: Sequence[Term]) -> Term:
    spelled, arrow, spelled_result = equation.replace(" ", "").partition("->")
    if spelled.count(",") + 1 != len(terms):
        raise Unsupported("the equation does not match the operands")
    operands = [
        _labels(text, _rank(term) - len(text.replace("...", "")))
        for text, term in zip(spelled.split(","), terms, strict=True)
    ]
    everything = [label for labels in operands for label in labels]
    if not arrow:
        spelled_result = "..." + "".join(
            sorted(each for each in everything if each.isalpha() and everything.count(each) == 1)
        )
    result = _labels(spelled_result, len({each for each in everything if not each.isalpha()}))
    if not set(result) <= set(everything):
        raise Unsupported("the equation does not match the operands")
    term, labels = terms[0], operands[0]
    for position in range(1, len(terms)):
        later = {*result, *(label for rest in operands[position + 1 :] for label in rest)}
        term, labels = _contract(term, labels, terms[position], operands[position], later)
    term, labels = _sum_others(term, labels, set(result))
    return _arranged(term, labels, result)


def _labels(text: str, broadcast_rank: int) -> Labels:
    before, ellipsis, after = text.partition("...")
    labels = [*before, *(map(str, range(-broadcast_rank, 0)) if ellipsis else ()), *after]
    if len(set(labels)) < len(labels):
        raise Unsupported("the equation takes a diagonal")
    return labels


def _sum_others(term: Term, labels: Labels, wanted: set[str]) -> tuple[Term, Labels]:
    axes = tuple(axis for axis, label in enumerate(labels, -len(labels)) if label not in wanted)
    if axes:
        term = reduce("ReduceSum", term, Axes(axes), False)
    return term, [label for label in labels if label in wanted]


def _arranged(term: Term, labels: Labels, layout: Labels) -> Term:
    order = tuple(labels.index(label) for label in layout if label in labels)
    added = tuple(axis for axis, label in enumerate(layout) if label not in labels)
    return moved(
        Rearranged(order=() if order == tuple(sorted(order)) else order, added=added), term
    )


def _contract(
    a: Term, a_labels: Labels, b: Term, b_labels: Labels, later: set[str]
) -> tuple[Term, Labels]:
    a, a_labels = _sum_others(a, a_labels, later | set(b_labels))
    b, b_labels = _sum_others(b, b_labels, later | set(a_labels))
    both = list(dict.fromkeys(a_labels + b_labels))
    summed = [label for label in both if label not in later]
    sizes = [dict(zip(*pair, strict=True)) for pair in ((a_labels, a.shape), (b_labels, b.shape))]
    # A MatMul cannot broadcast along the axis it sums.
    inner = next((k for k in summed if (sizes[0][k] == 1) == (sizes[1][k] == 1)), None)
    if inner is None:
        product = simplify(_arranged(a, a_labels, both) * _arranged(b, b_labels, both))
        return _sum_others(product, both, later)
    row = next((label for label in reversed(a_labels) if label not in b_labels), "row")
    column = next((label for label in reversed(b_labels) if label not in a_labels), "column")
    batch = [label for label in both if label not in (row, inner, column)]
    left = _arranged(a, a_labels, [*batch, row, inner])
    right = _arranged(b, b_labels, [*batch, inner, column])
    dropped = tuple(axis for axis, label in ((-2, row), (-1, column)) if label not in both)
    product = moved(Rearranged(dropped=dropped), matrix_product(left, right))
    return _sum_others(product, [each for each in (*batch, row, column) if each in both], later)
