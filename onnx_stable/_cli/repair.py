"""`onnx-stable repair`."""

from __future__ import annotations

import argparse
import os

from onnx_stable import _report
from onnx_stable._cli import options
from onnx_stable._errors import InputError
from onnx_stable._report import documents, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It cures only what the inputs bring out, so give typical and extreme ones. OUT is the "
        "best model found, and is written either way. Exit status: 0 within the limit, 1 not, 2 "
        "bad usage or bad input."
    )
    parser.add_argument("model", metavar="MODEL", help="an ONNX file, binary or text")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the file to write")
    options.add_inputs(parser, "measure on these, and not on generated ones")
    options.add_judging(parser)
    options.add_list(parser, "--keep", "NODE", "a node, or a glob, to leave as it is")
    options.add_reports(parser, "each change")


def run(args: argparse.Namespace) -> int:
    from onnx_stable import _api
    from onnx_stable._report import sections

    if os.path.isdir(args.output):
        raise InputError(f"{args.output} is a folder; name the output file")
    options.targets(args, [args.model])
    if args.report is not None:
        keep = [*options.files_of(args.model), args.output, *options.sample_files(args)]
        _report.require_page(args.report, keep)
    with terminal.progress():
        result = _api.repair(**options.chosen(args, "model inputs on max_error keep"))
    with terminal.progress(in_bytes=True):
        result.save(args.output)
    section = sections.repaired(args.model, args.output, result)
    if args.json:
        ends = {"model": args.model, "output": args.output}
        documents.print_json("repair", ends | documents.record(result))
    else:
        terminal.show(section)
    _report.write_page(args.report, "repair", [section])
    return 0 if result.passed else 1
