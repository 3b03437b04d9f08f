"""The one measure of error. It goes element by element, so that nothing hides anything else.

An element's error is its distance from the wanted value over a yardstick: the value's own size or,
in half precision, the spread of its column. Commands choose only the limit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_stable._errors import InputError
from onnx_stable._graph.formats import FORMATS, SINGLE, Format, is_floating
from onnx_stable._graph.operators import CASTING, Layout, family
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Array, Value
from onnx_stable._truth.true_values import MASK

HALF_LIMIT, QUANTISED_LIMIT = 1e-2, 0.25
_SOUND = 10  # times a type's tolerance: two sound runtimes add up long sums in different orders
_ORDINARY = 128  # as the x in x * sigmoid(x), at which the sigmoid is subnormal
_ENOUGH = 8  # values, for their range to tell their spread
_MASK_GAP = 100
_KEEPING_PLACES = family(lambda op: op.layout is Layout.EACH) | CASTING | {"Transpose"}


@dataclass(frozen=True)
class Error:
    """Of one tensor, with its worst element."""

    size: float = 0.0  # infinite for another shape, label or infinity
    name: str = ""
    count: int = 0
    wrong: int = 0
    non_finite: int = 0  # among the wrong ones
    at: tuple[int, ...] | None = None  # None if the shapes differ
    got: Any = None
    want: Any = None

    def __str__(self) -> str:
        if self.at is None:
            return f"its shape is {self.got}, not {self.want}" if self.size else "no value differs"
        got, want = spelled(self.got, self.want)
        worst = f"the worst is {got} at {list(self.at)}, for {want}"
        return f"{self.wrong:,} of {self.count:,} values differ; {worst}"


def spelled(*items: Any) -> list[str]:
    """To seven digits, or to as many more as tell the first from the last."""
    for digits in range(7, 18):
        texts = [f"{x:.{digits}g}" if isinstance(x, float) else repr(x) for x in items]
        if texts[0] != texts[-1] or items[0] == items[-1]:
            break
    return texts


def default_limit(form: Format) -> float:
    return max(HALF_LIMIT, form.tolerance * 4) if form.is_half else _SOUND * form.tolerance


def require_limit(limit: float | None) -> None:
    if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
        raise InputError(f"the greatest error must be a positive number, not {limit!r}")


def tensor_of(result: Any) -> Array:
    """All the numbers of a sequence or a map, as one tensor."""
    if isinstance(result, list | dict):
        parts = map(tensor_of, result.values() if isinstance(result, dict) else result)
        numbers = (each.astype(float).ravel() for each in parts if each.dtype.kind not in "OUS")
        return np.concatenate([np.zeros(0), *numbers])
    return np.zeros(0) if result is None else np.asarray(result)


def distances(got: Array, want: Array) -> Array:
    """Infinite for what is wrongly not finite. Beyond the type's range, infinity is right."""
    if not (is_floating(got) or is_floating(want)) or object in (got.dtype, want.dtype):
        return np.where(got == want, 0, math.inf)
    with np.errstate(all="ignore"):
        distance = np.array(np.abs(np.subtract(got, want, dtype=np.float64)))
        if (odd := ~np.isfinite(distance)).any():
            a, b = got[odd].astype(float), want[odd].astype(float)
            form = FORMATS.get(got.dtype)
            is_beyond = np.abs(b) >= form.largest * (1 - form.tolerance) if form else False
            is_right = (a == b) | (np.isnan(a) & np.isnan(b)) | (is_beyond & (a == b * math.inf))
            distance[odd] = np.where(is_right, 0, math.inf)
    return distance


def errors(got: Array, want: Array, limit: float, spread: Any = None, slack: Any = 0.0) -> Array:
    """For each element. One that is within its `slack` is within the limit."""
    if got.shape != want.shape:
        return np.full(want.shape if want.size else (), math.inf)
    distance = distances(got, want)
    if not (is_floating(got) and is_floating(want)):
        return np.where(np.isinf(slack), 0, np.where(distance > 0, math.inf, 0))
    with np.errstate(all="ignore"):
        size = np.where(np.isfinite(want), np.abs(want, dtype=np.float64), 0)
        yardstick = size if spread is None else spread
        form = max((FORMATS[each.dtype] for each in (got, want)), key=lambda each: each.roundoff)
        if size.max(initial=0) * form.roundoff < 1 and (size == np.rint(size)).all():
            yardstick = np.minimum(yardstick, 0.5 / limit)  # ids and counts
        # No result is nearer than its type allows, and a kernel may flush a subnormal factor.
        least = form.smallest_normal * (2 * form.roundoff if form.is_half else _ORDINARY)
        yardstick = np.maximum(
            yardstick, np.maximum(slack, 2 * form.roundoff * size + least) / limit
        )
        return np.where(np.isinf(distance), distance, distance / yardstick)


