"""Products, powers and determinants of plain tensors, as scaled values.

Each is the runtime's own result while that is sound, so only lost values change.
"""

from __future__ import annotations

import math

from onnx_stable._build.builder import builder_of, floor, log, minimum, where, without_zero
from onnx_stable._build.forms.scaled import Scaled
from onnx_stable._graph.dims import Axes
from onnx_stable._graph.dtypes import FLOAT64
from onnx_stable._graph.formats import SINGLE, format_of, largest
from onnx_stable._graph.shapes import keeps_dims, reduction_axes
from onnx_stable._graph.values import Value

OPERATORS = frozenset(["Det", "Pow", "ReduceProd"])
_FEWEST_ROUNDINGS = 16
_LARGEST_LIFT = 4.0  # of an entry, as a logarithm


def scaled_result(value: Value, x: Value) -> Scaled:
    """Of one of the operators, whose first operand is x in the working type."""
    builder, dtype = builder_of(value), x.dtype
    rest = [builder.cast(each, dtype) if value.op == "Pow" else each for each in value.inputs[1:]]
    naive = builder.repeat(value, [x, *rest])
    if value.op == "Det":
        factors = _row_factors(x, naive)
        small, scale = (
            x * factors,
            -builder.reduce("ReduceSum", log(factors), Axes((-2, -1)), False),
        )
    elif value.op == "Pow":
        small, scale = builder.op("Sign", x), log(abs(x)) * rest[0]
    else:
        small = builder.op("Sign", x)
        scale = builder.reduce("ReduceSum", log(abs(x)), reduction_axes(value), keeps_dims(value))
    rescaled = builder.repeat(value, [small, *rest])
    is_lost = abs(abs(naive) - without_zero(abs(naive))) > 0
    if value.op == "Det":  # a row of zeros can make the others too large
        is_lost &= abs(rescaled) < largest(dtype)
    elif value.op == "ReduceProd":  # a normal result may have been subnormal on its way
        sizes = builder.reduce(
            "ReduceSum", abs(log(abs(x))), reduction_axes(value), keeps_dims(value)
        )
        noise = (sizes + _FEWEST_ROUNDINGS) * (8 * (format_of(dtype) or SINGLE).roundoff)
        is_lost = builder.op("Or", is_lost, abs(log(abs(naive)) - scale) > noise)
    return Scaled(where(is_lost, rescaled, naive), where(is_lost, scale, 0))


def _row_factors(matrix: Value, naive: Value) -> Value:
    """They bring Hadamard's bound on the determinant near the top of the range."""
    builder, last = builder_of(matrix), Axes((-1,))
    order = builder.cast(builder.size_along(matrix, -1), matrix.dtype)
    peak = without_zero(builder.reduce("ReduceMax", abs(matrix), last))
    lengths = log(without_zero(builder.reduce("ReduceL2", matrix / peak, last))) + log(peak)
    # Rows of one length give better pivots, but other pivots might not find a singular matrix's 0.
    overflows = builder.unsqueeze(abs(naive), (-2, -1)) > 1
    level = where(overflows, lengths, builder.reduce("ReduceMean", lengths, Axes((-2,))))
    lift = minimum((700 if matrix.dtype == FLOAT64 else 80) / order, _LARGEST_LIFT)
    # A power of two changes no rounding.
    doublings = floor(builder.clip(lift - level, -80, 80) * (1 / math.log(2)))
    return without_zero(builder.arithmetic("Pow", 2, doublings))
