"""The child process that holds a runtime's sessions. It runs as a script, and so starts fast.

Each runtime is one function from a model to a kernel, which takes arrays by name and returns the
outputs in order.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any

Kernel = Callable[[dict[str, Any]], list[Any]]
Model = bytes | str  # serialized, or a path
NO_RUNTIME = "the runtime cannot be imported"


@functools.cache
def webgpu_devices() -> list[Any]:
    ort, plugin = map(importlib.import_module, ("onnxruntime", "onnxruntime_ep_webgpu"))
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [each for each in ort.get_ep_devices() if each.ep_name == plugin.get_ep_name()]


def cuda_options(version: str) -> dict[str, str]:
    """For hundreds of sessions, each of which would keep 128 MiB of an H100 for cuBLAS."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    # TensorFloat-32 products keep ten bits, which would drown what is being measured.
    has_tf32 = [*map(int, version.split(".")[:2])] > [1, 17]
    return {"arena_extend_strategy": "kSameAsRequested"} | ({"use_tf32": "0"} if has_tf32 else {})


def onnxruntime_kernel(
    name: str, model: Model, optimize: bool, library: str, threads: int
) -> Kernel:
    import onnxruntime as ort

    options, quiet = ort.SessionOptions(), ort.RunOptions()
    options.log_severity_level = quiet.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False  # hundreds of small sessions may be alive at once
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library:
        options.register_custom_ops_library(library)
    provider = {"cpu": "CPU", "cuda": "CUDA", "webgpu": "WebGpu"}[name] + "ExecutionProvider"
    providers = [(provider, cuda_options(ort.__version__) if name == "cuda" else {})]
    if name == "cuda":  # or each session would keep its largest tensors too
        quiet.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    if name == "webgpu":
        if not webgpu_devices():
            raise RuntimeError("WebGPU found no adapter")
        options.add_provider_for_devices(webgpu_devices()[:1], {})
    session = ort.InferenceSession(
        model, options, None if name == "webgpu" else providers, enable_fallback=0
    )
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")
    return lambda feeds: list(session.run(None, feeds, quiet))


def openvino_kernel(model: Model) -> Kernel:
    core = importlib.import_module("openvino").Core()
    # By default it computes in bfloat16 where the processor has that.
    compiled = core.compile_model(
        core.read_model(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    read = {name for port in compiled.inputs for name in port.names}

    def run(feeds: dict[str, Any]) -> list[Any]:  # it refuses an array that is read-only
        return [*compiled({n: x.copy() for n, x in feeds.items() if n in read}).to_tuple()]

    return run


def parsed_model(model: Model) -> Any:
    import onnx

    return onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model)


def tract_kernel(model: Model) -> Kernel:
    import tempfile

    tract, parsed = importlib.import_module("tract"), parsed_model(model)
    del parsed.graph.value_info[:]  # it does not tie their named sizes to those of the inputs

    @functools.lru_cache(4)
    def plan(facts: tuple[str, ...]) -> Any:
        with tempfile.TemporaryDirectory(prefix="onnx-stable-") as folder:
            with open(path := os.path.join(folder, "model.onnx"), "wb") as file:
                file.write(parsed.SerializeToString())
            loaded = tract.onnx().load(path)
        for at, fact in enumerate(facts):
            loaded.set_input_fact(at, fact)
        for at, _ in enumerate(parsed.graph.output):
            loaded.set_output_fact(at, None)
        return loaded.into_model().into_runnable()

    def fact(array: Any) -> str:
        kind = "bool" if array.dtype == bool else f"{array.dtype.kind}{8 * array.itemsize}"
        return ",".join([*map(str, array.shape), kind])

    def run(feeds: dict[str, Any]) -> list[Any]:
        arrays = [feeds[each.name] for each in parsed.graph.input if each.name in feeds]
        return [each.to_numpy() for each in plan(tuple(map(fact, arrays))).run(arrays)]

    return run


def opencv_kernel(model: Model) -> Kernel:
    import numpy as np

    cv2, parsed = importlib.import_module("cv2"), parsed_model(model)
    network = cv2.dnn.readNetFromONNX(np.frombuffer(parsed.SerializeToString(), np.uint8))
    outputs = [each.name for each in parsed.graph.output]

    def run(feeds: dict[str, Any]) -> list[Any]:
        for name, array in feeds.items():
            network.setInput(cv2.Mat(np.asarray(array, order="C"), wrap_channels=False), name)
        return [np.array(each) for each in network.forward(outputs)]

    return run


def reference_kernel(model: Model) -> Kernel:
    import numpy as np
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(parsed_model(model))
    return lambda feeds: [
        each if isinstance(each, list) else np.asarray(each) for each in evaluator.run(None, feeds)
    ]


OTHERS = {
    "openvino": openvino_kernel,
    "tract": tract_kernel,
    "opencv": opencv_kernel,
    "reference": reference_kernel,
}


class Sessions(dict[int, Kernel]):
    def load(self, key: int, name: str, model: Model, *settings: Any) -> None:
        self[key] = (
            OTHERS[name](model) if name in OTHERS else onnxruntime_kernel(name, model, *settings)
        )

    def free(self, key: int) -> None:
        self.pop(key, None)

    def run(self, key: int, batch: list[dict[str, Any]]) -> list[list[Any]]:
        return list(map(self[key], batch))


def _die_in(seconds: float) -> None:
    """Neither way needs the interpreter, which a runtime may be holding. 0 cancels."""
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_REAL, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _serve(package: str, seconds: float, memory: int) -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing a library prints is taken for a reply
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    if hasattr(signal, "SIGALRM"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with contextlib.suppress(ImportError):
        importlib.import_module(package)  # before the limit, which is meant for the model
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    sessions = Sessions()
    while requests.peek(1):
        dropped, method, arguments = pickle.load(requests)
        for key in dropped:
            sessions.pop(key, None)
        _die_in(seconds)
        try:
            reply = pickle.dumps((getattr(sessions, method)(*arguments), None), protocol=5)
        except ImportError as error:
            reply = pickle.dumps((None, f"{NO_RUNTIME}: {error}"))
        except Exception as error:  # the runtimes' exceptions share no narrower base class
            reply = pickle.dumps((None, str(error) or type(error).__name__))
        _die_in(0)
        replies.write(reply)
        replies.flush()
        del arguments, reply


if __name__ == "__main__":
    sys.path[:] = sys.argv[4:]
    _serve(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
