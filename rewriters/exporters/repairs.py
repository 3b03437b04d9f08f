"""Single standard operators that onnxruntime gets wrong."""

from __future__ import annotations

import math

from onnx_stable._analysis.idioms import is_unshifted
from onnx_stable._build.builder import builder_of, minimum, where
from onnx_stable._build.forms import elementwise, reductions
from onnx_stable._graph.constants import split_constant
from onnx_stable._graph.dtypes import FLOAT64, is_float
from onnx_stable._graph.shapes import keeps_dims, reduction_axes
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.reading import follows_exponential, read
from onnx_stable.rewriters.algebra.rounding import is_coarse
from onnx_stable.rewriters.algebra.sites import value_fix
from onnx_stable.rewriters.algebra.terms import Logistic
from onnx_stable.rewriters.patterns import Call, When, X, replaces
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds


@Rule(
    "softplus-float64",
    "Softplus(x) in float64 -> max(x, 0) + log1p(exp(-abs(x)))",
    "onnxruntime has no kernel: the model does not load, or overflows from x = 709.8",
    fixes=Example("Softplus(x)", "float64", x=[800]),
    leaves="Relu(x)",
    mends_loading=True,
)
@replaces(When(Call("Softplus", X), lambda value: value.dtype == FLOAT64))
def softplus_in_float64(x: Value) -> Value:
    return elementwise.softplus(x)


def _log_sum_exp(root: Value, dtype: int) -> Value:
    x = builder_of(root).cast(root.inputs[0], dtype)
    return reductions.log_sum_exp(x, reduction_axes(root), keeps_dims(root))


@Rule(
    "reduce-log-sum-exp",
    "ReduceLogSumExp(x) from opset 28 -> max + log(sum(exp(x - max)))",
    "onnxruntime runs an unshifted body, so [1000, 1000] gives inf",
    fixes=Example("ReduceLogSumExp(x)", opset=28, x=[1000, 1000]),
    leaves="ReduceSum(x)",
)
@finds("ReduceLogSumExp")
def unshifted_log_sum_exp(root: Value) -> Fix | None:
    if not is_unshifted(root) or not is_float(root):
        return None
    # That body computes in float64, so it is right near 0 to more digits than float32 would be.
    return Fix(lambda: _log_sum_exp(root, FLOAT64))


@Rule(
    "masked-log-sum-exp",
    "ReduceLogSumExp(x) before opset 28 -> max + log(sum(exp(x - max)))",
    "onnxruntime gives -inf for [-inf, -130]",
    fixes=Example("ReduceLogSumExp(x, [1])", x=[[-math.inf, -130], [0, 1]]),
    leaves="ReduceMax(x)",
    default=False,
)
@finds("ReduceLogSumExp")
def masked_log_sum_exp(root: Value) -> Fix | None:
    if not is_float(root):
        return None
    dtype = builder_of(root).working_type(root)
    return Fix(lambda: _log_sum_exp(root, dtype))


@finds("Sub")
def _one_minus_sigmoid(root: Value) -> Fix | None:
    if not follows_exponential(root) or root.inputs[1].op != "Sigmoid" or not is_coarse(root):
        return None
    term = read(root)
    if not isinstance(term.sole, Logistic):
        return None
    return value_fix(root, term)


def _is_no_gate(sigmoid: Value) -> bool:
    """As that of SiLU is, or of the quick GELU."""
    x, readers = sigmoid.inputs[0], sigmoid.same.readers
    gated = {x, split[1]} if x.op == "Mul" and (split := split_constant(x)) else {x}
    return not readers or not all(n.op == "Mul" and gated & set(n.inputs) for n in readers)


@Rule(
    "sigmoid-tail",
    "a lone Sigmoid(x), or 1 - Sigmoid(x) -> exp(min(x, 0)) / (1 + exp(-abs(x)))",
    "onnxruntime's float32 Sigmoid is twice too large at -17 and 0 from -18",
    fixes=Example("Sigmoid(x)", x=[-20]),
    leaves="x * Sigmoid(x)",
    finders=(_one_minus_sigmoid,),
    default=False,
)
@replaces(When(Call("Sigmoid", X), _is_no_gate))
def lone_sigmoid(x: Value) -> Value:
    return elementwise.sigmoid(x)


@Rule(
    "elu-tail",
    "Elu(x), Selu(x), Celu(x) for x < 0 -> alpha * expm1(x)",
    "onnxruntime computes exp(x) - 1, which is 0 above x = -3e-8",
    fixes=Example("Elu(x)", x=[-1e-8]),
    leaves="LeakyRelu(x)",
    default=False,
)
@finds("Elu", "Selu", "Celu")
def exponential_unit(root: Value) -> Fix | None:
    is_selu = root.op == "Selu"
    alpha = root.attribute("alpha", 1.67326319217681884765625 if is_selu else 1.0)
    gain = root.attribute("gamma", 1.05070102214813232421875) if is_selu else 1.0
    if root.op == "Celu" and alpha <= 0:
        return None

    def build() -> Value:
        x = builder_of(root).widened(root.inputs[0])
        below = minimum(x, 0) / alpha if root.op == "Celu" else minimum(x, 0)
        return where(x < 0, elementwise.expm1(below) * alpha, x) * float(gain)

    return Fix(build)


RULES = (
    softplus_in_float64,
    unshifted_log_sum_exp,
    masked_log_sum_exp,
    lone_sigmoid,
    exponential_unit,
)
