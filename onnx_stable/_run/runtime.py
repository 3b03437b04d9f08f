"""The runtimes, and their sessions. Each lives in a child process."""

from __future__ import annotations

import itertools
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_stable import _files, _native
from onnx_stable._errors import InputError
from onnx_stable._files.contents import contents_of
from onnx_stable._files.text import BINARY
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import DOMAIN
from onnx_stable._graph.protos import all_nodes, is_random, standard_opset
from onnx_stable._graph.region import declare
from onnx_stable._records import EXACT, RUNTIMES
from onnx_stable._run.child import Crashed, Limits, OverLimit, child
from onnx_stable._run.interpreter import Feeds, RunError

# The module that each needs, and the package that brings it.
PACKAGES = {
    "cpu": ("onnxruntime", "onnxruntime"),
    "cuda": ("onnxruntime", "onnxruntime-gpu"),
    "webgpu": ("onnxruntime_ep_webgpu", "onnxruntime-ep-webgpu"),
    "openvino": ("openvino", "openvino"),
    "tract": ("tract", "tract"),
    "opencv": ("cv2", "opencv-python-headless"),
    "reference": ("onnx", "onnx"),
}
_UNOPTIMIZED = "-unoptimized"


class LoadError(RunError):
    """The runtime refuses the model, whatever the inputs."""


@dataclass(frozen=True)
class Runtime:
    """One way to run a model."""

    name: str = "cpu"
    optimize: bool = False
    library: Path | None = None

    @classmethod
    def named(cls, name: str, *graphs: Graph) -> Runtime:
        """As a user chooses it, for these models. Raises InputError unless it starts."""
        if name not in RUNTIMES or name == EXACT:
            known = ", ".join(each for each in RUNTIMES if each != EXACT)
            cause = "the referee only judges" if name == EXACT else f"unknown runtime {name!r}"
            raise InputError(f"{cause}; choose one of {known}")
        base = name.removesuffix(_UNOPTIMIZED)
        libraries = (library_for(graph, base) for graph in graphs)
        runtime = cls(base, base == name, next(filter(None, libraries), None))
        runtime._require()
        return runtime

    def __str__(self) -> str:
        return self.name + ("" if self.optimize else _UNOPTIMIZED)

    def _require(self) -> None:
        Limits.in_force()
        if not find_spec("onnxruntime"):  # the referee leans on it too
            _native.import_onnxruntime()
        if not is_installed(self.name):
            package = PACKAGES[self.name][1]
            raise InputError(f"the runtime {self.name} is not installed: `pip install {package}`")
        if self.name in ("cuda", "webgpu"):
            node, x = helper.make_node("Neg", ["x"], ["y"]), declare("x", np.zeros(1, np.float32))
            graph = helper.make_graph([node], "probe", [x], [onnx.ValueInfoProto(name="y")])
            opsets = [helper.make_opsetid("", 13)]
            try:
                self.session(helper.make_model(graph, opset_imports=opsets, ir_version=8))
            except RunError as error:
                raise InputError(f"cannot use the GPU: {error}") from None

    def session(self, model: onnx.ModelProto | Path, *, threads: int = 1) -> Session:
        # The child process stays in the folder in which it was started.
        source = str(model.absolute()) if isinstance(model, Path) else model.SerializeToString()
        return Session(self.name, source, self.optimize, str(self.library or ""), threads)

    @contextmanager
    def open(self, source: _files.Source) -> Iterator[Session]:
        """A session of a model as a user has it, with a seed for each random node."""
        with _loadable(_seeded(source)) as model, closing(self.session(model, threads=0)) as made:
            yield made


def is_installed(name: str) -> bool:
    base = name.removesuffix(_UNOPTIMIZED)
    if base != EXACT and not find_spec(PACKAGES[base][0]):
        return False
    has_cuda = "CUDAExecutionProvider"
    return base != "cuda" or has_cuda in _native.import_onnxruntime().get_available_providers()


class Session:
    _keys = itertools.count()

    def __init__(self, name: str, *settings: object) -> None:
        self._name, self._settings = name, settings
        with _reported_as(LoadError):
            self._load()

    def run(self, feeds: Feeds) -> list[Any]:
        return self.run_each([feeds])[0]

    def run_each(self, batch: Iterable[Feeds]) -> list[list[Any]]:
        """For a small model, the way to the child process and back costs more than the run."""
        with _reported_as(RunError):
            if not self._child.is_usable:
                self._load()
            return list(self._child.call("run", self._key, list(map(dict, batch))))

    def close(self) -> None:
        """Free it now."""
        if self._child.is_usable:
            with suppress(RunError):  # a child that has died holds nothing
                self._child.call("free", self._key)

    def _load(self) -> None:
        self._child, self._key = child(PACKAGES[self._name][0]), next(self._keys)
        self._child.call("load", self._key, self._name, *self._settings)
        weakref.finalize(self, self._child.dropped.append, self._key)


@contextmanager
def _reported_as(kind: type[RunError]) -> Iterator[None]:
    try:
        yield
    except (Crashed, OverLimit):
        raise
    except RunError as error:
        raise kind(brief(error)) from None


def _seeded(source: _files.Source) -> _files.Source:
    def random_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
        bodies = (model.graph.node, *(function.node for function in model.functions))
        return list(filter(is_random, all_nodes(itertools.chain(*bodies))))

    if not random_nodes(source.model):
        return source
    model = deepcopy(source.model)
    for node in random_nodes(model):
        seed_randomness(node, standard_opset(model.opset_import) or 0)
    return source.edited(model)


@contextmanager
def _loadable(source: _files.Source) -> Iterator[onnx.ModelProto | Path]:
    """Weights that are on disk stay there: protobuf cannot hold more than 2 GiB."""
    has_data = source.data and contents_of(source.model).external
    if not (source.embedded or has_data):
        yield source.model
    elif source.path and not source.is_edited and source.path.is_file() and source.form == BINARY:
        yield source.path
    else:
        with tempfile.TemporaryDirectory(prefix="onnx-stable-") as folder:
            _files.save(source, Path(folder, "model.onnx"))
            yield Path(folder, "model.onnx")


def seed_randomness(node: onnx.NodeProto, opset: int) -> None:
    """Make a random node draw the same numbers in both models."""
    if is_random(node) and all(attribute.name != "seed" for attribute in node.attribute):
        if node.op_type != "Dropout":
            node.attribute.append(helper.make_attribute("seed", 1.0))
        elif opset >= 12:
            node.attribute.append(helper.make_attribute("seed", 1))


def calls_library(graph: Graph) -> bool:
    return any(step.message.domain == DOMAIN for step in graph.steps())


def library_for(graph: Graph, runtime: str = "cpu") -> Path | None:
    """The custom-op library, if the graph calls it and it has kernels for this runtime."""
    if not calls_library(graph):
        return None
    if runtime != "cpu" and not (runtime == "cuda" and _native.has_cuda_kernels()):
        return None
    try:
        return _native.library_path()
    except InputError:
        return None


def brief(error: Exception) -> str:
    """A runtime's message on one line, without its source locations."""
    text = " ".join(str(error).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : ", "", text)
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return text[:400]
