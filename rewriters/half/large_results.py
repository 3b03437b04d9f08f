"""Keeps a float16 site's result in float32 while float16 may not hold it.

onnxruntime's CPU provider runs a float16 chain in float32. A Cast in the middle of it would turn
a value that was finite there into infinity, or take the digits of one that is subnormal.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import without_moves
from onnx_stable._analysis.safeguards import readers_of, results_of
from onnx_stable._build.builder import builder_of, where, with_nans_of
from onnx_stable._build.retyping import unrounded
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32
from onnx_stable._graph.formats import largest
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, CHAINED, CONTRACTIONS
from onnx_stable._graph.shapes import keeps_dims, reduction_axes
from onnx_stable._graph.values import Value
from onnx_stable._graph.walks import walk
from onnx_stable.rewriters.algebra.fallbacks import half_its_digits, or_as_written
from onnx_stable.rewriters.algebra.reading import follows_exponential
from onnx_stable.rewriters.algebra.rounding import (
    can_cancel,
    can_vanish,
    cancels_huge_terms,
    is_magnified,
    least_size,
    needs_its_digits_near_zero,
)
from onnx_stable.rewriters.rule import Finder, Fix

_PRODUCTS = CONTRACTIONS | {"Conv"}
_CARRYING = (CHAINED - {"Softmax"}) | _PRODUCTS | {"Pad"}
_FARTHEST = 8


class Source(NamedTuple):
    fix: Fix
    leaves_float16: bool
    gives_way: bool = False  # to any other site among its readers


SourceAt = Callable[[Value], Source | None]


def _divides_by_little(value: Value) -> bool:
    return value.op in ("Div", "Reciprocal") and can_vanish(value.inputs[-1])


def _is_divided(value: Value) -> bool:
    """By what can be small, as in v / x or v * (1 + 1 / x)."""

    def addends(each: Value) -> tuple[Value, ...]:
        return each.inputs if each.op in (*ADDITIONS, "Neg") else ()

    multiples = results_of(value, ("Mul", "Neg"), _FARTHEST)
    factors = [x for each in multiples[1:] for x in each.inputs if x not in multiples]
    quotients = [x for each in multiples for x in readers_of(each) if x.inputs[-1] is not each]
    return any(map(_divides_by_little, [*quotients, *walk(factors, addends, _FARTHEST)]))


def _matters_if_subnormal(value: Value) -> bool:
    return needs_its_digits_near_zero(value) or _is_divided(value)


def small_source(root: Value, fix: Fix) -> Source:
    """A site that fits float16, but may be subnormal there."""
    return Source(fix, _matters_if_subnormal(root), gives_way=True)


@memoized
def _site(value: Value, source_at: SourceAt) -> Source | None:
    is_open = value.dtype == FLOAT16 and value.same not in builder_of(value).held
    return source_at(value) if is_open else None


@memoized
def _source(value: Value, source_at: SourceAt) -> tuple[Value, int] | None:
    """The site whose size the value may have, and how many nodes back it is."""
    if value.dtype != FLOAT16 or value.op in _PRODUCTS:  # weights stay in float16 from here on
        return None
    if site := _site(value, source_at):
        return (value, 0) if site.leaves_float16 else None
    found = _behind(value, source_at)
    is_small = value.op == "Log" or (found and facts(value).size <= largest(FLOAT16))
    return None if is_small else found


def _behind(value: Value, source_at: SourceAt) -> tuple[Value, int] | None:
    if value.dtype != FLOAT16 or value.op not in _CARRYING:
        return None
    found = next(filter(None, (_source(each, source_at) for each in value.inputs)), None)
    site = found and found[1] < _FARTHEST and _site(found[0], source_at)
    if not found or not site or (site.gives_way and builder_of(value).is_own_site(value)):
        return None
    return found[0], found[1] + 1


def _is_carried(x: Value, source_at: SourceAt) -> bool:
    """A site however small is: a large factor can lift what float16 would flush to 0."""
    return bool(_source(x, source_at) or _site(without_moves(x), source_at))


def _joins_exponentials(value: Value) -> bool:
    operands = {*filter(follows_exponential, value.inputs)}
    return len(operands) > 1 and value.op in ("Div", "MatMul", "Mul")


def _cancels(value: Value) -> bool:
    is_shown = follows_exponential(value) and can_cancel(value) and is_magnified(value)
    return is_shown or cancels_huge_terms(value)


@memoized
def _can_fail_in_float32(value: Value, source_at: SourceAt) -> bool:
    """The readers are still naive, and could make a wrong number of what was NaN in float16."""
    if _site(value, source_at) or not builder_of(value).has("Where"):
        return False
    earlier = (x for x in value.inputs if _is_carried(x, source_at))
    return (
        _joins_exponentials(value)
        or _cancels(value)
        or any(_can_fail_in_float32(x, source_at) for x in earlier)
    )


@memoized
def _wide(value: Value, source_at: SourceAt, gives_up: bool) -> Value:
    """If it `gives_up`, NaN where float32 is not enough either."""
    if site := _site(value, source_at):
        return site.fix.build()
    builder = builder_of(value)

    def operand(x: Value) -> Value:
        if _is_carried(x, source_at):
            return builder.cast(_wide(x, source_at, gives_up), FLOAT32)
        # As the site has it, or errors that cancelled between the two would not.
        return builder.cast(unrounded(x), FLOAT32) if x.dtype == FLOAT16 else x

    operands = [*map(operand, value.inputs)]
    if gives_up and value.op == "Div" and _joins_exponentials(value):
        operands[1] = where(abs(operands[1]) > largest(FLOAT32), math.nan, operands[1])
    result = builder.repeat(value, operands)
    if gives_up and value.op in ("ReduceMax", "ReduceMin"):  # which would pass over a NaN
        result = with_nans_of(result, operands[0], reduction_axes(value), keeps_dims(value))
    if gives_up and _cancels(value):
        naive = (x for x in value.inputs if not _is_carried(x, source_at))
        size = abs(operands[0]) + max(map(least_size, naive), default=0)
        return where(abs(result) > half_its_digits(result, size, FLOAT32), result, math.nan)
    return result


def _built(root: Value, source_at: SourceAt) -> Value:
    gives_up = _can_fail_in_float32(root, source_at)
    result = _wide(root, source_at, gives_up)
    return or_as_written(root, result) if gives_up else result


def carried(source_at: SourceAt, is_mine: Callable[[Value], object] = bool) -> Finder:
    """Finds the last reader that has to be in float32, for the sites of one rule."""

    def find(root: Value) -> Fix | None:
        found = _behind(root, source_at)
        site = found and _site(found[0], source_at)
        if not found or not site or _site(root, source_at) or not is_mine(found[0]):
            return None
        return Fix(
            lambda: _built(root, source_at),
            lambda value: bool(_source(value, source_at)) or site.fix.inside(value),
            remark=" in float32",
        )

    return Finder(find, tuple(sorted(_CARRYING)), frozenset([FLOAT16]), is_carrying=True)
