"""What is wrong never passes, and neither does what could not be judged."""

import ml_dtypes
import mpmath
import numpy as np
import pytest
from half.networks import with_weights
from rules.sketch import F32, F64, log, op, parsed, sigmoid, sketch
from verify.handmade import LOG_SIGMOID, model, number

import onnx_stable
from onnx_stable._graph.graph import Graph
from onnx_stable._run.interpreter import RunError
from onnx_stable._truth.referee import Referee
from onnx_stable._truth.true_values import TrueValues


def true_value(subject, **feeds):
    return TrueValues(Referee(Graph(subject)), feeds).values[0]


def test_an_infinity_that_becomes_a_wrong_number_fails():
    clamped = number("tiny", 1e-30) + "p = Sigmoid(x) q = Max(p, tiny) y = Log(q)"
    feeds = {"x": np.full((1, 6), -200, np.float32)}
    result = onnx_stable.verify(model(LOG_SIGMOID), model(clamped), inputs=feeds)
    assert any("true value is -200" in each for each in result.model.failures)


def test_an_increment_that_float64_rounds_away_is_not_taken_for_zero():
    steps = "s = Add(x, d) a = Log(s) b = Log(x) g = Sub(a, b) y = Log(g)"
    x = np.float32([[4e25, 5e26, 6e27, 7e28, 8e29, 9e30]])
    true = true_value(model(number("d", 2.0**-40) + steps), x=x)
    np.testing.assert_allclose(true, np.log(2.0**-40 / x.astype(float)), rtol=1e-6)


INCREASING = {
    "a normal CDF": (lambda x: (1 + op.Erf(x)) * 0.5, 10),
    "its lower tail": (lambda x: (1 + op.Erf(x)) * 0.5, -12),
    "a sigmoid": (sigmoid, 50),
    "a tanh": (op.Tanh, -30),
    "an exponential that underflows": (op.Exp, -900),
    "one that overflows": (op.Exp, 900),
}


@pytest.mark.parametrize(("rising", "start"), INCREASING.values(), ids=INCREASING)
def test_a_range_whose_ends_tie_in_float64_is_not_taken_for_empty(rising, start):
    def is_inside(x, low):
        return op.And(op.LessOrEqual(rising(low), rising(x)), rising(low + 1) > rising(x)).cast(F32)

    low = np.full((1, 6), start, np.float32)
    x, subject = low + np.float32([-1, 0.25, 0.5, 0.75, 1.5, 2]), sketch(is_inside)
    assert true_value(subject, x=x, low=low).tolist() == [[0, 1, 1, 1, 0, 0]]
    assert not onnx_stable.diff(subject, inputs={"x": x, "low": low}).passed


LEVEL = {
    "a sigmoid": (sigmoid, lambda x: 1 / (1 + mpmath.exp(-x)), 50),
    "an erf": (op.Erf, mpmath.erf, 10),
    "a tanh": (op.Tanh, mpmath.tanh, -25),
    "an exponential that underflows": (op.Exp, mpmath.exp, -900),
    "a swallowed addend": (lambda x: 1 + op.Exp(x), lambda x: 1 + mpmath.exp(x), -60),
    "an arctangent": (lambda x: op.Atan(op.Exp(x)), lambda x: mpmath.atan(mpmath.exp(x)), 50),
    "an ELU": (op.Elu, mpmath.expm1, -50),
    "a power": (lambda x: op.Pow(x * x, op.Exp(x)), lambda x: (x * x) ** mpmath.exp(x), -60),
}


@pytest.mark.parametrize(("rising", "exactly", "start"), LEVEL.values(), ids=LEVEL)
def test_a_bin_whose_edges_tie_in_float64_is_not_taken_for_empty(rising, exactly, start):
    subject = sketch(lambda x, y: log(rising(y) - rising(x)))
    x = np.arange(6, dtype=F32)[None] / 8 + start
    with mpmath.workprec(400):
        true = [
            float(mpmath.log(exactly(a + 1) - exactly(a))) for a in map(mpmath.mpf, x[0].tolist())
        ]
    np.testing.assert_allclose(true_value(subject, x=x, y=x + 1)[0], true, rtol=1e-9)
    assert not onnx_stable.diff(subject, inputs={"x": x, "y": x + 1}).passed


@pytest.mark.parametrize("start", range(50, 58))
def test_an_empty_bin_is_doubted_whichever_edge_the_jitter_favours(start):
    subject = sketch(lambda x: (size := log(sigmoid(x + 1) - sigmoid(x))) / size, shape=(1,))
    assert true_value(subject, x=F32([start])).tolist() == [1]


@pytest.mark.parametrize(
    "excess", [lambda e: log(1 + e), lambda e: op.Exp(e) - 1, lambda e: -log(1 - e)]
)
def test_a_rectifier_does_not_hide_what_float64_swallowed(excess):
    subject = sketch(lambda x: op.Relu(excess(op.Exp(x))) * op.Exp(-x), shape=(1,))
    np.testing.assert_allclose(true_value(subject, x=F32([-60])), 1, rtol=1e-9)


