"""Scores a site's results, before and after, against the truth. docs/verify.md states the rules."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from onnx_stable._compare.error import distances
from onnx_stable._graph.formats import DOUBLE, FORMATS
from onnx_stable._graph.values import Array
from onnx_stable._truth.referee import Truth
from onnx_stable._truth.tolerance import MARGIN, Tolerance
from onnx_stable._verify.cut_site import CutSite, Runs
from onnx_stable._verify.trials import Trial
from onnx_stable._verify.verification import Accuracy, Curve, Flaw

_PLOTTED = 256  # points from one trial


@dataclass(frozen=True)
class Spot:
    """An element of one trial's output."""

    trial: Trial
    at: int
    true: float
    before: float
    after: float
    size: float  # of the input that leads to it


@dataclass(frozen=True)
class Fault:
    flaw: Flaw
    run: str
    spot: Spot


class Pair:
    """One way of running a trial: the two results and their errors."""

    def __init__(self, before: Array, after: Array, truth: Truth, tolerance: Tolerance) -> None:
        true, form, self._tolerance = truth.values.ravel(), tolerance.form, tolerance
        self.before, self.after = (r.astype(np.float64).ravel() for r in (before, after))
        stored = FORMATS.get(before.dtype)
        self.old, self.new = (
            np.where(np.isnan(true), 0, distances(r.ravel(), true)) for r in (before, after)
        )
        # An overflow in a denominator shows as a zero.
        collapsed = (self.before == 0) & (np.abs(true) > math.sqrt(form.tolerance))
        self.overflowed = (self.old > 0) & (~np.isfinite(self.before) | (collapsed & bool(stored)))
        self.in_range = np.abs(true) < (stored or form).largest
        self.curable = self.overflowed & self.in_range
        self.lost_nan = truth.nan_input.ravel() & np.isnan(self.before) & ~np.isnan(self.after)
        self._far = np.asarray(self.new > MARGIN * tolerance.basic)
        self.is_right = not self._far.any()  # before any allowance, which spares the rest

    @property
    def worse(self) -> Array:
        if self.is_right:
            return self._far
        missed = (self.new > MARGIN * self._tolerance.to_keep) & (self.new > MARGIN * self.old)
        is_no_better = self._tolerance.at_edge & (self.old > MARGIN * self._tolerance.basic)
        return np.asarray(missed & ~self.overflowed & ~is_no_better)

    @property
    def broke(self) -> Array:
        return np.asarray(self.worse & (self.old <= self._tolerance.to_keep))

    @property
    def misses(self) -> Array:
        return self._far if self.is_right else self.new > MARGIN * self._tolerance.allowed

    @property
    def clamped(self) -> Array:
        changed = self.overflowed & np.isfinite(self.after) & (self.after != self.before)
        return np.asarray(changed & self.misses & ~self._tolerance.is_swamped)

    @property
    def was_wrong(self) -> Array:
        return self.old > MARGIN * self._tolerance.allowed

    @property
    def undecided(self) -> Array:
        """Wrong before and after, where one rounding decides the answer."""
        is_open = self._tolerance.is_swamped | (self._tolerance.at_edge & ~self.clamped)
        return np.asarray(is_open & self.misses & ~self.broke)

    @property
    def left(self) -> Array:
        """Wrong afterwards, though the truth fits and no one rounding decides it."""
        return np.asarray(
            self.in_range & self.misses & ~self._tolerance.is_swamped & ~self._tolerance.at_edge
        )


@dataclass(frozen=True)
class _Points:
    """The elements of one trial's output, flattened."""

    trial: Trial
    truth: Truth
    inputs: Array  # for each, the most extreme input that may lead to it
    harshness: Array
    is_finite: bool  # all the inputs are

    def mildest(self, where: Array, pair: Pair) -> Spot:
        at = int(np.flatnonzero(where)[np.argmin(self.harshness[where])])
        values = self.truth.values.flat[at], pair.before[at], pair.after[at], self.harshness[at]
        return Spot(self.trial, at, *map(float, values))


@dataclass
class _Tally:
    """One side's record, by relative error and by error that is absolute below 1."""

    non_finite: int = 0
    inaccurate: list[int] = field(default_factory=lambda: [0, 0])
    worst: list[float] = field(default_factory=lambda: [0.0, 0.0])
    plotted: list[Array] = field(default_factory=list)

    def add(self, finite: Array, errors: Array, tolerance: float, shown: Array) -> None:
        self.non_finite += int(np.count_nonzero(~finite & (errors[0] > 0)))
        for measure, error in enumerate(errors if finite.all() else errors.compress(finite, 1)):
            self.inaccurate[measure] += int(np.count_nonzero(error > MARGIN * tolerance))
            self.worst[measure] = max(self.worst[measure], float(error.max(initial=0)))
        self.plotted.append(errors[:, shown])

    def accuracy(self, measure: int) -> Accuracy:
        return Accuracy(self.non_finite, self.inaccurate[measure], self.worst[measure])


