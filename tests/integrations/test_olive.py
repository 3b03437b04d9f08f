"""The passes in real Olive workflows. Skipped without Olive; .ci/integrations installs it."""

import json
import os
import subprocess
import sys

import mpmath as mp
import numpy as np
import onnx
import pytest
from half.networks import (
    ACCURATE,
    SAMPLES,
    UNSEEN,
    error_of,
    matrix_types,
    residual_model,
    residual_truth,
    with_weights,
)

import onnx_stable

os.environ.setdefault("CI", "1")  # where Olive sends no telemetry
olive = pytest.importorskip("olive")

DECODER = """
g (int64[batch, n] input_ids, int64[batch, total] attention_mask, int64[batch, n] position_ids,
   float[batch, 1, past, 2] "past_key_values.0.key",
   float[batch, 1, past, 2] "past_key_values.0.value")
=> (float[batch, n, 2] y, float[batch, 1, total, 2] "present.0.key",
    float[batch, 1, total, 2] "present.0.value")
{
    x = Gather(table, input_ids)
    new = Unsqueeze(x, heads)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", new)
    "present.0.value" = Concat<axis = 2>("past_key_values.0.value", new)
    p = Sigmoid(x)
    y = Log(p)
}
"""
NAIVE = "g (float[n] x) => (float[n] y) { p = Sigmoid(x) y = Log(p) }"
LOADER = """
import numpy as np
from olive.data.registry import Registry

@Registry.register_dataset()
def saved_rows():
    return [{"x": row} for at in range(2) for row in np.load(f"samples/{at}.npz")["x"]]

@Registry.register_dataset()
def prompts():
    return [{"input_ids": np.int64([0, 1, 2]), "attention_mask": np.int64([1, 1, 1])}]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("samples")
    for at, sample in enumerate(SAMPLES):
        np.savez(f"samples/{at}.npz", **sample)
    return tmp_path


def workflow(*passes, **more):
    return {
        "input_model": {"type": "ONNXModel", "model_path": "in.onnx"},
        "passes": {f"step{at}": each for at, each in enumerate(passes)},
        "output_dir": "out",
        **more,
    }


def run(config):
    olive.run(config, package_config=onnx_stable.olive.package_config())


def result_in(folder):
    (path,) = (folder / "out").rglob("*.onnx")
    return onnx.load(path)


@pytest.mark.slow
def test_rewrite_from_the_command_line(folder):
    onnx.save(with_weights(NAIVE), "in.onnx")
    passes = {"type": "OnnxStableRewrite", "mode": "custom", "verify": True}
    (folder / "workflow.json").write_text(json.dumps(workflow(passes)))
    with open("passes.json", "w") as file:
        subprocess.run([sys.executable, "-m", "onnx_stable.olive"], stdout=file, check=True)
    command = ["olive", "run", "--config", "workflow.json", "--package-config", "passes.json"]
    subprocess.run([sys.executable, "-m", *command], check=True)
    model = result_in(folder)
    assert [node.domain for node in model.graph.node] == ["onnx_stable"]
    assert onnx_stable.session(model).run(None, {"x": np.float32([-200])})[0].tolist() == [-200]


@pytest.mark.parametrize("external", [False, True])
def test_half_after_rewrite(folder, external):
    onnx.save(residual_model(), "in.onnx", save_as_external_data=external, location="in.data")
    config = workflow(
        {"type": "OnnxStableRewrite"}, {"type": "OnnxStableHalf", "inputs": "samples"}
    )
    if external:
        config["input_model"] |= {"model_path": ".", "onnx_file_name": "in.onnx"}
    run(config)
    model = result_in(folder)
    assert matrix_types(model) == {onnx.TensorProto.FLOAT16}
    assert error_of(model, UNSEEN, residual_truth(UNSEEN)) < ACCURATE


def test_external_data_follows_a_rewrite(folder):
    text = "g (float[2048] x) => (float[2048] y) { z = Mul(x, w) p = Sigmoid(z) y = Log(p) }"
    model = with_weights(text, w=np.full(2048, 2, np.float32))
    onnx.save(model, "in.onnx", save_as_external_data=True, location="in.data")
    run(workflow({"type": "OnnxStableRewrite"}))
    os.remove("in.data")
    (y,) = onnx_stable.session(result_in(folder)).run(None, {"x": np.full(2048, -100, np.float32)})
    assert set(y) == {-200}


def test_half_with_a_data_config(folder):
    onnx.save(residual_model(), "in.onnx")
    (folder / "loader.py").write_text(LOADER)
    data = {
        "name": "rows",
        "user_script": "loader.py",
        "load_dataset_config": {"type": "saved_rows"},
        "dataloader_config": {"batch_size": 5},
    }
    run(workflow({"type": "OnnxStableHalf", "data_config": "rows"}, data_configs=[data]))
    assert error_of(result_in(folder), UNSEEN, residual_truth(UNSEEN)) < ACCURATE


def test_a_failure_leaves_no_model(folder):
    onnx.save(residual_model(), "in.onnx")
    with pytest.raises(onnx_stable.InputError, match="was not written"):
        run(workflow({"type": "OnnxStableHalf", "inputs": "samples", "max_error": 1e-9}))
    assert not list((folder / "out").rglob("*.onnx"))


def test_repair_cures_what_its_samples_show(folder):
    text = (
        "g (float[n] x) => (float[n] y) { u = Add(x, one) a = Sqrt(u) b = Sqrt(x) y = Sub(a, b) }"
    )
    onnx.save(with_weights(text, one=np.float32(1)), "in.onnx")
    x = np.float32([1, 1e4, 1e9])
    np.savez("x.npz", x=x)
    run(workflow({"type": "OnnxStableRepair", "inputs": "x.npz", "max_error": 1e-5}))
    (y,) = onnx_stable.session(result_in(folder)).run(None, {"x": x})
    np.testing.assert_allclose(y, [float(mp.sqrt(int(n) + 1) - mp.sqrt(int(n))) for n in x], 1e-5)


def test_a_repair_that_fails_leaves_no_model(folder):
    onnx.save(with_weights(NAIVE), "in.onnx")
    np.savez("x.npz", x=np.float32([-200, 0]))
    with pytest.raises(onnx_stable.InputError, match="not repaired: at "):
        run(workflow({"type": "OnnxStableRepair", "inputs": "x.npz", "keep": ["*"]}))
    assert not list((folder / "out").rglob("*.onnx"))


@pytest.mark.parametrize("name", ["OnnxStableRepair", "OnnxStableHalf"])
def test_olive_completes_a_decoders_prompts_with_positions_and_a_cache(folder, name):
    table = np.float32([[-200, 1], [2, -30], [0.5, -1]])
    onnx.save(with_weights(DECODER, table=table, heads=np.int64([1])), "in.onnx")
    (folder / "loader.py").write_text(LOADER)
    data = {"name": "text", "user_script": "loader.py", "load_dataset_config": {"type": "prompts"}}
    run(workflow({"type": name, "data_config": "text"}, data_configs=[data]))
    ids, cache = np.int64([[0, 1, 2]]), np.zeros((1, 1, 0, 2), np.float32)
    feeds = dict.fromkeys(["input_ids", "attention_mask", "position_ids"], ids)
    feeds |= {f"past_key_values.0.{part}": cache for part in ("key", "value")}
    (y,) = onnx_stable.session(result_in(folder)).run(["y"], feeds)
    np.testing.assert_allclose(y[0], -np.logaddexp(0, -table.astype(float)), 1e-3)
