"""`onnx-stable check`."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_stable._cli import output
from onnx_stable._cli.output import count, line

if TYPE_CHECKING:
    from onnx_stable._check import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Only known forms are found; with --inputs, so is any node that those inputs break. Exit "
        "status: 0 no findings, 1 findings, 2 bad usage or bad input."
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help="an ONNX file, binary or text")
    parser.add_argument(
        "--inputs",
        metavar="FILE.npz",
        help="also run the model, and name the first node that makes NaN or inf of finite values",
    )
    parser.add_argument(
        "--report", metavar="FILE.html", help="also write one page with graphs and error plots"
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON document")


def run(args: argparse.Namespace) -> int:
    from onnx_stable import _check, _report

    if args.report is not None:
        _report.require(args.report, keep=[*args.models, args.inputs])
    results: dict[str, Report | str] = {}
    for model in args.models:
        try:
            results[model] = report = _check.check(model, inputs=args.inputs)
        except Exception as failure:  # one bad model must not stop the rest
            message = output.describe(failure)
            results[model] = message if str(Path(model)) in message else f"{model}: {message}"
            output.error(results[model])
            continue
        if not args.json:
            _show(model, report)
    errors = sum(isinstance(result, str) for result in results.values())
    passed = sum(not isinstance(result, str) and result.passed for result in results.values())
    flagged = len(results) - passed - errors
    if args.json:
        models = [_to_json(model, result) for model, result in results.items()]
        summary = {"passed": passed, "with_findings": flagged, "errors": errors}
        output.print_json("check", {"models": models, "summary": summary})
    elif len(results) > 1:
        totals = f"{passed} passed, {flagged} with findings, {errors} could not be checked"
        line((f"{len(results)} models: ", "bold"), totals)
    if args.report is not None:
        with output.progress() as progress:
            _report.write_check(args.report, results, progress)
    return 2 if errors else int(flagged > 0)


def _show(model: str, report: Report) -> None:
    fixable = sum(finding.fixable for finding in report.findings)
    found = f"{count(len(report.findings), 'finding')}, {fixable:,} of which `rewrite` fixes"
    line((model, "bold"), f": {found if report.findings else 'no findings'}")
    for finding in report.findings:
        verdict = ("fixable", "yellow") if finding.fixable else ("not fixable", "bold red")
        line("  ", verdict, " ", (finding.title, "bold"))
        for label, text in finding.facts():
            line((f"    {label:<8}", "dim"), text)
    for note in report.notes:
        line("  ", ("note", "yellow"), f" {note}")


def _to_json(model: str, result: Report | str) -> dict[str, object]:
    if isinstance(result, str):
        return {"model": model, "passed": False, "error": result, "findings": [], "notes": []}
    return {"model": model, "passed": result.passed, "error": None, **asdict(result)}
