"""The formula around a site: what its result meets is right too, or as the model had it."""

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
from sketch import (
    F16,
    F32,
    F64,
    cdf,
    exp,
    log,
    normalised,
    op,
    row,
    sigmoid,
    sketch,
    softmax,
    softplus,
    tanh,
)
from truth import truth

ROW = (1, 3)
FIRST = np.array([[True, False, False]])


def log_sum_exp(x):
    return log(exp(x).sum())


CURED = {
    "a tail that weights a logarithm": (
        lambda x, y: (1 - tanh(y) ** 2) * x * log(sigmoid(x)),
        (-200, -300, 1),
        (8, -9.5, 0),
    ),
    "a sum of tails over a logarithm": (
        lambda x, y: (1 - tanh(y) ** 2).sum() / log(cdf(x)),
        (7, 8, 6.5),
        (8, -9.5, 7.5),
    ),
    "a weighted limit": (
        lambda x, y: op.Min(exp(x), exp(x * 1.01) * y) / exp(x),
        (-200, -300, 120),
        (3, -2, 0.1),
    ),
    "a root of a tail": (
        lambda x, y: op.Sqrt(cdf(x)) * log(sigmoid(y)),
        (-4.2, -5, 1),
        (-200, -90, 0),
    ),
    "a fourth root": (
        lambda x, y: sigmoid(y) ** 0.25 * log(sigmoid(x)),
        (-130, -20, 1),
        (-25, -19, 0),
    ),
    "a power of a share": (lambda x, y: normalised(exp(x)) ** 0.01 + y, (200, 90, 0), (0, 0, 0)),
    "a power by a share": (
        lambda x, y: sigmoid(y) ** normalised(exp(x)),
        (200, 195, 190),
        (1, -97, -200),
    ),
    "a numerator": (lambda x, y: (1 - sigmoid(y)) / log(cdf(x)), (5, 4.5, 0), (13.4, 20, 1)),
    "a weight under a root": (
        lambda x, y: op.Sqrt(-(sigmoid(y) * log(cdf(x))).sum()) + 0 * x,
        (-14, -15, -16),
        (-19, -20, -18),
    ),
    "a product of logarithms": (
        lambda x, y: (log(softmax(x)) * y).reduce("ReduceProd") + 0 * x,
        (17, 0, -200),
        (10, 20, 30),
    ),
    "a softplus less its argument": (
        lambda x, y: log(softplus(x) - x) + y,
        (30, 103.2, 200),
        (0, 0, 0),
    ),
    "the same, scaled": (
        lambda x, y: log(softplus(x * 2) - x * 2) + y,
        (15, 51.6, 100),
        (0, 0, 0),
    ),
    "a floor": (lambda x, y: log(op.Max(cdf(y), log(sigmoid(x)))), (-200, -30, 1), (-7, -5.2, 0)),
    "a negative ceiling": (
        lambda x, y: op.Min(exp(y) * -3, sigmoid(x)) / exp(x),
        (-150, -200, 1),
        (-140, -190, 0),
    ),
    "a power of an increment": (
        lambda x, y: log((log(x + y * 1e-6) - log(x)) ** 7),
        (1, 2, 3),
        (0.3, 1, 2),
    ),
    "a product of ratios": (
        lambda x, y: (softmax(x) / softmax(y)).reduce("ReduceProd") + 0 * x,
        (0, 120, 119),
        (120, 60, 59),
    ),
    "a logarithm beside a tiny addend": (
        lambda x, y: (exp(x) / (1 + exp(x)) - log(softmax(y))) / sigmoid(x),
        (-30, -25, 100),
        (20, 0, 1),
    ),
    "a complement": (lambda x, y: op.Sqrt(1 - normalised(exp(x))) + y, (142, 127, 100), (0, 0, 0)),
    "thresholds less a predictor": (
        lambda x, y: log(sigmoid(y + exp(y) - x) - sigmoid(y - x)),
        (130, -40, 1),
        (-12, -14, 0),
    ),
    "a tiny base under a tiny power": (
        lambda x, y: log(1 - sigmoid(x) ** exp(y)),
        (-151, 40, 1),
        (-4.5, 0, 0),
    ),
}


