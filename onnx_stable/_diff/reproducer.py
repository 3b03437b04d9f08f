"""Writes a departure as a case of a few nodes, which needs no onnx-stable to run."""

from __future__ import annotations

import inspect
import os
import tempfile
import textwrap
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_stable import _files
from onnx_stable._compare.comparison import Excerpt
from onnx_stable._compare.departure import Departure
from onnx_stable._errors import InputError
from onnx_stable._graph.constants import is_fixed
from onnx_stable._graph.formats import as_stored
from onnx_stable._graph.protos import all_nodes
from onnx_stable._graph.region import declare
from onnx_stable._run import serving
from onnx_stable._run.runtime import PACKAGES, Runtime

_SCRIPT = '''"""Runs model.onnx on its test data, and fails unless the outputs are right."""

from __future__ import annotations

import functools, importlib, os, pathlib, sys

import numpy as np
import onnx


{functions}

here = pathlib.Path(__file__).parent
graph = onnx.load(here / "model.onnx", load_external_data=False).graph


def read(role, at):
    tensor = onnx.load_tensor(here / "test_data_set_0" / f"{{role}}_{{at}}.pb")
    return onnx.numpy_helper.to_array(tensor)


path = str(here / "model.onnx")
results = {call}({{each.name: read("input", at) for at, each in enumerate(graph.input)}})
for at, got in enumerate(results):
    want = read("output", at)
    if got.shape != want.shape or not np.allclose(got, want, {limit!r}, 0, equal_nan=True):
        sys.exit(f"output {{at}} is\\n{{got}}\\nand should be\\n{{want}}")
print("the outputs are as expected")
'''


def require_folder(folder: str | os.PathLike[str]) -> None:
    is_named = isinstance(folder, str | os.PathLike) and os.fspath(folder)
    if not is_named or (
        os.path.lexists(folder) and (not os.path.isdir(folder) or os.listdir(folder))
    ):
        raise InputError(f"--save-case {str(folder)!r} must name a new or empty folder")


def save(
    folder: str | os.PathLike[str], excerpt: Excerpt, departure: Departure, limit: float
) -> str:
    """Completely or not at all."""
    target = Path(folder).resolve()
    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".onnx-stable-", dir=target) as draft:
            _write(Path(draft), excerpt, departure, limit)
            for each in [*Path(draft).iterdir()]:
                each.rename(target / each.name)
    except OSError as error:
        raise InputError(f"cannot write the case to {folder}: {error.strerror}") from None
    return os.fspath(folder)


def _write(folder: Path, excerpt: Excerpt, departure: Departure, limit: float) -> None:
    run, region = excerpt.run, excerpt.region
    given, wanted = ({v: as_stored(v, x) for v, x in each.items()} for each in excerpt[2:])
    if not all(isinstance(each, np.ndarray) for each in (*given.values(), *wanted.values())):
        raise InputError("--save-case writes only tensors, and this departure has a sequence")
    model = region.model(given, [], fixed=is_fixed, sized=True)
    model.graph.output.extend(declare(value.name, x, sized=True) for value, x in wanted.items())
    for node in all_nodes(model.graph.node):  # they hold paths of the author's machine
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    _files.save(_files.Source(run.source.load(model)), folder / "model.onnx")
    (data := folder / "test_data_set_0").mkdir()
    fed = {value: each for value, each in given.items() if not is_fixed(value)}
    for role, arrays in (("input", fed), ("output", wanted)):
        for at, (value, array) in enumerate(arrays.items()):
            onnx.save_tensor(numpy_helper.from_array(array, value.name), data / f"{role}_{at}.pb")
    (folder / "reproduce.py").write_text(_script(run.runtime, limit), encoding="utf-8")
    (folder / "report.txt").write_text(_paragraph(excerpt, departure), "utf-8", "backslashreplace")


def _script(runtime: Runtime, limit: float) -> str:
    """It holds nothing from the model, and loads it with the very code that found the fault."""
    loader: Callable[..., Any] = serving.OTHERS.get(runtime.name, serving.onnxruntime_kernel)
    settings = f"{runtime.name!r}, path, {runtime.optimize}, '', 0"
    call = f"{loader.__name__}({'path' if runtime.name in serving.OTHERS else settings})"
    helpers = {"webgpu": serving.webgpu_devices} | dict.fromkeys(
        ("tract", "opencv", "reference"), serving.parsed_model
    )
    functions = [*filter(None, [helpers.get(runtime.name)]), loader]
    return _SCRIPT.format(
        functions="\n\n".join(map(inspect.getsource, functions)), call=call, limit=limit
    )


def _paragraph(excerpt: Excerpt, departure: Departure) -> str:
    module = PACKAGES[excerpt.run.runtime.name][0]
    packages = metadata.packages_distributions().get(module, [])
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in dict.fromkeys(packages))
    operators = ", ".join(dict.fromkeys(node.message.op_type for node in excerpt.region))
    words = (
        f"On {excerpt.run} ({versions}), the attached model ({operators}; opset "
        f"{excerpt.region.graph.opset}) does not give the expected outputs: {departure.account}. "
        "To see it, run `python reproduce.py`. The expected outputs in test_data_set_0 were "
        "computed in float64 or higher precision."
    )
    return textwrap.fill(words, 100) + "\n"
