"""p log p and its kin, where a probability of exactly 0 contributes 0."""

from __future__ import annotations

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import is_float_cast
from onnx_stable._build.builder import builder_of
from onnx_stable._graph.constants import is_fixed, split_constant, uniform
from onnx_stable._graph.formats import largest
from onnx_stable._graph.shapes import softmax_axes
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.doubts import doubt_in
from onnx_stable.rewriters.algebra.evaluation import Evaluator, evaluator_for
from onnx_stable.rewriters.algebra.fallbacks import backed
from onnx_stable.rewriters.algebra.masking import LEAST_MASK, mask_in
from onnx_stable.rewriters.algebra.reach import reach
from onnx_stable.rewriters.algebra.reading import follows_exponential, read, whole
from onnx_stable.rewriters.algebra.rounding import is_coarse
from onnx_stable.rewriters.algebra.terms import Term
from onnx_stable.rewriters.explog.ratios import is_a_root
from onnx_stable.rewriters.half.large_results import Source, carried
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds

_MOST_PARTS = 12
_SUMS = ("Add", "Sub")
_LARGEST_SAFE_WEIGHT = 256.0  # times any logarithm, it fits float16


def _operands(value: Value, ops: tuple[str, ...]) -> tuple[Value, ...]:
    if value.op in ops or value.op == "Neg":
        return value.inputs
    if is_float_cast(value) or (value.op == "Div" and ("Mul" in ops or split_constant(value))):
        return value.inputs[:1]
    return split[1:] if value.op == "Mul" and (split := split_constant(value)) else ()


def _parts(value: Value, ops: tuple[str, ...]) -> list[Value]:
    """The value and what it is made of by these operators, signs, casts and constant factors."""
    return walk([value], lambda each: _operands(each, ops), _MOST_PARTS)


def _is_rising_root(value: Value) -> bool:
    is_rising = value.op == "Sqrt" or (value.op == "Pow" and (uniform(value.inputs[1]) or 0) > 0)
    return is_rising and is_a_root(value)


def _radicands(factors: list[Value]) -> list[Value]:
    """p, for sqrt(p) log(p), whose root is far from 0 where p has underflowed."""
    return [each.inputs[0] for each in factors if _is_rising_root(each)]


def _is_log_of(logarithm: Value, p: Value, whole_factor: Value) -> bool:
    if p.op == "Exp" and p.inputs[0] is logarithm:
        # exp(y) * y is an entropy if y is normalised, and exp(y) * (y - z) is a KL divergence.
        return logarithm.op in ("Log", "LogSoftmax", "Sub") or (
            whole_factor.op == "Sub" and whole_factor.inputs[0] is logarithm
        )
    if logarithm.op == "Log":
        argument = logarithm.inputs[0]
        is_cross_term = p.op == "Softmax" and bool(reach(read(argument)).small)
        return is_cross_term or p in _parts(argument, ("Mul",))
    if logarithm.op == "LogSoftmax" and p.op == "Softmax":
        return logarithm.inputs == p.inputs and softmax_axes(logarithm) == softmax_axes(p)
    return False


@finds("Mul")
def _probability_times_log(root: Value) -> Fix | None:
    for weight, logs in (root.inputs, root.inputs[::-1]):
        if logs.op not in ("Log", "LogSoftmax", "Add", "Sub", "Neg", "Mul", "Div", "Cast"):
            continue
        summands = _parts(logs, _SUMS)
        if not follows_exponential(weight) and all(each.op != "Log" for each in summands):
            continue
        factors = _parts(weight, ("Mul",))
        for p in (*factors, *_radicands(factors)):
            if facts(p).low <= 0 and any(_is_log_of(each, p, logs) for each in summands):
                return _guarded(root, weight, logs, summands)
    return None


def _can_meet_a_true_zero(weight: Value, logs: Value) -> bool:
    """p log q, with logarithms that are infinite only where q is 0, and a p that may underflow."""
    p, builder = read(weight).unit, builder_of(weight)
    if not follows_exponential(weight) or not builder.has("Where"):
        return False
    factors = _parts(weight, ("Mul",))

    def is_own(each: Value) -> bool:
        if each.op == "Log":
            return read(each.inputs[0]).unit == p
        return any(_is_log_of(each, factor, logs) for factor in factors)

    def operands(each: Value) -> tuple[Value, ...]:
        return () if is_own(each) else _operands(each, _SUMS)

    ends = [each for each in walk([logs], operands, _MOST_PARTS) if not operands(each)]
    is_crossed = not all(is_own(each) or is_fixed(each) for each in ends)
    naive = (x for x in ends if x.op == "Log" and not builder.is_site(x))
    is_exact = not any(reach(read(each.inputs[0])).small for each in naive)
    return is_crossed and is_exact


def _is_present_beside_a_zero(
    evaluator: Evaluator, unit: Term, p: Value, logarithm: Value
) -> Value:
    """Also where p has only underflowed, so that 0 * inf is NaN, as it was, and not 0."""
    is_unmasked = evaluator.log(unit) > -LEAST_MASK
    if unit.is_simple or not unit.factors:
        return is_unmasked
    # The logarithm of anything else can be NaN, where the product is still 0.
    is_infinite = abs(logarithm) > largest(logarithm.dtype)
    return evaluator.builder.op("Or", abs(p) > 0, is_unmasked & is_infinite)


def _guarded(root: Value, weight: Value, logs: Value, summands: list[Value]) -> Fix:
    def build() -> Value:
        evaluator = evaluator_for(root, read(weight))
        is_inexact = is_coarse(weight) or mask_in(read(weight)).is_rounded
        is_inexact |= bool(_radicands(_parts(weight, ("Mul",))))
        p = evaluator.value(whole(weight)) if is_inexact else evaluator.factor(weight)
        if is_inexact:
            p = backed(weight, read(weight), p, is_in_doubt=bool(doubt_in(read(weight), False)))
        logarithm = evaluator.factor(logs)
        if _can_meet_a_true_zero(weight, logs):
            is_present = _is_present_beside_a_zero(evaluator, read(weight).unit, p, logarithm)
        else:
            is_present = abs(p) > 0
        return p * builder_of(root).keep_where(is_present, logarithm)

    return Fix(build, lambda value: value in summands and value.op != "Softmax")


def _source_at(root: Value) -> Source | None:
    fix = _probability_times_log.find(root) if root.op == "Mul" else None
    if not isinstance(fix, Fix):
        return None
    return Source(fix, min(facts(each).size for each in root.inputs) > _LARGEST_SAFE_WEIGHT)


RULES = (
    Rule(
        "p-log-p",
        "p * log(p), p * log(p / q), p * (log(p) - log(q)) -> 0 where p is 0",
        "NaN where p is masked or underflows, and so for the whole entropy or KL divergence",
        fixes=Example("Softmax(x) * Log(Softmax(x))", x=[0, -200]),
        leaves="(1 - x) * Log(x)",
        finders=(_probability_times_log, carried(_source_at)),
    ),
)
