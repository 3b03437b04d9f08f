"""The rules beyond exp and log: other spellings, compositions, and every size of input."""

import re

import numpy as np
import pytest
from harness import assert_fixed, every_exponent, rewritten, run, run_original, runs_of
from sketch import F16, F32, F64, from_formula, op, sketch
from test_random_compositions import Judge

RNG = np.random.default_rng(0)
TAILS = [-14, -9, -6, -2, 0.3, 3, 6, 12]
SMALL = [1e-12, 1e-7, 1e-4, 1e-2, 0.3, 0.9]
HUGE = [3e25, 3e-25, 1, -2e20, 5e-30, 7]
VECTORS = RNG.normal(size=(4, 6)) * [[1e25], [1e-25], [1], [1e20]]
OTHERS = RNG.normal(size=(4, 6)) * [[1e22], [1], [1e25], [1e-2]]
FACTORS = RNG.uniform(0.01, 0.2, (3, 64))
OFFSET = RNG.normal(size=(3, 16)) + np.array([[1e3], [1e4], [0]])
POINTS = RNG.normal(size=(2, 5, 4)) * 0.1 + 300
LOGITS = [-40, -20, -3, 0.5, 20, 40]


def cdf(x):
    return f"(0.5 * (1 + Erf(({x}) * 0.70710678)))"


