"""Does rewriting a large model cost what copying it costs?

    python benchmarks/files.py [--rounds 5] [--scratch DIR]

Needs Linux, onnxruntime and 7 GB of disk. Exits 1 if a target is missed.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from processes import REWRITE, Command, apart, in_turn, measure, within

WIDTH = 1024  # each layer is a 4 MiB matrix
CASES = {"500 MB in one file": (120, False), "3 GB of external data": (716, True)}
LOAD_AND_SAVE = """
import onnx, os, sys
model = onnx.load(sys.argv[1])
onnx.save(model, sys.argv[2], save_as_external_data=sys.argv[3] == "True", location="weights.bin")
os.sync()
"""


def build(path: Path, layers: int, external: bool) -> None:
    """A chain of MatMuls with random weights, ending in Log(Sigmoid)."""
    import numpy as np
    from onnx import TensorProto, helper

    nodes = [helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]) for i in range(layers)]
    nodes.append(helper.make_node("Sigmoid", [f"h{layers}"], ["p"]))
    nodes.append(helper.make_node("Log", ["p"], ["y"]))
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, WIDTH]) for n in ("h0", "y"))
    graph = helper.make_graph(nodes, "chain", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.parent.mkdir()
    random = np.random.default_rng(0)
    for layer in range(layers):
        values = (random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5).tobytes()
        tensor = model.graph.initializer.add(
            name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH]
        )
        if not external:
            tensor.raw_data = values
            continue
        tensor.data_location = TensorProto.EXTERNAL
        with path.with_name("weights.bin").open("ab") as file:
            entries = {"location": "weights.bin", "offset": file.tell(), "length": len(values)}
            file.write(values)
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def confirm(original: Path, rewritten: Path) -> None:
    """The output runs, is finite where the original is not, and agrees with it elsewhere."""
    import numpy as np
    import onnxruntime

    feed = {"h0": np.linspace(-100, 100, WIDTH, dtype=np.float32)[None]}
    before, after = (
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)[0]
        for path in (original, rewritten)
    )
    assert np.isfinite(after).all() and not np.isfinite(before).all()
    np.testing.assert_allclose(after[before > -5], before[before > -5], atol=1e-3)


def compare(scratch: Path, layers: int, external: bool, rounds: int) -> bool:
    tiny, model, out = scratch / "tiny" / "m.onnx", scratch / "in" / "m.onnx", scratch / "out"
    apart(build, tiny, 0, False)
    apart(build, model, layers, external)

    def reset() -> None:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()

    rewrite: Command = [*REWRITE, model, "--output-dir", out]
    measure(rewrite)
    apart(confirm, model, out / model.name)
    contenders: dict[str, Command] = {
        "start-up": [*REWRITE, tiny, "--output-dir", out],
        "cp and sync": ["sh", "-c", 'cp "$0"/* "$1" && sync "$1"/*', model.parent, out],
        "onnx-stable rewrite": rewrite,
        "onnx.load and onnx.save": [
            *(sys.executable, "-c", LOAD_AND_SAVE),
            *(model, out / model.name, str(external)),
        ],
    }
    costs = in_turn(contenders, rounds, reset)
    ours = costs["onnx-stable rewrite"]
    floor = costs["start-up"].seconds + costs["cp and sync"].seconds
    fast = within("time over start-up plus cp", ours.seconds / floor, high=1.5)
    return within("peak MiB", ours.mebibytes, high=150) and fast


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    args = parser.parse_args()
    met = []
    for title, (layers, external) in CASES.items():
        print(title, flush=True)
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            met.append(compare(Path(scratch), layers, external, args.rounds))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
