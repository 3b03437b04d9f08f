"""Writes small models as Python expressions: `sketch(lambda x: op.Log(1 + op.Exp(x)))`."""

import inspect

import numpy as np
import onnx
from onnx import helper, numpy_helper

F16, F32, F64 = np.float16, np.float32, np.float64


class Graph:
    def __init__(self, dtype=F32, opset=18):
        self.dtype, self.opset = np.dtype(dtype), opset
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name, shape, dtype=None):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return Tensor(self, name)

    def tensor(self, operand):
        """Lists of integers are axes, shapes or indices; plain numbers take the graph's type."""
        if isinstance(operand, Tensor):
            return operand
        array = np.asarray(operand)
        if isinstance(operand, int | float) or array.dtype == F64:
            array = array.astype(self.dtype)
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return Tensor(self, name)

    def node(self, op_type, operands, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}" + "'" * position for position in range(outputs)]
        inputs = ["" if each is None else self.tensor(each).name for each in operands]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        tensors = [Tensor(self, name) for name in names]
        return tensors if outputs > 1 else tensors[0]

    def model(self, *outputs):
        declared = [onnx.ValueInfoProto(name=each.name) for each in outputs]
        graph = helper.make_graph(self.nodes, "sketch", self.inputs, declared, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(name, 1) for name in {n.domain for n in self.nodes} - {""}]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class Tensor:
    __array_ufunc__ = None  # so that array - tensor comes here

    def __init__(self, graph, name):
        self.graph, self.name = graph, name

    def __neg__(self):
        return op.Neg(self)

    def _reduce(self, op_type, axes, keep):
        axes = [axes] if isinstance(axes, int) else axes
        if axes is None:
            return self.graph.node(op_type, [self], keepdims=int(keep))
        if self.graph.opset >= (13 if op_type == "ReduceSum" else 18):
            return self.graph.node(op_type, [self, axes], keepdims=int(keep))
        return self.graph.node(op_type, [self], axes=axes, keepdims=int(keep))

    def sum(self, axes=-1, keep=True):
        return self._reduce("ReduceSum", axes, keep)

    def mean(self, axes=-1, keep=True):
        return self._reduce("ReduceMean", axes, keep)

    def max(self, axes=-1, keep=True):
        return self._reduce("ReduceMax", axes, keep)

    def reduce(self, op_type, axes=-1, keep=True):
        return self._reduce(op_type, axes, keep)

    def unsqueeze(self, *axes):
        if self.graph.opset >= 13:
            return op.Unsqueeze(self, list(axes))
        return op.Unsqueeze(self, axes=axes)

    def cast(self, dtype):
        return op.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    @property
    def T(self):
        return op.Transpose(self, perm=[1, 0])


for _method, _op in {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "truediv": "Div",
    "pow": "Pow",
    "matmul": "MatMul",
    "gt": "Greater",
    "lt": "Less",
}.items():
    setattr(Tensor, f"__{_method}__", lambda a, b, name=_op: a.graph.node(name, [a, b]))
    setattr(Tensor, f"__r{_method}__", lambda a, b, name=_op: a.graph.node(name, [b, a]))


class _Operators:
    def __getattr__(self, op_type):
        def apply(*operands, **attributes):
            graph = next(each.graph for each in operands if isinstance(each, Tensor))
            return graph.node(op_type, operands, **attributes)

        return apply


op = _Operators()
exp, log, sigmoid, tanh = op.Exp, op.Log, op.Sigmoid, op.Tanh


def normalised(terms, axes=-1):
    return terms / terms.sum(axes)


def softmax(x, axis=-1):
    return op.Softmax(x, axis=axis)


def columns(p, *limits):
    start, end, *step = ([each] for each in limits)
    return op.Slice(p, start, end, [1], *step)


def running(x, **flags):
    return op.CumSum(x, np.int64(1), **flags)


def softplus(x):
    return log(1 + exp(x))


def cdf(x):
    return 0.5 * (1 + op.Erf(x))


def row(*values, dtype=F32):
    return np.array([values], dtype)


def sketch(function, dtype=F32, opset=18, shape=("rows", 6), **shapes):
    """One input per parameter of the function, of `shape` unless it is named in `shapes`."""
    graph = Graph(dtype, opset)
    names = inspect.signature(function).parameters
    result = function(*(graph.input(name, shapes.get(name, shape)) for name in names))
    return graph.model(*(result if isinstance(result, tuple | list) else [result]))


class _Names(dict):
    def __missing__(self, op_type):
        return getattr(op, op_type)


def from_formula(formula, feeds, dtype=F32, opset=18):
    """A model of a rule's example, in which a capitalised name is an operator."""
    graph = Graph(dtype, opset)
    names = _Names({name: graph.input(name, x.shape, x.dtype) for name, x in feeds.items()})
    names["float32"] = lambda number: graph.tensor(np.array(number, F32))
    return graph.model(eval(formula, {}, names))


def parsed(text, opset=18, ir_version=10, domains=""):
    return onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}{domains}]>\n{text}'
    )


def op_types(model):
    return [node.op_type for node in model.graph.node]
