"""The course of a verification: compare, observe, judge each site, run both models."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnx_stable import _files
from onnx_stable._analysis.facts import assuming
from onnx_stable._errors import InputError
from onnx_stable._graph.constants import is_fixed, stored_size
from onnx_stable._graph.describe import formula, operator_name, scope_name
from onnx_stable._graph.formats import is_floating
from onnx_stable._graph.graph import Graph
from onnx_stable._graph.operators import DOMAIN
from onnx_stable._graph.protos import made_by
from onnx_stable._graph.values import Address
from onnx_stable._graph.walks import upstream
from onnx_stable._progress import stage
from onnx_stable._run import bounds, generated
from onnx_stable._run.inputs import Inputs, interface_changes, paired
from onnx_stable._run.interpreter import Endless, Feeds
from onnx_stable._run.opening import open_graph
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime
from onnx_stable._truth.tensors import MOST_VALUES, TooLarge
from onnx_stable._verify.changes import Change, Digests, Numbering
from onnx_stable._verify.cut_site import CutSite
from onnx_stable._verify.cuts import UNBOUNDED, Cone, Cut, Cutter
from onnx_stable._verify.recorder import Recorder
from onnx_stable._verify.shared_readers import SharedReaders
from onnx_stable._verify.site_judge import SiteJudge, Surroundings
from onnx_stable._verify.verification import (
    DrawnNode,
    Flaw,
    Judgement,
    ModelRun,
    Occurrence,
    OutputComparison,
    SiteResult,
    Verdict,
    Verification,
)
from onnx_stable._verify.whole_models import WholeModels

_MOST_WIDENINGS = 16
_MOST_READERS = 3


@dataclass(frozen=True)
class _Judged:
    change: Change
    cut: Cut
    judgement: Judgement
    signature: bytes  # equal for identical sites
    occurrence: Occurrence

    @property
    def may_be_redefined(self) -> bool:
        return self.judgement.differs_plainly and not self.change.final

    @property
    def is_idle(self) -> bool:
        """It holds an exponential, feeds other nodes, and improves on nothing."""
        exponential = any(step.op in UNBOUNDED for step in self.cut.old.region)
        is_inner = not self.change.final and not _was_fused(self.cut)
        return exponential and is_inner and not self.judgement.breaks_at


@dataclass(frozen=True)
class VerifyOptions:
    inputs: Inputs | None = None
    expected: Inputs | None = None
    ranges: bounds.Ranges | None = None
    provider: str = "cpu"


class Verifier:
    """Judges edits of one model. A site that two of them share is judged once."""

    def __init__(self, original: _files.ModelLike, options: VerifyOptions) -> None:
        self._source = _files.open_model(original)
        self._old, self._provider = open_graph(self._source), options.provider
        self._samples, self._expected = paired(self._old, options.inputs, options.expected)
        self._feeds: Feeds | None = self._samples[0] if self._samples else None
        self._bounds = bounds.bounds_of(options.ranges, self._old, inner=True)
        self._narrowed = assuming(self._old, self._bounds) if self._bounds else {}
        self._judgements: dict[bytes, Judgement] = {}

    def run(self, rewritten: _files.ModelLike) -> Verification:
        source = _files.open_model(rewritten)
        self._new = open_graph(source)
        if self._provider not in ("cpu", "cuda"):
            raise InputError(f"unknown provider {self._provider!r}: choose cpu or cuda")
        self._runtime = replace(Runtime.named(self._provider, self._new, self._old), optimize=False)
        origin = "the given inputs" if self._samples else "generated inputs"
        if changed := [*interface_changes(self._old, self._new)]:
            return Verification((), ModelRun(origin, (), tuple(changed)), self._provider)
        with np.errstate(all="ignore"):
            judged = self._judge_changes()
            run = self._run_models(source, origin)
        return Verification(self._grouped(judged), run, self._provider)

    @property
    def sample_files(self) -> list[str]:
        return self._samples.files if self._samples else []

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
        rounds = [self._judge_all(Numbering(*graphs))]
        while len(rounds) <= _MOST_WIDENINGS:
            doubtful = {site.change.new.address for site in rounds[-1] if site.may_be_redefined}
            if not doubtful:
                break
            redefined |= doubtful
            rounds.append(self._judge_all(Numbering(*graphs, redefined)))
        faults = [
            site.judgement for site in rounds[-1] if site.judgement.verdict is not Verdict.PASSED
        ]
        if not faults:
            return self._still_overflowing(graphs, redefined, rounds[-1]) or rounds[-1]
        if all(
            fault.verdict is not Verdict.NOT_JUDGED and not fault.differs_plainly
            for fault in faults
        ):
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
            judged = self._judge_all(Numbering(*graphs, redefined))
            faults = [
                site.judgement for site in judged if site.judgement.verdict is not Verdict.PASSED
            ]
            if faults:
                is_idle = all(f.flaw is Flaw.MENDS_NONE and not f.inherited for f in faults)
                return judged if is_idle else None
        return None

    def _judge_all(self, numbering: Numbering) -> list[_Judged]:
        self._number = numbering.number
        self._passed: set[Cut] = set()
        cutters = [Cutter(numbering, change) for change in numbering.changes]
        finder = SharedReaders(numbering)
        pairs = list(zip(numbering.changes, cutters, strict=True))
        meetings = {change: list(finder.cuts(change, cutter.cuts[-1])) for change, cutter in pairs}
        cuts = itertools.chain(*(c.cuts + c.unfinished for c in cutters), *meetings.values())
        wanted = {value.address for cut in cuts for value in cut.inputs}
        advance = stage("running node by node", 2)
        advance(0)
        self._before = self._observe(wanted | {c.old.address for c in numbering.changes})
        advance(1)
        self._after = Recorder(self._new, self._runtime, {c.new.address for c in numbering.changes})
        self._after.observe(self._feeds or {})
        advance = stage("judging sites", len(cutters))
        judged = []
        for change, cutter in pairs:
            site = self._judge_site(change, cutter, lambda: advance(0))
            judged.append(self._with_meetings(site, meetings[change], lambda: advance(0)))
            advance(1)
        return judged

    def _with_meetings(self, site: _Judged, cuts: list[Cut], tick: Callable[[], None]) -> _Judged:
        for cut in cuts if site.judgement.verdict is Verdict.PASSED else ():
            signature, found = self._judge_cut(cut, tick)
            self._passed |= {cut} if found.verdict is Verdict.PASSED else set()
            if found.flaw is Flaw.BROKE:
                place = f"at {cut.old.root.name}, which also reads the naive form"
                found = replace(found, reason=f"{place}, {found.reason}", differs_plainly=False)
                return replace(site, cut=cut, judgement=found, signature=signature)
        return site

    def _observe(self, wanted: set[Address]) -> Recorder:
        """Run the original; without given inputs, on the first generated ones that it accepts."""
        best: tuple[Recorder, Feeds] | None = None
        guesses = generated.generated(self._old, self._bounds)
        for feeds in guesses if self._feeds is None else [self._feeds]:
            recorder = Recorder(self._old, self._runtime, wanted)
            recorder.observe(feeds)
            if best is None or not recorder.error or len(recorder.seen) > len(best[0].seen):
                best = recorder, feeds
            if not recorder.error or not recorder.blames_inputs:
                break
        assert best
        recorder, self._feeds = best
        if self._samples and recorder.error and recorder.blames_inputs:
            raise InputError(f"the original does not run on the given inputs: {recorder.error}")
        return recorder

    def _judge_site(self, change: Change, cutter: Cutter, tick: Callable[[], None]) -> _Judged:
        # Where an earlier site meets this one, its widest cut has passed already.
        cut = cutter.cuts[-1] if cutter.cuts[-1] in self._passed else cutter.tight
        signature, judgement = self._judge_cut(cut, tick)
        if judgement.verdict in (Verdict.FAILED, Verdict.PARTIAL):
            for wider in cutter.wider:
                other = self._judge_cut(wider, tick)
                if (
                    other[1].verdict is not Verdict.NOT_JUDGED
                    or other[1].flaw is Flaw.NEVER_DEFINED
                ):
                    cut, (signature, judgement) = wider, other
                if judgement.verdict is Verdict.PASSED:
                    break
        elif (
            judgement.verdict is Verdict.PASSED and not judgement.breaks_at and not _was_fused(cut)
        ):
            # An edit that mends nothing may sit behind the very Exp or square that overflows.
            for wider in cutter.wider[-1:]:
                other = self._judge_cut(wider, tick)
                if other[1].verdict is Verdict.PASSED or other[1].flaw is Flaw.MENDS_NONE:
                    cut, (signature, judgement) = wider, other
        for wider in cutter.unfinished if judgement.verdict is Verdict.PASSED else ():
            other = self._judge_cut(wider, tick)
            if other[1].verdict is Verdict.PARTIAL and other[1].after.non_finite:
                cut, (signature, judgement) = wider, other

        occurrence = Occurrence(change.old.name, scope_name(change.old))
        if change.old.address in self._before.genuine and change.new.address in self._after.genuine:
            pair = self._before.seen[change.old.address], self._after.seen[change.new.address]
            seen = OutputComparison.of("", *pair)
            occurrence = replace(
                occurrence,
                non_finite_before=seen.non_finite_before,
                non_finite_after=seen.non_finite_after,
                largest_difference=seen.largest_difference,
            )
        return _Judged(change, cut, judgement, signature, occurrence)

    def _judge_cut(self, cut: Cut, tick: Callable[[], None]) -> tuple[bytes, Judgement]:
        if isinstance(self._after.error, Endless) and any(s.op == "Loop" for s in cut.new.region):
            return b"", Judgement(Verdict.NOT_JUDGED, str(self._after.error))
        samples = [self._before.seen.get(value.address) for value in cut.inputs]
        for value, sample in zip(cut.inputs, samples, strict=True):
            if not isinstance(sample, np.ndarray):
                cause = "is not a tensor"
                if sample is None:
                    cause = f"was never computed: {self._before.error or 'no branch reaches it'}"
                return b"", Judgement(Verdict.NOT_JUDGED, f"its input {value.name} {cause}")
        old_constants = {self._number[value] for value in cut.old.given}
        has_new_weights = any(
            stored_size(v) > 8 and self._number[v] not in old_constants for v in cut.new.given
        )
        # Reduced shapes hold only a corner of new weights, and their own are out of reach.
        if has_new_weights and sum(map(stored_size, cut.old.given)) > MOST_VALUES:
            return b"", Judgement(Verdict.NOT_JUDGED, f"{TooLarge()}; `diff` compares such files")
        arrays = {f"in{at}": np.asarray(sample) for at, sample in enumerate(samples)}
        values = dict(zip(arrays, cut.inputs, strict=True))
        driven = tuple(n for n in arrays if is_floating(arrays[n]) and not is_fixed(values[n]))
        limits = ((name, self._narrowed.get(values[name].address)) for name in driven)
        old = cut.model(cut.old, list(arrays.values()))
        site = CutSite(
            old,
            cut.model(cut.new, list(arrays.values())),
            arrays,
            driven,
            self._runtime.name,
            {name: ends for name, ends in limits if ends},
            cut.inherited_in(old),
        )
        signature = hashlib.sha256(b"".join(_contents(site))).digest()
        if signature not in self._judgements:
            context = Surroundings(
                names={name: value.name for name, value in values.items()},
                observed=all(value.address in self._before.genuine for value in cut.inputs),
                has_new_weights=has_new_weights,
                batch=generated.dynamic_batch(self._old, self._feeds or {}),
            )
            self._judgements[signature] = SiteJudge(site, context, tick).judge()
        return signature, self._judgements[signature]

    def _grouped(self, judged: list[_Judged]) -> tuple[SiteResult, ...]:
        groups: dict[object, list[_Judged]] = {}
        for site in judged:
            groups.setdefault(site.signature or id(site), []).append(site)
        return tuple(
            SiteResult(
                tuple(site.occurrence for site in group),
                next(filter(None, (made_by(s.message) for s in cut.new.region.nodes[::-1])), ""),
                formula(cut.old.root, cut.old.region),
                formula(cut.new.root, cut.new.region, self._old.names),
                _drawn(cut.old),
                _drawn(cut.new),
                group[0].judgement,
            )
            for group in groups.values()
            for cut in [group[0].cut]
        )

    def _run_models(self, source: _files.Source, origin: str) -> ModelRun:
        runtime, samples = replace(self._runtime, optimize=True), self._samples
        advance = stage("running both models", len(samples or [0]))
        with Run(self._source, runtime, self._old) as old, Run(source, runtime, self._new) as new:
            models = WholeModels((old, new), (self._before, self._after), len(samples or [0]))
            if not samples:
                models.compare(self._feeds or {})
            for at, feeds in enumerate(samples or ()):
                assert samples
                models.compare(feeds, samples.names[at], self._expected and self._expected[at])
                advance(1)
        given = filter(None, (samples, self._expected))
        return models.result(origin, [doubt for each in given for doubt in each.doubts])


def _drawn(cone: Cone) -> tuple[DrawnNode, ...]:
    return tuple(
        DrawnNode(operator_name(step.op), (*map(formula, step.operands),), (*step.message.output,))
        for step in cone.region
    )


def _was_fused(cut: Cut) -> bool:
    """Then it was stable already, and has nothing to mend."""
    return any(step.message.domain == DOMAIN for step in cut.old.region)


def _contents(site: CutSite) -> Iterator[bytes]:
    yield site.old.SerializeToString(deterministic=True)
    yield site.new.SerializeToString(deterministic=True)
    yield repr(list(site.inherited)).encode()
    for name, sample in site.samples.items():
        yield repr((name, sample.shape, name in site.driven, site.bounds.get(name))).encode()
        if name not in site.driven and sample.dtype != np.bool_:
            yield sample.tobytes()
