"""The judge against references that share nothing with it: mpmath, and onnxruntime in float64."""

import math

import mpmath
import numpy as np
import onnx
import onnxruntime
import pytest
from verify.handmade import LAST, LOG_SIGMOID, LOG_SOFTMAX, ONE, model

from onnx_stable._graph.graph import Graph
from onnx_stable._truth.balls import BALLS
from onnx_stable._truth.probes import Probes


def truth(body, opset=18, **feeds):
    feeds = {name: np.array(value, np.float32) for name, value in feeds.items()}
    inputs = ", ".join(f"float[] {name}" for name in feeds)
    with np.errstate(all="ignore"):
        return Probes(Graph(model(body, inputs, "float[] y", opset))).truth(feeds)


def test_log_sigmoid_over_the_whole_range():
    xs = np.array([-3e38, -1e10, -745, -20, -1e-40, 0, 1, 17, 80], np.float32)
    with mpmath.workprec(400):
        expected = [float(-mpmath.log1p(mpmath.exp(-mpmath.mpf(float(x))))) for x in xs]
    np.testing.assert_allclose(truth(LOG_SIGMOID, x=xs).values, expected, rtol=1e-9)


def test_precision_is_raised_until_a_cancellation_settles():
    found = truth(ONE + "p = Sigmoid(x) q = Sub(one, p) y = Log(q)", x=[100, 2000])
    np.testing.assert_allclose(found.values, [-100, -2000], rtol=1e-9)


def test_a_point_that_every_precision_gets_wrong_alike_is_not_settled():
    found = truth(ONE + "e = Exp(x) s = Add(e, one) l = Log(s) y = Log(l)", x=[-1e6, -30])
    assert found.unsettled.tolist() == [True, False]
    assert found.values[1] == pytest.approx(-30)


def test_an_open_comparison_unsettles_only_what_depends_on_it():
    body = ONE + "p = Sigmoid(x) c = Less(p, one) y = Where(c, x, one)"
    found = truth(body, x=[1e6, 2])
    assert found.unsettled.tolist() == [True, False]


@pytest.mark.parametrize(
    "tests",
    [
        "a = LessOrEqual(p, q) b = Greater(r, q) c = And(a, b)",
        "a = Less(p, q) b = Greater(r, q) d = Greater(r, p) e = And(a, b) c = And(e, d)",
        "a = Greater(q, p) b = Less(q, r) d = Less(p, r) e = And(a, b) c = And(e, d)",
    ],
)
def test_open_comparisons_that_point_both_ways_are_not_settled_as_false(tests):
    body = f"p = Sigmoid(u) q = Sigmoid(v) r = Sigmoid(w) {tests} y = Cast<to = 1>(c)"
    found = truth(body, u=[1, 500, 1e6], v=[2, 501, 2e6], w=[3, 502, 3e6])
    assert found.unsettled.tolist() == [False, False, True]
    assert found.values[:2].tolist() == [1, 1]


def test_infinities_and_the_two_kinds_of_nan():
    rows = [[0, -np.inf], [-np.inf, -np.inf], [np.nan, 1], [1e8, 1e8]]
    found = truth(LOG_SOFTMAX, x=rows)
    np.testing.assert_equal(found.values[:3], [[0, -np.inf], [np.nan] * 2, [np.nan] * 2])
    np.testing.assert_allclose(found.values[3], -math.log(2))
    assert found.nan_input.all(axis=1).tolist() == [False, False, True, False]
    assert not found.unsettled.any()


def test_a_wide_row_of_repeated_values():
    row = np.resize([1000.0, 999.0, -np.inf], 60_000)
    found = truth(LAST + "e = Exp(x) s = ReduceSum(e, last) y = Log(s)", x=row)
    assert found.values[0] == pytest.approx(1000 + math.log(20_000 * (1 + math.exp(-1))), rel=1e-14)


X, G = 0.25, -3.0
LEFT_BY_TF2ONNX = {
    "y = Log1p(x)": math.log1p(X),
    "y = Expm1(x)": math.expm1(X),
    "y = Erfc(x)": math.erfc(X),
    "y = SigmoidGrad(x, g)": G * X * (1 - X),
    "y = SoftplusGrad(g, x)": G / (1 + math.exp(-X)),
    "y = TanhGrad(x, g)": G * (1 - X**2),
    "y = ReciprocalGrad(x, g)": -G * X**2,
    "y = SqrtGrad(x, g)": G / (2 * X),
    "y = RsqrtGrad(x, g)": -G * X**3 / 2,
}


def test_the_nodes_that_tf2onnx_leaves():
    for body, expected in LEFT_BY_TF2ONNX.items():
        assert truth(body, x=X, g=G).values == pytest.approx(expected, rel=1e-14)


def integers(name, *values):
    listed = ", ".join(map(str, values))
    return f"{name} = Constant<value = int64[{len(values)}] {{{listed}}}>() "


