"""Logarithms of something that can overflow, underflow or cancel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from onnx_stable._analysis.idioms import as_log_of_increment, peak_axes, without_casts
from onnx_stable._analysis.safeguards import is_safeguarded, readers_of
from onnx_stable._build.builder import builder_of
from onnx_stable._graph import dims
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.memo import Unsupported, memoized
from onnx_stable._graph.operators import ADDITIONS, CASTING, EXPONENTIAL, RESHAPING
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra import terms
from onnx_stable.rewriters.algebra.cancelling import exponents_in, share_of
from onnx_stable.rewriters.algebra.identities import simplify
from onnx_stable.rewriters.algebra.moves import AsIn
from onnx_stable.rewriters.algebra.near_one import odds_of_share
from onnx_stable.rewriters.algebra.parts import as_odds, as_power_of_cosh, common_factor
from onnx_stable.rewriters.algebra.reading import (
    LOGARITHMS,
    follows_exponential,
    is_read_through,
    log_argument,
    read,
)
from onnx_stable.rewriters.algebra.reshaping import through_unit_axes
from onnx_stable.rewriters.algebra.rounding import is_coarse, needs_its_digits_near_zero
from onnx_stable.rewriters.algebra.scaling import split_extent
from onnx_stable.rewriters.algebra.scans import shifted_back
from onnx_stable.rewriters.algebra.sites import GROWING, log_fix, reach_at
from onnx_stable.rewriters.algebra.steps import follows_a_prefix_sum
from onnx_stable.rewriters.algebra.terms import GAUSSIAN, Term, exp_of, holds_a, power_of_e
from onnx_stable.rewriters.explog.barriers import barrier_after
from onnx_stable.rewriters.explog.differences import (
    CANCELLING,
    cancelled_log,
    without_rounded_masks,
)
from onnx_stable.rewriters.half.large_results import Source, carried, small_source
from onnx_stable.rewriters.rule import Example, Finder, Fix, Rule
from onnx_stable.rewriters.spellings import scaling

_AROUND_LOG = ("Sub", "Add", "Neg")
_LEADING_TO_LOG = RESHAPING | CASTING | {"Neg", "Expand", *LOGARITHMS}


class _Site(NamedTuple):
    """root = sign * log(term)"""

    root: Value
    term: Term
    sign: int = 1
    # The logarithm's own, if the site takes in what it is subtracted from.
    total: Term | None = None

    @property
    def core(self) -> Term:
        """What the site is named for: the term, without the reshaping around it."""
        term = self.term if self.term.sole else self.total or self.term
        while isinstance(term.sole, terms.Moved | terms.Magnitude):
            term = next(each for each in term.sole.operands if each.is_exponential)
        return term


def _subtracts_a_sigmoid(root: Value) -> bool:
    subtracts = root.op == "Log1p"
    value: Value | None = root
    while value and value.op != "Sigmoid":
        subtracts |= value.op in ADDITIONS
        value = next(filter(follows_exponential, value.inputs), None)
    return subtracts and value is not None


def _log_of_exponentials(root: Value) -> _Site | None:
    term = log_argument(root)
    if term is None or not builder_of(root).has(root.op):
        return None
    is_near_one = isinstance(term.sole, terms.Logistic)  # in range, but its digits are lost
    site = _Site(root, term)
    is_open = is_near_one or reach_at(root, term).worst or _is_of_a_winner(root)
    return site if is_open and not _only_cancels(site) else None


def _is_of_a_winner(root: Value) -> bool:
    """log(max(p)) is in range, but may need digits near 0, or be an element of a mended log(p)."""
    peak = without_casts(root.inputs[0])
    others = readers_of(peak.inputs[0]) if peak.op == "ReduceMax" else ()
    is_magnified = peak.op == "ReduceMax" and needs_its_digits_near_zero(root)
    return is_magnified or any(each.op == "Log" and _site_at(each) for each in others)


def _only_cancels(site: _Site) -> bool:
    """log(a - t), with no identity for a - t. A t that overflows has no logarithm anyway."""
    total = site.core
    sign = total.coefficient * (1 if total is site.term else site.term.coefficient)
    match total:
        case Term(factors=((terms.Group(inner), power),), exponent=()) if power % 1:
            total, sign = inner, inner.coefficient  # nor has a negative number a root
    addends = (
        [each * sign for each in total.sole.terms] if isinstance(total.sole, terms.Sum) else []
    )
    is_accurate = not any(map(is_coarse, site.root.inputs))
    plain = [
        each for each in addends if each.is_constant or (is_accurate and not each.is_exponential)
    ]
    one = [each for each in plain if each.coefficient > 0]
    return bool(one) and all(each in one or (-each).is_nonnegative for each in addends)


def _logged(value: Value) -> Term | None:
    """exp(value), if the value is a logarithm that is worth fixing, perhaps reshaped."""
    value = without_casts(value)
    while value.op == "Expand":
        value = without_casts(value.inputs[0])
    reshaped = value if value.op in RESHAPING else None
    term = log_argument(without_casts(value.inputs[0]) if reshaped else value)
    if term is None or not reach_at(value, term).worst:
        return None
    if reshaped:
        before = shape_of(reshaped.inputs[0])
        if not dims.same_but_for_ones(before, shape_of(reshaped)):
            return None
        return through_unit_axes(term, before, AsIn(reshaped, (0,)))
    return term


def _has_a_total(term: Term) -> bool:
    return terms.is_carried(term) or any(
        isinstance(atom, terms.Cumulative | terms.MatMul | terms.Reduced)
        or (isinstance(atom, terms.Sum | terms.Moved) and _is_total_of(atom))
        for atom, _ in term.factors
    )


def _is_total_of(atom: terms.Atom) -> bool:
    parts = [term for term in atom.operands if term.is_exponential]
    return len(parts) > 1 or any(isinstance(term.sole, terms.Reduced) for term in parts)


def _share_a_factor(a: Term, b: Term) -> bool:
    """As a joint and a marginal probability do. Rounded apart, its logarithm would not cancel."""
    return a.is_nonnegative and b.is_nonnegative and not common_factor([a, b]).is_constant


def _log_of_normaliser(root: Value) -> _Site | None:
    """y - log(sum), as one logarithm: rounded apart, two numbers near 500 lose 3e-5."""
    y, subtracted = root.inputs
    if root.op == "Add":
        if scaling(y)[0] == -1:
            y, subtracted = subtracted, y
        factor, subtracted = scaling(subtracted)
        if factor != -1:
            return None
    # As a quotient, it would be 0 even for a NaN, and not quite 0 for the largest.
    if y is subtracted or peak_axes(root):
        return None
    for other, logarithm, sign in ((y, subtracted, 1), (subtracted, y, -1)):
        total = _logged(logarithm)
        if total is None or uniform(other) is not None:
            continue
        above, is_large = _logged(other), reach_at(logarithm, total).large
        if not (above or is_large):
            continue
        if above and not (above.is_nonnegative or total.is_nonnegative):
            continue  # log(a / b) would be finite where both are negative
        try:
            joined = (above or exp_of(other)) / total
            term = simplify(joined)
        except Unsupported:
            continue
        is_named = isinstance(term.sole, terms.Logistic | terms.Softmax)
        is_share = above and term.is_nonnegative and share_of(split_extent(term)[0])
        reaches_one = (rivals := odds_of_share(term)) and rivals[1] == term.coefficient
        if as_log_of_increment(root) and not (is_named or reaches_one):
            return None  # its own rule keeps the digits of a small increment
        if above and (odds := as_odds(term)):
            return _Site(root, odds, sign, total)
        if (
            is_share
            or (above and _share_a_factor(above, total))
            or (is_large and (is_named or _has_a_total(total)))
        ):
            return _Site(root, term, sign, total)
    return None


def _shifted_prefix_sums(root: Value) -> _Site | None:
    """log(cumsum(exp(x - max))) + max, as PyTorch exports it: the shift only does harm."""
    for logarithm, peak in (root.inputs, root.inputs[::-1]):
        term = log_argument(logarithm) if logarithm.op == "Log" else None
        sums = term.sole if term and term.coefficient == 1 else None
        if not isinstance(sums, terms.Cumulative):
            continue
        match sums.inner:
            case Term(coefficient=1, factors=(), exponent=((below, 1),)) if below.op == "Sub":
                along = Axes.of((sums.axis,), shape_of(below))
                if below.inputs[1] is peak and dims.constant_along(shape_of(peak), along):
                    inner = power_of_e(below.inputs[0])
                    if inner.shape == sums.inner.shape:
                        settings = sums.axis, sums.exclusive, sums.reverse
                        return _Site(root, terms.Cumulative.term(root.graph, inner, *settings))
    return None


def _log_of_scan(root: Value) -> _Site | None:
    """log(cumsum(exp(y - c))) + c, for a prefix sum c of either sign."""
    for logarithm, c in (root.inputs, root.inputs[::-1]):
        is_open = logarithm.op in ("Add", "Log") and follows_a_prefix_sum(c)
        sums = _site_at(logarithm) if is_open else None
        term = sums and sums.sign == 1 and shifted_back(sums.term, c, 1 if root.op == "Add" else -1)
        if sums and term:
            is_negated = root.op == "Sub" and c is root.inputs[0]
            return _Site(root, term, -1 if is_negated else 1, sums.term)
    return None


def _negated_softplus(root: Value) -> _Site | None:
    """-log(1 + exp(-x))"""
    logarithm = root.inputs[0]
    is_of_sum = logarithm.op == "Log" and logarithm.inputs[0].op != "Sigmoid"
    term = _logged(logarithm) if is_of_sum else None
    if term is None or not isinstance(read(logarithm).sole, terms.Softplus):
        return None
    inverse = simplify(term**-1)
    # As a log-sigmoid, its -0 would become 0, which turns the sign of a pole.
    is_named = isinstance(inverse.sole, terms.Logistic) and not needs_its_digits_near_zero(root)
    return _Site(root, inverse) if is_named else None


@memoized
def _site_at(root: Value) -> _Site | None:
    if root.op == "Neg":
        return _negated_softplus(root)
    if root.op == "Add":
        return _log_of_scan(root) or _log_of_normaliser(root) or _shifted_prefix_sums(root)
    if root.op == "Sub":
        return _log_of_scan(root) or _log_of_normaliser(root)
    return _log_of_exponentials(root)


def _cancelled_log(root: Value) -> _Site | None:
    logarithm = cancelled_log(root)
    if logarithm is None or (root.op in ("Add", "Sub") and _site_at(root)):
        return None
    return _site_at(logarithm)


def is_site_for_its_masks(root: Value) -> bool:
    return bool(_cancelled_log(root))


def _is_a_negated_log(value: Value) -> bool:
    return any(x.op in LOGARITHMS for x in value.inputs) and scaling(value)[0] == -1


def _is_site_around_log(root: Value) -> bool:
    operands = (x.op in _LEADING_TO_LOG or _is_a_negated_log(x) for x in root.inputs)
    is_of_a_scan = any(map(follows_a_prefix_sum, root.inputs))
    return (is_of_a_scan or any(operands)) and bool(_site_at(root))


def is_log_site(root: Value) -> bool:
    return root.op in LOGARITHMS and bool(_site_at(root))


def _fix(site: _Site) -> Fix:
    root = site.root

    def inside(value: Value) -> bool:
        is_operand = bool(site.total and value in root.inputs and _logged(value))
        return is_operand or is_read_through(value)

    if root.op in LOGARITHMS:
        return log_fix(root, site.term)
    return replace(log_fix(root, site.term, site.sign), inside=inside)


def _source_at(root: Value) -> Source | None:
    is_open = root.op in LOGARITHMS or (root.op in _AROUND_LOG and _is_site_around_log(root))
    site = _site_at(root) if is_open and not is_safeguarded(root) else None
    return small_source(root, _fix(site)) if site else None


def _log_of(is_mine: Callable[[_Site], object]) -> tuple[Finder, ...]:
    def find(root: Value) -> Fix | None:
        site = _site_at(root)
        return _fix(site) if site and is_mine(site) else None

    def find_cancelled(root: Value) -> Fix | None:
        site = _cancelled_log(root)
        return without_rounded_masks(root) if site and is_mine(site) else None

    return (
        Finder(find_cancelled, CANCELLING, frozenset(LOGARITHMS), only_if=_cancelled_log),
        Finder(find, LOGARITHMS, only_if=_site_at),
        Finder(find, _AROUND_LOG, EXPONENTIAL | {*GROWING}, only_if=_is_site_around_log),
        carried(_source_at, find),
    )


def _is_a(kind: type[terms.Atom]) -> Callable[[_Site], bool]:
    return lambda site: isinstance(site.core.sole, kind)


def _is_sigmoid(site: _Site, *, subtracted: bool) -> bool:
    is_logistic = isinstance(site.core.sole, terms.Logistic)
    return is_logistic and _subtracts_a_sigmoid(site.root) == subtracted


def _is_softmax(site: _Site) -> bool:
    """Also some of a sum's terms over the whole of it."""
    if site.total and not site.term.sole and _is_total(site):
        return bool(exponents_in(site.total) & exponents_in(site.term * site.total))
    return isinstance(site.core.sole, terms.Softmax)


