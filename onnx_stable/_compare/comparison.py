"""One model on one input, on a runtime against another or against the referee.

To find where they part, the runtimes compute a stretch of the graph and the referee all the rest.
The stretch is bisected for as long as the outputs still differ. So a fault is seen in its real
context, fused or not, and an error that does the outputs no harm is never blamed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from onnx_stable._compare.causes import Diagnosis, cause_of_failure
from onnx_stable._compare.departure import Cause, Departure, Side
from onnx_stable._compare.error import Error, tensor_of
from onnx_stable._compare.judge import Judge
from onnx_stable._compare.sketches import Sketches
from onnx_stable._compare.tracing import Origin, Tracer, is_finite
from onnx_stable._graph.region import Region
from onnx_stable._graph.values import Array, Node, Value
from onnx_stable._progress import stage
from onnx_stable._run.interpreter import Feeds, RunError, Values
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime
from onnx_stable._run.stepper import Stepper
from onnx_stable._truth.referee import outermost
from onnx_stable._truth.true_values import Evaluate

_MOST_DEPARTURES = 6
_MOST_PRUNED = 40  # nodes
_NEGLIGIBLE = 1e-2  # of the whole error


class Refused(Exception):
    """A runtime failed on a stretch, as against the referee on what follows it."""

    def __init__(self, error: RunError) -> None:
        self.error = error


class Excerpt(NamedTuple):
    """What shows a departure by itself."""

    run: Run
    region: Region
    given: Values
    wanted: Values


class Comparison:
    def __init__(self, judge: Judge, on: Run, against: Run | None = None) -> None:
        self.judge, self._truth, self._graph = judge, judge.truth, judge.truth.graph
        self.sides = {Side.ON: on} | ({Side.AGAINST: against} if against else {})
        self._effects: dict[tuple[Any, ...], float | None] = {}
        self._last: tuple[list[Node], dict[Run, list[Any]]] = [], {}
        self._advance: Callable[[int], None] = lambda count: None
        self.results: dict[Side, list[Any]] = {}
        self.failures: dict[Side, RunError] = {}
        for side, run in self.sides.items():
            try:
                self.results[side] = self._outputs(run)
            except RunError as error:
                self.failures[side] = error

    def _outputs(self, run: Run) -> list[Any]:
        return run.outputs(self._truth.feeds)

    @property
    def _units(self) -> list[Node]:
        """The nodes between which the graph may be cut."""
        return self._truth.steps

    @cached_property
    def error(self) -> Error:
        return Error(math.inf) if self.failures else self.judge.error(*self.results.values())

    @property
    def agrees(self) -> bool:
        return self.error.size <= self.judge.limit

    def origin(self) -> Departure | None:
        """The first node to make NaN or infinity that comes out, even if the truth has it too."""
        run, feeds = self.sides[Side.ON], self._truth.feeds
        if self.failures or all(map(is_finite, self.results[Side.ON])):
            return None
        try:
            found = _traced(run, feeds, self.results[Side.ON])
        except RunError as error:
            pairs = zip(run.graph.main.outputs, self.results[Side.ON], strict=True)
            last = Region.of(run.graph, (value for value, got in pairs if not is_finite(got)))
            detail = f"it is not finite, and a run node by node stopped: {error}"
            return Departure.at(last, Cause.DOMAIN, feeds, None, detail=detail) if last else None
        if found is None:
            return None
        cause = Cause.OVERFLOW if found.is_overflow else Cause.DOMAIN
        made = Departure.at(Region(run.graph, [found.step]), cause, feeds, None)
        return replace(made, explanation=found.account)

    def departures(self, most: int = _MOST_DEPARTURES) -> list[Departure]:
        """Ordered by how much of the outputs' error each causes."""
        if self.agrees or not self._truth.steps:
            return []
        for run in self.sides.values():
            run.release()
        self._advance = stage("bisecting", 2 * len(self._truth.steps).bit_length())
        if self.failures:
            return [self._failure(*each) for each in self.failures.items()]
        limit = max(self.judge.limit, min(self.error.size, 1) * _NEGLIGIBLE)

        def differs(region: Region) -> bool | None:
            effect = self._effect(region)
            return None if effect is None else effect > limit

        def explains(region: Region) -> bool:
            """Whether each side's outputs come about by this region alone."""
            sides = self.sides.items()
            pairs = ((self._values(run, region), self.results[side]) for side, run in sides)
            return bool(differs(region)) and all(self.judge.error(*p).size <= limit for p in pairs)

        with suppress(RunError):
            if (suspect := self._suspect()) and explains(suspect):
                return [self.diagnosed(suspect)]
        found: list[Departure] = []
        steps = self._units
        while steps and len(found) < most and (not found or differs(Region(self._graph, steps))):
            region = self._narrowed(steps, differs)
            if found and len(region) > _MOST_PRUNED:  # what is left adds up from everywhere
                break
            new = self.diagnosed(region)
            if found and found[-1].is_one_with(new):
                new = found.pop().joined(new)
            found.append(new)
            later = (step for step in steps if step.outputs[0].serial > region.values[-1].serial)
            steps = [step for step in later if step not in found[-1].region]
        # Once a value is ruined, by how much says little, so the earlier comes first.
        return sorted(found, key=lambda d: -1 if math.isinf(d.error) else -min(d.effect, 1))

    def _suspect(self) -> Region | None:
        """A guess, which may spare the bisection."""
        return None

    def diagnosed(self, region: Region) -> Departure:
        diagnosis = Diagnosis(self.judge, self.sides, region, self._effect, self._wrong)
        return diagnosis.departure(self._effect(region) or self.error.size)

    def excerpt(self, departure: Departure) -> Excerpt:
        region = Region(self._graph, map(outermost, departure.region))
        inputs = [v for v in region.inputs if v.step or v.name in self._truth.feeds]
        truth = self._truth.of([*inputs, *region.outputs])
        true = dict(zip(truth.wanted, truth.values, strict=True))
        given, wanted = ({v: true[v] for v in each} for each in (inputs, region.outputs))
        return Excerpt(self.sides[departure.wrong or Side.ON], region, given, wanted)

    def by_depth(self) -> dict[str, float]:
        """The error of each tensor in runs node by node, from some of its elements."""
        first, *others = (Sketches.of(run, self._truth.feeds) for run in self.sides.values())
        second = others[0] if others else Sketches.of_truth(self._truth)
        pairs = ((value, value) for value in second if value.step and value in first)
        return first.errors(second, pairs, self.judge.limit)

    def _failure(self, side: Side, whole: RunError) -> Departure:
        def fails(region: Region) -> bool | None:
            try:
                self._values(self.sides[side], region)
            except Refused as refusal:  # a cut may be refused for a reason of its own
                is_alike = SequenceMatcher(None, str(refusal.error), str(whole)).ratio() > 0.6
                return is_alike or None
            return False

        region = self._narrowed(self._units, fails)
        cause, feeds = cause_of_failure(whole), self._truth.feeds
        return Departure.at(region, cause, feeds, None, wrong=side, detail=str(whole))

    def _narrowed(self, steps: Sequence[Node], fails: Callable[[Region], bool | None]) -> Region:
        """The earliest short stretch that fails, given that all these steps together do."""
        graph = self._graph
        end = _least(len(steps), lambda count: fails(Region(graph, steps[:count])))
        length = _least(end, lambda count: fails(Region(graph, steps[end - count : end])), True)
        region = Region(graph, steps[end - length : end])
        path = Region(graph, {region.nodes[0], region.nodes[-1]}).closed()
        if len(path) < len(region) and fails(path):
            region = path
        for node in region.nodes[::-1] if len(region) <= _MOST_PRUNED else ():
            rest = Region(graph, (each for each in region if each is not node))
            if rest and len(rest.closed()) == len(rest) and fails(rest):
                region = rest
        return region

    @cached_property
    def _wrong(self) -> list[Array]:
        """Only these elements count: a cut can undo a fusion, and so make errors of its own."""
        if self.failures or self.agrees:  # one of two files is being asked for a cause
            return [np.ones((), bool)] * len(self._truth.wanted)
        found = self.judge.elements(*self.results.values())
        return [np.asarray(each > self.judge.limit) for each in found]

    def _effect(self, region: Region, sides: Sequence[Run] = ()) -> float | None:
        """The outputs' error if the runtimes compute this alone; None if one will not."""
        key = (*region, *map(id, sides))
        if sides or key not in self._effects:
            try:
                results = [self._values(run, region) for run in sides or self.sides.values()]
                pairs = zip(self.judge.elements(*results), self._wrong, strict=True)
                self._effects[key] = max(
                    float(each.max(initial=0, where=wrong if wrong.shape == each.shape else True))
                    for each, wrong in pairs
                )
            except Refused:
                self._effects[key] = None
            except RunError:  # what follows cannot even take the results
                self._effects[key] = math.inf
        return self._effects[key]

    def _values(self, run: Run, region: Region) -> list[Any]:
        """The outputs, if the run computes this alone. Those for the last region are kept."""
        if self._last[0] != region.nodes:
            self._last = region.nodes, {}
        if run not in (kept := self._last[1]):
            self._advance(1)
            kept[run] = self._computed(run, region)
        return kept[run]

    def _computed(self, run: Run, region: Region) -> list[Any]:
        return self._truth.with_stand_in(region, refusing(partial(run.evaluate, region)))


