"""Walks a graph, control flow included. What a value is, and an operator does, is left open."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_stable._graph.constants import contents
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import CONTROL_FLOW
from onnx_stable._graph.values import Array, Node, Scope, Tensor, Value

Values = dict[Value, Any]
Feeds = Mapping[str, Any]


class RunError(Exception):
    """A node or a model could not be evaluated."""


class Endless(RunError):
    """A Loop may never end, which in a whole session nothing could interrupt."""


class Schedule:
    """Nodes of one graph in the order in which they run, and what each is the last to need."""

    def __init__(self, steps: Sequence[Node], wanted: Sequence[Value]) -> None:
        self.steps, self.wanted = steps, wanted
        self.spent: list[list[Value]] = [[] for _ in steps]
        scopes = {value.scope for step in steps for value in step.outputs}
        last = {v: at for at, step in enumerate(steps) for v in (*step.outputs, *step.operands)}
        for value in last.keys() - wanted:
            if value.scope in scopes:
                self.spent[last[value]].append(value)


class Observer:
    """Is told what happens in a run."""

    def saw(self, value: Value, result: Any) -> None:
        """For each input, each constant as it is loaded, and each computed value."""

    def ran(self, step: Node, arguments: list[Any], results: Sequence[Any]) -> None:
        """For each node but for control flow, whose bodies' nodes are told."""


class Interpreter(ABC):
    most_iterations = 20_000

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._observers: Sequence[Observer] = ()
        self._schedules: dict[Scope, Schedule] = {}

    @abstractmethod
    def apply(self, step: Node, arguments: list[Any]) -> Sequence[Any]: ...

    def constant(self, value: Value, tensor: Tensor) -> Any:
        return contents(value.graph, tensor)

    def stack(self, items: list[Any], axis: int) -> Any:
        return np.stack(items, axis)

    def unstack(self, value: Any, axis: int) -> list[Any]:
        return [np.asarray(item) for item in np.moveaxis(value, axis, 0)]

    def passed_over(self, body: Scope, given: Sequence[Any], values: Values) -> None:
        """Called for the branch not taken, and for a loop that does not turn."""
        return

    def run(self, feeds: Feeds, *observers: Observer) -> list[Any]:
        return self.follow(self._schedule(self.graph.main), self.fed(feeds), *observers)

    def fed(self, feeds: Feeds) -> Values:
        values = self.graph.main.values
        return {values[name]: result for name, result in feeds.items() if name in values}

    def follow(self, schedule: Schedule, given: Values, *observers: Observer) -> list[Any]:
        """Run any nodes, from these values."""
        self._observers, values = observers, dict[Value, Any]()
        for value, result in given.items():
            self._bind(value, result, values)
        return self._follow(schedule, values)

    def run_scope(self, scope: Scope, given: Sequence[Any], values: Values) -> list[Any]:
        for value, result in zip(scope.inputs, given, strict=False):
            if result is not None:
                self._bind(value, result, values)
        return self._follow(self._schedule(scope), values)

    def _follow(self, schedule: Schedule, values: Values) -> list[Any]:
        for step, spent in zip(schedule.steps, schedule.spent, strict=True):
            arguments = [self._read(value, values) for value in step.reads]
            if step.op in CONTROL_FLOW:
                results = self._control(step, arguments, values)
            else:
                results = self.apply(step, arguments)
                for observer in self._observers:
                    observer.ran(step, arguments, results)
            for value, result in zip(step.outputs, results, strict=False):
                if value.name:
                    self._bind(value, result, values)
            for value in spent:
                values.pop(value, None)
        return [self._read(value, values) for value in schedule.wanted]

    def _bind(self, value: Value, result: Any, values: Values) -> None:
        values[value] = result
        for observer in self._observers:
            observer.saw(value, result)

    def _read(self, value: Value, values: Values) -> Any:
        """Each constant is loaded when first read, so weights come and go."""
        if value not in values:
            tensor = value.tensor or self.graph.defaults.get(value)
            if tensor is None:
                return None
            self._bind(value, self.constant(value, tensor), values)
        return values[value]

    def _schedule(self, scope: Scope) -> Schedule:
        if scope not in self._schedules:
            self._schedules[scope] = Schedule(scope.steps, scope.outputs)
        return self._schedules[scope]

    def _control(self, step: Node, arguments: list[Any], values: Values) -> Sequence[Any]:
        if step.op == "If":
            order = step.bodies["then_branch"], step.bodies["else_branch"]
            taken, other = order if arguments[0].item() else order[::-1]
            results = self.run_scope(taken, (), values)
            self.passed_over(other, (), values)
            return results
        return (self._loop if step.op == "Loop" else self._scan)(step, arguments, values)

    def _loop(self, step: Node, arguments: list[Any], values: Values) -> list[Any]:
        body = step.bodies["body"]
        trips, condition, *state = arguments + [None] * (2 - len(arguments))
        going = np.array(True) if condition is None else condition
        rows: list[list[Any]] = [[] for _ in step.outputs[len(state) :]]

        def feeds(turn: int) -> list[Any]:
            return [np.array(turn, np.int64), going, *state]

        turn = 0
        while going.item() and (trips is None or turn < trips.item()):
            if turn == self.most_iterations:
                raise Endless(f"the Loop {step.label} runs more than {turn} times")
            going, *results = self.run_scope(body, feeds(turn), values)
            state = results[: len(state)]
            for row, item in zip(rows, results[len(state) :], strict=False):
                row.append(item)
            turn += 1
        if not turn:
            self.passed_over(body, feeds(0), values)
        return [*state, *(self._gathered(row, 0) for row in rows)]

    def _scan(self, step: Node, arguments: list[Any], values: Values) -> list[Any]:
        if self.graph.opset < 9:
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
            results = self.run_scope(body, (*state, *items), values)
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
