"""The real-number meaning of a graph, from mpmath, operator by operator as it is written.

No fixed precision can hold 1 + exp(-1e30), so every inexact result is jittered in its last bits
and the graph is run at two precisions. Where the runs disagree, the value is unknown.
"""

import functools

import mpmath
import numpy as np
import onnx
from mpmath import mp, mpf
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

INF, NAN = mpf("inf"), mpf("nan")
_MOVES = {
    *("Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Tile"),
    *("Slice", "Split", "Concat", "Gather", "GatherElements", "GatherND", "Where", "Pad", "Trilu"),
    *("Dropout", "ScatterND", "ScatterElements", "Shape"),
}


def _jitter(result, *arguments):
    noise = hash((mp.prec, *arguments))
    direction = 1 if mp.prec % 2 else -1
    return result * (1 + direction * mpmath.ldexp(noise % 1021 + 1, 10 - mp.prec))


def _exp(x):
    if x == 0 or not mpmath.isfinite(x):
        return mpmath.exp(x)
    return _jitter(mpmath.exp(x), x) if abs(x) < mpmath.ldexp(1, 1100) else NAN


def _tanh(x):
    if not mpmath.isfinite(x):
        return mpmath.tanh(x)
    # Far out, jitter alone would pass for 1 - tanh x, so one of the runs has none.
    return mpmath.tanh(x) if abs(x) > 1e6 and mp.prec % 2 else _jitter(mpmath.tanh(x), x)


def _erf(x):
    if not abs(x) < 1e6:  # as for tanh
        return x if mpmath.isnan(x) else _tanh(x)
    return _jitter(mpmath.erf(x), x)


def _of_finite(function):
    return lambda x: _jitter(function(x), x) if mpmath.isfinite(x) else NAN


def _log(x):
    return mpmath.log(x) if x >= 0 else NAN


def _add(a, b):
    total = a + b
    is_exact = not mpmath.isfinite(total) or (total - a == b and total - b == a)
    return total if is_exact else _jitter(total, a, b)


def _div(a, b):
    # The sign of a zero is an accident of the arithmetic, so x / 0 is not judged.
    return a / b if b != 0 else NAN


def _pow(a, b):
    if mpmath.isnan(a) or (a < 0 and b % 1) or (a == 0 and b < 0):
        return NAN
    if mpmath.isinf(a):
        return mpf(float(a) ** float(b))
    return a**b


def _extreme(pick):
    return lambda a, b: NAN if mpmath.isnan(a) or mpmath.isnan(b) else pick(a, b)


def _each(function, arity=1):
    return lambda *arrays: np.asarray(np.frompyfunc(function, arity, 1)(*arrays), object)


exp, log, neg = _each(_exp), _each(_log), _each(lambda x: -x)
add, div, power = _each(_add, 2), _each(_div, 2), _each(_pow, 2)
mul = _each(lambda a, b: a * b, 2)
larger, smaller = _each(_extreme(max), 2), _each(_extreme(min), 2)
ONE, ZERO = mpf(1), mpf(0)


def sub(a, b):
    return add(a, neg(b))


def sigmoid(x):
    return div(ONE, add(ONE, exp(neg(x))))


def fold(combine, start, x, axes, keep=True):
    for axis in axes:
        slices = [np.take(x, [position], axis) for position in range(x.shape[axis])]
        shape = list(x.shape)
        shape[axis] = 1
        x = functools.reduce(combine, slices, np.full(shape, start, object))
    return x if keep else np.squeeze(x, tuple(axes))


def total(x, axes, keep=True):
    return fold(add, ZERO, x, axes, keep)


def _einsum(equation, *operands):
    return np.asarray(np.einsum(equation, *operands, optimize=False) + ZERO, object)


