"""Runs a graph one node at a time, with every intermediate stored in its declared type.

A whole session on the CPU keeps float16 chains in float32, and hides what a GPU would show.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_stable._graph import protos
from onnx_stable._graph.dtypes import BFLOAT16, FLOAT32, UNKNOWN
from onnx_stable._graph.formats import BRAIN_FLOAT, is_floating
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import CASTING
from onnx_stable._graph.region import declare, model_like
from onnx_stable._graph.values import Node, Tensor, Value
from onnx_stable._run.interpreter import Feeds, Interpreter, Observer, RunError, Schedule, Values
from onnx_stable._run.runtime import LoadError, Runtime, brief, seed_randomness

Kernel = Callable[[list[Any]], Sequence[Any]]

# No runtime has these: tf2onnx leaves them behind. They mean what they mean in TensorFlow.
TENSORFLOW: dict[str, Callable[..., Any]] = {
    "Log1p": np.log1p,
    "Expm1": np.expm1,
    "Erfc": np.vectorize(math.erfc, [float]),
    "ReciprocalGrad": lambda y, dy: -dy * y * y,
    "RsqrtGrad": lambda y, dy: -0.5 * dy * y * y * y,
    "SqrtGrad": lambda y, dy: 0.5 * dy / y,
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "SoftplusGrad": lambda dy, x: dy / (1 + np.exp(-x)),
}
_BETWEEN_TRIMS = 1 << 26  # bytes
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Stepper(Interpreter):
    def __init__(self, graph: Graph, runtime: Runtime, *, is_lenient: bool = False) -> None:
        """onnx.reference stands in for a missing kernel or, if `is_lenient`, for any refusal."""
        super().__init__(graph)
        self.runtime, self._is_lenient = runtime, is_lenient
        self._kernels: dict[Hashable, Kernel] = {}
        self._drawing: dict[Hashable, Kernel] = {}
        self._signatures: dict[Node, Hashable] = {}
        self._allocated = 0

    def run_each(self, batch: Sequence[Feeds]) -> list[list[Any]]:
        """Feeds of like types and shapes, which share each trip to the child process."""
        steps = self.graph.main.steps
        if self._is_sized or any(step.bodies or protos.is_random(step.message) for step in steps):
            return list(map(self.run, batch))
        together = {name: [feeds[name] for feeds in batch] for name in batch[0]}
        return _transposed(_Lockstep(self, len(batch)).run(together))

    def follow(self, schedule: Schedule, given: Values, *observers: Observer) -> list[Any]:
        self.rewind()
        return super().follow(schedule, given, *observers)

    def rewind(self) -> None:
        """Draw the same random numbers again."""
        self._drawing.clear()

    def apply(self, step: Node, arguments: list[Any]) -> Sequence[Any]:
        return self.apply_each(step, [arguments])[0]

    def apply_each(self, step: Node, batch: list[list[Any]]) -> Sequence[Sequence[Any]]:
        if step.op == "Identity":
            return batch
        arguments = batch[0]
        if step not in self._signatures:
            used = tuple(map(bool, step.message.output))
            self._signatures[step] = step.op, protos.spelling(step.message), used, opset_of(step)
        kernels, key = self._kernels, (self._signatures[step], *map(self._type_of, arguments))
        if protos.is_random(step.message):
            kernels, key = self._drawing, (step,)
        elif any(map(_is_packed, arguments)):  # they are part of its model
            kernels = {}
        try:
            if key not in kernels:
                kernels[key] = self._kernel(step, arguments)
            kernel = kernels[key]
            results = kernel.each(batch) if isinstance(kernel, _OneNode) else [*map(kernel, batch)]
        except RunError as error:
            raise type(error)(f"{step.message.op_type} node {step.label}: {error}") from None
        self._trim(arguments)
        return results

    def _type_of(self, value: Any) -> Any:
        if isinstance(value, list):
            return ("sequence", *(getattr(item, "dtype", None) for item in value[:1]))
        if not isinstance(value, np.ndarray):
            return type(value)
        return (
            value.dtype,
            self._is_sized and value.shape,
            self._is_setting(value) and (*value.flat,),
        )

    def _is_setting(self, value: Any) -> bool:
        """Axes and sizes, which other runtimes take only as constants."""
        return self._is_sized and getattr(value, "dtype", None) == np.int64 and value.size <= 8

    @property
    def _is_sized(self) -> bool:
        """Only onnxruntime takes inputs of any rank."""
        return self.runtime.name not in ("cpu", "cuda", "webgpu")

    def _trim(self, arguments: list[Any]) -> None:
        """glibc keeps a freed tensor's pages while a small allocation lives beyond them."""
        self._allocated += sum(getattr(each, "nbytes", 0) for each in arguments)
        if _TRIM and self._allocated > _BETWEEN_TRIMS:
            self._allocated = 0
            _TRIM(0)

    def _kernel(self, step: Node, arguments: list[Any]) -> Kernel:
        if formula := TENSORFLOW.get(step.op):
            return _guarded(lambda given: [np.asarray(formula(*given)).astype(given[0].dtype)])
        made = [value.dtype for value in step.outputs]
        if BFLOAT16 in made or any(map(_is_bfloat16, arguments)):
            return self._bfloat16_kernel(step, arguments)
        if not all(each == UNKNOWN or _is_native(each) for each in made):
            return self.reference_kernel(step, arguments)
        try:
            return self.session_kernel(step, arguments)
        except LoadError as error:
            if not self._is_lenient and "NOT_IMPLEMENTED" not in str(error):
                raise
        return self.reference_kernel(step, arguments)

    def session_kernel(self, step: Node, arguments: list[Any]) -> Kernel:
        def embeds(each: Any) -> bool:
            return _is_packed(each) or (self._is_setting(each) and each is not arguments[0])

        model = self._single(step, arguments, embeds)
        return _OneNode(step, model, self.runtime.session(model).run_each)

    def reference_kernel(self, step: Node, arguments: list[Any]) -> Kernel:
        """The operator as the onnx package computes it, in NumPy and in any type."""
        from onnx.reference import ReferenceEvaluator

        model = self._single(step, arguments)
        evaluator = functools.cache(lambda: ReferenceEvaluator(model))
        return _guarded(
            _OneNode(step, model, lambda batch: [evaluator().run(None, x) for x in batch])
        )

    def _bfloat16_kernel(self, step: Node, arguments: list[Any]) -> Kernel:
        """onnxruntime's Python interface has no bfloat16 arrays, and its CPU few such kernels."""
        if step.op in CASTING or step.op == "ConstantOfShape":
            return self.reference_kernel(step, arguments)
        wide = Node(step.op, (), onnx.NodeProto())
        wide.message.CopyFrom(step.message)
        for attribute in wide.message.attribute:
            if attribute.name in ("element_type", "dtype") and attribute.i == BFLOAT16:
                attribute.i = FLOAT32
        inner = self._kernel(wide, list(map(_widened, arguments)))

        def run(given: list[Any]) -> list[Any]:
            results = zip(step.outputs, inner(list(map(_widened, given))), strict=True)
            return [
                each.astype(BRAIN_FLOAT.dtype) if is_floating(each) and v.dtype != FLOAT32 else each
                for v, each in results
            ]

        return _guarded(run)

    def _single(
        self, step: Node, arguments: list[Any], embeds: Callable[[Any], bool] = lambda each: False
    ) -> onnx.ModelProto:
        """Its values have neutral names, so that like nodes share a session."""
        proto = step.message
        node = onnx.NodeProto(op_type=proto.op_type, domain=proto.domain, attribute=proto.attribute)
        node.input.extend("" if v is None else f"in{at}" for at, v in enumerate(arguments))
        node.output.extend(name and f"out{at}" for at, name in enumerate(proto.output))
        seed_randomness(node, self.graph.opset)
        graph = onnx.GraphProto(name="step", node=[node])
        for name, value in zip(node.input, arguments, strict=True):
            if embeds(value):
                graph.initializer.append(numpy_helper.from_array(value, name))
            elif name:
                graph.input.append(declare(name, value, sized=self._is_sized))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        whole = step.outputs[0].graph if step.outputs else self.graph
        return model_like(whole if isinstance(whole, Graph) else self.graph, graph)


