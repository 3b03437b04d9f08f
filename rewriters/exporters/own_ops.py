"""Our own custom ops, where a model has to do without them or has lost their functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_stable._build.builder import builder_of
from onnx_stable._build.forms import elementwise, gaussian, products, reductions
from onnx_stable._build.forms.tile_steps import Spelled
from onnx_stable._graph import programs
from onnx_stable._graph.dims import Axes, broadcast
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.operators import DOMAIN, OP_PREFIX
from onnx_stable._graph.shapes import keeps_dims, rank_of, shape_of
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds

_Form = Callable[..., Value | Sequence[Value]]


def _axis(call: Value) -> Axes:
    return Axes.of((call.attribute("axis", -1),), shape_of(call.inputs[0]))


def _axes(call: Value) -> tuple[Axes, bool]:
    shape = broadcast(*map(shape_of, call.inputs))
    return Axes.of(call.attribute("axes") or None, shape), keeps_dims(call)


def _of_matrices(form: _Form) -> _Form:
    def checked(call: Value, *operands: Value) -> Value | Sequence[Value]:
        if any(rank_of(each) in (0, 1) for each in operands):
            raise Unsupported("an operand is not a matrix")
        return form(*operands)

    return checked


def _program(call: Value, *inputs: Value) -> Value:
    try:
        return Spelled(programs.Program.read(call.attribute("program"), len(inputs)))(*inputs)
    except ValueError as fault:
        raise Unsupported(str(fault)) from None


# The count of inputs, 0 for any, and the form, which is given the call and then its inputs.
_FORMS: dict[str, tuple[int, _Form]] = {
    "LogSigmoid": (1, lambda call, x: elementwise.log_sigmoid(x)),
    "Softplus": (1, lambda call, x: elementwise.softplus(x)),
    "Log1p": (1, lambda call, x: elementwise.log1p(x)),
    "Expm1": (1, lambda call, x: elementwise.expm1(x)),
    "Erfc": (1, lambda call, x: gaussian.erfc(x)),
    "Erfcx": (1, lambda call, x: gaussian.erfcx(x)),
    "LogNdtr": (1, lambda call, x: gaussian.log_ndtr(x)),
    "LogAddExp": (2, lambda call, a, b: elementwise.log_add_exp(a, b)),
    "LogSigmoidGrad": (2, lambda call, g, x: elementwise.log_sigmoid_grad(g, x)),
    "SigmoidGrad": (2, lambda call, g, x: elementwise.sigmoid_grad(g, x)),
    "LogSoftmax": (1, lambda call, x: reductions.log_softmax(x, _axis(call), by_hand=True)),
    "LogSumExp": (1, lambda call, x: reductions.log_sum_exp(x, *_axes(call))),
    "WeightedLogSumExp": (
        2,
        lambda call, x, w: reductions.weighted_log_sum_exp(x, w, *_axes(call)),
    ),
    "SoftmaxGrad": (2, lambda call, g, p: reductions.softmax_grad(g, p, _axis(call))),
    "LogSoftmaxGrad": (2, lambda call, g, y: reductions.log_softmax_grad(g, y, _axis(call))),
    "LogMatMulExp": (2, _of_matrices(products.log_matmul_exp)),
    "LogMatMulExpGrad": (3, _of_matrices(products.log_matmul_exp_grad)),
    "WeightedSoftmax": (2, lambda call, x, w: reductions.weighted_softmax(x, w, _axes(call)[0])),
    "LogSoftmaxMatMul": (2, _of_matrices(products.log_softmax_matmul)),
}
_BY_OP = {
    f"{DOMAIN}::{prefix}{name}": form for name, form in _FORMS.items() for prefix in ("", OP_PREFIX)
} | dict.fromkeys(programs.OPS, (0, _program))


@Rule(
    "custom-op",
    "an onnx_stable op without its function, or any under `--mode standard` -> its stable form",
    "once a tool has dropped the function, the model loads only with the library",
    fixes=Example("StableSoftplus(x, domain='onnx_stable')", x=[100, -20]),
    leaves="Softplus(x)",
    mends_loading=True,
)
@finds(*_BY_OP)
def own_op(root: Value) -> Fix | None:
    builder, (arity, form) = builder_of(root), _BY_OP[root.op]
    if arity not in (0, len(root.inputs)) or (
        root.op in root.graph.functions and not builder.target.expands
    ):
        return None

    def build() -> Value:
        outputs = form(root, *map(builder.widened, root.inputs))
        return outputs if isinstance(outputs, Value) else outputs[root.index]

    return Fix(build)


RULES = (own_op,)
