"""Quotients like log(p) / (1 - p), whose two sides reach 0 together.

As written, the rounding of p cancels between them. It would not if only one side were exact.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import peak_axes, without_moves
from onnx_stable._analysis.safeguards import readers_of, results_of
from onnx_stable._build.builder import builder_of, where
from onnx_stable._build.forms.elementwise import expm1
from onnx_stable._graph.constants import is_fixed, split_constant, uniform
from onnx_stable._graph.dtypes import HALVES
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, REDUCING, SCALING
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.cancelling import may_lose_digits
from onnx_stable.rewriters.algebra.doubts import doubt_in, is_kept_log_softmax
from onnx_stable.rewriters.algebra.log_shares import is_log_softmax
from onnx_stable.rewriters.algebra.parts import summands
from onnx_stable.rewriters.algebra.reading import follows_exponential, is_read_through, read
from onnx_stable.rewriters.algebra.rounding import KEEPING_ERROR
from onnx_stable.rewriters.algebra.sites import DIVIDING, log_fix
from onnx_stable.rewriters.algebra.terms import (
    Difference,
    Logistic,
    Normal,
    Plain,
    Softmax,
    Sum,
    holds_a,
)
from onnx_stable.rewriters.explog.ratios import value_site
from onnx_stable.rewriters.rule import Fix, finds
from onnx_stable.rewriters.spellings import multiple

_PROBABILITIES = ("Erf", "Sigmoid", "Softmax", "Tanh")
_KEEPING_A_ZERO = SCALING | REDUCING | {*DIVIDING, "Sqrt"}
_PASSING = KEEPING_ERROR | {"Log", "MatMul"}
_JOINING = {*ADDITIONS, "Div", "Mul", "Neg"}
_MOST_VISITED, _NEARBY = 24, 8
_Factor = tuple[Value, bool]  # and whether it is above the line


def _factors(factor: _Factor) -> Iterator[_Factor]:
    value, is_above = factor
    for at, each in enumerate(value.inputs if value.op in _KEEPING_A_ZERO else ()):
        is_inverse = value.op == "Pow" and (uniform(value.inputs[1]) or 0) < 0
        is_inverse |= (value.op, at) in (("Div", 1), ("Reciprocal", 0))
        yield each, is_above != is_inverse


def _is_of_logits(value: Value) -> bool:
    return value.op in _PROBABILITIES or is_log_softmax(value, read)


def _is_a_logarithm(value: Value) -> bool:
    return value.op == "Log" or is_log_softmax(value, read)


def _has_a_zero(value: Value) -> bool:
    is_mixed = value.op == "Add" and not all(facts(x).is_nonnegative for x in value.inputs)
    return is_mixed or value.op == "Sub" or _is_a_logarithm(value)


@memoized
def _logits_of(value: Value) -> frozenset[Value]:
    """If the value is a function of probabilities alone."""

    def operands(each: Value) -> list[Value]:
        is_passed = each.op in _PASSING and not _is_of_logits(each)
        return [x for x in each.inputs if not is_fixed(x)] if is_passed else []

    ends = [each for each in walk([value], operands, _MOST_VISITED) if not operands(each)]
    is_closed = all(map(_is_of_logits, ends))
    logits = (each.inputs[0] for each in ends if is_closed)
    return frozenset(x.inputs[0] if x.op == "Sub" and peak_axes(x) else x for x in logits)


def _becomes_exact(zero: Value, quotient: Value) -> bool:
    """Near 0 too, once the sites are mended."""
    if logarithms := _logarithms_in(zero):
        return all(map(_keeps_its_digits, logarithms))
    split = split_constant(zero)
    is_of_a_sigmoid = bool(split and multiple(split[1]).core.op == "Sigmoid")
    addends = summands(read(zero))
    is_whole = is_read_through(zero) and not any(holds_a(each, Plain) for each in addends)
    if is_of_a_sigmoid or not is_whole:
        return is_whole
    site = value_site(quotient)
    return bool(site and (doubt_in(site, False) or not may_lose_digits(read(zero), True)))


def _keeps_its_digits(logarithm: Value) -> bool:
    if logarithm.op != "Log":
        return not is_kept_log_softmax(logarithm) and logarithm.dtype not in HALVES
    term = read(logarithm.inputs[0])
    is_share = isinstance(term.sole, Normal | Softmax) and logarithm.dtype not in HALVES
    is_of_one_logit = len(_logits_of(logarithm)) == 1 or all(n > 0 for _, n in term.factors)
    is_product = is_of_one_logit and {type(atom) for atom, _ in term.factors} == {Logistic}
    return term.coefficient == 1 and (is_share or is_product)


def _is_exprel(root: Value) -> bool:
    """(exp(t) - 1) / t or its inverse, whose rule computes both sides from one rounding of t."""
    sides = [multiple(each).core for each in root.inputs] if root.op == "Div" else []
    powers = (_beside_a_one(side) for side in sides if side.op in ADDITIONS)
    return any(x and x.op == "Exp" and x.inputs[0] in sides for x in powers)


def _beside_a_one(gap: Value) -> Value | None:
    """r, for r - 1 or 1 - r."""
    split = split_constant(gap)
    return split[1] if split and split[0] == (1 if gap.op == "Sub" else -1) else None


def has_a_common_zero(root: Value) -> bool:
    """That the rules could not make exact on both sides."""
    divides = root.op == "Div" or any(x.op in DIVIDING for x in root.inputs)
    if not divides or not follows_exponential(root) or _is_exprel(root):
        return False
    # Two in one operand are judged where they meet, which may be a site though the root is none.
    sides = map(_zeros_in, _factors((root, True)))
    return any(
        is_above != is_other_above
        and not _logits_of(a).isdisjoint(_logits_of(b))
        and not _are_mended_alike(a, b, root)
        for (a, is_above), (b, is_other_above) in itertools.product(*sides)
    )


def _zeros_in(operand: _Factor) -> list[_Factor]:
    factors = walk([operand], _factors, _MOST_VISITED)
    return [each for each in factors if _has_a_zero(each[0]) and _logits_of(each[0])]


def _are_mended_alike(a: Value, b: Value, quotient: Value) -> bool:
    """Near 0, a logarithm that has no digits there keeps the model's own value."""
    are_exact = _becomes_exact(a, quotient), _becomes_exact(b, quotient)
    return all(are_exact) or (not any(are_exact) and all(map(_logarithms_in, (a, b))))


