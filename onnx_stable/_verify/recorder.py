"""Runs a whole model node by node, to see what its sites are given and what they return."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_stable._graph.formats import is_floating
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.protos import all_graphs
from onnx_stable._graph.values import Address, Array, Node, Scope, Value
from onnx_stable._run.interpreter import Endless, Observer, RunError, Values
from onnx_stable._run.runtime import LoadError, Runtime
from onnx_stable._run.stepper import Stepper

_MOST_BYTES = 1 << 30
_GUESSED_SIZE = 3


class Recorder(Stepper, Observer):
    """Keeps the first value of each wanted address.

    It also enters the branches that the inputs pass over, and goes on past a node that will not
    run by making up outputs of the inferred type. What it sees after either is not `genuine`.
    """

    def __init__(self, graph: Graph, runtime: Runtime, wanted: Collection[Address]) -> None:
        super().__init__(graph, runtime)
        self._wanted = wanted
        self.seen: dict[Address, Any] = {}
        self.genuine: set[Address] = set()
        self.error: RunError | None = None
        self._exploring = False
        self._bytes = 0

    @property
    def blames_inputs(self) -> bool:
        """Whether a node that loads failed to run, which other inputs might cure."""
        return self.error is not None and not isinstance(self.error, LoadError | Endless)

    def observe(self, feeds: Mapping[str, Any]) -> None:
        try:
            self.run(feeds, self)
        except RunError as error:
            self.error = error if isinstance(error, Endless) else self.error or error

    def saw(self, value: Value, result: Any) -> None:
        address = value.address
        genuine = not (self._exploring or self.error)
        if address not in self._wanted or address in self.genuine:
            return
        if is_floating(result):
            self._bytes += result.nbytes
            if self._bytes > _MOST_BYTES:  # keep the shape alone
                result, genuine = np.broadcast_to(np.ones((), result.dtype), result.shape), False
        if genuine or address not in self.seen:
            self.seen[address] = result
        if genuine:
            self.genuine.add(address)

    def passed_over(self, body: Scope, given: Sequence[Any], values: Values) -> None:
        path = body.path
        if any(s[: len(path)] == path and (s, n) not in self.seen for s, n in self._wanted):
            was_exploring, self._exploring = self._exploring, True
            with suppress(RunError):
                self.run_scope(body, given, values)
            self._exploring = was_exploring

    def apply(self, step: Node, arguments: list[Any]) -> Sequence[Any]:
        try:
            return super().apply(step, arguments)
        except RunError as error:
            if not self._exploring:
                self.error = self.error or error
            if not all(name in self._types for name in step.message.output if name):
                raise
            return [name and _made_up(self._types[name]) for name in step.message.output]

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto.Tensor]:
        model = self.graph.model
        with suppress(onnx.shape_inference.InferenceError, ValueError):
            model = onnx.shape_inference.infer_shapes(model)
        return {
            value.name: value.type.tensor_type
            for graph in all_graphs(model.graph)
            for value in (*graph.value_info, *graph.output)
            if value.type.tensor_type.elem_type
        }


def _made_up(declared: onnx.TypeProto.Tensor) -> Array:
    shape = [max(d.dim_value, 0) or _GUESSED_SIZE for d in declared.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
    return np.zeros(shape if declared.HasField("shape") else [_GUESSED_SIZE] * 2, dtype)
