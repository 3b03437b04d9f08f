"""Values that fit their type although a part of them does not: quotients, products and roots."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx_stable._analysis.idioms import squared, without_moves
from onnx_stable._build.forms.reductions import has_fused_gradient
from onnx_stable._graph.constants import split_constant, uniform
from onnx_stable._graph.dtypes import FLOAT16
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, CASTING, EXPONENTIAL, MULTIPLYING, SELECTING
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra import gradients, terms
from onnx_stable.rewriters.algebra.cancelling import (
    divides_by_its_own_part,
    exponents_in,
    is_weighted,
    may_lose_digits,
    share_of,
)
from onnx_stable.rewriters.algebra.parts import summands
from onnx_stable.rewriters.algebra.reach import (
    Degree,
    Reach,
    is_activation,
    is_vast,
    reach,
    safe_exponent,
)
from onnx_stable.rewriters.algebra.reading import follows_exponential, read
from onnx_stable.rewriters.algebra.rounding import divides_out_its_own_error, is_coarse
from onnx_stable.rewriters.algebra.sites import DIVIDING, GROWING, reach_at, value_fix
from onnx_stable.rewriters.algebra.terms import Term, plain
from onnx_stable.rewriters.half.large_results import Source, carried, small_source
from onnx_stable.rewriters.rule import Example, Finder, Fix, Rule, finds

_OF_ONE_OPERAND = SELECTING | CASTING | {"Neg", "Sqrt", "Reciprocal", "Abs", "Relu"}
_AFTER_A_QUOTIENT = (*ADDITIONS, "MatMul", "ReduceProd")


def _read_through(root: Value) -> Term | None:
    if not follows_exponential(root):
        return None
    term = read(root)
    return None if term == plain(root) else term


def _is_weighted_sigmoid(term: Term) -> bool:
    kinds = {type(atom) for atom, _ in term.factors if atom.is_exponential}
    return kinds == {terms.Logistic} and not term.exponent


def _outweighs(huge: Reach, tiny: Reach, root: Value) -> bool:
    """One leaves the type, and the other can bring the product a long way back."""
    far = safe_exponent(root.dtype) / 2
    if huge.large is Degree.BADLY:
        return tiny.small is Degree.BADLY or -math.inf < tiny.level.low < -far
    return root.op == "Div" and tiny.small is Degree.BADLY and far < huge.level.high < math.inf


def _move_together(root: Value) -> bool:
    """As exp(x) and sigmoid(x) do, so that the one is never tiny where the other is huge."""
    a, b = map(read, root.inputs)
    factors = a, b**-1 if root.op == "Div" else b
    trends = {(x, weight > 0) for each in factors for x, weight in each.exponent}
    for atom, power in (factor for each in factors for factor in each.factors):
        if not isinstance(atom, terms.Logistic | terms.Softplus) or power < 0:
            return False
        trends |= {(x, weight > 0) for x, weight in atom.odds.exponent}
    return len(trends) == 1


def _huge_meets_tiny(root: Value) -> bool:
    # Weights are told at a glance, which saves walking back from the other operand.
    if not all(each.op for each in root.inputs) or not all(map(follows_exponential, root.inputs)):
        return False
    if squared(root) or not (term := _read_through(root)) or _move_together(root):
        return False
    a, b = map(reach_at, root.inputs)
    b = b.reciprocal() if root.op == "Div" else b
    pairs = (a, b), (b, a)
    if any(_outweighs(*pair, root) for pair in pairs):
        # A state times exp(rate), as in a flow or a state-space model, is not a site.
        has_no_state = term.unit.is_nonnegative or not is_weighted(term)
        is_bare = (term.is_bare and has_no_state) or _undoes_a_decay(term)
        if root.op == "Div" or a.inverted or b.inverted or is_bare or not reach(term).large:
            return True
    is_average = root.op == "Div" and _is_a_weighted_average(root)
    return is_average or _completes_sigmoid_gradient(root)


def _is_a_weighted_average(root: Value) -> bool:
    """(p * w) @ v / sum(p), whose numerator passes for an activation but vanishes with p."""
    above, below = map(read, root.inputs)
    if not reach(above).small or reach(below).small is not Degree.BADLY:
        return False
    return bool(exponents_in(above) & exponents_in(below)) and not may_lose_digits(above, True)


def _undoes_a_decay(term: Term) -> bool:
    """cumsum(x / d) * d"""
    weights = dict(term.exponent)
    return any(
        weights.get(value, 0) * weight < 0
        for atom, _ in term.factors
        if isinstance(atom, terms.Cumulative | terms.Reduced | terms.MatMul)
        for operand in atom.operands
        for value, weight in operand.exponent
    )


def _completes_sigmoid_gradient(root: Value) -> bool:
    """p * (1 - p)"""
    pairs = [gradients.logistic_pair(read(each)) for each in (root, *root.inputs)]
    return bool(pairs[0]) and not any(pairs[1:]) and is_coarse(root)


def _weights_a_sigmoid_gradient(root: Value) -> bool:
    """g * (p * (1 - p)) and (g / q * q) * p: the site takes in the factor that follows it."""
    if not any(each.op in ("Mul", "Div") and _huge_meets_tiny(each) for each in root.inputs):
        return False
    if not (term := _read_through(root)) or not _is_weighted_sigmoid(term):
        return False
    return sum(not atom.is_exponential for atom, _ in term.factors) <= 1


def _divides_by_exponential(root: Value) -> bool:
    """A divisor whose error the quotient magnifies, or one that float16 cannot hold."""
    divisor = root.inputs[root.op == "Div"]
    if not follows_exponential(divisor) or not _read_through(root):
        return False
    size = reach_at(divisor)
    can_vanish = size.small is Degree.BADLY or terms.holds_a(read(divisor), terms.Hyperbolic)
    if can_vanish and is_coarse(divisor):
        return True
    return size.large is Degree.BADLY and divisor.dtype == FLOAT16 and not _is_inverse_root(root)


def _is_inverse_root(root: Value) -> bool:
    """Of something huge, it has a rule of its own."""
    return root.op == "Pow" and is_a_root(root)


def _huge_terms_cancel(root: Value) -> bool:
    """inf - inf, which second-order gradients are full of."""
    operands = [each for each in root.inputs if follows_exponential(each)]
    sizes = [reach(read(each)) for each in operands if len(operands) > 1]
    if sum(size.inverted and size.large is Degree.BADLY for size in sizes) < 2:
        return False
    term = _read_through(root)
    if term is None:
        return False
    # In (a - b) + b, a site for a - b would round b in another way than the model does.
    is_undone = not isinstance(term.sole, terms.Sum) and any(map(_site_at, operands))
    return is_undone or not (reach(term).large and term.unit.is_nonnegative)


def _multiplies_a_huge_quotient(product: Value) -> bool:
    """Even a mended quotient may be a true infinity, and meet a 0 in a matrix product."""
    quotients = [x for x in map(without_moves, product.inputs) if x.op in DIVIDING or _site_at(x)]
    if not quotients or not _huge_meets_tiny(product):
        return False
    return any(map(_site_at, quotients)) or divides_by_its_own_part(read(product))


def _multiplies_extreme_quotients(product: Value) -> bool:
    """As in importance sampling. One that is mended can be a true 0, and the others undo that."""
    term = _site_at(without_moves(product.inputs[0]))
    return term is not None and is_vast(term) and _read_through(product) is not None


@memoized
def _site_at(root: Value) -> Term | None:
    """The term, if it fits its type better than the model's way to it does."""
    if root.op == "LpNormalization":
        return _read_through(root)
    if root.op not in ("Mul", *DIVIDING, *_AFTER_A_QUOTIENT):
        return None
    if root.op == "Pow" and (uniform(root.inputs[1]) or 0) >= 0:
        return None
    if root.op == "Mul":
        is_site = _huge_meets_tiny(root) or _weights_a_sigmoid_gradient(root)
    elif root.op == "MatMul":
        is_site = _multiplies_a_huge_quotient(root)
    elif root.op == "ReduceProd":
        is_site = _multiplies_extreme_quotients(root)
    elif root.op in DIVIDING:
        is_site = (root.op == "Div" and _huge_meets_tiny(root)) or _divides_by_exponential(root)
    else:
        is_site = _huge_terms_cancel(root)
    # Unless this cancels it, a quotient that has joined the activations is a site by itself.
    if not is_site or (is_activation(read(root)) and reach(read(root)).large):
        return None
    return read(root)


