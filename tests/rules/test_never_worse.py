"""Graphs that are right, or plainly NaN, for a reason that a local fix could destroy."""

import numpy as np
import pytest
from harness import (
    assert_all_right,
    assert_fixed,
    assert_kept,
    is_right,
    rewritten,
    run,
    run_node_by_node,
    session,
)
from sketch import F16, F32, exp, log, normalised, op, sigmoid, sketch, softmax
from truth import truth

TAIL = np.array([[-15, -16.5, -14, -17]], F32)  # where onnxruntime's Sigmoid is far off
WEIGHTS = np.array([[1.5, 0.9, 0.56, 0.52]], F32)
ROW = (1, 4)


def test_a_product_of_two_reciprocals_loads_with_full_optimisation(mode):
    model = sketch(lambda x, y, w: log(sigmoid(x) * w - sigmoid(y) * sigmoid(x)), shape=ROW)
    assert_fixed(model, {"x": TAIL, "y": TAIL * 2, "w": WEIGHTS}, mode)


@pytest.mark.parametrize(
    "meet",
    [
        lambda p, w: p @ (w / p).T,
        lambda p, w: p.T.sum() * (w / p).T.sum(),
        lambda p, w: op.Relu(p) * op.Relu(w / p),
    ],
)
def test_the_errors_of_two_readers_still_cancel(meet, mode):
    model = sketch(lambda x, w: meet(sigmoid(x), w), shape=ROW)
    assert_kept(model, {"x": TAIL, "w": WEIGHTS}, mode)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, w: op.Relu(exp(x) / exp(x * 0.125)) * w,
        lambda x, w: op.Sqrt(exp(x + 10)) @ w.T,
        lambda x, w: (exp(x) / exp(-w)).sum() * w,
        lambda x, w: (lambda s: (w / s) @ (s / (w / s)).T)(log(1 + exp(x))),
    ],
)
def test_a_float16_chain_that_the_cpu_kept_in_float32_stays_finite(form, mode):
    feeds = {"x": np.array([[1, 14, 15, 13]], F16), "w": np.array([[1, 1, 2, 4]], F16) / 8192}
    assert_kept(sketch(form, F16, shape=ROW), feeds, mode, rtol=4e-3)


@pytest.mark.parametrize("divisor", [lambda p, f: p, lambda p, f: p + f])
def test_an_underflow_above_the_line_is_not_divided_by_an_exact_value(divisor):
    def form(x):
        p = exp(x) * sigmoid(x)
        return log((lambda f: f / divisor(p, f))(op.Sin(p)))

    result = rewritten(sketch(form, shape=ROW))
    assert "its formula takes the logarithm of, or divides by" in result.skipped[-1].reason
    assert not np.isfinite(run(result.model, {"x": TAIL * 10})[0]).any()


@pytest.mark.parametrize(
    "make", [lambda x: op.Min(sigmoid(x), exp(-x)), lambda x: 0.5 * (1 + op.Erf(x * 0.25))]
)
def test_a_probability_that_is_scaled_before_it_is_shared_still_cancels(make, mode):
    model = sketch(lambda x, w: (p := make(x)) @ (w / p).T, shape=ROW)
    feeds = {"x": np.array([[-1, -14, -13, 2]], F32), "w": np.array([[1, 2, 3, 4]], F32)}
    assert_kept(model, feeds, mode)


def test_the_log_of_a_masked_negative_number_stays_minus_infinity(mode):
    def form(x, w):
        return log((t := (exp(x) * w).sum()) * (t > 0).cast(F32)) - log(sigmoid(x))

    feeds = {"x": np.array([[1, 2, 0, 0]], F32), "w": np.array([[1, -2, 0, 0]], F32)}
    assert_kept(sketch(form, shape=ROW), feeds, mode)


def test_a_masked_factor_of_both_terms_keeps_the_sign_of_their_difference(mode):
    model = sketch(lambda x, y, w: log(sigmoid(x) * w - sigmoid(y) * sigmoid(x)), shape=ROW)
    feeds = {"x": np.array([[-1e9, -3e38, -200, 0]], F32), "y": np.full(ROW, -1, F32)}
    assert_fixed(model, feeds | {"w": np.full(ROW, 0.6, F32)}, mode)


