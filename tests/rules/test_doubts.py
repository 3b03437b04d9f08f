"""Sites that read, or make, a value that may be all error. None becomes a wrong number."""

import numpy as np
import pytest
from harness import (
    assert_fixed,
    assert_kept,
    assert_right_or_as_it_was,
    is_right,
    rewritten,
    run,
    runs_of,
)
from sketch import F16, F32, F64, exp, log, op, row, sigmoid, sketch, softmax
from truth import truth

from onnx_stable._analysis.idioms import is_unless_nan
from onnx_stable._graph.graph import Graph

ROW = (1, 4)


@pytest.mark.parametrize("product", [lambda y: y.reduce("ReduceProd"), lambda y: y * y.T.T])
def test_an_addend_that_has_underflowed(product, mode):
    model = sketch(lambda x, y: log(exp(x) + product(y)), shape=(2, 3))
    feeds = {"x": np.array([[-500] * 3, [500] * 3], F32), "y": np.full((2, 3), 1e-30, F32)}
    result = assert_right_or_as_it_was(model, feeds, mode, feeds["x"] > 0)
    assert "partial cure" in result.sites[-1].after


@pytest.mark.parametrize(
    "form",
    [
        lambda x, a, b: log(sigmoid(x) * (a * b)),
        lambda x, a, b: exp(-x) * (a * b) / (exp(-x) * (a * b) + 1),
    ],
)
def test_a_factor_that_has_underflowed(form, mode):
    tiny = row(1.3e-22, 1e-30, 2, 3)
    feeds = {"x": row(-200, -300, -200, -300), "a": tiny, "b": tiny}
    assert_right_or_as_it_was(sketch(form, shape=ROW), feeds, mode, tiny > 1)


def test_a_logarithm_that_has_underflowed_as_a_factor(mode):
    model = sketch(lambda x, y: log((sigmoid(x) * log(0.5 * (1 + op.Erf(y)))) ** 2), shape=ROW)
    feeds = {"x": row(-200, -200, -200, -300), "y": row(9.944, 9.9, 0.5, -1)}
    assert_right_or_as_it_was(model, feeds, mode, feeds["y"] < 1)


def test_a_factor_of_zero_has_lost_nothing(mode):
    model = sketch(lambda x, a, b: log(exp(x) + a * b), shape=ROW)
    feeds = {"x": row(-500, -500, 500, 0), "a": row(0, 3, 0, 1), "b": row(2, 0, 0, 1)}
    assert_fixed(model, feeds, mode)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, a, b: log((exp(x) * (a * b)).sum()),
        lambda x, a, b: log(sigmoid(x) * (a * (b > 0).cast(F32))),
        lambda x, a, b: log(sigmoid(x) * (a * 0.25)),
        lambda x, a, b: log(sigmoid(x) * (op.Sin(sigmoid(a)) + 2)),
        lambda x, a, b: (a * b) * sigmoid(x) * (1 - sigmoid(x)),
        lambda x, a, b: (exp(x) * op.Tanh(sigmoid(a) * b)).sum() / exp(x).sum(),
    ],
)
def test_everyday_weights_are_computed_once(form, mode):
    result = rewritten(sketch(form, shape=ROW), mode)
    assert result.sites and not result.skipped
    assert not any(map(is_unless_nan, Graph(result.model).live))


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: log(exp(x) + op.Relu(exp(y * -1e4) * y)),
        lambda x, y: log(sigmoid(x) / op.Sin(1 - sigmoid(y))),
    ],
)
def test_an_unreadable_function_of_a_probability_is_not_magnified(form, dtype, mode):
    result = rewritten(sketch(form, dtype, shape=ROW), mode)
    output = result.model.graph.output[0].name
    assert output not in [site.output for site in result.sites if site.rule.startswith("log-")]
    assert any("better than a wrong number" in each.reason for each in result.skipped)


