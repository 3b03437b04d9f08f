"""Walks a program, control flow included. What a value is, and an operator does, is left open."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from onnx_stable._verify.program import Array, Block, Program, Step

# The path to a subgraph: for each node around it, that node's key and the attribute's name.
Scope = tuple[tuple[str, str], ...]
Values = MutableMapping[str, Any]

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})


class RunError(Exception):
    """A node or a model could not be evaluated."""


class Endless(RunError):
    """A Loop may never end, which in a whole session nothing could interrupt."""


class Interpreter(ABC):
    most_iterations = 20_000

    def __init__(self, program: Program) -> None:
        self.program = program

    @abstractmethod
    def constant(self, block: Block, name: str) -> Any: ...

    @abstractmethod
    def apply(self, step: Step, arguments: list[Any], scope: Scope) -> Sequence[Any]: ...

    def stack(self, items: list[Any], axis: int) -> Any:
        return np.stack(items, axis)

    def unstack(self, value: Any, axis: int) -> list[Any]:
        return [np.asarray(item) for item in np.moveaxis(value, axis, 0)]

    def bound(self, scope: Scope, name: str, value: Any) -> None:
        """Called for each input and each computed value."""
        return

    def passed_over(self, body: Block, feeds: dict[str, Any], outer: Values, scope: Scope) -> None:
        """Called for the branch not taken, and for a loop that does not turn."""
        return

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self.run_block(self.program.block, feeds, {}, ())

    def run_block(
        self, block: Block, feeds: Mapping[str, Any], outer: Values, scope: Scope
    ) -> list[Any]:
        local = _Locals(self, block, feeds)
        values: Values = ChainMap(local, outer) if block.captures else local
        for name in block.inputs:
            self.bound(scope, name, local[name])
        for step, spent in zip(block.steps, block.last_reads, strict=True):
            arguments = [values[name] if name else None for name in step.inputs]
            if step.op in CONTROL_FLOW:
                results = self.control(step, arguments, values, scope)
            else:
                results = self.apply(step, arguments, scope)
            for name, result in zip(step.outputs, results, strict=False):
                if name:
                    local[name] = result
                    self.bound(scope, name, result)
            for name in spent:
                local.pop(name, None)
        return [values[name] for name in block.outputs]

    def control(
        self, step: Step, arguments: list[Any], values: Values, scope: Scope
    ) -> Sequence[Any]:
        if step.op == "If":
            order = ("then_branch", "else_branch")
            taken, other = order if arguments[0].item() else order[::-1]
            results = self.run_block(step.bodies[taken], {}, values, (*scope, (step.key, taken)))
            self.passed_over(step.bodies[other], {}, values, (*scope, (step.key, other)))
            return results
        walk = self._loop if step.op == "Loop" else self._scan
        return walk(step, arguments, values, (*scope, (step.key, "body")))

    def _loop(self, step: Step, arguments: list[Any], values: Values, scope: Scope) -> list[Any]:
        body = step.bodies["body"]
        trips, condition, *state = arguments + [None] * (2 - len(arguments))
        going = np.array(True) if condition is None else condition
        rows: list[list[Any]] = [[] for _ in step.outputs[len(state) :]]

        def feeds(turn: int) -> dict[str, Any]:
            return dict(zip(body.inputs, (np.array(turn, np.int64), going, *state), strict=True))

        turn = 0
        while going.item() and (trips is None or turn < trips.item()):
            if turn == self.most_iterations:
                raise Endless(f"the Loop {step.label} runs more than {turn} times")
            going, *results = self.run_block(body, feeds(turn), values, scope)
            state = results[: len(state)]
            for row, item in zip(rows, results[len(state) :], strict=False):
                row.append(item)
            turn += 1
        if not turn:
            self.passed_over(body, feeds(0), values, scope)
        return [*state, *(self._gathered(row, 0) for row in rows)]

    def _scan(self, step: Step, arguments: list[Any], values: Values, scope: Scope) -> list[Any]:
        if self.program.opset < 9:
            raise RunError("Scan before opset 9 is not supported")
        body, carried = step.bodies["body"], len(arguments) - step.attributes["num_scan_inputs"]

        def setting(name: str, at: int) -> int:
            return int(step.attributes[name][at]) if name in step.attributes else 0

        def directed(items: list[Any], name: str, at: int) -> list[Any]:
            return items[::-1] if setting(name, at) else items

        state = arguments[:carried]
        columns = [
            directed(
                self.unstack(value, setting("scan_input_axes", at)), "scan_input_directions", at
            )
            for at, value in enumerate(arguments[carried:])
        ]
        rows: list[list[Any]] = [[] for _ in step.outputs[carried:]]
        for items in zip(*columns, strict=True):
            feeds = dict(zip(body.inputs, (*state, *items), strict=True))
            results = self.run_block(body, feeds, values, scope)
            state = results[:carried]
            for row, item in zip(rows, results[carried:], strict=False):
                row.append(item)
        return state + [
            self._gathered(
                directed(row, "scan_output_directions", at), setting("scan_output_axes", at)
            )
            for at, row in enumerate(rows)
        ]

    def _gathered(self, items: list[Any], axis: int) -> Any:
        nothing: Array = np.zeros(0, np.float32)
        return self.stack(items, axis) if items else nothing


class _Locals(dict[str, Any]):
    """A block's values. Each constant is loaded when first read, so weights come and go."""

    def __init__(self, interpreter: Interpreter, block: Block, feeds: Mapping[str, Any]) -> None:
        super().__init__(feeds)
        self._interpreter, self._block = interpreter, block

    def __missing__(self, name: str) -> Any:
        if name not in self._block.constants:
            raise KeyError(name)
        self[name] = self._interpreter.constant(self._block, name)
        return self[name]