def value_site(root: Value) -> Term | None:
    """The term, if a default rule of this module replaces the value."""
    if not follows_exponential(root):
        return None
    is_site = _site_at(root) or any(
        root.op in finder.roots and finder.find(root)
        for finder in (_difference_of_exponentials, _root_of_huge)
    )
    return read(root) if is_site else None


def _source_at(root: Value) -> Source | None:
    if not (term := value_site(root)) or divides_out_its_own_error(term):
        return None
    # A plain factor alone fits float16, but not a pair, nor the inverse of what can pass 0.
    is_large = (
        reach(term).stored_as(FLOAT16).large
        or sum(power for atom, power in term.factors if not atom.is_exponential) > 1
        or any(
            power < 0 and not (atom.is_exponential and terms.is_nonnegative(atom))
            for atom, power in term.factors
        )
    )
    if not is_large and terms.holds_a(term, terms.Difference):
        return small_source(root, value_fix(root, term))
    return Source(value_fix(root, term), bool(is_large))


def _ratio_that(is_mine: Callable[[Term, Value], object]) -> tuple[Finder, ...]:
    def find(root: Value) -> Fix | None:
        term = _site_at(root)
        return value_fix(root, term) if term and is_mine(term, root) else None

    return (
        Finder(
            find, ("LpNormalization", "Mul", *DIVIDING), EXPONENTIAL | MULTIPLYING, only_if=_site_at
        ),
        Finder(find, _AFTER_A_QUOTIENT, frozenset(DIVIDING), only_if=_site_at),
        carried(_source_at, find),
    )


