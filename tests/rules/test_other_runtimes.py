"""Rewritten models on OpenVINO, tract and OpenCV, whose operators treat a NaN in their own ways."""

import numpy as np
import pytest
from harness import is_right, rewritten
from sketch import F32, exp, log, op, sigmoid, sketch, softmax
from test_random_compositions import COUNT, Judge, random_feeds, random_model
from truth import truth

import onnx_stable
from onnx_stable._graph.graph import Graph
from onnx_stable._run.runtime import Runtime, is_installed

pytestmark = pytest.mark.slow
INF = np.inf
IS_SEEN = np.tri(3, dtype=bool)


@pytest.fixture(params=["openvino", "tract", "opencv"])
def run_each(request):
    if not is_installed(request.param):
        pytest.skip(f"{request.param} is not installed")

    def run(model, *batch):
        session = Runtime.named(request.param, Graph(model)).session(model)
        try:
            return session.run_each(batch)
        finally:
            session.close()

    return run


def rows(**columns):
    """Wide enough for a runtime's vector loop, which may differ from the one for its remainder."""
    return {name: np.tile(np.float32(column), (3, 8)) for name, column in columns.items()}


def test_a_test_for_a_number_fails_for_nan(run_each):
    """Two ends at one infinity are NaN apart, and the mass between them is 0."""
    model = sketch(lambda a, b: log(sigmoid(a) - sigmoid(b)), shape=(3, 24))
    ((after,),) = run_each(rewritten(model).model, rows(a=[-INF, INF, 31], b=[-INF, INF, 30]))
    assert np.allclose(after[0, :3], [-INF, -INF, -30 + np.log1p(-np.exp(-1))], rtol=1e-5)


def masked(x):
    return softmax(op.Where(IS_SEEN, x, -1e4))


GIVING_UP = {
    "a mask that cancels in a product": lambda x, y: masked(x) @ (y / masked(x)).T,
    "the same, as a share": lambda x, y: (lambda p: p / (p + exp(y)))(
        masked(x) @ (exp(y) / masked(x)).T
    ),
    "the same, as an addend": lambda x, y: log(masked(x) @ (exp(y) / masked(x)).T + sigmoid(y)),
    "the same, the other way round": lambda x, y: log(
        masked(x) @ (exp(y) / masked(x)).T + sigmoid(y).sum()
    ),
}


@pytest.mark.parametrize("name", GIVING_UP)
def test_a_clip_does_not_turn_the_nan_of_a_guard_into_a_number(name, run_each):
    model, rng = sketch(GIVING_UP[name], shape=(3, 3)), np.random.default_rng(0)
    feeds = {name: rng.normal(size=(3, 3)).astype(F32) for name in "xy"}
    result = rewritten(model)
    ((after,),) = run_each(result.model, feeds)
    assert result.sites and np.isfinite(after).any()
    assert (is_right(after, truth(model, feeds)[0]) | ~np.isfinite(after)).all()


def test_a_factor_that_cancels_leaves_its_nan(run_each):
    model = sketch(lambda x, y: log(exp(x) * sigmoid(y) / exp(x)), shape=(3, 24))
    ((after,),) = run_each(rewritten(model).model, rows(x=[np.nan, 200, 0], y=[0, 0, -200]))
    assert np.allclose(after[0, :3], [np.nan, -np.log(2), -200], equal_nan=True)


def test_a_masked_probability_to_the_power_of_zero_is_one(run_each):
    model = sketch(lambda x, t: exp(x) ** t * log(sigmoid(t)), shape=(3, 16))
    ((after,),) = run_each(rewritten(model).model, rows(x=[-INF, -200], t=[0, 0.01]))
    assert np.allclose(after[0, :2], -np.log1p(np.exp([0, -0.01])) * np.exp([0, -2]), rtol=1e-5)


def test_the_ceiling_of_a_share_keeps_a_nan(run_each):
    model = sketch(lambda x, y: (lambda p: p / (p + exp(y)))(exp(x) * op.Abs(y)), shape=(3, 24))
    ((after,),) = run_each(rewritten(model).model, rows(x=[-INF, 200, 0], y=[-INF, 1, 0]))
    assert not np.isfinite(after[0, 0]) and after[0, 1:3].tolist() == [1, 0]


LOOK_ALIKES = {
    "a softplus": lambda x, y: log((exp(x) + op.Gather(exp(x), [2, 0, 0])) * exp(x)),
    "a softmax": lambda x, y: sigmoid(y) * y / op.Sqrt(exp(x * 2)).sum(),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_form_is_not_fused_into_what_it_resembles(name, opset, run_each):
    model, rng = sketch(LOOK_ALIKES[name], shape=(3, 3), opset=opset), np.random.default_rng(0)
    feeds = {each.name: rng.normal(size=(3, 3)).astype(F32) for each in model.graph.input}
    result = rewritten(model)
    ((after,),) = run_each(result.model, feeds)
    assert result.sites and is_right(after, truth(model, feeds)[0]).all()


@pytest.mark.parametrize("opset", [9, 11, 13, 18])
def test_the_count_that_decides_an_if_loads_at_any_opset(opset, run_each):
    model = sketch(lambda x: log(exp(x) @ exp(x).T), shape=("m", "n"), opset=opset)
    ((after,),) = run_each(rewritten(model).model, rows(x=[100, 100, 100]))
    assert np.allclose(after, 200 + np.log(24), rtol=1e-6)


def test_no_right_value_becomes_wrong_in_random_compositions(run_each):
    judged = 0
    for seed in range(COUNT):
        rng = np.random.default_rng(seed)
        model, dtype = random_model(rng)
        result = onnx_stable.rewrite(model, no_control_flow=True)
        if dtype == F32 and result.sites:
            batch, judged = [*random_feeds(rng, dtype)], judged + 1
            runs = run_each(model, *batch), run_each(result.model, *batch)
            for feeds, before, after in zip(batch, *runs, strict=True):
                Judge(model, feeds, dtype).assert_no_worse(before, after)
    assert judged > COUNT / 4
