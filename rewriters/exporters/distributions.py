"""What the export of a probability distribution loses, though its framework gets it right."""

from __future__ import annotations

import math

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import as_selection, without_casts
from onnx_stable._analysis.safeguards import results_of
from onnx_stable._build.builder import builder_of, exp, is_minus_infinity, where, without_zero
from onnx_stable._build.forms import elementwise, reductions
from onnx_stable._build.fused import labelled
from onnx_stable._graph.constants import split_constant, uniform
from onnx_stable._graph.dtypes import FLOAT64, is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, CASTING, RESHAPING, SELECTING
from onnx_stable._graph.shapes import keeps_dims, reduction_axes, shape_of
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.identities import complement
from onnx_stable.rewriters.algebra.reach import Degree, reach
from onnx_stable.rewriters.algebra.reading import follows_exponential, is_read_through, read
from onnx_stable.rewriters.algebra.sites import stable_log
from onnx_stable.rewriters.algebra.terms import Softmax, power_of_e
from onnx_stable.rewriters.patterns import Call, X, Y, Z, replaces
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds, one_of
from onnx_stable.rewriters.spellings import multiple

_MASKING = -1e4
_MOST_VISITED = 12
_FILL_AT = {"Where": 1, "ScatterND": 2}
_P = Call("Sigmoid", X)
_LOG_P = Call("Log", _P)
_ENTROPY = -_LOG_P + (1 - _P) * X
_ARITHMETIC = CASTING | SELECTING | {*ADDITIONS, "Mul", "Div", "Neg", "Pow", "Reciprocal"}
_LEADING_TO_LOG = _ARITHMETIC | {"Log", "Softplus"}


def _shares_its_logit(logarithm: Value) -> bool:
    """Each pattern reads x a second time, beside log(sigmoid(x)) or softplus(-x)."""
    logit = multiple(logarithm.inputs[0])
    if logarithm.op == "Log":
        if logit.core.op != "Sigmoid":
            return False
        logit = multiple(logit.core.inputs[0])
    return any(len(each.readers) > 1 for each in (*logit.passed, logit.core))


@memoized
def _holds_a_log(value: Value) -> bool:
    """Is such a logarithm part of its arithmetic? This spares most values the patterns."""
    return any(
        _holds_a_log(each) if each.op in _ARITHMETIC else _shares_its_logit(each)
        for each in value.inputs
        if each.op in _LEADING_TO_LOG
    )


def _excess(x: Value) -> Value:
    """log(1 + exp(-|x|))"""
    return -elementwise.log_sigmoid(abs(x))


@replaces(_ENTROPY / _P | (Call("Softplus", -X) + (1 - _P) * X) / _P, only_if=_holds_a_log)
def _geometric_entropy(x: Value) -> Value:
    odds = without_zero(exp(-abs(x)))
    excess = elementwise.log1p(odds)
    rare = (excess - x) + excess / odds
    entropy = where(x < 0, rare, _excess(x) + (builder_of(x).clip(x, 0, 1e4) + excess) * exp(-x))
    return labelled("GeometricEntropy", entropy, x)


@replaces(_ENTROPY, only_if=_holds_a_log)
def _bernoulli_entropy(x: Value) -> Value:
    size = builder_of(x).minimum(abs(x), 1e4)
    return labelled("BernoulliEntropy", _excess(x) + size * elementwise.sigmoid(-size), x)


@replaces(-(_LOG_P * Z) + (1 - Y) * X, only_if=_holds_a_log)
def _weighted_cross_entropy(x: Value, target: Value, weight: Value) -> Value:
    # Far below 0 the excess stays above 0, or a weight that has overflowed would make it NaN.
    near = builder_of(x).maximum(x, -744 if x.dtype == FLOAT64 else -103)
    return weight * _excess(near) + x * where(x < 0, (1 - weight) - target, 1 - target)


