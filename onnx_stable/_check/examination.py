"""Runs a model on samples, and its rewrites too, to learn what is wrong and what cures it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx

from onnx_stable import _engine
from onnx_stable._compare.comparison import Comparison
from onnx_stable._compare.departure import Departure, Side
from onnx_stable._compare.error import Error, default_limit, errors
from onnx_stable._compare.judge import Judge
from onnx_stable._errors import InputError
from onnx_stable._graph.formats import coarsest
from onnx_stable._records import Site
from onnx_stable._run.child import Crashed
from onnx_stable._run.interpreter import Feeds, RunError
from onnx_stable._run.run import Run
from onnx_stable._truth.referee import Referee
from onnx_stable._truth.true_values import TrueValues
from onnx_stable.rewriters.catalog import CATALOG


class Unrunnable(InputError):
    """The model, or the model on these inputs, is refused by onnxruntime."""


class Case(NamedTuple):
    name: str | None  # None for an input that a search found
    feeds: Feeds
    expected: Feeds | None = None


@dataclass
class Faults:
    """The first of each kind, over all the cases."""

    origin: Departure | None = None  # of NaN or infinity
    departures: list[Departure] = field(default_factory=list)
    is_non_finite: bool = False  # the departures leave an output so
    difference: tuple[Case, Error] | None = None  # from what was expected
    crash: tuple[Case, str] | None = None
    unjudged: tuple[Case, str] | None = None

    @property
    def trouble(self) -> str | None:
        """What is still wrong, to follow "the rewritten model"."""
        if self.crash:
            return f"does not run: {self.crash[1]}"
        if first := self.origin or next(iter(self.departures), None):
            verb = "breaks" if self.origin else "is wrong"
            return (
                f"{verb} at the {first.region.nodes[0].op} node {first.nodes[0]}: {first.account}"
            )
        return self.difference and f"differs at {self.difference[1].name}: {self.difference[1]}"


class Cure(NamedTuple):
    sites: Sequence[Site]
    enable: Sequence[str]  # the opt-in rules that it takes
    left: Faults  # if they hold trouble, it is no cure after all


class Examination(ExitStack):
    """Of one model."""

    def __init__(self, run: Run, limit: float | None) -> None:
        super().__init__()
        self.enter_context(run)
        is_cpu = run.runtime.name == "cpu" and not run.is_stepped
        self.run = run.stepwise() if is_cpu and run.refusal else run
        self.referee, self.limit = Referee(run.graph), limit

    def comparison(self, feeds: Feeds) -> Comparison:
        return Comparison(Judge(TrueValues(self.referee, feeds), self.limit), self.run)

    def faults(self, cases: Iterable[Case]) -> Faults:
        faults = Faults()
        for case in cases:
            comparison = self.comparison(case.feeds)
            failure = comparison.failures.get(Side.ON)
            if isinstance(failure, Crashed):
                faults.crash = faults.crash or (case, str(failure))
            elif failure and self.run.runtime.name == "cpu":
                raise Unrunnable(f"the model does not run on {case.name}: {failure}")
            else:
                try:
                    self._add(faults, case, comparison)
                except RunError as error:
                    faults.unjudged = faults.unjudged or (case, f"the referee failed: {error}")
        return faults

    def _add(self, faults: Faults, case: Case, comparison: Comparison) -> None:
        judge = comparison.judge
        if not faults.origin and (origin := comparison.origin()):
            faults.origin = replace(origin, sample=case.name)
        if case.expected and not faults.difference and not comparison.failures:
            wanted = [case.expected.get(value.name) for value in judge.truth.wanted]
            errors = judge.errors(comparison.results[Side.ON], wanted)
            faults.difference = next(((case, error) for error in errors if error.wrong), None)
        if not faults.departures:
            faults.departures = [replace(d, sample=case.name) for d in comparison.departures()]
            faults.is_non_finite = bool(comparison.error.non_finite)
        if judge.unjudged and not faults.unjudged:
            faults.unjudged = case, judge.unjudged

    def cure(self, default: _engine.Outcome, cases: Iterable[Case], faults: Faults) -> Cure:
        """By the default rules; or else with the fewest of the others that it takes."""
        best = Cure(default.sites, (), self._left_by(default, cases) if default.sites else faults)
        if not best.left.trouble:
            return best
        used = {site.rule for site in self._rewrite(["all"]).sites}
        extra = [rule.name for rule in CATALOG if rule.name in used and not rule.default]
        for enable in [*([name] for name in extra), *([extra] if len(extra) > 1 else [])]:
            outcome = self._rewrite(enable)
            if not (left := self._left_by(outcome, cases)).trouble:
                return Cure(outcome.sites, enable, left)
        return best

    def _left_by(self, outcome: _engine.Outcome, cases: Iterable[Case]) -> Faults:
        run = Run(self.run.source.edited(outcome.model), self.run.runtime)
        with Examination(run, self.limit) as examination:
            try:
                return examination.faults(cases)
            except Unrunnable as error:
                return Faults(crash=(next(iter(cases)), str(error)))

    def _rewrite(self, enable: Sequence[str]) -> _engine.Outcome:
        source, rules = self.run.source, CATALOG.choose(enable)
        return _engine.rewrite_model(source.model, rules, read_tensor=source.read_tensor)

    def graded(
        self, default: _engine.Outcome, batch: Sequence[Feeds]
    ) -> Iterator[tuple[str, bool]]:
        """Each site's output, and whether it is right on all these inputs.

        Whole runs tell nothing of a subgraph's values, nor on a CPU of float16 ones.
        """
        run, form = self.run, coarsest(self.run.graph.dtypes)
        names = sorted(site.output for site in default.sites if not site.scope)
        if not names or form.is_half:
            return
        sources = (run.source.edited(_showing(m, names)) for m in (run.source.model, default.model))
        wrong, limit = set[str](), self.limit or default_limit(form)
        try:
            with ExitStack() as stack:
                old, new = (stack.enter_context(run.runtime.open(each)) for each in sources)
                for feeds in (each for each in batch if len(wrong) < len(names)):
                    for name, *pair in zip(names, old.run(feeds), new.run(feeds), strict=True):
                        if (errors(pair[0], pair[1], limit) > limit).any():
                            wrong.add(name)
        except RunError:
            names = [*wrong]
        yield from ((name, name not in wrong) for name in names)


def _showing(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    shown = deepcopy(model)
    del shown.graph.output[:]
    shown.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return shown
