"""A comparison or a ranking of exponentials is mended along with the site that it meets."""

import numpy as np
import pytest
from harness import assert_fixed, is_right, rewritten, run, runs_of
from sketch import (
    F16,
    F32,
    F64,
    exp,
    log,
    normalised,
    op,
    op_types,
    parsed,
    row,
    sigmoid,
    sketch,
    softmax,
)
from truth import truth

import onnx_stable

FEEDS = {
    "x": [[100, 95, 87, 99.5], [-120, -110, -130, -111], [0, -120, -110, -20], [0.5, 1, -1, 2]],
    "y": [[99, 97, 86, 88], [-122, -105, -131, -115], [0.5, -125, -108, -22], [1, 0.2, -2, 3]],
}


def feeds_in(dtype=F32):
    scale = {F16: 1 / 8, F32: 1, F64: 8}[dtype]
    return {name: (np.array(rows) * scale).astype(dtype) for name, rows in FEEDS.items()}


def switch(condition):
    return condition.cast(condition.graph.dtype)


def picked(values, indices):
    return op.GatherElements(values, indices, axis=-1)


def signed_log(t):
    return op.Sign(t) * log(op.Abs(t))


def acceptance(x, y):
    return op.Where(exp(x) > exp(y), 1, exp(x) / exp(y))


FORMS = {
    "an acceptance probability": acceptance,
    "a maximum by hand": lambda x, y: log(op.Where(exp(x) > exp(y), exp(x), exp(y))),
    "the same, by a difference": lambda x, y: log(op.Where(exp(x) - exp(y) > 0, exp(x), exp(y))),
    "the larger of two shares": lambda x, y: log(
        op.Where(softmax(x) > softmax(y), softmax(x), softmax(y))
    ),
    "sigmoids that tie at 0 and at 1": lambda x, y: log(
        op.Where(sigmoid(x) > sigmoid(y), 1 - sigmoid(x), sigmoid(y))
    ),
    "a mask of the largest term": lambda x, y: log(
        (exp(y) * switch(op.Equal(exp(x), exp(x).max()))).sum()
    ),
    "a threshold on inf - inf": lambda x, y: normalised(
        (gap := exp(x) * op.Abs(y) - exp(y) * 2) * switch(gap > -0.25)
    ),
    "the sign of a difference": lambda x, y: signed_log(exp(x) - exp(y)),
    "the sign of a weighted sum": lambda x, y: signed_log((exp(x) * y).sum()),
    "the largest exponential": lambda x, y: log(picked(exp(y), op.ArgMax(exp(x), axis=-1))),
    "the least share": lambda x, y: log(picked(softmax(y), op.ArgMin(softmax(x), axis=-1))),
    "the largest weighted term": lambda x, y: log(
        picked(exp(x), op.ArgMax(exp(x) * (y * y - 0.001), axis=-1))
    ),
    "the three largest shares": lambda x, y: log(
        picked(softmax(y), op.TopK(softmax(x), [3], outputs=2)[1])
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_true_branch_is_taken(name, mode):
    assert_fixed(sketch(FORMS[name], shape=("rows", 4)), feeds_in(), mode)


@pytest.mark.parametrize("dtype", [F16, F64])
@pytest.mark.parametrize("opset", [9, 13, 21])
def test_in_other_types_and_opsets(dtype, opset):
    assert_fixed(sketch(acceptance, dtype, opset, ("rows", 4)), feeds_in(dtype), "standard")


def test_a_condition_that_chooses_a_subgraph():
    model = parsed("""g (float[1] x, float[1] y) => (float[1] out) {
        p = Exp(x)  q = Exp(y)  is_above = Greater(p, q)
        out = If(is_above) <
            then_branch = a () => (float[1] down) { down = Div(q, p) },
            else_branch = b () => (float[1] up) { up = Div(p, q) }>
    }""")
    feeds = {"x": np.array([-120], F32), "y": np.array([-122], F32)}
    assert np.isnan(run(model, feeds)[0])
    np.testing.assert_allclose(run(rewritten(model).model, feeds)[0], np.exp(-2), 1e-6)


def test_it_is_one_site_that_verifies_and_can_be_skipped():
    model = sketch(acceptance, shape=("rows", 4))
    result = onnx_stable.rewrite(model, verify=True, inputs=feeds_in())
    assert result.verification.passed
    (site,) = result.sites
    assert onnx_stable.rewrite(model, skip=[site.output]).model == model


def test_verify_fails_a_comparison_that_is_turned_round():
    before = sketch(lambda x, y: exp(x) > exp(y))
    assert onnx_stable.verify(before, sketch(lambda x, y: (x + 0) > (y + 0))).sites
    assert not onnx_stable.verify(before, sketch(lambda x, y: (x + 0) < (y + 0))).passed
    assert not onnx_stable.verify(before, sketch(lambda x, y: (x + 1e-3) > (y + 0))).passed


def test_a_site_stays_if_its_decision_cannot_be_written():
    model = sketch(lambda x, y: exp(x) / exp(y) * switch(exp(x) < exp(y)), opset=8)
    result = rewritten(model)
    assert not result.sites
    assert "Where" in result.skipped[0].reason


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (switch(softmax(x) > softmax(y)), log(softmax(x))),
        lambda x, y: picked(log(softmax(x)), op.ArgMax(softmax(x), axis=-1)) + y.max(),
        lambda x, y: switch(softmax(x) > 0) * y + log(softmax(x)),
    ],
    ids=["it meets no site", "the largest share is in range", "it finds a mask"],
)
def test_decisions_that_stay_as_they_are(form):
    def decisions(model):
        return [node for node in model.graph.node if node.op_type in ("ArgMax", "Greater")]

    model = sketch(form)
    result = rewritten(model)
    assert result.sites
    assert decisions(result.model) == decisions(model)
    assert "Where" not in op_types(result.model)


