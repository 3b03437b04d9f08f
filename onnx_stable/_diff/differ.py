"""The course of a diff: choose the runs and the inputs, compare, and say what to do."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from onnx_stable._compare.comparison import Comparison
from onnx_stable._compare.departure import Cause, Departure, Side
from onnx_stable._compare.error import QUANTISED_LIMIT, default_limit, require_limit
from onnx_stable._compare.judge import Judge
from onnx_stable._compare.two_files import TwoFiles
from onnx_stable._diff import reproducer
from onnx_stable._diff.difference import Difference
from onnx_stable._errors import InputError
from onnx_stable._files import Source
from onnx_stable._graph.formats import BRAIN_FLOAT, FORMATS, coarsest
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import is_quantised
from onnx_stable._progress import stage
from onnx_stable._records import EXACT, some_of
from onnx_stable._run.generated import GENERATED, samples_for
from onnx_stable._run.inputs import Inputs, Samples, describe, dimensions_of, dtype_of, required
from onnx_stable._run.interpreter import Feeds, RunError
from onnx_stable._run.opening import open_graph
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime
from onnx_stable._truth.exact_run import ExactRun
from onnx_stable._truth.referee import Referee
from onnx_stable._truth.true_values import TrueValues

_REPORT_IT = "report it, with the reproducer from --save-case"
_ADVICE = {
    Cause.QUANTISATION: "leave these nodes unquantised, or give them a scale of their own",
    Cause.CHANGED_GRAPH: "make the second file again without the step that changed this",
    Cause.REFUSAL: "export without this operator, or choose another runtime",
    Cause.CRASH: _REPORT_IT,
    Cause.HANG: _REPORT_IT,
}


@dataclass(frozen=True)
class DiffOptions:
    inputs: Inputs | None = None
    on: str = "cpu"
    against: str | None = None
    max_error: float | None = None
    save_case: str | os.PathLike[str] | None = None
    by_depth: bool = False

    def __post_init__(self) -> None:
        require_limit(self.max_error)
        if self.save_case is not None:
            reproducer.require_folder(self.save_case)


class Differ(ExitStack):
    def __init__(self, model: Source, other: Source | None, options: DiffOptions) -> None:
        super().__init__()
        self._options, self._has_other = options, other is not None
        graph = self._graph = open_graph(model)
        theirs = open_graph(other) if other else graph
        against = options.against or (options.on if other else EXACT)
        if not other and options.on == against:
            raise InputError(
                f"--on and --against are both {against}; change one, or name a second model"
            )
        self._notes = [*model.warnings, *(other.warnings if other else ())]
        self._outputs = self._common_outputs(theirs)
        self._on = self._open(model, graph, options.on)
        self._against = self._open(other or model, theirs, against)
        self._samples = None if options.inputs is None else Samples(options.inputs, graph)
        self._referee, self._form = Referee(graph), coarsest(graph.dtypes | theirs.dtypes)
        self._limit = options.max_error or default_limit(self._form)
        if any(map(is_quantised, graph.operators ^ theirs.operators)):
            self._form, self._limit = BRAIN_FLOAT, options.max_error or QUANTISED_LIMIT  # 8 bits

    @property
    def files(self) -> list[str]:
        """All that it reads."""
        samples = self._samples.files if self._samples else []
        return [*self._on.source.files, *self._against.source.files, *samples]

    def _open(self, source: Source, graph: Graph, name: str) -> Run:
        if name == EXACT:
            Runtime.named("cpu")
            return ExactRun(source, graph)
        return self.enter_context(Run(source, Runtime.named(name, graph), graph))

    def _common_outputs(self, theirs: Graph) -> list[str]:
        _require_same_inputs(self._graph, theirs)
        ours, others = ([v.name for v in each.main.outputs] for each in (self._graph, theirs))
        if not (common := [name for name in ours if name in others]):
            raise InputError(
                f"the models have no output in common: the first has {some_of(ours) or 'none'}, "
                f"and the second {some_of(others) or 'none'}"
            )
        if lone := [name for name in (*ours, *others) if name not in common]:
            self._notes.append(
                f"only one model has these outputs, so they were not compared: {some_of(lone)}"
            )
        return common

    def run(self) -> Difference:
        try:
            return self._run()
        except RunError as error:
            raise InputError(f"the referee cannot run the model on these inputs: {error}") from None

    def _run(self) -> Difference:
        doubts: dict[str, None] = {}
        name, worst = max(self._comparisons(doubts), key=lambda each: each[1].error.size)
        departures = [self._advised(each, name) for each in worst.departures()]
        folder, case = self._options.save_case, None
        if folder is not None and departures:
            case = reproducer.save(folder, worst.excerpt(departures[0]), departures[0], self._limit)
        on, against = self._on, self._against
        self._notes += self._referee.library.notes
        return Difference(
            on.source.name,
            against.source.name if self._has_other else None,
            str(on),
            str(against),
            worst.agrees and not doubts,
            worst.error.size,
            self._limit,
            None if worst.failures else worst.error,
            len(self._samples or ()),
            tuple(departures),
            (*self._notes, *doubts, *(self._samples.doubts if self._samples else [GENERATED])),
            case,
            worst.by_depth() if self._options.by_depth else {},
        )

    def _comparisons(self, doubts: dict[str, None]) -> Iterator[tuple[str, Comparison]]:
        samples: Iterable[tuple[str, Feeds]]
        if self._samples:
            samples, count = self._samples.items(), len(self._samples)
        else:
            made = samples_for(self._graph, lambda feeds: TrueValues(self._referee, feeds).values)
            samples, count = made.items(), len(made)
        advance = stage("comparing", count)
        for name, feeds in samples:
            comparison = self._compared(feeds)
            if len(comparison.sides) == 1 and comparison.judge.unjudged:
                doubts[f"on {name} {comparison.judge.unjudged}"] = None
            advance(1)
            yield name, comparison

    def _compared(self, feeds: Feeds) -> Comparison:
        wanted = [self._graph.main.values[name] for name in self._outputs]
        judge = Judge(TrueValues(self._referee, feeds, wanted, self._form), self._limit)
        if self._has_other:
            return TwoFiles(judge, self._on, self._against)
        return Comparison(
            judge, self._on, None if isinstance(self._against, ExactRun) else self._against
        )

    def _advised(self, departure: Departure, sample: str) -> Departure:
        run = self._against if departure.wrong is Side.AGAINST else self._on
        advice = f"`onnx-stable repair --on {run}` looks for a form that is right there"
        if departure.cause in (Cause.KERNEL, Cause.FUSION):
            advice += f"; or {_REPORT_IT}"
        elif coarsest(run.graph.dtypes).is_half:
            advice = "convert the float32 model with `onnx-stable half`, which repairs ranges"
        if not departure.wrong:
            advice = (
                "compare each side with the source framework, by `onnx-stable check --expected`"
            )
        return replace(departure, sample=sample, advice=_ADVICE.get(departure.cause, advice))


def _require_same_inputs(ours: Graph, theirs: Graph) -> None:
    """One floating type does for another, and an open size for any."""
    mine, yours = ({each.name: each for each in required(graph)} for graph in (ours, theirs))

    def fits(name: str) -> bool:
        pair = mine[name], yours[name]
        types, (a, b) = set(map(dtype_of, pair)), map(dimensions_of, pair)
        sizes = zip(a or (), b or (), strict=False)
        is_shaped = a is None or b is None or len(a) == len(b)
        is_sized = all(x == y or str in (type(x), type(y)) for x, y in sizes)
        return (len(types) == 1 or types <= FORMATS.keys()) and is_shaped and is_sized

    if mine.keys() != yours.keys() or not all(map(fits, mine)):
        first, second = (
            ", ".join(f"{name}: {describe(each)}" for name, each in side.items()) or "none"
            for side in (mine, yours)
        )
        raise InputError(
            f"the models' inputs do not match: the first has {first}, and the second {second}"
        )
