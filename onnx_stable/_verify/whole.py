"""Runs both whole models as a user would, and compares their outputs."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnx_stable import _files
from onnx_stable._files.text import BINARY
from onnx_stable._verify import inputs
from onnx_stable._verify.formats import FLOAT32, FORMATS, Format
from onnx_stable._verify.program import Array, Block, Program
from onnx_stable._verify.results import OutputComparison
from onnx_stable._verify.runtime import Runtime, is_random, seed_randomness


def run_whole(source: _files.Source, runtime: Runtime, feeds: Mapping[str, Any]) -> list[Any]:
    with _loadable(_seeded(source)) as model:
        return runtime.session(model, threads=0).run(feeds)


def _seeded(source: _files.Source) -> _files.Source:
    if not any(map(is_random, _nodes(source.model))):
        return source
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    for node in _nodes(model):
        seed_randomness(node, Program(model).opset if is_random(node) else 0)
    return source.edited(model)


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    waiting = [*model.graph.node, *(node for f in model.functions for node in f.node)]
    while waiting:
        node = waiting.pop()
        yield node
        waiting += (inner for attribute in node.attribute for inner in attribute.g.node)


@contextmanager
def _loadable(source: _files.Source) -> Iterator[onnx.ModelProto | Path]:
    """Weights that are on disk stay there: protobuf cannot hold more than 2 GiB."""
    if source.path is None or not (source.embedded or (source.data and source.data.files)):
        yield source.model
    elif not source.is_edited and source.path.is_file() and source.form == BINARY:
        yield source.path
    else:
        with tempfile.TemporaryDirectory(prefix="onnx-stable-") as folder:
            _files.save(source, Path(folder, "model.onnx"))
            yield Path(folder, "model.onnx")


def interface_changes(old: Program, new: Program) -> list[str]:
    found = []
    for kind, before, after in (
        ("inputs", inputs.required(old), inputs.required(new)),
        ("outputs", old.model.graph.output, new.model.graph.output),
    ):
        were, are = ([f"{v.name}: {inputs.describe(v)}" for v in side] for side in (before, after))
        if were != are and not _compatible(before, after, strict=kind == "inputs"):
            lost, gained = [v for v in were if v not in are], [v for v in are if v not in were]
            change = f"from {', '.join(lost) or 'none'} to {', '.join(gained) or 'none'}"
            found.append(f"the {kind} changed {change if lost or gained else 'their order'}")
    return found


def _compatible(
    before: Sequence[onnx.ValueInfoProto], after: Sequence[onnx.ValueInfoProto], strict: bool
) -> bool:
    """A dynamic size may have another name. Unless strict, a tool may also have inferred it."""

    def form(value: onnx.ValueInfoProto) -> object:
        tensor = value.type.tensor_type
        sizes = [dimension.dim_value for dimension in tensor.shape.dim]
        return value.name, value.type.WhichOneof("value"), tensor.elem_type, strict and sizes

    return list(map(form, before)) == list(map(form, after))


def coarsest_format(block: Block, feeds: Mapping[str, Any]) -> Format:
    """The least accurate type that the model is seen to compute in."""
    codes = {step.attributes["to"] for step in block.all_steps() if step.op == "Cast"}
    codes |= {tensor.data_type for tensor in block.graph.initializer}
    dtypes = {onnx.helper.tensor_dtype_to_np_dtype(code) for code in codes}
    dtypes |= {value.dtype for value in feeds.values() if isinstance(value, np.ndarray)}
    forms = (FORMATS[dtype] for dtype in dtypes if dtype in FORMATS)
    return max(forms, key=lambda form: form.tolerance, default=FLOAT32)


def numbers(value: Any) -> Array:
    """All the numbers in an output, which may be a sequence or a map."""
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return np.concatenate([np.zeros(0), *map(numbers, parts)])
    array = np.asarray(value)
    return np.zeros(0) if array.dtype.kind in "OUS" else array.astype(np.float64).ravel()


def compare(name: str, before: Any, after: Any) -> OutputComparison:
    old, new = numbers(before), numbers(after)
    difference = math.inf
    if old.shape == new.shape:
        both = np.isfinite(old) & np.isfinite(new)
        difference = float(np.abs(old[both] - new[both]).max(initial=0))
    counts = (int(np.count_nonzero(~np.isfinite(side))) for side in (old, new))
    return OutputComparison(name, old.size, next(counts), next(counts), difference)


def differ(before: Any, after: Any) -> bool:
    """Whether two values differ by more than their type's rounding."""
    old, new = numbers(before), numbers(after)
    form = FORMATS.get(getattr(before, "dtype", FLOAT32.dtype))
    limit = form.tolerance if form else 0
    return old.shape != new.shape or not np.allclose(old, new, limit, 0, equal_nan=True)


def strays(before: Any, after: Any, form: Format) -> float:
    """The share of elements that differ by far more than rounding."""
    old, new = numbers(before), numbers(after)
    if old.shape != new.shape:
        return 1.0
    finite = np.abs(old[np.isfinite(old)])
    typical = float(np.median(finite)) if finite.size else 0.0
    loose = math.sqrt(form.tolerance)
    close = np.isclose(new, old, loose, loose * max(typical, loose), equal_nan=True)
    return float(np.mean(~close)) if close.size else 0.0


def output_failure(name: str, before: Any, after: Any, form: Format, mended: bool) -> str | None:
    """`mended`: a site gave other values on these inputs, so outputs are expected to differ."""
    old, new = numbers(before), numbers(after)
    if np.shape(old) != np.shape(new) or getattr(before, "shape", 0) != getattr(after, "shape", 0):
        return None if mended else f"the output {name} changed its shape"
    if broken := np.count_nonzero(np.isfinite(old) & ~np.isfinite(new)):
        return f"{broken:,} values of the output {name} were finite and no longer are"
    # Rounding may flip a label or a near tie, so a few strays prove nothing.
    is_floating = not isinstance(before, np.ndarray) or before.dtype in FORMATS
    if is_floating and not mended and (share := strays(before, after, form)) > 0.1:
        return f"{share:.0%} of the output {name} differs, and no site's values explain it"
    return None
