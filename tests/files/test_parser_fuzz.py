"""Seeded fuzzing of the file readers, with protobuf's own parser as the judge.

FUZZ_SEED and FUZZ_CASES set a longer run.
"""

import os
import random

import onnx
import pytest
from files.samples import nested, weighted, write_external
from files.test_ordinary_files import as_text, weights_everywhere
from google.protobuf.message import DecodeError
from onnx import ModelProto

from onnx_stable import InputError
from onnx_stable._files import blobs, embedded, open_model, wire
from onnx_stable._files.contents import contents_of

SEED = int(os.environ.get("FUZZ_SEED", "0"))
CASES = int(os.environ.get("FUZZ_CASES", "1500"))


def shrunk(model):
    """With tensors of a few bytes, so that most mutations hit the structure."""
    for tensor in contents_of(model).tensors:
        tensor.raw_data = tensor.raw_data[:24]
        if not tensor.raw_data:
            tensor.ClearField("raw_data")
        for values in (tensor.float_data, tensor.double_data, tensor.int32_data, tensor.int64_data):
            del values[6:]
        del tensor.uint64_data[6:]
    return model


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(len(content) + 1)
        other = rng.randrange(len(content) + 1)
        piece = rng.choice(
            [
                b"",
                rng.randbytes(1),
                b"\x80",
                b"\xff" * 10,
                content[other : other + rng.randrange(40)],
            ]
        )
        content[at : at + rng.choice([0, 1, len(piece), len(piece), 10**6])] = piece
    return bytes(content)


def mutate_fields(message, rng):
    """Reorder, repeat, drop and add fields at any depth, keeping the encoding valid."""
    parts = []
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if hasattr(value, "extend") else [value]:
                content = mutate_fields(inner, rng)
                parts.append(wire.header(field.number, len(content)) + content)
        else:
            parts.append(type(message)(**{field.name: value}).SerializeToString())
    if parts and rng.random() < 0.1:
        unknown = [b"\xa2\x06\x02hi", b"\xa3\x06\x4a\x09ninebytes\xa4\x06", b"\x25\0\0\x80\x3f"]
        parts.insert(rng.randrange(len(parts)), rng.choice([rng.choice(parts), *unknown]))
    if parts and rng.random() < 0.02:
        parts.pop(rng.randrange(len(parts)))
    if rng.random() < 0.1:
        rng.shuffle(parts)
    return b"".join(parts)


def parsed(content):
    try:
        return ModelProto.FromString(content).SerializeToString()
    except DecodeError:
        return None


@pytest.mark.parametrize("mutation", ["bytes", "fields"])
def test_stubs_change_nothing_that_protobuf_would_read(tmp_path, monkeypatch, mutation):
    monkeypatch.setattr(embedded, "SMALLEST_STUB", 8)
    monkeypatch.setattr(wire, "_WINDOW", 32)
    rng = random.Random(SEED)
    model = shrunk(weights_everywhere())
    accepted = 0
    for case in range(CASES if mutation == "bytes" else CASES // 4):
        if mutation == "bytes":
            content = mutate_bytes(model.SerializeToString(), rng)
        else:
            content = mutate_fields(model, rng)
        expected = parsed(content)
        stubs = embedded.Embedded()
        try:
            structure = blobs.read(stubs.strip(blobs.Blob(tmp_path, tmp_path.stat(), content)))
            restored = stubs.restore(ModelProto.FromString(structure).SerializeToString())
        except (wire.MalformedError, DecodeError):
            assert expected is None, case
            continue
        assert parsed(blobs.read(restored)) == expected, case
        accepted += bool(stubs)
    assert accepted > CASES // 20


@pytest.mark.parametrize("suffix", [".onnx", ".onnxtxt", ".textproto", ".json"])
def test_a_damaged_file_opens_or_gets_one_line(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(embedded, "SMALLEST_STUB", 8)
    rng = random.Random(SEED)
    external = onnx.load(write_external(weighted(), tmp_path / "m.onnx"), load_external_data=False)
    seeds = [as_text(model, suffix) for model in (external, nested(2))]
    if suffix == ".onnx":
        seeds.append(shrunk(weights_everywhere()).SerializeToString())
    outcomes = set()
    for case in range(CASES if suffix == ".onnx" else CASES // 4):
        path = tmp_path / f"case{case}"
        path.write_bytes(mutate_bytes(rng.choice(seeds), rng))
        try:
            opened = open_model(path)
            opened.load()
            for tensor in contents_of(opened.model).tensors:
                opened.read_tensor(tensor)
            outcomes.add("opened")
        except InputError as error:
            assert str(tmp_path) in str(error) and "; " in str(error)
            outcomes.add("refused")
        path.unlink()
    assert outcomes == {"opened", "refused"}