def summed_up(name: str, got: Array, want: Array, each: Array, limit: float) -> Error:
    if got.shape != want.shape:
        return Error(math.inf, name, want.size, want.size, 0, None, [*got.shape], [*want.shape])
    if not each.size:
        return Error(name=name)
    at, is_wrong = first_place(each), each > limit
    odd = np.count_nonzero(is_wrong & ~np.isfinite(got)) if is_floating(got) else 0
    shown = (float(x[at]) if is_floating(x) else np.asarray(x[at]).item() for x in (got, want))
    return Error(float(each[at]), name, each.size, int(is_wrong.sum()), int(odd), at, *shown)


def error_of(
    value: Value, got: Any, want: Any, limit: float, spread: Spread | None = None
) -> Error:
    """Without the referee, and so by the spread: a sum that happens to be near 0 is no alarm."""
    got, want = tensor_of(got), tensor_of(want)
    yardstick = (spread or Spread(value).add(want)).of(want)
    return summed_up(value.name, got, want, errors(got, want, limit, yardstick), limit)


def first_place(scores: Array) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(int(np.argmax(scores)), scores.shape))


class Spread:
    """How far the values of each column lie apart, in each piece of a Concat, over some samples."""

    def __init__(self, value: Value) -> None:
        self._value = value
        self._columns: dict[tuple[int, int], tuple[Array, Array, int]] = {}

    def add(self, want: Array) -> Spread:
        for key, _, rows in self._pieces(want):
            low, high, count = self._columns.get(key, (np.array(np.inf), np.array(-np.inf), 0))
            low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
            self._columns[key] = low, high, count + len(rows)
        return self

    def of(self, want: Array) -> Array | None:
        if not is_floating(want):
            return None
        yardstick = np.nan_to_num(np.abs(want, dtype=np.float64), posinf=0)
        for key, place, rows in self._pieces(want):
            low, high, count = self._columns.get(key) or Spread(self._value).add(want)._columns[key]
            ranges = np.where(high - low > SINGLE.tolerance * np.abs(high), high - low, 0)
            # A column that was seen seldom, or is mostly 0, goes partly by the others.
            spread = np.maximum(ranges, ranges.mean() / (_ENOUGH if count >= _ENOUGH else 1))
            along = np.fmax.reduce(rows, 1, keepdims=True) - np.fmin.reduce(rows, 1, keepdims=True)
            spread = spread if ranges.any() else along
            if rows.shape[1] >= _ENOUGH:  # each row may have an offset of its own, as logits do
                spread = np.where(along > 0, np.minimum(spread, along), spread)
            own = yardstick[place]
            is_spread = ((spread > 0) & ~np.isnan(rows)).reshape(own.shape)
            yardstick[place] = np.where(
                is_spread, np.broadcast_to(spread, rows.shape).reshape(own.shape), own
            )
        return np.asarray(yardstick)

    def _pieces(self, want: Array) -> Iterator[tuple[tuple[int, int], Any, Array]]:
        """Each as rows, with NaN for masks and whatever else is not finite."""
        if not (is_floating(want) and want.ndim and want.size):
            return
        for at, place in enumerate(self._places(want.shape)):
            rows = want[place].astype(np.float64).reshape(-1, want[place].shape[-1])
            rows[~np.isfinite(rows)] = np.nan
            if (lowest := np.fmin.reduce(rows, None)) <= MASK:
                is_mask = rows < lowest / 2
                if np.abs(rows).max(initial=0, where=rows >= lowest / 2) * _MASK_GAP < -lowest:
                    rows[is_mask] = np.nan
            yield (at, rows.shape[1]), place, rows

    def _places(self, shape: tuple[int, ...]) -> list[Any]:
        value, axes = self._value.same, [*range(len(shape))]  # where each of its axes ends up
        while value.op in _KEEPING_PLACES or value.op.endswith(
            ("QuantizeLinear", "DequantizeLinear")
        ):
            if value.op == "Transpose":
                order = value.attribute("perm") or range(len(axes))[::-1]
                axes = [axes[at] for at in np.argsort(order)]
            value = value.inputs[0]
        if value.op == "Concat" and -len(shape) <= (axis := value.attribute("axis")) < len(shape):
            shapes = [
                each if isinstance(each, tuple) else () for each in map(shape_of, value.inputs)
            ]
            sizes = [each[axis] if len(each) == len(shape) else None for each in shapes]
            ends = [0, *itertools.accumulate(n for n in sizes if isinstance(n, int) and n)]
            if ends[-1] == shape[axes[axis]]:
                before = (slice(None),) * axes[axis]
                return [(*before, slice(*pair)) for pair in itertools.pairwise(ends)]
        return [...]
