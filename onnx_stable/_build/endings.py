"""Replacements whose last node onnxruntime would mistreat. Each gets a copy after it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Container, Mapping

from onnx_stable._build.builder import builder_of
from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dtypes import FLOAT16, HALVES
from onnx_stable._graph.operators import CASTING
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk

_LAYER_NORM_OPSET = 17
_READERS_IN_A_NORM = 2  # the mean, and the subtraction of it


def _beside(root: Value, *readers: str) -> list[Value]:
    nodes = (node for node in root.same.readers if node.op in readers)
    return [x for node in nodes for x in node.inputs if x is not root.same]


def _standardised(value: Value) -> Value | None:
    """x, for Cast((x - mean) / Sqrt(...))."""
    quotient = value.inputs[0] if value.op == "Cast" else value
    is_norm = quotient.op == "Div" and [x.op for x in quotient.inputs] == ["Sub", "Sqrt"]
    return quotient.inputs[0].inputs[0] if is_norm else None


class Endings:
    def __init__(self, replacements: Mapping[Value, Value]) -> None:
        self._replacements = replacements

    def safe(self, root: Value, written: Container[Value]) -> Value:
        """The root's replacement, given the values that have a name already."""
        builder, value = builder_of(root), self._replacements[root]
        if self._rounds_a_choice(root) or self._fuses_two_types(root):
            value = builder.copy(value)
        # Dropping an Identity or an idle Expand before a product with 1 / x breaks the model.
        if any(x.op == "Div" and uniform(x.inputs[0]) == 1 for x in _beside(root, "Mul")):
            while value.scope is not None or value in written or value.op == "Expand":
                value = builder.copy(value)
        return value

    @staticmethod
    def _rounds_a_choice(root: Value) -> bool:
        """After a Cast, the CPU provider would round a choice's other operand to float16."""
        others = _beside(root, "Max", "Min", "Where", "Concat") if root.dtype == FLOAT16 else ()
        return any(x.step and x.dtype == FLOAT16 for x in others)

    def _fuses_two_types(self, root: Value) -> bool:
        """A float32 norm and its half weights become one LayerNormalization, which has one type.

        That loads only if the norm starts with a Cast of its own, which is then fused too.
        """
        if root.dtype not in HALVES or root.graph.opset < _LAYER_NORM_OPSET:
            return False
        x = _standardised(self._replacements[root]) if _beside(root, "Mul") else None
        if x is None or x.op != "Cast":
            return x is not None
        narrow = x.inputs[0]
        # Equal Casts are merged first, and a function or a custom op may start with one.
        is_shared = self._readings[x] > _READERS_IN_A_NORM or self._readings[narrow] > 1
        is_shared |= any(n.op in CASTING or "::" in n.op for n in narrow.same.readers)
        return is_shared or narrow in self._replacements or narrow.dtype != root.dtype

    @functools.cached_property
    def _readings(self) -> Counter[Value]:
        planned = walk(self._replacements.values(), lambda x: () if x.scope else x.inputs)
        return Counter(each for value in planned if not value.scope for each in value.inputs)
