"""Proposes sets of nodes to compute in float32, the cheapest first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnx_stable._compare.causes import MadeErrors
from onnx_stable._graph.protos import is_random
from onnx_stable._graph.values import Node
from onnx_stable._graph.walks import walk
from onnx_stable._repair.half.islands import Reason
from onnx_stable._repair.half.measured import only_moves
from onnx_stable._repair.half.type_plan import TypePlan
from onnx_stable._run.interpreter import Feeds
from onnx_stable._run.stepper import Stepper

Widening = dict[Node, Reason]

_NOTABLE = 3  # roundings: more than that of the operands and the result explains
_SOURCES = 12  # for each node: one that magnifies error is cured by exact operands
_STRETCHES = 4


def losses(plan: TypePlan, exact: Stepper, narrow: Stepper, feeds: Feeds) -> dict[Node, float]:
    """The error that each half-precision node makes on the float32 model's values, worst first."""
    made = MadeErrors(partial(_in_half, plan, narrow), plan.model.form.tolerance)
    exact.run(feeds, made)
    return {n: e.size for n, e in sorted(made.by_node.items(), key=lambda item: -item[1].size)}


def _in_half(
    plan: TypePlan, stepper: Stepper, step: Node, given: list[Any]
) -> Sequence[Any] | None:
    model = plan.model
    if (
        step not in model.operands
        or step in plan.wide
        or only_moves(step)
        or is_random(step.message)
    ):
        return None

    def narrowed(at: int, x: Any) -> Any:
        if at not in model.half_inputs(step):
            return x
        limit = model.clamps.get((step, at), np.inf)
        exponent = plan.exponent(model.slot(step, at)) + plan.shift_of_input(step, at)
        return np.asarray(np.clip(np.ldexp(x, exponent), -limit, limit), model.form.dtype)

    if not model.masked.isdisjoint(step.outputs):  # it shows in the Softmax
        return None
    with np.errstate(all="ignore"):
        results = stepper.apply(step, [narrowed(*each) for each in enumerate(given)])
        return [
            np.ldexp(x.astype(np.float32), -plan.exponent(v) - plan.shift_of_result(step))
            if v.name and model.is_single(v)
            else x
            for v, x in zip(step.outputs, results, strict=True)
        ]


class Widenings:
    def __init__(self, plan: TypePlan, lost: dict[Node, float]) -> None:
        self._plan, self._model, self._ranked = plan, plan.model, list(lost)
        self._notable = [node for node in lost if lost[node] > _NOTABLE * plan.model.form.roundoff]

    def cheap(self) -> Iterator[Widening]:
        """Those that leave every weight matrix, and so nearly all FLOPs, in half precision."""
        model = self._model
        for allowed in (self._is_light, self._has_no_table):
            for count in (1, 4, None):
                yield self._with_sources(self._notable[:count], allowed)
        yield from ({node: Reason.LOSS} for node in [*filter(self._is_light, self._ranked)][:4])
        yield dict.fromkeys(filter(self._is_light, model.steps), Reason.LOSS)

    def dear(self) -> Iterator[Widening]:
        model, steps = self._model, self._model.steps
        products = [node for node in self._ranked if not model.is_light(node)]
        for count in (1, 4, 16, None):
            yield dict.fromkeys(products[:count], Reason.SUMS)
        for count in (1, 4):
            near = self._with_sources(self._notable[:count], self._has_no_table)
            more = (
                *self._notable[:count],
                *(each for node in near for each in model.sources(node)),
            )
            yield near | dict.fromkeys(more, Reason.LOSS)
        yield dict.fromkeys(filter(self._has_no_table, steps), Reason.LOSS)
        yield {node: Reason.LOSS if self._has_no_table(node) else Reason.SUMS for node in steps}
        # A network may magnify error by degrees, and then only a trial finds the tender part.
        weighted = [at for at, node in enumerate(steps) if model.reads_table(node)]
        cuts = [weighted[len(weighted) * n // _STRETCHES] for n in range(1, _STRETCHES) if weighted]
        stretches = [
            *zip([0, *cuts], [*cuts, len(steps)], strict=True),
            *((0, n) for n in cuts[1:]),
        ]
        yield from (dict.fromkeys(steps[start:end], Reason.LOSS) for start, end in stretches)

    def _is_light(self, node: Node) -> bool:
        return self._model.is_light(node) and self._has_no_table(node)

    def _has_no_table(self, node: Node) -> bool:
        return not self._model.reads_table(node)

    def _with_sources(self, nodes: Iterable[Node], allowed: Callable[[Node], bool]) -> Widening:
        def sources(node: Node) -> Iterable[Node]:
            return filter(allowed, self._model.sources(node))

        found = (
            each for node in filter(allowed, nodes) for each in walk([node], sources, _SOURCES)
        )
        return dict.fromkeys(found, Reason.LOSS)