def test_differences_that_cancel_only_in_their_sum(mode):
    model = sketch(lambda x, y: exp(x) / (1 - (softmax(y) + softmax(y) * 3)).sum(), shape=ROW)
    feeds = {"x": row(-200, 100, 0, 1), "y": row(0, 0, -40, -50) + row(1e-3, 0, 0, 0)}
    (before,), (after,) = run(model, feeds), run(rewritten(model, mode).model, feeds)
    np.testing.assert_array_equal(after, before)


def test_a_total_near_one_has_no_complement_to_keep(mode):
    model = sketch(lambda x, y: log(1 - softmax(x) / softmax(y).sum()), shape=ROW)
    feeds = {"x": row(-34.1, -4.7, 32.3, 0), "y": row(0.48652, 0.475945, 0.258274, -1e4)}
    (true,), (before,) = truth(model, feeds), run(model, feeds)
    (after,) = run(rewritten(model, mode).model, feeds)
    assert (is_right(after, true) | (after == before) | ~np.isfinite(after)).all()


def test_the_value_that_is_kept_is_not_fed_by_another_site(mode):
    model = sketch(lambda z, y: log(exp(z) * ((1 - op.Erf(y)) * 1) - exp(-z)), shape=ROW)
    feeds = {"z": row(-5.9e-9, 1e-8, -2e-8, 0), "y": row(-1.1e-7, -1.2e-7, -2e-7, -3e-7)}
    (before,), (after,) = run(model, feeds), run(rewritten(model, mode).model, feeds)
    assert np.isfinite(before).all()
    np.testing.assert_array_equal(after, before)


def test_a_float16_value_that_is_kept_stays_in_float32(mode):
    def form(y):
        least = op.Expand(exp(y - y.max()).reduce("ReduceMin"), [1, 4])
        weighted = least * (least / least) ** 3
        return weighted / weighted.sum()

    feeds = {"y": row(14.8, -10.7, 1, 3, dtype=F16)}
    assert_kept(sketch(form, F16, shape=ROW), feeds, mode)


@pytest.mark.parametrize(
    "make", [lambda x, y: op.Where(y > 0, exp(x), exp(y)), lambda x, y: exp(x).sum() * exp(y)]
)
def test_a_factor_that_cancels_past_a_choice_or_a_sum_leaves_its_nan(make, mode):
    model = sketch(lambda x, y: (p := make(x, y)) / p, shape=ROW)
    result = rewritten(model, mode)
    feeds = {"x": row(np.nan, 1, 2, 3), "y": row(1, 1, -1, 2)}
    np.testing.assert_array_equal(run(result.model, feeds)[0], run(model, feeds)[0])
    assert_fixed(model, feeds | {"x": row(100, 1, 2, 3)}, mode)


@pytest.mark.parametrize("make", [lambda x: 0.5 * (1 + op.Erf(x)), lambda x: 1 - op.Tanh(x) ** 2])
def test_a_complement_that_cancels_leaves_its_nan(make, mode):
    model = sketch(lambda x, w: (p := make(x)) * w / p, shape=ROW)
    feeds = {"x": row(np.nan, 1, -9, 3), "w": row(1, 2, 3, 4)}
    (after,) = run(rewritten(model, mode).model, feeds)
    np.testing.assert_array_equal(after, row(np.nan, 2, 3, 4))


@pytest.mark.parametrize(
    "form", [lambda x, y: log(y + exp(x) - y), lambda x, y: log(exp(x + y)) - log(exp(x + y))]
)
def test_an_addend_that_cancels_leaves_its_nan(form, mode):
    feeds = {"x": row(1, 1, 2, 3), "y": row(np.nan, 1, -1, 2)}
    result = rewritten(sketch(form, shape=ROW), mode)
    assert result.sites
    assert np.isnan(run(result.model, feeds)[0]).tolist() == [[True, False, False, False]]


