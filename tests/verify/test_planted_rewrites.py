"""Wrong rewrites have to fail, each for its own reason, and a right one has to pass."""

import numpy as np
import pytest
from verify.handmade import (
    LAST,
    LOG_SIGMOID,
    LOG_SIGMOID_FIXED,
    LOG_SOFTMAX,
    LOG_SOFTMAX_FIXED,
    ONE,
    model,
    number,
)

import onnx_stable

BROKE, CLAMPED, UNMENDED = "was right is now wrong", "finite but wrong", "mends none"

COLUMN = {"outputs": "float[N, 1] y"}
HALF = {"inputs": "float16[N, 6] x", "outputs": "float16[N, 6] y"}
DOUBLE = {"inputs": "double[N, 6] x", "outputs": "double[N, 6] y"}
GRADIENT = {"inputs": "float[N, 6] x, float[N, 6] g"}
MATRICES = {"inputs": "float[3, 4] a, float[4, 5] b", "outputs": "float[3, 5] y"}

SOFTPLUS = ONE + "e = Exp(x) s = Add(e, one) y = Log(s)"
LOG_SUM_EXP = LAST + "e = Exp(x) s = ReduceSum(e, last) y = Log(s)"
SHIFTED_SUM = "d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) l = Log(s) "
FINITE_MAXIMUM = (
    LAST
    + number("low", -3.4028234663852886e38)
    + number("high", 3.4028234663852886e38)
    + "top = ReduceMax(x, last) m = Clip(top, low, high) "
)
EPSILON = number("eps", 1e-8) + "p = Softmax<axis = -1>(x) q = Add(p, eps) y = Log(q)"
RMS = "q = Mul(v, v) m = ReduceMean(q, last) a = Add(m, eps) r = Sqrt(a) w = Div(v, r) "
RMS_HALF = LAST + number("eps", 2**-10, "float16") + "v = Identity(x) " + RMS + "y = Identity(w)"
RMS_WIDE = LAST + "v = Cast<to = 1>(x) " + RMS + "y = Cast<to = 10>(w)"
SIGMOID_BACKWARD = ONE + "p = Sigmoid(x) d = Div(g, p) q = Sub(one, p) s = Mul(p, q) y = Mul(d, s)"
LOG_MATMUL_EXP = "ea = Exp(a) eb = Exp(b) p = MatMul(ea, eb) y = Log(p)"
SIGMOID_OF_MINUS = "s = Softplus(x) n = Neg(s) q = Exp(n) "

WRONG = {
    "lost sign": (LOG_SIGMOID, "n = Neg(x) y = Softplus(n)", BROKE, {}),
    "wrong axis": (LOG_SOFTMAX, "y = LogSoftmax<axis = 0>(x)", BROKE, {}),
    "clamped probability": (
        LOG_SOFTMAX,
        number("tiny", 1e-37) + "p = Softmax<axis = -1>(x) c = Max(p, tiny) y = Log(c)",
        f"{BROKE}|{CLAMPED}",
        {},
    ),
    "clamp that starts only beyond the overflow": (
        SOFTPLUS,
        number("top", 1000.0)
        + "c = Min(x, top) i = IsInf(x) u = IsNaN(x) k = Or(i, u) v = Where(k, x, c) "
        + "y = Softplus(v)",
        CLAMPED,
        {},
    ),
    "dropped epsilon": (EPSILON, LOG_SOFTMAX_FIXED, BROKE, {}),
    "still overflowing": (
        SOFTPLUS,
        ONE + "n = Neg(x) e = Exp(n) r = Reciprocal(e) s = Add(one, r) y = Log(s)",
        UNMENDED,
        {},
    ),
    "cosmetic edit behind the overflow": (
        LOG_SIGMOID,
        ONE + "p = Sigmoid(x) q = Mul(p, one) y = Log(q)",
        UNMENDED,
        {},
    ),
    "shift never added back": (
        LOG_SUM_EXP,
        FINITE_MAXIMUM + SHIFTED_SUM + "y = Identity(l)",
        BROKE,
        COLUMN,
    ),
    "plain shift, which is NaN on a masked row": (
        LOG_SUM_EXP,
        LAST + "m = ReduceMax(x, last) " + SHIFTED_SUM + "y = Add(l, m)",
        BROKE,
        COLUMN,
    ),
    "x - logsumexp, which loses large ties": (
        LOG_SOFTMAX,
        FINITE_MAXIMUM + SHIFTED_SUM + "t = Add(l, m) y = Sub(x, t)",
        BROKE,
        {},
    ),
    "the Sigmoid operator, which loses the tail": (
        ONE + "n = Neg(x) e = Exp(n) s = Add(one, e) y = Div(one, s)",
        "y = Sigmoid(x)",
        BROKE,
        {},
    ),
    "a constant near 1 taken for 1": (
        number("one", 1.0001) + "e = Exp(x) s = Add(e, one) y = Log(s)",
        "y = Softplus(x)",
        BROKE,
        {},
    ),
    "NaN swallowed": (
        LOG_SIGMOID,
        ONE + "u = IsNaN(x) v = Where(u, one, x) n = Neg(v) s = Softplus(n) y = Neg(s)",
        "NaN input",
        {},
    ),
    "row and column shift, which loses opposed maxima": (
        LOG_MATMUL_EXP,
        LAST
        + "first = Constant<value = int64[1] {0}>() ma = ReduceMax(a, last) "
        + "mb = ReduceMax(b, first) da = Sub(a, ma) db = Sub(b, mb) ea = Exp(da) eb = Exp(db) "
        + "p2 = MatMul(ea, eb) l = Log(p2) m = Add(ma, mb) y = Add(l, m)",
        BROKE,
        MATRICES,
    ),
    "float64 computed in float32": (
        LOG_SIGMOID,
        "v = Cast<to = 1>(x) n = Neg(v) s = Softplus(n) l = Neg(s) y = Cast<to = 11>(l)",
        BROKE,
        DOUBLE,
    ),
    "gradient that drops the upstream sign": (
        SIGMOID_BACKWARD,
        SIGMOID_OF_MINUS + "a = Abs(g) y = Mul(a, q)",
        BROKE,
        GRADIENT,
    ),
    "float16 square cast up too late": (
        RMS_HALF,
        LAST
        + number("eps", 2**-10)
        + "q = Mul(x, x) wide = Cast<to = 1>(q) mean = ReduceMean(wide, last) sum = Add(mean, eps) "
        + "root = Sqrt(sum) narrow = Cast<to = 10>(root) y = Div(x, narrow)",
        UNMENDED,
        HALF,
    ),
    "float16 region without its epsilon": (RMS_HALF, number("eps", 0.0) + RMS_WIDE, BROKE, HALF),
    "wrong shape": (
        LOG_SUM_EXP,
        LAST + "y = ReduceLogSumExp<keepdims = 0>(x, last)",
        "gives float32",
        COLUMN,
    ),
}

