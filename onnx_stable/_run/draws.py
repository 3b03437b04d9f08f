"""The one catalogue of ways to draw values. Whoever tries a model or a site chooses among them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from onnx_stable._graph.formats import FORMATS, Format
from onnx_stable._graph.values import Array

# Makes this many values, in float64, for a tensor of this type.
Draw = Callable[[int, Format], Array]
_Option = TypeVar("_Option")


class Draws:
    """Seeded."""

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)

    def pick(self, options: Sequence[_Option]) -> _Option:
        return options[int(self.random.integers(len(options)))]

    def normal(self, centre: float, spread: float) -> Draw:
        return lambda count, _: self.random.normal(centre, spread, count)

    def uniform(self, low: float, high: float) -> Draw:
        return lambda count, _: low + (high / 2 - low / 2) * 2 * self.random.random(count)

    def integers(self, low: int, high: int) -> Draw:
        return lambda count, _: self.random.integers(low, high, count, endpoint=True)

    def among(self, *values: float) -> Draw:
        return lambda count, _: self.random.choice(values, count)

    def zero_or_one(self, count: int, form: Format) -> Array:
        return (self.random.random(count) < 0.7).astype(float)

    def sprinkled(self, value: float, share: float, rest: Draw) -> Draw:
        """This value at one place and in about this share of the others."""

        def draw(count: int, form: Format) -> Array:
            values = rest(count, form)
            values[self.random.random(count) < share] = value
            values[:1] = value
            return values

        return draw

    def opposed(self, size: float) -> Draw:
        def draw(count: int, form: Format) -> Array:
            signs = np.where(self.random.random(count) < self.random.choice((0.25, 0.5)), 1, -1)
            return np.asarray(size * signs + self.random.normal(0, 1, count))

        return draw

    def largest(self, signs: tuple[int, ...]) -> Draw:
        def draw(count: int, form: Format) -> Array:
            shares = self.random.choice((1, 1, 0.9, 0.5, 0), count)
            return np.asarray(form.largest * shares * self.random.choice(signs, count))

        return draw

    def any_exponent(self, count: int, form: Format) -> Array:
        signs = self.random.choice((-1, 1), count)
        return self._scaled(self.random.choice(form.exponents, count), signs)

    def exponents(self, start: int, length: int, first_sign: int) -> Draw:
        """A run of neighbouring exponents, counted from the type's least, with both signs."""

        def draw(count: int, form: Format) -> Array:
            order, every = self.random.permutation(count), np.array(form.exponents)
            chosen = every[np.minimum(start + order // 2 % length, len(every) - 1)]
            return self._scaled(chosen, np.where(order % 2, -first_sign, first_sign))

        return draw

    def near(self, sample: Array, reach: float, *, shuffled: bool = False) -> Array:
        """Each value times a factor within exp(+-reach), though fractions stay within -1 and 1.

        Whole numbers and infinities are labels or masks, so a tensor of them only changes order.
        """
        values = sample.astype(np.float64)
        if shuffled and values.ndim:
            values = self.random.permutation(values)
        finite = values[np.isfinite(values)]
        if (finite == np.round(finite)).all():
            return np.asarray(values.astype(sample.dtype))
        moved = values * np.exp(self.random.uniform(-reach, reach, values.shape))
        moved = np.clip(moved, -1, 1) if np.abs(finite).max() <= 1 else moved
        is_kept = ~np.isfinite(values) | np.isin(values, (-1, 1))
        return FORMATS[sample.dtype].round(np.where(is_kept, values, moved))

    def _scaled(self, exponents: Array, signs: Array) -> Array:
        return np.asarray(np.ldexp(self.random.uniform(1, 2, len(exponents)) * signs, exponents))
