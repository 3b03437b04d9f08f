"""Makes up inputs for a model: sizes for its open axes, and values that are valid for their use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_stable._errors import InputError
from onnx_stable._graph.dtypes import FLOATS
from onnx_stable._graph.formats import FORMATS
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import CASTING, SELECTING
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Array, Value
from onnx_stable._graph.walks import downstream
from onnx_stable._run.bounds import Bounds, clipped
from onnx_stable._run.child import OverLimit
from onnx_stable._run.inputs import dimensions_of, dtype_of, required
from onnx_stable._run.interpreter import Feeds, RunError

Shapes = dict[str, tuple[int, ...]]

GENERATED = (
    "no samples were given, so inputs were generated; real ones may fare worse, so pass --inputs"
)
_INDEXING = ("Gather", "GatherElements")
_LABELLED = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
_FARTHEST = 64  # values between an integer input and its use
_SAMPLES = 3
_MOST_ELEMENTS = 2**31
_MOST_GUESSED = 1 << 20  # elements in an input whose open axes are guessed to be long


@dataclass(frozen=True)
class Sizes:
    """A guess at the axes that a model leaves open."""

    batch: int  # the first axis
    others: tuple[int, ...]  # the rest take these in turn

    def shapes(self, graph: Graph) -> Shapes:
        named: dict[str, int] = {}
        found = {}
        for value in required(graph):
            dimensions = dimensions_of(element_of(value))
            defaults = itertools.chain([self.batch], itertools.cycle(self.others))
            pairs = zip(["", ""] if dimensions is None else dimensions, defaults, strict=False)
            shape = tuple(d if isinstance(d, int) else _size(d, n, named) for d, n in pairs)
            if math.prod(shape) > _MOST_ELEMENTS:
                raise InputError(f"the input {value.name!r} is too large to generate: {[*shape]}")
            found[value.name] = shape
        return found


_USUAL = Sizes(2, (32,))
# The most telling first. The long ones suit images, frames of audio and seconds of it.
_GUESSES = (
    Sizes(2, (5, 6, 7)),
    Sizes(3, (3,)),
    Sizes(1, (4,)),
    Sizes(1, (64,)),
    Sizes(1, (224,)),
    Sizes(1, (48, 320)),
    Sizes(1, (512,)),
    Sizes(1, (16000,)),
    Sizes(2, (2,)),
    Sizes(1, (1,)),
)


def guesses(graph: Graph) -> Iterator[Sizes]:
    """Each gives other shapes."""
    seen: list[Shapes] = []
    for sizes in _GUESSES:
        try:
            shapes = sizes.shapes(graph)
        except InputError:
            if not seen:
                raise
            continue
        largest = max(map(math.prod, shapes.values()), default=0)
        if shapes not in seen and (not seen or max(sizes.others) < 64 or largest <= _MOST_GUESSED):
            seen.append(shapes)
            yield sizes


def generated(graph: Graph, bounds: Bounds | None = None) -> Iterator[dict[str, Any]]:
    """Guesses at valid inputs of ordinary values."""
    has_integers = any(dtype_of(element_of(value)).kind in "iu" for value in required(graph))
    for greatest in (1, 0) if has_integers else (1,):
        for sizes in guesses(graph):
            yield ordinary(graph, sizes.shapes(graph), bounds or {}, greatest)


def ordinary(
    graph: Graph, shapes: Shapes, bounds: Bounds, greatest: int | None = 1, seed: int = 0
) -> dict[str, Any]:
    """Integers go up to `greatest`; for None, as far as what they index allows."""
    random = np.random.default_rng(seed)
    feeds = {}
    for value in required(graph):
        name, dtype = value.name, dtype_of(element_of(value))
        top = (indexed_size(graph.main.values[name]) or 2) - 1 if greatest is None else greatest
        array = _filled(name, dtype, shapes[name], top, random)
        array = clipped(array, *bounds[name]) if name in bounds else array
        feeds[name] = [array] if value.type.HasField("sequence_type") else array
    return feeds


def samples_for(
    graph: Graph, run: Callable[[Feeds], object], without: Container[str] = ()
) -> dict[str, Feeds]:
    """A few inputs, by name, at the first of some shapes on which `run` does not fail."""
    refusal = None
    for sizes in (_USUAL, *guesses(graph)):
        for greatest in (None, 1, 0):
            found: dict[str, Feeds] = {
                f"generated input {seed + 1}": {
                    name: x
                    for name, x in ordinary(graph, sizes.shapes(graph), {}, greatest, seed).items()
                    if name not in without
                }
                for seed in range(_SAMPLES if required(graph) else 1)
            }
            try:
                run(next(iter(found.values())))
            except OverLimit as error:
                raise InputError(f"the model does not run on generated inputs: {error}") from None
            except RunError as error:
                refusal = refusal or error
            else:
                return found
    raise InputError(f"the model runs on none of the generated inputs ({refusal}); pass --inputs")


def indexed_size(value: Value) -> int | None:
    """The shortest axis that the value indexes; 2 for one of unknown length."""

    def is_passed_on(each: Value) -> bool:
        return each.op in SELECTING | CASTING and each.inputs[0].dtype not in FLOATS

    sizes = []
    for each in downstream([value], is_passed_on, _FARTHEST):
        for reader in each.readers:
            if reader.op in (*_INDEXING, *_LABELLED) and reader.inputs[1] is each:
                shape = shape_of(reader.inputs[0])
                axis = 1 if reader.op in _LABELLED else reader.attributes.get("axis", 0)
                size = shape[axis % len(shape)] if isinstance(shape, tuple) and shape else None
                sizes.append(size if isinstance(size, int) else 2)
    return min(sizes, default=None)


def dynamic_batch(graph: Graph, feeds: Mapping[str, Any]) -> int | None:
    for value in required(graph):
        if (dimensions := dimensions_of(value)) and isinstance(dimensions[0], str):
            return len(feeds[value.name])
    return None


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def element_of(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    for wrapper in (value.type.sequence_type, value.type.optional_type):
        if wrapper.HasField("elem_type"):
            return helper.make_value_info(value.name, wrapper.elem_type)
    return value


def _size(name: str, default: int, named: dict[str, int]) -> int:
    """Exporters write some sizes as sums, such as `past_length + 1`."""
    if name in ("", "?"):
        return default
    terms = [term.strip() for term in name.split("+")]
    return sum(
        int(t) if t.isdecimal() and len(t) < 4 else named.setdefault(t, default) for t in terms
    )


def _filled(
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    greatest: int,
    random: np.random.Generator,
) -> Array:
    if dtype.kind == "O":
        return np.full(shape, "a", object)
    if is_mask(name) or (not shape and dtype not in FORMATS):
        return np.ones(shape, dtype)
    if dtype in FORMATS:
        return np.asarray(random.standard_normal(shape) if shape else 0.5).astype(dtype)
    return np.asarray(random.integers(0, greatest + 1, shape)).astype(dtype)
