"""A verification as a section."""

from __future__ import annotations

from collections import Counter
from functools import partial

from onnx_stable._records import count
from onnx_stable._report import plots
from onnx_stable._report.tree import Drawings, Plot, Section, Table, notes
from onnx_stable._verify.verification import (
    Judgement,
    ModelRun,
    Point,
    SiteResult,
    Verdict,
    Verification,
)

_MOST_VALUES = 8


def verification(result: Verification, subject: str) -> Section:
    run, sites = result.model, sorted(result.sites, key=lambda site: site.verdict is Verdict.PASSED)
    whole = Section(f"whole models, on {run.inputs} ({result.provider})", parts=[_outputs(run)])
    parts = [*map(_site, sites), *[whole] * bool(run.outputs)]
    parts += [*notes(run.failures, "failed"), *notes(run.notes)]
    return Section(
        f"{subject}: {_summary(result)}",
        ["verified" if result.passed else "NOT verified"],
        (),
        parts,
    )


def _site(site: SiteResult) -> Section:
    judgement, output = site.judgement, site.occurrences[0].output
    plot = Plot("Error against input", partial(plots.error_against_input, judgement))
    parts: list[Table | Plot | Drawings] = [_accuracy(judgement)] if judgement.judged else []
    parts += [plot] if judgement.curve else []
    parts.append(Drawings(output, site.nodes_before, site.nodes_after))
    return Section(_title(site), [site.verdict], _facts(site), parts)


def _title(site: SiteResult) -> str:
    first, *others = site.occurrences
    where = f"{first.output} in {first.scope}" if first.scope else first.output
    alike = f" and {len(others):,} identical site{'s' * (len(others) > 1)}" if others else ""
    return f"{site.rule or 'edit'} at {where}{alike}"


def _point(at: Point) -> str:
    def listed(values: list[float]) -> str:
        if at.partial:
            return f"from {values[0]:.7g} to {values[1]:.7g}"
        shown = ", ".join(f"{value:.7g}" for value in values[:_MOST_VALUES])
        more = ", ..." if len(values) > _MOST_VALUES else ""
        return f"= {shown}" if len(values) == 1 else f"= [{shown}{more}]"

    inputs = ", ".join(f"{name} {listed(values)}" for name, values in at.inputs.items())
    return f"{inputs or at.kind}: true {at.true:.7g}, before {at.before:.7g}, after {at.after:.7g}"


def _facts(site: SiteResult) -> list[tuple[str, str]]:
    judgement = site.judgement
    found = [("before", site.before), ("after", site.after), ("reason", judgement.reason)]
    if judgement.failure:
        found.append(("fails at", _point(judgement.failure)))
    if judgement.breaks_at:
        found.append(("broke at", _point(judgement.breaks_at)))
    if judgement.judged:
        found.append(("judged", _coverage(judgement)))
    reached = [o for o in site.occurrences if o.largest_difference is not None]
    if reached:
        before = sum(o.non_finite_before or 0 for o in reached)
        after = sum(o.non_finite_after or 0 for o in reached)
        largest = max(o.largest_difference or 0 for o in reached)
        seen = f"non-finite {before:,} before, {after:,} after; largest difference {largest:.2g}"
        found.append(("in model", seen))
    return found + [("note", note) for note in judgement.notes]


def _coverage(judgement: Judgement) -> str:
    left_out = {
        "never settled": judgement.unsettled,
        "undefined": judgement.undefined,
        "that one rounding decides": judgement.hanging,
    }
    rest = ", ".join(f"{number:,} {why}" for why, number in left_out.items() if number)
    return (
        f"{judgement.judged:,} points{f' (and {rest})' if rest else ''}; "
        f"{judgement.element_type}, tolerance {judgement.tolerance:g}, {judgement.measure}"
    )


def _accuracy(judgement: Judgement) -> Table:
    rows = [
        (name, f"{side.non_finite:,}", f"{side.inaccurate:,}", f"{side.worst_error:.1e}")
        for name, side in (("before", judgement.before), ("after", judgement.after))
    ]
    return Table(("", "non-finite", "inaccurate", "worst error"), rows)


def _outputs(run: ModelRun) -> Table:
    rows = [
        (
            output.name,
            f"{output.elements:,}",
            f"{output.non_finite_before:,}",
            f"{output.non_finite_after:,}",
            f"{output.largest_difference:.2g}",
        )
        for output in run.outputs
    ]
    return Table(("output", "values", "non-finite before", "after", "largest difference"), rows)


def _summary(result: Verification) -> str:
    counts = Counter(site.verdict for site in result.sites for _ in site.occurrences)
    parts = [f"{count(counts[each], 'site')} {each}" for each in Verdict if counts[each]]
    if result.model.failures:
        is_worse = result.model.worsened or not result.model.outputs
        parts.append("the whole models disagree" if is_worse else "the whole model is still wrong")
    elif not parts:
        parts.append("the two graphs compute the same thing in the same way")
    if not result.model.outputs and not result.model.failures:
        parts.append("the whole models were not run")
    return ", ".join(parts)
