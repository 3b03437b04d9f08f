"""Masks that cancel: the result is right, or it is the NaN that it was."""

import numpy as np
import pytest
from harness import assert_kept, is_right, rewritten, run
from sketch import F16, F32, F64, exp, log, normalised, op, op_types, row, sigmoid, sketch, softmax
from truth import truth

LOWEST = float(np.finfo(F32).min)
# A column is wholly masked; in the second a row is too, which then gives the column a share.
LEGAL = np.array([[1, 1, 1, 0], [0, 1, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0]])
PADDED = LEGAL * [[1], [1], [0], [1]]
SPELLINGS = {
    "where": lambda x, legal, bias: op.Where(legal > 0.5, x, -1e9),
    "where, small": lambda x, legal, bias: op.Where(legal > 0.5, x, -1e4),
    "where, lowest": lambda x, legal, bias: op.Where(legal > 0.5, x, LOWEST),
    "added": lambda x, legal, bias: x + (1 - legal) * -1e9,
    "added, with a temperature": lambda x, legal, bias: (x + (legal - 1) * 1e4) / 0.7,
    "added and clamped": lambda x, legal, bias: op.Max(x + (1 - legal) * LOWEST, LOWEST),
    "blended": lambda x, legal, bias: x * legal - 1e8 * (1 - legal),
    "clamped logarithm": lambda x, legal, bias: x + op.Max(log(legal), -1e30),
    "input": lambda x, legal, bias: x + bias,
}


def log_p(x, axis=-1):
    return log(softmax(x, axis))


def prefix_sums(e):
    return op.CumSum(e, np.int64(0))


CANCELLED = {
    "ratio": lambda a, b: softmax(a) / softmax(b),
    "log ratio": lambda a, b: log_p(a) - log_p(b),
    "against the operator": lambda a, b: exp(log_p(a) - op.LogSoftmax(b, axis=-1)),
    "importance weights": lambda a, b: normalised(softmax(a) / softmax(b)),
    "contrastive decoding": lambda a, b: op.LogSoftmax(log_p(a) - log_p(b), axis=-1),
    "slots": lambda a, b: normalised(softmax(a), 0),
    "slots, in logarithms": lambda a, b: softmax(log_p(a), 0),
    "backward probabilities": lambda a, b: exp(a - log(exp(a).sum(0))),
    "preference": lambda a, b: log(sigmoid(0.1 * (log_p(a).sum() - log_p(b).sum()))),
    "midpoint": lambda a, b: log_p(a) - log(0.5 * (softmax(a) + softmax(b))),
    "gates": lambda a, b: normalised(sigmoid(a) * softmax(b), 0),
    "entropy": lambda a, b: (softmax(a) * log_p(a)).sum(),
    "signed weights": lambda a, b: log_p(a).T @ np.array([[1.0], [-1], [0], [0]]),
}
NOT_ALWAYS_CANCELLED = {
    "prefix sums": lambda a, b: a - log(prefix_sums(exp(a))),
    "groups": lambda a, b: log(softmax(a) @ np.eye(4)) - log(softmax(b) @ np.eye(4)),
    "softplus": lambda a, b: op.Softplus(a) / op.Softplus(b),
    "magnitudes": lambda a, b: op.Abs(log_p(a)) - op.Abs(log_p(b)),
    "roots of squares": lambda a, b: op.Sqrt(log_p(a) ** 2) - op.Sqrt(log_p(b) ** 2),
    "uneven weights": lambda a, b: 0.3 * log_p(a) + 0.7 * log_p(b) - log_p(b),
}


def masked(form, spelling, dtype=F32):
    def whole(x, y, legal, bias):
        return form(spelling(x, legal, bias), spelling(y, legal, bias))

    return sketch(whole, dtype, shape=("rows", 4))


def samples(dtype=F32, size=-1e9):
    x, y = np.random.default_rng(0).normal(0, 3, (2, 4, 4))
    given = ({"x": x, "y": y, "legal": m, "bias": (1 - m) * size} for m in (LEGAL, PADDED))
    return [{name: array.astype(dtype) for name, array in each.items()} for each in given]


