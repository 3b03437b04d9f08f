"""Two files on one input. The stretch that is bisected is one that both of them have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from onnx_stable._compare.alignment import aligned
from onnx_stable._compare.causes import with_readers
from onnx_stable._compare.comparison import Comparison, Excerpt, Refused, refusing
from onnx_stable._compare.departure import Cause, Departure, Side
from onnx_stable._compare.error import error_of
from onnx_stable._compare.judge import Judge
from onnx_stable._compare.sketches import Sketches, dequantised, grid_of
from onnx_stable._graph.constants import numpy_type
from onnx_stable._graph.describe import formula
from onnx_stable._graph.formats import as_stored, is_floating
from onnx_stable._graph.operators import is_quantised
from onnx_stable._graph.region import Region
from onnx_stable._graph.values import Node, Value
from onnx_stable._graph.walks import upstream
from onnx_stable._run.interpreter import Feeds, RunError, Values
from onnx_stable._run.run import Run
from onnx_stable._truth.exact_run import ExactRun
from onnx_stable._truth.referee import Referee
from onnx_stable._truth.true_values import TrueValues


class TwoFiles(Comparison):
    """The judge is of the first file, and of the outputs that both have."""

    def __init__(self, judge: Judge, on: Run, against: Run) -> None:
        self._other = against
        super().__init__(judge, on, against)

    def _feeds(self, run: Run) -> Feeds:
        values = run.graph.main.values
        return {n: as_stored(values[n], x) for n, x in self._truth.feeds.items() if n in values}

    def _outputs(self, run: Run) -> list[Any]:
        names = (value.name for value in run.graph.main.outputs)
        found = dict(zip(names, run.outputs(self._feeds(run)), strict=True))
        return [found[value.name] for value in self._truth.wanted]

    @cached_property
    def _exact_other(self) -> ExactRun:
        return ExactRun(self._other.source, self._other.graph)

    @cached_property
    def _sketches(self) -> tuple[Sketches, Sketches]:
        theirs = Sketches.of(self._exact_other, self._feeds(self._other))
        return Sketches.of_truth(self._truth), theirs

    @cached_property
    def _pairs(self) -> dict[Value, Value]:
        return aligned(self._graph, self._other.graph, *self._sketches)

    def _suspect(self) -> Region | None:
        """Where the files' true values first differ."""
        sizes = self._errors(*self._sketches)
        apart = (name for name, size in sizes.items() if size > self.judge.limit)
        return Region.of(self._graph, map(self._graph.main.values.__getitem__, islice(apart, 1)))

    @cached_property
    def _back(self) -> dict[Value, Value]:
        return {theirs: ours for ours, theirs in self._pairs.items()}

    @property
    def _units(self) -> list[Node]:
        return [node for node in self._truth.steps if any(v in self._pairs for v in node.outputs)]

    def _spanned(self, region: Region, run: Run) -> Region:
        """The nodes by which a file gets from paired values outside a region to those inside."""
        inside = [value for value in region.values if value in self._pairs]
        if run.graph is self._graph:
            return Region.of(run.graph, upstream(inside, lambda v: v not in self._pairs))
        starts = map(self._pairs.__getitem__, inside)
        return Region.of(run.graph, upstream(starts, lambda v: v not in self._back))

    def _inputs(self, region: Region) -> list[Value]:
        ours, theirs = (self._spanned(region, run).inputs for run in self.sides.values())
        return [*dict.fromkeys([*ours, *(self._back[v] for v in theirs if v in self._back)])]

    def _given(self, run: Run, region: Region, true: Values) -> Values:
        if run.graph is self._graph:
            return {value: true[value] for value in region.inputs if value in true}
        found = ((v, true.get(self._back[v])) for v in region.inputs if v in self._back)
        return {value: _quantised(value, each) for value, each in found if each is not None}

    def _evaluate(
        self, run: Run, units: Region, true: Values, wanted: Sequence[Value]
    ) -> list[Any]:
        region = self._spanned(units, run)
        given = self._given(run, region, true)
        if run.graph is self._graph:
            return run.evaluate(region, given, wanted)
        theirs = [self._pairs[value] for value in wanted if value in self._pairs]
        results = map(dequantised, theirs, run.evaluate(region, given, theirs) if theirs else ())
        found = dict(zip(map(self._back.__getitem__, theirs), results, strict=True))
        if rest := [value for value in wanted if value not in found]:  # such as a second output
            found |= zip(rest, self._evaluate(self.sides[Side.ON], units, true, rest), strict=True)
        return [_quantised(value, found[value]) for value in wanted]

    def _computed(self, run: Run, region: Region, truth: TrueValues | None = None) -> list[Any]:
        paired = Region.of(self._graph, (value for value in region.values if value in self._pairs))
        inputs, later = self._inputs(paired), paired.downstream()
        if not paired or any(value.step in later for value in inputs):
            raise Refused(RunError("the two files do not both have this stretch"))
        evaluate = refusing(partial(self._evaluate, run, paired))
        return (truth or self._truth).with_stand_in(paired, evaluate, inputs)

    def _alone(self, side: Side) -> Comparison:
        """One file against its own referee."""
        run = self.sides[side]
        truth = TrueValues(Referee(run.graph), self._feeds(run), form=self._truth.form)
        return Comparison(Judge(truth, self.judge.limit), run)

    def _failure(self, side: Side, whole: RunError) -> Departure:
        return replace(self._alone(side)._failure(Side.ON, whole), wrong=side)

    def diagnosed(self, region: Region) -> Departure:
        parts = {side: self._spanned(region, run) for side, run in self.sides.items()}
        ours, theirs = parts.values()
        sizes = {side: self._effect(region, [run]) or 0 for side, run in self.sides.items()}
        wrong, detail = max(sizes, key=sizes.__getitem__), ""
        if (self._effect(region, [self._exact_other]) or 0) <= sizes[wrong] / 2:
            cause = self._alone(wrong).diagnosed(parts[wrong].closed()).cause
            if cause in (Cause.OVERFLOW, Cause.UNDERFLOW):
                ours = with_readers(ours, {*ours.values})
        elif coarse := [s for s, part in parts.items() if any(is_quantised(n.op) for n in part)]:
            cause, wrong = Cause.QUANTISATION, coarse[-1]
        else:
            cause, wrong = Cause.CHANGED_GRAPH, Side.AGAINST
            detail = f"the other has {formula(theirs.values[-1], theirs)}" if theirs else ""
            ours |= self._read_otherwise(ours, theirs)
        near = self.judge.of([value for value in region.values if value in self._pairs])
        try:
            worst = near.error(
                *(self._computed(r, region, near.truth) for r in self.sides.values())
            )
        except (Refused, RunError):
            worst = self.error
        effect, inherited = self._effect(region) or self.error.size, self._inherited(region)
        facts: Any = {"wrong": wrong, "detail": detail, "inherited": inherited, "effect": effect}
        return Departure.at(ours, cause, self._truth.feeds, worst, **facts)

    def _read_otherwise(self, ours: Region, theirs: Region) -> list[Node]:
        """Nodes that the other file puts between two of ours are a change to either."""

        def readers(region: Region, value: Value) -> set[str]:
            return {node.op for node in region if value in node.reads}

        shared = (v for v in ours.inputs if self._pairs.get(v) in theirs.inputs)
        changed = (v for v in shared if readers(ours, v) != readers(theirs, self._pairs[v]))
        return [value.step for value in changed if value.step] if len(theirs) > len(ours) else []

    def _inherited(self, region: Region) -> float:
        given = [value for value in self._inputs(region) if value.step]
        before = Region.of(self._graph, (v for v in upstream(given) if v in self._pairs))
        fed, limits = self._truth.referee.fed(self._truth.feeds), [self.judge.limit] * len(given)
        try:
            results = [
                self._evaluate(run, before, fed, given) for run in self.sides.values() if given
            ]
        except RunError:
            return float("nan")
        return (
            max((each.size for each in map(error_of, given, *results, limits)), default=0)
            if given
            else 0
        )

    def excerpt(self, departure: Departure) -> Excerpt:
        side = departure.wrong or Side.ON
        if side in self.failures:
            return self._alone(side).excerpt(replace(departure, wrong=Side.ON))
        run, region = self.sides[side], departure.region
        inputs = [v for v in self._inputs(region) if v.step or v.name in self._truth.feeds]
        outputs = [value for value in region.outputs if value in self._pairs]
        truth = self._truth.of([*inputs, *outputs])
        true, part = dict(zip(truth.wanted, truth.values, strict=True)), self._spanned(region, run)
        names = outputs if run.graph is self._graph else map(self._pairs.__getitem__, outputs)
        wanted = {v: _quantised(v, true[ours]) for v, ours in zip(names, outputs, strict=True)}
        return Excerpt(run, part, self._given(run, part, true), wanted)

    def by_depth(self) -> dict[str, float]:
        return self._errors(*(Sketches.of(run, self._feeds(run)) for run in self.sides.values()))

    def _errors(self, ours: Sketches, theirs: Sketches) -> dict[str, float]:
        pairs = ((v, self._pairs[v]) for v in ours if v.step and self._pairs.get(v) in theirs)
        return ours.errors(theirs, pairs, self.judge.limit)


def _quantised(value: Value, array: Any) -> Any:
    if not (is_floating(array) and (grid := grid_of(value))):
        return array
    ends = np.iinfo(dtype := numpy_type(value.dtype or value.graph.users[value][0].reads[2].dtype))
    return np.clip(np.rint(array / grid[0]) + grid[1], ends.min, ends.max).astype(dtype)