_ELEMENTWISE = {
    "Exp": exp,
    "Log": log,
    "Neg": neg,
    "Abs": _each(abs),
    "Sqrt": lambda x: power(x, mpf(0.5)),
    "Reciprocal": lambda x: div(ONE, x),
    "Sigmoid": sigmoid,
    "Tanh": _each(_tanh),
    "Cos": _each(_of_finite(mpmath.cos)),
    "Sin": _each(_of_finite(mpmath.sin)),
    "Tan": _each(_of_finite(mpmath.tan)),
    "Atan": _each(mpmath.atan),
    "Atanh": _each(lambda x: mpmath.atanh(x) if abs(x) <= 1 else NAN),
    "Acos": _each(lambda x: mpmath.acos(x) if abs(x) <= 1 else NAN),
    "Erf": _each(_erf),
    "Erfc": _each(mpmath.erfc),
    "TanhGrad": lambda y, g: mul(g, sub(ONE, mul(y, y))),
    "ReciprocalGrad": lambda y, g: neg(mul(g, mul(y, y))),
    "SqrtGrad": lambda y, g: div(g, add(y, y)),
    "RsqrtGrad": lambda y, g: div(mul(g, power(y, mpf(3))), mpf(-2)),
    "Det": lambda x: np.array(
        [mpmath.det(mpmath.matrix(m.tolist())) for m in x.reshape(-1, *x.shape[-2:])], object
    ).reshape(x.shape[:-2]),
    "Cosh": lambda x: div(add(exp(x), exp(neg(x))), mpf(2)),
    "Sinh": lambda x: div(sub(exp(x), exp(neg(x))), mpf(2)),
    "Softplus": lambda x: _each(mpmath.log1p)(exp(x)),
    "StableSoftplus": lambda x: _each(mpmath.log1p)(exp(x)),
    "Log1p": _each(lambda x: mpmath.log1p(x) if x >= -1 else NAN),
    "Expm1": _each(mpmath.expm1),
    "SigmoidGrad": lambda y, g: mul(mul(g, y), sub(ONE, y)),
    "SoftplusGrad": lambda g, x: mul(g, sigmoid(x)),
    "Relu": lambda x: larger(x, ZERO),
    "Add": add,
    "Sub": sub,
    "Mul": mul,
    "Div": div,
    "Pow": power,
    "Sum": lambda *xs: functools.reduce(add, xs),
    "Max": lambda *xs: functools.reduce(larger, xs),
    "Min": lambda *xs: functools.reduce(smaller, xs),
    "Clip": lambda x, low=None, high=None: smaller(
        larger(x, -INF if low is None else low), INF if high is None else high
    ),
    "Greater": lambda a, b: np.asarray(a > b, bool),
    "Less": lambda a, b: np.asarray(a < b, bool),
    "Equal": lambda a, b: np.asarray(a == b, bool),
    "Sign": _each(mpmath.sign),
    "Floor": _each(mpmath.floor),
    "Not": np.logical_not,
    "IsInf": lambda x: _each(mpmath.isinf)(x).astype(bool),
    "MatMul": lambda a, b: np.asarray(np.matmul(a, b) + ZERO, object),
}
_REDUCTIONS = {
    "ReduceSum": total,
    "ReduceMean": lambda x, axes, keep: div(
        total(x, axes, keep), mpf(int(np.prod([x.shape[axis] for axis in axes])))
    ),
    "ReduceMax": functools.partial(fold, larger, -INF),
    "ReduceMin": functools.partial(fold, smaller, INF),
    "ReduceProd": functools.partial(fold, mul, ONE),
    "ReduceL1": lambda x, axes, keep: total(_each(abs)(x), axes, keep),
    "ReduceL2": lambda x, axes, keep: power(total(mul(x, x), axes, keep), mpf(0.5)),
    "ReduceSumSquare": lambda x, axes, keep: total(mul(x, x), axes, keep),
    "ReduceLogSum": lambda x, axes, keep: log(total(x, axes, keep)),
    "ReduceLogSumExp": lambda x, axes, keep: log(total(exp(x), axes, keep)),
}


def _exact(array):
    array = np.asarray(array)
    if array.dtype == object or array.dtype.kind in "iub":
        return array
    return _each(mpf)(array.astype(np.float64).astype(object))


def _moved(node, opset, operands):
    """Move serial numbers with onnx's own evaluator, then look the elements up."""
    pool, feeds = [ZERO], {}
    for name, operand in zip(node.input, operands, strict=True):
        if name and operand.dtype == object:
            feeds[name] = np.arange(len(pool), len(pool) + operand.size, dtype=float).reshape(
                operand.shape
            )
            pool += list(operand.flat)
        elif name:
            feeds[name] = operand
    results = ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)
    table = np.array(pool, object)
    return [np.asarray(table[r.astype(int)], object) if r.dtype == float else r for r in results]


