"""Points at which a longer form can fail where the model did not. Each is right, or as it was."""

import numpy as np
import pytest
from harness import assert_fixed, assert_kept, describe, is_right, rewritten, run, run_node_by_node
from sketch import F16, F32, cdf, exp, log, op, row, sigmoid, sketch, softmax, softplus, tanh
from truth import truth

import onnx_stable

INF, LOWEST = np.inf, float(np.finfo(F32).min)
CAUSAL = np.tri(3, dtype=bool)


def share(t):
    return t / t.sum()


def masked(x):
    return softmax(op.Where(CAUSAL, x, -1e4))


def increment(a, d):
    return log(a) - log(a + d * 1e-6)


def over_itself_and(t, u):
    return t / (t + u)


def times_its_log(p):
    return p * log(p)


def assert_right_or_as_it_was(form, dtype, given, mode, **tolerance):
    feeds = {name: np.array(values, dtype, ndmin=2) for name, values in given.items()}
    model = sketch(form, dtype=dtype, shape=next(iter(feeds.values())).shape)
    result, (true,) = rewritten(model, mode), truth(model, feeds)
    assert result.sites or result.skipped
    for runner in (run, run_node_by_node) if dtype == F16 else (run,):
        (before,), (after,) = runner(model, feeds), runner(result.model, feeds)
        is_cured = is_right(after, true, **tolerance) & ~np.isnan(true)
        was_lost = np.isnan(before) | (np.isinf(before) & ~is_right(before, true))
        wrong = ~(is_cured | (after == before) | (was_lost & ~np.isfinite(after)))
        assert not wrong.any(), describe(np.argwhere(wrong), after, true, feeds)


