"""`onnx-stable verify`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from onnx_stable._cli import output
from onnx_stable._cli.output import line

if TYPE_CHECKING:
    from onnx_stable._files import ModelLike
    from onnx_stable._verify import Verification
    from onnx_stable._verify.results import SiteResult

_STYLES = {"passed": "green", "failed": "bold red", "not judged": "bold yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Sites are found by comparing the graphs, so the edit may come from anywhere. Inputs are "
        "sampled: a pass is strong evidence, not a formal proof. Exit status: 0 passed, 1 a site "
        "failed or could not be judged, 2 bad usage or bad input."
    )
    parser.add_argument("original", metavar="ORIGINAL", help="the model before the edit")
    parser.add_argument("rewritten", metavar="REWRITTEN", help="the model after it")
    parser.add_argument(
        "--inputs", metavar="FILE.npz", help="inputs for the whole models (default: generated)"
    )
    parser.add_argument(
        "--provider", choices=("cpu", "cuda"), default="cpu", help="where to run (default: cpu)"
    )
    parser.add_argument(
        "--report", metavar="FILE.html", help="also write one page with graphs and error plots"
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON document")


def run(args: argparse.Namespace) -> int:
    if args.report is not None:
        from onnx_stable import _report

        _report.require(args.report, keep=[args.original, args.rewritten, args.inputs])
    result = verify_with_progress(args.original, args.rewritten, args.inputs, args.provider)
    if args.json:
        names = {"original": args.original, "rewritten": args.rewritten}
        output.print_json("verify", {**names, **to_json(result)})
    else:
        line((args.rewritten, "bold"), " against ", (args.original, "bold"))
        show(result)
    if args.report is not None:
        _report.write_verification(args.report, args.original, args.rewritten, result)
    return 0 if result.passed else 1


def verify_with_progress(
    original: ModelLike, rewritten: ModelLike, inputs: str | None = None, provider: str = "cpu"
) -> Verification:
    from onnx_stable._verify import Verifier

    with output.progress() as progress:
        return Verifier(original, rewritten, inputs, provider, progress).run()


def show(result: Verification) -> None:
    from onnx_stable._verify import wording

    for site in result.sites:
        line("  ", (site.verdict, _STYLES[site.verdict]), " ", (wording.title(site), "bold"))
        for label, text in wording.facts(site):
            line((f"    {label:<10}", "dim"), text)
        if site.judgement.judged:
            _table(wording.ACCURACY_HEADER, wording.accuracy_rows(site.judgement))
    run = result.model
    if run.outputs:
        line(f"  whole models, on {run.inputs} ({result.provider})")
        _table(wording.OUTPUT_HEADER, wording.output_rows(run))
    for failure in run.failures:
        line("  ", ("failed", _STYLES["failed"]), f" {failure}")
    for note in run.notes:
        line("  ", ("note", "yellow"), f" {note}")
    verdict = ("verified", "bold green") if result.passed else ("NOT verified", "bold red")
    line("  ", verdict, f": {wording.summary(result)}")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich.padding import Padding
    from rich.table import Table

    table = Table(box=None, header_style="dim", pad_edge=False)
    for at, name in enumerate(header):
        table.add_column(name, justify="right" if at else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(output.escape, row))
    output.console().print(Padding(table, (0, 0, 0, 4), expand=False))


def to_json(result: Verification) -> dict[str, object]:
    return {
        "passed": result.passed,
        "provider": result.provider,
        "sites": [_site_to_json(site) for site in result.sites],
        "model": asdict(result.model),
    }


def _site_to_json(site: SiteResult) -> dict[str, object]:
    judgement = asdict(replace(site.judgement, curve=None))
    del judgement["curve"], judgement["differs_plainly"]
    return {
        "rule": site.rule or None,
        "occurrences": [asdict(occurrence) for occurrence in site.occurrences],
        "formula_before": site.before,
        "formula_after": site.after,
        **judgement,
    }