UNARY = """Neg Abs Exp Log Sqrt Reciprocal Sigmoid Softplus Tanh Sinh Cosh Asinh Acosh Atanh Sin
Cos Tan Asin Acos Atan Erf Sign Floor Ceil Round Relu Softsign Mish Elu Selu LeakyRelu HardSigmoid
Softmax LogSoftmax GlobalAveragePool GlobalMaxPool LpNormalization HardSwish Celu Gelu
ThresholdedRelu"""
REDUCTIONS = "Sum Mean Prod SumSquare L1 L2 LogSum LogSumExp Max Min"
MATRICES = integers("s", -1, 4) + "a = Reshape(x, s) b = Reshape(z, s) "
BODIES = [
    *(f"y = {op}(x)" for op in UNARY.split()),
    *(f"y = {op}(x, z)" for op in ("Add", "Sub", "Mul", "Div", "Pow", "PRelu")),
    *(f"y = {op}(x, z, x)" for op in ("Sum", "Mean", "Max", "Min")),
    *(f"{integers('a', 0, -1)} y = Reduce{op}<keepdims = 0>(x, a)" for op in REDUCTIONS.split()),
    *(
        f"r = Round(x) s = Round(z) c = {op}(r, s) y = Where(c, x, z)"
        for op in ("Less", "LessOrEqual", "Equal", "GreaterOrEqual", "Greater")
    ),
    *(f"l = Log(x) c = {op}(l) y = CastLike(c, x)" for op in ("IsNaN", "IsInf")),
    *(
        f"r = Round(x) i = {op}<axis = 2, select_last_index = {last}>(r) y = Cast<to = 1>(i)"
        for op in ("ArgMax", "ArgMin")
        for last in (0, 1)
    ),
    "i = Cast<to = 7>(x) y = Cast<to = 1>(i)",
    ONE + "y = Clip(x, , one)",
    "y = ReduceSum<noop_with_empty_axes = 1>(x)",
    "y = Softmax<axis = 1>(x)",
    integers("n", -3) + "y = Pow(x, n)",
    integers("k", 2) + "y, i = TopK<axis = 1>(x, k)",
    integers("k", 2) + "r = Round(x) v, i = TopK<largest = 0>(r, k) y = Cast<to = 1>(i)",
    "a = Constant<value = int64 {1}>() y = CumSum<exclusive = 1, reverse = 1>(x, a)",
    "a = Constant<value = int64 {-1}>() y = CumSum(x, a)",
    "a = Constant<value = int64 {1}>() y = CumProd<exclusive = 1, reverse = 1>(x, a)",
    "t = Transpose<perm = [0, 2, 1]>(z) y = MatMul(x, t)",
    "t = Transpose<perm = [0, 2, 1]>(z) m = MatMul(x, t) y = Det(m)",
    integers("a", 0, 1) + "v = ReduceSum<keepdims = 0>(z, a) y = MatMul(x, v)",
    integers("a", 0, 2) + "v = ReduceSum<keepdims = 0>(z, a) y = MatMul(v, x)",
    MATRICES + ONE + "y = Gemm<transB = 1, alpha = 2.0, beta = 0.5>(a, b, one)",
    'y = Einsum<equation = "...ij,...kj->...ki">(x, z)',
    MATRICES + 'y = Einsum<equation = "ji,jk">(a, b)',
    integers("a", 0, 1) + "w = ReduceSum<keepdims = 0>(z, a) y = LayerNormalization(x, w, w)",
    integers("a", 0, 1) + "w = ReduceSum<keepdims = 0>(z, a) y = RMSNormalization(x, w)",
    integers("p", 0, 1, 0, 0, 0, 2) + "y = Pad(x, p)",
    "y = Trilu(x)",
    "y = Concat<axis = 1>(x, z)",
    "a, y = Split<axis = 2, num_outputs = 2>(x)",
    "i = Constant<value = int64[2, 1] {1, 1}>() " + 'y = ScatterND<reduction = "add">(x, i, z)',
    """n = Constant<value = int64 {3}>() last, y = Loop(n, , x) <body = g (int64 i, bool c,
       float[] v) => (bool d, float[] w, float[] o)
       { d = Identity(c) w = Mul(v, z) o = Neg(w) }>""",
    """first = Constant<value = int64 {0}>() h = Gather(z, first)
       last, y = Scan(h, x) <num_scan_inputs = 1, scan_input_directions = [1],
       scan_output_axes = [1], body = g (float[] s, float[] v) => (float[] t, float[] o)
       { t = Add(s, v) o = Exp(t) }>""",
]


@pytest.mark.parametrize("body", BODIES)
def test_an_operator_means_what_it_means_to_onnxruntime(body):
    random = np.random.default_rng(1)
    feeds = {name: random.normal(0.5, 1.2, (2, 3, 4)).astype(np.float32) for name in "xz"}
    subject = model(body, "float[2, 3, 4] x, float[2, 3, 4] z", "float[] y", opset=26)
    subject.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="y"))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    (expected,) = onnxruntime.InferenceSession(subject.SerializeToString(), options).run(
        None, feeds
    )
    found = truth(body, opset=26, **feeds)
    assert found.values.shape == expected.shape
    assert not found.unsettled.any()
    np.testing.assert_allclose(found.values, expected, rtol=2e-5, atol=2e-6)


def test_every_operator_of_the_judge_is_compared():
    bodies = [*BODIES, *LEFT_BY_TF2ONNX]
    assert BALLS.keys() <= {node.op_type for body in bodies for node in model(body).graph.node}


def test_softmax_flattens_before_opset_13():
    found = truth("y = Softmax(x)", opset=11, x=np.zeros((2, 3, 4)))
    np.testing.assert_allclose(found.values, 1 / 12)
