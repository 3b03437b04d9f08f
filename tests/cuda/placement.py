"""Where does onnxruntime's CUDA provider put the nodes of a rewritten model?

    python tests/cuda/placement.py [CORPUS...]

A rewrite may add no CPU node to a model that had none. With `no_control_flow` it may not cost the
model `enable_cuda_graph` either. Tried on the bundled models, on each rule's example, and on each
CORPUS/*/model.onnx. An empty batch has to run too. Needs onnxruntime-gpu, and a GPU or the
libraries of stand_ins.py.
"""

import contextlib
import io
import itertools
import os
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort

import onnx_stable
from onnx_stable import _native
from onnx_stable._graph.graph import Graph
from onnx_stable._run.runtime import library_for
from onnx_stable.rewriters.catalog import CATALOG

TESTS = Path(__file__).resolve().parents[1]
sys.path.append(str(TESTS / "rules"))
CUDA = "CUDAExecutionProvider"


def models(corpora):
    from sketch import from_formula

    for path in sorted((TESTS.parent / "models").rglob("*.onnx")):
        yield path.stem, onnx.load(path)
    for rule in CATALOG.rules:
        example = rule.fixes
        if "onnx_stable" in example.formula:  # no naive model
            continue
        feeds = {
            name: np.array(values, example.dtype)
            for name, values in example.inputs.items()
            if re.search(rf"\b{name}\b", example.formula)
        }
        yield rule.name, from_formula(example.formula, feeds, example.dtype, example.opset)
    for path in (path for corpus in corpora for path in sorted(Path(corpus).glob("*/model.onnx"))):
        yield path.parent.name, onnx.load(path)


def started(model, **provider_options):
    """A session on CUDA, or None if onnxruntime refuses one."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return onnx_stable.session(
                model, options, [(CUDA, provider_options)], enable_fallback=0
            )
    except Exception:
        return None


def on_cpu(session):
    parts = session.get_provider_graph_assignment_info()
    return sorted(node.op_type for p in parts if p.ep_name != CUDA for node in p.get_nodes())


def faults_of(model, tally):
    if not (session := started(model)) or not onnx_stable.rewrite(model, enable=["all"]).sites:
        return
    if CUDA not in session.get_providers():
        sys.exit("The CUDA provider did not start.")
    was_on_gpu = not on_cpu(session)
    was_captured = bool(started(model, enable_cuda_graph="1"))
    tally.update(rewritten=1, wholly_on_the_gpu=was_on_gpu, with_a_cuda_graph=was_captured)
    for mode in ("standard", "custom"):
        rewritten = onnx_stable.rewrite(model, mode, ["all"]).model
        if not (session := started(rewritten)):
            yield f"{mode}: does not load"
        elif was_on_gpu and (moved := on_cpu(session)):
            yield f"{mode}: on the CPU: {', '.join(moved)}"
        plain = onnx_stable.rewrite(model, mode, ["all"], no_control_flow=True).model
        if was_captured and not started(plain, enable_cuda_graph="1"):
            yield f"{mode}: enable_cuda_graph is refused"


def library_faults():
    """`verify` and `session` must leave the library out just where it has no kernels."""
    fused = onnx_stable.rewrite(TESTS.parent / "models" / "preference.onnx", "custom").model
    has_kernels = _native.build_info()["cuda_kernels"].startswith("nvcc")
    parts = started(fused).get_provider_graph_assignment_info()
    if any(n.domain == "onnx_stable" for part in parts for n in part.get_nodes()) != has_kernels:
        yield "session chose wrongly between the kernels and the embedded form"
    if bool(library_for(Graph(fused), "cuda")) != has_kernels:
        yield "verify chose wrongly between the kernels and the embedded form"
    if has_kernels and "stand-ins" in os.environ.get("LD_LIBRARY_PATH", ""):
        yield from old_driver_faults(fused)
    del fused.functions[:]
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        moved = on_cpu(started(fused))
    if bool(moved) == has_kernels or bool(moved) != any("CPU" in str(w.message) for w in seen):
        yield "an op without its function is misplaced, or moved without a warning"


def run_empty_batches():
    """The provider dies on one, before any kernel is launched, if it fuses an Add and a Softmax."""
    from sketch import exp, log, sketch, softmax

    forms = [
        lambda x, y: softmax(log(exp(x) + exp(y))),
        lambda x, y: softmax(log(exp(x).sum())) * y,
        lambda x, y: softmax(log(1 + exp(x))) * y,
        lambda x, y: (softmax(z := x + y), log(exp(z) * exp(-y))),  # the Add loses a reader
    ]
    feeds = dict.fromkeys("xy", np.zeros((0, 6), np.float32))
    for form, mode in itertools.product(forms, ("standard", "custom")):
        fixed = onnx_stable.rewrite(sketch(form), mode).model
        ort.InferenceSession(fixed.SerializeToString(), None, [CUDA]).run(None, feeds)


def old_driver_faults(fused):
    with mock.patch.dict(os.environ, DRIVER_VERSION="11080"):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            parts = started(fused).get_provider_graph_assignment_info()
        if any(n.domain == "onnx_stable" for part in parts for n in part.get_nodes()):
            yield "session chose the kernels under a driver that is too old"
        if not any("driver" in str(each.message) for each in seen):
            yield "session did not warn of a driver that is too old"
        if library_for(Graph(fused), "cuda"):
            yield "verify chose the kernels under a driver that is too old"


def main():
    print(f"onnxruntime {ort.__version__}; CUDA kernels: {_native.build_info()['cuda_kernels']}")
    ort.set_default_logger_severity(4)
    run_empty_batches()
    faults = list(library_faults())
    print(*faults, sep="\n", end="\n" * bool(faults))
    tally = Counter(faults=len(faults))
    for name, model in models(sys.argv[1:]):
        for fault in faults_of(model, tally):
            print(f"{name}, {fault}", flush=True)
            tally["faults"] += 1
    print(", ".join(f"{key.replace('_', ' ')} {count}" for key, count in tally.items()))
    return int(tally["faults"] > 0 or not tally["wholly_on_the_gpu"])


if __name__ == "__main__":
    sys.exit(main())
