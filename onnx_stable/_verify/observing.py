"""Runs a whole model node by node, to see what its sites are given and what they return."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_stable._verify.difference import Address
from onnx_stable._verify.formats import is_float
from onnx_stable._verify.interpreter import Endless, RunError, Scope, Values
from onnx_stable._verify.program import Array, Block, Program, Step
from onnx_stable._verify.runtime import LoadError, Runtime, Stepper

_MOST_BYTES = 1 << 30
_GUESSED_SIZE = 3


class Observer(Stepper):
    """Keeps the first value of each wanted address.

    It also enters the branches that the inputs pass over, and goes on past a node that will not
    run by making up outputs of the inferred type. What it sees after either is not `genuine`.
    """

    def __init__(self, program: Program, runtime: Runtime, wanted: Collection[Address]) -> None:
        super().__init__(program, runtime)
        self._wanted = wanted
        self.seen: dict[Address, Any] = {}
        self.genuine: set[Address] = set()
        self.error: RunError | None = None
        self.outputs: list[Any] | None = None
        self._exploring = False
        self._bytes = 0

    @property
    def blames_inputs(self) -> bool:
        """Whether a node that loads failed to run, which other inputs might cure."""
        return self.error is not None and not isinstance(self.error, LoadError | Endless)

    def observe(self, feeds: Mapping[str, Any]) -> None:
        try:
            outputs = self.run(feeds)
        except RunError as error:
            self.error = error if isinstance(error, Endless) else self.error or error
        else:
            self.outputs = None if self.error else outputs

    def bound(self, scope: Scope, name: str, value: Any) -> None:
        address = scope, name
        genuine = not (self._exploring or self.error)
        if address not in self._wanted or address in self.genuine:
            return
        if is_float(value):
            self._bytes += value.nbytes
            if self._bytes > _MOST_BYTES:  # keep the shape alone
                value, genuine = np.broadcast_to(np.ones((), value.dtype), value.shape), False
        if genuine or address not in self.seen:
            self.seen[address] = value
        if genuine:
            self.genuine.add(address)

    def passed_over(self, body: Block, feeds: dict[str, Any], outer: Values, scope: Scope) -> None:
        if any(s[: len(scope)] == scope and (s, n) not in self.seen for s, n in self._wanted):
            was_exploring, self._exploring = self._exploring, True
            with suppress(RunError):
                self.run_block(body, feeds, outer, scope)
            self._exploring = was_exploring

    def apply(self, step: Step, arguments: list[Any], scope: Scope) -> Sequence[Any]:
        try:
            return super().apply(step, arguments, scope)
        except RunError as error:
            if not self._exploring:
                self.error = self.error or error
            if not all(name in self._types for name in step.outputs if name):
                raise
            return [name and _made_up(self._types[name]) for name in step.outputs]

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto.Tensor]:
        model = self.program.model
        with suppress(onnx.shape_inference.InferenceError, ValueError):
            model = onnx.shape_inference.infer_shapes(model)
        return {
            value.name: value.type.tensor_type
            for block in Block(model.graph).blocks()
            for value in (*block.graph.value_info, *block.graph.output)
            if value.type.tensor_type.elem_type
        }


def _made_up(declared: onnx.TypeProto.Tensor) -> Array:
    shape = [max(d.dim_value, 0) or _GUESSED_SIZE for d in declared.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
    return np.zeros(shape if declared.HasField("shape") else [_GUESSED_SIZE] * 2, dtype)
