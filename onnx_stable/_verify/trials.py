"""The inputs with which a site is driven."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_stable._graph.formats import FORMATS
from onnx_stable._graph.values import Array
from onnx_stable._run.bounds import Bounds
from onnx_stable._run.draws import Draw, Draws

ORDINARY = "ordinary values"
_MOST_DISTINCT = 128  # a larger tensor repeats a few values, which costs the referee nothing
_PALETTE = 24
_ENOUGH_POINTS = 3000
# Around these, sigmoid saturates or exp leaves the range of one of the types.
_EDGES = (6, 11, 17, 37, 88, 104, 250, 709, 745, 1e4, 1e8)


@dataclass(frozen=True)
class Trial:
    kind: str
    feeds: dict[str, Array]
    focus: tuple[str, ...]  # the inputs that got the hard values


class Trials:
    """Seeded. However few are taken, they are spread over all the kinds."""

    def __init__(self, samples: Mapping[str, Array], driven: Sequence[str], bounds: Bounds) -> None:
        self._samples, self._driven, self._bounds = samples, tuple(driven), bounds
        self._draws = Draws()
        self._random = self._draws.random

    def plain(self) -> Trial:
        """Values at which nearly any formula is defined and well behaved."""
        return self._trial(ORDINARY, self._draws.uniform(0.1, 0.9), self._driven)

    def __iter__(self) -> Iterator[Trial]:
        """Every kind of input, and again with other values while the points are few."""
        yield self.plain()
        size = max((self._samples[name].size for name in self._driven), default=_ENOUGH_POINTS)
        points = 0
        while points < _ENOUGH_POINTS:
            for trial in self._round():
                points += max(size, 1)
                yield trial

    def _round(self) -> Iterator[Trial]:
        focuses = [(name,) for name in self._driven] if len(self._driven) > 1 else []
        streams = [
            self._stream(kind, draws, focus)
            for focus in (self._driven, *focuses)
            for kind, draws in self._kinds(focus).items()
        ]
        for batch in itertools.zip_longest(*streams, self._mirrored()):
            yield from filter(None, batch)

    def _stream(self, kind: str, draws: Sequence[Draw], focus: tuple[str, ...]) -> Iterator[Trial]:
        for at in self._random.permutation(len(draws)):
            yield self._trial(kind, draws[at], focus)

    def _mirrored(self) -> Iterator[Trial]:
        """Each input is large where the next is small, so only their products are in range."""
        if len(self._driven) < 2:
            return
        for size, axes in itertools.product((60, 400, 5), ((-1, -2), (-1, -1), (-2, -1))):
            feeds = self.plain().feeds
            for at, name in enumerate(self._driven):
                plain = feeds[name]
                signs = _alternating(plain.shape, axes[at % 2]) * (-1) ** at
                feeds[name] = FORMATS[plain.dtype].round(size * signs + plain.astype(np.float64))
                if name in self._bounds:
                    feeds[name] = self._confined(feeds[name], *self._bounds[name])
            yield Trial("opposed extremes", feeds, self._driven)

    def _kinds(self, focus: tuple[str, ...]) -> dict[str, list[Draw]]:
        draws, usual = self._draws, self._draws.normal(0, 1)
        if not focus:
            return {ORDINARY: [draws.normal(0, 1)] * 8}
        edges = [sign * edge for edge in _EDGES for sign in (1, -1)]
        ordinary = [draws.normal(0, spread) for spread in (0.1, 1, 1, 3)]
        return {
            ORDINARY: [*ordinary, draws.uniform(0, 1), draws.uniform(-4, 0), draws.uniform(0, 4)],
            "widely spread values": [draws.normal(0, s) for s in (10, 30, 30, 100, 300, 3000)],
            "values near a limit of exp": [draws.normal(edge, 2) for edge in edges],
            "opposed extremes": [draws.opposed(size) for size in (5, 30, 60, 80, 400, 700)],
            "every exponent": self._sweep(focus),
            "mixed exponents": [draws.any_exponent] * 6,
            "the largest values": [draws.largest(s) for s in ((1,), (-1,), (1, -1), (1, -1))],
            "infinities": [
                draws.sprinkled(value, share, usual)
                for value in (np.inf, -np.inf)
                for share in (0, 0.3, 1)
            ],
            "masked rows": [
                draws.sprinkled(value, share, draws.normal(0, spread))
                for value in (-np.inf, -1e9, -np.finfo(np.float64).max, 0.0)
                for share, spread in ((0.5, 1), (0.8, 100))
            ],
            "tied values": [
                draws.among(value, value, value, value / 2)
                for value in (0, 1, -1, 30, -200, 1e4, -1e8, 1e8)
            ],
            "NaN": [draws.sprinkled(np.nan, share, usual) for share in (0, 0.2)],
        }

    def _trial(self, kind: str, draw: Draw, focus: tuple[str, ...]) -> Trial:
        feeds = dict(self._samples)
        for name, sample in self._samples.items():
            if name in self._driven:
                feeds[name] = self._filled(sample, draw if name in focus else self._bystander())
                if name in self._bounds:
                    feeds[name] = self._confined(feeds[name], *self._bounds[name])
            elif sample.dtype == np.bool_:
                feeds[name] = np.asarray(self._random.random(sample.shape) < 0.6)
            elif sample.dtype.kind in "iu" and sample.size > 8:
                # Indices and masks stay valid in another order.
                feeds[name] = self._random.permuted(sample, axis=0)
        return Trial(kind, feeds, focus)

    def _filled(self, sample: Array, draw: Draw) -> Array:
        form = FORMATS[sample.dtype]
        if sample.size <= _MOST_DISTINCT:
            return form.round(draw(sample.size, form).reshape(sample.shape))
        palette = form.round(draw(_PALETTE, form))
        # The first values are rare, so that a row can have a single winner.
        values = palette[self._random.integers(2, _PALETTE, sample.size)]
        values[self._random.integers(sample.size, size=8)] = np.tile(palette[:2], 4)
        return values.reshape(sample.shape)

    def _confined(self, values: Array, low: float, high: float) -> Array:
        """Half of what lies outside goes to the nearest end, and the rest anywhere inside."""
        wide, form = values.astype(np.float64), FORMATS[values.dtype]
        share = self._random.random(wide.shape)
        anywhere = max(low, -form.largest) * (1 - share) + min(high, form.largest) * share
        scattered = ((wide < low) | (wide > high)) & (self._random.random(wide.shape) < 0.5)
        return form.round(np.clip(np.where(scattered | np.isnan(wide), anywhere, wide), low, high))

    def _bystander(self) -> Draw:
        """For an input that is not in focus: it may be a gradient, a weight or a mask."""
        choices = (self._draws.normal(0, 1), self._draws.uniform(0, 1), self._draws.zero_or_one)
        return self._draws.pick(choices)

    def _sweep(self, focus: tuple[str, ...]) -> list[Draw]:
        """Runs of neighbouring exponents that together cover the type, with both signs."""
        sample = self._samples[focus[0]]
        count = len(FORMATS[sample.dtype].exponents)
        length = max(
            min(sample.size // 2, _PALETTE // 2 if sample.size > _MOST_DISTINCT else 16), 1
        )

        signs = (1, -1) if sample.size < 2 else (1,)
        starts = range(0, count, length)
        return [self._draws.exponents(start, length, sign) for start in starts for sign in signs]


def _alternating(shape: tuple[int, ...], axis: int) -> Array:
    """1 and -1 in turn along an axis from the end, ready to broadcast."""
    axis = max(axis, -len(shape))
    signs = np.resize([1, -1], shape[axis] if shape else ())
    return signs.reshape(signs.shape + (1,) * (-1 - axis))
