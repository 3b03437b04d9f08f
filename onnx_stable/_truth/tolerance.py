"""How far a site's result may be from the truth. docs/verify.md derives it from the error model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnx_stable._graph.values import Array
from onnx_stable._truth.disturbances import as_logarithms, as_written, working
from onnx_stable._truth.probes import ROUNDINGS, Probes
from onnx_stable._truth.referee import Truth

MARGIN = 2  # a value must miss the tolerance by this factor, so that one ULP decides nothing
_MOST_PROBES = 8


class Tolerance:
    """The error allowed at each point of one run, flattened. It grows with each probe."""

    def __init__(
        self, probes: Probes, feeds: Mapping[str, Array], driven: Sequence[str], truth: Truth
    ) -> None:
        self._probes, self._feeds, self._driven, self._truth = probes, feeds, driven, truth
        self.form = probes.coarsest
        true = truth.values.ravel()
        self.size = np.where(np.isfinite(true), np.abs(true), 0)
        sizes = (np.abs(feeds[name].astype(np.float64)) for name in driven)
        largest = max((s.max(initial=0, where=np.isfinite(s)) for s in sizes), default=0)
        held = working(self.form)
        # Beyond this, a plain product of two inputs overflows, however soundly it is computed.
        self.headroom = math.sqrt(held.largest)
        # A subnormal value, rounded or flushed, may then be multiplied by an input.
        lost = max(2 * held.roundoff * largest, min(largest, self.headroom))
        self.underflow = self.form.smallest_normal + held.smallest_normal * lost
        self.basic = self.form.tolerance * self.size + self.underflow
        self.conditioning = self._written = self._logs = np.zeros(true.shape)
        self.is_swamped = np.zeros(true.shape, bool)  # by the rounding of huge exponents
        self._leaves_domain = np.zeros(true.shape, bool)  # when an input is off by one rounding
        self._collapses = np.zeros((2, *true.shape), bool)  # as written, and as logarithms
        self._input_probes = 0
        self.allowed = self.to_keep = self.basic  # to cure a point, and where the original copes
        # Where one rounding decides the answer, or can overflow, however the values are held.
        self.at_edge = np.zeros(true.shape, bool)

    def _add_up(self) -> None:
        self.allowed = self.basic + self.conditioning + self._written + self._logs
        # Where the original copes, its exponents are in range, which bounds what they cost.
        bound = 2 * math.log(self.form.largest) * ROUNDINGS * self.form.roundoff
        excused = np.minimum(self.conditioning + self._logs, bound * np.maximum(self.size, 1))
        self.to_keep = self.basic + excused + self._written
        overflows = np.minimum(self._written, self._logs) + self.conditioning > self.form.largest
        self.at_edge = self._leaves_domain | self._collapses.all(axis=0) | overflows

    def probe_while(self, in_doubt: Callable[[], object]) -> None:
        """Try to excuse what looks wrong, with each part of the error model in turn."""
        arguments = self._feeds, self._truth
        for seed in range(1, _MOST_PROBES + 1):
            self.probe_inputs(in_doubt, seed)
            if seed <= 2 and in_doubt():
                self.is_swamped |= self._probes.swing(*arguments, seed).ravel() > self.basic
            if not in_doubt():
                return
            written = self._probes.noise(*arguments, seed, as_written).ravel()
            self._written = _grown(self._written, written)
            self._add_up()
            if not in_doubt():
                return
            logs = self._probes.noise(*arguments, seed, as_logarithms).ravel()
            self._logs = _grown(self._logs, logs)
            self._collapses |= np.isinf([written, logs])
            self._add_up()

    def probe_inputs(self, in_doubt: Callable[[], object], most: int) -> None:
        while self._input_probes < most and in_doubt():
            self._input_probes += 1
            moved = self._probes.sensitivity(
                self._feeds, self._driven, self._truth, self._input_probes
            ).ravel()
            self._leaves_domain |= np.isinf(moved)
            self.conditioning = _grown(self.conditioning, moved)
            self._add_up()


def _grown(allowance: Array, shift: Array) -> Array:
    """A collapse excuses nothing."""
    return np.asarray(np.maximum(allowance, ROUNDINGS * np.where(np.isinf(shift), 0, shift)))
