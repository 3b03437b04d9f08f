"""Every form that `--inputs` takes, through the one reader."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from files.samples import command
from onnx import numpy_helper
from verify.handmade import model

from onnx_stable import InputError
from onnx_stable._graph.graph import Graph
from onnx_stable._run.inputs import Samples

ONE_INPUT = Graph(model("y = Neg(x)", "float[N, 2] x", "float[N, 2] y"))
TWO_INPUTS = Graph(model("y = Gather(x, i)", "float[N, 2] x, int64[M] i", "float[M, 2] y"))
X, INDEX = np.array([[0.1, -2]], np.float32), np.array([0], np.int64)


def write_tensor(path, array, name=None):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(numpy_helper.from_array(array, name).SerializeToString())


def test_each_form_gives_the_same_feeds(tmp_path):
    text = json.dumps({"x": [[0.1, -2]], "i": [0]})
    np.savez(tmp_path / "a.npz", x=np.array([[0.1, -2]]), i=INDEX.astype(np.int32))
    (tmp_path / "b.json").write_text(text, "utf-8-sig")
    write_tensor(tmp_path / "test_data_set_0/input_0.pb", X)
    write_tensor(tmp_path / "test_data_set_0/input_1.pb", INDEX)
    write_tensor(tmp_path / "test_data_set_1/input_0.pb", INDEX, "i")
    write_tensor(tmp_path / "test_data_set_1/input_1.pb", X, "x")
    samples = Samples([*tmp_path.iterdir(), text, {"x": X, "i": [0]}], TWO_INPUTS)
    assert len(samples) == 6
    for feeds in samples:
        np.testing.assert_array_equal(feeds["x"], X, strict=True)
        np.testing.assert_array_equal(feeds["i"], INDEX, strict=True)
    with pytest.raises(InputError, match=r"both a\.npz and ONNX test data"):
        Samples(tmp_path, TWO_INPUTS)


def test_a_folder_is_read_in_numeric_order_and_only_on_demand(tmp_path):
    for number in (10, 2):
        np.save(tmp_path / f"{number}.npy", X * number)
    (tmp_path / "11.npz").write_bytes(b"PK\3\4 cut short")
    (tmp_path / "._2.npy").write_bytes(b"left by macOS")
    samples = Samples(tmp_path, ONE_INPUT)
    assert [samples[at]["x"][0, 1] for at in (0, 1)] == [-4, -20]
    with pytest.raises(InputError, match=r"11\.npz is damaged"):
        samples[2]
    with pytest.raises(InputError, match="without a name cannot fill 2 inputs"):
        Samples(tmp_path, TWO_INPUTS)[0]


def test_expected_outputs_keep_their_precision(tmp_path):
    write_tensor(tmp_path / "test_data_set_0/input_0.pb", X)
    write_tensor(tmp_path / "test_data_set_0/output_0.pb", np.array([[0.1, 1e-60]]))
    assert Samples(tmp_path, ONE_INPUT, "output")[0]["y"].tolist() == [[0.1, 1e-60]]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"x": [[1e60, 0]], "i": [0]}', "holds 1e+60, which float32 cannot"),
        ('{"x": [[1, 0]], "i": [0.5]}', "holds 0.5, which int64 cannot"),
        ('{"x": [[1, 0], [1]], "i": [0]}', "unequal length"),
        ('{"x": [[1, null]], "i": [0]}', "not all numbers"),
        ('{"x": [["1", "2"]], "i": [0]}', "'x' is <U1"),
        ('{"x": [[1, 0]], "i": [0], "i": [1]}', "gives 'i' twice"),
        ('{"x": [[1, 0]]', "not valid JSON"),
        ("[[1, 0]]", "cannot fill 2 inputs"),
    ],
)
def test_what_would_change_or_is_ambiguous_is_refused(tmp_path, text, problem):
    (tmp_path / "in.json").write_text(text)
    with pytest.raises(InputError) as raised:
        list(Samples(tmp_path / "in.json", TWO_INPUTS))
    assert problem in str(raised.value)


def test_no_samples(tmp_path):
    for given, problem in ((tmp_path, "holds no"), ([], "is empty"), (X, "not ndarray")):
        with pytest.raises(InputError, match=problem):
            Samples(given, ONE_INPUT)


def test_lists_lines_and_subfolders_are_all_read(tmp_path):
    one = {"x": X.tolist()}
    saved = io.BytesIO()
    np.save(saved, X)
    encoded = {"array": base64.b64encode(saved.getvalue()).decode(), "polygraphy_class": "ndarray"}
    (tmp_path / "list.json").write_text(json.dumps([one, one]))
    (tmp_path / "lines.jsonl").write_text(f"{json.dumps(one)}\r\n\n{json.dumps(one)}")
    (tmp_path / "polygraphy.json").write_text(json.dumps([{"x": encoded}]))
    write_tensor(tmp_path / "deeper/tensor.pb", X)
    write_tensor(tmp_path / "lone/input_0.pb", X)
    (tmp_path / "notes.txt").write_text("no sample")
    samples = Samples([tmp_path, tmp_path / "lone/input_0.pb"], ONE_INPUT)
    assert [feeds["x"].tolist() for feeds in samples] == [X.tolist()] * 8
    (doubt,) = samples.doubts
    assert "skipped" in doubt and "notes.txt" in doubt


def test_an_extra_array_and_a_blank_sample_get_notes():
    samples = Samples([{"x": X, "label": 3}, {"x": 0 * X}, {"x": X[:0]}], ONE_INPUT)
    assert [[*feeds] for feeds in samples] == [["x"]] * 3
    extra, blank = samples.doubts
    assert "label" in extra
    assert "sample 1" in blank and "sample 2" in blank and "sample 0" not in blank


@pytest.fixture
def two_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model("y = Exp(x)", "float[N, 2] x", "float[N, 2] y"), "m.onnx")
    Path("a.json").write_text('{"x": [[1, 2]]}')
    Path("b.json").write_text('{"x": [[1, 200]]}')


@pytest.mark.parametrize(
    "words",
    [
        "m.onnx --inputs a.json b.json",
        "--inputs a.json --inputs b.json m.onnx",
        "--inputs b.json m.onnx",
    ],
)
def test_a_shell_glob_and_the_older_spellings_reach_every_sample(two_samples, words):
    run = command("check", *words.split(), "--json")
    (checked,) = json.loads(run.out)["models"]
    assert (run.status, checked["findings"][0]["sample"]) == (1, "b.json")


@pytest.mark.parametrize(
    "words",
    [
        "half m.onnx -o a.json",
        "repair m.onnx -o a.json",
        "rewrite m.onnx --verify -o a.json",
        "check m.onnx --report a.json",
        "verify m.onnx m.onnx --report a.json",
        "half m.onnx -o h.onnx --report a.json",
    ],
)
def test_no_command_writes_over_a_sample(two_samples, words):
    run = command(*words.split(), "--inputs", "a.json")
    assert run.status == 2 and "would overwrite" in run.err
    assert Path("a.json").read_text() == '{"x": [[1, 2]]}'
