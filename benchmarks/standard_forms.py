"""Times the standard forms beside the naive graphs: `python benchmarks/standard_forms.py`."""

from __future__ import annotations

import functools
import time

import numpy as np
import onnx
import onnxruntime
from timing import print_table, processor, time_in_turn

import onnx_stable

ROWS = {"x": (4096, 256)}
AXES = "axes = Constant <value = int64[1] {-1}> ()"
ONE = "one = Constant <value = float {1}> ()"
CASES = {
    "log(sigmoid(x))": (ROWS, "p = Sigmoid(x) y = Log(p)"),
    "log(softmax(x))": (ROWS, "p = Softmax(x) y = Log(p)"),
    "log(1 + exp(x))": (ROWS, f"{ONE} e = Exp(x) u = Add(e, one) y = Log(u)"),
    "exp(x) - 1": (ROWS, f"{ONE} e = Exp(x) y = Sub(e, one)"),
    "log(sum(exp(x)))": (ROWS, f"{AXES} e = Exp(x) s = ReduceSum(e, axes) y = Log(s)"),
    "exp(x) / sum(exp(x))": (ROWS, f"{AXES} e = Exp(x) s = ReduceSum(e, axes) y = Div(e, s)"),
    "w exp(x) / sum(w exp(x))": (
        ROWS | {"w": ROWS["x"]},
        f"{AXES} e = Exp(x) t = Mul(e, w) s = ReduceSum(t, axes) y = Div(t, s)",
    ),
    "log(cumsum(exp(x)))": (ROWS, f"{AXES} e = Exp(x) s = CumSum(e, axes) y = Log(s)"),
    "log(exp(A) @ exp(B))": (
        {"x": (8, 256, 256), "w": (8, 256, 256)},
        "a = Exp(x) b = Exp(w) s = MatMul(a, b) y = Log(s)",
    ),
}


def naive_model(shapes: dict[str, tuple[int, ...]], nodes: str) -> onnx.ModelProto:
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    header = '<ir_version: 8, opset_import: ["": 18]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) {{ {nodes} }}")


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def row(name: str) -> list[str]:
    shapes, nodes = CASES[name]
    naive = naive_model(shapes, nodes)
    rng = np.random.default_rng(0)
    feeds = {each: rng.normal(0, 3, shape).astype(np.float32) for each, shape in shapes.items()}
    models = {"naive": naive, "stable": onnx_stable.rewrite(naive).model}
    calls = {
        key: functools.partial(session(model).run, None, feeds) for key, model in models.items()
    }
    best = time_in_turn(calls, rounds=15, repeats=2, clock=time.thread_time)
    times = [f"{best[key] * 1e3:.2f}" for key in models]
    return [f"`{name}`", *times, f"{best['stable'] / best['naive']:.2f}"]


def worst_log_sigmoid_error() -> float:
    """In ULP, over one in 509 of all float32 bit patterns, against float64."""
    x = np.arange(0, 2**32, 509, dtype=np.uint32).view(np.float32)
    x = x[np.isfinite(x)]
    model = onnx_stable.rewrite(naive_model({"x": x.shape}, CASES["log(sigmoid(x))"][1])).model
    (got,) = session(model).run(None, {"x": x})
    true = -np.logaddexp(0, -x.astype(np.float64))
    ulp = np.ldexp(1.0, np.maximum(np.frexp(true)[1] - 24, -149))
    return float(np.max(np.abs(got - true) / np.where(true == 0, 2.0**-149, ulp)))


if __name__ == "__main__":
    print(f"{processor()}, onnxruntime {onnxruntime.__version__}, float32, one thread, N(0, 9)")
    print_table(["Site", "Naive, ms", "Standard form, ms", "Ratio"], map(row, CASES))
    print(f"\nlog-sigmoid, worst error: {worst_log_sigmoid_error():.1f} ULP")
