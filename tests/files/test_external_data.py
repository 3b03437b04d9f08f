"""Data files follow the model, and no existing one is ever changed."""

import os
import shutil

import numpy as np
import onnx
import pytest
from files.samples import (
    SIZE,
    assert_fixed,
    assert_one_error,
    command,
    point_at,
    rewritten,
    snapshot,
    weighted,
    write,
    write_external,
)
from onnx import TensorProto, helper, numpy_helper

import onnx_stable
from onnx_stable._files import open_model, saving


def entries(path):
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return [{entry.key: entry.value for entry in t.external_data} for t in tensors if t.dims]


@pytest.mark.parametrize(
    "locations",
    [
        ("weights.bin", "weights.bin"),
        ("one.bin", "two.bin"),
        ("parts/one.bin", "parts/deeper/one.bin"),
        ("./poids lourds é.bin", "./poids lourds é.bin"),
    ],
)
def test_another_folder_gets_the_same_files_offsets_and_alignment(tmp_path, locations):
    original = write_external(weighted(), tmp_path / "in" / "m.onnx", locations)
    before, layout = snapshot(tmp_path / "in"), entries(original)
    out = rewritten(original, tmp_path / "out" / "m.onnx")
    assert snapshot(tmp_path / "in") == before
    shutil.rmtree(tmp_path / "in")
    assert_fixed(out)
    assert_fixed(onnx.load(out))
    assert entries(out) == layout
    assert snapshot(tmp_path / "out") == before | {"m.onnx": out.read_bytes()}


def test_nothing_to_fix_is_an_exact_copy(tmp_path):
    original = write_external(weighted(naive=False), tmp_path / "in" / "m.onnx")
    rewritten(original, tmp_path / "out" / "m.onnx")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "in")


@pytest.mark.parametrize("name", ["m.onnx", "fixed.onnx"])
def test_the_same_folder_shares_the_data_file(tmp_path, name):
    original = write_external(weighted(), tmp_path / "m.onnx")
    before = snapshot(tmp_path)
    run = command("rewrite", original, "-o", tmp_path / name)
    assert f"weights, shared: {tmp_path / 'weights.bin'}" in run.out
    assert_fixed(tmp_path / name)
    assert snapshot(tmp_path) == before | {name: (tmp_path / name).read_bytes()}


def test_another_models_data_file_of_the_same_name_and_size_is_left_alone(tmp_path):
    original = write_external(weighted(), tmp_path / "in" / "m.onnx")
    write_external(weighted(shift=1), tmp_path / "out" / "neighbour.onnx")
    before = snapshot(tmp_path / "out")
    run = command("rewrite", original, "-o", tmp_path / "out" / "m.onnx")
    assert "weights.bin is in use" in run.err
    assert_fixed(tmp_path / "out" / "m.onnx")
    after = snapshot(tmp_path / "out")
    assert after.items() > before.items()
    assert after.keys() - before.keys() == {"m.onnx", "weights.1.bin"}

    rewritten(original, tmp_path / "out" / "m.onnx")
    assert snapshot(tmp_path / "out") == after  # a second run makes no second copy


def test_a_renamed_data_file_does_not_take_the_place_of_its_sibling(tmp_path):
    original = write_external(weighted(), tmp_path / "in" / "m.onnx", ("w.bin", "w.1.bin"))
    (tmp_path / "w.bin").write_bytes(b"someone else's")
    assert_fixed(rewritten(original, tmp_path / "m.onnx"))
    assert (tmp_path / "w.bin").read_bytes() == b"someone else's"


def test_an_output_named_like_the_data_file(tmp_path):
    original = write_external(weighted(), tmp_path / "in" / "m.onnx")
    assert_fixed(rewritten(original, tmp_path / "out" / "weights.bin"))


def test_a_data_file_is_refused_as_the_output(tmp_path):
    original = write_external(weighted(), tmp_path / "in" / "m.onnx")
    write_external(weighted(shift=1), tmp_path / "other" / "m.onnx")
    before = snapshot(tmp_path)
    own = command("rewrite", original, "-o", tmp_path / "in" / "weights.bin")
    assert_one_error(own, "holds the weights of")
    others = command("rewrite", original, "-o", tmp_path / "other" / "weights.bin")
    assert_one_error(others, "may hold another model's weights")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("obstacle", ["link out", "dangling link", "file"])