# Each is wrong as written at these inputs.
DEFAULT = {
    f"Log(1 - {cdf('x')})": {"x": TAILS},
    f"Log({cdf('x + 0.5')} - {cdf('x - 0.5')})": {"x": TAILS},
    "Log((1 - Erf(a)) - (1 - Erf(b)))": {"a": [-9, -1, 4, 8, 0], "b": [-8, 1, 5, 12, 0.01]},
    f"Log(0.3 * {cdf('x')} + 0.7 * {cdf('x - 1')})": {"x": TAILS[:5]},
    f"Log({cdf('x')} / (1 - {cdf('x')}))": {"x": TAILS},
    f"Log(Exp(-0.5 * x * x) * {cdf('x * 2')})": {"x": [-7, -4, 0.5, 12]},
    f"t * Log({cdf('x')}) + (1 - t) * Log(1 - {cdf('x')})": {"x": TAILS, "t": [1, 0] * 4},
    "Exp(-(x**2)) / (1 - Erf(x))": {"x": [-3, 0, 4, 7, 12]},
    "Log(Abs(ReduceProd(x, [1])))": {"x": -1000 * FACTORS},
    "Log(ReduceProd(1 - x, [1]))": {"x": 1 - FACTORS},
    "ReduceProd(x, [1]) / ReduceProd(y, [1])": {"x": FACTORS, "y": FACTORS[::-1]},
    "Log(x**a * (1 - x)**b)": {"x": [0.25, 0.5, 0.75], "a": [100, 200, 1], "b": [200, 200, 2]},
    "Log(Det(x))": {"x": [np.eye(24) * s + RNG.normal(0, s / 20, (24, 24)) for s in (100, 0.01)]},
    "Log(x / 3 + ((x / 3)**2 + 1)**0.5)": {"x": [-1e25, -5e3, 1e-8, 3]},
    "Log(Abs(x) + Sqrt(1 + x * x))": {"x": [-1e25, -5e3, 1e-8, 3]},
    "Log(1 + x + Sqrt(x * (x + 2)))": {"x": [1e-10, 1e-3, 3, 1e25]},
    "Log((1 + x) + Sqrt((1 + x) * (1 + x) - 1))": {"x": [1e-10, 1e-3, 3, 1e25]},
    "(1 - Exp(-x)) / x": {"x": SMALL},
    "x / (Exp(x) - 1)": {"x": SMALL},
    "Log(1 - ReduceProd(1 - x, [1]))": {"x": FACTORS * 1e-9},
    "Log((1 - Cos(x)) / 2)": {"x": SMALL},
    "-Log(Sigmoid(x)) + x * (1 - t)": {"x": LOGITS, "t": [1, 0] * 3},
    "((1 - Sigmoid(x)) * x - Log(Sigmoid(x))) / Sigmoid(x)": {"x": LOGITS},
    "ReduceLogSumExp(x + Log(w), [1])": {"x": [[-200, -130], [1, 2]], "w": [[0, 1], [1, 1]]},
}
OPT_IN = {
    f"1 - {cdf('x')}": {"x": [-8, -1, 3, 5, 6]},
    "Log(a / b)": {"a": [1e-25, -1e25, 2], "b": [1e25, -1e-25, 3]},
    "Log(ReduceSum(x * x, [1]))": {"x": VECTORS},
    "(a**2 + b**2 + 4)**0.5": {"a": HUGE, "b": HUGE[::-1]},
    "ReduceSum(Abs(x)**4, [1])**0.25": {"x": VECTORS},
    "Sqrt(x @ x)": {"x": VECTORS[0]},
    "x / Max(ReduceL2(x, [1]), 1e-12)": {"x": VECTORS},
    "LpNormalization(x)": {"x": VECTORS},
    "ReduceSum(a * b, [1]) / ReduceL2(a, [1]) / ReduceL2(b, [1])": {"a": VECTORS, "b": OTHERS},
    "ReduceSum(x * x, [1]) - ReduceSum(x, [1])**2 / 16": {"x": OFFSET},
    "ReduceSum(a * a, [1]) + ReduceSum(b * b, [1]) - 2 * ReduceSum(a * b, [1])": {
        "a": POINTS[0],
        "b": POINTS[1],
    },
    "a * a - b * b": {"a": [1000.1, 3], "b": [1000.2, 2]},
    "Log(p) - Log(1 - p)": {"p": [1e-9, 0.4999, 0.50001, 0.99]},
    "Log(1 / p - 1)": {"p": [1e-9, 0.4999, 0.50001, 0.9999]},
    "Log((1 + x) / (1 - x)) / 2": {"x": SMALL},
    "(Cos(2 * x) - 1) / x**2": {"x": SMALL},
    "Log(Cos(x))": {"x": SMALL},
    "Cosh(x) - 1": {"x": SMALL},
    "x - Sin(x)": {"x": SMALL[1:]},
    "Sinh(x) - x": {"x": SMALL[1:]},
    "x - Log(1 + x)": {"x": SMALL},
    "x - 1 - Log(x)": {"x": [1.000001, 0.999, 5]},
    "Exp(x) - x - 1": {"x": SMALL},
    "1 - (1 - x)**100": {"x": SMALL},
    "1 - (1 - a) * (1 - b)": {"a": SMALL, "b": SMALL},
    "(x**n - 1) / n": {"x": [2, 5, 0.1], "n": [1e-7, 1e-4, 0.5]},
    "Sqrt(x + 1) - Sqrt(x)": {"x": [1e8, 1e4, 1]},
    "Sqrt(a + b) - Sqrt(a)": {"a": [1e8, 1, 0], "b": [1, 1e-9, 0]},
    "Sqrt(x * x + 1) - x": {"x": [1e4, 1e8, 1, -5]},
}
CASES = DEFAULT | OPT_IN
ELEMENTWISE = [each for each in CASES if not re.search("Reduce|Det|@|Lp", each)]


def built(formula, inputs, dtype=F32):
    feeds = {name: np.array(values, dtype) for name, values in inputs.items()}
    return from_formula(formula, feeds, dtype), feeds


@pytest.mark.parametrize("formula", CASES)
def test_it_is_fixed(formula, mode, provider):
    model, feeds = built(formula, CASES[formula])
    enable = ["all"] * (formula in OPT_IN)
    assert_fixed(model, feeds, mode, provider, enable=enable, rtol=2e-5, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F16, F32, F64])
@pytest.mark.parametrize("formula", ELEMENTWISE)
def test_no_right_value_becomes_wrong_at_any_size(formula, dtype):
    sizes = np.append(every_exponent(dtype, 20)[::2], [0, 1, -1, 2, np.inf, -np.inf])
    rng = np.random.default_rng(1)
    model, feeds = built(formula, {name: rng.permutation(sizes) for name in CASES[formula]}, dtype)
    try:
        before = run_original(model, feeds)
    except Exception as error:
        assert dtype == F64 and "NOT_IMPLEMENTED" in str(error)  # onnxruntime lacks the operator
        return
    result = rewritten(model, enable=["all"])
    Judge(model, feeds, dtype).assert_no_worse(before, [*runs_of(result, feeds, "standard")][-1])


