"""A model on its way to being repaired, and the inputs on which it is judged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnx_stable._compare.judge import Judge, worsened
from onnx_stable._files import Source
from onnx_stable._graph.dtypes import HALVES
from onnx_stable._graph.graph import Graph
from onnx_stable._repair.repaired import Mend
from onnx_stable._run.interpreter import Feeds, RunError
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime

_RUINED = 1e8  # times the limit: beyond it, one wrong value is as bad as another


class Setting(NamedTuple):
    """A way to run the model. On all but a target, it only has to be no worse than it was."""

    runtime: Runtime
    is_target: bool
    stepped: bool | None = None


def settings_for(on: Runtime, cpu: Runtime, graph: Graph) -> list[Setting]:
    """Whoever ships on the CPU may switch its optimiser off, and a CPU hides half precision."""
    if on != cpu:
        return [Setting(on, True), Setting(cpu, False)]
    if graph.dtypes.isdisjoint(HALVES):
        return [Setting(cpu, True), Setting(Runtime(cpu.name, False, cpu.library), True)]
    return [Setting(cpu, True, True), Setting(cpu, True, False)]


@dataclass(frozen=True)
class Trial:
    """An input, with its judge and what the original gave for it in each setting."""

    name: str
    judge: Judge
    before: list[list[Any] | None]

    @property
    def feeds(self) -> Feeds:
        return self.judge.truth.feeds


class Mark(NamedTuple):
    """How a model did on one trial."""

    error: float
    badness: float  # grows with the number of wrong values, and slowly with their errors
    is_worse: bool
    setting: int  # in which the error is greatest


@contextmanager
def running(source: Source, graph: Graph, settings: Sequence[Setting]) -> Iterator[list[Run]]:
    with ExitStack() as stack:
        yield [
            stack.enter_context(Run(source, s.runtime, graph, stepped=s.stepped)) for s in settings
        ]


def results_of(runs: Sequence[Run], feeds: Feeds) -> list[list[Any] | None]:
    def outputs(run: Run) -> list[Any] | None:
        try:
            return run.outputs(feeds)
        except RunError:
            return None

    return list(map(outputs, runs))


def mark(trial: Trial, results: Sequence[list[Any] | None], settings: Sequence[Setting]) -> Mark:
    judge, found, is_worse = trial.judge, [], False
    for at, (setting, before, after) in enumerate(
        zip(settings, trial.before, results, strict=True)
    ):
        if before is not None and after is not before:
            is_worse |= after is None or any(map(np.any, worsened(judge, before, after)))
        if setting.is_target and after is None:
            found.append((math.inf, _RUINED, at))
        elif setting.is_target and after is not None:
            errors = np.concatenate([np.zeros(1), *map(np.ravel, judge.elements(after))])
            excess = np.minimum(errors[errors > judge.limit] / judge.limit, _RUINED)
            found.append((float(errors.max()), float(np.sum(1 + np.log10(excess))), at))
    error, _, at = max(found, key=lambda each: each[0])
    return Mark(error, sum(each[1] for each in found), is_worse, at)


@dataclass
class Candidate:
    source: Source
    graph: Graph
    settings: Sequence[Setting]
    trials: Sequence[Trial]
    changes: list[Mend] = field(default_factory=list)

    @cached_property
    def marks(self) -> list[Mark]:
        """They end with the first trial on which it is worse."""
        found: list[Mark] = []
        with running(self.source, self.graph, self.settings) as runs:
            for trial in self.trials:
                found.append(mark(trial, results_of(runs, trial.feeds), self.settings))
                if found[-1].is_worse:
                    break
        return found

    @property
    def error(self) -> float:
        return max(each.error for each in self.marks)

    @property
    def is_worse(self) -> bool:
        return self.marks[-1].is_worse

    @property
    def is_cured(self) -> bool:
        return not self.is_worse and not any(each.badness for each in self.marks)

    def share_left(self, before: Candidate) -> float:
        old, new = (sum(each.badness for each in side.marks) for side in (before, self))
        return math.inf if self.is_worse else new / old
