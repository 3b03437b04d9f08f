"""What an error measured by norms would hide, and what a deployment needs of `half`."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from files.samples import assert_one_error, command
from half.networks import (
    SAMPLES,
    UNSEEN,
    WIDTH,
    drawn,
    matrix_types,
    network,
    rows,
    run_strictly,
    weight,
    with_weights,
)
from onnx import TensorProto
from rules.sketch import op

import onnx_stable


def two_layers():
    return network(lambda x: op.Relu(x @ weight(0)) @ weight(1))


def true_layers(feeds):
    return np.maximum(feeds["x"].astype(np.float64) @ weight(0), 0) @ weight(1)


def decoder():
    return with_weights(
        """g (float[1, 1, 64] x, float[1, n, 64] past)
        => (float[1, 1, 64] y, float[1, m, 64] present)
        { k = MatMul(x, w) present = Concat<axis = 1>(past, k)
          t = Transpose<perm = [0, 2, 1]>(present) s = MatMul(x, t) p = Softmax(s)
          y = MatMul(p, present) }""",
        w=weight(0),
    )


def test_ids_that_are_held_as_floats_stay_exact():
    model = with_weights(
        f"""g (float[n, {WIDTH}] x, float[n, 1] id) => (float[n, {WIDTH + 1}] y) {{
        h = MatMul(x, w) y = Concat<axis = 1>(id, h) }}""",
        w=weight(0),
    )
    ids = np.arange(5, dtype=np.float32)[:, None]
    converted = onnx_stable.half(model, rows(0) | {"id": ids}).model
    (got,) = run_strictly(converted, rows(1) | {"id": ids + 40_001})
    np.testing.assert_array_equal(got[:, :1], ids + 40_001)
    assert TensorProto.FLOAT16 in matrix_types(converted)


def test_a_threshold_near_one_still_fires():
    model = network(lambda x: op.Greater(op.Sigmoid(x @ weight(0)), np.float32(0.9999)))
    feeds = rows(1, size=30)
    logits = feeds["x"].astype(np.float64) @ weight(0)
    (got,) = run_strictly(onnx_stable.half(model, SAMPLES).model, feeds)
    is_clear = np.abs(logits - np.log(9999)) > 0.1
    np.testing.assert_array_equal(got[is_clear], (logits > np.log(9999))[is_clear])


def test_a_count_that_the_kernel_would_store_is_not_in_float16():
    model = with_weights(
        """g (float[1, 2, 256, 256] x) => (float[1, 2, 1, 1] y) {
        h = Conv(x, w) r = Relu(h) m = ReduceMean(r, axes) y = Conv(m, w) }""",
        w=drawn(0, 2, 2, 1, 1),
        axes=np.array([2, 3]),
    )
    converted = onnx_stable.half(model, {"x": drawn(1, 1, 2, 256, 256)}).model
    graph = onnx.shape_inference.infer_shapes(converted).graph
    types = {each.name: each.type.tensor_type.elem_type for each in graph.value_info}
    pool = next(node for node in graph.node if node.op_type == "ReduceMean")
    assert types[pool.input[0]] == TensorProto.FLOAT


def test_a_cache_is_filled_in_and_named_until_io_converts_it():
    sample = {"x": drawn(1, 1, 1, 64, size=0.3)}
    assert any("--io past" in each for each in onnx_stable.half(decoder(), sample).warnings)
    result = onnx_stable.half(decoder(), sample, io=["p*"])
    graph = result.model.graph
    types = [each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)]
    assert types == [TensorProto.FLOAT, TensorProto.FLOAT16] * 2
    casts = [node for node in graph.node if node.op_type == "Cast"]
    assert result.casts == len(casts)
    assert not [node for node in casts if {"past", "present"} & {*node.input, *node.output}]


def test_a_cache_whose_width_has_only_a_name_is_filled_in():
    model = with_weights(
        """g (float[1, 1, 64] x, float[1, n, width] past)
        => (float[1, 1, 40] y, float[1, m, width] present)
        { y = MatMul(x, w) present = Concat<axis = 1>(past, y) }""",
        w=weight(0)[:, :40].copy(),
    )
    assert onnx_stable.half(model, {"x": drawn(1, 1, 1, 64)}).passed


def test_bfloat16():
    converted = onnx_stable.half(two_layers(), SAMPLES, to="bfloat16").model
    assert matrix_types(converted) == {TensorProto.BFLOAT16}
    (got,) = run_strictly(converted, UNSEEN)
    np.testing.assert_allclose(got, true_layers(UNSEEN), 0, 8 * ml_dtypes.finfo("bfloat16").eps)


def test_a_kept_node_keeps_its_weight():
    model = two_layers()
    model.graph.node[0].name = "first/product"
    result = onnx_stable.half(model, SAMPLES, keep=["first/*"])
    assert matrix_types(result.model) == {TensorProto.FLOAT, TensorProto.FLOAT16}
    assert result.flop_share == pytest.approx(0.5)


def test_without_samples_it_warns():
    result = onnx_stable.half(two_layers())
    assert any("no samples" in each for each in result.warnings)
    np.testing.assert_allclose(run_strictly(result.model, UNSEEN)[0], true_layers(UNSEEN), 0, 5e-3)


def test_a_folder_of_models(tmp_path):
    (tmp_path / "models").mkdir()
    for name in "ab":
        onnx.save(two_layers(), tmp_path / f"models/{name}.onnx")
    assert command("half", tmp_path / "models", "--output-dir", tmp_path / "out").status == 0
    for name in "ab":
        assert matrix_types(onnx.load(tmp_path / f"out/{name}.onnx")) == {TensorProto.FLOAT16}
    run = command("half", tmp_path / "models/a.onnx", "-o", tmp_path / "c.onnx", "--io", "cache")
    assert_one_error(run, "--io")
