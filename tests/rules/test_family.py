"""The exp/log family: each form fails as written, and is right once rewritten by the rule named."""

import numpy as np
import pytest
from harness import (
    assert_all_right,
    assert_fixed,
    every_exponent,
    extreme_rows,
    rewritten,
    run_original,
    runs_of,
    skip_if_held_to_float32,
)
from sketch import (
    F16,
    F32,
    F64,
    Graph,
    exp,
    log,
    normalised,
    op,
    op_types,
    parsed,
    sigmoid,
    sketch,
    softmax,
    tanh,
)
from truth import truth

import onnx_stable

MASK = np.array([1.0, 0, 1, 1, 0, 1])
SIGNED = np.array([1.0, -0.5, 2, -0.25, 0, 3])
VALUES = np.random.default_rng(1).normal(size=(6, 3))
TRANSITIONS = np.exp(np.random.default_rng(2).normal(size=(6, 40)))


def as_jax_broadcasts(total):
    """Reshape and Expand, with shapes put together at run time."""
    rows = op.Shape(total)
    return op.Expand(op.Reshape(total, op.Concat(rows, [1], axis=0)), op.Concat(rows, [6], axis=0))


def entropy(p):
    return -(p * log(p)).sum()


FORMS = {
    "softplus": [
        lambda x: log(1 + exp(x)),
        lambda x: log(exp(x * 5) + 1) / 5,
        lambda x: log(op.Sum(exp(-x), 1)),
        lambda x: log(1 + exp(x).sum()),
    ],
    "log-sigmoid": [
        lambda x: -log(1 + exp(-x)),
        lambda x: log(1 / (1 + exp(-x))),
        lambda x: log(exp(x) / (1 + exp(x))),
        lambda x: x - log(1 + exp(x)),
        lambda x: log(0.5 * (1 + tanh(x / 4))),
        lambda x: log(0.5 * tanh(x / 4) + 0.5),
        lambda x, y: log(exp(x) / (exp(x) + exp(y))),
    ],
    "sigmoid-by-hand": [
        lambda x: exp(x) / (1 + exp(x)),
        lambda x: exp(-x) * op.Reciprocal(exp(-x) + 1),
        lambda x: x * exp(x) / (1 + exp(x)),
        lambda x: exp(x) / (1 + exp(x)) ** 2,
        lambda x, y: exp(x) / (exp(x) + exp(y)),
    ],
    "tanh-by-hand": [
        lambda x: (exp(x) - exp(-x)) / (exp(x) + exp(-x)),
        lambda x: (exp(2 * x) - 1) / (exp(2 * x) + 1),
        lambda x: (1 - exp(x * -2)) / (1 + exp(x * -2)),
        lambda x: op.Sinh(x.cast(F32)) / op.Cosh(x.cast(F32)),
    ],
    "softmax-by-hand": [
        lambda x: normalised(exp(x)),
        lambda x: normalised(exp(x), 0),
        lambda x: normalised(exp(x), None),
        lambda x: normalised(exp(x) * MASK),
        lambda x: normalised(op.Where(MASK > 0, exp(x), 0)),
        lambda x: normalised(op.Trilu(exp(x))),
        lambda x: normalised(sigmoid(x)),
        lambda x: normalised(exp(x) * (x.graph.tensor(MASK) > 0).cast(x.graph.dtype)),
        lambda x: normalised(softmax(x) * np.eye(6)[2]),
        lambda x: exp(x) * exp(x).sum() ** -1,
        lambda x: exp(x) / as_jax_broadcasts(exp(x).sum(keep=False)),
        lambda x: exp(x - x.max(None)) / exp(x - x.max(None)).sum(),
        lambda x: exp(x) @ VALUES / exp(x).sum(),
        lambda x: (exp(x) * MASK) @ VALUES / (exp(x) * MASK).sum(),
    ],
    "log-softmax": [
        lambda x: log(normalised(exp(x))),
        lambda x: log(normalised(exp(x - x.max()))),
        lambda x: x - log(exp(x).sum()),
        lambda x: x - log(exp(x).sum(keep=False)).unsqueeze(1),
        lambda x: log(exp(x).sum()) - op.Gather(x, [1], axis=1),
        lambda x: -log(exp(x).sum()) + x,
        lambda x: x - exp(x).reduce("ReduceLogSum"),
        lambda x: log((exp(x) * MASK).sum()) - log(exp(x).sum()),
    ],
    "log-sum-exp": [
        lambda x: log(exp(x).sum(keep=False)),
        lambda x: log(exp(x).sum(None, keep=False)),
        lambda x: log(exp(x).mean(0)),
        lambda x: log(exp(x).sum() / 6),
        lambda x: log((2**x).sum()),
        lambda x: log((exp(x) * MASK).sum()),
        lambda x: log(op.Abs((exp(x) * SIGNED).sum())),
        lambda x: log((exp(x) * SIGNED).sum() ** 2) * 0.5 + log(exp(x).sum()),
        lambda x: exp(x).reduce("ReduceLogSum"),
        lambda x: log((softmax(x) * np.eye(6)[2]).sum()),
        lambda x, y: log((exp(x).unsqueeze(2) * exp(y).T.unsqueeze(0)).sum(1, keep=False)),
        lambda x, y: log((softmax(x) * exp(y)).sum()),
    ],
    "log-add-exp": [
        lambda x, y: log(exp(x) + exp(y)),
        lambda x, y: log(exp(x) + exp(y) + exp(x * 0.5) + 2),
        lambda x, y: log(0.3 * softmax(x) + 0.7 * softmax(y)),
        lambda x, y: log(exp(x) + op.Abs(y)),
        lambda x: log(exp(x) + 1e-8),
    ],
    "log-cumsum-exp": [
        lambda x: log(op.CumSum(exp(x), np.int64(1))),
        lambda x: log(op.CumSum(exp(x), np.int64(0), reverse=1)),
        lambda x: log(op.CumSum(exp(x), np.int64(-1), exclusive=1)),
        lambda x: log(op.CumSum(exp(x) * MASK, np.int64(1), exclusive=1, reverse=1)),
        lambda x: log(op.CumSum(exp(x - x.max()), np.int64(1))) + x.max(),
    ],
    "log-matmul-exp": [
        lambda x, y: log(exp(x) @ exp(y).T),
        lambda x: log(exp(x) @ TRANSITIONS),
        lambda x: log(softmax(x) @ np.eye(6)),
        lambda x, y: log(exp(x) @ exp(op.Gather(y, np.int64(1)))),
        lambda x, y: log(exp(op.Gather(y, np.int64(1))) @ exp(x).T),
        lambda x, y: log(op.Gemm(exp(x), exp(y), transA=1, alpha=0.5)),
        lambda x, y: log(op.Einsum(exp(x), exp(y), equation="ik,jk->ji")),
        lambda x, y: log(op.Einsum(exp(x), exp(y), equation="...k,...k")),
        lambda x, y: log(op.Einsum(exp(x), exp(y).unsqueeze(0), equation="ik, bjk -> bij")),
    ],
    "log-diff-exp": [
        lambda x: log(1 - exp(-op.Abs(x) * 1e-9)),
        lambda x: log(exp(op.Abs(x)) - 1),
        lambda x, y: log(exp(op.Max(x, y)) - exp(op.Min(x, y))),
        lambda x, y: log(op.Abs(exp(x) - exp(y))),
    ],
    "log-softplus": [lambda x: log(log(1 + exp(x / 2))), lambda x: log(-log(sigmoid(x / 2)))],
    "log-cosh": [
        lambda x: log((exp(x) + exp(-x)) / 2),
        lambda x: log(1 - tanh(x / 4) ** 2),
        lambda x: log(1 - tanh(x / 4) * tanh(x / 4)),
        lambda x: log((1 - tanh(x / 4)) * (1 + tanh(x / 4))),
    ],
    "p-log-p": [
        lambda x: entropy(softmax(x)),
        lambda x: entropy(normalised(exp(x))),
        lambda x: -sigmoid(x) * log(sigmoid(x)),
        lambda x, y: (softmax(x) * log(softmax(x) / softmax(y))).sum(),
        lambda x, y: (softmax(x) * (log(softmax(x)) - log(softmax(y)))).sum(),
    ],
    "exp-ratio": [
        lambda x: exp(x) / (1 + exp(x).sum()),
        lambda x, y: exp(x) / exp(y + x * 0.875).sum(None),
        lambda x: exp(x) * exp(1 - x),
        lambda x: (exp(x) * SIGNED).sum() / exp(x).sum(),
        lambda x: exp(x) / exp(x).mean(),
        lambda x: sigmoid(x) / (sigmoid(x) * -3).reduce("ReduceMin"),
        lambda x: sigmoid(x / 8) / (1 - sigmoid(x / 8)),
        lambda x: op.CumSum(exp(x) * SIGNED, np.int64(1)) / op.CumSum(exp(x), np.int64(1)),
        lambda x, y: (exp(x) @ exp(y).T) / (exp(x) @ exp(y).T).max(),
    ],
    "exp-root": [lambda x: op.Sqrt(exp(x / 4)), lambda x: exp(x / 4) ** 0.25],
    "log-composition": [
        lambda x, y: log(sigmoid(x) * sigmoid(y)),
        lambda x, y: log(sigmoid(x) ** 0.5 / softmax(y)),
        lambda x, y: log(op.Where(y > 0, sigmoid(x), 1 - sigmoid(x / 2))),
        lambda x, y: log(op.Max(sigmoid(x), softmax(y))),
        lambda x, y: log(op.Min(exp(x), op.Abs(y) + 1)),
        lambda x: log(1 - softmax(x / 2)),
        lambda x: log(exp(x / 2).sum() - exp(x / 2)),
        lambda x: log(sigmoid(x / 2 + 1) - sigmoid(x / 2 - 1)),
        lambda x: log(sigmoid(x).reduce("ReduceProd")),
        lambda x: log(exp(x).reduce("ReduceL2")),
        lambda x: log(exp(x).reduce("ReduceMin")),
        lambda x: log(exp(x) * SIGNED * (exp(-x / 2) * SIGNED)),
        lambda x: log(op.Gather(exp(x), [0], axis=1) / exp(x).sum()),
    ],
}
CASES = [
    pytest.param(rule, form, id=f"{rule}-{position}")
    for rule, forms in FORMS.items()
    for position, form in enumerate(forms)
]


