"""The course of a conversion: measure, narrow what pays, judge, and widen what loses too much."""

from __future__ import annotations

import contextlib
import math
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import onnx

from onnx_stable import _engine, _files
from onnx_stable._compare.error import Error, default_limit, require_limit
from onnx_stable._engine.choice import matching
from onnx_stable._errors import InputError
from onnx_stable._graph.constants import stored_size
from onnx_stable._graph.dtypes import FLOAT16, FLOAT32
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.protos import all_nodes
from onnx_stable._graph.values import Node, Value
from onnx_stable._repair.half import summary
from onnx_stable._repair.half.baseline import Baseline
from onnx_stable._repair.half.caches import Cache
from onnx_stable._repair.half.conversion import FORMS, Conversion, Loss
from onnx_stable._repair.half.fusions import fusable
from onnx_stable._repair.half.islands import Reason, islands
from onnx_stable._repair.half.lifting import Lifted
from onnx_stable._repair.half.measured import Measured
from onnx_stable._repair.half.scale_search import Scaling, choose_scaling
from onnx_stable._repair.half.type_plan import TypePlan, with_patterns
from onnx_stable._repair.half.weights import Weights, in_memory
from onnx_stable._repair.half.widenings import Widening, Widenings, losses
from onnx_stable._repair.half.writer import convert
from onnx_stable._repair.remedy import Kind, Remedy, cured
from onnx_stable._run.child import free_dropped
from onnx_stable._run.generated import samples_for
from onnx_stable._run.inputs import Inputs, Samples
from onnx_stable._run.interpreter import Feeds, RunError
from onnx_stable._run.opening import open_graph
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime
from onnx_stable._run.stepper import Stepper
from onnx_stable.rewriters.catalog import CATALOG

_HEADROOM, _HEADROOM_WITHOUT_SAMPLES = 8, 64
_MARGIN = 4  # other inputs lose more than the samples do, so this much below the limit is the aim
_LEAST_SHARE = 0.25  # of weights or of FLOPs: with less, it would be a float32 model in disguise
_TINY = 1024  # weights, in a model that loses nothing by staying float32
_SHARE_KEPT = 0.995  # of FLOPs, by a widening that only adds margin
_MOST_TRIALS, _MOST_LOSSES = 32, 5


@dataclass(frozen=True)
class HalfOptions:
    max_error: float | None = None
    to: str = "float16"
    io: Iterable[str] = ()
    keep: Iterable[str] = ()
    on: str = "cpu"

    def __post_init__(self) -> None:
        require_limit(self.max_error)
        if self.to not in FORMS:
            raise InputError(f"unknown type {self.to!r}; choose float16 or bfloat16")


@contextlib.contextmanager
def converter(
    source: _files.Source, inputs: Inputs | None, options: HalfOptions
) -> Iterator[Converter]:
    try:
        with tempfile.TemporaryDirectory(prefix="onnx-stable-", ignore_cleanup_errors=True) as name:
            yield Converter(source, inputs, options, Path(name))
            free_dropped()
    except OSError as error:
        raise InputError(
            f"cannot write the temporary files ({error.strerror}); set TMPDIR to a folder with "
            "room for the model and its results on the samples"
        ) from None


@dataclass
class _Trial:
    """A plan. It is judged on the sample that was the worst so far, and on all when asked."""

    converter: Converter
    widened: Widening
    runtime: Runtime | None  # None for the run node by node that stands for a GPU
    aim: float
    first: int = 0

    @cached_property
    def plan(self) -> TypePlan:
        return self.converter.plan(self.widened)

    @cached_property
    def casts(self) -> int:
        return summary.casts(self.converter.converted(self.plan).model)

    @cached_property
    def on_first(self) -> Error:
        return self.converter.errors(self.plan, self.runtime, [self.first])[0]

    @cached_property
    def worst(self) -> tuple[int, Error]:
        others = [at for at, _ in enumerate(self.converter.baseline.names) if at != self.first]
        found = zip(others, self.converter.errors(self.plan, self.runtime, others), strict=True)
        return max([(self.first, self.on_first), *found], key=lambda each: each[1].size)

    @cached_property
    def losses(self) -> dict[Node, float]:
        exact = self.converter.baseline.stepper
        narrow = Stepper(exact.graph, replace(self.runtime or exact.runtime, optimize=False))
        return losses(self.plan, exact, narrow, self.converter.baseline.sample(self.worst[0])[0])

    @property
    def size(self) -> float:
        return self.worst[1].size

    @property
    def is_cured(self) -> bool:
        return self.on_first.size <= self.aim and self.size <= self.aim

    def share_left(self, before: _Trial) -> float:
        old, new = before.worst[1], self.on_first
        if math.isinf(old.size) and math.isinf(new.size):
            return (new.wrong or 1) / (old.wrong or 1)
        return new.size / old.size


