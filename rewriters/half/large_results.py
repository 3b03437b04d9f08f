"""Keeps a float16 site's result in float32 while float16 may not hold it.

onnxruntime's CPU provider runs a float16 chain in float32. A Cast in the middle of it would turn
a value that was finite there into infinity.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx_stable._analysis.facts import facts
from onnx_stable._analysis.idioms import without_moves
from onnx_stable._build.builder import builder_of
from onnx_stable._build.retyping import unrounded
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32
from onnx_stable._graph.formats import largest
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import CHAINED, CONTRACTIONS
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.rule import Finder, Fix

_PRODUCTS = CONTRACTIONS | {"Conv"}
_CARRYING = (CHAINED - {"Softmax"}) | _PRODUCTS | {"Pad"}
_FARTHEST = 8


class Source(NamedTuple):
    fix: Fix
    leaves_float16: bool


SourceAt = Callable[[Value], Source | None]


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
    return (found[0], found[1] + 1) if found and found[1] < _FARTHEST else None


@memoized
def _wide(value: Value, source_at: SourceAt) -> Value:
    if site := _site(value, source_at):
        return site.fix.build()
    builder = builder_of(value)

    def operand(x: Value) -> Value:
        # A site however small: a large factor can lift what float16 would flush to 0.
        if _source(x, source_at) or _site(without_moves(x), source_at):
            return builder.cast(_wide(x, source_at), FLOAT32)
        # As the site has it, or errors that cancelled between the two would not.
        return builder.cast(unrounded(x), FLOAT32) if x.dtype == FLOAT16 else x

    return builder.repeat(value, [*map(operand, value.inputs)])


def carried(source_at: SourceAt, is_mine: Callable[[Value], object] = bool) -> Finder:
    """Finds the last reader that has to be in float32, for the sites of one rule."""

    def find(root: Value) -> Fix | None:
        found = _behind(root, source_at)
        site = found and _site(found[0], source_at)
        if not found or not site or _site(root, source_at) or not is_mine(found[0]):
            return None
        return Fix(
            lambda: _wide(root, source_at),
            lambda value: bool(_source(value, source_at)) or site.fix.inside(value),
            remark=" in float32",
        )

    return Finder(find, tuple(sorted(_CARRYING)), frozenset([FLOAT16]))
