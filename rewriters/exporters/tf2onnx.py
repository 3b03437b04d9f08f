"""What tf2onnx leaves behind: operators that ONNX lacks, and a Select spelled as arithmetic."""

from __future__ import annotations

import functools
import math
import operator

from onnx_stable._analysis.idioms import as_selection, tests_finiteness
from onnx_stable._build.builder import builder_of, where
from onnx_stable._build.forms import elementwise
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.operators import LEFTOVERS
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.algebra.reading import (
    INVERSE_GRADIENTS,
    is_read_through,
    log_argument,
    read,
)
from onnx_stable.rewriters.algebra.sites import reach_at, stable_log, stable_value
from onnx_stable.rewriters.algebra.terms import plain
from onnx_stable.rewriters.rule import Example, Fix, Rule, finds, one_of


@Rule(
    "lower-tf2onnx",
    "Log1p, Expm1, Erfc, and the Grads of Sigmoid, Softplus, Tanh and roots -> stable forms",
    "the model's opset has no such operators, so it does not load",
    fixes=Example("Log1p(x)", x=[1e-8]),
    leaves="Exp(x)",
    mends_loading=True,
)
@finds(*LEFTOVERS)
def leftover(root: Value) -> Fix | None:
    if builder_of(root).has(root.op):
        return None
    return Fix(lambda: _lowered(root), is_read_through)


def _lowered(root: Value) -> Value:
    x = builder_of(root).widened(root.inputs[0])
    if root.op == "Expm1":
        return elementwise.expm1(x)
    if root.op == "Log1p":
        term = log_argument(root)
        return (
            stable_log(root, term) if term and reach_at(root, term).worst else elementwise.log1p(x)
        )
    if (term := read(root)) != plain(root):
        return stable_value(root, term)
    upstream = builder_of(root).widened(root.inputs[1])
    if root.op in INVERSE_GRADIENTS:
        factor, power = INVERSE_GRADIENTS[root.op]
        if power < 0:
            return upstream * factor / x
        return functools.reduce(operator.mul, [x] * power, upstream * factor)
    return upstream * (1 - x) * (x if root.op == "SigmoidGrad" else 1 + x)


def _can_be_infinite(value: Value) -> bool:
    while value.op in ("Neg", "Cast"):
        value = value.inputs[0]
    return value.op in ("Exp", "Expm1", "Log", "Log1p") or math.isinf(uniform(value) or 0)


@Rule(
    "select-by-mask",
    "Cast(c) * a + Cast(Not(c)) * b, where a or b can be infinite -> Where(c, a, b)",
    "NaN from 0 * inf in the arm that is not chosen, as in a log-sum-exp of a masked row",
    fixes=Example("Cast(x < 0, to=1) * Exp(x) + Cast(Not(x < 0), to=1) * x", x=[100, -1]),
    leaves="Cast(x > 0, to=1) * x + Cast(Not(x > 0), to=1) * 2",
)
@finds("Add", if_model_has=["Cast"])
def select_by_mask(root: Value) -> Fix | None:
    selection = as_selection(root) if is_float(root) else None
    if selection is None:
        return None
    condition, a, b = selection
    if not (tests_finiteness(condition) or _can_be_infinite(a) or _can_be_infinite(b)):
        return None
    return _selected(root, *selection)


def _selected(root: Value, condition: Value, a: Value, b: Value) -> Fix:
    widened = builder_of(root).widened
    return Fix(lambda: where(condition, widened(a), widened(b)), one_of(*root.inputs))


@Rule(
    "select-any-mask",
    "Cast(c) * a + Cast(Not(c)) * b, whatever a and b are -> Where(c, a, b)",
    "NaN from the arm that is not chosen, as in a division that the mask guards",
    fixes=Example(
        "Cast(x > 0, to=1) * Sqrt(x) + (1 - Cast(x > 0, to=1)) * x",
        means="Where(x > 0, Sqrt(x), x)",
        x=[-1, 4],
    ),
    leaves="Cast(x > 0, to=1) * x + Cast(x > 1, to=1) * 2",
    default=False,
)
@finds("Add", if_model_has=["Cast"])
def select_any_mask(root: Value) -> Fix | None:
    selection = as_selection(root) if is_float(root) else None
    return selection and _selected(root, *selection)


RULES = (leftover, select_by_mask, select_any_mask)
