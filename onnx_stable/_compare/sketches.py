"""A few elements of every tensor of a run: enough to recognise it, at next to no memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnx_stable._compare.error import errors
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.formats import is_floating
from onnx_stable._graph.values import Array, Value
from onnx_stable._run.interpreter import Feeds, Observer, RunError
from onnx_stable._run.run import Run
from onnx_stable._truth.exact_run import ExactRun
from onnx_stable._truth.referee import Referee
from onnx_stable._truth.true_values import TrueValues

_ELEMENTS = 256


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    elements: Array


class Sketches(Observer, dict[Value, Sketch]):
    """Of the main graph's floating values, and of the quantised ones as what they stand for."""

    @classmethod
    def of(cls, run: Run, feeds: Feeds) -> Sketches:
        if isinstance(run, ExactRun):
            return cls.of_truth(TrueValues(Referee(run.graph), feeds))
        found = cls()
        with suppress(RunError):  # then it has those before the node that was refused
            run.stepper.run(feeds, found)
        return found

    @classmethod
    def of_truth(cls, truth: TrueValues) -> Sketches:
        truth.show(found := cls())
        return found

    def saw(self, value: Value, result: Any) -> None:
        is_main = value.scope is not None and value.scope.parent is None
        if not (is_main and value.tensor is None and isinstance(result, np.ndarray)):
            return
        if is_floating(result) or grid_of(value):
            elements = dequantised(value, result.flat[_places(result.size)])
            self[value] = Sketch(result.shape, elements.astype(np.float64))

    def errors(
        self, others: Sketches, pairs: Iterable[tuple[Value, Value]], limit: float
    ) -> dict[str, float]:
        """By the spread of the whole tensor."""
        found = {}
        for ours, theirs in pairs:
            got, want = self[ours].elements, others[theirs].elements
            finite = want[np.isfinite(want)]
            spread = (np.ptp(finite) or None) if finite.size else None
            found[ours.name] = float(errors(got, want, limit, spread).max(initial=0))
        return found


@functools.lru_cache(256)
def _places(size: int) -> Array:
    return (
        np.arange(size)
        if size <= _ELEMENTS
        else np.random.default_rng(0).integers(size, size=_ELEMENTS)
    )


def grid_of(value: Value) -> tuple[float, float] | None:
    """The scale and the zero point with which a quantised value is read."""
    for node in value.graph.users.get(value, ()):
        if value in node.reads and ("QLinear" in node.op or node.op.endswith("DequantizeLinear")):
            scale, zero = [*map(uniform, node.reads[node.reads.index(value) + 1 :]), None, None][:2]
            return None if not scale or zero is None else (scale, zero)
    return None


def dequantised(value: Value, array: Any) -> Any:
    grid = isinstance(array, np.ndarray) and not is_floating(array) and grid_of(value)
    return (array.astype(np.float64) - grid[1]) * grid[0] if grid else array
