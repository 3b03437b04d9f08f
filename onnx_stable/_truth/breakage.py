"""Whether a model breaks on an input, and where: the trace, set right by the true values."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_stable._errors import InputError
from onnx_stable._files import Source
from onnx_stable._graph.formats import FORMATS, is_floating
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.values import Array, Node, Value
from onnx_stable._graph.walks import upstream
from onnx_stable._run.runtime import LoadError, Runtime, Session
from onnx_stable._run.whole import whole_session
from onnx_stable._truth.outputs import apart, coarsest_format, first_place, numbers
from onnx_stable._truth.tails import Tail, tail_of
from onnx_stable._truth.tracing import Event, Trace, Tracer, is_finite

UNCONFIRMED = "the infinities in the output {} were taken for a mask: its truth is out of reach"


class Unrunnable(InputError):
    """The model, or the model on these inputs, is refused by onnxruntime."""


@dataclass(frozen=True)
class Outcome:
    """Of one run."""

    trace: Trace
    outputs: list[Any]  # of the whole model, if onnxruntime loads it; else those of the trace
    event: Event | None
    unconfirmed: tuple[str, ...] = ()  # outputs whose infinities were taken for masks on trust
    is_in_doubt: bool = False  # the event ends in finite values, whose truth is out of reach


class Examiner(ExitStack):
    """Runs one model on any number of inputs, node by node and as a whole."""

    def __init__(
        self, source: Source, graph: Graph, runtime: Runtime, watched: Collection[Value] = ()
    ) -> None:
        super().__init__()
        self.source, self.graph, self._runtime = source, graph, runtime
        self._tracer = Tracer(graph, runtime, watched)

    @functools.cached_property
    def _loaded(self) -> Session | LoadError:
        try:
            runtime = replace(self._runtime, optimize=True)
            return self.enter_context(whole_session(self.source, runtime))
        except LoadError as refusal:
            return refusal

    @property
    def session(self) -> Session | None:
        return None if isinstance(self._loaded, LoadError) else self._loaded

    def release(self) -> None:
        """Free the whole model's session."""
        vars(self).pop("_loaded", None)
        self.close()

    def run_whole(self, feeds: Mapping[str, Any]) -> list[Any]:
        if isinstance(self._loaded, LoadError):
            raise self._loaded
        return self._loaded.run(feeds)

    def examine(self, feeds: Mapping[str, Any]) -> Outcome:
        trace = self._tracer.trace(feeds)
        # A session can be neither given nor asked for bfloat16.
        ends = (*feeds.values(), *trace.outputs)
        is_foreign = any(is_floating(each) and each.dtype.kind != "f" for each in ends)
        return self._read(trace, None if is_foreign or not self.session else self.run_whole(feeds))

    def trace(self, feeds: Mapping[str, Any], outputs: list[Any] | None) -> Outcome:
        """As `examine`, with what the whole model gave, if it ran."""
        return self._read(self._tracer.trace(feeds), outputs)

    def _read(self, trace: Trace, outputs: list[Any] | None) -> Outcome:
        with np.errstate(all="ignore"):
            return _Reading(self.graph, trace).outcome(outputs or trace.outputs)


class _Reading:
    def __init__(self, graph: Graph, trace: Trace) -> None:
        self._graph, self._trace = graph, trace
        self._outputs = list(zip(graph.main.outputs, trace.outputs, strict=True))
        self._tail = functools.cache(lambda output: tail_of(graph, output, trace.kept))

    def outcome(self, whole: list[Any]) -> Outcome:
        trace = self._trace
        absorbed = sorted(set(trace.absorbed), key=lambda event: event.order)
        ends = functools.cache(self._ends_right)
        harmful = next((event for event in absorbed if ends(event) is False), None)
        doubtful = next((event for event in absorbed if ends(event) is None), None)
        if trace.reaching or harmful:
            events = filter(None, [*trace.reaching, harmful, doubtful])
            return Outcome(trace, whole, min(events, key=lambda event: event.order))
        unconfirmed = []
        for (value, result), together in zip(self._outputs, whole, strict=True):
            if value.step and (event := _only_together(value.step, result, together)):
                return Outcome(trace, whole, event)
            if value.step and not is_finite(result):
                if not (tail := self._tail(value)):
                    unconfirmed.append(value.name)
                elif event := self._false_mask(value, result, tail):
                    return Outcome(trace, whole, event)
        return Outcome(trace, whole, doubtful, tuple(unconfirmed), doubtful is not None)

    def _ends_right(self, event: Event) -> bool | None:
        """Whether all that the event leads to is the true value none the less, if that is known."""
        step = _outermost(event.step)
        verdict: bool | None = True
        for value, result in self._outputs:
            if set(upstream([value])).isdisjoint(step.outputs):
                continue
            tail = self._tail(value)
            if not tail or step not in tail.steps or tail.truth.unsettled.any():
                verdict = None
                continue
            known = ~np.isnan(tail.truth.values)
            if (known & apart(result, tail.truth.values, coarsest_format(self._graph))).any():
                return False
        return verdict

    def _false_mask(self, output: Value, result: Array, tail: Tail) -> Event | None:
        """An infinity that looks like a mask, where the true value is a number."""
        true = tail.truth.values
        wrong = ~np.isfinite(result) & (np.abs(true) < FORMATS[result.dtype].largest)
        if not wrong.any():
            return None
        fitting = tail.judge.fitting(tail.feeds, tail.truth)

        def is_spoilt(value: Value) -> bool:
            seen, fits = self._trace.kept.get(value), fitting.get(value.name)
            if value.step not in tail.steps or seen is None or fits is None:
                return False
            return fits.shape == seen.shape and bool((fits & ~np.isfinite(seen)).any())

        culprit = output
        while earlier := next(filter(is_spoilt, culprit.operands), None):
            culprit = earlier
        assert culprit.step
        at = first_place(wrong)
        account = (
            f"{np.count_nonzero(wrong):,} of {wrong.size:,} {result.dtype} values of the output "
            f"{output.name}; the first is {float(result[at])} at {list(at)}, where the true value "
            f"is {true[at]:.7g}"
        )
        return Event(0, culprit.step, account)


def _only_together(step: Node, stepped: Any, whole: Any) -> Event | None:
    alone, together = numbers(stepped), numbers(whole)
    if alone.shape != together.shape:
        return None
    count = np.count_nonzero(np.isfinite(alone) & ~np.isfinite(together))
    account = (
        f"{count:,} of {alone.size:,} values, but only once onnxruntime has optimized the graph"
    )
    return Event(0, step, account) if count else None


def _outermost(step: Node) -> Node:
    """The node of the main graph that is or holds this one."""
    scope = step.outputs[0].scope
    while scope and scope.owner:
        step, scope = scope.owner, scope.parent
    return step
