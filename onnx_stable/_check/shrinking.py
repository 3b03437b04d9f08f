"""Makes a failing input milder for as long as it still fails."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from onnx_stable._check.candidates import Candidates, Feeds
from onnx_stable._graph.formats import FORMATS
from onnx_stable._graph.values import Array

_BISECTIONS = 14
_MOST_ALONE = 4  # values that are each shrunk by themselves


class Shrinker:
    def __init__(self, candidates: Candidates, fails: Callable[[Feeds], bool], runs: int) -> None:
        self._candidates, self._fails, self._runs = candidates, fails, runs
        self._feeds: Feeds = {}

    def shrink(self, feeds: Feeds) -> Feeds:
        self._feeds = feeds
        names = [name for name, v in feeds.items() if self._candidates.is_continuous(name, v)]
        self._scale({name: np.ones(feeds[name].shape, bool) for name in names})
        for name in names:
            self._clear(name, self._runs // (2 * len(names)))
        left = [(name, at) for name in names for at in self._unrested(name)]
        for name, at in left if len(left) <= _MOST_ALONE else ():
            self._scale({name: np.arange(feeds[name].size).reshape(feeds[name].shape) == at})
        if len(left) > _MOST_ALONE:
            for name in names:
                self._scale({name: np.ones(feeds[name].shape, bool)})
        for digits in (2, 3):
            if self._accepts({name: _rounded_up(self._wide(name), digits) for name in names}):
                break
        return self._feeds

    def _wide(self, name: str) -> Array:
        return np.array(self._feeds[name], np.float64)

    def _unrested(self, name: str) -> Array:
        """The places of the values that are not yet the mildest in their range."""
        return np.flatnonzero(self._wide(name) != np.clip(0, *self._candidates.limits(name)))

    def _accepts(self, changes: dict[str, Array]) -> bool:
        if self._runs <= 0:
            return False
        self._runs -= 1
        feeds = self._feeds | {
            name: FORMATS[self._feeds[name].dtype].round(np.clip(v, *self._candidates.limits(name)))
            for name, v in changes.items()
        }
        if not self._fails(feeds):
            return False
        self._feeds = feeds
        return True

    def _scale(self, chosen: dict[str, Array]) -> None:
        """The least factor, down to one that leaves the largest value at 1."""
        start = {name: self._wide(name) for name in chosen}
        sizes = (np.abs(start[name][where]).max(initial=0) for name, where in chosen.items())
        passing, failing = -math.log(max([1, *sizes])), 0.0
        for turn in range(_BISECTIONS if passing else 0):
            middle = (passing + failing) / 2 if turn else passing
            scaled = {
                n: start[n] * np.where(where, math.exp(middle), 1) for n, where in chosen.items()
            }
            if not self._accepts(scaled):
                passing = middle
            elif turn:
                failing = middle
            else:
                return

    def _clear(self, name: str, runs: int) -> None:
        """Set all of an input to zero, or else halves of it, quarters and so on."""
        parts = [self._unrested(name)]
        while parts and runs > 0:
            part, values = parts.pop(), self._wide(name)
            values.flat[part] = 0
            runs -= 1
            if part.size and not self._accepts({name: values}) and part.size > 1:
                parts += np.array_split(part, 2)


def _rounded_up(values: Array, digits: int) -> Array:
    sizes = np.maximum(np.abs(values), 1e-300)
    unit = 10.0 ** (np.floor(np.log10(sizes)) - digits + 1)
    with np.errstate(over="ignore"):
        return np.asarray(np.sign(values) * np.ceil(sizes / unit - 1e-6) * unit)
