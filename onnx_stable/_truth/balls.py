"""What each arithmetic operator means in ball arithmetic, written as its textbook definition.

Nothing here is shifted or rearranged for stability. The exponent is unbounded and the precision
is raised as needed, so the definition itself is the judge.
"""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from flint import arb, arb_mat
from onnx import helper

from onnx_stable._graph.formats import FORMATS
from onnx_stable._graph.values import Array
from onnx_stable._truth import reals
from onnx_stable._truth.reals import INF, NEG_INF, ONE, UNDEFINED, ZERO, Real
from onnx_stable._truth.tensors import (
    MOST_VALUES,
    Counted,
    Exact,
    TooLarge,
    combine,
    fold,
    mean,
    pairs,
    rows_along,
    total,
)


@dataclass
class Doubt:
    """Settles comparisons that the balls leave open, and remembers that it had to."""

    guess: int = 0
    arose: bool = False

    def order(self, a: Real, b: Real, signed_zero: bool = False) -> int | None:
        if reals.is_nan(a) or reals.is_nan(b):
            return None
        relation = reals.order(a, b)
        if signed_zero and reals.sign(a) == reals.sign(b) == 0:
            relation = None
        self.arose |= relation is None
        return self.guess if relation is None else relation


@dataclass
class Call:
    inputs: list[Any]  # None where omitted
    attributes: dict[str, Any]
    opset: int
    doubt: Doubt = field(default_factory=Doubt)
    signed_zero: bool = False  # the sign of a zero, which no real number has, may decide

    @property
    def x(self) -> Exact:
        first: Exact = self.inputs[0]
        return first

    def optional(self, at: int) -> Any:
        return self.inputs[at] if at < len(self.inputs) else None

    def number(self, name: str, default: float) -> Exact:
        return self.x.scalar(self.attributes.get(name, default))

    def axis(self, default: int) -> int:
        return int(self.attributes.get("axis", default)) % max(len(self.x.shape), 1)

    def axes(self) -> list[int]:
        rank = len(self.x.shape)
        given = self.attributes.get("axes", self.optional(1))
        if given is None or not np.size(given):
            return [] if self.attributes.get("noop_with_empty_axes") else list(range(rank))
        return sorted({int(axis) % rank for axis in np.ravel(given)})

    def softmax_axes(self) -> Sequence[int]:
        """Before opset 13 the operator runs every axis from `axis` on together."""
        return [self.axis(-1)] if self.opset >= 13 else range(self.axis(1), len(self.x.shape))


Operator = Callable[[Call], Any]  # None leaves the node to a library


def _each(function: reals.Unary) -> Operator:
    return lambda call: call.x.map(function)


def _across(function: reals.Binary) -> Operator:
    return lambda call: functools.reduce(functools.partial(combine, function), call.inputs)


def _compare(call: Call, a: Exact, b: Exact, accepted: Sequence[int]) -> Array:
    operands, places = pairs(a, b)
    answers = [call.doubt.order(x, y, call.signed_zero) in accepted for x, y in operands]
    return np.asarray(np.array(answers, bool)[places])


def _comparison(*accepted: int) -> Operator:
    return lambda call: _compare(call, call.x, call.inputs[1], accepted)


def _expm1(x: Real) -> Real:
    return reals.subtract(reals.exp(x), ONE)


def _clip(call: Call) -> Exact:
    x = call.x
    for at, name, limit in ((1, "min", reals.maximum), (2, "max", reals.minimum)):
        bound = call.number(name, 0) if name in call.attributes else call.optional(at)
        x = x if bound is None else combine(limit, x, bound)
    return x


def _pow(call: Call) -> Exact | None:
    base, exponent = call.inputs
    if not isinstance(base, Exact):
        return None
    exponent = exponent if isinstance(exponent, Exact) else Exact.of(exponent, base.form)
    return combine(reals.power, base, exponent)


def _is_inf(call: Call) -> Array:
    sought = [
        infinity
        for infinity, name in ((INF, "detect_positive"), (NEG_INF, "detect_negative"))
        if call.attributes.get(name, 1)
    ]
    return call.x.spread([any(x is y for y in sought) for x in call.x.table], bool)


def is_foreign(value: Any) -> bool:
    """Text, a sequence, or numbers that NumPy has no arithmetic for."""
    if not isinstance(value, np.ndarray):
        return isinstance(value, list)
    return value.dtype not in FORMATS and (value.dtype.isbuiltin != 1 or value.dtype == object)


