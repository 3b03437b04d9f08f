"""What each command found, as a section."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from onnx_stable._records import Site, Skipped, count, some_of
from onnx_stable._report import plots
from onnx_stable._report.tree import Plot, Section, Table, notes

if TYPE_CHECKING:
    from onnx_stable._check.findings import Finding, Report
    from onnx_stable._compare.departure import Departure
    from onnx_stable._diff.difference import Difference
    from onnx_stable._repair.half.conversion import Conversion
    from onnx_stable._repair.repaired import Repaired

_MOST_CHANGES = 8  # of one kind, in a brief report
_MOST_NODES = 12


def rewritten(model: str, sites: Sequence[Site], left: Sequence[Skipped]) -> Section:
    found = f"{count(len(sites), 'site')} rewritten" if sites else "nothing rewritten"
    title = f"{model}: {found}" + f", {len(left):,} left alone" * bool(left)
    return Section(title, parts=[*map(_site, sites), *map(_site, left)])


def _site(site: Site | Skipped) -> Section:
    title = f"{site.rule} at {site.output}" + f" in {site.scope}" * bool(site.scope)
    facts = [("nodes", ", ".join(map(str, site.nodes))), ("before", site.before)]
    if isinstance(site, Skipped):
        return Section(title, ["left alone"], [*facts, ("reason", site.reason)])
    facts += [("after", site.after), ("adds", count(site.nodes_added, "node"))]
    return Section(title, ["rewritten"], facts)


def checked(model: str, report: Report) -> Section:
    fixable = sum(finding.fixable for finding in report.findings)
    found = f"{count(len(report.findings), 'finding')}, {fixable:,} of which `rewrite` fixes"
    parts = [*map(_finding, report.findings), *notes(report.notes)]
    return Section(f"{model}: {found if report.findings else 'no findings'}", parts=parts)


def _finding(finding: Finding) -> Section:
    marks = [finding.severity, "fixable" if finding.fixable else "not fixable"]
    return Section(finding.title, marks, finding.facts())


def differed(result: Difference) -> Section:
    runs = {
        "on": f"{result.model} on {result.on}",
        "against": f"{result.other} on {result.against}",
    }
    if result.other is None:
        runs = {"on": result.on, "against": result.against}
    title = f"{runs['on']} against {runs['against']}"
    title = title if result.other else f"{result.model}: {title}"
    worst = (
        f"; in {result.worst.name}, {result.worst}" if result.worst and not result.passed else ""
    )
    facts = [("error", _error(result.error, result.samples, result.max_error) + worst)]
    facts.append(("case", result.case or ""))
    draw = partial(plots.error_against_depth, result.by_depth, result.departures, result.max_error)
    parts: list[Section | Plot] = [Plot("Error against depth", draw)] if result.by_depth else []
    parts += [*_departures(result.departures, runs), *notes(result.notes)]
    verdict = (
        "agree" if result.passed else "differ" if result.error > result.max_error else "not judged"
    )
    return Section(title, [verdict], facts, parts)


def _departures(departures: Sequence[Departure], runs: dict[str, str]) -> Iterator[Section]:
    for number, each in enumerate(departures, 1):
        sizes = f"{each.error:.1e} made here, {each.inherited:.1e} inherited"
        facts = [
            ("nodes", some_of(each.nodes, _MOST_NODES)),
            ("form", each.formula),
            ("source", str(each.source or "")),
            ("cause", each.explanation),
            ("wrong", runs[each.wrong] if each.wrong else "the referee cannot decide"),
            ("error", f"{sizes}, {each.effect:.1e} at the outputs" if each.worst else ""),
            ("values", f"in {each.worst.name}, {each.worst}" if each.worst else ""),
            ("sample", each.sample or ""),
            ("remedy", each.advice),
        ]
        place = each.values[0 if each.cause in ("overflow", "underflow") else -1]
        yield Section(f"{each.cause} at {place}", [f"departure {number}"], facts)


def repaired(model: str, output: str | None, result: Repaired) -> Section:
    error = _error(result.error, result.samples, result.max_error)
    times = f"{1e3 * result.seconds_before:.3g} ms -> {1e3 * result.seconds_after:.3g} ms"
    is_timed = result.changes and result.seconds_before
    facts = [
        ("error", f"{result.error_before:.1e} -> {error}" if result.changes else error),
        ("time", times if is_timed else ""),
        ("output", output or ""),
    ]
    changes = [
        Section(
            f"{change.kind}: {change.action}",
            ["change"],
            [
                ("nodes", some_of(change.nodes, _MOST_NODES)),
                ("cause", change.cause),
                ("error", f"{change.error_before:.1e} -> {change.error_after:.1e}"),
            ],
        )
        for change in result.changes
    ]
    parts = [*changes, *_departures(result.departures, {"on": result.on}), *notes(result.warnings)]
    verdict = ("repaired" if result.changes else "right") if result.passed else "NOT repaired"
    return Section(f"{model} on {result.on}", [verdict], facts, parts)


def _error(error: float, samples: int, limit: float) -> str:
    inputs = count(samples, "sample") if samples else "generated inputs"
    return f"{error:.1e} on {inputs} (limit {limit:g})"


def converted(model: str, output: str | None, result: Conversion, *, is_brief: bool) -> Section:
    shares = f"{_share(result.weight_share)} of weights, {_share(result.flop_share)} of FLOPs"
    facts = [
        ("error", _error(result.error, result.samples, result.max_error)),
        ("weights", f"{_size(result.bytes_before)} -> {_size(result.bytes_after)}"),
        (result.to, f"{shares}, {count(result.casts, 'Cast')}"),
        ("failure", "" if is_brief else result.failure or ""),
        ("output", output or ""),
    ]
    draw = partial(plots.range_against_depth, result.tensors, result.form)
    parts: list[Section | Table | Plot] = [Plot("The peak of each tensor, in graph order", draw)]
    parts += _changes(result, is_brief)
    headroom = [
        (each.name, f"{each.peak:.3g}", f"{each.stored_peak:.3g}", f"{each.headroom:.3g}x")
        for each in result.least_headroom(3 if is_brief else 10)
    ]
    losses = [(loss.node, loss.op, f"{loss.error:.1e}") for loss in result.losses]
    tables = (
        Table(("least headroom", "peak in float32", "as stored", "headroom"), headroom),
        Table(("loses the most", "operator", "error made"), losses),
    )
    parts += [table for table in tables if table.rows]
    parts += notes(() if is_brief else result.warnings)
    return Section(model, ["converted" if result.passed else "NOT converted"], facts, parts)


def _changes(result: Conversion, is_brief: bool) -> Iterator[Section]:
    for kind in dict.fromkeys(change.kind for change in result.changes):
        changes = [change for change in result.changes if change.kind == kind]
        for each in changes[:_MOST_CHANGES] if is_brief else changes:
            nouns = {"scale": "constant", "float32": "node"}
            subject = f"{count(len(each.names), nouns[kind])} " if kind in nouns else ""
            names = some_of(each.names, 2 if is_brief else len(each.names))
            yield Section(
                f"{kind}: {subject}{each.action}", (), [("reason", each.reason), ("names", names)]
            )
        if is_brief and (more := len(changes) - _MOST_CHANGES) > 0:
            yield Section(f"{kind}: {more:,} more, which --json and --report list")


def _share(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(share * 1e4) / 100:g}%"


def _size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size:,} bytes"