def test_a_site_reads_another_site_before_it_is_rounded(mode):
    model = sketch(lambda x: log(1 + op.Sqrt(op.Abs(x) ** 5)), F16, shape=ROW)
    feeds = {"x": np.array([[-65504, 1, 300, 0]], F16)}
    result = rewritten(model, mode, enable=["all"])
    assert len(result.sites) == 2
    for library in (False, True):
        assert_all_right(run(result.model, feeds, library=library), truth(model, feeds), feeds)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: log(op.Expand(x.sum() * y.sum(), [1, 4]) / exp(y)),  # a factor overflows
        lambda x, y: log(sigmoid(y) * op.Expand(1 / (x * x), [1, 4])),  # or underflows
        lambda x, y: log(1 + op.Expand(x.sum() * y.sum(), [1, 4])),
        lambda x, y: log(op.Max(t := x * log(x), t).sum() * t),  # a result overflows
        lambda x, y: log(op.Gather((x * x).mean() + op.Abs(y), [2, 0], axis=1)),
    ],
)
def test_a_float16_chain_that_the_cpu_kept_in_float32_stays_there(form, mode):
    feeds = {"x": np.array([[60000, 30000, 2, 3]], F16), "y": np.array([[1, 2, 3, 4]], F16)}
    assert_kept(sketch(form, F16, shape=ROW), feeds, mode)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: log(normalised(softmax(y) * exp(x * 2)) ** 5),
        lambda x, y: log(((t := exp(x) / softmax(y)) + exp(x)) / t),
        lambda x, y: log(softmax(y) / exp(y) * (exp(x) / exp(x).max())),
        lambda x, y: log((p := exp(x * 2) * softmax(y)) @ (sigmoid(x) / p).T),
    ],
)
def test_a_logarithm_near_zero_keeps_no_rounding_of_the_scales_that_cancel(form, mode):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 64, 1, 4)).astype(F32) * F32(0.5)
    x += np.array([33, -20, -20, -20], F32)
    y += np.array([-20, -18, -16, 0], F32)
    model = sketch(form, shape=ROW)
    fixed = session(rewritten(model, mode).model)
    for feeds in ({"x": a, "y": b} for a, b in zip(x, y, strict=True)):
        assert_all_right(fixed.run(None, feeds), truth(model, feeds), feeds)


def test_a_subnormal_share_is_kept_where_a_root_makes_much_of_it(mode):
    model = sketch(lambda x: normalised(exp(x)) ** -0.5, shape=ROW)
    assert_kept(model, {"x": np.array([[-23, 66, 17, 0]], F32)}, mode)


def test_a_negative_factor_under_a_finite_mask_does_not_make_nan(mode):
    model = sketch(lambda x, w: log(softmax(x) * w), shape=ROW)
    feeds = {"x": np.array([[-1e9, 0, 1, 2]], F32), "w": np.array([[-1, 1, 1, 1]], F32)}
    assert run(model, feeds)[0][0, 0] == -np.inf
    assert run(rewritten(model, mode).model, feeds)[0][0, 0] <= -1e9


def test_a_fused_op_does_not_end_such_a_chain():
    model, feeds = sketch(lambda x: log(1 + x**3), F16, shape=ROW), {"x": np.full(ROW, 900, F16)}
    outputs = run(rewritten(model, "custom").model, feeds, library=True)
    assert_all_right(outputs, truth(model, feeds), feeds)


@pytest.mark.parametrize("outer", [log, op.Sqrt])
def test_an_epsilon_is_kept_where_the_sigmoid_passes_one(outer, mode):
    model = sketch(lambda x: outer(1 - sigmoid(x) + 1e-8), shape=ROW)
    assert_fixed(model, {"x": np.array([[-3, 0.5, 17.482065, 30]], F32)}, mode)


def test_the_log_of_a_share_keeps_the_shape_of_what_cancels(mode):
    def form(x):
        rest = sigmoid(x)
        own = rest * rest.sum(0, keep=False)
        return log(op.Gather(own / (own + rest), [1, 0], axis=1))

    x = np.array([[-30, 2], [-40, -200]], F32)
    assert_fixed(sketch(form, shape=(2, 2)), {"x": x}, mode)


