"""The course of a verification: compare, observe, judge each site, run both models."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_stable import _files
from onnx_stable._errors import InputError
from onnx_stable._graph.constants import is_fixed, stored_size
from onnx_stable._graph.describe import scope_name
from onnx_stable._graph.formats import is_floating
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import DOMAIN
from onnx_stable._graph.values import Address
from onnx_stable._graph.walks import upstream
from onnx_stable._progress import stage
from onnx_stable._run import bounds, generating
from onnx_stable._run.inputs import Inputs
from onnx_stable._run.interpreter import Endless
from onnx_stable._run.opening import open_graph
from onnx_stable._run.runtime import Runtime, library_for
from onnx_stable._truth.outputs import paired
from onnx_stable._verify import describing, whole
from onnx_stable._verify.bench import Bench
from onnx_stable._verify.cutting import EXPONENTIAL, Cut, Cutter
from onnx_stable._verify.difference import Change, Comparison, Digests
from onnx_stable._verify.meetings import Meetings
from onnx_stable._verify.models import Models, Sample
from onnx_stable._verify.narrowing import narrowed
from onnx_stable._verify.observing import Observer
from onnx_stable._verify.results import Judgement, ModelRun, Occurrence, SiteResult, Verification
from onnx_stable._verify.scoring import BROKE, MENDS_NONE
from onnx_stable._verify.site import NEVER_DEFINED, Context, SiteJudge

_MOST_WIDENINGS = 16
_MOST_READERS = 3


@dataclass(frozen=True)
class _Judged:
    change: Change
    cut: Cut
    judgement: Judgement
    signature: bytes  # equal for identical sites
    occurrence: Occurrence
    mended: bool  # it gave clearly other values on the whole model's inputs

    @property
    def may_be_redefined(self) -> bool:
        return self.judgement.differs_plainly and not self.change.final

    @property
    def is_idle(self) -> bool:
        """It holds an exponential, feeds other nodes, and improves on nothing."""
        exponential = any(step.op in EXPONENTIAL for step in self.cut.old.steps)
        is_inner = not self.change.final and not _was_fused(self.cut)
        return exponential and is_inner and not self.judgement.breaks_at


@dataclass(frozen=True)
class Options:
    inputs: Inputs | None = None
    expected: Inputs | None = None
    ranges: bounds.Ranges | None = None
    provider: str = "cpu"


class Verifier:
    """Judges edits of one model. A site that two of them share is judged once."""

    def __init__(self, original: _files.ModelLike, options: Options) -> None:
        self._source = _files.open_model(original)
        self._old, self._provider = open_graph(self._source), options.provider
        self._samples, self._expected = paired(self._old, options.inputs, options.expected)
        self._feeds: dict[str, Any] | None = self._samples[0] if self._samples else None
        self._bounds = bounds.bounds_of(options.ranges, self._old, inner=True)
        self._narrowed = narrowed(self._old, self._bounds)
        self._judgements: dict[bytes, Judgement] = {}

    def run(self, rewritten: _files.ModelLike) -> Verification:
        source = _files.open_model(rewritten)
        self._new = open_graph(source)
        library = library_for(self._new, self._provider) or library_for(self._old, self._provider)
        self._runtime = Runtime(self._provider, library=library)
        self._runtime.require()
        origin = "the given inputs" if self._samples else "generated inputs"
        if changed := whole.interface_changes(self._old, self._new):
            return Verification((), ModelRun(origin, (), tuple(changed)), self._provider)
        with np.errstate(all="ignore"):
            judged = self._judge_changes()
            run = self._run_models(source, judged).result(origin)
        return Verification(self._grouped(judged), run, self._provider)

    def leading_to(self, outputs: Iterable[str]) -> set[str]:
        """The names of the values from which the original makes these outputs."""
        return {value.name for value in upstream(map(self._old.main.values.__getitem__, outputs))}

    def _judge_changes(self) -> list[_Judged]:
        """An edit may keep a name and change its meaning, as a shift before an Exp does.

        Such a value disagrees even on ordinary inputs. Its readers then join the site, until the
        two graphs agree again or an output is reached.
        """
        graphs = self._old, self._new, Digests(self._old, self._new)
        redefined: set[Address] = set()
        rounds = [self._judge_all(Comparison(*graphs))]
        while len(rounds) <= _MOST_WIDENINGS:
            doubtful = {site.change.new.address for site in rounds[-1] if site.may_be_redefined}
            if not doubtful:
                break
            redefined |= doubtful
            rounds.append(self._judge_all(Comparison(*graphs, redefined)))
        faults = [site.judgement for site in rounds[-1] if site.judgement.verdict != "passed"]
        if not faults:
            return self._still_overflowing(graphs, redefined, rounds[-1]) or rounds[-1]
        if all(fault.verdict != "not judged" and not fault.differs_plainly for fault in faults):
            return rounds[-1]
        # A plain fault is clearest in the smallest site whose two sides at least match in type.
        comparable = (
            sites
            for sites in rounds
            if all(site.judgement.failure for site in sites if site.may_be_redefined)
        )
        return next(comparable, rounds[-1])

    def _still_overflowing(
        self, graphs: tuple[Graph, Graph, Digests], redefined: set[Address], judged: list[_Judged]
    ) -> list[_Judged] | None:
        """Respelling 1 + exp(x) mends nothing, which shows only at the Log that reads it."""
        for _ in range(_MOST_READERS):
            idle = {site.change.new.address for site in judged if site.is_idle}
            if not idle:
                break
            redefined = redefined | idle
            judged = self._judge_all(Comparison(*graphs, redefined))
            faults = [site.judgement for site in judged if site.judgement.verdict != "passed"]
            if faults:
                is_idle = all(f.reason.startswith(MENDS_NONE) and not f.inherited for f in faults)
                return judged if is_idle else None
        return None

    def _judge_all(self, comparison: Comparison) -> list[_Judged]:
        self._number = comparison.number
        self._passed: set[Cut] = set()
        cutters = [Cutter(comparison, change) for change in comparison.changes]
        finder = Meetings(comparison)
        pairs = list(zip(comparison.changes, cutters, strict=True))
        meetings = {change: list(finder.cuts(change, cutter.cuts[-1])) for change, cutter in pairs}
        cuts = itertools.chain(*(c.cuts + c.unfinished for c in cutters), *meetings.values())
        wanted = {value.address for cut in cuts for value in cut.inputs}
        advance = stage("running node by node", 2)
        advance(0)
        self._before = self._observe(wanted | {c.old.address for c in comparison.changes})
        advance(1)
        self._after = Observer(
            self._new, self._runtime, {c.new.address for c in comparison.changes}
        )
        self._after.observe(self._feeds or {})
        advance = stage("judging sites", len(cutters))
        judged = []
        for change, cutter in pairs:
            site = self._judge_site(change, cutter, lambda: advance(0))
            judged.append(self._with_meetings(site, meetings[change], lambda: advance(0)))
            advance(1)
        return judged

    def _with_meetings(self, site: _Judged, cuts: list[Cut], tick: Callable[[], None]) -> _Judged:
        for cut in cuts if site.judgement.verdict == "passed" else ():
            signature, found = self._judge_cut(cut, tick)
            self._passed |= {cut} if found.verdict == "passed" else set()
            if found.reason.startswith(BROKE):
                place = f"at {cut.old.root.name}, which also reads the naive form"
                found = replace(found, reason=f"{place}, {found.reason}", differs_plainly=False)
                return replace(site, cut=cut, judgement=found, signature=signature)
        return site

    def _observe(self, wanted: set[Address]) -> Observer:
        """Run the original; without given inputs, on the first generated ones that it accepts."""
        best: tuple[Observer, dict[str, Any]] | None = None
        guesses = generating.generated(self._old, self._bounds)
        for feeds in guesses if self._feeds is None else [self._feeds]:
            observer = Observer(self._old, self._runtime, wanted)
            observer.observe(feeds)
            if best is None or not observer.error or len(observer.seen) > len(best[0].seen):
                best = observer, feeds
            if not observer.error or not observer.blames_inputs:
                break
        assert best
        observer, self._feeds = best
        if self._samples and observer.error and observer.blames_inputs:
            raise InputError(f"the original does not run on the given inputs: {observer.error}")
        return observer

    def _judge_site(self, change: Change, cutter: Cutter, tick: Callable[[], None]) -> _Judged:
        # Where an earlier site meets this one, its widest cut has passed already.
        cut = cutter.cuts[-1] if cutter.cuts[-1] in self._passed else cutter.tight
        signature, judgement = self._judge_cut(cut, tick)
        if judgement.verdict in ("failed", "partial"):
            for wider in cutter.wider:
                other = self._judge_cut(wider, tick)
                if other[1].verdict != "not judged" or other[1].reason == NEVER_DEFINED:
                    cut, (signature, judgement) = wider, other
                if judgement.verdict == "passed":
                    break
        elif judgement.verdict == "passed" and not judgement.breaks_at and not _was_fused(cut):
            # An edit that mends nothing may sit behind the very Exp or square that overflows.
            for wider in cutter.wider[-1:]:
                other = self._judge_cut(wider, tick)
                if other[1].verdict == "passed" or other[1].reason.startswith(MENDS_NONE):
                    cut, (signature, judgement) = wider, other
        for wider in cutter.unfinished if judgement.verdict == "passed" else ():
            other = self._judge_cut(wider, tick)
            if other[1].verdict == "partial" and other[1].after.non_finite:
                cut, (signature, judgement) = wider, other

        occurrence = Occurrence(change.old.name, scope_name(change.old))
        mended = True  # unless it is seen not to be
        if change.old.address in self._before.genuine and change.new.address in self._after.genuine:
            pair = self._before.seen[change.old.address], self._after.seen[change.new.address]
            seen = whole.compare("", *pair)
            occurrence = replace(
                occurrence,
                non_finite_before=seen.non_finite_before,
                non_finite_after=seen.non_finite_after,
                largest_difference=seen.largest_difference,
            )
            # In a loop, only the first turn has been seen.
            mended = bool(change.old.address[0]) or whole.differ(*pair)
        return _Judged(change, cut, judgement, signature, occurrence, mended)

    def _judge_cut(self, cut: Cut, tick: Callable[[], None]) -> tuple[bytes, Judgement]:
        if isinstance(self._after.error, Endless) and any(s.op == "Loop" for s in cut.new.steps):
            return b"", Judgement("not judged", str(self._after.error))
        samples = [self._before.seen.get(value.address) for value in cut.inputs]
        for value, sample in zip(cut.inputs, samples, strict=True):
            if not isinstance(sample, np.ndarray):
                cause = "is not a tensor"
                if sample is None:
                    cause = f"was never computed: {self._before.error or 'no branch reaches it'}"
                return b"", Judgement("not judged", f"its input {value.name} {cause}")
        arrays = {f"in{at}": np.asarray(sample) for at, sample in enumerate(samples)}
        values = dict(zip(arrays, cut.inputs, strict=True))
        driven = tuple(n for n in arrays if is_floating(arrays[n]) and not is_fixed(values[n]))
        limits = ((name, self._narrowed.get(values[name].address)) for name in driven)
        old = cut.model(cut.old, self._old, list(arrays.values()))
        bench = Bench(
            old,
            cut.model(cut.new, self._new, list(arrays.values())),
            arrays,
            driven,
            self._runtime.provider,
            {name: ends for name, ends in limits if ends},
            cut.inherited_in(old),
        )
        signature = hashlib.sha256(b"".join(_contents(bench))).digest()
        if signature not in self._judgements:
            old_constants = {self._number[value] for value in cut.old.given}
            context = Context(
                names={name: value.name for name, value in values.items()},
                observed=all(value.address in self._before.genuine for value in cut.inputs),
                has_new_weights=any(
                    stored_size(v) > 8 and self._number[v] not in old_constants
                    for v in cut.new.given
                ),
                batch=generating.dynamic_batch(self._old, self._feeds or {}),
            )
            self._judgements[signature] = SiteJudge(bench, context, tick).judge()
        return signature, self._judgements[signature]

    def _grouped(self, judged: list[_Judged]) -> tuple[SiteResult, ...]:
        groups: dict[object, list[_Judged]] = {}
        for site in judged:
            groups.setdefault(site.signature or id(site), []).append(site)
        return tuple(
            SiteResult(
                tuple(site.occurrence for site in group),
                describing.rule_of(cut.new),
                describing.formula(cut.old),
                describing.formula(cut.new),
                describing.nodes(cut.old),
                describing.nodes(cut.new),
                group[0].judgement,
            )
            for group in groups.values()
            for cut in [group[0].cut]
        )

    def _run_models(self, source: _files.Source, judged: list[_Judged]) -> Models:
        sources, observers = (self._source, source), (self._before, self._after)
        names: Sequence[str | None] = self._samples.names if self._samples else [None]
        advance = stage("running both models", len(names))
        with Models(sources, observers, self._runtime, [s.change.old for s in judged]) as models:
            for at, name in enumerate(names):
                advance(at > 0)
                feeds = self._samples[at] if self._samples and at else self._feeds or {}
                sample = Sample(feeds, name, self._expected[at] if self._expected else None)
                models.compare(sample, at, len(names), any(at or site.mended for site in judged))
        return models


def _was_fused(cut: Cut) -> bool:
    """Then it was stable already, and has nothing to mend."""
    return any(step.message.domain == DOMAIN for step in cut.old.steps)


def _contents(bench: Bench) -> Iterator[bytes]:
    yield bench.old.SerializeToString(deterministic=True)
    yield bench.new.SerializeToString(deterministic=True)
    yield repr(list(bench.inherited)).encode()
    for name, sample in bench.samples.items():
        yield repr((name, sample.shape, name in bench.driven, bench.bounds.get(name))).encode()
        if name not in bench.driven and sample.dtype != np.bool_:
            yield sample.tobytes()