def _is_a_probability(value: Value) -> bool:
    if value.op == "Exp":
        return is_log_softmax(without_moves(value.inputs[0]), read)
    return value.op in _PROBABILITIES


def _logarithms_in(value: Value) -> list[Value]:
    """If it reads its probabilities only through them."""
    parts = walk([value], lambda x: () if _is_a_logarithm(x) else x.inputs, _MOST_VISITED)
    is_bare = any(map(_is_a_probability, parts))
    return [] if is_bare else [*filter(_is_a_logarithm, parts)]


def _logarithm_beside(gap: Value) -> Value | None:
    """log(r), if it is a site and is added to r - 1 or divided by it, and r - 1 is none."""
    if (r := _beside_a_one(gap)) is None:
        return None
    if not (follows_exponential(r) and holds_a(read(gap), Difference, Sum)) or value_site(gap):
        return None
    logs = [x for x in readers_of(r) if x.op == "Log" and builder_of(x).is_site(x)]
    own = {*results_of(gap, _JOINING, _NEARBY)} if logs else set()
    for logarithm in logs:
        met = own.intersection(results_of(logarithm, _JOINING, _NEARBY))
        if met and min(met, key=lambda x: x.serial).op != "Mul":
            return logarithm
    return None


@finds("Add", "Sub", if_model_has=["Log"])
def excess_beside_its_logarithm(root: Value) -> Fix | None:
    """In r - 1 - log(r), the two have to share one rounding of r, or only that is left."""
    if not (logarithm := _logarithm_beside(root)):
        return None
    is_reversed = root.op == "Sub" and is_fixed(root.inputs[0])

    def build() -> Value:
        r = logarithm.inputs[0]
        excess = expm1(log_fix(logarithm, read(r)).build())
        if not read(r).is_nonnegative:
            held = builder_of(r).cast(r, excess.dtype)
            excess = where(held > 0.5, excess, held - 1)
        return 0 - excess if is_reversed else excess

    return Fix(build, is_read_through)
