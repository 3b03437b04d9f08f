"""Quotients like log(p) / (1 - p), whose two sides reach 0 together.

As written, the rounding of p cancels between them. It would not if only one side were exact.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx_stable._analysis.facts import facts
from onnx_stable._graph.constants import is_fixed, split_constant, uniform
from onnx_stable._graph.dtypes import HALVES
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CASTING, REDUCING, SELECTING
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.reading import follows_exponential, is_read_through, read
from onnx_stable.rewriters.algebra.rounding import KEEPING_ERROR
from onnx_stable.rewriters.algebra.sites import DIVIDING
from onnx_stable.rewriters.algebra.terms import Logistic, Softmax
from onnx_stable.rewriters.explog.ratios import value_site
from onnx_stable.rewriters.spellings import multiple

_PROBABILITIES = ("Erf", "LogSoftmax", "Sigmoid", "Softmax", "Tanh")
_LOGS = ("Log", "LogSoftmax")
_KEEPING_A_ZERO = SELECTING | CASTING | REDUCING | {*DIVIDING, "Abs", "Mul", "Neg", "Sqrt"}
_MOST_VISITED = 24
_Factor = tuple[Value, bool]  # and whether it is above the line


def _factors(factor: _Factor) -> Iterator[_Factor]:
    value, is_above = factor
    for at, each in enumerate(value.inputs if value.op in _KEEPING_A_ZERO else ()):
        is_inverse = value.op == "Pow" and (uniform(value.inputs[1]) or 0) < 0
        is_inverse |= (value.op, at) in (("Div", 1), ("Reciprocal", 0))
        yield each, is_above != is_inverse


def _can_cancel(value: Value) -> bool:
    is_mixed = value.op == "Add" and not all(facts(x).is_nonnegative for x in value.inputs)
    return is_mixed or value.op == "Sub" or value.op in _LOGS


@memoized
def _logits_of(value: Value) -> frozenset[Value]:
    """If the value is a function of probabilities alone."""

    def operands(each: Value) -> list[Value]:
        is_passed = each.op in KEEPING_ERROR | {"Log"} and each.op not in _PROBABILITIES
        return [x for x in each.inputs if not is_fixed(x)] if is_passed else []

    ends = [each for each in walk([value], operands, _MOST_VISITED) if not operands(each)]
    is_closed = all(each.op in _PROBABILITIES for each in ends)
    return frozenset(each.inputs[0] for each in ends if is_closed)


def _becomes_exact(zero: Value, quotient: Value) -> bool:
    """Near 0 too, once the sites are mended."""
    if logarithms := _logarithms_in(zero):
        return all(map(_keeps_its_digits, logarithms))
    split = split_constant(zero)
    is_of_a_sigmoid = bool(split and multiple(split[1]).core.op == "Sigmoid")
    return is_read_through(zero) and (is_of_a_sigmoid or value_site(quotient) is not None)


def _keeps_its_digits(logarithm: Value) -> bool:
    term = read(logarithm.inputs[0])
    is_share = isinstance(term.sole, Softmax) and logarithm.dtype not in HALVES
    is_of_one_logit = len(_logits_of(logarithm)) == 1 or all(n > 0 for _, n in term.factors)
    is_product = is_of_one_logit and {type(atom) for atom, _ in term.factors} == {Logistic}
    return logarithm.op == "Log" and term.coefficient == 1 and (is_share or is_product)


def has_a_common_zero(root: Value) -> bool:
    """That the rules could not make exact on both sides."""
    divides = root.op == "Div" or any(x.op in DIVIDING for x in root.inputs)
    if not divides or not follows_exponential(root):
        return False
    found = [
        (value, is_above)
        for value, is_above in walk([(root, True)], _factors, _MOST_VISITED)
        if _can_cancel(value) and _logits_of(value)
    ]
    return any(
        not (_becomes_exact(a, root) and _becomes_exact(b, root))
        for a, is_above in found
        for b, is_other_above in found
        if is_above > is_other_above and _logits_of(a) & _logits_of(b)
        if not (_logarithms_in(a) and _logarithms_in(b))  # those are mended alike
    )


def _logarithms_in(value: Value) -> list[Value]:
    """If it reads its probabilities only through them."""
    parts = walk([value], lambda x: () if x.op in _LOGS else x.inputs, _MOST_VISITED)
    is_bare = any(x.op in _PROBABILITIES and x.op not in _LOGS for x in parts)
    return [] if is_bare else [x for x in parts if x.op in _LOGS]
