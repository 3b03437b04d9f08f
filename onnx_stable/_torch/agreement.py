"""Compares an export with the module that it came from, in its own type and in float64."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnx_stable import _files
from onnx_stable._check.damage import IGNORED_ARGUMENT, Damage
from onnx_stable._compare.error import summed_up
from onnx_stable._compare.judge import Judge
from onnx_stable._errors import InputError
from onnx_stable._graph.dtypes import BFLOAT16
from onnx_stable._graph.protos import all_nodes, is_random
from onnx_stable._run.inputs import Samples
from onnx_stable._run.interpreter import RunError
from onnx_stable._run.opening import open_graph
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime
from onnx_stable._torch.example import Example
from onnx_stable._truth.referee import Referee
from onnx_stable._truth.true_values import TrueValues

_REMEDY = "`repair=True` may cure it"


class Agreement:
    def __init__(self, example: Example, program: Any, source: _files.Source) -> None:
        self._example, self._program, self._source = example, program, source
        self._graph = graph = open_graph(source)
        self._feeds = Samples(example.feeds(program), graph)[0]
        self._judge = Judge(TrueValues(Referee(graph), self._feeds))
        # The tables of a special function are ours, so their rounding excuses no inaccuracy.
        tables = {value for value in graph.values.values() if value.op == "Constant"}
        self._strict = Judge(TrueValues(Referee(graph, tables), self._feeds))

    def doubts(self) -> list[str]:
        """Raises InputError if the export is another function than the module."""
        precise = own = self._example.outputs(self._program)
        with suppress(InputError):  # it fixes a type of its own somewhere
            precise = self._example.outputs(self._program, in_float64=True)
        try:
            results = self._results()
            if any(map(is_random, all_nodes(self._graph.model.graph.node))):
                return ["the model draws random numbers, so it was run but not compared"]
            if precise is own and (error := self._judge.error(results)).wrong:
                return [
                    f"the export is not as accurate as float64: {error}; {_REMEDY}",
                    "the module does not run in float64, so it was not compared",
                ]
            return list(self._compared(results, own, precise))
        except RunError as error:
            raise InputError(f"onnxruntime does not run the export: {error}") from None

    def _results(self) -> list[Any]:
        graph, runtime = self._graph, Runtime.named("cpu", self._graph)
        with tempfile.TemporaryDirectory(prefix="onnx-stable-") as folder:
            path = Path(folder, "model.onnx")  # protobuf cannot hand over more than 2 GiB
            _files.save(self._source, path)
            stepped = BFLOAT16 in graph.dtypes  # which a session cannot be given
            with Run(_files.open_model(path), runtime, graph, stepped=stepped) as run:
                return run.outputs(self._feeds)

    def _compared(self, results: list[Any], own: list[Any], precise: list[Any]) -> Iterator[str]:
        judge, limit = self._judge, self._judge.limit
        apart = judge.elements(results, own), self._strict.elements(results, precise)
        for at, (value, from_own, from_precise) in enumerate(
            zip(judge.truth.wanted, *apart, strict=True)
        ):
            subject, got = f"the output {value.name!r}", results[at]
            if got.shape != own[at].shape:
                raise self._mismatch(f"{subject} has shape {[*got.shape]}, not {[*own[at].shape]}")
            # Where the module is not finite even in float64, a stable form may well be.
            from_precise = np.where(np.isfinite(precise[at]) | ~np.isfinite(got), from_precise, 0)
            if (from_precise > limit).any():
                meant = judge.elements(judge.truth.values, precise)[at]
                changed = np.minimum(np.minimum(from_own, from_precise), meant)
                if (error := summed_up(value.name, got, own[at], changed, limit)).wrong:
                    raise self._mismatch(f"in {subject}, {error}")
                error = summed_up(value.name, got, precise[at], from_precise, limit)
                yield f"{subject} is not as accurate as float64: {error}; {_REMEDY}"
            elif (error := summed_up(value.name, got, own[at], from_own, limit)).wrong:
                where = "where the module itself overflows or loses accuracy"
                yield f"{subject} differs from the module {where}: {error}"

    def _mismatch(self, account: str) -> InputError:
        causes = (each for each in Damage(self._graph).findings() if each.rule == IGNORED_ARGUMENT)
        reasons = "".join(f"; {cause.breaks}; {cause.remedy}" for cause in causes)
        return InputError(f"the export does not compute what the module does: {account}{reasons}")
