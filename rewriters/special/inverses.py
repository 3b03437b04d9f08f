"""Inverse functions that are written with logarithms, and those whose domain has an edge."""

from __future__ import annotations

import math

from onnx_stable._analysis.idioms import as_quadrants
from onnx_stable._build.builder import builder_of, clip, log, maximum, minimum, where
from onnx_stable._build.forms.elementwise import log1p
from onnx_stable._build.fused import labelled
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.formats import format_of
from onnx_stable._graph.operators import CONTRACTIONS, EXPONENTIAL, SUMS
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.reading import follows_exponential, read
from onnx_stable.rewriters.algebra.sites import log_fix
from onnx_stable.rewriters.algebra.terms import growth_of_tanh
from onnx_stable.rewriters.patterns import Call, Match, Variable, X, replaces, replaces_log_of
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds, one_of
from onnx_stable.rewriters.special.lengths import is_cosine
from onnx_stable.rewriters.spellings import multiple


def _odd(x: Value, of_size: Value) -> Value:
    return where(x < 0, -of_size, of_size)


def _far_out(x: Value, sign: int) -> Value:
    """log(x + sqrt(x^2 + sign)) for x >= 1, with no square of x."""
    inverse = 1 / maximum(x, 1)
    return log(x) + (log(0.5 + (0.25 + inverse**2 * (sign / 4)) ** 0.5) + math.log(2))


def _asinh_of_size(x: Value) -> Value:
    a = minimum(abs(x), 1)
    near = log1p(a + a**2 / (1 + (1 + a**2) ** 0.5))
    return where(abs(x) < 1, near, _far_out(abs(x), 1))


@Rule(
    "asinh-by-hand",
    "log(x + sqrt(x^2 + 1)) -> from abs(x), with log1p near 0",
    "it cancels for negative x, to -inf below -2900, and is inf from x = 1.8e19",
    fixes=Example("Log(x + Sqrt(x * x + 1))", x=[-1e25, -5000, -1e-8, 0, 0.5, 3, math.inf]),
    leaves="Log(1 + Abs(x) + Sqrt(x * x + 1))",
    finders=(replaces_log_of((X**2 + 1) ** 0.5 + Call("Abs", X))(_asinh_of_size),),
)
@replaces_log_of((X**2 + 1) ** 0.5 + X)
def asinh(x: Value) -> Value:
    return labelled("Asinh", _odd(x, _asinh_of_size(x)), x)


def _acosh(x: Value, excess: Value) -> Value:
    near = log1p(excess + excess**0.5 * (excess + 2) ** 0.5)
    return labelled("Acosh", where(x < 2, near, _far_out(x, -1)), x)


@replaces_log_of(
    1 + X + (X * (X + 2)) ** 0.5 | 1 + X + (X**2 + 2 * X) ** 0.5 | 1 + X + ((1 + X) ** 2 - 1) ** 0.5
)
def _acosh_past_one(x: Value) -> Value:
    """As in a hyperbolic distance."""
    return _acosh(x + 1, x)


@Rule(
    "acosh-by-hand",
    "log(x + sqrt(x^2 - 1)) -> from x - 1, with log1p near 1",
    "float32 misses 1e-5 below x = 1.001, and is inf from x = 1.8e19",
    fixes=Example("Log(x + Sqrt(x * x - 1))", x=[1, 1.000002, 1.5, 3, 1e25, math.inf]),
    leaves="Log(2 * x + Sqrt(x * x - 1))",
    finders=(_acosh_past_one,),
)
@replaces_log_of(
    (X**2 - 1) ** 0.5 + X | ((X - 1) * (X + 1)) ** 0.5 + X | (X - 1) ** 0.5 * (X + 1) ** 0.5 + X
)
def acosh(x: Value) -> Value:
    shifted = (1 + X).match(x)
    has_one = shifted is not None and shifted.scale == 1
    return _acosh(x, shifted.bound[X].planned(x.dtype) if shifted and has_one else x - 1)


@Rule(
    "atanh-by-hand",
    "log((1 + x) / (1 - x)) -> log1p(2 abs(x) / (1 - abs(x))), with the sign of x",
    "float32 misses 1e-5 below abs(x) = 0.003 and gives 0 below 3e-8",
    fixes=Example("Log((1 + x) / (1 - x))", x=[-1e-20, 1e-5, 0.5, -0.99]),
    leaves="Log((2 + x) / (1 - x))",
    default=False,
    stays_finite=True,
)
@replaces_log_of((1 + X) / (1 - X))
def twice_atanh(x: Value) -> Value:
    return _odd(x, log1p(abs(x) * 2 / (1 - abs(x))))


@finds("Atanh", if_model_has=EXPONENTIAL)
def _atanh_of_exponentials(root: Value) -> Fix | None:
    """Of a tanh by hand, or of 2 sigmoid(x) - 1."""
    growth = growth_of_tanh(read(root.inputs[0]))
    return log_fix(root, growth) if growth else None


