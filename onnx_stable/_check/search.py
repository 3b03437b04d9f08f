"""Looks for an input on which a model gives NaN or infinity, or else for its largest error."""

from __future__ import annotations

import hashlib
import itertools
import math
import pickle
from collections.abc import Callable, Iterator

import numpy as np

from onnx_stable._check.candidates import Candidates, Feeds
from onnx_stable._check.examination import Examination, Unrunnable
from onnx_stable._check.shrinking import Shrinker
from onnx_stable._compare.comparison import Comparison
from onnx_stable._compare.departure import Side
from onnx_stable._errors import InputError
from onnx_stable._graph.constants import stored_size
from onnx_stable._graph.values import Node
from onnx_stable._progress import stage
from onnx_stable._run import generated
from onnx_stable._run.bounds import Bounds
from onnx_stable._run.child import Crashed, OverLimit
from onnx_stable._run.generated import Sizes
from onnx_stable._run.interpreter import RunError

_LARGE_MODEL = 10_000_000  # weights; beyond this the search makes fewer runs
_LARGE_OUTPUT = 100_000  # elements, at the first shapes that run; likewise
_SMALL_MODEL = 500_000  # weights; only up to this are long axes tried
_LONG = 1024  # an axis along which sums overflow and products vanish
_AT_AN_EDGE = 8  # inputs, for a large model at each further shape
_JUDGING_BUDGET = 50_000_000  # weights and values, over the inputs that the referee judges
_MOST_KEPT = 1 << 24  # elements, over the inputs that are kept for grading the sites


