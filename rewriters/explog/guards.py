"""Logarithms whose argument stays in range: near 1, or behind something the author put there."""

from __future__ import annotations

import math

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import without_casts
from onnx_stable._analysis.safeguards import is_safeguarded
from onnx_stable._build.builder import builder_of, log, where
from onnx_stable._build.forms.elementwise import log1p, log1p_near_zero
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dtypes import FLOAT16, FLOAT64, is_float
from onnx_stable._graph.operators import ADDITIONS, CASTING, EXPONENTIAL, SELECTING
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.fallbacks import or_as_written
from onnx_stable.rewriters.algebra.identities import complement, complement_of_portion
from onnx_stable.rewriters.algebra.reading import (
    follows_exponential,
    is_read_through,
    log_argument,
    read,
    undone,
)
from onnx_stable.rewriters.algebra.rounding import can_vanish, is_coarse
from onnx_stable.rewriters.algebra.sites import log_fix, stable_value, value_fix
from onnx_stable.rewriters.algebra.terms import Logistic, Sum, Term, plain
from onnx_stable.rewriters.explog.differences import LOGS_OF_INCREMENTS
from onnx_stable.rewriters.explog.logs import is_log_site
from onnx_stable.rewriters.explog.ratios import is_logarithm
from onnx_stable.rewriters.explog.remainders import CAN_CANCEL, cancels_a_site, unless_at_a_pole
from onnx_stable.rewriters.half.large_results import Source, carried, small_source
from onnx_stable.rewriters.rule import Example, Finder, Fix, LeftAlone, Rule, finds, one_of

_OVERSHOOT, _OVERSHOOT_OF_A_SUM = 1.2e-7, 1e-6
_NEARBY = 8


def _guarded_coarse_log(root: Value) -> Fix | None:
    term = log_argument(root)
    if term is None or not term.is_nonnegative or not is_coarse(root.inputs[0]):
        return None
    return log_fix(root, term)


log_epsilon = Rule(
    "log-epsilon",
    "log(sigmoid(x) + eps), log(1 - tanh(x)^2 + eps), log(clip(...)) -> the same, from x",
    "finite, but off by 0.1 or more where the probability is near 1e-7",
    fixes=Example("Log(Sigmoid(x) + 1e-8)", x=[-17]),
    leaves="Log(Abs(x) + 1e-8)",
    finders=(
        Finder(_guarded_coarse_log, ("Log",)),
        Finder(_guarded_coarse_log, ("Log",), is_remark=True),
    ),
    default=False,
)


def _can_go_negative(argument: Value) -> bool:
    """1 - p, with no epsilon or one that is smaller than what the runtime's p can pass 1 by."""
    if argument.dtype == FLOAT64 or is_logarithm(argument) or not is_coarse(argument):
        return False
    term = read(argument)
    parts = term.sole.terms if isinstance(term.sole, Sum) else (term.unit,)
    rests = [part for part in parts if not part.is_constant]
    epsilon = sum(part.coefficient for part in parts if part.is_constant)
    if not rests or not term.is_nonnegative:
        return False
    if _subtracts_a_portion(argument):
        return epsilon <= _OVERSHOOT_OF_A_SUM * rests[0].coefficient
    if len(rests) != 1 or not isinstance(rests[0].sole, Logistic):
        return False
    source: Value | None = argument
    while source and source.op != "Sigmoid":
        source = next(filter(follows_exponential, source.inputs), None)
    is_complement = source is not None and complement(read(source)) == rests[0].unit
    return is_complement and epsilon <= _OVERSHOOT * rests[0].coefficient


def _subtracts_a_portion(argument: Value) -> bool:
    """As 1 - cumsum(p) + eps does, with no clamp in between."""

    def addends(value: Value) -> tuple[Value, ...]:
        is_passed = value.op in SELECTING | CASTING | {"Neg"} or value.op in ADDITIONS
        return value.inputs if is_passed else ()

    parts = (read(each).unit for each in walk([argument], addends, _NEARBY))
    return facts(argument).low < 0 and any(map(complement_of_portion, parts))


