"""Running models in onnxruntime: whole, or one node at a time."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_stable import _native
from onnx_stable._errors import InputError
from onnx_stable._verify.formats import BFLOAT16, is_float
from onnx_stable._verify.interpreter import Interpreter, RunError, Scope
from onnx_stable._verify.program import OWN_DOMAIN, Array, Block, Program, Step

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}

Kernel = Callable[[list[Any]], Sequence[Any]]

# No runtime has these: tf2onnx leaves them behind. They mean what they mean in TensorFlow.
_TENSORFLOW: dict[str, Callable[..., Any]] = {
    "Log1p": np.log1p,
    "Expm1": np.expm1,
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "SoftplusGrad": lambda dy, x: dy / (1 + np.exp(-x)),
}


class LoadError(RunError):
    """onnxruntime refuses the model, whatever the inputs."""


@dataclass(frozen=True)
class Runtime:
    """One way to run a model."""

    provider: str = "cpu"
    optimize: bool = False
    library: Path | None = None

    def require(self) -> None:
        """Raise InputError unless this provider is installed and starts."""
        if self.provider not in PROVIDERS:
            raise InputError(f"unknown provider {self.provider!r}: choose cpu or cuda")
        if PROVIDERS[self.provider] not in _native.import_onnxruntime().get_available_providers():
            raise InputError(
                "this onnxruntime has no CUDA provider: install onnxruntime-gpu in its place"
            )
        if self.provider != "cpu":
            graph = helper.make_graph(
                [helper.make_node("Neg", ["x"], ["y"])],
                "probe",
                [declare("x", np.zeros(1, np.float32))],
                [onnx.ValueInfoProto(name="y")],
            )
            opsets = [helper.make_opsetid("", 13)]
            try:
                self.session(helper.make_model(graph, opset_imports=opsets, ir_version=8))
            except RunError as error:
                raise InputError(f"cannot use the GPU: {error}") from None

    def session(self, model: onnx.ModelProto | Path, *, threads: int = 1) -> Session:
        ort = _native.import_onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        options.enable_cpu_mem_arena = False  # hundreds of small sessions may be alive at once
        if not self.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        wanted = PROVIDERS[self.provider]
        # TensorFloat-32 products keep ten bits, which would drown what is being measured.
        providers = [(wanted, {"use_tf32": "0"} if self.provider == "cuda" else {})]
        try:
            if self.library:
                options.register_custom_ops_library(str(self.library))
            source = str(model) if isinstance(model, Path) else model.SerializeToString()
            session = ort.InferenceSession(source, options, providers, enable_fallback=0)
        except Exception as error:  # onnxruntime's exceptions share no narrower base class
            raise LoadError(_brief(error)) from None
        if wanted not in session.get_providers():
            raise RunError(f"{wanted} did not start")
        return Session(session)


class Session:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._options = _native.import_onnxruntime().RunOptions()
        self._options.log_severity_level = 4

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            return list(self._session.run(None, dict(feeds), self._options))
        except Exception as error:
            raise RunError(_brief(error)) from None


class Stepper(Interpreter):
    """Runs each node by itself, so that every intermediate is stored in its declared type.

    A whole session on the CPU keeps float16 chains in float32, and hides what a GPU would show.
    """

    def __init__(self, program: Program, runtime: Runtime) -> None:
        super().__init__(program)
        self.runtime = runtime
        self._kernels: dict[tuple[Any, ...], Kernel] = {}

    def constant(self, block: Block, name: str) -> Array:
        return self.program.array(block.constants[name])

    def apply(self, step: Step, arguments: list[Any], scope: Scope) -> Sequence[Any]:
        if step.op == "Identity":
            return arguments
        used = tuple(map(bool, step.outputs))
        key = (step.op, step.spelling, used, *map(_type_of, arguments))
        try:
            if key not in self._kernels:
                self._kernels[key] = self._kernel(step, arguments)
            return self._kernels[key](arguments)
        except RunError as error:
            raise type(error)(f"{step.op} node {step.label}: {error}") from None

    def _kernel(self, step: Step, arguments: list[Any]) -> Kernel:
        if step.op in _TENSORFLOW:
            return _guarded(lambda given: [_TENSORFLOW[step.op](*given).astype(given[0].dtype)])
        if _involves_bfloat16(step, arguments):
            return self._bfloat16_kernel(step, arguments)
        model = self._single(step, arguments)
        try:
            return _by_position(step, self.runtime.session(model).run)
        except RunError as error:
            if "NOT_IMPLEMENTED" not in str(error):
                raise
        return _reference_kernel(step, model)

    def _bfloat16_kernel(self, step: Step, arguments: list[Any]) -> Kernel:
        """onnxruntime's Python interface has no bfloat16 arrays, and its CPU few such kernels."""
        if step.op in ("Cast", "CastLike", "ConstantOfShape"):
            return _reference_kernel(step, self._single(step, arguments))
        wide = [_widened(value) for value in arguments]
        if step.node.domain == OWN_DOMAIN and self.runtime.library:
            model = self._single(step, wide)
            _narrow_around(model.graph)
            inner = _by_position(step, self.runtime.session(model).run)
        else:
            node = onnx.NodeProto()
            node.CopyFrom(step.node)
            for attribute in node.attribute:
                if attribute.name == "element_type":
                    attribute.i = onnx.TensorProto.FLOAT
            inner = self._kernel(Step(node), wide)

        def run(given: list[Any]) -> list[Any]:
            results = inner([_widened(value) for value in given])
            return [r.astype(BFLOAT16.dtype) if is_float(r) else r for r in results]

        return _guarded(run)

    def _single(self, step: Step, arguments: list[Any]) -> onnx.ModelProto:
        node = onnx.NodeProto(op_type=step.node.op_type, attribute=step.node.attribute)
        node.domain = step.node.domain if "." in step.op else ""
        node.input.extend("" if v is None else f"in{at}" for at, v in enumerate(arguments))
        node.output.extend(name and f"out{at}" for at, name in enumerate(step.outputs))
        seed_randomness(node, self.program.opset)
        graph = helper.make_graph(
            [node],
            "step",
            [declare(f"in{at}", value) for at, value in enumerate(arguments) if value is not None],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        return model_like(self.program, graph)


def model_like(program: Program, graph: onnx.GraphProto) -> onnx.ModelProto:
    """A model of this graph, at the program's opsets, with its functions if the graph needs any."""
    calls = any(step.op in program.functions for step in Block(graph).all_steps())
    return helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid(*entry) for entry in program.opsets.items()],
        ir_version=max(program.model.ir_version, 4),
        functions=program.model.functions if calls else [],
    )


