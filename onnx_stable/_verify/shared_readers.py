"""Finds where a site's result meets another reader of the naive value that it no longer reads.

onnxruntime's Sigmoid is twice too large at -17, and p * (1 / p) is 1 all the same. Mending one
factor alone breaks that product, and no judge of the site itself would see it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from onnx_stable._graph.operators import EXPONENTIAL, OPS, Layout, traits
from onnx_stable._graph.values import Value, op_of
from onnx_stable._graph.walks import downstream, upstream
from onnx_stable._verify.changes import Change, Numbering
from onnx_stable._verify.cuts import Cut, Cutter

_FARTHEST = 48  # values that follow each reader
_APART = (Layout.CONTROL, Layout.WINDOW, Layout.SHAPE)
_MOST = 3  # for one site


class SharedReaders:
    def __init__(self, numbering: Numbering) -> None:
        self._numbering, self._number = numbering, numbering.number
        self._roots = {change.new for change in numbering.changes}
        self._replacements = {change.old: change.new for change in numbering.changes}
        self._new_by_number: dict[int, list[Value]] = defaultdict(list)
        for value in filter(numbering.new.live.__contains__, numbering.new.values.values()):
            self._new_by_number[self._number[value]].append(value)

    def cuts(self, change: Change, site: Cut) -> Iterator[Cut]:
        """Each computes a meeting from both of its paths."""
        naive = (self._number[v] for v in site.old.inside if op_of(v) in EXPONENTIAL)
        kept = [v for number in naive for v in self._new_by_number[number] if v not in self._roots]
        if not kept:
            return
        mended, others = self._following([change.new]), self._following(kept, but=change.new)
        firsts: list[Value] = []
        met: set[Value] = set()
        for value in sorted(mended & others, key=lambda value: value.serial):
            if not met.isdisjoint(value.operands):
                met.add(value)
            elif self._number[value] in self._numbering.shared:
                met.add(value)
                firsts.append(value)
        for first in firsts[:_MOST]:
            old = self._numbering.old_by_number[self._number[first]]
            meeting = self._replacements.get(old, first)  # the first may be an arm of a new form
            between = upstream([first, meeting], lambda value: value in mended or value in others)
            opened = (*between, *site.old.inside)
            yield Cutter(self._numbering, Change(old, meeting, True), opened).cuts[-1]

    def _following(self, starts: list[Value], but: Value | None = None) -> set[Value]:
        new = self._numbering.new

        def is_light(value: Value) -> bool:
            is_known = value.op in OPS and traits(value.op).layout not in _APART
            return (
                value is not but and value in new.live and (is_known or value.op in new.functions)
            )

        return set(downstream(starts, is_light, _FARTHEST))
