"""Writes the half-precision model that a plan describes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from copy import deepcopy
from functools import cache, partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_stable._files import Source
from onnx_stable._files.contents import contents_of
from onnx_stable._graph import protos
from onnx_stable._graph.constants import contents, numpy_type, stored_size
from onnx_stable._graph.dtypes import FLOAT32
from onnx_stable._graph.operators import traits
from onnx_stable._graph.values import Array, Node, Scope, Value
from onnx_stable._repair.half.type_plan import TypePlan
from onnx_stable._repair.half.weights import Weights

_INITIALIZERS_APART = 4  # the IR version from which an initializer need not be an input
_SMALLEST_PACKED = 4096  # elements


def convert(plan: TypePlan, interface: onnx.GraphProto, weights: Weights) -> Source:
    """With the inputs and outputs of `interface`, and all large tensors kept by `weights`."""
    graph = plan.model.graph
    model = deepcopy(graph.model)
    model.ir_version = max(model.ir_version, _INITIALIZERS_APART)
    _Converted(plan, weights).write(graph.main, model.graph)
    inputs = [each for each in interface.input if graph.main.values[each.name].tensor is None]
    for own, original in ((model.graph.input, inputs), (model.graph.output, interface.output)):
        del own[:]
        own.extend(original)
    called = {f"{node.domain}::{node.op_type}" for node in protos.all_nodes(model.graph.node)}
    if called.isdisjoint(graph.functions):
        del model.functions[:]
    for tensor in contents_of(model).external:
        if not weights.holds(tensor):
            key = tensor.SerializeToString()
            tensor.CopyFrom(weights.tensor(tensor.name, key, partial(contents, graph, tensor)))
    return weights.source(model)


class _Converted:
    def __init__(self, plan: TypePlan, weights: Weights) -> None:
        self._weights = weights
        self._plan, self._model = plan, plan.model
        self._graph, self._narrow = plan.model.graph, plan.model.dtype
        self._names = protos.Names(self._graph.names)
        self._targets: dict[Scope, onnx.GraphProto] = {}
        self._renamed: dict[Value, str] = {}
        self._made: dict[Hashable, str] = {}
        self._named: set[Value] = set()  # the constants whose own name is taken

    def write(self, scope: Scope, target: onnx.GraphProto) -> None:
        """`target` starts as a copy of the scope. What enters or leaves a body stays float32."""
        self._targets[scope] = target
        model, halves = self._model, self._plan.halves
        del target.node[:], target.initializer[:], target.value_info[:]
        for tensor in scope.graph.initializer:
            value = scope.values[tensor.name]
            if value in self._plan.ends and value in self._graph.defaults:
                default, dtype = contents(self._graph, tensor), numpy_type(self._type_of(value))
                self._store(scope, tensor.name, value, partial(default.astype, dtype))
            elif not model.is_constant(value):
                target.initializer.append(tensor)
        for value in scope.outputs:
            if value.scope is scope and self._type_of(value) != self._port_type(scope, value):
                self._renamed[value] = self._names.fresh(f"{value.name}/before_cast")
                for tensor in (each for each in target.initializer if each.name == value.name):
                    tensor.name = self._renamed[value]
        for node in scope.nodes:
            if node in model.operands:
                self._write_node(scope, node)
            elif node.op == "Constant" and not model.is_constant(node.outputs[0]):
                target.node.append(node.message)
                target.node[-1].output[0] = self._name_of(node.outputs[0])
        for value in dict.fromkeys(scope.outputs):
            if value.scope is scope and value in self._renamed:
                to = self._port_type(scope, value)
                self._add(scope, "Cast", [self._renamed[value]], value.name, to=to)
        for value, declared in zip(scope.outputs, target.output, strict=True):
            if value.scope is not scope and model.is_single(value):
                declared.name = self._read(scope, value, FLOAT32)
        computed = {name for node in target.node for name in node.output}
        for info in (each for each in scope.graph.value_info if each.name in computed):
            value = scope.values[info.name]
            if value not in scope.outputs:
                target.value_info.append(info)
                if value in halves:
                    target.value_info[-1].type.tensor_type.elem_type = self._narrow

    def _type_of(self, value: Value) -> int:
        if not value.node and value.tensor is None:
            return self._plan.ends.get(value, FLOAT32)
        return self._narrow if value in self._plan.halves else FLOAT32

    def _port_type(self, scope: Scope, value: Value) -> int:
        return FLOAT32 if scope.parent else self._plan.ends.get(value, FLOAT32)

    def _name_of(self, value: Value) -> str:
        return self._renamed.get(value, value.name)

    def _write_node(self, scope: Scope, node: Node) -> None:
        plan, narrowed = self._plan, self._plan.half_inputs(node)
        inputs = [
            self._operand(scope, node, at, self._narrow if at in narrowed else FLOAT32)
            for at in range(len(node.reads))
        ]
        written = self._targets[scope].node.add()
        written.CopyFrom(node.message)
        written.input[:], written.output[:] = inputs, map(self._name_of, node.outputs)
        self._adjust_attributes(node, written)
        for name, body in protos.bodies(written):
            self.write(node.bodies[name], body)
        if shift := plan.shift_of_result(node):
            result = self._name_of(node.outputs[0])
            written.output[0] = self._names.fresh(f"{result}/shifted")
            self._with_number(
                scope, "Mul", self._cast(scope, written.output[0], FLOAT32), 2.0**-shift, result
            )

    def _adjust_attributes(self, node: Node, written: onnx.NodeProto) -> None:
        plan, result = self._plan, node.outputs[0]
        changed: dict[str, object] = {}
        if node.op == "Cast" and result in plan.halves:
            changed["to"] = self._narrow
        elif node.op == "ConstantOfShape" and self._model.is_single(result):
            given = node.attributes.get("value")
            fill = contents(self._graph, given) if given else np.zeros(1, np.float32)
            scaled = _scaled(fill, plan.exponent(result), self._type_of(result))
            changed["value"] = numpy_helper.from_array(scaled)
        elif (usual := traits(node.op).epsilon) and (e := plan.exponent(self._model.slot(node, 0))):
            changed["epsilon"] = node.attributes.get("epsilon", usual) * 4.0**e
        for name, content in changed.items():
            found = (each for each in written.attribute if each.name == name)
            attribute = next(found, None) or written.attribute.add()
            attribute.CopyFrom(helper.make_attribute(name, content))

    def _operand(self, scope: Scope, node: Node, at: int, dtype: int) -> str:
        plan, model = self._plan, self._model
        value, shift = model.operands[node][at], plan.shift_of_input(node, at)
        if not model.is_single(value) or (node.op in ("Shape", "Size") and value.tensor is None):
            return self._name_of(value)
        limit = model.clamps.get((node, at), 0) if dtype != FLOAT32 else 0
        if not model.is_constant(value):
            is_clamped = limit and self._type_of(value) == FLOAT32
            return (
                self._clamped(scope, value, limit)
                if is_clamped
                else self._read(scope, value, dtype, shift)
            )
        exponent = plan.exponent(model.slot(node, at)) + shift
        if plan.is_rounded_weight(node, at):
            return self._cast(scope, self._constant(value, exponent, self._narrow), FLOAT32)
        return self._constant(value, exponent, dtype, limit)

    def _clamped(self, scope: Scope, mask: Value, limit: float) -> str:
        if (key := (scope, mask, "clamped", limit)) not in self._made:
            name = self._name_of(mask)
            for op, bound in (("Max", -limit), ("Min", limit)):
                clamped = self._names.fresh(f"{mask.name}/clamped")
                self._with_number(scope, op, name, bound, clamped)
                name = clamped
            self._made[key] = self._cast(scope, name, self._narrow)
        return self._made[key]

    def _read(self, scope: Scope, value: Value, dtype: int, shift: int = 0) -> str:
        name = self._name_of(value)
        if not shift:
            return name if self._type_of(value) == dtype else self._cast(scope, name, dtype)
        if (key := (scope, value, shift)) not in self._made:
            result = self._made[key] = self._names.fresh(f"{name}/shifted")
            self._with_number(scope, "Mul", self._read(scope, value, FLOAT32), 2.0**shift, result)
        return self._cast(scope, self._made[key], dtype)

    def _constant(self, value: Value, exponent: int, dtype: int, limit: float = 0) -> str:
        """It keeps its name, unless another version of it already has."""
        if (key := (value, exponent, dtype, limit)) in self._made:
            return self._made[key]
        assert value.scope is not None and value.tensor is not None
        name = self._names.fresh(f"{value.name}/copy") if value in self._named else value.name
        self._named.add(value)
        self._made[key] = name
        tensor = value.tensor

        @cache
        def array() -> Array:
            held = contents(self._graph, tensor)
            held = np.where(np.isinf(held), held, np.clip(held, -limit, limit)) if limit else held
            return _scaled(held, exponent, dtype)

        if dtype == FLOAT32 and stored_size(value) >= _SMALLEST_PACKED:
            # A table of zeros and one huge number, as a causal mask is, loses nothing this way.
            unit = float(max(array().min(), array().max(), key=abs))
            if 0 < abs(unit) < np.inf and ((marked := array() == unit) | (array() == 0)).all():
                marks = self._names.fresh(f"{name}/marks")
                self._store(
                    value.scope,
                    marks,
                    (value, "marks"),
                    partial(marked.astype, self._model.form.dtype),
                )
                self._times_at_start(value.scope, marks, unit, name)
                return name
        self._store(value.scope, name, key, array)
        return name

    def _times_at_start(self, scope: Scope, half: str, factor: float, result: str) -> None:
        """The reader may be in a body, whose own node is already written."""
        nodes = self._targets[scope].node
        self._with_number(scope, "Mul", self._cast(scope, half, FLOAT32), factor, result)
        for _ in range(2):
            nodes.insert(0, nodes.pop())

    def _store(self, scope: Scope, name: str, key: Hashable, make: Callable[[], Array]) -> None:
        self._targets[scope].initializer.append(self._weights.tensor(name, key, make))

    def _cast(self, scope: Scope, name: str, dtype: int) -> str:
        if (key := (scope, name, dtype)) not in self._made:
            self._made[key] = self._names.fresh(f"{name}/{numpy_type(dtype)}")
            self._add(scope, "Cast", [name], self._made[key], to=dtype)
        return self._made[key]

    def _with_number(self, scope: Scope, op: str, name: str, number: float, result: str) -> None:
        constant = self._names.fresh(f"{result}/number")
        self._store(scope, constant, number, lambda: np.array(number, np.float32))
        self._add(scope, op, [name, constant], result)

    def _add(
        self, scope: Scope, op: str, inputs: list[str], result: str, **attributes: int
    ) -> None:
        node = self._targets[scope].node.add(op_type=op, input=inputs, output=[result])
        node.name = self._names.fresh(f"{result}/{op}")
        node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())


def _scaled(array: Array, exponent: int, dtype: int) -> Array:
    result = np.empty(array.shape, numpy_type(dtype))
    with np.errstate(over="ignore"):
        if exponent:
            np.ldexp(array, exponent, out=result, dtype=np.float32, casting="unsafe")
        else:
            result[...] = array
    return result
