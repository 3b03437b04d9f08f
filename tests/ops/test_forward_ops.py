"""The forward ops in onnxruntime, on extreme inputs, against mpmath.

tests/ops/native goes through every traversal and instruction set with many more shapes.
"""

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest
from op_harness import (
    assert_close,
    epsilon_of,
    every_exponent,
    exact,
    exp,
    in_each_type,
    log_matmul_exp,
    log_softmax,
    log_sum_exp,
    needs_library,
    run,
    softplus,
    typed,
)

pytestmark = [needs_library]
INF, NAN = np.inf, np.nan

ONE_INPUT = {
    "LogSigmoid": lambda x: -softplus(-x),
    "Softplus": softplus,
    "Log1p": lambda x: mp.nan if x < -1 else x if x == INF else mp.log1p(x),
    "Expm1": lambda x: mp.expm1(max(min(x, 1000), -1000)) if mp.isfinite(x) else exp(x) - 1,
}

HARD_ROWS = [
    [0, -20, -INF],  # a confident winner
    [0.3, -70.1, -90.2],  # x - max would be rounded
    [1e8, 1e8, -1e8],
    [1000, 1000, 999],
    [-1000, -1001, -INF],
    [-INF, -130, -INF],
    [1e308, -1e308, 0],
    [-1e308, -1e308, -1e308],
    [1e-320, 1e-44, 1e-7],
    [-INF, -INF, -INF],
    [INF, 0, -INF],
    [INF, INF, 1],
    [INF, NAN, 1],
    [-INF, NAN, -INF],
]


@pytest.fixture(autouse=True)
def precision():
    with mp.workprec(120):
        yield


@in_each_type
@pytest.mark.parametrize("op", ONE_INPUT)
def test_one_input_ops_on_every_exponent(op, dtype, provider):
    x = np.concatenate([every_exponent(dtype), typed([INF, -INF, NAN, -1, -0.999], dtype)])
    assert_close(run(op, x, provider=provider), [ONE_INPUT[op](v) for v in exact(x)], ulps=2)


def erfcx(x):
    if not -30 < x < 1e20:
        return x if mp.isnan(x) else mp.inf if x < 0 else 1 / (x * mp.sqrt(mp.pi))
    with mp.workprec(300):
        return mp.exp(x * x) * mp.erfc(x)


def erfc(x):
    return mp.erfc(x) if abs(x) < 40 else x if mp.isnan(x) else 1 - mp.sign(x)


def log_ndtr(x):
    z = x / mp.sqrt(2)
    return mp.log(erfcx(-z) / 2) - z * z if x < 0 else mp.log1p(-erfc(z) / 2)


@in_each_type
@pytest.mark.parametrize(("op", "truth"), [("Erfc", erfc), ("Erfcx", erfcx), ("LogNdtr", log_ndtr)])
def test_the_gaussian_tail_on_every_exponent(op, truth, dtype, provider):
    x = [every_exponent(dtype), typed([INF, -INF, NAN, *np.linspace(-39, 39, 400)], dtype)]
    x = np.concatenate(x)
    assert_close(run(op, x, provider=provider), [truth(v) for v in exact(x)], ulps=4)


@pytest.mark.parametrize("op", ["Log1p", "Expm1"])
def test_zero_keeps_its_sign(op, provider):
    assert np.signbit(run(op, np.float32([0.0, -0.0]), provider=provider)).tolist() == [False, True]


@in_each_type
def test_log_add_exp_broadcasts_over_all_pairs(dtype, provider):
    x = typed([-INF, -1e308, -1000, -80, -1, 0, 1e-30, 2, 90, 1e8, 1e308, INF, NAN], dtype)
    truth = [[log_sum_exp([a, b]) for b in exact(x)] for a in exact(x)]
    assert_close(run("LogAddExp", x[:, None], x, provider=provider), truth, ulps=4)