class Score:
    """Gathers the trials of one site. The figures are those of the first way of running it."""

    def __init__(self, elementwise: bool) -> None:
        self._elementwise = elementwise
        self.judged = self.unsettled = self.undefined = self.undecided = self.inherited = 0
        self.wrong_already: dict[str, None] = {}  # the names of the inherited values
        self.faults: list[Fault] = []
        self._before, self._after = _Tally(), _Tally()
        self._inputs: list[Array] = []
        self._mildest: dict[str, Spot] = {}
        self._unmended: dict[str, Spot] = {}
        self._mended: set[str] = set()
        self._left: dict[str, Spot] = {}
        self._bettered: set[str] = set()

    def add(self, site: CutSite, trial: Trial, truth: Truth, runs: Runs) -> None:
        known = ~np.isnan(truth.values).ravel()
        self.judged += int(known.sum())
        self.unsettled += int(truth.unsettled.sum())
        self.undefined += int(known.size - known.sum() - truth.unsettled.sum())
        tolerance = Tolerance(site.probes, trial.feeds, site.driven, truth)
        pairs = _paired(runs, truth, tolerance)
        first = next(iter(pairs.values()))
        inputs = np.broadcast_to(self._input_of_each(trial, truth.values.shape), known.shape)
        # What an infinite input does to the original is no overflow, and need not be mended.
        is_finite = all(np.isfinite(trial.feeds[name]).all() for name in site.driven)
        points = _Points(trial, truth, inputs, _harshness(inputs), is_finite)
        is_left = is_finite and any(pair.left.any() for pair in pairs.values())
        wrong = site.already_wrong(trial.feeds, truth) if is_left else {}
        inherited = self._reached(wrong.values(), truth.values.shape)
        is_due = is_finite & (points.harshness <= tolerance.headroom) & ~inherited

        self._probe(pairs, tolerance, points, is_due)
        if any(pair.lost_nan.any() for pair in pairs.values()):
            needed = site.probes.needs_nan_inputs(trial.feeds, truth).ravel()
            for pair in pairs.values():
                pair.lost_nan &= needed
        for run, pair in pairs.items():
            self._note_flaws(run, pair, points, is_due)
        if count := int((first.left & inherited).sum()):
            self.inherited += count
            self.wrong_already |= dict.fromkeys(wrong)
        self._tally(first, tolerance, points, first.undecided & known)

    def _is_news(self, run: str, left: Array, points: _Points) -> Array:
        """One point makes a site partial, so only a milder one is worth the probes."""
        mildest = self._left.get(run)
        return np.asarray(left & (points.harshness < mildest.size)) if mildest else left

    def _probe(
        self, pairs: dict[str, Pair], tolerance: Tolerance, points: _Points, is_due: Array
    ) -> None:
        first = next(iter(pairs.values()))

        def convicts(run: str, pair: Pair) -> bool:
            is_idle = points.is_finite and run not in self._mended | self._bettered
            left = pair.left & (is_due | (pair.curable & is_idle))
            return bool((pair.worse | pair.clamped).any() or self._is_news(run, left, points).any())

        def suspect() -> bool:
            return any(itertools.starmap(convicts, pairs.items()))

        def inexact() -> bool:
            allowed = MARGIN * (tolerance.basic + tolerance.conditioning)
            return any(((e > allowed) & np.isfinite(e)).any() for e in (first.old, first.new))

        if not all(pair.is_right for pair in pairs.values()):
            tolerance.probe_while(suspect)
        tolerance.probe_inputs(inexact, 3 if is_due.size <= 4096 else 1)

    def _note_flaws(self, run: str, pair: Pair, points: _Points, is_due: Array) -> None:
        kinds = {Flaw.BROKE: pair.broke, Flaw.CLAMPED: pair.clamped, Flaw.LOST_NAN: pair.lost_nan}
        for flaw, where in kinds.items():
            if where.any():
                self.faults.append(Fault(flaw, run, points.mildest(where, pair)))
        left, cured = pair.left & points.is_finite, pair.in_range & ~pair.misses
        if (pair.curable & cured).any():
            self._mended.add(run)
        elif (pair.curable & left).any():
            _keep_milder(self._unmended, run, points.mildest(pair.curable & left, pair))
        if (cured & pair.was_wrong).any():
            self._bettered.add(run)
        if (left := self._is_news(run, left & is_due, points)).any():
            _keep_milder(self._left, run, points.mildest(left, pair))

    def _tally(self, pair: Pair, tolerance: Tolerance, points: _Points, undecided: Array) -> None:
        self.undecided += int(undecided.sum())
        self.judged -= int(undecided.sum())
        limit = tolerance.form.tolerance
        scale = tolerance.size + (tolerance.conditioning + tolerance.underflow) / limit
        scales = np.stack([scale, np.maximum(scale, 1)])
        np.minimum(scales, DOUBLE.largest, out=scales)  # so that an infinite error stays one
        old, new = pair.old / scales, pair.new / scales
        # Where the truth is infinite, NaN is no better or worse than the wrong infinity.
        for errors, result in ((old, pair.before), (new, pair.after)):
            errors[:, undecided | (~pair.in_range & ~np.isfinite(result))] = 0
        shown = np.flatnonzero(pair.in_range & np.isfinite(points.inputs))
        shown = shown[:: len(shown) // _PLOTTED + 1]
        self._inputs.append(points.inputs[shown])
        self._before.add(np.isfinite(pair.before), old, limit, shown)
        self._after.add(np.isfinite(pair.after), new, limit, shown)
        inaccurate = (old[0] > MARGIN * limit) & (new[0] <= limit)
        overflow = pair.curable & (points.is_finite | (new[1] <= limit))
        for label, where in (("overflow", overflow), ("inaccurate", inaccurate)):
            if where.any():
                _keep_milder(self._mildest, label, points.mildest(where, pair))

    def _reached(self, places: Iterable[Array], shape: tuple[int, ...]) -> Array:
        """The output elements that may depend on these places of other values."""
        reached = np.zeros(shape, bool)
        for each in places:
            reached |= each if self._elementwise and each.shape == shape else each.any()
        return reached.ravel()

    def _input_of_each(self, trial: Trial, shape: tuple[int, ...]) -> Array:
        """For each output element, the most extreme of the inputs that may lead to it.

        If that is the same for all, it is given once.
        """
        count = math.prod(shape)
        given = [trial.feeds[name].astype(np.float64) for name in trial.focus]
        if not given:
            return np.zeros(1)
        if self._elementwise:
            table = np.stack([np.broadcast_to(values, shape).ravel() for values in given])
            return np.asarray(table[np.argmax(_harshness(table), axis=0), np.arange(count)])
        values = np.concatenate([values.ravel() for values in given])
        sizes = np.abs(values)
        ends = values[[sizes.argmax(), sizes.argmin()]] if values.size else np.zeros(1)
        return np.asarray(ends[[np.argmax(_harshness(ends))]])

    def fault(self) -> Fault | None:
        """The fault at the mildest input, preferably one where the original was finite."""
        if self.faults:
            return min(self.faults, key=lambda f: (not math.isfinite(f.spot.before), f.spot.size))
        improved = self._mended | self._bettered
        unmended = {run: spot for run, spot in self._unmended.items() if run not in improved}
        left = {run: spot for run, spot in self._left.items() if run in self._bettered}
        flaw = Flaw.MENDS_NONE if unmended and not self._mended else Flaw.LEFT
        return next((Fault(flaw, *item) for item in (unmended or left).items()), None)

    @property
    def breaks_at(self) -> Spot | None:
        return self._mildest.get("overflow") or self._mildest.get("inaccurate")

    @property
    def is_relative(self) -> bool:
        """Whether the new form is accurate relative to even the smallest results."""
        return self._after.inaccurate[0] == self._after.inaccurate[1]

    def accuracies(self) -> tuple[Accuracy, Accuracy]:
        measure = int(not self.is_relative)
        return self._before.accuracy(measure), self._after.accuracy(measure)

    def curve(self, label: str) -> Curve:
        measure = int(not self.is_relative)
        before, after = (
            np.concatenate([errors[measure] for errors in tally.plotted])
            for tally in (self._before, self._after)
        )
        return Curve(np.concatenate(self._inputs), before, after, label)


def _paired(runs: Runs, truth: Truth, tolerance: Tolerance) -> dict[str, Pair]:
    """Ways of running that give the same bits share a pair."""
    pairs: dict[tuple[bytes, bytes], Pair] = {}
    keys = {name: (before.tobytes(), after.tobytes()) for name, (before, after) in runs.items()}
    for name, key in keys.items():
        pairs[key] = pairs.get(key) or Pair(*runs[name], truth, tolerance)
    return {name: pairs[key] for name, key in keys.items()}


def _harshness(values: Array) -> Array:
    """The magnitude; values far below 1 count as a little harsher, the smaller they are."""
    size = np.nan_to_num(np.abs(values), nan=np.inf, posinf=np.inf)
    return np.where(size >= 1, size, 1 - np.log2(np.maximum(size, 5e-324)) / 1100)


def _keep_milder(spots: dict[str, Spot], key: str, spot: Spot) -> None:
    if key not in spots or spot.size < spots[key].size:
        spots[key] = spot