def _is_one_plus(site: _Site) -> bool:
    atom = site.core.sole
    return isinstance(atom, terms.Sum) and len(atom.terms) == 2 and Term(atom.graph) in atom.terms


def _is_total(site: _Site) -> bool:
    atom = site.core.sole
    return isinstance(atom, terms.Reduced) and atom.op in ("ReduceSum", "ReduceMean")


RULES = (
    Rule(
        "log-sigmoid",
        "log(sigmoid(x)) -> min(x, 0) - log1p(exp(-abs(x)))",
        "float32 on onnxruntime misses 1e-5 from x = -6.5 and gives -inf from x = -15.8",
        fixes=Example("Log(Sigmoid(x))", x=[-20, 20]),
        leaves="Log(Sigmoid(x) + 0.5)",
        finders=(
            *_log_of(lambda site: _is_sigmoid(site, subtracted=False)),
            barrier_after("Sigmoid"),
        ),
        forms=("LogSigmoid",),
    ),
    Rule(
        "log-one-minus-sigmoid",
        "log(1 - sigmoid(x)) -> log_sigmoid(-x)",
        "float32 loses digits from x = 5 and gives -inf from about x = 16",
        fixes=Example("Log(1 - Sigmoid(x))", x=[20]),
        leaves="Log(1.5 - Sigmoid(x))",
        finders=_log_of(lambda site: _is_sigmoid(site, subtracted=True)),
        forms=("LogSigmoid",),
    ),
    Rule(
        "log-softmax",
        "log(softmax(x)), x - log(sum(exp(x))) -> (x - max) - log(sum(exp(x - max)))",
        "-inf for a logit 88 below the largest (17 in float16)",
        fixes=Example("Log(Softmax(x))", x=[0, -200]),
        leaves="Log(Softmax(x) + 1e-8)",
        finders=(*_log_of(_is_softmax), barrier_after("Softmax")),
        forms=("LogSoftmax",),
    ),
    Rule(
        "log-cosh",
        "log(cosh(x)), log(1 - tanh(x)^2) / -2 -> log1p(t^2 / (2 + 2t)) for t = expm1(abs(x))",
        "log cosh is inf from abs(x) = 89.4; log(1 - tanh^2) is -inf from abs(x) = 9",
        fixes=Example("Log(Cosh(x))", x=[100, 1e-3]),
        leaves="Log(Cosh(Tanh(x)) + 2)",
        finders=_log_of(lambda site: as_power_of_cosh(site.core)),
        forms=("LogCosh",),
    ),
    Rule(
        "softplus",
        "log(1 + exp(x)) -> max(x, 0) + log1p(exp(-abs(x)))",
        "inf from x = 88.7 (11.1 in float16), and 0 below x = -16.6",
        fixes=Example("Log(1 + Exp(x))", x=[100, -20]),
        leaves="Log(2 + Exp(-Abs(x)))",
        finders=_log_of(_is_one_plus),
        forms=("Softplus",),
    ),
    Rule(
        "log-sum-exp",
        "log(sum(w * exp(x))) -> max + log(sum(w * exp(x - max))), also for a mean and signed w",
        "inf once an x passes 88.7, and -inf when all are below -104",
        fixes=Example("Log(ReduceSum(Exp(x)))", x=[100, 99]),
        leaves="Log(ReduceSum(Exp(x - ReduceMax(x))))",
        finders=_log_of(_is_total),
        forms=(
            "LogSumExp",
            "WeightedLogSumExp",
        ),
    ),
    Rule(
        "log-add-exp",
        "log(exp(a) + exp(b) + ...) -> max(a, b) + log1p(exp(-abs(a - b))), term by term",
        "inf once a term passes 88.7, and -inf when all are below -104",
        fixes=Example("Log(Exp(a) + Exp(b))", a=[100], b=[99]),
        leaves="Log(Exp(a - Max(a, b)) + Exp(b - Max(a, b)))",
        finders=_log_of(_is_a(terms.Sum)),
        forms=("LogAddExp", "LogMeanExp"),
    ),
    Rule(
        "log-cumsum-exp",
        "log(cumsum(exp(x))), log(1 - cumsum(softmax(x))) -> a prefix sum with a running maximum",
        "inf once an x passes 88.7; shifted by the row's maximum, -inf for entries 104 below it",
        fixes=Example("Log(CumSum(Exp(x), [0]))", x=[-200, 0, 100]),
        leaves="Log(CumSum(Exp(Tanh(x)), [0]))",
        finders=_log_of(_is_a(terms.Cumulative)),
        forms=("CumSumExp",),
    ),
    Rule(
        "log-matmul-exp",
        "log(exp(A) @ exp(B)) -> a shifted MatMul, summed term by term if maxima are opposed",
        "inf or NaN once an entry or a sum of two passes 88.7, and -inf below -104",
        fixes=Example("Log(Exp(a) @ Exp(b))", a=[[100, 0]], b=[[0], [99]]),
        leaves="Log(Exp(Tanh(a)) @ Exp(Tanh(b)))",
        finders=(*_log_of(_is_a(terms.MatMul)), barrier_after("Einsum", "Gemm", "MatMul")),
        forms=(
            "LogMatMulExp",
            "LogMatMulExpGrad",
            "LogSoftmaxMatMul",
            "MatMulExp",
        ),
    ),
    Rule(
        "log-diff-exp",
        "log(exp(a) - exp(b)), log(1 - exp(x)), log(expm1(x)) -> a + log1mexp(b - a)",
        "-inf when a and b are within 6e-8, and inf or NaN from a = 88.7",
        fixes=Example("Log(Exp(a) - Exp(b))", a=[100], b=[99]),
        leaves="Log(Abs(a) - Abs(b))",
        finders=_log_of(_is_a(terms.Difference)),
        forms=(
            "Log1mExp",
            "LogDiffExp",
        ),
    ),
    Rule(
        "log-softplus",
        "log(softplus(x)) -> x, far below zero",
        "-inf below x = -104, and below x = -16.6 if the softplus is written out",
        fixes=Example("Log(Softplus(x))", x=[-200]),
        leaves="Log(Softplus(x) + 0.5)",
        finders=_log_of(_is_a(terms.Softplus)),
    ),
    Rule(
        "log-gaussian-tail",
        "log(1 + erf(x)), log(cdf(b) - cdf(a)), log(erfcx(x)) -> log_ndtr, or from erfcx",
        "the log of a normal CDF misses 1e-5 from x = -3.3 and is -inf from x = -5.5",
        fixes=Example("Log(0.5 * (1 + Erf(x / 1.4142135)))", x=[-15, -6, 0.5, 6]),
        leaves="Log(1.5 + Erf(x))",
        finders=_log_of(lambda site: holds_a(site.core, *GAUSSIAN)),
        forms=("LogNdtr",),
    ),
    Rule(
        "log-product",
        "log of prod(x), x ^ n, det(A) or a loop's running product -> from logarithms or scaled",
        "-inf or inf for 64 factors of 0.1, for 0.001 ^ 20, or for 24 x 24 entries near 100",
        fixes=Example("Log(ReduceProd(x))", x=[1e-20, -1e-20, -1e-20, 3]),
        leaves="Log(x ** 2)",
        finders=_log_of(lambda site: holds_a(site.core, terms.Far, terms.Carried)),
    ),
    Rule(
        "log-composition",
        "log(any product, quotient, power, sum or choice of these) -> log(m) + s, for m * exp(s)",
        "wherever a part overflows or underflows, as a mixture's likelihood does below exp(-104)",
        fixes=Example("Log(w * Sigmoid(x))", w=[0.5], x=[-200]),
        leaves="Log(w * Exp(Tanh(x)))",
        finders=(*_log_of(lambda site: True), barrier_after("Exp")),
    ),
)