def assert_cured(model, given, mode, atol=5e-6):
    fixed, was_right = rewritten(model, mode).model, True
    for feeds in given:
        (want,), (got,) = truth(model, feeds), run(fixed, feeds, library=mode == "custom")
        assert np.isnan(want).mean() <= 0.25
        assert is_right(got, want, atol=atol).all(), (got, want)
        was_right &= is_right(run(model, feeds)[0], want, atol=atol).all()
    assert not was_right


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("form", CANCELLED.values(), ids=CANCELLED)
def test_a_shared_mask_cancels_exactly(form, spelling):
    assert_cured(masked(form, spelling), samples(), "standard")


@pytest.mark.parametrize(("dtype", "atol"), [(F16, None), (F32, 5e-6), (F64, None)])
@pytest.mark.parametrize("form", CANCELLED.values(), ids=CANCELLED)
def test_in_each_type_and_with_the_library(form, dtype, atol):
    assert_cured(masked(form, SPELLINGS["input"], dtype), samples(dtype, -3e4), "custom", atol)


@pytest.mark.parametrize("name", ["ratio", "log ratio", "importance weights", "slots"])
def test_logits_that_arrive_masked(name, mode):
    given = [
        feeds | {name: np.where(feeds["legal"], feeds[name], F32(-1e9)) for name in "xy"}
        for feeds in samples()
    ]
    assert_cured(masked(CANCELLED[name], lambda x, legal, bias: x), given, mode)


def test_two_masks_of_unlike_size(mode):
    def both(x, legal, bias):
        return x + (1 - legal) * -1e9 + (np.tri(4) - 1) * 1e4

    assert_cured(masked(lambda a, b: log(normalised(exp(a), 0)), both), samples(), mode)


@pytest.mark.parametrize("spelling", ["where, small", "where, lowest", "added", "input"])
@pytest.mark.parametrize("form", NOT_ALWAYS_CANCELLED.values(), ids=NOT_ALWAYS_CANCELLED)
def test_a_mask_that_cannot_be_kept_apart_leaves_nan(form, spelling, mode):
    model, feeds = masked(form, SPELLINGS[spelling]), samples()[0]
    (got,) = run(rewritten(model, mode).model, feeds)
    assert (is_right(got, truth(model, feeds)[0], atol=5e-6) | np.isnan(got)).all()
    assert np.isfinite(got[LEGAL == 1]).all()


@pytest.mark.parametrize("spelling", ["where, small", "where", "added"])
def test_a_constant_mask_is_followed_through_a_matrix_product(spelling):
    model = masked(lambda a, b: log_p(a @ np.eye(4)) - log_p(b @ np.eye(4)), SPELLINGS[spelling])
    assert_cured(model, samples(), "standard")


def test_a_mask_that_a_norm_may_cancel_is_left_and_reported():
    model = masked(lambda a, b: op.LayerNormalization(log_p(a).T, np.ones(4)), SPELLINGS["where"])
    result = rewritten(model)
    assert result.sites == []
    assert "its mask may cancel" in result.skipped[0].reason
    assert not result.skipped[0].by_choice


def test_logits_without_a_mask_pay_nothing():
    weights = np.random.default_rng(0).normal(size=(6, 6))
    model = sketch(lambda x, y: log_p(x @ weights + weights[0]) - log_p(y @ weights))
    assert op_types(rewritten(model, "custom").model).count("StableLogSoftmax") == 2
    assert len(rewritten(model, "custom").model.graph.node) == 6


def test_the_legal_actions_of_a_policy_do_not_depend_on_the_others(mode):
    model = sketch(lambda x, w: normalised(softmax(x @ np.eye(4)) * w), shape=(1, 4))
    feeds = {"x": np.array([[3e5, 0.3, 0.7, -1.1]], F32), "w": np.array([[0, 1, 1, 1]], F32)}
    assert_cured(model, [feeds], mode)


@pytest.mark.parametrize("name", ["ratio", "log ratio", "contrastive decoding", "slots"])
def test_an_input_mask_that_a_layer_has_mixed_in_leaves_nan(name, mode):
    def form(a, b):
        return CANCELLED[name](a @ np.eye(4), b @ np.eye(4))

    model, fixed = (given := masked(form, SPELLINGS["input"])), rewritten(given, mode).model
    for feeds in samples():
        (want,), (before,), (got,) = truth(model, feeds), run(model, feeds), run(fixed, feeds)
        is_changed = ~np.isclose(got, before, equal_nan=True)
        assert (is_right(got, want, atol=5e-6) | np.isnan(got))[is_changed].all()
        assert is_right(got, want, atol=5e-6)[is_right(before, want, atol=5e-6)].all()


