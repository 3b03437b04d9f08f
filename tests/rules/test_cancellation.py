"""Sites in which terms or factors cancel or vanish, and those that are only partly cured."""

import numpy as np
import pytest
from harness import assert_fixed, assert_kept, is_right, rewritten, run
from sketch import F16, F32, exp, log, normalised, op, sigmoid, sketch, softmax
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


def test_a_power_of_a_softmax_does_not_round_its_logits(mode):
    def form(x, z):
        share = normalised((softmax(z) ** 2) ** 5 * exp(x))
        return log(share + op.Pad(op.Slice(share, [1], [6], [1]), [0, 1, 0, 0]))

    x, z = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 8, 6)).astype(F32)
    assert_kept(sketch(form), {"x": x, "z": z + 700}, mode)


def test_unequal_exponents_in_the_thousands_cancel_exactly(mode):
    def form(x, y):
        ratio = op.Max(sigmoid(y), e := exp(x - x.max())) / e
        return op.Max(ratio, sigmoid(y)) / ratio

    x, y = np.random.default_rng(0).uniform(-1e4, -1e3, (2, 8, 6)).astype(F32)
    assert_fixed(sketch(form), {"x": x * 3, "y": y / 2}, mode)


def test_a_gaussian_tail_that_a_matrix_product_divides_out(mode):
    model = sketch(lambda x, y: (q := 1 - 0.5 * (1 + op.Erf(y))) @ (softmax(x) / q).T, shape=(1, 3))
    x, y = [[39.9152, 34.3246, 39.0983]], [[36.9624, 36.737, 39.2322]]
    assert_fixed(model, {"x": np.array(x, F32), "y": np.array(y, F32)}, mode)


def test_float16_does_not_round_an_exponent_that_cancels(mode):
    def form(x, y):
        p = (e := exp(x - x.max())) / (1 + e) / x
        return log(p @ (softmax(y) / p).T)

    x = [[120.75, 0.34, 120.625], [120.625, 0.28, 120.6875], [120.6875, 0.15, 120.5]]
    feeds = {"x": np.array(x, F16), "y": np.array([[60.65625, 60.53125, 60.71875]] * 3, F16)}
    assert_fixed(sketch(form, F16, shape=(3, 3)), feeds, mode)


def test_a_share_whose_weights_and_logits_are_the_largest_numbers(mode):
    model = sketch(lambda x: log(normalised(softmax(x) * op.Abs(x))), shape=ROW)
    assert_fixed(model, {"x": np.array([[3.4e38, 3.4e38, 3e38, 1]], F32)}, mode)


def test_logits_that_a_share_holds_twice_are_not_doubled(mode):
    model = sketch(lambda x: normalised(softmax(x) * exp(x)), shape=ROW)
    assert_fixed(model, {"x": np.array([[3e38, 2e38, 0, -1e38]], F32)}, mode)


def test_one_less_the_root_of_a_probability(mode):
    model = sketch(lambda x: log(1 - op.Sqrt(1 - sigmoid(x))), shape=ROW)
    assert_fixed(model, {"x": np.array([[-99.4569, -300, 0, 20]], F32)}, mode)


@pytest.mark.parametrize("power", [2, -3])
def test_the_logarithm_of_a_power_near_one_keeps_its_digits(power, mode):
    model = sketch(lambda x, y: log((1 - (1 - op.Tanh(x) ** 2) * exp(y)) ** power), shape=ROW)
    x, y = [[86.5, 60, 3, 0.5]], [[89.25, 110, 0, -0.5]]
    feeds = {"x": np.array(x, F32), "y": np.array(y, F32)}
    assert_fixed(model, feeds, mode, atol=0)


def test_a_logarithm_that_only_cancels_is_no_site():
    assert not rewritten(sketch(lambda x, y: log(op.Abs(y) - exp(x)))).sites


@pytest.mark.parametrize(
    "parts", [lambda y, z: (sigmoid(y), sigmoid(z)), lambda y, z: (1, softmax(z))]
)
def test_a_gated_mixture(parts, mode):
    def form(x, y, z):
        first, second = parts(y, z)
        return log(sigmoid(x) * first + (1 - sigmoid(x)) * second)

    sizes = [-np.inf, -1e30, -200, -17, -1, 0, 0.3, 4, 17, 200, 1e30, np.inf]
    grid = np.array(np.meshgrid(sizes, sizes, sizes[1:-1]), F32).reshape(3, -1, 4)
    assert_fixed(sketch(form, shape=("rows", 4)), dict(zip("xyz", grid, strict=True)), mode)


