"""Sites in which terms or factors cancel or vanish, and those that are only partly cured."""

import numpy as np
import pytest
from harness import assert_fixed, assert_kept, is_right, rewritten, run
from sketch import F16, F32, exp, log, op, sigmoid, sketch, softmax
from truth import truth

WEIGHTS = np.array([[1.5, 0.9, 0.56, 0.52]], F32)
ROW = (1, 4)


@pytest.mark.parametrize("source", [sigmoid, softmax])
def test_a_matrix_product_takes_in_the_quotient_that_it_cancels(source, mode):
    model = sketch(lambda x, w: source(x) @ (w / source(x)).T, shape=ROW)
    assert_fixed(model, {"x": np.array([[3, -200, 0, -120]], F32), "w": WEIGHTS}, mode)


@pytest.mark.parametrize("choose", [op.Max, lambda a, b: op.Where(WEIGHTS > 0.6, a, b)])
def test_one_is_taken_from_a_chosen_exponential_without_cancelling(choose, mode):
    model = sketch(lambda x, y: log((e := choose(exp(x), exp(y))) * e - e), shape=ROW)
    x = np.array([[5e-8, 100, 3e-7, 1e-20]], F32)
    assert_fixed(model, {"x": x, "y": x * 2}, mode)


def test_a_winner_keeps_the_digits_of_its_logarithm_under_another(mode):
    model = sketch(lambda x: log(-log(softmax(x))), shape=ROW)
    assert_fixed(model, {"x": np.array([[15, -200, 0, -3]], F32)}, mode)


def test_a_difference_from_one_with_no_identity_is_only_a_log1p(mode):
    model = sketch(lambda x, y: log(1 - exp(x) * sigmoid(y)), shape=ROW)
    assert [site.rule for site in rewritten(model, mode).sites] == ["exp-ratio", "log1p"]


@pytest.mark.parametrize(
    "quotient",
    [
        lambda x, w: op.Reciprocal(exp(x) * w),
        lambda x, w: op.Reshape(softmax(x) / w, [2, 2]),
    ],
)
def test_the_root_of_a_quotient_by_zero_has_no_sign_to_lose(quotient, mode):
    model = sketch(lambda x, w: log(quotient(x, w) ** -0.5), shape=ROW)
    assert_kept(model, {"x": WEIGHTS, "w": np.array([[0.0, -0.0, 1, 2]], F32)}, mode)


def test_the_logarithm_of_a_huge_negative_quotient_stays_nan(mode):
    model = sketch(lambda x, w: log((exp(x) + sigmoid(w)) / w), shape=ROW)
    feeds = {"x": WEIGHTS * 1e9, "w": -WEIGHTS}
    assert np.isnan(run(rewritten(model, mode).model, feeds)[0]).all()


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: log(exp(x) - sigmoid(y)),
        lambda x, y: log(exp(x) - (1 - op.Tanh(x) ** 2)),
        lambda x, y: log((1 - op.Tanh(y) ** 2) + exp(x) - 1),
        lambda x, y: log(exp(x) - sigmoid(y) * sigmoid(y * 2)),
        lambda x, y: exp(x * 0.5) / (exp(x) - sigmoid(y)),
    ],
)
def test_terms_near_one_cancel_without_losing_digits(form, mode):
    model = sketch(form, shape=ROW)
    feeds = {"x": np.array([[7e-8, 1e-20, 100, 0.7]], F32), "y": np.array([[17, 50, 3, -1]], F32)}
    assert_fixed(model, feeds, mode)


def test_a_subtraction_that_leaves_only_rounding_keeps_the_value_that_the_model_had(mode):
    model = sketch(lambda a, b: log(exp(a) @ exp(b) - 1), shape=(2, 2))
    a = np.array([[4.3e-7, 46.8], [100, 3]], F32)
    feeds = {"a": a, "b": np.array([[0, 0], [-9e5, -9e5]], F32)}
    before, true = run(model, feeds)[0], truth(model, feeds)[0]
    after = run(rewritten(model, mode).model, feeds)[0]
    assert np.isfinite(before[0]).all() and (after[0] == before[0]).all()
    assert np.isinf(before[1]).all() and is_right(after[1], true[1]).all()


