"""Rewrite numerically naive subgraphs of ONNX models, and judge the fix on extreme inputs."""

from importlib import import_module
from typing import TYPE_CHECKING

from onnx_stable._errors import InputError

__all__ = [
    "InputError",
    "check",
    "diff",
    "export_torch",
    "half",
    "library_path",
    "repair",
    "rewrite",
    "session",
    "verify",
]

if TYPE_CHECKING:
    from onnx_stable._api import check, diff, half, repair, rewrite, verify
    from onnx_stable._native import library_path, session
    from onnx_stable._torch import export_torch
else:
    # Imported on first use, so that `--help` does not wait for onnx.
    _HOMES = {"export_torch": "_torch", "library_path": "_native", "session": "_native"}

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("onnx-stable")
        if name == "olive":
            return import_module(f"{__name__}.olive")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, '_api')}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