@pytest.mark.parametrize("name", CURED)
def test_it_is_mended_with_the_site(name, mode):
    formula, x, y = CURED[name]
    assert_fixed(sketch(formula, shape=ROW), {"x": row(*x), "y": row(*y)}, mode)


KEPT = {
    "0 ^ 0": (lambda x, y: sigmoid(x) ** softplus(y), (-101, -19, 1), (-101, -30, 2)),
    "a pooled exponent": (
        lambda x, y: sigmoid(x) ** softplus(y).sum(),
        (-101, -19, 1),
        (-101, -30, -40),
    ),
    "inf ^ 0": (lambda x, y: exp(x) ** log(sigmoid(y)), (97, 100, 1), (97, 40, 2)),
    "a base with no stable form": (
        lambda x, y: tanh(exp(x)) ** softplus(y),
        (-120, -200, 1),
        (-101, -30, 2),
    ),
    "an activation as the base": (
        lambda x, y: op.Abs(x * sigmoid(x)) ** softplus(y),
        (-20, -120, 1),
        (-31, -30, 2),
    ),
    "a layer as the base": (
        lambda x, y: (sigmoid(x) @ np.full((3, 3), 1.5)) ** softplus(y),
        (-20, -21, -120),
        (-31, -30, -40),
    ),
    "two that cancel": (
        lambda x, y: op.Sqrt(op.Abs(log(sigmoid(x)) + (1 - sigmoid(y)))),
        (14.395, 30, 1),
        (14.395, 30, 2),
    ),
    "the sign of a pole": (lambda x, y: 1 / (log(exp(x) + exp(y)) - x), (51, 1, 2), (-61, 0, 2)),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_was_right_beside_a_site_stays_right(name, mode):
    formula, x, y = KEPT[name]
    assert_kept(sketch(formula, shape=ROW), {"x": row(*x), "y": row(*y)}, mode)


# Each is cured in its first column. In the others, no digit is to be had.
GUARDED = {
    "a sum less its peak": (
        lambda x, y: log(log(exp(x) + exp(y)) - op.Max(x, y)),
        (142, 142, 100),
        (141, 127, 85),
    ),
    "a log-sigmoid less a tensor": (
        lambda x, y: op.Sqrt(op.Abs(log(sigmoid(x)) - y)),
        (-200, -19.5, -21),
        (1, -19.5, -21),
    ),
    "the same, as a Sum": (
        lambda x, y: op.Sqrt(op.Abs(op.Sum(log(sigmoid(x)), -y, 0 * y))),
        (-200, -19.5, -21),
        (1, -19.5, -21),
    ),
    "the same, under ReduceLogSum": (
        lambda x, y: (y - log(sigmoid(x))).unsqueeze(2).reduce("ReduceLogSum", 2, keep=False),
        (-200, -19.5, -21),
        (1, -19.5, -21),
    ),
    "the same, moved": (
        lambda x, y: 1 / op.Gather(-op.Abs(normalised(exp(x)) - tanh(y)), [1, 0, 2], axis=1),
        (142.7, 127, 0),
        (142, 1, 1),
    ),
    "a subnormal increment": (
        lambda x, y: log(sigmoid(x + exp(y)) - sigmoid(x)),
        (1, 1, 1),
        (-30, -102.9, -103.5),
    ),
    "two hazards": (
        lambda x, y: log(exp(-exp(x)) - exp(-exp(x + exp(y)))),
        (-30, -20, -88.8),
        (0, -13, -13),
    ),
    "two hazards, a site apart": (
        lambda x, y: log(exp(-exp(x)) - exp(-exp(x + softplus(y)))),
        (-30, 2.2e-6, 3.3e-6),
        (0, -18.1, -18.5),
    ),
    "a subnormal chance of any": (
        lambda x, y: log(1 - (1 - sigmoid(x)) ** exp(y)),
        (-30, -100.4, -15.4),
        (1, 14.25, -87),
    ),
    "a floor that is subnormal": (
        lambda x, y: log(op.Max(softplus(x) + y * 2, exp(-op.Abs(y)))),
        (100, 100, 100),
        (1, -100, -103),
    ),
    "a label that is added": (
        lambda x, y: (log(sigmoid(x)) - y) / sigmoid(x),
        (-30, -30, -101),
        (1, -30, -101),
    ),
    "a label less a tanh": (
        lambda x, y: (y - tanh(x)) / (1 - tanh(x) ** 2),
        (12, 12, -20),
        (0.5, 1, -1),
    ),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_remainder_without_digits_is_the_models_own(name, mode):
    formula, x, y = GUARDED[name]
    feeds = {"x": row(*x), "y": row(*y)}
    assert_right_or_as_it_was(sketch(formula, shape=ROW), feeds, mode, FIRST)


def test_a_subnormal_logarithm_is_not_magnified(mode):
    result = rewritten(sketch(lambda x, y: log(log(exp(x) + exp(y)) - x), shape=ROW), mode)
    for (after,) in runs_of(result, {"x": row(30, 103.2, 103.9), "y": row(0, 0, 0)}, mode):
        np.testing.assert_allclose(after, row(-30, -np.inf, -np.inf), rtol=1e-6)


def test_a_total_of_remainders_is_the_models_own(mode):
    model = sketch(lambda x, y: op.Sqrt((y - log(sigmoid(x))).sum()), shape=(2, 2))
    feeds = {
        "x": np.array([[-200, 1], [-19.5, -21]], F32),
        "y": np.array([[1, 1], [-19.5, -21]], F32),
    }
    assert_right_or_as_it_was(model, feeds, mode, np.array([[True], [False]]))


def test_an_epsilon_beyond_the_rounding_keeps_the_cure(mode):
    model = sketch(lambda x, y: log(op.Relu(softplus(x) - y) + 1e-4), shape=ROW)
    assert_fixed(model, {"x": row(100, 100, 1), "y": row(200, 1, 0)}, mode)


@pytest.mark.parametrize(
    "between",
    [
        lambda d: op.Clip(d, None, 50),
        lambda d: op.Clip(d, 1e-9),
        lambda d: op.Slice(d, [1], [3], [1]),
        lambda d: op.Split(d, axis=1, num_outputs=3, outputs=3)[1],
        lambda d: d.cast(F64).max(),
        lambda d: op.Pow(d, np.int64(3)),
    ],
)
def test_a_remainder_is_followed_to_its_logarithm(between, mode):
    model = sketch(lambda x, y: log(between(softplus(x) - y)), shape=ROW)
    result = assert_fixed(model, {"x": row(1, 100, 90), "y": row(0.5, 60, 70)}, mode)
    assert "partial cure" in result.sites[-1].after


def test_a_formula_is_held_across_a_concat():
    def formula(x):
        t = op.Sin(normalised(exp(x)))
        return log(op.Concat(t, t * 2, axis=0) * sigmoid(x).sum(None))

    result = rewritten(sketch(formula, shape=ROW))
    assert result.skipped and not result.sites


def test_the_sign_of_a_subnormal_share(mode):
    model = sketch(lambda x: op.Sign(normalised(exp(x))), shape=ROW)
    assert_kept(model, {"x": row(30, -66, 1)}, mode)


def test_a_label_that_the_tanh_has_nearly_reached(mode):
    model = sketch(GUARDED["a label less a tanh"][0], shape=ROW)
    assert_kept(model, {"x": row(7.128, -7.128, 1), "y": row(1, -1, 1)}, mode, rtol=1e-4)


def test_an_exponent_that_cannot_reach_zero_is_mended(mode):
    model = sketch(lambda x, y: op.Abs(x * sigmoid(x)) ** (1 + softplus(y)), shape=ROW)
    assert_fixed(model, {"x": row(1.25, -120, 2), "y": row(100, -30, 1)}, mode, rtol=1e-4)


def test_a_half_precision_power_beside_a_site(mode):
    model = sketch(KEPT["0 ^ 0"][0], dtype=F16, shape=ROW)
    assert_kept(model, {"x": row(-25, -19, 1, dtype=F16), "y": row(-17, -18, 2, dtype=F16)}, mode)


@pytest.mark.parametrize("name", ["a log-sigmoid less a tensor", "a sum less its peak"])
def test_a_guarded_remainder_is_called_partial(name):
    result = rewritten(sketch(GUARDED[name][0]))
    assert "partial cure" in result.sites[-1].after


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: op.Sqrt(((softplus(x) - y) ** 2).sum()),
        lambda x, y: log(op.Abs(log_sum_exp(x) - y) + 1),
        lambda x, y: y * sigmoid(y) * log(sigmoid(x)),
        lambda x, y: (sigmoid(y) + 0.5) * log(sigmoid(x)),
    ],
)
def test_what_magnifies_nothing_is_not_touched(formula):
    assert [site.rule for site in rewritten(sketch(formula)).sites if "shared" in site.rule] == []


