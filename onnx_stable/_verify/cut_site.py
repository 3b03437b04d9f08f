"""A cut site at one set of shapes, ready to be run and judged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_stable._compare.error import errors
from onnx_stable._graph.formats import BRAIN_FLOAT, FORMATS
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import DOMAIN, POINTWISE
from onnx_stable._graph.values import Array
from onnx_stable._run.bounds import Bounds
from onnx_stable._run.interpreter import RunError
from onnx_stable._run.runtime import LoadError, Runtime, Session, library_for
from onnx_stable._run.stepper import Stepper
from onnx_stable._truth.probes import Probes
from onnx_stable._truth.referee import Truth
from onnx_stable._truth.tensors import MOST_ELEMENTS
from onnx_stable._verify.recorder import Recorder
from onnx_stable._verify.trials import Trials

SMALL = 96  # elements; a site no larger is driven at its own shapes
_LARGE, _MOST_ROWS = 1 << 18, 64

Runner = Session | Stepper
# The results before and after, for each way of running the site.
Runs = dict[str, tuple[Array, Array]]


class RewrittenFails(RunError):
    """The new side cannot run where the original can."""


@dataclass(frozen=True, eq=False)
class CutSite:
    old: onnx.ModelProto
    new: onnx.ModelProto
    samples: Mapping[str, Array]  # a value for each input
    driven: tuple[str, ...]  # the floating inputs that may hold anything
    provider: str
    bounds: Bounds  # of those driven inputs that may not hold just anything
    inherited: Mapping[str, str]  # values of `old` that the edit reads too, with their own names

    @cached_property
    def graphs(self) -> tuple[Graph, Graph]:
        return Graph(self.old), Graph(self.new)

    @cached_property
    def probes(self) -> Probes:
        return Probes(self.graphs[0])

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        constants = (*self.old.graph.initializer, *self.new.graph.initializer)
        return [v.shape for v in self.samples.values()] + [tuple(t.dims) for t in constants]

    @property
    def size(self) -> int:
        return max(map(math.prod, self.shapes), default=1)

    @cached_property
    def is_elementwise(self) -> bool:
        return all(step.op in POINTWISE or step.op == "CastLike" for step in self.graphs[0].steps())

    def trials(self) -> Trials:
        return Trials(self.samples, self.driven, self.bounds)

    @cached_property
    def _half_types(self) -> set[np.dtype[np.generic]]:
        dtypes = {sample.dtype for sample in self.samples.values()}
        for graph in self.graphs:
            casts = (s.attributes["to"] for s in graph.steps() if s.op == "Cast")
            dtypes |= set(map(onnx.helper.tensor_dtype_to_np_dtype, casts))
        return {dtype for dtype in dtypes if dtype in FORMATS and FORMATS[dtype].is_half}

    @cached_property
    def _needed_library(self) -> Path | None:
        """By an original whose custom ops have lost their functions."""
        old = self.graphs[0]
        is_bare = any(s.message.domain == DOMAIN and s.op not in old.functions for s in old.steps())
        return library_for(old) if is_bare else None

    @cached_property
    def original_loads(self) -> bool:
        try:
            Runtime(self.provider, library=self._needed_library).session(self.old)
        except RunError:
            return False
        return True

    @cached_property
    def _runners(self) -> dict[str, tuple[Runner, Runner]]:
        """Each way in which a user may come to run the site."""
        # Who expands the fused operators has left their kernels, which sum in float64, behind.
        library = library_for(self.graphs[1], self.provider)
        variants = {"": None}
        libraries = {"custom kernels": library, "embedded functions": None} if library else variants
        runners: dict[str, tuple[Runner, Runner]] = {}
        for name, path in libraries.items():
            plain = Runtime(self.provider, library=path)
            for_old = replace(plain, library=path or self._needed_library)
            if self._half_types:
                old, new = map(Stepper, self.graphs, (for_old, plain))
                runners[_joined(name, "half-precision intermediates stored")] = old, new
            if BRAIN_FLOAT.dtype in self._half_types:
                continue  # which a session can be neither given nor asked for
            for optimize in (True,) if self._half_types else (False, True):
                runtime = replace(plain, optimize=optimize)
                try:
                    session = runtime.session(self.new)
                except RunError as error:
                    self._require_runnable_original(for_old)
                    raise RewrittenFails(str(error)) from None
                runners[_joined(name, "graph optimizations on" if optimize else "")] = (
                    replace(for_old, optimize=optimize).session(self.old)
                    if self.original_loads
                    else Stepper(self.graphs[0], for_old),
                    session,
                )
        return runners

    def _require_runnable_original(self, runtime: Runtime) -> None:
        """The new form is not to blame for an opset, say, that this onnxruntime lacks."""
        try:
            Stepper(self.graphs[0], runtime).run(self.trials().plain().feeds)
        except LoadError as error:
            raise RunError(f"onnxruntime cannot load the original: {error}") from None

    def run(self, feeds: Mapping[str, Array]) -> Runs:
        return self.run_each([feeds])[0]

    def run_each(self, batch: Sequence[Mapping[str, Array]]) -> list[Runs]:
        results: list[Runs] = [{} for _ in batch]
        for name, (old, new) in self._runners.items():
            befores = old.run_each(batch)
            try:
                afters = new.run_each(batch)
            except RunError as error:
                raise RewrittenFails(str(error)) from None
            for runs, (before,), (after,) in zip(results, befores, afters, strict=True):
                if not isinstance(before, np.ndarray) or before.dtype == object:
                    raise RunError("its output is not a tensor of numbers")
                runs[name] = before, np.asarray(after)
        return results

    def already_wrong(self, feeds: Mapping[str, Array], truth: Truth) -> dict[str, Array]:
        """Where the inherited values are wrong before the edit has read them."""
        if not self.inherited:
            return {}
        self._watcher.seen.clear()
        self._watcher.genuine.clear()
        self._watcher.observe(feeds)
        computed = {name: value for (_, name), value in self._watcher.seen.items()}
        found = self.probes.already_wrong(feeds, truth, computed)
        return {self.inherited[name]: where for name, where in found.items() if where.any()}

    @cached_property
    def _watcher(self) -> Recorder:
        runtime = Runtime(self.provider, library=library_for(self.graphs[0], self.provider))
        return Recorder(self.graphs[0], runtime, {((), name) for name in self.inherited})

    def reduced(self) -> CutSite | None:
        """The same site at shapes that suit thousands of trials, if it holds at other shapes."""
        if self.is_elementwise and (stretched := self._stretched()) and stretched._agrees():
            return stretched
        sizes = {size for shape in self.shapes for size in shape}
        unsuitable = sorted(s for s in sizes if s == 0 or (s > 4 and self.size > SMALL))
        if not unsuitable:
            return None
        # Distinct sizes stay distinct, so that a wrong axis still shows.
        spare = (size for size in range(3, 1000) if size not in sizes.difference(unsuitable))
        wish = {
            size: min(small, size or small) for size, small in zip(unsuitable, spare, strict=False)
        }
        if whole := self._first_agreeing(wish):
            return whole
        best, granted = None, dict[int, int]()
        for size in reversed(unsuitable):
            if site := self._first_agreeing(granted | {size: wish[size]}):
                best, granted = site, granted | {size: wish[size]}
        return best

    def with_fewer_rows(self) -> CutSite:
        """A large site with its long axes, along which rounding builds up, and less of the rest."""
        sizes = sorted({size for shape in self.shapes for size in shape})
        if not _LARGE < self.size <= MOST_ELEMENTS or not self._agrees():
            return self
        spare = (size for size in range(2, 1000) if size not in sizes)
        wish = {size: min(size, next(spare)) for size in sizes[:-1] if 4 < size <= _MOST_ROWS}
        return (wish and self._first_agreeing(wish)) or self

    def emptied(self, size: int) -> dict[str, Array]:
        """The samples, with no elements along the axes of this size."""
        return {name: _resized(value, {size: 0}) for name, value in self.samples.items()}

    def _stretched(self) -> CutSite | None:
        samples = {
            name: np.resize(sample, (1,) * (sample.ndim - 1) + (64,))
            if name in self.driven or sample.dtype == np.bool_
            else sample
            for name, sample in self.samples.items()
        }
        site = replace(self, samples=samples)
        lengthened = sum(name in self.driven or v.dtype == np.bool_ for name, v in samples.items())
        return site if sum(math.prod(s) != 1 for s in site.shapes) == lengthened else None

    def _first_agreeing(self, sizes: Mapping[int, int]) -> CutSite | None:
        return next((site for site in self._resizings(sizes) if site._agrees()), None)

    def _resizings(self, sizes: Mapping[int, int]) -> Iterator[CutSite]:
        """An integer may be a size, an index or neither, so each reading is tried."""
        for limit in (None, min(sizes.values())):
            old, new = deepcopy(self.old), deepcopy(self.new)
            for tensor in (*_constants(old), *_constants(new)):
                array = _renumbered(_resized(numpy_helper.to_array(tensor), sizes), sizes, limit)
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
            samples = {
                name: _renumbered(_resized(sample, sizes), sizes, limit)
                for name, sample in self.samples.items()
            }
            yield replace(self, old=old, new=new, samples=samples)

    def _agrees(self) -> bool:
        """A constant such as log(n) may tie the new form to its own shapes."""
        try:
            before, after = next(iter(self.run(self.trials().plain().feeds).values()))
        except RunError:
            return False
        limit = 0.02 if self._half_types else 1e-4
        if before.shape != after.shape or not before.size:
            return False
        return bool(errors(after, before, limit, slack=limit).max() <= limit)


def _constants(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    tensors = (value.tensor for value in Graph(model).values.values())
    return (tensor for tensor in tensors if isinstance(tensor, onnx.TensorProto))


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _resized(array: Array, sizes: Mapping[int, int]) -> Array:
    shape = tuple(sizes.get(size, size) for size in array.shape)
    if not array.size:
        return np.zeros(shape, array.dtype)
    return np.array(array[tuple(slice(size) for size in shape)])


def _renumbered(array: Array, sizes: Mapping[int, int], limit: int | None) -> Array:
    if array.dtype not in (np.int32, np.int64):
        return array
    result = array.copy()
    if limit:
        result = np.where((array >= limit) & (array < max(sizes)), array % limit, array)
    for size, small in sizes.items():
        if size and array.size <= 8:
            result = np.where(array == size, small, result)
    return np.asarray(result, array.dtype)