@pytest.mark.parametrize("level", [-400, 400])
def test_a_matrix_product_beyond_float64_has_its_logarithm(level):
    subject = sketch(lambda x: log(op.Exp(x) @ op.Exp(x)), shape=(2, 2))
    x = np.full((2, 2), level, F32)
    np.testing.assert_allclose(true_value(subject, x=x), 2 * level + np.log(2), rtol=1e-12)
    assert not onnx_stable.diff(subject, inputs={"x": x}).passed


def test_a_value_still_ties_with_its_own_maximum():
    subject = sketch(lambda x: op.Equal(p := sigmoid(x), p.max()).cast(F32))
    x = np.float32([[1, 3, 3, 2, 0, -1]])
    assert true_value(subject, x=x).tolist() == [[0, 1, 1, 0, 0, 0]]


def test_a_small_tail_is_judged_relatively():
    x = np.float32([[-8e-7, 1, 2, 3, 4, 5]])
    for first, passes in ((5e-6, False), (-8e-7, True)):
        expected = {"y": np.array([[first, 1, 2, 3, 4, 5]])}
        report = onnx_stable.check(model("y = Identity(x)"), inputs={"x": x}, expected=expected)
        assert report.passed is passes


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
def test_a_search_sees_through_quantised_weights(dtype):
    subject = with_weights(
        """g (float[1, 4] x) => (float[1, 4] y) {
        w = DequantizeLinear(q, step) h = MatMul(x, w) y = Exp(h) }""",
        q=np.eye(4).astype(dtype),
        step=np.float32(0.5),
    )
    subject.opset_import[0].version = 21
    assert [each.rule for each in onnx_stable.check(subject, search=True).findings] == [
        "non-finite"
    ]


def test_a_referee_that_fails_gives_no_pass(monkeypatch):
    def fail(*arguments):
        raise RunError("out of its reach")

    monkeypatch.setattr(Referee, "settle", fail)
    subject, feeds = model("y = Tanh(x)"), {"x": np.ones((1, 6), np.float32)}
    (finding,) = onnx_stable.check(subject, inputs=feeds).findings
    assert finding.rule == "not-judged" and "out of its reach" in finding.breaks
    with pytest.raises(onnx_stable.InputError, match="could judge none"):
        onnx_stable.check(subject, search=True)


def test_an_unused_optional_output_is_valid():
    subject = parsed("""g (float[2, 3] x, int64[2] k) => (float y) {
        y, "" = SoftmaxCrossEntropyLoss(x, k) }""")
    feeds = {"x": np.zeros((2, 3), np.float32), "k": np.array([0, 2])}
    assert true_value(subject, **feeds) == pytest.approx(np.log(3))
    assert onnx_stable.check(subject, inputs=feeds).passed


def test_a_row_of_zeros_normalises_to_zeros():
    subject = parsed("g (float[2, 2] x) => (float[2, 2] y) { y = LpNormalization(x) }")
    got = true_value(subject, x=np.float32([[0, 0], [3, 4]]))
    np.testing.assert_allclose(got, [[0, 0], [0.6, 0.8]])


def test_a_scattered_mean_is_no_minimum():
    text = """g (float[2] x, int64[2] i, float[2] u) => (float[2] y) {
        y = ScatterElements<reduction = "mean">(x, i, u) }"""
    feeds = {"x": np.float32([3, 7]), "i": np.array([0, 0]), "u": np.float32([1, 5])}
    np.testing.assert_allclose(true_value(parsed(text, opset=29), **feeds), [3, 7])


def test_a_verdict_shows_no_name_that_a_rule_made_up():
    (site,) = onnx_stable.rewrite(model(LOG_SIGMOID), verify=True).verification.sites
    assert "x" in site.after and "y/" not in site.after


def test_a_policy_that_subtracts_its_mask_verifies():
    body = (
        number("one", 1.0)
        + number("big", 1e8)
        + """off = Sub(one, m) a = Mul(x, m)
        b = Mul(off, big) s = Sub(a, b) p = Softmax(s) y = Log(p)"""
    )
    subject = model(body, "float[N, 6] x, float[N, 6] m")
    assert onnx_stable.rewrite(subject, verify=True).verification.passed


@pytest.mark.parametrize("mask", [-1e9, -1e4])
@pytest.mark.parametrize(("masked", "passes"), [(5, True), (6, False)])
def test_a_mask_that_is_an_input_excuses_no_padded_row(mask, masked, passes):
    """The row's true shares are softmax(x), whatever is added to all of it."""
    steps = "bias = Constant<value = float[6] {0.3, -1.1, 0.7, 1.9, -0.2, 0.6}>()"
    subject = model(steps + " s = Add(x, bias) y = Softmax(s)")
    x = np.float32([[mask] * masked + [0] * (6 - masked)])
    assert onnx_stable.check(subject, inputs={"x": x}).passed is passes


@pytest.mark.filterwarnings("error")
def test_a_float64_scalar_is_judged_without_a_warning():
    subject = sketch(lambda x: log(sigmoid(x)), F64, shape=())
    assert not onnx_stable.check(subject, inputs={"x": np.array(-800.3)}).passed
    assert onnx_stable.rewrite(subject, verify=True).verification.passed
