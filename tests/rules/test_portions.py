"""A total less a part of itself keeps both tails, and what has no such form hides no NaN."""

import numpy as np
import pytest
from harness import (
    assert_all_right,
    assert_fixed,
    assert_right_or_as_it_was,
    extreme_rows,
    rewritten,
    run,
    runs_of,
)
from sketch import (
    F16,
    F32,
    F64,
    columns,
    exp,
    log,
    normalised,
    op,
    running,
    sigmoid,
    sketch,
    softmax,
)
from truth import truth

KEPT = np.array([1, 0, 1, 1, 0, 1], bool)
GROUPS = np.array([KEPT, ~KEPT, np.arange(6) < 2]).T.astype(F64)


def feeds_of(dtype=F32):
    return {"x": np.concatenate([extreme_rows(dtype, seed) for seed in range(3)])}


DISTRIBUTIONS = {
    "the operator": softmax,
    "by hand": lambda x: normalised(exp(x)),
    "from its logarithm": lambda x: exp(op.LogSoftmax(x, axis=-1)),
    "less its log-sum-exp": lambda x: exp(x - log(exp(x).sum())),
    "of sigmoids": lambda x: normalised(sigmoid(x)),
}
PARTS = {
    "a prefix sum": running,
    "one that leaves itself out, backwards": lambda p: running(p, exclusive=1, reverse=1),
    "one without the last class": lambda p: running(columns(p, 0, -1)),
    "a slice": lambda p: columns(p, 1, 4).sum(),
    "every other class": lambda p: columns(p, 0, 99, 2).sum(keep=False),
    "listed classes": lambda p: op.Gather(p, [-1, 2], axis=1).sum(),
    "a piece of a split": lambda p: op.Split(p, [2, 4], axis=1, outputs=2)[1].sum(),
    "a mask that multiplies": lambda p: (p * KEPT.astype(F64)).sum(),
    "a mask that chooses": lambda p: op.Where(KEPT, p, 0).sum(),
    "a table of groups": lambda p: p @ GROUPS,
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("part", PARTS)
def test_the_logarithm_of_what_a_part_leaves(part, distribution, mode):
    model = sketch(lambda x: log(1 - PARTS[part](DISTRIBUTIONS[distribution](x))))
    assert_fixed(model, feeds_of(), mode)


@pytest.mark.parametrize(("dtype", "opset"), [(F16, 18), (F64, 18), (F32, 11)])
@pytest.mark.parametrize("part", ["a slice", "a mask that multiplies"])
def test_other_types_and_opsets(part, dtype, opset, mode):
    model = sketch(lambda x: log(1 - PARTS[part](softmax(x))), dtype, opset)
    assert_fixed(model, feeds_of(dtype), mode)


NEAR_ONE = {
    "a survival function": lambda x: log(1 - running(softmax(x))),
    "one that is picked from": lambda x: log(op.Gather(1 - running(softmax(x)), [0, 1], axis=1)),
    "a share of the sum": lambda x: log(1 - columns(exp(x), 0, 2).sum() / exp(x).sum()),
}


@pytest.mark.parametrize("name", NEAR_ONE)
def test_a_tiny_part_keeps_its_digits(name, mode):
    x = np.array([[-40, -25, 0, 1, 2, 3], [9, 0, -30, -30, -40, -50]], F32)
    assert_fixed(sketch(NEAR_ONE[name]), {"x": x}, mode, atol=0)


OTHER_FORMS = {
    "a risk set": lambda x: log(exp(x).sum() - running(exp(x)) + exp(x)),
    "a prefix sum less its term": lambda x: log(columns(running(exp(x)) - exp(x), 1, 6)),
    "a hazard": lambda x: softmax(x) / (1 - running(softmax(x)) + softmax(x)),
    "Gini's impurity": lambda x: log(1 - (softmax(x) ** 2).sum()),
    "an epsilon that the sum can pass": lambda x: log(1 - running(softmax(x)) + 1e-8),
    "the logarithm of a winner's": lambda x: log(-log(softmax(x * 0.25).max())),
}


@pytest.mark.parametrize("name", OTHER_FORMS)
def test_other_forms(name, mode):
    assert_fixed(sketch(OTHER_FORMS[name]), feeds_of(), mode)


def test_a_label_that_is_fed(mode):
    model = sketch(lambda x, y: log(1 - (softmax(x) * y).sum()))
    x = feeds_of()["x"]
    assert_fixed(model, {"x": x, "y": np.eye(6, dtype=F32)[x.argmax(1)]}, mode)


@pytest.mark.parametrize(("classes", "labels"), [(0, 0), (1, 3)])
def test_classes_that_are_none_or_broadcast_add_up_to_no_one(classes, labels, mode):
    model = sketch(lambda x, y: exp(y.sum()) / (1 - (softmax(x) * y).sum()), shape=(2, "n"))
    feeds = {"x": np.ones((2, classes), F32), "y": np.full((2, labels), 0.125, F32)}
    for outputs in runs_of(rewritten(model, mode), feeds, mode):
        assert_all_right(outputs, run(model, feeds), feeds)


@pytest.mark.parametrize(
    "part",
    [
        lambda p: op.Gather(p, [1, 1], axis=1).sum(),
        lambda p: op.Slice(p, [0, 1], [2, 3], [0, 1]).sum(),
        lambda p: op.CumSum(p, np.int64(0)),
        lambda p: p.sum(0),
    ],
)
def test_what_is_no_part_of_a_row_stays_right(part, mode):
    model = sketch(lambda x: log(1 - part(softmax(x))), shape=(3, 6))
    feeds = {"x": np.random.default_rng(0).normal(size=(3, 6)).astype(F32) / 4}
    for outputs in runs_of(rewritten(model, mode), feeds, mode):
        assert_all_right(outputs, truth(model, feeds), feeds)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: log(1 - (normalised(exp(x)) * KEPT.astype(F64)).sum()),
        lambda x: 1 / (1 - (normalised(exp(x)) * KEPT.astype(F64)).sum()),
        lambda x: op.Atanh((normalised(exp(x)) * KEPT.astype(F64)).sum()),
        lambda x: log(1 - (exp(log(normalised(exp(x)))) * KEPT.astype(F64)).sum()),
    ],
)
def test_a_remainder_without_digits_stays_as_it_was(form, mode):
    """The length is open, so no identity applies."""
    x = np.array([[100, 99, 98, 99, 100, 97], [116, 100, 0, 0, 0, 0]], F32)
    cured = np.array([[True], [False]])
    assert_right_or_as_it_was(sketch(form, shape=("rows", "n")), {"x": x}, mode, cured)


