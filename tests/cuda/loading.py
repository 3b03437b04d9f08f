"""A pytest plugin that loads the sessions of every CUDA test, where no GPU can run them.

    PYTHONPATH=tests/cuda PYTHONOPTIMIZE=1 pytest -p loading --assert=plain --slow tests

The stand-in libraries compute nothing, so the CPU provider answers each run, and without
assertions no comparison ends a test before its last session. One that CUDA refuses fails its test.
"""

import onnxruntime as ort
import pytest

from onnx_stable import _native

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Session = ort.InferenceSession


def session(model, options=None, providers=None, *more, **keywords):
    if CUDA not in str(providers):
        return Session(model, options, providers, *more, **keywords)
    plain = ort.SessionOptions()
    plain.log_severity_level, plain.intra_op_num_threads = 4, 1
    if _native._holds_library(options):
        plain.register_custom_ops_library(str(_native.library_path()))
    twin = Session(model, plain, [CPU])
    if CUDA not in Session(model, options, providers, enable_fallback=0).get_providers():
        raise RuntimeError("the CUDA provider did not start")
    return twin


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if is_cuda_test(item)]


def is_cuda_test(item):
    return hasattr(item, "callspec") and item.callspec.params.get("provider") == "cuda"


@pytest.fixture(autouse=True)
def answered_by_the_cpu(monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", session)
