"""Why a region makes two runs part, and which of them is wrong."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from onnx_stable._compare.departure import Cause, Departure, Side
from onnx_stable._compare.error import Error, error_of, errors, summed_up
from onnx_stable._compare.judge import Judge
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.formats import SINGLE, as_stored, format_of, is_floating
from onnx_stable._graph.operators import ADDITIONS, POINTWISE, traits
from onnx_stable._graph.region import Region
from onnx_stable._graph.values import Array, Node, Value
from onnx_stable._run.child import Crashed, OverLimit
from onnx_stable._run.interpreter import Observer, RunError
from onnx_stable._run.run import Run
from onnx_stable._truth.exact_run import ExactRun
from onnx_stable._truth.referee import outermost

_FOLLOWED = 24  # values after a region, among which its error may first show
_CLEARLY = 4  # times the other side's error


def cause_of_failure(error: RunError) -> Cause:
    if isinstance(error, OverLimit):
        return Cause.HANG
    return Cause.CRASH if isinstance(error, Crashed) else Cause.REFUSAL


def range_cause(value: Value, true: Any) -> Cause | None:
    """If the value's type does not hold all of it."""
    form = format_of(value.dtype) or SINGLE
    sizes = np.abs(true[np.isfinite(true)]) if is_floating(true) else np.zeros(0)
    if sizes.max(initial=0) > form.largest:
        return Cause.OVERFLOW
    return Cause.UNDERFLOW if ((sizes > 0) & (sizes < form.smallest_normal)).any() else None


def with_readers(region: Region, unfit: Container[Value]) -> Region:
    """What reads a value that its type cannot hold is part of the same fault."""
    return region.downstream(lambda node: any(value in unfit for value in node.operands))


def _adds(op: str) -> bool:
    return op in ADDITIONS or traits(op).sums


class MadeErrors(Observer):
    """For each node, the error that it makes alone on the values that the observed run has."""

    def __init__(
        self,
        compute: Callable[[Node, list[Any]], Sequence[Any] | None],
        limit: float,
        *,
        are_true: bool = False,
    ) -> None:
        self._compute, self._limit, self._are_true = compute, limit, are_true
        self.by_node: dict[Node, Error] = {}

    def ran(self, step: Node, arguments: list[Any], results: Sequence[Any]) -> None:
        try:
            made = self._compute(step, arguments)
        except RunError:  # a size or an index that is computed from floats
            self.by_node[step] = Error(np.inf, step.key)
            return
        for value, got, want in zip(step.outputs, made or (), results, strict=False):
            if not isinstance(want, np.ndarray):
                continue
            if self._are_true and step.op in POINTWISE:  # where no sum leaves a 0 by chance
                error = summed_up(
                    value.name, got, want, errors(got, want, self._limit), self._limit
                )
            else:
                error = error_of(value, got, want, self._limit)
            if error.size > self.by_node.get(step, Error()).size:
                self.by_node[step] = error