def test_a_quotient_that_is_mended_is_no_product_in_doubt(mode):
    model = sketch(lambda x: log(softmax(x) * (softmax(x) / softmax(x)).sum()), shape=ROW)
    assert_fixed(model, {"x": row(0, -300, 1, 2)}, mode)


def test_the_value_that_is_kept_is_not_fed_through_a_plain_tensor_either(mode):
    def form(x):
        terms = exp(-x) * (log(softmax(x)) - log(softmax(x)) + exp(x - x.max()))
        return terms / terms.sum()

    model, feeds = sketch(form, shape=ROW), {"x": row(-60, 62, -61, 59)}
    (after,), (true,) = run(rewritten(model, mode).model, feeds), truth(model, feeds)
    assert (is_right(after, true) | np.isnan(after)).all()


def test_a_product_that_was_subnormal_on_its_way(mode):
    model = sketch(lambda x: log(x.reduce("ReduceProd")), shape=ROW)
    assert_fixed(model, {"x": row(1.7e-3, 5.15e-42, 5.8e13, 2)}, mode)


def test_what_fills_in_for_a_missing_value_is_still_mended(mode):
    model = sketch(lambda x, a: op.Where(op.IsNaN(a), log(sigmoid(x)) * 2, a), shape=ROW)
    feeds = {"x": row(-200, -30, 0, 1), "a": row(np.nan, np.nan, 1, 2)}
    (after,) = run(rewritten(model, mode).model, feeds)
    np.testing.assert_allclose(after, row(-400, -60, 1, 2), rtol=1e-6)


def test_no_part_is_mended_where_a_rough_logarithm_is_magnified(mode):
    def form(x, y):
        total = sigmoid(x) + exp(y)
        return log(total * log(total))

    result = rewritten(sketch(form, shape=ROW), mode)
    assert not result.sites
    assert all("better than a wrong number" in each.reason for each in result.skipped)


def test_an_addend_with_a_sign_of_its_own_can_cancel(mode):
    def form(z):
        part = op.Where(np.array([True, False, True, False]), exp(z), exp(z * 3)) / (exp(z) - 1)
        return part / (part + exp(z))

    feeds = {"z": row(-21.7, 200, -25, 100)}
    assert_right_or_as_it_was(sketch(form, shape=ROW), feeds, mode, feeds["z"] > 0)


def test_an_unreadable_divisor_inside_a_product_is_left_alone(mode):
    model = sketch(lambda x: log((d := op.Atan(exp(x))) @ (exp(x) / d).T), shape=(3, 3))
    assert any("better than a wrong number" in x.reason for x in rewritten(model, mode).skipped)


def test_a_logarithm_stays_beside_one_that_cannot_be_mended(mode):
    model = sketch(lambda x, y: log(exp(x) * 2 + op.Sin(sigmoid(y))) - log(exp(x)), F16, shape=ROW)
    result = rewritten(model, mode)
    assert result.skipped and not result.sites


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_mask_over_itself_is_not_one(dtype, mode):
    model = sketch(lambda x, w: (t := exp(x) * w) / t, dtype, shape=ROW)
    feeds = {"x": row(200, 1, 2, -200, dtype=dtype), "w": row(3, 0, np.nan, -2, dtype=dtype)}
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        np.testing.assert_array_equal(after, row(1, np.nan, np.nan, 1))


def test_a_nan_that_cancels_is_kept_though_a_minimum_passes_it_over(mode):
    model = sketch(lambda x: log(((p := sigmoid(x)) - p) + p.reduce("ReduceMin")), shape=ROW)
    (after,) = run(rewritten(model, mode).model, {"x": row(-200, 1, np.nan, 2)})
    assert np.isnan(after[0, 2])