@Rule(
    "binary-cross-entropy",
    "(1 - t) * x - log(sigmoid(x)) -> log1p(exp(-abs(x))) + x * (-t or 1 - t), also as an entropy",
    "-inf from x = -15.8, and with log-sigmoid alone a confident loss cancels to 0",
    fixes=Example("(1 - t) * x - Log(Sigmoid(x))", x=[-18, -40, 3, 18], t=[0, 1, 0.25, 1]),
    leaves="(1 - t) * x - Sigmoid(x)",
    finders=(_geometric_entropy, _bernoulli_entropy, _weighted_cross_entropy),
)
@replaces(
    -_LOG_P + (1 - Y) * X,
    when=lambda found: found.bound[Y].core.op != "Sigmoid",
    only_if=_holds_a_log,
)
def cross_entropy(x: Value, target: Value) -> Value:
    return _excess(x) + x * (builder_of(x).one_where(x > 0, x.dtype) - target)


def _selects_infinity(test: Value) -> bool:
    """Through a Where, or as the indices of a scatter."""
    found = results_of(test, CASTING | SELECTING | {"NonZero"}, _MOST_VISITED)
    readers = (node for value in found for node in value.readers if node.op in _FILL_AT)
    return any(math.isinf(uniform(node.inputs[_FILL_AT[node.op]]) or 0) for node in readers)


@Rule(
    "underflow-guard",
    "where(q == 0, inf, ...) for a probability q, as in a KL divergence -> tests log(q) instead",
    "inf for a logit below -18 or above 17, where q has only underflowed",
    fixes=Example("Where(Equal(Sigmoid(x), 0), float32('inf'), x)", x=[-30, 1]),
    leaves="Where(Equal(Sigmoid(x), 0), 0, x)",
)
@finds("Equal", if_model_has=["Sigmoid", "Softmax", "Exp"])
def underflow_guard(root: Value) -> Fix | None:
    split = split_constant(root)
    if split is None or split[0] not in (0, 1) or not is_float(split[1]):
        return None
    p = split[1]
    term = complement(read(p)) if split[0] else read(p)
    if term is None or not term.is_nonnegative or reach(term).small is not Degree.BADLY:
        return None
    if not _selects_infinity(root):
        return None

    def build() -> Value:
        return builder_of(root).spread(is_minus_infinity(stable_log(p, term)), root)

    return Fix(build, is_read_through)


@memoized
def _is_masked(value: Value) -> bool:
    value = without_casts(value)
    if (number := uniform(value)) is not None:
        return number <= _MASKING
    if selection := as_selection(value):
        return any(map(_is_masked, selection[1:]))
    if value.op == "Log":  # of a weight of 0
        return not follows_exponential(value.inputs[0]) and facts(value).low == -math.inf
    if value.op == "Add":
        return any(map(_is_masked, value.inputs))
    if value.op in ("Mul", "Div") and (split := split_constant(value)):
        return split[0] <= _MASKING or (split[0] > 0 and _is_masked(split[1]))
    return value.op in SELECTING | {"Sub"} and _is_masked(value.inputs[0])


@finds("Sub", if_model_has=["ReduceLogSumExp"])
def _masked_log_softmax(root: Value) -> Fix | None:
    x, given = root.inputs
    total = given.inputs[0] if given.op in RESHAPING else given
    if total.op != "ReduceLogSumExp" or total.inputs[0] is not x or not _is_masked(x):
        return None
    builder, axes = builder_of(root), reduction_axes(total)
    if shape_of(given) != shape_of(builder.reduce("ReduceSum", x, axes)):
        return None
    shares = Softmax.term(root.graph, power_of_e(x), axes, True)
    return Fix(lambda: stable_log(root, shares), one_of(given, total))


@Rule(
    "masked-normaliser",
    "ReduceLogSumExp(x), x - ReduceLogSumExp(x) for a masked x -> shifted by the max",
    "onnxruntime gives -inf for [-inf, -130], and beside -1e9 the difference keeps no digit",
    fixes=Example("ReduceLogSumExp(Where(x > 1, float32('-inf'), x), [1])", x=[[2, -130], [0, 1]]),
    leaves="ReduceLogSumExp(Where(x > 1, 0, x), [1])",
    finders=(_masked_log_softmax,),
)
@finds("ReduceLogSumExp")
def masked_normaliser(root: Value) -> Fix | None:
    if not is_float(root) or not _is_masked(root.inputs[0]):
        return None
    x = builder_of(root).widened(root.inputs[0])
    return Fix(lambda: reductions.log_sum_exp(x, reduction_axes(root), keeps_dims(root)))


RULES = (cross_entropy, underflow_guard, masked_normaliser)
