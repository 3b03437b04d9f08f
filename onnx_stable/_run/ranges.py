"""Measures how large each float32 tensor gets while a model runs, and what each node costs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_stable._graph.formats import is_floating
from onnx_stable._graph.operators import Inside, traits
from onnx_stable._graph.values import Array, Node, Value
from onnx_stable._run.interpreter import Observer


class Range(NamedTuple):
    """Of the finite elements. Each figure is the greatest that any sample gave."""

    peak: float = 0.0
    typical: float = 0.0  # the root mean square

    @classmethod
    def of(cls, array: Array) -> Range:
        flat = array.ravel()
        peak = _peak(flat)
        if not math.isfinite(peak):
            flat = flat[np.isfinite(flat)]
            peak = _peak(flat)
        if not peak:
            return cls()
        if not 1e-12 < peak < 1e12:  # float32 would not hold the squares
            flat = flat.astype(np.float64)
        # Not by BLAS, whose threads take ten times as long on a busy machine.
        return cls(peak, math.sqrt(float(np.einsum("i,i", flat, flat)) / flat.size))


def _peak(flat: Array) -> float:
    return float(np.maximum(flat.max(initial=0), -flat.min(initial=0)))


class Survey(Observer):
    """Gathers its figures over all the runs that it is shown."""

    def __init__(self) -> None:
        self.ranges: dict[Value, Range] = {}
        self.reached: set[Node] = set()
        self.flops: Counter[Node] = Counter()
        self.inside: dict[Node, float] = {}  # the peak of what a kernel may store

    def saw(self, value: Value, result: Any) -> None:
        is_known = value.tensor is not None and value in self.ranges
        if not is_known and is_floating(result) and result.dtype == np.float32:
            self.ranges[value] = Range(*map(max, self.ranges.get(value, Range()), Range.of(result)))

    def ran(self, step: Node, arguments: list[Any], results: Sequence[Any]) -> None:
        self.reached.add(step)
        if flops := flops_of(step, arguments, results[0]):
            self.flops[step] += flops
        kind = traits(step.op).inside
        if kind and kind is not Inside.RUNNING and is_floating(arguments[0]) and arguments[0].size:
            peak = _peak_inside(kind, step, arguments, results[0])
            self.inside[step] = max(self.inside.get(step, 0), peak)


def _peak_inside(kind: Inside, step: Node, arguments: list[Any], result: Any) -> float:
    x = arguments[0].astype(np.float64)
    if kind is Inside.SCORES:
        return _peak_score(step, x, arguments[1])
    if "Skip" in step.op:
        return float(np.square(x + arguments[1]).sum(-1).max())
    if kind is Inside.SQUARES:
        return Range.of(result).peak ** 2
    if step.op == "ReduceLogSum":
        return math.exp(min(float(result.max()), 700))
    if step.op == "ReduceMean":
        return float(x.size // result.size * max(Range.of(result).peak, 1))
    groups = len(x) * step.attributes.get("num_groups", 0) or 1
    return float(x.size // groups * max(Range.of(x).typical, 1))


def _peak_score(step: Node, queries: Array, second: Any) -> float:
    """A bound, from the longest query and key of any head."""
    keys = second if is_floating(second) else queries
    if step.op == "com.microsoft::Attention":  # it makes both from its input and a weight
        queries = keys = queries @ second
    heads = step.attributes.get("num_heads") or step.attributes.get("q_num_heads", 1)
    width = queries.shape[-1] if queries.ndim > 3 else math.gcd(queries.shape[-1], keys.shape[-1])
    width = math.gcd(width, queries.shape[-1] // (1 if queries.ndim > 3 else heads))
    lengths = (np.linalg.norm(each.reshape(-1, width), axis=1).max() for each in (queries, keys))
    return float(math.prod(lengths))


def flops_of(step: Node, arguments: list[Any], result: Any) -> int:
    """Exact for the products, and an estimate for any other operator that is not light."""
    op, given = step.op.rpartition("::")[2].removeprefix("Fused"), arguments[:1]
    if not (given and isinstance(x := given[0], np.ndarray) and isinstance(result, np.ndarray)):
        return 0
    if op in ("MatMul", "Gemm", "MatMulNBits", "MatMulInteger", "QLinearMatMul"):
        return 2 * int(result.size * x.shape[-2 if step.attributes.get("transA") else -1])
    if op in ("Conv", "ConvTranspose"):
        return 2 * int((result if op == "Conv" else x).size * math.prod(arguments[1].shape[1:]))
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    if op == "Einsum":
        terms = step.attributes["equation"].replace(" ", "").partition("->")[0].split(",")
        sizes: dict[object, int] = {}
        for term, array in zip(terms, arrays, strict=True):
            before, _, after = term.partition("...")
            labels = [*before, *range(len(before) + len(after) - array.ndim, 0), *after]
            sizes |= zip(labels, array.shape, strict=True)
        return 2 * math.prod(sizes.values()) if len(terms) > 1 else 0
    # Each row of the first input is taken to meet all of every other large one.
    is_weighted = any(v.tensor is not None and len(v.tensor.dims) > 1 for v in step.reads)
    if traits(step.op).is_heavy or ("::" in step.op and is_weighted):
        rows = x.size // max(x.shape[-1], 1) if x.ndim else 1
        return 2 * rows * sum(int(each.size) for each in arrays[1:] if each.ndim > 1)
    return 0