def laid_out(rows, length, axis):
    """Rows padded with -inf, which changes no result but picks the traversal."""
    padded = np.full((len(rows), length), -INF, rows.dtype)
    padded[:, [0, length // 2, -1]] = rows
    return np.ascontiguousarray(np.moveaxis(padded, 1, axis))


@in_each_type
@pytest.mark.parametrize(("length", "axis"), [(3, 1), (3, 0), (301, 1), (70001, 1), (1001, 0)])
def test_log_softmax_and_log_sum_exp_on_hard_rows(length, axis, dtype, provider):
    rows = typed(HARD_ROWS, dtype)
    x = laid_out(rows, length, axis)
    y = np.moveaxis(run("LogSoftmax", x, axis=axis, provider=provider), axis, 1)
    assert_close(y[:, [0, length // 2, -1]], [log_softmax(r) for r in exact(rows)], ulps=16)
    total = run("LogSumExp", x, axes=[axis], keepdims=0, provider=provider)
    assert_close(total, [log_sum_exp(r) for r in exact(rows)], ulps=16)


def test_a_long_row_of_equal_values_loses_nothing(provider):
    x = np.full(3_000_001, -9.7, np.float32)
    x[12345] = 6.1
    peak, other = exact(x[[12345, 0]])
    excess = mp.log1p((x.size - 1) * mp.exp(other - peak))
    y = run("LogSoftmax", x, provider=provider)
    assert_close(y[[12345, -1]], [-excess, other - peak - excess], ulps=16)


@pytest.mark.parametrize("length", [1000, 4099, 70_001])
def test_each_of_many_long_rows_finds_its_own_peak(length, provider):
    places = np.linspace(0, length - 1, 35).astype(int)
    x = np.full((35, length), -9.7, np.float32)
    x[range(35), places] = np.linspace(0, 30, 35)
    y = run("LogSoftmax", x, provider=provider)
    for row, results, at in zip(x, y, places, strict=True):
        peak, other = exact(row[[at, at - 1]])
        excess = mp.log1p((length - 1) * mp.exp(other - peak))
        assert_close(results[[at, at - 1]], [-excess, other - peak - excess], ulps=16)
        assert (np.delete(results, at) == results[at - 1]).all()


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("axes", [None, [0], [-1], [0, 2], [3, 1], [1, 2], [2, -2]])
def test_log_sum_exp_over_any_axes(axes, keepdims, provider):
    x = np.random.default_rng(0).normal(0, 3, (3, 4, 5, 6)).astype(np.float32)
    distinct = axes and tuple({axis % 4 for axis in axes})
    truth = np.log(np.exp(x.astype(np.float64)).sum(distinct, keepdims=bool(keepdims)))
    y = run("LogSumExp", x, axes=axes, keepdims=keepdims, provider=provider)
    assert_close(y, exact(np.asarray(truth)), ulps=1, slack=8 * epsilon_of(x.dtype))


@in_each_type
def test_weighted_log_sum_exp_where_the_plain_sum_fails(dtype, provider):
    info = ml_dtypes.finfo(dtype)
    tiny, huge = float(info.smallest_subnormal), float(info.max)
    cases = [
        ([1000, 999], [1, -1]),
        ([-1000, -999], [1, -1]),
        ([0, -1e-7], [1, -1]),  # cancels almost wholly
        ([0, -20], [1, 1]),
        ([1e308, -3], [0, -2]),  # a zero weight hides the peak
        ([0, np.log(tiny) - np.log(huge) + 5], [tiny, huge]),  # the lower x decides
        ([3, 3], [huge, huge]),
        ([-INF, 2], [5, -tiny]),
    ]
    x, w = (typed(values, dtype) for values in zip(*cases, strict=True))
    truth, signs = [], []
    for xs, ws in zip(exact(x), exact(w), strict=True):
        peak = max(xs[ws != 0])
        total = mp.fsum(b * exp(a - peak) for a, b in zip(xs, ws, strict=True) if b)
        truth.append(peak + mp.log(abs(total)))
        signs.append(int(mp.sign(total)))
    y, sign = run("WeightedLogSumExp", x, w, axes=[1], keepdims=0, provider=provider)
    assert_close(y, truth, ulps=4)
    assert sign.tolist() == signs


@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [
        ([1, 1], [2, -2], [-INF, 0]),
        ([1, 2], [0, 0], [-INF, 0]),
        ([-INF, -INF], [1, 1], [-INF, 0]),
        ([], [], [-INF, 0]),
        ([INF, 1], [-1, 1], [INF, -1]),
        ([-1000, 1], [INF, -1], [INF, 1]),
        ([INF, INF], [1, -1], [NAN, NAN]),
        ([INF, 1], [0, 1], [NAN, NAN]),
        ([NAN, 1], [0, 1], [NAN, NAN]),
        ([-INF, 1], [INF, 1], [NAN, NAN]),
    ],
)
def test_weighted_log_sum_exp_at_zero_and_infinity(x, w, expected, provider):
    got = run("WeightedLogSumExp", np.float32(x), np.float32(w), keepdims=0, provider=provider)
    np.testing.assert_array_equal(got, expected)


@in_each_type
def test_log_matmul_exp_is_exact_where_the_peaks_miss_each_other(dtype, provider):
    lines = [[60, -60], [-60, 60], [700, -700], [-1e8, 1e8], [1e308, 1e308], [0.5, -1], [-INF, 0]]
    lines += [[0, -INF], [-INF, -INF], [INF, 0], [NAN, 0], [-1e308, 3]]
    a = typed(lines, dtype)
    b = np.ascontiguousarray(a.T)
    truth = log_matmul_exp(exact(a), exact(b))
    assert_close(run("LogMatMulExp", a, b, provider=provider), truth, 2, 4 * epsilon_of(dtype))


@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (5,)],
        [(5,), (2, 5, 3)],
        [(2, 4, 5), (5,)],
        [(2, 1, 4, 5), (3, 5, 6)],
        [(3, 4, 5), (1, 1, 5, 6)],
        [(4, 0), (0, 3)],
        [(0, 4, 2), (2, 3)],
        [(400, 300), (300, 270)],
    ],
    ids=str,
)
def test_log_matmul_exp_has_matmuls_shapes(shapes, provider):
    a, b = (np.random.default_rng(len(s)).normal(0, 3, s).astype(np.float32) for s in shapes)
    with np.errstate(divide="ignore"):
        truth = np.log(np.exp(a.astype(np.float64)) @ np.exp(b.astype(np.float64)))
    y = run("LogMatMulExp", a, b, provider=provider)
    assert y.shape == truth.shape
    np.testing.assert_allclose(y, truth, rtol=3e-7, atol=2e-6)


@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [
        ([0, 6e17, 0], [1, 1, np.inf], [0, 0, np.nan]),
        ([np.inf, 1, 2], [1e-44, 1, 1], [np.nan, 0, 0]),
        ([np.inf, 1, np.nan], [1, 1, 1], [np.nan] * 3),
        ([3e38, 1, 1], [0, 3, 1], [0, 0.75, 0.25]),
        ([3e38, 3e38, 1], [3e38, 1e38, 1], [0.75, 0.25, 0]),
        ([-np.inf] * 3, [3e38, 1, 1], [np.nan] * 3),
        ([1, 2, 3], [0, 0, 0], [np.nan] * 3),
    ],
)
def test_weighted_softmax_at_zero_and_infinity(x, w, expected, provider):
    got = run("WeightedSoftmax", *np.array([x, w], np.float32), provider=provider)
    np.testing.assert_allclose(got, expected, rtol=3e-7)
