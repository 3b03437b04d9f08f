"""The referee, in the place of a runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_stable._files import Source
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.formats import as_stored, retyped
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.region import Region
from onnx_stable._graph.values import Node, Value
from onnx_stable._records import EXACT
from onnx_stable._run.interpreter import Feeds, Schedule, Values
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime
from onnx_stable._truth.referee import PRECISIONS, Referee, Way
from onnx_stable._truth.true_values import TrueValues


class ExactRun(Run):
    """If it `rounds`, it is a perfect runtime: each result is the true one, in its own type."""

    def __init__(self, source: Source, graph: Graph, *, rounds: bool = False) -> None:
        super().__init__(source, Runtime(), graph, stepped=True)
        self._referee, self._rounds = Referee(graph), rounds

    def __str__(self) -> str:
        return EXACT

    def outputs(self, feeds: Feeds) -> list[Any]:
        return TrueValues(self._referee, feeds).values

    def evaluate(self, region: Region, given: Values, wanted: Sequence[Value]) -> list[Any]:
        given = {value: self._held(value, each) for value, each in given.items()}
        way = Way(disturb=self._result if self._rounds else None)
        truths = self._referee.evaluate(Schedule(region.nodes, wanted), given, way, PRECISIONS[0])
        return [each.values for each in truths]

    def _result(self, step: Node, arguments: list[Any], result: Any) -> Any:
        value = step.outputs[0]
        return (
            self._held(value, result) if value.graph is self.graph and is_float(value) else result
        )

    def _held(self, value: Value, array: Any) -> Any:
        return retyped(as_stored(value, array) if self._rounds else array, np.float64)
