"""`onnx-stable check`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from onnx_stable import _report
from onnx_stable._cli import options
from onnx_stable._errors import InputError
from onnx_stable._report import documents, terminal
from onnx_stable._report.tree import Section

if TYPE_CHECKING:
    from onnx_stable._check.findings import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "By itself it finds only known forms. A search samples, so finding nothing is evidence "
        "and no guarantee. Exit status: 0 no findings, 1 findings, 2 bad usage or bad input."
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help="an ONNX file, binary or text")
    options.add_inputs(parser, "run the model on these, and name the node that goes wrong")
    options.add_expected(parser)
    parser.add_argument(
        "--search", action="store_true", help="look for an input on which the model goes wrong"
    )
    meaning = "where to search (default: floats within 1e4, valid integers)"
    options.add_list(parser, "--range", "NAME=LO:HI", meaning)
    parser.add_argument(
        "--save-inputs", metavar="DIR", help="write the input that is found, for --inputs"
    )
    parser.add_argument(
        "--fail-on",
        choices=("error", "warning", "info"),
        default="info",
        help="exit with 1 only for findings at least this severe (default: info, so for any)",
    )
    options.add_judging(parser)
    options.add_reports(parser, "graphs and error plots")


def run(args: argparse.Namespace) -> int:
    from onnx_stable import _api
    from onnx_stable._report import sections

    if args.report is not None:
        keep = [*options.files_of(*args.models), *options.sample_files(args)]
        _report.require_page(args.report, keep)
    settings = options.chosen(args, "inputs expected search range save_inputs fail_on on max_error")
    results: dict[str, Report | str] = {}
    for model in args.models:
        try:
            with terminal.progress():
                results[model] = report = _api.check(model, **settings)
        except Exception as failure:  # one bad model must not stop the rest
            results[model] = terminal.failed(model, failure)
            continue
        if not args.json:
            terminal.show(sections.checked(model, report))
    errors = sum(isinstance(result, str) for result in results.values())
    passed = sum(not isinstance(result, str) and result.passed for result in results.values())
    flagged = len(results) - passed - errors
    if args.json:
        models = [documents.checked(model, result) for model, result in results.items()]
        summary = {"passed": passed, "with_findings": flagged, "errors": errors}
        documents.print_json("check", {"models": models, "summary": summary})
    elif len(results) > 1:
        totals = f"{passed} passed, {flagged} with findings, {errors} could not be checked"
        terminal.line((f"{len(results)} models: ", "bold"), totals)
    _report.write_page(args.report, "check", _pages(results))
    return 2 if errors else int(flagged > 0)


def _pages(results: Mapping[str, Report | str]) -> Iterator[Section]:
    """With the graphs and plots of the suggested rewrite, which is made in memory."""
    from onnx_stable import _api
    from onnx_stable._report import sections, verdicts

    for model, report in results.items():
        if isinstance(report, str):
            yield Section(report, ["error"])
            continue
        yield sections.checked(model, report)
        if any(finding.fixable for finding in report.findings):
            try:
                with terminal.progress():
                    preview = _api.rewrite(model, verify=True).verification
                assert preview is not None
                yield verdicts.verification(preview, f"what rewrite would do to {model}")
            except InputError as error:
                yield Section(f"no graphs or plots: {error}", ["note"])