def test_a_site_less_itself_needs_no_guard(mode):
    def formula(x):
        return op.Sqrt((site := softplus(x)) - site) + site

    assert_fixed(sketch(formula, shape=ROW), {"x": row(100, 1, -3)}, mode)


OVERFLOWING = {
    "under a minimum": lambda x, y, w: log(op.Min(w + exp(x), exp(y))),
    "in a share": lambda x, y, w: exp(y) / (op.Relu(w + exp(x)) + exp(y)),
    "below the line in a sum": lambda x, y, w: log((exp(y) / op.Max(w + exp(x), 1)).sum()),
    "under a logarithm": lambda x, y, w: exp(y) / (log(op.Relu(w + exp(x)) + 2) + exp(y)),
    "in a clamped product": lambda x, y, w: exp(y) / (op.Max(w * exp(x), 0.1) + exp(y)),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_an_overflow_behind_a_clamp_gives_no_number(name, mode):
    x, y = np.array([[100, 100], [1, 2]], F32), np.array([[130, -200], [130, 140]], F32)
    feeds = {"x": x, "y": y, "w": np.full((2, 2), 0.7, F32)}
    model = sketch(OVERFLOWING[name], shape=(2, 2))
    (true,), (before,) = truth(model, feeds), run(model, feeds)
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        assert is_right(after, true)[1].all()
        assert not np.isfinite(before[0, 0]) and not np.isfinite(after[0, 0])


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("finish", [lambda p, y: log(p) + y, lambda p, y: sigmoid(y) / p])
def test_a_normalised_vector_of_probabilities(order, finish, mode):
    model = sketch(lambda x, y: finish(op.LpNormalization(sigmoid(x), p=order), y), shape=(2, 3))
    x = np.array([[-16.6, 4, -30], [-110, -112, -109]], F32)
    assert_fixed(model, {"x": x, "y": x / 2}, mode)


def test_a_sum_that_comes_back_from_its_logarithm_gives_no_number_for_a_lost_rest(mode):
    model = sketch(lambda x: log(exp(log(sigmoid(x).sum())) - sigmoid(x)), shape=ROW)
    feeds = {"x": row(147.9, -115.4, -52.7)}
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        assert after[0, 0] == -np.inf or abs(after[0, 0] + 52.7) < 1e-3


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "source", [lambda x, y: exp(x), lambda x, y: exp(x) / exp(y), lambda x, y: y * exp(x) / exp(y)]
)
def test_an_lp_normalization_of_what_overflows(source, order, mode):
    model = sketch(lambda x, y: op.LpNormalization(source(x, y), p=order), shape=(3, 3))
    x = np.array([[100, 99, 0], [188, 188.5, 188], [-150, -151, -300]], F32)
    assert_fixed(model, {"x": x, "y": np.array([[1, 2, -3], [100] * 3, [1] * 3], F32)}, mode)