def _cast(call: Call, dtype: np.dtype[Any]) -> Any:
    """Between floating types a Cast is the identity: rounding is no part of the real function."""
    x = call.inputs[0]
    if is_foreign(x) or is_foreign(np.zeros(0, dtype)):
        return None
    if dtype in FORMATS:
        form = FORMATS[dtype]
        return replace(x, form=form) if isinstance(x, Exact) else Exact.of(x, form)
    if not isinstance(x, Exact):
        return x.astype(dtype)
    if dtype == np.bool_:
        return np.asarray(~_compare(call, x, x.scalar(0), (0,)))

    def truncated(value: Real) -> int:
        if isinstance(value, arb):
            whole = value.floor() if value > ZERO else value.ceil()
            if whole.is_exact() and np.iinfo(dtype).min <= float(whole) < np.iinfo(dtype).max:
                return int(float(whole))
        call.doubt.arose = True
        return call.doubt.guess + 1

    return x.spread([truncated(value) for value in x.table], dtype.type)


def _cast_like(call: Call) -> Any:
    like = call.inputs[1]
    return _cast(call, like.form.dtype if isinstance(like, Exact) else like.dtype)


def _reduction(function: Callable[[Exact, Sequence[int], bool], Exact]) -> Operator:
    return lambda call: function(call.x, call.axes(), bool(call.attributes.get("keepdims", 1)))


def _folded(function: reals.Binary, start: Real) -> Callable[[Exact, Sequence[int], bool], Exact]:
    """For a function to which repeats make no difference."""

    def row(terms: Counted) -> Real:
        return functools.reduce(function, (value for value, _ in terms), start)

    return functools.partial(fold, row)


def _product(terms: Counted) -> Real:
    factors = (reals.power(value, reals.real(count)) for value, count in terms)
    return functools.reduce(reals.multiply, factors, reals.real(1))


def _softmax(call: Call) -> Exact:
    powers = call.x.map(reals.exp)
    return powers / total(powers, call.softmax_axes())


def _running(join: reals.Binary, neutral: Real, call: Call) -> Exact:
    x, axis = call.x, int(call.inputs[1].item()) % len(call.x.shape)
    if x.places.size > MOST_VALUES:
        raise TooLarge
    rows, outer = rows_along(x, [axis])
    direction = -1 if call.attributes.get("reverse") else 1
    table: list[Real] = []
    for row in rows.tolist():
        sums = [neutral]
        for place in row[::direction]:
            sums.append(join(sums[-1], x.table[place]))
        table += (sums[:-1] if call.attributes.get("exclusive") else sums[1:])[::direction]
    places = np.arange(len(table)).reshape(*outer, x.shape[axis])
    return Exact(table, np.moveaxis(places, -1, axis), x.form)


def matmul(a: Exact, b: Exact) -> Exact:
    if len(b.shape) == 1:
        products = a * b
        return total(products, [len(products.shape) - 1], False)
    left = a.places[..., None]
    right = b.places[..., None, :, :] if len(a.shape) > 1 else b.places
    products = replace(a, places=left) * replace(b, places=right)
    return total(products, [len(products.shape) - 2], False)


def turned(matrix: Array, flag: object) -> Array:
    return matrix.swapaxes(-1, -2) if flag and matrix.ndim > 1 else matrix


def _gemm(call: Call) -> Exact:
    a, b = (
        replace(x, places=turned(x.places, call.attributes.get(flag)))
        for x, flag in zip(call.inputs, ("transA", "transB"), strict=False)
    )
    result = call.number("alpha", 1) * matmul(a, b)
    if call.optional(2) is None or call.attributes.get("beta") == 0:
        return result
    bias: Exact = call.inputs[2]
    return result + call.number("beta", 1) * bias


def _einsum(call: Call) -> Exact:
    equation = call.attributes["equation"].replace(" ", "")
    left, arrow, output = equation.partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms, batch = [], ""
    for term, x in zip(left.split(","), call.inputs, strict=True):
        hidden = spare[: len(x.shape) - len(term.replace("...", ""))][::-1]
        terms.append(term.replace("...", hidden))
        batch = max(batch, hidden, key=len)
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = output.replace("...", batch)
    letters = list(dict.fromkeys(output + "".join(terms)))

    def aligned(term: str, x: Exact) -> Exact:
        places = np.einsum(f"{term}->{''.join(c for c in letters if c in term)}", x.places)
        missing = [at for at, letter in enumerate(letters) if letter not in term]
        return replace(x, places=np.expand_dims(places, missing))

    products = functools.reduce(Exact.__mul__, map(aligned, terms, call.inputs))
    return total(products, range(len(output), len(letters)), False)


