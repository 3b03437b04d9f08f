"""`onnx-stable info`."""

from __future__ import annotations

import argparse
import platform
from typing import Any

from onnx_stable._errors import InputError
from onnx_stable._records import RUNTIMES
from onnx_stable._report import documents
from onnx_stable._report.terminal import line, version_of

_BUILD = ("compiler", "instruction_set", "cuda_kernels")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A missing library or runtime is reported, with its remedy, and is no error."
    parser.add_argument("--json", action="store_true", help="print the facts as one JSON document")


def run(args: argparse.Namespace) -> int:
    facts = _facts()
    if args.json:
        documents.print_json("info", facts)
        return 0
    problems = facts["problems"]
    shown = {
        "onnx-stable": facts["version"] or "not installed (running from a checkout)",
        "python": f"{facts['python']} on {facts['platform']}",
        "onnx": f"{facts['onnx']} (opsets up to {facts['newest_opset']})",
        "onnxruntime": facts["onnxruntime"] or problems["onnxruntime"],
        "providers": ", ".join(facts["providers"]),
        "runtimes": ", ".join(facts["runtimes"]),
        "library": facts["library"] or problems["library"],
        "problem": facts["library"] and problems.get("library"),
        **{key.replace("_", " "): facts[key] for key in _BUILD},
    }
    width = max(len(label) for label, value in shown.items() if value) + 2
    for label, value in shown.items():
        if value:
            line((label.ljust(width), "bold"), value)
    return 0


def _facts() -> dict[str, Any]:
    """What is missing is None, and `problems` says why."""
    import onnx

    from onnx_stable import _native
    from onnx_stable._run.runtime import is_installed

    problems, runtime, build = {}, None, _native.build_info()
    try:
        runtime = _native.import_onnxruntime()
    except InputError as missing:
        problems["onnxruntime"] = str(missing)
    if "compiler" not in build:
        problems["library"] = build.get("problem") or build.pop("library")
    return {
        "version": version_of("onnx-stable"),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "onnx": onnx.__version__,
        "newest_opset": onnx.defs.onnx_opset_version(),
        "onnxruntime": runtime.__version__ if runtime else None,
        "providers": runtime.get_available_providers() if runtime else [],
        "runtimes": list(filter(is_installed, RUNTIMES)) if runtime else [],
        **{key: build.get(key) for key in ("library", *_BUILD)},
        "problems": problems,
    }