class Converter:
    def __init__(
        self, source: _files.Source, inputs: Inputs | None, options: HalfOptions, folder: Path
    ) -> None:
        opened, form = open_graph(source), FORMS[options.to]
        self._source, self._options, self._weights = source, options, Weights(folder)
        self._limit = options.max_error or default_limit(form)
        self._cpu, self._on = (Runtime.named(name, opened) for name in ("cpu", options.on))
        self._as_given = Stepper(opened, replace(self._cpu, optimize=False))
        self._warnings, self._cache = list(source.warnings), Cache(opened, self._as_given.run)
        self._samples = (
            None if inputs is None else Samples(inputs, opened, optional=self._cache.optional)
        )
        for _ in self._samples or ():  # a bad one is refused before the work
            pass
        self._interface = onnx.GraphProto(
            input=source.model.graph.input, output=source.model.graph.output
        )
        lifted = Lifted(opened.model, source)
        original = Graph(lifted.model, lifted.read_tensor)
        kept = matching(options.keep, [n.label for n in original.steps()], "--keep", "node")
        outcome = _engine.rewrite_model(lifted.model, CATALOG, read_tensor=lifted.read_tensor)
        self._sites = outcome.sites
        self._warnings += outcome.warnings
        graph = Graph(outcome.model, lifted.read_tensor) if outcome.sites else original
        self._ends = self._typed_ends(graph, form.dtype.name)
        self.baseline = Baseline(
            graph, replace(self._cpu, optimize=False), form, self._limit, folder
        )
        self._measure(opened, original if outcome.sites else None)
        headroom = _HEADROOM if self._samples else _HEADROOM_WITHOUT_SAMPLES
        self.model = model = Measured(graph, self.baseline.survey, form, headroom)
        if not any(map(model.is_single, graph.values.values())):
            raise InputError("the model has no float32 or float16 tensor, so nothing to convert")
        roots = {site.output for site in outcome.sites}
        given = {
            n: Reason.RULE for n in model.steps if n.key in roots or n.key not in original.names
        }
        given |= {node: Reason.KEPT for node in model.steps if node.label in kept}
        self._islands = islands(model, given, self._ends)
        weights = sum(stored_size(v) for v in graph.values.values() if model.is_single(v))
        self._is_tiny = weights < _TINY and not options.max_error
        self._patterns = fusable(model)
        self._scaling = choose_scaling(model, with_patterns(self._islands, self._patterns))

    def _typed_ends(self, graph: Graph, to: str) -> dict[Value, int]:
        """The inputs and outputs that are half precision already, and those that --io names."""
        ports = [*self._interface.input, *self._interface.output]
        floats = [each for each in ports if each.type.tensor_type.elem_type in (FLOAT32, FLOAT16)]
        chosen = matching(
            self._options.io, [each.name for each in floats], "--io", "floating input or output"
        )
        for each in floats:
            if each.name in chosen:
                each.type.tensor_type.elem_type = getattr(onnx.TensorProto, to.upper())
        types = {graph.main.values[each.name]: each.type.tensor_type.elem_type for each in floats}
        return {
            v: dtype
            for v, dtype in types.items()
            if dtype != FLOAT32 and (v.tensor is None or v in graph.main.outputs)
        }

    def _measure(self, opened: Graph, unrewritten: Graph | None) -> None:
        if self._samples:
            self.baseline.measure(self._samples.items(), len(self._samples), self._cache)
            self._warnings += self._samples.doubts
        else:

            def runs(feeds: Feeds) -> object:
                return self._as_given.run(self._cache.filled(feeds))

            made = samples_for(opened, runs, without=self._cache.optional)
            self.baseline.measure(made.items(), len(made), self._cache)
            self._warnings.append(
                "no samples were given, so the model was judged on generated inputs, with more "
                "headroom; real ones may be larger or lose more, so pass --inputs"
            )
        if unrewritten:
            run = Run(self._source, self._cpu, unrewritten, stepped=True)
            every = range(len(self.baseline.names))
            distance = max(e.size for e in self.baseline.errors(run, every, "running the original"))
            if distance > self._limit:
                self._warnings.append(
                    f"the rules changed the float32 results by {distance:.1e}, and the error is "
                    "measured against the new ones; `onnx-stable rewrite --verify` judges them"
                )

    def plan(self, widened: Widening) -> TypePlan:
        return TypePlan(
            self.model, self._scaling, self._islands | widened, self._ends, self._patterns
        )

    def converted(self, plan: TypePlan) -> _files.Source:
        return convert(plan, self._interface, self._weights)

    def errors(self, plan: TypePlan, runtime: Runtime | None, chosen: Sequence[int]) -> list[Error]:
        source = self.converted(plan) if chosen else None
        if source is None:
            return []
        if runtime:
            assert source.path is not None
            for attribute in (a for n in all_nodes(source.model.graph.node) for a in n.attribute):
                if attribute.name == "accuracy_level":  # it lets a kernel quantise its input too
                    attribute.i = 0
            source.path.write_bytes(source.model.SerializeToString())
        graph = Graph(source.model, source.read_tensor)
        with Run(source, runtime or self._cpu, graph, stepped=not runtime) as run:
            return list(
                self.baseline.errors(run, chosen, f"running on {runtime or 'a stand-in for a GPU'}")
            )

    def run(self) -> Conversion:
        self._first = _Trial(self, {}, None, self._limit)
        trial = self._repaired(self._first)
        for runtime in dict.fromkeys([self._on, self._cpu]):
            try:
                trial = self._also_on(runtime, trial)
            except RunError as refusal:
                is_lacking = runtime.name == "cpu" and "NOT_IMPLEMENTED" in str(refusal)
                if self._options.to == "float16" or not is_lacking:
                    return self._result(trial, f"{runtime} does not run the result: {refusal}")
                self._warnings.append(f"it ran only node by node, for want of a kernel: {refusal}")
        return self._result(trial, self._uncured(trial) if trial.size > self._limit else None)

    def _also_on(self, runtime: Runtime, trial: _Trial) -> _Trial:
        """Repaired for a real runtime too, and as it was judged where it is the worst."""
        if trial.size > self._limit:
            return trial
        real = replace(trial, runtime=runtime, aim=self._limit)
        real = real if runtime.name == "cpu" else self._repaired(real)
        if runtime == self._cpu and real.size > self._limit:
            wide = dict.fromkeys(self.model.steps, Reason.LOSS)
            plan = TypePlan(self.model, Scaling(), wide, self._ends)
            if (own := self.errors(plan, runtime, [real.worst[0]])[0].size) * 2 > real.size:
                self._warnings.append(
                    f"the optimiser of {runtime} moves the float32 model as far, by {own:.1e}, so "
                    "the result was judged without it; `onnx-stable diff` finds the place"
                )
                real = replace(real, runtime=replace(runtime, optimize=False))
        stepped = trial if real.widened == trial.widened else replace(real, runtime=None)
        return max(real, stepped, key=lambda each: each.size)

    def _repaired(self, trial: _Trial) -> _Trial:
        """To within the limit, and then as far below it as costs no Casts and next to no FLOPs."""
        trial = cured(
            trial, partial(self._remedies, free=False), enough=0.5, useful=0.9, trials=_MOST_TRIALS
        )
        if not trial.is_cured or trial.runtime:
            return trial
        trial.aim /= _MARGIN
        better = cured(
            trial,
            partial(self._remedies, free=True),
            enough=0.5,
            useful=0.75,
            trials=_MOST_TRIALS // 4,
        )
        return min(trial, better, key=lambda each: each.size)

    def _remedies(self, before: _Trial, *, free: bool) -> Iterator[Remedy[_Trial]]:
        widenings, wide = Widenings(before.plan, before.losses), before.plan.wide
        least = min(_SHARE_KEPT, summary.flop_share(before.plan))
        tried = [before.widened]

        def attempt(more: Widening) -> _Trial | None:
            fresh = {
                n: r
                for n, r in more.items()
                if n not in wide
                or (r is Reason.LOSS and self.model.reads_table(n) and wide[n].rounds_weights)
            }
            if (widened := before.widened | fresh) in tried:
                return None
            tried.append(widened)
            trial = replace(before, widened=widened, first=before.worst[0])
            if free:
                is_free = summary.flop_share(trial.plan) >= least and trial.casts <= before.casts
                return trial if is_free else None
            if self._is_tiny or summary.flop_share(trial.plan) >= _LEAST_SHARE:
                return trial
            is_small = summary.weight_share(self.converted(trial.plan).model) >= _LEAST_SHARE
            return trial if is_small else None

        for trial in sorted(filter(None, map(attempt, widenings.cheap())), key=lambda t: t.casts):
            yield Remedy(Kind.WIDER, partial(replace, trial))
        for more in () if free else widenings.dear():
            yield Remedy(Kind.WIDER, partial(attempt, more))

    def _uncured(self, trial: _Trial) -> str:
        at, error = trial.worst
        how = f"the error is {error.size:.1e}, above {self._limit:g} (in {error.name}, {error})"
        if not error.count:
            how = f"the converted model does not run ({error.name})"
        where = f"on {self.baseline.names[at]}" + f" and {trial.runtime}" * bool(trial.runtime)
        return f"{where} {how}, and widening the nodes that lose the most did not cure it"

    def _result(self, trial: _Trial, failure: str | None) -> Conversion:
        plan, converted = trial.plan, self.converted(trial.plan)
        worst = (
            [*(trial if trial.runtime else self._first).losses.items()][:_MOST_LOSSES]
            if trial.size > self._limit
            else []
        )
        # One that failed has no model to hand over.
        kept = converted if failure else in_memory(converted)
        return Conversion(
            error=trial.size,
            max_error=self._limit,
            failure=failure,
            samples=len(self._samples or ()),
            changes=summary.changes(plan, self._sites),
            weight_share=summary.weight_share(converted.model),
            flop_share=summary.flop_share(plan),
            casts=summary.casts(converted.model),
            to=self._options.to,
            bytes_before=summary.weight_bytes(self._source),
            bytes_after=summary.weight_bytes(converted),
            tensors=summary.tensor_ranges(plan),
            losses=[Loss(node.label, node.message.op_type, size) for node, size in worst],
            warnings=[*self._warnings, *self._doubts(plan)],
            # The original's data files come along only so that none of them is written over.
            _source=replace(kept, path=self._source.path, data=self._source.data),
            _samples=self._samples.files if self._samples else [],
        )

    def _doubts(self, plan: TypePlan) -> Iterator[str]:
        model = self.model
        steps = (node for node in model.steps if node not in model.reached and not node.bodies)
        if unreached := [node for node in steps if model.results(node)]:
            yield (
                f"no sample reaches {unreached[0].label!r} or the rest of its branch, which is "
                "therefore not judged and computes in float32; add a sample that takes it"
            )
        if defaults := [
            v for v in model.graph.defaults if v.dtype == FLOAT32 and v not in self._ends
        ]:
            yield (
                f"weights such as {defaults[0].name!r} are also inputs, so they keep their type; "
                "remove them from the graph's inputs to have them converted"
            )
        if any(model.graph.main.values[name] not in self._ends for name in self._cache.presents):
            options = shlex.join(word for glob in self._cache.globs for word in ("--io", glob))
            yield f"the float32 key-value cache is cast whole for each token; pass {options}"
        if not plan.computes_in_half:
            yield f"no node computes in {self._options.to}: none both gains and can do with it"
