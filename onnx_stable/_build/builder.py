"""Spells each operation in the model's own opset, in a way that the runtimes take."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

from onnx_stable._analysis.facts import length_along
from onnx_stable._build.node_table import NodeTable
from onnx_stable._graph.constants import is_taken_for_zero, uniform
from onnx_stable._graph.dims import Axes, covers
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64
from onnx_stable._graph.formats import largest, smallest_normal
from onnx_stable._graph.memo import Unsupported
from onnx_stable._graph.shapes import assume_shape, rank_of, shape_of, shape_source
from onnx_stable._graph.values import Body, Context, Reference, Value
from onnx_stable._graph.walks import walk
from onnx_stable._target import Target

END = 2**63 - 1


class Builder(NodeTable):
    def __init__(self, graph: Context, target: Target) -> None:
        super().__init__(graph, target)
        graph.planner = self
        self.is_guarded: dict[Value, bool] = {}  # by a choice that gives NaN on purpose

    # Elementwise

    def arithmetic(self, op: str, a: Value | float, b: Value | float) -> Value:
        if type(a) is not Value or type(b) is not Value:
            a, b = self._operands(a, b)
        is_wide_sum = op == "Add" and a.dtype == FLOAT64 and self.opset >= 8
        if is_wide_sum and any(map(is_taken_for_zero, (a, b))):
            return self.op("Sum", a, b)
        return self._quotient(a, b) if op == "Div" else self.op(op, a, b)

    def _operands(self, a: Value | float, b: Value | float) -> tuple[Value, Value]:
        if isinstance(a, Value):
            return a, b if isinstance(b, Value) else self.constant(b, a.dtype)
        assert isinstance(b, Value)
        return self.constant(a, b.dtype), b

    def maximum(self, a: Value, b: Value | float) -> Value:
        if self.opset >= 8:
            return self.arithmetic("Max", a, b)
        if b == 0:
            return self.op("Relu", a)
        if a.dtype == FLOAT32 and not isinstance(b, Value):
            return self.clip(a, b, math.inf)
        if a.dtype == FLOAT32 and isinstance(b, Value) and shape_of(a) == shape_of(b):
            return self.op("Max", a, b)
        raise Unsupported("its stable form needs the Max of opset 8; export at a newer opset")

    def minimum(self, a: Value, b: Value | float) -> Value:
        return self.arithmetic("Min", a, b) if self.opset >= 8 else -self.maximum(-a, -b)

    def clip(self, x: Value, low: float, high: float) -> Value:
        if self.opset >= 12 or (self.opset == 11 and x.dtype == FLOAT32):
            return self.op("Clip", x, self.constant(low, x.dtype), self.constant(high, x.dtype))
        # A float16 converter adapts a limit that is a tensor, but not one that is an attribute.
        is_adapted = self.opset >= 8 and low > -math.inf and largest(FLOAT16) < high < math.inf
        if self.opset < 11 and x.dtype == FLOAT32 and not is_adapted:
            return self.op("Clip", x, min=float(low), max=float(high))
        if self.opset < 8:
            return self.minimum(self.maximum(x, low), high)
        # With the limits second, onnxscript would make a Clip that this opset does not have.
        return self.arithmetic("Min", high, self.arithmetic("Max", low, x))

    def without_extreme(self, value: Value) -> Value:
        """The same without Max or Min, around which the float16 converter puts Casts.

        It misplaces them in a subgraph, and omits some after an operator that onnx cannot type.
        """
        if value.op not in ("Max", "Min") or len(value.inputs) != 2 or self.opset < 9:
            return value
        (a, b), is_max = value.inputs, value.op == "Max"
        a, b = (a, b) if a.tensor is None else (b, a)
        limit = uniform(b) if b.tensor is not None and not b.tensor.dims else None
        if limit is not None and (self.opset >= 12 or a.dtype == FLOAT32):
            return self.clip(a, *((limit, math.inf) if is_max else (-math.inf, limit)))
        wins = b > a if is_max else b < a
        if limit is None:
            wins = self.op("Or", wins, self.op("Not", is_number(b)))
        return self.where(wins, b, a)

    def where(self, condition: Value, a: Value | float, b: Value | float) -> Value:
        choice = self.op("Where", condition, *self._operands(a, b))
        if any(isinstance(arm, float) and math.isnan(arm) for arm in (a, b)):
            self.is_guarded[choice] = True
        return choice

    def near_zero(
        self, x: Value, edge: float, series: Callable[[Value], Value], elsewhere: Value
    ) -> Value:
        """The series within the edge. `elsewhere` has to be finite there too."""
        is_near = abs(x) < edge
        if self.has("Where") and not self.blends:
            return self.where(is_near, series(x), elsewhere)
        # On mixed data, onnxruntime's Where takes as long as thirty products.
        near = self.cast(is_near, x.dtype)
        return near * series(self.clip(x, -edge, edge)) + (1 - near) * elsewhere

    def one_where(self, condition: Value, dtype: int) -> Value:
        """1 where the condition holds, else 0."""
        if self.blends or not self.has("Where"):
            return self.cast(condition, dtype)
        return self.where(condition, self.constant(1, dtype), 0)

    def keep_where(self, condition: Value, x: Value) -> Value:
        """x where the condition holds, else 0. Before opset 9 a NaN in x stays either way."""
        if self.has("Where"):
            return self.where(condition, x, 0)
        limit = 1 / (1 - self.cast(condition, x.dtype)) - 1
        return self.maximum(self.minimum(x, limit), -limit)

    # Shapes

    def shape(self, value: Value) -> Value:
        shape = shape_of(value)
        sizes = tuple(size for size in shape if isinstance(size, int))
        if isinstance(shape, tuple) and len(sizes) == len(shape) and self.opset >= 9:
            return self.integers(*sizes)
        return self.op("Shape", value)

    def size_along(self, value: Value, axis: int) -> Value:
        """A scalar. A constant where possible, since a GPU leaves shape arithmetic to the CPU."""
        if (known := length_along(shape_of(value), Axes((axis,)))) is not None:
            return self.constant(known, INT64)
        return self.squeeze(self.slice(self.shape(value), 0, axis, axis + 1 or END), (0,))

    def spread(self, value: Value, like: Value) -> Value:
        """Broadcast against another tensor's shape."""
        if covers(shape_of(value), shape_of(like)):
            return value
        return self.op("Expand", value, self.shape(like))

    def slice(self, value: Value, axis: int, start: int, end: int) -> Value:
        if self.opset < 10:
            return self.op("Slice", value, starts=(start,), ends=(end,), axes=(axis,))
        return self.op("Slice", value, *(self.integers(each) for each in (start, end, axis)))

    def squeeze(self, value: Value, axes: tuple[int, ...]) -> Value:
        return self._with_axes("Squeeze", value, self.from_front(axes, rank_of(value)))

    def unsqueeze(self, value: Value, axes: tuple[int, ...]) -> Value:
        rank = rank_of(value)
        return self._with_axes("Unsqueeze", value, self.from_front(axes, rank and rank + len(axes)))

    def _with_axes(self, op: str, value: Value, axes: tuple[int, ...]) -> Value:
        if not axes:
            return value
        if self.opset < 13:
            return self.op(op, value, axes=axes)
        return self.op(op, value, self.integers(*axes))

    @staticmethod
    def from_front(axes: tuple[int, ...], rank: int | None) -> tuple[int, ...]:
        """Negative axes need opset 11, and onnxruntime before 1.32 ignores them if x is empty."""
        return tuple(axis % rank for axis in axes) if rank else axes

    def axis_if_vector(self, operand: Value, axis: int) -> Value:
        """[axis] if a matrix operand turns out to be a vector, else [], for Unsqueeze to take."""
        if self.opset < 13:
            raise Unsupported("the rank of a matrix operand is unknown")
        rank = self.op("Shape", self.op("Shape", shape_source(operand)))
        return self.op("Slice", self.integers(axis), rank - 1, self.integers(1))

    def swap_last_axes(self, value: Value) -> Value:
        rank = rank_of(value)
        if rank is None:
            return self.op("Einsum", value, equation="...ij->...ji")
        return self.op("Transpose", value, perm=(*range(rank - 2), rank - 1, rank - 2))

    # Reductions

    def reduce(
        self, op: str, x: Value, axes: Axes, keep: bool | Reference = True, as_written: bool = False
    ) -> Value:
        """A maximum of the model's own is `as_written`: a runtime drops a NaN by its position."""
        if axes.listed == ():
            return x
        if axes.onward_from is not None:
            raise Unsupported("the axes of this Softmax depend on a rank that is unknown")
        if op == "ReduceMax" and not as_written and not length_along(shape_of(x), axes):
            # onnxruntime 1.17 refuses the maximum of no elements, but not their minimum.
            return -self.reduce("ReduceMin", -x, axes, keep)
        if keep is False and axes.given is None and not length_along(shape_of(x), axes):
            # CUDA refuses to drop an axis that is empty.
            return self._without_ones(self.reduce(op, x, axes, True, as_written), axes)
        attributes: dict[str, Any] = {"keepdims": int(keep) if isinstance(keep, bool) else keep}
        axes_are_input = self.opset >= (13 if op == "ReduceSum" else 18)
        inputs = [x]
        if isinstance(axes.given, Value):
            if not axes_are_input:
                return self._reduce_axis_by_axis(op, x, axes, keep)
            inputs.append(axes.given)
            attributes["noop_with_empty_axes"] = int(axes.empty_is_none)
        elif axes.given and axes_are_input:
            inputs.append(self.op("Constant", value_ints=axes.given))
        elif axes.listed and axes_are_input:
            inputs.append(self.integers(*self.from_front(axes.listed, rank_of(x))))
        elif axes.given or axes.listed:
            attributes["axes"] = axes.given or self.from_front(axes.listed or (), rank_of(x))
        return self.node(op, inputs, attributes)[0]

    def drop_axes(self, kept: Value, axes: Axes, keep: bool | Reference) -> Value:
        """Unless `keep`, remove the axes of size 1 that a reduction left."""
        if keep is True:
            return kept
        if axes.listed is not None and keep is False:
            return self.squeeze(kept, axes.listed)
        return self.reduce("ReduceSum", kept, axes, keep)

    def _without_ones(self, kept: Value, axes: Axes) -> Value:
        if axes.listed is not None:
            return self.squeeze(kept, axes.listed)
        if self.opset < 13:  # where tract refuses a Squeeze without axes
            return assume_shape(self.op("Reshape", kept, self.integers()), ())
        return assume_shape(self.op("Squeeze", kept), ())

    def _reduce_axis_by_axis(self, op: str, x: Value, axes: Axes, keep: bool | Reference) -> Value:
        """From opset 13 to 17 only ReduceSum takes axes at run time."""
        rank, shape = rank_of(x), shape_of(x)
        if rank is None:
            raise Unsupported("its axes and its rank are both unknown; export at opset 18 or newer")
        are_hit = [self._is_among(axis, axes, rank) for axis in range(rank)]
        for axis, is_hit in enumerate(are_hit):
            x = self.where(is_hit, self.op(op, x, axes=(axis,), keepdims=1), x)
        # A Slice would fetch its ends from the GPU, which bars CUDA graphs.
        ones = self.spread(self.constant(1, INT64), x)
        for axis, is_hit in enumerate(are_hit):
            is_later = self.op("CumSum", ones, self.constant(axis, INT64)) > 1
            x = self.where(is_hit & is_later, 0, x)
        # The sum of one element; along an empty axis it is what gives the size 1.
        return self.reduce("ReduceSum", assume_shape(x, shape), axes, keep)

    def _is_among(self, axis: int, axes: Axes, rank: int) -> Value:
        """Does a sum bring a mark one step along this axis to the corner of a 2 x 2 x ... tensor?

        Comparing the axes themselves would copy them to the GPU, which bars CUDA graphs.
        """
        marks = self.integers(*(int(at == 1 << (rank - 1 - axis)) for at in range(1 << rank)))
        sums = self.reduce("ReduceSum", self.op("Reshape", marks, self.integers(*[2] * rank)), axes)
        flat = self.op("Reshape", sums, self.integers(-1))
        return self.op("Gather", flat, self.constant(0, INT64)) > 0

    def normalize(self, op: str, x: Value, axes: Axes) -> Value | None:
        """Softmax or LogSoftmax, if this opset's operator can run over exactly these axes."""
        if axes.onward_from is not None:
            return self.op(op, x, axis=axes.onward_from)
        if self.opset >= 13 and axes.single is not None:
            return self.op(op, x, axis=axes.single)
        if self.opset < 13 and axes.listed and axes.listed == tuple(range(-len(axes.listed), 0)):
            return self.op(op, x, axis=self.from_front(axes.listed, rank_of(x))[0])
        return None

    # Control flow

    def branch(
        self,
        condition: Value,
        then: Sequence[Value],
        otherwise: Sequence[Value],
        outer: Sequence[Value],
    ) -> list[Value]:
        """An If whose `then` is always right. Beyond `outer`, only the branch taken is computed."""
        if not self.target.control_flow:
            raise Unsupported("its stable form needs an If, which --no-control-flow forbids")
        self.has_branched = True
        bodies = {
            "then_branch": Body(tuple(then), tuple(outer)),
            "else_branch": Body(tuple(otherwise), tuple(outer)),
        }
        return _typed_like(self.node("If", [condition], bodies, len(then)), then)