def feeds_for(model, dtype, masked=False):
    return {
        each.name: extreme_rows(dtype, seed, masked and not seed)
        for seed, each in enumerate(model.graph.input)
    }


@pytest.mark.parametrize(("rule", "form"), CASES)
def test_float32(rule, form, mode, provider):
    model = sketch(form)
    result = assert_fixed(model, feeds_for(model, F32), mode, provider)
    assert rule in {site.rule for site in result.sites}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "opset"), [(F32, 18), (F32, 14), (F64, 18)], ids=["masked", "opset14", "float64"]
)
@pytest.mark.parametrize(("rule", "form"), CASES)
def test_masked_rows_in_other_types_and_opsets(rule, form, dtype, opset, provider):
    model = sketch(form, dtype, opset)
    if {"Shape", "Sinh"} & set(op_types(model)) and dtype == F64:
        pytest.skip("onnxruntime has no float64 kernel for the original")
    feeds = feeds_for(model, dtype, masked=True)
    mode = "custom" if opset == 14 else "standard"
    result = rewritten(model, mode)
    if "Softmax" in op_types(model):
        skip_if_held_to_float32(result.model, dtype, provider)
    for outputs in runs_of(result, feeds, mode, provider):
        assert_all_right(outputs, truth(model, feeds), feeds)