def _traced(run: Run, feeds: Feeds, results: Sequence[Any]) -> Origin | None:
    try:
        return Tracer(run.stepper).first(feeds)
    except RunError:  # the runtime does not take each node alone, so the CPU speaks for it
        stepper = Stepper(run.graph, Runtime(), is_lenient=True)
    pairs = zip(map(tensor_of, stepper.run(feeds)), map(tensor_of, results), strict=True)
    is_alike = all(np.array_equal(a != a, b != b) for a, b in pairs)
    return Tracer(stepper).first(feeds) if is_alike else None


def refusing(evaluate: Evaluate) -> Evaluate:
    def refused(given: Values, wanted: Sequence[Value]) -> Sequence[Any]:
        try:
            return evaluate(given, wanted)
        except RunError as error:
            raise Refused(error) from None

    return refused


def _least(most: int, holds: Callable[[int], bool | None], is_small: bool = False) -> int:
    """The least count for which it holds, as it does for `most`. None is no answer."""
    low = 0
    while most - low > 1:
        middle = min((low + most) // 2, 2 * low or 1) if is_small else (low + most) // 2
        answers = ((count, holds(count)) for count in _around(middle, low, most))
        count, answer = next((each for each in answers if each[1] is not None), (0, None))
        if answer is None:
            break
        low, most = (low, count) if answer else (count, most)
    return most


def _around(middle: int, low: int, high: int) -> Iterator[int]:
    steps = (0, 1, -1, 2, -2, 4, -4, 8, -8)
    return (middle + step for step in steps if low < middle + step < high)
