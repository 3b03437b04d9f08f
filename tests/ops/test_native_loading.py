"""library_path(), session() and build_info(), with and without what they need."""

import gc
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest
from op_harness import CPU, CUDA, model_of, needs_library

import onnx_stable
from onnx_stable import _native

X = np.float32([-100])
MODEL = model_of("LogSigmoid", [X])


def works(session):
    return session.run(None, {"x0": X})[0].tolist() == [-100]


@needs_library
def test_a_session_from_a_proto_bytes_or_a_path(tmp_path):
    path = tmp_path / "a model.onnx"
    path.write_bytes(MODEL.SerializeToString())
    for model in (MODEL, path.read_bytes(), path, str(path)):
        assert works(onnx_stable.session(model, providers=[CPU]))


@needs_library
def test_a_session_needs_no_providers_argument():
    assert works(onnx_stable.session(MODEL))


@needs_library
@pytest.mark.parametrize("registered_by_caller", [False, True])
def test_one_set_of_options_serves_several_sessions(registered_by_caller):
    options = ort.SessionOptions()
    if registered_by_caller:
        options.register_custom_ops_library(str(onnx_stable.library_path()))
    sessions = [onnx_stable.session(MODEL, options, [CPU]) for _ in range(2)]
    del options
    gc.collect()
    assert all(map(works, sessions))


@needs_library
def test_build_info_names_what_was_built():
    info = _native.build_info()
    assert info["library"] == str(onnx_stable.library_path())
    assert info["instruction_set"] in {"SSE2", "AVX2", "AVX-512", "NEON", "portable"}
    assert info["cuda_kernels"].startswith(("nvcc", "not built"))


def test_a_missing_library_is_explained(monkeypatch):
    monkeypatch.setattr(_native, "_LIBRARY", "absent.so")
    for call in (_native.library_path, lambda: _native.session(MODEL)):
        with pytest.raises(onnx_stable.InputError, match=r"C\+\+ compiler.*reinstall"):
            call()
    assert "C++ compiler" in _native.build_info()["library"]


def test_a_library_that_does_not_load_is_explained(monkeypatch):
    monkeypatch.setattr(_native, "_LIBRARY", "py.typed")
    assert "does not load" in _native.build_info()["problem"]


def test_a_missing_runtime_names_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(onnx_stable.InputError, match=r"not installed.*\[cpu\] or \[gpu\]"):
        _native.session(MODEL)


@needs_library
@pytest.mark.parametrize(
    ("provider", "has_kernels", "starts", "registered"),
    [
        (CUDA, False, True, [False]),
        (CUDA, True, True, [True]),
        (CUDA, False, False, [False, True]),
        ("DmlExecutionProvider", True, True, [False]),
    ],
)
def test_the_library_is_left_out_on_a_gpu_for_which_it_has_no_kernels(
    monkeypatch, provider, has_kernels, starts, registered
):
    """.ci/placement does this on the real CUDA provider."""
    seen = []

    def start(model, options, *more):
        seen.append(_native._holds_library(options))
        return SimpleNamespace(get_providers=lambda: [provider] * starts + [CPU])

    monkeypatch.setattr(ort, "InferenceSession", start)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [provider, CPU])
    monkeypatch.setattr(_native, "has_cuda_kernels", lambda: has_kernels)
    onnx_stable.session(MODEL, providers=[(provider, {}), CPU])
    assert seen == registered


@needs_library
@pytest.mark.parametrize(("driver", "usable"), [(12080, False), (13000, True), (14000, True)])
def test_the_library_is_left_out_under_a_driver_that_is_too_old(
    monkeypatch, recwarn, driver, usable
):
    def start(model, options, *more):
        return SimpleNamespace(get_providers=lambda: [CUDA], fused=_native._holds_library(options))

    monkeypatch.setattr(ort, "InferenceSession", start)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(_native, "build_info", lambda: {"cuda_kernels": "nvcc 13.1.80 for 80-real"})
    monkeypatch.setattr(_native, "_driver_version", lambda: driver)
    assert onnx_stable.session(MODEL, providers=[CUDA]).fused == usable
    assert ["driver for CUDA 13" in str(each.message) for each in recwarn] == [True] * (not usable)
    if not usable:
        options = ort.SessionOptions()
        options.register_custom_ops_library(str(onnx_stable.library_path()))
        with pytest.raises(onnx_stable.InputError, match="already registered"):
            onnx_stable.session(MODEL, options, [CUDA])
