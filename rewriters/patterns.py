"""Patterns: an identity stated once, which matches every spelling of it.

`(1 + X) ** 0.5 - 1` matches whatever equals a multiple of it, through Casts, reshaping, operand
order, `x * x` or `Pow`, `Div` or `Reciprocal`, `Sub` or `Add(Neg)`, and constants on either side.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_stable._analysis.safeguards import gives_way_near_zero, is_safeguarded
from onnx_stable._build.builder import builder_of
from onnx_stable._graph.dims import covers
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.memo import memoized
from onnx_stable._graph.operators import ADDITIONS, POINTWISE
from onnx_stable._graph.shapes import shape_of
from onnx_stable._graph.values import Value
from onnx_stable.rewriters.rule import Finder, Fix, one_of
from onnx_stable.rewriters.spellings import Multiple, multiple, products, sums


class Match(NamedTuple):
    """The value is `scale` times the pattern, with these tensors for its variables."""

    bound: dict[Pattern, Multiple]
    inside: tuple[Value, ...] = ()
    scale: float = 1.0

    def through(self, *values: Value) -> Match:
        return Match(self.bound, self.inside + values, self.scale)

    def scaled(self, scale: float) -> Match:
        return Match(self.bound, self.inside, scale)


class Pattern:
    roots: tuple[str, ...] = ()  # the operators that can end it
    needs: frozenset[str] = frozenset()  # operators that every spelling holds

    def matches(self, given: Multiple, scale: float | None, so_far: Match) -> Iterator[Match]:
        """Each way in which `given` is `scale` times this pattern, or any multiple for None."""
        raise NotImplementedError

    def match(self, value: Value) -> Match | None:
        return next(self.matches(multiple(value), None, Match({})), None)

    def __add__(self, other: Pattern | float) -> Pattern:
        a, b = _as_sum(self), _as_sum(other)
        return _Sum(a.constant + b.constant, a.parts + b.parts)

    def __radd__(self, other: float) -> Pattern:
        return self + other

    def __neg__(self) -> Pattern:
        return self * -1

    def __sub__(self, other: Pattern | float) -> Pattern:
        return self + -other

    def __rsub__(self, other: float) -> Pattern:
        return -self + other

    def __mul__(self, other: Pattern | float) -> Pattern:
        if isinstance(other, Pattern):
            return _Product(_as_product(self).parts + _as_product(other).parts)
        whole = _as_sum(self)
        return _Sum(whole.constant * other, tuple((w * other, part) for w, part in whole.parts))

    def __rmul__(self, other: float) -> Pattern:
        return self * other

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return self * other**-1

    def __rtruediv__(self, other: float) -> Pattern:
        return self**-1 if other == 1 else self**-1 * other

    def __pow__(self, power: float) -> Pattern:
        parts = ((1.0, self),) if power % 1 else _as_product(self).parts
        return _Product(tuple((own * power, part) for own, part in parts))

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)


def _agree(a: float, b: float | None) -> bool:
    """A constant is 1 only if it is exactly 1: this allows for our own float64 rounding alone."""
    return b is None or math.isclose(a, b, rel_tol=1e-14)


class Variable(Pattern):
    """Any tensor, or any whose core passes the test. Each use stands for the same one."""

    def __init__(self, test: Callable[[Value], object] | None = None, *roots: str) -> None:
        self._test, self.roots = test, roots

    def matches(self, given: Multiple, scale: float | None, so_far: Match) -> Iterator[Match]:
        if known := so_far.bound.get(self):
            if known.identity == given.identity and _agree(given.scale / known.scale, scale):
                yield so_far.through(*given.passed).scaled(given.scale / known.scale)
        elif self._test is None or self._test(given.core):
            scale = given.scale if scale is None else scale
            bound = so_far.bound | {self: given._replace(scale=given.scale / scale)}
            yield Match(bound, so_far.inside + given.passed, scale)


X, Y, Z = Variable(), Variable(), Variable()


class Call(Pattern):
    """An elementwise operator on these patterns."""

    def __init__(self, op: str, *arguments: Pattern) -> None:
        self.roots, self._arguments = (op,), arguments
        self.needs = frozenset([op]).union(*(each.needs for each in arguments))

    def matches(self, given: Multiple, scale: float | None, so_far: Match) -> Iterator[Match]:
        core = given.core
        if core.op not in self.roots or not _agree(given.scale, scale):
            return
        operands = [given.part(each) for each in core.inputs]
        orders = itertools.permutations(operands) if core.op in ("Max", "Min") else [operands]
        for order in orders if len(operands) == len(self._arguments) else ():
            pairs = [(*pair, 1.0) for pair in zip(self._arguments, order, strict=True)]
            for found in _all_of(pairs, so_far.through(*given.passed, core)):
                yield found.scaled(given.scale)


def _all_of(pairs: Sequence[tuple[Pattern, Multiple, float]], so_far: Match) -> Iterator[Match]:
    if not pairs:
        yield so_far
        return
    pattern, given, scale = pairs[0]
    for found in pattern.matches(given, scale, so_far):
        yield from _all_of(pairs[1:], found)


@dataclass(eq=False)
class _Sum(Pattern):
    constant: float
    parts: tuple[tuple[float, Pattern], ...]

    def __post_init__(self) -> None:
        self._is_multiple = not self.constant and len(self.parts) == 1
        self.roots = self.parts[0][1].roots if self._is_multiple else ADDITIONS
        self.needs = frozenset().union(*(part.needs for _, part in self.parts))

    def matches(self, given: Multiple, scale: float | None, so_far: Match) -> Iterator[Match]:
        for constant, parts, opened in sums(given)[: 1 if self._is_multiple else None]:
            if len(parts) != len(self.parts) or bool(constant) != bool(self.constant):
                continue
            own = constant * given.scale / self.constant if constant else scale
            if own is not None and not _agree(own, scale):
                continue
            for order in itertools.permutations(parts):
                first, *others = (p._replace(scale=w * given.scale) for w, p in order)
                weight, pattern = self.parts[0]
                start = so_far.through(*given.passed, *opened)
                for found in pattern.matches(first, own and own * weight, start):
                    k = found.scale / weight
                    rest = [(p, g, k * w) for (w, p), g in zip(self.parts[1:], others, strict=True)]
                    yield from (each.scaled(k) for each in _all_of(rest, found))


@dataclass(eq=False)
class _Product(Pattern):
    parts: tuple[tuple[float, Pattern], ...]

    def __post_init__(self) -> None:
        powers: dict[Pattern, float] = {}
        for power, part in self.parts:
            powers[part] = powers.get(part, 0) + power
        # A bare variable comes last, where it takes up whatever constant is left over.
        ordered = sorted(powers, key=lambda part: isinstance(part, Variable))
        self.parts = tuple((powers[part], part) for part in ordered)
        has_root = any(power % 1 for power, _ in self.parts)
        self.roots = ("Mul", "Div", "Pow", "Reciprocal", *["Sqrt"] * has_root)
        self.needs = frozenset().union(*(part.needs for _, part in self.parts))

    def matches(self, given: Multiple, scale: float | None, so_far: Match) -> Iterator[Match]:
        for constant, parts, opened in products(given):
            for order in itertools.permutations(parts) if len(parts) == len(self.parts) else ():
                if all(a[0] == b[0] for a, b in zip(order, self.parts, strict=True)):
                    start = so_far.through(*given.passed, *opened).scaled(constant * given.scale)
                    yield from self._from(0, [part for _, part in order], scale, start)

    def _from(
        self, at: int, given: list[Multiple], scale: float | None, so_far: Match
    ) -> Iterator[Match]:
        if at == len(given):
            yield so_far
            return
        power, pattern = self.parts[at]
        wishes = (
            [None] if scale is None or at < len(given) - 1 else _roots(scale / so_far.scale, power)
        )
        for wish in wishes:
            for found in pattern.matches(given[at], wish, so_far):
                if found.scale > 0 or not power % 1:
                    found = found.scaled(so_far.scale * found.scale**power)
                    yield from self._from(at + 1, given, scale, found)


def _roots(number: float, power: float) -> Sequence[float | None]:
    """The real solutions of x ^ power = number."""
    size = abs(number) ** (1 / power)
    if power % 2 == 1:
        return [math.copysign(size, number)]
    return [] if number < 0 else [size] if power % 1 else [size, -size]


class _Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self._choices = choices
        self.roots = tuple(dict.fromkeys(op for each in choices for op in each.roots))
        self.needs = frozenset.intersection(*(each.needs for each in choices))

    def matches(self, given: Multiple, scale: float | None, so_far: Match) -> Iterator[Match]:
        for choice in self._choices:
            yield from choice.matches(given, scale, so_far)


class When(Pattern):
    """The pattern, where the value that ends it passes the test."""

    def __init__(self, pattern: Pattern, test: Callable[[Value], object]) -> None:
        self._pattern, self._test = pattern, test
        self.roots, self.needs = pattern.roots, pattern.needs

    def matches(self, given: Multiple, scale: float | None, so_far: Match) -> Iterator[Match]:
        if self._test(given.core):
            yield from self._pattern.matches(given, scale, so_far)


class After(Pattern):
    """A multiple of the source, or anything made from one by the steps that `sources` allows."""

    def __init__(
        self, source: Pattern, sources: Callable[[Value], Iterable[Value]], *roots: str
    ) -> None:
        self._source, self._sources = source, sources
        self.roots, self.needs = (*source.roots, *roots), source.needs

    def matches(self, given: Multiple, scale: float | None, so_far: Match) -> Iterator[Match]:
        if _is_after(given.core, self):
            yield so_far.through(*given.passed, given.core).scaled(scale or 1.0)

    def holds(self, value: Value) -> bool:
        return _is_after(multiple(value).core, self)


@memoized
def _is_after(core: Value, pattern: After) -> bool:
    if core.op in pattern._source.roots and pattern._source.match(core):
        return True
    return any(map(pattern.holds, pattern._sources(core)))


def _as_sum(pattern: Pattern | float) -> _Sum:
    if not isinstance(pattern, Pattern):
        return _Sum(pattern, ())
    return pattern if isinstance(pattern, _Sum) else _Sum(0.0, ((1.0, pattern),))


def _as_product(pattern: Pattern) -> _Product:
    return pattern if isinstance(pattern, _Product) else _Product(((1.0, pattern),))


def in_shape_of(root: Value, result: Value, inside: Container[Value]) -> Value:
    """A constant or an Expand that the pattern saw through may have been what gave the shape."""
    builder, waiting = builder_of(root), [root]
    for value in waiting:
        if covers(shape_of(result), shape_of(value)):
            continue
        if value.op in POINTWISE and (value is root or value in inside):
            waiting += (each for each in value.inputs if each is not value.graph.absent)
        else:
            result = builder.spread(result, value)
    return result


def replaces(
    pattern: Pattern,
    when: Callable[[Match], object] | None = None,
    only_if: Callable[[Value], object] | None = None,
    *,
    is_unrounded: bool = False,
) -> Callable[[Callable[..., Value]], Finder]:
    """Make a finder of the function that computes the pattern safely from X, Y and Z.

    If it `is_unrounded`, they come with the digits that float16 has rounded off them.
    """

    def finder(stable: Callable[..., Value]) -> Finder:
        def find(root: Value) -> Fix | None:
            whole = multiple(root)
            if whole.core is not root or not is_float(root):
                return None  # the site is the value inside
            found = next(filter(when, pattern.matches(whole, None, Match({}))), None)
            if found is None or gives_way_near_zero(root):
                return None
            if any(each.op == "Log" and is_safeguarded(each) for each in found.inside):
                return None
            return _fix(
                root, found, lambda *operands: stable(*operands) * found.scale, is_unrounded
            )

        return Finder(find, pattern.roots, frozenset(sorted(pattern.needs)[:1]), only_if=only_if)

    return finder


def replaces_log_of(pattern: Pattern) -> Callable[[Callable[..., Value]], Finder]:
    """The same for the logarithm of any positive multiple of the pattern."""

    def finder(stable: Callable[..., Value]) -> Finder:
        def find(root: Value) -> Fix | None:
            matches = pattern.matches(multiple(root.inputs[0]), None, Match({}))
            found = next((each for each in matches if each.scale > 0), None)
            if found is None or gives_way_near_zero(root):
                return None
            return _fix(root, found, lambda *operands: stable(*operands) + math.log(found.scale))

        return Finder(find, ("Log",))

    return finder


def _fix(
    root: Value, found: Match, stable: Callable[..., Value], is_unrounded: bool = False
) -> Fix:
    operands = [found.bound[each] for each in (X, Y, Z) if each in found.bound]
    dtype = builder_of(root).working_type(root, *(each.core for each in operands))

    def build() -> Value:
        given = (each.planned(dtype, is_unrounded=is_unrounded) for each in operands)
        return in_shape_of(root, stable(*given), found.inside)

    return Fix(build, one_of(*found.inside))