def _determinant(call: Call) -> Exact:
    x, order = call.x, call.x.shape[-1]
    if x.places.size * order > 100 * MOST_VALUES:
        raise TooLarge
    table: list[Real] = []
    for matrix in x.places.reshape(math.prod(x.shape[:-2]), order * order).tolist():
        entries = [x.table[place] for place in matrix]
        finite = [each for each in entries if isinstance(each, arb)]
        table.append(arb_mat(order, order, finite).det() if len(finite) == order**2 else UNDEFINED)
    return Exact(table, np.arange(len(table)).reshape(x.shape[:-2]), x.form)


def _ranking(call: Call, axis: int, descending: bool, last_first: bool = False) -> Array:
    """Positions along the axis, best first. Where a NaN stands is not defined."""
    x = call.x

    def compare(a: int, b: int) -> int:
        relation = call.doubt.order(x.table[a], x.table[b])
        call.doubt.arose |= relation is None
        return call.doubt.guess if relation is None else relation

    ordered = sorted(range(len(x.table)), key=functools.cmp_to_key(compare))
    ranks = np.zeros(len(ordered), np.int64)
    for lower, higher in itertools.pairwise(ordered):
        ranks[higher] = ranks[lower] + (compare(higher, lower) != 0)
    keys = -ranks[x.places] if descending else ranks[x.places]
    if last_first:
        return np.asarray(x.shape[axis] - 1 - np.argsort(np.flip(keys, axis), axis, kind="stable"))
    return np.argsort(keys, axis, kind="stable")


def _top_k(call: Call) -> list[Any]:
    axis = call.axis(-1)
    count = call.attributes["k"] if "k" in call.attributes else call.inputs[1].item()
    best = _ranking(call, axis, bool(call.attributes.get("largest", 1))).take(range(count), axis)
    return [call.x.moved(np.take_along_axis(call.x.places, best, axis)), best]


def _arg(call: Call, descending: bool) -> Array:
    axis = call.axis(0)
    ranking = _ranking(call, axis, descending, bool(call.attributes.get("select_last_index")))
    return np.asarray(ranking.take([0] if call.attributes.get("keepdims", 1) else 0, axis))


def _normalization(call: Call, centred: bool) -> list[Exact]:
    axes = range(call.axis(-1), len(call.x.shape))
    centre = mean(call.x, axes) if centred else call.x.scalar(0)
    x = call.x - centre
    scale = (mean(x * x, axes) + call.number("epsilon", 1e-5)).map(reals.sqrt)
    result = x / scale * call.inputs[1]
    result = result if call.optional(2) is None else result + call.inputs[2]
    return [result, centre, scale.map(reals.reciprocal)]


def _norm(x: Exact, axes: Sequence[int], keep: bool, order: int) -> Exact:
    if order == 1:
        return total(x.map(reals.absolute), axes, keep)
    return total(x * x, axes, keep).map(reals.sqrt)


def _unit_length(call: Call) -> Exact:
    def share(x: Real, length: Real) -> Real:
        return ZERO if reals.sign(length) == 0 else reals.divide(x, length)

    return combine(share, call.x, _norm(call.x, [call.axis(-1)], True, call.attributes.get("p", 2)))


def _spatial(call: Call) -> range:
    return range(2, len(call.x.shape))


def _round(x: arb) -> arb:
    up = (x + reals.HALF).floor()
    halfway = (up - x) == reals.HALF
    return up - ONE if halfway and not (up * reals.HALF).is_integer() else up


def _atan(x: Real) -> Real:
    return reals.function(arb.atan, -arb.pi() / 2, arb.pi() / 2)(x)


def _atanh(x: Real) -> Real:
    difference = reals.subtract(reals.log(reals.add(ONE, x)), reals.log(reals.subtract(ONE, x)))
    return reals.multiply(reals.HALF, difference)


def _acosh(x: Real) -> Real:
    if reals.order(x, ONE) == -1:
        return UNDEFINED
    return reals.function(arb.acosh, UNDEFINED, INF)(x)


def _from_minus_one_to_one(finite: Callable[[arb], arb]) -> reals.Unary:
    inside = reals.function(finite, UNDEFINED, UNDEFINED)
    return lambda x: UNDEFINED if reals.order(reals.absolute(x), ONE) == 1 else inside(x)


def _softplus_gradient(call: Call) -> Exact:
    x: Exact = call.inputs[1]
    return call.x * x.map(reals.sigmoid)