@pytest.mark.parametrize(
    "choose", [lambda p: p.reduce("ReduceMin"), lambda p: op.Gather(p, [0], axis=1)]
)
@pytest.mark.parametrize("make", [sigmoid, softmax])
def test_a_probability_over_itself_has_a_logarithm_of_exactly_zero(make, choose, mode):
    model = sketch(lambda x: log((p := make(x)) / choose(p)), shape=(200, 4))
    x = np.sort(np.random.default_rng(0).normal(0, 3, (200, 4)).astype(F32))
    for (after,) in runs_of(rewritten(model, mode), {"x": x}, mode):
        assert not after[:, 0].any()


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("log1m", [lambda t: log(1 - t), lambda t: log(-t + 1)])
def test_one_less_a_product_of_probabilities_keeps_both_tails(log1m, dtype, mode):
    model = sketch(lambda x, y: log1m(sigmoid(x) * sigmoid(y)), dtype, shape=ROW)
    feeds = {"x": row(-20, 200, 0.3, -np.inf, dtype=dtype), "y": row(-25, 300, 2, 1, dtype=dtype)}
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        np.testing.assert_allclose(after, truth(model, feeds)[0].astype(float), rtol=2e-6)


@pytest.mark.parametrize(
    "gap",
    [lambda x: exp(x) - 1, lambda x: 1 - exp(x), lambda x: exp(-x) - 1, lambda x: 1 - exp(-x)],
)
@pytest.mark.parametrize("above", [sigmoid, op.Abs])
def test_a_pole_keeps_its_sign(above, gap, mode):
    model = sketch(lambda x, y: above(y) / gap(x), shape=ROW)
    feeds = {"x": row(0, -0.0, 1, 2), "y": row(1, 2, 3, 4)}
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        np.testing.assert_array_equal(after[0, :2], np.inf)


@pytest.mark.parametrize("op_name", ["ReduceMax", "ReduceMin"])
def test_an_extreme_does_not_pass_over_an_element_that_is_lost(op_name, mode):
    def form(x, y):
        product = exp(x * -0.5) @ exp(y * 1.5)
        return log(product + product.reduce(op_name))

    model = sketch(form, shape=(2, 2))
    x = np.array([[-3e30, 0], [-100, -200]], F32)
    y = np.array([[0, -1e30], [-200, 1]], F32)
    feeds = {"x": x, "y": y}
    cured = np.array([[False, False], [True, True]])
    (true,) = truth(model, feeds)
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        assert is_right(after, true)[cured].all()
        assert (is_right(after, true) | ~np.isfinite(after)).all()


@pytest.mark.parametrize("opset", [7, 8])
def test_without_a_where_a_site_in_doubt_is_left_alone(opset):
    result = rewritten(sketch(lambda x, a, b: log(exp(x) + a * b), opset=opset, shape=ROW))
    assert not result.sites and "export at a newer opset" in result.skipped[0].reason


@pytest.mark.parametrize("dtype", [F16, F32])
def test_one_less_a_weighted_share_is_the_share_of_the_others(dtype, mode):
    model = sketch(lambda x, w: log(1 - (t := exp(x) * op.Abs(w)) / t.sum()), dtype, shape=(2, 3))
    x, w = [[30, 1, -2], [200, 0, 300]], [[0.5, 2, 3], [1, 4, 0]]
    assert_fixed(model, {"x": np.array(x, dtype), "w": np.array(w, dtype)}, mode)


def test_a_pole_at_the_logarithm_of_an_exponential_keeps_its_sign(mode):
    model = sketch(lambda x, y: y / log(exp(-x)), shape=ROW)
    feeds = {"x": row(0, -0.0, 200, -200), "y": row(1, 2, 200, 200)}
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        np.testing.assert_array_equal(after, row(np.inf, np.inf, -1, 1))