@Rule(
    "sigmoid-overshoot",
    "log or a root of 1 - sigmoid(x) + eps, or of 1 - cumsum(p) + eps -> the same, from x",
    "NaN where the sigmoid or the sum is 1.0000001: for eps up to 1.2e-7, or 1e-6 after a sum",
    fixes=Example("Log(1 - Sigmoid(x) + 1e-8)", x=[17.482065]),
    leaves="Log(1 - Sigmoid(x) + 1e-6)",
)
@finds("Log", "Sqrt", "Pow", if_model_has=EXPONENTIAL)
def sigmoid_overshoot(root: Value) -> Fix | None:
    if root.op == "Pow" and not (uniform(root.inputs[1]) or 0) % 1:
        return None
    if not _can_go_negative(root.inputs[0]):
        return None
    return _guarded_coarse_log(root) if root.op == "Log" else value_fix(root, read(root))


@finds("Log")
def _one_plus(root: Value) -> Fix | LeftAlone | None:
    total = without_casts(root.inputs[0])
    if total.op not in ADDITIONS or len(total.inputs) != 2 or not is_float(total):
        return None
    signs = (1, -1 if total.op == "Sub" else 1)
    for one, other in ((0, 1), (1, 0)):
        x = total.inputs[other]
        if uniform(total.inputs[one]) != signs[one]:
            continue
        low, high = facts(x)
        if low >= 0.5 or high <= -0.5:
            return None
        if _completes_log_add_exp(root, x):
            return LeftAlone("its author already shifted it by the maximum", is_read_through)
        return _log1p_fix(root, total, plain(x) * signs[other])
    return None


def _log1p_fix(root: Value, total: Value, x: Term) -> Fix:
    can_cancel = cancels_a_site(total) and can_vanish(total) and builder_of(root).has("Where")
    own = undone(total) if builder_of(root).has("Where") else None

    def build() -> Value:
        small = stable_value(root, x)
        if own and not own.is_constant:
            return log1p_near_zero(small, log(stable_value(root, own)))
        is_widened = root.dtype == FLOAT16 and builder_of(root).has("Where")
        if is_widened and facts(total).low <= 0 and follows_exponential(total):
            # Further out, float32 could only make a wrong number of what float16 leaves infinite.
            return or_as_written(root, where(abs(small) < 0.5, log1p(small), math.nan))
        return unless_at_a_pole(root, 1 + small, log1p(small)) if can_cancel else log1p(small)

    is_partial = not own and (can_cancel or (follows_exponential(total) and can_vanish(total)))
    return Fix(build, one_of(root.inputs[0], total), CAN_CANCEL if is_partial else "")


def _completes_log_add_exp(root: Value, x: Value) -> bool:
    """max(a, b) + log(1 + exp(-|a - b|)). With a constant for b, the tail is the whole result."""
    return x.op == "Exp" and any(
        reader.op == "Add" and other.op == "Max" and all(uniform(v) is None for v in other.inputs)
        for reader in root.same.readers
        for other in reader.inputs
    )


def _source_at(root: Value) -> Source | None:
    is_open = root.op == "Log" and not is_log_site(root) and not is_safeguarded(root)
    fix = _one_plus.find(root) if is_open else None
    return small_source(root, fix) if isinstance(fix, Fix) else None


log_of_one_plus = Rule(
    "log1p",
    "log(1 + x) -> log1p(x); log(a + d) - log(a), beside a site -> log1p(d / a)",
    "float32 misses 1e-5 below abs(x) = 0.006 and gives 0 below 6e-8",
    fixes=Example("Log(1 + x)", x=[1e-8]),
    leaves="Log(1.0001 + x)",
    finders=(_one_plus, *LOGS_OF_INCREMENTS, carried(_source_at)),
    stays_finite=True,
    forms=("Log1p",),
)

RULES = (sigmoid_overshoot, log_epsilon, log_of_one_plus)