def _typed_like(values: list[Value], models: Sequence[Value]) -> list[Value]:
    for value, model in zip(values, models, strict=True):
        value.dtype = model.dtype
    return values


class InGraph(Protocol):
    @property
    def graph(self) -> Context: ...


def builder_of(part: InGraph) -> Builder:
    return cast(Builder, part.graph.planner)


def exp(x: Value) -> Value:
    return builder_of(x).op("Exp", x)


def log(x: Value) -> Value:
    """OpenCV takes the Log of any Add of an Exp for a Softplus, but not that of a Sum."""
    builder = builder_of(x)
    is_of_an_exp = x.op == "Add" and any(each.op == "Exp" for each in x.inputs)
    is_misread = is_of_an_exp and 1 not in map(uniform, x.inputs)
    if is_misread and builder.opset >= 8 and not builder.target.custom:
        x = builder.op("Sum", *x.inputs)
    return builder.op("Log", x)


def floor(x: Value) -> Value:
    return builder_of(x).op("Floor", x)


def maximum(a: Value, b: Value | float) -> Value:
    return builder_of(a).maximum(a, b)


def minimum(a: Value, b: Value | float) -> Value:
    return builder_of(a).minimum(a, b)


def clip(x: Value, low: float, high: float) -> Value:
    return builder_of(x).clip(x, low, high)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    return builder_of(condition).where(condition, a, b)