def declare(name: str, value: Any) -> onnx.ValueInfoProto:
    """An input of this value's type and of any shape."""
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype("float32"))
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def is_random(node: onnx.NodeProto) -> bool:
    if node.op_type == "Dropout":
        return len(node.input) > 2 and bool(node.input[2])
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def seed_randomness(node: onnx.NodeProto, opset: int) -> None:
    """Make a random node draw the same numbers in both models."""
    if is_random(node) and all(attribute.name != "seed" for attribute in node.attribute):
        if node.op_type != "Dropout":
            node.attribute.append(helper.make_attribute("seed", 1.0))
        elif opset >= 12:
            node.attribute.append(helper.make_attribute("seed", 1))


def library_for(program: Program) -> Path | None:
    """The custom-op library, if the program calls it and it is installed."""
    if not any(step.node.domain == OWN_DOMAIN for step in program.block.all_steps()):
        return None
    try:
        return _native.library_path()
    except InputError:
        return None


def _type_of(value: Any) -> Any:
    if isinstance(value, list):
        return ("sequence", *(item.dtype for item in value[:1]))
    return None if value is None else (value.dtype,)


def _by_position(step: Step, run: Callable[[dict[str, Any]], Any]) -> Kernel:
    used = [bool(name) for name in step.outputs]

    def kernel(arguments: list[Any]) -> list[Any]:
        results = iter(run({f"in{at}": v for at, v in enumerate(arguments) if v is not None}))
        return [next(results) if wanted else None for wanted in used]

    return kernel


def _reference_kernel(step: Step, model: onnx.ModelProto) -> Kernel:
    from onnx.reference import ReferenceEvaluator

    return _guarded(_by_position(step, lambda feeds: ReferenceEvaluator(model).run(None, feeds)))


def _guarded(kernel: Kernel) -> Kernel:
    """Make a kernel written in NumPy behave as a session does."""

    def run(arguments: list[Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                return [None if r is None else np.asarray(r) for r in kernel(arguments)]
        except (ValueError, TypeError, RuntimeError, IndexError) as error:
            raise RunError(_brief(error)) from None

    return run


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == BFLOAT16.dtype


def _widened(value: Any) -> Any:
    return value.astype(np.float32) if _is_bfloat16(value) else value


def _involves_bfloat16(step: Step, arguments: list[Any]) -> bool:
    made = step.attributes.get("to") if step.op == "Cast" else None
    if step.op == "ConstantOfShape" and "value" in step.attributes:
        made = step.attributes["value"].data_type
    return made == onnx.TensorProto.BFLOAT16 or any(map(_is_bfloat16, arguments))


def _narrow_around(graph: onnx.GraphProto) -> None:
    """Have the graph's one node work in bfloat16, between float32 inputs and outputs."""
    node = graph.node[0]
    for at, name in enumerate(node.input):
        node.input[at] = f"{name}_narrow"
        cast = helper.make_node("Cast", [name], [node.input[at]], to=onnx.TensorProto.BFLOAT16)
        graph.node.append(cast)
    for at, name in enumerate(node.output):
        if name:
            node.output[at] = f"{name}_narrow"
            cast = helper.make_node("Cast", [node.output[at]], [name], to=onnx.TensorProto.FLOAT)
            graph.node.append(cast)


def _brief(error: Exception) -> str:
    """onnxruntime's message on one line, without its source locations."""
    text = " ".join(str(error).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : ", "", text)
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return text[:400]
