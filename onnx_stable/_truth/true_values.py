"""A model's true values on one input, and how far rounding its inputs and weights moves them.

They are computed in float64, and once more with each result off by a few of float64's own
roundings. Where that shows, as many of the last nodes as are affordable go into ball arithmetic.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnx_stable._graph.constants import uniform
from onnx_stable._graph.dtypes import is_float
from onnx_stable._graph.formats import SINGLE, Format, coarsest, format_of, is_floating, retyped
from onnx_stable._graph.operators import CASTING, SELECTING, traits
from onnx_stable._graph.region import Region
from onnx_stable._graph.values import Array, Node, Value
from onnx_stable._graph.walks import upstream, walk
from onnx_stable._run.child import OverLimit
from onnx_stable._run.interpreter import Feeds, Observer, RunError, Schedule, Values
from onnx_stable._run.ranges import flops_of
from onnx_stable._truth.balls import Doubt
from onnx_stable._truth.disturbances import ENDING_IN_A_LOG
from onnx_stable._truth.jitter import Ties, hashed, jittered
from onnx_stable._truth.referee import PRECISIONS, Referee, Truth, Way, guesses, outermost
from onnx_stable._truth.tensors import Exact, TooLarge

_BUDGET = 200_000  # values and products in ball arithmetic
_NODE_COST = 32
# How many roundings of each input and weight are excused. A sound sum makes many of its own.
_ROUNDINGS, _ROUNDINGS_BESIDE_SUMS = 4, 32
_MARGIN = 2
MASK = -1e4  # a mask is no nearer to 0
_GUARD = 1e-3  # an epsilon is no larger

Evaluate = Callable[[Values, Sequence[Value]], Sequence[Any]]


class _Costs(Observer, dict[Node, int]):
    def ran(self, step: Node, arguments: list[Any], results: Sequence[Any]) -> None:
        sizes = (getattr(each, "size", 0) for each in (*arguments, *results))
        cost = max(*sizes, _NODE_COST, flops_of(step, arguments, results[0]) // 2)
        self[outermost(step)] = self.get(outermost(step), 0) + cost


class TrueValues:
    """Of the outputs, or of any values of the main graph. Each is computed when first asked for."""

    def __init__(
        self,
        referee: Referee,
        feeds: Feeds,
        wanted: Sequence[Value] = (),
        form: Format | None = None,
    ) -> None:
        self.referee, self.graph, self.feeds = referee, referee.graph, feeds
        self.wanted = list(wanted or self.graph.main.outputs)
        self.form = form or coarsest(self.graph.dtypes)
        self.steps = Region.of(self.graph, upstream(self.wanted)).nodes
        self._schedule = Schedule(self.steps, self.wanted)
        self._given = {v: retyped(x, np.float64) for v, x in referee.fed(feeds).items()}
        self._way, self._precision, self._costs = Way(), PRECISIONS[0], _Costs()
        self.slack: list[Any] = [0.0] * len(self.wanted)
        self.probes = 0

    def of(self, wanted: Sequence[Value]) -> TrueValues:
        return TrueValues(self.referee, self.feeds, wanted, self.form)

    @property
    def values(self) -> list[Any]:
        """NaN where one is undefined or unknown."""
        return [truth.values for truth in self._truths]

    @property
    def unknown(self) -> list[Array]:
        return [truth.unsettled for truth in self._truths]

    @cached_property
    def decides(self) -> bool:
        """Whether a rounding can make a value jump."""
        steps = (step for step in self.graph.steps() if step.reads and is_float(step.reads[0]))
        return any(
            traits(step.op).decides or (step.op in CASTING and not is_float(step.outputs[0]))
            for step in steps
        )

    @property
    def cost(self) -> int:
        """Of one evaluation, in values and products."""
        return sum(self._costs.values()) if self._truths else 0

    @cached_property
    def _truths(self) -> list[Truth]:
        ties = Ties()
        truths = self.referee.settle(self._schedule, self._given, self._way, self._costs, ties)
        tied = self._hanging_on(ties)
        doubts = list(map(np.logical_or, tied, self._doubts(truths)))
        if any(map(np.any, doubts)) and (tail := self._affordable()):
            try:
                way = Way(tail)
                truths = self.referee.settle(self._schedule, self._given, way)
                self._way, self._precision = way, truths[0].precision
                is_whole = all(step in tail or step not in self._costs for step in self.steps)
                doubts = [np.False_] * len(truths)
                if not is_whole:
                    doubts = list(map(np.logical_or, tied, self._doubts(truths)))
            except TooLarge:
                pass
        return list(map(_without, truths, doubts))

    def _doubts(self, truths: list[Truth]) -> list[Any]:
        """Where float64's own rounding or range may be what decides."""
        moved = self._moved(truths, self._given, replace(self._way, disturb=jittered))
        if any(is_floating(t.values) and not np.isfinite(t.values).all() for t in truths):
            # A difference that the jitter made negative has no logarithm either.
            way = replace(self._way, disturb=partial(jittered, order=-1))
            moved = list(map(np.maximum, moved, self._moved(truths, self._given, way)))
        floors: list[Any] = [0.0] * len(truths)
        for seed in range(3 if self.referee.library.borrowed else 0):  # they round in float32
            floors = list(map(np.maximum, floors, self._shaken(truths, seed)))
        return self._beyond_tolerance(truths, moved, floors)

    def _hanging_on(self, ties: Ties) -> list[Any]:
        """Where it matters how a tie goes that only float64 has made."""

        def way(doubts: defaultdict[Node, Doubt]) -> Way:
            return Way(disturb=partial(ties.decided, doubts))

        doubts: defaultdict[Node, Doubt] = defaultdict(Doubt)
        nothing: list[Any] = [0.0] * len(self.wanted)
        if not ties:
            return nothing
        if (tied := self._disturbed(self._given, way(doubts))) is None:
            return [True] * len(self.wanted)
        moved = nothing
        for others in guesses(doubts):
            moved = list(map(np.maximum, moved, self._moved(tied, self._given, way(others))))
        return self._beyond_tolerance(tied, moved, nothing)

    def _beyond_tolerance(
        self, truths: list[Truth], moved: list[Any], floors: list[Any]
    ) -> list[Any]:
        found = []
        for value, truth, distance, floor in zip(self.wanted, truths, moved, floors, strict=True):
            form = format_of(value.dtype) or SINGLE
            size = np.abs(truth.values) if is_floating(truth.values) else 0
            allowed = min(form.tolerance, SINGLE.tolerance) / 2 * size + form.smallest_normal
            found.append(distance > np.fmax(np.where(np.isinf(size), 0, allowed), floor))
        return found

    def _affordable(self) -> set[Node]:
        """The last nodes, nearest first."""
        left = _BUDGET

        def affordable(values: Sequence[Value]) -> list[Node]:
            nonlocal left
            found = []
            for step in filter(None, (value.step for value in values)):
                if step not in seen and (cost := self._costs.get(step, 0)) <= left:
                    left -= cost
                    seen.add(step)
                    found.append(step)
            return found

        seen: set[Node] = set()
        return set(walk(affordable(self.wanted), lambda step: affordable(step.operands)))

    def probe(self) -> None:
        """Round the inputs and weights in one more way, and let `slack` cover what that does."""
        moved = self._shaken(self._truths, self.probes)
        self.slack = [np.maximum(a, _MARGIN * b) for a, b in zip(self.slack, moved, strict=True)]
        self.probes += 1

    def _shaken(self, truths: list[Truth], seed: int) -> list[Any]:
        has_sums = not self.form.is_half and any(traits(op).sums for op in self.graph.operators)
        size = self.form.roundoff * (_ROUNDINGS_BESIDE_SUMS if has_sums else _ROUNDINGS)
        if self.decides:  # a near tie flips in one of two opposite draws
            seed, size = seed // 2, size * (-1) ** seed
        random = np.random.default_rng(seed)

        def given(x: Any) -> Any:
            if not is_floating(x):
                return x
            # Equal masks round alike, and so still cancel.
            noise = np.where(x <= MASK, hashed(x, seed), random.uniform(-1, 1, x.shape))
            return np.where(np.abs(x) == 1, x, x * (1 + size * noise))

        def disturb(step: Node, arguments: list[Any], result: Any) -> Any:
            if step in self.referee.at_branch_cut and not any(
                isinstance(x, Exact) for x in arguments
            ):
                return result ^ (arguments[0] == arguments[1])
            if step.op in ("DFT", "STFT") and is_floating(result):  # its weights are rounded too
                typical = np.abs(result).mean(
                    (_transformed_axis(step, arguments), -1), keepdims=True
                )
                return result + size * typical * random.uniform(-1, 1, result.shape)
            if step not in self._logs_of_sums and step.op not in ENDING_IN_A_LOG:
                return result
            noise = _ROUNDINGS * self.form.roundoff * random.uniform(-1, 1)
            return result + (result.scalar(noise) if isinstance(result, Exact) else noise)

        weight = partial(shaken_weight, size=size, seed=seed)
        way = replace(self._way, weight=weight, disturb=disturb)
        return self._moved(truths, {v: given(x) for v, x in self._given.items()}, way)

    @cached_property
    def _logs_of_sums(self) -> set[Node]:
        """A sum near 1 is rounded, so its logarithm is right only to that much, in any runtime."""

        def is_near(value: Value) -> bool:
            guards = (uniform(each) for each in value.inputs if value.op in ("Add", "Max"))
            is_guarded = any(0 < (each or 0) <= _GUARD for each in guards)
            is_passed = is_guarded or value.op in (*SELECTING, *CASTING, "Div", "Clip")
            return is_passed or traits(value.op).sums

        logs = (step for step in self.graph.steps() if step.op == "Log")
        sources = {step: upstream(step.outputs, is_near, 6) for step in logs}
        return {step for step, found in sources.items() if any(traits(v.op).sums for v in found)}

    def _disturbed(self, given: Values, way: Way) -> list[Truth] | None:
        """None where an index or a size hangs on a rounding."""
        try:
            return self.referee.evaluate(self._schedule, given, way, self._precision)
        except OverLimit:
            raise
        except RunError:
            return None

    def _moved(self, truths: list[Truth], given: Values, way: Way) -> list[Any]:
        if (others := self._disturbed(given, way)) is None:
            return [math.inf] * len(truths)
        triples = zip(self.wanted, truths, others, strict=True)
        return [_distance(value, a.values, b.values) for value, a, b in triples]

    def show(self, observer: Observer) -> None:
        """Let it see a run in float64."""
        self.referee.evaluate(self._schedule, self._given, Way(), self._precision, observer)

    def with_stand_in(
        self, region: Region, evaluate: Evaluate, inputs: Sequence[Value] | None = None
    ) -> list[Any]:
        """The values if something else computes this region, from the truth of these inputs."""
        inputs = [v for v in inputs or region.inputs if v.step or v in self._given]
        ends = (value for value in self.wanted if value.step not in region)
        later = Region.of(self.graph, upstream(ends, lambda value: value.step not in region))
        after = region.downstream()
        if any(value.step in after for value in inputs):
            raise RunError("the region cannot run at one time")
        read = {*self.wanted, *(v for step in later for v in step.operands)}
        stand_in = Node("stand-in", tuple(inputs), attributes={})
        stand_in.outputs = [value for value in region.values if value in read]

        def run(arguments: list[Any]) -> Sequence[Any]:
            return evaluate(dict(zip(inputs, arguments, strict=True)), stand_in.outputs)

        needed = Region.of(self.graph, upstream(inputs)) | later
        order = [step for step in needed if step not in after] + [stand_in] * bool(stand_in.outputs)
        order += [step for step in later if step in after]
        way = replace(self._way if self._truths else Way(), stand_in=(stand_in, run))
        schedule = Schedule(order, self.wanted)
        return [
            t.values for t in self.referee.evaluate(schedule, self._given, way, self._precision)
        ]