def test_the_logarithm_of_a_maximum_less_that_of_its_winner_is_exactly_zero(mode):
    def form(y):
        p = exp(y) / (1 + exp(y))
        return log(op.Max(p, softmax(y))) - log(p)

    model = sketch(form, shape=(200, 4))
    feeds = {"y": np.random.default_rng(0).normal(0, 3, (200, 4)).astype(F32)}
    is_zero = truth(model, feeds)[0] == 0
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        assert is_zero.any() and not after[is_zero].any()


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: log((p := sigmoid(y)) * (s := log(1 + exp(x))) - s * p.T) - log(s),
        lambda x, y: (t := exp(x) * (log(exp(x) + exp(y)) - log(softmax(y)))) / t.sum(),
    ],
)
def test_no_logarithm_is_mended_beside_what_has_to_stay(form, mode):
    result = rewritten(sketch(form, shape=(3, 3)), mode)
    assert result.skipped and not result.sites


def test_a_product_along_an_axis_passes_on_the_doubt_in_its_factors():
    model = sketch(lambda x, y: log(exp(x) + (op.Sin(sigmoid(y)) + exp(x)).reduce("ReduceProd")))
    result = rewritten(model)
    assert not result.sites and "no stable form" in result.skipped[-1].reason


@pytest.mark.parametrize("divided", [lambda a, b: a * op.Reciprocal(b), lambda a, b: a * b**-1])
def test_a_formula_is_held_whole_however_its_division_is_spelled(divided):
    model = sketch(lambda x, y: divided(exp(x), exp(x) * log(sigmoid(x) + sigmoid(y))))
    assert not rewritten(model).sites


def test_a_logarithm_that_is_held_is_not_taken_for_mended():
    """Each round once found new sites in the last one's forms, until memory ran out."""

    def form(x, y):
        a = log((y * exp(x)).sum())
        b = log(a * (0.5 * (1 + op.Erf(a * 0.70710678))) + 0.3989423 * exp(-0.5 * a * a))
        return log(1 + b) / b

    result = rewritten(sketch(form))
    assert [site.rule for site in result.sites] == ["exprel"]
    assert len(result.model.graph.node) < 100


def test_the_optimiser_keeps_a_float64_error_that_is_added(mode):
    model = sketch(
        lambda x, a: op.Min(exp(x), exp(x) * a + exp(x * 2) * a) / exp(x), F64, shape=(1, 2)
    )
    feeds = {"x": np.array([[-2000.0, 1]]), "a": np.full((1, 2), 0.25)}
    (after,) = run(rewritten(model, mode).model, feeds)
    assert np.isnan(after[0, 0]) or after[0, 0] == pytest.approx(0.25)


def test_a_winner_whose_logarithm_a_divisor_lifts(mode):
    model = sketch(lambda x, y: op.LogSoftmax(x, axis=-1) / sigmoid(y), shape=(1, 2))
    feeds = {"x": row(0, -30), "y": row(-40, -40)}
    assert_right_or_as_it_was(model, feeds, mode, feeds["x"] < 0)


def test_plateaus_that_cancel_along_an_axis(mode):
    def form(x, y):
        return sigmoid(-y).max() / op.Where(x > 0, sigmoid(x) - 1 - sigmoid(y), sigmoid(y)).sum()

    model = sketch(form, shape=(1, 2))
    for feeds in ({"x": row(26, -27), "y": row(25, 28)}, {"x": row(26, -27), "y": row(28, 25)}):
        (before,), (after,) = run(model, feeds), run(rewritten(model, mode).model, feeds)
        is_kept = (after == before) | np.isnan(after)
        assert (is_right(after, truth(model, feeds)[0]) | is_kept).all()


def test_a_factor_that_cancels_in_a_moved_operand_leaves_its_nan(mode):
    def form(x, y):
        return log((t := softmax(x) * exp(y)) @ (softmax(x) / t).T)

    feeds = {"x": np.array([[np.nan, 0], [1, 2]], F32), "y": np.zeros((2, 2), F32)}
    (after,) = run(rewritten(sketch(form, shape=(2, 2)), mode).model, feeds)
    np.testing.assert_allclose(after, [[np.nan] * 2, [np.nan, 0]], atol=1e-6)
