"""elu(x) + 1 as a scale or a rate, which the model rounds to 0 from x = -17."""

import numpy as np
import pytest
from harness import assert_fixed, assert_right_or_as_it_was, every_exponent, rewritten, run
from sketch import F16, F32, exp, log, normalised, op, row, sigmoid, sketch, softmax


def positive(x):
    return op.Elu(x) + 1


FEEDS = {
    "x": np.array([[-30, -18, -16.5, -40], [0, 0.75, -3, 90], [-12, 1e20, -9, -41]], F32),
    "y": np.array([[-28, 3, -20, -41], [0.5, -90, 2, 7], [-14, 1, -30, -44]], F32),
}
FORMS = {
    "a divisor": lambda x, y: y / positive(x),
    "a share": lambda x, y: normalised(positive(x)) * y,
    "a ratio": lambda x, y: positive(x) / (positive(x) + positive(y)),
    "a normal likelihood": lambda x, y: log(positive(x)) + 0.5 * (y / positive(x)) ** 2,
    "a Poisson likelihood": lambda x, y: y * log(positive(x)) - positive(x),
    "a mixture": lambda x, y: log((softmax(y) * positive(x)).sum()),
    "an event at this rate": lambda x, y: log(1 - exp(-positive(x))) + y,
    "below a mended logarithm": lambda x, y: log(sigmoid(y)) / log(positive(x - 1)),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name, mode):
    assert_fixed(sketch(FORMS[name], shape=(3, 4)), FEEDS, mode)


@pytest.mark.parametrize(
    ("unit", "alpha", "dtype"), [("Elu", 1.0, F16), ("Elu", 0.25, F32), ("Celu", 2.0, F32)]
)
def test_its_logarithm_at_every_exponent(unit, alpha, dtype, mode):
    x = every_exponent(dtype)
    x = x[x > -200]  # beyond which the reference would need more digits
    model = sketch(lambda x: log(getattr(op, unit)(x, alpha=alpha) + alpha), dtype, shape=["n"])
    assert_fixed(model, {"x": x}, mode)


@pytest.mark.parametrize("opset", [9, 18])
def test_its_logarithm_keeps_its_digits_near_zero_and_far_below(opset, mode):
    x = row(-1e30, -1e-12, 1e-12, -np.inf, np.nan)
    model = rewritten(sketch(lambda x: log(positive(x)), opset=opset, shape=(1, 5)), mode).model
    np.testing.assert_allclose(run(model, {"x": x})[0], x, rtol=1e-5)


def test_a_factor_that_cancels_leaves_its_nan(mode):
    model = rewritten(sketch(lambda x: positive(x) / positive(x), shape=(1, 2)), mode).model
    np.testing.assert_array_equal(run(model, {"x": row(-30, np.nan)})[0], row(1, np.nan))


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: positive(x) * y,
        lambda x, y: y / (positive(x) + 1e-6),
        lambda x, y: y / (op.Elu(x) + 2),
        lambda x, y: (positive(x) @ positive(y).T) / (positive(x) @ positive(y).T).sum(),
    ],
)
def test_a_gate_a_guard_and_linear_attention_stay(form, mode):
    assert not rewritten(sketch(form), mode).sites


def test_a_feature_of_linear_attention_gives_no_number_for_its_lost_tail(mode):
    def logged(x, y):
        return log(positive(x) + exp(y)) + 0 * (positive(x) @ x.T)

    feeds = {"x": row(-120, 1, -3), "y": row(-120, 200, 100)}
    cured = np.array([[False, True, True]])
    assert_right_or_as_it_was(sketch(logged, shape=(1, 3)), feeds, mode, cured)


SPELLINGS = {
    "by hand": lambda x: op.Where(x > 0, x, exp(x) - 1) + 1,
    "with a guarded exponent": lambda x: op.Where(x > 0, x, exp(op.Where(x > 0, 0.0, x)) - 1) + 1,
    "moved first": lambda x: op.Gather(op.Elu(x), [1, 0, 3, 2], axis=1) + 1,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(name, mode):
    model = sketch(lambda x, y: log(sigmoid(y)) / log(SPELLINGS[name](x - 1)), shape=(3, 4))
    assert_fixed(model, FEEDS, mode)


def test_its_logarithm_is_mended_though_a_layer_reads_it_too(mode):
    model = sketch(lambda x: (log(positive(x)), positive(x) @ np.eye(4, dtype=F32)), shape=(3, 4))
    assert_fixed(model, {"x": FEEDS["x"]}, mode)
