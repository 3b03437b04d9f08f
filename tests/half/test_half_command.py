"""`onnx-stable half` from end to end: its verdict, its reports and its refusals."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from files.samples import assert_one_error, command, snapshot
from half.networks import (
    ACCURATE,
    SAMPLES,
    UNSEEN,
    error_of,
    network,
    residual_model,
    residual_truth,
    rows,
    run_strictly,
    weight,
)
from rules.sketch import op, parsed

import onnx_stable
from onnx_stable import _progress

HALF = ("half", "m.onnx", "-o", "out.onnx", "--inputs", "samples")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(residual_model(), "m.onnx")
    Path("samples").mkdir()
    for at, sample in enumerate(SAMPLES):
        np.savez(f"samples/{at}.npz", **sample)
    return tmp_path


def test_an_overflowing_model_is_converted():
    program = [sys.executable, "-m", "onnx_stable", *HALF]
    run = subprocess.run(program, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr) == (0, "")
    assert error_of(onnx.load("out.onnx"), UNSEEN, residual_truth(UNSEEN)) < ACCURATE
    assert Path("out.onnx").stat().st_size < 0.55 * Path("m.onnx").stat().st_size
    for phrase in ("converted m.onnx", "on 2 samples", "100% of FLOPs", "times 2^-", "headroom"):
        assert phrase in run.stdout


def test_the_figures_in_json_are_true():
    report = json.loads(command(*HALF, "--json").out)
    model = onnx.load("out.onnx")
    got = np.concatenate([run_strictly(model, each)[0] for each in SAMPLES])
    true = np.concatenate(list(map(residual_truth, SAMPLES)))
    spread = np.minimum(np.ptp(true, 0), np.ptp(true, 1, keepdims=True))
    assert report["error"] == pytest.approx((abs(got - true) / spread).max(), rel=0.2)
    arrays = [onnx.numpy_helper.to_array(each) for each in model.graph.initializer]
    halves, singles = (sum(a.size for a in arrays if a.dtype == kind) for kind in ("f2", "f4"))
    assert report["weight_share"] == pytest.approx(halves / (halves + singles))
    assert report["bytes_after"] == sum(array.nbytes for array in arrays)
    assert (report["passed"], report["output"], report["samples"]) == (True, "out.onnx", 2)
    assert all(change["reason"] and change["names"] for change in report["changes"])


def test_a_repeated_inputs_flag_adds_samples():
    np.save("large.npy", rows(5, size=1e3)["x"].astype(np.float64))
    run = command(*HALF, "--inputs", "large.npy", "--json")
    assert json.loads(run.out)["samples"] == 3
    feeds = rows(6, size=1e3)
    assert error_of(onnx.load("out.onnx"), feeds, residual_truth(feeds)) < ACCURATE


def test_the_page_has_the_plot_and_keeps_names_as_text():
    pytest.importorskip("matplotlib")
    model = residual_model()
    for node in model.graph.node:
        node.name = f"<script>{node.output[0]}"
    onnx.save(model, "m.onnx")
    assert command(*HALF, "--report", "page.html").status == 0
    page = Path("page.html").read_text()
    assert "data:image/png" in page and "&lt;script&gt;" in page and "<script" not in page


def test_what_cannot_be_cured_is_named_and_nothing_is_written(folder):
    onnx.save(network(lambda x: x @ weight(0) - x @ (weight(0) + weight(1, 1e-3))), "m.onnx")
    Path("out.onnx").write_text("an earlier result")
    before = snapshot(folder)
    run = command(*HALF)
    assert (run.status, snapshot(folder)) == (1, before)
    assert "NOT converted" in run.out and re.search(r"v0 +MatMul", run.out)
    assert "above 0.01" in run.err and "out.onnx was not written" in run.err
    result = onnx_stable.half("m.onnx", "samples")
    assert not result.passed
    for use in (lambda: result.model, lambda: result.save("out.onnx")):
        with pytest.raises(onnx_stable.InputError, match=r"above 0\.01"):
            use()
    assert command(*HALF, "--max-error", "0.9").status == 0


def test_a_sample_that_is_not_finite_in_float32_is_refused_with_the_first_node(folder):
    onnx.save(network(lambda x: op.Tanh(op.Sqrt(x @ weight(0))) @ weight(1)), "m.onnx")
    before = snapshot(folder)
    assert_one_error(command(*HALF), "0.npz", "not finite even in float32", "Sqrt node 'v1'")
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--max-error", "0"], "positive number"),
        (["--max-error", "nan"], "positive number"),
        (["--inputs", "absent.npz"], "absent.npz"),
        (["--inputs", '{"x": [[1, 2]]}'], "float32[rows, 64]"),
        (["-o", "samples"], "is a folder"),
        (["-o", "samples/0.npz"], "would overwrite samples/0.npz"),
        (["--report", "m.onnx"], "overwrite"),
    ],
)
def test_bad_usage_gets_one_line_and_changes_nothing(folder, options, phrase):
    before = snapshot(folder)
    assert_one_error(command(*HALF, *options), phrase)
    assert snapshot(folder) == before


def test_a_model_without_floats_is_refused():
    with pytest.raises(onnx_stable.InputError, match="nothing to convert"):
        onnx_stable.half(parsed("g (int64[1] x) => (int64[1] y) { y = Neg(x) }"), {"x": [1]})


def test_each_stage_reports_its_progress():
    stages = []

    def listen(label, total):
        stages.append(stage := [label, total])
        return stage.append

    token = _progress.listener.set(listen)
    try:
        onnx_stable.half("m.onnx", SAMPLES)
    finally:
        _progress.listener.reset(token)
    assert stages[0][0] == "measuring ranges" and len(stages) > 1
    assert all(sum(steps) == total for _, total, *steps in stages)