def opset_of(step: Node) -> int:
    """A function's body may be written for another opset than the model."""
    return step.outputs[0].graph.opset if step.outputs else 0


class _Lockstep(Interpreter):
    """Each value is a list, with an item for each run."""

    def __init__(self, stepper: Stepper, count: int) -> None:
        super().__init__(stepper.graph)
        self._stepper, self._count = stepper, count

    def constant(self, value: Value, tensor: Tensor) -> Any:
        return [self._stepper.constant(value, tensor)] * self._count

    def apply(self, step: Node, arguments: list[Any]) -> Sequence[Any]:
        batch = [[each and each[at] for each in arguments] for at in range(self._count)]
        return _transposed(self._stepper.apply_each(step, batch))


def _transposed(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    return [*map(list, zip(*rows, strict=True))]


class _OneNode:
    """A kernel that runs a model of one node."""

    def __init__(self, step: Node, model: onnx.ModelProto, run_each: Callable[..., Any]) -> None:
        self._used, self._run_each = [*map(bool, step.message.output)], run_each
        self._fed = {each.name: int(each.name.removeprefix("in")) for each in model.graph.input}

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        return self.each([arguments])[0]

    def each(self, batch: list[list[Any]]) -> list[Sequence[Any]]:
        feeds = [{name: given[at] for name, at in self._fed.items()} for given in batch]
        results = map(iter, self._run_each(feeds))
        return [[next(made) if wanted else None for wanted in self._used] for made in results]


def _guarded(kernel: Kernel) -> Kernel:
    """Make a kernel written in NumPy behave as a session does."""

    def run(arguments: list[Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                return [np.asarray(r) if np.isscalar(r) else r for r in kernel(arguments)]
        except RunError:
            raise
        except Exception as error:  # onnx.reference raises errors of many classes
            raise RunError(brief(error)) from None

    return run


def _is_native(dtype: int) -> bool:
    return helper.tensor_dtype_to_np_dtype(dtype).isbuiltin == 1


def _is_packed(value: Any) -> bool:
    """A session cannot be fed int4, float8 and their kin."""
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2 and not is_floating(value)


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == BRAIN_FLOAT.dtype


def _widened(value: Any) -> Any:
    return value.astype(np.float32) if _is_bfloat16(value) else value