BALLS: dict[str, Operator] = {
    "Neg": _each(reals.negate),
    "Abs": _each(reals.absolute),
    "Exp": _each(reals.exp),
    "Log": _each(reals.log),
    "Sqrt": _each(reals.sqrt),
    "Reciprocal": _each(reals.reciprocal),
    "Sigmoid": _each(reals.sigmoid),
    "Softplus": _each(reals.softplus),
    "Tanh": _each(reals.tanh),
    "Sinh": _each(reals.function(arb.sinh, NEG_INF, INF)),
    "Cosh": _each(reals.function(arb.cosh, INF, INF)),
    "Asinh": _each(reals.function(arb.asinh, NEG_INF, INF)),
    "Acosh": _each(_acosh),
    "Atanh": _each(_atanh),
    "Sin": _each(reals.function(arb.sin, UNDEFINED, UNDEFINED)),
    "Cos": _each(reals.function(arb.cos, UNDEFINED, UNDEFINED)),
    "Tan": _each(reals.function(arb.tan, UNDEFINED, UNDEFINED)),
    "Asin": _each(_from_minus_one_to_one(arb.asin)),
    "Acos": _each(_from_minus_one_to_one(arb.acos)),
    "Atan": _each(_atan),
    "Erf": _each(reals.function(arb.erf, -ONE, ONE)),
    "Sign": _each(reals.function(arb.sgn, -ONE, ONE)),
    "Floor": _each(reals.function(arb.floor, NEG_INF, INF)),
    "Ceil": _each(reals.function(arb.ceil, NEG_INF, INF)),
    "Round": _each(reals.function(_round, NEG_INF, INF)),
    "Relu": _each(lambda x: reals.maximum(x, ZERO)),
    "Clip": _clip,
    "Add": _across(reals.add),
    "Sum": _across(reals.add),
    "Mean": lambda call: _across(reals.add)(call) / call.x.scalar(len(call.inputs)),
    "Sub": _across(reals.subtract),
    "Mul": _across(reals.multiply),
    "Div": _across(reals.divide),
    "Max": _across(reals.maximum),
    "Min": _across(reals.minimum),
    "Pow": _pow,
    "Less": _comparison(-1),
    "LessOrEqual": _comparison(-1, 0),
    "Equal": _comparison(0),
    "GreaterOrEqual": _comparison(0, 1),
    "Greater": _comparison(1),
    "IsNaN": lambda call: call.x.spread([reals.is_nan(x) for x in call.x.table], bool),
    "IsInf": _is_inf,
    "Cast": lambda call: _cast(call, helper.tensor_dtype_to_np_dtype(call.attributes["to"])),
    "CastLike": _cast_like,
    # tf2onnx leaves these behind.
    "Erfc": _each(reals.function(arb.erfc, arb(2), ZERO)),
    "ReciprocalGrad": lambda call: call.x.scalar(-1) * call.inputs[1] * call.x * call.x,
    "RsqrtGrad": lambda call: call.x.scalar(-0.5) * call.inputs[1] * call.x * call.x * call.x,
    "SqrtGrad": lambda call: call.x.scalar(0.5) * call.inputs[1] / call.x,
    "TanhGrad": lambda call: call.inputs[1] * (call.x.scalar(1) - call.x * call.x),
    "Log1p": _each(lambda x: reals.log(reals.add(ONE, x))),
    "Expm1": _each(_expm1),
    "SigmoidGrad": lambda call: call.inputs[1] * call.x * (call.x.scalar(1) - call.x),
    "SoftplusGrad": _softplus_gradient,
    "ReduceSum": _reduction(total),
    "ReduceMean": _reduction(mean),
    "ReduceProd": _reduction(functools.partial(fold, _product)),
    "ReduceSumSquare": _reduction(lambda x, axes, keep: total(x * x, axes, keep)),
    "ReduceL1": _reduction(functools.partial(_norm, order=1)),
    "ReduceL2": _reduction(functools.partial(_norm, order=2)),
    "ReduceLogSum": lambda call: _reduction(total)(call).map(reals.log),
    "ReduceLogSumExp": _reduction(
        lambda x, axes, keep: total(x.map(reals.exp), axes, keep).map(reals.log)
    ),
    "GlobalAveragePool": lambda call: mean(call.x, _spatial(call)),
    "Softmax": _softmax,
    "LogSoftmax": lambda call: _softmax(call).map(reals.log),
    "CumSum": functools.partial(_running, reals.add, ZERO),
    "CumProd": functools.partial(_running, reals.multiply, ONE),
    "MatMul": lambda call: matmul(*call.inputs),
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Det": _determinant,
    "LayerNormalization": lambda call: _normalization(call, centred=True),
    "RMSNormalization": lambda call: _normalization(call, centred=False),
    "LpNormalization": _unit_length,
    "ReduceMax": _reduction(_folded(reals.maximum, NEG_INF)),
    "ReduceMin": _reduction(_folded(reals.minimum, INF)),
    "GlobalMaxPool": lambda call: _folded(reals.maximum, NEG_INF)(call.x, _spatial(call), True),
    "TopK": _top_k,
    "ArgMax": lambda call: _arg(call, descending=True),
    "ArgMin": lambda call: _arg(call, descending=False),
}
