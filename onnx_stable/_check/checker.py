"""The course of a check: what the rules see, what the file has lost, what the inputs break."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx

from onnx_stable import _engine, _files
from onnx_stable._check import loading, witnesses
from onnx_stable._check.damage import Damage
from onnx_stable._check.examination import Case, Cure, Examination, Faults, Unrunnable
from onnx_stable._check.findings import Finding, Report, Severity
from onnx_stable._check.search import Search
from onnx_stable._compare.departure import Cause, Departure
from onnx_stable._compare.error import require_limit
from onnx_stable._errors import InputError
from onnx_stable._graph.describe import formula, scope_name
from onnx_stable._graph.formats import HALF_FLOAT, coarsest
from onnx_stable._graph.provenance import source_line
from onnx_stable._graph.region import Region
from onnx_stable._graph.values import Value
from onnx_stable._records import Site, Skipped, count
from onnx_stable._repair.repairer import Repairer, RepairOptions
from onnx_stable._run import bounds
from onnx_stable._run.inputs import Inputs, Samples, paired
from onnx_stable._run.interpreter import RunError
from onnx_stable._run.opening import open_graph
from onnx_stable._run.ranges import Survey
from onnx_stable._run.run import Run
from onnx_stable._run.runtime import Runtime
from onnx_stable.rewriters.catalog import CATALOG

# Without these, a float64 site is right until an exponent passes 709.
_EARLY_TO_FAIL = {"Sigmoid", "Tanh", "Sub", "Mul", "ReduceLogSumExp"}
_TRY_HALF = "if float16's range is the cause, `onnx-stable half` repairs that"
_NOT_ENOUGH = "`onnx-stable rewrite` is not enough: the result "
_AFTER_A_CRASH = "see whether these inputs are too short or empty; if not, report it upstream"
_KINDS_IN_HALF = {Cause.OVERFLOW: "non-finite", Cause.UNDERFLOW: "underflow"}
_KINDS = {
    Cause.REFUSAL: "unloadable",
    Cause.CRASH: "crash",
    Cause.HANG: "crash",
}


@dataclass(frozen=True)
class CheckOptions:
    inputs: Inputs | None = None
    expected: Inputs | None = None
    search: bool = False
    ranges: bounds.Ranges | None = None
    save_inputs: str | os.PathLike[str] | None = None
    fail_on: str = "info"
    on: str = "cpu"
    max_error: float | None = None

    def __post_init__(self) -> None:
        require_limit(self.max_error)
        if self.fail_on not in list(Severity):
            raise InputError(f"unknown severity {self.fail_on!r}; choose error, warning or info")
        if (bounds.parsed(self.ranges) or self.save_inputs is not None) and not self.search:
            option = "--range" if self.save_inputs is None else "--save-inputs"
            raise InputError(f"{option} belongs to a search; add --search")
        if self.save_inputs is not None:
            witnesses.require_folder(self.save_inputs)


class Checker:
    def __init__(self, source: _files.Source, options: CheckOptions) -> None:
        self._source, self._options = source, options
        self._outcome = _engine.rewrite_model(source.model, CATALOG, read_tensor=source.read_tensor)
        self._graph = open_graph(source)
        self._steps = {step.label: step for step in self._graph.steps()}
        self._repairs: bool | None = None  # whether `repair` cures the cases, once that is known
        self._notes = [*source.warnings, *self._outcome.warnings]

    def run(self) -> Report:
        options = self._options
        samples, expected = paired(self._graph, options.inputs, options.expected)
        limits = bounds.bounds_of(options.ranges, self._graph)
        if options.on != "cpu" and not (samples or options.search):
            raise InputError("--on belongs to a run; add --inputs or --search")
        damage = Damage(self._graph)
        damaged = damage.findings()
        explained = {finding.output for finding in damaged}
        left = [s for s in self._outcome.skipped if not (s.by_choice or s.output in explained)]
        findings = [*map(self._naive, self._outcome.sites), *map(self._naive, left), *damaged]
        refusal = loading.refusal(self._source)
        findings = self._with_refusal(findings, refusal) if refusal else findings
        if samples or options.search:
            try:
                findings = self._examined(findings, _Cases(samples, expected), limits)
            except Unrunnable:
                if not refusal:
                    raise
                self._notes.append("the model was not run, as it does not load")
        findings.sort(key=lambda finding: finding.severity.rank)
        doubts = (doubt for each in (samples, expected) if each for doubt in each.doubts)
        notes = (*self._notes, *doubts, *damage.notes())
        return Report(tuple(findings), notes, Severity(options.fail_on))

    def _naive(self, site: Site | Skipped) -> Finding:
        rule = CATALOG.get(site.rule)
        if isinstance(site, Site):
            action = "fixes it" if site.after == site.before else f"replaces it with {site.after}"
            remedy = f"`onnx-stable rewrite` {action}"
        else:
            remedy = f"`onnx-stable rewrite` leaves it alone: {site.reason}"
        steps = [self._steps[name] for name in reversed(site.nodes) if name in self._steps]
        is_wide = all(
            step.outputs[0].dtype == onnx.TensorProto.DOUBLE and step.op not in _EARLY_TO_FAIL
            for step in steps
        )
        return Finding(
            site.rule,
            site.output,
            site.nodes,
            site.before,
            rule.breaks if rule else "",
            isinstance(site, Site),
            remedy,
            site.scope,
            source_line(step.message for step in steps),
            Severity.INFO
            if (rule and rule.stays_finite) or (steps and is_wide)
            else Severity.WARNING,
        )

    def _with_refusal(self, findings: list[Finding], reason: str) -> list[Finding]:
        """If a rewrite makes the model load, the sites that onnxruntime names are the finding."""

        def is_named(finding: Finding) -> bool:
            steps = (self._steps[name] for name in finding.nodes[-1:] if name in self._steps)
            return finding.fixable and any(step.message.op_type in reason for step in steps)

        rewritten = self._source.edited(self._outcome.model)
        is_cured = bool(self._outcome.sites) and not loading.refusal(rewritten)
        if is_cured and any(map(is_named, findings)):
            return [replace(f, severity=Severity.ERROR) if is_named(f) else f for f in findings]
        is_a_lack = loading.is_a_lack(reason)
        remedy = "export or convert the model again"
        if is_a_lack:
            remedy = "none, if it is meant for another provider, a plugin or a newer onnxruntime"
        finding = Finding(
            "unloadable",
            "",
            (),
            "",
            f"onnxruntime refuses it on the CPU: {reason}",
            is_cured,
            "`onnx-stable rewrite` fixes it" if is_cured else remedy,
            severity=Severity.INFO if is_a_lack else Severity.ERROR,
        )
        return [finding, *findings]

    def _examined(
        self, findings: list[Finding], cases: _Cases, limits: bounds.Bounds
    ) -> list[Finding]:
        run = Run(self._source, Runtime.named(self._options.on, self._graph), self._graph)
        grades: dict[str, Severity] = {}
        with Examination(run, self._options.max_error) as examination:
            faults = examination.faults(cases)
            self._notes += self._ranges_in_half(run, cases) if not faults.crash else ()
            if self._options.search and not faults.origin:
                search = Search(examination, limits)
                if (witness := search.run()) is not None:
                    cases.found.append(Case(None, witness))
                    faults = examination.faults(cases)
                self._notes += search.notes
                for name, is_right in examination.graded(self._outcome, search.tried):
                    grades[name] = Severity.INFO if is_right else Severity.WARNING
            cure = examination.cure(self._outcome, cases, faults)
            self._notes += examination.referee.library.notes
        broken = {
            name for each in (faults.origin, *faults.departures) if each for name in each.nodes
        }
        culprits = self._leading_to(faults.difference[1].name) if faults.difference else set()

        def revised(finding: Finding) -> Finding:
            severity = grades.get(finding.output, finding.severity)
            at_fault = broken if finding.fixable else broken | culprits
            if not at_fault.isdisjoint(finding.nodes) or finding.severity is Severity.ERROR:
                severity = Severity.ERROR
            if finding.fixable and cure.left.trouble:
                remedy = f"{finding.remedy}, but on these inputs the model still fails"
                finding = replace(finding, fixable=False, remedy=remedy)
            return replace(finding, severity=severity)

        return [*self._of_runs(faults, cure, findings, cases), *map(revised, findings)]

    def _ranges_in_half(self, run: Run, cases: _Cases) -> Iterator[str]:
        """Names the tensors of a float32 model that are the first to leave float16's range."""
        survey, top, bottom = Survey(), HALF_FLOAT.largest, HALF_FLOAT.smallest_normal
        try:
            for case in cases if run.runtime.name == "cpu" and not self._is_half else ():
                run.stepper.run(case.feeds, survey)
        except RunError:
            return
        fates: dict[str, Callable[[float], float]] = {
            f"would pass {top:g}": lambda peak: peak / top,
            f"would lose digits below {bottom:.1e}": lambda peak: bottom / peak,
        }
        for fate, excess in fates.items():
            peaks = {v: r.peak for v, r in survey.ranges.items() if r.peak and excess(r.peak) > 1}
            firsts = (value for value in peaks if peaks.keys().isdisjoint(value.operands))
            ranked = sorted(firsts, key=lambda value: (not value.step, -excess(peaks[value])))
            if named := ", ".join(f"{each.name} ({peaks[each]:.3g})" for each in ranked[:3]):
                yield (
                    f"in float16, {count(len(peaks), 'tensor')} {fate} on these inputs, starting "
                    f"with {named}; `onnx-stable half` repairs ranges as it converts"
                )

    @property
    def _is_half(self) -> bool:
        return coarsest(self._graph.dtypes).is_half

    def _leading_to(self, output: str) -> set[str]:
        last = Region.of(self._graph, [self._graph.main.values[output]])
        return {step.label for step in last.upstream()}

    def _of_runs(
        self, faults: Faults, cure: Cure, known: Sequence[Finding], cases: _Cases
    ) -> Iterator[Finding]:
        for kind, found, remedy, severity in (
            ("crash", faults.crash, _AFTER_A_CRASH, Severity.ERROR),
            ("not-judged", faults.unjudged, "try milder or smaller inputs", Severity.INFO),
        ):
            if found:
                finding = Finding(kind, "", (), "", found[1], False, remedy)
                yield replace(finding, severity=severity, sample=found[0].name)
        unfixable = [each for each in known if not each.fixable]
        for departure in [faults.origin] if faults.origin else faults.departures:
            is_non_finite = faults.origin or faults.is_non_finite
            kind = "non-finite" if is_non_finite else _KINDS.get(departure.cause, "inaccurate")
            region = departure.region
            if self._is_half and departure.cause in _KINDS_IN_HALF:
                kind, region = (
                    _KINDS_IN_HALF[departure.cause],
                    Region(self._graph, region.nodes[:1]),
                )
            finding = self._at(kind, region.values[-1], region, departure.account, cure)
            finding = self._shown_by(Case(departure.sample, departure.inputs), finding)
            if not finding.fixable:
                own = [f.remedy for f in unfixable if not {*f.nodes}.isdisjoint(departure.nodes)]
                finding = replace(
                    finding, remedy=self._remedy(departure, finding, cure, own, cases)
                )
            yield finding
        if faults.difference:
            case, error = faults.difference
            value, leading = self._graph.main.values[error.name], self._leading_to(error.name)
            region = Region.of(self._graph, [value])
            finding = self._at("output-differs", value, region, str(error), cure)
            causes = (f for f in unfixable if not leading.isdisjoint(f.nodes))
            remedies = [f"see {cause.title}: {cause.remedy}" for cause in causes]
            remedies += [_NOT_ENOUGH + (cure.left.trouble or "")] * bool(cure.sites)
            remedies.append("no rule cures it; the export may have changed what the model computes")
            yield self._shown_by(
                case, finding if finding.fixable else replace(finding, remedy=remedies[0])
            )

    def _remedy(
        self, departure: Departure, finding: Finding, cure: Cure, own: list[str], cases: _Cases
    ) -> str:
        """For what `rewrite` does not cure."""
        options, path = self._options, self._source.path
        if self._repairs is None:
            samples = [case.feeds for case in cases]
            self._repairs = (
                Repairer(self._source, RepairOptions(samples, options.on, options.max_error))
                .run()
                .passed
            )
        if self._repairs:
            words: list[object] = ["onnx-stable", "repair", path or "MODEL", "-o", "repaired.onnx"]
            given = options.inputs if isinstance(options.inputs, list) else [options.inputs]
            given = [*given, finding.sample] if departure.sample is None else given
            for each in [e for e in given if isinstance(e, str | os.PathLike)] or ["SAMPLES"]:
                words += ["--inputs", each]
            words += ["--on", options.on] * (options.on != "cpu")
            words += ["--max-error", str(options.max_error)] * (options.max_error is not None)
            return f"`{shlex.join(map(str, words))}` cures it"
        after = cure.left.origin or next(iter(cure.left.departures), None)
        if cure.sites and not (after and after.values[0] == departure.values[0]):
            own = [_NOT_ENOUGH + (cure.left.trouble or "")]
        remedy = [*own, "no rule cures it; guard or rescale this value in the source"][0]
        return f"{remedy}; {_TRY_HALF}" if self._is_half else remedy

    def _at(self, kind: str, value: Value, region: Region, account: str, cure: Cure) -> Finding:
        option = f" --enable {','.join(cure.enable)}" if cure.enable else ""
        holding = [site for site in cure.sites if any(step.label in site.nodes for step in region)]
        rules = cure.enable or list(dict.fromkeys(site.rule for site in holding or cure.sites))
        by = f"by the rule{'s' * (len(rules) > 1)} {', '.join(rules)}"
        return Finding(
            kind,
            value.name,
            tuple(step.label for step in region),
            formula(value, region),
            account,
            not cure.left.trouble,
            f"`onnx-stable rewrite{option}` fixes it, {by}",
            scope_name(value),
            source_line(step.message for step in region),
            Severity.ERROR,
        )

    def _shown_by(self, case: Case, finding: Finding) -> Finding:
        if case.name is not None:
            return replace(finding, sample=case.name)
        saved, folder, path = None, self._options.save_inputs, self._source.path
        if folder is not None:
            saved = witnesses.save(case.feeds, folder, path.stem if path else "inputs")
        return replace(finding, inputs=case.feeds, sample=saved)


class _Cases:
    """The given samples, each read anew whenever it is needed, and then those that were found."""

    def __init__(self, samples: Samples | None, expected: Samples | None) -> None:
        self._samples, self._expected = samples, expected
        self.found: list[Case] = []

    def __iter__(self) -> Iterator[Case]:
        for at, feeds in enumerate(self._samples or ()):
            assert self._samples
            wanted = self._expected[at] if self._expected else None
            yield Case(self._samples.names[at], feeds, wanted)
        yield from self.found
