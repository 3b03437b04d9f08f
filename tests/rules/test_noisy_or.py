"""The chance of at least one event, 1 - prod(1 - p), where every p is tiny."""

import numpy as np
import pytest
from harness import assert_fixed, rewritten
from sketch import F32, cdf, exp, log, sigmoid, sketch, softmax, softplus

X = np.array([[0.5, -1, 2], [-9, -8, -11], [-19, -22, -18], [-110, -120, -111]], F32)
FEEDS = {"x": X, "y": X[:, ::-1] / 2}
EVENTS = {
    "a sigmoid": lambda x, y: sigmoid(x + y),
    "a cause and its link": lambda x, y: sigmoid(x) * sigmoid(y),
    "a constant link": lambda x, y: 0.9 * sigmoid(x + y),
    "a class and its confidence": lambda x, y: softmax(y) * sigmoid(x),
    "a probit": lambda x, y: cdf((x + y) / 16),
    "an opacity": lambda x, y: 1 - exp(-softplus(x + y)),
}


def at_least_one(p):
    return 1 - (1 - p).reduce("ReduceProd")


@pytest.mark.parametrize("name", EVENTS)
def test_its_logarithm(name, mode):
    model = sketch(lambda x, y: log(at_least_one(EVENTS[name](x, y))), shape=X.shape)
    assert "partial" not in assert_fixed(model, FEEDS, mode).sites[-1].after


def test_many_trials(mode):
    model = sketch(lambda x, y: log(1 - (1 - sigmoid(x) * sigmoid(y)) ** 20), shape=X.shape)
    assert_fixed(model, FEEDS, mode)


def test_the_share_of_one_cause(mode):
    def share(x, y):
        return sigmoid(x) * sigmoid(y) / at_least_one(sigmoid(x) * sigmoid(y))

    assert_fixed(sketch(share, shape=X.shape), FEEDS, mode)


def test_a_link_of_unknown_size_is_a_partial_cure(mode):
    model = sketch(lambda x, w: log(at_least_one(sigmoid(x) * w)), shape=(3, 3))
    result = assert_fixed(model, {"x": X[:3], "w": np.full((3, 3), 0.75, F32)}, mode)
    assert "a partial cure" in result.sites[-1].after


def test_an_opacity_over_the_largest(mode):
    def relative(x):
        return log((1 - exp(-softplus(x))) / (1 - exp(-softplus(x))).max())

    model = sketch(relative, shape=X.shape)
    assert_fixed(model, {"x": X}, mode)
    assert not rewritten(model, mode).skipped
