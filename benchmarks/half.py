"""How does `half` compare with onnxruntime's converter and NVIDIA's AutoCast on one model?

    python benchmarks/half.py MODEL SAMPLES TEST.npz [--autocast PYTHON]

SAMPLES is a folder of .npz files. Each result is judged on TEST.npz against onnxruntime's float32,
with every intermediate stored as float16. PYTHON is an interpreter that has nvidia-modelopt[onnx].
Needs Linux.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
from processes import Command, with_children
from timing import print_table, processor

from onnx_stable import _files
from onnx_stable._repair.half.summary import weight_share
from onnx_stable._run.opening import open_graph
from onnx_stable._run.ranges import flops_of
from onnx_stable._run.runtime import Runtime
from onnx_stable._run.stepper import Stepper

PLAIN = """
import onnx, sys
from onnxruntime.transformers.float16 import convert_float_to_float16
onnx.save(convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])
"""
AUTOCAST = """
import onnx, sys
from modelopt.onnx.autocast import convert_to_mixed_precision
model = convert_to_mixed_precision(sys.argv[1], keep_io_types=True, calibration_data=sys.argv[3])
onnx.save(model, sys.argv[2])
"""


class Counting(Stepper):
    def __init__(self, graph):
        super().__init__(graph, Runtime())
        self.flops = Counter()

    def apply(self, step, arguments):
        results = super().apply(step, arguments)
        if flops := flops_of(step, arguments, results[0]):
            self.flops[arguments[0].dtype == np.float16] += flops
        return results


def relative_error(got, true):
    """The ratio of norms, which is what the peers report."""
    return np.linalg.norm(got.astype(np.float64) - true) / np.linalg.norm(true)


def row(name: str, command: Command, output: Path, args: argparse.Namespace) -> list[str]:
    status, seconds, _, peak = with_children(command)
    if status:
        return [name, "failed", *[""] * 5]
    feeds, source = dict(np.load(args.test)), _files.open_model(output)
    true = onnxruntime.InferenceSession(args.model, providers=["CPUExecutionProvider"]).run(
        None, feeds
    )
    stepper = Counting(open_graph(source))
    error = max(map(relative_error, stepper.run(feeds), true))
    return [
        name,
        f"{error:.1e}",
        f"{weight_share(source.model):.1%}",
        f"{stepper.flops[True] / (stepper.flops.total() or 1):.1%}",
        f"{output.stat().st_size / 1e6:.0f} MB",
        f"{seconds:.0f} s",
        f"{peak / args.model.stat().st_size:.1f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "samples", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--autocast", metavar="PYTHON")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "half.onnx")
        ours = [sys.executable, "-m", "onnx_stable", "half", args.model, "-o", out]
        commands: dict[str, Command] = {"`half`": [*ours, "--inputs", args.samples]}
        if not args.alone:
            commands["onnxruntime's converter"] = [sys.executable, "-c", PLAIN, args.model, out]
        if args.autocast:
            commands["AutoCast"] = [args.autocast, "-c", AUTOCAST, args.model, out, args.samples]
        print(f"{args.model}, {args.model.stat().st_size / 1e6:.0f} MB, on {processor()}")
        header = ["Converter", "Error", "float16 weights", "float16 FLOPs", "File", "CPU", "Memory"]
        print_table(header, (row(name, command, out, args) for name, command in commands.items()))


if __name__ == "__main__":
    main()
