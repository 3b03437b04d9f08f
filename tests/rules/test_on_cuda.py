"""What CUDA's operators get wrong, a rewrite may not hand them. Without a GPU they are imitated."""

import numpy as np
import pytest
from harness import CPU, assert_all_right, rewritten, run
from like_cuda import run_like_cuda
from sketch import F32, F64, exp, log, normalised, op, sigmoid, sketch, softmax
from truth import truth

import onnx_stable

INF = np.inf
MASKED = [[-INF, -2, -30, -INF, 3, -11], [-INF] * 5 + [0], [1, 2, 3, 4, 5, 6]]


def before_and_after(model, feeds, mode, provider):
    result = rewritten(model, mode)
    assert result.sites
    if provider == CPU:
        return [run_like_cuda(each, feeds) for each in (model, result.model)]
    return [run(each, feeds, provider, library=mode == "custom") for each in (model, result.model)]


@pytest.mark.parametrize(
    "form", [normalised, lambda e: normalised(e) * log(normalised(e)), lambda e: 1 - normalised(e)]
)
def test_a_float64_softmax_by_hand_keeps_its_digits(form, mode, provider):
    model = sketch(lambda x: form(exp(x)), F64)
    feeds = {"x": np.array([[0.25, -1.25, 2, 0.75, -0.5, 1.5]])}
    for outputs in before_and_after(model, feeds, mode, provider):
        assert_all_right(outputs, truth(model, feeds), feeds)


@pytest.mark.parametrize("offset", [5000, 1e8])
def test_a_log_softmax_of_unknown_rank_is_right_under_an_offset(offset, mode, provider):
    model = sketch(lambda x: log(op.Softmax(x)), opset=11, shape=None)
    feeds = {"x": np.array([[0, -1, -2.5, 1, 1, -10]], F32) + F32(offset)}
    for outputs in before_and_after(model, feeds, mode, provider):
        assert_all_right(outputs, truth(model, feeds), feeds)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("source", [exp, sigmoid])
def test_the_largest_of_masked_terms_has_an_infinite_logarithm(source, dtype, mode, provider):
    model = sketch(lambda x: log(source(x).max()), dtype)
    lowest = np.finfo(dtype).min
    feeds = {"x": np.array([[-INF] * 6, [lowest] * 6, MASKED[0]], dtype)}
    _, after = before_and_after(model, feeds, mode, provider)
    assert after[0][:2, 0].tolist() == [-INF, lowest]
    assert_all_right([after[0][2:]], truth(model, {"x": feeds["x"][2:]}), feeds)


@pytest.mark.parametrize("source", [exp, sigmoid, softmax, lambda x: normalised(exp(x))])
@pytest.mark.parametrize(("length", "count"), [(6, 5), (3000, 20)])
def test_the_top_k_of_a_masked_row_stay_within_it(length, count, source, mode, provider):
    def top(x):
        values, indices = op.TopK(source(x), [count], outputs=2)
        return log(values), indices

    x = np.pad(np.array(MASKED, F32), [(0, 0), (0, length - 6)], constant_values=-INF)
    model = sketch(top, shape=x.shape)
    _, (logs, indices) = before_and_after(model, {"x": x}, mode, provider)
    assert all(len({*row} & {*range(length)}) == count for row in indices.tolist())
    assert (np.take_along_axis(x, indices, 1) == -np.sort(-x)[:, :count]).all()
    assert_all_right([logs], truth(model, {"x": x})[:1], {})


@pytest.mark.parametrize(("choose", "sign"), [(op.ArgMax, 1), (op.ArgMin, -1)])
def test_a_masked_column_has_a_winner(choose, sign, mode, provider):
    def winner(x):
        return log(op.GatherElements(p := sigmoid(x), choose(p * sign, axis=0), axis=0))

    x = np.array([[-INF, -200, 1], [-INF, -150, 0]], F32)
    model = sketch(winner, shape=x.shape)
    _, after = before_and_after(model, {"x": x}, mode, provider)
    assert_all_right(after, truth(model, {"x": x}), {})


EMPTY = {
    "a matrix product": lambda x: log(exp(x) @ exp(x.graph.tensor(np.eye(12, dtype=F32)))),
    "a product over the batch": lambda x: log(exp(x).T @ exp(x)),
    "a prefix sum": lambda x: log(op.CumSum(exp(x), np.array(1))),
    "a prefix sum over the batch": lambda x: log(op.CumSum(exp(x), np.array(0))),
    "a softmax after a site": lambda x: softmax(log(1 + exp(x))),
}


@pytest.mark.parametrize("form", EMPTY.values(), ids=EMPTY)
def test_an_empty_batch_still_runs(form, mode, provider):
    model = sketch(form, shape=("rows", 12))
    before, after = before_and_after(model, {"x": np.zeros((0, 12), F32)}, mode, provider)
    np.testing.assert_array_equal(after[0], before[0], strict=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: softmax(log(exp(x) + exp(y))),
        lambda x, y: (softmax(z := x + y), log(exp(z) * exp(-y))),
        lambda x, y: (softmax(z := x + x), log(exp(z) * exp(-y) * exp(-x))),
    ],
)
def test_no_softmax_comes_to_be_the_only_reader_of_an_add(form):
    """CUDA fuses the two, and then dies on an empty batch."""
    model = sketch(form)
    result = rewritten(model)
    nodes = result.model.graph.node
    (logits,) = (node.input[0] for node in nodes if node.op_type == "Softmax")
    is_a_sum = any(node.op_type == "Add" and logits in node.output for node in nodes)
    assert not is_a_sum or sum(logits in node.input for node in nodes) > 1
    assert onnx_stable.verify(model, result.model).passed


def test_a_softmax_that_was_fused_with_its_add_stays_so():
    model = sketch(lambda x, y, z: (softmax(x + y), log(sigmoid(z))))
    assert list(rewritten(model).model.graph.node[:2]) == list(model.graph.node[:2])
