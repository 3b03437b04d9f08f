"""Weights and logarithms beside logits that arrive masked. A mask must not swallow their size."""

import numpy as np
import pytest
from harness import assert_fixed, assert_right_or_as_it_was, rewritten
from sketch import F32, exp, log, normalised, op, row, sigmoid, sketch, softmax, softplus

MASKS = [-1e9, -1e30]
W = np.array([[1000, 200, 3e4], [5e-4, 2e-3, 1e-5], [50, 7, 900]], F32)


def prefix_sums(x):
    return op.CumSum(x, np.int64(1))


def padded(mask):
    """The first row is ordinary, the second wholly masked, and the third in one place."""
    return {"x": np.array([[-120, -121, -119], [mask] * 3, [0.5, mask, -1]], F32), "w": W}


WEIGHTED = {
    "gated pooling": lambda x, w: (sigmoid(x) * w).sum() / sigmoid(x).sum(),
    "a gated second moment": lambda x, w: (sigmoid(x) * w**2).sum() / sigmoid(x).sum(),
    "a gated share of squares": lambda x, w: normalised(sigmoid(x) * w**2),
    "a ratio of moments": lambda x, w: (exp(x) * w * w).sum() / (exp(x) * w).sum(),
    "a harmonic mean": lambda x, w: exp(x).sum() / (exp(x) / w).sum(),
    "a large constant": lambda x, w: op.Max(exp(x) * 1000, exp(x) * op.Abs(w)) / exp(x).sum(),
    "a logarithm": lambda x, w: log((exp(x) * w * w).sum()) - log(exp(x).sum()),
    "a posterior": lambda x, w: (t := exp(x) * w * 3) / (t + exp(x)),
    "the likeliest one's share": lambda x, w: op.GatherElements(
        normalised(exp(x) * w), op.ArgMax(exp(x) * w, axis=1), axis=1
    ),
    "the shares above the mean": lambda x, w: op.Where(
        (t := exp(x) * op.Abs(w)) > t.mean(), normalised(t), 0 * w
    ),
    "a share of sizes": lambda x, w: log(normalised(op.Abs(exp(x) / w))),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_mask_does_not_swallow_a_weight(name, mask, mode):
    assert_fixed(sketch(WEIGHTED[name], shape=(3, 3)), padded(mask), mode)


INSEPARABLE = {
    "a running average": lambda x, w: prefix_sums(sigmoid(x) * w) / prefix_sums(sigmoid(x)),
    "a filter's step": lambda x, w: normalised(exp(x) @ w),
    "the same, with evidence": lambda x, w: log(normalised((exp(x) @ op.Abs(w)) * exp(op.Sin(w)))),
    "a share of softpluses": lambda x, w: log(normalised(op.Abs(softplus(x) * w))),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", INSEPARABLE)
def test_a_padded_row_that_cannot_be_right_stays_nan(name, mask, mode):
    model, cured = sketch(INSEPARABLE[name], shape=(3, 3)), np.zeros((3, 3), bool)
    cured[0] = True
    assert_right_or_as_it_was(model, padded(mask), mode, cured)


PAIRED = {
    "an acceptance rate": lambda x, y, w: op.Where(
        exp(x) * w > exp(y), 1 + 0 * w, exp(x) * w / exp(y)
    ),
    "a contrast": lambda x, y, w: (exp(x) * w - exp(y)) / (exp(x) * w + exp(y)),
    "a gated log ratio": lambda x, y, w: log(sigmoid(x) * w / sigmoid(y)),
}


@pytest.mark.parametrize("name", PAIRED)
def test_two_masks_cancel_and_leave_the_weight(name, mode):
    feeds = {"x": row(-1e9, -1e9, 1), "y": row(-1e9, -1e9, 2), "w": row(70, 0.1, 0.5)}
    assert_fixed(sketch(lambda x, y, w: PAIRED[name](x, y, op.Abs(w)), shape=(1, 3)), feeds, mode)


def shifted(x):
    return exp(x - x.max())


SHIFTED = {
    "an importance weight": lambda x, y: shifted(x) / shifted(y),
    "its logarithm": lambda x, y: log(shifted(x) / exp(y)),
    "from stable logarithms": lambda x, y: exp(op.LogSoftmax(x)) / exp(op.LogSoftmax(y)),
    "a gated one": lambda x, y: sigmoid(x) / shifted(y),
    "a posterior": lambda x, y: shifted(x) / (shifted(x) + exp(y)),
    "a product of experts": lambda x, y: normalised(exp(x) * shifted(y)),
    "the same from logarithms": lambda x, y: softmax(log(softmax(x)) + log(softmax(y))),
    "a contrast": lambda x, y: softmax(log(softmax(x)) - 0.5 * log(softmax(y))),
}


@pytest.mark.parametrize("name", SHIFTED)
def test_the_masks_of_two_inputs_leave_their_maxima(name, mode):
    m = -1e9
    x, y = [[m, 1, m], [m, 2.5, 2], [2, m, m]], [[0.5, m, m], [1.3, m, m], [0.7, m, m]]
    feeds = {"x": np.array(x, F32), "y": np.array(y, F32)}
    assert_fixed(sketch(SHIFTED[name], shape=(3, 3)), feeds, mode)


def test_a_pooled_projection_is_mended_with_its_softplus(mode):
    model = sketch(
        lambda x, w: (softplus(x) * w) @ np.ones((3, 1)) / softplus(x).sum(), shape=(1, 3)
    )
    assert_fixed(model, {"x": row(-88.2, -87, -89), "w": row(1000, 200, 3e4)}, mode)


LOGGED = {
    "a partial likelihood": lambda x, w: x - log(prefix_sums(exp(x))),
    "all gates but one": lambda x, w: log(sigmoid(x)).sum() - log(sigmoid(x)),
    "the earlier gates": lambda x, w: prefix_sums(log(sigmoid(x))) - log(sigmoid(x)),
    "a gated softmax": lambda x, w: softmax(log(sigmoid(x)) + op.Sin(w)),
    "the same by hand": lambda x, w: normalised(exp(log(sigmoid(x)) + op.Sin(w))),
    "a tempered gate": lambda x, w: softmax(2 * log(sigmoid(x)) + op.Sin(w)),
    "a gate that is taken off again": lambda x, w: (log(sigmoid(x)) + op.Sin(w)) - log(sigmoid(x)),
    "the same, by its logit": lambda x, w: (log(sigmoid(x)) + op.Sin(w)) - x,
    "a gate below its peak": lambda x, w: exp((t := log(sigmoid(x)) + op.Sin(w)) - t.max()),
    "the evidence under a gate": lambda x, w: (
        (log(sigmoid(x)) + op.Sin(w)).reduce("ReduceLogSumExp")
        - log(sigmoid(x)).reduce("ReduceLogSumExp")
    ),
    "a normaliser, from tempered logits": lambda x, w: x * 0.5 - log(softmax(x * 0.5)),
    "a logarithm less its exponent": lambda x, w: log(exp(x) * w) - x,
}


@pytest.mark.parametrize("name", LOGGED)
def test_a_mask_that_has_been_through_a_logarithm_cancels_exactly(name, mode):
    feeds = padded(-1e9)
    feeds["x"][0] = 0.5, -1, 2
    assert_fixed(sketch(LOGGED[name], shape=(3, 3)), feeds, mode)


def test_a_mask_does_not_swallow_a_log_likelihood_in_the_thousands(mode):
    model = sketch(lambda x, y: log(exp(x + y).sum()) - log(exp(x).sum()), shape=(1, 3))
    assert_fixed(model, {"x": row(-1e9, -1e9, -1e9), "y": row(-2310, -2277, -3000)}, mode)


def test_a_cross_entropy_pays_nothing_for_masks():
    model = sketch(lambda x, y: (y - 1) * log(1 - sigmoid(x)) - y * log(sigmoid(x)))
    assert len(rewritten(model, "custom").model.graph.node) <= len(model.graph.node)


def test_a_square_of_masked_logarithms_stays_infinite(mode):
    def form(x, y):
        gap = log(exp(y)) - log(softmax(x))
        return gap * gap + (gap * gap).sum()

    feeds = {"x": np.array([[-np.inf, 1, 0], [-200, 1, 0]], F32), "y": np.full((2, 3), -2, F32)}
    assert_fixed(sketch(form, shape=(2, 3)), feeds, mode)


def test_a_weight_that_has_overflowed_gives_no_number(mode):
    def form(x, w):
        p = exp(x) * (w * w)
        return p @ (softplus(x) / p).T

    feeds = {"x": np.array([[100, 101], [0, 1]], F32), "w": np.array([[1, 2], [3e20, 3e20]], F32)}
    cured = np.array([[True, False], [False, False]])
    assert_right_or_as_it_was(sketch(form, shape=(2, 2)), feeds, mode, cured)


@pytest.mark.parametrize("spelling", [softplus, op.Softplus], ids=["by hand", "the operator"])
def test_a_mask_swallows_no_part_of_a_softplus(spelling, mode):
    def shares(positive):
        return sketch(lambda x, y: normalised(positive(x) / exp(y)), shape=(1, 3))

    feeds = {"x": row(1.9, -1e9, -1e9), "y": row(0.7, -1e9, -1e9)}
    assert_fixed(shares(spelling), feeds, mode, like=shares(op.Softplus))


WEIGHTED_TOTALS = {
    "below the line": lambda x, w: exp(x * 0.5) / (w * exp(x)).sum(),
    "the largest, below the line": lambda x, w: exp(x * 0.5) / (op.Abs(w) * exp(x)).max(),
    "two terms below the line": lambda x, w: exp(x * 0.5) / (w * exp(x) + 1),
    "the larger, below the line": lambda x, w: exp(x * 0.5) / op.Max(op.Abs(w) * exp(x), exp(-x)),
    "a square": lambda x, w: (w * exp(x) + 1) ** 2 * exp(x * -1.5),
    "a logarithm": lambda x, w: log(exp(x * 0.5) / (w * exp(x) + 1)),
}


@pytest.mark.parametrize("name", WEIGHTED_TOTALS)
def test_a_weight_that_a_huge_exponent_has_no_room_for_does_not_overflow(name, mode):
    x = np.array([[2.0**40, 1, 2], [2.0**40, 1, 2], [200, 1, 2]], F32)
    w = np.array([[1e-39, 1, 1], [1e30, 1, 1], [1, 2, 3]], F32)
    assert_fixed(sketch(WEIGHTED_TOTALS[name], shape=(3, 3)), {"x": x, "w": w}, mode)
