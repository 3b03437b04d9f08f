"""Finding the custom-op library, and loading it into onnxruntime."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import warnings
from contextlib import suppress
from functools import partial
from importlib import resources
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onnx_stable._errors import InputError

if TYPE_CHECKING:
    from onnx import ModelProto

_LIBRARY = "libonnx_stable_ops" + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_COMPILER = "MinGW-w64 (not MSVC)" if sys.platform == "win32" else "GCC or Clang"
_MARK = "onnx_stable.registered"  # what ops/ort/library.cpp leaves on session options
_NO_CUDA = "not built (they need Linux, and nvcc at install time)"
_CUDA = "CUDAExecutionProvider"
_GPUS = frozenset(
    f"{name}ExecutionProvider"
    for name in ("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX", "Dml", "WebGpu")
)


def library_path() -> Path:
    """The custom-op library, for `SessionOptions.register_custom_ops_library(str(path))`."""
    library = resources.files("onnx_stable") / _LIBRARY
    if not library.is_file():
        raise InputError(
            "the custom-op library was not built, because this installation had no C++ compiler or "
            f"turned it off: reinstall onnx-stable from a prebuilt wheel, or with {_COMPILER} "
            "(rewritten models run without the library)"
        )
    return Path(str(library))


def import_onnxruntime() -> ModuleType:
    """onnxruntime, which rewriting does not need and which is therefore an extra."""
    try:
        import onnxruntime
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime"
        cause = "is not installed" if missing else f"does not load ({' '.join(str(error).split())})"
        raise InputError(
            f"onnxruntime {cause}: install the extra [cpu] or [gpu], "
            "or run `pip install onnxruntime` (onnxruntime-gpu for CUDA)"
        ) from error
    module: ModuleType = onnxruntime
    return module


def session(
    model: ModelProto | bytes | str | os.PathLike[str],
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **kwargs: Any,
) -> Any:
    """An `onnxruntime.InferenceSession` with the custom-op library registered.

    It takes InferenceSession's arguments, and a ModelProto too. The library is registered on
    `sess_options`, which may be used for any number of sessions. On a GPU for which the library has
    no kernels, or whose driver is too old for them, it is left out, so that the embedded standard
    forms run there.
    """
    runtime = import_onnxruntime()
    options = runtime.SessionOptions() if sess_options is None else sess_options
    if isinstance(model, os.PathLike):
        model = os.fspath(model)
    elif hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    start = partial(runtime.InferenceSession, model, options, providers, provider_options, **kwargs)

    names = (each[0] if isinstance(each, tuple) else each for each in providers or ())
    gpus = _GPUS.intersection(names).intersection(runtime.get_available_providers())
    if gpus and not (_CUDA in gpus and has_cuda_kernels()):
        outdated = _outdated_driver() if _CUDA in gpus else ""
        if _holds_library(options):
            cause = "it is already registered on these options; use new ones"
        else:
            try:
                started = start()
            except Exception as error:  # onnxruntime's exceptions share no narrower base class
                if "onnx_stable" not in str(error):
                    raise
                cause = "an op has lost its standard form; `rewrite --mode custom` gives it back"
            else:
                if gpus.intersection(started.get_providers()):
                    if outdated:
                        warnings.warn(f"{outdated}; the embedded forms run instead", stacklevel=2)
                    return started
                cause = ""  # no GPU started, and on the CPU the kernels are faster
        if cause and outdated:  # its kernels would load, and fail at the first run
            raise InputError(f"{outdated}, and the library cannot be left out: {cause}")
        if cause:
            warnings.warn(
                f"the custom ops will run on the CPU, since the library has no kernels for "
                f"{min(gpus)} and {cause}",
                stacklevel=2,
            )
    options.register_custom_ops_library(str(library_path()))
    return start()


def _holds_library(options: Any) -> bool:
    try:
        return bool(options.get_session_config_entry(_MARK))
    except RuntimeError:
        return False


def has_cuda_kernels() -> bool:
    """That this machine's driver can run."""
    return build_info().get("cuda_kernels", _NO_CUDA) != _NO_CUDA and not _outdated_driver()


def _outdated_driver() -> str:
    """Why the driver refuses the CUDA runtime that is linked into the library, if it does."""
    built = re.match(r"nvcc (\d+)", build_info().get("cuda_kernels", ""))
    if not built or not 0 < (offered := _driver_version() // 1000) < int(built[1]):
        return ""
    return f"the custom ops need a driver for CUDA {built[1]}, and this one is for CUDA {offered}"


def _driver_version() -> int:
    """As 12040 for CUDA 12.4, or 0 without a driver. Asking starts no device."""
    version = ctypes.c_int(0)
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def build_info() -> dict[str, str]:
    """What was built, for `onnx-stable info`. Without a library, `library` says what is missing."""
    try:
        path = library_path()
        library = ctypes.CDLL(str(path))
    except InputError as error:
        return {"library": str(error)}
    except OSError as error:
        return {"library": str(path), "problem": f"does not load ({error}): reinstall it"}

    def ask(name: str) -> str:
        return str(ctypes.CFUNCTYPE(ctypes.c_char_p)((name, library))().decode())

    return {
        "library": str(path),
        "compiler": ask("OnnxStableCompiler"),
        "instruction_set": ask("OnnxStableInstructionSet"),
        "cuda_kernels": ask("OnnxStableCuda") or _NO_CUDA,
    }