@pytest.mark.parametrize(("finish", "want"), [(lambda p: p, 0), (log, -np.inf)])
def test_it_keeps_its_zeros_for_a_masked_row(finish, want, mode):
    result = rewritten(
        sketch(lambda x: finish(op.LpNormalization(exp(x), p=1)), shape=(1, 3)), mode
    )
    assert result.sites
    for (got,) in runs_of(result, {"x": row(-np.inf, -np.inf, -np.inf)}, mode):
        assert (got == want).all()


@pytest.mark.parametrize("mask", [0, np.array([0, -1e4, 0.0])])
def test_a_logarithm_less_its_maximum_is_zero_for_the_winner(mask, mode):
    model = sketch(lambda x, y: (z := log(exp(x + mask) + exp(y + mask))) - z.max(), shape=(64, 3))
    feeds = dict(
        zip("xy", np.random.default_rng(0).normal(0, 20, (2, 64, 3)).astype(F32), strict=True)
    )
    for (got,) in runs_of(rewritten(model, mode), feeds, mode):
        assert (got.max(axis=1) == 0).all()


@pytest.mark.parametrize(
    "carrier", [tanh, lambda a: op.CumSum(a, np.int64(1)), lambda a: a @ np.tri(3).T]
)
def test_the_digits_of_a_winner_are_needed_past_what_keeps_it_small(carrier, mode):
    model = sketch(lambda x: log(-carrier(log(normalised(exp(x))))), shape=(1, 3))
    assert_fixed(model, {"x": row(116, 100, 90)}, mode)


