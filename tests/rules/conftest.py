import onnxruntime
import pytest


@pytest.fixture(params=["standard", "custom"])
def mode(request):
    return request.param


@pytest.fixture(params=["CPUExecutionProvider", "CUDAExecutionProvider"], ids=["cpu", "cuda"])
def provider(request):
    if request.param not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu and a GPU")
    return request.param
