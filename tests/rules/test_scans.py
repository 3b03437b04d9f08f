"""A linear recurrence that is written with prefix sums stays right over long decays and resets."""

import itertools

import numpy as np
import pytest
from harness import assert_all_right, assert_fixed, rewritten, run, runs_of
from sketch import F16, F32, F64, exp, log, op, running, sketch

import onnx_stable


def log_of_running(x):
    """As PyTorch exports logcumsumexp."""
    peak = x.max(1)
    return log(running(exp(x - peak))) + peak


def from_a_first_state(a, y):
    first, others = op.Slice(y, [0], [1], [1]), op.Slice(y, [1], [2**31], [1])
    c = op.Pad(running(op.Slice(a, [1], [2**31], [1])), [0, 1, 0, 0])
    return exp(c + log_of_running(op.Concat(first, others, axis=1) - c))


FORMS = {
    "divided": lambda a, y: running(exp(y) / exp(running(a))) * exp(running(a)),
    "with the signs turned": lambda a, y: running(exp(y) * exp(running(-a))) / exp(running(-a)),
    "in logarithms": lambda a, y: exp(running(a) + log(running(exp(y - running(a))))),
    "shifted by the maximum": lambda a, y: exp(running(a) + log_of_running(y - running(a))),
    "from a first state": from_a_first_state,
}


def feeds_of(length, dtype=F32):
    rng = np.random.default_rng(0)
    a = -rng.random((5, length)) * [[0.1], [60], [0.1], [0.1], [0.1]]
    a[2:, 2::5] = [[-3000], [max(-1e9, float(np.finfo(dtype).min))], [-np.inf]]
    return {"a": a.astype(dtype), "y": rng.normal(size=a.shape).astype(dtype)}


def states(a, x):
    """Step by step in extended precision, where nothing cancels."""
    a, x = np.broadcast_arrays(a.astype(np.longdouble), x.astype(np.longdouble))
    found = [x[:, 0]]
    for t in range(1, a.shape[1]):
        found.append(np.exp(a[:, t]) * found[-1] + x[:, t])
    return np.stack(found, 1).astype(F64)


def assert_follows_the_recurrence(model, feeds, mode):
    want = states(feeds["a"], np.exp(feeds["y"].astype(np.longdouble)))
    result = rewritten(model, mode)
    assert not any("partial" in site.after for site in result.sites)
    for outputs in runs_of(result, feeds, mode):
        assert_all_right(outputs, [want], feeds)


@pytest.mark.parametrize(("length", "declared"), [(6, 6), (70, 70), (70, "steps")])
@pytest.mark.parametrize("form", FORMS)
def test_long_decays_and_resets(form, length, declared, mode):
    model = sketch(FORMS[form], shape=("rows", declared))
    assert_follows_the_recurrence(model, feeds_of(length), mode)


@pytest.mark.parametrize("dtype", [F16, F64])
@pytest.mark.parametrize("form", ["divided", "shifted by the maximum"])
def test_other_types(form, dtype, mode):
    model = sketch(FORMS[form], dtype, shape=("rows", 20))
    assert_follows_the_recurrence(model, feeds_of(20, dtype), mode)


def test_mild_decays_take_the_quick_way_to_the_same_values(mode):
    feeds = {name: each[:1] for name, each in feeds_of(70).items()}
    assert_follows_the_recurrence(sketch(FORMS["divided"], shape=(1, 70)), feeds, mode)


def test_signed_inputs_in_channels_that_share_a_decay(mode):
    model = sketch(
        lambda a, x: running(x / exp(running(a))) * exp(running(a)), a=(2, 12, 1), x=(2, 12, 3)
    )
    rng = np.random.default_rng(0)
    feeds = {"a": rng.uniform(-40, 1, (2, 12, 1)), "x": rng.normal(size=(2, 12, 3))}
    assert_fixed(model, {name: each.astype(F32) for name, each in feeds.items()}, mode)


@pytest.mark.parametrize(
    ("rates", "inputs"), [((2, 1), (2, 9)), ((0, 9), (0, 9)), ((2, 0), (2, 0))]
)
def test_a_lone_rate_decays_nothing_and_empty_tensors_run(rates, inputs, mode):
    model = sketch(FORMS["divided"], a=("rows", "rates"), y=("rows", "steps"))
    feeds = {"a": np.full(rates, -2, F32), "y": np.ones(inputs, F32)}
    for outputs in runs_of(rewritten(model, mode), feeds, mode):
        assert_all_right(outputs, run(model, feeds), feeds)


@pytest.mark.parametrize("form", ["divided", "shifted by the maximum"])
def test_it_is_verified(form):
    assert onnx_stable.rewrite(sketch(FORMS[form], shape=(2, 12)), verify=True).verification.passed


WAYS = [{"exclusive": skips, "reverse": back} for skips in (0, 1) for back in (0, 1)]


def reached(t, length, exclusive, reverse):
    return {*(range(t + exclusive, length) if reverse else range(t + 1 - exclusive))}


def by_pairs(a, x, of_rates, of_terms):
    """Each term times the decay between it and its sum, from the rates that lie between."""
    a, length, want = a.astype(np.longdouble), a.shape[1], np.zeros(x.shape)
    for t in range(length):
        for s in reached(t, length, **of_terms):
            between = reached(t, length, **of_rates) ^ reached(s, length, **of_rates)
            want[:, t] += x[:, s] * np.exp(a[:, sorted(between)].sum(1))
    return want