MASKED = {
    "x": np.array([[3, -12, 0.5, 1], [3, -12, 0.5, 1]], F32),
    "mask": np.array([[-1e9] * 4, [0, -1e9, 0, -1e9]], F32),
}


@pytest.mark.parametrize("outer", [log, op.Identity])
def test_a_mask_among_the_exponents_of_a_softmax_swallows_nothing(outer, mode):
    model = sketch(lambda x, mask: outer(normalised(exp(x) * exp(mask))), shape=(2, 4))
    assert_fixed(model, MASKED, mode)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, mask: sigmoid(x + 0) * exp(mask) / (exp(mask) * exp(x)).sum(),
        lambda x, mask: exp(x) * exp(mask) / (exp(mask) + exp(mask) * exp(-x)),
        lambda x, mask: log(softmax(x) * exp(mask) / (exp(mask) * exp(x)).max()),
        lambda x, mask: exp(y := mask + 3 * (mask > -1).cast(F32)) / exp(y - y.max()),
    ],
)
def test_a_cancelled_mask_gives_the_right_value_or_nan(form, mode):
    model = sketch(form, shape=(2, 4))
    (got,) = run(rewritten(model, mode).model, MASKED)
    assert (is_right(got, truth(model, MASKED)[0]) | np.isnan(got)).all()
    assert not np.isnan(got[1, [0, 2]]).any()


def test_a_matrix_product_of_infinite_operands_stays_infinite(mode):
    model = sketch(lambda x, y: log(exp(-y) @ (exp(-y) * sigmoid(x))), shape=(2, 2))
    feeds = {"x": np.ones((2, 2), F32), "y": np.array([[1, -np.inf], [2, 0.5]], F32)}
    assert_kept(model, feeds, mode)


def test_a_mask_that_a_matrix_product_cancels_gives_the_right_value_or_nan(mode):
    model = sketch(lambda x, y: log(softmax(y) @ (exp(x) / softmax(y)).T), shape=(2, 4))
    feeds = {"x": np.tile(WEIGHTS, (2, 1)), "y": np.array([[1, -1e9, 2, 0], [0.5, 1, 2, -1]], F32)}
    (got,) = run(rewritten(model, mode).model, feeds)
    (want,) = truth(model, feeds)
    assert (is_right(got, want) | np.isnan(got)).all()
    assert not np.isnan(got[:, 1]).any()


@pytest.mark.parametrize("sink", [lambda s: 1, lambda s: 1e-6, lambda s: exp(s.max())])
def test_a_softmax_with_a_sink_is_zero_on_a_masked_row_and_right_far_out(sink, mode):
    model = sketch(lambda x, s: (e := exp(x)) / (e.sum() + sink(s)), shape=("rows", 4))
    x = np.array([[-np.inf] * 4, [-1e9] * 4, [500, 499, -np.inf, 450], [-70, -60, -80, -61]], F32)
    s = np.array([[0] * 4, [1] * 4, [498] * 4, [-20] * 4], F32)
    assert_fixed(model, {"x": x, "s": s}, mode, atol=1e-37)


def test_the_log_of_a_part_less_that_of_the_whole_keeps_its_digits(mode):
    model = sketch(lambda x, y: log(sigmoid(x)) - log(sigmoid(x) + 4 * sigmoid(y)), shape=ROW)
    feeds = {"x": np.array([[-9, -30, 2, -200]], F32), "y": np.array([[-30, -50, 1, -190]], F32)}
    assert_fixed(model, feeds, mode, atol=0)


@pytest.mark.parametrize(
    "form", [lambda x, y: (x + y) ** 2 - x**2, lambda x, y: (y - op.Sin(y)) / (y - op.Tan(y))]
)
def test_an_opt_in_rule_leaves_no_rounding_that_another_used_to_cancel(form, mode):
    rng = np.random.default_rng(0)
    feeds = {"x": rng.uniform(1, 99, 64).astype(F32), "y": rng.uniform(1e-4, 0.1, 64).astype(F32)}
    assert_fixed(sketch(form, shape=[64]), feeds, mode, enable=["all"], atol=0)


def cdf(x):
    return 0.5 * (1 + op.Erf(x * 0.75))


