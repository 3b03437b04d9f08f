"""The inputs that a search tries, the mildest first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_stable._graph.formats import FORMATS, SINGLE
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.values import Array
from onnx_stable._run import generated
from onnx_stable._run.bounds import Bounds, clipped
from onnx_stable._run.draws import Draw, Draws
from onnx_stable._run.generated import Shapes

Feeds = dict[str, Any]

DEFAULT_LIMIT = 1e4


class Candidates:
    """Seeded, and each inside the bounds."""

    def __init__(self, graph: Graph, bounds: Bounds) -> None:
        self._graph, self._bounds = graph, bounds
        self._draws = Draws()
        self._random = self._draws.random

    def limits(self, name: str) -> tuple[float, float]:
        return self._bounds.get(name, (-DEFAULT_LIMIT, DEFAULT_LIMIT))

    def is_continuous(self, name: str, value: Any) -> bool:
        is_float = isinstance(value, np.ndarray) and value.dtype in FORMATS
        return is_float and (name in self._bounds or not generated.is_mask(name))

    def starts(self, shapes: Shapes) -> Iterator[Feeds]:
        """Ordinary inputs. An integer that indexes nothing is first taken for a length."""
        plain = generated.ordinary(self._graph, shapes, self._bounds)
        longest = max((max(shape[1:], default=1) for shape in shapes.values()), default=1)
        counts = [name for name, value in plain.items() if self._is_count(name, value)]
        for count in (longest, 1) if counts else ():
            yield plain | {name: self._fitted(name, plain[name], count) for name in counts}
        yield plain
        yield generated.ordinary(self._graph, shapes, self._bounds, greatest=0)

    def around(self, start: Feeds, mixtures: int) -> Iterator[Feeds]:
        """Other values at the shapes of an input that runs."""
        floats = [name for name, value in start.items() if self.is_continuous(name, value)]
        others = {name: self._discrete(name, v) for name, v in start.items() if name not in floats}
        kinds = {name: self._continuous(name) for name in floats}

        def drawn(choices: dict[str, Draw]) -> Feeds:
            return start | {
                name: self._fitted(name, like, draw(like.size, SINGLE).reshape(like.shape))
                for name, draw in choices.items()
                for like in [start[name]]
            }

        yield start
        for draws in zip(*kinds.values(), strict=True):
            yield drawn(dict(zip(kinds, draws, strict=True)))
        for name, options in others.items():
            yield from (drawn({name: draw}) for draw in options)
        varied = {name: options for name, options in (kinds | others).items() if options}
        for focus in itertools.islice(itertools.cycle(varied), mixtures):
            # Beside an extreme, the rest are often probabilities, weights or labels.
            reach = 3 if self._random.random() < 0.5 else None
            yield drawn(
                {
                    name: self._draws.pick(options if name == focus else options[:reach])
                    for name, options in varied.items()
                }
            )

    def _fitted(self, name: str, like: Array, values: Any) -> Array:
        wide = np.broadcast_to(np.asarray(values, np.float64), like.shape)
        if like.dtype in FORMATS:
            return FORMATS[like.dtype].round(np.clip(wide, *self.limits(name)))
        limits = self._bounds.get(name, (0, 1 if like.dtype == bool else np.iinfo(like.dtype).max))
        return clipped(wide, *limits).astype(like.dtype)

    def _continuous(self, name: str) -> list[Draw]:
        (low, high), catalogue = self.limits(name), self._draws
        normal, between = catalogue.normal, catalogue.uniform

        def one(value: float, rest: Draw) -> Draw:
            return lambda count, form: self._random.permutation(
                catalogue.sprinkled(value, 0, rest)(count, form)
            )

        draws = [between(0.05, 0.95), between(-3, -0.05), normal(0, 1), normal(1, 0), normal(0, 0)]
        draws += [one(0, between(0.05, 0.95)), normal(0, 1e-10), between(0, 1e-30)]
        for below, above in ((-20, 20), (-120, 120), (-1000, 1000), (low, high)):
            draws += [between(below, above), between(below, 0), between(0, above)]
            for end in (below, above):
                draws += [one(end, normal(0, 1)), normal(end, 1), normal(end, 0)]
        return [*draws, catalogue.among(low, high)]

    def _discrete(self, name: str, start: Any) -> list[Draw]:
        if not isinstance(start, np.ndarray) or start.dtype == object:
            return []
        (low, high), among = self._valid_integers(name, start), self._draws.among
        anywhere = self._draws.integers(low, high)
        return [lambda *_: start.ravel(), anywhere, anywhere, among(high), among(low)]

    def near(self, feeds: Feeds, reach: float) -> Feeds:
        """With its continuous values moved a little."""
        names = (name for name, value in feeds.items() if self.is_continuous(name, value))
        return feeds | {
            name: self._fitted(name, x, x * np.exp(self._random.uniform(-reach, reach, x.shape)))
            for name in names
            for x in [feeds[name]]
        }

    def _valid_integers(self, name: str, start: Array) -> tuple[int, int]:
        if name in self._bounds:
            return int(self._bounds[name][0]), int(self._bounds[name][1])
        if self._is_count(name, start):
            return min(1, int(start.max(initial=0))), int(start.max(initial=1))
        indexed = (
            generated.indexed_size(self._graph.main.values[name])
            if start.dtype.kind in "iu"
            else None
        )
        return 0, (indexed or 2) - 1

    def _is_count(self, name: str, value: Any) -> bool:
        is_integer = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
        if not is_integer or value.ndim > 1 or generated.is_mask(name):
            return False
        return generated.indexed_size(self._graph.main.values[name]) is None
