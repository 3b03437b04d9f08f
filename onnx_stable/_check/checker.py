"""The course of a check: what the rules see, what the file has lost, what the inputs break."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import onnx

from onnx_stable import _engine, _files
from onnx_stable._check import half_range, loading, witnesses
from onnx_stable._check.damage import Damage
from onnx_stable._check.findings import SEVERITIES, Finding, Report, Severity
from onnx_stable._check.provenance import source_line
from onnx_stable._check.search import Search
from onnx_stable._check.trying import Case, Cure, Trying
from onnx_stable._errors import InputError
from onnx_stable._graph.describe import formula, scope_name
from onnx_stable._graph.values import Node, Value
from onnx_stable._graph.walks import upstream
from onnx_stable._records import Site, Skipped
from onnx_stable._run import bounds
from onnx_stable._run.inputs import Inputs, Samples
from onnx_stable._run.interpreter import RunError
from onnx_stable._run.opening import open_graph
from onnx_stable._truth.breakage import UNCONFIRMED, Unrunnable
from onnx_stable._truth.outputs import paired
from onnx_stable._truth.tracing import Event
from onnx_stable.rewriters.catalog import CATALOG

NON_FINITE, DIFFERS, CRASH, UNLOADABLE = "non-finite", "output-differs", "crash", "unloadable"

# Without these, a float64 site is right until an exponent passes 709.
_EARLY_TO_FAIL = {"Sigmoid", "Tanh", "Sub", "Mul", "ReduceLogSumExp"}
_TRY_HALF = "if float16's range is the cause, `onnx-stable half` repairs that"


@dataclass(frozen=True)
class Options:
    inputs: Inputs | None = None
    expected: Inputs | None = None
    search: bool = False
    ranges: bounds.Ranges | None = None
    save_inputs: str | os.PathLike[str] | None = None
    fail_on: str = "info"

    def __post_init__(self) -> None:
        if self.fail_on not in SEVERITIES:
            raise InputError(f"unknown severity {self.fail_on!r}; choose error, warning or info")
        if (bounds.parsed(self.ranges) or self.save_inputs is not None) and not self.search:
            option = "--range" if self.save_inputs is None else "--save-inputs"
            raise InputError(f"{option} belongs to a search; add --search")
        if self.save_inputs is not None:
            witnesses.require_folder(self.save_inputs)


class Checker:
    def __init__(self, source: _files.Source, options: Options) -> None:
        self._source, self._options = source, options
        self._outcome = _engine.rewrite_model(source.model, CATALOG, read_tensor=source.read_tensor)
        self._graph = open_graph(source)
        self._steps = {step.label: step for step in self._graph.steps()}
        self._notes = [*source.warnings, *self._outcome.warnings]

    def run(self) -> Report:
        options = self._options
        samples, expected = paired(self._graph, options.inputs, options.expected)
        limits = bounds.bounds_of(options.ranges, self._graph)
        damage = Damage(self._graph)
        damaged = damage.findings()
        explained = {finding.output for finding in damaged}
        left = [s for s in self._outcome.skipped if not (s.by_choice or s.output in explained)]
        findings = [*map(self._naive, self._outcome.sites), *map(self._naive, left), *damaged]
        refusal = loading.refusal(self._source)
        findings = self._with_refusal(findings, refusal) if refusal else findings
        if samples or options.search:
            try:
                with Trying(self._source, self._graph, self._outcome) as trying:
                    findings = self._tried(trying, findings, _Cases(samples, expected), limits)
            except Unrunnable:
                if not refusal:
                    raise
                self._notes.append("the model was not run, as it does not load")
        findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
        notes = (*self._notes, *damage.notes())
        return Report(tuple(findings), notes, cast(Severity, options.fail_on))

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
            "info" if (rule and rule.stays_finite) or (steps and is_wide) else "warning",
        )

    def _with_refusal(self, findings: list[Finding], reason: str) -> list[Finding]:
        """If a rewrite makes the model load, the sites that onnxruntime names are the finding."""

        def is_named(finding: Finding) -> bool:
            steps = (self._steps[name] for name in finding.nodes[-1:] if name in self._steps)
            return finding.fixable and any(step.message.op_type in reason for step in steps)

        rewritten = self._source.edited(self._outcome.model)
        is_cured = bool(self._outcome.sites) and not loading.refusal(rewritten)
        if is_cured and any(map(is_named, findings)):
            return [replace(f, severity="error") if is_named(f) else f for f in findings]
        is_a_lack = loading.is_a_lack(reason)
        remedy = "export or convert the model again"
        if is_a_lack:
            remedy = "none, if it is meant for another provider, a plugin or a newer onnxruntime"
        finding = Finding(
            UNLOADABLE,
            "",
            (),
            "",
            f"onnxruntime refuses it on the CPU: {reason}",
            is_cured,
            "`onnx-stable rewrite` fixes it" if is_cured else remedy,
            severity="info" if is_a_lack else "error",
        )
        return [finding, *findings]

    def _tried(
        self, trying: Trying, findings: list[Finding], cases: _Cases, limits: bounds.Bounds
    ) -> list[Finding]:
        trying.run(cases)
        grades: dict[str, Severity] = {}
        if self._options.search and not trying.faults.event:
            grades = self._search(trying, cases, limits)
        grades |= dict.fromkeys(trying.failing_sites, "error")
        faults, cure = trying.faults, trying.cure(cases)
        self._notes += map(UNCONFIRMED.format, faults.unconfirmed)
        broken = faults.event[1].step.label if faults.event else None
        culprits = self._leading_to(faults.difference[1]) if faults.difference else set()

        def revised(finding: Finding) -> Finding:
            severity = grades.get(finding.output, finding.severity)
            is_culprit = not finding.fixable and not culprits.isdisjoint(finding.nodes)
            if broken in finding.nodes or is_culprit or finding.severity == "error":
                severity = "error"
            if finding.fixable and cure.trouble:
                remedy = f"{finding.remedy}, but on these inputs the model still fails"
                finding = replace(finding, fixable=False, remedy=remedy)
            return replace(finding, severity=severity)

        of_runs = [*self._of_runs(trying, cure, findings), *self._of_ranges(trying, cases)]
        return [*of_runs, *map(revised, findings)]

    def _of_ranges(self, trying: Trying, cases: _Cases) -> list[Finding]:
        """A float16 model that overflows has a graver fault than its underflow."""
        if trying.faults.crash or (trying.faults.event and self._is_half):
            return []
        given = (case.feeds for case in cases if case.name is not None)
        try:
            found, notes = half_range.examine(self._graph, given, trying.runtime)
        except RunError:
            return []
        self._notes += notes
        return [replace(finding, severity="error") for finding in found]

    @property
    def _is_half(self) -> bool:
        return onnx.TensorProto.FLOAT16 in self._graph.dtypes

    def _search(self, trying: Trying, cases: _Cases, limits: bounds.Bounds) -> dict[str, Severity]:
        search = Search(trying.original, limits)
        witness = search.run()
        self._notes += search.notes
        if witness:
            cases.found.append(Case(None, witness.feeds))
            trying.run(cases.found)
        else:
            self._notes.append(f"the search tried {search.runs:,} inputs, and none broke the model")
        sound, unsound = trying.graded(search.tried)
        return {**dict.fromkeys(sound, "info"), **dict.fromkeys(unsound, "warning")}

    def _leading_to(self, output: str) -> set[str]:
        values = upstream([self._graph.main.values[output]])
        return {value.step.label for value in values if value.step}

    def _of_runs(self, trying: Trying, cure: Cure, known: Sequence[Finding]) -> Iterator[Finding]:
        faults = trying.faults
        if faults.crash:
            case, reason = faults.crash
            remedy = "see whether these inputs are too short or empty; if not, report it upstream"
            yield Finding(
                CRASH, "", (), "", reason, False, remedy, severity="error", sample=case.name
            )
        if faults.event:
            case, event = faults.event
            remedies = [f.remedy for f in known if event.step.label in f.nodes and not f.fixable]
            remedies.append("no rule cures it; guard or rescale this value in the source")
            is_next = trying.left.event is None or not _is_same(trying.left.event[1], event)
            finding = self._at(NON_FINITE, event.step.outputs[0], event.account, cure)
            finding = self._shown_by(case, finding, cure.trouble if is_next else None, remedies[0])
            if self._is_half and not finding.fixable:
                finding = replace(finding, remedy=f"{finding.remedy}; {_TRY_HALF}")
            yield finding
        if faults.difference:
            case, output, account = faults.difference
            leading = self._leading_to(output)
            causes = [f for f in known if not f.fixable and not leading.isdisjoint(f.nodes)]
            remedies = [f"see {cause.title}: {cause.remedy}" for cause in causes]
            remedies.append("no rule cures it; the export may have changed what the model computes")
            finding = self._at(DIFFERS, self._graph.main.values[output], account, cure)
            yield self._shown_by(case, finding, cure.trouble if cure.sites else None, remedies[0])

    def _at(self, kind: str, value: Value, account: str, cure: Cure) -> Finding:
        steps = [value.step] if value.step else []
        option = f" --enable {','.join(cure.enable)}" if cure.enable else ""
        rules = cure.enable or self._rules_near(steps, cure.sites)
        by = f"by the rule{'s' * (len(rules) > 1)} {', '.join(rules)}"
        return Finding(
            kind,
            value.name or steps[0].key,
            tuple(step.label for step in steps),
            formula(value, steps),
            account,
            not cure.trouble,
            f"`onnx-stable rewrite{option}` fixes it, {by}",
            scope_name(value),
            source_line(step.message for step in steps),
            "error",
        )

    @staticmethod
    def _rules_near(steps: Sequence[Node], sites: Sequence[Site]) -> list[str]:
        holding = [site for site in sites if any(step.label in site.nodes for step in steps)]
        return list(dict.fromkeys(site.rule for site in holding or sites))

    def _shown_by(self, case: Case, finding: Finding, after: str | None, remedy: str) -> Finding:
        """`after` is the trouble that a rewrite leaves, if that is another than the finding."""
        if not finding.fixable:
            remedy = f"`onnx-stable rewrite` is not enough: the result {after}" if after else remedy
            finding = replace(finding, remedy=remedy)
        if case.name is not None:
            return replace(finding, sample=case.name)
        saved, folder, path = None, self._options.save_inputs, self._source.path
        if folder is not None:
            saved = witnesses.save(case.feeds, folder, path.stem if path else "inputs")
        return replace(finding, inputs=case.feeds, sample=saved)


def _is_same(left: Event, first: Event) -> bool:
    return left.step.key == first.step.key and left.step.op == first.step.op


class _Cases:
    """The given samples, each read anew whenever it is needed, and then those that were found."""

    def __init__(self, samples: Samples | None, expected: Samples | None) -> None:
        self._samples, self._expected = samples, expected
        self.found: list[Case] = []

    def __iter__(self) -> Iterator[Case]:
        for at, feeds in enumerate(self._samples or ()):
            assert self._samples
            wanted: Any = self._expected[at] if self._expected else None
            yield Case(self._samples.names[at], feeds, wanted)
        yield from self.found
