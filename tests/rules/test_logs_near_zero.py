"""Logarithms of what is 1, or all but 1, and of what a 1 has swallowed."""

import numpy as np
import pytest
from harness import assert_fixed, rewritten, run, runs_of
from sketch import F16, F32, exp, log, op, sigmoid, sketch, softmax, tanh


@pytest.mark.parametrize("control_flow", [True, False])
def test_a_product_whose_one_term_is_all_but_one_has_a_logarithm_of_zero(mode, control_flow):
    model = sketch(lambda a, b: log(exp(a) @ exp(b)), a=(1, "k"), b=("k", 1))
    feeds = {"a": np.float32([[-500, 0]]), "b": np.float32([[300], [-1e-30]])}
    result = rewritten(model, mode, no_control_flow=not control_flow)
    for (after,) in runs_of(result, feeds, mode):
        assert abs(after.item()) <= 2e-30


LEADERS = np.float32([[130, 110, -40], [-30, 200, 170], [95, 96, 97], [-300, -320, -400]])
SHARES = {
    "a square": lambda x, y: (lambda t: (t / (t + exp(y))) ** 2)(exp(x) * op.Abs(y)),
    "a root": lambda x, y: (lambda t: op.Sqrt(t / (t + sigmoid(y))))(exp(x) * op.Abs(y)),
    "a square, under a shift": lambda x, y: (lambda t: (t / (t + sigmoid(y))) ** 2)(
        exp(x - x.max()) * op.Abs(y)
    ),
    "a switch": lambda x, y: (lambda t: t / t.sum() * (y > -1000).cast(F32))(1 / sigmoid(-x)),
}


@pytest.mark.parametrize("name", SHARES)
def test_a_leading_share_keeps_its_digits_under(name, mode):
    model = sketch(lambda x, y: log(SHARES[name](x, y)), shape=LEADERS.shape)
    feeds = {"x": LEADERS, "y": np.float32([[-21, 90, 3], [5, -30, 150], [70, -9, 1], [-25, 2, 4]])}
    assert_fixed(model, feeds, mode, rtol=1e-4, atol=1e-37)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("small", [op.Abs, lambda x: tanh(x) ** 2, lambda x: x * x * 3])
def test_the_complement_of_a_complement_is_what_went_in(small, dtype, mode):
    model = sketch(lambda x: log(1 - (1 - small(x))), dtype=dtype, shape=(1, 6))
    feeds = {"x": np.array([[1e-6, -1.7e-4, 1e-2, 0.5, 1, 8]], dtype)}
    assert_fixed(model, feeds, mode)


def test_a_factor_of_both_parts_of_a_share_leaves_its_nan(mode):
    def formula(x, y):
        part = exp(x) * op.Abs(y)
        return log(part) - log(part + exp(x) * softmax(y))

    model = sketch(formula, shape=(1, 3))
    feeds = {"x": np.float32([[np.nan, 200, 0]]), "y": np.float32([[1, 2, 3]])}
    assert np.isnan(run(model, feeds)[0][0, :2]).all()
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        assert np.isnan(after[0]).tolist() == [True, False, False]


def test_one_plus_an_exponential_that_cannot_overflow(mode):
    model = sketch(lambda x: log(1 + exp(op.Min(x, 30))), shape=(1, 4))
    assert_fixed(model, {"x": np.float32([[-8, -17, -60, 2]])}, mode, atol=0)
