"""Other ways in which authors and exporters write the same operator."""

from onnx import helper, numpy_helper
from sketch import Graph, Tensor, exp, op, tanh


def _by_hand(x, axis=-1):
    terms = exp(x - x.max(axis))
    return terms / terms.sum(axis)


def _raised(**forms):
    powers = {"square": 2, "cube": 3, "inverse": -1, "root": 0.5, "inverse_root": -0.5}
    forms = {powers[name]: form for name, form in forms.items()}
    return lambda x, n: forms[n](x) if isinstance(n, float) and n in forms else None


def _restored(op_type):
    def reduced(x, axes=None, keepdims=1):
        is_kept = keepdims and axes is not None
        return x.reduce(op_type, list(axes), keep=False).unsqueeze(*axes) if is_kept else None

    return reduced


# For each operator, functions of its operands and attributes. None leaves a node as it is.
SPELLINGS = {
    "times a reciprocal": {"Div": lambda a, b: a * op.Reciprocal(b) if is_computed(b) else None},
    "times a power": {
        "Div": lambda a, b: a * b**-1 if is_computed(b) else None,
        "Reciprocal": lambda a: a**-1,
    },
    "times one over": {
        "Div": lambda a, b: (1 / b) * a if is_computed(b) else None,
        "Reciprocal": lambda a: 1 / a,
    },
    "plus a negative": {"Sub": lambda a, b: a + -b},
    "plus a multiple": {"Sub": lambda a, b: b * -1 + a, "Neg": lambda a: a * -1},
    "a negated difference": {"Sub": lambda a, b: -(b - a), "Neg": lambda a: 0 - a},
    "sums": {"Add": lambda a, b: op.Sum(b, a)},
    "less a negative": {"Add": lambda a, b: a - -b},
    "commuted": {"Add": lambda a, b: b + a, "Mul": lambda a, b: b * a},
    "powers": {"Sqrt": lambda a: a**0.5, "Mul": lambda a, b: a**2 if a is b else None},
    "no powers": {
        "Pow": _raised(
            square=lambda a: a * a,
            cube=lambda a: a * a * a,
            inverse=op.Reciprocal,
            root=op.Sqrt,
            inverse_root=lambda a: op.Reciprocal(op.Sqrt(a)),
        )
    },
    "a sigmoid by hand": {"Sigmoid": lambda x: 1 / (1 + exp(-x))},
    "a sigmoid from tanh": {"Sigmoid": lambda x: 0.5 * tanh(x * 0.5) + 0.5},
    "a softmax by hand": {"Softmax": _by_hand},
    "a softmax from its logarithm": {
        "Softmax": lambda x, axis=-1: exp(op.LogSoftmax(x, axis=axis))
    },
    "extremes": {"Relu": lambda a: op.Max(a, 0), "Abs": lambda a: op.Max(a, -a)},
    "choices": {
        "Relu": lambda a: op.Where(a < 0, 0, a),
        "Max": lambda a, b: op.Where(a < b, b, a),
        "Min": lambda a, b: op.Where(a > b, b, a),
    },
    "restored axes": {name: _restored(name) for name in ("ReduceSum", "ReduceMean", "ReduceMax")},
    "idle casts": {
        name: lambda *given, name=name, **attributes: _cast(getattr(op, name)(*given, **attributes))
        for name in ("Exp", "Sigmoid", "Softmax", "Add", "Sub", "Log")
    },
}


def is_computed(operand):
    return isinstance(operand, Tensor)


def _cast(x):
    return x.cast(x.graph.dtype)


def respelled(model, name):
    """A sketch of opset 13 or later, with every node that has this spelling written in it."""
    dtype = helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    graph = Graph(dtype, model.opset_import[0].version)
    graph.inputs = list(model.graph.input)
    made = {each.name: Tensor(graph, each.name) for each in graph.inputs}
    for each in model.graph.initializer:
        array = numpy_helper.to_array(each)
        made[each.name] = float(array) if array.dtype == dtype and not array.ndim else array
    for node in model.graph.node:
        operands = [made[each] for each in node.input]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        spelling = SPELLINGS[name].get(node.op_type)
        result = spelling and spelling(*operands, **attributes)
        made[node.output[0]] = result or graph.node(node.op_type, operands, **attributes)
    return graph.model(*(made[each.name] for each in model.graph.output))