def test_a_difference_of_probabilities_that_a_huge_factor_lifts_is_right_or_nan(mode):
    model = sketch(lambda x, y: (exp(x) / (exp(x) + softmax(y)) - softmax(y)) * exp(x), shape=ROW)
    feeds = {"x": np.full(ROW, 300, F32), "y": np.array([[0, -1e4, -1e4, -1e4]], F32)}
    after, true = run(rewritten(model, mode).model, feeds)[0], truth(model, feeds)[0]
    assert (is_right(after, true) | np.isnan(after)).all()


@pytest.mark.parametrize("extreme", ["ReduceMin", "ReduceMax"])
def test_an_exponential_over_its_extreme_is_exactly_one_there(extreme, mode):
    model = sketch(lambda x: exp(x) / exp(x).reduce(extreme), shape=(200, 2))
    x = np.random.default_rng(0).normal(size=(200, 2)).astype(F32) * 30
    assert (run(rewritten(model, mode).model, {"x": x})[0] == 1).any(axis=1).all()


def test_a_site_that_can_still_cancel_is_called_partial(mode):
    def site(form):
        return rewritten(sketch(form, shape=ROW), mode).sites[-1].after

    assert "partial cure" in site(lambda x, y: log(exp(x) - sigmoid(y) * 0.5))
    assert "partial cure" in site(lambda x, y: exp(x) / (exp(x) - sigmoid(y) * 0.5))
    assert "partial" not in site(lambda x, y: log(exp(x) + sigmoid(y) * 0.5))
    assert "partial" not in site(lambda x, y: log(exp(x) - exp(y)))


@pytest.mark.parametrize("sign", [1, -3])
def test_one_less_a_share_is_the_share_of_the_others(sign, mode):
    def form(x, y):
        share = softmax(x) / (softmax(x) + exp(y))
        return log((1 - share if sign > 0 else share - 1) * sign)

    feeds = {"x": WEIGHTS, "y": np.array([[-37, -200, 0, 100]], F32)}
    assert_fixed(sketch(form, shape=ROW), feeds, mode)


def test_a_negative_factor_does_not_hide_that_a_difference_overflows(mode):
    model = sketch(lambda x, y: log((1 - exp(x) * sigmoid(y)) * -3), shape=ROW)
    assert_fixed(model, {"x": np.array([[2, 100, 300, 5]], F32), "y": WEIGHTS}, mode)


def test_an_inverse_root_of_a_share_near_one_keeps_the_digits_of_its_logarithm(mode):
    def form(x):
        tail = 0.5 * (1 + op.Erf(-x))
        return log((tail / tail.sum()) ** -0.5)

    feeds = {"x": np.array([[6.4, 4.4, 5.9, 7]], F32)}
    assert_fixed(sketch(form, shape=ROW), feeds, mode, rtol=1e-4, atol=0)


def test_a_probability_that_is_added_to_its_complement_is_left_to_cancel(mode):
    model = sketch(lambda x: log((1 - (p := softmax(x) * softmax(x))) + p), shape=ROW)
    feeds = {"x": WEIGHTS}
    assert (run(rewritten(model, mode).model, feeds)[0] == run(model, feeds)[0]).all()


def test_the_only_weighted_share_has_a_logarithm_of_exactly_zero(mode):
    model = sketch(lambda x, z: log((t := (exp(z) + 1e-3) * softmax(x)) / t.sum()), shape=(50, 2))
    x, z = np.random.default_rng(0).normal(size=(2, 50, 2)).astype(F32)
    feeds = {"x": x + np.array([0, -1e4], F32), "z": z}
    assert (run(rewritten(model, mode).model, feeds)[0][:, 0] == 0).all()


def test_a_new_form_is_not_taken_apart_for_the_sake_of_its_reader():
    def form(x, z):
        return op.Sum(*[(exp(z - z.max()) * log(1 + exp(x))) ** -0.5] * 3)

    assert [site.rule for site in rewritten(sketch(form, F16, shape=ROW)).sites] == ["softplus"]
