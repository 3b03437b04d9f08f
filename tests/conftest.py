import os

# Tests run side by side, and the idle threads of NumPy's BLAS would spin on the same cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import onnxruntime
import pytest

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def _gpu_starts():
    """With a standard operator, so that a fault of ours cannot hide the CUDA tests."""
    if CUDA not in onnxruntime.get_available_providers():
        return False
    import onnx.parser

    probe = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    )
    try:
        session = onnxruntime.InferenceSession(probe.SerializeToString(), None, [CUDA])
    except Exception:
        return False
    return CUDA in session.get_providers()


PROVIDERS = {"cpu": CPU} | ({"cuda": CUDA} if _gpu_starts() else {})


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_report_header():
    return f"providers under test: {', '.join(PROVIDERS)}"


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return PROVIDERS[request.param]


@pytest.fixture(params=["standard", "custom"])
def mode(request):
    return request.param
