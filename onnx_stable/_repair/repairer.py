"""The course of a repair: the default rules, each departure in turn, and every sample again."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import onnx

from onnx_stable import _engine
from onnx_stable._compare.comparison import Comparison
from onnx_stable._compare.departure import Cause, Departure
from onnx_stable._compare.error import default_limit, require_limit
from onnx_stable._compare.judge import Judge
from onnx_stable._compare.tracing import is_finite
from onnx_stable._engine.choice import Choice, matching
from onnx_stable._errors import InputError
from onnx_stable._files import Source
from onnx_stable._graph.dtypes import FLOAT16
from onnx_stable._graph.formats import as_stored, coarsest, is_floating
from onnx_stable._graph.memo import Unsupported
from onnx_stable._progress import stage
from onnx_stable._records import count
from onnx_stable._repair.candidate import (
    Candidate,
    Mark,
    Trial,
    mark,
    results_of,
    running,
    settings_for,
)
from onnx_stable._repair.edits import Edits, Proposal
from onnx_stable._repair.half.converter import HalfOptions, converter
from onnx_stable._repair.remedy import Kind, Remedy, cured
from onnx_stable._repair.repaired import Mend, Repaired
from onnx_stable._run.draws import Draws
from onnx_stable._run.generated import GENERATED, samples_for
from onnx_stable._run.inputs import Inputs, Samples
from onnx_stable._run.interpreter import Feeds, RunError
from onnx_stable._run.opening import open_graph
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime
from onnx_stable._truth.referee import Referee
from onnx_stable._truth.true_values import TrueValues
from onnx_stable.rewriters.catalog import CATALOG

_MOST_HELD = 3  # samples that join the trials in one round
_MOST_ROUNDS, _MOST_ATTEMPTS = 4, 80
# How far each neighbour of a sample is from it, and whether its rows change places.
_NEIGHBOURS = ((0.7, True), (1e-3, False), (0.1, False), (2.0, False))
_CHEAP = 10_000_000  # values and products; a dearer model gets one neighbour
_TIMED_RUNS, _TIMED_SECONDS = 15, 1.0
_UNDEFINED = (
    "the model's own formula has no value here that its type holds, so no edit can give one; if "
    "an exporter deleted an epsilon here, that information is lost, so export it again"
)


@dataclass(frozen=True)
class RepairOptions:
    inputs: Inputs | None = None
    on: str = "cpu"
    max_error: float | None = None
    keep: Iterable[str] = ()

    def __post_init__(self) -> None:
        require_limit(self.max_error)


class Repairer:
    """The truth is always that of the original, whatever has been edited since."""

    def __init__(self, source: Source, options: RepairOptions) -> None:
        self._source, self.graph = source, (graph := open_graph(source))
        self._on, cpu = (Runtime.named(name, graph) for name in (options.on, "cpu"))
        self._settings, self._referee = settings_for(self._on, cpu, graph), Referee(graph)
        self._limit = options.max_error or default_limit(coarsest(graph.dtypes))
        self._kept = matching(
            options.keep, [node.label for node in graph.steps()], "--keep", "node"
        )
        self._given = None if options.inputs is None else Samples(options.inputs, graph)
        self._samples = self._given or samples_for(
            graph, lambda x: TrueValues(self._referee, x).values
        )
        self._trials: dict[str, Trial] = {}
        self._doubts: dict[str, None] = {}
        self._undefined: Departure | None = None

    @property
    def sample_files(self) -> list[str]:
        return self._given.files if self._given else []

    def run(self) -> Repaired:
        original = best = self._candidate(self._source)
        first = marks = self._on_every_sample(original)
        for _ in range(_MOST_ROUNDS):
            with_rules = self._with_default_rules(original := self._candidate(self._source))
            best = cured(with_rules, self._remedies, enough=0, useful=0.9, trials=_MOST_ATTEMPTS)
            held = len(self._trials)
            marks = self._on_every_sample(best) if best.changes else first
            if len(self._trials) == held:
                break
        if any(each.is_worse for each in marks):
            best, marks = original, first
        error = max(each.error for each in (*marks, *best.marks))
        departures = [self._undefined] if self._undefined else []
        departures += map(self._given_up, self._left(best))
        seconds = self._seconds(original, best) if best.changes else (0.0, 0.0)
        doubts = self._given.doubts if self._given else [GENERATED]
        return Repaired(
            str(self._on),
            error <= self._limit and not departures and not self._doubts,
            error,
            max(each.error for each in (*first, *original.marks)),
            self._limit,
            len(self._given or ()),
            best.changes,
            departures,
            *seconds,
            [*self._source.warnings, *self._doubts, *self._referee.library.notes, *doubts],
            best.source,
            self.sample_files,
        )

    def _candidate(self, source: Source) -> Candidate:
        graph = self.graph if source is self._source else open_graph(source)
        return Candidate(source, graph, self._settings, [*self._trials.values()])

    def _trial(self, name: str, feeds: Feeds, runs: list[Run]) -> Trial:
        judge = Judge(TrueValues(self._referee, feeds), self._limit)
        return Trial(name, judge, results_of(runs, feeds))

    def _on_every_sample(self, candidate: Candidate) -> list[Mark]:
        """The first, and a few on which it is wrong, become trials, with their neighbours."""
        advance, marks, room = stage("judging", len(self._samples)), [], _MOST_HELD
        self._undefined = None
        with (
            running(self._source, self.graph, self._settings) as old,
            running(candidate.source, candidate.graph, self._settings) as new,
        ):
            for name, feeds in self._samples.items():
                trial = self._trials.get(name) or self._trial(name, feeds, old)
                results = results_of(new, feeds) if candidate.changes else trial.before
                try:
                    marks.append(mark(trial, results, self._settings))
                    self._doubts |= dict.fromkeys(filter(None, [trial.judge.unjudged]))
                except RunError as error:
                    raise InputError(f"the model does not run on {name}: {error}") from None
                self._undefined = self._undefined or self._origin(trial, new[0], results[0])
                is_wrong = marks[-1].badness or marks[-1].is_worse
                if name not in self._trials and room and (is_wrong or not self._trials):
                    self._trials[name], room = trial, room - 1
                    self._add_neighbours(trial, old) if is_wrong else None
                advance(1)
        return marks

    def _origin(self, trial: Trial, run: Run, results: list[object] | None) -> Departure | None:
        truth = trial.judge.truth
        held = map(as_stored, truth.wanted, truth.values)
        if results is None or all(map(is_finite, results)) or all(map(is_finite, held)):
            return None
        origin = Comparison(trial.judge, run).origin()
        return origin and replace(origin, sample=trial.name, advice=_UNDEFINED)

    def _add_neighbours(self, sample: Trial, runs: list[Run]) -> None:
        draws, many = Draws(len(self._trials)), sample.judge.truth.cost < _CHEAP
        for at, (reach, shuffled) in enumerate(_NEIGHBOURS if many else _NEIGHBOURS[:1], 1):
            near = partial(draws.near, reach=reach, shuffled=shuffled)
            feeds = {n: near(x) if is_floating(x) else x for n, x in sample.feeds.items()}
            trial = self._trial(f"input {at} drawn around {sample.name}", feeds, runs)
            with suppress(RunError):  # it has left the inputs that the model takes
                if all(
                    a is not None or b is None
                    for a, b in zip(trial.before, sample.before, strict=True)
                ):
                    mark(trial, trial.before, self._settings)
                    self._trials[trial.name] = trial

    def _with_default_rules(self, original: Candidate) -> Candidate:
        source = original.source
        rewrite = partial(
            _engine.rewrite_model, source.model, CATALOG, read_tensor=source.read_tensor
        )
        outcome = rewrite()
        if left := {
            (s.scope, s.output): "" for s in outcome.sites if self._kept.intersection(s.nodes)
        }:
            outcome = rewrite(choice=Choice(refused=left))
        rules = ", ".join(dict.fromkeys(site.rule for site in outcome.sites))
        nodes = tuple(name for site in outcome.sites for name in site.nodes)
        proposal = Proposal(Kind.RULE, rules, nodes, lambda: outcome.model)
        cause = f"{count(len(outcome.sites), 'site')} of a form that is known to be unstable"
        found = self._attempt(original, proposal, cause) if outcome.sites else None
        return found if found and not found.is_worse else original

    def _remedies(self, before: Candidate) -> Iterator[Remedy[Candidate]]:
        edits = Edits(before.graph, [each.runtime for each in self._settings], self._kept)
        for departure in self._departures(before):
            proposals = edits.of(departure)
            if (
                departure.cause in (Cause.OVERFLOW, Cause.UNDERFLOW)
                and FLOAT16 in before.graph.dtypes
            ):
                scale = Proposal(
                    Kind.SCALE,
                    "as `half` converts it",
                    departure.nodes,
                    partial(self._scaled, before),
                )
                proposals = iter(
                    sorted([*proposals, scale], key=lambda each: [*Kind].index(each.kind))
                )
            for proposal in proposals:
                yield Remedy(
                    proposal.kind, partial(self._attempt, before, proposal, departure.explanation)
                )

    def _scaled(self, before: Candidate) -> onnx.ModelProto:
        feeds = [trial.feeds for trial in before.trials]
        if self._kept:
            raise Unsupported("a scale may reach any node")
        try:
            with converter(before.source, feeds, HalfOptions()) as course:
                return course.run().model
        except InputError as error:
            raise Unsupported(str(error)) from None

    def _attempt(self, before: Candidate, proposal: Proposal, cause: str) -> Candidate | None:
        try:
            after = self._candidate(self._source.edited(proposal.model()))
        except Unsupported:
            return None
        stage(f"trying {proposal.kind}", 1)(1)
        mend = Mend(
            proposal.kind, proposal.action, proposal.nodes, cause, before.error, after.error
        )
        after.changes = [*before.changes, mend]
        return after

    def _departures(self, candidate: Candidate) -> list[Departure]:
        """On the first trial that it fails."""
        failed = (
            each for each in zip(candidate.trials, candidate.marks, strict=False) if each[1].badness
        )
        for trial, found in failed:
            judge = trial.judge
            if candidate.changes:
                judge = Judge(
                    TrueValues(Referee(candidate.graph), trial.feeds, form=judge.truth.form),
                    self._limit,
                )
            setting = self._settings[found.setting]
            with (
                running(candidate.source, candidate.graph, [setting]) as (run,),
                suppress(RunError),
            ):
                if departures := Comparison(judge, run).departures():
                    return [replace(each, sample=trial.name) for each in departures]
        return []

    def _left(self, best: Candidate) -> list[Departure]:
        """In the model's own names: one inside an edit goes by what the edit was meant to cure."""
        found = self._departures(best)
        own = [each for each in found if self.graph.names.issuperset(each.values)]
        if len(own) == len(found) and (found or best.is_cured):
            return own
        failed = [
            trial for trial, each in zip(best.trials, best.marks, strict=False) if each.badness
        ]
        edited = {name for change in best.changes for name in change.nodes}
        before = self._departures(Candidate(self._source, self.graph, self._settings, failed))
        return own + ([each for each in before if edited.intersection(each.nodes)] or before)

    def _given_up(self, departure: Departure) -> Departure:
        advice = f"no remedy makes it right on {self._on}; change the formula in the source"
        if self._kept.intersection(departure.nodes):
            advice = "--keep names it"
        elif departure.cause in (Cause.KERNEL, Cause.REFUSAL, Cause.CRASH, Cause.HANG):
            advice = f"no spelling is right on {self._on}; `diff --save-case` writes a bug report"
        return replace(departure, advice=advice)

    def _seconds(self, *candidates: Candidate) -> tuple[float, float]:
        """The least of some runs of each, taken in turn."""
        feeds, least = candidates[0].trials[0].feeds, [float("inf")] * 2
        old, new = (Run(each.source, self._on, each.graph, stepped=False) for each in candidates)
        try:
            with old, new:
                for turn in range(_TIMED_RUNS):
                    for at, run in enumerate((old, new)):
                        began = time.perf_counter()
                        run.outputs(feeds)
                        least[at] = min(least[at], time.perf_counter() - began)
                    if turn and turn * least[0] > _TIMED_SECONDS:
                        break
        except RunError:
            return 0.0, 0.0
        return least[0], least[1]