@pytest.mark.parametrize(
    ("formula", "inputs", "expected"),
    [
        (f"Exp(-(x**2) / 2) / {cdf('x')}", {"x": [3.4e19]}, 0),
        ("Log(Det(x))", {"x": np.diag([0, 129, 46.8, 6.2])[[0, 3, 1, 2]]}, -np.inf),
        ("Log(Det(x))", {"x": np.diag([1, 2, 4, 8]) @ np.ones((4, 4))}, -np.inf),
        (
            "Gather(CumSum(x / Exp(c), [0]) * Exp(c), [1])",
            {"c": [-2.1e27, 244.6], "x": [-4.2e-45, 3.5e25]},
            -np.inf,
        ),
    ],
)
def test_an_end_of_the_range_that_was_right_stays_right(formula, inputs, expected):
    model, feeds = built(formula, inputs)
    assert run(rewritten(model).model, feeds)[0] == expected


def test_atan2_follows_the_signs_of_zeros():
    turned = "Where(y > 0, Atan(y / x) + 3.1415927, Atan(y / x) - 3.1415927)"
    y, x = np.meshgrid(F32([0.0, -0.0, 1, -2]), F32([0.0, -0.0, 3, -1]))
    model, feeds = built(f"Where(x < 0, {turned}, Atan(y / x))", {"x": x, "y": y})
    np.testing.assert_allclose(run(rewritten(model).model, feeds)[0], np.arctan2(y, x), 1e-6)


def test_a_guard_still_fires_on_a_probability_that_is_truly_zero():
    model, feeds = built(
        "Where(Equal(Softmax(x), 0), float32('inf'), x)", {"x": [[0, -200, -np.inf]]}
    )
    assert run(rewritten(model).model, feeds)[0].tolist() == [[0, -200, np.inf]]


@pytest.mark.parametrize("rest", ["x < 0.5", "Not(x > 0)", "LessOrEqual(x, 0)"])
def test_only_a_mask_and_its_opposite_are_a_selection(rest):
    formula = f"Cast(x > 0, to=1) * Log(x) + Cast({rest}, to=1) * x"
    model, feeds = built(formula, {"x": [-1, 1]})
    expected = [np.nan if rest == "x < 0.5" else -1, 0]
    np.testing.assert_array_equal(run(rewritten(model).model, feeds)[0], expected)


@pytest.mark.parametrize(
    "formula",
    [
        "x * 0.5 * (1 + Erf(x * 0.70710678))",
        "x * ((Erf(x / 1.4142135) + 1) * 0.5)",
        "Log(Abs(x) / 8) / 2.77",
        "1 / (1 + ReduceProd(x))",
        "x / Sqrt(ReduceMean(x * x) + 1e-6)",
    ],
)
def test_everyday_arithmetic_is_left_by_default(formula):
    assert rewritten(built(formula, {"x": np.zeros((2, 8))})[0]).sites == []


def attentive(x, s):
    weights = op.Softmax(s)
    return (weights * x * x).sum() - (weights * x).sum() ** 2


def masked(x, s):
    mask = (s > 0).cast(F32)
    mean = (x * mask).sum() / mask.sum()
    return op.Sqrt((x**2 * mask).sum() / mask.sum() - mean * mean)


def covariance(x, s):
    weights, y = op.Abs(s) / op.Abs(s).sum(), x + s
    return (x * y * weights).sum() - (x * weights).sum() * (weights * y).sum()


@pytest.mark.parametrize("form", [attentive, masked, covariance])
def test_a_weighted_variance_keeps_its_digits_far_from_zero(form, mode):
    x = np.array([[1000.25, 999.5, 1001.25, 1000.75, 998, 1000]], F32)
    feeds = {"x": x, "s": np.array([[0.5, -1, 2, 0.25, 1, -3]], F32)}
    assert_fixed(sketch(form), feeds, mode, enable=["expanded-product"])