def _apply(node, opset, operands):
    name, x = node.op_type, operands[0] if operands else None
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if name in ("Squeeze", "Unsqueeze") and "axes" in given:
        return [(np.squeeze if name == "Squeeze" else np.expand_dims)(x, tuple(given["axes"]))]
    if name in _MOVES:
        return _moved(node, opset, operands)
    if name in _ELEMENTWISE:
        return [_ELEMENTWISE[name](*operands)]
    if name in _REDUCTIONS:
        axes = list(operands[1] if len(operands) > 1 else given.get("axes", []))
        return [_REDUCTIONS[name](x, axes or range(x.ndim), given.get("keepdims", 1))]
    if name in ("Softmax", "LogSoftmax"):
        axis = given.get("axis", -1 if opset >= 13 else 1) % x.ndim
        shares = div(exp(x), total(exp(x), [axis] if opset >= 13 else range(axis, x.ndim)))
        return [shares if name == "Softmax" else log(shares)]
    if name in ("Celu", "Elu"):
        alpha = mpf(given.get("alpha", 1))
        width = alpha if name == "Celu" else ONE
        return [_each(lambda each: alpha * mpmath.expm1(each / width) if each < 0 else each)(x)]
    if name == "LpNormalization":
        norm = _REDUCTIONS[f"ReduceL{given.get('p', 2)}"]
        return [div(x, norm(x, [given.get("axis", -1)], 1))]
    if name == "LayerNormalization":
        centred = sub(x, _REDUCTIONS["ReduceMean"](x, [-1], 1))
        variance = add(_REDUCTIONS["ReduceMean"](mul(centred, centred), [-1], 1), mpf(1e-5))
        return [mul(div(centred, power(variance, mpf(0.5))), operands[1])]
    if name == "Cast":
        return [_exact(x if x.dtype == object else x.astype(float))]
    if name == "Constant":
        return [_exact(numpy_helper.to_array(given["value"]))]
    if name == "Einsum":
        return [_einsum(given["equation"].decode(), *operands)]
    if name == "Gemm":
        a, b = (
            np.swapaxes(m, -1, -2) if given.get(flag) and m.ndim > 1 else m
            for m, flag in zip(operands, ("transA", "transB"), strict=False)
        )
        bias = operands[2] * given.get("beta", 1) if len(operands) > 2 else ZERO
        return [add(a @ b * given.get("alpha", 1), bias)]
    if name == "CumSum":
        axis, skipped = int(operands[1].item()), given.get("exclusive", 0)
        x = np.flip(x, axis) if given.get("reverse") else x
        prefixes = [np.take(x, np.arange(n + 1 - skipped), axis) for n in range(x.shape[axis])]
        sums = np.concatenate([total(prefix, [axis]) for prefix in prefixes] or [x], axis)
        return [np.flip(sums, axis) if given.get("reverse") else sums]
    if name in ("ArgMax", "ArgMin"):
        pick = np.argmax if name == "ArgMax" else np.argmin
        return [pick(x, given.get("axis", 0), keepdims=bool(given.get("keepdims", 1)))]
    assert name == "TopK", name
    order = np.argsort(-x if given.get("largest", 1) else x, -1, kind="stable")[
        ..., : operands[1][0]
    ]
    unordered = _each(mpmath.isnan)(x).astype(bool).any(-1, keepdims=True)
    return [np.where(unordered, NAN, np.take_along_axis(x, order, -1)), order]


def _run(model, feeds, precision, rounding=lambda array: array):
    opset = model.opset_import[0].version
    with mpmath.workprec(precision):
        values = {t.name: _exact(numpy_helper.to_array(t)) for t in model.graph.initializer}
        values |= {name: rounding(_exact(array)) for name, array in feeds.items()}
        for node in model.graph.node:
            results = _apply(node, opset, [values.get(name) for name in node.input])
            if node.op_type not in _MOVES:
                results = [rounding(np.asarray(result)) for result in results]
            values.update(zip(node.output, map(np.asarray, results), strict=False))
        return [values[output.name] for output in model.graph.output]


def _settled(coarse, fine):
    if mpmath.isnan(coarse) or mpmath.isnan(fine):
        return np.nan
    if coarse != fine and not abs(coarse - fine) <= abs(fine) * 1e-20:
        return np.nan
    if abs(fine) > mpmath.ldexp(1, 1024) or abs(fine) < mpmath.ldexp(1, -1100):
        return float(mpmath.sign(fine)) * (np.inf if abs(fine) > 1 else 0)
    return float(fine)


def truth(model: onnx.ModelProto, feeds, precision=500):
    """Each output in float64. NaN means undefined or unknown, and is not to be judged."""
    runs = [_run(model, feeds, bits) for bits in (precision, precision + 101)]
    with np.errstate(all="ignore"):
        return [
            _each(_settled, 2)(a, b).astype(np.float64) if a.dtype == object else a
            for a, b in zip(*runs, strict=True)
        ]


def rounding_noise(model, feeds, eps, trials=12):
    """How far each output moves when every input and intermediate is off by up to `eps`.

    One trial rounds to the type's digits, with no limit on the exponent: only so can a divisor
    cancel to exactly 0.
    """
    rng = np.random.default_rng(0)
    bits = 1 - round(np.log2(eps))

    def jittered(array):
        if array.dtype != object:
            return array
        return np.asarray(array * _exact(1 + eps * rng.choice([-1, 1], array.shape)), object)

    def rounded(array):
        if array.dtype != object:
            return array
        return np.asarray(_each(lambda x: mpf(x, prec=bits))(array), object)

    exact = truth(model, feeds)
    noise = [np.zeros_like(want) for want in exact]
    for rounding in [jittered] * trials + [rounded]:
        for worst, want, got in zip(noise, exact, _run(model, feeds, 500, rounding), strict=True):
            got = _each(_settled, 2)(got, got).astype(np.float64)
            with np.errstate(all="ignore"):
                moved = np.where(got == want, 0, np.abs(got - want))
            np.maximum(worst, np.where(np.isnan(moved), np.inf, moved), out=worst)
    return noise