def _is_softmax(term: Term, root: Value) -> bool:
    term = term.sole.left if isinstance(term.sole, terms.MatMul) else term
    return isinstance(term.sole, terms.Softmax) or isinstance(share_of(term), terms.Reduced)


def _is_sigmoid_gradient(term: Term, root: Value) -> bool:
    if _is_weighted_sigmoid(term) and is_coarse(root) and not reach(term).large:
        return True
    return root.op == "Mul" and _completes_sigmoid_gradient(root)


@finds(*ADDITIONS, "Mul", if_model_has=["ReduceSum"])
def _softmax_backward(root: Value) -> Fix | None:
    """A backward pass that was already sound is only worth replacing by the fused op."""
    if not (term := _read_through(root)) or not (backward := gradients.softmax_backward(term)):
        return None
    if root.op == "Mul" and any(gradients.softmax_backward(read(each)) for each in root.inputs):
        return None
    was_naive = backward.of_log and all(map(follows_exponential, root.inputs))
    can_fuse = has_fused_gradient(root, backward.axes)
    return value_fix(root, term) if was_naive or can_fuse else None


@memoized
def _is_of_exponentials(value: Value) -> bool:
    """The quick test: is it arithmetic on exponentials and constants alone?"""
    if value.op in (*ADDITIONS, "Mul", "Div"):
        return all(map(_is_of_exponentials, value.inputs))
    if value.op in _OF_ONE_OPERAND:
        return _is_of_exponentials(value.inputs[0])
    return value.op in GROWING or uniform(value) is not None


@finds(*ADDITIONS, if_model_has=GROWING)
def _difference_of_exponentials(root: Value) -> Fix | None:
    a, b = root.inputs[0], root.inputs[-1]
    if "Exp" in (a.op, b.op) and (split := split_constant(root)) and abs(split[0]) != 1:
        return None
    match term := _read_through(root) if _is_of_exponentials(root) else None:
        case Term(sole=terms.Difference(Term(factors=()), Term(factors=()))):
            return value_fix(root, term)
    return None


def is_a_root(root: Value) -> bool:
    power = uniform(root.inputs[1]) if root.op == "Pow" else 0.5
    return power is not None and 0 < abs(power) < 1 and follows_exponential(root.inputs[0])


@finds("Sqrt", "Pow", "ReduceL2", if_model_has=[*GROWING, *MULTIPLYING])
def _root_of_huge(root: Value) -> Fix | None:
    base = root.inputs[0]
    if is_logarithm(base) or not is_a_root(root):
        return None
    size = reach_at(base)
    is_lost = size.worst if terms.holds_a(read(base), terms.Far) else size.large
    if is_lost is not Degree.BADLY or size.inverted or not (term := _read_through(root)):
        return None
    has_a_root = read(base).is_bare and not _overflows_below_zero(read(base))
    return value_fix(root, term) if has_a_root else None


def _overflows_below_zero(term: Term) -> bool:
    """As x - exp(y) does, which then has no root anyway."""
    large = [each for each in summands(term) if reach(each).large]
    return len(large) < len(summands(term)) and all((-each).is_nonnegative for each in large)


def is_logarithm(value: Value) -> bool:
    return (value.inputs[0] if value.op == "Neg" else value).op in ("Log", "Softplus")


@finds("Sqrt", "Pow")
def _root_of_tiny(root: Value) -> Fix | None:
    is_site = is_a_root(root) and reach_at(root.inputs[0]).small is Degree.BADLY
    return value_fix(root, term) if is_site and (term := _read_through(root)) else None


def _with_readers(finder: Finder) -> tuple[Finder, ...]:
    return finder, carried(_source_at, lambda root: root.op in finder.roots and finder.find(root))