@Rule(
    "atanh-of-tanh",
    "atanh(tanh(x)), as when a squashed policy scores its own sample, also by hand -> x",
    "float32 misses 1e-5 from abs(x) = 3.5, and is inf or NaN from about 8",
    fixes=Example("Atanh(Tanh(x))", x=[-20, 0.5, 6]),
    leaves="Atanh(0.999 * Tanh(x))",
    finders=(_atanh_of_exponentials,),
)
@replaces(Call("Atanh", Call("Tanh", X)))
def atanh_of_tanh(x: Value) -> Value:
    return x


def _logit(p: Value) -> Value:
    near = log1p((p * 2 - 1) / (1 - p))
    return labelled("Logit", where(abs(p - 0.5) < 0.25, near, log(p) - log1p(-p)), p)


def _is_plain(found: Match) -> bool:
    """The exp/log rules do better by a sigmoid."""
    return not follows_exponential(found.bound[X].core)


_LOGS_APART = Call("Log", X) - Call("Log", 1 - X) | Call("Log", X) - Call("Log1p", -X)

logit = Rule(
    "logit-near-half",
    "log(p / (1 - p)) -> log1p((2p - 1) / (1 - p)) near p = 1/2",
    "float32 misses 1e-5 within 0.003 of p = 1/2",
    fixes=Example("Log(p / (1 - p))", p=[1e-40, 0.1, 0.499997, 0.9999]),
    leaves="Log(p / (1 + p))",
    finders=(
        replaces_log_of(X / (1 - X))(_logit),
        replaces_log_of((1 - X) / X | 1 / X - 1)(lambda p: -_logit(p)),
        replaces(_LOGS_APART, when=_is_plain)(_logit),
    ),
    default=False,
    stays_finite=True,
)


@Rule(
    "atan2-axes",
    "atan(y / x), with pi added or taken by quadrant -> as atan2 is defined where y is 0",
    "-pi for +pi on the negative axis, as for a real number's phase, and NaN at the origin",
    fixes=Example(
        "Where(x < 0, Where(y > 0, Atan(y / x) + 3.1415927, Atan(y / x) - 3.1415927), Atan(y / x))",
        means="Atan(y / x) + Where(x < 0, Where(y < 0, -3.1415927, 3.1415927), 0)",
        x=[-1, -1, 2],
        y=[0, -1, 1],
    ),
    leaves="Where(x < 0, Atan(y / x) + 3.1415927, Atan(y / x))",
)
@finds("Where", if_model_has=["Atan"])
def atan2(root: Value) -> Fix | None:
    if not (found := as_quadrants(root)):
        return None
    builder, (y, x), (is_left, turned, angle) = builder_of(root), found, root.inputs

    def build() -> Value:
        def is_negative(value: Value) -> Value:
            return value + 1 / value < 0  # so is -0.0

        flat = where(abs(x) + abs(y) > 0, angle, y + abs(x))
        half_turn = where(is_negative(y), builder.constant(-math.pi, root.dtype), math.pi)
        upright = where(is_negative(x), flat + half_turn, flat)
        return labelled("Atan2", upright, y, x)

    return Fix(build, one_of(is_left, turned, angle, *turned.inputs, angle.inputs[0]))


_COSINE = Variable(is_cosine)
_RADICAND = 1 - _COSINE**2 | 1 - _COSINE | 1 + _COSINE


@Rule(
    "cosine-overshoot",
    "acos(c), asin(c), sqrt(1 - c^2), sqrt(2 - 2c) for a cosine c -> with its rounding clipped",
    "NaN for parallel vectors, whose cosine rounds to 1.0000001",
    fixes=Example(
        "Acos(ReduceSum(x * y) / (ReduceL2(x) * ReduceL2(y)))",
        means="0 * ReduceSum(x * y)",
        x=[1, 1],
        y=[1, 1],
    ),
    leaves="Sqrt(1 - ReduceSum(x * y))",
)
@finds("Acos", "Asin", "Sqrt", if_model_has=[*SUMS, *CONTRACTIONS])
def cosine_overshoot(root: Value) -> Fix | None:
    x, form = root.inputs[0], format_of(root.dtype)
    if form is None or not is_float(x):
        return None
    # A value that is farther out was no cosine after all, and stays NaN.
    builder, slack = builder_of(root), min(256 * form.roundoff, 0.02)
    if root.op != "Sqrt":
        if not is_cosine(multiple(x).core):
            return None
        return Fix(lambda: builder.repeat(root, [where(abs(x) < 1 + slack, clip(x, -1, 1), x)]))
    if not (found := _RADICAND.match(x)):
        return None
    least = -slack * abs(found.scale)
    return Fix(lambda: where(x > least, maximum(x, 0), x) ** 0.5, one_of(*found.inside))


RULES = (asinh, acosh, twice_atanh, atanh_of_tanh, logit, atan2, cosine_overshoot)
