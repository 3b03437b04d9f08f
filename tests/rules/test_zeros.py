"""Differences and logarithms near 0, where the model's own parts have no digits left."""

import numpy as np
import pytest
from harness import assert_fixed, assert_kept, is_right, rewritten, run, runs_of
from sketch import (
    F16,
    F32,
    cdf,
    exp,
    log,
    normalised,
    op,
    row,
    running,
    sigmoid,
    sketch,
    softmax,
    softplus,
    tanh,
)
from truth import truth

import onnx_stable


def product(p):
    return p.reduce("ReduceProd")


CURED = {
    "complementary log-log": (lambda x, y: log(1 - exp(-exp(x))) + y, (-200, -103, -20), (0, 0, 0)),
    "zero-order hold": (
        lambda x, y: (1 - exp(-exp(x) * softplus(y))) / exp(x),
        (-200, -103, -5),
        (1, 2, 3),
    ),
    "a rate over its sinh": (
        lambda x, y: log(exp(x) / (exp(exp(x)) - exp(-exp(x)))) + y,
        (-200, -103, 1),
        (0, 0, 0),
    ),
    "a gated decay": (lambda x, y: log(1 - exp(-8 * sigmoid(x))) + y, (-30, -14, 2), (0, 0, 0)),
    "logistic increment": (
        lambda x, y: log(sigmoid(x + exp(y)) - sigmoid(x)),
        (-19, 3, 40),
        (-13, -30, 2),
    ),
    "normal increment": (lambda x, y: log(cdf(x + exp(y)) - cdf(x)), (-6, 3, 1), (-14, -30, 1)),
    "exponential increment": (
        lambda x, y: log(exp(x + exp(y)) - exp(x)),
        (180, -3, 5),
        (-10, -30, 1),
    ),
    "a shared factor": (lambda x, y: log(exp(x) * exp(y) - exp(x)), (100, 3, 5), (1e-6, 1e-9, 2)),
    "one less a guessing floor": (
        lambda x, y: log(1 - (sigmoid(y) + (1 - sigmoid(y)) * sigmoid(x))),
        (31, 200, -2),
        (-1, 3, 0),
    ),
    "one less a mixture": (
        lambda x, y: log(1 - (sigmoid(y) * sigmoid(x) + (1 - sigmoid(y)) * sigmoid(x * 2))),
        (31, 100, -2),
        (-1, 3, 0),
    ),
    "unlikelihood": (
        lambda x, y: log(1 - exp(x - log(exp(x).sum()))) + y,
        (4.5, -12, -40),
        (0, 0, 0),
    ),
    "noisy or, lifted": (
        lambda x, y: (1 - product(1 - sigmoid(x))) / sigmoid(y),
        (-105, -107, -120),
        (-104, -106, -108),
    ),
    "a label of 1": (
        lambda x, y: (sigmoid(x) - y) / (sigmoid(x) * (1 - sigmoid(x))),
        (20, 200, -30),
        (1, 1, 0),
    ),
    "a weight of 1": (
        lambda x, y: (1 - y * sigmoid(x)) / (1 - sigmoid(x)),
        (13.5, 30, 2),
        (1, 1, 0.5),
    ),
    "a logarithm over a complement": (
        lambda x, y: log(softmax(x)) / (1 - softmax(x)) + y,
        (12.7, 0, -200),
        (0, 0, 0),
    ),
    "a tanh that is subnormal": (
        lambda x, y: log(sigmoid(x) - (1 - tanh(y) ** 2)),
        (300, 300, 30),
        (2.8e-42, 1e-38, 1),
    ),
}


@pytest.mark.parametrize("name", CURED)
def test_a_small_difference_is_cured(name, mode):
    formula, x, y = CURED[name]
    assert_fixed(sketch(formula, shape=(1, 3)), {"x": row(*x), "y": row(*y)}, mode)


@pytest.mark.parametrize("name", ["logistic increment", "normal increment", "a label of 1"])
def test_its_cure_is_verified(name):
    assert onnx_stable.rewrite(
        sketch(CURED[name][0], shape=(1, 3)), verify=True
    ).verification.passed