class Search:
    def __init__(self, examination: Examination, bounds: Bounds) -> None:
        self._examination, self._graph = examination, examination.run.graph
        self._candidates = Candidates(self._graph, bounds)
        self._weights = sum(map(stored_size, self._graph.values.values()))
        self._is_large = self._weights > _LARGE_MODEL
        self._seen: set[bytes] = set()
        self._refusal: RunError | None = None
        self._elements = self._runs = self._judged = 0
        self._failures: list[str] = []  # of the inputs that could not be run or judged
        self.tried: list[Feeds] = []  # as many as there is room for
        self.notes: list[str] = []

    def run(self) -> Feeds | None:
        found = self._non_finite() or self._inaccurate()
        if found is None and not self._judged:
            raise Unrunnable(f"--search could judge none of its inputs: {self._failures[0]}")
        if found is None:
            self.notes.append(
                f"the search tried {self._runs:,} inputs, and none broke the model; the referee "
                f"found {self._judged:,} of them accurate"
            )
        if self._failures and found is None:
            failed = f"{len(self._failures):,} inputs could not be run or judged"
            self.notes.append(f"{failed}, the first because {self._failures[0]}")
        return found

    def _non_finite(self) -> Feeds | None:
        """The course goes on after a failure, so that `tried` can grade every site."""
        found: tuple[Feeds, Node] | None = None
        advance = stage("searching", 4)
        for at, start in enumerate(self._starts()):
            mixtures = (24 if self._is_large else 120) // (4 if at else 1)
            fresh = filter(self._is_new, self._candidates.around(start, mixtures))
            for feeds in itertools.islice(fresh, _AT_AN_EDGE if at and self._is_large else None):
                if not found and (node := self._breaking(feeds)):
                    found = feeds, node
                self._keep(feeds)
                advance(0)
            advance(1)
            if found:
                return self._mildest(found[0], lambda feeds: self._breaking(feeds) is found[1])  # noqa: B023
        return None

    def _inaccurate(self) -> Feeds | None:
        """From the worst of the inputs tried, it climbs towards a larger error."""
        limit = self._comparison(self.tried[0]).judge.limit if self.tried else 0
        cost = self._weights + self._elements * len(self._graph.values) / max(len(self.tried), 1)
        count = int(np.clip(_JUDGING_BUDGET / cost, 4, 200))
        chosen = self.tried[:: len(self.tried) // count + 1]
        advance, worst, best = stage("measuring errors", len(chosen) + count // 4), 0.0, None
        for turn in range(len(chosen) + count // 4):
            if turn >= len(chosen) and best is None:
                break
            feeds = chosen[turn] if turn < len(chosen) else self._candidates.near(best or {}, 0.3)
            if (error := self._error(feeds)) > worst:
                worst, best = error, feeds
            advance(1)
            if worst >= 1:  # no digit is left
                break
        if best is None or worst <= limit:
            return None
        return self._mildest(best, lambda feeds: self._error(feeds) > max(limit, min(worst, 1) / 2))

    def _mildest(self, feeds: Feeds, fails: Callable[[Feeds], bool]) -> Feeds:
        return Shrinker(self._candidates, fails, 40 if self._is_large else 400).shrink(feeds)

    def _comparison(self, feeds: Feeds) -> Comparison:
        comparison = self._examination.comparison(feeds)
        if isinstance(error := comparison.failures.get(Side.ON), OverLimit):
            raise InputError(f"--search cannot run the model: {error}")
        return comparison

    def _breaking(self, feeds: Feeds) -> Node | None:
        comparison = self._comparison(feeds)
        self._failures += map(str, comparison.failures.values())
        self._runs += not comparison.failures
        origin = comparison.origin()
        return origin.region.nodes[0] if origin else None

    def _error(self, feeds: Feeds) -> float:
        if (comparison := self._comparison(feeds)).failures:
            return 0
        try:
            size, doubt = comparison.error.size, comparison.judge.unjudged
        except RunError as error:
            size, doubt = 0, str(error)
        self._judged += not doubt
        self._failures += [doubt] * bool(doubt)
        return size

    def _starts(self) -> Iterator[Feeds]:
        """At ordinary shapes, then at the smallest that run, with one row, and with long rows."""
        guesses = ((sizes, self._start_at(sizes)) for sizes in generated.guesses(self._graph))
        usual, start = next(
            ((sizes, start) for sizes, start in guesses if start is not None), (None, None)
        )
        if usual is None or start is None:
            raise Unrunnable(
                f"--search found no input on which the model runs: {self._refusal}; give its "
                "integer inputs a --range, or use --inputs"
            )
        yield start
        done = [usual.shapes(self._graph)]
        for sizes in self._edges(usual):
            if (shapes := sizes.shapes(self._graph)) not in done:
                done.append(shapes)
                if edge := self._start_at(sizes):
                    yield edge

    def _edges(self, usual: Sizes) -> Iterator[Sizes]:
        refused, accepted = 0, max(usual.others)
        while accepted - refused > 1:
            middle = 1 if refused == 0 else (refused + accepted) // 2
            if self._start_at(Sizes(1, (middle,))) is None:
                refused = middle
            else:
                accepted = middle
        yield Sizes(1, (accepted,))
        yield Sizes(1, usual.others)
        if not self._is_large and self._weights <= _SMALL_MODEL:
            for sizes in (Sizes(1, (_LONG,)), Sizes(_LONG, usual.others)):
                try:
                    if sum(map(math.prod, sizes.shapes(self._graph).values())) <= 64 * _LONG:
                        yield sizes
                except InputError:  # too large to generate
                    continue

    def _start_at(self, sizes: Sizes) -> Feeds | None:
        for feeds in self._candidates.starts(sizes.shapes(self._graph)):
            comparison = self._comparison(feeds)
            if isinstance(error := comparison.failures.get(Side.ON), Crashed):
                shapes = ", ".join(f"{name}{[*np.shape(v)]}" for name, v in feeds.items())
                self.notes[:] = self.notes or [f"{error} on inputs of the shapes {shapes}"]
                self._refusal = error
                return None
            sizes_out = [getattr(each, "size", 1) for each in comparison.results.get(Side.ON, ())]
            if any(sizes_out):
                self._is_large |= not self._runs and sum(sizes_out) > _LARGE_OUTPUT
                return feeds
            self._refusal = self._refusal or error or RunError("its outputs are empty")
        return None

    def _is_new(self, feeds: Feeds) -> bool:
        count = len(self._seen)
        self._seen.add(hashlib.sha256(pickle.dumps(feeds)).digest())
        return len(self._seen) > count

    def _keep(self, feeds: Feeds) -> None:
        self._elements += sum(map(np.size, feeds.values()))
        if self._elements <= _MOST_KEPT:
            self.tried.append(feeds)
