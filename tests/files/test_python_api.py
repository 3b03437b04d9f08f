"""`onnx_stable.rewrite` and its result."""

import shutil

import onnx
import pytest
from files.samples import assert_fixed, snapshot, weighted, write, write_external

import onnx_stable
from onnx_stable import InputError
from onnx_stable._files import source


@pytest.fixture(params=[write, write_external])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "SNAPSHOT_LIMIT", 0)
    return request.param(weighted(), tmp_path / "in" / "m.onnx")


def test_the_public_names_all_resolve():
    assert all(callable(getattr(onnx_stable, name)) for name in onnx_stable.__all__)
    assert set(onnx_stable.__all__) <= set(dir(onnx_stable))
    assert not hasattr(onnx_stable, "rewrite_model")


def test_the_model_is_complete_whether_a_path_or_a_proto_was_given(path):
    from_proto = onnx_stable.rewrite(onnx.load(path))
    from_path = onnx_stable.rewrite(str(path))
    assert from_path.model == from_proto.model
    assert from_path.sites == from_proto.sites != []
    shutil.rmtree(path.parent)
    assert_fixed(from_path.model)


@pytest.mark.parametrize("naive", [True, False])
def test_the_argument_is_never_modified_even_through_the_result(tmp_path, naive):
    model = weighted(naive)
    result = onnx_stable.rewrite(model)
    result.model.doc_string = "edited"
    result.save(tmp_path / "out.onnx")
    assert model == weighted(naive)
    assert onnx.load(tmp_path / "out.onnx").doc_string == "edited"


def test_looking_at_the_model_does_not_change_what_is_saved(path, tmp_path):
    result = onnx_stable.rewrite(path)
    result.save(tmp_path / "first" / "m.onnx")
    assert_fixed(result.model)
    result.save(tmp_path / "second" / "m.onnx")
    assert snapshot(tmp_path / "first") == snapshot(tmp_path / "second")


def test_edits_to_the_model_are_saved(path, tmp_path):
    result = onnx_stable.rewrite(path)
    result.model.doc_string = "edited"
    result.save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").doc_string == "edited"
    assert_fixed(tmp_path / "out.onnx")


def test_edits_are_saved_when_there_was_nothing_to_fix(tmp_path):
    model = weighted(naive=False)
    for tensor in model.graph.initializer:
        tensor.dims[0], tensor.raw_data = 1, tensor.raw_data[:4]
    result = onnx_stable.rewrite(write(model, tmp_path / "m.onnx"))
    result.model.doc_string = "edited"
    result.save(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").doc_string == "edited"


def test_the_result_still_works_after_saving_in_place(path, tmp_path):
    result = onnx_stable.rewrite(path)
    result.save(path)
    result.save(tmp_path / "out" / "m.onnx")
    for model in (path, tmp_path / "out" / "m.onnx", result.model):
        assert_fixed(model)


def test_a_relative_path_survives_a_change_of_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(path.parent)
    result = onnx_stable.rewrite(path.name)
    monkeypatch.chdir(tmp_path)
    result.save("out.onnx")
    assert_fixed(tmp_path / "out.onnx")


def test_a_small_file_may_vanish_before_the_model_is_used(tmp_path):
    result = onnx_stable.rewrite(write(weighted(), tmp_path / "m.onnx"))
    (tmp_path / "m.onnx").unlink()
    assert_fixed(result.model)


def test_a_proto_without_its_external_data_is_saved_only_beside_it(tmp_path):
    original = write_external(weighted(), tmp_path / "m.onnx")
    result = onnx_stable.rewrite(onnx.load(original, load_external_data=False))
    result.save(tmp_path / "fixed.onnx")
    assert_fixed(tmp_path / "fixed.onnx")
    with pytest.raises(InputError, match="pass the model's path"):
        result.save(tmp_path / "elsewhere" / "fixed.onnx")
    assert not (tmp_path / "elsewhere").exists()


def test_one_rule_name_need_not_be_in_a_list():
    rule = onnx_stable.rewrite(weighted()).sites[0].rule
    assert onnx_stable.rewrite(weighted(), disable=rule).skipped[0].rule == rule


@pytest.mark.parametrize(
    ("argument", "options", "phrase"),
    [
        (onnx.ModelProto(), {}, "no graph"),
        (weighted().graph, {}, "not GraphProto"),
        (b"\x08\x08", {}, "not bytes"),
        (weighted(), {"mode": "fast"}, "fast"),
        (weighted(), {"enable": ["no-such-rule"]}, "no-such-rule"),
    ],
    ids=["empty", "graph", "bytes", "mode", "rule"],
)
def test_bad_arguments(argument, options, phrase):
    with pytest.raises(InputError, match=phrase):
        onnx_stable.rewrite(argument, **options)