OLD_FORMS = [
    lambda x: log(1 + exp(x)),
    lambda x: log(exp(x).sum()),
    lambda x: normalised(exp(x), 0),
    lambda x: x - log(exp(x).sum()),
    lambda x: log(exp(x) + exp(-x * 0.5)),
]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F16, F32, F64])
@pytest.mark.parametrize("opset", [7, 8, 9, 11, 12])
@pytest.mark.parametrize("form", OLD_FORMS)
def test_old_opsets(form, opset, dtype, mode):
    model = sketch(form, dtype, opset)
    if opset == 7 and dtype == F64 and form is not OLD_FORMS[0]:
        (skipped, *_) = rewritten(model, mode).skipped
        assert "opset 8" in skipped.reason
        return
    assert_fixed(model, feeds_for(model, dtype, masked=True), mode)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    ("form", "like"),
    [
        (lambda x: log(1 + x), lambda x: op.Log1p(x)),
        (lambda x: log(1 - x), lambda x: op.Log1p(-x)),
        (lambda x: exp(x) - 1, lambda x: op.Expm1(x)),
        (lambda x: 1 - exp(x), lambda x: -op.Expm1(x)),
        (lambda x: log(1 + exp(x)), lambda x: op.Softplus(x)),
    ],
)
def test_cancellations_keep_relative_accuracy_at_every_exponent(form, like, dtype, mode, provider):
    limits = np.finfo(dtype)
    tolerance = {"rtol": 4 * float(limits.eps), "atol": 2 * float(limits.smallest_subnormal)}
    feeds = {"x": np.append(every_exponent(dtype), [1, -1]).astype(dtype)}
    model, like = (sketch(each, dtype, shape=["n"]) for each in (form, like))
    assert_fixed(model, feeds, mode, provider, like=like, **tolerance)