def _transformed_axis(step: Node, arguments: list[Any]) -> int:
    if step.op == "DFT" and step.outputs[0].graph.opset < 20:
        return int(step.attributes.get("axis", 1))
    is_given = step.op == "DFT" and len(arguments) > 2 and arguments[2] is not None
    return int(arguments[2].item()) if is_given else -2


def shaken_weight(array: Array, size: float, seed: int) -> Array:
    """Equal elements move together. Whole numbers and lone constants are taken to be exact."""
    wide = array.astype(np.float64)
    if array.size < 2 or (array.flat[0] == array.flat[-1] and (array == array.flat[0]).all()):
        return wide
    noise = hashed(array, seed)
    noise[array == np.rint(array)] = 0
    noise *= size
    noise += 1
    return np.asarray(np.multiply(wide, noise, out=wide))


def _distance(value: Value, a: Any, b: Any) -> Any:
    if not isinstance(a, np.ndarray) or a.dtype == object:
        return 0.0
    if a.shape != np.shape(b):
        return math.inf
    if not is_floating(a):
        return np.where(a == b, 0, math.inf)
    top = (format_of(value.dtype) or SINGLE).largest
    with np.errstate(all="ignore"):
        a, b = (np.where(np.abs(x) > top, x * math.inf, x) for x in (a, b))
        distance = np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, distance)


def _without(truth: Truth, doubtful: Any) -> Truth:
    if not np.any(doubtful):
        return truth
    values = np.where(doubtful, np.nan, truth.values) if is_floating(truth.values) else truth.values
    return replace(truth, values=values, unsettled=truth.unsettled | doubtful)