TWO_MASKS = {
    "product of experts": lambda a, b: normalised(softmax(a) * softmax(b)),
    "its logarithm": lambda a, b: log(normalised(softmax(a) * softmax(b))),
    "three experts": lambda a, b: normalised(softmax(a) * softmax(b) * softmax(a * 0.5)),
    "quotient": lambda a, b: log(normalised(softmax(a) / softmax(b))),
    "over the largest": lambda a, b: exp(a) * exp(b) / (exp(a) * exp(b)).max(),
}


@pytest.mark.parametrize("padding", [-1e12, LOWEST])
@pytest.mark.parametrize("name", TWO_MASKS)
def test_a_padded_row_does_not_erase_a_lesser_mask(name, padding, mode):
    model = sketch(lambda x, y: TWO_MASKS[name](x, op.Where(LEGAL > 0, y, -1e4)), shape=(4, 4))
    y = np.random.default_rng(0).normal(size=(4, 4)).astype(F32)
    feeds = {"x": np.full((4, 4), padding, F32), "y": y}
    (after,), (true,) = run(rewritten(model, mode).model, feeds), truth(model, feeds)
    assert is_right(after, true).all()


def below_max(x):
    return x - x.max()


BESIDE_A_SITE = {
    "a logarithm less another input": lambda x, y, z: log_p(x) - y,
    "a gate less another input": lambda x, y, z: log(sigmoid(x)) + z - y,
    "the model's own softmax": lambda x, y, z: normalised(exp(y)) * softmax(x + z),
    "its logarithm": lambda x, y, z: op.LogSoftmax(x + z, axis=-1) + exp(x) / exp(y),
    "a shifted one by hand": lambda x, y, z: normalised(exp(below_max(x + z))) + exp(x) / exp(y),
    "a softplus in a share": lambda x, y, z: normalised((t := op.Softplus(x)) + t / softmax(x)),
    "a softmax of one class": lambda x, y, z: (
        exp(x) / exp(x + z) * softmax((y * 2).reduce("ReduceLogSumExp"))
    ),
    "an absent term": lambda x, y, z: softmax(log(exp(-x) * op.Abs(z) * LEGAL.astype(F32))),
    "two sizes of mask": lambda x, y, z: (
        log(sigmoid(x)) - log_p(op.Where(np.tri(4) > 0, x, -1e4), 0)
    ),
    "a bias": lambda x, y, z: normalised(exp(x + np.arange(4.0) / 2)),
    "a margin": lambda x, y, z: sigmoid(x - 1) / sigmoid(y),
    "a prefix sum": lambda x, y, z: exp(op.CumSum(x, np.int64(1))) / exp(x),
    "a distance": lambda x, y, z: exp(x + z) / exp(-op.Abs(y)),
    "a gather of what cancels": lambda x, y, z: (
        op.Gather(op.LogSoftmax(x, axis=-1) - log_p(x), [0, 0, 2, 3], axis=1) - log_p(y)
    ),
    "a gate less its maximum": lambda x, y, z: (t := log(sigmoid(x)) + z) - op.Max(t, y),
}


@pytest.mark.parametrize("form", BESIDE_A_SITE.values(), ids=BESIDE_A_SITE)
def test_two_inputs_that_arrive_padded(form, mode):
    x, y, z = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(F32)
    feeds = {"x": np.where(PADDED, x, F32(-1e9)), "y": np.where(PADDED, y, F32(-1e9)), "z": z}
    assert_cured(sketch(form, shape=(4, 4)), [feeds], mode)


def test_attention_beside_a_site_stays_as_it_is():
    model = sketch(lambda x, y, z: softmax(x @ x + z) @ y + log(sigmoid(y)), shape=(4, 4))
    softmaxes = (
        [node for node in each.graph.node if node.op_type == "Softmax"]
        for each in (model, rewritten(model).model)
    )
    assert next(softmaxes) == next(softmaxes)


def test_a_label_picks_a_logit_that_has_arrived_masked(mode):
    model = sketch(lambda x, y: log(sigmoid(x + y)) - (x * y).sum(), shape=(2, 3))
    feeds = {"x": np.array([[-1e9] * 3, [-200, -199, -1e9]], F32), "y": np.eye(2, 3, dtype=F32)}
    assert_cured(model, [feeds], mode)