RIGHT = {
    "log-sigmoid": (LOG_SIGMOID, LOG_SIGMOID_FIXED, {}),
    "log-softmax": (LOG_SOFTMAX, LOG_SOFTMAX_FIXED, {}),
    "log-softmax in float16": (LOG_SOFTMAX, LOG_SOFTMAX_FIXED, HALF),
    "log-sum-exp in float64": (
        LOG_SUM_EXP,
        LAST
        + number("low", -1.7976931348623157e308, "double")
        + number("high", 1.7976931348623157e308, "double")
        + "top = ReduceMax(x, last) m = Clip(top, low, high) "
        + SHIFTED_SUM
        + "y = Add(l, m)",
        {**DOUBLE, "outputs": "double[N, 1] y"},
    ),
    "softplus": (SOFTPLUS, "y = Softplus(x)", {}),
    "log-sum-exp": (LOG_SUM_EXP, FINITE_MAXIMUM + SHIFTED_SUM + "y = Add(l, m)", COLUMN),
    "gradient": (SIGMOID_BACKWARD, SIGMOID_OF_MINUS + "y = Mul(g, q)", GRADIENT),
    "float16 region": (RMS_HALF, number("eps", 2**-10) + RMS_WIDE, HALF),
    "a name that changes its meaning": (
        LOG_SOFTMAX,
        "p = LogSoftmax<axis = -1>(x) y = Identity(p)",
        {},
    ),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_rewrite_fails(case):
    before, after, reasons, types = WRONG[case]
    result = onnx_stable.verify(model(before, **types), model(after, **types))
    assert not result.passed
    failed = [site.judgement.reason for site in result.sites if site.verdict == "failed"]
    assert any(reason in text for text in failed for reason in reasons.split("|")), failed


@pytest.mark.parametrize("case", RIGHT)
@pytest.mark.slow
def test_a_right_rewrite_passes(case):
    before, after, types = RIGHT[case]
    result = onnx_stable.verify(model(before, **types), model(after, **types))
    assert result.passed, result
    assert result.sites[-1].judgement.breaks_at is not None
    assert result.sites[-1].judgement.after.non_finite == 0


def test_an_overridable_constant_is_not_taken_at_its_default():
    types = {"inputs": "float[N, 6] x, float one", "one": np.array(1, np.float32)}
    before = model("e = Exp(x) s = Add(e, one) y = Log(s)", **types)
    assert not onnx_stable.verify(before, model("y = Softplus(x)", **types))


def test_a_nan_that_came_in_only_through_a_shift_may_go():
    shifted = "d = Sub(x, g) e = Exp(d) l = Log(e) y = Add(l, g)"
    assert onnx_stable.verify(model(shifted, **GRADIENT), model("y = Identity(x)", **GRADIENT))


def test_the_reported_failure_can_be_reproduced():
    result = onnx_stable.verify(model(LOG_SIGMOID), model("n = Neg(x) y = Softplus(n)"))
    point = result.sites[0].judgement.failure
    ((x,),) = point.inputs.values()
    assert point.true == pytest.approx(-np.log1p(np.exp(-x)), rel=1e-12)
    assert point.after == pytest.approx(-point.true, rel=1e-5)