class Diagnosis:
    def __init__(
        self,
        judge: Judge,
        sides: Mapping[Side, Run],
        region: Region,
        effect: Callable[[Region, Sequence[Run]], float | None],
        wrong: Sequence[Array],
    ) -> None:
        """`wrong` marks the outputs' elements that are wrong in the real runs."""
        self._judge, self._sides, self._effect = judge, sides, effect
        self._core = self.region = region
        live = set(judge.truth.steps)
        is_aligned = all(node.op in POINTWISE for node in region.downstream(live.__contains__))
        self._places = wrong[0] if is_aligned and len(wrong) == 1 else np.ones((), bool)
        after = region.downstream(live.__contains__, _FOLLOWED)
        given = [value for value in region.inputs if value.step]
        later = [value for value in after.values if value.step not in region]
        self._near = judge.of([*given, *region.outputs, *later])

    def departure(self, effect: float) -> Departure:
        core, near, limit = self._core, self._near, self._judge.limit
        feeds, wanted = near.truth.feeds, near.truth.wanted
        try:
            results = {side: self._values(near, run, core) for side, run in self._sides.items()}
        except RunError:  # the whole model is all that the runtime takes
            return Departure.at(core, Cause.KERNEL, feeds, None, wrong=None, effect=effect)
        made = dict(zip(wanted, near.errors(*results.values(), where=self._places), strict=True))
        shown = next((value for value in wanted if made[value].size > limit), None)
        true = dict(zip(wanted, near.truth.values, strict=True))
        # What leaves the type's range at other places is not the cause.
        true |= {v: x[self._places] for v, x in true.items() if self._is_placed(x)}
        if shown and shown.step:
            self.region = (core | [shown.step]).closed()
        worst = made[shown] if shown else max(made.values(), key=lambda error: error.size)
        wrong = self._wrong_side()
        cause = self._cause(self._sides[wrong or Side.ON], true, shown)
        detail = ""
        if cause in (Cause.OVERFLOW, Cause.UNDERFLOW):
            unfit = {v: None for v in wanted if range_cause(v, true[v]) is cause}
            detail = str((format_of(next(iter(unfit)).dtype) or SINGLE).dtype)
            self.region = with_readers(self.region, unfit)
        region = self.region
        if len(core) == 1 and core.nodes[0].bodies and (inner := self._inside(wrong or Side.ON)):
            region, worst = Region(core.graph, [inner[0]]), inner[1]
            cause = Cause.CANCELLATION if cause is Cause.ROUNDING and _adds(inner[0].op) else cause
        inherited = self._inherited()
        return Departure.at(
            region,
            cause,
            feeds,
            worst,
            wrong=wrong,
            detail=detail,
            inherited=inherited,
            effect=effect,
        )

    def _is_placed(self, result: Any) -> bool:
        return isinstance(result, np.ndarray) and result.shape == self._places.shape

    @staticmethod
    def _values(judge: Judge, run: Run, region: Region) -> list[Any]:
        return judge.truth.with_stand_in(region, partial(run.evaluate, region))

    def _wrong_side(self) -> Side | None:
        if any(outermost(node) in self._core for node in self._near.truth.referee.library.borrowed):
            return None
        if len(self._sides) == 1:
            return Side.ON
        sizes = {side: self._effect(self._core, [run]) or 0 for side, run in self._sides.items()}
        (_, low), (side, high) = sorted(sizes.items(), key=lambda item: item[1])
        return side if high > _CLEARLY * low else None

    def _cause(self, run: Run, true: Mapping[Value, Any], shown: Value | None) -> Cause:
        core, judge = self._core, self._judge
        together = min(self._effect(core, [run]) or 1, 1)  # beyond that, no digit is left
        if len(core) > 1 and not run.is_stepped:
            alone = self._effect(core, [run.stepwise()])
            if alone is not None and alone * _CLEARLY < together:
                return Cause.FUSION
        with suppress(RunError):
            perfect = ExactRun(run.source, run.graph, rounds=True)
            if judge.error(self._values(judge, perfect, core)).size * _CLEARLY < together:
                return Cause.KERNEL
        ends = [value for value in (*core.inputs, *core.values) if value in true]
        if causes := {range_cause(value, true[value]) for value in ends} - {None}:
            return Cause.OVERFLOW if Cause.OVERFLOW in causes else Cause.UNDERFLOW
        if any("Quantize" in node.op for node in self.region):
            return Cause.QUANTISATION
        return Cause.CANCELLATION if shown and _adds(shown.op) else Cause.ROUNDING

    def _inside(self, side: Side) -> tuple[Node, Error] | None:
        """The first node of a subgraph that is off by itself."""
        truth, stepper = self._near.truth, self._sides[side].stepper

        def compute(step: Node, arguments: list[Any]) -> Sequence[Any] | None:
            value = step.outputs[0]
            is_inner = value.graph is truth.graph and value.scope is not truth.graph.main
            if not is_inner or outermost(step) not in self._core or visits.count(step) > 8:
                return None
            visits.append(step)
            return stepper.apply(step, list(map(as_stored, step.reads, arguments)))

        visits: list[Node] = []
        made = MadeErrors(compute, self._judge.limit, are_true=True)
        truth.show(made)
        return next((each for each in made.by_node.items() if each[1].wrong), None)

    def _inherited(self) -> float:
        given = [value for value in self._core.inputs if value.step and is_float(value)]
        if not given:
            return 0.0
        before, truth = Region.of(self._core.graph, given).upstream(), self._near.truth
        fed = {v: truth.feeds[v.name] for v in before.inputs if v.name in truth.feeds}
        try:
            results = [run.evaluate(before, fed, given) for run in self._sides.values()]
        except RunError:
            return float("nan")
        want = dict(zip(truth.wanted, truth.values, strict=True))
        others = results[1] if len(results) > 1 else [want[value] for value in given]
        limits = [self._judge.limit] * len(given)
        return max(error.size for error in map(error_of, given, results[0], others, limits))