def test_a_threshold_on_a_product_of_huge_and_tiny_factors(mode):
    def formula(x):
        total = exp(x) + (exp(x) ** 2).reduce("ReduceProd")
        return log(total * switch(total > 0.25) + exp(x) ** 2)

    assert_fixed(sketch(formula, shape=(1, 3)), {"x": np.array([[80, -79, 2]], F32)}, mode)


RECTIFIERS = {
    "where it is negative": lambda p, q: op.Where(p - q < 0, 0, p - q),
    "where one is less": lambda p, q: op.Where(p < q, 0, p - q),
    "by a switch": lambda p, q: (p - q) * (1 - switch(p - q < 0)),
    "to its size": lambda p, q: op.Where(p - q < 0, -(p - q), p - q),
    "by its sign": lambda p, q: (p - q) * op.Sign(p - q),
    "less the lesser": lambda p, q: p - op.Min(p, q),
}


@pytest.mark.parametrize("reader", [normalised, log])
@pytest.mark.parametrize("source", [exp, sigmoid, softmax])
@pytest.mark.parametrize("name", RECTIFIERS)
def test_a_rectified_difference_lets_no_wrong_sign_through(name, source, reader, mode):
    model = sketch(lambda x, y: reader(RECTIFIERS[name](source(x), source(y))), shape=("rows", 3))
    x = [[147.9, -115.4, -52.7], [-55.2, -144.5, 65.6], [-27.6, 1, 2], [-162.5, -67.2, -179.7]]
    y = [[250.4, 176.4, 153.2], [-18.3, -141.9, 33.6], [-20.2, 0, 1], [90.2, 283.3, 193.1]]
    feeds = {"x": np.array(x, F32), "y": np.array(y, F32)}
    (before,), (true,) = run(model, feeds), truth(model, feeds)
    for (after,) in runs_of(rewritten(model, mode), feeds, mode):
        is_kept = (after == before) | (np.isnan(after) & np.isnan(before))
        assert (is_right(after, true, rtol=1e-4) | is_kept).all()


def test_the_excess_of_close_exponentials_is_exactly_zero_for_the_lesser(mode):
    model = sketch(lambda x, y: normalised(exp(x) - op.Min(exp(x), exp(y))), shape=(1, 3))
    feeds = {"x": row(1.26e-5, -1.32e-5, 6.4e-5), "y": row(3.59e-5, -3.4e-5, 3.2e-5)}
    assert_fixed(model, feeds, mode)


def test_slopes_of_a_tanh_are_compared_exactly(mode):
    def accepted(x, y):
        p, q = (1 - op.Tanh(each) ** 2 for each in (x, y))
        return op.Where(p > q, 1.0, p / q)

    feeds = {"x": np.array([[-11.7, 30, 1]], F32), "y": np.array([[-24.5, 28, 2]], F32)}
    assert_fixed(sketch(accepted, shape=(1, 3)), feeds, mode)