def test_data_never_goes_through_a_link_in_the_output_folder(tmp_path, obstacle):
    original = write_external(weighted(), tmp_path / "in" / "m.onnx", ("parts/w", "parts/w"))
    (tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    if obstacle == "file":
        (tmp_path / "out" / "parts").touch()
    else:
        target = "elsewhere" if obstacle == "link out" else "elsewhere/missing"
        (tmp_path / "out" / "parts").symlink_to(tmp_path / target)
    assert_fixed(rewritten(original, tmp_path / "out" / "m.onnx"))
    assert os.listdir(tmp_path / "elsewhere") == []


@pytest.mark.parametrize("output", ["elsewhere", "beside", "in place"])
def test_a_hugging_face_cache(tmp_path, output):
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    write_external(weighted(), blobs / "1f2e", ("model.onnx_data",) * 2)
    (blobs / "model.onnx_data").rename(blobs / "9a8b")
    folder.mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/1f2e")
    (folder / "model.onnx_data").symlink_to("../../../blobs/9a8b")
    before = snapshot(blobs)
    target = {
        "elsewhere": tmp_path / "out" / "model.onnx",
        "beside": folder / "fixed.onnx",
        "in place": folder / "model.onnx",
    }[output]
    assert_fixed(rewritten(folder / "model.onnx", target))
    assert snapshot(blobs) == before
    assert (folder / "model.onnx_data").is_symlink()


def test_hard_linked_data_is_copied_not_linked(tmp_path):
    original = write_external(weighted(), tmp_path / "in" / "m.onnx")
    os.link(tmp_path / "in" / "weights.bin", tmp_path / "backup.bin")
    out = rewritten(original, tmp_path / "out" / "m.onnx")
    assert_fixed(onnx.load(out))  # which refuses hard links


def test_offset_and_length_are_optional_and_other_keys_survive(tmp_path):
    model = weighted()
    for tensor in model.graph.initializer:
        (tmp_path / tensor.name).write_bytes(tensor.raw_data)
        point_at(tensor, location=tensor.name, checksum="abc")
        tensor.ClearField("raw_data")
    original = write(model, tmp_path / "m.onnx")
    out = rewritten(original, tmp_path / "out" / "m.onnx")
    assert_fixed(out)
    assert_fixed(onnx_stable.rewrite(original).model)
    assert entries(out) == entries(original)


def test_external_constants_and_packed_types(tmp_path):
    model = weighted()
    value = model.graph.initializer.pop()
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w2"], value=value))
    model.graph.initializer.add(
        name="nibbles", data_type=TensorProto.INT4, dims=[4097], raw_data=b"\x21" * 2049
    )
    (tmp_path / "in").mkdir()
    options = {"save_as_external_data": True, "location": "d", "convert_attribute": True}
    onnx.save(model, tmp_path / "in" / "m.onnx", **options)
    out = rewritten(tmp_path / "in" / "m.onnx", tmp_path / "out" / "m.onnx")
    assert_fixed(out)
    assert open_model(out).load() == onnx.load(out)


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", [".json", ".textproto", ".onnxtxt"])
def test_a_text_model_with_external_data(tmp_path, suffix):
    binary = write_external(weighted(), tmp_path / "in" / "m.onnx")
    onnx.save(onnx.load(binary, load_external_data=False), binary.with_suffix(suffix))
    assert_fixed(rewritten(binary.with_suffix(suffix), tmp_path / "out" / "m.onnx"))


@pytest.mark.parametrize("given", ["path", "proto"])
def test_a_model_that_would_pass_the_limit_gets_external_data(tmp_path, monkeypatch, given):
    model = weighted()
    halves = np.arange(SIZE * 2, dtype=np.float16)
    model.graph.initializer.append(helper.make_tensor("h", TensorProto.FLOAT16, [SIZE * 2], halves))
    original = write(model, tmp_path / "m.onnx")
    monkeypatch.setattr(saving, "LARGEST_FILE", original.stat().st_size)
    (tmp_path / "m.onnx.data").write_bytes(b"someone else's")
    result = onnx_stable.rewrite(original if given == "path" else model)
    result.save(original)
    assert any("passes 2 GiB" in warning for warning in result.warnings)
    assert (tmp_path / "m.onnx.data").read_bytes() == b"someone else's"
    assert original.stat().st_size < 4096
    assert [int(entry["offset"]) % 4096 for entry in entries(original)] == [0, 0, 0]
    assert_fixed(original)
    kept = next(t for t in onnx.load(original).graph.initializer if t.name == "h")
    np.testing.assert_array_equal(numpy_helper.to_array(kept), halves, strict=True)