@pytest.mark.parametrize("opset", [9, 11, 18])
def test_log_matmul_exp_with_opposed_maxima_infinities_and_nothing_to_sum(opset, mode, provider):
    model = sketch(lambda a, b: log(exp(a) @ exp(b)), opset=opset, a=["n", "m", "k"], b=["k", "p"])
    a = [[[60, -60], [300, -300], [-np.inf, -np.inf]], [[1e30, 0], [0, np.inf], [-40, 0]]]
    b = [[-60, -300, 0, 1e30], [60, 300, 1, 0]]
    assert_fixed(model, {"a": np.array(a, F32), "b": np.array(b, F32)}, mode, provider)
    empty = {"a": np.zeros((1, 2, 0), F32), "b": np.zeros((0, 3), F32)}
    for (got,) in runs_of(rewritten(model, mode), empty, mode, provider):
        assert np.array_equal(got, np.full((1, 2, 3), -np.inf))


def test_splitting_a_log_keeps_zero_and_negative_factors(mode, provider):
    model = sketch(lambda x, v, w: log(v * exp(x) * w), shape=["n"])
    columns = [[200, -2, -3], [200, 0, 5], [-np.inf, -1, 1], [-60, 1e25, 1e25], [3, -1, 1]]
    feeds = dict(zip("xvw", np.array(columns, F32).T.copy(), strict=True))
    result = assert_fixed(model, feeds, mode, provider)
    for (got,) in runs_of(result, feeds, mode, provider):
        assert np.isnan(got[-1])


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (lambda p, q: entropy(p), np.log(2)),
        (lambda p, q: (p * log(p / q)).sum(), np.log(2) / 2),
        (lambda p, q: (p * (log(p) - log(q))).sum(), np.log(2) / 2),
        (lambda p, q: -(softmax(log(p)) * op.LogSoftmax(log(p))).sum(), np.log(2)),
        (lambda p, q: (exp(log(p)) * (log(p) - log(q))).sum(), np.log(2) / 2),
    ],
)
def test_a_probability_of_zero_contributes_zero(form, expected, mode, provider):
    model = sketch(form, shape=[1, 4])
    feeds = {"p": np.array([[0.5, 0, 0.5, 0]], F32), "q": np.array([[0.5, 0.25, 0.25, 0]], F32)}
    assert np.isnan(run_original(model, feeds, provider)).all()
    for (got,) in runs_of(rewritten(model, mode), feeds, mode, provider):
        assert got.item() == pytest.approx(expected, rel=1e-6)


def test_equal_terms_still_cancel_exactly(mode, provider):
    model = sketch(lambda x, y: log(exp(x) - op.Where(MASK > 0, exp(x), -sigmoid(y))))
    feeds = dict.fromkeys("xy", np.linspace(-3, 3, 42, dtype=F32).reshape(7, 6))
    result = rewritten(model, mode)
    assert result.sites
    for (got,) in runs_of(result, feeds, mode, provider):
        assert (got[:, MASK > 0] == -np.inf).all()


def test_hand_written_softmax_stays_zero_beside_infinity(mode, provider):
    model = sketch(lambda x: (normalised(exp(x)), x - log(exp(x).sum())))
    feeds = {"x": np.array([[0, 1, np.inf, 3, 4, 5]], F32)}
    for shares, logs in runs_of(rewritten(model, mode), feeds, mode, provider):
        assert (shares[0, :2] == 0).all()
        assert (logs[0, :2] == -np.inf).all()


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("axes", [[0], [-1], [0, 1], []])
def test_axes_given_at_run_time(axes, opset, mode):
    graph = Graph(opset=opset)
    x, given = graph.input("x", ["rows", 6]), graph.input("axes", ["n"], np.int64)
    model = graph.model(log(op.ReduceSum(exp(x), given, keepdims=0)))
    assert_fixed(model, {"x": extreme_rows(F32), "axes": np.array(axes, np.int64)}, mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        lambda state, x: log((exp(state).unsqueeze(2) * TRANSITIONS[:, :6]).sum(1, keep=False)) + x,
        lambda state, x: state * sigmoid(x) + exp(x),
        lambda state, x: state * sigmoid(x) * exp(-x),
    ],
    ids=["crf", "affine", "product"],
)
def test_long_recurrence_grows_linearly(step):
    def size_after(steps):
        graph = Graph()
        state = x = graph.input("x", ["rows", 6])
        state = exp(state)
        for position in range(steps):
            state = step(state, x + position)
        result = onnx_stable.rewrite(graph.model(log(state)))
        assert result.sites
        return len(result.model.graph.node)

    assert size_after(1000) < 10.5 * size_after(100)


