"""Spells a site as a short formula, for reports."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container

from onnx_stable._graph.constants import numpy_type, rounded, stored_size, uniform
from onnx_stable._graph.dtypes import BOOL, is_float
from onnx_stable._graph.operators import CASTING, EXPONENTIAL
from onnx_stable._graph.ports import TWIN, sources
from onnx_stable._graph.values import Node, Value

_MOST_OPERATORS = 14  # in a formula
_MOST_NODES = 64  # in a list, so that the report on a long recurrence stays linear

# How tightly a piece of a formula holds together. One that holds less than it must is bracketed.
_LOGIC, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _WHOLE = range(7)
_INFIX = {
    "And": ("and", _LOGIC),
    "Or": ("or", _LOGIC),
    "Equal": ("==", _COMPARISON),
    "Greater": (">", _COMPARISON),
    "GreaterOrEqual": (">=", _COMPARISON),
    "Less": ("<", _COMPARISON),
    "LessOrEqual": ("<=", _COMPARISON),
    "Add": ("+", _SUM),
    "Sum": ("+", _SUM),
    "Sub": ("-", _SUM),
    "Mul": ("*", _PRODUCT),
    "Div": ("/", _PRODUCT),
    "MatMul": ("@", _PRODUCT),
    "Pow": ("^", _POWER),
}
_FUNCTIONS = {
    "CumSum": "cumsum",
    "IsInf": "isinf",
    "IsNaN": "isnan",
    "Log1mExp": "log1mexp",
    "LogMatMulExp": "log_matmul_exp",
    "LogMatMulExpGrad": "log_matmul_exp_grad",
    "LogSoftmaxMatMul": "log_softmax_matmul",
    "ReduceL1": "norm1",
    "ReduceL2": "norm",
}
_IN_TWO_PARTS = ("CumSumExp", "MatMulExp")  # a mantissa or a scale alone has no spelling
_Piece = tuple[str, int]


def _operands(value: Value) -> list[Value]:
    """The tensors of numbers that flow into a value, without its axes and indices."""
    if value.op == TWIN:
        return list(value.inputs[1:])
    inputs = [source for _, source in sources(value)] or value.inputs
    return [
        each
        for each in inputs
        if each is not value.graph.absent and (is_float(each) or each.dtype == BOOL)
    ]


def naive_nodes(root: Value, inside: Callable[[Value], bool]) -> list[Node]:
    """The root's node, last, and those that reach it through values inside the site."""
    found = [root]
    for value in found:
        for operand in () if value.op in EXPONENTIAL and value is not root else _operands(value):
            if operand.op and len(found) < _MOST_NODES and operand not in found and inside(operand):
                found.append(operand)
    found.sort(key=lambda value: value.serial)
    return list(dict.fromkeys(value.node for value in found if value.node))


def operator_name(op: str) -> str:
    return op.replace("::", ".")


def scope_name(value: Value) -> str:
    return " > ".join(f"{attribute} of {key}" for key, attribute in value.address[0])


def _shortest(number: float, value: Value) -> str:
    """The fewest digits that mean this number in the value's type."""
    spellings = (f"{number:.{digits}g}" for digits in range(6, 18))
    return next((s for s in spellings if rounded(float(s), value.dtype) == number), str(number))


@functools.lru_cache(1024)
def _function(op: str) -> str:
    name = op.rpartition("::")[2].removeprefix("Stable")
    words = re.sub("(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    return _FUNCTIONS.get(name) or words.lower().removeprefix("reduce_")


def _held(piece: _Piece, strength: int) -> str:
    return piece[0] if piece[1] >= strength else f"({piece[0]})"


def _joined(op: str, parts: list[_Piece]) -> _Piece:
    if op in _INFIX and len(parts) > 1:
        sign, strength = _INFIX[op]
        # Brackets on the right stay, even in a sum: they tell in which order it rounds.
        first = _held(parts[0], strength + (strength not in (_SUM, _PRODUCT)))
        rest = [_held(part, strength + 1) for part in parts[1:]]
        return (sign if op == "Pow" else f" {sign} ").join([first, *rest]), strength
    if op == "Neg" and parts:
        return "-" + _held(parts[0], _POWER), _SIGN
    if op == "Reciprocal" and parts:
        return "1 / " + _held(parts[0], _SIGN), _PRODUCT
    return f"{_function(op)}({', '.join(text for text, _ in parts)})", _WHOLE


def _number(number: float, value: Value) -> _Piece:
    return _shortest(number, value), _SIGN if number < 0 else _WHOLE


def formula(root: Value, opened: Container[Node] = (), known: Container[str] | None = None) -> str:
    """Planned nodes and those in `opened` are spelled out; other values go by their names.

    If `known` is given, no other name is shown.
    """
    budget = _MOST_OPERATORS

    def spell(value: Value, levels: int) -> _Piece:
        nonlocal budget
        if value.scope and (levels == 0 or value.node not in opened):
            if stored_size(value) == 1 and (number := uniform(value)) is not None:
                return _number(number, value)
            if known is not None and value.name not in known:
                return "...", _WHOLE
            name = str(value.name)  # /layer/Add_output_0 must not read as a quotient
            return name, _WHOLE if name.isidentifier() else _LOGIC
        if value.tensor is not None and (number := uniform(value)) is not None:
            return _number(number, value)
        if value in value.graph.forms and not value.scope:
            op, operands = value.graph.forms[value]
        elif not value.scope and (value.op in CASTING or value.op == TWIN):
            return spell(_operands(value)[0], levels) if _operands(value) else ("...", _WHOLE)
        elif value.op in CASTING and is_float(value):
            op, operands = numpy_type(value.dtype).name, value.inputs[:1]
        else:
            op = value.node.op if value.node else ""
            operands = value.inputs if op in _INFIX else tuple(_operands(value))
        budget -= 1
        if budget < 0 or levels == 0 or not op or op in _IN_TWO_PARTS:
            return "...", _WHOLE
        more = [("...", _WHOLE)] if len(operands) > 4 else []
        return _joined(op, [*(spell(each, levels - 1) for each in operands[:4]), *more])

    # One that is too long keeps its outermost operators, and not just its first operands.
    for levels in (_MOST_OPERATORS, 4, 3, 2):
        budget = _MOST_OPERATORS
        text = spell(root, levels)[0]
        if budget >= 0:
            break
    return text
