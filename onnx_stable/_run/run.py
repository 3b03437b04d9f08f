"""A model on a runtime."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np

from onnx_stable._files import Source
from onnx_stable._graph.constants import is_fixed
from onnx_stable._graph.dtypes import BFLOAT16, HALVES
from onnx_stable._graph.formats import as_stored
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.protos import all_nodes, is_random
from onnx_stable._graph.region import Region
from onnx_stable._graph.values import Value
from onnx_stable._run.interpreter import Feeds, Schedule, Values
from onnx_stable._run.opening import open_graph
from onnx_stable._run.runtime import LoadError, Runtime, Session
from onnx_stable._run.stepper import Stepper


class Run(ExitStack):
    """It runs whole, or if it is `stepped` one node at a time.

    By default a half-precision model is stepped on the CPU, so that it is stored as a GPU does.
    """

    def __init__(
        self,
        source: Source,
        runtime: Runtime,
        graph: Graph | None = None,
        *,
        stepped: bool | None = None,
    ) -> None:
        super().__init__()
        self.source, self.runtime, self.graph = source, runtime, graph or open_graph(source)
        self.stepper = Stepper(self.graph, Runtime(runtime.name, False, runtime.library))
        if stepped is None:
            is_half = not self.graph.dtypes.isdisjoint(HALVES)
            stepped = (is_half and runtime.name == "cpu") or BFLOAT16 in self.graph.dtypes
        self.is_stepped = stepped

    def __str__(self) -> str:
        return str(self.runtime)

    def stepwise(self, stepped: bool = True) -> Run:
        """The same model and runtime, run in the other way."""
        other = self.enter_context(Run(self.source, self.runtime, self.graph, stepped=stepped))
        other.stepper = self.stepper
        return other

    @cached_property
    def _loaded(self) -> Session | LoadError:
        try:
            return self.enter_context(self.runtime.open(self.source))
        except LoadError as refusal:
            return refusal

    @cached_property
    def _draws(self) -> bool:
        return any(map(is_random, all_nodes(self.graph.model.graph.node)))

    @property
    def refusal(self) -> LoadError | None:
        """Why the runtime does not load the model as a whole."""
        return self._loaded if isinstance(self._loaded, LoadError) else None

    def release(self) -> None:
        """Free the session, so that the weights are not in memory twice."""
        vars(self).pop("_loaded", None)
        self.close()

    def outputs(self, feeds: Feeds) -> list[Any]:
        if self.is_stepped:
            return self.stepper.run(feeds)
        if isinstance(self._loaded, LoadError):
            raise self._loaded
        try:
            return self._loaded.run(feeds)
        finally:
            if self._draws:  # a new session draws the same numbers again
                self.release()

    def evaluate(self, region: Region, given: Values, wanted: Sequence[Value]) -> list[Any]:
        """Run a part of the model, on these values of its inputs."""
        given = {value: as_stored(value, each) for value, each in given.items()}
        if self.is_stepped:
            return self.stepper.follow(Schedule(region.nodes, wanted), given)

        def is_constant(value: Value) -> bool:
            return is_fixed(value) and isinstance(given[value], np.ndarray)

        part = region.model(given, wanted, fixed=is_constant, sized=True)
        with self.runtime.open(self.source.edited(part)) as session:
            return session.run({v.name: each for v, each in given.items() if not is_constant(v)})