def test_a_gated_mixture_keeps_the_digits_of_a_logarithm_near_zero(mode):
    model = sketch(lambda x, y, z: log(sigmoid(x) * sigmoid(y) + (1 - sigmoid(x)) * sigmoid(z)))
    x = np.array([[8, 12, 20, 40, -15, -30]], F32)
    assert_fixed(model, {"x": x, "y": x + 1, "z": -x / 2 - 1}, mode, atol=0)


def test_a_quotient_by_a_probability_of_zero_has_no_sign_to_lose(mode):
    model = sketch(lambda x, w: log(op.Abs(w) / ((1 - sigmoid(x)) - 1)), shape=ROW)
    assert_kept(model, {"x": np.full(ROW, -np.inf, F32), "w": WEIGHTS}, mode)


def test_a_larger_site_does_not_take_the_logarithm_of_an_increment_apart(mode):
    def form(x, y):
        p = sigmoid(y)
        return p * ((log(p) - log(p + p * 1e-6)) / softmax(x)).reduce("ReduceProd")

    feeds = {"x": np.array([[0, -1, -60]], F32), "y": np.array([[-2, -28.35, -30.3]], F32)}
    assert_fixed(sketch(form, shape=(1, 3)), feeds, mode, atol=0)


def test_logits_that_arrive_beside_a_mask_keep_their_fractions(mode):
    def form(x):
        return log(normalised(softmax(op.Where(np.arange(6) < 3, x, -1e4)) * softmax(x)))

    x = np.random.default_rng(0).uniform(-1e4, -9998, (8, 6)).astype(F32)
    assert_kept(sketch(form), {"x": x}, mode)


def test_a_product_along_an_axis_over_one_of_its_factors(mode):
    model = sketch(lambda x: sigmoid(x).reduce("ReduceProd") / sigmoid(x))
    x = np.random.default_rng(0).normal(size=(8, 6)).astype(F32)
    x[:, 1] -= 900
    assert_fixed(model, {"x": x}, mode, atol=0)


def normal_tail(x):
    return 0.5 * (1 + op.Erf(x * -0.75))


@pytest.mark.parametrize("marginal", [sigmoid, softmax, normal_tail, op.Softplus])
def test_a_factor_that_two_logarithms_share_cancels_before_it_is_rounded(marginal, mode):
    model = sketch(lambda x, y: log(marginal(x) * sigmoid(y)) - log(marginal(x)), shape=ROW)
    feeds = {"x": np.array([[-900, 30, -300, 0]], F32), "y": np.array([[9, 12, 0, -200]], F32)}
    assert_fixed(model, feeds, mode, atol=0)


def test_that_factor_keeps_its_nan(mode):
    model = sketch(lambda x, y: log(sigmoid(x) * sigmoid(y)) - log(sigmoid(x)), shape=ROW)
    (got,) = run(
        rewritten(model, mode).model, {"x": WEIGHTS * F32([1, np.nan, 1, 1]), "y": WEIGHTS}
    )
    assert np.isnan(got).tolist() == [[False, True, False, False]]


LEADING_SHARES = {
    "of a sum along an axis": lambda x, w: log(normalised(w * sigmoid(x))),
    "of two terms": lambda x, w: log((t := w * sigmoid(x)) / (t + sigmoid(x - 12))),
    "that a cancelled term had broadcast": lambda x, w: log(
        normalised(op.Max(normal_tail(-x * 0.0625), -exp(w)))
    ),
}


@pytest.mark.parametrize("name", LEADING_SHARES)
def test_a_leading_share_keeps_its_digits_whatever_the_signs(name, mode):
    model = sketch(LEADING_SHARES[name], shape=("rows", "columns"))
    x = np.array([[-200, -214, -215, -290], [-120, -140, -100, -160]], F32)
    w = np.array([[-2, 1, -3, -0.5], [3, -1, 0.25, 1]], F32)
    assert_fixed(model, {"x": x, "w": w}, mode, atol=1e-37)


CLAMPED_BELOW_ZERO = {
    "a floor under a logarithm": lambda x: log(-op.Max(log(sigmoid(x)), -100)),
    "one over what it clips": lambda x: op.Clip(sigmoid(x) * -3, -1, 1) / sigmoid(x),
    "a clip of a negative multiple": lambda x: log(op.Clip(sigmoid(x) * -3, -1, 1) ** 2),
}


@pytest.mark.parametrize("name", CLAMPED_BELOW_ZERO)
def test_a_negative_term_is_read_through_its_clamp(name, mode):
    model = sketch(CLAMPED_BELOW_ZERO[name], shape=ROW)
    assert_fixed(model, {"x": np.array([[-200, -1, 30, 200]], F32)}, mode)