def test_a_truncated_normal_compares_its_probabilities_as_it_did(mode):
    def log_density(low, high, x):
        inside = op.Not(cdf(low) > cdf(x)).cast(F32) * (cdf(high) > cdf(x)).cast(F32)
        return log(inside) - log(cdf(high) - cdf(low))

    low = np.array([[-9, -7, -6, -5.5]], F32)
    feeds = {"low": low, "high": np.ones(ROW, F32), "x": low + F32(0.01)}
    assert_kept(sketch(log_density, shape=ROW), feeds, mode)


@pytest.mark.parametrize(
    "meet", [op.Sub, lambda p, q: -p + q, lambda p, q: op.Equal(p, q).cast(F32), op.Min, op.Max]
)
def test_probabilities_that_meet_are_mended_together(meet, mode):
    def form(x, y, w):
        p = sigmoid(x)
        return p * op.Relu(w / p), meet(p * 1e6, sigmoid(y) * 1e6)

    feeds, model = {"x": TAIL, "y": TAIL, "w": WEIGHTS}, sketch(form, shape=ROW)
    assert_all_right(run(rewritten(model, mode).model, feeds), truth(model, feeds), feeds)


@pytest.mark.parametrize("opset", [7, 8, 9])
def test_the_shares_beside_an_infinite_weight_stay_zero(opset, mode):
    model = sketch(lambda x, w: (t := exp(x) * w) / t.sum(), shape=ROW, opset=opset)
    feeds = {"x": np.array([[0, -40, 1, 2]], F32), "w": np.array([[1, np.inf, 1, 2]], F32)}
    (shares,) = run(rewritten(model, mode).model, feeds)
    np.testing.assert_array_equal(shares, [[0, np.nan, 0, 0]])


def test_a_guarded_logarithm_is_mended_with_the_one_that_it_is_taken_from(mode):
    model = sketch(lambda x, y: log(sigmoid(x)) - log(sigmoid(y) + 1e-20), shape=ROW)
    x = np.array([[-15, -14, -12, -9]], F32)
    assert_kept(model, {"x": x, "y": x}, mode)


@pytest.mark.parametrize(
    ("form", "x"),
    [
        (
            lambda x, w: exp(log(softmax(op.Where(w > 0, exp(u := x - w) * u, -1e4)))),
            [14, -13, -3, 3],
        ),
        (lambda x, w: normalised(softmax(exp(x * x) * (1 - op.Erf(x))) * w), [-9, 0, -5, 2]),
        (lambda x, w: exp(log(softmax(exp(x) * w))), [14, 13, -3, 3]),
    ],
)
def test_a_float16_softmax_reads_logits_that_the_cpu_kept_in_float32(form, x, mode):
    model = sketch(form, F16, shape=ROW)
    feeds = {"x": np.array([x], F16), "w": np.array([[1, 0, 1, 1]], F16)}
    (got,) = run(rewritten(model, mode).model, feeds, library=mode == "custom")
    assert got.tolist() == truth(model, feeds)[0].tolist() == run(model, feeds)[0].tolist()


@pytest.mark.parametrize(
    "form", [lambda e: e / op.CumSum(e, np.int64(1)), lambda e: e / (e * WEIGHTS).sum()]
)
def test_an_exponent_that_has_overflowed_gives_no_plausible_number(form, mode):
    model = sketch(lambda x: form(exp(x @ np.eye(4) * x)), shape=ROW)
    (got,) = run(rewritten(model, mode).model, {"x": np.array([[1e30, 1, 2, 3]], F32)})
    assert np.isnan(got[0, 0])


@pytest.mark.parametrize("outer", [log, op.Identity])
def test_a_factor_that_cancels_leaves_its_nan(outer, mode):
    model = sketch(lambda x, w: outer(w / sigmoid(x) * sigmoid(x) * exp(w)), shape=ROW)
    feeds = {"x": np.array([[np.nan, -200, 0, np.inf]], F32), "w": WEIGHTS}
    result = assert_fixed(model, feeds, mode)
    assert np.isnan(run(result.model, feeds)[0]).tolist() == [[True, False, False, False]]


