"""The true value of a site, wholly in ball arithmetic, and how far roundings can move it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from flint import arb, ctx

from onnx_stable._graph.formats import SINGLE, Format
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import MOVING, ORDERING
from onnx_stable._graph.values import Array, Node, Value, op_of
from onnx_stable._run.interpreter import Observer, Schedule
from onnx_stable._truth import disturbances, reals
from onnx_stable._truth.referee import PRECISIONS, Referee, Truth, Way, lift, lowered
from onnx_stable._truth.tensors import Exact, TooLarge

ROUNDINGS = 4  # how many rounding errors of each input and each node are excused


class _Kept(Observer, dict[Value, Any]):
    def saw(self, value: Value, result: Any) -> None:
        self.setdefault(value, result)


class Probes:
    """Of a model with one output."""

    def __init__(self, graph: Graph) -> None:
        self._referee = Referee(graph)
        self._referee.most_iterations = 2_000
        self._schedule = Schedule(graph.main.steps, graph.main.outputs)

    @property
    def spent(self) -> int:
        """How many values have been computed so far."""
        return self._referee.spent

    @property
    def coarsest(self) -> Format:
        """The least accurate type in which the evaluations so far would have stored a value."""
        return self._referee.coarsest

    def truth(self, feeds: Mapping[str, Array]) -> Truth:
        (truth,) = self._referee.settle(self._schedule, self._lifted(feeds), Way(None))
        return _in_floats(truth)

    def already_wrong(
        self, feeds: Mapping[str, Array], truth: Truth, computed: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Where each of these values on the way was computed wrongly, or does not fit its type."""
        kept, found = _Kept(), {}
        self._referee.evaluate(
            self._schedule, self._lifted(feeds), Way(None), truth.precision, kept
        )
        for name, got in computed.items():
            x = kept.get(self._referee.graph.main.values[name])
            if isinstance(x, Exact) and got.shape == x.shape:
                true, limit = lowered(x), 2 * self.coarsest.tolerance
                is_number = x.spread([isinstance(v, arb) and v != 0 for v in x.table], bool)
                found[name] = is_number & ~(np.abs(got - true) < limit * np.abs(true))
        return found

    def sensitivity(
        self, feeds: Mapping[str, Array], driven: Collection[str], truth: Truth, seed: int
    ) -> Array:
        """How far the truth moves when each driven input is off by one rounding error.

        It is infinite where that is enough to leave the function's domain.
        """
        random = np.random.default_rng(seed)
        exact = {name: lift(value) for name, value in feeds.items()}
        for name in driven:
            x = exact[name]
            # Equal inputs must move apart, or a tie would look well conditioned.
            variants = x.places * 4 + random.integers(4, size=x.shape)
            x = Exact([value for value in x.table for _ in range(4)], variants, x.form)
            with ctx.workprec(truth.precision):
                x = x.moved(variants)
                exact[name] = disturbances.off_by_one_rounding(x, self.coarsest.roundoff, random)
        return self._shift(exact, truth, lost=np.inf)

    def noise(
        self, feeds: Mapping[str, Array], truth: Truth, seed: int, held: disturbances.Holding
    ) -> Array:
        """How far the result moves when each of the original's nodes rounds.

        It is infinite where the response is out of proportion to the rounding: held in this way,
        the formula has collapsed, as log(1 - sigmoid(100)) does when each value is held as itself.
        """
        graph = self._referee.graph

        def response(share: float) -> Array:
            return self._shift(feeds, truth, held(share, seed, graph), lost=np.inf) / share

        if _is_a_decision(graph.main.outputs[0]):
            # It jumps or it stays, so the roundings are multiplied, and tried with both signs.
            flips = (response(ROUNDINGS * sign) != 0 for sign in (2, -2))
            return np.where(np.logical_or(*flips), SINGLE.largest, 0)
        full, scaled = response(1), response(1 / 64)
        linear = np.isfinite(full) & (full <= 2 * scaled) & (scaled <= 2 * full)
        is_slight = np.maximum(full, scaled) <= self.coarsest.tolerance * np.abs(truth.values)
        return np.where(linear, full, np.where(is_slight, 0, np.inf))

    def swing(self, feeds: Mapping[str, Array], truth: Truth, seed: int) -> Array:
        """How far the result moves when exponents too large to have a fraction are rounded."""
        return self._shift(feeds, truth, disturbances.huge_exponents(seed), lost=np.inf)

    def needs_nan_inputs(self, feeds: Mapping[str, Array], truth: Truth) -> Array:
        """Where the true value depends on what stands in place of the NaN inputs.

        Elsewhere the NaN came in by something that cancels, such as a shift by the row's maximum.
        """
        random = np.random.default_rng(0)
        results = []
        for low, high in ((0.1, 0.9), (-9, -1), (1, 9), (-9, 9)):
            filled = {
                name: np.where(v != v, random.uniform(low, high, v.shape).astype(v.dtype), v)
                for name, v in feeds.items()
            }
            if (result := self.truth(filled)).values.shape == truth.values.shape:
                results.append(result)
        first = results[0].values if results else truth.values
        same = [
            np.isclose(each.values, first, 1e-14, 0, True) & ~each.unsettled for each in results
        ]
        return np.asarray(~np.all(same, axis=0))

    def sources(self, feeds: Mapping[str, Array], name: str, point: int) -> list[int]:
        """The elements of an input from which a NaN would reach this element of the output."""
        clean = {key: lift(np.where(v != v, np.ones_like(v), v)) for key, v in feeds.items()}
        x = clean[name]
        found = []
        for at in range(x.places.size):
            places = x.places.copy()
            places.flat[at] = len(x.table)
            marked = Exact([*x.table, reals.NAN_INPUT], places, x.form)
            reached = self._evaluate({**clean, name: marked}, PRECISIONS[0]).nan_input
            if point < reached.size and reached.flat[point]:
                found.append(at)
        return found

    def _shift(
        self,
        feeds: Mapping[str, Any],
        truth: Truth,
        disturbance: disturbances.Disturbance | None = None,
        lost: float = 0.0,
    ) -> Array:
        """`lost` is the shift of a value that is no longer known or defined."""

        def disturb(step: Node, arguments: list[Any], result: Any) -> Any:
            is_computed = isinstance(result, Exact) and step.op not in MOVING
            return (
                disturbance(step, arguments[0], result) if disturbance and is_computed else result
            )

        try:
            moved = self._evaluate(feeds, truth.precision, disturb).values
        except TooLarge:
            return np.zeros(truth.values.shape)
        if moved.shape != truth.values.shape:
            return np.zeros(truth.values.shape)
        shift = np.abs(moved - truth.values)
        return np.where(moved == truth.values, 0.0, np.where(np.isnan(shift), lost, shift))

    def _evaluate(self, feeds: Mapping[str, Any], precision: int, disturb: Any = None) -> Truth:
        way = Way(None, disturb=disturb)
        return _in_floats(
            self._referee.evaluate(self._schedule, self._lifted(feeds), way, precision)[0]
        )

    def _lifted(self, feeds: Mapping[str, Any]) -> dict[Value, Any]:
        return {value: lift(array) for value, array in self._referee.fed(feeds).items()}


def _is_a_decision(result: Value) -> bool:
    op = op_of(result)
    return op in ORDERING and (op != "TopK" or result.index == 1)


def _in_floats(truth: Truth) -> Truth:
    return replace(truth, values=np.where(truth.unsettled, np.nan, truth.values.astype(float)))
