"""Small models with weights, and ways to run the command on them and judge its output."""

import contextlib
import io
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from onnx_stable._cli import main

SIZE = 2048  # floats in a weight: enough to be left in the file
X = np.linspace(-150, 20, SIZE, dtype=np.float32)
WEIGHTS = {"w1": np.arange(SIZE, dtype=np.float32) / 512, "w2": np.full(SIZE, -3, np.float32)}
CLOSE = {"rtol": 1e-5, "atol": 0}


def vector(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [SIZE])


def model_of(nodes, initializers=(), inputs=(), opset=17, **fields):
    graph = helper.make_graph(nodes, "g", [vector("x"), *inputs], [vector("y")], initializers)
    opsets = [helper.make_opsetid("", opset)]
    if fields.get("functions"):
        opsets.append(helper.make_opsetid("local", 1))
    return helper.make_model(graph, opset_imports=opsets, ir_version=8, **fields)


def naive_nodes(source, result):
    return [
        helper.make_node("Sigmoid", [source], [f"{result}_p"], name="squash"),
        helper.make_node("Log", [f"{result}_p"], [result], name="take_log"),
    ]


def weighted(naive=True, shift=0.0, opset=17):
    """y = log sigmoid(x + w1 + w2 + shift), or with `naive=False` a model with nothing to fix."""
    nodes = [
        helper.make_node("Add", ["x", "w1"], ["a"]),
        helper.make_node("Add", ["a", "w2"], ["z"]),
    ]
    nodes += naive_nodes("z", "y") if naive else [helper.make_node("Relu", ["z"], ["y"])]
    weights = {"w1": WEIGHTS["w1"], "w2": WEIGHTS["w2"] + np.float32(shift)}
    return model_of(nodes, [numpy_helper.from_array(v, k) for k, v in weights.items()], opset=opset)


def log_sigmoid(z):
    return -np.logaddexp(0, -z.astype(np.float64))


def truth(shift=0.0):
    return log_sigmoid(X + WEIGHTS["w1"] + (WEIGHTS["w2"] + np.float32(shift)))


def nested(depth, innermost=None):
    """Log(Sigmoid(x)) under `depth` Ifs, built in place since protobuf cannot copy a deep one."""
    model = model_of([], [numpy_helper.from_array(np.array(True), "c")])
    graph, result = model.graph, "y"
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[result])
        other = helper.make_node("Identity", ["x"], [f"e{level}"])
        otherwise = helper.make_graph([other], "else", [], [])
        otherwise.output.add(name=f"e{level}")
        node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH).g.CopyFrom(otherwise)
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name, result = "then", f"t{level}"
        graph.output.add().CopyFrom(vector(result))
    graph.node.extend((innermost or naive_nodes)("x", result))
    return model


def write(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def write_external(model, path, locations=("weights.bin", "weights.bin"), alignment=4096):
    """Write each initializer to its location, after a gap that a repacking writer would close."""
    for tensor, location in zip(model.graph.initializer, locations, strict=True):
        data = path.parent / location
        data.parent.mkdir(parents=True, exist_ok=True)
        with data.open("ab") as file:
            file.write(bytes(alignment - file.tell() % alignment))
            point_at(tensor, location=location, offset=file.tell(), length=len(tensor.raw_data))
            file.write(tensor.raw_data)
        tensor.ClearField("raw_data")
    return write(model, path)


def point_at(tensor, **entries):
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def infer(model):
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return session.run(["y"], {"x": X})[0]


def assert_fixed(model, shift=0.0):
    np.testing.assert_allclose(infer(model), truth(shift), **CLOSE)


def snapshot(folder):
    """Everything under a folder: each file's bytes, and None for a folder."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


class Run(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Run(status, out.getvalue(), err.getvalue())


def rewritten(source, target, *options):
    run = command("rewrite", source, "-o", target, *options)
    assert run.status == 0, run.err
    return target


def assert_one_error(run, *phrases):
    assert (run.status, run.out) == (2, "")
    assert run.err.startswith("error: ") and run.err.count("\n") == 1, run.err
    assert "internal error" not in run.err
    for phrase in phrases:
        assert phrase in run.err