SPOILT = {
    "a column of shares": lambda x, w: normalised(normalised(exp(x) @ w), 0),
    "a margin over prefix sums": lambda x, w: op.CumSum(exp(x), np.int64(1)) / exp(x + 0.5).sum(),
    "opposed operands": lambda x, w: log(exp(1 - x) @ exp(x.T + w)) * np.eye(3),
    "an inverted mask": lambda x, w: normalised(exp(-x) @ w),
    "squared variances": lambda x, w: normalised(((1 - softmax(x)) * softmax(x)) ** 2),
}


@pytest.mark.parametrize("form", SPOILT.values(), ids=SPOILT)
def test_what_a_mask_has_spoilt_stays_nan(form, mode):
    model = sketch(form, shape=(3, 3))
    x = np.array([[0.3, -1e9, 1], [-1e9, -0.6, -1e9], [-1e9] * 3], F32)
    feeds = {"x": x, "w": np.random.default_rng(0).uniform(0.1, 1, (3, 3)).astype(F32)}
    (got,) = run(rewritten(model, mode).model, feeds)
    # Far masks give the same shares as near ones, which the referee can subtract from 1.
    (want,) = truth(model, feeds | {"x": np.maximum(x, -200)})
    assert (is_right(got, want, atol=5e-6) | np.isnan(got)).all()


def test_a_mask_that_cannot_be_kept_apart_is_as_the_model_has_it(mode):
    model = sketch(lambda x, y: softmax(y + x + log(op.Cosh(y))), F16, shape=(1, 3))
    feeds = {"x": np.full((1, 3), -1e4, F16), "y": np.array([[0.5, -1, 0.25]], F16)}
    assert_kept(model, feeds, mode)


def test_a_blend_keeps_a_logit_that_has_arrived_masked(mode):
    model = sketch(lambda x, y, z: sigmoid(x + z) / exp(x * y + (1 - y) * -1e9), shape=(1, 3))
    assert_cured(model, [{"x": row(-1e9, -1e9, 1), "y": row(1, 0, 1), "z": row(1, 2, 3)}], mode)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y, z: exp(x + (1 - y) * -np.inf) / exp(z),
        lambda x, y, z: log(sigmoid(x)) - ((y + 2) * (z - np.inf)).sum(),
    ],
)
def test_an_infinite_factor_is_no_mask(form, mode):
    feeds = {"x": row(1, 2), "y": row(0, 0), "z": row(1, 3)}
    assert_kept(sketch(form, shape=(1, 2)), feeds, mode)


def test_a_bias_makes_no_mask_likely():
    model = sketch(lambda x: op.LayerNormalization(log_p(x + np.arange(6.0)), np.ones(6)))
    assert [site.rule for site in rewritten(model).sites] == ["log-softmax"]


@pytest.mark.parametrize("name", ["groups", "magnitudes", "uneven weights", "ratio", "slots"])
def test_a_site_that_can_keep_nan_is_called_partial(name):
    model = masked((CANCELLED | NOT_ALWAYS_CANCELLED)[name], SPELLINGS["where"])
    result = rewritten(model)
    keeps_nan = np.isnan(run(result.model, samples()[0])[0]).any()
    assert keeps_nan == (name in NOT_ALWAYS_CANCELLED)
    assert keeps_nan == any("partial cure" in site.after for site in result.sites)


CHOSEN_FROM = {
    "maximum": lambda t, y: op.Max(t, y),
    "minimum": lambda t, y: op.Min(t, y),
    "condition": lambda t, y: op.Where(LEGAL > 0, t, y),
    "gather": lambda t, y: op.Gather(t, [0, 0, 2, 3], axis=1),
    "least of a row": lambda t, y: t.reduce("ReduceMin"),
    "total of a row": lambda t, y: t.reduce("ReduceLogSumExp"),
    "log-sigmoid": lambda t, y: log(sigmoid(t)) + 1,
}


@pytest.mark.parametrize("choose", CHOSEN_FROM.values(), ids=CHOSEN_FROM)
@pytest.mark.parametrize("has_three", [False, True])
def test_a_choice_keeps_what_a_sum_of_masks_has_lost(choose, has_three, mode):
    def form(x, y, z):
        gate = log(sigmoid(x)) + z
        gate = gate - y if has_three else gate
        return gate - choose(gate, y)

    # Neither sum has a float32 of its own.
    sizes = {"x": (-1e9, -143337.2), "y": (-1e9, -620137.2), "z": (-1e4, 5.306906e7)}
    rng, given = np.random.default_rng(0), []
    for at in range(2):
        logits = {name: rng.normal(size=(4, 4)).astype(F32) for name in sizes}
        given.append({k: np.where(PADDED, logits[k], F32(v[at])) for k, v in sizes.items()})
    assert_cured(sketch(form, shape=(4, 4)), given, mode)