def test_a_half_precision_rate_that_is_subnormal(mode):
    model = sketch(lambda x: log(1 - exp(-exp(x))), dtype=F16, shape=(1, 3))
    assert_fixed(model, {"x": row(-16.25, -30, -1, dtype=F16)}, mode)


COMMON_ZEROS = {
    "complement over logarithm": lambda p, q: (1 - p) / log(p),
    "odds over logarithm": lambda p, q: (1 / p - 1) / log(p),
    "logarithmic mean": lambda p, q: (p - q) / log(p / q),
    "logarithm of a mean": lambda p, q: log((p + q) * 0.5) / (1 - (p + q) * 0.5),
    "two logarithms": lambda p, q: log((p + q) * 0.5) / log(p),
}


@pytest.mark.parametrize("name", COMMON_ZEROS)
def test_a_quotient_whose_errors_cancel_stays_right(name, mode):
    def formula(x, y):
        return op.Gather(COMMON_ZEROS[name](softmax(x), softmax(y)), [0], axis=1)

    feeds = {"x": row(12.7, 0, -1), "y": row(60, 0, 0)}
    model = sketch(formula, shape=(1, 3))
    assert_kept(model, feeds, mode)
    assert any("reach 0 together" in each.reason for each in rewritten(model, mode).skipped)


LOG_SOFTMAXES = {
    "the operator": op.LogSoftmax,
    "less a logsumexp": lambda x: x - x.reduce("ReduceLogSumExp"),
    "below its peak": lambda x: (z := x - x.max()) - log(exp(z).sum()),
}
OVER_A_COMPLEMENT = {
    "weighted": lambda x, t: exp(t) * t / (1 - exp(t)),
    "logged again": lambda x, t: log(exp(t)) / (1 - exp(t)),
    "of the softmax": lambda x, t: t / (1 - softmax(x)),
}
WINNERS = np.array([[2, 1, 0], [8.6, 3.2, -9], [6.5, 0.4, -39], [20, 0, 1], [40, 1, 0]], F32)


def assert_no_new_wrong_number(model, feeds, mode):
    (before,), (true,) = run(model, feeds), truth(model, feeds)
    assert not np.isfinite(before).all()
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        assert (is_right(after, true) | ~np.isfinite(after))[~np.isfinite(before)].all()
        assert is_right(after, true)[is_right(before, true)].all()


@pytest.mark.parametrize("quotient", OVER_A_COMPLEMENT)
@pytest.mark.parametrize("spelling", LOG_SOFTMAXES)
def test_a_log_softmax_shares_its_rounding_with_its_complement(spelling, quotient, mode):
    def formula(x):
        return OVER_A_COMPLEMENT[quotient](x, LOG_SOFTMAXES[spelling](x))

    assert_no_new_wrong_number(sketch(formula, shape=WINNERS.shape), {"x": WINNERS}, mode)


@pytest.mark.parametrize("spelling", LOG_SOFTMAXES)
def test_a_log_softmax_over_another_complement(spelling, mode):
    model = sketch(lambda x, y: LOG_SOFTMAXES[spelling](x) / (1 - softmax(y)), shape=(2, 3))
    assert_no_new_wrong_number(model, {"x": WINNERS[3:], "y": WINNERS[3:] + 1}, mode)


@pytest.mark.parametrize("spelling", LOG_SOFTMAXES)
def test_a_log_softmax_over_its_own_expm1_is_cured(spelling, mode):
    def formula(x):
        return (t := LOG_SOFTMAXES[spelling](x)) / (1 - exp(t))

    assert_fixed(sketch(formula, shape=WINNERS.shape), {"x": WINNERS}, mode)


@pytest.mark.parametrize("divisor", [lambda x, y: 1 - softmax(x), lambda x, y: log_share(y)])
def test_a_naive_log_softmax_keeps_its_digits_in_a_quotient(divisor, mode):
    model = sketch(lambda x, y: log_share(x) / divisor(x, y), shape=WINNERS.shape)
    assert_fixed(model, {"x": WINNERS, "y": WINNERS * F32(1.25)}, mode)


def log_share(x):
    return x - log(exp(x).sum())


