"""The mass between two thresholds keeps its digits, however small the step from one to the next."""

import numpy as np
import pytest
from harness import assert_fixed
from sketch import F16, F32, F64, columns, exp, log, op, running, sigmoid, sketch, tanh

import onnx_stable

STEPS = np.array([[3, -14, -30, 1, -200], [60, -9, 0, -120, -20]])


def rises(x):
    return columns(x, 1, 2**63 - 1) - columns(x, 0, -1)


def delayed(x):
    return op.Pad(columns(x, 0, -1), [0, 1, 0, 0])


def normal_cdf(x):
    return 0.5 * (1 + op.Erf(x * 0.125))


SURVIVALS = {
    "by slices": lambda h: -rises(exp(-running(h))),
    "from the start": lambda h: -rises(exp(-op.Pad(running(h), [0, 1, 0, 0]))),
    "after a joined zero": lambda h: -rises(exp(-op.Concat(np.zeros((2, 1)), running(h), axis=1))),
    "exclusive": lambda h: exp(-running(h, exclusive=1)) - exp(-running(h)),
    "backwards": lambda h: rises(exp(-running(h, reverse=1))),
    "delayed": lambda h: exp(-delayed(running(h))) - exp(-running(h)),
    "of delayed hazards": lambda h: exp(-running(delayed(h))) - exp(-running(h)),
    "cut after the zero": lambda h: (
        exp(-columns(op.Pad(running(h), [0, 1, 0, 0]), 0, -1)) - exp(-running(h))
    ),
}


@pytest.mark.parametrize("shape", [STEPS.shape, ("rows", "bins")])
@pytest.mark.parametrize("spelling", SURVIVALS)
def test_the_fall_of_a_survival_function(spelling, shape, mode):
    model = sketch(lambda x: log(SURVIVALS[spelling](op.Softplus(x))), shape=shape)
    result = assert_fixed(model, {"x": STEPS.astype(F32)}, mode)
    assert not any("partial" in site.after for site in result.sites)


@pytest.mark.parametrize("dtype", [F16, F64])
def test_other_types(dtype, mode):
    model = sketch(lambda x: log(SURVIVALS["by slices"](exp(x))), dtype, shape=STEPS.shape)
    assert_fixed(model, {"x": np.minimum(STEPS, 4).astype(dtype)}, mode)


@pytest.mark.parametrize("step", [op.Softplus, sigmoid])
@pytest.mark.parametrize("cdf", [sigmoid, normal_cdf, exp])
def test_ordinal_classes_between_growing_thresholds(cdf, step, mode):
    model = sketch(lambda x, y: log(rises(cdf(running(step(x)) - y))), x=(2, 5), y=(2, 1))
    assert_fixed(model, {"x": STEPS.astype(F32), "y": np.array([[40], [-3]], F32)}, mode)


def test_thresholds_that_grow_from_a_first_one(mode):
    def formula(x, y):
        return log(rises(sigmoid(op.Concat(y, y + running(op.Softplus(x)), axis=1))))

    feeds = {"x": STEPS.astype(F32), "y": np.array([[40], [-3]], F32)}
    assert_fixed(sketch(formula, x=(2, 5), y=(2, 1)), feeds, mode)


def test_the_last_class_beside_a_column_of_ones(mode):
    def formula(x):
        ones, zeros = np.ones((2, 1)), np.zeros((2, 1))
        return log(op.Concat(sigmoid(x), ones, axis=1) - op.Concat(zeros, sigmoid(x), axis=1))

    x = np.array([[20, 25, 30], [-90, 0, 120]], F32)
    assert_fixed(sketch(formula, shape=x.shape), {"x": x}, mode)


def test_the_mean_of_a_narrow_piece_of_a_normal_tail(mode):
    def formula(x, y):
        a, b = y, y + op.Softplus(x)
        return (exp(-(a**2) / 64) - exp(-(b**2) / 64)) / (normal_cdf(b) - normal_cdf(a))

    feeds = {"x": STEPS.astype(F32), "y": np.array([[-44], [36]], F32)}
    assert_fixed(sketch(formula, x=(2, 5), y=(2, 1)), feeds, mode)


@pytest.mark.parametrize("cdf", [sigmoid, normal_cdf, exp, tanh])
def test_a_width_that_is_a_probability(cdf, mode):
    model = sketch(lambda x, y: log(cdf(y + sigmoid(x)) - cdf(y)), x=(2, 5), y=(2, 1))
    assert_fixed(model, {"x": STEPS.astype(F32), "y": np.array([[18], [-24]], F32)}, mode)


NO_NEIGHBOURS = {
    "two places apart": lambda c: exp(-columns(c, 0, -2)) - exp(-columns(c, 2, 5)),
    "one against all": lambda c: exp(-columns(c, 0, 1)) - exp(-columns(c, 1, 5)),
}


@pytest.mark.parametrize("name", NO_NEIGHBOURS)
def test_other_selections_are_more_than_a_step_apart(name, mode):
    model = sketch(lambda x: log(NO_NEIGHBOURS[name](running(x))), shape=(1, 5))
    assert_fixed(model, {"x": np.array([[200, 0.25, 0.125, 0.5, 0.25]], F32)}, mode)


def test_it_is_verified():
    model = sketch(lambda x: log(SURVIVALS["by slices"](op.Softplus(x))), shape=(2, 5))
    assert onnx_stable.rewrite(model, verify=True).verification.passed