def test_a_quotient_in_a_residual_stream_is_one_small_site():
    weights = np.random.default_rng(0).normal(size=(6, 6))

    def network(x):
        for _ in range(3):
            gate = sigmoid(x @ weights - 15)
            x = x * (gate / gate.mean())
            x = x + op.Tanh(x @ weights)
            x = (centred := x - x.mean()) / op.Sqrt((centred**2).mean() + 1e-5)
        return x

    model = sketch(network)
    result = assert_fixed(model, {"x": np.arange(12, dtype=F32).reshape(2, 6) / 9}, None, rtol=2e-4)
    assert len(result.sites) == 3
    assert len(result.model.graph.node) < len(model.graph.node) + 3 * 50
    for site in result.sites:
        assert site.after.startswith(site.before) and site.before.count("sigmoid") == 2


@pytest.mark.parametrize("size", [-3.4e38, -1e12, 1e12, 3.4e38])
def test_the_largest_weights_beside_a_huge_exponent_have_a_finite_sum(size, mode):
    model = sketch(lambda x, w: log((exp(x) * w).sum()), shape=ROW)
    feeds = {"x": np.full(ROW, size, F32), "w": np.array([[3e38, 3e38, -75, 3e38]], F32)}
    assert_fixed(model, feeds, mode)


def test_beside_an_infinite_weight_the_other_shares_stay_zero(mode):
    model = sketch(lambda x, w: normalised(exp(x) * w), shape=ROW)
    feeds = {"x": np.array([[-90, 80, 0, 1]], F32), "w": np.array([[np.inf, 1, 2, 0]], F32)}
    np.testing.assert_array_equal(run(rewritten(model, mode).model, feeds), run(model, feeds))


@pytest.mark.parametrize(
    "use", [lambda p, w: p * w, lambda p, w: p @ w.T, lambda p, w: p / (1 / w)]
)
@pytest.mark.parametrize("term", [exp, lambda x: exp(x) * (x > -90).cast(F32)])
def test_a_large_factor_still_lifts_a_subnormal_share(term, use, mode):
    model = sketch(lambda x, w: use((t := term(x)) / t.sum(), w), shape=ROW)
    feeds = {"x": np.array([[9, -79.5, -80, 0]], F32), "w": np.array([[0, 1e37, 1e37, 0]], F32)}
    assert_kept(model, feeds, mode)


@pytest.mark.parametrize("power", [2, 5])
def test_a_sharpened_softmax_keeps_its_shift(power, mode):
    def share(x):
        return (p := softmax(x) ** power) / p.sum()

    high = {"x": np.array([[10000.293, 10001.189, 9998.1, 9999]], F32)}
    assert_kept(sketch(lambda x: log(share(x)), shape=ROW), high, mode, atol=5e-6)
    assert_kept(sketch(share, shape=ROW), {"x": np.array([[2.8e38, 2e38, 0, 1]], F32)}, mode)


@pytest.mark.parametrize("product", [lambda x, y: x * y * 2, lambda x, y: 2 * x * y])
def test_float16_squares_still_cancel_a_product(product, mode):
    model = sketch(lambda x, y: op.Sqrt(x * x - product(x, y) + y * y), F16, shape=ROW)
    (got,) = run_node_by_node(rewritten(model, mode).model, dict.fromkeys("xy", F16(WEIGHTS)))
    assert not got.any()


def test_the_logarithm_of_a_winning_share_keeps_its_digits(mode):
    model = sketch(lambda x, y: log((t := (1 - sigmoid(x)) * softmax(y)) / t.sum()), shape=ROW)
    assert_fixed(model, {"x": np.array([[20, 35, 37, 39]], F32), "y": WEIGHTS}, mode, atol=0)


@pytest.mark.parametrize(
    "rest",
    [
        lambda x: 1 - (1 - exp(x)),
        lambda x: 1 / (0.5 * (1 + op.Erf(x * -0.25))) - 1,
    ],
)
def test_what_is_taken_from_one_keeps_its_digits(rest, mode):
    assert_fixed(sketch(lambda x: log(rest(x)), shape=ROW), {"x": TAIL}, mode)


def test_the_logarithm_of_one_plus_erf_keeps_its_digits_near_zero(mode):
    feeds = {"x": np.array([[-9, 5e-8, -1e-4, 0.24]], F32)}
    assert_fixed(sketch(lambda x: log(1 + op.Erf(x)), shape=ROW), feeds, mode, atol=0)
