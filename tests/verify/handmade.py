"""Small models written in ONNX's text syntax."""

import onnx
from onnx import numpy_helper


def model(body, inputs="float[N, 6] x", outputs="float[N, 6] y", opset=18, **weights):
    text = f"""
        <ir_version: 9, opset_import: ["" : {opset}]>
        handmade ({inputs}) => ({outputs}) {{ {body} }}
    """
    parsed = onnx.parser.parse_model(text)
    parsed.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return parsed


def number(name, value, dtype="float"):
    if dtype == "float":
        return f"{name} = Constant<value = float {{{value}}}>()\n"
    code = onnx.TensorProto.DataType.Value(dtype.upper())
    wide = f"{name}_wide = Constant<value = double {{{value}}}>()"
    return f"{wide} {name} = Cast<to = {code}>({name}_wide)\n"


ONE = number("one", 1.0)
LAST = "last = Constant<value = int64[1] {-1}>()\n"

LOG_SIGMOID = "p = Sigmoid(x) y = Log(p)"
LOG_SIGMOID_FIXED = "n = Neg(x) s = Softplus(n) y = Neg(s)"
LOG_SOFTMAX = "p = Softmax<axis = -1>(x) y = Log(p)"
LOG_SOFTMAX_FIXED = "y = LogSoftmax<axis = -1>(x)"
