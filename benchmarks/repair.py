"""What does `repair` cure, and at what cost?

    python benchmarks/repair.py scores CASES...          beside `rewrite` and plain float64
    python benchmarks/repair.py head MODEL SAMPLE.npz    a network that ends in a cancellation

CASES are folders of ../shared, whose scorer judges each result.
"""

import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from timing import print_table, processor

import onnx_stable

# sqrt(a * a + b) - a, for a large a. No rule knows it in this form.
HEAD = """<ir_version: 8, opset_import: ["": 14]> head (float[] states) => (float[] excess) {
    scale = Constant<value = float {3000}>()  size = Abs(states)  large = Add(size, scale)
    square = Mul(large, large)  sum = Add(square, size)  length = Sqrt(sum)
    excess = Sub(length, large) }"""
POOLED = {"op_type": "ReduceMean", "axes": [1]}


def in_float64(model):
    """Every float32 tensor, with Casts at the inputs and outputs."""
    wide = onnx.ModelProto.FromString(model.SerializeToString())
    graph = wide.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in attributes)):
        if tensor.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    inputs, outputs = (
        {each.name for each in ports if each.type.tensor_type.elem_type == TensorProto.FLOAT}
        for ports in (graph.input, graph.output)
    )
    for names in (each for node in graph.node for each in (node.input, node.output)):
        names[:] = [f"{name}/wide" if name in inputs | outputs else name for name in names]
    for name in inputs:
        graph.node.insert(0, helper.make_node("Cast", [name], [f"{name}/wide"], to=11))
    graph.node.extend(helper.make_node("Cast", [f"{name}/wide"], [name], to=1) for name in outputs)
    del graph.value_info[:]
    return wide


def scores(*folders):
    sys.path.insert(0, str(Path(__file__).parents[2] / "shared/tools"))
    from repair_score import right
    from score import Case

    def is_right(case, model):
        try:
            return right(case, model, "cpu").all()
        except Exception:  # many operators have no float64 kernel
            return False

    def row(folder):
        counts = np.zeros(5, int)
        for inputs in sorted(Path(folder).glob("*/inputs.npz")):
            case, path = Case.load(inputs.parent), next(inputs.parent.glob("samples.npz"), inputs)
            if not is_right(case, model := case.model):
                cures = (
                    onnx_stable.rewrite(model).model,
                    onnx_stable.rewrite(model, enable=["all"]).model,
                    in_float64(model),
                    onnx_stable.repair(model, path, max_error=case.spec["rtol"] or None).model,
                )
                counts += [1, *(is_right(case, each) for each in cures)]
        return [Path(folder).name, *map(str, counts)]

    header = ["Cases", "Wrong", "`rewrite`", "With every rule", "Plain float64", "`repair`"]
    print_table(header, map(row, folders))


def head(path, sample):
    for name, first in {
        "the pooled states": POOLED,
        "every state": {"op_type": "Identity"},
    }.items():
        print(f"a head on {name}")
        _with_head(path, sample, first)


def _with_head(path, sample, first):
    model, feeds, ending = onnx.load(path), dict(np.load(sample)), onnx.parser.parse_model(HEAD)
    states = [model.graph.output[0].name]
    model.graph.node.append(helper.make_node(inputs=states, outputs=["states"], **first))
    model.graph.node.extend(ending.graph.node)
    del model.graph.output[:]
    model.graph.output.extend(ending.graph.output)

    def timed(call):
        began = time.perf_counter()
        return call(), time.perf_counter() - began

    difference, finding = timed(lambda: onnx_stable.diff(model, inputs=feeds))
    result, curing = timed(lambda: onnx_stable.repair(model, feeds))
    assert result.passed and not difference.passed, result
    print(f"{path} on {processor()}:", *(f"{each.kind}, {each.action};" for each in result.changes))
    print(f"the error falls from {result.error_before:.1e} to {result.error:.1e}")
    print(f"diff {finding:.1f} s, repair {curing:.1f} s: {curing / finding:.1f}x")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    models = (each.SerializeToString() for each in (model, result.model))
    sessions = [onnxruntime.InferenceSession(each, options) for each in models]
    turns = [[timed(lambda s=s: s.run(None, feeds))[1] for s in sessions] for _ in range(300)]
    before, after = np.min(turns, 0)
    print(
        f"a run takes {before * 1e3:.2f} ms, and then {after * 1e3:.2f} ms: {after / before:.3f}x"
    )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (scores, head)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