def near_zero(x: Value, edge: float, series: Callable[[Value], Value], elsewhere: Value) -> Value:
    return builder_of(x).near_zero(x, edge, series, elsewhere)


def saturated(x: Value) -> Value:
    """x, with the largest finite number for an infinity. A float16 converter adapts that limit."""
    return clip(x, -largest(x.dtype), largest(x.dtype))


def without_zero(size: Value) -> Value:
    """A magnitude, moved into the normal numbers. A float16 converter adapts both limits."""
    return clip(size, smallest_normal(size.dtype), largest(size.dtype))


def is_number(x: Value) -> Value:
    """OpenVINO's IsNaN overwrites its operand with 0 for the nodes that it is fused with."""
    return abs(x) > -1


def without_subnormals(x: Value) -> Value:
    """They have too few digits for a logarithm or a division. Nor is the 0 ever -0."""
    return where(abs(x) < smallest_normal(x.dtype), 0, x)


def unless_nan(x: Value, otherwise: Value) -> Value:
    return where(is_number(x), x, otherwise)


def may_give_up(built: Value) -> bool:
    """Does a new form hold a guard that gives NaN?"""
    if not (known := builder_of(built).is_guarded):
        return False
    planned = walk([built], lambda x: () if x.scope or x in known else x.inputs)
    for each in sorted(planned, key=lambda x: x.serial):
        if each not in known:
            known[each] = not each.scope and any(known[x] for x in each.inputs)
    return known[built]


def keeping_nan(clipped: Value, x: Value) -> Value:
    """NaN where x is, for which OpenVINO's, tract's and OpenCV's Clip give the lower limit."""
    return where(is_number(x), clipped, x) if builder_of(x).has("Where") else clipped


def keeping_its_guard(clipped: Value, x: Value) -> Value:
    """The same, but only for a guard's NaN, so that an ordinary form pays nothing."""
    return keeping_nan(clipped, x) if may_give_up(x) else clipped


def nans_of(x: Value) -> Value:
    """NaN where x is, and otherwise 0."""
    return where(is_number(x), 0, x) if builder_of(x).has("Where") else clip(x, 0, 0)


def with_nans_of(result: Value, elements: Value, axes: Axes, keep: bool | Reference) -> Value:
    """The result, but NaN where any of the elements along the axes is."""
    return result + builder_of(result).reduce("ReduceSum", nans_of(elements), axes, keep)


def is_minus_infinity(x: Value) -> Value:
    """Some runtimes make infinite constants finite, so none is used."""
    return x < -largest(x.dtype)