def test_inverted_masks_of_two_sizes_cancel(mode):
    def form(x, y):
        loss = -(log(sigmoid(x)) + log(sigmoid(y)))
        return exp(loss.max()) / (exp(loss.max()) + exp(loss))

    feeds = {"x": row(-1e4, -1e4, 1), "y": row(-1e9, -1e9, 2)}
    assert_cured(sketch(form, shape=(1, 3)), [feeds], mode)


def test_a_guard_keeps_the_limit_that_the_model_had(mode):
    def form(x, y):
        part = exp(log_p(x) / 0.7)
        return part / (part + exp(y - log_p(y)))

    assert_kept(sketch(form, shape=(1, 3)), {"x": row(-1e4, 1, 2), "y": row(-1e9, 1, 2)}, mode)


def test_a_tempered_mask_keeps_the_zero_that_the_model_had(mode):
    def form(x, y):
        tempered = (log_p(x) - op.LogSoftmax(y, axis=-1)) / 0.7
        return tempered - op.Where(np.array([True, False, True]), tempered, log_p(x))

    assert_kept(sketch(form, shape=(1, 3)), {"x": row(0, 1, 2), "y": row(-1e9, 1, -1e4)}, mode)


@pytest.mark.parametrize("peak", [-1e4, 5.306906e7])
def test_a_mask_less_a_peak_of_another_size_cancels(peak, mode):
    model = sketch(lambda x, y: log_p(x) - y, shape=(1, 3))
    x = row(-1e9, peak, -1e9)
    assert_cured(model, [{"x": x, "y": (x - F32(peak)) + row(0, 0.5, 64)}], mode)


@pytest.mark.parametrize(
    "logits",
    [
        lambda x, y: log_p(x, 0) + y,
        lambda x, y: log_p(x.T).T + y,
        lambda x, y: op.Gather(log_p(x), [0, 0, 0], axis=1) + y,
        lambda x, y: op.LogSoftmax(y, axis=-1) - log_p(x),
    ],
    ids=["columns", "transposed", "gathered", "inverted"],
)
def test_a_second_softmax_may_meet_nothing_but_masks(logits, mode):
    x, y = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(F32)
    x[0], x[1, :2] = -1e9, -1e9
    assert_cured(sketch(lambda x, y: softmax(logits(x, y)), shape=(3, 3)), [{"x": x, "y": y}], mode)


def along_rows(x):
    return op.CumSum(x, np.int64(1))


SUMMED = {
    "sequences": lambda x, y: softmax(log(sigmoid(x)).sum(), 0),
    "preference": lambda x, y: log(sigmoid(log_p(x).sum() - log_p(y).sum())),
    "prefixes": lambda x, y: exp(along_rows(log(sigmoid(x))) - along_rows(log(sigmoid(y)))),
    "products": lambda x, y: exp(x).reduce("ReduceProd") / exp(y).reduce("ReduceProd"),
    "shares of totals": lambda x, y: normalised(exp(x.sum()), 0),
    "shares of prefixes": lambda x, y: normalised(exp(along_rows(x)), 0),
}


@pytest.mark.parametrize("form", SUMMED.values(), ids=SUMMED)
def test_a_sum_along_an_axis_keeps_masks_of_two_sizes(form, mode):
    given = []
    for size in (-1e9, -1e12, LOWEST):
        x, y = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(F32)
        x[:, 1], y[:, 1], x[1:, 3], y[2, 3] = size, size, -1e4, -1e4
        given.append({"x": x, "y": y})
    assert_cured(sketch(form, shape=(3, 5)), given, mode)


def test_a_decay_that_a_mask_resets_gives_no_wrong_number(mode):
    def scan(x, rate):
        decay = exp(along_rows(rate))
        return decay * along_rows(x / decay)

    rate = np.full((2, 64), -2.0, F32)
    rate[1, 2] = -1e9
    feeds = {"x": np.random.default_rng(0).uniform(1, 2, rate.shape).astype(F32), "rate": rate}
    model = sketch(scan, shape=rate.shape)
    (want,), (got,) = truth(model, feeds), run(rewritten(model, mode).model, feeds)
    assert is_right(got, want)[0].all()
    assert (is_right(got, want) | np.isnan(got)).all()
