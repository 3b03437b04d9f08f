"""log(sigmoid), log(1 - sigmoid) and log(softmax): every type, opset, shape and move."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import (
    assert_all_right,
    assert_fixed,
    every_exponent,
    extreme_rows,
    rewritten,
    run,
    runs_of,
    skip_if_held_to_float32,
)
from sketch import F16, F32, F64, log, op, op_types, sigmoid, sketch, softmax
from truth import truth

TYPES = [F16, F32, F64]
OPSETS = [7, 8, 9, 10, 11, 12, 13, 15, 17, 18, 20, 23, 26]


@pytest.mark.parametrize("dtype", TYPES)
def test_log_sigmoid_keeps_both_tails_at_every_exponent(dtype, mode, provider):
    model = sketch(lambda x: log(sigmoid(x)), dtype, shape=["n"])
    limits = np.finfo(dtype)
    feeds = {"x": every_exponent(dtype)}
    # mpmath cannot tell 1 / (1 + exp(-1e30)) from 1, so the judge is the same function respelled.
    like = sketch(lambda x: -op.Softplus(-x), dtype, shape=["n"])
    tolerance = {"rtol": 5 * float(limits.eps), "atol": 2 * float(limits.smallest_subnormal)}
    result = assert_fixed(model, feeds, mode, provider, like=like, **tolerance)
    assert [site.rule for site in result.sites] == ["log-sigmoid"]
    assert not {"Sigmoid", "Softplus"} & set(op_types(result.model))
    assert (op_types(result.model) == ["StableLogSigmoid"]) == (mode == "custom")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("function", [lambda x: log(sigmoid(x)), lambda x: log(softmax(x))])
def test_nan_stays_nan(function, dtype, mode, provider):
    feeds = {"x": np.array([[np.nan, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]], dtype)}
    model = sketch(function, dtype)
    for (got,) in runs_of(rewritten(model, mode), feeds, mode, provider):
        assert np.isnan(got[0]).sum() == (6 if "Softmax" in op_types(model) else 1)
        assert np.isfinite(got[1]).all()


@pytest.mark.parametrize(
    "complement",
    [
        lambda p: 1 - p,
        lambda p: -p + 1,
        lambda p: 1 + p * -1,
        lambda p: -(p - 1),
        lambda p: op.Sum(-p, 1),
        lambda p: np.ones((1, 1, 6)) - p,
        lambda p: 1 - op.Reshape(p, [-1, 3]).T,
        lambda p: op.Expand(p.graph.tensor(1), op.Shape(p)) - p,
    ],
)
def test_one_minus_sigmoid_in_each_spelling(complement, mode, provider):
    model = sketch(lambda x: log(complement(sigmoid(x))))
    result = assert_fixed(model, {"x": extreme_rows(F32) / 2}, mode, provider)
    assert result.sites[-1].rule == "log-one-minus-sigmoid"


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_log_softmax_on_masked_and_largest_rows(axis, dtype, mode, provider):
    top = np.finfo(dtype).max
    rows = [[top, top, 0, 0, 0, 1], [-top] * 6, [top / 2, -top / 2, 0, 1, 2, -np.inf]]
    x = np.concatenate([extreme_rows(dtype), np.array(rows, dtype)])
    model = sketch(lambda x: log(softmax(x, axis)), dtype, shape=["rows", "columns"])
    assert_fixed(model, {"x": x.T.copy() if axis == 0 else x}, mode, provider)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("opset", OPSETS)
def test_every_opset_with_the_old_softmax_flattening(opset, dtype, mode, provider):
    def function(x):
        return log(sigmoid(x)), log(1 - sigmoid(x)), log(op.Softmax(x)), log(softmax(x, 2))

    model = sketch(function, dtype, opset, shape=["n", 2, 3])
    if opset == 7:  # which has no Max for the form by hand
        skip_if_held_to_float32(model, dtype, provider)
    result = assert_fixed(model, {"x": extreme_rows(dtype).reshape(-1, 2, 3) / 2}, mode, provider)
    assert len(result.sites) == 4


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize("shape", [None, ["a", "b"]])
@pytest.mark.parametrize("size", [(7, 6), (0, 6), (3, 0)])
def test_unknown_and_empty_shapes(size, shape, opset, mode, provider):
    model = sketch(lambda x: (log(sigmoid(x)), log(op.Softmax(x))), opset=opset, shape=shape)
    feeds = {"x": np.resize(extreme_rows(F32), size)}
    result = rewritten(model, mode)
    assert len(result.sites) == 2
    for outputs in runs_of(result, feeds, mode, provider):
        assert_all_right(outputs, truth(model, feeds), feeds)


def test_scalar(mode, provider):
    model = sketch(lambda x: log(sigmoid(x)), shape=[])
    assert_fixed(model, {"x": np.array(-200, F32)}, mode, provider)


@pytest.mark.parametrize("function", [lambda x: log(sigmoid(x)), lambda x: log(softmax(x))])
def test_bfloat16(function, mode):
    """The CPU provider has no bfloat16 Sigmoid or Log, so only the rewritten model runs."""
    model = sketch(lambda x: function(x.cast(ml_dtypes.bfloat16)).cast(F32))
    feeds = {"x": extreme_rows(F32).astype(ml_dtypes.bfloat16).astype(F32)}
    assert_fixed(model, feeds, mode, loads=False, rtol=2**-8)


MOVES = {
    "Identity": lambda p: op.Identity(p),
    "Dropout": lambda p: op.Dropout(p),
    "Cast": lambda p: p.cast(F64).cast(F32),
    "Reshape": lambda p: op.Reshape(p, op.Concat(op.Shape(p, end=1), [3, -1], axis=0)),
    "Flatten": lambda p: op.Flatten(p, axis=0),
    "Transpose": lambda p: p.T,
    "Squeeze": lambda p: op.Squeeze(p.unsqueeze(0, 2), [0]),
    "Expand": lambda p: op.Expand(p, [2, 1, 1]),
    "Tile": lambda p: op.Tile(p, [2, 2]),
    "Slice": lambda p: op.Slice(p, [5], [0], [1], [-2]),
    "Split": lambda p: op.Split(p, [2, 4], axis=1, outputs=2)[1],
    "Concat": lambda p: op.Concat(p, p.graph.tensor(np.full((1, 6), 0.5)), p, axis=0),
    "Gather": lambda p: op.Gather(p, [5, 1, 1], axis=1),
    "GatherElements": lambda p: op.GatherElements(p, [[1, 2]] * 7, axis=1),
    "GatherND": lambda p: op.GatherND(p, [[1, 2], [3, 2], [4, 5]]),
    "TopK": lambda p: op.TopK(p, [5], outputs=2)[0],
    "Pad": lambda p: op.Pad(p, [0, 1, 0, 2]),
    "ScatterND": lambda p: op.ScatterND(p, [[0]], op.Gather(p, [3])),
}


@pytest.mark.parametrize("source", [sigmoid, softmax])
@pytest.mark.parametrize("move", MOVES)
def test_through_data_movement(move, source, mode, provider):
    model = sketch(lambda x: log(MOVES[move](source(x))))
    assert_fixed(model, {"x": extreme_rows(F32)}, mode, provider)


def test_top_k_indices_follow_the_values_that_were_recovered(mode, provider):
    def function(x):
        values, indices = op.TopK(softmax(x), [4], outputs=2)
        return log(values), indices, values

    assert_fixed(sketch(function), {"x": extreme_rows(F32, masked=False)[1:5] * 2}, mode, provider)


def test_probability_with_other_readers_stays(mode, provider):
    def function(x):
        p = softmax(x)
        return p, log(p), p + 1

    result = assert_fixed(sketch(function), {"x": extreme_rows(F32)}, mode, provider)
    assert op_types(result.model).count("Softmax") == 1


def test_custom_mode_needs_no_library_and_embeds_one_function_per_op():
    model = sketch(lambda x, y: (log(sigmoid(x)), log(sigmoid(y.cast(F64)))), opset=11)
    model.ir_version = 6
    result = rewritten(model, "custom")
    assert [(f.domain, f.name) for f in result.model.functions] == [
        ("onnx_stable", "StableLogSigmoid")
    ]
    assert result.model.ir_version == 8
    feeds = dict.fromkeys("xy", np.full((1, 6), -1000, F32))
    assert [got[0, 0] for got in run(result.model, feeds)] == [-1000, -1000]


def test_custom_mode_keeps_ir_3_initializers_constant():
    model = sketch(lambda x: log(1 - sigmoid(x)), opset=8)
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("c0", 1, []))
    result = assert_fixed(model, {"x": extreme_rows(F32) / 2}, "custom")
    assert result.model.ir_version == 3
    assert not result.model.functions