def test_either_of_two_over_one_of_them(mode):
    def formula(x, y):
        p, q = cdf(x), sigmoid(y)
        return (1 - (p + q - p * q)) / (1 - p)

    assert_kept(sketch(formula, shape=(1, 2)), {"x": row(3.16, 0), "y": row(-138, 0)}, mode)


def test_the_continuous_bernoulli_normaliser_is_still_cured(mode):
    def formula(x):
        return (log(1 - sigmoid(x)) - log(sigmoid(x))) / (1 - 2 * sigmoid(x))

    assert_fixed(sketch(formula, shape=(1, 3)), {"x": row(-30, 2, 30)}, mode)


def test_a_logarithm_of_a_sum_near_one_is_not_made_up(mode):
    model = sketch(lambda x, y: log(-log((softmax(x) + softmax(y)) * 0.5)), shape=(3, 2))
    x = np.array([[34, 0], [53, -49], [20, 1]], F32)
    feeds = {"x": x, "y": x * F32(1.125)}
    (before,), (true,) = run(model, feeds), truth(model, feeds)
    assert np.isinf(before[:, 0]).all()
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        assert is_right(after, true)[:, 1].all()
        assert (is_right(after, true) | (after == before)).all()


def test_an_underflowed_probability_does_not_hide_an_infinite_divergence(mode):
    model = sketch(lambda x, y: sigmoid(x) * log(sigmoid(x) / sigmoid(y)), shape=(1, 3))
    feeds = {"x": row(-179, -179, -1e9), "y": row(-np.inf, 2, -np.inf)}
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        assert not np.isfinite(after[0, 0])
        assert after[0, 1:].tolist() == [0, 0]  # a mask is a true 0


DIVERGENCES = {
    "of log-softmaxes": lambda x, y: exp(t := op.LogSoftmax(x)) * (t - op.LogSoftmax(y)),
    "with a softmax": lambda x, y: softmax(x) * (op.LogSoftmax(x) - op.LogSoftmax(y)),
    "from a given logarithm": lambda x, y: softmax(x) * (log(softmax(x)) - y),
    "from a given probability": lambda x, y: softmax(x) * (log(softmax(x)) - log(op.Relu(y))),
    "of exponentials": lambda x, y: exp(x) * (log(exp(x)) - log(exp(y))),
    "of a normal tail": lambda x, y: cdf(x) * log(cdf(x) / sigmoid(y)),
    "of a product": lambda x, y: (p := sigmoid(x) * softmax(x)) * log(p / softmax(y)),
    "of shares": lambda x, y: (p := normalised(sigmoid(x))) * (log(p) - log(softmax(y))),
}


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("name", DIVERGENCES)
def test_a_divergence_is_not_finite_where_only_q_is_masked(name, dtype, mode):
    model = sketch(DIVERGENCES[name], dtype=dtype, shape=(3, 3))
    low = -20 if name == "of a normal tail" else -150
    x = np.array([[low, 1, 0], [low, 1, 0], [-np.inf, 1, 0]], dtype)
    y = np.array([[-np.inf, 2, 1], [1, 2, 1], [-np.inf, 2, 1]], dtype)
    for (after,) in runs_of(rewritten(model, mode), {"x": x, "y": y}, mode):
        assert not np.isfinite(after[0, 0])
        assert after[1:, 0].tolist() == [0, 0]


def test_leaving_one_out_of_a_row_that_is_all_masked(mode):
    model = sketch(lambda x, y: log(exp(x).sum() - exp(x) + exp(y)), shape=(1, 3))
    assert_kept(model, {"x": row(*[-np.inf] * 3), "y": row(-0.5, 1, 2)}, mode)


def test_a_half_precision_density_over_its_tail(mode):
    def formula(x, y):
        return (exp(-x * x) - exp(-y * y)) / (cdf(y) - cdf(x))

    feeds = {"x": row(3.762, 6.1, dtype=F16), "y": row(3.92, 6.3, dtype=F16)}
    assert_fixed(sketch(formula, dtype=F16, shape=(1, 2)), feeds, mode)