def either_way(a, y, of_rates, of_terms, in_logarithms=False):
    c, is_alike = running(a, **of_rates), of_rates["reverse"] == of_terms["reverse"]
    if in_logarithms:
        sums = log(running(exp(y - c if is_alike else y + c), **of_terms))
        return exp(sums + c if is_alike else sums - c)
    if is_alike:
        return running(exp(y) / exp(c), **of_terms) * exp(c)
    return running(exp(y) * exp(c), **of_terms) / exp(c)


@pytest.mark.parametrize("in_logarithms", [False, True])
@pytest.mark.parametrize(("of_rates", "of_terms"), [*itertools.product(WAYS, WAYS)], ids=str)
def test_sums_that_run_backwards_or_leave_their_own_out(of_rates, of_terms, in_logarithms):
    def formula(a, y):
        return either_way(a, y, of_rates, of_terms, in_logarithms)

    result, feeds = rewritten(sketch(formula, shape=("rows", "steps"))), feeds_of(14)
    want = by_pairs(feeds["a"], np.exp(feeds["y"].astype(F64)), of_rates, of_terms)
    for rows in (slice(None), slice(1), slice(0)):  # the first row alone takes the quick way
        some = {name: each[rows] for name, each in feeds.items()}
        assert_all_right(run(result.model, some), [want[rows]], some)


RATES = np.array([0.5, 1, 3])
CHANNELS = {
    "a rate for each": lambda c: c.unsqueeze(2) * RATES,
    "a time constant for each": lambda c: op.Reshape(c, [5, 12, 1]) / (1 / RATES),
    "turned twice": lambda c: op.Transpose(-c.T.unsqueeze(2) * -RATES, perm=[1, 0, 2]),
    "by an Einsum": lambda c: op.Einsum(c, RATES, equation="bt,n->btn"),
    "with an offset": lambda c: RATES - c.unsqueeze(2) * -RATES,
}


@pytest.mark.parametrize("dtype", [F16, F32, F64])
@pytest.mark.parametrize("spelling", CHANNELS)
def test_a_prefix_sum_that_channels_scale(spelling, dtype, mode):
    def formula(a, y):
        decay = exp(CHANNELS[spelling](running(a)))
        return running(exp(y).unsqueeze(2) / decay) * decay

    feeds = feeds_of(12, dtype)
    want = states(feeds["a"][..., None] * RATES, np.exp(feeds["y"].astype(F64))[..., None])
    for outputs in runs_of(rewritten(sketch(formula, dtype, shape=(5, 12)), mode), feeds, mode):
        assert_all_right(outputs, [want], feeds)


def test_discounted_returns_are_verified():
    model = sketch(lambda a, y: either_way(a, y, WAYS[2], WAYS[1]), shape=(2, 12))
    assert onnx_stable.rewrite(model, verify=True).verification.passed


def test_a_factor_that_changes_along_the_axis_makes_no_recurrence(mode):
    def formula(a, y):
        decay = exp(running(a) * np.arange(1.0, 7))
        return running(exp(y) / decay) * decay

    assert_fixed(sketch(formula, shape=(2, 6)), {k: v[:2] for k, v in feeds_of(6).items()}, mode)


def flipped(x, end=-(2**63)):
    return op.Slice(x, [-1], [end], [1], [-1])


def backwards(x):
    """PyTorch has no backward prefix sum."""
    return flipped(running(flipped(x)))


RETURNS = {
    "less its own": lambda a, y: backwards(exp(y) * (d := exp(running(a) - a))) / d,
    "from the end": lambda a, y: backwards(exp(y) / (d := exp(backwards(a)))) * d,
    "turned round whole": lambda a, y: flipped(FORMS["divided"](flipped(a), flipped(y))),
    "with its decay turned": lambda a, y: (
        backwards(exp(y) / (d := flipped(exp(running(flipped(a)))))) * d
    ),
}


@pytest.mark.parametrize("declared", [14, "steps"])
@pytest.mark.parametrize("spelling", RETURNS)
def test_discounted_returns_as_pytorch_exports_them(spelling, declared, mode):
    feeds = {name: each[:4] for name, each in feeds_of(14).items()}
    want = states(feeds["a"][:, ::-1], np.exp(feeds["y"][:, ::-1].astype(F64)))[:, ::-1]
    result = rewritten(sketch(RETURNS[spelling], shape=(4, declared)), mode)
    for outputs in runs_of(result, feeds, mode):
        assert_all_right(outputs, [want], feeds)


@pytest.mark.parametrize("end", [-7, -6, -4])
def test_only_a_whole_flip_makes_a_backward_sum(end, mode):
    model = sketch(lambda x: log(flipped(running(flipped(exp(x), end)), -99)), shape=(1, 6))
    assert_fixed(model, {"x": np.array([[100, -200, 3, 0, -150, -300]], F32)}, mode)


def test_float16_sums_after_a_zero_that_is_spelled_out(mode):
    def formula(a, y):
        c = op.Pad(running(op.Slice(a, [1], [2**31], [1])), [0, 1, 0, 0], np.zeros((), F16))
        return running(exp(y) / exp(c)) * exp(c)

    assert_follows_the_recurrence(sketch(formula, F16, shape=(5, 20)), feeds_of(20, F16), mode)
