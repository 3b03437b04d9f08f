"""The ways to read a value as a multiple, a sum or a product, whichever operators spell it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from onnx_stable._analysis.idioms import is_float_cast
from onnx_stable._build.builder import builder_of
from onnx_stable._build.retyping import unrounded
from onnx_stable._graph.constants import split_constant, uniform
from onnx_stable._graph.dtypes import FLOAT16, is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, RESHAPING
from onnx_stable._graph.values import Value

_MOVES = RESHAPING | {"Transpose", "Expand"}
_MOST_READINGS = 12


class Multiple(NamedTuple):
    """scale * core, rearranged by the moves, outermost first."""

    scale: float
    core: Value
    moves: tuple[Value, ...] = ()
    passed: tuple[Value, ...] = ()  # the values between the one that was read and its core

    @property
    def identity(self) -> Hashable:
        """Equal for tensors that differ by their scales and by broadcasting alone."""
        moves = (move for move in self.moves if move.op != "Expand")
        return self.core, *((m.op, m.inputs[1:], m.node and m.node.settings) for m in moves)

    def part(self, value: Value) -> Multiple:
        """An operand of the core, seen from where the core is seen."""
        inner = multiple(value)
        return inner._replace(moves=self.moves + inner.moves) if self.moves else inner

    def planned(self, dtype: int, *, is_unrounded: bool = False) -> Value:
        builder = builder_of(self.core)
        if is_unrounded and self.core.dtype == FLOAT16:
            return self.moved(builder.cast(unrounded(self.core), dtype) * self.scale)
        # The model may hold the very product, with its own rounding.
        held = (each for each in self.passed if multiple(each)[:3] == self[:3])
        if (known := next(held, None)) is not None:
            return builder.cast(known, dtype)
        return self.moved(builder.cast(self.core, dtype) * self.scale)

    def moved(self, value: Value) -> Value:
        """Another tensor in the core's place."""
        builder = builder_of(self.core)
        for move in reversed(self.moves):
            whole = value if move.op == "Expand" else builder.spread(value, move.inputs[0])
            value = builder.repeat(move, [whole, *move.inputs[1:]])
        return value


def finite_constant(value: Value) -> float | None:
    number = uniform(value)
    return number if number is not None and math.isfinite(number) else None


@memoized
def multiple(value: Value) -> Multiple:
    factor, source = scaling(value) if is_float(value) else (0.0, value)
    if not factor:
        return Multiple(1.0, value)
    scale, core, moves, passed = multiple(source)
    if len(passed) > _MOST_READINGS or not 0 < abs(scale * factor) < math.inf:
        return Multiple(1.0, value)
    return Multiple(scale * factor, core, (value,) * (value.op in _MOVES) + moves, (value, *passed))


def scaling(value: Value) -> tuple[float, Value]:
    """(c, x) if the value is c * x, but for its type and layout. Otherwise c is 0."""
    op, inputs = value.op, value.inputs
    if op == "Neg" or op in _MOVES or is_float_cast(value):
        return -1.0 if op == "Neg" else 1.0, inputs[0]
    if op in ("Mul", "Div", "Add", "Sub") and (split := split_constant(value)):
        number, other = split
        if op == "Mul" or (op == "Div" and other is inputs[0] and number):
            return number if op == "Mul" else 1 / number, other
        if op != "Div" and number == 0:
            return -1.0 if op == "Sub" and other is inputs[1] else 1.0, other
    return 0.0, value


class Reading(NamedTuple):
    """constant + sum(weight * part), or constant * product(part ^ weight). No part has a scale."""

    constant: float
    parts: tuple[tuple[float, Multiple], ...]
    opened: tuple[Value, ...] = ()


def sums(whole: Multiple) -> Sequence[Reading]:
    """The core as a sum, opened further and further."""
    return _seen_from(whole, _readings(whole.core, _open_sum, 0.0))


def products(whole: Multiple) -> Sequence[Reading]:
    """The core as a product, opened further and further."""
    return _seen_from(whole, _readings(whole.core, _open_product, 1.0))


def _seen_from(whole: Multiple, readings: list[Reading]) -> Sequence[Reading]:
    if not whole.moves:
        return readings
    return [
        reading._replace(
            parts=tuple((w, p._replace(moves=whole.moves + p.moves)) for w, p in reading.parts)
        )
        for reading in readings
    ]


@memoized
def _readings(
    core: Value, open_part: Callable[[Reading, int], Reading | None], neutral: float
) -> list[Reading]:
    found = [Reading(neutral, ((1.0, Multiple(1.0, core)),))]
    for reading in found:
        for at in range(len(reading.parts)):
            opened = open_part(reading, at) if len(found) < _MOST_READINGS else None
            if opened and all(opened[:2] != each[:2] for each in found):
                found.append(opened)
    return found


def _open_sum(reading: Reading, at: int) -> Reading | None:
    weight, part = reading.parts[at]
    value = part.core
    if value.op not in ADDITIONS or not is_float(value):
        return None
    constant, parts = reading.constant, []
    for position, operand in enumerate(value.inputs):
        signed = -weight if value.op == "Sub" and position else weight
        if (number := finite_constant(operand)) is not None:
            constant += signed * number
        else:
            inner = part.part(operand)
            parts.append((signed * inner.scale, inner._replace(scale=1.0)))
    return _with(reading, at, constant, parts)


def _open_product(reading: Reading, at: int) -> Reading | None:
    power, part = reading.parts[at]
    value = part.core
    powers = {"Mul": (1, 1), "Div": (1, -1), "Reciprocal": (-1,), "Sqrt": (0.5,)}.get(value.op, ())
    if value.op == "Pow" and (number := finite_constant(value.inputs[1])):
        powers = (number,)
    # sqrt(a * b) is not sqrt(a) * sqrt(b) when both are negative, nor is sqrt(a^2) just a.
    if not powers or not is_float(value) or (power % 1 and powers != (-1,)):
        return None
    constant, parts = reading.constant, []
    for own, operand in zip(powers, value.inputs, strict=False):
        inner, number = part.part(operand), finite_constant(operand)
        scale = inner.scale if number is None else number
        if scale < 0 and own * power % 1:  # the sign has to stay under the root
            parts.append((own * power, inner))
            continue
        if not scale or abs(own * power * math.log(abs(scale))) > 300:
            return None
        constant *= scale ** (own * power)
        if number is None:
            parts.append((own * power, inner._replace(scale=1.0)))
    return _with(reading, at, constant, parts)


def _with(
    reading: Reading, at: int, constant: float, parts: list[tuple[float, Multiple]]
) -> Reading:
    """Equal parts are joined, so x * x is x ^ 2."""
    joined: dict[Hashable, tuple[float, Multiple]] = {}
    for weight, part in (*reading.parts[:at], *parts, *reading.parts[at + 1 :]):
        so_far, first = joined.get(key := (part.scale, part.identity), (0.0, part))
        joined[key] = so_far + weight, first
    opened = reading.parts[at][1]
    kept = tuple(item for item in joined.values() if item[0])
    return Reading(constant, kept, (*reading.opened, *opened.passed, opened.core))