LOGARITHMS = {
    "the operator": lambda x: op.LogSoftmax(x, axis=-1),
    "of a softmax": lambda x: log(softmax(x)),
    "less a log-sum-exp": lambda x: x - log(exp(x).sum()),
    "less the operator": lambda x: x - x.reduce("ReduceLogSumExp"),
}


@pytest.mark.parametrize("logarithm", LOGARITHMS)
@pytest.mark.parametrize(
    "form",
    [
        lambda p, q: log(1 - p * q),
        lambda p, q: log(p * q + (1 - p) * (1 - q)),
        lambda p, q: log(op.Abs(p - q)),
    ],
)
def test_a_winner_that_comes_from_its_logarithm_falls_short_of_one(form, logarithm, mode):
    model = sketch(lambda x, y: form(exp(LOGARITHMS[logarithm](x)), sigmoid(y)), shape=("rows", 3))
    x = np.array([[20, 0, 1], [100, 0, -20], [100, 0, -20]], F32)
    y = np.array([[40, 1, -3], [-200, 2, 5], [120, -1, 0]], F32)
    assert_fixed(model, {"x": x, "y": y}, mode)


def test_the_last_of_a_normalised_prefix_sum_leaves_nothing(mode):
    model = sketch(lambda x: log(1 - exp(log(running(softmax(x))) - log(softmax(x).sum()))))
    for (got,) in runs_of(rewritten(model, mode), feeds := feeds_of(), mode):
        assert not np.isfinite(got[:, -1]).any()
        assert_all_right([got[:, :-1]], [truth(model, feeds)[0][:, :-1]], feeds)


LEAVING_OUT = {
    "its own term": lambda e, v: ((e * v).sum() - e * v) / (e.sum() - e),
    "a share of one": lambda e, v: ((p := normalised(e) * v).sum() - p) / (1 - normalised(e)),
    "earlier terms": lambda e, v: (
        ((e * v).sum() - running(e * v) + e * v) / (e.sum() - running(e) + e)
    ),
    "its own term for a lesser one": lambda e, v: (
        (running(e * v * 2) + e * v**3 * 1e-9 - e * v * 2) / (running(e) - e + e * v * v * 1e-9)
    ),
}


@pytest.mark.parametrize("name", LEAVING_OUT)
def test_a_weighted_average_that_leaves_out(name, mode):
    model = sketch(lambda x, v: LEAVING_OUT[name](exp(x), v))
    x = extreme_rows(F32, masked=False)
    v = np.random.default_rng(0).uniform(1, 2, x.shape) * np.where(np.arange(7) % 2, 1, -1)[:, None]
    assert_fixed(model, {"x": x, "v": v.astype(F32)}, mode, rtol=3e-5)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: log(1 - exp(x) / running(exp(x), reverse=1)),
        lambda x: log(1 - normalised(exp(x)) @ normalised(exp(x * 0.5)).T),
        lambda x: op.Atanh(1 - 2 * exp(x) / (1 + exp(x))),
        lambda x: op.Atanh((exp(x) - exp(-x)) / (exp(x) + exp(-x))),
    ],
)
def test_what_a_quotient_falls_short_of_one_by(form, mode):
    assert_fixed(sketch(form), {"x": extreme_rows(F32, masked=False)}, mode)


def test_a_top_k_mass_without_digits_stays_as_it_was(mode):
    model = sketch(lambda x: log(1 - op.TopK(normalised(exp(x)), [2], outputs=2)[0].sum()))
    x = np.array([[100, 99, 98, 99, 100, 97], [116, 116, 100, 0, 0, 0]], F32)
    assert_right_or_as_it_was(model, {"x": x}, mode, np.array([[True], [False]]))
