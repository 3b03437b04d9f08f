"""Judges one cut site: drives it through the trials, and explains the outcome."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnx_stable._graph.values import Array
from onnx_stable._run.interpreter import RunError
from onnx_stable._truth.tensors import MOST_ELEMENTS, TooLarge
from onnx_stable._verify.cut_site import CutSite, RewrittenFails, Runs
from onnx_stable._verify.score import Score, Spot
from onnx_stable._verify.trials import ORDINARY, Trial
from onnx_stable._verify.verification import Flaw, Judgement, Point, Verdict

MOST_TRIALS = 600
_ELEMENT_BUDGET = 3_000_000  # over all the trials at one set of shapes
_WORK_BUDGET = 20_000_000  # values computed by the referee, likewise
_CONFIRMING_TRIALS = 12  # at the site's own lengths, after the rest at reduced ones
_MOST_LISTED = 128  # input elements searched for those that an output element depends on
_MOST_OBSERVED = 1 << 13  # elements; a larger site meets its own values in the whole models' run
_ENOUGH_FAULTS = 24
_BATCH_ELEMENTS = 4096  # trials are run together, up to about this size
MODEL_INPUTS = "the whole model's inputs"


class _Mismatch(Exception):
    """The two sides do not even give the same shape and type."""


@dataclass(frozen=True)
class Surroundings:
    """What the models around a site tell about it."""

    names: Mapping[str, str]  # of its inputs, in the original
    observed: bool  # its samples are what the whole model computed, and make a trial too
    has_new_weights: bool
    batch: int | None  # the size of the model's first axis in the samples, if that is dynamic


class SiteJudge:
    def __init__(self, site: CutSite, context: Surroundings, tick: Callable[[], None]) -> None:
        self._site, self._context, self._tick = site, context, tick
        self._score = Score(site.is_elementwise)
        self._site_of: dict[tuple[tuple[int, ...], ...], CutSite] = {}
        self._notes = [
            f"{context.names[name]} was driven only from {low:.7g} to {high:.7g}, as --range allows"
            for name, (low, high) in site.bounds.items()
        ]

    def judge(self) -> Judgement:
        try:
            with np.errstate(all="ignore"):
                return self._judgement(self._drive_all())
        except _Mismatch as error:
            return Judgement(Verdict.FAILED, str(error), differs_plainly=True)
        except RewrittenFails as error:
            return Judgement(Verdict.FAILED, f"the new form does not run: {error}")
        except RunError as error:
            return Judgement(Verdict.NOT_JUDGED, str(error))

    def _drive_all(self) -> CutSite:
        own = self._site
        reduced = own.reduced()
        if reduced:
            try:
                self._drive(reduced, _trials(reduced, MOST_TRIALS, _WORK_BUDGET))
            except (RewrittenFails, _Mismatch):
                # A branch that ordinary values pass over may be tied to the site's own shapes.
                reduced, self._score = None, Score(own.is_elementwise)
        main = reduced or own
        if not reduced:
            self._drive(own, _trials(own, MOST_TRIALS, _WORK_BUDGET))
        if not main.original_loads:
            self._notes.append(
                "onnxruntime cannot run the original as it stands; its figures come from running "
                "it node by node, with NumPy for what is missing"
            )
        if not self._score.faults:
            self._compare_empty()
        try:
            if reduced:
                long = own if self._context.has_new_weights else own.with_fewer_rows()
                self._drive(long, _trials(long, _CONFIRMING_TRIALS, _WORK_BUDGET // 20))
        except TooLarge:
            if self._context.has_new_weights:  # the reduced site holds only a corner of them
                raise
            self._notes.append("judged at reduced shapes only: its own are too large")
        if self._context.observed and own.size <= _MOST_OBSERVED:
            try:
                self._drive(own, [Trial(MODEL_INPUTS, dict(own.samples), own.driven)])
            except TooLarge:
                self._notes.append("too large to judge on the whole model's own values as well")
        return main

    def _drive(self, site: CutSite, trials: Iterable[Trial]) -> None:
        for trial, runs in _with_runs(site, trials):
            if self._differs_plainly or self._has_enough_faults:
                return  # nothing more is to be learnt
            _require_alike(runs.values())
            truth = site.probes.truth(trial.feeds)
            if truth.values.shape != next(iter(runs.values()))[0].shape:
                if trial.kind == ORDINARY:
                    raise RunError("onnxruntime and the referee disagree on the original's shape")
                continue  # the shape depends on the values, as after NonZero
            self._site_of[_shapes(trial)] = site
            self._score.add(site, trial, truth, runs)
            self._tick()

    def _compare_empty(self) -> None:
        """If the original accepts an empty batch, the new form has to."""
        site, batch = self._site, self._context.batch
        if batch is None or any(batch in shape[1:] for shape in site.shapes):
            return
        if any(site.samples[name].shape[:1] != (batch,) for name in site.driven):
            return
        try:
            for before, after in site.run(empty := site.emptied(batch)).values():
                # Before 1.32, onnxruntime ignores a negative axis of the original's reductions.
                if before.shape != after.shape == site.probes.truth(empty).values.shape:
                    before = np.empty(after.shape, before.dtype)
                _require_alike([(before, after)])
        except (RewrittenFails, _Mismatch) as error:
            raise type(error)(f"{error} (on an empty batch)") from None
        except RunError:
            return

    @property
    def _has_enough_faults(self) -> bool:
        """A value that was right and is broken tells the most, so it is sought for longer."""
        faults = self._score.faults
        return len(faults) >= _ENOUGH_FAULTS * (
            1 if any(f.flaw is Flaw.BROKE for f in faults) else 4
        )

    @property
    def _differs_plainly(self) -> bool:
        faults = self._score.faults
        return any(f.spot.trial.kind == ORDINARY or f.flaw is Flaw.LOST_NAN for f in faults)

    def _judgement(self, site: CutSite) -> Judgement:
        score = self._score
        if not score.judged:
            flaw = Flaw.NEVER_SETTLED if score.unsettled > score.undefined else Flaw.NEVER_DEFINED
            return Judgement(Verdict.NOT_JUDGED, flaw.value, flaw=flaw)
        if score.inherited:
            self._notes.append(
                f"{score.inherited:,} points stay wrong through {', '.join(score.wrong_already)}, "
                "which the edit only reads; `check --search` shows whether an input can cause that"
            )
        form = site.probes.coarsest
        before, after = score.accuracies()
        shown = [self._context.names[name] for name in site.driven]
        single = site.is_elementwise and len(shown) == 1
        judgement = Judgement(
            Verdict.PASSED,
            breaks_at=self._point(score.breaks_at) if score.breaks_at else None,
            element_type=form.dtype.name,
            tolerance=form.tolerance,
            relative=score.is_relative,
            judged=score.judged,
            unsettled=score.unsettled,
            undefined=score.undefined,
            hanging=score.undecided,
            inherited=score.inherited,
            before=before,
            after=after,
            notes=tuple(self._notes),
            curve=score.curve(shown[0] if single else "most extreme input"),
        )
        if not (fault := score.fault()):
            return judgement
        return replace(
            judgement,
            verdict=Verdict.PARTIAL if fault.flaw is Flaw.LEFT else Verdict.FAILED,
            reason=fault.flaw.value + (f" ({fault.run})" if fault.run else ""),
            flaw=fault.flaw,
            failure=self._point(fault.spot),
            differs_plainly=self._differs_plainly
            and fault.flaw not in (Flaw.MENDS_NONE, Flaw.LEFT),
        )

    def _point(self, spot: Spot) -> Point:
        site, feeds = self._site_of[_shapes(spot.trial)], spot.trial.feeds
        partial = any(feeds[name].size > _MOST_LISTED for name in site.driven)
        inputs = {}
        for name in site.driven:
            values = feeds[name].astype(np.float64).ravel()
            if partial:
                chosen = [values.min(), values.max()]
            else:
                chosen = list(values[site.probes.sources(feeds, name, spot.at)])
            if chosen:
                inputs[self._context.names[name]] = [float(value) for value in chosen]
        if not inputs and site.is_elementwise:  # no NaN passes through a numbering
            spread = np.broadcast_arrays(*(feeds[name] for name in site.driven))
            for name, values in zip(site.driven, spread, strict=True):
                if spot.at < values.size:
                    inputs[self._context.names[name]] = [float(values.flat[spot.at])]
        return Point(inputs, spot.true, spot.before, spot.after, spot.trial.kind, partial)


def _shapes(trial: Trial) -> tuple[tuple[int, ...], ...]:
    return tuple(value.shape for value in trial.feeds.values())


def _trials(site: CutSite, most: int, work: int) -> Iterator[Trial]:
    """As many as the budgets allow. They count work, not time, so every machine judges alike."""
    if site.size > MOST_ELEMENTS:
        raise TooLarge
    least = min(most // 3, _CONFIRMING_TRIALS + 1)
    for done, trial in enumerate(itertools.islice(site.trials(), most)):
        if done > least and (done * site.size > _ELEMENT_BUDGET or site.probes.spent > work):
            return
        yield trial


def _with_runs(site: CutSite, trials: Iterable[Trial]) -> Iterator[tuple[Trial, Runs]]:
    """The runs come before the truth, as they refuse a site whose types do not fit."""
    waiting, count = iter(trials), 1
    while batch := list(itertools.islice(waiting, count)):
        yield from zip(batch, site.run_each([trial.feeds for trial in batch]), strict=True)
        count = max(min(4 * count, _BATCH_ELEMENTS // max(site.size, 64)), 1)


def _require_alike(results: Iterable[tuple[Array, Array]]) -> None:
    for before, after in results:
        if (before.dtype, before.shape) != (after.dtype, after.shape):
            raise _Mismatch(
                f"the new form gives {after.dtype}{list(after.shape)} where the original gives "
                f"{before.dtype}{list(before.shape)}"
            )
