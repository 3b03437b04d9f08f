"""Operators for which the referee has no formula, from onnx.reference and onnxruntime.

Neither is the truth. One is trusted in float64 where the other bears it out, or cannot run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnx_stable._graph.dtypes import FLOAT64
from onnx_stable._graph.formats import is_floating, retyped
from onnx_stable._graph.operators import traits
from onnx_stable._graph.values import Node
from onnx_stable._records import some_of
from onnx_stable._run.child import Crashed, OverLimit
from onnx_stable._run.interpreter import RunError
from onnx_stable._run.stepper import Kernel, Stepper

_GROSS = 1e-2  # of a result's peak: more than any rounding


class Library:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._kernels: dict[Node, Kernel] = {}
        self.borrowed: set[Node] = set()  # onnxruntime's float32 is all that there is for these

    @property
    def notes(self) -> list[str]:
        names = some_of(sorted(node.label for node in self.borrowed))
        return [f"the referee took onnxruntime's word for these nodes: {names}"] if names else []

    def as_run(self, step: Node, arguments: list[Any]) -> Sequence[Any]:
        """By onnxruntime, in float32 unless the model has float64 there."""
        pairs = zip(step.reads, arguments, strict=True)
        typed = [x if value.dtype == FLOAT64 else retyped(x, np.float32) for value, x in pairs]
        return self._stepper.apply(step, typed)

    def apply(self, step: Node, arguments: list[Any]) -> Sequence[Any]:
        if step not in self._kernels:
            self._kernels[step] = self._chosen(step, arguments)
        return self._kernels[step](arguments)

    def bears_out(self, step: Node, arguments: list[Any], results: Sequence[Any]) -> bool:
        try:
            return all(map(_agree, self.as_run(step, arguments), results))
        except (Crashed, OverLimit):
            raise
        except RunError:
            return True

    def _chosen(self, step: Node, arguments: list[Any]) -> Kernel:
        kernel: Kernel = lambda given: self.as_run(step, given)  # noqa: E731
        makers: list[Callable[..., Kernel]] = [self._stepper.reference_kernel]
        if traits(step.op).is_exact or traits(step.op).moves:  # it is the faster, and as exact
            makers.insert(0, self._stepper.session_kernel)
        found = []
        for make in makers:
            with suppress(RunError):
                found.append((made := make(step, arguments), made(arguments)))
        if found and self.bears_out(step, arguments, found[-1][1]):
            return found[0][0]
        self.borrowed.add(step)
        return kernel


def _agree(a: Any, b: Any) -> bool:
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return True
    if a.shape != b.shape or not (is_floating(a) and is_floating(b)):
        # Rounding the inputs may flip a decision here and there.
        return a.shape == b.shape and int(np.count_nonzero(a != b)) <= a.size // 2
    a, b = a.astype(float), b.astype(float)
    both = np.isfinite(a) & np.isfinite(b)
    peak = np.abs(b).max(initial=1e-30, where=both)
    return bool(np.abs(a - b).max(initial=0, where=both) <= _GROSS * peak)
