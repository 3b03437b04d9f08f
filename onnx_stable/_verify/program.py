"""A model as sorted blocks of steps: the form in which it is compared, cut and run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnx_stable._errors import InputError
from onnx_stable._graph.functions import inline_all
from onnx_stable._graph.protos import dependency_order

Array = NDArray[Any]
Tensor = onnx.TensorProto | onnx.SparseTensorProto
TensorReader = Callable[[onnx.TensorProto], Array | None]

OWN_DOMAIN = "onnx_stable"


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class Step:
    """A node, with its subgraphs as blocks."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self.node = node
        domain = plain_domain(node.domain)
        self.op = f"{domain}.{node.op_type}" if domain else node.op_type
        self.inputs = tuple(node.input)
        self.outputs = tuple(node.output)
        self.bodies = {a.name: Block(a.g) for a in node.attribute if a.HasField("g")}
        captured = [name for body in self.bodies.values() for name in body.captures]
        self.reads = tuple(dict.fromkeys(name for name in (*self.inputs, *captured) if name))

    @cached_property
    def attributes(self) -> dict[str, Any]:
        found = {a.name: helper.get_attribute_value(a) for a in self.node.attribute}
        return {k: v.decode(errors="replace") if type(v) is bytes else v for k, v in found.items()}

    @cached_property
    def spelling(self) -> tuple[bytes, ...]:
        """The attributes, in a form that is equal for equal nodes."""
        ordered = sorted(self.node.attribute, key=lambda attribute: attribute.name)
        return tuple(attribute.SerializeToString(deterministic=True) for attribute in ordered)

    @property
    def key(self) -> str:
        """The first output: unlike the node's name, it is always there and unique."""
        return next((name for name in self.outputs if name), "")

    @property
    def rule(self) -> str:
        """The rule that made this node, if `rewrite` did."""
        before, mark, name = str(self.node.doc_string).partition("onnx-stable: ")
        return name if mark and not before else ""

    @property
    def label(self) -> str:
        return self.node.name or self.key


class Block:
    """A graph or subgraph: its constants, and its other nodes in the order they can run."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        self.constants: dict[str, Tensor] = {t.name: t for t in graph.initializer}
        self.constants |= {t.values.name: t for t in graph.sparse_initializer}
        steps = []
        for node in graph.node:
            is_whole = len(node.attribute) == len(node.output) == 1 and not node.input
            if node.op_type == "Constant" and not plain_domain(node.domain) and is_whole:
                self.constants[node.output[0]] = _constant_of(node.attribute[0])
            else:
                steps.append(Step(node))
        made = Counter([*self.constants, *(name for s in steps for name in s.outputs if name)])
        if repeated := [name for name, count in made.items() if count > 1]:
            raise InputError(f"the graph defines {repeated[0]!r} twice; export the model again")
        self.steps = _sorted(steps)
        local = {*self.inputs, *self.constants, *(name for s in steps for name in s.outputs)}
        needed = [*(name for step in self.steps for name in step.reads), *self.outputs]
        self.captures: tuple[str, ...] = tuple(
            dict.fromkeys(name for name in needed if name not in local)
        )

    @cached_property
    def last_reads(self) -> list[list[str]]:
        """For each step, the values that nothing needs after it."""
        last = {name: at for at, s in enumerate(self.steps) for name in (*s.outputs, *s.reads)}
        spent: list[list[str]] = [[] for _ in self.steps]
        for name in last.keys() - self.outputs:
            spent[last[name]].append(name)
        return spent

    def blocks(self) -> Iterator[Block]:
        """This block and every one inside it."""
        yield self
        for step in self.steps:
            for body in step.bodies.values():
                yield from body.blocks()

    def all_steps(self) -> Iterator[Step]:
        return (step for block in self.blocks() for step in block.steps)


class Program:
    """A model, ready to run, with a way to reach weights that are still on disk."""

    def __init__(self, model: onnx.ModelProto, read_tensor: TensorReader | None = None) -> None:
        self.model = model
        self.block = Block(model.graph)
        self.read_tensor = read_tensor
        self.opsets = {plain_domain(o.domain): o.version for o in model.opset_import}
        self.opset = self.opsets.get("", 1)
        self.functions = {f"{f.domain}.{f.name}": f for f in model.functions}
        if self.block.captures:
            raise InputError(f"the graph reads {self.block.captures[0]!r}, which nothing produces")

    @classmethod
    def opened(cls, model: onnx.ModelProto, read_tensor: TensorReader) -> Program:
        """A user's model, with its functions inlined. A malformed node raises InputError."""
        program = cls(inline_all(model), read_tensor)
        for step in program.block.all_steps():
            if problem := _malformation(step, program.opset):
                raise InputError(
                    f"the {step.op} node {step.label!r} {problem}; export the model again"
                )
        return program

    def array(self, tensor: Tensor) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, where = self.array(tensor.values), self.array(tensor.indices)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            if where.ndim == 1:
                dense.flat[where] = values
            else:
                dense[tuple(where.T)] = values
            return dense
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"the tensor {tensor.name!r} is damaged: {error}") from None
        found = self.read_tensor(tensor) if self.read_tensor else None
        if found is None:
            raise InputError(
                f"the data of {tensor.name!r} is not in the model: pass the model by its path"
            )
        return found

    def overridable(self, name: str) -> bool:
        """Before IR version 4 every initializer had to be listed as an input, yet was fixed."""
        return self.model.ir_version >= 4 and name in self._input_names

    @cached_property
    def _input_names(self) -> frozenset[str]:
        return frozenset(self.block.inputs)


def _malformation(step: Step, opset: int) -> str | None:
    if not onnx.defs.has(step.op, opset):
        return None
    schema = onnx.defs.get_schema(step.op, opset)
    if not schema.min_input <= len(step.inputs) <= schema.max_input:
        return f"cannot have {len(step.inputs)} inputs"
    if not schema.min_output <= len(step.outputs) <= schema.max_output:
        return f"cannot have {len(step.outputs)} outputs"
    for name, formal in zip(step.inputs, schema.inputs, strict=False):
        if not name and formal.option != formal.option.Optional:
            return f"lacks its input {formal.name}"
    given = {attribute.name for attribute in step.node.attribute}
    lacking = (name for name, a in schema.attributes.items() if a.required and name not in given)
    return next((f"lacks its attribute {name}" for name in lacking), None)


def _constant_of(attribute: onnx.AttributeProto) -> Tensor:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, Tensor):
        return value
    kind = attribute.name.removeprefix("value_").removesuffix("s")
    dtypes: dict[str, type] = {"float": np.float32, "int": np.int64}
    return numpy_helper.from_array(np.array(value, dtypes.get(kind, object)))


def _sorted(steps: Sequence[Step]) -> list[Step]:
    """The file's own order wherever it is valid; onnxruntime also accepts unsorted nodes."""
    maker = {name: at for at, step in enumerate(steps) for name in step.outputs if name}
    order = dependency_order([step.reads for step in steps], maker)
    if stuck := set(range(len(steps))).difference(order):
        raise InputError(f"the graph has a cycle, at or before node {steps[min(stuck)].label!r}")
    return [steps[at] for at in order]
