"""A float16 value that is subnormal before or after a site, where the site's digits are its own."""

import numpy as np
import pytest
from harness import assert_fixed
from sketch import F16, F32, exp, log, op, row, sigmoid, sketch, tanh

SMALL = {
    "x": np.array([[7.3e-5, 1e-4, 2e-4, 1e-3, 0.5]], F16),
    "y": np.array([[3.5e-3, 1e-4, 3e-3, 1e-2, 0.25]], F16),
}


def rate(x, y):
    return op.Abs(x) * op.Abs(y)


GAPS = {
    "a zero-order hold": lambda x, y: (exp(x * y) - 1) / x,
    "the same, known to decay": lambda x, y: (1 - exp(-rate(x, y))) / x,
    "a quotient of two": lambda x, y: (1 - exp(-x * y)) / (1 - exp(-x)),
    "the logarithm of an opacity": lambda x, y: log(1 - exp(-x * y)),
    "a score over its deviation": lambda x, y: 1 / op.Sqrt(1 - exp(-2 * rate(x, y))),
    "a narrow bin": lambda x, y: log(sigmoid((0.001 + x) * y) - sigmoid((0.001 - x) * y)),
    "a logarithm over its shape": lambda x, y: log(1 + x * y) / x,
    "a Pareto density": lambda x, y: (1 + 1 / x) * log(1 + x * y),
    "at least one of many": lambda x, y: log(1 - (1 - x * y) ** (y + 3)),
    "at least one of two": lambda x, y: log(1 - (1 - x * y) * (1 - y * y)),
    "a variance": lambda x, y: y * y / log(1 + exp(x - 15)) + log(log(1 + exp(x - 15))),
    "the root of a loss": lambda x, y: op.Sqrt(-log(sigmoid(x + 16))),
    "a step in a Poincare ball": lambda x, y: (lambda n: tanh(n) * x / n)(op.Sqrt(x * x + x * x)),
    "beside a quotient of exponentials": lambda x, y: log(1 + x * y) / sigmoid(x - 14),
    "a versine": lambda x, y: log(1 - op.Cos(x * y)),
}


@pytest.mark.parametrize("name", GAPS)
def test_a_subnormal_product_keeps_its_digits(name, mode):
    assert_fixed(sketch(GAPS[name], dtype=F16, shape=(1, 5)), SMALL, mode, atol=1e-7)


def test_at_least_one_of_two_is_mended_in_float32_too(mode):
    model = sketch(lambda p, q: log(1 - (1 - p) * (1 - q)), dtype=F32, shape=(1, 3))
    assert_fixed(model, {"p": row(1e-9, 5e-8, 0.4), "q": row(3e-12, 2e-8, 0.9)}, mode)
