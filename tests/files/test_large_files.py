"""Files of real size. Their weights are mostly holes, so they take no time and no disk."""

import os
import subprocess
import sys

import onnx
import pytest
from files.samples import assert_fixed, point_at, rewritten, weighted, write
from onnx import TensorProto

from onnx_stable._files import wire

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
MARK = bytes(range(256)) * 8192


def mark_both_ends(file, length):
    file.write(MARK)
    file.seek(length - 2 * len(MARK), os.SEEK_CUR)
    file.write(MARK)


def assert_marked(path, tensor):
    entry = {entry.key: entry.value for entry in tensor.external_data}
    with (path.parent / entry["location"]).open("rb") as file:
        file.seek(int(entry["offset"]))
        assert file.read(len(MARK) + 1) == MARK + b"\0"
        file.seek(int(entry["offset"]) + tensor.dims[0] - len(MARK) - 1)
        assert file.read(len(MARK) + 1) == b"\0" + MARK


def single_file(path, size):
    """A model of about this size, nearly all of it one initializer."""
    model = weighted()
    length = size - model.ByteSize() - 40
    tensor = TensorProto(name="big", data_type=TensorProto.UINT8, dims=[length])
    head = tensor.SerializeToString() + wire.header(9, length)
    head = model.graph.SerializeToString() + wire.header(5, len(head) + length) + head
    with path.open("wb") as file:
        file.write(b"\x08\x08" + wire.header(7, len(head) + length) + head)
        mark_both_ends(file, length)
        file.write(onnx.ModelProto(opset_import=model.opset_import).SerializeToString())
    return path


def external(path, size):
    model = weighted()
    tensor = model.graph.initializer.add(name="big", data_type=TensorProto.UINT8, dims=[size])
    point_at(tensor, location="big.bin", offset=0, length=size)
    with (path.parent / "big.bin").open("wb") as file:
        mark_both_ends(file, size)
        file.truncate(size + 2**24)  # and a hole at the end
    return write(model, path)


def test_a_file_that_grows_past_2_gib_gets_external_data(tmp_path):
    original = single_file(tmp_path / "m.onnx", 2**31 - 1)
    assert original.stat().st_size < 2**31
    out = rewritten(original, tmp_path / "out" / "m.onnx")
    assert sorted(os.listdir(out.parent)) == ["m.onnx", "m.onnx.data"]
    model = onnx.load(out, load_external_data=False)
    assert_marked(out, next(t for t in model.graph.initializer if t.name == "big"))
    assert_fixed(out)


def test_a_data_file_past_4_gib(tmp_path):
    out = rewritten(external(tmp_path / "m.onnx", 5 << 30), tmp_path / "out" / "m.onnx")
    model = onnx.load(out, load_external_data=False)
    assert_marked(out, next(t for t in model.graph.initializer if t.name == "big"))
    assert (out.parent / "big.bin").stat().st_size == (tmp_path / "big.bin").stat().st_size


def layers(path, size):
    """A rule looks through each for masks, as they lead to a site."""
    width, length = 1024, 4 << 20
    names = [f"w{at}" for at in range(size // length)]
    steps = (f"h{at + 1} = MatMul(h{at}, {name})" for at, name in enumerate(names))
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 18]>
        g (float[1, {width}] h0) => (float[1, {width}] y)
        {{ {" ".join(steps)} p = Softmax(h{len(names)}) y = Log(p) }}"""
    )
    for at, name in enumerate(names):
        tensor = model.graph.initializer.add(
            name=name, data_type=TensorProto.FLOAT, dims=[width] * 2
        )
        point_at(tensor, location="big.bin", offset=at * length, length=length)
    with (path.parent / "big.bin").open("wb") as file:
        file.truncate(size)
    return write(model, path)


@pytest.mark.parametrize("make", [single_file, external, layers])
def test_rewrite_and_check_hold_no_weights(tmp_path, make):
    """Loading them would take the process past the size of the weights."""
    size = 1 << 30
    code = """if True:
        import sys
        from onnx_stable._cli import main
        assert main(["rewrite", sys.argv[1], "-o", sys.argv[2]]) == 0
        assert main(["check", sys.argv[1]]) == 1
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    paths = [make(tmp_path / "m.onnx", size), tmp_path / "out" / "m.onnx"]
    report = subprocess.check_output([sys.executable, "-c", code, *paths], text=True)
    assert int(report.split()[-1]) * 1024 < size / 2