POLES = {
    "a share of infinite terms": (
        lambda x, z: share(softplus(z) * exp(x * 2)),
        F16,
        {"x": [-0.38, 0.27, INF], "z": [INF, -0.56, INF]},
    ),
    "the largest weights under a mask": (
        lambda x, z: log(share(masked(z) * x)),
        F32,
        {"x": [[LOWEST] * 3] * 2 + [[LOWEST, LOWEST, 103]], "z": [[LOWEST] * 3] * 3},
    ),
    "the root of a negated 0": (
        lambda x, z: log(op.Sqrt(-softmax(x)) / exp(z)),
        F32,
        {"x": [-INF, -INF, 118], "z": [-0.3, 0.4, -1.7]},
    ),
    "a divisor that reaches 0 from below": (
        lambda x, y: y / (sigmoid(x) - 1),
        F32,
        {"x": [INF, 30], "y": [0.77, 1]},
    ),
    "the same, as a weight of its own logarithm": (
        lambda x, y: times_its_log(exp(y) / (sigmoid(x) - 1)),
        F32,
        {"x": [INF, INF], "y": [0.77, 1]},
    ),
    "a product of vast exponentials as a divisor": (
        lambda x, z: exp(z) / op.Min(exp(x), exp(z)).reduce("ReduceProd"),
        F32,
        {"x": [-1e23, 5e-9, -2.6e5, -8e18], "z": [4e27, 2e11, 1e8, -1.9e37]},
    ),
}
FLOAT16 = {
    "a fallback that float32 would make finite": (
        lambda x: log((1 - tanh(x) ** 2) @ softplus(x) - softplus(x)),
        F16,
        {"x": [[0, 0, 0], [0, -95.875, 107], [0, 0, 0]]},
    ),
    "a difference after a carried quotient": (
        lambda x, z: log(op.Relu(1 - (1 - sigmoid(z)) / sigmoid(x).max())),
        F16,
        {"x": [-1.8e-7, -3.6e-7, 7.2e-7], "z": [6e-8, -2.4e-7, 7.7e-7]},
    ),
    "a divisor that overflows float32 too": (
        lambda x, y: exp(x) * (exp(y) / (1 - exp(y)).reduce("ReduceMin")),
        F16,
        {"x": [58.5, 0, 0], "y": [40.25, 101.75, 0]},
    ),
    "log1p of a sum that cancels": (
        lambda y: log(1 + softmax(y) * -3),
        F16,
        {"y": [[1.8e-7, -2.4e-7, -1.8e-7], [-6e-8, -9.5e-7, 7.2e-7]]},
    ),
    "a shift that the exponents cancel": (
        lambda x: exp(x - x.max()) / exp(x),
        F16,
        {"x": [-65504, -15640, 1.5]},
    ),
}
UNDERFLOWS = {
    "a product of logarithms of increments": (
        lambda x, z: log(exp(z) + increment(exp(-x), exp(z)).reduce("ReduceProd")),
        F32,
        {"x": [0, 0, 0, 0], "z": [-110, 300, 300, 300]},
    ),
    "a choice among the terms of a sum": (
        lambda x, y: log(op.Min(-log(softmax(x)), exp(y)).sum()),
        F32,
        {"x": [0, -106], "y": [-105, -110]},
    ),
    "a quotient that divides out its own error, after another site": (
        lambda x, z: share(op.Clip((1 - tanh(x) ** 2) / softmax(z) * -3, -1, 1) * softmax(z)),
        F32,
        {"x": [-61.5, 60.25, 59.5], "z": [-59.5, 57.75, -59.625]},
    ),
    "one less a probability, in the subnormal numbers": (
        lambda x, y: log(1 - op.Max(1 - cdf(x), y)),
        F32,
        {"x": [-9.9754, -9.9, -3], "y": [-1, -1, -1]},
    ),
}
ROUNDED_SCALES = {
    "a fourth power of a vast factor": (
        lambda x: share(softplus(x) ** 4),
        F32,
        {"x": [[2.054916e36, 1.5508138e36], [1.24452e35, 2.23878e35], [4.69388e34, 3.18024e34]]},
    ),
    "one less a vast softplus": (
        lambda x, z: log(op.Sum(rest := 1 - softplus(z), softplus(x), rest) / softplus(z)),
        F32,
        {"x": [1.309891e32, 3e33, 7e35], "z": [4.504203e31, 1.3e33, 3.1e35]},
    ),
    "a factor that both terms of a share hold": (
        lambda x, z: over_itself_and(cdf(z) * cdf(x) / exp(x), cdf(z)),
        F32,
        {"x": [0.6535742, 0.3, -0.7], "z": [-46.57234, -80.1, -61.3]},
    ),
    "a softmax that its own exponentials undo": (
        lambda z: log(exp(z) @ softmax(z)),
        F32,
        {"z": [[1.85e26, -3.7e-13, -915.9], [0, 8e7, 1.1e28], [4.9e32, -5.8e29, 0]]},
    ),
    "masks that cancel below the line": (
        lambda x, y: log(
            (q := softmax(y) / masked(x).reduce("ReduceMin", 0)) / op.CumSum(q, np.int64(1))
        ),
        F32,
        {"x": [[0.1, -0.7, 0.3], [1.2, 0.4, -0.6], [0.9, -1.1, 0.2]], "y": [[0.3, 1.1, -0.4]] * 3},
    ),
}
NEAR_ZERO = {
    "a product that is exactly 1": (
        lambda x: log(masked(x) * op.CumSum(masked(x), np.int64(1))),
        F32,
        {"x": [[1.1, -0.13, 0.64], [0.7, -300, 0.3], [1.6, -300, -300]]},
    ),
    "log cosh beside a mask": (
        lambda x, z: log(exp(z + np.array([0, -INF]))) - log(1 - tanh(x) ** 2),
        F32,
        {"x": [-0.0004811226, 1], "z": [-0.0004015192, 1]},
    ),
}
DIGITS = {
    "one plus a tail, times a switch": (
        lambda x, y: log((1 + cdf(x) * exp(y)) * (y > 0.25).cast(F32)),
        F32,
        {"x": [-14, -4.4], "y": [100, 1]},
    ),
    "a share whose part holds a switch": (
        lambda x, y: increment(sigmoid(x) * (x > -300).cast(F32), exp(y)),
        F32,
        {"x": [0.5, -200], "y": [0.25, -200]},
    ),
    "the inverse of a share": (
        lambda x, y: log((sigmoid(y) + sigmoid(x)) / sigmoid(y)),
        F32,
        {"x": [-90, -130], "y": [-51, -100]},
    ),
    "the logarithm of a sum less that of its term": (
        lambda x: log(cdf(x).sum()) - log(cdf(x)),
        F32,
        {"x": [-6.375, -4.375, -5.875]},
    ),
}
CASES = POLES | FLOAT16 | UNDERFLOWS | ROUNDED_SCALES


@pytest.mark.parametrize("name", CASES)
def test_no_new_wrong_value(name, mode):
    assert_right_or_as_it_was(*CASES[name], mode)


@pytest.mark.parametrize("name", NEAR_ZERO)
def test_a_logarithm_near_zero_is_no_further_off(name, mode):
    assert_right_or_as_it_was(*NEAR_ZERO[name], mode, atol=1e-8)


@pytest.mark.parametrize("name", DIGITS)
def test_a_logarithm_near_zero_gets_its_digits(name, mode):
    form, dtype, given = DIGITS[name]
    feeds = {key: np.array(values, dtype, ndmin=2) for key, values in given.items()}
    assert_fixed(sketch(form, shape=feeds["x"].shape), feeds, mode, rtol=1e-4, atol=0)


