"""Operators that only move exact numbers about."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import helper

from onnx_stable._graph.values import Array, Node
from onnx_stable._run.interpreter import RunError
from onnx_stable._run.stepper import Stepper
from onnx_stable._truth import reals
from onnx_stable._truth.tensors import MOST_ELEMENTS, MOST_VALUES, Exact, TooLarge, pooled


class Routes:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._last_routes: dict[Node, tuple[list[Any], list[Array | None]]] = {}

    def move(self, step: Node, arguments: list[Any], exact: list[Exact]) -> list[Any]:
        """onnxruntime moves the elements' numbers in place of their values."""
        if step.op == "Dropout":
            return [arguments[0], np.ones(arguments[0].shape, bool)]
        reduction = step.attributes.get("reduction", "none")
        if reduction != "none":
            return [self._scatter_reduced(step, arguments, reduction)]
        if step.op == "Pad" and step.attributes.get("value"):
            raise RunError("the referee has no Pad by a value other than 0 before opset 11")
        pool, places = pooled(exact)
        if step.op == "Where":
            return [pool.moved(np.where(arguments[0], *places))]
        flat = np.concatenate([[0], *(part.ravel() for part in places)])
        routes = self._routes(step, arguments)
        return [None if route is None else pool.moved(flat[route]) for route in routes]

    def _routes(self, step: Node, arguments: list[Any]) -> list[Array | None]:
        """Where each result comes from, counting the elements from 1. A padding zero stays 0."""
        key = [v.shape if isinstance(v, Exact) else _identity(v) for v in arguments]
        if step not in self._last_routes or self._last_routes[step][0] != key:
            given, count = list(arguments), 1
            for at, value in enumerate(arguments):
                if isinstance(value, Exact):
                    numbers = np.arange(count, count + value.places.size, dtype=np.float32)
                    given[at], count = numbers.reshape(value.shape), count + numbers.size
            if count > MOST_ELEMENTS:
                raise TooLarge
            results = self._stepper.apply(step, given)
            routes = [None if each is None else each.astype(np.int64) for each in results]
            self._last_routes[step] = key, routes
        return self._last_routes[step][1]

    def _scatter_reduced(self, step: Node, arguments: list[Any], reduction: str) -> Exact:
        """The matching Gather tells which element each update is aimed at."""
        data, indices, updates = arguments
        if data.places.size + updates.places.size > MOST_VALUES:
            raise TooLarge
        axis = {"axis": step.attributes["axis"]} if "axis" in step.attributes else {}
        gather = helper.make_node(step.op.replace("Scatter", "Gather"), ["a", "b"], ["c"], **axis)
        numbers = np.arange(data.places.size).reshape(data.shape)
        (targets,) = self._stepper.apply(Node(gather.op_type, (), gather), [numbers, indices])
        joins = {"add": reals.add, "mul": reals.multiply, "max": reals.maximum}
        join = (joins | {"min": reals.minimum, "mean": reals.add})[reduction]
        table = [data.table[place] for place in data.places.flat]
        for target, place in zip(targets.flat, updates.places.flat, strict=True):
            table[target] = join(table[target], updates.table[place])
        counts = np.bincount(targets.ravel(), minlength=len(table)).reshape(data.shape) + 1
        result = Exact(table, numbers, data.form)
        return result / Exact.of(counts, data.form) if reduction == "mean" else result


def _identity(array: Array | None) -> object:
    return None if array is None else (array.shape, array.tobytes())
