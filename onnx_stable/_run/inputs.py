"""Inputs for a whole model: read from files, and checked."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_stable._errors import InputError
from onnx_stable._files.samples import Arrays, Entry, Listing, Role, Sample
from onnx_stable._graph.formats import BRAIN_FLOAT, DOUBLE, FORMATS
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.values import Array
from onnx_stable._records import some_of
from onnx_stable._run.interpreter import Feeds

Inputs = Sample | Iterable[Sample]


def required(graph: Graph) -> list[onnx.ValueInfoProto]:
    values = graph.main.values
    return [
        info
        for info in graph.model.graph.input
        if values[info.name].tensor is None and values[info.name] not in graph.defaults
    ]


def describe(value: onnx.ValueInfoProto) -> str:
    """Such as `float32[batch, 8]`."""
    if not value.type.HasField("tensor_type"):
        return (value.type.WhichOneof("value") or "untyped").removesuffix("_type")
    dimensions = dimensions_of(value)
    shape = "of any shape" if dimensions is None else ", ".join(str(d) or "?" for d in dimensions)
    return f"{dtype_of(value)} {shape}" if dimensions is None else f"{dtype_of(value)}[{shape}]"


class Samples(Sequence[Feeds]):
    """Arrays by name, for each sample. One is read and checked when it is asked for, and not kept.

    Anything amiss raises InputError with what the model expects. With the role "output" these are
    a model's true results: any may be left out, and each keeps its own precision.
    """

    def __init__(
        self, given: Inputs, graph: Graph, role: Role = "input", optional: Container[str] = ()
    ) -> None:
        listing = Listing(given, role)
        self._entries, self._role, self._optional = listing.entries, role, optional
        self.names, self.files = [entry.name for entry in self._entries], listing.files
        self._listed = required(graph) if role == "input" else list(graph.model.graph.output)
        defaulted = {value.name for value in graph.defaults if value.scope is graph.main}
        extra = (v for v in graph.model.graph.input if v.name in defaulted and role == "input")
        self._declared = {v.name: v for v in (*self._listed, *extra)}
        self._skipped = listing.skipped
        self._ignored: dict[str, None] = {}
        self._blank: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Feeds]:
        return map(self._checked, self._entries)

    def __getitem__(self, at: Any) -> Any:
        return self._checked(self._entries[operator.index(at)])

    def items(self) -> Iterator[tuple[str, Feeds]]:
        return zip(self.names, self, strict=True)

    @property
    def doubts(self) -> list[str]:
        """Of the samples that have been read so far."""
        found = {
            "these files are no samples, and were skipped": self._skipped,
            f"these arrays are no {self._role}s of the model, and were ignored": self._ignored,
            "these samples are empty or all zeros, and so are no evidence": self._blank,
        }
        return [f"{words}: {some_of(names)}" for words, names in found.items() if names]

    def _checked(self, entry: Entry) -> Feeds:
        arrays = entry.read()
        try:
            named = self._named(arrays)
            feeds = {name: self._fitted(name, value, entry) for name, value in named.items()}
        except _Misfit as problem:
            listed = ", ".join(f"{value.name}: {describe(value)}" for value in self._listed)
            verb = "expects" if self._role == "input" else "gives"
            raise InputError(
                f"{entry.name}: {problem}; the model {verb} {listed or 'no inputs'}"
            ) from None
        if self._role == "input" and feeds and all(map(_is_blank, feeds.values())):
            self._blank[entry.name] = None
        return feeds

    def _named(self, arrays: Arrays) -> dict[str, Any]:
        role, names, named = self._role, [value.name for value in self._listed], {}
        for key, value in arrays.items():
            # numpy.savez calls an array arr_0 if it is given no name.
            if key is None or (key == "arr_0" and key not in self._declared):
                if len(names) != 1:
                    raise _Misfit(
                        f"an array without a name cannot fill {len(names)} {role}s, so use "
                        "numpy.savez(path, name=array, ...)"
                    )
                key = 0
            if isinstance(key, int) and key >= len(names):
                raise _Misfit(f"the model has no {role} number {key}")
            name = names[key] if isinstance(key, int) else key
            if name in named:
                raise _Misfit(f"{name!r} is given twice")
            named[name] = value
        unknown = [name for name in named if name not in self._declared]
        missing = [name for name in names if name not in named and name not in self._optional]
        # Beside a missing array, an unknown one is most likely that one, misspelt.
        if missing and (role == "input" or unknown or not named):
            raise _Misfit(
                f"the model has no {role} named {unknown[0]!r}"
                if unknown
                else f"{missing[0]!r} is missing"
            )
        self._ignored |= dict.fromkeys(unknown)
        return {name: value for name, value in named.items() if name not in unknown}

    def _fitted(self, name: str, value: Any, entry: Entry) -> Any:
        declared = self._declared[name]
        if not declared.type.HasField("tensor_type"):
            if entry.is_file or not isinstance(value, list):
                raise _Misfit(f"{name!r} is not a tensor {self._role}, which an array cannot fill")
            return value
        try:
            array = np.asarray(value)
        except InputError:
            raise
        except (ValueError, TypeError, RuntimeError):
            raise _Misfit(f"{name!r} is not an array of one shape") from None
        wanted = dtype_of(declared)
        if self._role == "output" and wanted in FORMATS and array.dtype.kind in "fiu":
            wanted = array.dtype.newbyteorder("=") if array.dtype.kind == "f" else DOUBLE.dtype
        array = _typed(name, array, wanted)
        if (dimensions := dimensions_of(declared)) is not None:
            pairs = zip(dimensions, array.shape, strict=False)
            if len(dimensions) != array.ndim or any(type(d) is int and d != n for d, n in pairs):
                raise _Misfit(f"{name!r} has shape {list(array.shape)}")
        return array


def paired(
    graph: Graph, inputs: Inputs | None, expected: Inputs | None
) -> tuple[Samples | None, Samples | None]:
    """The samples, and the outputs that are expected for each."""
    if inputs is None and expected is not None:
        if required(graph):
            raise InputError("--expected needs the --inputs from which those outputs came")
        inputs = {}
    samples = None if inputs is None else Samples(inputs, graph)
    wanted = None if expected is None else Samples(expected, graph, "output")
    if samples and wanted and len(samples) != len(wanted):
        raise InputError(
            f"--inputs gives {len(samples)} and --expected {len(wanted)}; give one set of outputs "
            "for each sample, in the same order"
        )
    return samples, wanted


def interface_changes(old: Graph, new: Graph) -> Iterator[str]:
    """A dynamic size may have another name, and a tool may have inferred an output's."""
    sides = {
        "inputs": (required(old), required(new)),
        "outputs": ([*old.model.graph.output], [*new.model.graph.output]),
    }

    def form(value: onnx.ValueInfoProto, kind: str) -> object:
        tensor = value.type.tensor_type
        sizes = kind == "inputs" and [dimension.dim_value for dimension in tensor.shape.dim]
        return value.name, value.type.WhichOneof("value"), tensor.elem_type, sizes

    for kind, (before, after) in sides.items():
        if [form(each, kind) for each in before] != [form(each, kind) for each in after]:
            were, are = ([f"{v.name}: {describe(v)}" for v in side] for side in (before, after))
            lost, gained = [v for v in were if v not in are], [v for v in are if v not in were]
            change = f"from {', '.join(lost) or 'none'} to {', '.join(gained) or 'none'}"
            yield f"the {kind} changed {change if lost or gained else 'their order'}"


def _is_blank(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object and not value.any()


class _Misfit(Exception):
    """A sample does not suit the model."""


def _typed(name: str, array: Array, wanted: np.dtype[Any]) -> Array:
    """The array in the model's type, if that changes it by no more than rounding."""
    if array.dtype == wanted:
        return array
    # An .npz file can hold neither bfloat16 nor Python strings.
    if wanted == BRAIN_FLOAT.dtype and array.dtype == np.dtype("V2"):
        return array.view(wanted)
    if wanted.kind == "O" and array.dtype.kind in "US":
        return array.astype(str).astype(object)
    if not all(dtype.kind in "biuf" or dtype in FORMATS for dtype in (array.dtype, wanted)):
        raise _Misfit(f"{name!r} is {array.dtype}")
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
        changed = np.isfinite(array) & ~np.isfinite(cast) if wanted in FORMATS else cast != array
    if changed.any():
        raise _Misfit(
            f"{name!r} is {array.dtype} and holds {array[changed][0]}, which {wanted} cannot"
        )
    return cast


def dtype_of(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
    except KeyError:
        return np.dtype(np.float32)


def dimensions_of(value: onnx.ValueInfoProto) -> list[int | str] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param
        for d in value.type.tensor_type.shape.dim
    ]