RULES = (
    Rule(
        "softmax-gradient",
        "backward passes that reduce to p * (g - sum(g * p)) or g - p * sum(g) -> that form",
        "NaN for a logit 88 below the largest, where g / p * p is inf * 0",
        fixes=Example(
            "g / Softmax(x) * Softmax(x) - Softmax(x) * ReduceSum(g)", g=[1, 2], x=[0, -200]
        ),
        leaves="g - Softmax(x)",
        finders=(
            *_ratio_that(lambda term, root: gradients.softmax_backward(term)),
            _softmax_backward,
        ),
        forms=(
            "SoftmaxGrad",
            "LogSoftmaxGrad",
        ),
    ),
    Rule(
        "softmax-by-hand",
        "w * exp(x) / sum(w * exp(x)), also with a MatMul before dividing -> shifted by the max",
        "NaN once an x passes 88.7 (11.1 in float16), or when all are below -104",
        fixes=Example("Exp(x) / ReduceSum(Exp(x))", x=[100, 99]),
        leaves="Exp(x - ReduceMax(x)) / ReduceSum(Exp(x - ReduceMax(x)))",
        finders=_ratio_that(_is_softmax),
        forms=("WeightedSoftmax",),
    ),
    Rule(
        "tanh-by-hand",
        "(exp(x) - exp(-x)) / (exp(x) + exp(-x)), (exp(2x) - 1) / (exp(2x) + 1) -> tanh(x)",
        "NaN from abs(x) = 88.7, or 44.4, and no digits near 0",
        fixes=Example("(Exp(x) - Exp(-x)) / (Exp(x) + Exp(-x))", x=[100]),
        leaves="(Abs(x) - 1) / (Abs(x) + 1)",
        finders=_ratio_that(lambda term, root: isinstance(term.sole, terms.Hyperbolic)),
    ),
    Rule(
        "sigmoid-gradient",
        "g * p * (1 - p), g * (1 - p) from g / p, for p = sigmoid(x) -> the same, from x",
        "both tails are lost from abs(x) = 16; after a division by p, NaN from x = -15.8",
        fixes=Example("g * Sigmoid(x) * (1 - Sigmoid(x))", g=[1], x=[20]),
        leaves="g * Sigmoid(x) * (1 - Sigmoid(g))",
        finders=_ratio_that(_is_sigmoid_gradient),
        forms=("SigmoidGrad",),
    ),
    Rule(
        "sigmoid-by-hand",
        "exp(a) / (exp(a) + exp(b)) -> sigmoid(a - b), from exp(-abs(a - b))",
        "NaN from a = 88.7, or when both are below -104",
        fixes=Example("Exp(x) / (1 + Exp(x))", x=[100]),
        leaves="1 / (1 + Exp(-x))",
        finders=_ratio_that(lambda term, root: _is_weighted_sigmoid(term) and not is_coarse(root)),
    ),
    Rule(
        "gaussian-ratio",
        "exp(x^2) * (1 - erf(x)), pdf(x) / cdf(x), any quotient by a normal CDF -> from erfcx",
        "erfcx is 0 from x = 3.9 and NaN from 9.4; the Mills ratio is inf from x = -5.5",
        fixes=Example("Exp(x * x) * (1 - Erf(x))", x=[-2, 0.5, 5, 12, 1e10]),
        leaves="Exp(-Abs(x)) * (1 - Erf(x))",
        finders=_ratio_that(lambda term, root: terms.holds_a(term, *terms.GAUSSIAN)),
        forms=("Erfcx",),
    ),
    Rule(
        "exp-ratio",
        "any other quotient or product of a huge and a tiny part, as in gradients -> m * exp(s)",
        "inf / inf, 0 / 0 or 0 * inf, once an exponent passes 88.7 or a probability underflows",
        fixes=Example("Exp(a) / Exp(b)", a=[100], b=[99]),
        leaves="a / Exp(b)",
        finders=_ratio_that(lambda term, root: True),
    ),
    Rule(
        "expm1",
        "exp(x) - 1, exp(a) - exp(b) -> expm1(x), exp(a) * -expm1(b - a)",
        "float32 misses 1e-5 below abs(x) = 0.006 and gives 0 below 3e-8",
        fixes=Example("Exp(x) - 1", x=[1e-8]),
        leaves="Exp(x) - 2",
        finders=_with_readers(_difference_of_exponentials),
        stays_finite=True,
        forms=("Expm1",),
    ),
    Rule(
        "exp-root",
        "sqrt(exp(x)), prod(x) ^ (1 / n) and other powers between -1 and 1 -> exp(x / 2)",
        "inf from x = 88.7, though the root fits",
        fixes=Example("Sqrt(Exp(x))", x=[100]),
        leaves="Sqrt(Exp(Tanh(x)))",
        finders=_with_readers(_root_of_huge),
    ),
    Rule(
        "probability-root",
        "p ^ k for a probability p and 0 < k < 1 -> exp(k * log(p))",
        "0 where p has underflowed: sigmoid(-20) ^ 0.25 is 0.0067",
        fixes=Example("Sigmoid(x) ** 0.25", x=[-20]),
        leaves="Sigmoid(x) ** 2",
        finders=(_root_of_tiny,),
        default=False,
    ),
)