def test_a_held_formula_holds_a_site_whose_exponential_it_reads(mode):
    def form(x, y):
        p = exp(x - log(exp(x).sum()))
        return p / (p + log(exp(y).sum()))

    model, feeds = sketch(form, shape=(1, 2)), {"x": row(-150, -160), "y": row(-200, -300)}
    for (got,) in runs_of(rewritten(model, mode), feeds, mode):
        assert (np.isnan(got) | is_right(got, truth(model, feeds)[0])).all()


@pytest.mark.parametrize("unreadable", [op.Erf, op.Tanh, op.Sin, lambda p: log(1 + p)])
@pytest.mark.parametrize("meet", [lambda lost, site: sigmoid(lost - site), lambda a, b: b / a])
def test_a_logarithm_that_stays_lost_keeps_its_partner_as_it_is(unreadable, meet, mode):
    model = sketch(lambda x, y: meet(log(unreadable(sigmoid(x))), log(softmax(y))), shape=ROW)
    feeds = {"x": row(-120, 1, -3), "y": row(-130, 2, 0)}
    result = rewritten(model, mode)
    assert "no stable form" in result.skipped[0].reason
    for (after,) in runs_of(result, feeds, mode):
        assert np.isnan(after[0, 0])


def test_a_softplus_behind_a_tanh_is_held_with_its_formula(mode):
    model = sketch(lambda x: log(op.Tanh(log(1 + exp(x))) / sigmoid(x)), shape=ROW)
    assert not rewritten(model, mode).sites


LEGAL = np.array([[True, False, True]])


@pytest.mark.parametrize(
    "weigh",
    [
        lambda p, logs: op.Where(LEGAL, p, 0.0) * logs,
        lambda p, logs: p * op.Where(LEGAL, logs, 0.0),
        lambda p, logs: op.Einsum(p, logs, equation="ij,ij->ij"),
    ],
)
def test_a_weight_that_is_masked_or_in_an_einsum(weigh, mode):
    model = sketch(lambda x, y: weigh(1 - sigmoid(x), log(sigmoid(y))), shape=ROW)
    assert_fixed(model, {"x": row(13, 1, 14.5), "y": row(-3000, 1, -900)}, mode)


@pytest.mark.parametrize(
    "p",
    [lambda x: sigmoid(x + 1) - sigmoid(x), lambda x: 1 - op.Tanh(x), lambda x: op.Elu(-x) + 1],
)
def test_a_clamped_logarithm_that_a_mended_one_of_another_kind_is_taken_from(p, mode):
    model = sketch(lambda x, y: log(op.Max(p(x), 1e-12)) - log(softmax(y)), shape=ROW)
    assert_fixed(model, {"x": row(16.5, 12, 1), "y": row(-150, -140, 0)}, mode)


def test_a_maximum_with_a_bin_stays_with_its_divisor(mode):
    def share(x, y):
        p, q = sigmoid(x + 1) - sigmoid(x), exp(y) / (1 + exp(y))
        return op.Max(p, q) / (p + q)

    feeds = {"x": row(-30, -29, 1), "y": row(-70, -60, 0)}
    assert_kept(sketch(share, shape=ROW), feeds, mode)


@pytest.mark.parametrize(
    "ratio", [lambda x, w: exp(x) * w, lambda x, w: op.Where(w > 0, exp(x * 1e-7), 3.0)]
)
def test_a_weighted_ratio_less_one_shares_the_rounding_of_its_logarithm(ratio, mode):
    model = sketch(lambda x, w: log(ratio(x, w)) / (ratio(x, w) - 1), shape=ROW)
    feeds = {"x": row(1.2039, 1.203902, 3), "w": row(0.3, 0.3, 2)}
    assert_kept(model, feeds, mode)
