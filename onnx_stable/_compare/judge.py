"""Judges a model's values on one input, and excuses what rounding its inputs could explain."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnx_stable._compare.error import (
    Error,
    Spread,
    default_limit,
    distances,
    errors,
    summed_up,
    tensor_of,
)
from onnx_stable._graph.formats import is_floating
from onnx_stable._graph.values import Array, Value
from onnx_stable._truth.true_values import TrueValues

_MOST_PROBES, _FEWEST_PROBES = 12, 3
_BEYOND_DOUBT = 1000  # times the limit
_BEYOND_SLACK = 4  # times the most that any element of the tensor has
_CLEARLY_WORSE = 2  # so that the last digit decides nothing
_CHEAP = 10_000_000  # values and products


class Judge:
    def __init__(
        self, truth: TrueValues, limit: float | None = None, *, by_spread: bool = False
    ) -> None:
        self.truth, self.limit = truth, limit or default_limit(truth.form)
        self._by_spread = by_spread or truth.form.is_half

    def of(self, wanted: Sequence[Value]) -> Judge:
        """The same for other values of the model."""
        return Judge(self.truth.of(wanted), self.limit, by_spread=self._by_spread)

    def error(self, got: Sequence[Any], want: Sequence[Any] | None = None) -> Error:
        return max(self.errors(got, want), key=lambda error: error.size, default=Error())

    def errors(
        self, got: Sequence[Any], want: Sequence[Any] | None = None, *, where: Any = True
    ) -> list[Error]:
        """Against the truth, or against other results, of which None is not compared.

        In each tensor of its shape, `where` marks the elements that count.
        """
        found = self.elements(got, want)
        found = [np.where(where, x, 0) if x.shape == np.shape(where) else x for x in found]
        rows = zip(self.truth.wanted, got, want or self.truth.values, found, strict=True)
        return [
            Error()
            if b is None
            else summed_up(v.name, tensor_of(a), tensor_of(b), each, self.limit)
            for v, a, b, each in rows
        ]

    def elements(self, got: Sequence[Any], want: Sequence[Any] | None = None) -> list[Array]:
        """The error of each element. The referee is probed for as long as that may excuse one."""
        truth = self.truth
        while True:
            found = [self._elements(at, each, want) for at, each in enumerate(got)]
            wrong = [each[each > self.limit] for each in found]
            worst = max((each.max(initial=0) for each in wrong), default=0)
            if not worst or truth.probes == _MOST_PROBES:
                return found
            if truth.cost > _CHEAP and self._is_plain(worst, got, want, found):
                return found
            truth.probe()

    def _is_plain(
        self, worst: float, got: Sequence[Any], want: Sequence[Any] | None, found: list[Array]
    ) -> bool:
        """Whether a value is so far off that no further probe would excuse it."""
        truth = self.truth
        if truth.probes < (_MOST_PROBES // 3 if truth.decides else 1):
            return False
        if (
            truth.probes >= _FEWEST_PROBES
            and worst > _BEYOND_DOUBT * self.limit
            and not truth.decides
        ):
            return True
        for a, b, each, slack in zip(got, want or truth.values, found, truth.slack, strict=True):
            a, b, is_wrong = tensor_of(a), tensor_of(b), each > self.limit
            if not (is_floating(a) and a.shape == b.shape == each.shape and is_wrong.any()):
                continue
            if distances(a[is_wrong], b[is_wrong]).max() > _BEYOND_SLACK * np.max(slack):
                return True
        return False

    def _elements(self, at: int, got: Any, others: Sequence[Any] | None) -> Array:
        truth = self.truth
        if others and others[at] is None:
            return np.zeros(())
        got, want = tensor_of(got), tensor_of((others or truth.values)[at])
        slack = truth.slack[at] if np.shape(truth.slack[at]) in ((), want.shape) else 0.0
        spread = None
        if self._by_spread:
            spread = Spread(truth.wanted[at]).add(want).of(want) if others else self._spreads[at]
        found = errors(got, want, self.limit, spread, slack)
        if others or got.shape != want.shape:
            return found if got.shape == want.shape or not np.isinf(slack).all() else 0 * want
        return np.where(np.isnan(want) if is_floating(want) else truth.unknown[at], 0, found)

    @cached_property
    def _spreads(self) -> list[Array | None]:
        pairs = zip(self.truth.wanted, map(tensor_of, self.truth.values), strict=True)
        return [Spread(value).add(want).of(want) for value, want in pairs]

    @property
    def unjudged(self) -> str:
        """What the referee could not settle, if anything."""
        pairs = zip(self.truth.wanted, self.truth.unknown, strict=True)
        found = [f"{each.sum():,} of {value.name}" for value, each in pairs if each.any()]
        return f"the referee could not settle these values: {', '.join(found)}" if found else ""


def worsened(judge: Judge, before: Sequence[Any], after: Sequence[Any]) -> list[Array]:
    """Where a right value became wrong, or NaN or an infinity became a wrong number."""
    judge.elements(after)  # first, so that both are judged with the same slack
    found = []
    for old, new, was, now in zip(
        judge.elements(before), judge.elements(after), before, after, strict=True
    ):
        was, now = tensor_of(was), tensor_of(now)
        is_worse = new > _CLEARLY_WORSE * np.maximum(
            old if old.shape == new.shape else 0, judge.limit
        )
        if is_floating(was) and was.shape == now.shape == new.shape:
            is_worse |= (new > judge.limit) & (np.isfinite(was) != np.isfinite(now))
        found.append(np.asarray(is_worse))
    return found