@pytest.mark.parametrize("p", [sigmoid, softmax])
def test_a_root_of_a_probability_times_its_logarithm(p, mode):
    model = sketch(lambda x: p(x) ** 0.05 * log(p(x)), shape=(1, 3))
    assert_fixed(model, {"x": row(-110, -27, 1)}, mode)


@pytest.mark.parametrize("above", [lambda p: exp(p) - 1, lambda p: log(1 + p)])
def test_a_quotient_with_a_limit_reads_one_probability_on_both_sides(above, mode):
    model = sketch(lambda x: above(sigmoid(x)) / sigmoid(x), shape=(1, 4))
    assert_fixed(model, {"x": row(-13.63, -9.705, -30, 1)}, mode)


def test_a_weight_on_a_quotient_that_is_mended_as_a_whole_does_not_hold_it(mode):
    model = sketch(lambda x, y: (cdf(x + 1) - cdf(x)) / (1 - cdf(x)) * y, shape=(1, 3))
    assert_fixed(model, {"x": row(5, 3, 0), "y": row(2, 3, 4)}, mode)


def logit(p):
    return log(p) - log(1 - p)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: (2 * sigmoid(x) - 1) / log(sigmoid(x) / (1 - sigmoid(x))),
        lambda x: log(logit(sigmoid(x)) / (2 * sigmoid(x) - 1)),
        lambda x: logit(sigmoid(x)) / (sigmoid(x) - 0.5),
    ],
)
def test_a_logit_and_a_centred_sigmoid_reach_zero_together(form, mode):
    feeds = {"x": row(1.09e-3, -2.35e-3, 1e-6, 3, 30, -120)}
    assert_fixed(sketch(form, shape=(1, 6)), feeds, mode)


def column(p, at):
    return op.Gather(p, [at], axis=1)


def of_a_decay(form):
    return lambda x, v: form(exp(-exp(x)), v)


VANISHING_TOGETHER = {
    "a geometric series": (of_a_decay(lambda p, v: (1 - p**v) / (1 - p)), (-30, -25, -20)),
    "a gate's step": (
        of_a_decay(lambda p, v: (p * v + (1 - p) * 3 - v) / (1 - p)),
        (-30, -25, -20),
    ),
    "a step of a prefix sum": (
        lambda x, v: (
            (column(sums := running(softmax(x) * v), 1) - column(sums, 0)) / column(softmax(x), 1)
        ),
        (200, 0, 0),
    ),
    "an unbiased weighted variance": (
        lambda x, v: (
            ((p := normalised(exp(x))) * (v - (p * v).sum()) ** 2).sum() / (1 - (p * p).sum())
        ),
        (140.3, 100, 100),
    ),
}


@pytest.mark.parametrize("name", VANISHING_TOGETHER)
def test_a_difference_without_digits_over_a_mended_divisor_hides_no_nan(name, mode):
    form, logits = VANISHING_TOGETHER[name]
    weights = np.random.default_rng(0).uniform(0.01, 30, (32, 3)).astype(F32)
    model, feeds = sketch(form, shape=(32, 3)), {"x": row(*logits).repeat(32, 0), "v": weights}
    result, (true,) = rewritten(model, mode), truth(model, feeds)
    assert result.sites and not np.isfinite(run(model, feeds)[0]).any()
    for (after,) in runs_of(result, feeds, mode):
        assert (is_right(after, true) | ~np.isfinite(after)).all()


@pytest.mark.parametrize("power", [-2.5, -0.5, 3])
def test_the_logarithm_of_a_power_of_one_plus_keeps_its_tail(power, mode):
    """As in Student's density."""
    model = sketch(lambda x, y: log((1 + (y * exp(-x)) ** 2) ** power), shape=(1, 4))
    assert_fixed(model, {"x": row(-60, 0, 5, 25), "y": row(1, -2, 3, -0.5)}, mode, atol=0)


@pytest.mark.parametrize("small", [op.Softplus, lambda x: exp(x)])
def test_a_subnormal_exponent_is_zero_on_both_sides_or_on_neither(small, mode):
    model = sketch(lambda x: (lambda p: log(p) / (1 - p))(exp(-small(x))), shape=(1, 5))
    assert_no_new_wrong_number(model, {"x": np.float32([[-120, -100, -88, -60, -5]])}, mode)
