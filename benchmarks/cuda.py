"""Times both modes beside the naive graphs on a GPU: `python benchmarks/cuda.py`.

Needs onnxruntime-gpu, and the library with its CUDA kernels. Inputs and outputs stay on the device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime
from standard_forms import CASES, naive_model
from timing import print_table, time_in_turn

import onnx_stable

LARGER = 16  # times the rows of the CPU's benchmark, so that launches do not count


def bound(model: onnx.ModelProto, feeds: dict[str, onnxruntime.OrtValue]) -> Callable[[], object]:
    session = onnx_stable.session(model, providers=["CUDAExecutionProvider"], enable_fallback=0)
    binding = session.io_binding()
    for name, value in feeds.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y", "cuda")
    return functools.partial(session.run_with_iobinding, binding)


def row(name: str) -> list[str]:
    shapes, nodes = CASES[name]
    shapes = {each: (LARGER * shape[0], *shape[1:]) for each, shape in shapes.items()}
    naive, rng = naive_model(shapes, nodes), np.random.default_rng(0)
    feeds = {
        each: onnxruntime.OrtValue.ortvalue_from_numpy(
            rng.normal(0, 3, shape).astype(np.float32), "cuda"
        )
        for each, shape in shapes.items()
    }
    fixed = {mode: onnx_stable.rewrite(naive, mode).model for mode in ("standard", "custom")}
    calls = {key: bound(model, feeds) for key, model in ({"naive": naive} | fixed).items()}
    best = time_in_turn(calls, rounds=15)
    ratios = [f"{best[mode] / best['naive']:.2f}" for mode in fixed]
    return [f"`{name}`", f"{best['naive'] * 1e3:.2f}", *ratios]


if __name__ == "__main__":
    print(f"onnxruntime {onnxruntime.__version__}, float32, N(0, 9); time over the naive graph's")
    print_table(["Site", "Naive, ms", "Standard", "Custom"], map(row, CASES))