@pytest.mark.parametrize("source", [exp, sigmoid, softmax])
def test_a_temperature_that_is_an_input(source, mode):
    feeds = {
        "x": np.array([[-104, -101, -107, -300], [0, -200, -INF, 1], [0, -INF, 3, 100]], F32),
        "t": np.array([[0.1], [2], [0]], F32),
    }
    model = sketch(lambda x, t: log(share(source(x) ** t)), shape=(3, 4), t=(3, 1))
    assert_fixed(model, feeds, mode)


@pytest.mark.parametrize(
    "mix",
    [
        lambda e: op.AveragePool(e, kernel_shape=[1]),
        lambda e: op.MaxPool(e, kernel_shape=[1]),
        lambda e: op.Conv(e, np.ones((1, 1, 1))),
    ],
)
def test_a_pooled_term_that_is_lost_is_not_taken_for_zero(mix, mode):
    feeds = {"x": np.array([[[-120, 95, 1]]], F32), "y": np.array([[[-121, 94, 2]]], F32)}
    model = sketch(lambda x, y: log(mix(exp(x)) + exp(y)), shape=(1, 1, 3))
    (after,) = run(rewritten(model, mode).model, feeds)
    assert (is_right(after, np.logaddexp(*feeds.values())) | ~np.isfinite(after)).all()
    assert np.isfinite(after[0, 0, 2])


def layer_norm(x, dtype=F16):
    x = x if dtype == F16 else x.cast(dtype)
    centred, weights = x - x.mean(), np.array([0.5, 0.75])
    unit = centred / op.Sqrt((centred ** np.array(2, dtype)).mean() + np.array(1e-3, dtype))
    return (unit if dtype == F16 else unit.cast(F16)) * weights + weights


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        (lambda x, y: layer_norm(x * x) * y, F16),
        (lambda x, y: layer_norm(softplus(x)) * y, F16),
        (lambda x, y: layer_norm(x) * y + log(sigmoid(x)), F16),
        (lambda x, y: layer_norm(x, F32) * y + log(softmax(x)), F16),
        (lambda x, y: layer_norm(x * x, F32) * y, F16),
        (lambda x, y: (layer_norm(x) * y, x.cast(F32)), F16),
        (lambda x, y: layer_norm(share(exp(x))) * y, F16),
        (lambda x, y: log(exp(x)) * (1 / y), F32),
        (lambda x, y: op.Atanh(tanh(x)) * (1 / y), F16),
        (lambda x, y: (1 / log(exp(x))) * log(exp(x)) * y, F16),
        (lambda x, y: (1 / exp(-x)) * (1 / y) * (1 / log(exp(x))), F16),
    ],
)
def test_the_optimiser_does_not_fuse_it_into_an_invalid_model(form, dtype, mode):
    feeds = {"x": np.array([[0.5, 1.5]], dtype), "y": np.array([[2, -3]], dtype)}
    model = sketch(form, dtype, shape=(1, 2))
    result = rewritten(model, mode)
    assert result.sites
    assert is_right(run(result.model, feeds)[0], truth(model, feeds)[0]).all()


def test_verify_sees_that_a_fallback_reads_a_short_product_of_its_other_input():
    def form(z):
        rest = 1 - exp(z) @ exp(z)
        return exp(z) / op.CumSum(rest, np.int64(0)), rest

    result = onnx_stable.rewrite(sketch(form, shape=(3, 3)), verify=True)
    assert "a partial cure" in result.sites[0].after
    assert [site.verdict for site in result.verification.sites] == ["partial"]


def test_a_softmax_that_cancels_leaves_nan_in_its_whole_row(mode):
    model = sketch(lambda x, w: (softmax(x) * w + softmax(x)) / softmax(x), shape=(2, 2))
    feeds = {"x": np.array([[1, np.nan], [0, -200]], F32), "w": np.full((2, 2), 2, F32)}
    (after,) = run(rewritten(model, mode).model, feeds)
    np.testing.assert_array_equal(after, [[np.nan, np.nan], [3, 3]])


def test_weights_beside_logits_that_have_no_fraction(mode):
    model = sketch(lambda x, w: share(1 / (w * softmax(x))), shape=(1, 3))
    assert_kept(model, {"x": row(1e8, 1e8, 1e8 + 8), "w": row(8, 1e-3, 7e-4)}, mode)


def test_a_density_is_verified_with_its_own_tail():
    def probit_score(x, y):
        p = cdf(x * 0.70710678)
        return (y - p) * exp(-0.5 * x * x) / (p * (1 - p))

    verification = onnx_stable.rewrite(sketch(probit_score, shape=(1, 3)), verify=True).verification
    assert "failed" not in [site.verdict for site in verification.sites]
