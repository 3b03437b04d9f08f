"""Runs both whole models on each sample, and says what is wrong with the rewritten one."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_stable._compare.comparison import Comparison
from onnx_stable._compare.departure import Cause
from onnx_stable._compare.error import default_limit, first_place, spelled, tensor_of
from onnx_stable._compare.judge import Judge, worsened
from onnx_stable._errors import InputError
from onnx_stable._graph.formats import coarsest
from onnx_stable._run.interpreter import Endless, Feeds, RunError
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import calls_library
from onnx_stable._truth.referee import Referee
from onnx_stable._truth.true_values import TrueValues
from onnx_stable._verify.recorder import Recorder
from onnx_stable._verify.verification import ModelRun, OutputComparison


class WholeModels:
    def __init__(self, runs: tuple[Run, Run], recorders: tuple[Recorder, Recorder], count: int):
        """The recorders have seen the first of `count` samples."""
        self._runs, self._recorders, self._left = list(runs), recorders, count
        self._is_one_of_many, self._prefix = count > 1, ""
        self._referees = [Referee(run.graph) for run in runs]
        self._limit = default_limit(coarsest(runs[0].graph.dtypes | runs[1].graph.dtypes))
        self._names = [value.name for value in runs[0].graph.main.outputs]
        self._outputs: dict[str, OutputComparison] = {}
        self._failures: dict[str, str] = {}  # the first of each kind
        self._notes: dict[str, None] = {}
        self._worsened: set[str] = set()

    def result(self, origin: str, doubts: Iterable[str]) -> ModelRun:
        outputs, failures = tuple(self._outputs.values()), tuple(self._failures.values())
        return ModelRun(
            origin, outputs, failures, (*self._notes, *doubts), frozenset(self._worsened)
        )

    def compare(self, feeds: Feeds, name: str | None = None, expected: Any = None) -> None:
        """`name` is None for generated inputs."""
        self._prefix, self._left = f"on {name}, " * self._is_one_of_many, self._left - 1
        (before, old_error), (after, new_error) = (self._run(side, feeds) for side in (0, 1))
        if (new_error and not old_error) or (after is None and before is not None):
            self._fail("run", f"the rewritten model does not run: {new_error}", self._names)
            return
        if before is None:
            self._note_no_original(name, old_error, after is not None)
        if after is None:
            return
        for side, error, results in (
            ("original", old_error, before),
            ("rewritten", new_error, after),
        ):
            if error and results is not None:
                how = "does not run as a whole here, so it was run node by node"
                self._notes[f"the {side} model {how}: {error}"] = None
        old, new = (Judge(TrueValues(each, feeds), self._limit) for each in self._referees)
        try:
            if before is not None:
                self._compare_outputs(old, before, after)
            if expected and (off := new.error(after, [*map(expected.get, self._names)])).wrong:
                self._fail("expected", f"the output {off.name} is not as expected: {off}")
            if name is not None:
                self._require_sound(new)
        except RunError as error:
            self._fail("referee", f"the referee could not compute the whole model: {error}")
        if not self._left and calls_library(self._runs[1].graph) and not new_error:
            self._run_without_library(feeds)

    def _fail(self, kind: str, words: str, worsened: Collection[str] = ()) -> None:
        self._failures.setdefault(kind, self._prefix + words)
        self._worsened.update(worsened)

    def _run(self, side: int, feeds: Feeds) -> tuple[list[Any] | None, RunError | None]:
        """The outputs, if need be from a run node by node, and why a whole one failed."""
        run, error = self._runs[side], self._recorders[side].error
        if isinstance(error, Endless):
            return None, error
        try:
            return run.outputs(feeds), None
        except RunError as refusal:
            error = refusal
        finally:
            if not self._left:  # so that the weights are in memory once
                run.release()
        try:
            return run.stepwise().outputs(feeds), error
        except RunError:
            return None, error

    def _note_no_original(self, name: str | None, error: RunError | None, other_runs: bool) -> None:
        cause = f"the original does not run: {error}"
        if name is None or other_runs:
            hint = "; inputs of your own may help" * self._recorders[0].blames_inputs
            self._notes[f"the whole models were not compared: {cause}{hint}"] = None
        elif self._outputs:
            raise InputError(f"the original does not run on {name}: {error}")
        else:
            self._fail("run", f"nothing is known of the given inputs: {cause}")

    def _compare_outputs(self, judge: Judge, before: list[Any], after: list[Any]) -> None:
        for name, seen in zip(
            self._names, map(OutputComparison.of, self._names, before, after), strict=True
        ):
            self._outputs[name] = seen + self._outputs[name] if name in self._outputs else seen
        if not judge.error(after, before).wrong:
            return
        if judge.unjudged:
            self._notes[judge.unjudged] = None
        places = worsened(judge, before, after)
        for name, where, *three in zip(
            self._names, places, judge.truth.values, before, after, strict=True
        ):
            true, old, new = map(tensor_of, three)
            if not where.any():
                continue
            words = f"the output {name} changed its shape"
            if true.shape == old.shape == new.shape:
                at = first_place(where)
                shown = spelled(*(np.asarray(x[at]).item() for x in (true, old, new)))
                words = (
                    f"the output {name} moved away from the truth: {np.count_nonzero(where):,} of "
                    f"{where.size:,} values; at {list(at)} the true value is {shown[0]}, before "
                    f"{shown[1]}, after {shown[2]}"
                )
            self._fail(f"output {name}", words, [name])

    def _require_sound(self, judge: Judge) -> None:
        run = self._runs[1]
        comparison = Comparison(judge, run.stepwise() if run.refusal else run)
        origin = comparison.origin()
        for each in [origin] if origin else comparison.departures():
            place = f"at the {each.region.nodes[0].op} node {each.nodes[0]}: {each.account}"
            if origin or each.cause is Cause.OVERFLOW or comparison.error.non_finite:
                self._fail("non-finite", f"the rewritten model breaks {place}")
            else:
                self._notes[f"the rewritten model is still inaccurate {place}"] = None

    def _run_without_library(self, feeds: Feeds) -> None:
        run = self._runs[1]
        if not run.runtime.library:
            self._notes["the custom-op library is missing, so only the embedded functions ran"] = (
                None
            )
            return
        try:
            with Run(run.source, replace(run.runtime, library=None), run.graph) as bare:
                bare.outputs(feeds)
        except RunError as error:
            words = f"the rewritten model does not run without the library: {error}"
            self._fail("library", words, self._names)
