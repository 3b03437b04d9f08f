"""Rewrite numerically naive subgraphs of ONNX models, and prove the fix."""

from importlib import import_module
from typing import TYPE_CHECKING

from onnx_stable._errors import InputError

__all__ = ["InputError", "check", "library_path", "rewrite", "session", "verify"]

if TYPE_CHECKING:
    from onnx_stable._check import check
    from onnx_stable._native import library_path, session
    from onnx_stable._rewrite import rewrite
    from onnx_stable._verify import verify
else:
    # Imported on first use, so that `--help` does not wait for onnx.
    _HOMES = {
        "check": "_check",
        "library_path": "_native",
        "rewrite": "_rewrite",
        "session": "_native",
        "verify": "_verify",
    }

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("onnx-stable")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
