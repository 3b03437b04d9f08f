"""Holds the float32 results on the samples, and measures a converted model against them."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_stable._compare.error import Error, Spread, errors, summed_up, tensor_of
from onnx_stable._compare.tracing import Tracer, is_finite
from onnx_stable._errors import InputError
from onnx_stable._graph.constants import is_fixed
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.formats import Format, is_floating, retyped
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import traits
from onnx_stable._graph.values import Array, Tensor, Value
from onnx_stable._graph.walks import downstream
from onnx_stable._progress import stage
from onnx_stable._repair.half.caches import Cache
from onnx_stable._run.inputs import dtype_of
from onnx_stable._run.interpreter import Feeds, RunError
from onnx_stable._run.ranges import Survey
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime
from onnx_stable._run.stepper import Stepper
from onnx_stable._truth.true_values import shaken_weight

_STEPS = 3  # of a decoder whose cache is filled in
_TIE_PROBES, _TIE_ROUNDINGS = 8, 8
_JUMP = 10  # times the limit


class _Shaken(Stepper):
    """With each weight matrix off by a few roundings."""

    size, seed = 0.0, 0

    def constant(self, value: Value, tensor: Tensor) -> Any:
        array = super().constant(value, tensor)
        is_matrix = is_floating(array) and array.ndim > 1
        return (
            shaken_weight(array, self.size, self.seed).astype(array.dtype) if is_matrix else array
        )


class Baseline:
    """Inputs and results wait in `folder`, so that memory does not grow with their number."""

    def __init__(
        self, graph: Graph, runtime: Runtime, form: Format, limit: float, folder: Path
    ) -> None:
        self.stepper, self.survey = Stepper(graph, runtime), Survey()
        self._form, self._limit, self._folder = form, limit, folder
        self.names: list[str] = []
        self._spreads = list(map(Spread, graph.main.outputs))
        self._ties: dict[int, list[Any]] = {}
        heavy = (v for node in graph.steps() if traits(node.op).is_heavy for v in node.outputs)
        decisions = (value for value in downstream(heavy) if _decides(value))
        decided = set(downstream(decisions))
        self._can_tie = [value in decided for value in graph.main.outputs]

    def measure(self, samples: Iterable[tuple[str, Feeds]], count: int, cache: Cache) -> None:
        """Run the float32 model, whose results are the truth from now on."""
        advance = stage("measuring ranges", count)
        for name, given in samples:
            feeds = {key: retyped(x, np.float32) if _is_half(x) else x for key, x in given.items()}
            is_filled = not cache.presents.keys() <= feeds.keys()
            feeds = {**cache.filled(feeds)}
            results = self._record(name, feeds)
            for step in range(2, _STEPS + 1) if is_filled else ():
                feeds = {**cache.next_step(feeds, results)}
                results = self._record(f"{name}, step {step}", feeds)
            advance(1)

    def _record(self, name: str, feeds: Feeds) -> list[Any]:
        try:
            results = self.stepper.run(feeds, self.survey)
        except RunError as error:
            raise InputError(f"the model does not run on {name}: {error}") from None
        if not all(map(is_finite, results)):
            origin = Tracer(self.stepper).first(feeds)
            place = origin and f"the {origin.step.message.op_type} node {origin.step.label!r}"
            if place or any(np.isnan(tensor_of([each])).any() for each in results):
                raise InputError(
                    f"on {name} the model is not finite even in float32, starting at "
                    f"{place or 'its inputs'}; leave that sample out, or see `onnx-stable check "
                    "--inputs`"
                )
        for spread, result in zip(self._spreads, results, strict=True):
            spread.add(tensor_of(result))
        with (self._folder / f"{len(self.names)}.sample").open("wb") as file:
            pickle.dump((feeds, results), file, pickle.HIGHEST_PROTOCOL)
        self.names.append(name)
        return results

    def sample(self, at: int) -> tuple[Feeds, list[Any]]:
        with (self._folder / f"{at}.sample").open("rb") as file:  # written above, and private
            feeds, results = pickle.load(file)
        return feeds, results

    def errors(self, run: Run, chosen: Sequence[int], label: str) -> Iterator[Error]:
        """For each sample, that of the worst output. It raises if the model does not load."""
        types = {each.name: dtype_of(each) for each in run.graph.model.graph.input}
        advance = stage(label, len(chosen))
        for at in chosen:
            feeds, wanted = self.sample(at)
            typed = {name: retyped(x, types[name]) for name, x in feeds.items()}
            try:
                results = run.outputs(typed)
            except RunError as error:  # rounding changed a size or an index
                if not run.is_stepped and run.refusal:
                    raise
                yield Error(math.inf, str(error))
            else:
                yield self._error(at, results, wanted)
            advance(1)

    def _error(self, sample: int, results: list[Any], wanted: list[Any]) -> Error:
        found = [Error()]
        for at, value in enumerate(self.stepper.graph.main.outputs):
            got, want = tensor_of(results[at]), tensor_of(wanted[at])
            each = self._elements(at, got, want)
            if self._can_tie[at] and each.max(initial=0) > self._limit:
                places, shapes = self._ties_in(sample)[at]
                if got.shape != want.shape and got.shape in shapes:
                    continue
                each = (
                    np.where(places & np.isfinite(got), 0, each)
                    if got.shape == want.shape
                    else each
                )
            found.append(summed_up(value.name, got, want, each, self._limit))
        return max(found, key=lambda error: error.size)

    def _elements(self, at: int, got: Array, want: Array) -> Array:
        return errors(got, want, self._limit, self._spreads[at].of(want))

    def _ties_in(self, sample: int) -> list[Any]:
        """For each output: where rounding the weights flips a decision, and the shapes it gives."""
        if sample not in self._ties:
            feeds, wanted = self.sample(sample)
            shaken = _Shaken(self.stepper.graph, self.stepper.runtime)
            ties = self._ties[sample] = [[np.False_, set()] for _ in wanted]
            for probe in range(_TIE_PROBES):
                shaken.seed = probe // 2
                shaken.size = _TIE_ROUNDINGS * self._form.roundoff * (-1) ** probe
                for at, result in enumerate(shaken.run(feeds)):
                    got, want = tensor_of(result), tensor_of(wanted[at])
                    ties[at][1].add(got.shape)
                    if got.shape == want.shape and self._can_tie[at]:
                        ties[at][0] = ties[at][0] | (
                            self._elements(at, got, want) > _JUMP * self._limit
                        )
        return self._ties[sample]


def _decides(value: Value) -> bool:
    is_guard = value.op in ("IsInf", "IsNaN")
    is_truncated = value.op == "Cast" and not is_float(value)
    return (
        (traits(value.op).decides or is_truncated)
        and not is_guard
        and is_float(value.inputs[0])
        and not is_fixed(value)
    )


def _is_half(x: Any) -> bool:
    return any(map(_is_half, x)) if isinstance(x, list) else is_floating(x) and x.itemsize == 2
