"""`onnx-stable verify`."""

from __future__ import annotations

import argparse

from onnx_stable import _report
from onnx_stable._cli import options
from onnx_stable._report import documents, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Sites are found by comparing the graphs, so the edit may come from anywhere. Inputs are "
        "sampled: a pass is strong evidence, not a formal proof. Exit status: 0 passed, 1 "
        "something failed, is partial or could not be judged, 2 bad usage or bad input."
    )
    parser.add_argument("original", metavar="ORIGINAL", help="the model before the edit")
    parser.add_argument("rewritten", metavar="REWRITTEN", help="the model after it")
    options.add_inputs(parser, "the result has to be finite on these")
    options.add_expected(parser)
    meaning = "drive the sites only with what this input or value can lead to"
    options.add_list(parser, "--range", "NAME=LO:HI", meaning)
    parser.add_argument(
        "--provider", choices=("cpu", "cuda"), default="cpu", help="where to run (default: cpu)"
    )
    options.add_reports(parser, "graphs and error plots")


def run(args: argparse.Namespace) -> int:
    from onnx_stable import _api
    from onnx_stable._report import verdicts

    if args.report is not None:
        keep = [*options.files_of(args.original, args.rewritten), *options.sample_files(args)]
        _report.require_page(args.report, keep)
    names = options.chosen(args, "original rewritten")
    with terminal.progress():
        result = _api.verify(**names, **options.chosen(args, "inputs expected range provider"))
    section = verdicts.verification(result, f"{args.rewritten} against {args.original}")
    if args.json:
        documents.print_json("verify", names | documents.verification(result))
    else:
        terminal.show(section)
    _report.write_page(args.report, "verify", [section])
    return 0 if result.passed else 1