@pytest.mark.slow
def test_forward_algorithm_in_probability_space(mode, provider):
    def forward(x):
        state = softmax(x)
        for _ in range(30):
            state = (state @ TRANSITIONS[:, :6]) * exp(x / 8)
        return log(state.sum())

    assert_fixed(sketch(forward), {"x": extreme_rows(F32)}, mode, provider)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    "form",
    [
        lambda x, w: normalised(w * exp(x)),
        lambda x, w: (w * exp(x)).sum() / (w * exp(-x)).sum(),
        lambda x, w: (w * exp(x)) / (exp(x * 2).sum() * w.max()),
        lambda x, w: ((w * exp(x)) @ exp(x).T) / (w * exp(x)).sum(),
        lambda x, w: log(normalised(w * exp(x)) / 64),
    ],
)
def test_weights_far_from_one_cost_no_digits(form, dtype, mode, provider):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.ldexp(1.0, np.linspace(limits.minexp + 2, limits.maxexp - 2, 9).astype(int))
    feeds = {
        "x": rng.normal(size=(9, 6)).astype(dtype),
        "w": (rng.uniform(1, 2, (9, 6)) * sizes[:, None]).astype(dtype),
    }
    assert_fixed(sketch(form, dtype), feeds, mode, provider, rtol=10 * limits.eps, atol=0)


def test_huge_logits_share_out_the_smallest_and_the_largest_weights(mode, provider):
    feeds = {
        "x": np.array([[8e30, 1, 3, 0, 0, 0], [3e38, 3e38, 0, 0, 0, 0]], F32),
        "w": np.array([[4e-42, 1e17, 1, 0, 0, 0], [3e38, 2e38, 1, 0, 0, 0]], F32),
    }
    assert_fixed(sketch(lambda x, w: normalised(w * exp(x))), feeds, mode, provider)


REPAIRS = {
    "softplus-float64": (lambda x: op.Softplus(x), F64, 18, []),
    "reduce-log-sum-exp": (lambda x: (x * 8).reduce("ReduceLogSumExp"), F32, 28, []),
    "masked-log-sum-exp": (lambda x: x.reduce("ReduceLogSumExp"), F32, 18, ["all"]),
    "sigmoid-tail": (lambda x: (sigmoid(x / 8), 1 - sigmoid(x / 4)), F32, 18, ["all"]),
    "elu-tail": (lambda x: op.Elu(x * 1e-9), F32, 18, ["all"]),
    "probability-root": (lambda x: softmax(x) ** 0.125, F32, 18, ["all"]),
    "log-epsilon": (lambda x: log(op.Clip(sigmoid(x), 1e-8, 0.5) + 1e-9), F32, 18, ["all"]),
}


@pytest.mark.parametrize("rule", REPAIRS)
def test_repairs(rule, mode, provider):
    form, dtype, opset, enable = REPAIRS[rule]
    model = sketch(form, dtype, opset)
    x = extreme_rows(dtype)
    x[3, 0] = -np.inf
    result = assert_fixed(model, {"x": x}, mode, provider, enable=enable, atol=1e-37)
    assert {site.rule for site in result.sites} == {rule}
    assert bool(rewritten(model, mode).sites) == (not enable)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, g: op.Log1p(op.Abs(x) * 1e-9),
        lambda x, g: op.Log1p(exp(x)),
        lambda x, g: op.Expm1(x * 1e-9),
        lambda x, g: log(op.Expm1(op.Abs(x))),
        lambda x, g: op.SigmoidGrad(sigmoid(x / 8), g),
        lambda x, g: op.SigmoidGrad(sigmoid(x / 2), g / sigmoid(x / 2)),
        lambda x, g: op.SigmoidGrad(x, g),
        lambda x, g: op.SoftplusGrad(g, x),
    ],
)
def test_nodes_that_tf2onnx_leaves_behind(form, mode, provider):
    model = sketch(form, opset=15)
    assert_fixed(model, feeds_for(model, F32), mode, provider, loads=False, atol=1e-36)


def test_select_spelled_as_arithmetic(mode, provider):
    def masked(x):
        keep = x > 0
        return keep.cast(F32) * log(x) + op.Not(keep).cast(F32) * x

    like = sketch(lambda x: op.Where(x > 0, log(x), x))
    assert_fixed(sketch(masked), {"x": extreme_rows(F32)}, mode, provider, like=like)


def test_log1p_is_an_operator_from_opset_29():
    model = parsed("g (float[4] x) => (float[4] y) { y = Log1p(x) }", opset=29)
    assert not rewritten(model).sites
