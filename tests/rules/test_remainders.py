"""What is left when huge terms cancel: it is right, or it is what the model gave."""

import numpy as np
import pytest
from harness import assert_fixed, assert_kept, is_right, rewritten, run, runs_of
from sketch import F32, exp, log, normalised, op, sigmoid, sketch
from truth import truth

FEEDS = {
    "x": np.array([[0.5, 13.383, 15.835, 38.016], [47.232, 50.866, 97.8, 170.5]], F32),
    "y": np.array([[1.5, -21.523, -32.561, 20], [-64.2, 4.287, -4.55, 129.2]], F32),
}
SHAPE = (2, 4)


def assert_right_or_the_models_own(form, mode, feeds=FEEDS, **tolerance):
    model = sketch(form, shape=feeds["x"].shape)
    feeds = {each.name: feeds[each.name] for each in model.graph.input}
    (before,), (true,) = run(model, feeds), truth(model, feeds)
    result = rewritten(model, mode)
    assert result.sites
    for (after,) in runs_of(result, feeds, mode):
        is_kept = (after == before) | (~np.isfinite(after) & ~np.isfinite(before))
        assert (is_right(after, true, **tolerance) | is_kept).all(), (before, after, true)


@pytest.mark.parametrize("root", [op.Sqrt, lambda a: a**0.25])
@pytest.mark.parametrize(
    "gap",
    [
        lambda x, y: exp(x) - exp(x) ** 2 / (exp(x) + exp(y)),
        lambda x, y: exp(x) - exp(x) * sigmoid(y),
        lambda x, y: exp(x) - exp(x) * op.Tanh(y),
    ],
)
def test_an_exponential_less_a_share_of_itself(root, gap, mode):
    assert_fixed(sketch(lambda x, y: root(gap(x, y)), shape=SHAPE), FEEDS, mode)


@pytest.mark.parametrize(
    "gap",
    [
        lambda x, y: exp(x) + exp(y) - op.Max(exp(x), exp(y)),
        lambda x, y: exp(x).sum() - exp(x).max(),
        lambda x, y: exp(x) + exp(y) - exp(x) * sigmoid(y),
    ],
)
def test_a_root_does_not_make_a_number_of_what_has_cancelled(gap, mode):
    assert_right_or_the_models_own(lambda x, y: op.Sqrt(gap(x, y)), mode, rtol=1e-3)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: op.Sqrt(exp(x) * exp(x) + 1) - exp(x),
        lambda x, y: (exp(x) - exp(y)) - exp(x),
        lambda x, y: (exp(x) - 1) - (exp(x) - exp(y)),
        lambda x, y: sigmoid(y) * exp(x).max() - exp(x),
        lambda x, y: exp(x) / (exp(y) + exp(-x)) - exp(x * 2),
    ],
)
def test_a_huge_site_that_cancels_does_not_leave_its_rounding(form, mode):
    assert_right_or_the_models_own(form, mode, rtol=1e-4)


def test_an_activation_is_centred_as_it_is():
    def centred(x, w):
        scaled = w * (sigmoid(x) / sigmoid(x).mean())
        return scaled - scaled.mean()

    assert [site.rule for site in rewritten(sketch(centred, shape=SHAPE)).sites] == ["exp-ratio"]


def test_a_remainder_of_zero_stays_in_the_domain_of_a_power(mode):
    model = sketch(lambda x, w: (w - (exp(x) * w).sum() / exp(x).sum()) ** 1.5, shape=(48, 2))
    x = np.stack([np.linspace(20, 80, 48), np.zeros(48)], 1).astype(F32)
    feeds = {"x": x, "w": np.tile(np.array([0.184, 0.9], F32), (48, 1))}
    is_number = ~np.isnan(run(model, feeds)[0])
    assert not np.isnan(run(rewritten(model, mode).model, feeds)[0][is_number]).any()


def test_a_subnormal_share_is_still_above_zero(mode):
    model = sketch(lambda x: (normalised(exp(x)) > 0).cast(F32), shape=(1, 3))
    assert_kept(model, {"x": np.array([[-11.46, 76.573, -19.7]], F32)}, mode)


@pytest.mark.parametrize("guard", [lambda p: p + 1e-12, lambda p: op.Clip(p, 1e-12, 1)])
def test_a_guarded_probability_that_a_site_is_divided_by(guard, mode):
    model = sketch(lambda x, y: log(sigmoid(y)) / guard(sigmoid(x)), shape=(1, 3))
    feeds = {"x": np.array([[-19.8, -25, 1]], F32), "y": np.array([[-30, -200, 2]], F32)}
    assert_fixed(model, feeds, mode)


def test_a_log_cosh_keeps_its_digits_in_a_quotient(mode):
    model = sketch(lambda x: log(op.Cosh(x)) / log(1 - op.Tanh(x) ** 2), shape=(1, 4))
    assert_fixed(model, {"x": np.array([[1e-5, -1e-3, 2, 100]], F32)}, mode)


def test_a_function_of_a_probability_that_vanishes_with_its_divisor(mode):
    model = sketch(lambda x: op.Tanh(1 - sigmoid(x)) / log(sigmoid(x)), shape=(1, 4))
    assert_fixed(model, {"x": np.array([[13.4, 38, 1, -200]], F32)}, mode)


def test_a_negated_softplus_keeps_the_sign_of_its_pole(mode):
    model = sketch(lambda x, w: w / -log(1 + exp(x)), shape=(1, 3))
    feeds = {"x": np.array([[-140, -30, 100]], F32), "w": np.ones((1, 3), F32)}
    assert_fixed(model, feeds, mode)


def test_a_huge_last_step_does_not_swallow_those_before_it(mode):
    def log_weights(x):
        depth = op.Softplus(x)
        return log(exp(-(op.CumSum(depth, np.int64(1)) - depth)) * (1 - exp(-depth)))

    feeds = {"x": np.array([[70, 60, 1e10], [0.7, 0.3, 1e10]], F32)}
    assert_fixed(sketch(log_weights, shape=(2, 3)), feeds, mode)


@pytest.mark.parametrize(
    "below", [lambda x: log(sigmoid(x)), lambda x: log(op.Softmax(x)), lambda x: 1 - sigmoid(x)]
)
def test_the_logarithm_of_a_sum_near_one_over_a_site(below, mode):
    x = np.array([[18, 17, 19.5, 18], [30, 25, 20, 22], [1, -2, 0.5, 3]], F32)
    feeds = {"x": x, "y": np.array([[19, 0, 1, -3], [24, 2, 1, -30], [-200, 1, 2, 3]], F32)}
    assert_right_or_the_models_own(
        lambda x, y: log((sigmoid(x) * op.Softmax(x)).sum()) / below(y), mode, feeds, rtol=1e-3
    )
